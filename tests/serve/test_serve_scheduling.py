"""The scheduler's wiring: requests, signals and timers reach it, and its decisions reach real processes.

The decisions themselves, and all that depends on how much time has passed, are tested in Rust with the time passed in
(crates/weightlift-serve/src/scheduler/policy/tests). A test here holds an engine at a known point and waits for a
condition, so it passes however slow the machine is.
"""

import os
import signal
import socket

import pytest
from serve.managed import descendants, finish, is_alive
from servers import free_port
from support import command, eventually

ONE_FITS = {"memory": "1500MiB"}
TWO_FIT = {"memory": "2500MiB"}


def sized(*names):
    """Models that each reserve 1 GiB."""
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


def test_the_server_is_not_ready_until_it_has_preloaded(manager):
    with manager.holding("start"):
        manager.serve({"a": {"preload": True}, "b": {}})
        manager.wait_event("start", "a")
        manager.get("/ready").error(503, "unavailable", "preloading")
        assert manager.get("/health").status == 200
    eventually(lambda: manager.get("/ready").status == 200)
    assert manager.states() == {"a": "ready", "b": "stopped"}


def test_a_server_whose_every_model_has_failed_is_not_ready_until_one_is_repaired(manager):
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


def test_the_least_recently_used_model_is_evicted(manager):
    manager.serve(sized("a", "b", "c"), **TWO_FIT)
    pids = {}
    for name in "aba":
        pids[name] = manager.chat(name).json["pid"]
        manager.wait_for(name, running=0)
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


def test_200_clients_of_three_models_that_do_not_fit_together_are_all_answered(manager):
    manager.serve(sized("a", "b", "c"), **ONE_FITS)
    names = ["abc"[number % 3] for number in range(200)]
    with manager.holding("start"):
        waiting = [manager.begin_chat(name, user=str(number)) for number, name in enumerate(names)]
        for name in "abc":
            manager.wait_for(name, queued=names.count(name))
        first = manager.wait_event("start")
        assert sum(bool(model["memory"]["reserved"]) for model in manager.models().values()) == 1
    second = manager.wait_event("start", count=2)
    assert not is_alive(first["pid"])
    manager.wait_event("start", count=3)
    assert not is_alive(second["pid"])
    answers = [finish(connection).json["choices"][0]["message"]["content"] for connection in waiting]
    assert answers == [f"{name} to {number}" for number, name in enumerate(names)]
    assert len(manager.events("start")) == 3 and len(manager.events("request")) == 200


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
    manager.serve({"a": {"args": ["--child"]}, "b": {}}, drain_timeout="1h")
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


def test_a_shutdown_waits_no_longer_than_drain_timeout(manager):
    manager.serve({"a": {}}, drain_timeout="100ms")
    with manager.holding("reply"):
        waiting = manager.begin_chat("a")
        manager.wait_event("request")
        manager.process.terminate()
        finish(waiting).error(502, "cancelled", "drain_timeout")
        assert manager.process.wait(60) == 0


def test_a_manager_that_fails_while_it_preloads_exits_with_only_that_error(manager):
    """`runpod` opens the port for health checks after its model has begun to start."""
    manager.install("vllm", "1.0+cpu")
    with socket.create_server(("127.0.0.1", 0)) as taken, manager.holding("start"):
        variables = {
            "PYTHONPATH": os.pathsep.join([str(manager.site), os.environ.get("PYTHONPATH", "")]),
            "BASE_PATH": manager.folder / "volume",
            "MODEL_NAME": manager.safetensors(),
            "PORT": free_port(),
            "PORT_HEALTH": taken.getsockname()[1],
        }
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        done = command("runpod", "--host", "127.0.0.1", env=environment, timeout=200)
    assert done.returncode == 1 and done.stderr.count("error[") == 1 and "cannot listen" in done.stderr, done.stderr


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
