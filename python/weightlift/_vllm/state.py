"""Loads what vLLM saved from one of its own workers: parameters that are fused and cut for that rank already."""

from typing import Any

from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

from .._checkpoint import Checkpoint
from .._errors import make_error
from .._plugin.coverage import raise_if_incomplete
from .._plugin.files import MARKER


def load(model: Any, model_config: Any, checkpoints: list[Checkpoint], strict: bool) -> None:
    """Fills the model's state dict in place, by name. With `strict`, a name that only one side has is an error."""
    is_tensorized = MARKER in checkpoints[0].tensors
    if is_tensorized and model_config.quantization:
        message = "vLLM writes a quantised model's tensorizer file after repacking its weights for one kind of device"
        raise make_error("unsupported", message, "load the quantised checkpoint that it was made from")
    state = model.state_dict()
    # vLLM's tensorizer files also hold buffers that a state dict leaves out, and that the model has computed anew.
    computed = {MARKER, *(name for name, _ in model.named_buffers(remove_duplicate=False))} - state.keys()
    stored = {name: info for each in checkpoints for name, info in each.tensors.items() if name not in computed}

    filled = {state[name].data_ptr() for name in stored.keys() & state.keys()}
    needed = ShardedStateLoader._filter_subtensors(state)
    problems = [f"it lacks {name!r}" for name, t in needed.items() if name not in stored and t.data_ptr() not in filled]
    problems += [f"the model has no {name!r}" for name in stored if name not in state]
    raise_if_incomplete(problems if strict else [])
    for checkpoint in checkpoints:
        names = [name for name in checkpoint.tensors if name in stored and name in state]
        targets = {name: _unpadded(name, state[name], stored[name].shape) for name in names}
        checkpoint.load_into(targets, strict=False)


def _unpadded(name: str, parameter: Any, shape: tuple[int, ...]) -> Any:
    """The rows of `parameter` that a tensor of `shape` fills.

    With LoRA on, the embeddings have more rows than were saved. Any other difference is left for `load_into` to refuse.
    """
    is_vocabulary = name.endswith(("embed_tokens.weight", "lm_head.weight"))
    has_padding = is_vocabulary and len(shape) == 2 and 0 < parameter.shape[0] - shape[0] <= 512
    return parameter[: shape[0]] if has_padding else parameter
