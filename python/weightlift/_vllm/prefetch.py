"""Fetches compile caches ahead of the workers that need them. Nothing here imports vLLM or torch.

Faults are ignored here: a worker fetches what is still missing, so it meets the same fault, and reports it.
"""

import contextlib
import itertools
import json
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._compiled import machine
from .._compiled.entry import LAYOUT, write_atomically
from .._compiled.faults import CACHE_FAULTS
from .._compiled.portable import portable_config, portable_flags
from .._compiled.shared import Pointer, SharedEntries
from .._plugin.settings import Settings
from .._serve import reports

HINT_VARIABLE = "_WEIGHTLIFT_COMPILE_HINT"
"""Tells the workers under which hint to publish their pointers."""
MODEL_INFOS = "modelinfos"
"""Where vLLM notes what a model's class can do. Without the note, it imports the class in a new process to find out."""

# Flags that name the model, the address or the share of memory. Each takes at least one value.
_LOCAL_FLAGS = {
    *("--model", "--revision", "--tokenizer", "--served-model-name", "--lora-modules", "--max-lora-rank"),
    *("--load-format", "--model-loader-extra-config", "--download-dir", "--hf-token"),
    *("--host", "--port", "--uds", "--api-key", "--middleware"),
    *("--gpu-memory-utilization", "--device-memory-utilization", "--kv-cache-memory-bytes"),
}


def cache_root() -> Path:
    """vLLM's own cache folder, even in a process whose worker has been pointed to an entry in it."""
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "vllm")
    root = Path(os.path.abspath(os.path.expanduser(os.environ.get("VLLM_CACHE_ROOT", usual))))
    return root.parents[1] if root.parent.name == LAYOUT else root


def hint(model: str, args: Sequence[str]) -> str:
    """Digests what is known of a start before any import. `model` is a folder with the config, or else a name."""
    config: Any = model
    for name in ("params.json", "config.json"):
        with contextlib.suppress(OSError, ValueError):
            config = portable_config(json.loads(Path(model, name).read_bytes()))
    flags = portable_flags(args, _LOCAL_FLAGS)
    return machine.digest(machine.software("vllm"), machine.gpus() or machine.processor(), config, flags)


def for_command(args: list[str]) -> None:
    """Fetches the entries for the manager's command line, which is `serve FOLDER` and then the flags."""
    with contextlib.suppress(*CACHE_FAULTS):
        settings = Settings.read(args[args.index("--model-loader-extra-config") + 1], None)
        if settings.compile_cache and (shared := SharedEntries.open(settings.options)):
            name = hint(args[1], args)
            _fetch_entries(shared, name, _first_pointer(shared, name))


def begin(model: str, settings: Settings) -> None:
    """Sets the hint in the process that is about to start an engine, and begins the fetch unless a manager has."""
    os.environ.pop(HINT_VARIABLE, None)
    with contextlib.suppress(*CACHE_FAULTS):
        if not settings.compile_cache or not settings.has_shared_cache():
            return
        name = os.environ[HINT_VARIABLE] = hint(model, sys.argv[1:])
        if reports.has_manager() or not (shared := SharedEntries.open(settings.options)):
            return
        if first := _first_pointer(shared, name):
            arguments = (shared, name, first)
            threading.Thread(target=_fetch_entries, args=arguments, name="weightlift-prefetch", daemon=True).start()


def _first_pointer(shared: SharedEntries, name: str) -> Pointer | None:
    """Follows the first rank's pointer, and writes the notes that this machine lacks."""
    if pointer := shared.follow(name, 0, cache_root()):
        for file, text in pointer.notes.items():
            if not (path := cache_root() / MODEL_INFOS / file).exists():
                write_atomically(path, text.encode())
    return pointer


def _fetch_entries(shared: SharedEntries, name: str, pointer: Pointer | None) -> None:
    with contextlib.suppress(*CACHE_FAULTS):
        for rank in itertools.count(1):
            if pointer is None:
                return
            if pointer.entry.is_wanted():
                shared.fetch(pointer.entry)
            pointer = shared.follow(name, rank, pointer.entry.root)
