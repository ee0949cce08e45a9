"""Builds transformers' models and tokenizers from any source, and saves them, with no weights on the disk."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import fnmatch
import functools
import inspect
import os
import re
import tempfile
import weakref
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from . import _adapters, _hub_options, _options, _pretrained, _saving
from ._checkpoint import Checkpoint, warn
from ._errors import Error, invalid, listed, make_error
from ._folder import PrivateFolder
from ._hub_options import ModelLocation
from ._options import Source
from ._requests import SliceRequest

__all__ = ["from_pretrained", "save_pretrained", "tokenizer"]

_CONVERSION_TARGETS = (torch.float32, torch.float16, torch.bfloat16)
_NON_TOKENIZER_FILES = {"config.json", "adapter_config.json", "generation_config.json", "SHA256SUMS", "weightlift.json"}
_SAVE_PRETRAINED_OPTIONS = ("is_main_process", "state_dict", "variant", "save_peft_format", "save_original_format")
_MODEL_HINT = "check the config and `model_class`; strict=False leaves these parameters random"
_ADAPTER_HINT = "check the base and `model_class`; give `vocab_size` or `num_labels` if the adapter's differs"


def from_pretrained(
    source: Source,
    model_class: Any = transformers.AutoModelForCausalLM,
    *,
    strict: bool = True,
    base_model: Source | None = None,
    **options: Any,
) -> Any:
    """Loads a model as `model_class.from_pretrained` would, with parameters that share the loader's memory.

    Options that weightlift does not know go to transformers. With `strict`, a parameter that the checkpoint lacks, or
    has in another shape, is a `mismatch`; without, it is left as transformers initialises it.

    A PEFT adapter is applied to the base model that it names, or to the one at the source `base_model`.
    """
    old_spelling = options.pop("torch_dtype", None)
    dtype = options.pop("dtype", None) or old_spelling or "auto"
    own_options, hf_options = _hub_options.split(options)
    trust = {name: hf_options.pop(name) for name in ("trust_remote_code",) if name in hf_options}
    adapter_kwargs = hf_options.pop("adapter_kwargs", None) or {}
    adapter_name = hf_options.pop("adapter_name", None) or "default"
    wants_info = hf_options.pop("output_loading_info", False)
    strict = not hf_options.pop("ignore_mismatched_sizes", False) and strict
    with contextlib.ExitStack() as stack:
        opened, adapter = _adapters.open_model(ModelLocation(source, own_options), adapter_kwargs, base_model, stack)
        location, checkpoint, folder = opened
        if checkpoint._chosen()[0].lower().endswith(".gguf"):
            raise make_error("unsupported", "GGUF files hold no transformers model", "give its safetensors")
        config, model_options = _config(model_class, location, folder, hf_options, trust)
        dtype = _dtype(checkpoint, config, dtype)
        skeleton = _skeleton(model_class, config, dtype, location, trust)
        if model_options.get("generation_config") is None:
            # An Auto class passes on only what the config has left, such as no `eos_token_id`.
            overrides = {} if _is_auto(model_class) else hf_options
            model_options["generation_config"] = _generation_config(folder, overrides)
        hf_options = model_options
        generate = _custom_generate(skeleton, folder) if trust.get("trust_remote_code") else None
        tensors = _load(checkpoint, skeleton, dtype, hf_options)
    if own_options.get("device") is not None and torch.device(own_options["device"]).type != "cpu":
        hf_options.setdefault("device_map", own_options["device"])

    hf_options |= {
        "config": skeleton.config,
        "dtype": dtype,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }
    try:
        model, info = type(skeleton).from_pretrained(None, state_dict=tensors, **hf_options)
    except RuntimeError:
        # Experts with a part missing cannot be fused, and transformers does not say which part.
        _raise_if_mismatched(skeleton, _missing_from_experts(tensors), ())
        raise
    if strict:
        _check_filled(model, info, adapter.replaced_names() if adapter else set())
    model.name_or_path = model.config.name_or_path = _options.shown(location.source)
    if generate is not None:
        model.generate = functools.partial(generate, model=model)
    if adapter is not None:
        info = adapter.apply(model, adapter_name, dtype, hf_options)
        if strict:
            _raise_if_mismatched(model, info["missing_keys"], info["mismatched_keys"], _ADAPTER_HINT)
    return (model, info) if wants_info else model


def tokenizer(source: Source, tokenizer_class: Any = transformers.AutoTokenizer, **options: Any) -> Any:
    """Loads the tokenizer at a source, with or without weights. `tokenizer_class` may be a processor's class too."""
    own_options, hf_options = _hub_options.split(options)
    location = ModelLocation(source, own_options)
    folder = _tokenizer_files(location)
    if not _has_tokenizer(folder):
        raise make_error("not_found", f"{_options.shown(source)} has no tokenizer", "put its files beside the weights")
    hf_options |= location.for_other_repositories()
    if tokenizer_class is transformers.AutoTokenizer and hf_options.get("config") is None:
        hf_options["config"] = _config_that_names_the_repository(source)
    loaded = tokenizer_class.from_pretrained(folder.path, **hf_options)
    loaded.name_or_path = _options.shown(source)
    # Some tokenizers read their files again when they are saved.
    weakref.finalize(loaded, folder.release)
    return loaded


def save_pretrained(model: Any, dest: Source, *, tokenizer: Any = None, **options: Any) -> str | None:
    """Writes what `model.save_pretrained` and `tokenizer.save_pretrained` would, to a folder or a bucket, all at once.

    `tokenizer` may be a processor too. The options are those of `weightlift.save`, and transformers' `state_dict`,
    `variant`, `is_main_process`, `save_peft_format` and `save_original_format`. Returns the source to load the model
    from, or None on a rank that transformers gives nothing to write.
    """
    hf_options = {name: options.pop(name) for name in _SAVE_PRETRAINED_OPTIONS if name in options}
    _options.check_names(options, _options.SaveOptions)
    request = _options.save_request(options)
    dest = _options.destination_text(dest)
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "save_pretrained"):
        message = f"the model is of type {type(model).__name__}, and not one of transformers'"
        raise invalid(message, "unwrap it, or use `weightlift.save`")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise invalid(f"the tokenizer is of type {type(tokenizer).__name__}", "give a loaded tokenizer or processor")
    with tempfile.TemporaryDirectory(prefix="weightlift-") as temporary:
        folder = Path(temporary)
        hf_options["max_shard_size"] = request.max_shard_size
        weights = _pretrained.save_without_weights(model, folder, hf_options)
        if not weights and not any(folder.iterdir()):
            return None
        if tokenizer is not None:
            tokenizer.save_pretrained(temporary)
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    request = dataclasses.replace(request, files={**files, **request.files}, is_whole_model=tokenizer is not None)
    return _saving.write(weights, dest, request)


def _tokenizer_files(location: ModelLocation) -> PrivateFolder:
    """The small files beside the weights or, if there is no single set of those, in the source's folder."""
    try:
        checkpoint = location.open()
    except Error as error:
        if error.code not in ("not_found", "no_weights", "missing_shards", "ambiguous", "lfs_pointer"):
            raise
        with contextlib.suppress(Error):
            if _has_tokenizer(folder := location.small_files(None)) or error.code != "not_found":
                return folder
        raise
    with checkpoint:
        return location.small_files(checkpoint)


def _config_that_names_the_repository(source: Source) -> Any:
    """A config for a repository that transformers knows to name the wrong tokenizer class. Otherwise it is None.

    transformers tells those by their ids on the Hub, which a local folder does not show.
    """
    found = _options.is_on_hub(source) and re.match(
        r"(?:hf://|https?://[^/]+/)?([^/]+/[^/@:]+)", _options.shown(source)
    )
    patterns = getattr(transformers.models.auto.tokenization_auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND", ())
    if found and any(fnmatch.fnmatch(found[1].lower(), pattern) for pattern in patterns):
        return transformers.PretrainedConfig(name_or_path=found[1])
    return None


def _has_tokenizer(folder: PrivateFolder) -> bool:
    """Given only a config, transformers would make a tokenizer with no vocabulary."""
    return bool({path.name for path in folder.path.glob("[!.]*")} - _NON_TOKENIZER_FILES)


def _is_auto(model_class: Any) -> bool:
    return not issubclass(model_class, transformers.PreTrainedModel)


def _config(
    model_class: Any, location: ModelLocation, folder: Path, options: dict[str, Any], trust: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Returns the model's config, and the options that the config did not consume."""
    options = dict(options)
    given = options.pop("config", None)
    if isinstance(given, transformers.PretrainedConfig):
        # Building a model changes its config.
        return copy.deepcopy(given), options
    if given is None and not (folder / "config.json").exists():
        message = f"{_options.shown(location.source)} has no config.json"
        raise make_error("not_found", message, "put the model's config beside its weights, or pass `config`")
    # transformers merges this with the checkpoint's own, which it must not replace.
    overrides = {name: value for name, value in options.items() if name != "quantization_config"}
    # A model's class may take only a part of the config, as CLIP's text model does, or be unknown to AutoConfig.
    config_class = None if _is_auto(model_class) else model_class.config_class
    read = (
        config_class.from_pretrained
        if config_class
        else functools.partial(transformers.AutoConfig.from_pretrained, **trust)
    )
    config, rest = read(
        os.fspath(given or folder), return_unused_kwargs=True, **location.for_other_repositories(), **overrides
    )
    # The config takes in some options that `from_pretrained` needs too.
    consumed = {name for name in overrides if name not in rest and hasattr(config, name)}
    return config, {name: value for name, value in options.items() if name not in consumed}


def _skeleton(model_class: Any, config: Any, dtype: torch.dtype, location: ModelLocation, trust: dict[str, Any]) -> Any:
    """Builds the model on the meta device."""
    is_auto = _is_auto(model_class)
    reference = (getattr(config, "auto_map", None) or {}).get(model_class.__name__, "")
    if is_auto and "--" in reference and trust.get("trust_remote_code"):
        # The class is in another repository, for which `from_config` takes none of the Hub's options.
        fetch = transformers.dynamic_module_utils.get_class_from_dynamic_module
        found = fetch(reference, config.name_or_path, **location.for_other_repositories())
        found.register_for_auto_class(model_class)
        model_class = transformers.models.auto.auto_factory.add_generation_mixin_to_remote_model(found)
        is_auto = False
    # Some constructors draw random numbers even there, which would change the parameters that a seeded load lacks.
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        if is_auto:
            return model_class.from_config(config, dtype=dtype, **trust)
        return model_class._from_config(config, dtype=dtype)


def _generation_config(folder: Path, options: dict[str, Any]) -> Any:
    """The model's settings for `generate`, with those that `options` replace."""
    default = transformers.GenerationConfig()
    overrides = {name: value for name, value in options.items() if hasattr(default, name)}
    if (folder / "generation_config.json").exists():
        return default.from_pretrained(folder, **overrides)
    if (folder / "config.json").exists():
        return default.from_pretrained(folder, "config.json", _from_model_config=True, **overrides)
    return default


def _custom_generate(skeleton: Any, folder: Path) -> Any:
    """The function that the model brings to replace `generate`, if any. Loading it runs the model's own code."""
    if skeleton.can_generate() and (folder / "custom_generate/generate.py").exists():
        return skeleton.load_custom_generate(os.fspath(folder), trust_remote_code=True)
    return None


def _dtype(checkpoint: Checkpoint, config: Any, given: Any) -> torch.dtype:
    """Resolves the `dtype` option. `auto` is the config's type, or else that of the checkpoint's first float tensor."""
    if given == "auto":
        infos = list(checkpoint.tensors.values())
        # safetensors' own reader lists a file's tensors by name.
        if checkpoint._chosen()[0].lower().endswith(".safetensors"):
            infos.sort(key=lambda info: (info.file, info.name))
        floats = (info.dtype for info in infos if info.dtype in ("F16", "BF16", "F32", "F64"))
        given = getattr(config, "dtype", None) or next(floats, "F32")
    if isinstance(given, torch.dtype):
        return given
    if str(given) in ("F64", "float64"):
        return torch.float64
    if isinstance(given, dict):
        raise invalid("dtype is a dict", "give one type for the whole model")
    return {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[str(_options.dtype_name(given))]


def _load(
    checkpoint: Checkpoint, skeleton: Any, dtype: torch.dtype, options: dict[str, Any]
) -> dict[str, _ReadOnceSlice]:
    """Loads the tensors, converting them to `dtype` on the way, except those that the model keeps in another type."""
    kept = [*(getattr(skeleton, f"_keep_in_fp32_modules{end}", None) or () for end in ("", "_strict"))]
    # The tensors to leave unconverted are matched by shape, since the checkpoint's names may differ from the model's.
    unconverted_shapes = {
        tuple(tensor.shape)
        for name, tensor in skeleton.state_dict().items()
        if tensor.dtype != dtype or any(part in name for parts in kept for part in parts)
    }
    # A quantizer may choose another type.
    quantizations = (getattr(skeleton.config, "quantization_config", None), options.get("quantization_config"))
    converts = dtype in _CONVERSION_TARGETS and all(each is None for each in quantizations)
    wanted = _options.dtype_name(dtype) if converts else None
    infos = checkpoint.tensors.values()
    tensors = checkpoint._load(
        {}, [SliceRequest(info.name, dtype=None if info.shape in unconverted_shapes else wanted) for info in infos]
    )
    return {name: _ReadOnceSlice(tensor, checkpoint.tensors[name].dtype) for name, tensor in tensors.items()}


class _ReadOnceSlice:
    """Imitates a slice of a safetensors file, and drops its reference to the tensor once that has been indexed.

    A tensor that transformers copies, such as an expert that it fuses, is thus freed during the load.
    """

    def __init__(self, tensor: torch.Tensor, stored: str) -> None:
        self._held = [tensor]
        self._stored = stored
        self.dtype = tensor.dtype
        self.shape = tensor.shape

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._held.pop()[index]

    def get_dtype(self) -> str:
        return self._stored

    def get_shape(self) -> list[int]:
        return list(self.shape)


def _missing_from_experts(names: Collection[str]) -> set[str]:
    """The names of the tensors that one expert lacks and another expert of the same layer has."""
    layers: dict[str, tuple[set[str], set[str]]] = {}
    for found in filter(None, (re.fullmatch(r"(.*\.experts\.)(\d+)(\..*)", name) for name in names)):
        numbers, parts = layers.setdefault(found[1], (set(), set()))
        numbers.add(found[2])
        parts.add(found[3])
    expected = {layer + n + part for layer, (numbers, parts) in layers.items() for n in numbers for part in parts}
    return expected.difference(names)


def _check_filled(model: Any, info: dict[str, Any], replaced: set[str]) -> None:
    """Raises unless the load has filled every parameter that matters. An adapter will fill those in `replaced`."""
    missing = set(info["missing_keys"]) - replaced
    optional = _optional_parameters(model, missing)
    _raise_if_mismatched(model, missing - optional, [row for row in info["mismatched_keys"] if row[0] not in replaced])
    if optional:
        names = ", ".join(sorted(optional))
        warn([("absent_parameters", f"the checkpoint lacks {names}, so those are random, as in transformers")])


def _optional_parameters(model: Any, missing: set[str]) -> set[str]:
    """The `missing` parameters that checkpoints usually lack, and that the model's main output does not use."""
    # Speech models put this in place of the frames that they mask, which they do only in training.
    optional = {name for name in missing if name.rpartition(".")[2] == "masked_spec_embed"}
    # An encoder is saved without its pooler by the heads that need none. Under a head that does, it is not optional.
    if model.base_model is model and "add_pooling_layer" in inspect.signature(type(model).__init__).parameters:
        pooler = {name for name in model.state_dict() if name.startswith("pooler.")}
        optional |= pooler if pooler <= missing else set()
    return optional


def _raise_if_mismatched(
    model: Any, missing: Iterable[str], misshapen: Iterable[tuple[str, Any, Any]], hint: str = _MODEL_HINT
) -> None:
    """Raises a `mismatch` if any parameter is missing or has the wrong shape."""
    problems = [f"{name!r} is not in the checkpoint" for name in sorted(missing)]
    for name, stored, wanted in sorted(misshapen):
        problems.append(f"{name!r} is {list(stored)} in the checkpoint, and {list(wanted)} in the model")
    if problems:
        raise make_error("mismatch", listed(f"the checkpoint does not match {type(model).__name__}", problems), hint)
