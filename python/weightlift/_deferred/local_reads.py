"""Reads one rank's boxes without the other ranks, directly into their parameters where the layout allows."""

import functools
from contextlib import closing
from dataclasses import replace

from .. import _cuda, _frameworks
from .._checkpoint import Checkpoint, raise_warnings
from .._requests import Destination, ReadRequest, SliceRequest
from .replay import Read


def _slices(reads: list[Read]) -> list[SliceRequest]:
    return [read.source.array.slice_request(read.box) for read in reads]


def is_on_this_machine(checkpoint: Checkpoint, reads: list[Read]) -> bool:
    """Whether all the reads can be served from local files or the node cache."""
    native = checkpoint._native
    return native.is_local() or native.is_cached(replace(checkpoint._request({}), slices=_slices(reads)))


def read(checkpoint: Checkpoint, reads: list[Read], gpu: int | None, whole_files: list[str], shared: bool) -> None:
    """Performs the reads and delivers them in file order.

    `gpu` is the GPU that holds the model, if any. `whole_files` and `shared` are as in `ReadRequest`.
    """
    request = replace(checkpoint._begin_load({}), slices=_slices(reads), whole_files=whole_files, shared=shared)
    reads = [reads[index] for index in checkpoint._native.slice_order(request)]
    if gpu is not None and _should_upload(reads, gpu):
        _to_gpu(checkpoint, reads, request, gpu)
    else:
        _to_host(checkpoint, reads, request)
    raise_warnings(request)


def _to_host(checkpoint: Checkpoint, reads: list[Read], request: ReadRequest) -> None:
    """Reads each box into its target if that is in host memory, and otherwise into a new host tensor."""
    bytes_of = functools.cache(_frameworks.bytes_of)
    destinations = [
        (position, Destination(bytes_of(read.target.storage), read.target.offset, read.nbytes))
        for position, read in enumerate(reads)
        if read.target and read.target.storage.device.type == "cpu"
    ]
    convert = _frameworks.converter({})
    with closing(checkpoint._native.stream_into(destinations, request)) as buffers:
        for read, buffer in zip(reads, buffers, strict=True):
            read.deliver(None if buffer is None else convert(buffer)[1])


def _goes_to_gpu(read: Read, gpu: int) -> bool:
    """Whether every use of the read is a copy to that GPU."""
    devices = (each.device for each in read.slices)
    return all(device is not None and device.type == "cuda" and device.index in (gpu, None) for device in devices)


def _should_upload(reads: list[Read], gpu: int) -> bool:
    """Whether to read to the GPU: at least half of the bytes go there, and it has room for those without a target.

    The reads share one pass through the files, so all of them go either to the GPU or to the host.
    """
    gpu_reads = [read for read in reads if _goes_to_gpu(read, gpu)]
    staged = [read.nbytes for read in reads if read.target is None or not _goes_to_gpu(read, gpu)]
    is_mostly_gpu = 2 * sum(read.nbytes for read in gpu_reads) >= sum(read.nbytes for read in reads)
    return is_mostly_gpu and (not staged or _cuda.has_room_to_stream(gpu, max(staged), sum(staged)))


def _to_gpu(checkpoint: Checkpoint, reads: list[Read], request: ReadRequest, gpu: int) -> None:
    """Reads each box to the GPU, into its target if it has one. Boxes needed on the host are copied back."""
    places = (read.target if _goes_to_gpu(read, gpu) else None for read in reads)
    targets = [place and place.write.target.on(place.storage) for place in places]
    upload = _cuda.stream_beside_a_model(checkpoint._native, gpu, request)
    remaining_targets = iter(targets)
    with closing(_cuda.receive(upload, gpu, lambda _: next(remaining_targets))) as arrivals:
        for read, target, (_, tensor) in zip(reads, targets, arrivals, strict=True):
            read.deliver(None if target is not None else tensor if _goes_to_gpu(read, gpu) else tensor.cpu())
