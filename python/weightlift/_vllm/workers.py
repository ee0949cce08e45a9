"""Gives a worker on another node its own folders of small files.

Ray sends its workers the head's config, which names folders that only the head has.
"""

import functools
import os
import sys
from typing import Any

from .._plugin.files import Place
from .._plugin.settings import FOLDERS, Settings
from .._plugin.small_files import folder_for
from .._serve import reports
from . import FORMAT

_PATH_ATTRIBUTES = ("model", "tokenizer", "model_weights", "_name_or_path")


def install() -> None:
    """Patches the workers' constructor, once, to call `_localise` first and to follow the start.

    vLLM loads its plugins in a worker's process just before it makes the worker, and perhaps earlier too.
    """
    module = sys.modules.get("vllm.v1.worker.worker_base")
    if not module or getattr(original := module.WorkerBase.__init__, "localises", False):
        return

    @functools.wraps(original)
    def localising(worker: Any, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        load = vllm_config.load_config
        if uses_plugin := str(load.load_format).lower() == FORMAT:
            _localise(vllm_config)
        original(worker, vllm_config, *arguments, **options)
        if uses_plugin or reports.has_manager():
            from . import startup

            settings = Settings.read(load.model_loader_extra_config, load.download_dir) if uses_plugin else None
            startup.follow(worker, vllm_config, settings)

    localising.localises = True  # type: ignore[attr-defined]
    module.WorkerBase.__init__ = localising


def _localise(config: Any) -> None:
    """Makes each folder of small files that this node lacks, and points the config's paths at it."""
    load = config.load_config
    parallel = config.parallel_config
    draft = config.speculative_config
    settings = Settings.read(load.model_loader_extra_config, load.download_dir)
    place = Place(0, parallel.tensor_parallel_size, 0, parallel.pipeline_parallel_size)
    local = {folder: folder for folder in settings.folders}
    for folder, origin in settings.folders.items():
        if not os.path.isdir(folder):
            local[folder], _ = folder_for(origin, place, settings.for_folder(origin), config.model_config)
    models = [config.model_config, *(getattr(draft, f"{role}_model_config", None) for role in ("draft", "target"))]
    for holder in filter(None, [draft, *models, *(getattr(model, "hf_config", None) for model in models)]):
        for name in _PATH_ATTRIBUTES:
            if isinstance(path := getattr(holder, name, None), str) and local.get(path, path) != path:
                setattr(holder, name, local[path])
    folders = {local[folder]: list(origin) for folder, origin in settings.folders.items()}
    load.model_loader_extra_config = {**(load.model_loader_extra_config or {}), FOLDERS: folders}
