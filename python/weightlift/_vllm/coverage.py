"""The check for missing weights, in terms of vLLM's layers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear

from .._plugin.coverage import EXPERT_PARTS, WriteTracker, raise_if_incomplete
from .unused import ends_in_padding, unused_parameters


class Coverage(WriteTracker):
    def __init__(self, model: Any, model_config: Any, stored: Iterable[str]) -> None:
        super().__init__(model, stored)
        self._model_config = model_config

    def check(self, track: Callable[..., None], reported: set[str] | None) -> None:
        """Raises if a parameter, a stored buffer or a part of a fused parameter was not loaded.

        `track` is vLLM's own check, which knows what a checkpoint cannot hold. `reported` has the names that the
        model's `load_weights` returned, and is None for a model that returns none.
        """
        unused = unused_parameters(self._model, self._model_config)
        accounted_for = self._loaded(reported) | unused
        # `track` adds vLLM's exemptions to the set. It looks inside each layer only for a quantised model.
        with contextlib.suppress(ValueError):
            track(self._model, accounted_for, quantized=True)
        raise_if_incomplete(self._problems(accounted_for, unused))

    def _is_fused(self, module: Any) -> bool:
        has_experts = hasattr(module, "moe_config") and any(name.startswith("w13_") for name in module._parameters)
        return has_experts or isinstance(module, QKVParallelLinear | MergedColumnParallelLinear)

    def _experts_loaded(self, module: Any, name: str, given: dict[str, Any], part: Any) -> Iterable[Any]:
        parameter, weight = list(given.values())[:2]
        has_every_expert = weight.dim() >= parameter.dim() > 1
        if not has_every_expert:
            return [(given["expert_id"], part)]
        if name.endswith("w13_weight") and part in ("w1", "w3"):
            return [(expert, part) for expert in range(module.moe_config.num_experts)]
        return [None]

    def _missing_parts(self, module: Any, name: str, parts: set[Any]) -> Iterator[str]:
        if isinstance(module, QKVParallelLinear):
            yield from (f"the {part} part" for part in "qkv" if part not in parts)
        elif isinstance(module, MergedColumnParallelLinear):
            sizes = module.output_sizes[:-1] if ends_in_padding(self._model, name) else module.output_sizes
            yield from (f"part {n + 1}" for n, size in enumerate(sizes) if size and n not in parts)
        else:
            config = module.moe_config
            is_gated = name.rpartition(".")[2].startswith("w13_") and config.is_act_and_mul
            expected = ["w1", "w3"] if is_gated else sorted({part for _, part in parts})
            # Redundant experts are copies of the first ones, and vLLM loads only one of those that a rank has.
            slots = {n for n in range(config.num_experts) if module._map_global_expert_id_to_local_expert_id(n) != -1}
            filled = {(slot % config.num_logical_experts, part) for slot, part in parts if slot in slots}
            for expert in sorted({slot % config.num_logical_experts for slot in slots}):
                lacking = (part for part in expected if (expert, part) not in filled)
                yield from (f"expert {expert}'s {EXPERT_PARTS.get(part, part)}" for part in lacking)
