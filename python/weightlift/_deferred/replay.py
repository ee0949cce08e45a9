"""Reads the slices that the recorded writes need, and makes each write as soon as it can."""

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from .._slices import Box, box_shape
from . import memory
from .program import Slice, Source, Write
from .views import View, bounding_box, enclosing_box, within


class Writes:
    """The writes to one storage that have not been made. They are made in the order in which they were recorded."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.is_marked = storage, memory.mark(storage)
        self.queue: deque[Write] = deque()

    def run_ready(self) -> None:
        while self.queue and (self.queue[0].is_done or all(each.value is not None for each in self.queue[0].slices)):
            self.queue.popleft().run(self.storage)

    def unordered(self) -> Iterator[Write]:
        """Those that touch no byte of an earlier write, and so may be made at any time before the later ones."""
        edges: list[int] = []  # The starts and ends of the disjoint ranges of bytes that have been written.
        for write in self.queue:
            size, extent = write.target.dtype.itemsize, write.target.extent
            start, stop = extent.start * size, extent.stop * size
            first, last = bisect.bisect_right(edges, start), bisect.bisect_left(edges, stop)
            if first == last and first % 2 == 0:
                yield write
            edges[first:last] = [start] * (first % 2 == 0) + [stop] * (last % 2 == 0)


@dataclass(eq=False, slots=True)
class Read:
    """One box of a source."""

    source: Source
    box: Box
    slices: list[Slice]
    target: torch.Tensor | None = None
    """The memory of a parameter that holds just these bytes, so that they can be read straight into it."""
    write: Write | None = None
    """The write that has been made once they are there."""
    waiting: set[Writes] = field(default_factory=set)

    @property
    def nbytes(self) -> int:
        return self.source.array.nbytes_of(self.box)

    def deliver(self, tensor: torch.Tensor | None) -> None:
        """Takes the box as a contiguous tensor, or None once it is in `target`, and makes the writes that waited."""
        if tensor is None:
            assert self.write, "only a read with a target can land in it"
            self.write.is_done = True
        else:
            for each in self.slices:
                each.value = _view_in(each, self.box).on(tensor.untyped_storage())
        self.slices, self.write = [], None
        for writes in self.waiting:
            writes.run_ready()


def replay(pending: list[Writes], fetch: Callable[[list[Read]], None]) -> None:
    """`fetch` must deliver each of the reads that it is given."""
    if [writes for writes in pending if writes.is_marked and not memory.unmark(writes.storage)]:
        raise memory.used_too_early()
    reads = _plan(pending)
    for writes in pending:
        writes.run_ready()
    fetch(reads)
    assert not any(writes.queue for writes in pending), "every read is delivered"


def _plan(pending: list[Writes]) -> list[Read]:
    waiting: dict[Slice, set[Writes]] = defaultdict(set)
    for writes in pending:
        for each in (each for write in writes.queue for each in write.slices if each.value is None):
            waiting[each].add(writes)
    by_source: dict[Source, list[Slice]] = defaultdict(list)
    for each in waiting:
        by_source[each.source].append(each)
    reads = [read for source, slices in by_source.items() for read in _reads_of(source, slices)]
    for read in reads:
        read.waiting = set().union(*(waiting[each] for each in read.slices))

    used_once = {read.slices[0]: read for read in reads if len(read.slices) == 1}
    for writes in pending:
        for write in writes.unordered() if writes.is_marked else ():
            if isinstance(write.value, Slice) and (read := used_once.get(write.value)) and _fits(read, write.target):
                read.target, read.write = write.target.on(writes.storage), write
    return reads


def _reads_of(source: Source, slices: list[Slice]) -> list[Read]:
    """A read for each distinct slice, or one for all where that is less, as it is for slices that interleave."""
    by_box: dict[Box, list[Slice]] = defaultdict(list)
    for each in slices:
        by_box[enclosing_box(each.view, source.array.shape) if _can_cut(each) else source.array.whole].append(each)
    if len(by_box) > 1:
        around = bounding_box(list(by_box))
        if sum(map(source.array.nbytes_of, by_box)) > source.array.nbytes_of(around):
            return [Read(source, around, slices)]
    return [Read(source, box, group) for box, group in by_box.items()]


def _can_cut(taken: Slice) -> bool:
    """Not if it is viewed with wider or narrower elements, or if its type packs values across bytes."""
    array = taken.source.array
    has_rows = len(array.shape) == len(array.stored_shape) > 0
    return has_rows and taken.view.dtype.itemsize == array.item_size and array.stored_shape[-1] % array.shape[-1] == 0


def _view_in(taken: Slice, box: Box) -> View:
    shape = taken.source.array.shape
    return taken.view if box_shape(box) == shape else within(taken.view, shape, box)


def _fits(read: Read, target: View) -> bool:
    """Whether the copy of the read's only slice leaves the box's bytes in `target`, as they are."""
    view = _view_in(read.slices[0], read.box)
    sizes = {math.prod(each.shape) * each.dtype.itemsize for each in (view, target)}
    return view.dtype == target.dtype and view.is_contiguous and target.is_contiguous and sizes == {read.nbytes}
