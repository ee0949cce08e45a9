"""The top-level functions, each of which opens a source."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from ._checkpoint import Checkpoint
from ._options import IntoOptions, Options, Source, check_names
from ._records import IncompatibleKeys

if TYPE_CHECKING:
    from typing_extensions import Unpack


def open(source: Source, **options: Unpack[Options]) -> Checkpoint:
    """Finds the weights at `source` and reads their headers. Options about tensors become the checkpoint's defaults.

    A source is a path, a URL such as `s3://bucket/prefix` or `hf://org/name[@revision][/path]`, or a Hub id.
    """
    return Checkpoint(source, options)


def load(source: Source, **options: Unpack[Options]) -> dict[str, Any]:
    """Reads the tensors at `source` into memory, after checking that they fit."""
    with Checkpoint(source, options) as checkpoint:
        return checkpoint.load()


def stream(source: Source, **options: Unpack[Options]) -> Generator[tuple[str, Any], None, None]:
    """Yields each name and tensor in file order, reading no further ahead than `memory_limit`."""
    with Checkpoint(source, options) as checkpoint:
        return checkpoint.stream()


def load_into(target: Any, source: Source, *, strict: bool = True, **options: Unpack[IntoOptions]) -> IncompatibleKeys:
    """Fills a `torch.nn.Module`, or a dict of tensors or arrays, in place. See `Checkpoint.load_into`."""
    check_names(options, IntoOptions)
    with Checkpoint(source, options) as checkpoint:
        return checkpoint.load_into(target, strict=strict)
