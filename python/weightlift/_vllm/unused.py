"""Knows which of a model's parameters vLLM never computes with, so that a checkpoint need not fill them."""

from collections.abc import Iterator
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding


def unused_parameters(model: Any, model_config: Any) -> set[str]:
    """To be asked after loading, when a draft knows whether it has a head and embeddings of its own."""
    unused = set(_replaced_in_a_draft(model)) if model_config.runner_type == "draft" else set()
    for prefix, module in model.named_modules():
        for name, _ in module.named_parameters(prefix, recurse=False):
            if _is_a_placeholder(module, name.rpartition(".")[2].removeprefix("w13_").removeprefix("w2_")):
                unused.add(name)
    return unused


def _replaced_in_a_draft(model: Any) -> Iterator[str]:
    """EAGLE and MTP drafts are given the target's head and embeddings after loading, unless they brought their own."""
    speculative = get_current_vllm_config().speculative_config
    if not speculative or not speculative.use_eagle():
        return
    shares_head = not getattr(model, "has_own_lm_head", False)
    # The embeddings lie on the first pipeline stage, and the draft on the last.
    shares_embeddings = not getattr(model, "has_own_embed_tokens", False) and get_pp_group().world_size == 1
    for prefix, module in model.named_modules():
        is_embedding = isinstance(module, VocabParallelEmbedding) and prefix.endswith("embed_tokens")
        if shares_head if isinstance(module, ParallelLMHead) else is_embedding and shares_embeddings:
            yield from (name for name, _ in module.named_parameters(prefix))
    # A draft with the target's vocabulary needs no table from its own tokens to the target's.
    vocabulary = getattr(speculative.draft_model_config.hf_config, "draft_vocab_size", None)
    if vocabulary in (None, speculative.target_model_config.get_vocab_size()):
        yield "draft_id_to_target_id"


def _is_a_placeholder(module: Any, role: str) -> bool:
    """A quantisation method registers all that its format can have, and later drops what a model has turned off."""
    method = getattr(module, "quant_method", None)
    if method is None:
        return False
    owners = (getattr(module, "scheme", None), method, getattr(method, "quant_config", None))

    def says(name: str, value: Any = True) -> bool:
        return any(getattr(owner, name, not value) is value for owner in owners)

    is_quark_int8 = any(type(owner).__name__.startswith("QuarkW8A8Int8") for owner in owners)
    match role:
        case "bias":
            return hasattr(module, "moe_config") and not module.moe_config.has_bias
        case "input_scale" | "input_global_scale":
            has_plain_activations = getattr(getattr(method, "spec", None), "activation", True) is None
            return has_plain_activations or says("use_a16") or says("per_token_activation")
        case "input_zero_point" | "weight_zero_point" if is_quark_int8:
            # Its kernels take zero points only for the asymmetric activations of a linear layer.
            return role == "weight_zero_point" or not says("input_symmetric", False)
        case "qzeros" | "weight_zero_point":
            return says("is_sym") or says("is_symmetric")
        case "g_idx" | "g_idx_sort_indices":
            return says("desc_act", False)
        case "weight_shape":
            return True
    return False
