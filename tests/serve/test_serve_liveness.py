"""Engines that stop answering, and those that only seem to."""

import json
import os
import signal

from serve.managed import finish, is_alive
from support import eventually

QUICK = {"stall_timeout": "1s"}


def test_a_frozen_engine_is_replaced_and_its_requests_are_told_why(manager):
    manager.serve({"a": {}}, **QUICK)
    pid = manager.chat("a").json["pid"]
    with manager.holding("stream"):
        stream = manager.begin_chat("a", stream=True)
        manager.wait_event("request", count=2)
        os.kill(pid, signal.SIGSTOP)
        manager.chat("a").error(502, "engine_failed", "has not answered", "stall_timeout")
        assert "has not answered" in json.loads(finish(stream).text.split("data: ")[-1])["error"]["message"]
    assert manager.chat("a").json["pid"] != pid and not is_alive(pid)


def test_a_frozen_engine_is_replaced_before_any_request_meets_it(manager):
    manager.serve({"a": {}}, **QUICK)
    os.kill(manager.chat("a").json["pid"], signal.SIGSTOP)
    manager.wait_event("start", count=2)
    assert "has not answered" in manager.wait_for("a", state="ready")["last_error"]["message"]


def test_an_engine_that_passes_its_health_check_and_makes_no_token_is_replaced(manager):
    manager.serve({"a": {}}, **QUICK)
    manager.chat("a")
    with manager.holding("reply"), manager.holding("token"):
        manager.chat("a").error(502, "engine_failed", "has not answered")
    assert manager.chat("a").status == 200


def test_an_engine_that_spins_after_its_clients_have_left_is_replaced(manager):
    spin = "import threading\ndef spin():\n while True: pass\nthreading.Thread(target=spin, daemon=True).start()"
    manager.serve({"a": {"args": ["--run", spin]}}, **QUICK)
    manager.chat("a")
    with manager.holding("reply"), manager.holding("token"):
        waiting = manager.begin_chat("a")
        manager.wait_event("probed", count=2)
        waiting.close()
        eventually(lambda: "has not answered" in manager.log)


def test_a_long_generation_is_not_taken_for_a_freeze(manager):
    manager.serve({"a": {"args": ["--note-checks"]}}, **QUICK)
    pid = manager.chat("a").json["pid"]
    with manager.holding("reply"):
        waiting = manager.begin_chat("a")
        # Four checks make one timeout.
        manager.wait_event("checked", count=len(manager.events("checked")) + 12)
    assert finish(waiting).json["pid"] == pid


def test_checks_do_not_keep_an_idle_model_running(manager):
    manager.serve({"a": {"idle": "1s"}}, **QUICK)
    manager.chat("a")
    assert manager.wait_for("a", state="stopped")["stopped"]["reason"] == "it is idle"


def test_an_engines_log_of_the_probes_is_not_progress(manager):
    manager.serve({"a": {"args": ["--health-status", "503", "--access-log"]}}, **QUICK)
    manager.chat("a").error(503, "engine_failed", "stalled")


def test_the_server_is_not_ready_while_no_model_can_answer(manager):
    manager.serve({"lost": {"source": "lost.gguf"}, "a": {}})
    assert manager.chat("lost").status == 503 and manager.get("/ready").status == 200
    manager.act("a", "disable")
    assert manager.get("/ready").status == 503 and manager.get("/health").status == 200
    manager.act("a", "enable")
    assert manager.get("/ready").status == 200


def test_a_pinned_model_stays_and_a_preloaded_one_comes_back(manager):
    size = {"memory": "400MiB"}
    models = {"pinned": {"pinned": True, **size}, "preloaded": {"preload": True, **size}, "guest": size}
    manager.serve({**models, "large": {"memory": "900MiB"}}, memory="1GiB")
    pid = manager.chat("pinned").json["pid"]
    manager.wait_for("preloaded", state="ready")
    manager.chat("preloaded")
    assert manager.chat("guest").status == 200
    assert "`guest` needs its memory" in manager.wait_for("preloaded", state="stopped")["stopped"]["reason"]
    manager.chat("large").error(503, "out_of_memory", "pinned")
    manager.act("guest", "unload")
    eventually(lambda: manager.states()["preloaded"] == "ready")
    assert manager.chat("pinned").json["pid"] == pid
