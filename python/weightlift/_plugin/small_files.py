"""Makes the local folder that an engine is given in place of a source.

The folder has the small files, and a safetensors header with no data after it. Engines read that to learn whether
the head is tied and which layers are quantised, and anything that took it for the weights would fail.
"""

import json
import os
from pathlib import Path
from typing import Any, Protocol

from .. import _native, _options
from .._checkpoint import Checkpoint
from .._compiled.entry import write_atomically
from .._errors import make_error
from .._folder import PrivateFolder, small_files_in_cache
from .files import Files, Place, locate, open_model
from .settings import Origin, Settings

_live_folders: list[PrivateFolder | _native.CacheFolder] = []
"""The folders that were made. They are kept until the process ends, since an engine may read the files again."""


class ConfigOptions(Protocol):
    """The engine's options for finding a model's config, under the names that vLLM gives them."""

    hf_token: Any
    hf_config_path: str | None
    config_format: str


def folder_for(origin: Origin, place: Place, settings: Settings, arguments: ConfigOptions) -> tuple[str, Origin]:
    """Returns what the engine should be given: a folder of small files, or `origin.model` if that will do.
    With it comes the origin, which now has the version of the source that those files are of.

    The source is opened in either case, which finds most faults before an engine starts.
    """
    model, source, revision, pattern, _ = origin
    location = locate(source, settings.options, revision, arguments.hf_token)
    files = open_model(location, place, pattern)
    origin = origin._replace(version=files.published_version() if model == source else None)
    try:
        if model == source and os.path.isdir(model) and not files.is_state and "subfolder" not in settings.options:
            return model, origin
        if model != source and not os.path.isdir(model) and "://" not in model:
            return model, origin
        first = files.checkpoints[0]
        in_cache = small_files_in_cache(first) if model == source else None
        folder = in_cache or _temporary_folder(origin, first, settings, arguments.hf_token)
        _live_folders.append(folder)
        if not any((folder.path / name).exists() for name in ("config.json", "params.json")):
            if not arguments.hf_config_path:
                hint = 'put it beside the weights, or serve a folder that has it, with {"source": ...} as extra config'
                raise make_error("not_found", f"{_options.shown(model)} has no config.json", hint)
        elif _is_mistral(files, folder.path, arguments.config_format):
            with location.with_options(format="mistral").open() as consolidated:
                _write_header(consolidated, folder.path / "consolidated.safetensors")
        elif not files.is_state:
            _write_header(first, folder.path / "model.safetensors")
        return str(folder.path), origin
    finally:
        files.close()


def with_index_of_header(folder: str) -> str:
    """Returns a folder like one from `folder_for`, with an index that names the header's file for every tensor.

    SGLang learns from the index whether a model has a vision tower, and follows it to learn the experts' type.
    """
    header = Path(folder, "model.safetensors")
    linked = PrivateFolder(f"indexed {folder}")
    _live_folders.append(linked)
    _link_small_files(header.parent, linked.path)
    contents = header.read_bytes()
    index = {"weight_map": dict.fromkeys(json.loads(contents[8:]), header.name)}
    write_atomically(linked.path / header.name, contents)
    write_atomically(linked.path / "model.safetensors.index.json", json.dumps(index).encode())
    return str(linked.path)


def _temporary_folder(origin: Origin, weights: Checkpoint, settings: Settings, token: Any) -> PrivateFolder:
    """Makes a private folder with the model's small files, or with links to them if they are local."""
    model, source, revision, *_ = origin
    folder = PrivateFolder(repr((model, source, revision, weights._chosen(), weights._native.versions())))
    if model == source:
        weights._pull_small_files(folder.path)
    elif os.path.isdir(model):
        _link_small_files(Path(model), folder.path)
    else:
        with locate(model, settings.options, revision, token).open() as other:
            other._pull_small_files(folder.path)
    return folder


def _link_small_files(origin: Path, folder: Path) -> None:
    for path in origin.iterdir():
        if path.suffix != ".safetensors" and ".index." not in path.name and not (folder / path.name).is_symlink():
            (folder / path.name).symlink_to(path.absolute())


def _is_mistral(files: Files, folder: Path, config_format: str) -> bool:
    """Whether the model has weights and a config in Mistral's format, and `config_format` allows them."""
    names = (file.name for file in files.checkpoints[0].files)
    has_weights = any(name.startswith("consolidated") and name.endswith(".safetensors") for name in names)
    return has_weights and config_format in ("auto", "mistral") and (folder / "params.json").exists()


def _write_header(checkpoint: Checkpoint, path: Path) -> None:
    """Writes a safetensors header that lists the checkpoint's tensors, with no data after it."""
    header = {}
    end = 0
    for name, info in checkpoint.tensors.items():
        header[name] = {"dtype": info.dtype, "shape": info.shape, "data_offsets": [end, end + info.nbytes]}
        end += info.nbytes
    text = json.dumps(header).encode()
    # The file is replaced atomically, since another process may be reading it.
    write_atomically(path, len(text).to_bytes(8, "little") + text)
