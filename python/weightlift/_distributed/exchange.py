"""Runs the plan: in each round, every rank reads its rows, and sends the others what they need of them."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from .. import _frameworks, _options
from .._checkpoint import Checkpoint
from .._errors import invalid, make_error
from .._records import Shard
from .peers import Peers
from .plan import Round, Tensor, rounds

Pairs = Generator[tuple[str, torch.Tensor], None, None]

_READ_AHEAD = 256 << 20


def round_size(world_size: int) -> int:
    """Leaves each rank a read that is worth a request."""
    return max(64 << 20, world_size << 22)


def exchange(open_for: Callable[[int, int], Checkpoint], group: Any, device: Any, pinned: bool = False) -> Pairs:
    """`open_for` opens the checkpoint, given this rank and the number of ranks. Its options say what to load.

    With `pinned`, the tensors that are exchanged arrive in pinned host memory.
    """
    pairs = _run(open_for, Peers(group, device), pinned)
    # Once begun, a generator can tell the others if it is dropped.
    next(pairs)
    return pairs


def _run(open_for: Callable[[int, int], Checkpoint], peers: Peers, pinned: bool) -> Pairs:
    with ExitStack() as stack:
        with peers.answerable():
            checkpoint = stack.enter_context(open_for(peers.rank, peers.size))
            table, news = _describe(checkpoint)
        tensors = _agree(table, heard := peers.tell(news))
        with peers.answerable():
            hashers = _hashers(checkpoint, tensors, heard)
            tensors = [replace(t, reader=hashers.get(checkpoint.tensors[t.name].file)) for t in tensors]
            checkpoint._defaults["_whole_files"] = [file for file, rank in hashers.items() if rank == peers.rank]
            plan = list(rounds(tensors, peers.size, round_size(peers.size)))
            reader = _Reader(checkpoint, plan, peers.rank, stack)
            mover = _Mover(peers, pinned)
            yield "", torch.empty(0)
        for step in plan:
            with peers.answerable():
                mover.pack(step, reader)
                if step is plan[-1]:
                    reader.finish()
            peers.tell()
            mover.swap()
            with ExitStack() if step is plan[-1] else peers.answerable():
                yield from mover.unpack(step)


_Row = tuple[str, str, tuple[int, ...], tuple[int, ...], int, int | None]


def _describe(checkpoint: Checkpoint) -> tuple[list[_Row], dict[str, Any]]:
    """The whole tensors as they will be loaded, and what the other ranks need to know of this one."""
    native, read = checkpoint._native, checkpoint._read_options({})
    # Ranks with files of their own have nothing in common.
    if native.is_for_one_rank():
        message = "the checkpoint was saved for each rank, so there is nothing to exchange"
        raise invalid(message, "call `weightlift.load(source, shard=weightlift.Shard(rank, world_size))`")
    selected = dict(native.split(read))
    whole = dict(native.selected({**read, "patterns": None, "names": None, "shard": None}))
    dims = dict(native.split({**read, "patterns": None, "names": None}))
    table = [
        (name, whole[name][0], info.shape, tuple(whole[name][1]), whole[name][2], dims[name])
        for name, info in checkpoint.tensors.items()
    ]
    # With `verify=True`, each rank hashes every file that it touches.
    is_default = not read["verify"]
    return table, {
        "tensors": hashlib.sha256(repr(table).encode()).hexdigest(),
        "source": hashlib.sha256(checkpoint._source.encode(errors="replace")).hexdigest(),
        "versions": native.versions(),
        "hashed": checkpoint._hashed_files(select=None, shard=Shard(0, 1)) if is_default else [],
        "selected": "" if len(selected) == len(table) else "".join("01"[row[0] in selected] for row in table),
    }


def _agree(table: list[_Row], heard: list[dict[str, Any]]) -> list[Tensor]:
    for rank, news in enumerate(heard):
        if news["tensors"] != heard[0]["tensors"]:
            message = f"rank {rank} would load other names, shapes, types or cuts than rank 0"
            raise make_error("mismatch", message, "give every rank the same checkpoint, `dims` and `dtype`")
        if any(news["source"] == other["source"] and _differ(news, other) for other in heard[:rank]):
            message = f"rank {rank} found other versions of the files than the ranks before it"
            raise make_error("changed", message, "wait until whatever writes the model has finished", True)
    everyone, choices = tuple(range(len(heard))), [news["selected"] for news in heard]
    tensors = []
    for index, row in enumerate(table):
        takers = everyone
        if any(choices):
            takers = tuple(rank for rank, chosen in enumerate(choices) if not chosen or chosen[index] == "1")
        if takers:
            tensors.append(Tensor(*row, takers, len(heard), None))
    return tensors


def _hashers(checkpoint: Checkpoint, tensors: list[Tensor], heard: list[dict[str, Any]]) -> dict[str, int]:
    """For each file that has a hash and that the ranks read whole between them, the rank that reads it for all."""
    hashed = {file for news in heard for file in news["hashed"]}
    sizes, taken = Counter[str](), Counter[str]()
    for info in checkpoint.tensors.values():
        sizes[info.file] += info.nbytes
    for tensor in tensors:
        taken[checkpoint.tensors[tensor.name].file] += checkpoint.tensors[tensor.name].nbytes
    whole = (file for file, size in sizes.items() if file in hashed and taken[file] >= size - size // 16)
    return {file: index % len(heard) for index, file in enumerate(whole)}


def _differ(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """A rank that reads a local copy knows no versions."""
    return bool(one["versions"] and other["versions"] and one["versions"] != other["versions"])


class _Reader:
    """This rank's pieces of all the rounds, read ahead as one stream."""

    def __init__(self, checkpoint: Checkpoint, plan: list[Round], rank: int, stack: ExitStack) -> None:
        pieces = [rows.piece() for step in plan for rows in step.shared[rank]]
        pieces += [t.own_piece(rank) for step in plan for t in step.finished if t.is_direct and rank in t.takers]
        limit = _options.memory_limit(checkpoint._defaults, _READ_AHEAD)
        self._stream = stack.enter_context(closing(checkpoint._stream(pieces, memory_limit=limit)))
        self._early: dict[str, deque[torch.Tensor]] = defaultdict(deque)

    def take(self, name: str) -> torch.Tensor:
        """The next piece of this tensor."""
        while not self._early[name]:
            arrived, tensor = next(self._stream)
            self._early[arrived].append(tensor)
        return self._early[name].popleft()

    def finish(self) -> None:
        """The end of a stream can still fail, as when a hash does not match."""
        deque(self._stream, 0)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


class _Mover:
    """Holds the tensors under way, and the buffers through which their rows travel."""

    def __init__(self, peers: Peers, pinned: bool) -> None:
        self._peers, self._pinned = peers, pinned
        self._tensors: dict[str, torch.Tensor] = {}
        self._outgoing = self._incoming = torch.empty(0, dtype=torch.uint8, device=peers.device)
        self._sent: list[int] = []
        self._taken: list[int] = []

    def pack(self, step: Round, reader: _Reader) -> None:
        """Does all that can fail before the exchange: the reading, and finding memory."""
        me, ranks, device = self._peers.rank, range(self._peers.size), self._peers.device
        for tensor in (rows.tensor for dealt in step.shared for rows in dealt):
            if me in tensor.takers and tensor.name not in self._tensors:
                shape, dtype = tensor.part_shape(me), _frameworks.torch_dtype(torch, tensor.dtype)
                self._tensors[tensor.name] = torch.empty(shape, dtype=dtype, device=device, pin_memory=self._pinned)
        passages = [[rows.passage(rank) for rows in step.shared[me]] for rank in ranks]
        self._sent = [sum(passage.nbytes for passage in passages[rank]) * (rank != me) for rank in ranks]
        self._taken = [sum(rows.passage(me).nbytes for rows in step.shared[rank]) * (rank != me) for rank in ranks]
        self._outgoing = _at_least(self._outgoing, sum(self._sent))
        self._incoming = _at_least(self._incoming, sum(self._taken))

        offsets = [sum(self._sent[:rank]) for rank in ranks]
        for index, rows in enumerate(step.shared[me]):
            read = _bytes(reader.take(rows.tensor.name))
            for rank in ranks:
                if not (passage := passages[rank][index]).nbytes:
                    continue
                if rank == me:
                    place = _bytes(self._tensors[rows.tensor.name]).narrow(0, passage.offset, passage.nbytes)
                else:
                    place = self._outgoing.narrow(0, offsets[rank], passage.nbytes)
                    offsets[rank] += passage.nbytes
                taken = read.view(passage.lines, -1).narrow(1, passage.taken.start, len(passage.taken))
                place.view(passage.lines, -1).copy_(taken)
        for tensor in step.finished:
            if tensor.is_direct and me in tensor.takers:
                self._tensors[tensor.name] = reader.take(tensor.name)

    def swap(self) -> None:
        sent, taken = self._sent, self._taken
        self._peers.swap(self._outgoing[: sum(sent)], sent, self._incoming[: sum(taken)], taken)

    def unpack(self, step: Round) -> Iterator[tuple[str, torch.Tensor]]:
        me, offset = self._peers.rank, 0
        for rows in (rows for rank, dealt in enumerate(step.shared) if rank != me for rows in dealt):
            if (passage := rows.passage(me)).nbytes:
                place = _bytes(self._tensors[rows.tensor.name]).narrow(0, passage.offset, passage.nbytes)
                place.copy_(self._incoming.narrow(0, offset, passage.nbytes))
                offset += passage.nbytes
        for tensor in step.finished:
            if me in tensor.takers:
                yield tensor.name, self._tensors.pop(tensor.name)


def _at_least(buffer: torch.Tensor, size: int) -> torch.Tensor:
    # Rounds differ a little in size, and should not each ask for a new buffer.
    return buffer if buffer.numel() >= size else buffer.new_empty(size + size // 8)
