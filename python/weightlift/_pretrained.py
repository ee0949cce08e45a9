"""Runs transformers' own `save_pretrained` into a temporary folder, with the weights kept out of it.

So the names, the tied weights, the shards and the config are those that transformers would write, whatever the model's
class, quantizer or adapter adds. Should transformers come to write weights in another way, they land in the folder, and
are published from there.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import modeling_utils

from . import _saving
from ._requests import WeightsRequest

_DIVERSION = threading.Lock()


def save_without_weights(model: Any, folder: Path, options: Mapping[str, Any]) -> list[WeightsRequest]:
    """Writes the model's small files to `folder`, and returns the weight files that belong beside them."""
    # A quantizer's kernels may need contiguous tensors.
    views = contextlib.nullcontext() if getattr(model, "hf_quantizer", None) else _ChunksStayViews()
    with _diverted(folder) as weights, views:
        model.save_pretrained(os.fspath(folder), **options)
    return weights


@contextlib.contextmanager
def _diverted(folder: Path) -> Iterator[list[WeightsRequest]]:
    """Collects what transformers would write to `folder` with safetensors. Other threads' saves go on as usual."""
    weights: list[WeightsRequest] = []

    def save_file(tensors: Mapping[str, Any], filename: str, metadata: Mapping[str, str] | None = None) -> None:
        if Path(filename).is_relative_to(folder):
            weights.append(_saving.weights(Path(filename).relative_to(folder).as_posix(), tensors, metadata))
        else:
            original(tensors, filename, metadata=metadata)

    with _DIVERSION:
        original: Any = vars(modeling_utils).get("safe_save_file")
        vars(modeling_utils)["safe_save_file"] = save_file
        try:
            yield weights
        finally:
            vars(modeling_utils)["safe_save_file"] = original


class _ChunksStayViews(torch.overrides.TorchFunctionMode):
    """Keeps transformers from copying the chunks into which it cuts a fused tensor, on this thread.

    It makes them contiguous only because safetensors needs that. In a mixture of experts they are most of the model.
    """

    def __init__(self) -> None:
        super().__init__()
        self._chunks: dict[int, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and id(args[0]) in self._chunks:
            if func is torch.Tensor.contiguous:
                return args[0]
            if func is torch.Tensor.view:
                args = (args[0].contiguous(), *args[1:])
        result = func(*args, **(kwargs or {}))
        if func is torch.chunk:
            self._chunks |= {id(chunk): chunk for chunk in result if not chunk.is_contiguous()}
        return result
