"""The status page when the server is slow, gone or refuses, and while the page redraws, in Chromium."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect
from serve.browsing import STATUS, TWENTY, ask, button, card, sign_in, wait_for_redraws
from serve.managed import finish

pytest_plugins = ["serve.browsing"]


def open_tabs(page, url, count):
    tabs = [page, *(page.context.new_page() for _ in range(count - 1))]
    for tab in tabs:
        tab.goto(url)
    return tabs


def assert_all_answered(page):
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    assert page.get_by_role("alert").count() == 0


def test_a_refused_action_says_why_in_its_row(manager, page):
    page.goto(manager.serve({"off": {"disabled": True}, "a": {"preload": True}, "b": {}, "c": {}}).url)
    button(page, "Load off").click()
    alert = card(page, "off").get_by_role("alert")
    expect(alert).to_contain_text("Load was refused, unavailable: the model `off` is disabled")
    wait_for_redraws(page)
    expect(alert).to_contain_text("remove `disabled`")
    button(alert, "Dismiss").click()
    expect(page.get_by_role("alert")).to_have_count(0)

    for answer, shown in (
        (lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"), "Unload was refused: .* status 502"),
        (lambda route: route.abort(), "Unload got no answer: the connection failed"),
    ):
        page.route("**/unload*", answer, times=1)
        button(page, "Unload a").click()
        expect(card(page, "a").get_by_role("alert")).to_contain_text(re.compile(shown))
    button(page, "Unload a").click()
    expect(card(page, "a").locator(".state")).to_have_text("stopped")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_slow_loads_and_unloads_hold_no_connection(manager, page):
    names = TWENTY[:7]
    page.goto(manager.serve({name: {"memory": "64MiB"} for name in names}).url)
    with manager.holding("start"):
        for name in names:
            button(page, f"Load {name}").click()
        expect(page.locator(".state")).to_have_text(["starting"] * 7)
        assert_all_answered(page)
    with manager.holding("reply"):
        waiting = [manager.begin_chat(name) for name in names]
        manager.wait_event("request", count=7)
        for name in names:
            button(page, f"Unload {name}").click()
        expect(page.locator(".state")).to_have_text(["draining"] * 7)
        assert_all_answered(page)
    assert [finish(connection).status for connection in waiting] == [200] * 7


def test_seven_tabs_with_logs_and_slow_prompts_leave_room_for_a_click(manager, page):
    manager.serve({"a": {"args": ["--say", "hello"]}, "b": {}}).act("a", "load")
    tabs = open_tabs(page, manager.url, 7)
    with manager.holding("stream"):
        for tab in tabs:
            card(tab, "a").get_by_text("Log", exact=True).click()
            expect(tab.get_by_label("Log of a")).to_contain_text("hello")
            ask(card(tab, "a"), "Hi")
            expect(tab.get_by_label("Answer of a")).to_have_text("one")
        button(tabs[-1], "Load b").click()
        for tab in tabs:
            expect(card(tab, "b").locator(".state")).to_have_text("ready")
        expect(tabs[3].locator(".timing")).to_contain_text("a browser can run only 3 prompts at once")
    for tab in tabs[4:]:
        expect(tab.get_by_label("Answer of a")).to_have_text("onetwo")


def test_a_redraw_keeps_the_focus_the_selection_and_what_is_open(manager, page):
    manager.serve({"a": {}, "b": {}})
    for action in ("load", "unload") * 2:
        manager.act("a", action)
    page.goto(manager.url)
    model = card(page, "a")
    earlier = model.get_by_text("Earlier starts")
    with manager.holding("start"):
        button(page, "Load a").press("Enter")
        expect(model.locator(".state")).to_have_text("starting")
        expect(button(page, "Load a")).to_be_focused()
        earlier.press("Enter")
        model.locator("dd").first.evaluate("source => getSelection().selectAllChildren(source)")
        wait_for_redraws(page)
        expect(earlier).to_be_focused()
        assert page.evaluate("getSelection().toString()") == manager.models()["a"]["source"]
        earlier.press("Tab")
        expect(model.get_by_text("Try it")).to_be_focused()
    expect(model.locator(".state")).to_have_text("ready")
    expect(model.locator(".start").nth(2)).to_be_visible()


def test_a_frozen_server_does_not_look_live_and_is_left_no_click_for_later(manager, page):
    manager.serve({"a": {}, "b": {}}).act("a", "load")
    page.goto(manager.url)
    with manager.holding("start"):
        button(page, "Load b").click()
        expect(page.locator(".state")).to_have_text(["ready", "starting"])
        methods = set()
        page.on("request", lambda request: methods.add(request.method))
        os.kill(manager.process.pid, signal.SIGSTOP)
        try:
            # The page cannot know yet, so it takes this click.
            button(page, "Unload a").click(force=True)
            expect(page.get_by_role("status")).to_have_text("out of reach")
            expect(page.locator(".state")).to_have_text(["was ready", "was starting"])
            expect(page.locator("#stale")).to_contain_text("This is the state of")
            expect(button(page, "Unload b")).to_be_disabled()
            timeline = card(page, "b").locator(".starts").text_content()
            button(page, "Ready 1").click()
            expect(page.get_by_role("heading", level=2)).to_have_text(["a"])
            expect(button(page, "Unload a")).to_have_attribute("aria-busy", "false")
            assert page.locator("[data-name=b] .starts").text_content() == timeline
        finally:
            os.kill(manager.process.pid, signal.SIGCONT)
    expect(page.locator(".state")).to_have_text(["ready", "ready"])
    expect(page.locator("#stale")).to_have_count(0)
    assert methods == {"GET"}


def test_a_restart_of_the_server_keeps_the_place_on_the_page(manager, page):
    page.set_viewport_size({"width": 1000, "height": 400})
    page.goto(manager.serve({name: {} for name in TWENTY}).url)
    button(page, "model-15").click()
    page.get_by_text("Try it").click()
    page.get_by_label("Prompt for model-15").fill("half a th")
    scroll = page.evaluate("scrollY")
    assert scroll > 300
    manager.stop()
    expect(page.locator(".state")).to_have_text(["was stopped"] * 20)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    manager.launch("serve", "--port", manager.port, "--config", manager.config)
    expect(page.get_by_role("status")).to_have_text("live")
    assert page.evaluate("scrollY") == scroll
    expect(page.get_by_label("Prompt for model-15")).to_be_focused()
    expect(page.get_by_label("Prompt for model-15")).to_have_value("half a th")

    page.reload()
    expect(button(page, "model-15")).to_have_attribute("aria-expanded", "true")
    assert page.evaluate("scrollY") == scroll


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        ({"status": 503, "json": {"error": {"code": "unavailable", "message": "too busy"}}}, "too busy"),
        ({"status": 403, "json": {"error": {"code": "access_denied", "message": "not you"}}}, "not you"),
        ({"status": 429, "json": {"message": "slow down"}}, "slow down"),
        ({"status": 502, "json": [None]}, "status 502"),
        ({"status": 200, "body": "<h1>A proxy's own page</h1>"}, "cannot be understood"),
    ],
)
def test_the_page_tries_again_after_any_reply(manager, page, reply, shown):
    page.goto(manager.serve({"a": {}}).url)
    expect(page.get_by_role("status")).to_have_text("live")
    page.route(STATUS, lambda route: route.fulfill(**reply))
    expect(page.get_by_role("alert")).to_contain_text(shown)
    page.unroute(STATUS)
    expect(page.get_by_role("status")).to_have_text("live")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_revoked_key_clears_the_page_and_ends_its_prompt(manager, page):
    models = {name: {} for name in TWENTY}
    page.set_viewport_size({"width": 1000, "height": 400})
    page.goto(manager.serve(models, admin_key="sésame", api_keys=["user"]).url)
    sign_in(page, "user")
    expect(page.get_by_role("alert")).to_contain_text("that is not the admin key")
    sign_in(page, "sésame")
    button(page, "model-12").click()
    with manager.holding("stream"):
        ask(card(page, "model-12"), "Hi")
        expect(page.get_by_label("Answer of model-12")).to_have_text("one")
        manager.configure(models, admin_key="new", api_keys=["user"])
        expect(page.get_by_label("Admin key")).to_be_focused()
        manager.wait_event("hung up")
    assert "model-" not in page.content() and page.evaluate("sessionStorage.getItem('key')") is None
    sign_in(page, "new")
    expect(button(page, "model-12")).to_have_attribute("aria-expanded", "true")
    assert page.evaluate("scrollY") > 300


def test_signing_out_forgets_the_key_in_every_tab(manager, page):
    tabs = open_tabs(page, manager.serve({"private": {}}, admin_key="the-key").url, 2)
    for tab in tabs:
        sign_in(tab, "the-key")
        button(tab, "private").click()
    page.reload()
    expect(page.get_by_role("status")).to_have_text("live")
    button(page, "Sign out").click()
    for tab in tabs:
        expect(tab.get_by_label("Admin key")).to_have_value("")
        assert "private" not in tab.content() and tab.evaluate("sessionStorage.length") == 0
    manager.configure({"private": {}})
    expect(page.get_by_role("status")).to_have_text("live")
