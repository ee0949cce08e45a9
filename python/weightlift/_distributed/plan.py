"""Divides a checkpoint's bytes among the ranks, in rounds. Every rank makes the same plan, with no I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .._requests import SliceRequest
from .._slices import Array, Box, box_shape

_MIN_DIRECT_BYTES = 1 << 20
"""A rank reads its own part if it lies in runs of this many bytes. Smaller reads would cost more than an exchange."""


@dataclass(frozen=True)
class Tensor:
    """A tensor to be loaded, with the parts of it that each rank needs."""

    array: Array
    boxes: Sequence[Sequence[Box]]
    """The parts that each rank takes."""
    reader: int | None = None
    """The rank that reads all of it, if its file has a single reader, as one that is hashed must."""

    @cached_property
    def takers(self) -> list[int]:
        """The ranks that need any part of it."""
        return [rank for rank, boxes in enumerate(self.boxes) if boxes]

    @cached_property
    def axis(self) -> int | None:
        """The dimension that indexes its rows: the outermost that is longer than 1.

        It is None if there is no such dimension, or if cutting it would split a packed type's block.
        """
        shape = self.array.shape
        stored = self.array.stored_shape
        axis = next((dim for dim, size in enumerate(shape) if size > 1), None)
        return axis if axis is not None and len(shape) == len(stored) and shape[axis] == stored[axis] else None

    @property
    def rows(self) -> int:
        return 1 if self.axis is None else self.array.shape[self.axis]

    @property
    def row_bytes(self) -> int:
        return self.array.nbytes // self.rows

    @cached_property
    def is_direct(self) -> bool:
        """Whether each rank reads its own parts, with no exchange."""
        if not self.array.nbytes or len(self.boxes) == 1:
            return True
        if self.reader is not None:
            return self.takers == [self.reader]
        boxes = [box for rank in self.takers for box in self.boxes[rank]]
        overlap = sum(map(self.array.nbytes_of, boxes)) > self.array.nbytes
        return not overlap and all(self._run_bytes(box) >= _MIN_DIRECT_BYTES for box in boxes)

    def bytes_taken(self, rank: int) -> int:
        return sum(map(self.array.nbytes_of, self.boxes[rank]))

    def _run_bytes(self, box: Box) -> int:
        """The length in bytes of each contiguous range of the file that the box covers."""
        run = self.array.item_size
        for indices, size in zip(reversed(box), reversed(self.array.shape), strict=True):
            run *= len(indices)
            if len(indices) < size:
                break
        return run


class Overlap(NamedTuple):
    """The intersection of some `Rows` with one box that a rank takes, as an index into each of the two."""

    box: Box
    in_rows: tuple[slice, ...]
    in_box: tuple[slice, ...]
    nbytes: int


@dataclass(frozen=True)
class Rows:
    """Rows of one tensor, which one rank reads for all."""

    tensor: Tensor
    indices: range

    @cached_property
    def box(self) -> Box:
        whole = self.tensor.array.whole
        axis = self.tensor.axis
        return whole if axis is None else (*whole[:axis], self.indices, *whole[axis + 1 :])

    def slice_request(self) -> SliceRequest:
        return self.tensor.array.slice_request(self.box)

    def overlaps(self, rank: int) -> Iterator[Overlap]:
        for box in self.tensor.boxes[rank]:
            common = tuple(
                range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, self.box, strict=True)
            )
            if all(box_shape(common)):
                yield Overlap(box, _within(common, self.box), _within(common, box), self.tensor.array.nbytes_of(common))


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


class Round:
    """One step of a plan, in which every rank reads and then all exchange once."""

    def __init__(self, world_size: int) -> None:
        self.shared: list[list[Rows]] = [[] for _ in range(world_size)]
        """For each rank, the rows that it reads and sends to the ranks that need them."""
        self.finished: list[list[Tensor]] = [[] for _ in range(world_size)]
        """For each rank, the tensors that this round completes. It reads the direct ones itself, in this round."""

    def finish(self, tensor: Tensor) -> None:
        for rank in tensor.takers:
            self.finished[rank].append(tensor)


def rounds_in_file_order(tensors: Sequence[Tensor], world_size: int, size: int) -> list[Round]:
    """Plans rounds that complete the tensors in the order given.

    No rank gets much more than `size` bytes in a round, or a single row or direct part if that is larger.
    """
    plan = [Round(world_size)]
    loads = [0] * world_size
    budget = size
    pending: list[Rows] = []
    for tensor in tensors:
        start = 0
        while start < tensor.rows:
            if budget <= 0:
                _assign_rows(pending, loads, plan[-1])
                plan.append(Round(world_size))
                pending = []
                budget = size
            if tensor.is_direct:
                for rank in tensor.takers:
                    loads[rank] += tensor.bytes_taken(rank)
                budget -= tensor.bytes_taken(tensor.takers[0])
                break
            stop = min(start + -(-budget // tensor.row_bytes), tensor.rows)
            pending.append(Rows(tensor, range(start, stop)))
            budget -= (stop - start) * tensor.row_bytes
            start = stop
        plan[-1].finish(tensor)
    _assign_rows(pending, loads, plan[-1])
    return plan


def _assign_rows(pending: list[Rows], loads: list[int], step: Round) -> None:
    """Assigns the pending rows to the ranks, in consecutive runs, so that all will have read about as much.

    `loads` has the bytes that each rank reads so far, and is updated. Rows of a tensor with a fixed reader go to that
    rank, and are not counted.
    """
    for rows in pending:
        if rows.tensor.reader is not None:
            step.shared[rows.tensor.reader].append(rows)
    pending = [rows for rows in pending if rows.tensor.reader is None]
    mean_load = (sum(loads) + sum(len(rows.indices) * rows.tensor.row_bytes for rows in pending)) / len(loads)
    rank = 0
    for rows in pending:
        left = rows.indices
        row = rows.tensor.row_bytes
        while left:
            count = len(left) if rank == len(loads) - 1 else min(len(left), round((mean_load - loads[rank]) / row))
            if count <= 0:
                rank += 1
                continue
            step.shared[rank].append(Rows(rows.tensor, left[:count]))
            loads[rank] += count * row
            left = left[count:]


def rounds_in_any_order(tensors: Sequence[Tensor], world_size: int, size: int) -> list[Round]:
    """Plans rounds in which each rank reads about `size` bytes, wherever in the files its share lies.

    Pipeline stages, and ranks that hash different files, thus read at the same time.
    """
    plan: dict[int, Round] = defaultdict(lambda: Round(world_size), {0: Round(world_size)})
    loads = [0] * world_size
    reader = 0
    stretch = size
    for tensor in tensors:
        if tensor.is_direct:
            for rank in tensor.takers:
                plan[loads[rank] // size].finished[rank].append(tensor)
                loads[rank] += tensor.bytes_taken(rank)
            stretch = size
            continue
        # A load reads through short gaps, so small neighbours have one reader, whichever ranks take them.
        if tensor.reader is not None:
            reader = tensor.reader
        elif stretch >= size or (tensor.array.nbytes >= _MIN_DIRECT_BYTES and reader not in tensor.takers):
            reader = min(tensor.takers, key=loads.__getitem__)
            stretch = 0
        count = max(size // tensor.row_bytes, 1)
        for start in range(0, tensor.rows, count):
            step = plan[loads[reader] // size]
            indices = range(tensor.rows)[start : start + count]
            step.shared[reader].append(Rows(tensor, indices))
            loads[reader] += len(indices) * tensor.row_bytes
        step.finish(tensor)
        stretch += tensor.array.nbytes
    return [plan[number] for number in sorted(plan)]
