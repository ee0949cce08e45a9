"""Makes SGLang fork its ranks from a standby's child where that is safe. A spawned one imports everything again."""

import contextlib
import importlib
import logging
import multiprocessing
import multiprocessing.spawn
import os
import sys
from collections.abc import Container, Iterator
from typing import Any

from ..standby import open_device

logger = logging.getLogger("sglang.weightlift")

# The dynamic linker and the drivers read these without Python's knowing.
_read_variables = {"LD_PRELOAD", "CUDA_VISIBLE_DEVICES"}


@contextlib.contextmanager
def noting_variables() -> Iterator[None]:
    """Notes which environment variables are read inside the block."""
    kind: Any = type(os.environ)
    get = kind.__getitem__

    def noting_get(environment: Any, name: Any) -> Any:
        _read_variables.add(os.fsdecode(name))
        return get(environment, name)

    kind.__getitem__ = noting_get
    try:
        yield
    finally:
        kind.__getitem__ = get


def install(ignored: Container[str]) -> None:
    """Call it after the imports. `ignored` has variables that the imports read, but that are read again when used."""
    imported_with = {name: _value(name) for name in _read_variables if name not in ignored}
    interpreter = multiprocessing.spawn.get_executable()
    torch = sys.modules["torch"]
    threads = torch.get_num_threads()

    def obstacle() -> str | None:
        if device := open_device():
            return f"it has opened {device}"
        if multiprocessing.spawn.get_executable() != interpreter:
            return "it binds them to NUMA nodes"
        # SGLang sets variables to suit the model, and counts on its ranks to import with those.
        changed = sorted(name for name, value in imported_with.items() if _value(name) != value)
        return f"it has set {', '.join(changed)} since its imports" if changed else None

    def popen(process: Any) -> Any:
        if reason := obstacle():
            logger.info("weightlift lets SGLang start its processes anew, since %s", reason)
        context: Any = multiprocessing.get_context("spawn" if reason else "fork")
        return context.Process._Popen(process)

    # This is what `multiprocessing.Process` starts with, whichever method has been set.
    multiprocessing.Process._Popen = staticmethod(popen)  # type: ignore[method-assign, assignment]
    # SGLang lowers the number for its tokenizer before it starts the ranks.
    os.register_at_fork(after_in_child=lambda: torch.get_num_threads() == threads or torch.set_num_threads(threads))


def _value(name: str) -> Any:
    """A variable as SGLang understands it, so that one which is set to its default counts as unchanged."""
    field = getattr(importlib.import_module("sglang.srt.environ").envs, name, None)
    with contextlib.suppress(Exception):
        if field is not None:
            return field.get()
    return os.environ.get(name)
