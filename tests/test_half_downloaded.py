"""Files that have their name and their full size, and not yet all their bytes."""

import json
import os

import pytest
import safetensors.torch
import torch
from big import MIB, write_sums
from layouts import FROM_SHARDS, SHARDED, TWO
from servers import json_reply
from support import assert_same, command, fails, noise

import weightlift

TENSORS = {name: noise(MIB, seed=seed) for seed, name in enumerate("abc")}


def download(folder, tensors=TENSORS, missing=range(3 * MIB, 6 * MIB), preallocate=False):
    """Writes all but the missing bytes, as a downloader with several connections does."""
    content, path = safetensors.torch.save(tensors), folder / "model.safetensors"
    with path.open("wb") as file:
        if preallocate:
            os.posix_fallocate(file.fileno(), 0, len(content))
        file.truncate(len(content))
        file.write(content[: missing.start])
        file.seek(missing.stop)
        file.write(content[missing.stop :])
    return path


@pytest.mark.parametrize("suffix", [".aria2", ".st", ".lftp-pget-status"])
def test_a_control_file_is_an_error_by_folder_and_by_path(folder, suffix):
    folder.put(SHARDED | {f"other.safetensors{suffix}": b"x"}).gives(FROM_SHARDS)
    folder.put({TWO + suffix: b"x"}).fails("truncated", TWO + suffix)
    if suffix == ".aria2" or not folder.source.startswith("s3:"):
        folder.at(f"/{TWO}").fails("truncated", TWO + suffix)


@pytest.mark.parametrize("preallocate", [False, True])
@pytest.mark.parametrize(
    "missing",
    [range(3 * MIB, 6 * MIB), range(5 * MIB + 17, 13 * MIB), range(9 * MIB + 17, 13 * MIB)],
    ids=["middle", "end", "last tensor"],
)
def test_a_hole_across_tensors_or_at_the_end_is_an_error(tmp_path, preallocate, missing):
    path = download(tmp_path, missing=missing, preallocate=preallocate)
    # Once they have been read, preallocated bytes look like data to `lseek`.
    path.read_bytes()
    for source in (tmp_path, path):
        with fails("truncated", "half-downloaded", "`verify`"):
            weightlift.load(source)
    assert json.loads(command("check", path, "--json").stdout)["error"]["code"] == "truncated"
    assert list(weightlift.load(path, verify=False)) == list(TENSORS)


@pytest.mark.parametrize("tensors", [TENSORS, {name: torch.zeros(MIB) for name in "abc"}], ids=["noise", "zeros"])
def test_a_preallocated_file_that_was_just_filled_loads(tmp_path, tensors):
    assert_same(weightlift.load(download(tmp_path, tensors, range(0), preallocate=True)), tensors)


def test_zeros_load_if_they_are_stored_or_lie_in_one_tensor_or_match_a_hash(tmp_path):
    zeros = {name: torch.zeros(MIB) for name in "abc"}
    assert_same(weightlift.load(download(tmp_path, zeros, range(0))), zeros)
    assert_same(weightlift.load(download(tmp_path, zeros, range(5 * MIB, 7 * MIB + 500_000))), zeros)
    download(tmp_path, zeros)
    write_sums(tmp_path)
    assert_same(weightlift.load(tmp_path), zeros)


def test_pull_never_writes_a_hash_for_a_file_with_a_hole(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text("{}")
    download(source)
    assert "error[truncated]" in command("pull", source, tmp_path / "out").stderr
    command("pull", source, tmp_path / "out", "--no-verify", check=True)
    assert [line.split()[1] for line in (tmp_path / "out/SHA256SUMS").read_text().splitlines()] == ["config.json"]


@pytest.mark.parametrize("sign", ["control file", "hole"])
@pytest.mark.parametrize(
    ("model", "beside"), [("See-Q8_0.gguf", "mmproj-F16.gguf"), ("model.safetensors", "2_Dense/model.safetensors")]
)
def test_a_half_downloaded_file_beside_the_weights_is_not_pulled(disk, tmp_path, model, beside, sign):
    disk.put({model: "a", beside: "b"})
    if sign == "hole":
        download(tmp_path).replace(disk.path / beside)
    else:
        disk.put({f"{beside}.aria2": b"x"})
    for words in (["pull", disk.path, tmp_path / "out"], ["check", disk.path]):
        error = json.loads(command(*words, "--json").stdout)["error"]
        assert error["code"] == "truncated" and os.path.basename(beside) in error["message"]
    assert not (tmp_path / "out/SHA256SUMS").exists()


def test_a_web_servers_answer_for_unknown_paths_is_no_control_file(web, files):
    model = web.put({"model.safetensors": "a"}).at("/model.safetensors")
    files.hook(lambda _, reply: json_reply({"error": "no such file"}) if reply.status == 404 else None)
    model.gives({"a": "model.safetensors"})
    model.put({"model.safetensors.aria2": b"\0\1\0\0\0\0"}).fails("truncated", ".aria2")
