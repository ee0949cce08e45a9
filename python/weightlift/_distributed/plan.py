"""Deals a checkpoint's bytes out among the ranks, in rounds. Every rank makes the same plan, with no I/O."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from .._slices import Piece, along, share

_DIRECT = 1 << 20
"""A rank reads its own rows if they have this many bytes. Smaller reads would cost more than an exchange."""


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    array_shape: tuple[int, ...]
    """Differs from `shape` for a packed type."""
    nbytes: int
    dim: int | None
    """Along which it is cut."""
    takers: tuple[int, ...]
    world_size: int
    reader: int | None
    """The rank that reads all of it, since that rank compares its file with a hash."""

    @cached_property
    def axis(self) -> int | None:
        """The outermost dimension with several rows, unless reading part of it would part a block."""
        axis = next((dim for dim, size in enumerate(self.shape) if size > 1), None)
        is_plain = axis is not None and self.array_shape[: axis + 1] == self.shape[: axis + 1]
        return axis if is_plain and len(self.array_shape) == len(self.shape) else None

    @property
    def rows(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def is_direct(self) -> bool:
        """Whether each taker reads its own part."""
        if not self.nbytes or (len(self.takers) == 1 and self.reader in (None, self.takers[0])):
            return True
        if self.dim is None:
            return False
        if self.axis is None or self.dim < self.axis:
            return True
        return self.reader is None and self.dim == self.axis and self.part_bytes(-1) >= _DIRECT

    def part(self, rank: int) -> range:
        """A rank's indices along `dim`."""
        return share(self.shape[self.dim or 0], rank % self.world_size, self.world_size)

    def part_bytes(self, rank: int) -> int:
        if self.dim is None or not self.nbytes:
            return self.nbytes
        return self.nbytes * len(self.part(rank)) // self.shape[self.dim]

    def part_shape(self, rank: int) -> list[int]:
        shape = list(self.array_shape)
        if self.dim is not None:
            shape[self.dim] = shape[self.dim] * len(self.part(rank)) // self.shape[self.dim]
        return shape

    def own_piece(self, rank: int) -> Piece:
        return self.name, [] if self.dim is None else along(self.shape, self.dim, self.part(rank)), None


@dataclass(frozen=True)
class Passage:
    """What one rank gets of some rows: a range of bytes out of each of their `lines`, which lands at `offset`."""

    lines: int
    taken: range
    offset: int

    @property
    def nbytes(self) -> int:
        return self.lines * len(self.taken)


@dataclass(frozen=True)
class Rows:
    """Rows of one tensor, which one rank reads for all."""

    tensor: Tensor
    indices: range

    def piece(self) -> Piece:
        tensor = self.tensor
        return tensor.name, [] if tensor.axis is None else along(tensor.shape, tensor.axis, self.indices), None

    def passage(self, rank: int) -> Passage:
        tensor, rows = self.tensor, self.indices
        row = tensor.nbytes // tensor.rows
        if rank not in tensor.takers:
            return Passage(1, range(0), 0)
        if tensor.dim is None or tensor.axis is None:
            return Passage(1, range(len(rows) * row), rows.start * row)
        part = tensor.part(rank)
        if tensor.dim == tensor.axis:
            start, stop = max(part.start, rows.start), min(part.stop, rows.stop)
            return Passage(1, range((start - rows.start) * row, (stop - rows.start) * row), (start - part.start) * row)
        lines, size = math.prod(tensor.shape[tensor.axis + 1 : tensor.dim]), tensor.shape[tensor.dim]
        taken = range(row // lines * part.start // size, row // lines * part.stop // size)
        return Passage(lines * len(rows), taken, rows.start * lines * len(taken))


@dataclass
class Round:
    shared: list[list[Rows]]
    """By the rank that reads them."""
    finished: list[Tensor] = field(default_factory=list)
    """In file order. Those that are direct are read in this round."""


def rounds(tensors: Sequence[Tensor], world_size: int, size: int) -> Iterator[Round]:
    """No rank gets much more than `size` bytes in a round, or a single row or direct part if that is larger."""
    loads = [0] * world_size
    pending: list[Rows] = []
    finished: list[Tensor] = []
    room = size
    for tensor in tensors:
        start = 0
        while start < tensor.rows:
            if room <= 0:
                yield Round(_deal(pending, loads), finished)
                pending, finished, room = [], [], size
            if tensor.is_direct:
                for rank in tensor.takers:
                    loads[rank] += tensor.part_bytes(rank)
                room -= tensor.part_bytes(0)
                break
            row = tensor.nbytes // tensor.rows
            stop = min(start + -(-room // row), tensor.rows)
            pending.append(Rows(tensor, range(start, stop)))
            start, room = stop, room - (stop - start) * row
        finished.append(tensor)
    yield Round(_deal(pending, loads), finished)


def _deal(pending: list[Rows], loads: list[int]) -> list[list[Rows]]:
    """Gives each rank one stretch of the rows, so that all will have read about as much."""
    dealt: list[list[Rows]] = [[] for _ in loads]
    for rows in pending:
        if rows.tensor.reader is not None:
            dealt[rows.tensor.reader].append(rows)
    pending = [rows for rows in pending if rows.tensor.reader is None]
    total = sum(len(rows.indices) * (rows.tensor.nbytes // rows.tensor.rows) for rows in pending)
    level = (sum(loads) + total) / len(loads)
    rank = 0
    for rows in pending:
        left, row = rows.indices, rows.tensor.nbytes // rows.tensor.rows
        while left:
            count = len(left) if rank == len(loads) - 1 else min(len(left), round((level - loads[rank]) / row))
            if count <= 0:
                rank += 1
                continue
            dealt[rank].append(Rows(rows.tensor, left[:count]))
            loads[rank] += count * row
            left = left[count:]
    return dealt
