"""The chat page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import DEADLINE, serving
from tests.support.tiny_models import write_model

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


@pytest.fixture
def page():
    expect.set_options(timeout=1000 * DEADLINE)
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        opened.faults = []
        opened.fetched = []
        opened.on("pageerror", lambda error: opened.faults.append(error))
        opened.on("request", lambda request: opened.fetched.append(request.url))
        yield opened
        assert opened.faults == []


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_tokens_are_coloured_and_a_rerun_gives_the_same_text(page, tiny, tiny_draft):
    with serving(tiny, "--draft", tiny_draft, "--gpu-layers", 0, "--draft-tokens", 3, "--max-tokens", 80) as server:
        page.goto(server.url)
        send(page, "hi")
        page.get_by_role("button", name="Rerun without speculation").click()
        expect(page.locator(".verdict")).to_contain_text("Same text")
        first, second = page.locator(".answer").all()
        expect(first.locator(".figures")).to_contain_text("draft tokens accepted")
        assert second.locator(".text span:not(.target)").count() == 0
        colours = set()
        for scheme in "light", "dark":
            page.emulate_media(color_scheme=scheme)
            for source in "target", "draft":
                colours.add(first.locator(f".{source}").first.evaluate("at => getComputedStyle(at).backgroundColor"))
        assert len(colours) == 3  # the target's tokens have none
        assert all(url.startswith(server.url) for url in page.fetched)


def test_model_text_stays_text_and_the_key_is_asked_for(page, tmp_path):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    with serving(write_model(tmp_path / "m.gguf", script=[markup]), "--api-key", "sesame") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        send(page, markup)
        expect(page.locator(".text")).to_have_text(markup)
        assert page.locator("main img, main b").count() == 0
