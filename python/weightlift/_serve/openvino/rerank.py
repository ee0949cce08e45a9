"""/v1/rerank, which scores as OVMS does: a long document is cut into chunks, and gets the score of its best."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import weightlift

from ..worker import reranking
from ..worker.fields import Fields, Refused
from ..worker.http import Routes
from . import files
from .encoder import Encoder
from .tokens import ids_of


@dataclass(frozen=True)
class _PairFormat:
    """The special tokens before the query, between it and the document, and after that."""

    before: list[int]
    between: list[int]
    after: list[int]

    def __len__(self) -> int:
        return len(self.before + self.between + self.after)


class Reranker:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.encoder = Encoder(args)
        self.tokenizer = files.tokenizer(args)
        self.format = _pair_format(args, self.tokenizer, self.encoder)
        self.context = files.encoder_context_length(args, self.encoder.config)
        if self.context <= 2 * len(self.format) + 1:
            message = f"a context of {self.context} tokens has no room for a query and a document"
            raise weightlift.Error("bad_config", message, "raise `max_position_embeddings` or --max-model-len")

    def routes(self) -> Routes:
        return dict.fromkeys(reranking.PATHS, self.rerank)

    def rerank(self, fields: Fields, has_disconnected: Callable[[], bool]) -> dict[str, Any]:
        request = reranking.RerankRequest(fields)
        most_chunks = fields.number("max_chunks_per_doc", 1, whole=True)
        fields.finish()
        self._check_count(len(request.documents))
        query = self._ids(request.query)[: self.context // 2] if self.format else []
        # A decoder's query and document are parts of one prompt, which cannot be cut.
        texts = [document if self.format else request.query + document for document in request.documents]
        documents = [self._chunks(self._ids(text), len(query))[:most_chunks] for text in texts]
        self._check_count(sum(map(len, documents)))

        head = self.format.before + query + self.format.between
        scores = []
        for chunks in documents:
            if has_disconnected():
                raise ConnectionResetError
            scores.append(max(self._score(head, chunk + self.format.after) for chunk in chunks))
        tokens = sum(len(query) + len(chunk) + len(self.format) for chunks in documents for chunk in chunks)
        return request.reply(self.args.served_model_name, scores, tokens)

    def _ids(self, text: str) -> list[int]:
        return ids_of(self.tokenizer, text, add_special_tokens=False) if text else []

    def _chunks(self, ids: list[int], query_length: int) -> list[list[int]]:
        size = self.context - query_length - len(self.format)
        if not self.format and not 0 < len(ids) <= size:
            message = f"the query and a document have {len(ids)} tokens, and the model takes from 1 to {size}"
            raise Refused(message, "send texts of a length between those")
        return [ids[start : start + size] for start in range(0, len(ids), size)] or [[]]

    def _check_count(self, chunks: int) -> None:
        if chunks > (most := self.args.max_allowed_chunks):
            message = f"the documents make {chunks} chunks, and the server takes {most}"
            raise Refused(message, "send fewer or shorter documents")

    def _score(self, head: list[int], tail: list[int]) -> float:
        # Only BERT's layout, with one separator, tells the two texts apart by their type.
        types = [0] * len(head) + [int(len(self.format.between) == 1)] * len(tail)
        logits = self.encoder.run(head + tail, types)[0]
        if logits.ndim != 1:
            message = "the model gives no score for a text"
            raise Refused(message, "export it with `--task text-classification`", "unsupported")
        # Of two classes, the second is that of the relevant documents.
        logit = float(logits[min(1, len(logits) - 1)])
        return float(np.exp(-np.logaddexp(0, -logit)))


def _pair_format(args: argparse.Namespace, tokenizer: Any, encoder: Encoder) -> _PairFormat:
    """Follows tokenizer.json, if there is one, and otherwise the special tokens that the model has."""
    saved = files.read_json(args.model / "tokenizer.json")
    if saved:
        processor = saved.get("post_processor") or {}
        return next(filter(None, map(_saved_format, processor.get("processors", [processor]))), _PairFormat([], [], []))
    if files.read_json(args.model / "tokenizer_config.json").get("add_bos_token") is False:
        return _PairFormat([], [], [])
    first, separator = (ids_of(tokenizer, token, add_special_tokens=False) for token in ("[CLS]", "[SEP]"))
    if len(first) == len(separator) == 1:
        return _PairFormat(first, separator, separator)
    start = encoder.config.get("bos_token_id") or 0
    end = encoder.config.get("eos_token_id") or 2
    return _PairFormat([start], [end, encoder.config.get("sep_token_id") or end], [end])


def _saved_format(processor: dict[str, Any]) -> _PairFormat | None:
    """Reads one post-processor of the tokenizers library."""
    match processor:
        case {"type": "BertProcessing", "cls": [_, start], "sep": [_, end]}:
            return _PairFormat([start], [end], [end])
        case {"type": "RobertaProcessing", "cls": [_, start], "sep": [_, end]}:
            return _PairFormat([start], [end, end], [end])
        case {"type": "TemplateProcessing", "pair": pieces, "special_tokens": special}:
            runs: list[list[int]] = [[]]
            for piece in pieces:
                if "Sequence" in piece:
                    runs.append([])
                else:
                    runs[-1] += special[piece["SpecialToken"]["id"]]["ids"]
            return _PairFormat(*runs)
    return None
