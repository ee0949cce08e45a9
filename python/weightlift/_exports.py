"""Describes the tensors of torch and numpy for a save, without copying them.

The native module reads a tensor in place where its bytes are the values. Any other is staged: a function copies the
piece that is asked for to the host, in row-major order, on the thread that called `save`.
"""

import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

from . import _frameworks, _options
from ._errors import invalid, make_error
from ._requests import TensorRequest


def describe(name: object, value: Any) -> TensorRequest:
    """Raises unless `value` is a tensor or an array that has its values, and `name` is text."""
    if not isinstance(name, str):
        raise invalid(f"a tensor's name is {name!r}, of type {type(name).__name__}", "name each with a string")
    if not _options.is_unicode(name):
        raise invalid(f"the name {name!r} is not valid Unicode", "give the tensor another name")
    # Whoever has a tensor has imported its framework.
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor):
        return _of_torch(torch, name, value)
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return _of_numpy(numpy, name, value)
    raise invalid(
        f"{name!r} is of type {type(value).__name__}, and not a tensor or an array",
        "give a flat dict of tensors, and put anything else in `metadata` or `files`",
    )


def _of_torch(torch: Any, name: str, tensor: Any) -> TensorRequest:
    _check_has_values(torch, name, tensor)
    if type(tensor) is not torch.Tensor:
        tensor = tensor.detach().as_subclass(torch.Tensor)
    dtype = _dtype(name, str(tensor.dtype).removeprefix("torch."))
    shape = list(tensor.shape)
    if dtype == "F4":
        if not shape:
            raise invalid(f"{name!r} holds two 4-bit values, but has no dimension", "reshape it to [1]")
        # safetensors counts values, and torch counts pairs of them.
        shape[-1] *= 2
        tensor = tensor.view(torch.uint8)
    if dtype == "F4" or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg() or not tensor.numel():
        # An alias keeps this memory alive even if the caller's tensor is given other memory.
        return TensorRequest(name, dtype, shape, functools.partial(_stage_torch, torch, tensor.detach()))
    return TensorRequest(name, dtype, shape, tensor.untyped_storage(), (tensor.storage_offset(), tensor.stride()))


def _check_has_values(torch: Any, name: str, tensor: Any) -> None:
    """Raises unless the tensor's values are all in one piece of memory of this process."""
    kinds = _class_names(tensor.__class__)
    if "UninitializedTensorMixin" in kinds:
        raise invalid(f"{name!r} is a lazy parameter, which has no values yet", "run the module once before saving it")
    if kinds & {"DTensor", "ShardedTensor"}:
        what = "distributed over several ranks"
        hint = "gather it on every rank, with `full_tensor()` or `get_model_state_dict`, and save on one"
    elif tensor.is_meta or "FakeTensor" in kinds:
        raise invalid(f"{name!r} is on the meta device, and has no values", "load the weights, or stop offloading them")
    elif tensor.is_nested:
        what, hint = "nested", "save its parts, which `unbind()` gives"
    elif tensor.layout != torch.strided:
        what, hint = f"sparse or in a special layout ({tensor.layout})", "call `to_dense()` on it"
    elif tensor.is_quantized:
        what, hint = "in one of torch's quantized types", "save its `dequantize()`, or its `int_repr()` and its scales"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        what, hint = f"a {type(tensor).__name__}, whose values are computed", "save the plain tensors inside it"
    elif (tensor.is_cpu or tensor.is_cuda) and _frameworks.is_freed(tensor):
        raise invalid(f"the memory of {name!r} has been freed", "gather the parameters of a sharded module first")
    else:
        return
    raise make_error("unsupported", f"{name!r} is {what}, which safetensors cannot hold", hint)


@functools.lru_cache(maxsize=16)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def _stage_torch(torch: Any, tensor: Any, scratch: bytearray, start: int, end: int) -> Any:
    """`copy_` brings the values to the host on the caller's stream, and applies a pending conjugation or negation."""
    import numpy

    piece = torch.frombuffer(scratch, dtype=torch.uint8, count=end - start)
    # Not every device has a copy kernel for each 8-bit float.
    tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 and not tensor.is_neg() else tensor
    for target, source in _pairs(piece.view(tensor.dtype), tensor, start // tensor.element_size()):
        target.copy_(source)
    return numpy.frombuffer(scratch, numpy.uint8, end - start)


def _of_numpy(numpy: Any, name: str, array: Any) -> TensorRequest:
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(array, masked.MaskedArray):
        message = f"{name!r} is a masked array, which safetensors cannot hold"
        raise make_error("unsupported", message, "save its `filled()`, or its data and its mask")
    array = numpy.asarray(array)
    dtype = _dtype(name, array.dtype.name)
    if array.flags.c_contiguous and array.dtype.isnative:
        return TensorRequest(name, dtype, array.shape, array.reshape(-1).view(numpy.uint8))
    return TensorRequest(name, dtype, array.shape, functools.partial(_stage_numpy, numpy, array))


def _stage_numpy(numpy: Any, array: Any, scratch: bytearray, start: int, end: int) -> Any:
    piece = numpy.frombuffer(scratch, numpy.uint8, end - start)
    kind = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    for target, source in _pairs(piece.view(kind), array, start // array.itemsize):
        target[...] = source
    return piece


def _pairs(flat: Any, array: Any, first: int) -> Iterator[tuple[Any, Any]]:
    """Yields views of `flat` and `array` of equal shape. Copying each fills `flat` with the elements from `first`."""
    if not array.ndim:
        yield flat, array[None]
        return
    row = math.prod(array.shape[1:])
    while len(flat):
        index, skip = divmod(first, row)
        if not skip and (rows := len(flat) // row):
            count = rows * row
            yield flat[:count].reshape(rows, *array.shape[1:]), array[index : index + rows]
        else:
            count = min(len(flat), row - skip)
            yield from _pairs(flat[:count], array[index], skip)
        flat, first = flat[count:], first + count


def _dtype(name: str, framework_name: str) -> str:
    if (dtype := _frameworks.checkpoint_dtype(framework_name)) is None:
        message = f"{name!r} is {framework_name}, which safetensors lacks"
        raise make_error("unsupported", message, "convert it to another type, or view it as integers")
    return dtype
