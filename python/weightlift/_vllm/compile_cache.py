"""One worker's entry of the compile cache, from before its weights are loaded until it has warmed up."""

import contextlib
import os
import threading
import time
from pathlib import PurePosixPath
from typing import Any

import torch
import torch._inductor.config
import vllm
from vllm import envs
from vllm.config import CompilationMode
from vllm.logger import init_logger
from vllm.platforms import current_platform

from .._compiled.entry import Entry, FolderLease, Listing, folder_of
from .._compiled.faults import must_store, warn_of_faults
from .._compiled.shared import Pointer, SharedEntries
from .._plugin.settings import Settings
from .._serve import reports
from . import compile_keys
from .prefetch import HINT_VARIABLE, MODEL_INFOS, cache_root

logger = init_logger("vllm.weightlift")

# Each compiler's variable for its folder, with the name that the folder has in an entry.
_FOLDERS = {
    "VLLM_CACHE_ROOT": "",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "DG_JIT_CACHE_DIR": "deep_gemm",
    "TILELANG_CACHE_DIR": "tilelang",
}
# One machine's wiring and free memory, a copy of vLLM's variables, and what is no output of a compiler.
_NOT_KEPT = ("gpu_p2p_access_cache_*", "startup_plan/*", "cache_key_factors.json", "*.lock", "locks/*", "*.tmp")
# Inductor builds these for the host's own processor, which a GPU's key does not name.
_HOST_KERNELS = "*.main.so"


def applies_to(config: Any, settings: Settings) -> bool:
    """False if the user has turned compile caches off or placed them, or if the code would hold the weights."""
    compilation = config.compilation_config
    inductor = compilation.inductor_compile_config
    # vLLM freezes a CPU's parameters into the code in order to autotune it.
    freezes = inductor.get("freezing") or (inductor.get("max_autotune") and current_platform.is_cpu())
    if freezes or torch._inductor.config.freezing or inductor.get("force_disable_caches"):
        return False
    if not settings.compile_cache or envs.VLLM_DISABLE_COMPILE_CACHE or compilation.cache_dir:
        return False
    # An elastic engine compiles again as it is resized.
    if config.parallel_config.enable_elastic_ep or not (current_platform.is_cpu() or current_platform.is_cuda_alike()):
        return False
    # With the compiler off, a GPU still builds kernels, under keys that hold no model's path.
    return compilation.mode != CompilationMode.NONE or (settings.has_shared_cache() and not current_platform.is_cpu())


class CompileCache:
    def __init__(self, config: Any, settings: Settings) -> None:
        """Points this process's compilers to the folder of the worker's key. Some are at work while weights load."""
        self._config = config
        self._options = settings.options
        self._root = cache_root()
        # An earlier engine in this process has made vLLM remember its variables.
        envs.disable_envs_cache()
        if config.compilation_config.mode == CompilationMode.DYNAMO_TRACE_ONCE:
            # In this mode, which is a CPU's, it only makes vLLM hash all of torch and Triton for its key.
            os.environ.setdefault("VLLM_USE_MEGA_AOT_ARTIFACT", "0")
        self._key = compile_keys.key(config)
        self._entry: Entry | None = None
        self.is_hit = False
        folder = folder_of(self._root, self._key)
        self._lease = FolderLease(folder)
        self.had_files = any(folder.iterdir())
        os.environ.update({name: str(folder / child) for name, child in _FOLDERS.items()})

    def restore(self, models: list[torch.nn.Module]) -> None:
        """Finds the entry for the loaded models, on this machine or in the shared cache."""
        began = time.perf_counter()
        entry = self._entry = Entry(self._root, self._key, compile_keys.variant(self._config, models))
        with warn_of_faults(logger, "cannot use"):
            self.is_hit = entry.verify()
            if not self.is_hit and entry.is_wanted() and (shared := SharedEntries.open(self._options)):
                self.is_hit = shared.fetch(entry)
        self.had_files |= self.is_hit
        outcome: reports.CacheOutcome = "miss" if not self.is_hit else "shared" if entry.is_new() else "local"
        reports.compile_cache(outcome)
        logger.info("weightlift's compile cache %s: %s, in %.2f s", entry.name, outcome, time.perf_counter() - began)

    def reject(self) -> None:
        """Drops an entry with which the compiler has failed."""
        if entry := self._entry:
            with warn_of_faults(logger, "cannot remove"):
                was_fetched = entry.is_new()
                entry.reject(self._lease)
                # Every new machine would fail with it too, and no good one could take its place.
                if was_fetched and (shared := SharedEntries.open(self._options)):
                    shared.remove(entry)
        self.is_hit = self.had_files = False

    def store(self) -> None:
        """Records what the folder holds now, and publishes that in the background."""
        if (entry := self._entry) is None or not (listing := entry.files(_is_kept)):
            return self._lease.close()
        if must_store():
            with contextlib.closing(self._lease):
                return self._record_and_publish(entry, listing)

        def work() -> None:
            with warn_of_faults(logger, "cannot store"), contextlib.closing(self._lease):
                self._record_and_publish(entry, listing)

        threading.Thread(target=work, name="weightlift-publish", daemon=True).start()

    def _record_and_publish(self, entry: Entry, listing: Listing) -> None:
        if not self.is_hit and _lacks_vector_code():
            entry.keep_local()
        entry.record(listing)
        if not (shared := SharedEntries.open(self._options)):
            return
        if entry.is_local_only():
            raise OSError("Inductor's test of the CPU's vector instructions has failed, so its code would be slow")
        parallel = self._config.parallel_config
        description = (
            f"{self._config.model_config.architecture}, rank {parallel.rank} of {parallel.world_size}, "
            f"vLLM {vllm.__version__} on {current_platform.device_name}"
        )
        if shared.publish(entry, listing, description):
            logger.info("weightlift published the compile cache %s to %s", entry.name, shared.url)
        # The machine that follows the pointers has the first ranks of the first replica.
        is_here = parallel.rank < parallel.local_world_size and parallel.data_parallel_index == 0
        if is_here and (hint := os.environ.get(HINT_VARIABLE)):
            infos = (self._root / MODEL_INFOS).glob("*.json") if parallel.rank == 0 else ()
            pointer = Pointer(entry, {path.name: path.read_text() for path in infos})
            shared.point(hint, parallel.rank, pointer, description)


def _lacks_vector_code() -> bool:
    """Inductor falls back to scalar code if its test fails, as it does when it times out on a busy machine."""
    if not current_platform.is_cpu() or torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        return False
    from torch._inductor.cpu_vec_isa import valid_vec_isa_list

    return not valid_vec_isa_list()


def _is_kept(name: str) -> bool:
    patterns = _NOT_KEPT if current_platform.is_cpu() else (*_NOT_KEPT, _HOST_KERNELS)
    return not any(map(PurePosixPath(name).match, patterns))
