"""Moves what SGLang has compiled through the shared cache. Nothing here imports SGLang or torch.

Each of its compilers names its output by the source, so none takes a kernel that was made for another model. An
entry's name need only tell machines apart, and keep one model's kernels from being sent to every other.
"""

import contextlib
import json
import logging
import os
import threading
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..._compiled import machine
from ..._compiled.entry import LAYOUT, Entry, Listing
from ..._compiled.faults import CACHE_FAULTS, must_store, warn_of_faults
from ..._compiled.portable import portable_config, portable_flags
from ..._compiled.shared import SharedEntries
from ..._plugin.settings import Settings
from .. import reports

logger = logging.getLogger("sglang.weightlift")

FOLDERS = {
    "SGLANG_CACHE_DIR": "",
    "SGLANG_JIT_CACHE_DIR": "jit",
    "SGLANG_CUTE_AOT_CACHE_DIR": "cute_aot",
    "SGLANG_DG_CACHE_DIR": "deep_gemm",
    "DG_JIT_CACHE_DIR": "deep_gemm",
    "TILELANG_CACHE_DIR": "tilelang",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
}
"""Each compiler's variable for its folder, with the name that the folder has in an entry."""

# SGLang's own folder may hold weights too, and facts about this machine.
_KEPT_FOLDERS = {*filter(None, FOLDERS.values()), "torch_compile_cache"}
_NOT_KEPT = ("*.lock", "locks/*", "*.tmp")
# Flags that name the model, the address or the share of memory.
_LOCAL_FLAGS = {
    *("--model-path", "--revision", "--tokenizer-path", "--served-model-name", "--lora-paths", "--uds"),
    *("--load-format", "--model-loader-extra-config", "--download-dir", "--mem-fraction-static", "--max-total-tokens"),
}


@dataclass(frozen=True)
class KernelCache:
    entry: Entry
    shared: SharedEntries

    def fetch(self) -> bool:
        """Returns whether the entry is on this machine now."""
        return self.entry.verify() or (self.entry.is_wanted() and self.shared.fetch(self.entry))

    def store(self) -> None:
        """Records what the folder holds now, and publishes that in the background."""
        if not (listing := self.entry.files(_is_kept)):
            return
        if not must_store():
            threading.Thread(target=self._publish, args=[listing], name="weightlift-publish", daemon=True).start()
        elif not self._publish(listing):
            # This is not the main thread, whose exit would say why.
            hint = "check that the shared cache can be written to"
            print(f"error[io]: sglang cannot store its compile cache\nhint: {hint}", flush=True)
            os._exit(1)

    def _publish(self, listing: Listing) -> bool:
        with warn_of_faults(logger, "cannot store"):
            self.entry.record(listing)
            if self.shared.publish(self.entry, listing, "SGLang's kernels"):
                logger.info("weightlift published the compile cache %s to %s", self.entry.name, self.shared.url)
            return True
        return False


def prefetch(args: list[str]) -> None:
    with contextlib.suppress(*CACHE_FAULTS):
        if cache := _find(args):
            cache.fetch()


def restore(args: list[str]) -> KernelCache | None:
    """Points the compilers to the entry for this command line, and fetches it. It needs a shared cache."""
    cache = None
    outcome: reports.CacheOutcome = "miss"
    with warn_of_faults(logger, "cannot use"):
        if not (cache := _find(args)):
            return None
        cache.entry.folder.mkdir(parents=True, exist_ok=True)
        os.environ.update({name: str(cache.entry.folder / child) for name, child in FOLDERS.items()})
        if cache.fetch():
            outcome = "shared" if cache.entry.is_new() else "local"
    reports.compile_cache(outcome)
    return cache


def _find(args: list[str]) -> KernelCache | None:
    values = {flag: value for flag, *value in portable_flags(args, ())}
    gpus = machine.gpus()
    # On a CPU, SGLang has Inductor freeze the weights into the code.
    is_frozen = "--enable-torch-compile" in values and (not gpus or values.get("--device") == ["cpu"])
    if values.get("--load-format") != ["weightlift"] or is_frozen:
        return None
    settings = Settings.read(values["--model-loader-extra-config"][0], None)
    if not settings.compile_cache or not (shared := SharedEntries.open(settings.options)):
        return None
    config = portable_config(json.loads(Path(values["--model-path"][0], "config.json").read_bytes()))
    device = gpus or [*machine.processor(), machine.cpp_compiler()]
    key = machine.digest(LAYOUT, machine.software("sglang"), device, config, portable_flags(args, _LOCAL_FLAGS))
    root = Path(os.path.abspath(os.path.expanduser(os.environ.get("SGLANG_CACHE_DIR", "~/.cache/sglang"))))
    return KernelCache(Entry(root, key, machine.digest()), shared)


def _is_kept(name: str) -> bool:
    path = PurePosixPath(name)
    # Inductor builds these for the host's own processor, which a GPU's key does not name.
    is_for_host = path.match("*.main.so") and bool(machine.gpus())
    return path.parts[0] in _KEPT_FOLDERS and not is_for_host and not any(map(path.match, _NOT_KEPT))
