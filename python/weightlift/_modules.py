"""The tensors of a `torch.nn.Module` that is to be filled, which may have been built on the meta device."""

from collections.abc import Collection, Iterator
from typing import Any

from . import _rebuilt
from ._errors import invalid, listed

_REBUILD_HINT = (
    "use `weightlift.transformers.from_pretrained`; or build the module as usual, or under "
    "`accelerate.init_empty_weights()` followed by its `tie_weights()`, which leaves only parameters without memory"
)


def state(torch: Any, module: Any, stored: Collection[str] | None) -> dict[str, Any]:
    """Returns the tensors that a checkpoint can fill. Raises if the module would be broken even with all filled.

    `stored` has the checkpoint's names if the load is not strict, so that missing tensors are tolerated. Otherwise it
    is None.
    """
    # A module's extra state need not be a tensor.
    saved = {name: value for name, value in module.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    saved_ids = {id(tensor) for tensor in saved.values()}
    problems = []
    for name, tensor in _unsaved(torch, module, saved_ids):
        if tensor.is_meta:
            problems.append(f"{name!r} is on the meta device")
        elif name.endswith("inv_freq") and not _are_frequencies(tensor):
            problems.append(f"{name!r} holds no frequencies, as if its memory was never initialised")
    if problems:
        raise invalid(
            listed("the module has tensors that its constructor computes and no checkpoint has", problems),
            _REBUILD_HINT,
        )
    is_offloaded = any(hasattr(part, "_hf_hook") for part in module.modules())
    if is_offloaded and any(tensor.is_meta for tensor in saved.values()):
        raise invalid("the module's weights have been offloaded", "load before the model is sharded or offloaded")
    if problems := list(_rebuilt.differences(torch, module, stored)):
        raise invalid(
            listed("the module is not as its constructor makes it, and no load would mend that", problems),
            f"{_REBUILD_HINT}; if you changed it on purpose, give its `state_dict()` as the target",
        )
    return saved


def _unsaved(torch: Any, module: Any, saved_ids: Collection[int]) -> Iterator[tuple[str, Any]]:
    """Yields the module's buffers and tensor attributes that are not in its state dict, with their names."""
    for prefix, part in module.named_modules():
        # A plain attribute beside a parameter is often derived from it anew on each call, as with weight_norm.
        attributes = {} if part._forward_pre_hooks else vars(part)
        for name, value in (*part.named_buffers(recurse=False), *attributes.items()):
            if torch.is_tensor(value) and id(value) not in saved_ids and not torch.nn.parameter.is_lazy(value):
                yield f"{prefix}.{name}".lstrip("."), value


def _are_frequencies(tensor: Any) -> bool:
    """Whether it could be a rotary embedding's table, which starts near 1 and is never negative."""
    values = tensor.detach().float().flatten()
    return not len(values) or bool(values.min() >= 0 and values[0] >= 1e-6 and values.max() <= 1e4)


class Materialised:
    """Allocates CPU memory for a module's tensors on the meta device.

    The load fills `state`. The module is unchanged until `commit`.
    """

    def __init__(self, torch: Any, module: Any, saved: dict[str, Any], selected: Collection[str]) -> None:
        self._torch = torch
        self._module = module
        own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        plain_types = (torch.Tensor, torch.nn.Parameter)
        empty = {id(t): t for t in saved.values() if t.is_meta and id(t) in own and type(t) in plain_types}
        # Tied names hold one object, and so get one piece of memory.
        self._pairs = {key: (tensor, torch.empty_like(tensor, device="cpu")) for key, tensor in empty.items()}
        self._filled = {id(saved[name]) for name in selected if name in saved}
        self.state = {name: self._pairs[id(t)][1] if id(t) in self._pairs else t for name, t in saved.items()}

    def commit(self) -> None:
        """Replaces the module's meta tensors with those that were filled, keeping the same objects where possible."""
        replaced = {}
        for key, (meta, real) in self._pairs.items():
            if key in self._filled:
                if isinstance(meta, self._torch.nn.Parameter):
                    real = self._torch.nn.Parameter(real, meta.requires_grad)
                vars(real).update(vars(meta))
                try:
                    self._torch.utils.swap_tensors(meta, real)
                except RuntimeError:
                    # It cannot be swapped while something else refers to it, as a recurrent layer does to its weights.
                    replaced[key] = real
        for part in self._module.modules() if replaced else ():
            for name, value in (*part._parameters.items(), *part._buffers.items(), *vars(part).items()):
                if id(value) in replaced:
                    setattr(part, name, replaced[id(value)])
