"""The request and the reply of OpenAI's /v1/embeddings."""

import base64
from typing import Any

import numpy as np

from .fields import Fields, Refused


class EmbeddingRequest:
    def __init__(self, fields: Fields) -> None:
        self.texts = fields.texts("input")
        if not self.texts:
            raise Refused("there is no `input`", "give a string or a list of strings")
        self._encoding = fields.choice("encoding_format", "float", "base64")
        self._dimensions = fields.number("dimensions", 1, whole=True)

    def reply(self, model: str, vectors: Any, tokens: int, are_normalized: bool) -> dict[str, Any]:
        """`vectors` has a row for each text. Normalised ones are normalised again if they are cut short."""
        vectors = np.asarray(vectors, "<f4")
        size = vectors.shape[1]
        if self._dimensions and self._dimensions > size:
            raise Refused(f"`dimensions` is {self._dimensions}, and the model has {size}", f"give at most {size}")
        if self._dimensions and self._dimensions < size:
            vectors = vectors[:, : self._dimensions]
            vectors = normalized(vectors) if are_normalized else vectors
        rows = [
            base64.b64encode(row.tobytes()).decode() if self._encoding == "base64" else row.tolist() for row in vectors
        ]
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": model, "data": data, "usage": usage}


def normalized(vectors: Any) -> Any:
    """Scales each row to a length of one."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32(1e-12))
