"""Hands one worker a checkpoint's tensors whole, where vLLM needs them so. It imports nothing from vLLM."""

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
    """Every rank of `group` must call it. When it ends, it holds nothing on the GPU."""
    exchanges = group.world_size > 1 and _exchanges(checkpoint, settings, group)
    try:
        if exchanges:
            # An exchange among the GPUs would start a communicator, whose buffers the KV cache would then lack.
            yield from exchange(lambda *_: checkpoint, group.cpu_group, "cpu", pinned=gpu is not None)
            return
        request = replace(checkpoint._begin_load({}), shared=group.world_size > 1)
        if gpu is not None and _has_room(checkpoint, gpu):
            yield from _while_there_is_room(checkpoint, request, gpu)
        else:
            yield from checkpoint._stream(request, {})
    finally:
        release_buffers(gpu)


def release_buffers(gpu: int | None) -> None:
    """torch keeps freed memory for reuse. Only its later versions can let pinned memory go too."""
    if gpu is not None:
        torch.cuda.empty_cache()
        getattr(torch.accelerator, "empty_host_cache", lambda: None)()


def _exchanges(checkpoint: Checkpoint, settings: Settings, group: Any) -> bool:
    """Not if every rank finds the tensors on its own machine."""
    if settings.distributed is not None:
        return settings.distributed
    peers, native = Peers(group.cpu_group, "cpu"), checkpoint._native
    with peers.answerable():
        is_here = native.is_local() or native.is_cached(checkpoint._request({}))
    return not all(news["is_here"] for news in peers.tell({"is_here": is_here}))


def _while_there_is_room(checkpoint: Checkpoint, request: ReadRequest, gpu: int) -> Generator[Any, None, None]:
    """Some models keep every tensor until they have the last. Once those crowd the GPU, the rest stay on the host."""
    rest = {name for name, _ in checkpoint._native.selected(request)}
    unchecked = 0
    hashed = checkpoint._hashed_files()
    upload = _cuda.stream_beside_a_model(checkpoint._native, gpu, request)
    with closing(_cuda.receive(upload, gpu)) as pairs:
        for name, tensor in pairs:
            rest.remove(name)
            yield name, tensor
            checks, unchecked = divmod(unchecked + tensor.nbytes, _cuda.AHEAD_ON_GPU)
            if checks and not _has_room(checkpoint, gpu):
                break
    if rest:
        # A file that the first stream left half way has not been compared with its hash.
        yield from checkpoint._stream(replace(request, patterns=None, names=list(rest), whole_files=hashed), {})
    else:
        raise_warnings(request)


def _has_room(checkpoint: Checkpoint, gpu: int) -> bool:
    sizes = [info.nbytes for info in checkpoint.tensors.values()]
    return _cuda.has_room_to_stream(gpu, max(sizes, default=0), sum(sizes))
