"""`weightlift ovms` in front of the real OpenVINO GenAI."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from serve.graphs import EMBEDDINGS, RERANK, write_config, write_earlier_graph, write_graph
from served import ENGINES, openvino_alone
from support import eventually

pytestmark = pytest.mark.timeout(900)

COUNT = {"prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 12}
TEXT = " 5, 6, 7, 8,"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


@pytest.fixture
def ovms(manager, tmp_path):
    """`ovms(name=(folder, options))` serves those graphs, and returns a client."""
    manager.command = [ENGINES / "openvino/bin/python", "-m", "weightlift"]

    def start(**graphs):
        for name, (folder, *rest) in graphs.items():
            write_graph(tmp_path / name, *rest, models_path=folder)
        return manager.ovms("--config_path", write_config(tmp_path, *graphs)).client(prefix="v3")

    return start


def refusal(manager, route, **body):
    reply = manager.request("POST", f"/v3/{route}", body)
    assert reply.status == 400
    return reply.json["error"]


def test_options_reach_the_pipeline_and_a_mended_graph_is_served(ovms, manager, real_model, tmp_path):
    chat, compiled = real_model("chat-openvino"), json.dumps({"CACHE_DIR": str(tmp_path / "compiled")})
    client = ovms(
        good=(chat, f"cache_size: 1 plugin_config: '{compiled}' max_tokens_limit: 20 best_of_limit: 3"),
        unknown=(chat, """plugin_config: '{"NO_SUCH_PROPERTY": 1}'"""),
        unquoted=(chat, 'plugin_config: {"KV_CACHE_PRECISION": "u8"}'),
    )
    assert client.completions.create(model="good", **COUNT).choices[0].text == TEXT
    assert "[good] | the KV cache has 1024 MiB" in manager.log and any((tmp_path / "compiled").iterdir())
    assert "a property: NotFound: Unsupported property NO_SUCH_PROPERTY" in manager.ovms_status("unknown")[2]
    assert "graph.pbtxt:14:22" in manager.ovms_status("unquoted")[2]

    assert client.completions.create(model="good", prompt=COUNT["prompt"], temperature=0).usage.completion_tokens == 20
    beams = client.completions.create(model="good", **COUNT, best_of=3, extra_body={"length_penalty": 1})
    kept = client.completions.create(model="good", **COUNT, stop="7", extra_body={"include_stop_str_in_output": True})
    assert (beams.choices[0].text, kept.choices[0].text) == (TEXT, " 5, 6, 7")
    for name, value in {"max_tokens": 21, "best_of": 4}.items():
        assert f"`{name}` is {value}; hint" in refusal(manager, "completions", model="good", **{**COUNT, name: value})

    write_graph(tmp_path / "unquoted", """plugin_config: '{"KV_CACHE_PRECISION": "u8"}'""", models_path=chat)
    eventually(lambda: manager.ovms_status("unquoted")[0] == "AVAILABLE")
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: client.completions.create(model="unquoted", **COUNT), range(8))
    assert {reply.choices[0].text for reply in replies} == {TEXT}


def test_drafts_eviction_sparse_attention_and_gguf_give_the_same_text(ovms, manager, real_model):
    chat = real_model("chat-openvino")
    eviction = "start_size: 32 recent_size: 32 max_cache_size: 128 kv_crush_config { anchor_point_mode: MEAN }"
    graphs = {
        "draft": (chat, f'draft_models_path: "{chat}" draft_cache_size: 1 cache_size: 1'),
        "lookup": (chat, """plugin_config: '{"prompt_lookup": true}'"""),
        "evicting": (chat, f"cache_eviction_config {{ {eviction} }} dynamic_split_fuse: false"),
        "sparse": (chat, "sparse_attention_config { num_last_dense_tokens_in_prefill: 8 } enable_prefix_caching: true"),
        "gguf": (real_model("chat-gguf") / "model.gguf", ""),
    }
    client = ovms(**graphs)
    assert "from 1 to 256" in refusal(manager, "completions", model="evicting", prompt="word " * 300)
    assert "prefix caching" in refusal(manager, "completions", model="sparse", **COUNT, echo=True, logprobs=1)
    for name in graphs:
        assert manager.ovms_status(name)[2] == "OK"
        extra = {"num_assistant_tokens": 2} if name in ("draft", "lookup") else {}
        assert client.completions.create(model=name, **COUNT, extra_body=extra).choices[0].text == TEXT, name


def test_a_tool_parser_turns_the_models_text_into_calls(ovms, real_model):
    parser, chat = 'tool_parser: "hermes3"', real_model("chat-openvino")
    client = ovms(plain=(chat, parser), guided=(chat, f"{parser} enable_tool_guided_generation: true"))
    # The model was not trained to call tools, and learns it from these.
    messages = []
    for city in ("Paris", "Rome", "Lima", "Oslo"):
        call = json.dumps({"name": "weather", "arguments": {"city": city}})
        messages += [{"role": "user", "content": f"Weather in {city}?"}]
        messages += [{"role": "assistant", "content": f"<tool_call>\n{call}\n</tool_call>"}]
    ask = {"messages": messages[:-1], "temperature": 0, "max_tokens": 60, "tools": TOOLS}

    for model, choice in (("plain", "auto"), ("guided", "auto"), ("plain", TOOLS[0])):
        (reply,) = client.chat.completions.create(model=model, tool_choice=choice, **ask).choices
        (call,) = reply.message.tool_calls
        assert (reply.finish_reason, reply.message.content) == ("tool_calls", "")
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    *_, last = client.chat.completions.create(model="plain", stream=True, **ask)
    assert json.loads(last.choices[0].delta.tool_calls[0].function.arguments) == {"city": "Oslo"}
    text = client.chat.completions.create(model="plain", tool_choice="none", **ask).choices[0].message.content
    assert text == messages[-1]["content"]


def test_embeddings_equal_openvinos_own(ovms, manager, real_model, tmp_path):
    texts, folder = ["The sea is wide.", "word " * 600], real_model("embedder-openvino")
    code = """
kind, texts = genai.TextEmbeddingPipeline, json.loads(sys.argv[2])
result = [
    kind(sys.argv[1], "CPU", pooling_type=kind.PoolingType.CLS, normalize=False, max_length=512).embed_documents(texts),
    kind(sys.argv[1], "CPU", pooling_type=kind.PoolingType.MEAN).embed_documents(texts[:1]),
]
"""
    options = "pooling: CLS normalize_embeddings: false truncate: true"
    # RoBERTa's config counts two positions that no token can have.
    usual = shutil.copytree(folder, tmp_path / "offset", copy_function=os.symlink)
    config = json.loads((usual / "config.json").read_text()) | {"max_position_embeddings": 514}
    (usual / "config.json").unlink()
    (usual / "config.json").write_text(json.dumps(config))
    client = ovms(given=(folder, options, EMBEDDINGS), usual=(usual, "", EMBEDDINGS))
    for name, expected in zip(("given", "usual"), openvino_alone(code, folder, json.dumps(texts)), strict=True):
        found = [item.embedding for item in client.embeddings.create(model=name, input=texts[: len(expected)]).data]
        assert np.array(found) == pytest.approx(np.array(expected), abs=1e-6)
    assert "takes 512" in refusal(manager, "embeddings", model="usual", input=texts)


def test_reranking_tokens_and_earlier_graphs_agree_with_transformers(ovms, manager, real_model, tmp_path):
    query, texts = "How wide is the sea?", ["A short one", "The sea is very wide.", "Größe"]
    code = """
import torch, transformers as t
query, texts = sys.argv[3], json.loads(sys.argv[4])
tokenizer = t.AutoTokenizer.from_pretrained(sys.argv[1])
pairs = tokenizer([query] * len(texts), texts, padding=True, return_tensors="pt")
scores = t.AutoModelForSequenceClassification.from_pretrained(sys.argv[1])(**pairs).logits.flatten()
first = t.AutoModel.from_pretrained(sys.argv[2])(**tokenizer(texts, padding=True, return_tensors="pt"))[0][:, 0]
result = [scores.tolist(), torch.nn.functional.normalize(first).tolist(), tokenizer(texts).input_ids]
"""
    logits, vectors, ids = openvino_alone(code, *map(real_model, ("reranker", "embedder")), query, json.dumps(texts))
    exact = {"INFERENCE_PRECISION_HINT": "f32"}
    for name, task in (("reranker", "Rerank"), ("embedder", "Embeddings")):
        folder = write_earlier_graph(tmp_path / f"earlier-{name}", task, plugin_config=exact)
        for part in ("model", "tokenizer"):
            (folder / part / "1").mkdir(parents=True)
            for suffix in ("xml", "bin"):
                (folder / part / f"1/model.{suffix}").symlink_to(
                    real_model(f"{name}-openvino") / f"openvino_{part}.{suffix}"
                )
    options = f"plugin_config: '{json.dumps(exact)}' max_position_embeddings: 20 max_allowed_chunks: 4"
    write_graph(tmp_path / "rank", options, RERANK, real_model("reranker-openvino"))
    manager.ovms("--config_path", write_config(tmp_path, "rank", "earlier-reranker", "earlier-embedder"))

    def post(route, model, **body):
        return manager.request("POST", f"/v3/{route}", {"model": model, **body}).json

    def rerank(model, documents):
        results = post("rerank", model, query=query, documents=documents)["results"]
        return {
            result["index"]: np.log(result["relevance_score"] / (1 - result["relevance_score"])) for result in results
        }

    for model in ("rank", "earlier-reranker"):
        found = rerank(model, texts)
        assert next(iter(found)) == 1 and found == pytest.approx(dict(enumerate(logits)), abs=1e-3)
    # Beside the query and three special tokens, a chunk has room for 11.
    assert rerank("rank", ["word " * 11 + texts[1]])[0] == pytest.approx(logits[1], abs=1e-3)
    assert "5 chunks" in refusal(manager, "rerank", model="rank", query=query, documents=["word " * 45])

    found = [item["embedding"] for item in post("embeddings", "earlier-embedder", input=texts)["data"]]
    assert np.array(found) == pytest.approx(np.array(vectors), abs=1e-4)
    assert post("embeddings", "earlier-embedder", input="word " * 600)["usage"]["total_tokens"] == 512

    assert post("tokenize", "earlier-embedder", text=texts) == {"tokens": ids}
    assert post("tokenize", "rank", text=texts[0]) == {"tokens": ids[0][1:-1]}
    padded = post(
        "tokenize", "earlier-embedder", text=texts[:2], max_length=6, pad_to_max_length=True, padding_side="left"
    )
    assert padded == {"tokens": [[0, *ids[0]], ids[1][:5] + ids[1][-1:]]}
