"""Finds the part of a contiguous array that a view of it shows."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._slices import Box, box_shape


class View(NamedTuple):
    """Where a tensor's elements lie in its storage. Strides and the offset count elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "View":
        return View(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """A tensor with this layout over `storage`."""
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(
            storage, self.offset, self.shape, self.strides
        )

    @property
    def extent(self) -> range:
        """The range of the storage's elements from the view's first to its last."""
        return range(self.offset, self.offset + _measure(self.shape, self.strides)[0])

    @property
    def is_contiguous(self) -> bool:
        return _measure(self.shape, self.strides)[1]


# A model has tens of thousands of tensors but few shapes, so the functions of a shape are cached.
@functools.lru_cache(4096)
def _measure(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, bool]:
    """Returns how many elements of its storage a layout spans, and whether it is contiguous."""
    dims = list(zip(shape, strides, contiguous_strides(shape), strict=True))
    length = 1 + sum((size - 1) * stride for size, stride, _ in dims) if all(shape) else 0
    return length, all(size == 1 or stride == expected for size, stride, expected in dims)


@functools.lru_cache(4096)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


def _unravel(offset: int, shape: tuple[int, ...]) -> list[int]:
    """Converts an offset in a contiguous array to an index along each dimension."""
    index = []
    for stride in contiguous_strides(shape):
        index.append(offset // stride)
        offset %= stride
    return index


@functools.lru_cache(4096)
def enclosing_box(view: View, shape: tuple[int, ...]) -> Box:
    """A box of the array that holds all of the view, which must not be empty."""
    first = last = _unravel(view.offset, shape)
    for size, stride in zip(view.shape, view.strides, strict=True):
        last = [index + (size - 1) * step for index, step in zip(last, _unravel(stride, shape), strict=True)]
    if all(index < size for index, size in zip(last, shape, strict=True)):
        return tuple(range(start, end + 1) for start, end in zip(first, last, strict=True))
    # A reshaped view can run on from one row into the next, so it gets whole rows.
    return (range(first[0], _unravel(view.extent[-1], shape)[0] + 1), *map(range, shape[1:]))


def bounding_box(boxes: Sequence[Box]) -> Box:
    return tuple(range(min(r.start for r in dim), max(r.stop for r in dim)) for dim in zip(*boxes, strict=True))


@functools.lru_cache(4096)
def within(view: View, shape: tuple[int, ...], box: Box) -> View:
    """Translates a view of an array of `shape` to a contiguous copy of `box`, which must contain its enclosing box."""
    strides = contiguous_strides(box_shape(box))

    def moved(offset: int) -> int:
        return sum(index * stride for index, stride in zip(_unravel(offset, shape), strides, strict=True))

    origin = sum(indices.start * stride for indices, stride in zip(box, strides, strict=True))
    return view._replace(strides=tuple(map(moved, view.strides)), offset=moved(view.offset) - origin)
