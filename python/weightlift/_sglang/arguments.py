"""Gives SGLang a local folder in place of each source, and carries the loader's options to the ranks."""

import functools
import json
import os
import sys
from dataclasses import dataclass, replace
from typing import Any

from .. import _options
from .._errors import make_error
from .._plugin.files import Place
from .._plugin.settings import FOLDERS, Origin, Settings, parse_extra_config
from .._plugin.small_files import folder_for, with_index_of_header
from . import FORMAT

_LOAD_CONFIG_MODULE = "sglang.srt.configs.load_config"


@dataclass
class _ConfigOptions:
    """SGLang has no arguments for these, so they are the same for every model."""

    hf_token: Any = None
    hf_config_path: str | None = None
    config_format: str = "hf"


def install() -> None:
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    # This is the step that would send a bucket's URL to Run:ai's streamer.
    register_resolution_hook("handle_model_source_paths")(_localise_first)
    if _LOAD_CONFIG_MODULE in sys.modules:
        _accept_format()


def accept_name(name: str) -> None:
    """Lets a model be served under a name with a colon, which SGLang handles but allows only for a bucket's URL."""
    from sglang.srt.arg_groups import validation_hook

    is_allowed = validation_hook.is_runai_obj_uri
    validation_hook.is_runai_obj_uri = lambda other: other == name or is_allowed(other)


@functools.cache
def _accept_format() -> None:
    """Makes `LoadConfig` take the format's name. SGLang has no registry of loaders, but takes a class as a format."""
    from sglang.srt.configs.load_config import LoadConfig

    original = LoadConfig.__post_init__

    @functools.wraps(original)
    def post_init(config: Any) -> None:
        if isinstance(config.load_format, str) and config.load_format.lower() == FORMAT:
            from .loader import WeightliftLoader

            config.load_format = WeightliftLoader
        original(config)
        # A model and its draft may have different loaders, and SGLang's own refuse options that they do not know.
        if isinstance(extra := config.model_loader_extra_config, dict) and FORMAT in extra:
            config.model_loader_extra_config = {name: value for name, value in extra.items() if name != FORMAT}

    LoadConfig.__post_init__ = post_init


def _localise_first(server_args: Any, previous: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    arguments = resolving_view(server_args)
    is_model_ours = str(arguments.load_format).lower() == FORMAT
    is_draft_ours = str(arguments.speculative_draft_load_format or arguments.load_format).lower() == FORMAT
    if is_model_ours or is_draft_ours:
        _refuse_unsupported(arguments)
        _accept_format()
        declare_resolution(server_args, FORMAT, **_localised(arguments, is_model_ours, is_draft_ours))
    previous(server_args)


def _refuse_unsupported(arguments: Any) -> None:
    if arguments.model_checksum is not None:
        message = "--model-checksum needs the model's files on a disk, and weightlift keeps none there"
        raise make_error("unsupported", message, "leave it out; weightlift checks the hashes that the source has")
    if arguments.weight_cache_mode != "off":
        message = "SGLang's weight cache cannot be filled by weightlift"
        raise make_error("unsupported", message, "leave out --weight-cache-mode, or use SGLang's default load format")


def _localised(arguments: Any, is_model_ours: bool, is_draft_ours: bool) -> dict[str, Any]:
    """The arguments to replace: a folder for each source, and an extra config that has the origin of each folder."""
    extra = parse_extra_config(arguments.model_loader_extra_config)
    own, others = (extra, {}) if is_model_ours else ({}, extra)
    settings = Settings.read(own, arguments.download_dir)
    place = Place(0, arguments.tp_size, 0, arguments.pp_size)
    given = arguments.model_path
    folders: dict[str, Origin] = {}
    changed: dict[str, Any] = {}

    def local_folder(origin: Origin, settings: Settings) -> str:
        folder, origin = folder_for(origin, place, settings, _ConfigOptions())
        # Files that were saved for each rank get no header. The loader refuses them.
        if folder != origin.model and os.path.exists(os.path.join(folder, "model.safetensors")):
            folder = with_index_of_header(folder)
        folders[folder] = origin
        return folder

    def other_folder(source: str, revision: str | None) -> str:
        own = replace(settings, folders=folders).for_other_source(source)
        return local_folder(Origin(source, source, revision), own)

    if is_model_ours:
        changed["model_path"] = local_folder(Origin(given, settings.source or given, arguments.revision), settings)
        if changed["model_path"] != given and not arguments.served_model_name:
            changed["served_model_name"] = _options.shown(given)
            accept_name(changed["served_model_name"])
        if (tokenizer := arguments.tokenizer_path) == given:
            changed["tokenizer_path"] = changed["model_path"]
        elif "://" in str(tokenizer):
            changed["tokenizer_path"] = other_folder(tokenizer, None)
    if is_draft_ours and (draft := arguments.speculative_draft_model_path):
        is_same = is_model_ours and draft == given
        folder = changed["model_path"] if is_same else other_folder(draft, arguments.speculative_draft_model_revision)
        changed["speculative_draft_model_path"] = folder
    changed["model_loader_extra_config"] = json.dumps({**others, FORMAT: {**own, FOLDERS: folders}}, default=str)
    return changed
