"""Hands loaded memory to torch or numpy without a copy. Neither is imported until it is asked for."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from . import _native
from ._errors import invalid, make_error

Convert = Callable[[_native.Buffer], tuple[str, Any]]

# DLPack's type codes.
_INT = 0
_UINT = 1
_FLOAT = 2
_BFLOAT = 4
_COMPLEX = 5


class _ElementType(NamedTuple):
    """How an element type of a checkpoint is represented in the frameworks."""

    name: str
    """Its name in torch, and in numpy or ml_dtypes."""
    bits: int
    dlpack: int | None = None
    """Its DLPack type code, if every supported torch knows it. Other types are passed as integers and reinterpreted."""


_BYTES = _ElementType("uint8", 8, _UINT)
_TYPES = {
    "BOOL": _ElementType("bool", 8),
    "U8": _BYTES,
    **{f"U{bits}": _ElementType(f"uint{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": _ElementType(f"int{bits}", bits, _INT) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": _ElementType(f"float{bits}", bits, _FLOAT) for bits in (16, 32, 64)},
    "BF16": _ElementType("bfloat16", 16, _BFLOAT),
    "C64": _ElementType("complex64", 64, _COMPLEX),
    "C128": _ElementType("complex128", 128, _COMPLEX),
    "F8_E4M3": _ElementType("float8_e4m3fn", 8),
    "F8_E5M2": _ElementType("float8_e5m2", 8),
    "F8_E8M0": _ElementType("float8_e8m0fnu", 8),
    "F8_E4M3FNUZ": _ElementType("float8_e4m3fnuz", 8),
    "F8_E5M2FNUZ": _ElementType("float8_e5m2fnuz", 8),
}
_TORCH_TYPES = {**_TYPES, "F4": _ElementType("float4_e2m1fn_x2", 8)}
_BY_FRAMEWORK_NAME = {kind.name: dtype for dtype, kind in _TORCH_TYPES.items()}


def converter(options: Mapping[str, object]) -> Convert:
    """Returns the function that turns a native buffer into a name and a tensor of the `framework` in `options`."""
    framework = options.get("framework") or "torch"
    if framework not in ("torch", "numpy"):
        raise invalid(f"framework is {framework!r}", "give 'torch' or 'numpy'")
    return _to_torch() if framework == "torch" else _to_numpy


def torch_dtype(torch: Any, dtype: str) -> Any:
    """The torch type for a checkpoint's type name. Packed types that torch lacks are held as bytes."""
    name = _TORCH_TYPES.get(dtype, _BYTES).name
    if not hasattr(torch, name):
        raise make_error("unsupported", f"torch {torch.__version__} has no {name}", "upgrade torch, or use numpy")
    return getattr(torch, name)


def numpy_dtype(dtype: str) -> Any:
    """The numpy type for a checkpoint's type name. bfloat16 and 8-bit floats come from ml_dtypes."""
    import numpy

    name = _TYPES.get(dtype, _BYTES).name
    needs_ml_dtypes = name.startswith(("bfloat", "float8_"))
    return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name) if needs_ml_dtypes else name)


def checkpoint_dtype(name: str) -> str | None:
    """A checkpoint's name for the type that torch, numpy or ml_dtypes calls `name`, if it has one."""
    return _BY_FRAMEWORK_NAME.get(name)


def bytes_of(storage: Any) -> Any:
    """All of a torch storage, as a flat tensor of bytes."""
    torch = import_torch()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def is_freed(tensor: Any) -> bool:
    """Whether a torch tensor's elements lie past the end of its storage, as they do once a sharded module frees it."""
    if not (count := tensor.numel()):
        return False
    if tensor.is_contiguous():
        last = count - 1
    else:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return bool((tensor.storage_offset() + last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes())


def import_torch() -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise make_error("unsupported", "torch is not installed", "install it, or pass framework='numpy'") from None
    return torch


def _to_torch() -> Convert:
    torch = import_torch()
    from_dlpack = importlib.import_module("torch.utils.dlpack").from_dlpack

    def convert(buffer: _native.Buffer) -> tuple[str, Any]:
        name, dtype = buffer.describe()
        _, bits, code = _TORCH_TYPES.get(dtype, _BYTES)
        if code is not None:
            return name, from_dlpack(buffer.take_dlpack(code, bits))
        return name, from_dlpack(buffer.take_dlpack(_INT, bits)).view(torch_dtype(torch, dtype))

    return convert


def _to_numpy(buffer: _native.Buffer) -> tuple[str, Any]:
    import numpy

    name, dtype = buffer.describe()
    kind = numpy_dtype(dtype)
    return name, numpy.asarray(buffer.take_array(kind.itemsize)).view(kind)
