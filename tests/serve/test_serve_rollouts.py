"""New versions, bad versions and adapters, while a model serves."""

import json

import pytest
from serve.managed import finish, is_alive
from serve.traffic import Traffic
from support import eventually

# Room for one engine with this `memory`, and not for two.
TIGHT = {"server": {"memory": "1GiB"}, "model": {"memory": "600MiB"}}
ROOMY = {"server": {}, "model": {}}


def publish(manager, name, number):
    """Writes a model to the bucket, and returns its size, by which the engine's answers tell it from others."""
    return manager.write_gguf(manager.folder / f"bucket/{name}.gguf", size=64 * number).stat().st_size


def served_size(manager):
    reply = manager.chat("a")
    assert reply.status == 200, reply.text
    return reply.json["model_size"]


def reload(manager):
    return manager.request("POST", "/api/reload")


@pytest.mark.parametrize("room", [ROOMY, TIGHT], ids=["beside", "swap"])
def test_a_good_rollout_bad_ones_and_a_rollback_fail_no_request(manager, bucket, room):
    def configure(name, *args):
        model = {"source": f"s3://bucket/{name}.gguf", "args": list(args), **room["model"]}
        manager.configure({"a": model}, **room["server"])

    first, second = publish(manager, "first", 1), publish(manager, "second", 2)
    configure("first")
    manager.start()
    with Traffic(lambda: served_size(manager)) as traffic:
        traffic.next_answers()
        configure("second")
        assert reload(manager).status == 200
        assert traffic.next_answers() == [second] * 3

        configure("typo")
        reload(manager).error(422, "not_found", "typo.gguf", "the old one stays")
        configure("first", "--say", "error: invalid argument: --oops", "--exit", "1")
        reload(manager).error(422, "bad_config", "--oops", "the old one stays")
        assert len(manager.events("start")) == 2, "a mistyped flag costs the engine that serves nothing"
        configure("first", "--say", "error: invalid argument: --oops", "--exit", "1", "--parses")
        reload(manager).error(422, "bad_config", "--oops", "the old one stays")
        model = manager.models()["a"]
        assert (model["state"], model["source"]) == ("ready", "s3://bucket/second.gguf")
        assert model["rollout"]["state"] == "failed" and "--oops" in model["rollout"]["error"]["message"]
        assert traffic.next_answers() == [second] * 3 and manager.get("/ready").status == 200

        configure("first")
        assert reload(manager).status == 200 and manager.models()["a"]["rollout"] is None
        traffic.next_answers()
    assert traffic.changes() == [first, second, first]
    eventually(lambda: sum(is_alive(start["pid"]) for start in manager.events("start")) == 1)


def test_the_old_engine_serves_until_the_new_one_has_made_a_token_and_finishes_its_stream(manager):
    manager.serve({"a": {}})
    old = manager.chat("a").json["pid"]
    with manager.holding("stream"):
        stream = manager.begin_chat("a", stream=True)
        manager.wait_event("request", count=2)
        with manager.holding("token"):
            manager.configure({"a": {"args": ["--new"]}})
            manager.wait_event("probed", count=2)
            assert manager.chat("a").json["pid"] == old and manager.models()["a"]["rollout"]["state"] == "starting"
        manager.wait_for("a", rollout=None)
        assert manager.chat("a").json["pid"] != old and is_alive(old)
    assert finish(stream).text.endswith("data: [DONE]\n\n")
    eventually(lambda: not is_alive(old))


def test_a_stream_that_outlasts_the_drain_timeout_ends_with_an_error(manager):
    manager.serve({"a": {}}, drain_timeout="0.2s")
    with manager.holding("stream"):
        stream = manager.begin_chat("a", stream=True)
        manager.wait_event("request")
        manager.reload({"a": {"args": ["--new"]}}, drain_timeout="0.2s")
        error = json.loads(finish(stream).text.split("data: ")[-1])["error"]
    assert "drain_timeout" in error["hint"] and manager.chat("a").status == 200


@pytest.mark.parametrize("source", ["s3://bucket/a.gguf", "bucket/a.gguf"])
def test_a_reload_notices_replaced_files_and_says_which_version_is_live(manager, bucket, source):
    publish(manager, "a", 1)
    manager.serve({"a": {"source": source}})
    pid, first = manager.chat("a").json["pid"], manager.models()["a"]["version"]
    assert reload(manager).status == 200
    assert manager.chat("a").json["pid"] == pid and len(manager.models()["a"]["starts"]) == 1

    size = publish(manager, "a", 2)
    assert reload(manager).status == 200 and served_size(manager) == size
    second = manager.models()["a"]["version"]
    assert first != second and f"serving {second}, in place of {first}" in manager.log


def test_a_start_that_takes_another_version_says_so(manager, bucket):
    publish(manager, "a", 1)
    manager.serve({"a": {"source": "s3://bucket/a.gguf"}})
    first = manager.act("a", "load").json["version"]
    manager.act("a", "unload")
    publish(manager, "a", 2)
    model = manager.act("a", "load").json
    assert (model["starts"][-1]["version"], model["starts"][-1]["previous_version"]) == (model["version"], first)


def test_a_swap_to_bad_files_brings_the_old_ones_back_from_the_cache(manager, bucket):
    size = publish(manager, "a", 1)
    model = {"source": "s3://bucket/a.gguf", "args": ["--refuse-size", str(size + 64)], **TIGHT["model"]}
    manager.serve({"a": model}, **TIGHT["server"])
    with Traffic(lambda: served_size(manager)) as traffic:
        traffic.next_answers()
        assert publish(manager, "a", 2) == size + 64
        reload(manager).error(422, "engine_failed", "the old one stays")
        traffic.next_answers()
    assert traffic.changes() == [size] and len(manager.events("start")) == 3


def test_an_alias_reaches_the_model_and_can_be_moved_without_a_restart(manager):
    manager.serve({"a": {"aliases": ["default"]}, "b": {}})
    pids = {name: manager.chat(name).json["pid"] for name in "ab"}
    assert manager.chat("default").json["pid"] == pids["a"]
    manager.reload({"a": {}, "b": {"aliases": ["default"]}})
    assert manager.chat("default").json["pid"] == pids["b"] and len(manager.events("start")) == 2


@pytest.fixture
def with_adapters(manager):
    """Returns a function that gives the config of a vLLM with adapters, each given by its own config."""
    manager.install("vllm", "1.0+cpu")
    source = manager.safetensors()

    def models(**adapters):
        for name, config in adapters.items():
            path = manager.folder / name / "adapter_config.json"
            if not path.exists():
                manager.safetensors(name)
            path.write_text(json.dumps(config))
        return {"a": {"source": source, "adapters": {name: manager.folder / name for name in adapters}}}

    return models


def test_adapters_come_and_go_without_a_restart_and_a_bad_one_fails_alone(manager, with_adapters):
    manager.serve(with_adapters(poet={"r": 8}))
    pid = manager.chat("poet").json["pid"]
    models = with_adapters(sql={"r": 16}, broken={"r": 8, "bad": True})
    models["a"]["adapters"]["lost"] = manager.folder / "lost"
    manager.configure(models)
    reload(manager).error(422, "engine_failed", "`broken`", "its shapes are wrong")
    manager.chat("broken").error(503, "engine_failed", "its shapes are wrong")
    manager.chat("lost").error(503, "not_found", "the adapter `lost`")
    manager.chat("poet").error(404, "not_found")
    assert manager.chat("sql").json["pid"] == manager.chat("a").json["pid"] == pid
    assert manager.wait_event("unload_lora_adapter")["lora_name"] == "poet"
    assert set(manager.models()["a"]["adapter_errors"]) == {"broken", "lost"}

    manager.reload(with_adapters(sql={"r": 16}, broken={"r": 8}))
    assert manager.chat("broken").json["pid"] == pid and not manager.models()["a"]["adapter_errors"]


@pytest.mark.parametrize("change", [{"large": {"r": 64}}, {"poet": {"r": 4}}], ids=["a higher rank", "other files"])
def test_an_adapter_that_the_running_engine_cannot_take_is_rolled_out(manager, with_adapters, change):
    manager.serve(with_adapters(poet={"r": 8}))
    pid = manager.chat("poet").json["pid"]
    manager.reload(with_adapters(**{"poet": {"r": 8}} | change))
    assert manager.chat(*change).json["pid"] != pid and "a new engine is needed" in manager.log
