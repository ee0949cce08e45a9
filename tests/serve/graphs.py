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
RERANK = EMBEDDINGS.replace("Embeddings", "Rerank")
_SESSION = """node {
  calculator: "OpenVINOModelServerSessionCalculator"
  output_side_packet: "SESSION:%s"
  node_options { [type.googleapis.com/mediapipe.OpenVINOModelServerSessionCalculatorOptions] { servable_name: "%s" } }
}
"""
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


def write_earlier_graph(folder, task, options="", **model_keys):
    """A graph of OVMS's earlier form. Its subconfig has the versions of its models in `tokenizer` and `model`."""
    folder.mkdir(parents=True, exist_ok=True)
    options = options and f"node_options {{ [type.googleapis.com/mediapipe.{task}CalculatorOptions] {{ {options} }} }}"
    packets = f'input_side_packet: "TOKENIZER_SESSION:words" input_side_packet: "{task.upper()}_SESSION:numbers"'
    sessions = _SESSION % ("numbers", "the_model") + _SESSION % ("words", "the_tokenizer")
    (folder / "graph.pbtxt").write_text(f'{sessions}node {{ calculator: "{task}Calculator" {packets} {options} }}')
    entries = [{"name": "the_tokenizer", "base_path": "tokenizer"}, {"name": "the_model", "base_path": "model"}]
    entries[1] |= model_keys
    (folder / "subconfig.json").write_text(json.dumps({"model_config_list": [{"config": it} for it in entries]}))
    return folder


def write_config(folder, *names, **more):
    (folder / "next").write_text(json.dumps({"model_config_list": [{"config": {"name": n}} for n in names], **more}))
    return (folder / "next").replace(folder / "config.json")
