"""What the status page shows and does, in Chromium."""

import json
import re
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect
from serve.browsing import STATUS, TWENTY, ask, button, card, wait_for_redraws
from servers import point_aws_at

pytest_plugins = ["serve.browsing"]

MARKUP = '<img src=x onerror="document.title=1">'


def add_to_prompts(page, **fields):
    """Adds fields to the page's prompts, with which they tell scripted.py what to answer."""

    def add(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.unroute("**/v1/**")
    page.route("**/v1/**", add)


def test_the_buttons_load_and_unload_and_the_start_is_drawn(manager, page):
    page.goto(manager.serve({"org/a b?#": {"memory": "1GiB"}, "other": {}}).url)
    model = card(page, "org/a b?#")
    expect(model.locator(".state")).to_have_text("stopped")
    with manager.holding("token"):
        button(model, "Load org/a b?#").click()
        expect(model.locator(".phase > :first-child")).to_have_text(["open", "fetch", "memory", "load", "first token"])
        expect(model.locator(".state")).to_have_text("starting")
        expect(model.locator(".note")).to_contain_text("first token")
    expect(model.locator(".state")).to_have_text("ready")
    expect(model.locator("dl")).to_contain_text("MiB used, 1.0 GiB reserved")
    (start,) = manager.models()["org/a b?#"]["starts"]
    boxes = "bars => bars.map(bar => [bar.offsetLeft, bar.offsetWidth].map(n => n / bar.parentNode.offsetWidth))"
    for (left, width), span in zip(model.locator(".bar").evaluate_all(boxes), start["phases"], strict=True):
        expected = [span["start"] / start["seconds"], span["end"] / start["seconds"]]
        assert [left, left + width] == pytest.approx(expected, abs=0.01)
    button(model, "Unload org/a b?#").click()
    expect(model.locator(".state")).to_have_text("stopped")
    assert [event["model"] for event in manager.events("start")] == ["org/a b?#"]


def test_names_logs_and_answers_stay_text_and_nothing_else_is_loaded(manager, page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(manager.serve({MARKUP: {"args": ["--say", f"Error: {MARKUP}</pre>", "--exit", "1"]}, "good": {}}).url)
    model = card(page, MARKUP)
    button(model, f"Load {MARKUP}").click()
    expect(model.locator(".state")).to_have_text("failed")
    expect(model.locator(".error")).to_contain_text(f"exited with status 1: Error: {MARKUP}")
    model.get_by_text("The engine's log").click()
    expect(model.locator("pre")).to_have_text(f"Error: {MARKUP}</pre>", use_inner_text=True)
    model.get_by_text("Log", exact=True).click()
    expect(model.get_by_role("log")).to_contain_text(f"Error: {MARKUP}</pre>")
    add_to_prompts(page, words=[MARKUP])
    ask(card(page, "good"), "Hi")
    expect(page.get_by_label("Answer of good")).to_have_text(MARKUP)
    manager.write(f"'{MARKUP}' = 1")
    expect(page.locator("#problem")).to_contain_text(f"unknown key `{MARKUP}`")
    assert (page.locator("img").count(), page.title()) == (0, "weightlift")
    manager.configure({"new": {}})
    expect(page.locator("h2")).to_have_text(["new"])
    expect(page.locator("#problem")).to_be_empty()
    assert [url for url in requested if not url.startswith(manager.url)] == []


def test_a_prompt_starts_its_model_streams_and_can_be_stopped(manager, page):
    page.goto(manager.serve({"a": {}}).url)
    model, answer = card(page, "a"), page.get_by_label("Answer of a")
    with manager.holding("stream"):
        with manager.holding("start"):
            ask(model, "Hi")
            expect(model.locator(".timing")).to_have_text("waiting for the model to start")
        expect(answer).to_have_text("one")
        button(model, "Stop").click()
        manager.wait_event("hung up")
        expect(model.locator(".timing")).to_contain_text("stopped · first token after")
    button(model, "Send").click()
    expect(answer).to_have_text("onetwo")
    expect(model.locator(".timing")).to_contain_text("done")


def test_a_prompt_goes_to_the_chosen_route_and_adapter(manager, page):
    page.goto(manager.serve({"a": {"adapters": {"poet": manager.write_gguf(manager.folder / "poet.gguf")}}}).url)
    model, answer = card(page, "a"), page.get_by_label("Answer of a")
    model.get_by_text("Try it").click()
    model.get_by_role("combobox", name="Adapter").select_option("poet")
    model.get_by_role("combobox", name="As").select_option("Completion")
    model.get_by_label("Max tokens").fill("7")
    add_to_prompts(page, words=[{"choices": [{"text": " upon", "finish_reason": "length"}]}])
    with page.expect_request("**/v1/completions") as sent:
        ask(model, "Once")
    assert sent.value.post_data_json.items() >= {"model": "poet", "prompt": "Once", "max_tokens": 7}.items()
    expect(answer).to_have_text("upon")
    expect(model.locator(".timing")).to_contain_text("cut off at the limit")

    page.route("**/v1/embeddings", lambda route: route.fulfill(json={"data": [{"embedding": [0.5] * 384}]}))
    model.get_by_role("combobox", name="As").select_option("Embedding")
    ask(model, "Once")
    expect(answer).to_contain_text("384 dimensions: 0.5000, 0.5000")


def test_a_prompt_shows_why_it_failed_and_keeps_what_had_arrived(manager, page):
    page.goto(manager.serve({"a": {}}).url)
    model = card(page, "a")
    thought = {"choices": [{"delta": {"reasoning_content": "Hmm."}}]}
    add_to_prompts(page, words=[thought, "Well", {"error": {"message": "out of blocks", "code": 500}}])
    ask(model, "Hi")
    expect(model.get_by_role("alert")).to_have_text("The request failed: out of blocks")
    expect(model.locator(".answer p")).to_have_text(["Hmm.", "Well"])
    manager.act("a", "disable")
    ask(model, "Hi")
    expect(model.get_by_role("alert")).to_contain_text("the model `a` is disabled")


def test_the_log_follows_its_end_unless_it_is_scrolled_back(manager, page):
    program = manager.write_program(manager.folder / "loud", "seq -f 'line %.0f' 100; exit 1")
    # With no other model, the manager would start the failed one again by itself.
    page.goto(manager.serve({"a": {}, "other": {}}, {"llama.cpp": {"path": program}}).url)
    model = card(page, "a")
    model.get_by_text("Log", exact=True).click()
    log = model.get_by_role("log")
    expect(log).to_have_text("Nothing has been logged yet.")
    for starts in (1, 2):
        manager.act("a", "load")
        expect(log.locator("[data-level=error]")).to_have_count(starts)
        assert log.evaluate("log => log.scrollTop > 0 && log.scrollHeight - log.scrollTop - log.clientHeight < 2")
    log.evaluate("log => log.scrollTop = 100")
    manager.act("a", "load")
    expect(log.locator("[data-level=error]")).to_have_count(3)
    assert log.evaluate("log => log.scrollTop") == 100
    lines = [text.partition(" ")[2] for text in log.locator("[data-level=engine]").all_text_contents()]
    assert lines == [f"line {number}" for number in range(1, 101)] * 3


def test_a_fetch_shows_its_progress(manager, page, files, monkeypatch):
    point_aws_at(monkeypatch, files.url)
    file = manager.write_gguf(manager.folder / "bucket/big.gguf", size=64 << 20)
    files.stall(when=lambda request: request.range and request.range.stop > 48 << 20)
    page.goto(manager.serve({"a": {"source": "s3://bucket/big.gguf"}}).url)
    button(page, "Load a").click()
    expect(page.locator(".note")).to_have_text(re.compile(r"fetched [1-9]\d* MiB of 64 MiB"))
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuemax", str(file.stat().st_size))
    button(page, "Unload a").click()
    expect(page.get_by_role("progressbar")).to_have_count(0)


def test_the_memory_and_why_a_model_stopped(manager, page):
    models = {name: {"memory": "384MiB"} for name in "ab"}
    page.goto(manager.serve(models, memory="512MiB").url)
    expect(page.locator("#memory")).to_contain_text("512 MiB free of 512 MiB")
    for name in "ab":
        manager.act(name, "load")
    expect(page.locator("#memory")).to_contain_text("128 MiB free of 512 MiB")
    expect(card(page, "a").locator(".note")).to_contain_text("`b` needs its memory")
    stopped = datetime.fromtimestamp(manager.models()["a"]["stopped"]["time"], UTC)
    expect(card(page, "a").locator("dl time")).to_contain_text(f"{stopped:%b %-d, %Y, %-I:%M:%S}")


def test_an_old_error_has_its_date_and_its_age_by_the_servers_clock(manager, page):
    def three_days_later(route):
        text, _, server = route.fetch().text().rpartition("data: ")
        server = json.loads(server)
        route.fulfill(body=f"{text}data: {json.dumps(server | {'time': server['time'] + 3 * 86400})}\n\n")

    manager.serve({"a": {"args": ["--exit", "1"]}}).act("a", "load")
    page.route(STATUS, three_days_later)
    page.goto(manager.url)
    failed = datetime.fromtimestamp(manager.models()["a"]["last_error_time"], UTC)
    expect(page.locator(".error time")).to_have_text(re.compile(rf"{failed:%b %-d, %Y, %-I:%M:%S}.* \(3 days ago\)"))
    page.unroute_all(behavior="ignoreErrors")


def test_a_models_warnings_are_shown(manager, page):
    manager.install("transformers")
    folder = manager.safetensors()
    (folder / "model.safetensors.index.json").unlink()
    manager.serve({"a": {"source": folder}}).act("a", "load")
    warnings = manager.models()["a"]["warnings"]
    page.goto(manager.url)
    expect(page.locator(".warning")).to_have_text([f"Warning: {text}" for text in warnings])
    expect(page.locator(".badge")).to_contain_text("warning")
    expect(button(page, "Problems 1")).to_be_visible()


def test_a_rollout_is_shown_under_way_failed_and_done(manager, page):
    manager.serve({"a": {}}).act("a", "load")
    old = manager.models()["a"]["version"]
    page.goto(manager.url)
    expect(page.locator("dl")).to_contain_text(f"Live version{old}")
    new_file = manager.write_gguf(manager.folder / "new.gguf", size=128)
    with manager.holding("start"):
        manager.configure({"a": {"source": new_file, "args": ["--say", "Error: no luck", "--exit", "1"]}})
        expect(page.locator(".badge")).to_have_text("rolling out")
        expect(page.locator(".rollout")).to_contain_text(re.compile("Rolling out .*new.gguf.*The old version serves"))
    expect(page.locator(".badge")).to_have_text("rollout failed")
    expect(page.locator(".rollout .error")).to_contain_text("no luck")
    expect(page.locator(".state")).to_have_text("ready")
    expect(page.locator("dl")).to_contain_text(f"Live version{old}")
    button(page, "Retry a").click()
    manager.wait_event("start", count=3)

    manager.reload({"a": {"source": new_file}})
    new = manager.models()["a"]["version"]
    expect(page.locator(".note")).to_have_text(new)
    expect(page.locator(".start").first).to_contain_text(f"with {new} in place of {old}")
    expect(page.locator(".rollout")).to_have_count(0)


def test_the_reload_button_notices_replaced_files_and_reports_a_bad_config(manager, page):
    manager.serve({"a": {}}).act("a", "load")
    page.goto(manager.url)
    manager.write_gguf(manager.folder / "next.gguf", size=128).replace(manager.gguf)
    button(page, "Reload config").click()
    expect(page.locator("header")).to_contain_text("reloaded at")
    expect(page.locator(".start").first).to_contain_text("in place of")
    manager.write("nonsense")
    button(page, "Reload config").click()
    expect(page.locator("header")).to_contain_text("reload failed at")
    expect(page.locator("#problem .error")).to_contain_text("Not reloaded, bad_config")


def test_aliases_pinning_adapter_errors_and_disabling(manager, page):
    page.goto(manager.serve({"a": {"aliases": ["also"], "pinned": True, "adapters": {"lost": "./lost.gguf"}}}).url)
    expect(page.locator("dl")).to_contain_text("Aliasesalso")
    button(page, "Load a").click()
    expect(page.locator(".badge")).to_have_text(["1 adapter failed", "pinned"])
    expect(page.locator(".error")).to_contain_text("The adapter lost failed, not_found")
    button(page, "Disable a").click()
    expect(page.locator(".badge")).to_have_text(["disabled", "pinned"])
    manager.chat("a").error(503, "unavailable", "disabled")
    expect(button(page, "Enable a")).to_be_focused()
    button(page, "Enable a").click()
    expect(page.locator(".badge")).to_have_text(["pinned"])
    assert manager.chat("a").status == 200


def test_twenty_models_are_one_line_each_and_can_be_filtered(manager, page):
    models = {name: {} for name in TWENTY} | {"model-7": {"source": "./absent"}, "model-9": {"aliases": ["Coder"]}}
    manager.serve(models).act("model-7", "load")
    page.set_viewport_size({"width": 1280, "height": 1080})
    page.goto(manager.url)
    names = page.get_by_role("heading", level=2)
    expect(names).to_have_text(TWENTY)
    expect(names.last).to_be_in_viewport()
    expect(card(page, "model-7").locator(".note")).to_contain_text("absent")
    button(page, "Problems 1").click()
    expect(names).to_have_text(["model-7"])
    page.get_by_label("Filter models").fill("coder")
    expect(page.locator("#models")).to_contain_text("No model matches")
    button(page, "Stopped 19").click()
    expect(names).to_have_text(["model-9"])
    button(page, "Load model-9").press("Enter")
    expect(card(page, "model-9").locator(".state")).to_have_text("ready")
    expect(button(page, "Load model-9")).to_be_focused()


def test_the_keyboard_reaches_every_model(manager, page):
    page.goto(manager.serve({name: {} for name in TWENTY}).url)
    expect(page.locator("section")).to_have_count(20)
    for keys, name in (("/ ArrowDown", "model-1"), ("End ArrowUp", "model-19"), ("Home ArrowDown", "model-2")):
        for key in keys.split():
            page.keyboard.press(key)
        expect(button(page, name)).to_be_focused()
    page.keyboard.press("Enter")
    expect(button(page, "model-2")).to_have_attribute("aria-expanded", "true")
    for key in ("Tab", "Tab", "Enter", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type("a/b")
    wait_for_redraws(page)
    expect(page.get_by_label("Prompt for model-2")).to_have_value("a/b")
    page.keyboard.press("Escape")
    expect(button(page, "model-2")).to_be_focused()
    manager.configure({name: {} for name in TWENTY if name != "model-2"})
    expect(button(page, "model-3")).to_be_focused()


def test_a_phone_needs_no_sideways_scrolling(manager, page):
    long = "organisation/" + "long" * 20
    models = {name: {} for name in TWENTY} | {long: {"args": ["--say", "Error: " + "x" * 300, "--exit", "1"]}}
    manager.serve(models).act(long, "load")
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(manager.url)
    assert card(page, "model-1").bounding_box()["height"] < 64
    assert button(page, "Load model-1").bounding_box()["height"] >= 40
    button(page, long).click()
    for panel in ("The engine's log", "Try it", "Log"):
        page.get_by_text(panel, exact=True).click()
    expect(page.get_by_role("log")).to_contain_text("xxx")
    beyond = (
        "all => all.filter(element => element.getBoundingClientRect().right > 320).map(element => element.outerHTML)"
    )
    assert page.locator("#page *").evaluate_all(beyond) == []
