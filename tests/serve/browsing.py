"""Chromium, for the tests of the status page. They load this as a plugin, for its fixtures. PYTEST_DONT_REWRITE"""

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import program

QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
TWENTY = [f"model-{number}" for number in range(1, 21)]
STATUS = "**/api/events*"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium", "Debian's chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    """The test fails if a script throws, in this tab or another."""
    with browser.new_context(locale="en-US", timezone_id="UTC") as context:
        errors = []
        context.set_default_timeout(60_000)
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
        assert errors == [], errors


def card(page, name):
    return page.locator("section").filter(has=page.get_by_role("heading", name=name, exact=True))


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def sign_in(page, key):
    page.get_by_label("Admin key").fill(key)
    button(page, "Sign in").click()


def ask(model, text):
    box = model.locator("textarea")
    if not box.is_visible():
        model.get_by_text("Try it").click()
    box.fill(text)
    box.press("Enter")


def wait_for_redraws(page):
    """Returns once the page has drawn an answer that it asked for after this was called."""
    for _ in range(3):
        with page.expect_response(STATUS):
            pass
