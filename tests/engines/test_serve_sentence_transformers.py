"""Our worker around sentence-transformers."""

import json

import numpy as np
import pytest
from served import sentence_transformers_alone

pytestmark = pytest.mark.timeout(900)

QUERY = "How wide is the sea?"
TEXTS = ["A short one", "The sea is very wide.", "", "Größe 🦀", "word " * 600, *(f"text {n}" for n in range(40))]
ALONE = """
from sentence_transformers.sentence_transformer.modules import Dense
embedder, reranker, layered, query, texts = *sys.argv[1:5], json.loads(sys.argv[5])
model = st.SentenceTransformer(embedder)
result = {"embedder": model.encode(texts).tolist(), "tokens": len(model.tokenizer(texts[1]).input_ids)}
result["scores"] = st.CrossEncoder(reranker).predict([(query, text) for text in texts]).tolist()
st.SentenceTransformer(modules=[model[0], model[1], Dense(384, 16)], prompts={"query": "find: "}).save(layered)
result["layered"] = st.SentenceTransformer(layered).encode(texts[:2], prompt_name="query").tolist()
"""


def test_vectors_and_scores_equal_the_librarys(manager, real_model, tmp_path):
    folders = [real_model("embedder"), real_model("reranker"), tmp_path / "layered"]
    expected = sentence_transformers_alone(ALONE, *folders, QUERY, json.dumps(TEXTS))
    models = {name: {"source": f"s3://models/{name}"} for name in ("embedder", "reranker")}
    client = manager.serve({**models, "layered": {"source": folders[2]}}).client()

    def embed(model, texts, **options):
        return [item.embedding for item in client.embeddings.create(model=model, input=texts, **options).data]

    assert embed("embedder", TEXTS) == embed("embedder", TEXTS, encoding_format="float") == expected["embedder"]
    assert embed("layered", TEXTS[:2], extra_body={"prompt_name": "query"}) == expected["layered"]
    assert client.embeddings.create(model="embedder", input=TEXTS[1]).usage.prompt_tokens == expected["tokens"]
    start = np.array(expected["embedder"][1][:64])
    assert embed("embedder", TEXTS[1], dimensions=64)[0] == pytest.approx(start / np.linalg.norm(start), abs=1e-5)

    ask = {"model": "reranker", "query": QUERY, "documents": TEXTS}
    results = manager.request("POST", "/v1/rerank", ask).json["results"]
    assert [(it["relevance_score"], it["index"]) for it in results] == sorted(
        zip(expected["scores"], range(len(TEXTS)), strict=True), key=lambda pair: -pair[0]
    )
    (best,) = manager.request("POST", "/rerank", ask | {"top_n": 1, "return_documents": True}).json["results"]
    assert best["document"] == {"text": TEXTS[1]}

    for name, value in {"input": [[1, 2]], "dimensions": 385, "prompt_name": "absent", "made_up": 1}.items():
        reply = manager.request("POST", "/v1/embeddings", {"model": "embedder", "input": "a", name: value})
        assert reply.status == 400 and f"`{name}`" in reply.json["error"]["message"]
    manager.request("POST", "/v1/rerank", ask | {"documents": [1]}).error(400, "unsupported", "document")
    manager.chat("embedder").error(404, "unsupported", "use /v1/embeddings")
    for model in manager.models().values():
        (start,) = model["starts"]
        assert model["engine"] == "sentence-transformers" and start["standby"]
