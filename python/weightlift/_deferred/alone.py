"""Reads one rank's boxes with no exchange, straight into their parameters where they fit."""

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
    native = checkpoint._native
    return native.is_local() or native.is_cached(replace(checkpoint._request({}), slices=_slices(reads)))


def read(checkpoint: Checkpoint, reads: list[Read], gpu: int | None, whole_files: list[str], shared: bool) -> None:
    """Delivers the reads in file order. `gpu` is the one that holds the model, and the rest is as in `ReadRequest`."""
    request = replace(checkpoint._begin_load({}), slices=_slices(reads), whole_files=whole_files, shared=shared)
    reads = [reads[index] for index in checkpoint._native.slice_order(request)]
    if gpu is not None and _suits_an_upload(reads, gpu):
        _to_gpu(checkpoint, reads, request, gpu)
    else:
        _to_host(checkpoint, reads, request)
    raise_warnings(request)


def _to_host(checkpoint: Checkpoint, reads: list[Read], request: ReadRequest) -> None:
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


def _is_for(read: Read, gpu: int) -> bool:
    """Whether all that happens to it is a copy to that GPU."""
    devices = (each.device for each in read.slices)
    return all(device is not None and device.type == "cuda" and device.index in (gpu, None) for device in devices)


def _suits_an_upload(reads: list[Read], gpu: int) -> bool:
    """The reads share one pass through the files, so it goes where most of their bytes are needed."""
    bound = [read for read in reads if _is_for(read, gpu)]
    staged = [read.nbytes for read in reads if read.target is None or not _is_for(read, gpu)]
    is_most = 2 * sum(read.nbytes for read in bound) >= sum(read.nbytes for read in reads)
    return is_most and (not staged or _cuda.has_room_to_stream(gpu, max(staged), sum(staged)))


def _to_gpu(checkpoint: Checkpoint, reads: list[Read], request: ReadRequest, gpu: int) -> None:
    places = (read.target if _is_for(read, gpu) else None for read in reads)
    targets = [place and place.write.target.on(place.storage) for place in places]
    upload, unasked = _cuda.stream_beside_a_model(checkpoint._native, gpu, request), iter(targets)
    with closing(_cuda.receive(upload, gpu, lambda _: next(unasked))) as arrivals:
        for read, target, (_, tensor) in zip(reads, targets, arrivals, strict=True):
            read.deliver(None if target is not None else tensor if _is_for(read, gpu) else tensor.cpu())
