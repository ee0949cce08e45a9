"""A server for embeddings and reranking around sentence-transformers, which has none of its own."""

import argparse
import importlib
import os

from ..launcher import import_any
from ..worker import arguments, http

# These import what nearly every encoder shares.
_PRELOADED_MODULES = ("transformers.models.auto.processing_auto", "transformers.models.bert.modeling_bert")


def load() -> None:
    # Otherwise asking torch whether there is a GPU starts the driver, after which no fork can use one.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    importlib.import_module(f"{__name__}.models")


def preload() -> None:
    import_any(_PRELOADED_MODULES)


def _parser() -> argparse.ArgumentParser:
    parser = arguments.new_parser("sentence-transformers")
    # The manager gives this.
    parser.add_argument("--rerank", action="store_true")
    # docs/serve-engines.md lists these.
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=["auto", "float32", "float16", "bfloat16"])
    parser.add_argument("--max-model-len", type=arguments.positive_number)
    parser.add_argument("--batch-size", type=arguments.positive_number, default=32)
    parser.add_argument("--prompt-name")
    parser.add_argument("--normalize", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    return parser


def check(args: list[str]) -> None:
    _parser().parse_args(args)


def run(args: list[str]) -> None:
    from .models import Embedder, Reranker

    parsed = _parser().parse_args(args)
    http.serve(parsed.uds, (Reranker if parsed.rerank else Embedder)(parsed).routes())
