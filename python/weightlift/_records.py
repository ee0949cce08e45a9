"""The plain data classes of the public interface."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor as its file's header describes it. `dtype` is the format's name for it, such as `BF16`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    file: str


@dataclass(frozen=True, slots=True)
class FileInfo:
    """A file that was considered, and why it was chosen or skipped."""

    name: str
    size: int
    chosen: bool
    reason: str


@dataclass(frozen=True, slots=True)
class Report:
    """The statistics of one load, together with those of opening its checkpoint."""

    phases: dict[str, float]
    """Seconds spent on `resolve`, `headers` and `read`."""
    tensors: int
    bytes: int
    """The size of the tensors handed out."""
    bytes_read: int
    """What was read from the source, headers and repeats included."""
    bytes_cached: int
    """What was read from the node cache instead."""
    bytes_from_shared: int
    """What was read from the shared cache instead."""
    bytes_to_shared: int
    """What was added to the shared cache."""
    bytes_gds: int
    """Those of the bytes read that went to a GPU by GPUDirect Storage."""
    requests: int
    retries: int
    hedges: int
    cache_hits: int
    verified: bool
    """Whether the load has ended, and every tensor has matched a hash, now or in an earlier load."""
    limited_by: str | None
    """What most likely held the load back, such as `network`, once it has begun."""


class IncompatibleKeys(NamedTuple):
    """The names that only one side of a `load_into` has, as torch's `load_state_dict` returns them."""

    missing_keys: list[str]
    """In the target, and neither in the checkpoint nor tied to a tensor that was loaded."""
    unexpected_keys: list[str]
    """In the checkpoint, and not in the target."""


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank of a job that is spread over several. Ranks count from zero."""

    rank: int
    world_size: int
    dims: Mapping[str, int | None] = field(default_factory=dict, hash=False)
    """For each name or glob, the dimension along which its tensors are cut, as `torch.tensor_split` cuts them.

    Other tensors come whole, as do those given `None`. Where several patterns match, the longest decides.
    """
