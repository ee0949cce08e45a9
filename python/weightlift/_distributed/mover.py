"""Runs a plan: in each round, every rank reads its rows, and sends the others what they need of them."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace

import torch

from .. import _frameworks
from .._checkpoint import Checkpoint
from .._slices import Array, Box, box_shape
from .peers import Peers
from .plan import Round

_READ_AHEAD = 256 << 20


class _SliceStream:
    """This rank's slices of all the rounds, read ahead as one stream."""

    def __init__(self, checkpoint: Checkpoint, plan: list[Round], rank: int, hashed: list[str]) -> None:
        slices = []
        for step in plan:
            slices += [rows.slice_request() for rows in step.shared[rank]]
            slices += [t.array.slice_request(box) for t in step.finished[rank] if t.is_direct for box in t.boxes[rank]]
        request = checkpoint._begin_load({})
        request = replace(request, slices=slices, whole_files=hashed, default_memory_limit=_READ_AHEAD)
        self._order = iter(checkpoint._native.slice_order(request))
        self.stream = checkpoint._stream(request, {})
        self._arrived: dict[int, torch.Tensor] = {}
        self._next_index = 0

    def take(self) -> torch.Tensor:
        """The next slice in the plan's order."""
        while self._next_index not in self._arrived:
            self._arrived[next(self._order)] = next(self.stream)[1]
        self._next_index += 1
        return self._arrived.pop(self._next_index - 1)


def _as_bytes(tensor: torch.Tensor, array: Array) -> torch.Tensor:
    """Views the tensor as bytes, with one more dimension for the bytes of each element."""
    return tensor.view(-1).view(torch.uint8).view(*tensor.shape, array.item_size)


class Mover:
    """Starts this rank's reads, and holds the tensors under way and the buffers through which their rows travel.

    With `pinned`, the tensors that are exchanged arrive in pinned host memory. `hashed` names the files that this rank
    compares with their hashes.
    """

    def __init__(
        self, checkpoint: Checkpoint, plan: list[Round], peers: Peers, pinned: bool, hashed: list[str]
    ) -> None:
        self._plan = plan
        self._peers = peers
        self._pinned = pinned
        self._reader = _SliceStream(checkpoint, plan, peers.rank, hashed)
        self._parts: dict[tuple[str, Box], torch.Tensor] = {}
        self._outgoing = self._incoming = torch.empty(0, dtype=torch.uint8, device=peers.device)

    def close(self) -> None:
        self._reader.stream.close()

    def run(self) -> Generator[tuple[str, Box, torch.Tensor], None, None]:
        """Yields each box that this rank takes, with its tensor's name. Every rank must call it."""
        peers = self._peers
        for step in self._plan:
            is_last = step is self._plan[-1]
            with peers.sharing_failures():
                sent, taken = self._pack(step)
                if is_last:
                    # The end of a stream can still fail, as when a hash does not match.
                    deque(self._reader.stream, 0)
            peers.all_gather()
            peers.all_to_all(self._outgoing[: sum(sent)], sent, self._incoming[: sum(taken)], taken)
            with nullcontext() if is_last else peers.sharing_failures():
                yield from self._unpack(step)

    def _pack(self, step: Round) -> tuple[list[int], list[int]]:
        """Reads this round's slices and fills the outgoing buffer, which is all that can fail before the exchange.

        Returns the number of bytes to send to each rank, and to receive from each.
        """
        me = self._peers.rank
        ranks = range(self._peers.size)
        for tensor in (rows.tensor for rank_rows in step.shared for rows in rank_rows):
            for box in tensor.boxes[me]:
                if (tensor.array.name, box) not in self._parts:
                    dtype = _frameworks.torch_dtype(torch, tensor.array.dtype)
                    part = torch.empty(box_shape(box), dtype=dtype, device=self._peers.device, pin_memory=self._pinned)
                    self._parts[tensor.array.name, box] = part

        def bytes_between(reader: int, taker: int) -> int:
            overlaps = (overlap for rows in step.shared[reader] for overlap in rows.overlaps(taker))
            return 0 if reader == taker else sum(overlap.nbytes for overlap in overlaps)

        sent = [bytes_between(me, rank) for rank in ranks]
        taken = [bytes_between(rank, me) for rank in ranks]
        self._outgoing = _ensure_capacity(self._outgoing, sum(sent))
        self._incoming = _ensure_capacity(self._incoming, sum(taken))
        offsets = [sum(sent[:rank]) for rank in ranks]
        for rows in step.shared[me]:
            array = rows.tensor.array
            read = _as_bytes(self._reader.take(), array)
            for rank in rows.tensor.takers:
                for overlap in rows.overlaps(rank):
                    source = read[overlap.in_rows]
                    if rank == me:
                        _as_bytes(self._parts[array.name, overlap.box], array)[overlap.in_box].copy_(source)
                    else:
                        self._outgoing.narrow(0, offsets[rank], overlap.nbytes).view(source.shape).copy_(source)
                        offsets[rank] += overlap.nbytes
        for tensor in step.finished[me]:
            if tensor.is_direct:
                self._parts |= {(tensor.array.name, box): self._reader.take() for box in tensor.boxes[me]}
        return sent, taken

    def _unpack(self, step: Round) -> Iterator[tuple[str, Box, torch.Tensor]]:
        """Copies the received rows into their tensors, and yields the boxes that this round completes."""
        me = self._peers.rank
        offset = 0
        for rows in (rows for rank, rank_rows in enumerate(step.shared) if rank != me for rows in rank_rows):
            array = rows.tensor.array
            for overlap in rows.overlaps(me):
                place = _as_bytes(self._parts[array.name, overlap.box], array)[overlap.in_box]
                place.copy_(self._incoming.narrow(0, offset, overlap.nbytes).view(place.shape))
                offset += overlap.nbytes
        for tensor in step.finished[me]:
            for box in tensor.boxes[me]:
                yield tensor.array.name, box, self._parts.pop((tensor.array.name, box))


def _ensure_capacity(buffer: torch.Tensor, size: int) -> torch.Tensor:
    """Returns `buffer`, or a new one if it is smaller than `size`."""
    # Rounds differ a little in size, so the extra eighth saves an allocation in each.
    return buffer if buffer.numel() >= size else buffer.new_empty(size + size // 8)
