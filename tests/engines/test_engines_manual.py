"""The manual's examples that need a real engine."""

import os
import shlex
import shutil
import subprocess

import manual
import pytest
import served
from forks import SGLANG, SGLANG_ARGS, VLLM, program
from servers import point_aws_at

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def model(real_model, files, hub, tmp_path, monkeypatch):
    chat = real_model("chat")
    shutil.copytree(chat, tmp_path / "bucket/llama", copy_function=os.symlink)
    served.write_lora(chat, tmp_path / "bucket/adapter", as_gguf=False)
    hub.commit("org/name", {path.name: path.read_bytes() for path in chat.iterdir() if path.is_file()})
    point_aws_at(monkeypatch, files.url)


@manual.each("vllm")
def test_vllm_serves(example, monkeypatch):
    for name, value in VLLM.items():
        monkeypatch.setenv(name, value)
    small = ["--enforce-eager", "--max-model-len", "256"]
    with served.alone(program("vllm", "vllm"), *shlex.split(example.text)[1:], *small, offline=False) as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        model, *adapters = (card.id for card in client.models.list())
        reply = client.chat.completions.create(model=model, messages=question, temperature=0, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content
    assert len(adapters) == example.text.count("--lora-modules")


@manual.each("sglang")
def test_sglang_serves(example, monkeypatch, tmp_path):
    private = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path}/ranks", "SGLANG_CACHE_DIR": str(tmp_path)}
    for name, value in (SGLANG | private).items():
        monkeypatch.setenv(name, value)
    words = [*shlex.split(example.text)[1:], *SGLANG_ARGS, "--max-total-tokens", "512", "--sleep-on-idle"]
    with served.alone(program("sglang", "sglang"), *words) as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (model,) = (card.id for card in client.models.list())
        reply = client.chat.completions.create(model=model, messages=question, temperature=0, max_tokens=12)
    assert model == words[1] and "Paris" in reply.choices[0].message.content


@manual.each("transformers")
def test_transformers_generates(example, tmp_path):
    ask = 'print(tokenizer.decode(model.generate(**tokenizer("The capital of France is", return_tensors="pt"))[0]))'
    assert "Paris" in subprocess.check_output(
        [program("transformers"), "-c", example.text + ask], text=True, cwd=tmp_path
    )
