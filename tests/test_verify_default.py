"""What a load checks when `verify` is not given, and what it does not check twice."""

import json
import os
import shutil
import time

import numpy as np
import pytest
import torch
from big import MIB, assert_equal, cached_blocks, flip, is_data, save_big, write_sums
from safetensors.torch import load_file, save_file
from servers import Reply
from support import assert_same, command, fails, noise

import weightlift

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def load(source, **options):
    with weightlift.open(source, framework="numpy", **options) as checkpoint:
        return checkpoint.load(), checkpoint.report


def hashes(source, **options):
    """The files that a load would hash now."""
    with weightlift.open(source, **options) as checkpoint:
        return checkpoint._hashed_files()


def flip_on_the_way(server):
    def change(request, reply):
        reply.body = bytes([reply.body[0] ^ 1]) + reply.body[1:]

    server.hook(change, when=lambda request: is_data(request) and request.range.start >= 8 * MIB, times=1)


@pytest.mark.parametrize("where", ["disk", "s3", "web", "one file on the web"])
def test_a_wrong_bit_is_corrupt_in_every_way_to_load(big, where):
    write_sums(big.folder)
    web = f"{big.server.url}/bucket/model"
    source = {"disk": big.folder, "s3": big.url, "web": web, "one file on the web": f"{web}/{SECOND}"}[where]
    assert load(source)[1].verified
    flip(big.folder / SECOND, 9 * MIB)
    targets = {name: np.zeros_like(array) for name, array in big.tensors.items()}
    targets["layers.1.3"] = np.zeros(2 * len(targets["layers.1.3"]), np.uint8)[::2]
    for call in (
        load,
        lambda it: list(weightlift.stream(it)),
        lambda it: weightlift.load_into(targets, it, strict=False),
    ):
        with fails("corrupt", SECOND, "SHA256SUMS"):
            call(source)
    assert "error[corrupt]" in command("load", source).stderr
    command("load", source, "--no-verify", check=True)


def test_an_upload_that_has_reached_only_its_first_shard_is_corrupt(big, tmp_path):
    command("pull", big.url, tmp_path / "copy", check=True)
    save_big(tmp_path / "next", seed=1)
    shutil.copy(tmp_path / "next" / FIRST, tmp_path / "copy")
    with fails("corrupt", FIRST):
        load(tmp_path / "copy")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_hash_is_of_the_stored_bytes_whatever_they_become(tmp_path, dtype):
    save_file({"w": torch.randn(MIB).bfloat16()}, path := tmp_path / "model.safetensors")
    write_sums(tmp_path)
    assert_same(weightlift.load(tmp_path, dtype=dtype), {"w": load_file(path)["w"].to(dtype)})


def test_tied_names_do_not_make_a_load_look_partial(tmp_path):
    save_file({"a": noise(MIB), "b": noise(MIB)}, path := tmp_path / "model.safetensors")
    write_sums(tmp_path)
    flip(path, 7 * MIB)
    with fails("corrupt"):
        weightlift.load_into(dict.fromkeys("ab", torch.empty(MIB)), tmp_path)


def test_a_part_of_a_file_is_read_alone_and_nearly_all_of_it_is_checked(big):
    write_sums(big.folder)
    _, report = load(big.url, select="layers.1.2")
    assert not report.verified and max(big.server.asked()) < 4 * MIB
    flip(big.folder / SECOND, 9 * MIB)
    with fails("corrupt", SECOND):
        load(big.url, select=lambda name: name != "layers.1.1")


def test_a_listed_source_with_no_hash_costs_no_request_and_gives_no_warning(big):
    assert not load(big.url)[1].verified
    assert not any(request.path.endswith(("SHA256SUMS", ".aria2")) for request in big.server.log)


def test_a_list_that_cannot_be_read_stops_only_a_load_that_needs_it(big):
    (big.folder / "SHA256SUMS").write_text("<html>")
    with fails("corrupt", "SHA256SUMS", "`verify`"):
        load(big.url)
    assert_equal(load(big.url, verify=False)[0], big.tensors)


def test_a_server_that_fails_or_echoes_on_unknown_paths_still_loads(big):
    url, is_unknown = f"{big.server.url}/bucket/model/{FIRST}", lambda request: not request.path.endswith(FIRST)
    size = (big.folder / FIRST).stat().st_size
    big.server.hook(lambda *_: Reply(206, b"x", {"Content-Range": f"bytes 0-0/{size}", "ETag": '"1"'}), when=is_unknown)
    load(url)
    big.server.fail(500, when=is_unknown)
    assert load(url)[1].retries == 0


def test_a_list_that_its_server_fails_to_send_is_not_passed_over_in_silence(big):
    url, is_list = f"{big.server.url}/bucket/model/{FIRST}", lambda request: request.path.endswith("SHA256SUMS")
    write_sums(big.folder)
    big.server.fail(500, when=is_list, times=3)
    assert load(url)[1].verified
    big.server.fail(500, when=is_list)
    with pytest.warns(weightlift.LoadWarning, match="not compared"):
        load(url)


@pytest.mark.parametrize("place", ["above", "inside"])
def test_a_list_that_names_files_with_their_folder_counts(big, tmp_path, place):
    write_sums(big.folder)
    text = (big.folder / "SHA256SUMS").read_text().replace("  ", "  model/")
    (big.folder / "SHA256SUMS").unlink()
    ((big.folder if place == "inside" else big.folder.parent) / "SHA256SUMS").write_text(text)
    assert load("s3://bucket", subfolder="model")[1].verified
    flip(big.folder / SECOND, 9 * MIB)
    for source, verify in ((big.folder.parent, None), ("s3://bucket", True)):
        with fails("corrupt", SECOND):
            load(source, subfolder="model", verify=verify)
    assert "error[corrupt]" in command("pull", big.folder.parent, tmp_path / "out", "--subfolder=model").stderr


def test_an_entry_for_a_subfolder_of_the_same_name_is_not_the_folders_own(disk):
    disk.put({"model.safetensors": "a", "m/model.safetensors": "b"})
    disk.put({"SHA256SUMS": b"0" * 64 + b"  m/model.safetensors"}).gives({"a": "model.safetensors"})


def test_a_title_in_a_list_is_skipped_and_a_damaged_entry_is_not(big):
    write_sums(big.folder)
    text = "SHA256 checksums (release 1.0)\n=====\n" + (big.folder / "SHA256SUMS").read_text()
    (big.folder / "SHA256SUMS").write_text(text)
    assert load(big.folder)[1].verified
    sha256 = next(line[:64] for line in text.splitlines() if line.endswith(FIRST))
    for damaged in (sha256[:-1], f"{sha256[:30]}x{sha256[31:]}", "", "unknown"):
        (big.folder / "SHA256SUMS").write_text(text.replace(sha256, damaged))
        with fails("corrupt", "no hash and name"):
            load(big.folder)


def test_an_index_is_compared_with_its_hash(big):
    write_sums(big.folder)
    index = big.folder / "model.safetensors.index.json"
    index.write_text(index.read_text() + " ")
    for verify in (None, True):
        with fails("corrupt", index.name):
            load(big.url, verify=verify)
    assert_equal(load(big.url, verify=False)[0], big.tensors)


def test_a_pulled_file_is_hashed_again_only_once_it_has_changed(big, tmp_path):
    command("pull", big.url, copy := tmp_path / "copy", check=True)
    assert hashes(copy) == [] and load(copy)[1].verified
    assert hashes(copy, verify=True) == [FIRST, SECOND]
    (copy / "weightlift.json").unlink()
    assert hashes(copy) == []
    os.utime(copy / FIRST)
    assert hashes(copy) == [FIRST]
    assert hashes(shutil.copytree(copy, tmp_path / "other")) == [FIRST, SECOND]


def test_any_other_local_file_is_hashed_once_for_each_version(big):
    write_sums(big.folder)
    time.sleep(0.05)
    assert hashes(big.folder) == [FIRST, SECOND] and load(big.folder)[1].verified
    assert hashes(big.folder) == [] and load(big.folder)[1].verified
    flip(big.folder / SECOND, MIB)
    assert hashes(big.folder) == [SECOND]


@pytest.mark.parametrize("filled_by", ["load", "fill"])
def test_a_cached_file_is_hashed_once_and_bad_bytes_never_stay(big, tmp_path, monkeypatch, filled_by):
    def fill():
        words = ["load"] if filled_by == "load" else ["cache", "fill"]
        return json.loads(command(*words, big.url, "--json").stdout).get("error", {}).get("code")

    write_sums(big.folder)
    monkeypatch.setenv("WEIGHTLIFT_CACHE_DIR", str(tmp_path / "cache"))
    flip_on_the_way(big.server)
    assert (fill(), fill(), hashes(big.url)) == ("corrupt", None, [])
    big.server.reset()
    tensors, report = load(big.url)
    assert_equal(tensors, big.tensors)
    assert report.verified and not any(map(is_data, big.server.log))


def test_bytes_that_a_partial_load_cached_are_not_taken_as_proved(big, tmp_path):
    write_sums(big.folder)
    flip_on_the_way(big.server)
    load(big.url, cache_dir=tmp_path / "cache", select="layers.0.3")
    with fails("corrupt", FIRST):
        load(big.url, cache_dir=tmp_path / "cache")
    assert_equal(load(big.url, cache_dir=tmp_path / "cache")[0], big.tensors)


def test_a_block_of_a_proved_file_that_is_fetched_again_is_checked(big, tmp_path):
    write_sums(big.folder)
    load(big.url, cache_dir=tmp_path / "cache")
    next(block for block in cached_blocks(tmp_path / "cache") if block.start == 8 * MIB).drop()
    flip_on_the_way(big.server)
    with fails("corrupt", "differ from those that matched"):
        load(big.url, cache_dir=tmp_path / "cache")
    assert_equal(load(big.url, cache_dir=tmp_path / "cache")[0], big.tensors)


def test_the_hubs_hashes_count_in_its_cache_too(big, hub):
    from huggingface_hub import snapshot_download

    hub.commit("org/model", {path.name: path.read_bytes() for path in big.folder.iterdir()})
    assert load("hf://org/model")[1].verified
    snapshot = snapshot_download("org/model", endpoint=hub.url, cache_dir=big.folder.with_name("hub"))
    flip((big.folder / snapshot / FIRST).resolve(), MIB)
    with fails("corrupt", FIRST, "the Hub says"):
        load(snapshot)
