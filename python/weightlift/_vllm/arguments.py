"""Gives vLLM a local folder in place of each source, before it looks for the model's config and tokenizer."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .. import _options
from .._plugin.files import Place
from .._plugin.settings import FOLDERS, Origin, Settings, parse_extra_config
from .._plugin.small_files import folder_for
from . import FORMAT, prefetch


def install() -> None:
    """Patches `EngineArgs` if this process has imported it, as only one that builds the engine's config does."""
    if module := sys.modules.get("vllm.engine.arg_utils"):
        for name in ("__post_init__", "create_model_config", "create_engine_config"):
            setattr(module.EngineArgs, name, _after_localising(getattr(module.EngineArgs, name)))


def _after_localising(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method of `EngineArgs` so that `_localise` runs first, if the load format is weightlift's."""

    @functools.wraps(method)
    def wrapper(arguments: Any, *rest: Any, **options: Any) -> Any:
        if str(arguments.load_format).lower() == FORMAT:
            _localise(arguments)
        return method(arguments, *rest, **options)

    return wrapper


def _localise(arguments: Any) -> None:
    """Replaces the sources of the model, the tokenizer and the draft model with local folders, unless done already.

    The origin of each folder is recorded in the extra config, where the workers find it.
    """
    settings = Settings.read(arguments.model_loader_extra_config, arguments.download_dir)
    if arguments.model in settings.folders:
        return
    given = os.fspath(arguments.model)
    folders: dict[str, Origin] = {}
    place = Place(0, arguments.tensor_parallel_size, 0, arguments.pipeline_parallel_size)

    def local_folder(model: str, source: str, revision: str | None, pattern: str | None = None) -> str:
        own = replace(settings, folders=folders).for_other_source(source) if folders else settings
        folder, origin = folder_for(Origin(model, source, revision, pattern), place, own, arguments)
        folders[folder] = origin
        return folder

    arguments.model = local_folder(given, settings.source or given, arguments.revision, settings.pattern)
    if arguments.model != given:
        arguments.model_weights = arguments.model
        arguments.served_model_name = arguments.served_model_name or _options.shown(given)
    if arguments.tokenizer == given:
        arguments.tokenizer = arguments.model
    elif "://" in str(arguments.tokenizer):
        arguments.tokenizer = local_folder(arguments.tokenizer, arguments.tokenizer, arguments.tokenizer_revision)
    if isinstance(draft := arguments.speculative_config, dict):
        if (model := str(draft.get("model"))) == given:
            arguments.speculative_config = {**draft, "model": arguments.model}
        elif "://" in model:
            arguments.speculative_config = {**draft, "model": local_folder(model, model, draft.get("revision"))}
    origins = {folder: list(origin) for folder, origin in folders.items()}
    arguments.model_loader_extra_config = {**parse_extra_config(arguments.model_loader_extra_config), FOLDERS: origins}
    prefetch.begin(arguments.model, settings)
