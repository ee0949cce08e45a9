"""What earlier releases stored still opens. The files in stored/ never change."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from big import BLOCK, CHUNK, flip, write_sums
from safetensors.torch import load_file
from support import assert_same, command, fails, pack

import weightlift
from weightlift._compiled.entry import Entry
from weightlift._compiled.shared import SharedEntries

STORED = Path(__file__).parent / "stored"
MODEL = STORED / "pull-v1"
WEIGHTS = "model.safetensors"
LARGE = "s3://models/large"
PATIENT = {"timeout": 150}
"""With this a load on a busy machine does not leave the shared cache for the origin."""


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


@pytest.fixture
def large(store, tmp_path):
    """The folder of `LARGE` in the store. Its bytes are fixed, fill more than one block, and pack into a few KiB."""
    data = b"".join(bytes([n + 1]) * CHUNK for n in range(BLOCK // CHUNK + 2))
    header = {
        "a": {"dtype": "U8", "shape": [BLOCK], "data_offsets": [0, BLOCK]},
        "b": {"dtype": "U8", "shape": [2 * CHUNK], "data_offsets": [BLOCK, len(data)]},
    }
    (folder := tmp_path / "models/large").mkdir()
    (folder / WEIGHTS).write_bytes(pack(header, data))
    (folder / "config.json").write_text("{}")
    return folder


def unpack(name, folder):
    """Those that have links or large files are kept as an archive."""
    with tarfile.open(STORED / name / "contents.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def node_cache(name, tmp_path):
    unpack(name, tmp_path / f"cache/weightlift-v2-{os.geteuid()}")
    return tmp_path / "cache"


def with_weights(name, large, tmp_path):
    """A copy of a stored folder of `LARGE`, which is kept without its weights."""
    shutil.copytree(STORED / name, tmp_path / "copy")
    shutil.copy(large / WEIGHTS, tmp_path / "copy")
    return tmp_path / "copy"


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


def test_a_cache_of_version_2_serves_a_load_with_its_proof(store, large, tmp_path):
    write_sums(large)
    cache = node_cache("cache-v2", tmp_path)
    with weightlift.open(LARGE, cache_dir=cache) as checkpoint:
        # Only the stored proof can vouch for a file of which so little is read.
        assert_same(checkpoint.load(select="b"), {"b": load_file(large / WEIGHTS)["b"]})
        assert checkpoint.report.verified
        assert_same(checkpoint.load(), load_file(large / WEIGHTS))
    assert set(store.asked()) == {1}
    assert LARGE in command("cache", "list", "--cache-dir", cache, check=True).stdout


def test_a_cache_of_version_2_has_the_folder_for_an_engine(store, large, tmp_path):
    write_sums(large)
    cache = node_cache("cache-v2", tmp_path)
    (stored,) = cache.glob("*/models/*/model")
    with weightlift.local_folder(LARGE, cache_dir=cache) as folder:
        assert Path(folder) == stored and (stored / WEIGHTS).read_bytes() == (large / WEIGHTS).read_bytes()
    assert store.bytes_sent < CHUNK


def test_an_outage_manifest_of_version_1_opens_a_hub_model_offline(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://hub.invalid")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    cache = node_cache("outage-manifest-v1", tmp_path)
    assert_same(weightlift.load("org/name", cache_dir=cache), load_file(MODEL / WEIGHTS))
    assert not store.log


def test_an_outage_manifest_of_version_1_opens_a_bucket_for_an_engine(store, tmp_path, monkeypatch):
    cache = node_cache("outage-manifest-v1", tmp_path)
    (about,) = (path for path in cache.glob("*/manifests/*/about.json") if "s3://" in path.read_text())
    manifest = str(about.with_name("manifest"))
    handover = {"source": "s3://models/m", "storage_options": {}, "manifest": manifest, "offline": True}
    monkeypatch.setenv("_WEIGHTLIFT_HANDOVER", json.dumps(handover))
    assert_same(weightlift.load("s3://models/m", cache_dir=cache), load_file(MODEL / WEIGHTS))
    assert not store.log


def test_a_pull_of_version_2_is_not_fetched_again_and_knows_its_own_files(store, large, tmp_path):
    copy = with_weights("pull-v2", large, tmp_path)
    (large / "config.json").unlink()
    pulled = json.loads(command("pull", LARGE, copy, "--json", check=True).stdout)
    assert [(file["name"], file["kept"]) for file in pulled["files"]] == [(WEIGHTS, True)]
    assert store.bytes_sent < BLOCK and not (copy / "config.json").exists()


def test_a_block_manifest_of_version_1_verifies_each_block_by_itself(large, tmp_path):
    copy = with_weights("block-manifest-v1", large, tmp_path)
    assert not (copy / "SHA256SUMS").exists()
    with weightlift.open(copy) as checkpoint:
        assert_same(checkpoint.load(), load_file(large / WEIGHTS))
    assert checkpoint.report.verified
    flip(copy / WEIGHTS, BLOCK + CHUNK)
    with fails("corrupt", "weightlift.json"):
        weightlift.load(copy, select="b")


def test_a_folder_with_a_push_record_of_version_1_takes_the_same_push_again(large, tmp_path):
    copy = with_weights("block-manifest-v1", large, tmp_path)
    assert (copy / ".weightlift-push.json").exists()
    pushed = command("push", LARGE, copy)
    assert pushed.returncode == 0, pushed.stderr
    assert_same(weightlift.load(copy, verify=True), load_file(large / WEIGHTS))


def test_a_shared_cache_of_version_1_serves_the_weights(store, large, tmp_path):
    unpack("shared-v1", tmp_path / "shared")
    with weightlift.open(LARGE, shared_cache=tmp_path / "shared", **PATIENT) as checkpoint:
        assert_same(checkpoint.load(), load_file(large / WEIGHTS))
    assert (checkpoint.report.bytes_from_shared, checkpoint.report.bytes_to_shared) == (BLOCK + 2 * CHUNK, 0)
    listed = json.loads(command("cache", "list", "--shared-cache", tmp_path / "shared", "--json", check=True).stdout)
    assert {model["name"] for model in listed["models"]} == {LARGE, "(compile caches)"}


def test_a_shared_cache_of_version_1_serves_a_compile_cache(tmp_path):
    unpack("shared-v1", tmp_path / "shared")
    shared = SharedEntries.open({"shared_cache": tmp_path / "shared"})
    pointer = shared.follow("a-hint", 0, tmp_path / "compiled")
    assert (pointer.entry, pointer.notes) == (Entry(tmp_path / "compiled", "a" * 32, "b" * 32), {"note.json": "{}"})
    assert shared.fetch(pointer.entry) and pointer.entry.verify()
    assert (pointer.entry.folder / "graph/model").read_bytes() == b"a graph"
