"""`weightlift.json`: what it lets a load verify, and what readers do when it is unfinished, stale or damaged."""

import hashlib
import json
import shutil
import threading
import time
import zlib

import numpy as np
import pytest
import torch
from big import MIB, assert_equal, cached_blocks, flip, is_data, save_big
from safetensors.numpy import save_file
from servers import Reply
from support import assert_same, command, fails, noise

import weightlift

NAME = "weightlift.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
UNFINISHED = {"format": "weightlift-blocks", "version": 1, "state": "unfinished", "writer": "someone"}


def load(source, **options):
    with weightlift.open(source, framework="numpy", **options) as checkpoint:
        return checkpoint.load(), checkpoint.report


def add_manifest(folder):
    """Gives a folder the lists that a pull writes, as if a pulled copy had been uploaded."""
    copy = folder.with_name("pulled")
    command("pull", folder, copy, check=True)
    for name in (NAME, "SHA256SUMS"):
        shutil.copy(copy / name, folder)
    shutil.rmtree(copy)


def replace(path, text):
    path.with_name("new").write_text(text)
    path.with_name("new").replace(path)


def edit(folder, change):
    manifest = json.loads((folder / NAME).read_text())
    change(manifest)
    replace(folder / NAME, json.dumps(manifest))


def blocks_of(entry):
    """The ranges of a file's blocks, as docs/pull-and-verify.md defines them."""
    start = 0
    for length in entry["regions"]:
        count = 1 << (max(1, length // entry["min_block"]).bit_length() - 1)
        yield from ((start + length * n // count, start + length * (n + 1) // count) for n in range(count))
        start += length


def assert_describes(folder, names):
    files = json.loads((folder / NAME).read_text())["files"]
    assert sorted(files) == sorted(names)
    for name, entry in files.items():
        data = (folder / name).read_bytes()
        assert (entry["size"], entry["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())
        assert entry["crc32"] == "".join(f"{zlib.crc32(data[start:end]):08x}" for start, end in blocks_of(entry))


def offset_of(path, name):
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return 8 + length + json.loads(file.read(length))[name]["data_offsets"][0]


@pytest.fixture
def model(big):
    add_manifest(big.folder)
    return big


def source_at(where, model):
    web = f"{model.server.url}/bucket/model"
    return {"disk": model.folder, "s3": model.url, "web": web, "one file": f"{model.url}/{SECOND}"}[where]


def test_a_pull_lists_just_the_files_that_it_has(model, tmp_path):
    names = [FIRST, SECOND, "config.json", "model.safetensors.index.json"]
    assert_describes(model.folder, names)
    pulled = json.loads(command("pull", model.url, tmp_path / "all", "--json", check=True).stdout)
    assert all(file["verified"] for file in pulled["files"]) and NAME not in pulled["left_out"]
    assert (tmp_path / "all" / NAME).read_text() == (model.folder / NAME).read_text()

    for name in ("a.safetensors", "b.safetensors"):
        save_file({"w": np.arange(9)}, model.folder / name)
        command("pull", f"{model.url}/{name}", tmp_path / "some", "--overwrite", check=True)
        assert_describes(tmp_path / "some", [name, "config.json", "model.safetensors.index.json"])


def test_a_pull_mends_its_own_manifest_and_keeps_anyone_elses_file(big, tmp_path):
    out = tmp_path / "out"
    command("pull", big.url, out, check=True)
    text = (out / NAME).read_text()
    for harm in (lambda: (out / NAME).write_text(text[:100]), (out / NAME).unlink):
        harm()
        big.reset()
        command("pull", big.url, out, check=True)
        assert (out / NAME).read_text() == text and not big.fetches
    for theirs in ({"mine": 1}, UNFINISHED):
        (out / NAME).write_text(json.dumps(theirs))
        assert NAME in command("pull", big.url, out).stderr and json.loads((out / NAME).read_text()) == theirs
    command("pull", big.url, out, "--overwrite", check=True)
    assert (out / NAME).read_text() == text


@pytest.mark.parametrize("where", ["disk", "s3", "web", "one file"])
def test_a_wrong_bit_is_corrupt_in_every_way_to_load(model, where):
    source = source_at(where, model)
    assert load(source, select="layers.1.3")[1].verified
    flip(model.folder / SECOND, offset_of(model.folder / SECOND, "layers.1.3") + 5)
    targets = {name: np.zeros_like(array) for name, array in model.tensors.items()}
    for call in (
        lambda: load(source),
        lambda: load(source, select="layers.1.3"),
        lambda: load(source, shard=weightlift.Shard(0, 4, {"*": 0})),
        lambda: list(weightlift.stream(source, memory_limit="4MiB")),
        lambda: weightlift.load_into(targets, source, strict=False),
        lambda: weightlift.open(source)["layers.1.3"][1000:1001],
    ):
        with fails("corrupt", SECOND, NAME):
            call()
    assert load(source, shard=weightlift.Shard(3, 4, {"*": 0}))[1].verified
    assert not load(source, verify=False)[1].verified


@pytest.mark.parametrize("name", ["layers.1.0", "layers.1.1", "layers.1.2"])
def test_a_stream_does_not_yield_a_large_tensor_that_is_wrong(model, name):
    flip(model.folder / SECOND, offset_of(model.folder / SECOND, name) + len(model.tensors[name]) - 1)
    with fails("corrupt", SECOND):
        for found, array in weightlift.stream(model.url, framework="numpy", memory_limit="1MiB"):
            assert np.array_equal(array, model.tensors[found])


def test_commands_that_take_whole_files_find_a_wrong_bit(model, tmp_path):
    flip(model.folder / SECOND, 9 * MIB)
    for words in (["pull", model.url, tmp_path / "out"], ["cache", "fill", model.url, "--cache-dir", tmp_path / "c"]):
        error = command(*words).stderr
        assert "error[corrupt]" in error and f"{SECOND} does not match {NAME}" in error
    assert not (tmp_path / "out" / SECOND).exists()
    assert f"{SECOND} does not match" in command("check", model.url).stderr


def test_sha256_is_computed_only_when_everything_is_asked_for(model, tmp_path):
    """Both lists give a wrong SHA-256 here, which only computing it can show."""
    right = hashlib.sha256((model.folder / FIRST).read_bytes()).hexdigest()
    for path in (model.folder / NAME, model.folder / "SHA256SUMS"):
        replace(path, path.read_text().replace(right, "0" * 64))
    assert load(model.url)[1].verified
    command("cache", "fill", model.url, "--cache-dir", tmp_path / "cache", check=True)
    with fails("corrupt", FIRST, right):
        load(model.url, verify=True, select="layers.0.1", cache_dir=tmp_path / "cache")
    assert right in command("check", model.url).stderr
    assert right in command("pull", model.url, tmp_path / "out", "--verify").stderr


def test_check_finds_a_wrong_checksum_in_the_manifest(model):
    checked = json.loads(command("check", model.url, "--json", check=True).stdout)
    assert all(file["hashes"] == ["SHA256SUMS", NAME] for file in checked["files"])
    edit(model.folder, lambda it: it["files"][FIRST].update(crc32=it["files"][FIRST]["crc32"][:-8] + "0" * 8))
    assert f"{FIRST} does not match {NAME}" in command("check", model.url).stderr


def test_check_warns_of_a_manifest_that_it_cannot_use(model):
    edit(model.folder, lambda it: it.update(version=99))
    done = command("check", model.url, "--json", check=True)
    assert [warning["code"] for warning in json.loads(done.stdout)["warnings"]] == ["newer_manifest"]
    assert done.stderr.count("warning[newer_manifest]") == 1


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_rank_reads_little_more_than_its_share(big, ranks):
    shutil.rmtree(big.folder)
    big.folder.mkdir()
    tensors = {f"w{n}": np.random.default_rng(n).random((1200, 999)) for n in range(3)}
    save_file(tensors, big.folder / "model.safetensors")
    add_manifest(big.folder)
    found, report = load(big.url, shard=weightlift.Shard(1, ranks, {"*": 0}))
    assert_equal(found, {name: np.split(array, ranks)[1] for name, array in tensors.items()})
    assert report.verified and sum(big.server.asked()) < big.size / ranks + MIB


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_columns_steps_and_conversions_are_verified(big, where):
    shutil.rmtree(big.folder)
    big.folder.mkdir()
    tensors = {"narrow": torch.rand(300, 1024), "wide": torch.rand(6, 200_000), "ints": torch.arange(70_000)}
    save_file({name: tensor.numpy() for name, tensor in tensors.items()}, path := big.folder / "model.safetensors")
    add_manifest(big.folder)
    source, shard = source_at(where, big), weightlift.Shard(1, 2, {"narrow": 1, "wide": 1})
    with weightlift.open(source, shard=shard, dtype=torch.float16) as checkpoint:
        halves = {name: tensors[name].chunk(2, 1)[1].half().contiguous() for name in ("narrow", "wide")}
        assert_same(checkpoint.load(), tensors | halves)
        assert checkpoint.report.verified
    assert torch.equal(weightlift.open(source)["wide"][::2, 5:50_000], tensors["wide"][::2, 5:50_000])
    flip(path, offset_of(path, "wide") + tensors["wide"].nbytes - 1)
    with fails("corrupt", NAME):
        weightlift.load(source, shard=shard)


def test_columns_of_a_usual_width_cost_no_more_to_verify_than_to_read(big):
    weightlift.save({"down": np.ones((1024, 14336), np.float16)}, big.folder, overwrite=True)
    drawn = {}
    for verify in (False, None):
        big.server.reset()
        _, report = load(big.url, shard=weightlift.Shard(1, 4, {"down": 1}), verify=verify)
        drawn[report.verified] = sum(big.server.asked())
    assert 27 * MIB < drawn[False] <= drawn[True] < drawn[False] + MIB


def test_a_server_that_ignores_ranges_is_verified_too(model):
    def whole_file(request, reply):
        path = model.server.root / request.path[1:]
        return Reply(200, path.read_bytes(), {"ETag": model.server.etag(path.stat())}) if path.is_file() else None

    model.server.hook(whole_file)
    found, report = load(source_at("web", model))
    assert_equal(found, model.tensors)
    assert report.verified
    flip(model.folder / SECOND, 9 * MIB)
    with fails("corrupt", SECOND, NAME):
        load(source_at("web", model))


def test_a_pytorch_file_with_views_is_verified(big):
    shutil.rmtree(big.folder)
    big.folder.mkdir()
    base = noise(600, 1000)
    tensors = {"all": base, "rows": base[100:300], "turned": base.T, "other": noise(MIB, seed=1)}
    torch.save(tensors, big.folder / "pytorch_model.bin")
    add_manifest(big.folder)
    with weightlift.open(big.url, shard=weightlift.Shard(1, 2, {"*": 0}), memory_limit="1MiB") as checkpoint:
        assert_same(dict(checkpoint.stream()), {name: it.chunk(2)[1].contiguous() for name, it in tensors.items()})
        assert checkpoint.report.verified


def test_a_header_that_was_damaged_on_the_way_fails_a_slice(model):
    def rename(request, reply):
        reply.body = reply.body.replace(b"layers.1.1", b"layers.1.7")

    model.server.hook(rename, when=lambda request: request.range and request.range.stop == 128 << 10, times=2)
    with fails("corrupt", "header"):
        load(f"{model.url}/{SECOND}", select="layers.1.3")


def test_the_lists_are_read_while_the_index_is(model):
    arrived, waits = threading.Barrier(3, timeout=30), []
    small = (NAME, "SHA256SUMS", ".index.json")
    model.server.hook(lambda *_: waits.append(arrived.wait()), when=lambda it: it.path.endswith(small), times=3)
    assert load(model.url)[1].verified and len(waits) == 3


def test_bytes_that_failed_leave_the_cache_and_a_cached_copy_has_a_proof(model, tmp_path):
    def change(request, reply):
        reply.body = reply.body[:-1] + bytes([reply.body[-1] ^ 1])

    cache = tmp_path / "cache"
    model.server.hook(change, when=lambda request: is_data(request) and request.path.endswith(FIRST), times=1)
    with fails("corrupt", FIRST):
        load(model.url, cache_dir=cache)
    targets = {name: np.zeros_like(array) for name, array in model.tensors.items()}
    weightlift.load_into(targets, model.url, cache_dir=cache)
    assert_equal(targets, model.tensors)
    assert len(list(cache.glob("*/files/*/verified.json"))) == 2

    # With the proofs, the checksums are not looked at, and a block that is fetched again is held to its proof.
    edit(model.folder, lambda it: it["files"][FIRST].update(crc32="0" * len(it["files"][FIRST]["crc32"])))
    cached_blocks(cache)[1].drop()
    found, report = load(model.url, cache_dir=cache)
    assert_equal(found, model.tensors)
    assert report.verified


def test_a_local_file_that_has_matched_is_not_checked_again(model):
    time.sleep(0.05)  # A file that has only just been written is not remembered.
    load(model.folder)
    edit(model.folder, lambda it: it["files"][FIRST].update(crc32="0" * len(it["files"][FIRST]["crc32"])))
    assert load(model.folder)[1].verified
    (model.folder / FIRST).touch()
    with fails("corrupt", FIRST):
        load(model.folder)


@pytest.mark.parametrize("where", ["disk", "s3", "web", "one file"])
@pytest.mark.parametrize("gone", [[], [FIRST], [FIRST, SECOND, "model.safetensors.index.json"]])
def test_an_unfinished_upload_is_refused_whatever_it_has_written(model, where, gone):
    replace(model.folder / NAME, json.dumps(UNFINISHED | {"version": 1 + len(gone)}))
    for name in gone:
        (model.folder / name).unlink()
    with fails("unavailable", "upload", "unfinished") as caught:
        load(source_at(where, model), verify=False)
    assert caught.value.retryable


@pytest.mark.parametrize("had_manifest", [True, False])
@pytest.mark.parametrize("where", ["disk", "s3"])
def test_an_upload_that_begins_after_opening_is_named(big, where, had_manifest):
    if had_manifest:
        add_manifest(big.folder)
    with weightlift.open(source_at(where, big), verify=False, framework="numpy") as checkpoint:
        replace(big.folder / NAME, json.dumps(UNFINISHED))
        save_big(big.folder, seed=1)
        with fails("unavailable", "unfinished"):
            checkpoint.load()


def test_an_upload_that_begins_after_the_listing_is_named(model):
    model.server.hook(lambda *_: replace(model.folder / NAME, json.dumps(UNFINISHED)), times=1)
    with fails("unavailable", "unfinished"):
        load(model.url, verify=False)


@pytest.mark.parametrize("finishes", [True, False])
def test_a_pull_never_takes_the_config_of_a_later_upload(model, tmp_path, finishes):
    def upload(*_):
        replace(model.folder / "config.json", '{"new": true}')
        edit(model.folder, lambda it: it["files"].pop("config.json") if finishes else it.update(UNFINISHED))

    # The headers are the last thing that opening reads, and this waits until the lists have been read.
    read = threading.Event()
    model.server.hook(lambda *_: read.set(), when=lambda request: request.path.endswith(NAME))
    model.server.hook(lambda *_: read.wait(20) and upload(), when=lambda it: it.path.endswith(SECOND), times=1)
    error = command("pull", model.url, tmp_path / "out", "--no-verify").stderr
    assert ("error[changed]" if finishes else "unfinished") in error


@pytest.mark.parametrize("size", [10 * MIB - 1000, 5])
def test_weights_that_another_tool_replaces_load_once_the_hints_are_followed(model, size):
    tensors = {name: array for name, array in model.tensors.items() if name.startswith("layers.1")}
    tensors["layers.1.3"] = np.ones(size, np.uint8)
    sums, old = model.folder / "SHA256SUMS", hashlib.sha256((model.folder / SECOND).read_bytes()).hexdigest()
    save_file(tensors, model.folder / SECOND)
    with fails("corrupt", SECOND, "update its hash in SHA256SUMS", f"delete {model.url}/{NAME}"):
        load(model.url, select="layers.1.3")

    sums.write_text(sums.read_text().replace(old, hashlib.sha256((model.folder / SECOND).read_bytes()).hexdigest()))
    with pytest.warns(weightlift.LoadWarning, match=f"disagree about {SECOND}.*delete"):
        found, report = load(model.url, select="layers.1.3")
    assert report.verified and np.array_equal(found["layers.1.3"], tensors["layers.1.3"])
    (model.folder / NAME).unlink()
    assert load(model.url)[1].verified


def test_sums_that_disagree_with_good_blocks_fail_even_a_slice(model):
    sums = model.folder / "SHA256SUMS"
    sums.write_text(
        sums.read_text().replace(hashlib.sha256((model.folder / SECOND).read_bytes()).hexdigest(), "0" * 64)
    )
    with fails("corrupt", SECOND, "SHA256SUMS says"):
        load(model.url, select="layers.1.1")


def test_without_sums_the_manifest_still_covers_every_file(model, tmp_path):
    (model.folder / "SHA256SUMS").unlink()
    assert load(model.url, verify=True)[1].verified
    (model.folder / "config.json").write_text("[]")
    assert f"delete {model.url}/{NAME}" in command("pull", model.url, tmp_path / "out").stderr


def test_a_later_version_warns_and_leaves_it_to_sha256sums(model):
    edit(model.folder, lambda it: it.update(version=2, files=["anything"]))
    with pytest.warns(weightlift.LoadWarning, match="version 2.*upgrade"):
        assert load(model.url)[1].verified
    flip(model.folder / SECOND, 9 * MIB)
    with fails("corrupt", "SHA256SUMS says"):
        load(model.url)


def test_a_damaged_manifest_stops_only_a_load_that_verifies(model):
    replace(model.folder / NAME, (model.folder / NAME).read_text()[:500])
    with fails("corrupt", f"{NAME} is damaged", "delete"):
        load(model.url)
    assert_equal(load(model.url, verify=False)[0], model.tensors)


def test_another_file_of_that_name_is_ignored(big):
    (big.folder / NAME).write_text('{"state": "unfinished"}')
    assert not load(big.url)[1].verified
    page = Reply(206, b"<html>", {"Content-Range": "bytes 0-5/6", "ETag": '"1"'})
    big.server.hook(lambda *_: page, when=lambda request: request.path.endswith(NAME))
    assert not load(source_at("web", big))[1].verified
