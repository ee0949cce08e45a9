"""Adapts the two parts of SGLang that read weights with the model's load config, and not through its loader."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_lora, get_parallel, get_spec

from .._errors import make_error
from .._plugin.files import Location, Place, open_model


def install(loader_class: type, locate: Callable[[str, str | None], Location]) -> None:
    if get_lora().enable_lora:
        vars(importlib.import_module("sglang.srt.lora.lora"))["DefaultModelLoader"] = _AdapterLoader
    if get_spec().speculative_algorithm and get_parallel().pp_size > 1:
        _read_draft_embeddings(loader_class, locate)


class _AdapterLoader(DefaultModelLoader):  # type: ignore[misc]
    """Reads an adapter as SGLang does with its default load format."""

    def __init__(self, load_config: Any) -> None:
        if isinstance(load_config.load_format, type):
            load_config = dataclasses.replace(load_config, load_format=LoadFormat.AUTO, model_loader_extra_config={})
        super().__init__(load_config)


def _read_draft_embeddings(loader_class: type, locate: Callable[[str, str | None], Location]) -> None:
    """A draft on the last pipeline stage reads the target's embeddings from its files, as only the first has them."""
    module = vars(importlib.import_module("sglang.srt.speculative.pp_draft_embedding"))
    prepare_files = module["prepare_checkpoint_files"]
    load_tensor = module["load_embedding_tensor"]

    def prepare(path: str, *, revision: str | None, load_config: Any) -> Any:
        if load_config.load_format is loader_class:
            return locate(path, revision), [], True
        return prepare_files(path, revision=revision, load_config=load_config)

    def load(folder: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(folder, Location):
            return load_tensor(folder, *arguments, **options)
        with open_model(folder, Place(0, 1), None).checkpoints[0] as checkpoint:
            if (name := module["_pick_embedding_key"](list(checkpoint.tensors))) is None:
                message = "the checkpoint has no input embeddings for its draft"
                raise make_error("mismatch", message, "check that the weights are whole, or use no pipeline stages")
            return name, checkpoint.load(select=name.__eq__)[name]

    module.update(prepare_checkpoint_files=prepare, load_embedding_tensor=load)
