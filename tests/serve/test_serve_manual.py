"""The manual's examples of serving and deploying, with scripted engines."""

import json
import os
import re
import shlex
import shutil
from itertools import pairwise

import manual
import pytest
from serve.graphs import FILES, add, write_config
from servers import free_port, point_aws_at, program
from support import eventually


@pytest.fixture
def places(manager, files, hub, monkeypatch):
    """Puts every engine and model where the examples look for it, and returns what stands for their paths."""
    manager.install("vllm", "1.0+cpu")
    manager.install_openvino()
    manager.install_sglang()
    monkeypatch.setenv("PYTHONPATH", str(manager.site))
    monkeypatch.setenv("PATH", f"{manager.llama.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("BASE_PATH", str(manager.folder / "volume"))
    monkeypatch.setenv("MODEL_NAME", "org/name")
    monkeypatch.setenv("CHAT_KEY_ID", "test")
    monkeypatch.setenv("CHAT_SECRET", "test-secret")
    monkeypatch.chdir(manager.folder)
    point_aws_at(monkeypatch, files.url)

    models = manager.folder / "models"
    content = {path.name: path.read_bytes() for path in manager.safetensors("models/llama").iterdir()}
    for copy in ("bucket/llama", "mirror/smollm2/v1", "mirror/smollm2/v2"):
        shutil.copytree(models / "llama", manager.folder / copy)
    for repo in ("org/name", "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"):
        hub.commit(repo, content)
    hub.commit("org/sql-adapter", {**content, "adapter_config.json": b'{"r": 8}'})
    hub.commit("OpenVINO/Qwen3-8B-int4-ov", {**FILES, "config.json": b"{}"})
    manager.write_gguf(models / "small.gguf")
    add(models / "chat")
    write_config(manager.folder, "models/chat")
    manager.write('models.chat.source = "s3://models/llama"\n')
    return {"next.toml": manager.config, "/models": models, "/opt/vllm": manager.python}


def assert_answers(manager):
    names = eventually(manager.models)
    assert all(manager.chat(name).status == 200 for name in names)


@manual.each("serve")
def test_a_command_serves(example, places, manager, monkeypatch):
    if re.search("--check|--print-config", example.text):
        assert "vllm" in example.at(places).run()
        return
    if re.search(r"\bcompile\b", example.text):
        assert "it started" in example.at(places | {"s3://caches/prod": manager.folder / "shared"}).run()
        return
    monkeypatch.setenv("PORT", str(free_port()))
    on_loopback = {
        "weightlift serve": "weightlift serve --port 0",
        "weightlift runpod": "weightlift runpod --host 127.0.0.1",
        "--rest_port 8000": f"--rest_bind_address 127.0.0.1 --rest_port {free_port()}",
    }
    manager.command = example.at(places | on_loopback).shell()
    assert_answers(manager.launch())


@manual.each("config")
def test_a_config_serves(example, places, manager):
    has_models = "[models." in example.text
    manager.write(("" if has_models else manager.config.read_text()) + example.at(places).text)
    assert_answers(manager.start())


@manual.each("request")
def test_a_request_is_answered(example, manager):
    program("curl", "Debian's curl")
    manager.serve({"chat": {}})
    assert json.loads(example.at({"http://127.0.0.1:8000": manager.url}).run())["choices"]


@manual.each("deploy")
def test_a_deployment_names_what_exists(example, manager):
    """Neither command can run here to its end: one needs a cluster, and the other a Docker engine."""
    words = shlex.split(example.text)
    if words[0] == "helm":
        program("helm", "conda-forge's kubernetes-helm")
        manager.write('models.chat.source = "s3://models/llama"\n')
        dry = {"helm install": "helm template --kube-version 1.33.0", "weightlift.toml": manager.config}
        dry["values.yaml"] = manager.folder / "values.yaml"
        dry["values.yaml"].write_text(json.dumps({"config": manager.config.read_text()}))
        assert "s3://models/llama" in example.at(dry).run(cwd=manual.ROOT)
        return
    recipe = (manual.ROOT / words[words.index("-f") + 1]).read_text()
    for flag, value in pairwise(words):
        wanted = {"--target": rf" AS {value}$", "--build-arg": rf"^ARG .*\b{value.partition('=')[0]}\b"}.get(
            flag, "FROM"
        )
        assert re.search(wanted, recipe, re.MULTILINE), value
