"""Sending, stopping, editing and rerunning, against dictated replies."""

import codecs
from threading import Event

import pytest
from playwright.sync_api import expect

from tests.page.steps import ask, attach, box, button, choose, ended, replies, send, titles, turns

LONG = "".join(f"Paragraph {number} is long enough to wrap in half the width. " * 3 + "\n\n" for number in range(30))


def test_a_double_click_sends_one_message_and_cancels_nothing(page, stand_in):
    stand_in.script = ["One", gate := Event(), " two"]
    box(page).fill("hi")
    button(page, "Send").dblclick()
    expect(replies(page)).to_have_text(["One"])
    box(page).fill("typed meanwhile")
    box(page).press("Enter")
    gate.set()
    ended(page)
    expect(replies(page)).to_have_text(["One two"])
    expect(box(page)).to_have_value("typed meanwhile")
    assert len(stand_in.bodies) == 1


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (("target", "Half"), [("user", "one"), ("assistant", "Half"), ("user", "two")]),
        (("target", "Hmm", "reasoning_content"), [("user", "one\n\ntwo")]),
    ],
)
def test_the_model_gets_what_a_stopped_reply_shows(page, stand_in, first, expected):
    stand_in.script = [first, Event()]
    send(page, "one")
    expect(page.locator(".figures")).to_contain_text("1 token")
    button(page, "Stop").click()
    expect(page.locator(".ending")).to_contain_text("Stopped.")
    stand_in.script = ["Next."]
    ask(page, "two")
    assert turns(stand_in.bodies[1]) == expected


def test_edits_and_regenerated_replies_keep_the_earlier_versions(page, stand_in):
    for question, stand_in.script in ("one", ["A"]), ("two", ["B"]):
        ask(page, question)
    stand_in.script = ["C"]
    button(page, "Regenerate").last.dblclick()
    expect(replies(page)).to_have_text(["A", "C"])
    ended(page)
    assert turns(stand_in.bodies[2]) == turns(stand_in.bodies[1])
    assert stand_in.bodies[2]["seed"] != stand_in.bodies[1]["seed"]

    stand_in.script = ["D"]
    button(page, "Edit").first.click()
    page.get_by_label("Edited message").fill("uno")
    page.keyboard.press("Enter")
    expect(replies(page)).to_have_text(["D"])
    ended(page)
    assert [turns(body) for body in stand_in.bodies[3:]] == [[("user", "uno")]]

    button(page, "Previous version").click()
    expect(replies(page)).to_have_text(["A", "C"])
    expect(button(page, "Previous version").first).to_be_focused()
    button(page, "Previous version").last.click()
    ask(page, "three")
    assert [text for _, text in turns(stand_in.bodies[4])] == ["one", "A", "two", "B", "three"]


def test_rerunning_an_earlier_reply_keeps_the_view_and_the_button(page, stand_in):
    stand_in.script = [LONG]
    ask(page, "one")
    ask(page, "two")
    choose(page, temperature=2, system="Changed since.")
    rerun = button(page, "Rerun without speculation").first
    rerun.evaluate("button => button.scrollIntoView({block: 'center'})")
    top = rerun.bounding_box()["y"]
    for verdict in "Same text", "Different wording":
        rerun.click()
        expect(page.locator(".verdict")).to_contain_text(verdict)
        assert rerun.bounding_box()["y"] == pytest.approx(top, abs=2)
        expect(rerun).to_be_focused()
        assert stand_in.bodies[-1] == stand_in.bodies[0] | {"draft_tokens": 0}
        stand_in.script = ["Other words."]


def test_no_seed_is_sent_where_it_would_cost_the_prompt_cache(page, stand_in):
    stand_in.props["rounding_caveat"] = "It runs on a GPU."
    ask(page, "one")
    assert "seed" not in stand_in.bodies[0]
    stand_in.script = ["Other words."]
    button(page, "Rerun without speculation").click()
    expect(page.locator(".verdict")).to_contain_text("sampled without a seed")


def test_the_view_follows_a_reply_until_the_reader_scrolls_away(page, stand_in):
    stand_in.script = [LONG, gate := Event(), LONG, "The end."]
    send(page, "one")
    expect(replies(page).get_by_text("Paragraph 29")).to_be_in_viewport()
    replies(page).get_by_text("Paragraph 3 ").scroll_into_view_if_needed()
    gate.set()
    ended(page)
    expect(replies(page).get_by_text("Paragraph 3 ").first).to_be_in_viewport()
    button(page, "Go to the end").click()
    expect(replies(page).get_by_text("The end.")).to_be_in_viewport()


def test_a_reply_goes_on_while_another_conversation_is_shown(page, stand_in):
    stand_in.script = ["Slow", gate := Event(), " reply"]
    send(page, "first")
    expect(replies(page)).to_have_text(["Slow"])
    box(page).fill("a draft")
    button(page, "New chat").click()
    expect(box(page)).to_be_empty()
    stand_in.script = ["Quick"]
    ask(page, "second")
    gate.set()
    titles(page).get_by_text("first").click()
    expect(replies(page)).to_have_text(["Slow reply"])
    expect(box(page)).to_have_value("a draft")


def test_settings_are_kept_and_sent_and_bad_ones_are_not(page, stand_in):
    choose(page, system="Be brief.", temperature=0, top_k=7, seed=0, reasoning_effort="none")
    button(page, "Settings").click()
    page.get_by_label("Min-p").fill("0.5")
    page.keyboard.press("Escape")
    choose(page, top_p=3)
    expect(page.get_by_role("dialog")).to_be_visible()
    page.reload()
    ask(page, "hi")
    (body,) = stand_in.bodies
    assert turns(body) == [("system", "Be brief."), ("user", "hi")]
    assert body.items() >= {"temperature": 0, "top_k": 7, "seed": 0, "reasoning_effort": "none"}.items()
    assert body["min_p"] == 0.5
    assert "top_p" not in body


def test_a_prediction_goes_with_one_message(page, stand_in):
    ask(page, "one")
    button(page, "Prediction").click()
    button(page, "Use the last reply").click()
    ask(page, "two")
    ask(page, "three")
    assert [body.get("prediction") for body in stand_in.bodies] == [
        None,
        {"type": "content", "content": "Hello."},
        None,
    ]


def test_text_files_are_read_as_people_save_them_and_others_are_refused(page, stand_in):
    text = "café\nline"
    good = {
        "plain.txt": ("text/plain", text.encode()),
        "windows.py": ("", codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()),
        "wide.txt": ("text/plain", text.encode("utf-16")),
    }
    bad = {
        "latin.txt": ("text/plain", text.encode("cp1252")),
        "paper.pdf": ("application/pdf", b"%PDF-1.4"),
        "huge.txt": ("text/plain", b"a" * 2_000_001),
        "empty.txt": ("text/plain", b""),
        "photo.png": ("image/png", b""),
    }
    expect(page.get_by_role("banner")).to_contain_text("stand-in")
    attach(page, good | bad)
    for words in (
        "latin.txt is neither",
        "paper.pdf is neither",
        "huge.txt is over",
        "is empty",
        "this model cannot see",
    ):
        expect(page.locator("#notices")).to_contain_text(words)
    ask(page, "Compare.")
    assert turns(stand_in.bodies[0]) == [("user", "".join(f"File: {name}\n\n{text}\n\n" for name in good) + "Compare.")]
