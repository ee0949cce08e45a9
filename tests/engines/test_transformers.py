"""`weightlift.transformers`, against transformers' own loading."""

import json
import subprocess
from pathlib import Path

import pytest
from big import flip, write_sums
from forks import Failed, program
from huggingface_hub import snapshot_download
from registries import contents
from safetensors.torch import load_file, save_file
from servers import point_aws_at

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 4000}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
T5 = {"auto": "AutoModelForSeq2SeqLM", "d_model": 64, "d_ff": 96, "num_layers": 2, "vocab_size": 4000}
MOE = {**SMALL, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SOURCE = "s3://bucket/model"


@pytest.fixture
def folder(files, tmp_path, monkeypatch):
    point_aws_at(monkeypatch, files.url)
    return tmp_path / "bucket/model"


@pytest.mark.parametrize(
    ("kind", "config", "options"),
    [
        pytest.param("llama", {**SMALL, "tie_word_embeddings": True}, {}, marks=pytest.mark.smoke),
        ("llama", SMALL, {"dtype": "float32", "attn_implementation": "eager", "rms_norm_eps": 0.5}),
        ("t5", T5, {}),
        # T5 keeps some layers in f32, which must not pass through f16 on the way.
        ("t5", {**T5, "dtype": "float32"}, {"dtype": "float16"}),
        ("qwen3_moe", MOE, {}),
        ("mixtral", {**SMALL, "num_local_experts": 4}, {}),
        ("llama", {**SMALL, "auto": "AutoModelForCausalLM"}, {"auto": "LlamaForCausalLM"}),
    ],
)
def test_logits_are_equal_bit_for_bit(transformers, folder, kind, config, options):
    transformers.write(folder, kind, **config)
    options = {"auto": config.get("auto", "AutoModelForCausalLM"), **options}
    assert transformers.compare(SOURCE, folder, **options) == SOURCE


@pytest.mark.parametrize(
    ("name", "auto"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"), ("google-t5/t5-small", "AutoModelForSeq2SeqLM")],
)
def test_a_model_from_the_hub_is_equal_too(transformers, request, tmp_path, monkeypatch, name, auto):
    files = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": ["*/*"]}
    copy = snapshot_download(name, cache_dir=request.config.cache.mkdir("hub"), token=False, **files)
    transformers.compare(name, copy, auto)
    if "Instruct" in name:
        monkeypatch.setenv("TMPDIR", str(tmp_path))
        (ours, theirs), left = transformers.chat(f"hf://{name}", copy)
        assert (ours, left) == (theirs, [])


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_parameters_share_the_loaders_memory_unless_they_are_fused(transformers, folder, dtype):
    transformers.write(folder, "qwen3_moe", **MOE)
    copied = transformers.load(SOURCE, dtype=dtype)
    assert {name.rpartition("mlp.")[2] for name in copied} == {"experts.gate_up_proj", "experts.down_proj"}


def drop(folder, name):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    tensors = load_file(path := folder / index["weight_map"].pop(name))
    save_file({other: tensor.clone() for other, tensor in tensors.items() if other != name}, path)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("absent", ["self_attn.q_proj", "mlp.experts.2.up_proj"])
def test_a_missing_tensor_is_refused(transformers, folder, absent):
    transformers.write(folder, "qwen3_moe", **MOE)
    drop(folder, f"model.layers.1.{absent}.weight")
    with pytest.raises(Failed, match=f"(?s)MismatchError: the checkpoint does not match.*layers.1.{absent}"):
        transformers.load(SOURCE)


def test_a_new_head_needs_strict_off_and_a_missing_config_or_tokenizer_is_named(transformers, folder):
    transformers.write(folder, "llama", **SMALL)
    with pytest.raises(Failed, match=r"'score\.weight' is not in the checkpoint"):
        transformers.load(SOURCE, "AutoModelForSequenceClassification")
    assert transformers.load(SOURCE, "AutoModelForSequenceClassification", strict=False) == ["score.weight"]
    with pytest.raises(Failed, match="has no tokenizer"):
        transformers.chat(SOURCE, folder)
    (folder / "config.json").unlink()
    with pytest.raises(Failed, match=r"has no config\.json"):
        transformers.load(SOURCE)


def test_the_hubs_token_goes_to_no_other_server(transformers, folder, files):
    transformers.write(folder, "llama", **SMALL)
    transformers.load(f"{files.url}/bucket/model", token="hf_secret")
    assert files.log and not any("Authorization" in request.headers for request in files.log)


def test_a_model_from_a_registry_is_equal_too(transformers, folder, registry):
    transformers.write(folder, "llama", **SMALL)
    source = registry.image(contents(folder, "models/"))
    assert transformers.compare(source, folder, "AutoModelForCausalLM") == source


def test_the_chat_example_answers():
    example = Path(__file__).parents[2] / "examples/chat.py"
    arguments = [example, "hf://HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"]
    assert "Paris" in subprocess.check_output([program("transformers"), *arguments], text=True)


def test_a_wrong_bit_is_refused_by_default(transformers, folder):
    transformers.write(folder, "llama", **SMALL)
    write_sums(folder)
    flip(shard := min(folder.glob("*.safetensors")), shard.stat().st_size - 9)
    with pytest.raises(Failed, match=f"{shard.name} does not match its hash"):
        transformers.load(SOURCE)
    transformers.load(SOURCE, verify=False)


def test_the_hint_for_a_model_on_the_meta_device_leads_to_the_right_logits(transformers, folder):
    transformers.write(folder, "llama", **SMALL, tie_word_embeddings=True, dtype="float32")
    transformers.fill_an_empty_model(folder)


@pytest.mark.parametrize(
    ("kind", "auto", "more", "named"),
    [
        ("gptj", "AutoModelForCausalLM", {"rotary_dim": 8}, "embed_positions"),
        ("bert", "AutoModel", {}, "position_ids"),
        ("gpt2", "AutoModelForCausalLM", {}, "lm_head.weight"),
        ("llama", "AutoModelForCausalLM", {"intermediate_size": 32}, "inv_freq"),
    ],
)
def test_a_model_that_to_empty_has_broken_is_refused(transformers, folder, kind, auto, more, named):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 128}
    transformers.write(folder, kind, auto, dtype="float32", **sizes, **more)
    assert named in transformers.fill_after_to_empty(folder, auto)
