"""What the machine's other users, the clients and the log can get from the manager and its engines."""

import os
import stat
from pathlib import Path

import pytest
from big import flip, write_sums
from serve.managed import descendants, tcp_listeners
from support import eventually

SECRET = "made-up-secret"


def is_private(path):
    return not stat.S_IMODE(path.stat().st_mode) & 0o077


def socket_of(start):
    return Path(start["args"][-1])


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_an_engine_listens_only_in_a_private_folder_that_goes_with_it(manager, ending):
    manager.install("vllm")
    manager.serve({"llama": {}, "vllm": {"source": manager.safetensors()}})
    assert manager.chat("llama").status == manager.chat("vllm").status == 200
    sockets = [socket_of(start) for start in manager.events("start")]
    assert len(sockets) == 2 and all(path.is_socket() and is_private(path.parent) for path in sockets)
    assert tcp_listeners([manager.process.pid]) and not tcp_listeners(descendants(manager.process.pid))
    manager.stop() if ending == "stop" else manager.process.kill()
    eventually(lambda: not any(path.parent.exists() for path in sockets))


def test_a_temporary_folder_too_long_for_a_socket_is_no_obstacle(manager, monkeypatch):
    (long := manager.folder / ("x" * 100)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    assert manager.serve({"m": {}}).chat("m").status == 200


def test_the_ranks_of_one_machine_talk_on_loopback(manager):
    manager.install("vllm")
    source = manager.safetensors()
    models = {"here": ["-tp", "2"], "spread": ["-tp", "2", "--distributed-executor-backend", "ray"]}
    manager.serve({name: {"source": source, "args": args} for name, args in models.items()})
    for name, interface in (("here", "lo"), ("spread", None)):
        assert manager.chat(name).status == 200
        variables = manager.wait_event("start", name)["env"]
        assert variables.get("GLOO_SOCKET_IFNAME") == variables.get("NCCL_SOCKET_IFNAME") == interface


def test_copies_are_private_even_those_from_before(manager, files):
    (earlier := manager.folder / f"cache/serve/models/{'a' * 32}").mkdir(parents=True)
    (root := manager.folder / f"cache/weightlift-v2-{os.geteuid()}").mkdir()
    for folder in (earlier.parents[1], root):
        folder.chmod(0o755)
    manager.serve({"m": {"source": f"{files.url}/tiny.gguf"}})
    assert is_private(earlier.parents[1]) and is_private(root)
    assert manager.chat("m").status == 200 and list(root.rglob("tiny.gguf"))


def test_no_text_of_an_engine_carries_a_secret_out(manager, monkeypatch):
    monkeypatch.setenv("APIKEY", SECRET)
    said = "cannot reach redis://user:also-secret@host with $APIKEY"
    # The first 300 bytes of a probe's reply are kept, and that must not cut a secret in two.
    refusal = ["--probe-status", "500", "--probe-error", "x" * 280 + "$APIKEY"]
    manager.serve({"refuses": {"args": refusal}, "m": {"args": ["--say", said]}})
    replies = [
        manager.chat("refuses"),
        manager.chat("m", **{"fail with": said}),
        manager.chat("m", stream=True, words=[{"error": said}]),
        manager.get("/api/models"),
    ]
    assert replies[1].json["error"]["message"] == "cannot reach redis://***@host with ***"
    eventually(lambda: "cannot reach" in manager.log)
    for text in [*(reply.text for reply in replies), manager.log]:
        assert "***" in text and SECRET[:6] not in text and "also-secret" not in text


def test_a_streams_errors_are_filtered_event_by_event_and_its_tokens_are_untouched(manager, monkeypatch):
    monkeypatch.setenv("API_KEYS", f"another-key,{SECRET}")
    token = 'data: {"text":  "my password: swordfish"}\n\n'
    chunks = [
        f'{token}data: {{"error":"{SECRET}"}}\n\n{token}data: {{"message":"{SECRET[:4]}',
        f'{SECRET[4:]}","object":"error"}}\n',
        f'\nevent: response.failed\ndata: {{"message":"{SECRET}"}}\n\n',
    ]
    reply = manager.serve({"m": {}}).chat("m", stream=True, words=[[chunk] for chunk in chunks])
    assert reply.text == "".join(chunks).replace(SECRET, "***") + "data: [DONE]\n\n"


@pytest.mark.parametrize("remote", [False, True])
def test_weights_that_fail_their_hash_never_reach_an_engine(manager, files, remote):
    model = manager.write_gguf(manager.folder / "m/model.gguf", 4096)
    write_sums(model.parent)
    flip(model, 4000)
    manager.serve({"m": {"source": f"{files.url}/m/model.gguf" if remote else model}})
    assert manager.chat("m").json["error"]["code"] == "corrupt" and not manager.events("start")


@pytest.mark.parametrize("remote", [False, True])
def test_llama_cpp_gets_the_models_projector(manager, files, remote):
    for name in ("See-Q8_0.gguf", "mmproj-F16.gguf"):
        manager.write_gguf(manager.folder / "m" / name)
    source = f"{files.url}/m/See-Q8_0.gguf" if remote else manager.folder / "m"
    manager.serve({"sees": {"source": source}, "blind": {"source": source, "args": ["--no-mmproj"]}})
    assert manager.chat("sees").status == manager.chat("blind").status == 200
    sees, blind = (manager.wait_event("start", name)["args"] for name in ("sees", "blind"))
    projector = Path(sees[sees.index("--mmproj") + 1])
    assert projector.name == "mmproj-F16.gguf" and projector.is_file() and "--mmproj" not in blind


def test_a_projector_that_fails_its_hash_never_reaches_an_engine(manager):
    _, projector = (manager.write_gguf(manager.folder / "m" / name, 4096) for name in ("See.gguf", "mmproj-F16.gguf"))
    write_sums(projector.parent)
    flip(projector, 4000)
    manager.serve({"m": {"source": projector.parent}})
    assert manager.chat("m").json["error"]["code"] == "corrupt" and not manager.events("start")
