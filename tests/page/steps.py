"""What a user does on the page."""

from playwright.sync_api import expect


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def send(page, text):
    box(page).fill(text)
    expect(button(page, "Send")).to_be_enabled()
    box(page).press("Enter")


def ended(page):
    expect(button(page, "Stop")).to_be_hidden()


def ask(page, text):
    send(page, text)
    ended(page)


def replies(page):
    return page.locator(".column:first-child > .text")


def titles(page):
    return page.get_by_role("navigation").get_by_role("link")


def choose(page, **settings):
    button(page, "Settings").click()
    for name, value in settings.items():
        field = page.locator(f"[name={name}]")
        if field.evaluate("field => field.localName") == "select":
            field.select_option(value)
        else:
            field.fill(str(value))
    button(page, "Done").click()


def manage(page, title):
    button(page, f"Rename, export or delete {title}").click()


def attach(page, files, control="Attach"):
    """`files` maps names to (type, bytes)."""
    with page.expect_file_chooser() as choosing:
        button(page, control).click()
    choosing.value.set_files([{"name": name, "mimeType": kind, "buffer": data} for name, (kind, data) in files.items()])


def downloaded(page, control):
    with page.expect_download() as downloading:
        control.click()
    return downloading.value.path().read_text(encoding="utf-8")


def in_store(page, expression, argument=None):
    """Evaluates JavaScript in which `store` is the page's own module."""
    script = f"async argument => {{ const store = await import('./page/data/store.js'); return {expression}; }}"
    return page.evaluate(script, argument)


def saved(page):
    page.evaluate("async () => (await import('./page/data/chats.js')).current.saved()")


def turns(body):
    return [(message["role"], message["content"]) for message in body["messages"]]
