"""Accessibility: axe's rules in each state of the page, the keyboard, and what a screen reader is told."""

from threading import Event

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.page.steps import ask, attach, box, button, choose, ended, manage, replies, send
from tests.page.test_text import MARKDOWN

SOURCES = ("target", "draft", "lookup", "prediction", "grammar")
CODE = '```python\n@mark\ndef name(): return len("text") + 1  # why\n```\n\n[link](https://example.org) `code`\n\n'


def check(page):
    results = Axe().run(page)
    assert results.violations_count == 0, results.generate_report()
    assert page.evaluate("[document.documentElement, scroller].every(node => node.scrollWidth <= node.clientWidth)")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 320)])
def test_axe_finds_nothing(page, stand_in, scheme, width):
    page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
    page.set_viewport_size({"width": width, "height": 4000})  # axe judges contrast only where it can see
    check(page)
    choose(page, system="Be brief.")
    stand_in.script = [
        *((source, "Hmm. ", "reasoning_content") for source in SOURCES),
        MARKDOWN,
        "\n",
        "a" * 300,
        "\n\n",
    ]
    stand_in.script += [(source, CODE) for source in SOURCES]
    attach(page, {"notes.txt": ("text/plain", b"notes")})
    ask(page, "hi")
    page.get_by_text("Thinking", exact=True).first.click()
    stand_in.script = ["Other words."]
    button(page, "Rerun without speculation").click()
    ended(page)
    stand_in.script = ["Half", Event()]
    send(page, "more")
    expect(replies(page).last).to_have_text("Half")
    button(page, "Stop").click()
    button(page, "Prediction").click()
    attach(page, {"notes.txt": ("text/plain", b"notes"), "bad.bin": ("", b"\0")})
    button(page, "Edit").last.click()
    check(page)
    button(page, "Settings").click()
    check(page)
    page.keyboard.press("Escape")
    if width < 800:
        button(page, "Conversations").click()
        check(page)
    manage(page, "hi")
    expect(page.get_by_role("dialog")).to_be_visible()
    check(page)


def test_it_works_by_keyboard_and_a_reply_is_read_out_once(page, stand_in):
    stand_in.script = ["**Half**", Event()]
    expect(box(page)).to_be_focused()
    for key in "a", "Shift+Enter", "b", "Enter":
        page.keyboard.press(key)
    expect(replies(page)).to_have_text(["Half"])
    assert stand_in.bodies[0]["messages"][0]["content"] == "a\nb"
    expect(page.get_by_role("status")).to_have_text("Writing.")
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Half Stopped.")
    stand_in.script = [" and whole."]
    for name in "Regenerate", "Copy reply", "Continue":
        page.keyboard.press("Shift+Tab")
        expect(button(page, name)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Half and whole.")
    expect(page.get_by_role("region", name="Transcript")).to_be_focused()
