"""Standbys, fetches and caches: what makes a start short."""

import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from big import cached_blocks, du
from serve.managed import finish, is_alive
from support import eventually


@pytest.fixture
def python(manager):
    """A model for a Python engine."""
    manager.install("transformers")
    return {"source": manager.safetensors()}


def standby_state(manager, name):
    return (manager.models()[name]["standby"] or {}).get("state")


def is_data(request):
    return request.path.endswith(".safetensors") and request.range.stop > 300_000


def option(event, flag):
    return event["args"][event["args"].index(flag) + 1]


def test_models_fork_from_one_standby_for_each_environment(manager, python):
    manager.serve({"a": python, "org/b": python, "c": {**python, "env": {"SETTING": 1}}})
    manager.wait_event("import", count=2)
    for name in ("a", "org/b", "c", "a"):
        assert manager.chat(name).status == 200
        manager.act(name, "unload")
    a, b, c, again = manager.events("start")
    assert {event["pid"] for event in manager.events("import")} == {a["parent"], c["parent"]}
    assert a["parent"] == b["parent"] == again["parent"] != c["parent"] and c["env"]["SETTING"] == "1"
    assert not Path(f"/proc/{a['pid']}").exists(), "the standby reaps its children"
    assert Path(b["folder"], "org/b").resolve() == python["source"]
    eventually(lambda: manager.models()["a"]["standby"]["memory"] > 1 << 20)
    manager.reload({"a": python})
    eventually(lambda: not is_alive(c["parent"]))
    assert is_alive(a["parent"])


def test_a_request_waits_for_a_standby_that_is_still_importing(manager, python):
    with manager.holding("import"):
        manager.serve({"a": python, "b": python})
        waiting, cancelled = manager.begin_chat("a"), manager.begin_chat("b")
        eventually(lambda: manager.log.count("from a standby") == 2)
        manager.act("b", "unload")
    assert (finish(waiting).status, finish(cancelled).status) == (200, 503)
    assert len(manager.events("import")) == 1 and [event["model"] for event in manager.events("start")] == ["a"]


@pytest.mark.parametrize("fault", ["CRASH_IF_FORKED", "START_A_THREAD", "OPEN_A_DEVICE"])
def test_a_plain_start_is_the_fallback(manager, python, fault):
    manager.serve({"a": {**python, "env": {fault: "1"}}})
    for _ in range(2):
        assert manager.chat("a").status == 200
        manager.act("a", "unload")
    assert [event["parent"] for event in manager.events("start")] == [manager.process.pid] * 2
    assert len(manager.events("import")) == 3 and manager.log.count("from a standby") <= 1


def test_a_standby_may_load_cudas_driver_but_not_start_it(manager, python):
    driver = manager.folder / "libcuda.so.1"
    source = "int status = 3; int cuInit() { return status = 0; } int cuDeviceGetCount() { return status; }"
    words = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", "-o", driver, "-xc", "-"]
    subprocess.run(words, input=source, text=True, check=True)
    variables = {"loaded": {"DRIVER": driver}, "started": {"DRIVER": driver, "START_THE_DRIVER": 1}}
    manager.serve({name: {**python, "env": env} for name, env in variables.items()})
    assert manager.chat("loaded").status == manager.chat("started").status == 200
    assert [event["parent"] == manager.process.pid for event in manager.events("start")] == [False, True]
    assert "the imports have opened a GPU" in manager.log


def test_an_engine_outlives_its_standby_which_is_then_replaced(manager, python):
    manager.serve({"a": python})
    pid, standby = manager.chat("a").json["pid"], manager.wait_event("start")["parent"]
    os.kill(standby, signal.SIGKILL)
    eventually(lambda: standby_state(manager, "a") == "stopped")
    assert manager.chat("a").json["pid"] == pid
    os.kill(pid, signal.SIGKILL)
    assert manager.wait_event("start", count=2)["parent"] == manager.wait_event("import", count=2)["pid"] != standby


def test_with_no_standby_the_imports_and_the_fetch_overlap(manager, python, bucket):
    released = threading.Event()
    bucket.hook(lambda request, reply: released.wait(60) and None, when=is_data)
    homes = {"transformers": {"path": manager.python, "standby": False}}
    manager.serve({"a": {"source": "s3://bucket/model", "engine": "transformers"}}, homes)
    with manager.holding("import"):
        waiting = manager.begin_chat("a")
        manager.wait_event("import")
        eventually(lambda: any(map(is_data, bucket.log)))
    assert manager.events("start") == []
    released.set()
    assert finish(waiting).status == 200
    copy = Path(manager.wait_event("start")["folder"], "a")
    assert all((copy / path.name).read_bytes() == path.read_bytes() for path in python["source"].iterdir())


def test_the_weights_leave_the_link_to_the_small_files_until_those_are_here(manager, python, bucket):
    crowded = []

    def linger(request, reply):
        time.sleep(0.3)
        crowded.append(any(map(is_data, bucket.log)))

    (python["source"] / "tokenizer.json").write_text("{}")
    bucket.hook(linger, when=lambda request: request.path.endswith("tokenizer.json"))
    manager.serve(
        {"a": {"source": "s3://bucket/model", "engine": "transformers"}}, {"transformers": {"path": manager.python}}
    )
    assert manager.chat("a").status == 200
    assert any(map(is_data, bucket.log))
    # A hedge may have asked for the tokenizer a second time.
    assert crowded[0] is False


def test_a_copy_is_fetched_once_and_follows_its_source(manager, bucket):
    source = manager.write_gguf(manager.folder / "bucket/m.gguf", size=4 << 20)
    manager.serve({"a": {"source": "s3://bucket/m.gguf"}})

    def start():
        bucket.reset()
        assert manager.act("a", "load").status == manager.act("a", "unload").status == 200
        copy = Path(option(manager.events("start")[-1], "--model"))
        assert copy.read_bytes() == source.read_bytes()
        return bucket.bytes_sent

    assert start() > 4 << 20 > 2 * start()
    manager.write_gguf(source, size=5 << 20)
    assert start() > 5 << 20
    assert du(manager.folder / "cache") < 6 << 20


def test_vllm_starts_on_the_small_files_while_the_weights_reach_the_cache(manager, bucket, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    manager.install("vllm", "1.0+cpu")
    manager.install("transformers")
    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64, "max_position_embeddings": 100_000}
    folder, cache = manager.safetensors(**shape), manager.folder / "cache"
    (manager.safetensors("bucket/lora") / "adapter_config.json").write_text('{"r": 24}')
    args = ["--max-model-len", "2K", "--model_loader_extra_config", '{"concurrency": 3}']
    model = {"source": "s3://bucket/model", "args": args, "adapters": {"tuned": "s3://bucket/lora"}}
    manager.serve({"a": model}, {"vllm": {"path": manager.python, "standby": False}})
    with manager.holding("import"):
        waiting = manager.begin_chat("tuned")
        weights = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        eventually(lambda: sum(block.end - block.start for block in cached_blocks(cache, least=0)) >= weights)
    assert finish(waiting).json["body"]["model"] == "tuned"
    start = manager.wait_event("start")
    assert {path.name for path in Path(start["args"][1]).glob("[!.S]*")} == {"config.json"}
    extra = {"source": "s3://bucket/model", "cache_dir": str(cache), "concurrency": 3}
    assert (option(start, "--load-format"), json.loads(option(start, "--model-loader-extra-config"))) == (
        "weightlift",
        extra,
    )
    assert int(option(start, "--kv-cache-memory-bytes")) == 8 * 2048 * (2 * 2 * 64 * 2)
    adapter = manager.wait_event("load_lora_adapter")
    assert Path(adapter["lora_path"], "adapter_config.json").exists() and option(start, "--max-lora-rank") == "32"
    assert "PYTHONDONTWRITEBYTECODE" not in start["env"] and "--trust-remote-code" not in start["args"]
    assert all(
        Path(start["env"][name]).is_relative_to(cache) for name in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")
    )


def test_an_engine_never_learns_a_signed_address(manager, files):
    manager.install("vllm", "1.0+cpu")
    manager.safetensors()
    source = f"{files.url}/bucket/model/model.safetensors.index.json?signature=hush-hush"
    manager.serve({"a": {"source": source}}, {"vllm": {"path": manager.python, "standby": False}})
    assert manager.chat("a").status == 200
    assert "hush" not in json.dumps([manager.events("start"), manager.models()]) + manager.log


def test_an_environment_with_another_weightlift_is_refused(manager, python):
    (manager.site / "weightlift-0.0.1.dist-info").mkdir()
    manager.serve({"a": python})
    manager.chat("a").error(503, "engine_missing", "has weightlift 0.0.1", "pip install")
