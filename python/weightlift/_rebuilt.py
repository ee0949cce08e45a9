"""Finds what `to_empty` has destroyed in a transformers model, by building the model again from its config."""

import copy
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any


def differences(torch: Any, module: Any, stored: Collection[str] | None, prefix: str = "") -> Iterator[str]:
    """Describes the damage that loading a checkpoint cannot repair, in each transformers model within `module`.

    That is each unsaved buffer whose values differ from the constructor's, and each broken tie to a tensor that the
    checkpoint, whose names are `stored`, holds under only the other name.
    """
    if hasattr(type(module), "_from_config"):
        saved = module.state_dict(keep_vars=True)
        buffers = dict(_constants(torch, module, saved))
        absent = set() if stored is None else {name for name in saved if prefix + name not in stored}
        if not buffers and not absent:
            return
        with torch.random.fork_rng(devices=[]):
            rebuilt = _build(torch, module, torch.get_default_dtype())
            changed = [] if rebuilt is None else _changed(torch, module, rebuilt, buffers)
        if rebuilt is not None:
            yield from (f"{prefix + name!r} differs from what the constructor computes" for name in changed)
            for name, other in _broken_ties(rebuilt, saved, absent):
                yield f"{prefix + name!r} is not tied to {prefix + other!r}, and the checkpoint has only that"
            return
    for name, child in module.named_children():
        yield from differences(torch, child, stored, f"{prefix}{name}.")


def _constants(torch: Any, module: Any, saved: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yields the buffers that are not saved and that keep the values that the constructor gave them."""
    for name, buffer in module.named_buffers():
        path, _, own_name = name.rpartition(".")
        # These kinds of rotary table follow the length of the last input.
        varies = getattr(module.get_submodule(path), "rope_type", None) in ("dynamic", "longrope")
        if name not in saved and type(buffer) is torch.Tensor and not (varies and own_name == "inv_freq"):
            yield name, buffer


def _build(torch: Any, module: Any, dtype: Any) -> Any:
    """A new model with no memory for its parameters, or None if its config is not enough to build one."""
    thread = threading.get_ident()
    usual_dtype = torch.get_default_dtype()

    def without_memory(_module: Any, _name: str, parameter: Any) -> Any:
        is_being_rebuilt = threading.get_ident() == thread and not parameter.is_meta
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad) if is_being_rebuilt else None

    try:
        with torch.nn.modules.module.register_module_parameter_registration_hook(without_memory), torch.device("cpu"):
            torch.set_default_dtype(dtype)
            return type(module)(copy.deepcopy(module.config))
    except Exception:
        return None
    finally:
        torch.set_default_dtype(usual_dtype)


def _changed(torch: Any, module: Any, rebuilt: Any, buffers: dict[str, Any]) -> list[str]:
    """The names of the `buffers` whose values differ from those in `rebuilt`, the newly built model."""

    def differing(tensors: dict[str, Any], model: Any) -> dict[str, Any]:
        built = {} if model is None else dict(model.named_buffers(remove_duplicate=False))
        return {
            name: tensor
            for name, tensor in tensors.items()
            if not _values_match(torch, tensor, built.get(name, tensor))
        }

    if changed := differing(buffers, rebuilt):
        # A buffer may be random, or have been computed with less precision.
        first = {name: rebuilt.get_buffer(name) for name in changed}
        random = differing(first, _build(torch, module, torch.get_default_dtype()))
        changed = {name: tensor for name, tensor in changed.items() if name not in random}
    if changed and (narrow := _build(torch, module, module.dtype)) is not None:
        changed = differing(changed, narrow)
    return list(changed)


def _values_match(torch: Any, found: Any, built: Any) -> bool:
    """Whether a buffer of the module has the values of the newly built one, allowing for rounding."""
    # `to_empty` keeps shapes, so a buffer of another shape is a cache that has grown.
    if found.shape != built.shape:
        return True
    found = found.detach().cpu()
    built = built.detach().to("cpu", found.dtype)
    if not found.is_floating_point():
        return bool(torch.equal(found, built))
    # The tolerance allows for a buffer that was once converted to a 16-bit type.
    return bool(torch.allclose(found.float(), built.float(), rtol=2**-7, atol=1e-7, equal_nan=True))


def _broken_ties(rebuilt: Any, saved: dict[str, Any], absent: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields each parameter that will stay unfilled, with a filled one that the constructor would have tied it to."""
    ties = defaultdict(list)
    for name, parameter in rebuilt.named_parameters(remove_duplicate=False):
        if name in saved:
            ties[id(parameter)].append(name)
    for names in ties.values():
        filled = {id(saved[name]): name for name in names if name not in absent}
        yield from ((name, next(iter(filled.values()))) for name in names if filled and id(saved[name]) not in filled)
