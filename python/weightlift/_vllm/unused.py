"""Knows which of a model's parameters vLLM never computes with, so that a checkpoint need not fill them."""

from collections.abc import Iterator
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group


def unused_parameters(model: Any, model_config: Any) -> set[str]:
    """The names of the parameters that a checkpoint need not fill.

    Call it after loading, when a draft model knows whether it has a head and embeddings of its own.
    """
    unused = set(_replaced_in_a_draft(model)) if model_config.runner_type == "draft" else set()
    for prefix, module in model.named_modules():
        for name, _ in module.named_parameters(prefix, recurse=False):
            if _is_unused_by_quantisation(module, name.rpartition(".")[2].removeprefix("w13_").removeprefix("w2_")):
                unused.add(name)
    return unused


def ends_in_padding(model: Any, parameter_name: str) -> bool:
    """Whether the last part of this merged layer only rounds its size up for a kernel."""
    parent = model.get_submodule(".".join(parameter_name.split(".")[:-2]))
    last = model.get_submodule(parameter_name.rpartition(".")[0]).output_sizes[-1]
    paddings = (getattr(parent, name, 0) for name in ("in_proj_padding", "pad_size"))
    return any(padding and last in (padding, padding * getattr(parent, "tp_size", 1)) for padding in paddings)


def _replaced_in_a_draft(model: Any) -> Iterator[str]:
    """Yields the names of a draft model's parameters that vLLM replaces or ignores.

    EAGLE and MTP drafts are given the target's head and embeddings after loading, unless they brought their own.
    """
    config = get_current_vllm_config()
    if not (speculative := config.speculative_config) or not speculative.use_eagle():
        return
    vocabulary = getattr(speculative.draft_model_config.hf_config, "draft_vocab_size", None)
    has_targets_vocabulary = vocabulary in (None, speculative.target_model_config.get_vocab_size())
    shares_head = has_targets_vocabulary and not getattr(model, "has_own_lm_head", False)
    # The embeddings lie on the first pipeline stage, and the draft on the last. Only the newer runner bridges that.
    is_bridged = config.use_v2_model_runner and hasattr(model, "has_own_embed_tokens")
    can_share_embeddings = get_pp_group().world_size == 1 or is_bridged
    shares_embeddings = can_share_embeddings and not getattr(model, "has_own_embed_tokens", False)
    for prefix, module in model.named_modules():
        is_head = prefix.endswith(("lm_head", "shared_head.head"))
        is_embedding = prefix.endswith("embed_tokens")
        if (is_head and shares_head) or (is_embedding and shares_embeddings):
            yield from (name for name, _ in module.named_parameters(prefix))
        # DFlash uses the mask token's own embedding unless the draft has a file with another.
        if not getattr(module, "has_separate_mask_embedding", True):
            yield f"{prefix}.mask_embedding".lstrip(".")
    if has_targets_vocabulary:
        yield "draft_id_to_target_id"


def _is_unused_by_quantisation(module: Any, role: str) -> bool:
    """Whether a quantised layer's parameter with this `role` is registered but never used.

    A quantisation method registers all that its format can have, and later drops what a model has turned off.
    """
    method = getattr(module, "quant_method", None)
    if method is None:
        return False
    owners = (getattr(module, "scheme", None), method, getattr(method, "quant_config", None))

    def has_flag(name: str, value: Any = True) -> bool:
        return any(getattr(owner, name, not value) is value for owner in owners)

    is_quark_int8 = any(type(owner).__name__.startswith("QuarkW8A8Int8") for owner in owners)
    match role:
        case "bias":
            return hasattr(module, "moe_config") and not module.moe_config.has_bias
        case "input_scale" | "input_global_scale":
            has_plain_activations = getattr(getattr(method, "spec", None), "activation", True) is None
            return has_plain_activations or has_flag("use_a16") or has_flag("per_token_activation")
        case "input_zero_point" | "weight_zero_point" if is_quark_int8:
            # Its kernels take zero points only for the asymmetric activations of a linear layer.
            return role == "weight_zero_point" or not has_flag("input_symmetric", False)
        case "qzeros" | "weight_zero_point":
            return has_flag("is_sym") or has_flag("is_symmetric")
        case "g_idx" | "g_idx_sort_indices":
            return has_flag("desc_act", False)
        case "weight_shape":
            return True
    return False
