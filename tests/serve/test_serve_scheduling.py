"""Starts, stops, queues and swaps."""

import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from serve.managed import descendants, finish, is_alive
from support import eventually

ONE_FITS = {"memory": "1500MiB"}
TWO_FIT = {"memory": "2500MiB"}


def sized(*names):
    return {name: {"memory": "1GiB"} for name in names}


def test_one_start_serves_all_who_wait_and_ready_means_a_token(manager):
    manager.serve({"a": {}})
    assert (manager.states(), manager.events("start")) == ({"a": "stopped"}, [])
    with manager.holding("token"):
        waiting = [manager.begin_chat("a", user=str(number)) for number in range(5)]
        manager.wait_event("probed")
        manager.wait_for("a", state="starting", queued=5)
        assert manager.events("request") == []
    answers = [finish(connection).json["choices"][0]["message"]["content"] for connection in waiting]
    assert answers == [f"a to {number}" for number in range(5)]
    assert len(manager.events("start")) == 1
    (start,) = manager.wait_for("a", state="ready", running=0)["starts"]
    assert {span["phase"] for span in start["phases"]} == {"open", "fetch", "memory", "load", "first_token"}
    assert start["outcome"] == "ready"
    assert all(0 <= span["start"] <= span["end"] <= start["seconds"] for span in start["phases"])


def test_an_idle_model_scales_to_zero_although_it_is_probed(manager):
    manager.serve({"a": {"idle": "300ms"}})
    pid = manager.chat("a").json["pid"]

    def probe():
        assert all(manager.get(path).status == 200 for path in ("/health", "/ready", "/metrics", "/v1/models/a", "/"))
        return manager.states() == {"a": "stopped"}

    eventually(probe)
    assert probe() and not is_alive(pid) and len(manager.events("start")) == 1
    assert manager.chat("a").json["pid"] != pid


def test_a_stream_holds_its_model_past_the_idle_time(manager):
    manager.serve({"a": {"idle": 0}, "b": {"idle": "300ms"}})
    with manager.holding("stream"):
        stream = manager.begin_chat("a", stream=True)
        manager.wait_event("request", "a")
        manager.chat("b")
        manager.wait_for("b", state="stopped")
        assert manager.states()["a"] == "ready"
    assert finish(stream).text.endswith("data: [DONE]\n\n")
    manager.wait_for("a", state="stopped")


def test_the_server_is_not_ready_until_it_has_preloaded(manager):
    with manager.holding("start"):
        manager.serve({"a": {"preload": True}, "b": {}})
        manager.wait_event("start", "a")
        manager.get("/ready").error(503, "unavailable", "preloading")
        assert manager.get("/health").status == 200
    eventually(lambda: manager.get("/ready").status == 200)
    assert manager.states() == {"a": "ready", "b": "stopped"}


def test_a_server_whose_every_model_has_failed_is_not_ready_until_one_is_mended(manager):
    broken = {"source": manager.folder / "late.gguf", "preload": True}
    manager.serve({"a": broken, "b": {}})
    manager.wait_for("a", state="failed")
    assert manager.get("/ready").status == 200
    manager.reload({"a": broken})
    assert "late.gguf" not in str(manager.get("/ready").error(503, "unavailable", "`not_found`"))
    with manager.holding("start"):
        manager.gguf.rename(broken["source"])
        manager.wait_event("start", "a")
        assert manager.get("/ready").status == 503
    eventually(lambda: manager.get("/ready").status == 200)


def test_the_queue_and_the_wait_are_bounded(manager):
    manager.serve({"a": {}}, max_queue=2)
    with manager.holding("start"):
        first, second = manager.begin_chat("a"), manager.begin_chat("a")
        manager.wait_for("a", queued=2)
        full = manager.chat("a")
        full.error(429, "unavailable", "2 requests", "max_queue")
        second.close()
        manager.wait_for("a", queued=1)
        manager.reload({"a": {}}, max_queue=2, max_wait="200ms")
        late = manager.chat("a")
        late.error(503, "unavailable", "max_wait")
        assert full.headers["Retry-After"] == late.headers["Retry-After"] == "1"
    assert finish(first).status == 200
    assert len(manager.events("start")) == len(manager.events("request")) == 1


def test_the_least_recently_used_model_makes_way(manager):
    manager.serve(sized("a", "b", "c"), **TWO_FIT)
    pids = {name: manager.chat(name).json["pid"] for name in "aba"}
    with manager.holding("start"):
        waiting = manager.begin_chat("c")
        manager.wait_event("start", "c")
        assert not is_alive(pids["b"])
    assert finish(waiting).status == 200
    assert manager.states() == {"a": "ready", "b": "stopped", "c": "ready"}
    assert manager.models()["c"]["memory"]["reserved"] == {"host": 1 << 30}


def test_a_swap_waits_for_the_stream_and_lets_nobody_else_in(manager):
    manager.serve(sized("a", "b"), swap_grace=0, **ONE_FITS)
    with manager.holding("stream"):
        stream = manager.begin_chat("a", stream=True, user="first")
        manager.wait_event("request", "a")
        other = manager.begin_chat("b", user="second")
        manager.wait_for("a", state="draining")
        again = manager.begin_chat("a", user="third")
        manager.wait_for("a", queued=1)
        assert manager.events("start", "b") == []
    assert finish(stream).text.endswith("data: [DONE]\n\n")
    assert finish(other).status == finish(again).status == 200
    assert [event["tag"] for event in manager.events("request")] == ["first", "second", "third"]


def test_a_busy_model_takes_requests_during_the_grace_period(manager):
    manager.serve(sized("a", "b"), swap_grace="1h", **ONE_FITS)
    with manager.holding("stream"):
        stream = manager.begin_chat("a", stream=True)
        manager.wait_event("request", "a")
        other = manager.begin_chat("b")
        eventually(
            lambda: any(span["phase"] == "memory" for span in manager.wait_for("b", queued=1)["starts"][0]["phases"])
        )
        assert manager.chat("a").status == 200
    assert finish(stream).status == finish(other).status == 200
    assert [event["model"] for event in manager.events("start")] == ["a", "b"]


@pytest.mark.parametrize("max_queue", [256, 20])
def test_200_clients_of_three_models_that_do_not_fit_are_all_answered(manager, max_queue):
    """Clients that have had their answers keep their model busy until every other client has had its own."""
    manager.serve(sized("a", "b", "c"), swap_grace="200ms", max_queue=max_queue, **ONE_FITS)
    answered, statuses, done, most_alive = Counter(), Counter(), threading.Event(), [0]
    lock, deadline = threading.Lock(), time.monotonic() + 200

    def client(number):
        name = "abc"[number % 3]
        while not done.is_set() and time.monotonic() < deadline:
            reply = manager.chat(name, user=str(number), pause=0.02)
            if reply.status == 200:
                assert reply.json["choices"][0]["message"]["content"] == f"{name} to {number}"
            else:
                time.sleep(0.2)
            with lock:
                statuses[reply.status] += 1
                answered[number] += reply.status == 200
                if len(answered) == 200 and min(answered.values()) >= 2:
                    done.set()

    with ThreadPoolExecutor(200) as pool:
        clients = [pool.submit(client, number) for number in range(200)]
        while not all(future.done() for future in clients):
            most_alive.append(sum(is_alive(event["pid"]) for event in manager.events("start")[-3:]))
            time.sleep(0.2)
    for future in clients:
        future.result()
    assert done.is_set() and max(most_alive) == 1
    assert set(statuses) == ({200} if max_queue == 256 else {200, 429})
    assert len(manager.events("request")) == statuses[200]


def test_the_measured_peak_replaces_the_estimate(manager):
    cache = {"block_count": 4, "attention__head_count": 8, "attention__head_count_kv": 2, "embedding_length": 512}
    source = manager.write_gguf(manager.folder / "shaped.gguf", context_length=1000, **cache)
    manager.serve({"small": {"source": source}, "large": {"args": ["--ballast", "400"]}})

    def reserved(name):
        return manager.models()[name]["memory"]["reserved"].get("host", 0)

    with manager.holding("start"):
        waiting = manager.begin_chat("small")
        manager.wait_event("start")
        keys_and_values = 1000 * 4 * 2 * (2 * 64) * 2
        assert reserved("small") == source.stat().st_size + keys_and_values + (256 << 20)
    assert finish(waiting).status == manager.chat("large").status == 200
    eventually(lambda: reserved("small") < 100 << 20 and reserved("large") > 400 << 20)
    manager.act("large", "unload")
    assert reserved("large") == 0
    manager.act("large", "load")
    assert reserved("large") > 400 << 20


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_cancels_its_generation(manager, stream):
    manager.serve({"a": {}})
    with manager.holding("stream" if stream else "reply"):
        connection = manager.begin_chat("a", stream=stream)
        manager.wait_event("request")
        connection.close()
        manager.wait_event("hung up")
        manager.wait_for("a", running=0, state="ready")


def test_unload_drains_a_model_or_calls_its_start_off(manager):
    manager.serve({"org/a": {}})
    assert manager.request("POST", "/api/models/org/a/load").json["state"] == "ready"
    with manager.holding("stream"):
        stream = manager.begin_chat("org/a", stream=True)
        manager.wait_event("request")
        unloading = manager.send("POST", "/api/models/org%2Fa/unload")
        manager.wait_for("org/a", state="draining")
    assert finish(stream).text.endswith("data: [DONE]\n\n")
    assert finish(unloading).json["state"] == "stopped"
    with manager.holding("start"):
        waiting = manager.begin_chat("org/a")
        pid = manager.wait_event("start", count=2)["pid"]
        assert manager.act("org/a", "unload").json["starts"][-1]["outcome"] == "cancelled"
        finish(waiting).error(503, "cancelled", "unloaded")
        assert not is_alive(pid)


def test_a_crashed_engine_is_started_again_and_its_children_are_ended(manager):
    manager.serve({"a": {"args": ["--child"]}})
    manager.chat("a")
    first = manager.wait_event("start")
    os.kill(first["pid"], signal.SIGSEGV)
    second = manager.wait_event("start", count=2)
    error = manager.wait_for("a", state="ready")["last_error"]
    assert (error["code"], error["phase"]) == ("engine_failed", "serving") and "SIGSEGV" in error["message"]
    assert manager.chat("a").json["pid"] == second["pid"] and not is_alive(first["child"])


def test_sigterm_answers_what_was_accepted_and_refuses_the_rest(manager):
    manager.serve({"a": {"args": ["--child"]}, "b": {}})
    with manager.holding("stream"):
        stream = manager.begin_chat("a", stream=True)
        manager.wait_event("request")
        with manager.holding("start"):
            queued = manager.begin_chat("b")
            manager.wait_event("start", "b")
            processes = descendants(manager.process.pid)
            manager.process.terminate()
            eventually(lambda: manager.get("/ready").status == 503)
            manager.chat("a").error(503, "unavailable", "shutting down")
        assert finish(queued).status == 200
    assert finish(stream).text.endswith("data: [DONE]\n\n")
    assert manager.process.wait(60) == 0
    assert len(processes) >= 3 and not any(map(is_alive, processes))


def test_a_drain_has_an_end(manager):
    manager.serve({"a": {}}, drain_timeout="100ms")
    with manager.holding("reply"):
        waiting = manager.begin_chat("a")
        manager.wait_event("request")
        manager.process.terminate()
        finish(waiting).error(502, "cancelled", "drain_timeout")
        assert manager.process.wait(60) == 0


def test_after_sigkill_of_the_manager_no_process_is_left(manager):
    manager.install("transformers")
    forked = {"source": manager.safetensors(), "args": ["--child"]}
    manager.serve({"plain": {"args": ["--child"]}, "forked": forked, "starting": {}})
    assert manager.chat("plain").status == manager.chat("forked").status == 200
    with manager.holding("start"):
        waiting = manager.begin_chat("starting")
        manager.wait_event("start", "starting")
        processes = descendants(manager.process.pid)
        noted = {event[key] for event in manager.events("start") for key in ("pid", "child")} - {None}
        assert len(noted) == 5 and noted < set(processes)
        manager.process.kill()
        eventually(lambda: not any(map(is_alive, processes)))
    waiting.close()
