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
        """The request that reads `box`, which must not split a packed type's block."""
        return SliceRequest(self.name, _axes(box, self.shape, self.stored_shape))


@functools.lru_cache(4096)
def _axes(box: Box, shape: tuple[int, ...], stored_shape: tuple[int, ...]) -> list[Axis]:
    """Converts a box of the loaded array to axes of the stored tensor, whose shape differs for a packed type."""
    if box_shape(box) == shape:
        return []
    scales = [(stored, size) if size else (1, 1) for size, stored in zip(shape, stored_shape, strict=True)]
    return [Axis(at.start * times // per, len(at) * times // per) for at, (times, per) in zip(box, scales, strict=True)]


def share(size: int, rank: int, world_size: int) -> range:
    """A rank's indices along a dimension of `size`, as `torch.tensor_split` divides them."""
    return range(*_native.share(size, rank, world_size))


def along(shape: Sequence[int], dim: int, indices: range) -> list[Axis]:
    """The axes that select `indices` along `dim`, and all of every other dimension."""
    return [*(Axis(0, size) for size in shape[:dim]), Axis(indices.start, len(indices))]


class TensorSlice:
    """A tensor that has not been read. Indexing it with integers, slices, `...` and `None` reads just that part."""

    def __init__(self, info: TensorInfo, read: Callable[[SliceRequest], Any]) -> None:
        self.shape = info.shape
        self.dtype = info.dtype
        self._name = info.name
        self._read = read

    def __repr__(self) -> str:
        return f"<unread tensor {self._name!r}: {self.dtype} {list(self.shape)}>"

    def __getitem__(self, index: Any) -> Any:
        axes: list[Axis] = []
        # What is left to do once the ranges are read: dropping and adding dimensions.
        rest: list[Any] = []
        for item in self._expand_ellipsis(index if isinstance(index, tuple) else (index,)):
            if item is not None:
                axes.append(self._axis(item, len(axes)))
            rest.append(None if item is None else slice(None) if isinstance(item, slice) else 0)
        return self._read(SliceRequest(self._name, axes))[(*rest, ...)]

    def _expand_ellipsis(self, items: tuple[Any, ...]) -> list[Any]:
        """Replaces `...` with the slices that it stands for."""
        unindexed = len(self.shape) - sum(item is not None and item is not ... for item in items)
        if unindexed < 0 or sum(item is ... for item in items) > 1:
            raise IndexError(f"too many indices for {self._name!r}, whose shape is {list(self.shape)}")
        return [each for item in items for each in ([slice(None)] * unindexed if item is ... else [item])]

    def _axis(self, item: Any, dim: int) -> Axis:
        """Converts one integer or slice of an index to the range to read along `dim`."""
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
