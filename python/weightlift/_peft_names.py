"""Matches the names in an adapter's file to the tensors of a PEFT model.

A model has `q_proj.lora_A.default.weight` where the file has `q_proj.lora_A.weight`, and other kinds of adapter differ
in other ways. So PEFT is asked what it would save.
"""

import sys
from collections.abc import Collection
from typing import Any

from ._errors import invalid

PREFIX = "base_model.model."
"""How PEFT starts the name of each tensor that it saves."""
_HINT = "call `peft.set_peft_model_state_dict(model, weightlift.load(source))`"


def as_saved(module: Any, state: dict[str, Any], stored: Collection[str]) -> dict[str, Any]:
    """The active adapter's tensors by their names in its file, if `stored` has such names. Otherwise it is `state`."""
    peft: Any = sys.modules.get("peft")
    configs = getattr(module, "peft_config", None)
    if peft is None or not isinstance(configs, dict) or not configs or all(name in state for name in stored):
        return state
    # It is a method in transformers' models, and a property in PEFT's.
    active = getattr(module, "active_adapters", list(configs))
    active = active() if callable(active) else active
    # The default for the embeddings would ask the Hub whether the vocabulary has grown.
    saved = peft.get_peft_model_state_dict(module, dict(state), active[0], save_embedding_layers=False)
    if configs[active[0]].is_prompt_learning:
        saved["prompt_embeddings"] = module.prompt_encoder[active[0]].embedding.weight
    # Only a `PeftModel` has the prefix itself, but transformers' models save it too.
    lacks_prefix = not isinstance(module, peft.PeftModel) and any(name.startswith(PREFIX) for name in stored)
    prefix = PREFIX * lacks_prefix
    found = {prefix + name: tensor for name, tensor in saved.items()}
    if not any(name in found and name not in state for name in stored):
        return state

    if len(active) > 1:
        raise invalid(f"the model has {len(active)} active adapters", "choose the one to fill with `set_adapter`")
    if any(getattr(part, "merged_adapters", None) for part in module.modules()):
        raise invalid("the model has an adapter merged into its weights", "call its `unmerge_adapter()` first")
    own = {id(tensor) for tensor in state.values()}
    if derived := [name for name, tensor in found.items() if id(tensor) not in own]:
        raise invalid(f"PEFT computes {derived[0]!r} when it saves, so that cannot be filled in place", _HINT)
    # An adapter may bring some of the base model's tensors too, such as embeddings for a larger vocabulary.
    return {prefix + name: tensor for name, tensor in state.items() if prefix + name in stored} | found
