import re

import pytest
from playwright.sync_api import expect

from tests.page.stand_in import CHROMIUM, StandIn, chromium, running
from tests.support.processes import DEADLINE


@pytest.fixture(scope="package")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=1000 * DEADLINE)
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """With empty storage. In any of its tabs, an uncaught error or a breach of the policy fails the test."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(1000 * DEADLINE)
        context.on("weberror", lambda fault: faults.append(fault.error.stack))
        context.on("console", lambda said: re.search("Security Policy|Trusted", said.text) and faults.append(said.text))
        context.on("dialog", lambda dialog: dialog.accept())
        yield context.new_page()
    assert faults == []


@pytest.fixture
def stand_in(page):
    with running(StandIn()) as server:
        page.goto(server.url)
        yield server
        for tab in page.context.pages:
            tab.close()
