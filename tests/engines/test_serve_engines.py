"""`weightlift serve` in front of each real engine."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serve.managed import descendants, is_alive, tcp_listeners
from served import ENGINES, alone, openvino_alone, write_lora
from support import eventually

pytestmark = pytest.mark.timeout(900)

MESSAGES = [{"role": "user", "content": "Describe the sea in two sentences."}]
TOKENS = 24
MODELS = {"vllm": "chat", "transformers": "chat", "llama.cpp": "chat-gguf", "openvino": "chat-openvino"}
ARGS = {"vllm": ["--enforce-eager", "--max-model-len", "1024"], "llama.cpp": ["--ctx-size", "1024"]}
PYTHON_ENGINES = ["vllm", "transformers", "openvino"]


def greedy(client, model, stream=False):
    options = {"model": model, "messages": MESSAGES, "max_tokens": TOKENS, "temperature": 0}
    if not stream:
        return client.chat.completions.create(**options).choices[0].message.content
    chunks = list(client.chat.completions.create(**options, stream=True))
    assert len(chunks) > TOKENS // 2 and {chunk.model for chunk in chunks} == {model}
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


_texts = {}


def text_alone(engine, folder):
    """What the engine says by itself, from local files."""
    if engine == "openvino":
        code = "result = genai.LLMPipeline(sys.argv[1], 'CPU').generate(sys.argv[2], max_new_tokens=int(sys.argv[3]))"
        return openvino_alone(code, folder, MESSAGES[0]["content"], str(TOKENS))
    words = {
        "vllm": ["vllm", "serve", folder, "--kv-cache-memory-bytes", "256M"],
        "transformers": ["transformers", "serve", folder],
        "llama.cpp": ["llama-server", "--offline", "--model", folder / "model.gguf"],
    }[engine]
    if engine not in _texts:
        with alone(ENGINES / engine / "bin" / words[0], *words[1:], *ARGS.get(engine, [])) as client:
            _texts[engine] = greedy(client, str(folder))
    return _texts[engine]


@pytest.fixture
def model(engine, real_model):
    return {"source": f"s3://models/{real_model(MODELS[engine]).name}", "engine": engine, "args": ARGS.get(engine, [])}


@pytest.mark.smoke
@pytest.mark.parametrize("engine", MODELS)
def test_the_text_is_that_of_the_engine_alone_and_no_process_outlives_the_manager(manager, real_model, engine, model):
    expected = text_alone(engine, real_model(MODELS[engine]))
    assert "sea" in expected
    client = manager.serve({"org/chat": model}).client()
    assert greedy(client, "org/chat", stream=True) == greedy(client, "org/chat") == expected
    (start,) = manager.models()["org/chat"]["starts"]
    assert start["standby"] == (engine in PYTHON_ENGINES)
    processes = descendants(manager.process.pid)
    # vLLM's ranks listen for each other even when there is one.
    assert all(engine == "vllm" and address.is_loopback for address, _ in tcp_listeners(processes))
    manager.process.kill()
    eventually(lambda: not any(map(is_alive, processes)))


def test_two_ranks_fork_from_the_standby_and_listen_only_on_loopback(manager, real_model, tmp_path, monkeypatch):
    # SmolLM2's nine heads cannot be halved, so only its tokenizer is used.
    folder = shutil.copytree(real_model("chat"), tmp_path / "llama", ignore=shutil.ignore_patterns("model.*"))
    config = json.loads((folder / "config.json").read_text())
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    write = """
import sys, transformers as t
t.set_seed(0)
t.AutoModelForCausalLM.from_config(t.AutoConfig.from_pretrained(sys.argv[1])).save_pretrained(sys.argv[1])
"""
    subprocess.run([ENGINES / "vllm/bin/python", "-c", write, folder], check=True)
    for name in ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    cores = sorted(os.sched_getaffinity(0))[:2]
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "|".join(map(str, cores)))
    client = manager.serve({"chat": {"source": folder, "engine": "vllm", "args": [*ARGS["vllm"], "-tp", "2"]}}).client()
    reply = client.completions.create(model="chat", prompt="Hi", max_tokens=TOKENS, extra_body={"ignore_eos": True})
    assert reply.usage.completion_tokens == TOKENS
    (start,) = manager.models()["chat"]["starts"]
    assert start["standby"] and "without the standby" not in manager.log and "weightlift: read" in manager.log
    bound = [os.sched_getaffinity(pid) for pid in descendants(manager.process.pid)]
    assert all({core} in bound for core in cores)
    listeners = tcp_listeners(descendants(manager.process.pid))
    assert listeners and all(address.is_loopback for address, _ in listeners)


@pytest.mark.parametrize("engine", PYTHON_ENGINES)
def test_a_plain_start_gives_the_same_text(manager, real_model, engine, model):
    client = manager.serve({"chat": model}, standby=False).client()
    assert greedy(client, "chat") == text_alone(engine, real_model(MODELS[engine]))
    assert not manager.models()["chat"]["starts"][0]["standby"]


@pytest.mark.parametrize("engine", MODELS)
def test_an_unknown_flag_an_unknown_architecture_and_a_kill_are_explained(manager, real_model, engine, model, tmp_path):
    odd = shutil.copytree(real_model(MODELS[engine]), tmp_path / "odd")
    name, known, unknown = {
        "llama.cpp": ("model.gguf", b"llama", b"lemur"),
        "openvino": ("openvino_model.xml", b'type="MatMul"', b'type="Lemur"'),
    }.get(engine, ("config.json", b"lama", b"emur"))
    (odd / name).write_bytes((odd / name).read_bytes().replace(known, unknown, -1 if name == "config.json" else 1))
    flagged = {**model, "args": [*model["args"], "--no-such-flag"]}
    client = manager.serve({"flag": flagged, "odd": {**model, "source": odd}, "chat": model}).client()
    manager.chat("flag").error(503, "bad_config", "--no-such-flag", "`args`")
    manager.chat("odd").error(503, "unsupported", "architecture", "emur", "upgrade")
    shutil.rmtree(odd)

    eventually(lambda: manager.states() == {"flag": "failed", "odd": "failed", "chat": "stopped"})
    before, shared = set(descendants(manager.process.pid)), set(os.listdir("/dev/shm"))
    expected = greedy(client, "chat")
    stream = client.completions.create(model="chat", prompt="1, 2, 3, 4,", max_tokens=900, temperature=0, stream=True)
    next(stream)
    # The first is the keeper of the engine's group.
    os.kill(sorted(set(descendants(manager.process.pid)) - before)[1], signal.SIGKILL)
    with pytest.raises(openai.APIError, match="killed by SIGKILL"):
        list(stream)
    assert greedy(client, "chat") == expected
    manager.act("chat", "unload")
    assert set(descendants(manager.process.pid)) <= before
    assert set(os.listdir("/dev/shm")) <= shared


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_an_alias_is_answered_metrics_are_passed_on_and_no_shared_memory_is_left(manager, engine, model):
    shared = set(os.listdir("/dev/shm"))
    client = manager.serve({name: {**model, "aliases": [f"{name}-alias"]} for name in ("chat", "stopped")}).client()
    name = {"vllm": "vllm:generation_tokens_total", "llama.cpp": "llamacpp:tokens_predicted_total"}[engine]

    def tokens():
        return sum(value for key, value in manager.metrics().items() if key[:2] == (name, "chat"))

    manager.act("chat", "load")
    before = eventually(tokens)
    options = {"extra_body": {"ignore_eos": True}, "extra_headers": {"x-request-id": "mine"}}
    reply = client.completions.create(model="chat-alias", prompt="Hi", max_tokens=TOKENS, **options)
    assert (reply.model, reply.usage.completion_tokens) == ("chat", TOKENS) and (engine != "vllm" or "mine" in reply.id)
    eventually(lambda: tokens() >= before + TOKENS)
    families = list(text_string_to_metric_families(manager.get("/metrics").text))
    own = [family for family in families if not family.name.startswith("weightlift_")]
    assert {sample.labels["model"] for family in own for sample in family.samples} == {"chat"}
    assert engine != "vllm" or ("vllm:time_to_first_token_seconds", "histogram") in {(it.name, it.type) for it in own}
    manager.process.kill()
    eventually(lambda: set(os.listdir("/dev/shm")) <= shared)


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_an_adapter_changes_the_text_only_when_it_is_named(manager, real_model, engine, model, tmp_path):
    write_lora(real_model("chat"), tmp_path / "lora", as_gguf=engine == "llama.cpp")
    client = manager.serve({"chat": {**model, "adapters": {"tuned": tmp_path / "lora"}}}).client()
    tuned, plain = greedy(client, "tuned"), greedy(client, "chat")
    assert plain == text_alone(engine, real_model(MODELS[engine])) != tuned == greedy(client, "tuned")


def test_one_command_serves_a_hub_model_where_vllm_is_absent(manager, monkeypatch, real_model):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    manager.command = [ENGINES / "transformers/bin/python", "-m", "weightlift"]
    monkeypatch.setenv("WEIGHTLIFT_CACHE_DIR", str(manager.folder / "cache"))
    monkeypatch.setenv("WEIGHTLIFT_TIMEOUT", "120")
    assert greedy(manager.start(f"hf://{name}").client(), name) == text_alone("transformers", real_model("chat"))
    assert manager.models()[name]["engine"] == "transformers"


def test_an_embedding_model_is_known_by_its_files(manager, real_model):
    texts, folder = ["The sea is wide.", "A short one"], real_model("embedder-openvino")
    code = """
kind = genai.TextEmbeddingPipeline
result = kind(sys.argv[1], "CPU", pooling_type=kind.PoolingType.MEAN).embed_documents(json.loads(sys.argv[2]))
"""
    expected = np.array(openvino_alone(code, folder, json.dumps(texts)))
    models = {
        "openvino": {"source": "s3://models/embedder-openvino"},
        "vllm": {"source": "s3://models/embedder", "args": ["--enforce-eager"]},
    }
    client = manager.serve(models).client()
    for name, tolerance in {"openvino": 1e-6, "vllm": 0.01}.items():
        found = [item.embedding for item in client.embeddings.create(model=name, input=texts).data]
        assert np.array(found) == pytest.approx(expected, abs=tolerance)
        assert manager.models()[name]["engine"] == name


@pytest.mark.parametrize(
    "saved",
    [
        {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": False},
        {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True},
        {"pooling_mode": "weightedmean"},
    ],
)
def test_openvino_refuses_a_pooling_that_it_lacks_unless_given_another(manager, real_model, tmp_path, saved):
    folder = shutil.copytree(real_model("embedder-openvino"), tmp_path / "odd")
    (folder / "1_Pooling/config.json").write_text(json.dumps(saved))
    models = {"odd": {"source": folder}, "told": {"source": folder, "args": ["--pooling", "mean"]}}
    client = manager.serve(models).client()
    manager.request("POST", "/v1/embeddings", {"model": "odd", "input": "a"}).error(503, "unsupported", "--pooling")
    assert len(client.embeddings.create(model="told", input="a").data[0].embedding) == 384
