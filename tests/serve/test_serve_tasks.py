"""How a model's configs decide its engine and its memory, and which fields of a request an engine may get."""

import json
import os
import shutil

import pytest
from support import command, eventually

BERT = {"hidden_size": 384, "num_attention_heads": 12, "num_hidden_layers": 6, "max_position_embeddings": 512}
LLAMA = {"hidden_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 4, "max_position_embeddings": 2048}


def check(manager, models):
    manager.configure(models)
    done = command("serve", "--config", manager.config, "--check", "--json")
    return {model["name"]: model for model in json.loads(done.stdout)["models"]}


@pytest.fixture
def models(manager):
    """A model of each kind, in the bucket's folder."""
    scoring = {"architectures": ["BertForSequenceClassification"], **BERT}
    folders = {
        "chat": manager.safetensors("bucket/chat"),
        "omni": manager.safetensors("bucket/omni", architectures=["Qwen2_5OmniModel"]),
        "embed": manager.safetensors("bucket/embed", architectures=["BertModel"], **BERT),
        "plain": manager.safetensors("bucket/plain", architectures=["BertModel"], **BERT),
        "rerank": manager.safetensors("bucket/rerank", id2label={"0": "score"}, **scoring),
        "classify": manager.safetensors("bucket/classify", id2label={"0": "no", "1": "yes"}, **scoring),
    }
    (folders["embed"] / "modules.json").write_text("[]")
    return {name: {"source": folder} for name, folder in folders.items()}


def test_small_encoders_get_the_light_engine_unless_they_are_set_up_for_vllm(manager, models, bucket):
    manager.install("vllm", "1.0+cpu")
    manager.install_sentence_transformers()
    models |= {"remote": {"source": "s3://bucket/embed"}, "tuned": models["embed"] | {"args": ["--enforce-eager"]}}
    manager.serve(models)
    eventually(lambda: all(model["engine"] for model in manager.models().values()))
    light = {name for name, model in manager.models().items() if model["engine"] == "sentence-transformers"}
    assert light == {"embed", "rerank", "remote"}
    for name in ("remote", "rerank"):
        assert manager.act(name, "load").status == 200
        assert ("--rerank" in manager.wait_event("start", name)["args"]) == (name == "rerank")
    assert [event["body"].keys() - {"model"} for event in manager.events("request")] == [
        {"input"},
        {"query", "documents"},
    ]


def test_each_hint_leads_to_an_engine_that_serves_the_model(manager, models):
    manager.install("transformers")
    named = {engine: models["embed"] | {"engine": engine} for engine in ("transformers", "llama.cpp")}
    found = check(manager, {**named, "any": models["rerank"]})
    assert all(found[name]["error"]["hint"].startswith("set the engine to vllm, sentence-trans") for name in named)
    assert "pip install 'sentence-transformers>=6'" in found["any"]["error"]["hint"]

    manager.install_sentence_transformers()
    found = check(manager, {**models, "wrong": models["chat"] | {"engine": "sentence-transformers"}})
    assert found["wrong"]["error"]["hint"] == "set the engine to vllm, transformers or sglang"
    chosen = [found[name]["engine"] for name in ("plain", "chat", "omni")]
    assert chosen == ["sentence-transformers", "transformers", "transformers"]
    assert sum(found["embed"]["memory"].values()) < 1 << 30


def test_an_old_sentence_transformers_beside_vllm_is_passed_over(manager, models, monkeypatch):
    manager.install("vllm", "1.0+cpu")
    manager.install_sentence_transformers("5.10.1")
    monkeypatch.setenv("PYTHONPATH", str(manager.site), prepend=os.pathsep)
    source = models["embed"]["source"]
    assert "ok; vllm" in command("serve", source, "--check").stdout
    named = command("serve", source, "--check", "--engine", "sentence-transformers").stdout
    assert "has sentence-transformers 5.10.1, and serving needs 6 or later" in named


def test_choosing_the_engine_takes_no_further_request(manager, models, bucket, cache):
    manager.install("vllm", "1.0+cpu")
    for name in ("tokenizer", "tokenizer_config", "generation_config"):
        (models["chat"]["source"] / f"{name}.json").write_text("{}")

    def requests(**keys):
        bucket.log.clear()
        assert check(manager, {"a": {"source": "s3://bucket/chat", **keys}})["a"]["error"] is None
        shutil.rmtree(cache)
        return sorted((request.method, request.target) for request in bucket.log)

    assert requests() == requests(engine="vllm")


@pytest.mark.parametrize("kind", ["s3", "web"])
def test_an_encoder_that_was_only_filled_gets_its_engine_in_an_outage(manager, models, bucket, cache, kind):
    manager.install("vllm", "1.0+cpu")
    manager.install_sentence_transformers()
    source = {"s3": "s3://bucket/embed", "web": f"{bucket.url}/bucket/embed"}[kind]
    command("cache", "fill", source, "--cache-dir", cache, check=True)
    bucket.stop()
    model = manager.serve({"a": {"source": source, "timeout": "1s"}}).act("a", "load").json
    assert model["engine"] == "sentence-transformers" and "the store was unavailable" in model["warnings"][0]


def test_a_gguf_model_for_ranking_is_started_as_one(manager):
    kinds = {"--embeddings": 1, "--reranking": 4}
    files = {
        flag: manager.write_gguf(manager.folder / f"{kind}.gguf", pooling_type=kind) for flag, kind in kinds.items()
    }
    manager.serve({flag.strip("-"): {"source": path} for flag, path in files.items()})
    for flag in kinds:
        manager.act(flag.strip("-"), "load")
        assert kinds.keys() & manager.wait_event("start", flag.strip("-"))["args"] == {flag}


def test_a_config_as_python_writes_it_gives_the_same_estimate(manager):
    manager.install("transformers")
    configs = {
        "clean": LLAMA,
        "infinite": LLAMA | {"limits": [float("-inf"), float("inf")], "note": 'a "NaN"', "loss": float("nan")},
        "floats": {name: float(number) for name, number in LLAMA.items()},
        "no-text-config": LLAMA | {"text_config": None},
        "unknown": {},
    }
    found = check(manager, {name: {"source": manager.safetensors(name, **keys)} for name, keys in configs.items()})
    memory = {name: sum(model["memory"].values()) for name, model in found.items()}
    without_cache = memory.pop("unknown")
    assert set(memory.values()) == {without_cache + 2048 * 4 * 2 * 1024 * 2}


def test_a_config_that_is_not_json_is_warned_of(manager):
    manager.install("transformers")
    (manager.safetensors("a") / "config.json").write_text('{\n"hidden_size": 8,\n}')
    found = check(manager, {"a": {"source": manager.folder / "a"}, "b": {"source": manager.safetensors("b")}})
    (warning,) = found["a"]["warnings"]
    assert "config.json is not valid JSON" in warning and "line 3" in warning and not found["b"]["warnings"]


def test_a_field_that_the_engine_would_ignore_is_refused(manager):
    manager.install("transformers")
    manager.serve({"a": {"source": manager.safetensors()}, "gguf": {}})
    schema = {"type": "json_object"}
    for name, value in {"n": 2, "logprobs": True, "response_format": schema, "functions": ["f" * 300]}.items():
        manager.chat("a", **{name: value}).error(400, "unsupported", f"transformers engine cannot honour `{name}`")
    manager.request("POST", "/v1/completions", '{"model": "a", "\\u006e": 2}').error(400, "unsupported", "give 1")
    manager.request("POST", "/v1/embeddings", {"model": "gguf", "dimensions": 8}).error(400, "unsupported")

    def transcribe(**fields):
        parts = (f'--b\r\nContent-Disposition: form-data; name="{key}"\r\n\r\n{it}\r\n' for key, it in fields.items())
        form = {"Content-Type": "multipart/form-data; boundary=b"}
        return manager.request("POST", "/v1/audio/transcriptions", "".join(parts) + "--b--\r\n", form)

    transcribe(model="a", language="fr").error(400, "unsupported", "`language`")
    assert not manager.events("request")

    assert transcribe(model="a", response_format="json", temperature="0.0").status == 200
    harmless = {"n": 1, "presence_penalty": 0.0, "logprobs": None, "response_format": {"type": "text"}, "user": "me"}
    assert manager.chat("a", **harmless).json["body"].items() >= harmless.items()
    assert manager.chat("gguf", n=2).status == 200
