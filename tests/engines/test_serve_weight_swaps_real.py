"""Weight swaps in real vLLM, against engines that were started for each model."""

import shutil

import pytest
from serve.managed import descendants
from served import LLAMA, write_llama, write_lora
from servers import point_aws_at
from support import eventually

pytestmark = pytest.mark.timeout(2400)

MODES = {"eager": ["--enforce-eager", "--enable-lora"], "compiled": []}
ARGS = ["--max-model-len", "512", "--enable-prefix-caching", "--enable-prompt-tokens-details"]
ARGS += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
# With one thread, sums are made in one order, and a busy machine slows the engine least.
ENV = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
# It fills two blocks of the prefix cache.
PROMPT = list(range(1000, 1300))


def greedy(manager, model):
    """The tokens and log-probabilities for a prompt that is new to the model, and then from the prefix cache."""
    outputs = []
    for cached in (0, 256):
        body = {"model": model, "prompt": PROMPT, "max_tokens": 12, "temperature": 0, "logprobs": 3, "ignore_eos": True}
        reply = manager.request("POST", "/v1/completions", body)
        assert reply.status == 200, reply.text
        details = reply.json["usage"]["prompt_tokens_details"] or {}
        assert (reply.json["model"], details.get("cached_tokens", 0)) == (model, cached)
        outputs.append(reply.json["choices"][0]["logprobs"])
    return outputs


def check_name(manager, name, other):
    question = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    chunks = list(manager.client().chat.completions.create(**question, stream=True))
    assert {chunk.model for chunk in chunks} == {name}
    assert manager.chat(name, max_tokens=4, structured_outputs={"choice": ["yes", "no"]}).json["model"] == name
    assert manager.client().responses.create(model=name, input="Hi", max_output_tokens=16).model == name
    metrics = manager.get("/metrics").text
    assert f'model_name="{other}"' not in metrics
    for metric in ("vllm:prompt_tokens_total", "vllm:tool_call_parser_invocations_total"):
        assert any(line.startswith(metric) and f'model_name="{name}"' in line for line in metrics.splitlines())


@pytest.mark.parametrize("mode", MODES)
def test_after_each_swap_the_output_is_a_new_engines(manager, real_model, files, tmp_path, monkeypatch, mode):
    point_aws_at(monkeypatch, files.url)
    first = write_llama(tmp_path / "first", real_model("chat"), 1, max_position_embeddings=512, _name_or_path="first")
    write_llama(tmp_path / "bucket/second", real_model("chat"), 2, max_position_embeddings=512)
    shutil.copytree(first, tmp_path / "bucket/first")
    has_lora = "--enable-lora" in MODES[mode]
    write_lora(first, tmp_path / "lora", as_gguf=False, layers=LLAMA["num_hidden_layers"])

    def configure(**sources):
        common = {"engine": "vllm", "args": [*ARGS, *MODES[mode]], "env": ENV, "memory": "4GiB", "idle": "never"}
        models = {name: {"source": source, **common} for name, source in sources.items()}
        for name in models if has_lora else ():
            models[name]["adapters"] = {f"{name}-tuned": tmp_path / "lora"}
        manager.configure(models, memory="7GiB", stall_timeout="10m", max_wait="30m")

    def outputs(name):
        # A start with the compiler on can outlast a request's timeout.
        assert manager.act(name, "load?wait=false").status in (200, 202)
        eventually(lambda: manager.states()[name] in ("ready", "failed"), 1500)
        return [greedy(manager, name), has_lora and greedy(manager, f"{name}-tuned")]

    configure(a=first, b="s3://bucket/second")
    manager.start()
    fresh_second = outputs("b")
    assert manager.act("b", "unload").status == 200
    fresh_first = outputs("a")
    assert fresh_first[0] != fresh_second[0] and fresh_first[0] != fresh_first[1]
    processes = descendants(manager.process.pid)

    assert outputs("b") == fresh_second
    # A trainer removes old checkpoints, and this is the one that the engine was started with.
    shutil.rmtree(first)
    check_name(manager, "b", "a")
    configure(a="s3://bucket/first", b="s3://bucket/second")
    assert manager.request("POST", "/api/reload").status == 200
    assert outputs("a") == fresh_first
    check_name(manager, "a", "b")

    configure(a="s3://bucket/second")
    assert manager.request("POST", "/api/reload").status == 200
    assert outputs("a") == fresh_second
    assert [start["weight_swap"] for start in manager.models()["a"]["starts"]] == [False, True, True]
    assert set(descendants(manager.process.pid)) <= set(processes) and "weight swap failed" not in manager.log
