"""Fills the caller's own tensors."""

import sys
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from . import _cuda, _frameworks, _modules, _native, _peft_names
from ._errors import invalid, listed, make_error
from ._records import IncompatibleKeys, TensorInfo
from ._requests import Destination, ReadRequest, SliceRequest
from ._slices import along, share


class _ExpectedTensor(NamedTuple):
    """The type, shape and size that a tensor will have once it is sliced and converted."""

    dtype: str
    array_shape: list[int]
    nbytes: int


class _FillTarget:
    """A torch tensor or a numpy array to be filled, behind one interface.

    Targets with equal `identity` are the same view of the same memory, as tied weights are.
    """

    def __init__(self, name: str, value: Any) -> None:
        self.torch: Any = sys.modules.get("torch")
        self.gpu: int | None = None
        numpy = sys.modules.get("numpy")
        if self.torch and isinstance(value, self.torch.Tensor):
            if value.is_meta or self.torch.nn.parameter.is_lazy(value):
                raise invalid(f"{name!r} has no memory yet", "give a real tensor, or the module that it is in")
            if value.layout != self.torch.strided:
                raise invalid(f"{name!r} has the layout {value.layout}", "give dense tensors")
            self.value = value = value.detach()
            dense = type(value) is self.torch.Tensor
            if dense and _frameworks.is_freed(value):
                raise invalid(
                    f"the storage of {name!r} has been freed", "load before the model is sharded or offloaded"
                )
            self.address = value.data_ptr() if dense else 0
            as_stored = dense and not (value.is_conj() or value.is_neg() or value.is_quantized)
            if value.device.type == "cuda" and not self.torch.version.hip:
                self.gpu = value.device.index
            is_reachable = value.device.type == "cpu" or self.gpu is not None
            self.writable_in_place = as_stored and is_reachable and value.is_contiguous()
            self.identity = (self.address, value.device, value.dtype, value.shape, value.stride() if dense else name)
        elif numpy and isinstance(value, numpy.ndarray):
            if not value.flags.writeable:
                raise invalid(f"{name!r} is read-only", "give a writable array")
            self.torch = None
            self.value = value
            self.address = value.ctypes.data
            self.writable_in_place = value.flags.c_contiguous
            self.identity = (self.address, None, value.dtype, value.shape, value.strides)
        else:
            raise invalid(f"{name!r} is of type {type(value).__name__}", "give torch tensors or numpy arrays")

    def conversion(self, dtype: str) -> str | None:
        """The type that the loader should convert a tensor to for this target, if it can."""
        return next(
            (name for name in ("F32", "F16", "BF16") if self.can_convert_from(dtype) and self.has_dtype(name)), None
        )

    def has_dtype(self, dtype: str) -> bool:
        """Whether the target's element type is the one that `dtype` is loaded as."""
        expected = _frameworks.torch_dtype(self.torch, dtype) if self.torch else _frameworks.numpy_dtype(dtype)
        return bool(self.value.dtype == expected)

    def can_convert_from(self, dtype: str) -> bool:
        """Whether a tensor of `dtype` may be converted to the target's type.

        Only floats of 16 bits or more convert: an 8-bit float or an integer means nothing without its scale.
        """
        wide = ("float16", "bfloat16", "float32", "float64")
        return dtype in ("F16", "BF16", "F32", "F64") and str(self.value.dtype).removeprefix("torch.") in wide

    def destination(self, nbytes: int) -> Destination:
        """The target's memory as a destination for a read. It must be on the host and writable in place."""
        if self.torch:
            offset = self.value.storage_offset() * self.value.element_size() if nbytes else 0
            return Destination(_frameworks.bytes_of(self.value.untyped_storage()), offset, nbytes)
        return Destination(sys.modules["numpy"].asarray(self.value).reshape(-1).view("uint8"), 0, nbytes)

    def copy_from(self, buffer: _native.Buffer) -> None:
        _, loaded = _frameworks.converter({"framework": "torch" if self.torch else "numpy"})(buffer)
        if self.torch:
            with self.torch.inference_mode(self.value.is_inference()):
                self.value.copy_(loaded)
        else:
            self.value[...] = loaded

    def mark_changed(self) -> None:
        """Tells autograd that the tensor has changed, since a direct write to its memory bypasses torch."""
        if self.torch and not self.value.is_inference():
            self.torch.autograd.graph.increment_version(self.value)


def _refuse_copies(module: Any, state: Mapping[str, Any], selected: Iterable[str]) -> None:
    """Raises if the module's `state_dict` gives a copy of a selected tensor, since filling that has no effect."""
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    if maybe_copies := [name for name in selected if name in state and id(state[name]) not in own]:
        # A hook may hand out views, which can be filled, or copies. Copies differ from one call to the next.
        again = module.state_dict(keep_vars=True)
        for name in maybe_copies:
            if _FillTarget(name, state[name]).identity != _FillTarget(name, again[name]).identity:
                message = f"the module's state_dict gives only a copy of {name!r}, so it cannot be filled in place"
                raise invalid(message, "call `load_state_dict(weightlift.load(source))` on it")


def fill(
    checkpoint: _native.Checkpoint, stored: Mapping[str, TensorInfo], target: Any, strict: bool, request: ReadRequest
) -> IncompatibleKeys:
    """Implements `load_into` for a module or a mapping. `stored` describes the checkpoint's tensors."""
    selected = dict(checkpoint.split(request))
    torch = sys.modules.get("torch")
    if torch and isinstance(target, torch.nn.Module):
        state = _modules.state(torch, target, None if strict else stored)
        state = _peft_names.as_saved(target, state, stored)
        _refuse_copies(target, state, selected)
        memory = _modules.Materialised(torch, target, state, selected)
        keys = _fill(checkpoint, stored, memory.state, selected, strict, request)
        memory.commit()
        return keys
    if not isinstance(target, Mapping):
        raise invalid(f"the target is of type {type(target).__name__}", "give a torch.nn.Module or a dict of tensors")
    return _fill(checkpoint, stored, target, selected, strict, request)


def _fill(
    checkpoint: _native.Checkpoint,
    stored: Mapping[str, TensorInfo],
    values: Mapping[str, Any],
    selected: Mapping[str, int | None],
    strict: bool,
    request: ReadRequest,
) -> IncompatibleKeys:
    """Checks that `values` match the checkpoint, and fills them: in place where possible, and otherwise by a copy.

    `selected` maps each name to the dimension along which the tensor is sharded, or to None.
    """
    targets = {name: _FillTarget(name, value) for name, value in values.items()}
    # Of tied targets, only the last is read, since its value is the one that `load_state_dict` would leave.
    chosen = {target.identity: name for name, target in targets.items() if name in selected}

    def slice_request(name: str, dim: int | None) -> SliceRequest:
        shape = stored[name].shape
        axes = []
        if dim is not None and request.shard:
            axes = along(shape, dim, share(shape[dim], request.shard.rank, request.shard.world_size))
        return SliceRequest(name, axes, targets[name].conversion(stored[name].dtype))

    slices = {name: slice_request(name, dim) for name, dim in selected.items() if name in targets}
    everything = replace(request, slices=list(slices.values()), reporter=None)
    parts = {name: _ExpectedTensor(*part) for name, part in checkpoint.selected(everything)}
    problems = [p for name in slices if (p := _difference(stored[name], parts[name], targets[name]))]
    keys = IncompatibleKeys(
        missing_keys=[name for name, target in targets.items() if name not in stored and target.identity not in chosen],
        unexpected_keys=[name for name in selected if name not in targets],
    )
    if not slices and (selected or targets):
        in_target, in_checkpoint = (
            f"names like {next(iter(names))!r}" if names else "none" for names in (targets, selected)
        )
        message = f"no name matches: the target has {in_target}, and the checkpoint has {in_checkpoint}"
        raise make_error("mismatch", message, "check that it is this model's checkpoint, and look for a prefix")
    if strict:
        problems += [f"{name!r} is not in the target" for name in keys.unexpected_keys]
    if strict and request.patterns is None and request.names is None:
        problems += [f"{name!r} is not in the checkpoint" for name in keys.missing_keys]
    if problems:
        message = listed("the target does not match the checkpoint", problems)
        raise make_error("mismatch", message, "build the model from this checkpoint's config, with its weights tied")

    # The reads below may each take only a part of a file, so the first that touches one checks its hash.
    unchecked = set(checkpoint.hashed_files(everything))

    def request_for(names: Collection[str]) -> ReadRequest:
        files = unchecked.intersection(stored[name].file for name in names)
        unchecked.difference_update(files)
        return replace(request, slices=[slices[name] for name in names], whole_files=list(files))

    in_place = (name for name in chosen.values() if targets[name].writable_in_place)
    same_type = (name for name in in_place if targets[name].has_dtype(parts[name].dtype))
    direct = _disjoint((targets[name].address, parts[name].nbytes, name) for name in same_type)
    try:
        for gpu in {targets[name].gpu for name in direct}:
            on_device = {name: targets[name] for name in direct if targets[name].gpu == gpu}
            if gpu is None:
                destinations = [(name, target.destination(parts[name].nbytes)) for name, target in on_device.items()]
                checkpoint.read_into(destinations, request_for(on_device))
            else:
                values = {name: target.value for name, target in on_device.items()}
                deque(_cuda.receive(checkpoint.upload(gpu, True, request_for(on_device)), gpu, values.get), 0)
    finally:
        for name in direct:
            targets[name].mark_changed()
    if copied := set(chosen.values()).difference(direct):
        with closing(checkpoint.stream(request_for(copied))) as buffers:
            for buffer in buffers:
                targets[buffer.describe()[0]].copy_from(buffer)
    return keys


def _difference(info: TensorInfo, part: _ExpectedTensor, target: _FillTarget) -> str | None:
    """Describes how the target's shape or type differs from the tensor's, or returns None if it can be filled."""
    if list(target.value.shape) == part.array_shape and (
        target.has_dtype(info.dtype) or target.can_convert_from(info.dtype)
    ):
        return None
    wanted = f"{target.value.dtype} {list(target.value.shape)}"
    cut = f", this rank's part is {part.array_shape}" * (part.dtype == info.dtype and part.nbytes != info.nbytes)
    return f"{info.name!r} is {info.dtype} {list(info.shape)} in the checkpoint{cut}, and {wanted} in the target"


def _disjoint(ranges: Iterable[tuple[int, int, str]]) -> list[str]:
    """Returns the names of the (address, length, name) ranges, leaving out each that overlaps one already kept.

    Reads write concurrently, so their destinations must not overlap.
    """
    kept = []
    end = 0
    for address, length, name in sorted(ranges):
        if address >= end:
            kept.append(name)
            end = address + length
    return kept
