"""Reads the slices that the recorded writes need, and makes each write as soon as it can."""

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .._slices import Array, Box, box_shape
from . import memory
from .program import Slice, SourceTensor, Write
from .views import View, bounding_box, enclosing_box, within


class Writes:
    """The writes to one storage that have not been made. They are made in the order in which they were recorded."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.is_marked = memory.mark(storage)
        self.queue: deque[Write] = deque()

    def run_ready(self) -> None:
        """Makes the writes at the front of the queue whose data has arrived."""
        while self.queue and (self.queue[0].is_done or all(each.value is not None for each in self.queue[0].slices)):
            self.queue.popleft().run(self.storage)

    def unordered(self) -> Iterator[Write]:
        """Yields the writes that overlap no earlier write, and so may be made at any time before the later ones."""
        edges: list[int] = []  # The starts and ends of the disjoint ranges of bytes that have been written.
        for write in self.queue:
            size = write.target.dtype.itemsize
            extent = write.target.extent
            start = extent.start * size
            stop = extent.stop * size
            first = bisect.bisect_right(edges, start)
            last = bisect.bisect_left(edges, stop)
            if first == last and first % 2 == 0:
                yield write
            edges[first:last] = [start] * (first % 2 == 0) + [stop] * (last % 2 == 0)


class DirectTarget(NamedTuple):
    """A write that only copies the bytes of a box, as they are, to one stretch of a storage."""

    storage: torch.UntypedStorage
    write: Write

    @property
    def offset(self) -> int:
        """In bytes, from the start of the storage."""
        return self.write.target.offset * self.write.target.dtype.itemsize


@dataclass(eq=False, slots=True)
class Read:
    """A read of one box of a source, with the slices that lie in it and the queues of writes that wait for it."""

    source: SourceTensor
    box: Box
    slices: list[Slice]
    waiting: set[Writes]
    target: DirectTarget | None = None
    """Where the box may be read to directly."""
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = self.source.array.nbytes_of(self.box)

    def deliver(self, tensor: torch.Tensor | None) -> None:
        """Takes the box as a contiguous tensor, or None once it is at `target`, and makes the writes that waited."""
        if tensor is None:
            assert self.target, "only a read with a target can land in it"
            self.target.write.is_done = True
        else:
            for each in self.slices:
                each.value = _view_in(each, self.box).on(tensor.untyped_storage())
        self.slices = []
        self.target = None
        for writes in self.waiting:
            writes.run_ready()


def replay(pending: list[Writes], fetch: Callable[[list[Read]], None]) -> None:
    """Plans the reads that the pending writes need, and makes the writes. `fetch` must deliver every read."""
    if [writes for writes in pending if writes.is_marked and not memory.unmark(writes.storage)]:
        raise memory.used_too_early()
    reads = _plan(pending)
    for writes in pending:
        writes.run_ready()
    fetch(reads)
    assert not any(writes.queue for writes in pending), "every read is delivered"


def _plan(pending: list[Writes]) -> list[Read]:
    """Groups the unread slices into reads, and gives a read a target if it can go directly into a parameter."""
    waiting: dict[SourceTensor, dict[Slice, list[Writes]]] = defaultdict(dict)
    for writes in pending:
        for write in writes.queue:
            for each in write.slices:
                if each.value is None:
                    waiting[each.source].setdefault(each, []).append(writes)
    reads = [
        Read(source, box, slices, {writes for each in slices for writes in by_slice[each]})
        for source, by_slice in waiting.items()
        for box, slices in _boxes(source.array, by_slice).items()
    ]
    used_once = {read.slices[0]: read for read in reads if len(read.slices) == 1}
    for writes in pending:
        for write in writes.unordered() if writes.is_marked else ():
            if (
                isinstance(write.value, Slice)
                and (read := used_once.get(write.value))
                and _is_plain_copy(read, write.target)
            ):
                read.target = DirectTarget(writes.storage, write)
    return reads


def _boxes(array: Array, slices: Iterable[Slice]) -> dict[Box, list[Slice]]:
    """Groups the slices by the box to read for them.

    Each gets its enclosing box, unless one box around them all is fewer bytes, as it is for slices that interleave.
    """
    by_box: dict[Box, list[Slice]] = {}
    for each in slices:
        by_box.setdefault(enclosing_box(each.view, array.shape) if _can_cut(each) else array.whole, []).append(each)
    if len(by_box) > 1 and sum(map(array.nbytes_of, by_box)) > array.nbytes_of(around := bounding_box(list(by_box))):
        return {around: list(slices)}
    return by_box


def _can_cut(taken: Slice) -> bool:
    """Whether a slice can be read without the rest of its tensor.

    It cannot if it is viewed with wider or narrower elements, or if its type packs values across bytes.
    """
    array = taken.source.array
    has_rows = len(array.shape) == len(array.stored_shape) > 0
    return has_rows and taken.view.dtype.itemsize == array.item_size and array.stored_shape[-1] % array.shape[-1] == 0


def _view_in(taken: Slice, box: Box) -> View:
    """The slice's view, relative to a contiguous copy of `box`."""
    shape = taken.source.array.shape
    return taken.view if box_shape(box) == shape else within(taken.view, shape, box)


def _is_plain_copy(read: Read, target: View) -> bool:
    """Whether copying the read's only slice to `target` would put the box's bytes there unchanged."""
    view = _view_in(read.slices[0], read.box)
    is_same_size = math.prod(view.shape) == math.prod(target.shape) == read.nbytes / view.dtype.itemsize
    return view.dtype == target.dtype and view.is_contiguous and target.is_contiguous and is_same_size
