"""Loads one checkpoint on all the ranks of a torch.distributed job, which together read each byte once."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

from ._checkpoint import Checkpoint
from ._distributed.exchange import exchange
from ._options import DistributedOptions, Source, check_names
from ._records import Shard

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["load", "stream"]


def stream(
    source: Source,
    dims: Mapping[str, int | None] | None = None,
    group: Any = None,
    device: Any = "cpu",
    **options: Unpack[DistributedOptions],
) -> Generator[tuple[str, Any], None, None]:
    """Yields each name, in file order, with this rank's part of its tensor on `device`. `dims` is as in `Shard`.

    Every rank of `group` must call it with the same `dims` and `dtype`, and take all that it yields or close it. Each
    may have a `select` of its own. If one fails, the others raise `peer_failed`.
    """

    def open_for(rank: int, world_size: int) -> Checkpoint:
        check_names(options, DistributedOptions)
        return Checkpoint(source, {**options, "device": device, "shard": Shard(rank, world_size, dims or {})})

    return exchange(open_for, group, device)


def load(
    source: Source,
    dims: Mapping[str, int | None] | None = None,
    group: Any = None,
    device: Any = "cpu",
    **options: Unpack[DistributedOptions],
) -> dict[str, Any]:
    """Returns all that `stream` yields, as a dict."""
    return dict(stream(source, dims, group, device, **options))
