"""Puts another checkpoint's weights into the model that a worker is serving.

It repeats the first load: the same reads and checks, into the same memory, and then vLLM's own processing. That gives
the state of a new engine only if nothing else was derived from the old weights, which compiled code or a CUDA graph
would go on using. So the model is compared with a record of how it was built, and refused if it has such state.

vLLM's `reload_weights` has no such check. On a CPU it also leaves a tied head as it was, since no tensor names that.
"""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch._inductor.config
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from .._errors import make_error
from .._plugin.files import Files

_HANDOVER_VARIABLE = "_WEIGHTLIFT_HANDOVER"
# On a CPU, this attribute of a layer is a function that holds a repacked copy of its weights.
_PACKED = "cpu_linear"
# Attributes that change after a model is built, and owe nothing to its weights.
_UNRELATED = {"kv_cache", "training"}
_PLAIN_TYPES = {type(None), bool, int, float, str, set}
_COLLECTIONS = (dict, list, tuple)
_HINT = "start a new engine for these weights"


class _Placement(NamedTuple):
    """All that compiled code and CUDA graphs assume about a tensor."""

    address: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> "_Placement":
        return _Placement(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def _placements(module: torch.nn.Module) -> dict[str, _Placement]:
    """Those of the module's own tensors: its parameters, its buffers, and any in its other attributes."""
    # A swap does this several times for every module, and most attributes are empty tables of hooks.
    found: dict[str, _Placement] = {}
    for name, value in vars(module).items():
        if name in _UNRELATED or type(value) in _PLAIN_TYPES:
            continue
        if not isinstance(value, _COLLECTIONS):
            if isinstance(value, torch.Tensor):
                found[name] = _Placement.of(value)
        elif value:
            for key, member in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(member, torch.Tensor):
                    label = str(key) if name in ("_parameters", "_buffers") else f"{name}[{key}]"
                    found[label] = _Placement.of(member)
    return found


def _scalars(module: torch.nn.Module) -> dict[str, str]:
    """The module's flags and numbers. They are compared as text, since NaN differs from itself."""
    attributes = vars(module).items()
    return {name: repr(it) for name, it in attributes if isinstance(it, int | float) and name not in _UNRELATED}


def _first_difference(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    return min((name for name in before.keys() | after.keys() if before.get(name) != after.get(name)), default=None)


class _BuiltModule:
    """One module as it was before any weight was loaded. It keeps none of its tensors alive."""

    def __init__(self, name: str, module: torch.nn.Module, shared: set[int]) -> None:
        """`shared` has the ids of the parameters that several modules have."""
        self.name = name or "the model"
        self.module = module
        self.placements = _placements(module)
        self.scalars = _scalars(module)
        own = {key: each for key, each in module._parameters.items() if each is not None and id(each) not in shared}
        self._parameters = {key: (type(each), dict(vars(each))) for key, each in own.items()}

    def replaced_parameters(self) -> list[str]:
        """The parameters that vLLM has replaced in a way that it can repeat: repacked on a CPU, or tied as a head."""
        if not hasattr(self.module, _PACKED) and not isinstance(self.module, ParallelLMHead):
            return []
        now = _placements(self.module)
        return [name for name in self._parameters if now.get(name) != self.placements[name]]

    def derived_tensor(self) -> str | None:
        """Names a tensor that has appeared or moved, and that another load would not bring up to date."""
        replaced = dict.fromkeys(self.replaced_parameters())
        return _first_difference(self.placements | replaced, _placements(self.module) | replaced)

    def unpack(self) -> None:
        """Frees the repacked weights, and gives the module empty parameters to load the next ones into."""
        replaced = self.replaced_parameters()
        vars(self.module).pop(_PACKED, None)
        for name in replaced:
            (kind, attributes), (_, shape, stride, dtype, device) = self._parameters[name], self.placements[name]
            parameter = torch.Tensor._make_subclass(
                kind, torch.empty_strided(shape, stride, dtype=dtype, device=device)
            )
            vars(parameter).update(attributes)
            self.module._parameters[name] = parameter

    def placements_in_use(self) -> dict[str, _Placement]:
        """What must be the same after a swap. On a CPU, compiled code looks up a repacked layer at each call."""
        placements = _placements(self.module)
        is_packed = hasattr(self.module, _PACKED)
        return {name: each._replace(address=0) for name, each in placements.items()} if is_packed else placements


class BuiltModel:
    """A record of a model as it was built, and of the checkpoint that first filled it."""

    def __init__(self, model: Any, model_config: Any, files: Files) -> None:
        """Call it just before the first load, and `note_loaded` once vLLM has processed the weights."""
        self._tensors = _tensor_table(files)
        self._obstacle = _obstacle_in_design(model, model_config)
        self._modules: list[_BuiltModule] = []
        if not self._obstacle:
            owners = Counter(id(each) for module in model.modules() for each in module._parameters.values())
            shared = {key for key, count in owners.items() if count > 1}
            # A module with no parameter anywhere below it has nothing to derive state from.
            weighted = (pair for pair in model.named_modules() if next(pair[1].parameters(), None) is not None)
            self._modules = [_BuiltModule(name, module, shared) for name, module in weighted]
            self._children = [(module, dict(module._modules)) for module in model.modules()]

    def note_loaded(self) -> None:
        """Looks for a flag or a number that the load has set. Later they change for other reasons too."""
        for built in self._modules:
            if name := _first_difference(built.scalars, _scalars(built.module)):
                self._obstacle = f"{built.name} sets `{name}` as it loads"

    def obstacle(self) -> str | None:
        """Says why the model cannot take other weights, if it cannot."""
        derived = ((built.name, built.derived_tensor()) for built in self._modules)
        return self._obstacle or next((f"{of} derives `{name}` from its weights" for of, name in derived if name), None)

    def check_tensors(self, files: Files) -> None:
        """Raises unless `files` have the same tensors as the first ones. One that they lacked would keep its values."""
        if name := _first_difference(self._tensors, _tensor_table(files)):
            raise make_error("mismatch", f"the checkpoints differ in the presence, shape or type of {name!r}", _HINT)

    @contextlib.contextmanager
    def refilling(self) -> Iterator[None]:
        """While this is open, the model is as it was built. At the end it raises if a tensor has moved."""
        if obstacle := self.obstacle():
            raise make_error("unsupported", obstacle, _HINT)
        before = [built.placements_in_use() for built in self._modules]
        # LoRA has wrapped the layers since, which changes the names of their parameters.
        wrapped = [(module, dict(module._modules)) for module, _ in self._children]
        for module, children in self._children:
            module._modules.update(children)
        for built in self._modules:
            built.unpack()
        yield
        for module, children in wrapped:
            module._modules.update(children)
        for built, placements in zip(self._modules, before, strict=True):
            if name := _first_difference(placements, built.placements_in_use()):
                raise make_error("unsupported", f"the new weights have moved `{name}` of {built.name}", _HINT)


def _tensor_table(files: Files) -> dict[str, Any]:
    return {name: (it.dtype, it.shape) for checkpoint in files.checkpoints for name, it in checkpoint.tensors.items()}


def _obstacle_in_design(model: Any, model_config: Any) -> str | None:
    """Finds what is known to keep state where the record cannot see it, such as inside a kernel's own objects."""
    if not current_platform.is_cuda() and not current_platform.is_cpu():
        return "it runs on neither CUDA nor a CPU"
    if model_config.quantization:
        return "the model is quantised"
    if getattr(model, "secondary_weights", None):
        return "the model takes weights from a second checkpoint"
    if hasattr(model, "process_weights_after_loading"):
        return "the model rearranges its weights after loading"
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if method is not None and type(method) not in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
            return f"{name} prepares its weights for a kernel, with {type(method).__name__}"
        # An attention backend may keep its own copy of these weights.
        if getattr(getattr(module, "impl", None), "sinks", None) is not None:
            return f"{name} has attention sinks"
    return None


def _obstacle(worker: Any) -> str | None:
    """Says why this worker cannot take other weights, if it cannot."""
    compilation = worker.vllm_config.compilation_config
    inductor = compilation.inductor_compile_config
    may_freeze = inductor.get("freezing") or inductor.get("max_autotune") or torch._inductor.config.freezing
    if compilation.mode and may_freeze:
        return "the compiler may have made the weights into constants"
    built = getattr(worker.get_model(), "_weightlift_built", None)
    return built.obstacle() if built else "its checkpoint was saved for each rank"


def _swap(worker: Any, extra_config: dict[str, Any], handover: str | None) -> None:
    """Loads the source that `extra_config` names. After an error the model is unusable."""
    config, model = worker.vllm_config, worker.get_model()
    os.environ.pop(_HANDOVER_VARIABLE, None)
    if handover:
        os.environ[_HANDOVER_VARIABLE] = handover
    loader = get_model_loader(dataclasses.replace(config.load_config, model_loader_extra_config=extra_config))
    built = model._weightlift_built
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), built.refilling():
        loader.load_weights(model, config.model_config)
        process_weights_after_loading(model, config.model_config, torch.device(config.device_config.device))
    if current_platform.is_cuda():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def install() -> None:
    """Gives vLLM's workers the methods that `control` calls."""
    from vllm.v1.worker.worker_base import WorkerBase

    WorkerBase.weightlift_swap_obstacle = _obstacle
    WorkerBase.weightlift_swap = _swap
