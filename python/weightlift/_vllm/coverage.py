"""Checks that a checkpoint filled every parameter that the model will use, and every part of a fused one.

Without this check, vLLM would serve a model with a part missing: it raises no error, and generates different text.
"""

import contextlib
import functools
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear

from .._deferred import memory
from .._errors import listed, make_error
from .unused import ends_in_padding, unused_parameters

_EXPERT_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}


def raise_if_incomplete(problems: list[str]) -> None:
    """Raises a `mismatch` that lists the problems, if there are any."""
    if problems:
        way_out = '{"strict": false} in --model-loader-extra-config skips this'
        hint = f"check that the weights are whole and match the config; {way_out}"
        raise make_error("mismatch", listed("the checkpoint does not fill the model", problems), hint)


class Coverage:
    """A context manager that records which parameters are written, and which parts of the fused ones."""

    def __init__(self, model: Any, model_config: Any, stored: Iterable[str]) -> None:
        """`stored` has the names of the checkpoint's tensors."""
        self._model = model
        self._model_config = model_config
        self._buffers = _stored_buffers(model, stored)
        self._parts: dict[str, set[Any]] = defaultdict(set)
        """For each fused parameter, the parts that have been loaded. `None` stands for all of it."""
        self._watched: dict[str, tuple[Any, Any, Callable[..., Any]]] = {}
        self._marked: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """For each storage that the parameters had at first, whether it could be marked. A write clears the mark."""

    def __enter__(self) -> "Coverage":
        for prefix, module in self._model.named_modules():
            if isinstance(module, QKVParallelLinear | MergedColumnParallelLinear) or _has_experts(module):
                for name, parameter in module.named_parameters(prefix, recurse=False):
                    if loader := getattr(parameter, "weight_loader", None):
                        self._watched[name] = (module, parameter, loader)
                        parameter.weight_loader = self._recording_loader(name, loader)
        tensors = [*self._model.parameters(), *(buffer for kind in self._buffers for buffer in kind.values())]
        storages = {tensor.untyped_storage() for tensor in tensors if not tensor.is_meta}
        self._marked.update({storage: memory.mark(storage) for storage in storages})
        return self

    def __exit__(self, *_: object) -> None:
        for _module, parameter, loader in self._watched.values():
            parameter.weight_loader = loader
        for storage in self._marked:
            memory.unmark(storage)

    def _recording_loader(self, name: str, loader: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a parameter's `weight_loader` so that it records which part each call loads."""
        names = list(inspect.signature(loader).parameters)

        @functools.wraps(loader)
        def recording(*arguments: Any, **options: Any) -> Any:
            given = dict(zip(names, arguments, strict=False)) | options
            # A quantisation may wrap a linear layer's loader in one that does not name its third argument.
            part = given.get("shard_id", given.get("loaded_shard_id", arguments[2] if arguments[2:] else None))
            if "expert_id" in given:
                parameter, weight = list(given.values())[:2]
                has_every_expert = weight.dim() >= parameter.dim() > 1
                if not has_every_expert:
                    self._parts[name].add((given["expert_id"], part))
                elif name.endswith("w13_weight") and part in ("w1", "w3"):
                    experts = range(self._watched[name][0].moe_config.num_experts)
                    self._parts[name].update((expert, part) for expert in experts)
                else:
                    self._parts[name].add(None)
            else:
                self._parts[name].update(part if isinstance(part, tuple) else [part])
            return loader(*arguments, **options)

        return recording

    def check(self, track: Callable[..., None], reported: set[str] | None) -> None:
        """Raises if a parameter, a stored buffer or a part of a fused parameter was not loaded.

        `track` is vLLM's own check, which knows what a checkpoint cannot hold. `reported` has the names that the
        model's `load_weights` returned, and is None for a model that returns none.
        """
        unused = unused_parameters(self._model, self._model_config)
        parameters = dict(self._model.named_parameters())
        # Where writes cannot be seen and no names are reported, nothing is known to be missing.
        unwritten = {s for s, marked in self._marked.items() if (memory.unmark(s) if marked else reported is not None)}
        written = {
            name for name, each in parameters.items() if not each.is_meta and each.untyped_storage() not in unwritten
        }
        accounted_for = set(reported or ()) | written | self._parts.keys() | unused
        # `track` adds vLLM's exemptions to the set. It looks inside each layer only for a quantised model.
        with contextlib.suppress(ValueError):
            track(self._model, accounted_for, quantized=True)
        problems = [
            f"it has nothing for {name!r}"
            for name, each in parameters.items()
            if each.numel() and name not in accounted_for
        ]
        for kind in self._buffers:
            absent = [
                name for name, buffer in kind.items() if not buffer.is_meta and buffer.untyped_storage() in unwritten
            ]
            # Most buffers are computed, so one counts as missing only if others of its kind were loaded.
            if len(absent) < len(kind):
                problems += [f"it has nothing for {name!r}" for name in absent if name not in accounted_for]
        for name, parts in self._parts.items():
            if None not in parts and name not in unused:
                lacking = list(_missing_parts(self._model, self._watched[name][0], name, parts))
                problems += [f"it lacks {', '.join(lacking[:4])} of {name!r}"] * bool(lacking)
        raise_if_incomplete(problems)


def _stored_buffers(model: Any, stored: Iterable[str]) -> list[dict[str, Any]]:
    """The buffers that are named like a tensor of the checkpoint, grouped by that name and their module's class."""
    endings = {name.rpartition(".")[2] for name in stored}
    kinds: dict[tuple[type, str], dict[str, Any]] = defaultdict(dict)
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            ending = name.rpartition(".")[2]
            if ending in endings and ending not in module._non_persistent_buffers_set and buffer.numel():
                kinds[type(module), ending][name] = buffer
    return list(kinds.values())


def _has_experts(module: Any) -> bool:
    return hasattr(module, "moe_config") and any(name.startswith("w13_") for name in module._parameters)


def _missing_parts(model: Any, module: Any, name: str, parts: set[Any]) -> Iterator[str]:
    """Describes each part of the fused parameter `name` that is not among the loaded `parts`."""
    if isinstance(module, QKVParallelLinear):
        yield from (f"the {part} part" for part in "qkv" if part not in parts)
    elif isinstance(module, MergedColumnParallelLinear):
        sizes = module.output_sizes[:-1] if ends_in_padding(model, name) else module.output_sizes
        yield from (f"part {n + 1}" for n, size in enumerate(sizes) if size and n not in parts)
    else:
        config = module.moe_config
        is_gated = name.rpartition(".")[2].startswith("w13_") and config.is_act_and_mul
        expected = ["w1", "w3"] if is_gated else sorted({part for _, part in parts})
        # Redundant experts are copies of the first ones, and vLLM loads only one of those that a rank has.
        slots = {n for n in range(config.num_experts) if module._map_global_expert_id_to_local_expert_id(n) != -1}
        filled = {(slot % config.num_logical_experts, part) for slot, part in parts if slot in slots}
        for expert in sorted({slot % config.num_logical_experts for slot in slots}):
            yield from (f"expert {expert}'s {_EXPERT_PARTS.get(p, p)}" for p in expected if (expert, p) not in filled)
