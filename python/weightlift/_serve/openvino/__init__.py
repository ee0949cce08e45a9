"""An OpenAI server around OpenVINO GenAI, which has none of its own."""

import argparse
import importlib
import json
from pathlib import Path
from typing import Any

from ..worker.arguments import new_parser, positive_number, whole_number
from .output import REASONING_MARKERS
from .tools import TOOL_PARSERS


def load() -> None:
    importlib.import_module(f"{__name__}.server")


def preload() -> None:
    """Does nothing: `load` has imported everything, and the worker is one process."""


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("it is not a JSON object")


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("openvino")
    # The manager gives these.
    parser.add_argument("--loader", type=_json_object, required=True)
    parser.add_argument("--compiled", required=True)
    # docs/serve-engines.md lists these.
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--plugin-config", type=_json_object, default={})
    parser.add_argument("--max-model-len", type=whole_number)
    parser.add_argument("--cache-size", type=whole_number, default=0)
    parser.add_argument("--max-num-seqs", type=whole_number, default=256)
    parser.add_argument("--max-num-batched-tokens", type=whole_number, default=256)
    parser.add_argument("--enable-prefix-caching", action="store_true")
    parser.add_argument("--scheduler-config", type=_json_object, default={})
    parser.add_argument("--draft-models-path")
    parser.add_argument("--draft-device")
    parser.add_argument("--draft-scheduler-config", type=_json_object, default={})
    parser.add_argument("--tool-parser", choices=["none", *TOOL_PARSERS])
    parser.add_argument("--reasoning-parser", choices=["none", *REASONING_MARKERS])
    parser.add_argument("--enable-tool-guided-generation", action="store_true")
    parser.add_argument("--max-tokens-limit", type=whole_number)
    parser.add_argument("--best-of-limit", type=whole_number, default=20)
    parser.add_argument("--default-max-tokens", type=whole_number, default=16)
    parser.add_argument("--default-top-k", type=whole_number, default=0)
    parser.add_argument("--embeddings", action="store_true")
    parser.add_argument("--no-normalize", action="store_true")
    parser.add_argument("--truncate", action="store_true")
    parser.add_argument("--pooling", type=str.lower, choices=["cls", "mean", "last"])
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--max-allowed-chunks", type=positive_number, default=10_000)
    parser.add_argument("--tokenizer", type=Path)
    return parser


def check(args: list[str]) -> None:
    _parser().parse_args(args)


def run(args: list[str]) -> None:
    from .server import serve

    serve(_parser().parse_args(args))
