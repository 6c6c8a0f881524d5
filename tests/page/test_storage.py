"""Conversations in the browser: reloads, files, two tabs, and storage that is full, refused or damaged."""

import codecs
import json
from threading import Event

from playwright.sync_api import expect

from tests.page.steps import (
    ask,
    attach,
    box,
    button,
    downloaded,
    in_store,
    manage,
    replies,
    saved,
    send,
    titles,
    turns,
)

# As version 1 was released. Later pages must still open it.
QUESTION = {"role": "user", "parent": None, "text": "Why?", "attachments": [], "prediction": ""}
REPLY = {
    "role": "assistant",
    "parent": 0,
    "runs": [["target", "Just"], ["draft", " because."]],
    "thinking": [],
    "status": "done",
    "model": "stand-in",
    "request": {"options": {"model": "stand-in", "seed": 5}, "system": "", "first": None, "prefixLength": 0},
    "figures": {"tokens": 3, "speed": 20.0, "drafted": 4, "accepted": 2},
    "contextUsed": 12,
}
STORED = {
    "version": 1,
    "id": "good",
    "revision": 3,
    "title": "Café",
    "updated": 1_700_000_000_000,
    "messages": [QUESTION, REPLY],
    "last": 1,
    "first": None,
}
DAMAGED = {
    "bare": {"id": "bare"},
    "loop": STORED | {"messages": [QUESTION | {"parent": 1}, REPLY]},
    "past": STORED | {"last": 2},
    "null": STORED | {"messages": [None, REPLY]},
    "runs": STORED | {"messages": [QUESTION, REPLY | {"runs": "text"}]},
    "link": STORED | {"messages": [QUESTION | {"attachments": [{"name": "a", "image": "/loaded"}]}, REPLY]},
    "newer": STORED | {"version": 2},
}


def notices(page):
    return page.locator("#notices")


def second_tab(page):
    saved(page)
    other = page.context.new_page()
    other.goto(page.url)
    return other


def import_file(page, data):
    attach(page, {"chats.json": ("application/json", data)}, "Import")


def test_a_reload_keeps_the_conversation_its_rerun_and_the_typed_text(page, stand_in):
    stand_in.script = ["Just", ("draft", " because.")]
    ask(page, "Why?")
    button(page, "Rerun without speculation").click()
    expect(page.locator(".verdict")).to_contain_text("Same text")
    box(page).fill("half a thought")
    saved(page)
    before = page.locator("#messages").aria_snapshot()
    page.reload()
    expect(titles(page)).to_have_text(["Why?"])
    expect(box(page)).to_have_value("half a thought")
    expect(replies(page).locator(".draft")).to_have_text("because.")
    expect(page.get_by_role("banner")).to_contain_text("stand-in")
    assert page.locator("#messages").aria_snapshot() == before


def test_a_reload_during_a_reply_keeps_its_start(page, stand_in):
    stand_in.script = ["The start", Event()]
    send(page, "hi")
    expect(replies(page)).to_have_text(["The start"])
    other = second_tab(page)
    expect(replies(other)).to_have_text(["The start"])  # so it has been saved
    page.reload()
    expect(page.locator(".ending")).to_contain_text("not finished")
    stand_in.script = [" and the end."]
    button(page, "Continue").click()
    expect(replies(page)).to_have_text(["The start and the end."])


def test_conversations_are_renamed_searched_exported_and_deleted(page, stand_in):
    ask(page, "first")
    button(page, "New chat").click()
    ask(page, "second")
    expect(titles(page)).to_have_text(["second", "first"])
    manage(page, "first")
    page.get_by_label("Title", exact=True).fill("Renamed")
    page.keyboard.press("Enter")
    page.get_by_label("Search titles").fill("RENA")
    expect(titles(page)).to_have_text(["Renamed"])
    page.get_by_label("Search titles").clear()
    manage(page, "Renamed")
    markdown = downloaded(page, button(page, "Export as Markdown"))
    assert markdown == "# Renamed\n\n## You\n\nfirst\n\n## stand-in\n\nHello.\n"
    for title in "second", "Renamed":
        manage(page, title)
        button(page, "Delete").click()
        expect(notices(page)).to_contain_text(f"Deleted “{title}”")
    expect(replies(page)).to_have_count(0)
    button(page, "Undo").click()
    expect(titles(page)).to_have_text(["Renamed"])
    page.reload()
    titles(page).click()
    expect(page.locator(".bubble")).to_have_text("first")


def test_an_export_is_imported_without_overwriting_anything(page, stand_in):
    in_store(page, "store.put(argument)", STORED)
    page.reload()
    exported = json.loads(downloaded(page, button(page, "Export all")))
    assert exported == {"format": "localspec-page", "version": 1, "conversations": [STORED]}
    text = json.dumps(exported, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    for data in text.encode(), codecs.BOM_UTF8 + text.encode(), text.encode("utf-16"):
        import_file(page, data)
        expect(notices(page)).to_contain_text("Imported 0 conversations. Already here: 1.")
        button(page, "Dismiss").click()
    for data in text[:-9].encode(), b"", b"[]", b"null":
        import_file(page, data)
        expect(notices(page)).to_contain_text("not a whole JSON file that this page exported")
        button(page, "Dismiss").click()
    changed = STORED | {"title": "Changed", "messages": [QUESTION], "last": 0}
    import_file(page, json.dumps(exported | {"conversations": [*DAMAGED.values(), changed]}).encode())
    expect(notices(page)).to_contain_text(
        f"Imported 1 conversation. Left out as damaged or from a newer localspec: {len(DAMAGED)}."
    )
    expect(titles(page)).to_have_count(2)
    assert in_store(page, "store.read('good')") == STORED


def test_damaged_entries_are_left_as_they_are_and_the_rest_open(page, stand_in):
    entries = [STORED, *(entry | {"id": name} for name, entry in DAMAGED.items())]
    in_store(page, "Promise.all(argument.map(store.put))", entries)
    page.evaluate("localStorage['localspec.settings'] = '{broken'")
    page.reload()
    expect(titles(page)).to_have_count(len(entries))
    for name in DAMAGED:
        page.locator(f"a[href='#{name}']").click()
        expect(notices(page)).to_contain_text("a newer localspec" if name == "newer" else "it is damaged")
        button(page, "Dismiss").click()
    page.locator("a[href='#good']").click()
    expect(page.locator(".figures")).to_have_text("3 tokens · 20.0 tokens/s · 2 of 4 drafted tokens accepted")
    ask(page, "And?")
    assert turns(stand_in.bodies[0]) == [("user", "Why?"), ("assistant", "Just because."), ("user", "And?")]
    manage(page, "Unreadable")
    assert json.loads(downloaded(page, button(page, "Export as JSON")))["conversations"] == [DAMAGED["bare"]]
    assert [in_store(page, "store.read(argument)", name) for name in DAMAGED] == entries[1:]


def test_a_second_tab_follows_the_first(page, stand_in):
    ask(page, "one")
    other = second_tab(page)
    expect(replies(other)).to_have_count(1)
    ask(other, "two")
    saved(other)
    expect(page.locator(".bubble")).to_have_text(["one", "two"])
    expect(button(page, "Rerun without speculation")).to_have_count(2)
    other.get_by_role("switch", name="Colours").uncheck()
    expect(page.get_by_role("switch", name="Colours")).not_to_be_checked()
    ask(page, "three")
    expect(other.locator(".bubble")).to_have_text(["one", "two", "three"])
    saved(page)
    expect(titles(other)).to_have_text(["one"])
    manage(other, "one")
    button(other, "Delete").click()
    expect(replies(page)).to_have_count(0)


def test_two_tabs_that_write_at_once_both_keep_their_messages(page, stand_in):
    ask(page, "one")
    page.context.add_init_script("BroadcastChannel.prototype.postMessage = () => {}")  # the news comes too late
    other = second_tab(page)
    expect(replies(other)).to_have_count(1)
    ask(other, "there")
    saved(other)
    ask(page, "here")
    expect(notices(page)).to_contain_text("Both are kept")
    saved(page)
    for tab, last in (page, "here"), (other, "there"):
        tab.reload()
        expect(tab.locator(".bubble")).to_have_text(["one", last])
        expect(titles(tab)).to_have_text(["one (copy)", "one"])


def test_full_storage_is_said_and_saving_resumes_when_there_is_room(page, stand_in):
    control = page.context.new_cdp_session(page)
    origin = {"origin": stand_in.url.rstrip("/")}
    in_store(page, "store.list()")
    control.send("Storage.overrideQuotaForOrigin", origin | {"quotaSize": 1})
    ask(page, "one")
    expect(notices(page)).to_contain_text("Not saved, because the browser's storage is full: “one”")
    control.send("Storage.overrideQuotaForOrigin", origin)
    ask(page, "two")
    expect(notices(page)).to_be_empty()
    saved(page)
    page.reload()
    expect(page.locator(".bubble")).to_have_text(["one", "two"])


def test_without_storage_the_page_still_chats_and_exports(page, stand_in):
    for name in "indexedDB", "localStorage", "sessionStorage":
        refusal = "{get() { throw new DOMException('Denied', 'SecurityError'); }}"
        page.add_init_script(f"Object.defineProperty(window, '{name}', {refusal})")
    page.reload()
    expect(page.get_by_role("navigation")).to_contain_text("storage cannot be read")
    ask(page, "one")
    button(page, "New chat").click()
    ask(page, "two")
    expect(notices(page)).to_contain_text("the browser refuses storage")
    titles(page).get_by_text("one").click()
    expect(page.locator(".bubble")).to_have_text("one")
    exported = json.loads(downloaded(page, notices(page).get_by_role("button", name="Export all")))
    assert [conversation["title"] for conversation in exported["conversations"]] == ["two", "one"]
