"""PEFT's adapters, sentence-transformers' models and diffusers' pipelines, against each library's own loading."""

import json
import shutil

import manual
import pytest
from forks import Failed, Forks, program
from registries import contents
from safetensors.torch import load_file, save_file
from servers import point_aws_at
from support import command

LLAMA = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA |= {"vocab_size": 128, "pad_token_id": 0}
SOURCE = "s3://bucket/model"
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def inside(tmp_path_factory, deaf_url):
    home = tmp_path_factory.mktemp("home")
    # The references are all local.
    forks = Forks(program("transformers"), "engines/inside_libraries.py", home, HF_ENDPOINT=deaf_url)
    yield forks
    forks.close()


@pytest.fixture(scope="module")
def base(inside, tmp_path_factory):
    inside.write(folder := tmp_path_factory.mktemp("base"), "llama", **LLAMA)
    return folder


@pytest.fixture
def folder(files, hub, tmp_path, monkeypatch):
    point_aws_at(monkeypatch, files.url)
    return tmp_path / "bucket/model"


def renamed(adapter, copy, base):
    """Copies an adapter, and makes it name another base."""
    shutil.copytree(adapter, copy, dirs_exist_ok=True)
    config = json.loads((copy / "adapter_config.json").read_text())
    (copy / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": base}))
    return copy


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("lora", {}),
        ("lora", {"dtype": "float16", "adapter_name": "sql"}),
        ("embeddings", {}),
        ("adalora", {}),
        ("classifier", {"auto": "AutoModelForSequenceClassification"}),
    ],
)
def test_an_adapter_is_applied_to_its_base(inside, base, folder, kind, options):
    inside.write_adapter(folder, base, kind, options.get("auto", "AutoModelForCausalLM"))
    assert inside.compare_adapted(SOURCE, folder, **options) == str(base)


def test_a_dora_adapter_in_a_pytorch_file_is_applied_as_peft_applies_it(inside, base, folder):
    inside.write_adapter(folder, base, "dora", safe_serialization=False)
    # The option is then the base's alone.
    inside.compare_with_peft(SOURCE, folder, base, use_safetensors=True)


def test_the_base_may_be_on_the_hub_or_in_the_same_store_or_where_the_caller_says(inside, base, folder, hub, files):
    inside.write_adapter(reference := folder.with_name("reference"), base)
    hub.commit("org/base", contents(base))
    shutil.copytree(base, folder.with_name("base"))
    for name in ("org/base", "s3://bucket/base"):
        renamed(reference, folder, name)
        assert inside.compare_adapted(SOURCE, reference, ours={"storage_options": {"token": "not the Hub's"}}) == name

    hub.commit("org/adapter", contents(renamed(reference, folder, f"{files.url}/bucket/base"), "step-5/"), "v2")
    own = {"adapter_kwargs": {"revision": "v2", "subfolder": "step-5"}}
    files.reset()
    with pytest.raises(Failed, match=r"(?s)names a base in another store.*base_model"):
        inside.compare_adapted("org/adapter", reference, ours=own)
    assert not files.log
    inside.compare_adapted("org/adapter", reference, ours=own | {"base_model": "s3://bucket/base"})
    renamed(reference, folder, "org/absent")
    with pytest.raises(Failed, match=r"(?s)cannot open the base model of s3://bucket/model.*org/absent.*base_model"):
        inside.load(SOURCE)


def test_an_adapter_beside_a_whole_model_is_applied_to_that(inside, base, folder):
    inside.write_adapter(folder.with_name("adapter"), base)
    renamed(folder.with_name("adapter"), folder, "org/absent")
    shutil.copytree(base, folder, dirs_exist_ok=True)
    assert inside.compare_adapted(SOURCE, folder) == SOURCE
    with pytest.raises(Failed, match="has no adapter"):
        inside.load(base, base_model=base)


def test_a_learned_prompt_is_left_to_peft(inside, base, folder):
    inside.write_adapter(folder, base, "prompt")
    with pytest.raises(Failed, match=r"(?s)UnsupportedError.*learned prompt.*local_folder"):
        inside.load(SOURCE)


def test_an_adapter_that_lacks_a_tensor_is_refused(inside, base, folder):
    inside.write_adapter(folder, base)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    del tensors[name := "base_model.model.model.layers.0.self_attn.v_proj.lora_B.weight"]
    save_file(tensors, folder / WEIGHTS)
    with pytest.raises(Failed, match=r"v_proj\.lora_B\.default\.weight' is not in the checkpoint"):
        inside.load(SOURCE)
    with pytest.raises(Failed, match=f"{name}' is not in the checkpoint"):
        inside.fill_adapter(SOURCE, folder, base, "lora")
    assert inside.fill_adapter(SOURCE, folder, base, "lora", strict=False) == [[name], []]


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *((kind, {}) for kind in ("dora", "embeddings", "ia3", "prompt")),
        ("lora", {"wrapper": "transformers"}),
        ("lora", {"change": "second"}),
    ],
)
def test_load_into_fills_the_active_adapter(inside, base, folder, kind, how):
    inside.write_adapter(folder, base, kind)
    assert inside.fill_adapter(SOURCE, folder, base, kind, **how) == [[], []]


def test_load_into_refuses_a_merged_adapter(inside, base, folder):
    inside.write_adapter(folder, base)
    with pytest.raises(Failed, match="unmerge_adapter"):
        inside.fill_adapter(SOURCE, folder, base, "lora", change="merge")


@pytest.mark.parametrize("routed", [False, True])
def test_sentence_transformers_gives_equal_vectors(inside, folder, files, tmp_path, routed):
    inside.write_embedder(folder, tmp_path / "scratch", routed)
    command("push", SOURCE, tmp_path / "bucket/pushed", check=True)
    for source in ("s3://bucket/pushed", f"{files.url}/bucket/model"):
        inside.compare_embedders(source, folder)


def test_diffusers_gives_equal_images(inside, folder, files, tmp_path):
    inside.write_pipeline(folder)
    assert len(list(folder.glob("unet/*-of-*"))) > 1
    command("pull", f"{files.url}/bucket/model", tmp_path / "bucket/pulled", check=True)
    inside.compare_pipelines("s3://bucket/pulled", folder)
    inside.compare_pipelines(SOURCE, folder, variant="fp16")


@manual.each("libraries")
def test_the_manuals_example_runs(example, inside, folder, tmp_path):
    inside.write_embedder(folder.with_name("embedder"), tmp_path / "scratch", False)
    inside.write_pipeline(folder.with_name("pipeline"))
    assert {"embedder", "pipeline"} <= set(inside.run(example.text))
