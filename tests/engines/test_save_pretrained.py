"""What `save_pretrained` and a converting `push` write, as transformers and vLLM read it by themselves."""

import uuid

import pytest
import torch
from forks import VLLM, Failed, Forks, program
from safetensors.torch import load_file
from support import command

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 4000}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TIED = {**SMALL, "tie_word_embeddings": True}
MOE = {**SMALL, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
T5 = {"auto": "AutoModelForSeq2SeqLM", "d_model": 64, "d_ff": 96, "num_layers": 2, "vocab_size": 4000}
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("kind", "config", "options", "file"),
    [
        ("llama", TIED, {}, "model.safetensors"),
        ("llama", SMALL, {"max_shard_size": "600KB", "variant": "bf16"}, "model.safetensors.index.bf16.json"),
        ("t5", T5, {"max_shard_size": "600KB"}, "model.safetensors.index.json"),
        ("qwen3_moe", MOE, {}, "generation_config.json"),
        ("qwen3_moe", MOE, {"save_original_format": False}, "config.json"),
        ("mixtral", {**SMALL, "num_local_experts": 4}, {}, "config.json"),
    ],
)
def test_the_files_are_those_that_transformers_writes(transformers, source, tmp_path, kind, config, options, file):
    transformers.write(source, kind, **config)
    auto = config.get("auto", "AutoModelForCausalLM")
    assert file in transformers.save_both_ways(source, tmp_path, auto, **options)


def test_the_tokenizer_goes_with_the_model(transformers, source, tmp_path):
    transformers.write(source, "llama", **TIED)
    transformers.write_tokenizer(source)
    files = transformers.save_both_ways(source, tmp_path, with_tokenizer=True)
    assert {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"} <= set(files)


def test_fused_experts_are_taken_apart_without_a_copy(transformers, source):
    transformers.write(source, "qwen3_moe", **MOE)
    count, copied = transformers.copied_to_save(source)
    assert count > 2 * 4 * 3 and copied == []


def test_other_ranks_and_wrong_calls_write_nothing(transformers, source, tmp_path):
    transformers.write(source, "llama", **SMALL)
    assert transformers.save(source, tmp_path / "dest", is_main_process=False) is None
    with pytest.raises(Failed, match="unexpected keyword argument 'push_to_hub'"):
        transformers.save(source, tmp_path / "dest", push_to_hub=True)
    with pytest.raises(Failed, match="give a loaded tokenizer"):
        transformers.save(source, tmp_path / "dest", tokenizer="org/name")
    assert not (tmp_path / "dest").exists()


def as_pickle(folder):
    """Turns a model's safetensors into one PyTorch file of float32."""
    tensors = {name: t.float() for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    for path in folder.glob("model*"):
        path.unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"bfloat16"', '"float32"'))


def test_transformers_reads_what_went_through_a_bucket_and_what_was_converted(transformers, source, tmp_path, minio):
    transformers.write(source, "qwen3_moe", **MOE)
    minio.client().create_bucket(Bucket=(bucket := uuid.uuid4().hex))
    saved = transformers.save(source, f"s3://{bucket}/model", max_shard_size="600KB")
    transformers.compare(saved, source)
    as_pickle(source)
    command("push", source, tmp_path / "converted", "--dtype", "bf16", "--max-shard-size", "600KB", check=True)
    transformers.compare(saved, tmp_path / "converted")


def test_vllms_own_loader_reads_a_saved_model(transformers, source, tmp_path):
    vllm = Forks(program("vllm"), "engines/inside_vllm.py", tmp_path, VLLM_ENABLE_V1_MULTIPROCESSING="0", **VLLM)
    try:
        vllm.write(source, tie_word_embeddings=True)
        transformers.save(source, tmp_path / "saved", max_shard_size="3MB")
        assert vllm.generate(tmp_path / "saved") == vllm.generate(source)
    finally:
        vllm.close()
