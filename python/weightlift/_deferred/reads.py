"""Fetches the boxes that this rank needs, so that the ranks together draw each byte from the store once."""

import re
import socket
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import torch

from .._checkpoint import Checkpoint
from .._distributed import agreement
from .._distributed.mover import Mover
from .._distributed.peers import Peers
from .._distributed.plan import Tensor, rounds_in_any_order
from .._slices import Box
from . import local_reads
from .program import SourceTensor
from .replay import Read

SMALL = 256 << 10
"""A tensor of at most this many bytes is read whole, by this rank alone, if the engine looks at its values."""
_MAX_PREFETCH_BYTES = 64 << 20
"""The most bytes of small tensors that one call of `read_small` prefetches from a checkpoint."""
_ROUND_BYTES = 32 << 20
"""About how much each rank reads in one round of an exchange."""

_verified_files: set[tuple[str, str, str]] = set()
"""The source, versions and name of each remote file that has matched its hash. A draft model often rereads some."""


class CollectiveReader:
    """A context manager that performs this rank's reads, in step with the other ranks of `group`.

    Every rank must enter it, with the same checkpoints. Each may call `read` as often as it needs, and on leaving takes
    part in the others' reads until all are done.

    `exchange` says whether ranks send each other what they read. The default is to do so unless each of them finds its
    boxes on its own machine.
    """

    def __init__(self, checkpoints: list[Checkpoint], group: Any, exchange: bool | None, gpu: int | None) -> None:
        self._checkpoints = checkpoints
        self._exchange = exchange
        self._gpu = gpu
        self._peers = Peers(group, "cpu") if group is not None else None
        self._arrays = {checkpoint: checkpoint._arrays() for checkpoint in checkpoints}
        self._unhashed: dict[Checkpoint, list[set[str]]] = {}
        """For each rank, the files that it would compare with a hash, and that no rank has hashed yet."""
        self._hosts: list[str] = []
        self._small: dict[SourceTensor, torch.Tensor] = {}
        self._stack = ExitStack()
        self.bytes_taken = Counter[Checkpoint]()

    def sources(self, checkpoint: Checkpoint) -> Iterator[SourceTensor]:
        return (SourceTensor(checkpoint, array) for array in self._arrays[checkpoint].values())

    def __enter__(self) -> "CollectiveReader":
        with ExitStack() as stack:
            if self._peers:
                stack.enter_context(self._peers.sharing_failures())
            described = [agreement.describe(each, list(self._arrays[each].values())) for each in self._checkpoints]
            for checkpoint, payload in zip(self._checkpoints, described, strict=True):
                payload["hashed"] = [
                    file for file in payload["hashed"] if _file_key(checkpoint, file) not in _verified_files
                ]
            gathered = self._all_gather({"host": socket.gethostname(), "checkpoints": described})
            self._hosts = [payload["host"] for payload in gathered]
            for checkpoint, *by_rank in zip(
                self._checkpoints, *(payload["checkpoints"] for payload in gathered), strict=True
            ):
                agreement.check(by_rank)
                self._unhashed[checkpoint] = [set(payload["hashed"]) for payload in by_rank]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if error:
            self._stack.__exit__(kind, error, traceback)
            return
        with self._stack:
            while self._collective_read([], is_done=True):
                pass

    def read(self, reads: list[Read]) -> None:
        """Performs and delivers the reads. It waits until every other rank has called `read` too, or is done."""
        for read in reads:
            if read.source in self._small:
                self._deliver_small(read)
        self._collective_read([read for read in reads if read.source not in self._small], is_done=False)

    def read_small(self, reads: list[Read]) -> None:
        """Performs and delivers reads of small tensors, without the other ranks.

        It also prefetches the corresponding tensors of the other layers and experts.
        """
        missing = {read.source for read in reads} - self._small.keys()
        for checkpoint in {source.checkpoint for source in missing}:
            names = {source.array.name for source in missing if source.checkpoint is checkpoint}
            patterns = set(map(_name_pattern, names))
            budget = _MAX_PREFETCH_BYTES
            for source in self.sources(checkpoint):
                array = source.array
                if (
                    array.nbytes <= min(SMALL, budget)
                    and source not in self._small
                    and _name_pattern(array.name) in patterns
                ):
                    names.add(array.name)
                    budget -= array.nbytes
            for name, tensor in checkpoint.load(select=names.__contains__, progress=False).items():
                self._small[SourceTensor(checkpoint, self._arrays[checkpoint][name])] = tensor
        for read in reads:
            self._deliver_small(read)

    def _deliver_small(self, read: Read) -> None:
        self.bytes_taken[read.source.checkpoint] += read.nbytes
        read.box = read.source.array.whole
        read.deliver(self._small[read.source])

    def _all_gather(self, payload: dict[str, Any]) -> list[dict[str, Any]]:
        return self._peers.all_gather(payload) if self._peers else [payload]

    def _collective_read(self, reads: list[Read], is_done: bool) -> bool:
        """Takes part in one collective read. Returns False, without reading, once every rank is done."""
        if all(payload["done"] for payload in self._all_gather({"done": is_done})):
            return False
        for checkpoint in self._checkpoints:
            self._read_from(checkpoint, [read for read in reads if read.source.checkpoint is checkpoint])
        return True

    def _read_from(self, checkpoint: Checkpoint, reads: list[Read]) -> None:
        """Performs one checkpoint's part of a collective read. The ranks agree whether to exchange, and who hashes."""
        by_file = Counter[str]()
        for read in reads:
            by_file[checkpoint.tensors[read.source.array.name].file] += read.nbytes
        self.bytes_taken[checkpoint] += by_file.total()
        exchange = self._exchange
        if exchange is None and self._peers:
            exchange = not local_reads.is_on_this_machine(checkpoint, reads)
        gathered = self._all_gather(
            {"files": by_file, "exchange": exchange, "has_cache": checkpoint._native.has_cache()}
        )
        peers = self._peers if any(payload["exchange"] for payload in gathered) else None

        # Without an exchange, each machine reads a copy of its own, and so must check that copy.
        me = self._peers.rank if self._peers else 0
        hosts = self._hosts
        ranks = [rank for rank in range(len(gathered)) if peers or hosts[rank] == hosts[me]]
        unhashed = self._unhashed[checkpoint]
        files = set().union(*(unhashed[rank] for rank in ranks))
        readers = _assign_readers({rank: gathered[rank]["files"] for rank in ranks})
        hashers = {file: rank for file, rank in readers.items() if file in files}
        hashed_here = [file for file, rank in hashers.items() if rank == me]
        if peers:
            # A cache fetches whole blocks. Ranks that shared a block would each fetch it once the cache is full.
            has_cache = any(payload["has_cache"] for payload in gathered)
            self._read_together(checkpoint, reads, peers, readers if has_cache else hashers, hashed_here)
        elif reads:
            local_reads.read(checkpoint, reads, self._gpu, whole_files=hashed_here, shared=len(ranks) > 1)
        for rank in ranks:
            unhashed[rank] -= hashers.keys()
        # This waits for the ranks that hash, and raises if one of them failed.
        self._all_gather({})
        if checkpoint._native.versions():
            _verified_files.update(_file_key(checkpoint, file) for file in hashers)

    def _read_together(
        self, checkpoint: Checkpoint, reads: list[Read], peers: Peers, readers: dict[str, int], hashed: list[str]
    ) -> None:
        """Performs the reads through an exchange among the ranks.

        `readers` maps each file that a single rank reads for all to that rank. `hashed` has the files that this rank
        hashes.
        """
        by_box = {(read.source.array.name, read.box): read for read in reads}
        taken = [_decode(payload) for payload in peers.all_gather(_encode(by_box))]
        tensors = [
            Tensor(array, [boxes.get(name, ()) for boxes in taken], readers.get(checkpoint.tensors[name].file))
            for name, array in self._arrays[checkpoint].items()
            if any(name in boxes for boxes in taken)
        ]
        plan = rounds_in_any_order(tensors, peers.size, _ROUND_BYTES)
        mover = Mover(checkpoint, plan, peers, self._gpu is not None, hashed)
        with closing(mover), closing(mover.run()) as arrivals:
            for name, box, tensor in arrivals:
                by_box.pop((name, box)).deliver(tensor)


def _file_key(checkpoint: Checkpoint, file: str) -> tuple[str, str, str]:
    """The key of a file in `_verified_files`."""
    return checkpoint._source, checkpoint._native.versions() or "", file


def _name_pattern(name: str) -> str:
    """The name without the numbers of its layer and expert."""
    return re.sub(r"\.\d+\.", ".", name)


def _assign_readers(bytes_taken: dict[int, dict[str, int]]) -> dict[str, int]:
    """Picks a single reader for each file that any rank needs, given the bytes that each rank takes from each file.

    Of the ranks that take at least half as much as the largest taker, it is the one with the fewest files so far.
    """
    readers = {}
    counts = Counter[int]()
    for file in sorted(set().union(*bytes_taken.values())):
        max_bytes = max(by_file.get(file, 0) for by_file in bytes_taken.values())
        main_takers = (rank for rank, by_file in bytes_taken.items() if 2 * by_file.get(file, -1) >= max_bytes)
        readers[file] = min(main_takers, key=counts.__getitem__)
        counts[readers[file]] += 1
    return readers


def _encode(boxes: Iterable[tuple[str, Box]]) -> dict[str, Any]:
    """Encodes the names and boxes that this rank needs as JSON values.

    Most tensors are cut as many others are, so each way of cutting is listed once, with its tensors' names.
    """
    by_name: dict[str, list[Box]] = defaultdict(list)
    for name, box in boxes:
        by_name[name].append(box)
    by_cut: dict[tuple[Box, ...], list[str]] = defaultdict(list)
    for name, cut in by_name.items():
        by_cut[tuple(cut)].append(name)
    return {"cuts": [([[(r.start, r.stop) for r in box] for box in cut], names) for cut, names in by_cut.items()]}


def _decode(payload: dict[str, Any]) -> dict[str, list[Box]]:
    """The inverse of `_encode`: each tensor's boxes, by its name."""
    cuts = (([tuple(range(*ends) for ends in box) for box in cut], names) for cut, names in payload["cuts"])
    return {name: boxes for boxes, names in cuts for name in names}
