"""`weightlift serve` in front of real SGLang, on a CPU."""

import json
import shutil
from pathlib import Path

import pytest
from forks import SGLANG, SGLANG_ARGS
from serve.managed import descendants, is_alive, tcp_listeners
from support import eventually

pytestmark = pytest.mark.timeout(900)

# The manager must keep the ranks on loopback by itself.
ENV = {name: value for name, value in SGLANG.items() if name not in ("SGLANG_HOST_IP", "GLOO_SOCKET_IFNAME")}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def model(source="s3://models/chat", args=()):
    return {"source": source, "engine": "sglang", "args": [*SGLANG_ARGS, *args], "env": ENV, "devices": []}


def answer(manager, name):
    reply = manager.client().chat.completions.create(model=name, messages=QUESTION, max_tokens=8, temperature=0)
    return reply.choices[0].message.content


@pytest.mark.smoke
def test_it_answers_from_a_standby_in_private_and_leaves_nothing(manager):
    manager.serve({"org/chat:small": model()})
    assert answer(manager, "org/chat:small") == "The capital of France is Paris."
    (start,) = manager.models()["org/chat:small"]["starts"]
    assert start["standby"] and {"weights", "compile", "warm_up"} <= {span["phase"] for span in start["phases"]}
    assert "weightlift read" in manager.log and "start its processes anew" not in manager.log
    assert eventually(lambda: [key for key in manager.metrics() if key[0] == "sglang:generation_tokens_total"])
    processes = descendants(manager.process.pid)
    # Its ranks listen for each other even when there is one.
    assert all(address.is_loopback for address, _ in tcp_listeners(processes))
    manager.process.kill()
    eventually(lambda: not any(map(is_alive, processes)))


def test_a_plain_start_spawns_its_ranks_and_is_as_private(manager):
    shared_before = set(Path("/dev/shm").glob("sgl*"))
    manager.serve({"chat": model()}, standby=False)
    assert "Paris" in answer(manager, "chat")
    (start,) = manager.models()["chat"]["starts"]
    assert not start["standby"] and "weights" in {span["phase"] for span in start["phases"]}
    assert all(address.is_loopback for address, _ in tcp_listeners(descendants(manager.process.pid)))
    assert (made := set(Path("/dev/shm").glob("sgl*")) - shared_before)
    manager.stop()
    assert not any(path.exists() for path in made)


def test_failures_are_explained(manager, real_model, tmp_path):
    def copy(name, **changes):
        folder = shutil.copytree(real_model("chat"), tmp_path / name, ignore=shutil.ignore_patterns("model.*"))
        (folder / "model.safetensors").symlink_to(real_model("chat") / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return model(folder)

    models = {
        "flag": model(args=["--no-such-flag"]),
        "server": model(args=["--enable-http2"]),
        "long": model(args=["--context-length", "99999"]),
        "odd": copy("odd", architectures=["LemurForCausalLM"]),
        "deep": copy("deep", num_hidden_layers=31),
    }
    manager.serve(models)
    manager.chat("flag").error(503, "bad_config", "--no-such-flag", "`args`")
    manager.chat("server").error(503, "bad_config", "--enable-http2", "`args`")
    manager.chat("long").error(503, "bad_config", "longer context", "lower --context-length")
    manager.chat("odd").error(503, "unsupported", "architecture", "Lemur", "upgrade")
    manager.chat("deep").error(503, "mismatch", "nothing for 'model.layers.30.", "strict")


def test_what_was_compiled_comes_back_from_the_shared_cache(manager, tmp_path):
    def start():
        return manager.act("chat", "load").json["starts"][-1]["compile_cache"]

    manager.serve({"chat": model()}, shared_cache=tmp_path / "shared")
    assert start() == "miss"
    manager.act("chat", "unload")
    # No compiler runs here, so this stands for a kernel.
    (entry,) = filter(Path.is_dir, (tmp_path / "cache").rglob("weightlift-v1/*"))
    (kernel := entry / "triton/kernel.cubin").parent.mkdir(exist_ok=True)
    kernel.write_text("code")
    start()
    eventually(lambda: "published the compile cache" in manager.log)
    manager.act("chat", "unload")
    shutil.rmtree(entry.parent)
    assert start() == "shared" and kernel.read_text() == "code"
    assert "crashed" not in manager.log
