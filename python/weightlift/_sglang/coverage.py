"""The check for missing weights, in terms of SGLang's layers."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sglang.srt.layers.linear import MergedColumnParallelLinear, QKVParallelLinear

from .._plugin.coverage import EXPERT_PARTS, WriteTracker

# What a quantisation method registers because its format can have it, whether or not this model does.
_OPTIONAL = re.compile(
    r"(w13_|w2_)?(input_\w+|\w*g_idx(_sort_indices)?|qzeros|weight_(zero_point|offset|shape)|pre_quant_scale)"
    r"|w(13|2)_\w*(bias|alpha|scale1|int4_scale|fp8_scale)"
)
# What a draft is given of the target's after loading, unless it has its own.
_SHARED_WITH_TARGET = ("lm_head", "shared_head.head", "embed_tokens", "word_embeddings")


class Coverage(WriteTracker):
    def __init__(self, model: Any, model_config: Any, stored: Iterable[str]) -> None:
        super().__init__(model, stored)
        self._model_config = model_config

    def check(self, first_load: set[str] | None) -> tuple[set[str], list[str]]:
        """Returns the names that were loaded, and a description of each thing that should have been and was not.

        An update need fill only what the `first_load` did, since repacking has made parameters of its own since.
        """
        loaded = self._loaded(None)
        unused = set(self._unused(loaded))
        if first_load is not None:
            unused |= {name for name, _ in (*self._model.named_parameters(), *self._model.named_buffers())} - first_load
        return loaded, self._problems(loaded, unused)

    def _unused(self, loaded: set[str]) -> Iterator[str]:
        """Yields the names of the parameters that a checkpoint need not fill."""
        optional: dict[tuple[type, type, str], set[str]] = defaultdict(set)
        for prefix, module in self._model.named_modules():
            method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
            for name, parameter in module.named_parameters(prefix, recurse=False):
                role = name.rpartition(".")[2]
                if getattr(parameter, "_skip_weight_check", False) or self._is_replaced(prefix):
                    yield name
                elif method is not None and _OPTIONAL.fullmatch(role):
                    optional[type(module), type(method), role].add(name)
            # Such a layer of Gemma takes its keys and values from an earlier one.
            if getattr(module, "is_kv_shared_layer", False):
                names = (name for name, _ in module.named_parameters(prefix))
                yield from (name for name in names if ".k_norm." in name or (".qkv_proj." in name and name in loaded))
        # An optional parameter counts as missing only if others of its kind were loaded.
        yield from (name for names in optional.values() if names.isdisjoint(loaded) for name in names)

    def _is_replaced(self, prefix: str) -> bool:
        """Whether the module's weights are replaced after loading, or never computed with."""
        if self._model_config.is_draft_model:
            return prefix.endswith(_SHARED_WITH_TARGET)
        return not self._model_config.is_generation and prefix.endswith("lm_head")

    def _is_fused(self, module: Any) -> bool:
        return isinstance(module, QKVParallelLinear | MergedColumnParallelLinear) or _has_experts(module)

    def _set_loader(self, parameter: Any, loader: Callable[..., Any]) -> None:
        # A quantised parameter has `weight_loader` as a property with no setter.
        is_property = isinstance(getattr(type(parameter), "weight_loader", None), property)
        setattr(parameter, "_weight_loader" if is_property else "weight_loader", loader)

    def _experts_loaded(self, module: Any, name: str, given: dict[str, Any], part: Any) -> Iterable[Any]:
        parameter, weight = list(given.values())[:2]
        if given["expert_id"] is None or weight.dim() >= parameter.dim() > 1 or not _has_experts(module):
            return [None]
        return [(slot, part) for slot in module._weight_loader_expert_ids(parameter, given["expert_id"])]

    def _missing_parts(self, module: Any, name: str, parts: set[Any]) -> Iterator[str]:
        role = name.rpartition(".")[2]
        if isinstance(module, QKVParallelLinear):
            yield from (f"the {part} part" for part in "qkv" if part not in parts)
        elif isinstance(module, MergedColumnParallelLinear):
            yield from (f"part {n + 1}" for n, size in enumerate(module.output_sizes) if size and n not in parts)
        # The loader for experts that are stacked in one tensor is given no expert's number.
        elif all(isinstance(part, tuple) for part in parts) and not _OPTIONAL.fullmatch(role):
            seen = {part for _, part in parts}
            is_gated = role.startswith("w13_") and module.moe_runner_config.is_gated and seen <= {"w1", "w3"}
            expected = ["w1", "w3"] if is_gated else sorted(seen) or ["w2"]
            kind = "expert" if module.num_local_experts == module.num_experts else "this rank's expert"
            for slot in range(min(len(getattr(module, role)), module.num_local_experts)):
                lacking = (part for part in expected if (slot, part) not in parts)
                yield from (f"{kind} {slot}'s {EXPERT_PARTS.get(part, part)}" for part in lacking)


def _has_experts(module: Any) -> bool:
    return hasattr(module, "_weight_loader_expert_ids")
