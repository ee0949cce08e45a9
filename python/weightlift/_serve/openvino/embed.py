"""/v1/embeddings."""

import argparse
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import openvino_genai as genai

from ..._errors import make_error
from ..worker.embeddings import EmbeddingRequest, normalized
from ..worker.fields import Fields, Refused
from ..worker.http import Routes
from . import files
from .encoder import Encoder
from .tokens import ids_of

_BATCH_SIZE = 32
# sentence-transformers' names, in both forms of its config, for the modes that OpenVINO has.
_POOLING_MODES = {"cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean", "lasttoken": "last"}


def _pooling(args: argparse.Namespace) -> str:
    """The pooling mode: from the flag, or else as sentence-transformers saved it, or else OpenVINO's default."""
    if args.pooling:
        return str(args.pooling)
    saved = files.read_json(args.model / "1_Pooling" / "config.json")
    named = saved.get("pooling_mode") or [
        key.removeprefix("pooling_mode_") for key, is_on in saved.items() if key.startswith("pooling_mode_") and is_on
    ]
    modes = [named] if isinstance(named, str) else named or ["cls"]
    if len(modes) > 1 or modes[0] not in _POOLING_MODES:
        message = f"the model is pooled by {' and '.join(map(repr, modes))}, which OpenVINO cannot do"
        hint = (
            "serve the original with the transformers engine, or accept other vectors with --pooling cls, mean or last"
        )
        raise make_error("unsupported", message, hint)
    return _POOLING_MODES[modes[0]]


class Embedder:
    """Serves an embedding model. Requests take turns with it, one batch at a time."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.tokenizer = files.tokenizer(args)
        self._pooling = _pooling(args)
        self._lock = threading.Lock()
        self._embed: Callable[[list[str]], Any]
        # OpenVINO GenAI's pipeline takes only the tokenizer beside the model.
        if args.tokenizer:
            self._encoder = Encoder(args)
            self.context = files.encoder_context_length(args, self._encoder.config)
            self._embed = lambda texts: list(map(self._embed_with_encoder, texts))
        else:
            self.context = files.context_length(args)
            self._embed = self._pipeline().embed_documents

    def _pipeline(self) -> Any:
        kinds = genai.TextEmbeddingPipeline.PoolingType
        config = genai.TextEmbeddingPipeline.Config()
        config.pooling_type = {"cls": kinds.CLS, "mean": kinds.MEAN, "last": kinds.LAST_TOKEN}[self._pooling]
        config.normalize = not self.args.no_normalize
        if self.args.truncate:
            config.max_length = self.context
        with files.model_folder(self.args) as folder:
            return genai.TextEmbeddingPipeline(folder, self.args.device, config, **files.properties(self.args))

    def _embed_with_encoder(self, text: str) -> Any:
        ids = ids_of(self.tokenizer, text, max_length=self.context, truncation=True)
        by_token = next(output for output in self._encoder.run(ids) if output.ndim == 2)
        vector = {"cls": by_token[0], "mean": np.mean(by_token, axis=0), "last": by_token[-1]}[self._pooling]
        return vector if self.args.no_normalize else normalized(vector)

    def routes(self) -> Routes:
        return {"/v1/embeddings": self.embed}

    def embed(self, fields: Fields, has_disconnected: Callable[[], bool]) -> dict[str, Any]:
        request = EmbeddingRequest(fields)
        fields.finish()
        lengths = [len(ids_of(self.tokenizer, text)) for text in request.texts]
        # OVMS's earlier graphs leave it to the tokenizer, which is exported to cut a long text short.
        if self.args.truncate or self.args.tokenizer:
            lengths = [min(length, self.context) for length in lengths]
        if max(lengths) > self.context:
            raise Refused(f"an input has {max(lengths)} tokens, and the model takes {self.context}", "split it")
        vectors: list[Any] = []
        for start in range(0, len(request.texts), _BATCH_SIZE):
            with self._lock:
                if has_disconnected():
                    raise ConnectionResetError
                vectors += self._embed(request.texts[start : start + _BATCH_SIZE])
        return request.reply(self.args.served_model_name, vectors, sum(lengths), not self.args.no_normalize)
