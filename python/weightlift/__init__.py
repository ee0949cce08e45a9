"""Loads model weights from disks, object stores and the Hugging Face Hub at the hardware's limit."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from ._api import load, load_into, local_folder, open, stream
from ._checkpoint import Checkpoint
from ._errors import Error, LoadWarning
from ._native import VERSION as __version__
from ._records import FileInfo, Report, Shard, TensorInfo
from ._saving import save

__all__ = [
    "Checkpoint",
    "Error",
    "FileInfo",
    "LoadWarning",
    "Report",
    "Shard",
    "TensorInfo",
    "__version__",
    "load",
    "load_into",
    "local_folder",
    "open",
    "save",
    "stream",
]


def __getattr__(name: str) -> _ModuleType:
    # These import torch, so they are not imported until they are used.
    if name in ("distributed", "transformers"):
        return _importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
