"""Turns a checkpoint's layers into random tensors in each quantisation's format."""

import torch

FP8 = torch.float8_e4m3fn


def _noise(dtype, *shape):
    if dtype.is_floating_point:
        return (torch.rand(shape) / 30 + 0.01).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def _gptq(rows, columns):
    return {
        "qweight": _noise(torch.int32, columns // 8, rows),
        "qzeros": torch.full((columns // 128, rows // 8), 0x77777777, dtype=torch.int32),
        "scales": _noise(torch.bfloat16, columns // 128, rows),
        "g_idx": torch.arange(columns, dtype=torch.int32) // 128,
    }


def _awq(rows, columns):
    return {
        "qweight": _noise(torch.int32, columns, rows // 8),
        "qzeros": _noise(torch.int32, columns // 128, rows // 8),
        "scales": _noise(torch.bfloat16, columns // 128, rows),
    }


def _by_channel(dtype):
    return lambda rows, columns: {"weight": _noise(dtype, rows, columns), "weight_scale": torch.rand(rows, 1) / 500}


def _fp8_static(rows, columns):
    return {"weight": _noise(FP8, rows, columns), "weight_scale": torch.rand(()), "input_scale": torch.tensor(0.5)}


def _fp8_blocks(rows, columns):
    return {"weight": _noise(FP8, rows, columns), "weight_scale_inv": torch.rand(rows // 128, columns // 128)}


def _packed_int4(rows, columns):
    return {
        "weight_packed": _noise(torch.int32, rows, columns // 8),
        "weight_scale": _noise(torch.bfloat16, rows, columns // 128),
        "weight_shape": torch.tensor([rows, columns]),
    }


def _fp4(weight, *scalars, block=16, scale=FP8):
    def layer(rows, columns):
        blocks = {
            weight: _noise(torch.uint8, rows, columns // 2),
            "weight_scale": _noise(scale, rows, columns // block),
        }
        return blocks | {name: torch.rand(()) for name in scalars}

    return layer


def _compressed(form, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    ignored = ["lm_head", "re:.*mlp.gate$"]
    return {"quant_method": "compressed-tensors", "format": form, "ignore": ignored, "config_groups": {"all": group}}


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": ["lm_head", "*mlp.gate"]}


def _quark(dtype):
    weight = {"dtype": dtype, "qscheme": "per_channel", "ch_axis": 0, "is_dynamic": False, "symmetric": True}
    activations = {**weight, "ch_axis": 1, "is_dynamic": True}
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "exclude": ["lm_head", "re:.*mlp.gate$"],
        "global_quant_config": {"weight": weight, "input_tensors": activations},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
    }


def _quark_layer(dtype):
    return lambda rows, columns: {"weight": _noise(dtype, rows, columns), "weight_scale": torch.rand(rows)}


_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
_NVFP4 = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "tensor_group", "group_size": 16}
_MXFP4 = {**_NVFP4, "strategy": "group", "group_size": 32, "scale_dtype": "uint8"}
_FP8 = {"quant_method": "fp8", "ignored_layers": [f"model.layers.{n}.mlp.gate" for n in range(2)]}
_GPTQ = {"bits": 4, "group_size": 128, "sym": True}

FORMATS = {
    "gptq": (_gptq, {"quant_method": "gptq", "desc_act": False, **_GPTQ}),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}),
    "auto-round": (_gptq, {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", **_GPTQ}),
    "fp8": (_fp8_static, {**_FP8, "activation_scheme": "static"}),
    "fp8-blocks": (
        _fp8_blocks,
        {**_FP8, "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "compressed-int8": (
        _by_channel(torch.int8),
        _compressed("int-quantized", {**_INT8, "strategy": "channel"}, {**_INT8, "strategy": "token", "dynamic": True}),
    ),
    "compressed-fp8": (
        _fp8_static,
        _compressed("float-quantized", {**_FLOAT8, "strategy": "tensor"}, {**_FLOAT8, "strategy": "tensor"}),
    ),
    "compressed-w4a16": (_packed_int4, _compressed("pack-quantized", _INT4)),
    "compressed-nvfp4": (
        _fp4("weight_packed", "weight_global_scale", "input_global_scale"),
        _compressed("nvfp4-pack-quantized", _NVFP4, {**_NVFP4, "dynamic": "local"}),
    ),
    "compressed-nvfp4a16": (_fp4("weight_packed", "weight_global_scale"), _compressed("nvfp4-pack-quantized", _NVFP4)),
    "compressed-mxfp4": (
        _fp4("weight_packed", block=32, scale=torch.uint8),
        _compressed("mxfp4-pack-quantized", _MXFP4),
    ),
    "modelopt-fp8": (_fp8_static, _modelopt("FP8")),
    "modelopt-nvfp4": (_fp4("weight", "weight_scale_2", "input_scale"), _modelopt("NVFP4")),
    "modelopt-w4a16": (_fp4("weight", "weight_scale_2"), _modelopt("W4A16_NVFP4")),
    "modelopt-mxfp8": (
        lambda rows, columns: {
            "weight": _noise(FP8, rows, columns),
            "weight_scale": _noise(torch.uint8, rows, columns // 32),
        },
        _modelopt("MXFP8"),
    ),
    "quark-int8": (_quark_layer(torch.int8), _quark("int8")),
    "quark-fp8": (_quark_layer(FP8), _quark("fp8_e4m3")),
}


def quantise(tensors, name):
    """Replaces each projection's weight, and returns the `quantization_config`."""
    layer, settings = FORMATS[name]
    for weight in [weight for weight in tensors if weight.endswith("_proj.weight")]:
        parts = layer(*tensors.pop(weight).shape)
        tensors |= {weight.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    return settings
