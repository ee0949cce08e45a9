"""The plugin, in real SGLang on a CPU, against SGLang's default loader. None of its compiled kernels runs."""

import json
import shutil

import pytest
import torch
from forks import SGLANG, Failed, Forks, program
from safetensors.torch import load_file, save_file
from served import write_lora

OURS = {"load_format": "weightlift"}
EXPERTS = {"kind": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DEEPSEEK = {"kind": "deepseek_v3", "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
DEEPSEEK |= {"first_k_dense_replace": 1, "moe_intermediate_size": 128, "q_lora_rank": 64, "num_key_value_heads": 4}
DEEPSEEK |= {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
DEEPSEEK |= {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}}
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    forks = Forks(program("sglang"), "engines/inside_sglang.py", tmp_path_factory.mktemp("home"), **SGLANG)
    yield forks
    forks.close()


@pytest.fixture(scope="module")
def llama(sglang, tmp_path_factory):
    """A folder, and the default loader's parameters and output from it."""
    sglang.write(folder := tmp_path_factory.mktemp("llama"))
    return folder, sglang.generate(folder)


def rewrite(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_real_model_has_the_same_parameters_and_tokens(sglang, real_model, minio):
    expected = sglang.generate(folder := real_model("chat"))
    assert len(expected[0][0]) > 100
    assert sglang.generate(minio.upload(folder, "sglang", "smol"), skip_tokenizer_init=False, **OURS) == expected


@pytest.mark.parametrize("where", ["disk", "http", "whole tensors"])
def test_each_way_of_reading_gives_the_same_parameters(sglang, llama, bucket, files, where):
    folder = shutil.copytree(llama[0], bucket / "model")
    extra = json.dumps({"whole_tensors": where == "whole tensors"})
    source = f"{files.url}/bucket/model/" if where == "http" else folder
    assert sglang.parameters(source, model_loader_extra_config=extra, **OURS) == llama[1][0]


@pytest.mark.parametrize(
    "config",
    [
        EXPERTS,
        DEEPSEEK,
        {"kind": "qwen2", "tie_word_embeddings": True},
        {"kind": "phi3", "pad_token_id": 0},
        {"quantisation": "compressed-int8"},
    ],
    ids=lambda config: config.get("kind", "int8"),
)
def test_other_kinds_of_model_have_the_same_parameters(sglang, tmp_path, config):
    sglang.write(tmp_path, **config)
    assert sglang.parameters(tmp_path, **OURS) == sglang.parameters(tmp_path)


@pytest.mark.parametrize(
    ("config", "arguments"),
    [({}, {"tp_size": 2}), ({}, {"pp_size": 2}), (EXPERTS, {"tp_size": 2, "ep_size": 2})],
    ids=["tensor", "pipeline", "expert"],
)
def test_two_ranks_get_their_shares_and_fetch_each_byte_once(sglang, bucket, files, config, arguments):
    sglang.write(folder := bucket / "model", vocab_size=16384, **config)
    first, second = sglang.parameters("s3://bucket/model", **arguments, **OURS)
    assert [first, second] == sglang.parameters(folder, **arguments) and first != second
    assert 1 <= files.bytes_sent / (folder / "model.safetensors").stat().st_size <= 1.1


@pytest.mark.parametrize(
    ("config", "absent", "named"),
    [
        ({}, "self_attn.k_proj.weight", "the k part of 'model.layers.1.self_attn.qkv_proj.weight'"),
        ({}, "mlp.up_proj.weight", "part 2 of 'model.layers.1.mlp.gate_up_proj.weight'"),
        ({}, "input_layernorm.weight", "nothing for 'model.layers.1.input_layernorm.weight'"),
        ({"quantisation": "compressed-int8"}, "self_attn.v_proj.weight_scale", "the v part of .*weight_scale"),
        (EXPERTS, "mlp.experts.2.up_proj.weight", "expert 2's up of"),
    ],
    ids=["k", "up", "norm", "scale", "expert"],
)
def test_a_missing_tensor_is_refused_by_name(sglang, tmp_path, config, absent, named):
    sglang.write(tmp_path, **config)
    rewrite(tmp_path, lambda tensors: tensors.pop(f"model.layers.1.{absent}"))
    with pytest.raises(Failed, match=named):
        sglang.parameters(tmp_path, **OURS)
    if "layernorm" in absent:
        assert sglang.parameters(tmp_path, model_loader_extra_config='{"strict": false}', **OURS)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_update_takes_new_weights_and_a_bad_one_changes_nothing(sglang, llama, bucket, ranks):
    shutil.copytree(llama[0], bucket / "first")
    sglang.write(bucket / "second", seed=1)
    rewrite(shutil.copytree(llama[0], bucket / "partial"), lambda it: it.pop("model.layers.0.self_attn.k_proj.weight"))
    paths = [f"s3://bucket/{name}" for name in ("second", "absent", "partial")]
    messages, outputs = zip(*sglang.update("s3://bucket/first", paths, tp_size=ranks, **OURS), strict=True)
    expected = sglang.generate(bucket / "second", tp_size=ranks)[1]
    assert list(outputs) == [expected] * 3 and expected != llama[1][1]
    assert "Succeeded" in messages[0] and "s3://bucket/absent" in messages[1]
    assert "the k part" in messages[2] and "Rolled back" in messages[2]


def test_a_draft_is_loaded_from_its_own_source_and_needs_no_head(sglang, llama, bucket):
    def keep_one_layer(tensors):
        kept = {name.removeprefix("model."): each for name, each in tensors.items() if ".layers.0." in name}
        del kept["layers.0.input_layernorm.weight"]
        embeddings = {"embed_tokens.weight": tensors["model.embed_tokens.weight"]}
        tensors.clear()
        tensors.update(kept | embeddings | {"fc.weight": torch.randn(256, 512).bfloat16()})
        tensors["fc.bias"] = torch.randn(256).bfloat16()

    sglang.write(draft := bucket / "draft", seed=2, num_hidden_layers=1)
    config = json.loads((draft / "config.json").read_text()) | {"architectures": ["LlamaForCausalLMEagle"]}
    (rewrite(draft, keep_one_layer) / "config.json").write_text(json.dumps(config))

    def load(source, **options):
        eagle = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": source}
        target, own = sglang.parameters(llama[0], models=2, **eagle, **options)
        return target, {name: digest for name, digest in own.items() if name != "lm_head.weight"}

    expected = load(draft)
    assert load("s3://bucket/draft", **OURS) == expected
    assert load("s3://bucket/draft", speculative_draft_load_format="weightlift") == expected
    assert load(draft, speculative_draft_load_format="auto", **OURS) == expected


def test_an_adapter_works_as_with_the_default_loader(sglang, llama, tmp_path):
    write_lora(llama[0], adapter := tmp_path / "lora", as_gguf=False, layers=2)
    options = {"adapter": adapter, "lora_backend": "torch_native"}
    assert sglang.generate(llama[0], **options, **OURS)[1] == sglang.generate(llama[0], **options)[1] != llama[1][1]


def test_the_model_is_named_by_its_source_and_sglang_can_look_up_its_tensors(sglang, bucket, files):
    sglang.write(folder := bucket / "model", **DEEPSEEK)
    names = dict.fromkeys(load_file(folder / "model.safetensors"), "part.safetensors")
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    found = sglang.resolved(source := f"{files.url}/bucket/model/", **OURS)
    assert (found["served_model_name"], found["type_of_experts"]) == (source, "BF16")
    assert found["bytes"] < (folder / "part.safetensors").stat().st_size / 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_loader_extra_config": '{"concurency": 4}'}, "did you mean 'concurrency'"),
        ({"model_loader_extra_config": "[1"}, "not a JSON object"),
        ({"model_checksum": ""}, "--model-checksum needs"),
    ],
)
def test_a_bad_option_is_named_before_any_rank_starts(sglang, llama, options, message):
    with pytest.raises(Failed, match=message):
        sglang.resolved(llama[0], **options, **OURS)


def test_other_load_formats_are_left_alone(sglang, llama):
    found = sglang.resolved(llama[0], model_loader_extra_config='{"num_threads": 2}')
    assert found["model_path"] == found["served_model_name"] == str(llama[0]) and not found["loader"]
    assert (found["load_format"], found["model_loader_extra_config"]) == ("auto", '{"num_threads": 2}')


def test_under_the_manager_a_share_is_one_of_the_whole_gpu(sglang, llama):
    assert sglang.fraction_on_a_gpu(llama[0], 40, 80, mem_fraction_static=0.25) == [0.5, 0.5]
