"""The page as `localspec serve` serves it, with tiny models."""

import base64
import io
import re
from urllib.parse import urlsplit

import httpx
import PIL.Image
from playwright.sync_api import expect

from tests.page.steps import ask, attach, box, button, choose, ended, replies, saved, send, turns
from tests.support.processes import serving
from tests.support.tiny_embedders import write_embedder
from tests.support.tiny_models import write_model
from tests.support.tiny_vision import picture, write_vision_model


def requests_of(page):
    bodies = []
    page.on("request", lambda request: request.method == "POST" and bodies.append(request.post_data_json))
    return bodies


def test_tokens_are_coloured_and_a_rerun_gives_the_same_text(page, tiny, tiny_draft):
    with serving(tiny, "--draft", tiny_draft, "--gpu-layers", 0, "--draft-tokens", 3, "--max-tokens", 80) as server:
        page.goto(server.url)
        choose(page, seed=1, view="source")
        ask(page, "hi")
        for label in "80 tokens", "80 more tokens":
            button(page, "Rerun without speculation").click()
            expect(page.locator(".verdict")).to_contain_text("Same text")
            first, second = page.locator(".column").all()
            expect(first.locator(".figures")).to_contain_text(re.compile(f"{label} .* drafted tokens accepted"))
            assert first.locator(".draft").count() > 0
            assert second.locator(".text span").count() == 0
            button(page, "Continue").click()
            ended(page)


def test_a_wrong_key_is_called_wrong_and_a_right_one_lasts_for_the_tab(page, tmp_path):
    with serving(write_model(tmp_path / "m.gguf", script=["Open."]), "--api-key", "sésame") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        ask(page, "hi")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("That API key is wrong")
        page.get_by_label("API key").fill("sésame")
        page.keyboard.press("Enter")
        expect(page.get_by_label("API key")).to_be_hidden()
        button(page, "Retry").click()
        expect(replies(page)).to_have_text(["Open."])
        page.reload()
        expect(page.locator("#model-name")).to_have_text("m")
        assert "sésame" not in page.evaluate("JSON.stringify(localStorage)")

        answer = httpx.get(f"{server.url}/page/main.js")
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert httpx.get(answer.url, headers={"If-None-Match": answer.headers["etag"]}).status_code == 304


def test_a_reply_at_its_limit_is_marked_and_can_be_continued(page, tmp_path):
    with serving(write_model(tmp_path / "m.gguf", script=["One,", "▁two,", "▁three."])) as server:
        page.goto(server.url)
        choose(page, max_tokens=2)
        ask(page, "hi")
        expect(page.locator(".ending")).to_contain_text("reached its token limit")
        bodies = requests_of(page)
        button(page, "Continue").click()
        ended(page)
        assert turns(bodies[0]) == [("user", "hi"), ("assistant", "One, two,")]
        assert bodies[0]["continue_final_message"]
        expect(replies(page)).to_have_text([re.compile(r"^One, two,.*\S")])


def test_a_server_that_ends_during_a_reply_is_explained_and_nothing_is_lost(page, tmp_path):
    with serving(write_model(tmp_path / "endless.gguf", context=2**20), "--ctx-size", 65536) as server:
        page.goto(server.url)
        send(page, "the question")
        expect(replies(page)).to_contain_text(re.compile(r"\S"))
        box(page).fill("the next one")
        server.kill()
        expect(page.locator(".ending")).to_contain_text("connection to the server broke")
    button(page, "Retry").click()
    expect(page.locator(".ending")).to_contain_text("cannot be reached")
    on_the_same_port = f"import sys; sys.argv += ['--port', '{urlsplit(server.url).port}']"
    with serving(write_model(tmp_path / "m.gguf", script=["Back."]), prelude=on_the_same_port):
        button(page, "Retry").click()
        expect(replies(page)).to_have_text(["Back."])
    expect(page.locator(".bubble")).to_have_text("the question")
    expect(box(page)).to_have_value("the next one")


def test_a_full_context_is_foreseen_and_the_chat_can_go_on(page, tiny):
    only_x = f"{3 + ord('x')}=1000"
    with serving(tiny, "--ctx-size", 256, "--temperature", 0, "--logit-bias", only_x) as server:
        page.goto(server.url)
        bodies = requests_of(page)
        choose(page, max_tokens=10)
        for letter in "cd":  # a token each
            ask(page, letter * 80)
        expect(page.locator("#gauge")).to_contain_text(re.compile(r"nearly full: about 2\d\d of 256"))
        expect(button(page, "Leave out older messages")).to_be_visible()
        ask(page, "e" * 80)
        expect(page.locator(".ending").last).to_contain_text("does not fit")
        button(page, "Leave out older messages and go on").click()
        expect(replies(page).last).to_have_text("x" * 10)
        assert turns(bodies[-1]) == [("user", "e" * 80)]
        expect(page.locator(".cut + .question")).to_contain_text("e" * 80)

        choose(page, max_tokens="")
        ask(page, "f")
        expect(page.locator(".ending").last).to_contain_text("context is full")
        assert turns(bodies[-1]) == [("user", "e" * 80), ("assistant", "x" * 10), ("user", "f")]
        ask(page, "g" * 300)
        button(page, "Leave out older messages and go on").click()
        button(page, "Start a new chat").click()
        expect(replies(page)).to_have_count(0)


def test_models_are_picked_and_loaded_only_for_a_message_and_images_are_sent(page, machine, home):
    default = write_model(home / "models/words.gguf", script=["From▁words."])
    write_vision_model(home / "models/eyes/eyes.gguf", script=["From▁eyes."])
    write_embedder(home / "models/vectors.gguf")
    with serving("--all", default) as server:
        page.goto(server.url)
        bodies = requests_of(page)
        picker = page.get_by_label("Model", exact=True)
        expect(picker.get_by_role("option")).to_have_text(["words", "eyes"])
        ask(page, "one")
        picker.select_option("eyes")
        page.reload()
        expect(picker).to_have_value("eyes")
        assert len(httpx.get(f"{server.url}/api/ps").json()["models"]) == 1

        attach(page, {"wide.bmp": ("image/bmp", picture(size=(3200, 100), file_format="BMP"))})
        expect(page.get_by_role("img", name="wide.bmp")).to_be_visible()
        attach(page, {"broken.png": ("image/png", b"not one")})
        expect(page.locator("#notices")).to_contain_text("cannot read the image broken.png")
        ask(page, "two")
        expect(replies(page)).to_have_text(["From words.", "From eyes."])
        image, _ = bodies[-1]["messages"][-1]["content"]
        data = base64.b64decode(image["image_url"]["url"].partition(",")[2])
        assert PIL.Image.open(io.BytesIO(data)).size == (1600, 50)
        saved(page)
        page.reload()
        expect(page.get_by_role("img", name="wide.bmp")).to_be_visible()
