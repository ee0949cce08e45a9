"""Histograms, the engines' own metrics, request ids and the access log."""

import json
import os
import re
import signal
import time

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from serve.managed import finish
from support import eventually


def access_log(manager, count):
    """Waits for so many lines of the JSON log about requests."""

    def lines():
        found = [line for line in map(json.loads, manager.log.split("\n")[:-1]) if line["level"] == "access"]
        return len(found) >= count and found

    return eventually(lines)


def test_histograms_time_each_request_and_start(manager):
    manager.serve({"a": {"aliases": ["alias"]}, "lost": {"source": "./absent"}})
    assert manager.metrics()["request_seconds_count", "a"] == 0
    with manager.holding("stream"):
        with manager.holding("start"):
            connection = manager.begin_chat("alias", stream=True)
            manager.wait_event("start")
            time.sleep(0.3)
        response = connection.getresponse()
        response.readline()
        time.sleep(0.3)
    response.read()
    connection.close()
    assert (manager.chat("lost").status, manager.act("a", "load").status) == (503, 200)

    found = manager.metrics()
    names = ["request_wait_seconds", "time_to_first_byte_seconds", "request_seconds", "start_duration_seconds"]
    wait, first_byte, whole, start = (found[f"{name}_sum", "a"] for name in names)
    assert 0.3 < wait < first_byte < whole - 0.3 and start > 0.3
    for name in names:
        assert [found[f"{name}_bucket", "a", bound] for bound in ("+Inf", "600")] == [1, 1]
    assert found["request_seconds_bucket", "a", "0.5"] == 0
    assert [found[f"{name}_count", "lost"] for name in names] == [1, 0, 1, 0]
    manager.reload({"b": {}})
    eventually(lambda: 'model="a"' not in manager.get("/metrics").text)


def test_rollouts_versions_adapters_and_disabling_are_shown(manager):
    manager.serve({"a": {"preload": True}, "off": {"disabled": True}})
    first = manager.wait_for("a", state="ready")["version"]
    found = manager.metrics()
    assert (found["model_version_info", "a", first], found["model_disabled", "a"], found["model_disabled", "off"]) == (
        1,
        0,
        1,
    )

    manager.configure({"a": {"source": "./absent"}})
    assert manager.request("POST", "/api/reload").status == 422
    found = manager.metrics()
    assert found["rollout_error", "a", "not_found"] == 1 <= found["rollout_failures_total", "a", "not_found"]
    assert found["rollouts_total", "a"] == found["rollout_in_progress", "a"] == 0

    with manager.holding("start"):
        manager.configure({"a": {"source": manager.write_gguf(manager.folder / "next.gguf", 128)}})
        manager.wait_event("start", count=2)
        assert manager.metrics()["rollout_in_progress", "a"] == 1
    eventually(lambda: manager.metrics()["rollouts_total", "a"] == 1)
    found = manager.metrics()
    assert not {("rollout_error", "a", "not_found"), ("model_version_info", "a", first)} & found.keys()
    assert found["model_version_info", "a", manager.models()["a"]["version"]] == 1


def test_an_adapter_that_failed_is_shown(manager):
    manager.install("vllm", "1.0+cpu")
    manager.serve({"a": {"source": manager.safetensors(), "adapters": {"sql": "./absent"}}})
    assert manager.chat("a").status == 200 and manager.metrics()["adapter_error", "a", "sql", "not_found"] == 1


def engine_page(tokens):
    registry = CollectorRegistry()
    Counter("vllm:tokens", "Made\nso far.", ["model_name"], registry=registry).labels('a "},\\\n').inc(tokens)
    Histogram("vllm:latency_seconds", "Latency.", buckets=[1], registry=registry).observe(tokens)
    return generate_latest(registry).decode()


def test_the_engines_metrics_are_merged_and_labelled(manager):
    odd = 'b "c" \\n'
    pages = {"a": engine_page(1), odd: engine_page(2)}
    damage = '<html>\n{}\nno_value\ntext{a="b"} c\nopen{a="b} 1\ntwice{a="1",a="2"} 1\nweightlift_config_error 7\n'
    (manager.folder / "metrics-a").write_text(pages["a"] + damage + 'own{model="x",} 3 1700000000\nbare -nan\n')
    (manager.folder / f"metrics-{odd}").write_text(pages[odd] + "# TYPE own counter\nown 1\n")
    manager.serve({"a": {}, odd: {}, "stopped": {}})
    assert all(manager.chat(name).status == 200 for name in pages)

    text = manager.get("/metrics").text
    merged = [family for family in text_string_to_metric_families(text) if not family.name.startswith("weightlift_")]
    families = {family.name: family for family in merged}
    assert len(families) == len(merged) and text.count("\nweightlift_config_error") == 1
    for model, page in pages.items():
        for family in text_string_to_metric_families(page):
            found = families[family.name]
            assert (found.type, found.documentation) == (family.type, family.documentation)
            expected = [sample._replace(labels={**sample.labels, "model": model}) for sample in family.samples]
            assert [sample for sample in found.samples if sample.labels["model"] == model] == expected
    assert {name for name in families if not name.startswith("vllm:")} == {"own", "bare"}
    assert [sample[1:3] for sample in families["own"].samples] == [({"model": "a", "exported_model": "x"}, 3)]
    assert 'bare{model="a"} NaN\n' in text and manager.events("start", "stopped") == []


def test_a_frozen_engine_does_not_hold_the_scrape_up(manager):
    for name in "ab":
        (manager.folder / f"metrics-{name}").write_text("tokens 5\n")
    manager.serve({"a": {}, "b": {}})
    pid = manager.chat("a").json["pid"]
    manager.chat("b")
    os.kill(pid, signal.SIGSTOP)
    scrapes = [manager.send("GET", "/metrics") for _ in range(50)]
    assert all(finish(scrape).status == 200 for scrape in scrapes) and len(manager.events("scraped", "b")) < 25
    found = manager.metrics()
    os.kill(pid, signal.SIGCONT)
    assert (found["engine_metrics_up", "a"], found["engine_metrics_up", "b"], found["tokens", "b"]) == (0, 1, 5)
    assert found["model_state", "a", "ready"] == 1 and ("tokens", "a") not in found


def test_scrapes_do_not_keep_a_model_running(manager):
    (manager.folder / "metrics-a").write_text("tokens 5\n")
    manager.serve({"a": {"idle": "2s"}})
    manager.chat("a")
    eventually(lambda: manager.metrics()["model_state", "a", "stopped"])
    assert manager.events("scraped") and ("tokens", "a") not in manager.metrics() and len(manager.events("start")) == 1


def test_a_request_id_reaches_the_engine_the_reply_and_the_log(manager):
    manager.serve({"a": {}})
    seen = []
    for given in ("Root=1-abc;x", None, None, "", "two words", 'a"b', "é", "x" * 129):
        reply = manager.chat("a", headers={} if given is None else {"X-Request-Id": given})
        assert reply.headers.get_all("x-request-id") == [reply.json["headers"]["x-request-id"]]
        seen.append(reply.headers["x-request-id"])
    assert seen[0] == "Root=1-abc;x" and all(re.fullmatch("[0-9a-f]{32}", made) for made in seen[1:])
    assert len(set(seen)) == len(seen)
    for path in ("/health", "/absent"):
        assert manager.get(path, headers={"x-request-id": "7"}).headers["x-request-id"] == "7"
    line = (
        r"\[a\] POST /v1/chat/completions 200 [\d.]+s id=(\S+) client=127.0.0.1 bytes=\d+ wait=\S+s first_byte=\S+s\n"
    )
    eventually(lambda: sorted(re.findall(line, manager.log)) == sorted(seen))


def test_the_access_log_says_how_each_request_ended_and_nothing_private(manager):
    manager.configure({"a": {"aliases": ["alias"]}, "lost": {"source": "./absent"}}, api_keys=["private-key"])
    manager.start("--config", manager.config, "--json")

    def begin(name, model, path="/v1/completions?token=private", key="private-key", **fields):
        headers = {"x-request-id": name, "Authorization": f"Bearer {key}", "User-Agent": "private"}
        return manager.send("POST", path, {"model": model, "prompt": "private", **fields}, headers)

    size = len(finish(begin("good", "alias")).text)
    finish(begin("unknown", "private"))
    finish(begin("failed", "lost"))
    finish(begin("key", "a", key="private-guess"))
    finish(begin("url", "a", path="/v1/models/https://me:private@host/m"))
    assert all(manager.get(path).status == 200 for path in ("/health", "/ready", "/metrics"))
    with manager.holding("reply"):
        left = begin("left", "a")
        manager.wait_event("request", count=2)
        left.close()
        access_log(manager, 6)
    with manager.holding("stream"):
        left, broken = begin("left-stream", "a", stream=True), begin("broken", "a", stream=True)
        responses = [connection.getresponse() for connection in (left, broken)]
        responses[0].close()
        left.close()
        access_log(manager, 7)
        os.kill(manager.events("start")[0]["pid"], signal.SIGKILL)
        responses[1].read()
        broken.close()

    lines = {line["request_id"]: line for line in access_log(manager, 8)}
    assert {name: (line.get("model"), line["status"], line.get("code")) for name, line in lines.items()} == {
        "good": ("a", 200, None),
        "unknown": (None, 404, "not_found"),
        "failed": ("lost", 503, "not_found"),
        "key": (None, 401, "access_denied"),
        "url": (None, 405, "not_found"),
        "left": ("a", 499, "client_closed"),
        "left-stream": ("a", 200, "client_closed"),
        "broken": ("a", 200, "engine_failed"),
    }
    good = lines["good"]
    assert [good[key] for key in ("method", "path", "requested", "bytes")] == ["POST", "/v1/completions", "alias", size]
    assert 0 < good["wait_seconds"] < good["first_byte_seconds"] < good["seconds"]
    assert "private" not in manager.log.replace(str(manager.folder), "")


def test_the_access_log_is_whole_after_a_shutdown_and_can_be_turned_off(manager):
    for is_on in (True, False):
        manager.serve({"a": {}}, access_log=is_on)
        for _ in range(20):
            manager.get("/v1/models")
        manager.stop()
        assert manager.log.count("GET /v1/models 200") == 20 * is_on
