"""Loads the model that the arguments name, and serves its routes."""

import argparse
import functools

from ..worker import http
from . import embed, generate, pipeline, rerank, tokens


def serve(args: argparse.Namespace) -> None:
    args.device = pipeline.choose_device(args.device)
    model = (rerank.Reranker if args.rerank else embed.Embedder if args.embeddings else generate.TextGenerator)(args)
    # As in OVMS, a reranker's texts get no special tokens unless they are asked for.
    tokenize = functools.partial(tokens.tokenize, model.tokenizer, model.context, not args.rerank)
    http.serve(args.uds, model.routes() | {"/tokenize": tokenize})
