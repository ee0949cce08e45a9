"""Models whose components each have a folder, in `pull`, `push`, `check`, `cache fill` and `local_folder`."""

import json
import shutil
from pathlib import Path

import pytest
from big import flip
from safetensors.torch import save_file
from servers import point_aws_at, save_model
from support import command, fails, noise

import weightlift

UNET = "unet/diffusion_pytorch_model.safetensors"
INDEX = {
    "_class_name": "Pipeline",
    "requires_safety_checker": False,
    "safety_checker": [None, None],
    "scheduler": ["diffusers", "DDIMScheduler"],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "unet": ["diffusers", "UNet2DConditionModel"],
}
SMALL = ["scheduler/scheduler_config.json", "text_encoder/config.json", "tokenizer/vocab.json", "unet/config.json"]
SMALL += ["tokenizer/merges.txt", "tokenizer/config.json"]
RECORDS = (".", "SHA256SUMS", "weightlift.json")
UNWANTED = ["all-in-one.safetensors", "unet/diffusion_pytorch_model.bin", "unet/model.onnx", "vae_old/config.json"]


def put(folder, name, seed=0):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".safetensors"):
        # The text encoder has a tensor of this name too.
        save_file({"layers.0.0": noise(64, 8, seed=seed)}, path)
    else:
        path.write_text("{}")


def make_pipeline(folder, unet=UNET, seed=0):
    """Returns the contents that a copy should have."""
    save_model(folder / "text_encoder", seed=seed)
    for name in [*SMALL, unet]:
        put(folder, name, seed)
    (folder / "model_index.json").write_text(json.dumps(INDEX))
    return contents(folder)


def contents(folder):
    files = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith(RECORDS)}


def run(*words):
    return json.loads(command(*words, "--json").stdout)


@pytest.fixture
def model(tmp_path):
    return tmp_path / "bucket/model"


@pytest.mark.parametrize("store", ["disk", "s3", "web", "hub"])
def test_a_pipeline_is_copied_whole_from_any_source(store, model, files, hub, tmp_path, monkeypatch):
    wanted = make_pipeline(model)
    for name in [*UNWANTED, UNET.replace(".", ".fp16.")]:
        put(model, name)
    point_aws_at(monkeypatch, files.url)
    hub.commit("org/name", contents(model))
    source = {"disk": model, "s3": "s3://bucket/model", "web": f"{files.url}/bucket/model", "hub": "org/name"}[store]
    left_out = run("pull", source, tmp_path / "pulled")["left_out"]
    assert store == "web" or {*UNWANTED[:3], "vae_old/"} <= set(left_out)
    run("push", source, tmp_path / "pushed")
    with weightlift.local_folder(source) as folder:
        assert contents(folder) == contents(tmp_path / "pulled") == contents(tmp_path / "pushed") == wanted


def test_a_pipeline_goes_through_a_registry(model, registry, tmp_path):
    wanted = make_pipeline(model)
    command("push", model, image := f"{registry.repository}:v1", check=True)
    command("pull", image, tmp_path / "out", check=True)
    assert contents(tmp_path / "out") == wanted


def test_a_variant_applies_to_the_components_that_have_it(model):
    wanted = make_pipeline(model, UNET.replace(".", ".fp16."))
    put(model, UNET)
    with weightlift.local_folder(model, variant="fp16") as folder:
        assert contents(folder) == wanted
    with fails("no_weights", "bf16"):
        weightlift.local_folder(model, variant="bf16")


def test_a_load_still_takes_one_component(model):
    make_pipeline(model)
    with fails("no_weights", "subfolder", "unet"):
        weightlift.load(model)
    with weightlift.local_folder(model, subfolder="unet") as folder:
        assert contents(folder) == contents(model / "unet")


def test_a_component_that_is_not_whole_is_named(model, tmp_path):
    make_pipeline(model)
    (model / UNET).unlink()
    with fails("no_weights", "unet"):
        weightlift.local_folder(model)
    shutil.rmtree(model / "unet")
    with pytest.warns(weightlift.LoadWarning, match="has no folder for unet"):
        weightlift.local_folder(model)
    (model / "text_encoder/model-00002-of-00002.safetensors").unlink()
    with fails("missing_shards", "text_encoder"):
        weightlift.local_folder(model)


def test_a_component_outside_the_folder_is_not_followed(model):
    make_pipeline(model)
    put(model.parent, "other/model.safetensors")
    outside = {name: ["a", "B"] for name in ("../other", str(model.parent / "other"))}
    (model / "model_index.json").write_text(json.dumps(INDEX | outside))
    with weightlift.local_folder(model) as folder:
        assert contents(folder) == contents(model)


def test_damage_in_a_component_is_found(model, tmp_path):
    make_pipeline(model)
    run("push", model, copy := tmp_path / "copy")
    assert run("check", copy)["verified"]
    flip(copy / UNET, (copy / UNET).stat().st_size - 9)
    done = command("check", copy)
    assert done.returncode == 1 and UNET in done.stderr
    with fails("corrupt", UNET):
        weightlift.local_folder(copy)


@pytest.mark.parametrize("verb", ["pull", "push"])
def test_another_pipelines_weights_never_stay_beside_the_new_ones(verb, tmp_path):
    make_pipeline(tmp_path / "old")
    wanted = make_pipeline(tmp_path / "new", UNET.replace(".", ".fp16."), seed=1)
    # No pull or push wrote these.
    shutil.copytree(tmp_path / "old", foreign := tmp_path / "foreign")
    done = command(verb, tmp_path / "new", foreign)
    assert done.returncode == 2 and UNET in done.stderr
    command(verb, tmp_path / "old", own := tmp_path / "own", check=True)
    for folder in (foreign, own):
        command(verb, tmp_path / "new", folder, "--overwrite", check=True)
        assert contents(folder) == wanted


def test_a_filled_pipeline_is_there_offline(model, hub, tmp_path, monkeypatch):
    hub.commit("org/name", wanted := make_pipeline(model))
    command("cache", "fill", "org/name", "--cache-dir", tmp_path / "cache", check=True)
    hub.reset()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with weightlift.local_folder("org/name", cache_dir=tmp_path / "cache") as folder:
        assert contents(folder) == wanted and not hub.log


@pytest.mark.parametrize("paths", [["0_Transformer", "1_Pooling"], ["", "1_Pooling"]], ids=["module", "router"])
def test_an_embedding_model_with_no_weights_at_its_top_is_copied_whole(paths, model, files, tmp_path):
    encoders = ["0_Transformer"] if paths[0] else ["query_0_Transformer", "document_0_Transformer"]
    for name in [f"{folder}/{file}" for folder in encoders for file in ("model.safetensors", "tokenizer.json")]:
        put(model, name)
    put(model, "1_Pooling/config.json")
    (model / "modules.json").write_text(json.dumps([{"path": path} for path in paths]))
    if not paths[0]:
        (model / "router_config.json").write_text(json.dumps({"types": dict.fromkeys(encoders, "")}))
    for number, source in enumerate([model, f"{files.url}/bucket/model"]):
        command("pull", source, out := tmp_path / f"out{number}", check=True)
        assert contents(out) == contents(model)
