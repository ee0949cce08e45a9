"""The top-level functions, each of which opens a source."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from . import _native
from ._checkpoint import Checkpoint, raise_warnings
from ._errors import invalid
from ._options import FolderOptions, IntoOptions, Options, Source, check_names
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
    with Checkpoint(source, options, _may_be_adapter=hasattr(target, "peft_config")) as checkpoint:
        return checkpoint.load_into(target, strict=strict)


def local_folder(source: Source, **options: Unpack[FolderOptions]) -> AbstractContextManager[str]:
    """Brings a model into the node cache, and gives a `with` block a folder that any library can load it from.

    The folder has the files that `weightlift pull` would copy, and must not be changed. It cannot be evicted until the
    block ends. If no cache is set, the one in `~/.cache/weightlift` is used.
    """
    check_names(options, FolderOptions)
    if options.get("cache_dir") is None and not os.environ.get("WEIGHTLIFT_CACHE_DIR"):
        options["cache_dir"] = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "weightlift")
    # The library that is given an adapter finds its base itself.
    with Checkpoint(source, options, _request_fields={"components": True}, _may_be_adapter=True) as checkpoint:
        request = checkpoint._begin_load({})
        folder = _native.CacheFolder.whole(checkpoint._native, request)
    raise_warnings(request)
    return _LeasedFolder(folder)


class _LeasedFolder(AbstractContextManager[str]):
    """Holds a folder's lease until its `with` block ends."""

    def __init__(self, folder: _native.CacheFolder) -> None:
        self._folder: _native.CacheFolder | None = folder
        self._path = os.fspath(folder.path)

    def __enter__(self) -> str:
        if self._folder is None:
            raise invalid("the folder has been released", "call `local_folder` again")
        return self._path

    def __exit__(self, *exception: object) -> None:
        self._folder = None
