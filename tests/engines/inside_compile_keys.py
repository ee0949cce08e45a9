"""Prints the keys that a worker would have, for each model and its settings, without starting one."""

import json
import sys

import torch
from vllm import EngineArgs

from weightlift._vllm import compile_keys


def config_of(folder, **options):
    return EngineArgs(folder, load_format="weightlift", skip_tokenizer_init=True, **options).create_engine_config()


def variant(config, fill=0.0, size=4, scale=1.0, address=1 << 40):
    layer = torch.nn.Linear(4, size)
    layer.weight.data.fill_(fill)
    layer.scale, layer.address = scale, address
    return [compile_keys.variant(config, [layer]), compile_keys.summary(config)]


def language_model_summary(folder):
    """What vLLM's key holds for the language model inside a multimodal one."""
    compile_keys.key(config := config_of(folder))
    return compile_keys.summary(config.with_hf_config(config.model_config.hf_config))


base, sibling, deeper = sys.argv[1:]
keys = {
    "base": config_of(base),
    "sibling": config_of(sibling, served_model_name="other", revision="v2", kv_cache_memory_bytes=1 << 28),
    "deeper": config_of(deeper),
    "dtype": config_of(base, dtype="float32"),
    "batch": config_of(base, max_num_batched_tokens=999),
}
config = keys["base"]
keys = {name: compile_keys.key(each) for name, each in keys.items()}
compile_keys.machine.processor = lambda: ["another"]
keys["processor"] = compile_keys.key(config)
variants = {
    "base": variant(config),
    "values": variant(config, fill=1.0, address=1 << 41),
    "shape": variant(config, size=8),
    "scale": variant(config, scale=2.0),
}
inner = [language_model_summary(folder) for folder in (base, sibling, deeper)]
print(json.dumps({"keys": keys, "variants": variants, "inner": inner}))
