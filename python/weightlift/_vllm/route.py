"""Chooses the way by which a checkpoint's tensors reach one worker. It imports nothing from vLLM."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import torch

from .._checkpoint import Checkpoint
from .._distributed.exchange import exchange
from .settings import Settings

_AHEAD_ON_GPU = 256 << 20


def stream(checkpoint: Checkpoint, settings: Settings, group: Any, gpu: int | None) -> Generator[Any, None, None]:
    """`group` is the worker's tensor-parallel group. When this ends, it holds nothing on the GPU."""
    # The ranks of a machine share a local file's pages, and each fetch that goes through a cache.
    is_shared = checkpoint._native.is_local() or settings.has_cache
    exchanges = group.world_size > 1 and (not is_shared if settings.distributed is None else settings.distributed)
    checkpoint._defaults["_shared"] = group.world_size > 1 and not exchanges
    try:
        if exchanges:
            # An exchange among the GPUs would start a communicator, whose buffers the KV cache would then lack.
            yield from exchange(lambda *_: checkpoint, group.cpu_group, "cpu", pinned=gpu is not None)
        elif gpu is not None and _has_room(checkpoint, gpu):
            # cuFile keeps its buffers on the GPU for as long as the process lives.
            yield from _while_there_is_room(checkpoint, gpu, settings.options.get("gds", "off"))
        else:
            yield from checkpoint.stream()
    finally:
        if gpu is not None:
            torch.cuda.empty_cache()
        if gpu is not None and exchanges:
            # torch keeps the pinned buffers for reuse, and only its later versions can let them go.
            getattr(torch.accelerator, "empty_host_cache", lambda: None)()


def _while_there_is_room(checkpoint: Checkpoint, gpu: int, gds: Any) -> Generator[Any, None, None]:
    """Some models keep every tensor until they have the last. Once those crowd the GPU, the rest stay on the host."""
    is_wanted: Any = checkpoint._defaults.get("select") or (lambda name: True)
    rest, unchecked = set(filter(is_wanted, checkpoint.tensors)), 0
    hashed = checkpoint._hashed_files()
    with closing(checkpoint.stream(device=gpu, memory_limit=_AHEAD_ON_GPU, gds=gds)) as pairs:
        for name, tensor in pairs:
            rest.remove(name)
            yield name, tensor
            checks, unchecked = divmod(unchecked + tensor.nbytes, _AHEAD_ON_GPU)
            if checks and not _has_room(checkpoint, gpu):
                break
    if rest:
        # A file that the first stream left half way has not been compared with its hash.
        checkpoint._defaults["_whole_files"] = hashed
        yield from checkpoint.stream(select=rest.__contains__)


def _has_room(checkpoint: Checkpoint, gpu: int) -> bool:
    """The model's parameters are there already. vLLM holds one tensor while the next arrives, and may copy it."""
    largest = max((info.nbytes for info in checkpoint.tensors.values()), default=0)
    return torch.cuda.mem_get_info(gpu)[0] > 2 * _AHEAD_ON_GPU + 3 * largest
