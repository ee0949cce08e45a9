"""The recorded operations: writes to real tensors, and how their values are computed from the checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import TreeSpec, tree_leaves, tree_unflatten

from .._checkpoint import Checkpoint
from .._slices import Array
from .views import View


class SourceTensor(NamedTuple):
    """A tensor of a checkpoint."""

    checkpoint: Checkpoint
    array: Array


@dataclass(eq=False, slots=True)
class Slice:
    """A view of a source, as one operation takes it."""

    source: SourceTensor
    view: View
    device: torch.device | None = None
    """Set if the operation only copies the slice to this device, so that it can be read there directly."""
    value: torch.Tensor | None = None
    """Set when it has been read."""

    @property
    def slices(self) -> list["Slice"]:
        return [self]

    def evaluate(self) -> torch.Tensor:
        assert self.value is not None, "an operation runs only when its slices have been read"
        return self.value


@dataclass(eq=False, slots=True)
class Call:
    """An operation that makes new tensors."""

    function: Callable[..., Any]
    arguments: list[Any]
    """Flattened, with a `Slice` or a `Result` in place of each placeholder."""
    structure: TreeSpec
    layouts: list[View]
    """The layouts of the placeholders that stand for its outputs."""
    slices: list[Slice] = field(init=False)
    """The slices that must be read before it can run."""
    outputs: list[torch.Tensor] | None = None

    def __post_init__(self) -> None:
        operands = (argument for argument in self.arguments if isinstance(argument, Slice | Result))
        self.slices = list(dict.fromkeys(each for operand in operands for each in operand.slices))

    def run(self) -> list[torch.Tensor]:
        """Returns the outputs. The first call computes them, and releases the inputs."""
        if self.outputs is None:
            arguments, options = tree_unflatten(map(evaluate, self.arguments), self.structure)
            outputs = tree_leaves(self.function(*arguments, **options))
            self.outputs = [_with_layout(output, layout) for output, layout in zip(outputs, self.layouts, strict=True)]
            self.arguments = []
            self.slices = []
        return self.outputs


def _with_layout(tensor: torch.Tensor, layout: View) -> torch.Tensor:
    """Returns the tensor with the predicted `layout`, copying it if necessary.

    A kernel may choose other strides than were predicted, and the recorded views rely on the prediction.
    """
    if View.of(tensor) == layout:
        return tensor
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=tensor.device).copy_(tensor)


@dataclass(eq=False, slots=True)
class Result:
    """A view of one output of a call."""

    call: Call
    index: int
    view: View

    @property
    def slices(self) -> list[Slice]:
        return self.call.slices

    def evaluate(self) -> torch.Tensor:
        return self.view.on(self.call.run()[self.index].untyped_storage())


def evaluate(argument: Any) -> Any:
    """The tensor for a `Slice` or a `Result`. Any other argument is returned as it is."""
    return argument.evaluate() if isinstance(argument, Slice | Result) else argument


@dataclass(eq=False, slots=True)
class Write:
    """A deferred copy or fill that overwrites a view of a real storage."""

    target: View
    value: Slice | Result | torch.Tensor | float
    is_done: bool = False
    """Whether the value was read straight into the target."""

    @property
    def slices(self) -> list[Slice]:
        return self.value.slices if isinstance(self.value, Slice | Result) else []

    def run(self, storage: torch.UntypedStorage) -> None:
        if not self.is_done:
            target = self.target.on(storage)
            value = evaluate(self.value)
            target.copy_(value) if isinstance(value, torch.Tensor) else target.fill_(value)
