"""Caches in version 1 of the layout, at sizes that are too large for stored/."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zlib

import pytest
from big import BLOCK, CHUNK, MIB, assert_equal, cached_blocks, du, flip, is_data, with_mount, write_sums
from support import command

import weightlift


def write_block(entry, data, start, end):
    """As version 1 did: the bytes, and for each chunk a CRC-32 that covers the key and the offset too."""
    block = data[start:end]
    sums = b""
    for at in range(0, len(block), CHUNK):
        chunk = block[at : at + CHUNK]
        place = entry.name.encode() + (start + at + len(chunk)).to_bytes(8, "little")
        sums += zlib.crc32(chunk + place).to_bytes(4, "little")
    (entry / f"{start}-{end}.block").write_bytes(block + sums)


@pytest.fixture
def old(big, tmp_path):
    """The root of a version 1 cache that holds the whole model, with its proofs. Keys and proofs have not changed."""
    write_sums(big.folder)
    command("cache", "fill", big.url, "--cache-dir", tmp_path / "new", check=True)
    root = tmp_path / f"cache/weightlift-v1-{os.geteuid()}"
    (root / "loads").mkdir(parents=True)
    for new in tmp_path.glob("new/*/files/*"):
        (entry := root / "files" / new.name).mkdir(parents=True)
        about = json.loads((new / "about.json").read_text())
        (entry / "about.json").write_text(json.dumps({"url": about["url"], "size": about["size"]}))
        data = (big.folder / about["url"].rsplit("/", 1)[1]).read_bytes()
        for start in range(0, len(data), BLOCK):
            write_block(entry, data, start, min(len(data), start + BLOCK))
        if len(data) > BLOCK:
            write_block(entry, data, 0, 2 * CHUNK)
            shutil.copy(new / "verified.json", entry)
    big.server.reset()
    return root


def load(big, cache):
    """Returns the bytes that it read from the store."""
    with weightlift.open(big.url, framework="numpy", cache_dir=cache) as checkpoint:
        assert checkpoint._hashed_files() == []
        assert_equal(checkpoint.load(), big.tensors)
    return checkpoint.report.bytes_read


def test_a_load_moves_the_model_and_its_proofs_without_a_fetch(big, old):
    assert load(big, old.parent) == 2
    assert not old.exists() and len(cached_blocks(old.parent)) == 6
    assert load(big, old.parent) == 2


def test_a_kill_at_any_step_loses_nothing_and_leaves_no_second_copy(big, old, tmp_path, bad_disk):
    # A block takes 32 writes, so these fall in a copy, before its record, and before the old block's removal.
    for step in [1, 5, 9, 30, *range(43, 52), 170]:
        cache = shutil.copytree(old.parent, tmp_path / "killed")
        words = ["load", big.url, "--cache-dir", cache, "--concurrency", "1"]
        assert command(*words, env=os.environ | bad_disk(kill=step)).returncode == -signal.SIGKILL
        assert du(cache) < big.size + BLOCK + MIB
        assert load(big, cache) == 2
        assert du(cache) < big.size + MIB
        shutil.rmtree(cache)


def test_processes_that_migrate_together_fetch_nothing(big, old):
    assert [big.finish(process) for process in [big.start(cache_dir=old.parent) for _ in range(3)]] == [[]] * 3
    assert not any(map(is_data, big.server.log)) and du(old.parent) < big.size + MIB


def test_a_damaged_old_block_is_fetched_again_alone(big, old):
    flip(next(old.glob(f"files/*/{BLOCK}-*.block")), MIB)
    with pytest.warns(weightlift.LoadWarning, match="fetched again"):
        load(big, old.parent)
    assert {request.range.stop for request in big.server.log if is_data(request)} == {2 * BLOCK}
    assert load(big, old.parent) == 2


def test_old_blocks_are_read_in_place_when_they_cannot_be_moved(big, old, bad_disk):
    assert big.finish(big.start(bad_disk(room=0), cache_dir=old.parent)) == []
    assert not any(map(is_data, big.server.log))
    assert load(big, old.parent) == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="in its own namespace, any other user has root's cache")
def test_an_old_cache_on_a_read_only_mount_serves_a_load(big, old):
    read_only = with_mount('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', old.parent)
    words = [sys.executable, "-m", "weightlift", "load", big.url, "--cache-dir", old.parent]
    assert "cache" not in subprocess.run([*read_only, *words], check=True, capture_output=True, text=True).stderr
    assert not any(map(is_data, big.server.log)) and list(old.parent.iterdir()) == [old]


def test_old_files_are_listed_counted_and_pruned_with_the_new(big, old):
    weightlift.load(big.url, framework="numpy", cache_dir=old.parent, select="layers.0.1")
    usage = json.loads(command("cache", "list", "--cache-dir", old.parent, "--json", check=True).stdout)
    assert [model["name"] for model in usage["models"]] == [big.url]
    assert len({file["url"] for file in usage["files"]}) == len(usage["files"])
    assert usage["bytes"] == du(*old.parent.iterdir())
    command("cache", "prune", big.url, "--cache-dir", old.parent, check=True)
    assert not old.exists() and du(old.parent) < MIB


def test_prune_removes_an_old_managers_copies_and_none_of_the_users_files(tmp_path):
    theirs = [f"models/{'a' * 32}/{'b' * 32}/m.gguf", f"names/{'c' * 32}/m", "compiled/triton/kernel"]
    own = ["main.py", "models/mine/m.gguf", "compiled/mine/x"]
    for name in theirs + own:
        (path := tmp_path / "serve" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")
    assert "earlier release" in command("cache", "list", "--cache-dir", tmp_path, check=True).stdout
    command("cache", "prune", "--cache-dir", tmp_path, check=True)
    assert [name for name in theirs + own if (tmp_path / "serve" / name).exists()] == own
