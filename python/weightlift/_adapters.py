"""Finds a PEFT adapter and its base model, and applies the one to the other as transformers does."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from . import _hub_options, _options
from ._checkpoint import Checkpoint
from ._errors import Error, invalid, make_error
from ._hub_options import ModelLocation
from ._options import Source
from ._peft_names import PREFIX

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class OpenedModel(NamedTuple):
    """Open weights, and a folder with the small files that lie beside them."""

    location: ModelLocation
    checkpoint: Checkpoint
    folder: Path


class Adapter(NamedTuple):
    config: Any
    tensors: dict[str, Any]

    def replaced_names(self) -> set[str]:
        """Its tensors' names as the base model would have them. It may bring whole layers, such as a new head."""
        return {name.removeprefix(PREFIX).replace(".base_layer.", ".") for name in self.tensors}

    def apply(self, model: Any, name: str, dtype: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Adds it to the model, and returns transformers' loading info. `options` are those of `from_pretrained`."""
        quantizer = getattr(model, "hf_quantizer", None)
        conversions = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping
        # PEFT saves DoRA's magnitudes without the `.weight` that they have in a model. transformers would skip them.
        tensors = {key + ".weight" * key.endswith(".lora_magnitude_vector"): it for key, it in self.tensors.items()}
        info = model.load_adapter(
            adapter_name=name,
            peft_config=self.config,
            adapter_state_dict=tensors,
            # The rest is what transformers carries over from the base model's load.
            dtype=dtype,
            dtype_plan=model._get_dtype_plan(dtype),
            hf_quantizer=quantizer,
            weight_mapping=conversions(model, options.get("key_mapping"), quantizer),
            disk_offload_folder=options.get("offload_folder"),
            ignore_mismatched_sizes=True,
        )
        # AdaLoRA takes this from its config, and does not save it.
        info.missing_keys = {key for key in info.missing_keys if not key.endswith(f".ranknum.{name}")}
        return dict(info.to_dict())


def open_model(
    location: ModelLocation, adapter_kwargs: Mapping[str, Any], base_model: Source | None, stack: ExitStack
) -> tuple[OpenedModel, Adapter | None]:
    """Opens the model at `location`. If that is an adapter, it is read, and its base is opened in its place.

    `adapter_kwargs` are options for the adapter alone. What is opened stays so until `stack` closes.
    """
    own_options, unknown = _hub_options.split(adapter_kwargs)
    if unknown:
        raise invalid(f"adapter_kwargs has {min(unknown)!r}", "give options such as `revision` and `subfolder`")
    found = _with_small_files(*_open_either(location.with_options(**own_options)), stack)
    adapter = _read_adapter(found)
    if adapter is None:
        if own_options or base_model is not None:
            option = "adapter_kwargs" if own_options else "base_model"
            message = f"`{option}` is given, but {_options.shown(location.source)} has no adapter that PEFT can load"
            raise invalid(message, f"leave `{option}` out, or check the source, and that peft is installed")
        return found, None

    named = adapter.config.base_model_name_or_path
    # transformers takes the model beside an adapter in a folder, but on the Hub the one that the adapter names.
    if base_model is None and not _is_adapter(found.checkpoint) and not (named and _options.is_on_hub(location.source)):
        return (_with_small_files(location, location.open(), stack) if own_options else found), adapter
    base = _locate_base(location, own_options, base_model, named)
    try:
        return _with_small_files(base, base.open(), stack), adapter
    except Error as error:
        message = f"cannot open the base model of {_options.shown(location.source)}: {error.message}"
        hint = error.hint if base_model is not None else f"{error.hint}; or give the base's source as `base_model`"
        raise make_error(error.code, message, hint, error.retryable) from None


def _is_adapter(checkpoint: Checkpoint) -> bool:
    return checkpoint._chosen()[0] in _WEIGHTS


def _open_either(location: ModelLocation) -> tuple[ModelLocation, Checkpoint]:
    """Opens a model, or an adapter. The options that choose among a model's files are then meant for its base."""
    try:
        return location, location.open()
    except Error as error:
        for_base = ["variant", "format", "use_safetensors"] + ["revision"] * (not _options.is_on_hub(location.source))
        is_given = any(location.options.get(name) is not None for name in for_base)
        if not is_given or error.code not in ("no_weights", "invalid_argument"):
            raise
        plain = location.with_options(**dict.fromkeys(for_base))
        try:
            checkpoint = plain.open()
        except Error:
            raise error from None
        if not _is_adapter(checkpoint):
            checkpoint.close()
            raise
        return plain, checkpoint


def _with_small_files(location: ModelLocation, checkpoint: Checkpoint, stack: ExitStack) -> OpenedModel:
    folder = location.small_files(stack.enter_context(checkpoint))
    stack.callback(folder.release)
    return OpenedModel(location, checkpoint, folder.path)


def _read_adapter(model: OpenedModel) -> Adapter | None:
    """Reads the adapter that was opened, or that lies beside the model that was. Without peft, the latter is none."""
    location, checkpoint, folder = model
    shown = _options.shown(location.source)
    has_config = (folder / "adapter_config.json").exists()
    has_peft = importlib.util.find_spec("peft") is not None
    if _is_adapter(checkpoint):
        if not has_config:
            raise make_error("not_found", f"{shown} has no adapter_config.json", "put it beside the adapter's weights")
        if not has_peft:
            raise make_error("unsupported", f"{shown} is an adapter, and peft is not installed", "pip install peft")
        tensors = checkpoint.load()
    else:
        present = {file.name for file in checkpoint.files}
        names = [name for name in _WEIGHTS if name in present]
        if not (has_config and has_peft and names):
            return None
        with location.with_options(variant=None, format=None, use_safetensors=None).open(names[0]) as beside:
            tensors = beside.load()
    config = importlib.import_module("peft").PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        hint = "load its base, and give `peft.PeftModel.from_pretrained` the adapter's `weightlift.local_folder`"
        raise make_error("unsupported", f"{shown} holds a learned prompt, which transformers cannot apply", hint)
    return Adapter(config, tensors)


def _locate_base(
    adapter: ModelLocation, own_options: Mapping[str, Any], given: Source | None, named: object
) -> ModelLocation:
    """Where the base model is: at the source that the caller has `given`, or that the adapter's config has `named`."""
    shown = _options.shown(adapter.source)
    hint = "give the base model's source as `base_model`"
    if given is not None:
        source = given
    elif not isinstance(named, str) or not named.strip():
        raise invalid(f"the adapter in {shown} names no base model", hint)
    elif _options.store_of(source := named) not in ("hub", "", _options.store_of(adapter.source)):
        # A downloaded file must not choose a server for this machine to call, or a bucket for its credentials.
        raise invalid(f"the adapter in {shown} names a base in another store, {_options.shown(named)!r}", hint)
    options = dict(adapter.options)
    if "subfolder" not in own_options:
        options.pop("subfolder", None)
    if not _options.is_on_hub(source) or (given is not None and "revision" not in own_options):
        options.pop("revision", None)
    if _options.store_of(source) != _options.store_of(adapter.source):
        options.pop("storage_options", None)
    return ModelLocation(source, options)
