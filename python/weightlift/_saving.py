"""Saves tensors as safetensors, to a folder or a bucket."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _exports, _gc, _native, _options
from ._checkpoint import warn
from ._errors import invalid
from ._options import SaveOptions, Source
from ._requests import SaveRequest, WeightsRequest

if TYPE_CHECKING:
    from typing_extensions import Unpack


def save(
    tensors: Any, dest: Source, *, metadata: Mapping[str, str] | None = None, **options: Unpack[SaveOptions]
) -> str:
    """Writes a `torch.nn.Module`, or a dict of tensors or arrays, as safetensors. Returns the source to load it from.

    `dest` is a folder, or a URL such as `s3://bucket/prefix`. The tensors must not change until it returns.
    """
    _options.check_names(options, SaveOptions)
    request = _options.save_request(options)
    torch = sys.modules.get("torch")
    if torch and isinstance(tensors, torch.nn.Module):
        tensors = tensors.state_dict()
    if not isinstance(tensors, Mapping):
        message = f"what is to be saved is of type {type(tensors).__name__}"
        raise invalid(message, "give a module, or a dict of tensors by name, and then the destination")
    return write([weights(None, tensors, metadata)], dest, request)


def weights(file: str | None, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None) -> WeightsRequest:
    """Checks the tensors and the metadata of one file or, without its name, of a whole model."""
    with _gc.paused():
        described = [_exports.describe(*pair) for pair in tensors.items()]
    return WeightsRequest(file, described, _options.metadata(metadata))


def write(files: Sequence[WeightsRequest], dest: Source, request: SaveRequest) -> str:
    source, warnings = _native.save(files, _options.destination_text(dest), request)
    warn(warnings)
    return source
