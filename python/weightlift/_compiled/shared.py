"""Moves entries through the shared cache.

An entry's name is known only once the weights are loaded. So that a machine can fetch it sooner, a small pointer is
published beside it, under a hint: a digest of what is known before the engine has been imported. A pointer that leads
to the wrong entry costs a download, since only an entry's own name gets it used.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _native, _options
from .entry import LAYOUT, BadArchiveError, Entry, Listing

# In seconds: how long a start waits to hear from the shared cache, and for an entry that it has.
_ANSWER_TIMEOUT = 5
_FETCH_TIMEOUT = 60
_PUBLISH_TIMEOUT = 600
_NOTE_NAME = re.compile(r"\w[\w-]*\.json")


@dataclass(frozen=True)
class Pointer:
    entry: Entry
    notes: dict[str, str]
    """Small files that the engine needs before it has any worker, by name."""


class SharedEntries:
    """Its methods raise `weightlift.Error` or `OSError` if a cache fails, and `ValueError` for a foreign unit."""

    def __init__(self, cache: _native.SharedCache) -> None:
        self._cache = cache
        self.url = cache.url()

    @staticmethod
    def open(options: dict[str, Any]) -> "SharedEntries | None":
        """Opens the shared cache that a load with these options would use, if any."""
        request = _options.open_request({"shared_cache": options.get("shared_cache")})
        cache = _native.SharedCache.open(request, _ANSWER_TIMEOUT)
        return SharedEntries(cache) if cache else None

    def fetch(self, entry: Entry) -> bool:
        """Adds the entry to this machine's, and returns whether the shared cache had it."""
        if not self._cache.has_unit(_unit(entry.name), _ANSWER_TIMEOUT):
            return False
        if (packed := self._cache.get_unit(_unit(entry.name), _FETCH_TIMEOUT)) is None:
            return False
        try:
            entry.unpack(packed)
        except BadArchiveError:
            self.remove(entry)
            raise
        return True

    def remove(self, entry: Entry) -> None:
        """Makes way for a sound entry of the same name."""
        self._cache.remove_unit(_unit(entry.name), _ANSWER_TIMEOUT)

    def publish(self, entry: Entry, listing: Listing, description: str) -> bool:
        """Returns false if the entry is there already."""
        if self._cache.has_unit(_unit(entry.name), _PUBLISH_TIMEOUT):
            return False
        return self._cache.put_unit(_unit(entry.name), description, entry.pack(listing), _PUBLISH_TIMEOUT)

    def point(self, hint: str, rank: int, pointer: Pointer, description: str) -> None:
        text = json.dumps({"key": pointer.entry.key, "variant": pointer.entry.variant, "notes": pointer.notes})
        self._cache.put_unit(_unit(f"{hint}/{rank}"), f"pointer to {description}", text.encode(), _PUBLISH_TIMEOUT)

    def follow(self, hint: str, rank: int, root: Path) -> Pointer | None:
        """The pointer for one rank, if there is one. Its entry is to be kept under `root`."""
        if (text := self._cache.get_unit(_unit(f"{hint}/{rank}"), _ANSWER_TIMEOUT)) is None:
            return None
        match json.loads(text):
            case {"key": str(key), "variant": str(variant), "notes": dict(notes)} if all(
                _NOTE_NAME.fullmatch(name) and isinstance(note, str) for name, note in notes.items()
            ):
                return Pointer(Entry(root, key, variant), notes)
        raise ValueError("a pointer in it is not one of weightlift's")


def _unit(name: str) -> str:
    return f"compiled/{LAYOUT}/{name}"
