"""Our worker around OpenVINO GenAI."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from serve.managed import descendants
from served import openvino_alone
from support import eventually

pytestmark = pytest.mark.timeout(900)

COUNT = {"model": "chat", "prompt": "1, 2, 3, 4,", "temperature": 0}
ASK = {"model": "chat", "messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": 16}


@pytest.fixture
def client(manager, real_model):
    # In bfloat16, a request's text could depend on the others in its batch.
    exact = json.dumps({"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"})
    args = ["--plugin-config", exact, "--max-model-len", "2048", "--max-num-seqs", "4"]
    return manager.serve({"chat": {"source": real_model("chat-openvino"), "args": args}}).client()


def streamed(client, **options):
    chunks = list(client.completions.create(**options, stream=True, stream_options={"include_usage": True}))
    return (
        "".join(chunk.choices[0].text for chunk in chunks[:-1]),
        chunks[-2].choices[0].finish_reason,
        chunks[-1].usage,
    )


def test_stop_strings_usage_and_whole_characters(client, real_model):
    whole = client.completions.create(**COUNT, max_tokens=12)
    code = "result = genai.Tokenizer(sys.argv[1]).encode(sys.argv[2]).input_ids.shape[1]"
    tokens = openvino_alone(code, real_model("chat-openvino"), COUNT["prompt"])
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (" 5, 6, 7, 8,", "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (tokens, 12)
    assert streamed(client, **COUNT, max_tokens=12) == (whole.choices[0].text, "length", whole.usage)
    assert streamed(client, **COUNT, max_tokens=12, stop=["6, 8", ", 7"])[:2] == (" 5, 6", "stop")
    assert streamed(client, **COUNT, max_tokens=12, stop="8, 9")[:2] == (whole.choices[0].text, "length")
    text, *_ = streamed(client, model="chat", prompt="🦀 🦀 🦀 🦀 🦀", max_tokens=12, temperature=0)
    assert text.startswith(" 🦀 🦀 🦀")
    ended = client.chat.completions.create(model="chat", messages=[{"role": "user", "content": "Hi"}], temperature=0)
    assert ended.choices[0].finish_reason == "stop" and "<|" not in ended.choices[0].message.content


def test_sampling_options_take_effect(client):
    def texts(**options):
        return [choice.message.content for choice in client.chat.completions.create(**ASK, **options).choices]

    greedy, seeded = texts(temperature=0), texts(temperature=1.5, seed=1)
    assert seeded == texts(temperature=1.5, seed=1) != texts(temperature=1.5, seed=2)
    assert len(set(texts(temperature=1.5, n=3))) == 3
    for narrow in ({"top_p": 0.001}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 0.9999}}):
        assert texts(temperature=1.5, **narrow) == greedy, narrow
    plain = texts(**(long := {"temperature": 0, "max_completion_tokens": 60}))
    for penalty in ({"frequency_penalty": 2}, {"presence_penalty": 2}, {"extra_body": {"repetition_penalty": 5}}):
        assert texts(**long, **penalty) != plain, penalty
    schema = {"type": "object", "properties": {"happy": {"type": "boolean"}}, "required": ["happy"]}
    (text,) = texts(
        temperature=0, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    )
    assert isinstance(json.loads(text)["happy"], bool)


def test_echo_and_log_probabilities_agree_with_transformers_in_a_busy_batch(client, manager, real_model):
    code = """
import torch, transformers
ids = transformers.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt").input_ids
logits = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)(ids).logits
result = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).flatten().tolist()
"""
    whole = COUNT["prompt"] + " 5,"
    expected = pytest.approx(openvino_alone(code, real_model("chat"), whole), abs=0.05)
    assert client.completions.create(**COUNT, max_tokens=3, echo=True).choices[0].text == whole
    assert streamed(client, **COUNT, max_tokens=3, echo=True)[0] == whole

    other = client.completions.create(**COUNT, max_tokens=30, stream=True, extra_body={"ignore_eos": True})
    next(other)
    for choice in client.completions.create(**COUNT, max_tokens=3, echo=True, logprobs=1, n=2).choices:
        scores = choice.logprobs
        assert choice.text == "".join(scores.tokens) == whole and scores.text_offset == list(range(len(whole)))
        assert scores.token_logprobs[0] is None and scores.token_logprobs[1:] == expected
    other.close()
    only = client.completions.create(model="chat", prompt=whole, max_tokens=0, echo=True, logprobs=0)
    assert (only.choices[0].text, only.usage.completion_tokens) == (whole, 0)
    assert only.choices[0].logprobs.token_logprobs[1:] == expected
    new = client.completions.create(**COUNT, max_tokens=3, logprobs=1).choices[0].logprobs
    assert new.token_logprobs == pytest.approx(scores.token_logprobs[-3:], abs=0.01)

    ask = {**ASK, "max_tokens": 4, "temperature": 0, "logprobs": True}
    (chat,) = client.chat.completions.create(**ask).choices
    assert b"".join(bytes(token.bytes) for token in chat.logprobs.content).decode() == chat.message.content
    chunks = client.chat.completions.create(**ask, stream=True)
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.content] == chat.logprobs.content
    manager.request("POST", "/v1/completions", COUNT | {"logprobs": 5}).error(400, "invalid_argument", "0 to 1")


def test_beam_search_sets_aside_the_models_own_penalty(manager, real_model, tmp_path):
    shutil.copytree(real_model("chat-openvino"), tmp_path / "m", copy_function=os.symlink)
    (tmp_path / "m/generation_config.json").unlink()
    (tmp_path / "m/generation_config.json").write_text('{"eos_token_id": 2, "repetition_penalty": 1.1}')
    client = manager.serve({"chat": {"source": tmp_path / "m"}}).client()
    assert client.completions.create(**COUNT, max_tokens=3, best_of=2).choices[0].text == " 5,"


def test_what_cannot_be_honoured_is_refused(client, manager):
    tool = {"type": "function", "function": {"name": "f"}}
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    for name, value in {"top_logprobs": 2, "logit_bias": {"1": 5}, "tools": [tool], "made_up": 1}.items():
        manager.chat("chat", **{name: value}).error(400, "unsupported", f"`{name}`")
    manager.chat("chat", messages=picture).error(400, "unsupported", "other than text")
    for name, value in {"temperature": "hot", "max_tokens": 0, "n": True, "stream": 1, "messages": []}.items():
        manager.chat("chat", **{name: value}).error(400, "invalid_argument", f"`{name}`")
    manager.chat("chat", messages=[{"role": "user", "content": "\ud800"}]).error(400, "invalid_argument", "Unicode")
    for schema in ({"type": "nonsense"}, {"$ref": "#/$defs/absent"}, {"type": "string", "pattern": "(?<=a"}):
        asked = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        manager.chat("chat", response_format=asked, max_tokens=4).error(400, "invalid_argument", "schema")
    with pytest.raises(openai.BadRequestError, match="2047"):
        client.completions.create(model="chat", prompt="word " * 3000)
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        client.embeddings.create(model="chat", input="a")
    assert manager.chat("chat", max_tokens=1, logprobs=False, tools=[], user="me", stop=None).status == 200
    assert len(manager.models()["chat"]["starts"]) == 1


def test_requests_join_a_running_batch_and_leave_it_when_they_hang_up(client, manager):
    def count_from(start):
        prompt = ", ".join(map(str, range(start, start + 4))) + ","
        return client.completions.create(model="chat", prompt=prompt, temperature=0, max_tokens=8).choices[0].text

    expected = list(map(count_from, range(6)))
    endless = {**COUNT, "max_tokens": 2000, "stream": True, "extra_body": {"ignore_eos": True}}
    streams = [client.completions.create(**endless) for _ in range(2)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(count_from, range(6))) == expected
    manager.wait_for("chat", running=2)
    for stream in streams:
        stream.close()
    manager.wait_for("chat", running=0)
    processes, ticks = descendants(manager.process.pid), [None] * 10

    def is_at_rest():
        ticks.append([Path(f"/proc/{pid}/stat").read_text().split()[13] for pid in processes])
        return ticks[-1] == ticks[-10]

    eventually(is_at_rest, 20)
