"""Builds the continuous-batching pipeline from the worker's arguments."""

import argparse
from typing import Any

import openvino
import openvino_genai as genai

from . import files


def choose_device(given: str) -> str:
    """Resolves `auto` to a discrete GPU, or else an integrated one, or else the CPU."""
    if given != "auto":
        return given
    core = openvino.Core()
    gpus = [name for name in core.available_devices if name.startswith("GPU")]
    gpus.sort(key=lambda name: "DISCRETE" not in str(core.get_property(name, "DEVICE_TYPE")))
    return str(next(iter(gpus), "CPU"))


def _eviction_config(
    aggregation_mode: str = "NORM_SUM", kv_crush_config: dict[str, Any] | None = None, **sizes: Any
) -> Any:
    config = genai.CacheEvictionConfig(aggregation_mode=getattr(genai.AggregationMode, aggregation_mode), **sizes)
    if (crush := kv_crush_config) is not None:
        mode = getattr(genai.KVCrushAnchorPointMode, crush.get("anchor_point_mode", "RANDOM"))
        config.kvcrush_config = genai.KVCrushConfig(crush.get("budget", 0), mode, crush.get("rng_seed", 0))
    return config


def _sparse_config(mode: str = "TRISHAPE", **numbers: Any) -> Any:
    return genai.SparseAttentionConfig(mode=getattr(genai.SparseAttentionMode, mode), **numbers)


def _scheduler_config(settings: dict[str, Any]) -> Any:
    scheduler = genai.SchedulerConfig()
    for name, value in settings.items():
        if name == "cache_eviction_config":
            scheduler.use_cache_eviction = True
            value = _eviction_config(**value)
        elif name == "sparse_attention_config":
            scheduler.use_sparse_attention = True
            value = _sparse_config(**value)
        setattr(scheduler, name, value)
    return scheduler


def build(args: argparse.Namespace) -> Any:
    names = ("cache_size", "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching")
    settings = {name: getattr(args, name) for name in names} | args.scheduler_config
    properties = files.properties(args)
    if args.draft_models_path:
        # Without a scheduler config of its own, the draft model shares the main model's cache.
        own = (
            {"scheduler_config": _scheduler_config(settings | given)} if (given := args.draft_scheduler_config) else {}
        )
        properties["draft_model"] = genai.draft_model(args.draft_models_path, args.draft_device or args.device, **own)
    with files.model_folder(args) as folder:
        return genai.ContinuousBatchingPipeline(folder, _scheduler_config(settings), args.device, properties)
