"""The command and the Rust library, which allocate on the GPU themselves."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import environment
import pytest
import torch
from on_gpu import MIB, save
from support import command


@pytest.fixture
def run(libraries):
    def run(*words, **settings):
        settings = {f"STAND_IN_{name.upper()}": str(value) for name, value in {"strict_exit": 1, **settings}.items()}
        return command(*words, env=os.environ | libraries | settings)

    return run


def test_load_takes_a_device(run, tmp_path):
    tensors = save(tmp_path)
    done = run("load", tmp_path, "--device", "cuda:1", "--gds", "off", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    for settings, device, text in [
        ({"gpus": 0}, "cuda", "error[device]: there is no cuda:0: this process sees 0 GPUs"),
        ({}, "cuda:2", "error[device]: there is no cuda:2: this process sees 2 GPUs"),
        ({"memory": 4 * MIB}, "cuda:0", "but only 4.0 MiB is free on cuda:0"),
    ]:
        done = run("load", tmp_path, "--device", device, **settings)
        assert done.returncode == 1 and text in done.stderr, done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_no_driver(tmp_path):
    save(tmp_path)
    done = command("load", tmp_path, "--device", "cuda", env=os.environ | {"LD_LIBRARY_PATH": ""})
    assert done.returncode == 1 and "libcuda.so.1 cannot be loaded" in done.stderr and "--gpus all" in done.stderr


def test_doctor_checks_a_round_trip_and_names_the_path(run, tmp_path):
    save(tmp_path)
    done = run("doctor", tmp_path, storage=0)
    assert done.returncode == 0 and done.stdout.count("a round trip gave the same bytes") == 2
    assert "not GPUDirect Storage, since cuFile has only its compatibility mode" in done.stdout
    done = run("doctor", flips=1)
    assert done.returncode == 1 and "came back changed" in done.stdout


def test_the_rust_tests_that_need_a_driver(libraries):
    if not shutil.which("cargo"):
        pytest.skip("cargo is not on PATH")
    words = ["cargo", "test", "--locked", "--test", "it", "--", "cuda::", "--nocapture"]
    variables = environment.ORIGINAL | libraries | {"STAND_IN_STRICT_EXIT": "1"}
    done = subprocess.run(words, cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "3 passed" in done.stdout and "skipped" not in done.stderr, done
