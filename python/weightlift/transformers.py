"""Builds transformers' models and tokenizers from any source, and saves them, with no weights on the disk."""

from __future__ import annotations

import dataclasses
import os
import re
import tempfile
import uuid
import weakref
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from . import _options, _pretrained, _saving
from ._checkpoint import Checkpoint
from ._errors import invalid, listed, make_error
from ._folder import PrivateFolder
from ._options import Source
from ._requests import SliceRequest

__all__ = ["from_pretrained", "save_pretrained", "tokenizer"]

_CONVERSION_TARGETS = (torch.float32, torch.float16, torch.bfloat16)
_NON_TOKENIZER_FILES = {"config.json", "generation_config.json", "SHA256SUMS", "weightlift.json"}
_SAVE_PRETRAINED_OPTIONS = ("is_main_process", "state_dict", "variant", "save_peft_format", "save_original_format")


def from_pretrained(
    source: Source, model_class: Any = transformers.AutoModelForCausalLM, *, strict: bool = True, **options: Any
) -> Any:
    """Loads a model as `model_class.from_pretrained` would, with parameters that share the loader's memory.

    Options that weightlift does not know go to transformers. With `strict`, a parameter that the checkpoint lacks, or
    has in another shape, is a `mismatch`; without, it is left as transformers initialises it.
    """
    old_spelling = options.pop("torch_dtype", None)
    dtype = options.pop("dtype", None) or old_spelling or "auto"
    load_options, hf_options = _split_options(source, options)
    trust = {name: hf_options.pop(name) for name in ("trust_remote_code",) if name in hf_options}
    with Checkpoint(source, load_options) as checkpoint:
        folder = _small_files(checkpoint)
        try:
            if checkpoint._chosen()[0].endswith(".gguf"):
                raise make_error("unsupported", "GGUF files hold no transformers model", "give its safetensors")
            config, hf_options = _config(source, folder, hf_options, trust)
            dtype = _dtype(checkpoint, config, dtype)
            with torch.device("meta"):
                is_auto = not issubclass(model_class, transformers.PreTrainedModel)
                build = model_class.from_config if is_auto else model_class._from_config
                skeleton = build(config, dtype=dtype, **(trust if is_auto else {}))
            hf_options.setdefault("generation_config", _generation_config(folder))
        finally:
            folder.release()
        tensors = _load(checkpoint, skeleton, dtype)
    if load_options.get("device") is not None and torch.device(load_options["device"]).type != "cpu":
        hf_options.setdefault("device_map", load_options["device"])

    wants_info = hf_options.pop("output_loading_info", False)
    strict = strict and not hf_options.pop("ignore_mismatched_sizes", False)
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
        _raise_if_mismatched(skeleton, info["missing_keys"], info["mismatched_keys"])
    model.name_or_path = model.config.name_or_path = _options.shown(source)
    return (model, info) if wants_info else model


def tokenizer(source: Source, tokenizer_class: Any = transformers.AutoTokenizer, **options: Any) -> Any:
    """Loads the tokenizer beside a model's weights. `tokenizer_class` may be a processor's class too."""
    load_options, hf_options = _split_options(source, options)
    with Checkpoint(source, load_options) as checkpoint:
        folder = _small_files(checkpoint)
    # Given only a config, transformers makes a tokenizer with no vocabulary.
    if not {path.name for path in folder.path.glob("[!.]*")} - _NON_TOKENIZER_FILES:
        raise make_error("not_found", f"{_options.shown(source)} has no tokenizer", "put its files beside the weights")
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


def _split_options(source: Source, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits the options into those for weightlift and those for transformers."""
    known = _options.Options.__optional_keys__ - {"framework", "shard", "select"}
    load_options = {name: value for name, value in options.items() if name in known}
    hf_options = {name: value for name, value in options.items() if name not in known}
    # `token` is the Hub's, so it must not be sent to any other server.
    if isinstance(token := hf_options.pop("token", None), str) and _options.is_on_hub(source):
        load_options["storage_options"] = {"token": token, **(load_options.get("storage_options") or {})}
    return load_options, hf_options


def _small_files(checkpoint: Checkpoint) -> PrivateFolder:
    """Copies the config, the tokenizer and the like to a new private folder."""
    folder = PrivateFolder(uuid.uuid4().hex)
    checkpoint._pull_small_files(folder.path)
    return folder


def _config(source: Source, folder: PrivateFolder, options: dict[str, Any], trust: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the model's config, and the options that the config did not consume."""
    given = options.pop("config", None)
    if isinstance(given, transformers.PretrainedConfig):
        return given, options
    if given is None and not (folder.path / "config.json").exists():
        message = f"{_options.shown(source)} has no config.json"
        raise make_error("not_found", message, "put the model's config beside its weights, or pass `config`")
    path = os.fspath(given or folder.path)
    config, rest = transformers.AutoConfig.from_pretrained(path, return_unused_kwargs=True, **trust, **options)
    # The config takes in some options that `from_pretrained` needs too.
    kept = {name: value for name, value in options.items() if name in rest or not hasattr(config, name)}
    return config, kept


def _generation_config(folder: PrivateFolder) -> Any:
    if (folder.path / "generation_config.json").exists():
        return transformers.GenerationConfig.from_pretrained(folder.path)
    if (folder.path / "config.json").exists():
        return transformers.GenerationConfig.from_pretrained(folder.path, "config.json", _from_model_config=True)
    return transformers.GenerationConfig()


def _dtype(checkpoint: Checkpoint, config: Any, given: Any) -> torch.dtype:
    """Resolves the `dtype` option. `auto` is the config's type, or else that of the checkpoint's first float tensor."""
    if given == "auto":
        floats = (info.dtype for info in checkpoint.tensors.values() if info.dtype in ("F16", "BF16", "F32", "F64"))
        given = getattr(config, "dtype", None) or next(floats, "F32")
    if isinstance(given, torch.dtype):
        return given
    if str(given) in ("F64", "float64"):
        return torch.float64
    if isinstance(given, dict):
        raise invalid("dtype is a dict", "give one type for the whole model")
    return {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[str(_options.dtype_name(given))]


def _load(checkpoint: Checkpoint, skeleton: Any, dtype: torch.dtype) -> dict[str, _ReadOnceSlice]:
    """Loads the tensors, converting them to `dtype` on the way, except those that the model keeps in another type."""
    kept = [*(getattr(skeleton, f"_keep_in_fp32_modules{end}", None) or () for end in ("", "_strict"))]
    # The tensors to leave unconverted are matched by shape, since the checkpoint's names may differ from the model's.
    unconverted_shapes = {
        tuple(tensor.shape)
        for name, tensor in skeleton.state_dict().items()
        if tensor.dtype != dtype or any(part in name for parts in kept for part in parts)
    }
    converts = dtype in _CONVERSION_TARGETS and getattr(skeleton.config, "quantization_config", None) is None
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


def _raise_if_mismatched(model: Any, missing: Iterable[str], misshapen: Iterable[tuple[str, Any, Any]]) -> None:
    """Raises a `mismatch` if any parameter is missing or has the wrong shape."""
    problems = [f"{name!r} is not in the checkpoint" for name in sorted(missing)]
    for name, stored, wanted in sorted(misshapen):
        problems.append(f"{name!r} is {list(stored)} in the checkpoint, and {list(wanted)} in the model")
    if problems:
        hint = "check the config and `model_class`; strict=False leaves these parameters random"
        raise make_error("mismatch", listed(f"the checkpoint does not match {type(model).__name__}", problems), hint)
