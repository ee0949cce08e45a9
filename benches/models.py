"""Writes checkpoints with the tensor names and shapes of real architectures, and seeded contents."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

GIB = 1 << 30
Layout = list[tuple[str, tuple[int, ...]]]


def dense_layer(prefix: str) -> Layout:
    """Llama 3.2 3B's: a few large tensors."""
    hidden, kv, mlp = 3072, 1024, 8192
    shapes = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **{f"self_attn.{name}_proj": (hidden if name in "qo" else kv, hidden) for name in "qkvo"},
        **{f"mlp.{name}_proj": (mlp, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, mlp),
    }
    return [(f"{prefix}.{name}.weight", shape) for name, shape in shapes.items()]


def moe_layer(prefix: str) -> Layout:
    """Like Qwen3-MoE's: hundreds of small tensors."""
    hidden, mlp, experts = 1024, 128, 128
    shapes: dict[str, tuple[int, ...]] = {"input_layernorm": (hidden,), "mlp.gate": (experts, hidden)}
    shapes |= {"post_attention_layernorm": (hidden,), "self_attn.q_norm": (128,), "self_attn.k_norm": (128,)}
    shapes |= {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    for expert in range(experts):
        shapes |= {f"mlp.experts.{expert}.{name}_proj": (mlp, hidden) for name in ("gate", "up")}
        shapes[f"mlp.experts.{expert}.down_proj"] = (hidden, mlp)
    return [(f"{prefix}.{name}.weight", shape) for name, shape in shapes.items()]


# What vLLM and transformers need to serve the models.
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "tie_word_embeddings": True,
}
QWEN_MOE = {
    **LLAMA,
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 1024,
    "moe_intermediate_size": 128,
    "num_attention_heads": 8,
    "num_experts": 128,
}
GLM_MOE = {
    **QWEN_MOE,
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "tie_word_embeddings": False,
    "n_routed_experts": 128,
    "n_shared_experts": 0,
    "first_k_dense_replace": 0,
    "head_dim": 128,
    "use_qk_norm": True,
}


def nbytes(layout: Layout) -> int:
    return sum(2 * math.prod(shape) for _, shape in layout)


def shards(layout: Layout, limit: float) -> Iterator[Layout]:
    start = size = 0
    for end, (_, shape) in enumerate(layout):
        if end > start and size + 2 * math.prod(shape) > limit:
            yield layout[start:end]
            start, size = end, 0
        size += 2 * math.prod(shape)
    yield layout[start:]


def write_shard(path: Path, layout: Layout, seed: int) -> None:
    random = np.random.default_rng(seed)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name, shape in layout:
        start, size = size, size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, size, 64 << 20):
            bits = random.integers(0, 1 << 16, min(64 << 20, size - start) // 2, dtype=np.uint16)
            # Sign, mantissa and three exponent bits vary: magnitudes from 2^-7 to 2.
            file.write(((bits & 0x83FF) | 0x3C00).tobytes())


def write(folder: Path, parts: list[Layout], config: dict[str, object]) -> None:
    folder.mkdir()
    names = [f"model-{number + 1:05}-of-{len(parts):05}.safetensors" for number in range(len(parts))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(write_shard, (folder / name for name in names), parts, range(len(parts))))
    weight_map = {tensor: name for name, part in zip(names, parts, strict=True) for tensor, _ in part}
    index = {"metadata": {"total_size": sum(map(nbytes, parts))}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(config))


def once(path: Path, make: Callable[[Path], object]) -> Path:
    """Makes the file or folder unless an earlier run finished it."""
    if not path.exists():
        unfinished = path.with_name("unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.unlink(missing_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(unfinished)
        unfinished.rename(path)
    return path


def model(bucket: Path, shape: str, gib: float) -> Path:
    layer, hidden = {"dense": (dense_layer, 3072), "moe": (moe_layer, 1024)}[shape]
    layout: Layout = [("model.embed_tokens.weight", (32000, hidden)), ("model.norm.weight", (hidden,))]
    layers = max(1, math.ceil((gib * GIB - nbytes(layout)) / nbytes(layer(""))))
    layout += [tensor for number in range(layers) for tensor in layer(f"model.layers.{number}")]
    config = {**(LLAMA if shape == "dense" else QWEN_MOE), "num_hidden_layers": layers}
    parts = list(shards(sorted(layout), 0.6 * GIB))
    return once(bucket / f"{shape}-{gib:g}", lambda path: write(path, parts, config))


def with_mtp_layer(bucket: Path, gib: float) -> Path:
    """Like GLM-4.5: a mixture of experts whose last layer is a draft model's."""
    layout: Layout = [(f"{name}.weight", (32000, 1024)) for name in ("model.embed_tokens", "lm_head")]
    layers = max(2, math.ceil((gib * GIB - nbytes(layout)) / nbytes(moe_layer(""))))
    for prefix in (f"model.layers.{number}" for number in range(layers)):
        layout += [*moe_layer(prefix), (f"{prefix}.mlp.gate.e_score_correction_bias", (128,))]
    norms = ("model.norm", *(f"{prefix}.{name}" for name in ("enorm", "hnorm", "shared_head.norm")))
    layout += [*((f"{name}.weight", (1024,)) for name in norms), (f"{prefix}.eh_proj.weight", (1024, 2048))]
    config = {**GLM_MOE, "num_hidden_layers": layers - 1, "num_nextn_predict_layers": 1}
    parts = list(shards(sorted(layout), 0.6 * GIB))
    return once(bucket / f"mtp-{gib:g}", lambda path: write(path, parts, config))


def many_tensors(bucket: Path, tensors: int) -> Path:
    """200 shards of tensors so small that only their headers count."""

    def shard(number: int) -> Layout:
        return [(f"model.layers.{number}.mlp.experts.{n}.down_proj.weight", (8, 8)) for n in range(tensors // 200)]

    return once(bucket / f"many-{tensors}", lambda path: write(path, [shard(number) for number in range(200)], {}))
