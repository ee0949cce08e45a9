"""Keeps Python's garbage collector out of work that makes thousands of small objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Each burst of new objects would otherwise set off a scan of the whole heap, which is large with torch in it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
