"""Names what a worker compiles, by all that the code depends on and nothing else.

vLLM's own key holds the model's path and revision, so each version and each fine-tune would compile anew. It lacks the
CPU and the driver, so it would not be safe between machines.
"""

import contextlib
import contextvars
import copy
import functools
import hashlib
import inspect
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from .._compiled import machine
from .._compiled.entry import LAYOUT
from .._compiled.portable import TEXT_SETTINGS, portable_config

_COMPILER_VARIABLES = re.compile(r"(TORCHINDUCTOR|TORCHDYNAMO|TORCH_COMPILE|TRITON|DG|ATEN)_\w+(?<!_DIR)")
# The fields of the model's config that say where files are, or how to sample.
_IGNORED_FIELDS = (
    *("model", "model_weights", "revision", "code_revision"),
    *("generation_config", "override_generation_config"),
)
# A larger integer on a module is an address or a handle, which differs at each start.
_LARGEST_SETTING = 1 << 32

# The method with which vLLM sums up a config for its keys. Later versions return the factors in place of their hash.
_SUMMARY = "compile_factors" if hasattr(VllmConfig, "compile_factors") else "compute_hash"

_is_summing_up = contextvars.ContextVar("is_summing_up", default=False)
# The config of the model whose keys are portable. A process may run other engines too, which keep vLLM's own keys.
_model_config: Any = None
_variant = ""


@functools.cache
def _install() -> None:
    """Makes vLLM's summary of its whole config leave out where the model came from, and hold the variant instead.

    The model's own summary stays as it was where vLLM asks for it alone, since it tells a model from its draft.
    """
    whole = getattr(VllmConfig, _SUMMARY)
    part = getattr(ModelConfig, _SUMMARY)

    @functools.wraps(whole)
    def of_whole(config: Any, *arguments: Any, **options: Any) -> Any:
        if not _is_ours(config.model_config):
            return whole(config, *arguments, **options)
        token = _is_summing_up.set(True)
        try:
            own = whole(config, *arguments, **options)
        finally:
            _is_summing_up.reset(token)
        return machine.digest(own, _variant)[: len(own)] if isinstance(own, str) else {**own, "weightlift": _variant}

    @functools.wraps(part)
    def of_part(config: Any, *arguments: Any, **options: Any) -> Any:
        return part(_portable(config) if _is_summing_up.get() else config, *arguments, **options)

    setattr(VllmConfig, _SUMMARY, of_whole)
    setattr(ModelConfig, _SUMMARY, of_part)


def _is_ours(model_config: Any) -> bool:
    """A multimodal model compiles its language model with a copy of its config."""
    if _model_config is None:
        return False
    is_copy = getattr(model_config, "is_submodel_config", False) and model_config.model == _model_config.model
    return model_config is _model_config or bool(is_copy)


def summary(config: Any) -> str:
    """What vLLM's own keys hold of a config."""
    return json.dumps(getattr(config, _SUMMARY)(), sort_keys=True)


def abandon() -> None:
    """Gives vLLM its own keys back."""
    global _model_config
    _model_config = None


def _portable(model_config: Any) -> Any:
    stand_in = copy.copy(model_config)
    vars(stand_in).update(dict.fromkeys(_IGNORED_FIELDS, ""))
    for name in ("hf_config", "hf_text_config"):
        values = portable_config(getattr(model_config, name).to_dict())
        vars(stand_in)[name] = json.dumps(values, sort_keys=True, default=repr)
    return stand_in


def key(config: Any) -> str:
    """Names the software, the device, the settings and the rank. The worker must have chosen its device."""
    global _model_config, _variant
    _model_config, _variant = config.model_config, ""
    _install()
    parallel = config.parallel_config
    return machine.digest(
        LAYOUT,
        machine.software("vllm"),
        _device(),
        summary(config),
        repr(sorted(envs.compile_factors().items())),
        {name: value for name, value in os.environ.items() if _COMPILER_VARIABLES.fullmatch(name)},
        [parallel.rank, parallel.data_parallel_index],
    )


def _device() -> list[object]:
    if current_platform.is_cpu():
        return [machine.processor(), machine.cpp_compiler()]
    found = torch.get_device_module(current_platform.device_type)
    device = found.get_device_properties(found.current_device())
    # A partition of a GPU has the whole one's name, and fewer processors.
    traits = ("name", "major", "minor", "multi_processor_count", "gcnArchName", "driver_version")
    return [machine.gpus()[:1], [str(getattr(device, name, "")) for name in traits]]


def variant(config: Any, models: list[torch.nn.Module]) -> str:
    """Names what tracing can see of the loaded models, and makes that a part of vLLM's own keys from now on.

    A tensor is an input of the compiled code, so only its type and layout count. A plain number becomes a constant of
    the code, and may have come from the checkpoint, as a scale does. vLLM checks neither when it loads compiled code.
    """
    global _variant
    modules = [pair for model in models for pair in model.named_modules()]
    draft = getattr(config.speculative_config, "draft_model_config", None)
    configs = [each.hf_config for each in (config.model_config, draft) if each]
    code = _source({type(module) for _, module in modules})
    read_settings = [name for name in TEXT_SETTINGS if name.encode() in code]
    holders = [holder for each in configs for holder in (each, each.get_text_config())]
    _variant = machine.digest(
        [[name, type(module).__qualname__, dict(_traced_values(module))] for name, module in modules],
        hashlib.sha256(code + _source({type(each) for each in configs})).hexdigest(),
        [repr(getattr(holder, name, None)) for holder in holders for name in read_settings],
        # These may come from a file beside the config, such as quantize_config.json.
        _plain_fields(config.quant_config),
        # Inductor divides a loop among the threads that it sees.
        torch.get_num_threads() if current_platform.is_cpu() else 0,
    )
    return _variant


def _traced_values(module: torch.nn.Module) -> Iterator[tuple[str, str]]:
    for name, value in {**vars(module), **module._parameters, **module._buffers}.items():
        if isinstance(value, torch.Tensor):
            yield name, f"{value.dtype} {list(value.shape)} {value.stride()}"
        elif value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < _LARGEST_SETTING):
            yield name, repr(value)
    # Which kernel multiplies quantised weights depends on what is installed, too.
    method = getattr(module, "quant_method", None)
    holders = (method, getattr(module, "scheme", None))
    yield "kernels", repr([type(each).__qualname__ for it in holders for each in (it, getattr(it, "kernel", None))])


def _plain_fields(holder: object) -> dict[str, str]:
    fields = getattr(holder, "__dict__", {})
    return {name: repr(value) for name, value in fields.items() if isinstance(value, int | float | str)}


def _source(classes: set[type]) -> bytes:
    """The text of the files that define these classes and their bases, which may be the model's own remote code."""
    texts = []
    for name in {base.__module__ for each in classes for base in each.__mro__}:
        if not name.startswith("torch."):
            with contextlib.suppress(KeyError, TypeError, OSError):
                texts.append(Path(inspect.getfile(sys.modules[name])).read_bytes())
    return b"\0".join(sorted(texts))
