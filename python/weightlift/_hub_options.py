"""Gives transformers' options for reaching the Hub their meaning for any source."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import json
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import _native, _options
from ._checkpoint import Checkpoint, warn
from ._errors import Error, invalid, make_error
from ._folder import PrivateFolder
from ._options import Source

_LOAD_OPTIONS = _options.Options.__optional_keys__ - {"framework", "shard", "select"}
_HUB_OPTIONS = ("token", "local_files_only", "force_download", "code_revision", "use_safetensors")
_IGNORED = {
    "proxies": "as in huggingface_hub; set HTTPS_PROXY",
    "tqdm_class": "since weightlift draws its own bar; see `progress`",
}
"""The options that have no effect, each with what to know instead."""


@dataclasses.dataclass(frozen=True)
class ModelLocation:
    """A source, with the options that say how to reach it: weightlift's own, and transformers'."""

    source: Source
    options: Mapping[str, Any] = dataclasses.field(repr=False)

    def with_options(self, **options: Any) -> ModelLocation:
        return ModelLocation(self.source, {**self.options, **options})

    def open(self, file: str | None = None) -> Checkpoint:
        """Opens the weights, which may be an adapter's."""
        return Checkpoint(self.source, self._load_options(), file, self._request_fields(), _may_be_adapter=True)

    def small_files(self, checkpoint: Checkpoint | None) -> PrivateFolder:
        """Copies the config, the tokenizer and the like to a new private folder.

        They are those beside the checkpoint's weights or, without one, those in the source's folder.
        """
        # transformers keeps a copy of a model's own code for good, under its folder's name.
        version = repr([_options.shown(self.source), *map(self.options.get, ("revision", "code_revision"))])
        folder = PrivateFolder(uuid.uuid4().hex, f"weightlift_{hashlib.sha256(version.encode()).hexdigest()[:16]}")
        try:
            if checkpoint is None:
                options = self._load_options()
                opening = dataclasses.replace(_options.open_request(options), **self._request_fields())
                reading = _options.read_request({**options, "progress": False}, tuple)
                _native.pull_small_files(_options.source_text(self.source), str(folder.path), opening, reading)
            else:
                checkpoint._pull_small_files(folder.path)
                checkpoint._native.remember()
            self._apply_code_revision(folder.path)
        except BaseException:
            folder.release()
            raise
        return folder

    def for_other_repositories(self) -> dict[str, Any]:
        """The options for what transformers fetches itself, such as code that a config names in another repository."""
        given = {name: self.options.get(name) for name in ("token", "local_files_only", "force_download")}
        given |= {name: self.options.get(name) or None for name in ("cache_dir", "code_revision")}
        return {name: value for name, value in given.items() if value is not None}

    def _load_options(self) -> dict[str, Any]:
        options = {name: value for name, value in self.options.items() if name in _LOAD_OPTIONS}
        if (wanted := self.options.get("use_safetensors")) is not None:
            allowed = ("safetensors", "mistral") if wanted else ("pytorch",)
            options["format"] = options.get("format") or allowed[0]
            if options["format"] not in allowed:
                raise invalid(f"use_safetensors is {wanted}, and format is {options['format']!r}", "give one of them")
        # `token` is the Hub's, so it must not be sent to any other server.
        if _options.is_on_hub(self.source):
            options["storage_options"] = {**self._credentials(), **(options.get("storage_options") or {})}
        elif options.get("revision") == "main":
            # It is transformers' default, which callers pass on whatever the source.
            del options["revision"]
        if self.options.get("local_files_only") or self.options.get("force_download"):
            options["shared_cache"] = ""
        if self.options.get("force_download"):
            options["cache_dir"] = ""
        return options

    def _credentials(self) -> dict[str, Any]:
        token = self.options.get("token")
        if token is True and (token := importlib.import_module("huggingface_hub").get_token()) is None:
            raise make_error("access_denied", "token is True, and none is saved", "set HF_TOKEN or run `hf auth login`")
        if token is not None and not isinstance(token, str | bool):
            raise invalid(f"token is of type {type(token).__name__}", "give a string, True or False")
        return {"anonymous": True} if token is False else {"token": token}

    def _request_fields(self) -> dict[str, Any]:
        """What `OpenRequest` needs beyond the public options."""
        is_offline, is_forced = (bool(self.options.get(name)) for name in ("local_files_only", "force_download"))
        if is_offline and is_forced:
            raise invalid("both local_files_only and force_download are set", "give one of them")
        folder = _options.open_request({"cache_dir": self.options.get("cache_dir")}).cache_dir
        hub_cache = str(Path(folder).expanduser().absolute()) if folder else None
        return {"local_files_only": is_offline, "ignores_hub_cache": is_forced, "hub_cache": hub_cache}

    def _apply_code_revision(self, folder: Path) -> None:
        """Replaces the model's own code in `folder` by that of `code_revision`."""
        revision = self.options.get("code_revision")
        if not revision or not _names_own_code(folder):
            return
        if not _options.is_on_hub(self.source):
            message = f"`code_revision` is given, but the code is in {_options.shown(self.source)}, and not on the Hub"
            raise invalid(message, "leave `code_revision` out")
        try:
            code = self.with_options(revision=revision, code_revision=None).small_files(None)
        except Error as error:
            message = f"cannot fetch the code of `code_revision`: {error.message}"
            raise make_error(error.code, message, error.hint, error.retryable) from None
        for path in folder.rglob("*.py"):
            path.unlink()
        for path in code.path.rglob("*.py"):
            (target := folder / path.relative_to(code.path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        code.release()


def _names_own_code(folder: Path) -> bool:
    """Whether a config names a class in the model's own files. One in another repository is `repo--module.Class`."""
    for path in folder.glob("*config.json"):
        try:
            classes = json.loads(path.read_bytes())["auto_map"]
        except (ValueError, LookupError, TypeError):
            continue
        if any("--" not in str(name) for name in (classes.values() if isinstance(classes, dict) else [classes])):
            return True
    return False


def split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits options into those for a `ModelLocation` and those that are passed on to transformers."""
    if options.get("gguf_file") is not None:
        hint = "give transformers the folder from `weightlift.local_folder`, with its `gguf_file`"
        raise make_error("unsupported", "`gguf_file` asks for a conversion that only transformers makes", hint)
    for name, why in _IGNORED.items():
        if options.get(name):
            warn([("ignored_option", f"`{name}` has no effect, {why}")])
    own = {name: value for name, value in options.items() if name in _LOAD_OPTIONS or name in _HUB_OPTIONS}
    return own, {name: value for name, value in options.items() if name not in own and name not in _IGNORED}
