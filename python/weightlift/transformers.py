"""Builds transformers' models and tokenizers from any source, with no weights on the disk."""

from __future__ import annotations

import os
import re
import uuid
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
import transformers

from . import _options
from ._checkpoint import Checkpoint
from ._errors import invalid, listed, make_error
from ._folder import PrivateFolder
from ._options import Source
from ._requests import SliceRequest

__all__ = ["from_pretrained", "tokenizer"]

_CONVERTED = (torch.float32, torch.float16, torch.bfloat16)
_NO_TOKENIZER = {"config.json", "generation_config.json", "SHA256SUMS"}


def from_pretrained(
    source: Source, model_class: Any = transformers.AutoModelForCausalLM, *, strict: bool = True, **options: Any
) -> Any:
    """Loads a model as `model_class.from_pretrained` would, with parameters that share the loader's memory.

    Options that weightlift does not know go to transformers. With `strict`, a parameter that the checkpoint lacks, or
    has in another shape, is a `mismatch`; without, it is left as transformers initialises it.
    """
    old_spelling = options.pop("torch_dtype", None)
    dtype = options.pop("dtype", None) or old_spelling or "auto"
    ours, theirs = _separate(source, options)
    trust = {name: theirs.pop(name) for name in ("trust_remote_code",) if name in theirs}
    with Checkpoint(source, ours) as checkpoint:
        folder = _small_files(checkpoint)
        try:
            if checkpoint._chosen()[0].endswith(".gguf"):
                raise make_error("unsupported", "GGUF files hold no transformers model", "give its safetensors")
            config, theirs = _config(source, folder, theirs, trust)
            dtype = _dtype(checkpoint, config, dtype)
            with torch.device("meta"):
                is_auto = not issubclass(model_class, transformers.PreTrainedModel)
                build = model_class.from_config if is_auto else model_class._from_config
                skeleton = build(config, dtype=dtype, **(trust if is_auto else {}))
            theirs.setdefault("generation_config", _generation_config(folder))
        finally:
            folder.release()
        tensors = _load(checkpoint, skeleton, dtype)
    if ours.get("device") is not None and torch.device(ours["device"]).type != "cpu":
        theirs.setdefault("device_map", ours["device"])

    wants_info = theirs.pop("output_loading_info", False)
    strict = strict and not theirs.pop("ignore_mismatched_sizes", False)
    theirs |= {"config": skeleton.config, "dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        model, info = type(skeleton).from_pretrained(None, state_dict=tensors, **theirs)
    except RuntimeError:
        # Experts with a part missing cannot be fused, and transformers does not say which part.
        _refuse(skeleton, _missing_from_experts(tensors), ())
        raise
    if strict:
        _refuse(skeleton, info["missing_keys"], info["mismatched_keys"])
    model.name_or_path = model.config.name_or_path = _options.shown(source)
    return (model, info) if wants_info else model


def tokenizer(source: Source, tokenizer_class: Any = transformers.AutoTokenizer, **options: Any) -> Any:
    """Loads the tokenizer beside a model's weights. `tokenizer_class` may be a processor's class too."""
    ours, theirs = _separate(source, options)
    with Checkpoint(source, ours) as checkpoint:
        folder = _small_files(checkpoint)
    # Given only a config, transformers makes a tokenizer with no vocabulary.
    if not {path.name for path in folder.path.glob("[!.]*")} - _NO_TOKENIZER:
        raise make_error("not_found", f"{_options.shown(source)} has no tokenizer", "put its files beside the weights")
    loaded = tokenizer_class.from_pretrained(folder.path, **theirs)
    loaded.name_or_path = _options.shown(source)
    # Some tokenizers read their files again when they are saved.
    weakref.finalize(loaded, folder.release)
    return loaded


def _separate(source: Source, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    known = _options.Options.__optional_keys__ - {"framework", "shard", "select"}
    ours = {name: value for name, value in options.items() if name in known}
    theirs = {name: value for name, value in options.items() if name not in known}
    # It is the Hub's token, which no other server may see.
    if isinstance(token := theirs.pop("token", None), str) and _options.is_on_hub(source):
        ours["storage_options"] = {"token": token, **(ours.get("storage_options") or {})}
    return ours, theirs


def _small_files(checkpoint: Checkpoint) -> PrivateFolder:
    folder = PrivateFolder(uuid.uuid4().hex)
    checkpoint._pull_small_files(folder.path)
    return folder


def _config(source: Source, folder: PrivateFolder, options: dict[str, Any], trust: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the config, and the options that were not for it."""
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


def _load(checkpoint: Checkpoint, skeleton: Any, dtype: torch.dtype) -> dict[str, _Handover]:
    """Converts while loading what transformers would only convert later, which is all but what it keeps in f32."""
    kept = [*(getattr(skeleton, f"_keep_in_fp32_modules{end}", None) or () for end in ("", "_strict"))]
    # Names in a checkpoint may differ from the model's, and shapes do not.
    exact = {
        tuple(tensor.shape)
        for name, tensor in skeleton.state_dict().items()
        if tensor.dtype != dtype or any(part in name for parts in kept for part in parts)
    }
    converts = dtype in _CONVERTED and getattr(skeleton.config, "quantization_config", None) is None
    wanted = _options.dtype_name(dtype) if converts else None
    infos = checkpoint.tensors.values()
    tensors = checkpoint._load(
        {}, [SliceRequest(info.name, dtype=None if info.shape in exact else wanted) for info in infos]
    )
    return {name: _Handover(tensor, checkpoint.tensors[name].dtype) for name, tensor in tensors.items()}


class _Handover:
    """Stands in for a slice of a safetensors file, and lets go of its tensor once that has been taken.

    So what transformers copies, such as experts that it fuses, is freed as it goes.
    """

    def __init__(self, tensor: torch.Tensor, stored: str) -> None:
        self._held, self._stored, self.dtype, self.shape = [tensor], stored, tensor.dtype, tensor.shape

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._held.pop()[index]

    def get_dtype(self) -> str:
        return self._stored

    def get_shape(self) -> list[int]:
        return list(self.shape)


def _missing_from_experts(names: Collection[str]) -> set[str]:
    layers: dict[str, tuple[set[str], set[str]]] = {}
    for found in filter(None, (re.fullmatch(r"(.*\.experts\.)(\d+)(\..*)", name) for name in names)):
        numbers, parts = layers.setdefault(found[1], (set(), set()))
        numbers.add(found[2])
        parts.add(found[3])
    expected = {layer + n + part for layer, (numbers, parts) in layers.items() for n in numbers for part in parts}
    return expected.difference(names)


def _refuse(model: Any, missing: Iterable[str], misshapen: Iterable[tuple[str, Any, Any]]) -> None:
    problems = [f"{name!r} is not in the checkpoint" for name in sorted(missing)]
    for name, stored, wanted in sorted(misshapen):
        problems.append(f"{name!r} is {list(stored)} in the checkpoint, and {list(wanted)} in the model")
    if problems:
        hint = "check the config and `model_class`; strict=False leaves these parameters random"
        raise make_error("mismatch", listed(f"the checkpoint does not match {type(model).__name__}", problems), hint)
