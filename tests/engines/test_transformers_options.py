"""transformers' options for the Hub, and the parameters that it expects a checkpoint to lack."""

import json
import shutil

import pytest
import torch
from forks import Failed, Forks, program
from huggingface_hub import snapshot_download
from registries import contents
from safetensors.torch import load_file, save_file
from servers import point_aws_at

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 128}
NAME = "org/name"
CODE = """
import transformers

class Model(transformers.LlamaForCausalLM):
    made_by = "{}"
"""


@pytest.fixture(scope="module")
def transformers(tmp_path_factory, deaf_url):
    """One whose own client of the Hub reaches nothing. weightlift reads the test's HF_ENDPOINT at each call."""
    home = tmp_path_factory.mktemp("home")
    forks = Forks(program("transformers"), "engines/inside_transformers.py", home, HF_ENDPOINT=deaf_url)
    yield forks
    forks.close()


@pytest.fixture(scope="module")
def model(transformers, tmp_path_factory):
    # The read of a header must not bring all the weights into a cache.
    transformers.write(folder := tmp_path_factory.mktemp("model"), "llama", **TINY | {"vocab_size": 8000})
    transformers.write_tokenizer(folder)
    return folder


@pytest.fixture(autouse=True)
def published(model, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "usual"))
    hub.commit(NAME, contents(model))


def download(hub, folder, name=NAME, **options):
    snapshot_download(name, cache_dir=folder, endpoint=hub.url, token=False, **options)
    hub.reset()
    hub.cdn.reset()


def test_local_files_only_makes_no_request_and_finds_what_transformers_keeps(transformers, model, hub, tmp_path):
    for call in (transformers.load, transformers.vocabulary):
        with pytest.raises(Failed, match=r"(?s)NotFoundError.*leave `local_files_only` out"):
            call(NAME, local_files_only=True)
    assert not hub.log
    download(hub, tmp_path / "tokenizer", allow_patterns="tokenizer*")
    assert "où" in transformers.vocabulary(NAME, local_files_only=True, cache_dir=tmp_path / "tokenizer")
    assert not hub.log
    download(hub, tmp_path / "kept")
    transformers.compare(NAME, model, local_files_only=True, cache_dir=tmp_path / "kept")
    assert not hub.log
    transformers.load(NAME, cache_dir=tmp_path / "kept")
    assert hub.log and not hub.cdn.log


@pytest.mark.parametrize("source", [NAME, "s3://bucket/model"])
def test_what_was_loaded_with_a_cache_dir_is_local(transformers, model, hub, files, tmp_path, monkeypatch, source):
    point_aws_at(monkeypatch, files.url)
    shutil.copytree(model, tmp_path / "bucket/model")
    cache = {"cache_dir": tmp_path / "cache"}

    def offline(call, *more):
        hub.reset()
        files.reset()
        try:
            return call(source, *more, local_files_only=True, **cache)
        finally:
            assert not hub.log and not files.log

    with pytest.raises(Failed, match=r"(?s)NotFoundError.*local_files_only"):
        offline(transformers.load)
    assert transformers.vocabulary(source, **cache) == offline(transformers.vocabulary)
    transformers.load(source, revision="main", **cache)
    offline(transformers.compare, model)


def test_force_download_uses_no_cache(transformers, model, hub, tmp_path):
    download(hub, tmp_path / "usual")
    transformers.load(NAME, cache_dir=tmp_path / "cache")
    assert not hub.cdn.log
    transformers.compare(NAME, model, force_download=True, cache_dir=tmp_path / "cache")
    assert hub.cdn.bytes_sent >= (model / "model.safetensors").stat().st_size
    with pytest.raises(Failed, match="both local_files_only and force_download"):
        transformers.load(NAME, force_download=True, local_files_only=True)


def test_token_may_be_true_or_false(transformers, hub, monkeypatch):
    with pytest.raises(Failed, match="token is True, and none is saved"):
        transformers.load(NAME, token=True)
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    transformers.load(NAME, token=False)
    assert hub.log and not any("Authorization" in request.headers for request in hub.log)
    hub.repos[NAME].private = True
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    transformers.load(NAME, token=True)


def test_use_safetensors_chooses_the_format(transformers, model, tmp_path):
    shutil.copytree(model, both := tmp_path / "both")
    torch.save(
        {name: -tensor for name, tensor in load_file(both / "model.safetensors").items()}, both / "pytorch_model.bin"
    )
    for choice in (True, False):
        transformers.compare(both, both, use_safetensors=choice)
    (both / "model.safetensors").unlink()
    with pytest.raises(Failed, match="no weights in the safetensors format"):
        transformers.load(both, use_safetensors=True)


def test_options_that_cannot_be_honoured_say_so(transformers, deaf_url):
    assert transformers.warnings_of(NAME, proxies={"https": deaf_url}) == ["ignored_option"]
    assert transformers.warnings_of(NAME, proxies=None, gguf_file=None, subfolder="") == []
    with pytest.raises(Failed, match=r"(?s)gguf_file.*local_folder"):
        transformers.load(NAME, gguf_file="model.gguf")


def test_a_tokenizer_needs_no_weights(transformers, model, hub):
    files = {f"text/{name}": data for name, data in contents(model).items() if name.startswith("tokenizer")}
    hub.commit("org/tokenizer", files)
    assert "où" in transformers.vocabulary("org/tokenizer", subfolder="text")
    with pytest.raises(Failed, match="has no tokenizer"):
        transformers.vocabulary("org/tokenizer")


def test_the_models_own_code_follows_the_options(transformers, model, hub, tmp_path):
    def commit(reference, files, ref="main"):
        config = json.loads((model / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": reference}}
        files = {name: text.encode() for name, text in (files | {"config.json": json.dumps(config)}).items()}
        hub.commit(NAME, contents(model) | files, ref)

    generate = {"custom_generate/generate.py": "def generate(model):\n    return model.made_by"}
    commit("own.Model", {"own.py": CODE.format("main"), **generate})
    commit("own.Model", {"own.py": CODE.format("audited"), **generate}, "v1")
    assert transformers.generate(NAME, trust_remote_code=True) == "main"
    assert transformers.generate(NAME, trust_remote_code=True, code_revision="v1") == "audited"

    commit("org/code--own.Model", generate)
    hub.commit("org/code", {"own.py": CODE.format("elsewhere").encode()}, "v2")
    download(hub, tmp_path / "kept")
    download(hub, tmp_path / "kept", "org/code", revision="v2")
    options = {"code_revision": "v2", "cache_dir": tmp_path / "kept", "local_files_only": True}
    assert transformers.generate(NAME, trust_remote_code=True, **options) == "elsewhere" and not hub.log


def test_a_pooler_may_be_absent_unless_a_head_needs_it(transformers, tmp_path):
    transformers.write(folder := tmp_path / "bert", "bert", "AutoModelForMaskedLM", **TINY)
    assert transformers.warnings_of(folder, "AutoModel") == ["absent_parameters"]
    with pytest.raises(Failed, match=r"'bert\.pooler\.dense\.weight' is not in the checkpoint"):
        transformers.load(folder, "AutoModelForSequenceClassification")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"bert.pooler.dense.bias": torch.zeros(16)}, folder / "model.safetensors")
    with pytest.raises(Failed, match=r"'pooler\.dense\.weight' is not in the checkpoint"):
        transformers.load(folder, "AutoModel")


def test_a_speech_models_mask_embedding_may_be_absent(transformers, tmp_path):
    unmasked = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2], "mask_time_prob": 0.0}
    transformers.write(folder := tmp_path / "speech", "wav2vec2", "AutoModelForCTC", "float32", **unmasked, **TINY)
    assert transformers.warnings_of(folder, "AutoModelForCTC", mask_time_prob=0.05) == ["absent_parameters"]
    assert transformers.seeded_loads_agree(folder, "AutoModelForCTC", mask_time_prob=0.05)


def configure(model, folder, **changes):
    """Copies a model, and changes its config."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    return folder


def test_a_models_own_class_reads_the_config(transformers, tmp_path):
    vision = TINY | {"image_size": 4, "patch_size": 2}
    transformers.write(folder := tmp_path / "clip", "clip", "AutoModel", text_config=TINY, vision_config=vision)
    transformers.compare(folder, folder, "CLIPTextModel")


@pytest.mark.parametrize("auto", ["AutoModelForCausalLM", "LlamaForCausalLM"])
def test_options_reach_the_generation_config_as_in_transformers(transformers, model, tmp_path, auto):
    shutil.copytree(model, folder := tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 3, "max_new_tokens": 7}))
    transformers.compare(folder, folder, auto, eos_token_id=5, generation_config=None)


def test_a_given_config_is_left_as_it_is(transformers, model):
    assert not transformers.changes_a_given_config(model)


def test_a_given_quantization_config_does_not_replace_the_checkpoints(transformers, model, tmp_path):
    own = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    path = configure(model, tmp_path / "fp8", quantization_config=own) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.rand(2, 2)}
    save_file(tensors, path)
    transformers.compare_dequantized(path.parent)


def test_with_no_dtype_in_the_config_a_mixed_checkpoint_gets_transformers_type(transformers, model, tmp_path):
    path = configure(model, tmp_path / "mixed", dtype=None) / "model.safetensors"
    tensors = load_file(path)
    save_file({name: tensor.float() if "norm" in name else tensor.clone() for name, tensor in tensors.items()}, path)
    transformers.compare(path.parent, path.parent)


def test_a_tokenizer_keeps_its_files_and_has_the_class_that_its_repository_needs(transformers, model, hub):
    assert transformers.tokenizer_keeps_its_files(NAME)
    files = contents(model) | {"tokenizer_config.json": b'{"tokenizer_class": "LlamaTokenizer"}'}
    for name in (NAME, "deepseek-ai/deepseek-coder-1b"):
        hub.commit(name, files)
    assert transformers.tokenizer_class(NAME) == "LlamaTokenizer"
    assert transformers.tokenizer_class("hf://deepseek-ai/deepseek-coder-1b@main") == "TokenizersBackend"


def test_each_load_finds_the_models_own_code_where_the_last_one_left_it(transformers, model, tmp_path):
    folder = configure(model, tmp_path / "own", auto_map={"AutoModelForCausalLM": "own.Model"})
    (folder / "own.py").write_text(CODE)
    first, second = (transformers.module_of_class(folder, trust_remote_code=True) for _ in range(2))
    assert first == second and first.endswith(".own")
