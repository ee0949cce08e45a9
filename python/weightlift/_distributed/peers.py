"""Communicates with the other ranks, and makes sure that all of them learn of a failure."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy
import torch
import torch.distributed as dist

from .. import _cuda
from .._errors import Error, invalid, listed, make_error

_UNUSED_TAG = 0x77_6C_66


class Peers:
    """The ranks of a process group. Each method is a collective call, which every rank must make."""

    def __init__(self, group: Any, device: Any) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise invalid("torch.distributed has no process group", "call `init_process_group` on every rank first")
        self._group: Any = group or dist.group.WORLD
        self.rank = dist.get_rank(self._group)
        self.size = dist.get_world_size(self._group)
        if self.rank < 0:
            raise invalid("this rank is not in `group`", "call it only on the group's ranks")
        self._failure_is_known = False
        gpu = _cuda.gpu_of({"device": device})
        self.device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        if self.device.type == "cpu" and dist.get_backend(self._group) == "nccl":
            raise invalid("an NCCL group cannot carry tensors on the CPU", "give this rank's GPU as `device`")

    def all_to_all(
        self, outgoing: torch.Tensor, sent: Sequence[int], incoming: torch.Tensor, taken: Sequence[int]
    ) -> None:
        """Sends rank `i` the next `sent[i]` elements of `outgoing`, and receives `taken[i]` from it in `incoming`."""
        try:
            dist.all_to_all_single(incoming, outgoing, list(taken), list(sent), self._group)
        except RuntimeError as error:
            self._failure_is_known = True
            self._close_connections()
            message = f"another rank died or stopped answering: {str(error).splitlines()[0]}"
            hint = "see the other ranks' logs, and make a new process group before the next load"
            raise make_error("peer_failed", message, hint) from error

    def all_gather(self, payload: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """Sends a JSON object to every rank, and returns every rank's. Raises if only other ranks report a failure."""
        text = json.dumps(payload).encode() if payload else b""
        ones = [1] * self.size
        lengths = torch.empty(self.size, dtype=torch.int64, device=self.device)
        self.all_to_all(torch.full_like(lengths, len(text)), ones, lengths, ones)
        if not any(sizes := lengths.tolist()):
            return [{}] * self.size
        texts = torch.empty(sum(sizes), dtype=torch.uint8, device=self.device)
        own_bytes = torch.from_numpy(numpy.frombuffer(text, numpy.uint8).copy()).to(self.device)
        self.all_to_all(own_bytes.repeat(self.size), [len(text)] * self.size, texts, sizes)
        gathered = [json.loads(part.numpy().tobytes() or "{}") for part in torch.split(texts.cpu(), sizes)]
        failures = {rank: received for rank, received in enumerate(gathered) if "failure" in received}
        self._failure_is_known |= bool(failures)
        if failures and self.rank not in failures:
            first = next(iter(failures.values()))
            causes = [f"rank {rank}: {received['failure']}" for rank, received in failures.items()]
            raise make_error("peer_failed", listed("the load failed elsewhere", causes), first["hint"], first["retry"])
        return gathered

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Reports an exception in the block to the other ranks, whose next `all_gather` raises `peer_failed`."""
        try:
            yield
        except BaseException as error:
            if self._failure_is_known:
                raise
            if isinstance(error, Error):
                payload = {"failure": f"[{error.code}] {error.message}", "hint": error.hint, "retry": error.retryable}
            else:
                cause = "its stream was closed before the end" if isinstance(error, GeneratorExit) else repr(error)
                payload = {"failure": cause, "hint": "see that rank's log", "retry": False}
            # The group may be gone by now, as it is when a stream is dropped at exit.
            with contextlib.suppress(Exception):
                self.all_gather(payload)
            raise

    def _close_connections(self) -> None:
        """Closes this rank's connections, so that a rank that waits for it fails too.

        Gloo notices only the loss of the very peer that it waits for, but closes everything when a wait times out.
        NCCL's watchdog does that job itself.
        """
        if self.device.type == "cpu":
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    self._group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
