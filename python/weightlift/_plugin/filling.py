"""Gives a model's `load_weights` its tensors: as placeholders, so that only what it takes is read, or else whole."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from .. import _native, _options
from .._checkpoint import Checkpoint
from .._deferred import recorder
from .._deferred.reads import CollectiveReader
from .._deferred.recorder import Weights
from . import whole_tensors
from .settings import Settings

T = TypeVar("T")

# A single rank skips planning if it has this many tensors or more, and their mean size is at most this many bytes.
_MANY_TENSORS = 1000
_SMALL_MEAN_BYTES = 1 << 20


class ModelPart(NamedTuple):
    """One of the checkpoints that fill a model."""

    checkpoint: Checkpoint
    prefix: str
    is_wanted: Callable[[str], bool]


@dataclass(frozen=True)
class Filler:
    """One rank's part in a load. Every rank of `group` must make the same calls."""

    parts: list[ModelPart]
    settings: Settings
    group: Any
    """The ranks that load together. It has a `world_size`, and a `cpu_group` if that is above one."""
    gpu: int | None
    on_read: Callable[[Checkpoint, int], None]
    """Is told how many bytes were taken from each checkpoint."""

    def should_plan(self, model: Any, has_draft: bool) -> bool:
        """Whether to learn first which slices the model takes, rather than to hand it every tensor as that arrives."""
        if self.settings.whole_tensors:
            return False
        # Quantising on load makes each layer only when its tensors are there, so nothing can be deferred.
        quantises = torch.tensor(int(any(parameter.is_meta for parameter in model.parameters())), device="cpu")
        if self.group.world_size > 1:
            # The ranks must all make the same choice, and a pipeline stage may have no such layer.
            torch.distributed.all_reduce(quantises, group=self.group.cpu_group)
        if quantises:
            return False
        if self.group.world_size > 1 or has_draft:
            return True
        # One rank with no draft takes every byte, so a plan saves only a copy. For small tensors, planning costs more.
        sizes = [info.nbytes for part in self.parts for info in part.checkpoint.tensors.values()]
        return len(sizes) < _MANY_TENSORS or sum(sizes) > len(sizes) * _SMALL_MEAN_BYTES

    def planned(self, load_weights: Callable[[Weights], T]) -> T:
        """Calls `load_weights` with placeholders, and reads what it has taken of them."""
        checkpoints = [part.checkpoint for part in self.parts]
        cpu_group = self.group.cpu_group if self.group.world_size > 1 else None
        reader = CollectiveReader(checkpoints, cpu_group, self.settings.distributed, self.gpu)
        sources = (
            (part.prefix + source.array.name, source)
            for part in self.parts
            for source in reader.sources(part.checkpoint)
            if part.is_wanted(source.array.name)
        )
        try:
            loaded = recorder.load(load_weights, sources, reader)
        finally:
            whole_tensors.release_buffers(self.gpu)
        for checkpoint in checkpoints:
            self.on_read(checkpoint, reader.bytes_taken[checkpoint])
        return loaded

    def whole_tensors(self) -> Weights:
        """Yields every wanted tensor whole, and closes each checkpoint after its last."""
        for part in self.parts:
            with part.checkpoint:
                checkpoint = part.checkpoint._with_defaults(select=part.is_wanted)
            with checkpoint, closing(whole_tensors.stream(checkpoint, self.settings, self.group, self.gpu)) as pairs:
                taken = 0
                for name, tensor in pairs:
                    taken += tensor.nbytes
                    yield part.prefix + name, tensor
                self.on_read(checkpoint, taken)


def prefer_huge_pages(model: Any) -> None:
    """Asks the kernel to back the model's parameters on the host with huge pages.

    Parameters on the host have no pages until they are written, and small pages take longer than the read.
    """
    storages = (each.untyped_storage() for each in model.parameters() if each.device.type == "cpu")
    _native.prefer_huge_pages([(storage.data_ptr(), storage.nbytes()) for storage in storages])


def describe_read(checkpoint: Checkpoint, taken: int) -> str:
    """The line for an engine's log, once it has taken so many bytes of the checkpoint."""
    total = sum(info.nbytes for info in checkpoint.tensors.values())
    amount = f"{taken / 1e9:.2f} of {total / 1e9:.2f} GB"
    source = _options.shown(checkpoint._source)
    return f"weightlift read {amount} from {source}; limited by: {checkpoint.report.limited_by}"
