"""Hands one worker a checkpoint's tensors whole, where the engine needs them so."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from .. import _cuda
from .._checkpoint import Checkpoint, raise_warnings
from .._distributed.exchange import exchange
from .._distributed.peers import Peers
from .._requests import ReadRequest
from .settings import Settings


def stream(checkpoint: Checkpoint, settings: Settings, group: Any, gpu: int | None) -> Generator[Any, None, None]:
    """Yields each name and whole tensor: through an exchange among the ranks, on the GPU, or on the host.

    Every rank of `group` must call it. When it ends, it holds nothing on the GPU.
    """
    exchanges = group.world_size > 1 and _should_exchange(checkpoint, settings, group)
    try:
        if exchanges:
            # An exchange among the GPUs would start a communicator, whose buffers the KV cache would then lack.
            yield from exchange(lambda *_: checkpoint, group.cpu_group, "cpu", pinned=gpu is not None)
            return
        request = replace(checkpoint._begin_load({}), shared=group.world_size > 1)
        if gpu is not None and _has_room(checkpoint, gpu):
            yield from _stream_to_gpu_until_full(checkpoint, request, gpu)
        else:
            yield from checkpoint._stream(request, {})
    finally:
        release_buffers(gpu)


def release_buffers(gpu: int | None) -> None:
    """Releases the freed GPU memory that torch keeps for reuse, and pinned memory too if this torch can."""
    if gpu is not None:
        torch.cuda.empty_cache()
        getattr(torch.accelerator, "empty_host_cache", lambda: None)()


def _should_exchange(checkpoint: Checkpoint, settings: Settings, group: Any) -> bool:
    """Whether the ranks share the reads. By default they do, unless every rank finds the tensors on its own machine."""
    if settings.distributed is not None:
        return settings.distributed
    peers = Peers(group.cpu_group, "cpu")
    native = checkpoint._native
    with peers.sharing_failures():
        is_here = native.is_local() or native.is_cached(checkpoint._request({}))
    return not all(payload["is_here"] for payload in peers.all_gather({"is_here": is_here}))


def _stream_to_gpu_until_full(checkpoint: Checkpoint, request: ReadRequest, gpu: int) -> Generator[Any, None, None]:
    """Streams tensors to the GPU while it has room, and the rest to the host.

    The GPU can fill up because some models keep every tensor until they have the last.
    """
    rest = {name for name, _ in checkpoint._native.selected(request)}
    bytes_since_check = 0
    hashed = checkpoint._hashed_files()
    upload = _cuda.stream_beside_a_model(checkpoint._native, gpu, request)
    with closing(_cuda.receive(upload, gpu)) as pairs:
        for name, tensor in pairs:
            rest.remove(name)
            yield name, tensor
            checks_due, bytes_since_check = divmod(bytes_since_check + tensor.nbytes, _cuda.AHEAD_ON_GPU)
            if checks_due and not _has_room(checkpoint, gpu):
                break
    if rest:
        # A file that the first stream left half way has not been compared with its hash.
        yield from checkpoint._stream(replace(request, patterns=None, names=list(rest), whole_files=hashed), {})
    else:
        raise_warnings(request)


def _has_room(checkpoint: Checkpoint, gpu: int) -> bool:
    sizes = [info.nbytes for info in checkpoint.tensors.values()]
    return _cuda.has_room_to_stream(gpu, max(sizes, default=0), sum(sizes))
