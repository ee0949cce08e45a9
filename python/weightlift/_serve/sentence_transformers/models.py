"""Answers each request with one call of the library, so that the result is the library's own to the last bit."""

import argparse
import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

from sentence_transformers import CrossEncoder, SentenceTransformer

import weightlift

from ..worker import reranking
from ..worker.embeddings import EmbeddingRequest
from ..worker.fields import Fields, Refused
from ..worker.http import Routes


class _Model:
    """A loaded model, with which requests take turns."""

    def __init__(self, kind: Any, args: argparse.Namespace) -> None:
        _refuse_other_kinds(kind, args)
        self.args = args
        self.model = kind(
            str(args.model),
            device=args.device,
            trust_remote_code=args.trust_remote_code,
            # Otherwise it asks the Hub about the folder's name. A model's own code may lie in another repository.
            local_files_only=not args.trust_remote_code,
            model_kwargs={"dtype": args.dtype} if args.dtype else None,
        )
        if args.max_model_len:
            self._limit_length(args.max_model_len)
        if args.prompt_name and args.prompt_name not in self.model.prompts:
            message = f"the model has no prompt `{args.prompt_name}`"
            raise weightlift.Error("bad_config", message, f"{self._prompt_hint()} as --prompt-name")
        self._lock = threading.Lock()

    def _limit_length(self, tokens: int) -> None:
        config = getattr(getattr(self.model, "transformers_model", None), "config", None)
        if tokens > (most := getattr(config, "max_position_embeddings", tokens)):
            message = f"--max-model-len is {tokens}, and the model has {most} positions"
            raise weightlift.Error("bad_config", message, "lower it in the model's `args`")
        self.model.max_seq_length = tokens

    def _prompt_hint(self) -> str:
        return f"give one of {', '.join(self.model.prompts)}" if self.model.prompts else "give none"

    def options(self, fields: Fields) -> dict[str, Any]:
        """Reads the rest of a request, and returns the arguments that `encode` and `predict` share."""
        name = fields.take("prompt_name", str, "a string", self.args.prompt_name)
        if name is not None and name not in self.model.prompts:
            raise Refused("`prompt_name` is not one of the model's prompts", self._prompt_hint())
        fields.finish()
        return {"prompt_name": name, "batch_size": self.args.batch_size, "show_progress_bar": False}

    @contextlib.contextmanager
    def turn(self, has_disconnected: Callable[[], bool]) -> Iterator[list[int]]:
        """Waits for the model, and yields a list that gets each batch's count of tokens.

        If the client has left, the next batch ends the call.
        """
        counts: list[int] = []

        def before_batch(module: object, inputs: tuple[Any, ...]) -> None:
            if has_disconnected():
                raise ConnectionResetError
            features = inputs[0]
            # Static embeddings, and batches that are packed for flash attention, have no padding and no mask.
            mask = features.get("attention_mask")
            counts.append(int(features["input_ids"].numel() if mask is None else mask.sum()))

        with self._lock, self.model[0].register_forward_pre_hook(before_batch):
            yield counts


class Embedder(_Model):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(SentenceTransformer, args)
        self._normalizes = args.normalize or type(self.model[-1]).__name__ == "Normalize"

    def routes(self) -> Routes:
        return {"/v1/embeddings": self.embed}

    def embed(self, fields: Fields, has_disconnected: Callable[[], bool]) -> dict[str, Any]:
        request = EmbeddingRequest(fields)
        options = self.options(fields)
        with self.turn(has_disconnected) as counts:
            vectors = self.model.encode(request.texts, normalize_embeddings=self.args.normalize, **options)
        return request.reply(self.args.served_model_name, vectors, sum(counts), self._normalizes)


class Reranker(_Model):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(CrossEncoder, args)
        if self.model.num_labels != 1:
            message = f"the model gives {self.model.num_labels} scores for a document, and reranking needs one"
            raise weightlift.Error("unsupported", message, "set the engine to vllm, which has /classify")

    def routes(self) -> Routes:
        return dict.fromkeys(reranking.PATHS, self.rerank)

    def rerank(self, fields: Fields, has_disconnected: Callable[[], bool]) -> dict[str, Any]:
        request = reranking.RerankRequest(fields)
        options = self.options(fields)
        with self.turn(has_disconnected) as counts:
            scores = self.model.predict([(request.query, document) for document in request.documents], **options)
        return request.reply(self.args.served_model_name, scores.tolist(), sum(counts))


def _refuse_other_kinds(kind: type, args: argparse.Namespace) -> None:
    """The library would drop the layers of a model of another kind, such as a sparse encoder, and pool what is left."""
    path = args.model / "config_sentence_transformers.json"
    saved = json.loads(path.read_bytes()).get("model_type", kind.__name__) if path.is_file() else kind.__name__
    if saved != kind.__name__:
        message = f"the model is a {saved}, and only dense embeddings and reranking are served"
        raise weightlift.Error("unsupported", message, "set the engine to vllm")
