"""/v1/embeddings."""

import argparse
import base64
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import openvino_genai as genai

from . import files
from .fields import Fields, Refused, unsupported

_BATCH_SIZE = 32


def _pooling(args: argparse.Namespace) -> str:
    """The pooling mode: from the flag, or else as sentence-transformers saved it, or else OpenVINO's default."""
    saved = files.read_json(args.model / "1_Pooling" / "config.json")
    modes = {"mean": "pooling_mode_mean_tokens", "last": "pooling_mode_lasttoken"}
    return str(args.pooling or next((name for name, key in modes.items() if saved.get(key)), "cls"))


class Embedder:
    """Serves an embedding model. Requests take turns with the pipeline, one batch at a time."""

    def __init__(self, args: argparse.Namespace) -> None:
        kinds = genai.TextEmbeddingPipeline.PoolingType
        config = genai.TextEmbeddingPipeline.Config()
        config.pooling_type = {"cls": kinds.CLS, "mean": kinds.MEAN, "last": kinds.LAST_TOKEN}[_pooling(args)]
        self.name = args.served_model_name
        self.context = files.context_length(args)
        config.normalize = not args.no_normalize
        self.truncates = args.truncate
        if args.truncate:
            config.max_length = self.context
        with files.model_folder(args) as folder:
            self.pipeline = genai.TextEmbeddingPipeline(folder, args.device, config, **files.properties(args))
        self.tokenizer = genai.Tokenizer(args.model)
        self.pipeline_lock = threading.Lock()

    def routes(self) -> dict[str, Callable[..., Any]]:
        return {"/v1/embeddings": self.embed}

    def embed(self, fields: Fields, has_disconnected: Callable[[], bool]) -> dict[str, Any]:
        texts = fields.texts("input")
        encoding = fields.take("encoding_format", str, "float or base64", "float")
        fields.finish()
        if encoding not in ("float", "base64"):
            raise unsupported("that `encoding_format`")
        if not texts:
            raise Refused("there is no `input`", "give a string or a list of strings")
        lengths = [self.tokenizer.encode(text).input_ids.shape[1] for text in texts]
        if self.truncates:
            lengths = [min(length, self.context) for length in lengths]
        if max(lengths) > self.context:
            raise Refused(f"an input has {max(lengths)} tokens, and the model takes {self.context}", "split it")
        vectors: list[Any] = []
        for start in range(0, len(texts), _BATCH_SIZE):
            with self.pipeline_lock:
                if has_disconnected():
                    raise ConnectionResetError
                vectors += self.pipeline.embed_documents(texts[start : start + _BATCH_SIZE])
        if encoding == "base64":
            vectors = [base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(lengths))
        return {"object": "list", "model": self.name, "data": data, "usage": usage}
