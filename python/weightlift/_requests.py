"""The requests that are passed to the native module. `_options` builds them from a caller's keyword options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import _native


class Axis(NamedTuple):
    """The indices that are read along one dimension."""

    start: int
    length: int
    step: int = 1


class SliceRequest(NamedTuple):
    """A part of a tensor."""

    name: str
    axes: Sequence[Axis] = ()
    """One for each leading dimension. The other dimensions are read whole."""
    dtype: str | None = None
    """The type to convert it to."""


class Destination(NamedTuple):
    """A range of the caller's memory on the host, which a read fills."""

    array: Any
    """A flat array of bytes, of torch or numpy."""
    offset: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class ShardRequest:
    """A validated `Shard`."""

    rank: int
    world_size: int
    dims: Sequence[tuple[str, int | None]] = ()
    """Each name or glob, with the dimension along which its tensors are cut."""


@dataclass(frozen=True, slots=True)
class OpenRequest:
    """How to open a source.

    The fields are those of `SourceOptions`. Sizes and times are text, which the native module parses.
    """

    file: str | None
    """The path of one file or index inside the source, which is then opened in place of the usual choice."""
    revision: str | None
    subfolder: str | None
    variant: str | None
    format: str | None
    extras: bool
    shard: ShardRequest | None
    timeout: str | None
    concurrency: int | None
    cache_dir: str | None
    cache_limit: str | None
    shared_cache: str | None
    storage_options: Mapping[str, str] = field(repr=False)
    components: bool = False
    """Whether a pipeline is opened with all its components, which is only for work on whole files."""
    local_files_only: bool = False
    """Whether a remote source is opened from the caches alone, with no request."""
    hub_cache: str | None = None
    """A folder that takes the place of huggingface_hub's cache, if it has the repository."""
    ignores_hub_cache: bool = False


@dataclass(frozen=True, slots=True)
class ReadRequest:
    """What to read from an open checkpoint, and how.

    The fields without a description are those of `LoadOptions`.
    """

    patterns: Sequence[str] | None
    """The names and globs to select."""
    names: Sequence[str] | None
    """The names that a function selected. None of them is taken for a glob."""
    shard: ShardRequest | None
    dtype: str | None
    concurrency: int | None
    memory_limit: str | None
    progress: bool | None
    verify: bool | None
    gds: str | None
    decryption_key: bytes | None = field(repr=False)
    passphrase: bytes | None = field(repr=False)
    slices: Sequence[SliceRequest] | None = None
    """What to read in place of the selection and the shard."""
    default_memory_limit: int | None = None
    """The limit where neither the caller nor the environment sets one."""
    whole_files: Sequence[str] | None = None
    """The files to compare with their hashes, however much of them is read. By default, those that are read whole."""
    shared: bool = False
    """Whether other processes read the same local files now, so that they should be read through the page cache."""
    reporter: _native.Reporter | None = None
    """Collects the statistics and warnings of the load that this read is part of."""


class TensorRequest(NamedTuple):
    """A tensor that is to be saved."""

    name: str
    dtype: str
    shape: Sequence[int]
    memory: Any
    """A flat numpy array of bytes or, with `view`, a torch storage on the host. Or else a function of a buffer, a start
    and an end, which copies that range of the tensor's bytes to the buffer, and returns them as a flat array."""
    view: tuple[int, Sequence[int]] | None = None
    """The offset and the strides of its elements in the storage."""


class WeightsRequest(NamedTuple):
    """The tensors of one safetensors file or, without a name, of as many as they need."""

    name: str | None
    tensors: Sequence[TensorRequest]
    metadata: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class SaveRequest:
    """How to save. The fields without a description are those of `SaveOptions`."""

    max_shard_size: int
    files: Mapping[str, bytes] = field(repr=False)
    overwrite: bool
    timeout: str | None
    concurrency: int | None
    memory_limit: str | None
    progress: bool | None
    storage_options: Mapping[str, str] = field(repr=False)
    is_whole_model: bool = False
    """Whether the config and the tokenizer of a model that is replaced are removed with it."""
