"""Gives each rank its even share of each tensor, in file order."""

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from .._checkpoint import Checkpoint
from .._errors import invalid
from .._slices import Array, Box, share
from . import agreement
from .mover import Mover
from .peers import Peers
from .plan import Tensor, rounds_in_file_order

NamedTensors = Generator[tuple[str, torch.Tensor], None, None]


def round_size(world_size: int) -> int:
    """The bytes in one round, which are enough that each rank's part is worth a request."""
    return max(64 << 20, world_size << 22)


def exchange(open_for: Callable[[int, int], Checkpoint], group: Any, device: Any, pinned: bool = False) -> NamedTensors:
    """Streams this rank's part of each tensor, sharing the reads among the ranks of `group`.

    `open_for` opens the checkpoint, given this rank and the number of ranks. Its options say what to load. With
    `pinned`, the tensors that are exchanged arrive in pinned host memory.
    """
    pairs = _run(open_for, Peers(group, device), pinned)
    # Run it to its first yield: only a generator that has started can tell the other ranks that it was dropped.
    next(pairs)
    return pairs


def _run(open_for: Callable[[int, int], Checkpoint], peers: Peers, pinned: bool) -> NamedTensors:
    """Plans the exchange, yields one dummy pair, which `exchange` discards, and then yields the tensors."""
    with ExitStack() as stack:
        with peers.sharing_failures():
            checkpoint = stack.enter_context(open_for(peers.rank, peers.size))
            table, description = _describe(checkpoint)
        agreement.check(descriptions := peers.all_gather(description))
        with peers.sharing_failures():
            tensors = _shares(table, [description["selected"] for description in descriptions])
            hashers = _hashers(checkpoint, tensors, descriptions)
            tensors = [replace(t, reader=hashers.get(checkpoint.tensors[t.array.name].file)) for t in tensors]
            hashed = [file for file, rank in hashers.items() if rank == peers.rank]
            plan = rounds_in_file_order(tensors, peers.size, round_size(peers.size))
            mover = stack.enter_context(closing(Mover(checkpoint, plan, peers, pinned, hashed)))
            yield "", torch.empty(0)
        for name, _, tensor in stack.enter_context(closing(mover.run())):
            yield name, tensor
            del tensor


def _describe(checkpoint: Checkpoint) -> tuple[list[tuple[Array, int | None]], dict[str, Any]]:
    """Each tensor with the dimension along which it is cut, and what the other ranks need to know of this one."""
    native = checkpoint._native
    request = checkpoint._request({})
    # Ranks with files of their own have nothing in common.
    if native.is_for_one_rank():
        message = "the checkpoint was saved for each rank, so there is nothing to exchange"
        raise invalid(message, "call `weightlift.load(source, shard=weightlift.Shard(rank, world_size))`")
    selected = dict(native.split(request))
    dims = dict(native.split(replace(request, patterns=None, names=None)))
    table = [(array, dims[name]) for name, array in checkpoint._arrays().items()]
    chosen = "" if len(selected) == len(table) else "".join("01"[array.name in selected] for array, _ in table)
    return table, {**agreement.describe(checkpoint, table), "selected": chosen}


def _shares(table: list[tuple[Array, int | None]], choices: list[str]) -> list[Tensor]:
    """The tensors that any rank selected, with each rank's box.

    `choices` has a string for each rank, with a 0 or a 1 for each tensor. It is empty if the rank takes them all.
    """
    tensors = []
    for index, (array, dim) in enumerate(table):
        takes = [not chosen or chosen[index] == "1" for chosen in choices]
        if any(takes):
            boxes = [[_share(array, dim, rank, len(takes))] if taken else [] for rank, taken in enumerate(takes)]
            tensors.append(Tensor(array, boxes))
    return tensors


def _share(array: Array, dim: int | None, rank: int, world_size: int) -> Box:
    """One rank's box of an array that is sharded along `dim`."""
    if dim is None or world_size == 1 or not (stored := array.stored_shape[dim]):
        return array.whole
    values = share(stored, rank, world_size)
    size = array.shape[dim]
    indices = range(values.start * size // stored, values.stop * size // stored)
    return (*array.whole[:dim], indices, *array.whole[dim + 1 :])


def _hashers(checkpoint: Checkpoint, tensors: list[Tensor], descriptions: list[dict[str, Any]]) -> dict[str, int]:
    """Assigns each file that has a hash, and that the ranks read nearly whole between them, to one rank to read."""
    hashed = {file for description in descriptions for file in description["hashed"]}
    sizes = Counter[str]()
    taken = Counter[str]()
    for info in checkpoint.tensors.values():
        sizes[info.file] += info.nbytes
    for info in (checkpoint.tensors[tensor.array.name] for tensor in tensors):
        taken[info.file] += info.nbytes
    whole = (file for file, size in sizes.items() if file in hashed and taken[file] >= size - size // 16)
    return {file: index % len(descriptions) for index, file in enumerate(whole)}
