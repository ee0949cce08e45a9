"""Models and versions that take over a running engine, and all that makes them start a new one."""

import json
import re
import socket

import numpy as np
import pytest
from big import flip, write_sums
from safetensors.numpy import save_file
from serve.managed import finish, is_alive, read_reply
from serve.traffic import Traffic
from servers import point_aws_at
from support import command, eventually

from weightlift._compiled.portable import _PROVENANCE

SECRET = "hush-hush-1234"


@pytest.fixture
def manager(manager, files, monkeypatch):
    point_aws_at(monkeypatch, files.url)
    manager.install("vllm", "1.0+cpu")
    return manager


def write(manager, name, number, tensors=None, **files):
    """A model in the bucket whose answers have `number` as their `weights`. `__` in a file's name stands for a dot."""
    (folder := manager.folder / "bucket" / name).mkdir(parents=True, exist_ok=True)
    save_file(tensors or {"w": np.full((256, 256), number, np.float32)}, folder / "model.safetensors")
    for file, text in {"config__json": '{"model_type": "llama"}', "tokenizer__json": "{}", **files}.items():
        (path := folder / file.replace("__", ".")).parent.mkdir(exist_ok=True)
        path.write_text(text)
    return folder


def table(name, *args, **keys):
    return {"source": f"s3://bucket/{name}", "args": ["--swaps", *args], "memory": "600MiB", **keys}


def configure(manager, models, **server):
    """There is room for one engine."""
    manager.configure(models, memory="1GiB", **server)
    return manager


def siblings(manager, **server):
    write(manager, "a", 1), write(manager, "b", 2)
    return configure(manager, {"a": table("a"), "b": table("b")}, **server).start()


def ask(manager, name):
    """The weights and the process that answer."""
    reply = manager.chat(name)
    assert reply.status == 200, reply.text
    assert reply.json["choices"][0]["message"]["content"].startswith(f"{name} to")
    return reply.json["weights"], reply.json["pid"]


def reload(manager):
    return manager.request("POST", "/api/reload")


def logs(manager, name):
    return manager.get(f"/api/models/{name}/logs").text


def test_siblings_take_turns_in_one_engine(manager):
    write(manager, "a", 1, config__json=json.dumps(dict.fromkeys(_PROVENANCE, "5.1.0")), README__md="A")
    local = write(manager, "b", 2, config__json='{"transformers_version":"5.2.1"}', trainer_state__json="{}")
    write_sums(local)
    configure(manager, {"a": table("a"), "b": table("b", source=local)}).start()
    _, pid = ask(manager, "a")
    assert [ask(manager, name) for name in "bab"] == [(2, pid), (1, pid), (2, pid)]

    a = manager.wait_for("a", state="stopped")
    assert a["stopped"]["reason"] == "`b` needs its memory" and not a["memory"]["reserved"]
    assert [start["weight_swap"] for start in a["starts"]] == [False, True]
    assert eventually(lambda: manager.models()["b"]["memory"]["used"].get("host"))
    metrics = manager.metrics()
    counted = [metrics[name, model] for name in ("starts_total", "weight_swaps_total") for model in "ab"]
    assert counted == [1, 0, 1, 2]
    assert eventually(lambda: "now I am b" in logs(manager, "b")) and "now I am b" not in logs(manager, "a")
    assert manager.act("b", "unload").status == 200 and not is_alive(pid)


def test_busy_siblings_each_get_only_their_own_weights(manager):
    siblings(manager, swap_grace="50ms")
    with Traffic(lambda: ask(manager, "a"), 2) as for_a, Traffic(lambda: ask(manager, "b"), 2) as for_b:
        eventually(lambda: len(manager.events("swap")) >= 8, 200)
    (start,) = manager.events("start")
    assert (for_a.changes(), for_b.changes()) == ([(1, start["pid"])], [(2, start["pid"])])


def test_the_old_model_serves_during_the_fetch_and_finishes_its_stream(manager):
    siblings(manager, swap_grace="0s")
    with manager.holding("stream"):
        stream = manager.begin_chat("a", stream=True)
        manager.wait_event("request")
        waiting = manager.begin_chat("b")
        manager.wait_for("a", state="draining")
        phases = {each["phase"]: each["end"] for each in manager.models()["b"]["starts"][0]["phases"]}
        assert phases["fetch"] is not None and not manager.events("swap")
    assert finish(stream).text.endswith("data: [DONE]\n\n")
    assert finish(waiting).json["weights"] == 2 and len(manager.events("start")) == 1


DIFFERENCES = {
    "config": {"config__json": '{"model_type": "llama", "rope_theta": 5}'},
    "generation config": {"generation_config__json": '{"temperature": 0.5}'},
    "tokenizer": {"tokenizer__json": '{"more": 1}'},
    "chat template": {"chat_template__jinja": "{{ messages }}"},
    "further template": {"additional_chat_templates/tools__jinja": "{{ tools }}"},
    "code": {"modeling__py": "pass"},
    "tensor's name": {"tensors": {"v": np.full((256, 256), 2, np.float32)}},
    "tensor's shape": {"tensors": {"w": np.full((128, 512), 2, np.float32)}},
    "tensor's type": {"tensors": {"w": np.full((256, 256), 2, np.int32)}},
}
OTHER_SETTINGS = {
    "args": {"args": ["--swaps", "--seed", "1"]},
    "env": {"env": {"COLOUR": "red"}},
    "memory": {"memory": "700MiB"},
    "credentials": {"storage_options": {"access_key_id": "other", "secret_access_key": SECRET}},
}


@pytest.mark.parametrize("difference", [*DIFFERENCES, *OTHER_SETTINGS])
def test_any_other_difference_takes_a_new_engine(manager, difference):
    write(manager, "a", 1), write(manager, "b", 2, **DIFFERENCES.get(difference, {}))
    configure(manager, {"a": table("a"), "b": table("b") | OTHER_SETTINGS.get(difference, {})}).start()
    (_, first), (weights, second) = ask(manager, "a"), ask(manager, "b")
    assert weights == 2 and first != second and not manager.events("swap")
    changed = next(iter(DIFFERENCES.get(difference, ["the engine's settings"]))).replace("__", ".")
    if changed != "tensors":
        eventually(lambda: f"not a weight swap, for a change in {changed}\n" in manager.log)


def test_a_change_to_a_file_that_an_argument_names_takes_a_new_engine(manager):
    write(manager, "a", 1), write(manager, "b", 2)
    (template := manager.folder / "chat.jinja").write_text("one")
    configure(manager, {name: table(name, f"--chat-template={template}") for name in "ab"}).start()
    assert ask(manager, "a")[1] == (pid := ask(manager, "b")[1])
    template.write_text("two")
    assert ask(manager, "a")[1] != pid


def test_swaps_can_be_turned_off(manager):
    siblings(manager, swap_weights=False)
    assert ask(manager, "a")[1] != ask(manager, "b")[1]


def test_an_engine_that_cannot_swap_says_why_and_is_stopped(manager):
    write(manager, "a", 1), write(manager, "b", 2)
    configure(manager, {name: table(name, args=[]) for name in "ab"}).start()
    assert ask(manager, "a")[1] != ask(manager, "b")[1]
    assert "[a] its engine cannot take other weights: it is not in the script" in manager.log
    assert manager.metrics()["weight_swap_failures_total", "b"] == 0


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raise ValueError('no room for $MY_TOKEN')", r"no room for \*\*\*"),
        ("os._exit(3)", "vllm (exited|broke the connection)"),
        ("time.sleep(600)", "vllm stalled"),
        ("sys.argv += ['--probe-status', '500']", "vllm answered a first request .* 500"),
    ],
    ids=["error", "crash", "hang", "no token"],
)
def test_a_swap_that_fails_costs_only_a_new_engine_and_is_not_tried_again(manager, monkeypatch, fault, reason):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    siblings(manager)
    _, old = ask(manager, "a")
    (manager.folder / "swap-fault").write_text(fault)
    # A start keeps the timeout that it began with, so only this one has little time.
    if "sleep" in fault:
        manager.reload({"a": table("a"), "b": table("b")}, memory="1GiB", stall_timeout="5s")
    weights, new = ask(manager, "b")
    assert weights == 2 and new != old and not is_alive(old)
    assert re.search(f"the weight swap failed, so a new engine starts: {reason}", manager.log)
    assert manager.metrics()["weight_swap_failures_total", "b"] == 1 and SECRET not in manager.log
    assert manager.models()["b"]["last_error"] is None

    (manager.folder / "swap-fault").unlink()
    assert ask(manager, "a") == (1, new)
    assert ask(manager, "b")[1] != new


def test_a_model_that_is_unloaded_during_its_swap_leaves_no_engine(manager):
    siblings(manager)
    _, pid = ask(manager, "a")
    with manager.holding("swap"):
        waiting = manager.begin_chat("b")
        manager.wait_event("swap")
        assert manager.act("b", "unload").status == 200
        assert not is_alive(pid)
    finish(waiting).error(503, "cancelled", "unloaded")
    assert ask(manager, "a")[0] == 1


@pytest.mark.parametrize("is_local", [False, True], ids=["bucket", "folder"])
def test_damaged_weights_are_found_before_they_cost_the_engine(manager, is_local):
    write(manager, "a", 1), write_sums(folder := write(manager, "b", 2))
    flip(folder / "model.safetensors", 200_000)
    configure(manager, {"a": table("a"), "b": table("b", **({"source": folder} if is_local else {}))}).start()
    before = ask(manager, "a")
    manager.chat("b").error(503, "corrupt")
    assert ask(manager, "a") == before and not manager.events("swap")


def test_rollouts_with_no_room_keep_the_engine_and_a_bad_one_brings_the_old_version_back(manager):
    write(manager, "first", 1), write(manager, "second", 2), write(manager, "bad", -1)
    configure(manager, {"a": table("first")}).start()
    _, pid = ask(manager, "a")
    with Traffic(lambda: ask(manager, "a")[0]) as traffic:
        traffic.next_answers()
        assert reload(configure(manager, {"a": table("second")})).status == 200
        assert traffic.next_answers() == [2] * 3
        write(manager, "second", 3)
        assert reload(manager).status == 200 and ask(manager, "a") == (3, pid)
        traffic.next_answers()

        reload(configure(manager, {"a": table("bad")})).error(422, "engine_failed", "the old one stays", "no sense")
        assert traffic.next_answers() == [3] * 3
    assert traffic.changes() == [1, 2, 3] and manager.metrics()["rollouts_total", "a"] == 2


def test_the_next_model_gets_its_own_adapters(manager):
    write(manager, "a", 1), write(manager, "b", 2)
    for name in "ab":
        (folder := manager.folder / f"lora-{name}").mkdir()
        save_file({"w": np.zeros(4)}, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"r": 8}))
    models = {name: table(name, adapters={f"{name}-sql": manager.folder / f"lora-{name}"}) for name in "ab"}
    configure(manager, models).start()
    assert manager.chat("a-sql").json["pid"] == manager.chat("b-sql").json["pid"]
    loaded = [(event["model"], event["lora_name"]) for event in manager.events("load_lora_adapter")]
    assert loaded == [("a", "a-sql"), ("b", "b-sql")]


def test_the_cache_keeps_the_first_models_config_for_the_engine_and_lets_its_weights_go(manager):
    siblings(manager)
    ask(manager, "a"), ask(manager, "b")
    manager.wait_for("a", state="stopped")
    config = manager.folder / manager.wait_event("start")["args"][1] / "config.json"

    def large_files_after_a_prune():
        command("cache", "prune", "--all", "--cache-dir", manager.folder / "cache")
        return sum(path.is_file() and path.stat().st_size > 250_000 for path in manager.folder.glob("cache/**/*"))

    assert eventually(lambda: large_files_after_a_prune() == 1) and config.exists()


def test_no_spelling_of_a_path_reaches_the_control_routes(manager):
    siblings(manager)
    before = ask(manager, "a")
    body = json.dumps({"model": "a", "name": "b"})
    for route in ("weightlift/swap", "weightlift/check_swap", "collective_rpc"):
        prefixes = ["/", "//", "/v1/", "/v1/../", "/tokenize/../", "/tokenize/%2e%2e/", "/tokenize%2f..%2f"]
        prefixes += ["/tokenize;/../", "/tokenize\\..\\", "/v1/models/../../", "/api/../", f"{manager.url}/"]
        for path in [*(prefix + route for prefix in prefixes), "/" + route.replace("w", "%77").replace("c", "%63")]:
            with socket.create_connection(("127.0.0.1", manager.port)) as client:
                head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
                client.sendall((head + body).encode())
                assert read_reply(client).status in (400, 404, 405), path
    reply = manager.request("POST", "/tokenize?/../weightlift/swap", body)
    assert reply.json["path"].startswith("/tokenize?")
    assert len(manager.events("request")) == 2 and not manager.events("swap") and ask(manager, "a") == before
