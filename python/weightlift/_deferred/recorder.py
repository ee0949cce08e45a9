"""Records what an engine does with placeholders, and defers every operation that can wait for their data."""

import gc
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from .. import _frameworks, _gc
from . import memory, operations
from .program import Call, Result, Slice, SourceTensor, Write
from .reads import SMALL, CollectiveReader
from .replay import Writes, replay
from .views import View, contiguous_strides

T = TypeVar("T")
Weights = Generator[tuple[str, torch.Tensor], None, None]

_CPU = torch.device("cpu")
_aten = torch.ops.aten
_INTERCEPTED = {*operations.VIEW_METHODS, *operations.MEMORY_METHODS, torch.Tensor.__getitem__, torch.Tensor.copy_}


def load(
    load_weights: Callable[[Weights], T], sources: Iterable[tuple[str, SourceTensor]], reader: CollectiveReader
) -> T:
    """Calls `load_weights` once with each name and a placeholder, and leaves the model as the real tensors would."""
    recorder = _Recorder(reader)
    with _gc.paused(), reader:
        with _FunctionMode(recorder), _DispatchMode(recorder):
            result = load_weights(weights := recorder.weights(sources))
        weights.close()
        with _recording_paused():
            recorder.finish()
    return result


@contextmanager
def _recording_paused() -> Iterator[None]:
    """Turns off the recorder's torch modes, and autograd, inside the block."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


class _Recorder:
    """Tracks the placeholders, and the writes that have been deferred.

    Tensors are tracked by their storage, so views, `.data` and wrapping in a `Parameter` need no handling.
    """

    def __init__(self, reader: CollectiveReader) -> None:
        self._reader = reader
        self._placeholders: weakref.WeakKeyDictionary[Any, Slice | Result] = weakref.WeakKeyDictionary()
        """For each storage without memory, the slice or result that the whole storage stands for."""
        self._writes: dict[Any, Writes] = {}
        """For each real storage whose contents are out of date, the writes that it waits for."""
        self._predictor = operations.Predictor()

    def weights(self, sources: Iterable[tuple[str, SourceTensor]]) -> Weights:
        """Yields each name with a placeholder, and makes the deferred writes after the last."""
        for name, source in sources:
            yield name, self._placeholder_for(source)
        # A model may repack its parameters after its last weight, with kernels that cannot be watched.
        with _recording_paused():
            self._flush()

    def finish(self) -> None:
        """Makes the last writes, and fills the placeholders that the model has kept."""
        if any(storage.nbytes() > SMALL for storage in self._placeholders):
            gc.collect()
        for storage in list(self._placeholders):
            self._allocate(storage)
        if self._writes:
            self._flush()

    def _placeholder_for(self, source: SourceTensor) -> torch.Tensor:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            dtype = _frameworks.torch_dtype(torch, source.array.dtype)
            shape = source.array.shape
            layout = View(dtype, shape, contiguous_strides(shape), 0)
            return self._placeholder(Slice(source, layout), _CPU)

    def _placeholder(self, expression: Slice | Result, device: torch.device) -> torch.Tensor:
        if not all(expression.view.shape):
            return torch.empty(expression.view.shape, dtype=expression.view.dtype, device=device)
        tensor = memory.placeholder(expression.view, device)
        self._placeholders[tensor.untyped_storage()] = expression
        return tensor

    def is_unready(self, value: Any) -> bool:
        """Whether `value` is a placeholder, or a real tensor with deferred writes."""
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return False
        return (storage := value.untyped_storage()) in self._writes or storage in self._placeholders

    def _capture(self, value: Any, device: torch.device | None = None) -> Any:
        """Returns what to record for an argument, or `NotImplemented` if an operation on it cannot be deferred."""
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided or value.is_conj() or value.is_neg():
            return NotImplemented
        if not value.numel():
            return torch.empty(value.shape, dtype=value.dtype, device=value.device)
        match self._placeholders.get(storage := value.untyped_storage()):
            case Slice(source):
                return Slice(source, View.of(value), device)
            case Result(call, index):
                return Result(call, index, View.of(value))
        # The engine may change a real tensor before the operation runs, so it is copied.
        return NotImplemented if storage in self._writes or value.nbytes > SMALL else value.clone()

    def defer_write(self, target: torch.Tensor, value: Any) -> bool:
        """Records that `value` overwrites `target`. Returns False if the write cannot be deferred."""
        storage = target.untyped_storage()
        if storage in self._placeholders or not operations.is_plain_write(target, value):
            return False
        if target.is_meta or not target.numel():
            return True
        if (captured := self._capture(value, target.device)) is NotImplemented:
            return False
        self._queue(storage, Write(View.of(target), captured))
        return True

    def _queue(self, storage: torch.UntypedStorage, write: Write) -> None:
        if storage not in self._writes:
            self._writes[storage] = Writes(storage)
        self._writes[storage].queue.append(write)

    def defer_call(self, function: Any, leaves: list[Any], structure: TreeSpec) -> Any:
        """Records a call and returns placeholders for its outputs, or `NotImplemented` if it cannot be deferred."""
        if (prediction := self._predictor.predict(function, leaves, structure)) is None:
            return NotImplemented
        moves_to = prediction.device if function is _aten._to_copy.default else None
        captured = [self._capture(leaf, moves_to) for leaf in leaves]
        if any(each is NotImplemented for each in captured):
            return NotImplemented
        call = Call(function, captured, structure, prediction.layouts)
        results = (Result(call, index, layout) for index, layout in enumerate(prediction.layouts))
        return tree_unflatten([self._placeholder(each, prediction.device) for each in results], prediction.structure)

    def make_ready(self, values: list[Any]) -> None:
        """Reads whatever is needed to give the tensors among `values` their real contents now."""
        with _recording_paused():
            storages = {value.untyped_storage() for value in values if self.is_unready(value)}
            for storage in filter(self._placeholders.__contains__, storages):
                self._allocate(storage)
            sources = {each.source for s in storages for write in self._writes[s].queue for each in write.slices}
            if any(source.array.nbytes > SMALL for source in sources):
                self._flush()
            else:
                replay([self._writes.pop(storage) for storage in storages], self._reader.read_small)

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        """Turns a placeholder into a real tensor that waits for its contents."""
        expression = self._placeholders.pop(storage)
        memory.allocate(storage)
        self._queue(storage, Write(expression.view, expression))

    def _flush(self) -> None:
        """Reads the data for all the deferred writes, and makes them."""
        pending = list(self._writes.values())
        self._writes = {}
        replay(pending, self._reader.read)


class _DispatchMode(TorchDispatchMode):
    """Intercepts every operator, whichever function or method called it."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self._recorder
        kwargs = kwargs or {}
        if operations.is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if operations.reads_no_data(func):
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            leaves, structure = tree_flatten((args, kwargs))
            if any(map(recorder.is_unready, leaves)):
                if func in operations.OVERWRITES and recorder.defer_write(args[0], args[1] if args[1:] else 0):
                    return args[0]
                if (outputs := recorder.defer_call(func, leaves, structure)) is not NotImplemented:
                    return outputs
                recorder.make_ready(leaves)
            return func(*args, **kwargs)


class _FunctionMode(TorchFunctionMode):
    """Intercepts the methods that reach a tensor's memory without an operator.

    It is also a fast path around `_DispatchMode` for the commonest calls.
    """

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _INTERCEPTED:
            return func(*args, **kwargs) if kwargs else func(*args)
        recorder = self._recorder
        kwargs = kwargs or {}
        if func in operations.VIEW_METHODS or (func is torch.Tensor.__getitem__ and type(args[1]) in (int, slice)):
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs)
        if func is torch.Tensor.copy_ and len(args) == 2:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                if recorder.is_unready(args[1]) and recorder.defer_write(*args):
                    return args[0]
        elif func in operations.MEMORY_METHODS:
            recorder.make_ready(tree_leaves(args))
        return func(*args, **kwargs)
