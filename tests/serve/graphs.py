"""Writes the graphs and folders of OVMS models."""

import json

LLM = """input_stream: "HTTP_REQUEST_PAYLOAD:input"
output_stream: "HTTP_RESPONSE_PAYLOAD:output"
node: {
  name: "LLMExecutor"
  calculator: "HttpLLMCalculator"
  input_stream_info: { tag_index: 'LOOPBACK:0', back_edge: true }
  input_stream_handler {
    input_stream_handler: "SyncSetInputStreamHandler",
    options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "LOOPBACK:0" } } }
  }
  node_options: {
    [type.googleapis.com / mediapipe.LLMCalculatorOptions]: {
      models_path: "%s",
      %s
    }
  }
}
"""
EMBEDDINGS = LLM.replace("HttpLLMCalculator", "EmbeddingsCalculatorOV").replace(
    "LLMCalculator", "EmbeddingsCalculatorOV"
)
FILES = {
    f"openvino_{part}.{suffix}": b"\1" * 5000
    for part in ("model", "tokenizer", "detokenizer")
    for suffix in ("xml", "bin")
}


def write_graph(folder, options="", kind=LLM, models_path="./"):
    """`options` start at line 14, column 7."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "next").write_text(kind % (models_path, options))
    return (folder / "next").replace(folder / "graph.pbtxt")


def add(folder, options="", kind=LLM):
    write_graph(folder, options, kind)
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return folder


def write_config(folder, *names, **more):
    (folder / "next").write_text(json.dumps({"model_config_list": [{"config": {"name": n}} for n in names], **more}))
    return (folder / "next").replace(folder / "config.json")
