"""Checks that a checkpoint filled every parameter that the model will use, and every part of a fused one.

Without this check, an engine would serve a model with a part missing: it raises no error, and generates different text.
"""

import functools
import inspect
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from .._deferred import memory
from .._errors import listed, make_error

EXPERT_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}

_Self = TypeVar("_Self", bound="WriteTracker")


def raise_if_incomplete(problems: list[str]) -> None:
    """Raises a `mismatch` that lists the problems, if there are any."""
    if problems:
        way_out = '{"strict": false} in --model-loader-extra-config skips this'
        hint = f"check that the weights are whole and match the config; {way_out}"
        raise make_error("mismatch", listed("the checkpoint does not fill the model", problems), hint)


class WriteTracker(ABC):
    """A context manager that records which parameters are written, and which parts of the fused ones."""

    def __init__(self, model: Any, stored: Iterable[str]) -> None:
        """`stored` has the names of the checkpoint's tensors."""
        self._model = model
        self._buffers = _stored_buffers(model, stored)
        self._parts: dict[str, set[Any]] = defaultdict(set)
        """For each fused parameter, the parts that have been loaded. `None` stands for all of it."""
        self._watched: dict[str, tuple[Any, Any, Callable[..., Any]]] = {}
        self._marked: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """For each storage that the parameters had at first, whether it could be marked. A write clears the mark."""

    @abstractmethod
    def _is_fused(self, module: Any) -> bool:
        """Whether the module's parameters are each filled from several tensors."""

    @abstractmethod
    def _experts_loaded(self, module: Any, name: str, given: dict[str, Any], part: Any) -> Iterable[Any]:
        """The parts that one call fills of the experts' parameter `name`. `given` has its arguments by name."""

    @abstractmethod
    def _missing_parts(self, module: Any, name: str, parts: set[Any]) -> Iterator[str]:
        """Describes each part of the fused parameter `name` that is not among the loaded `parts`."""

    def _set_loader(self, parameter: Any, loader: Callable[..., Any]) -> None:
        parameter.weight_loader = loader

    def __enter__(self: _Self) -> _Self:
        for prefix, module in self._model.named_modules():
            if self._is_fused(module):
                for name, parameter in module.named_parameters(prefix, recurse=False):
                    if loader := getattr(parameter, "weight_loader", None):
                        self._watched[name] = (module, parameter, loader)
                        self._set_loader(parameter, self._recording_loader(name, loader))
        tensors = [*self._model.parameters(), *(buffer for kind in self._buffers for buffer in kind.values())]
        storages = {tensor.untyped_storage() for tensor in tensors if not tensor.is_meta}
        self._marked.update({storage: memory.mark(storage) for storage in storages})
        return self

    def __exit__(self, *_: object) -> None:
        for _module, parameter, loader in self._watched.values():
            self._set_loader(parameter, loader)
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
                self._parts[name].update(self._experts_loaded(self._watched[name][0], name, given, part))
            else:
                self._parts[name].update(part if isinstance(part, tuple) else [part])
            return loader(*arguments, **options)

        # Some models find a parameter's layer through its loader.
        recording.__self__ = getattr(loader, "__self__", None)  # type: ignore[attr-defined]
        return recording

    def _loaded(self, reported: Iterable[str] | None) -> set[str]:
        """The names of the parameters and stored buffers of which at least a part was loaded. Call it once.

        `reported` has the names that the model's `load_weights` returned, and is None for a model that returns none.
        """
        # Where writes cannot be seen and no names are reported, nothing is known to be missing.
        unwritten = {s for s, marked in self._marked.items() if (memory.unmark(s) if marked else reported is not None)}
        tensors = [*self._model.named_parameters(), *(pair for kind in self._buffers for pair in kind.items())]
        written = {name for name, each in tensors if not each.is_meta and each.untyped_storage() not in unwritten}
        return set(reported or ()) | written | self._parts.keys()

    def _problems(self, loaded: set[str], unused: set[str]) -> list[str]:
        """Describes each parameter, stored buffer and part of a fused parameter that is neither loaded nor unused."""
        absent = [name for name, each in self._model.named_parameters() if each.numel() and name not in loaded]
        for kind in self._buffers:
            unwritten = [name for name, buffer in kind.items() if not buffer.is_meta and name not in loaded]
            # Most buffers are computed, so one counts as missing only if others of its kind were loaded.
            if len(unwritten) < len(kind):
                absent += unwritten
        problems = [f"it has nothing for {name!r}" for name in absent if name not in unused]
        for name, parts in self._parts.items():
            if None not in parts and name not in unused:
                lacking = list(self._missing_parts(self._watched[name][0], name, parts))
                problems += [f"it lacks {', '.join(lacking[:4])} of {name!r}"] * bool(lacking)
        return problems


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
