"""Classifies torch's operations by what they do with a tensor's data, and predicts their outputs' layouts."""

import functools
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from .views import View

_aten = torch.ops.aten
_Tensor = torch.Tensor

# Operators that replace all the values of their first argument without reading them.
OVERWRITES = {_aten.copy_.default, _aten.fill_.Scalar, _aten.fill_.Tensor, _aten.zero_.default}

# Common methods that only make a view, and so need not go through the dispatch mode.
VIEW_METHODS = {
    *(getattr(_Tensor, name) for name in ("narrow", "view", "t", "transpose", "unsqueeze", "unbind", "chunk")),
    _Tensor.data.__get__,  # type: ignore[attr-defined]
}

# Methods that reach a tensor's memory without calling an operator.
MEMORY_METHODS = {
    *(getattr(_Tensor, name) for name in ("data_ptr", "untyped_storage", "storage", "numpy", "tolist", "apply_")),
    *(getattr(_Tensor, f"__{name}__") for name in ("array", "dlpack", "repr", "format", "deepcopy", "reduce_ex")),
    _Tensor.__cuda_array_interface__.__get__,
    _Tensor.share_memory_,
    getattr(_Tensor, "const_data_ptr", _Tensor.data_ptr),  # Only later versions of torch have it.
}

_SHAPE_ONLY_OPERATORS = {
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like, _aten.is_same_size),
    *(_aten.new_empty, _aten.new_empty_strided, _aten.new_zeros, _aten.new_ones, _aten.new_full),
}


@functools.cache
def is_composite(operator: Any) -> bool:
    """Whether the operator only calls other operators, as do all that may return a view or a copy, like `reshape`."""
    return bool(operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


@functools.cache
def reads_no_data(operator: Any) -> bool:
    """Whether the operator uses only its arguments' layouts, and so can run on placeholders."""
    changes_view = torch.Tag.inplace_view in operator.tags and "resize" not in operator.name()
    return bool(operator.is_view or changes_view or operator.overloadpacket in _SHAPE_ONLY_OPERATORS)


def is_plain_write(target: torch.Tensor, value: Any) -> bool:
    """Whether writing `value` to `target` is sure to succeed, and so may be deferred.

    A write that would fail must run at once, so that it raises where the engine made it.
    """
    if target.layout != torch.strided or target.is_conj() or target.is_neg():
        return False
    if not isinstance(value, torch.Tensor) or value.shape == target.shape:
        return True
    sizes = zip(reversed(value.shape), reversed(target.shape), strict=False)
    return value.dim() <= target.dim() and all(given in (1, needed) for given, needed in sizes)


class Prediction(NamedTuple):
    """The layouts of an operator's outputs, how they nest in its return value, and their device."""

    layouts: list[View]
    structure: TreeSpec
    device: torch.device


class Predictor:
    """Predicts outputs by running operators on the meta device.

    The results are cached, because that is slow and every expert makes the same calls.
    """

    def __init__(self) -> None:
        self._cache: dict[Any, Prediction | None] = {}

    def predict(self, operator: Any, leaves: list[Any], structure: TreeSpec) -> Prediction | None:
        """Predicts the outputs of a call, given its flattened arguments.

        Returns None unless the operator only computes new tensors, whose shapes do not depend on any values.
        """
        is_pure = not operator._schema.is_mutable and torch.Tag.nondeterministic_seeded not in operator.tags
        if operator.namespace != "aten" or not is_pure:
            return None
        key = (operator, structure, *map(_signature, leaves))
        if key not in self._cache:
            self._cache[key] = _run_on_meta(operator, leaves, structure)
        return self._cache[key]


def _signature(leaf: Any) -> Any:
    """The part of an argument that a prediction depends on, as a cache key."""
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.shape, leaf.layout == torch.strided and leaf.stride(), leaf.device
    return type(leaf), leaf


def _run_on_meta(operator: Any, leaves: list[Any], structure: TreeSpec) -> Prediction | None:
    def on_meta(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
        return torch.device("meta") if isinstance(leaf, torch.device) else leaf

    try:
        arguments, options = tree_unflatten(map(on_meta, leaves), structure)
        outputs, returned = tree_flatten(operator(*arguments, **options))
    except Exception:
        # Either the operator needs the values, or the arguments are wrong and the real call will raise.
        return None
    if not outputs or not all(isinstance(each, torch.Tensor) and not each.storage_offset() for each in outputs):
        return None
    # A device argument decides the output's device. Failing that, a GPU tensor does, since a CPU scalar may be with it.
    devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
    devices += sorted((leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)), key=lambda d: d.type == "cpu")
    return None if devices[0].type == "meta" else Prediction([View.of(each) for each in outputs], returned, devices[0])
