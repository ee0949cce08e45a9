"""Puts the weights in memory with the loader, where OpenVINO finds them as a file."""

import argparse
import contextlib
import json
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import openvino_genai as genai

import weightlift

WEIGHTS = "openvino_model.bin"
GRAPHS = ("openvino_model.xml", "model.xml")


@contextlib.contextmanager
def model_folder(args: argparse.Namespace) -> Iterator[Path]:
    """Yields a folder of links to the small files and to the weights.

    The batching pipeline takes only a path. It maps the file, so the pages are shared and not copied again.
    """
    if args.model.is_file():
        yield args.model  # OpenVINO converts a GGUF file as it reads it.
        return
    options = dict(args.loader)
    with weightlift.open(options.pop("source"), **options) as checkpoint, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in args.model.iterdir():
            if path.name != WEIGHTS:
                (folder / path.name).symlink_to(path)
        if hasattr(os, "memfd_create"):
            # It stays open for as long as the worker runs, since OpenVINO may read it again.
            file = os.memfd_create(WEIGHTS)
            (folder / WEIGHTS).symlink_to(f"/proc/{os.getpid()}/fd/{file}")
        else:
            file = os.open(folder / WEIGHTS, os.O_RDWR | os.O_CREAT)
        size = checkpoint.tensors["weights"].nbytes
        os.ftruncate(file, size)
        checkpoint.load_into({"weights": np.frombuffer(mmap.mmap(file, size), np.uint8)})
        yield folder


def tokenizer(args: argparse.Namespace) -> Any:
    """The tokenizer that `--tokenizer` names, or else the one beside the model."""
    if not args.tokenizer:
        return genai.Tokenizer(args.model)
    # OpenVINO GenAI finds a tokenizer only under its own names.
    with tempfile.TemporaryDirectory() as folder:
        for suffix in (".xml", ".bin"):
            Path(folder, f"openvino_tokenizer{suffix}").symlink_to(args.tokenizer.with_suffix(suffix).resolve(True))
        return genai.Tokenizer(folder)


def read_json(path: Path) -> Any:
    """Parses a JSON file. An absent file reads as an empty object."""
    return json.loads(path.read_bytes()) if path.is_file() else {}


def context_length(args: argparse.Namespace) -> int:
    """The model's context length in tokens: from the flag, or else from its config or GGUF metadata, or else 4096."""
    if args.model.is_file():
        options = dict(args.loader)
        with weightlift.open(options.pop("source"), **options) as checkpoint:
            config = {"n_ctx": checkpoint.metadata.get(f"{checkpoint.metadata['general.architecture']}.context_length")}
    else:
        config = read_json(args.model / "config.json")
    names = ("max_position_embeddings", "n_positions", "seq_len", "seq_length", "n_ctx", "sliding_window")
    return int(args.max_model_len or _usable(next(filter(None, map(config.get, names)), 4096)))


def encoder_context_length(args: argparse.Namespace, config: dict[str, Any]) -> int:
    """The most tokens that a model with this config reads at once: the flag, or its positions, or else 512."""
    positions = config.get("max_position_embeddings") or config.get("max_trained_positions") or 512
    return int(args.max_model_len or _usable(positions))


def _usable(positions: int) -> int:
    """RoBERTa and MPNet number their positions from 2, and have that many more than a power of two."""
    return positions - 2 if int(positions - 2).bit_count() == 1 else positions


def properties(args: argparse.Namespace) -> dict[str, Any]:
    """The properties to compile the model with: the cache of compiled models, and `--plugin-config`."""
    # For a CPU, the cache would be a second copy of the weights that saves little.
    return ({} if args.device == "CPU" else {"CACHE_DIR": args.compiled}) | dict(args.plugin_config)
