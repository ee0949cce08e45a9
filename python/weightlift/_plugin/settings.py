"""What `--model-loader-extra-config` may hold."""

import difflib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from .. import _options
from .._errors import invalid

FOLDERS = "_folders"
"""The key under which the workers learn the `Origin` of each folder of small files."""

_OPEN_OPTIONS = _options.IntoOptions.__optional_keys__ - {"select", "shard", "decryption_key"}
_PLUGIN_OPTIONS = {"source", "distributed", "strict", "whole_tensors", "pattern", "encryption_keyfile", "compile_cache"}


def parse_extra_config(extra_config: Any) -> dict[str, Any]:
    """Takes the extra config as JSON text, or as an engine has parsed it."""
    try:
        parsed = json.loads(extra_config) if extra_config and isinstance(extra_config, str) else extra_config or {}
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise invalid("--model-loader-extra-config is not a JSON object", 'write it as {"name": value}')
    return parsed


class Origin(NamedTuple):
    """The model and the source that a local folder of small files was made for."""

    model: str
    """As the user gave it: where the config and the tokenizer are."""
    source: str
    """Where the weights are."""
    revision: str | None
    pattern: str | None = None
    version: str | None = None
    """The source's published version when the small files were taken from it. The weights must be of the same."""


@dataclass(frozen=True)
class Settings:
    """The validated extra config."""

    options: dict[str, Any]
    """The options that are passed on to `weightlift.open`."""
    source: str | None
    folders: dict[str, Origin]
    distributed: bool | None
    strict: bool
    whole_tensors: bool
    pattern: str | None
    compile_cache: bool

    @staticmethod
    def read(extra: Any, download_dir: str | None) -> "Settings":
        """Validates the extra config. The engine's `download_dir` is the default for `cache_dir`."""
        extra = parse_extra_config(extra)
        for name in sorted(extra.keys() - _OPEN_OPTIONS - _PLUGIN_OPTIONS - {FOLDERS}):
            known = sorted(_OPEN_OPTIONS | _PLUGIN_OPTIONS)
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(known)}"
            raise invalid(f"--model-loader-extra-config has no option {name!r}", hint)
        options = {name: value for name, value in extra.items() if name in _OPEN_OPTIONS and value is not None}
        for name in options.keys() & {"extras", "progress", "verify"}:
            options[name] = _boolean(extra, name)
        if isinstance(concurrency := options.get("concurrency"), str) and concurrency.strip().isdecimal():
            options["concurrency"] = int(concurrency)
        # As in Run:ai's streamer, 0 means one tensor at a time, and -1 no limit.
        limit = str(options.get("memory_limit")).strip()
        if limit in ("0", "-1"):
            options["memory_limit"] = 1 if limit == "0" else 1 << 62
        if download_dir:
            options.setdefault("cache_dir", download_dir)
        if keyfile := _text(extra, "encryption_keyfile"):
            try:
                options["decryption_key"] = Path(keyfile).read_bytes()
            except OSError as error:
                raise invalid(f"cannot read `encryption_keyfile`: {error}", "give a local file") from None
        source = _text(extra, "source")
        pattern = _text(extra, "pattern")
        distributed = _boolean(extra, "distributed")
        strict = _boolean(extra, "strict") is not False
        folders = {folder: Origin(*origin) for folder, origin in extra.get(FOLDERS, {}).items()}
        whole_tensors = bool(_boolean(extra, "whole_tensors"))
        compile_cache = _boolean(extra, "compile_cache") is not False
        return Settings(options, source, folders, distributed, strict, whole_tensors, pattern, compile_cache)

    def has_shared_cache(self) -> bool:
        return bool(self.options.get("shared_cache", os.environ.get("WEIGHTLIFT_SHARED_CACHE")))

    def source_of(self, path: str) -> tuple[str, dict[str, Any]]:
        """The source and the options for a path that the engine has, which may be a folder of small files."""
        # The first folder is the served model's.
        is_served = path == next(iter(self.folders), path)
        origin = self.folders.get(path)
        source = origin.source if origin else (is_served and self.source) or path
        return source, self.options if is_served else self.for_other_source(source).options

    def for_folder(self, origin: Origin) -> "Settings":
        """The settings for one of `folders`."""
        return self if origin == next(iter(self.folders.values())) else self.for_other_source(origin.source)

    def for_other_source(self, source: str) -> "Settings":
        """The settings for a draft, a tokenizer or an adapter, less the options that choose the served model's files.

        The storage options stay with the served model's store, so that no token goes to another server. A local model
        has no use for them, so they are then meant for the other sources.
        """
        dropped = {"revision", "subfolder", "variant", "format", "extras"}
        served = next(iter(self.folders.values()), None)
        stores = {_options.store_of(each) for each in (served.model, served.source)} - {""} if served else set()
        if stores and _options.store_of(source) not in stores:
            dropped.add("storage_options")
        return replace(self, options={name: value for name, value in self.options.items() if name not in dropped})


def _text(extra: dict[str, Any], name: str) -> str | None:
    if (value := extra.get(name)) is None or isinstance(value, str):
        return value or None
    raise invalid(f"{name} is of type {type(value).__name__}", "give a string")


def _boolean(extra: dict[str, Any], name: str) -> bool | None:
    """Reads a boolean option, which may be written as text or as 0 or 1. Returns None if it is not set."""
    if (value := extra.get(name)) is None:
        return None
    if (text := str(value).strip().lower()) not in ("true", "1", "false", "0"):
        raise invalid(f"{name} is {value!r}", "write true or false")
    return text in ("true", "1")
