"""Spares a worker whose code is compiled already the work that only a compile needs."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm import envs
from vllm.compilation import decorators
from vllm.config import CompilationMode
from vllm.platforms import current_platform

# Enough for a batch with more than one token, which is all that compiled code tells apart.
_WARM_UP_TOKENS = 16


class _NotCompiledError(Exception):
    """A module has no compiled code that it can load."""


def is_only_worker(config: Any) -> bool:
    return bool(config.parallel_config.world_size == config.parallel_config.data_parallel_size == 1)


def allow_loading_graphs() -> None:
    """Lets vLLM load the graph that it has saved on a CPU, so that it need not trace the model again.

    It ends the load with a method that only its own backend's graphs have, and a CPU's are Inductor's. It takes the
    error for a damaged file, and compiles.
    """
    with contextlib.suppress(ImportError):
        from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as Graph

        if not hasattr(Graph, "finalize_loading"):
            Graph.finalize_loading = lambda *_: None  # type: ignore[attr-defined]


def profile(worker: Any, call: Callable[[], Any]) -> Any:
    """Runs the worker's first forward pass, when its entry of the compile cache is there."""
    if not current_platform.is_cpu() or not hasattr(decorators, "_try_load_aot_compiled_fn"):
        return call()
    if not _needs_no_full_batch(worker.vllm_config):
        with _loading_quickly(may_compile=True):
            return call()
    runner = worker.model_runner
    with (
        contextlib.suppress(_NotCompiledError),
        replaced(runner, "max_num_tokens", min(runner.max_num_tokens, _WARM_UP_TOKENS)),
        # Inductor would tune its code to this batch.
        _loading_quickly(may_compile=False),
    ):
        return call()
    return call()


@contextlib.contextmanager
def _loading_quickly(may_compile: bool) -> Iterator[None]:
    """Keeps Inductor from preparing to build a CPU's kernels while it loads those that are built."""
    from torch._inductor import codecache, cpu_vec_isa

    try_load = decorators._try_load_aot_compiled_fn

    def load(*arguments: Any, **options: Any) -> Any:
        with (
            replaced(codecache, "_precompile_header", lambda *_, **__: None),
            replaced(cpu_vec_isa.VecISA, "_probe_load", _loads_here),
        ):
            loaded = try_load(*arguments, **options)
        if loaded is None and not may_compile:
            raise _NotCompiledError
        return loaded

    with replaced(decorators, "_try_load_aot_compiled_fn", load):
        yield


def _loads_here(_instruction_set: Any, library: str) -> bool:
    """Tries Inductor's test of an instruction set in this process, where a new one would have to load torch first."""
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _needs_no_full_batch(config: Any) -> bool:
    """Whether the pass serves only to compile: a CPU's worker that is told its KV cache's size measures nothing."""
    return bool(
        config.cache_config.kv_cache_memory_bytes is not None
        and config.compilation_config.mode == CompilationMode.DYNAMO_TRACE_ONCE
        and config.compilation_config.backend == "inductor"
        and envs.VLLM_USE_AOT_COMPILE
        and is_only_worker(config)
        and not (config.speculative_config or config.model_config.multimodal_config)
        and config.model_config.runner_type == "generate"
    )


def forget_compiled_code(models: list[torch.nn.Module]) -> None:
    """Drops what a failed compile has left in memory, so that the next one starts afresh."""
    from torch._inductor.utils import clear_caches

    for module in (module for model in models for module in model.modules()):
        if getattr(module, "aot_compiled_fn", None) is not None:
            vars(module).update(aot_compiled_fn=None, was_aot_compile_fn_loaded_from_disk=False, compiled=False)
    torch._dynamo.reset()
    clear_caches()


@contextlib.contextmanager
def replaced(holder: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while, if this version of vLLM or torch has it."""
    if not hasattr(holder, name):
        yield
        return
    original = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, original)
