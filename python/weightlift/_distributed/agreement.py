"""Checks that the ranks have opened the same checkpoint."""

import hashlib
from typing import Any

from .._checkpoint import Checkpoint
from .._errors import make_error
from .._records import Shard


def describe(checkpoint: Checkpoint, tensors: object) -> dict[str, Any]:
    """Summarises this rank's checkpoint for the other ranks. `tensors` must have the same `repr` on all of them."""
    # With `verify=True`, each rank hashes every file that it touches.
    is_default = not checkpoint._request({"select": None}).verify
    return {
        "tensors": hashlib.sha256(repr(tensors).encode()).hexdigest(),
        "source": hashlib.sha256(checkpoint._source.encode(errors="replace")).hexdigest(),
        "versions": checkpoint._native.versions(),
        "hashed": checkpoint._hashed_files(select=None, shard=Shard(0, 1)) if is_default else [],
    }


def check(descriptions: list[dict[str, Any]]) -> None:
    """Raises if the ranks' descriptions show different tensors, or different versions of one source."""
    for rank, description in enumerate(descriptions):
        if description["tensors"] != descriptions[0]["tensors"]:
            message = f"rank {rank} would load other names, shapes, types or cuts than rank 0"
            raise make_error("mismatch", message, "give every rank the same checkpoint, `dims` and `dtype`")
        if any(
            description["source"] == other["source"] and _versions_differ(description, other)
            for other in descriptions[:rank]
        ):
            message = f"rank {rank} found other versions of the files than the ranks before it"
            raise make_error("changed", message, "wait until whatever writes the model has finished", True)


def _versions_differ(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two ranks found different versions of the files. A rank that reads a local copy knows no versions."""
    return bool(one["versions"] and other["versions"] and one["versions"] != other["versions"])
