"""The request and the reply of /v1/rerank, as Cohere and Jina have it."""

import uuid
from collections.abc import Sequence
from typing import Any

from .fields import Fields, Refused, unsupported

PATHS = ("/v1/rerank", "/rerank")


class RerankRequest:
    def __init__(self, fields: Fields) -> None:
        self.query: str = fields.take("query", str, "a string")
        if self.query is None:
            raise Refused("there is no `query`", "give a string")
        self.documents = [_text(document) for document in fields.take("documents", list, "a list", [])]
        if not self.documents:
            raise Refused("there are no `documents`", "give a list of strings")
        # As in vLLM, 0 means all.
        self._top_n = fields.number("top_n", 0, whole=True) or None
        self._returns_documents = fields.boolean("return_documents")

    def reply(self, model: str, scores: Sequence[float], tokens: int) -> dict[str, Any]:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._top_n]
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self.documents[index]}} if self._returns_documents else {})
            for index in best
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": f"rerank-{uuid.uuid4().hex}", "model": model, "results": results, "usage": usage}


def _text(document: object) -> str:
    match document:
        case str(text):
            return text
        case {"text": str(text), **others} if not others:
            return text
    raise unsupported('a document other than a string or {"text": STRING}')
