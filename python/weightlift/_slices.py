"""Parts of tensors: Python's indexing, and a rank's share."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._errors import invalid
from ._records import TensorInfo
from ._requests import Axis, SliceRequest

Box = tuple[range, ...]
"""A part of an array: a range of indices along each of its dimensions."""


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


@dataclass(eq=False, slots=True)
class Array:
    """A tensor of a checkpoint, as the array that a load hands out."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    """For a packed type, the last dimension counts bytes."""
    nbytes: int
    stored_shape: tuple[int, ...]
    """As the checkpoint gives it, in values."""
    item_size: int = field(init=False)

    def __post_init__(self) -> None:
        self.item_size = self.nbytes and self.nbytes // math.prod(self.shape)

    @property
    def whole(self) -> Box:
        return tuple(map(range, self.shape))

    def nbytes_of(self, box: Box) -> int:
        return self.item_size * math.prod(map(len, box))

    def slice_request(self, box: Box) -> SliceRequest:
        """What to read for `box`, which must not part a packed type's block."""
        return SliceRequest(self.name, _axes(box, self.shape, self.stored_shape))


@functools.lru_cache(4096)
def _axes(box: Box, shape: tuple[int, ...], stored_shape: tuple[int, ...]) -> list[Axis]:
    if box_shape(box) == shape:
        return []
    scales = [(stored, size) if size else (1, 1) for size, stored in zip(shape, stored_shape, strict=True)]
    return [Axis(at.start * times // per, len(at) * times // per) for at, (times, per) in zip(box, scales, strict=True)]


def share(size: int, rank: int, world_size: int) -> range:
    """A rank's indices, as `torch.tensor_split` deals them."""
    return range(*_native.share(size, rank, world_size))


def along(shape: Sequence[int], dim: int, indices: range) -> list[Axis]:
    return [*(Axis(0, size) for size in shape[:dim]), Axis(indices.start, len(indices))]


class TensorSlice:
    """A tensor that has not been read. Indexing it with integers, slices, `...` and `None` reads just that part."""

    def __init__(self, info: TensorInfo, read: Callable[[SliceRequest], Any]) -> None:
        self.shape, self.dtype, self._name, self._read = info.shape, info.dtype, info.name, read

    def __repr__(self) -> str:
        return f"<unread tensor {self._name!r}: {self.dtype} {list(self.shape)}>"

    def __getitem__(self, index: Any) -> Any:
        axes: list[Axis] = []
        # What is left to do once the ranges are read: dropping and adding dimensions.
        rest: list[Any] = []
        for item in self._spread(index if isinstance(index, tuple) else (index,)):
            if item is not None:
                axes.append(self._axis(item, len(axes)))
            rest.append(None if item is None else slice(None) if isinstance(item, slice) else 0)
        return self._read(SliceRequest(self._name, axes))[(*rest, ...)]

    def _spread(self, items: tuple[Any, ...]) -> list[Any]:
        """Replaces `...` with the slices that it stands for."""
        free = len(self.shape) - sum(item is not None and item is not ... for item in items)
        if free < 0 or sum(item is ... for item in items) > 1:
            raise IndexError(f"too many indices for {self._name!r}, whose shape is {list(self.shape)}")
        return [each for item in items for each in ([slice(None)] * free if item is ... else [item])]

    def _axis(self, item: Any, dim: int) -> Axis:
        size = self.shape[dim]
        if isinstance(item, slice):
            if item.step is not None and item.step < 1:
                raise invalid(f"a slice has the step {item.step}", "give a step above zero, and flip the result")
            indices = range(size)[item]
            return Axis(indices.start, len(indices), indices.step if len(indices) > 1 else 1)
        if isinstance(item, bool) or getattr(item, "ndim", 0) > 0 or not hasattr(item, "__index__"):
            raise invalid(f"an index is of type {type(item).__name__}", "read a slice, and then index the result")
        if not -size <= (position := operator.index(item)) < size:
            raise IndexError(f"index {position} is outside dimension {dim} of {self._name!r}, whose size is {size}")
        return Axis(position % size, 1)
