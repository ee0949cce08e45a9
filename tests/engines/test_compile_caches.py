"""Compile caches in real vLLM, with its compiler on. A machine is a cache folder with a temporary folder."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from served import ENGINES, alone, write_llama
from support import command, eventually

from weightlift._compiled.entry import Entry

pytestmark = pytest.mark.timeout(2400)

VLLM = ENGINES / "vllm/bin/vllm"
ARGS = ["--kv-cache-memory-bytes", "64M"]
TOKEN = "hf_hushhushhush"
LOADED = "Directly load AOT compilation"


@pytest.fixture(scope="module")
def models(tmp_path_factory, real_model):
    """Two fine-tunes of one model, whose configs differ as those of real ones do."""
    folder, tokenizer = tmp_path_factory.mktemp("models"), real_model("chat")
    return {
        "base": write_llama(folder / "base", tokenizer, 0, eos_token_id=1, transformers_version="4.40.0"),
        "sibling": write_llama(folder / "sibling", tokenizer, 1, eos_token_id=2, use_cache=False, _name_or_path="base"),
        "deeper": write_llama(folder / "deeper", tokenizer, 0, num_hidden_layers=3),
    }


@pytest.fixture(scope="module")
def first(models, tmp_path_factory):
    """The folder of a machine that has compiled the base model ahead of time, with the shared cache in it."""
    folder = tmp_path_factory.mktemp("first")
    variables = {"WEIGHTLIFT_CACHE_DIR": str(folder / "cache"), "WEIGHTLIFT_SHARED_CACHE": str(folder / "shared")}
    words = ["serve", models["base"], "--compile", "--engine", "vllm", "--engine-path", ENGINES / "vllm", "--", *ARGS]
    done = command(*words, env=os.environ | variables | {"HOME": str(folder), "HF_TOKEN": TOKEN}, timeout=2000)
    print(done.stderr)
    assert done.stdout.startswith("base: compiled and stored") and done.returncode == 0
    return folder


def answer(client, model):
    """Tokens with their log-probabilities, for a prompt that is longer than a short warm-up's."""
    options = {"prompt": list(range(100, 170)), "max_tokens": 12, "temperature": 0, "logprobs": 0}
    found = client.completions.create(model=model, **options, extra_body={"ignore_eos": True}).choices[0].logprobs
    return list(zip(found.tokens, found.token_logprobs, strict=True))


@pytest.fixture(scope="module")
def expected(models, tmp_path_factory):
    """The sibling's answer from vLLM alone, which compiles it from nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("alone")))
        with alone(VLLM, "serve", models["sibling"], *ARGS, patience=2000) as client:
            return answer(client, str(models["sibling"]))


def outcome(manager, name):
    manager.act(name, "load?wait=false")
    starts = eventually(lambda: [start for start in manager.models()[name]["starts"] if start["outcome"]], 2000)
    assert starts[0]["outcome"] == "ready" and "without the standby" not in manager.log
    return starts[0]


def test_a_second_machine_serves_a_sibling_without_compiling(first, models, expected, manager, monkeypatch):
    specs = {name: {"source": models[name], "engine": "vllm", "args": ARGS} for name in ("sibling", "base")}
    with tempfile.TemporaryDirectory() as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        start = outcome(manager.serve(specs, shared_cache=first / "shared"), "sibling")
        assert start["compile_cache"] == "shared" and LOADED in manager.log
        assert {"load", "weights", "compile", "warm_up"} <= {span["phase"] for span in start["phases"]}
        assert not list(Path(temporary).rglob("*.gch"))
        kernels = [{path.name for path in folder.rglob("*.so")} for folder in (first / "cache", manager.folder)]
        assert kernels[0] and kernels[0] == kernels[1]
        assert answer(manager.client(), "sibling") == expected

        manager.act("sibling", "unload")
        assert outcome(manager, "base")["compile_cache"] == "local" and manager.log.count(LOADED) == 2
        assert answer(manager.client(), "base") != expected
        manager.stop()
    assert len(list((first / "shared").rglob("data"))) == 2


def test_plain_vllm_needs_only_the_variable(first, models, expected, monkeypatch, capfd):
    monkeypatch.setenv("WEIGHTLIFT_SHARED_CACHE", str(first / "shared"))
    with alone(VLLM, "serve", models["sibling"], "--load-format", "weightlift", *ARGS, patience=2000) as client:
        assert answer(client, str(models["sibling"])) == expected
    log = "".join(capfd.readouterr())
    assert ": shared, in" in log and LOADED in log, log
    assert len(list((first / "shared").rglob("data"))) == 2


def test_an_entry_holds_nothing_of_its_model_or_its_machine(first, models):
    (folder,) = (path for path in (first / "cache").glob("*/compiled/vllm/vllm/weightlift-v1/*") if path.is_dir())
    files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    weights = (models["base"] / "model.safetensors").read_bytes()
    # No tensor is shorter than 256 bytes, so a sample falls in each of the layers'.
    samples = [weights[at : at + 32] for at in range(len(weights) - 600_000, len(weights), 224)][::8]
    for private in (TOKEN.encode(), str(models["base"]).encode(), str(first / "shared").encode(), *samples):
        assert not any(private in data for data in files)


def test_an_entry_that_is_whole_but_does_not_load_costs_a_compile(first, models, expected, manager):
    shutil.copytree(first / "cache", manager.folder / "cache", symlinks=True)
    (record,) = manager.folder.glob("cache/*/compiled/vllm/vllm/weightlift-v1/*.json")
    entry = Entry(record.parents[1], *record.stem.split("-"))
    for kernel in entry.folder.rglob("*.main.so"):
        kernel.write_bytes(b"no library")
    entry.record(entry.files(lambda name: True))
    manager.serve({"sibling": {"source": models["sibling"], "engine": "vllm", "args": ARGS}})
    outcome(manager, "sibling")
    assert "dropped a compile cache" in manager.log
    assert answer(manager.client(), "sibling") == expected


def test_keys_follow_what_is_compiled_and_not_the_models_name_or_values(models):
    script = Path(__file__).with_name("inside_compile_keys.py")
    printed = subprocess.check_output([ENGINES / "vllm/bin/python", script, *models.values()], text=True)
    keys, variants, inner = json.loads(printed.splitlines()[-1]).values()
    assert keys.pop("sibling") == keys["base"] and len(set(keys.values())) == len(keys)
    assert inner[0] == inner[1] != inner[2]
    assert variants.pop("values") == variants["base"]
    assert all(len(set(names)) == len(variants) for names in zip(*variants.values(), strict=True))
