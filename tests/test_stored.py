"""What earlier releases stored still opens. The files in stored/ never change."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import assert_same, command

import weightlift

STORED = Path(__file__).parent / "stored"
MODEL = STORED / "pull-v1"
WEIGHTS = "model.safetensors"


@pytest.fixture
def store(files, tmp_path, monkeypatch):
    """The model, behind a proxy, so that its address and its version are the same on every run."""
    (tmp_path / "models/m").mkdir(parents=True)
    for name in (WEIGHTS, "config.json"):
        shutil.copy(MODEL / name, tmp_path / "models/m")
    files.etag = lambda stat: '"one"'
    monkeypatch.setenv("HTTP_PROXY", files.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://store.invalid")
    return files


@pytest.mark.parametrize("source", ["s3://models/m", f"http://store.invalid/models/m/{WEIGHTS}"])
def test_a_cache_of_version_1_serves_a_load(store, tmp_path, source):
    shutil.copytree(STORED / "cache-v1", tmp_path / f"cache/weightlift-v1-{os.geteuid()}")
    with weightlift.open(source, cache_dir=tmp_path / "cache") as checkpoint:
        assert_same(checkpoint.load(), load_file(MODEL / WEIGHTS))
    assert checkpoint.report.bytes_read == 1
    assert WEIGHTS in command("cache", "list", "--files", "--cache-dir", tmp_path / "cache", check=True).stdout


def test_a_pull_of_version_1_is_not_fetched_again(store, tmp_path):
    shutil.copytree(MODEL, tmp_path / "copy")
    pulled = json.loads(command("pull", "s3://models/m", tmp_path / "copy", "--json", check=True).stdout)
    assert [file["kept"] for file in pulled["files"]] == [True, True]
    assert_same(weightlift.load(tmp_path / "copy", verify=True), load_file(MODEL / WEIGHTS))
