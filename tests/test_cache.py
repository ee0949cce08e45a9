"""The node cache."""

import json
import os
import random
import signal
import stat
import subprocess
import sys
import threading
import time
import zlib

import numpy as np
import pytest
import torch
from big import CHUNK, MIB, assert_equal, du, flip, is_data, on_small_disk, overwrite, save_big, wait_for, write_sums
from big import cached_blocks as blocks
from servers import FileServer, point_aws_at, s3_error
from support import command, fails

import weightlift


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def load(source, cache, **options):
    return weightlift.load(source, framework="numpy", cache_dir=cache, **options)


def listed(cache):
    return json.loads(command("cache", "list", "--cache-dir", cache, "--json", check=True).stdout)


def warns(code):
    return pytest.warns(weightlift.LoadWarning, match={"full": "does not fit", "damaged": "fetched again"}[code])


def test_a_second_load_fetches_one_byte_of_each_file(big, cache):
    with big.open(cache_dir=cache) as checkpoint:
        assert_equal(checkpoint.load(), big.tensors)
    assert big.sent < 1.02 * big.size
    big.server.reset()
    with weightlift.open(big.url, cache_dir=cache) as checkpoint:
        assert_equal(checkpoint.load(framework="numpy"), big.tensors)
    assert [request.range for request in big.server.log if request.range] == [range(1), range(1)]
    assert checkpoint.report.bytes_read == 2
    assert checkpoint.report.bytes_cached >= checkpoint.report.bytes
    assert checkpoint.report.cache_hits >= 6


def test_blocks_that_left_the_page_cache_are_read_from_the_disk(big, cache):
    load(big.url, cache)
    for block in blocks(cache):
        with block.data.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    big.server.reset()
    assert_equal(load(big.url, cache), big.tensors)
    assert not any(map(is_data, big.server.log))


def test_it_is_off_unless_asked_for_and_never_holds_local_files(big, cache, isolated, monkeypatch):
    weightlift.load(big.url, framework="numpy")
    load(big.folder, cache)
    monkeypatch.setenv("WEIGHTLIFT_CACHE_DIR", f" {cache} ")
    load(big.url, "")
    assert not cache.exists() and not any(isolated.iterdir())
    weightlift.load(big.url, framework="numpy")
    assert len(blocks(cache)) == 6


def test_filling_it_says_whether_anything_was_cached(big, cache):
    for source, says in [(big.folder, "cached nothing"), (big.url, "cached the weights")]:
        assert command("cache", "fill", source, "--cache-dir", cache, check=True).stdout.startswith(says)


def test_streams_selections_and_fills_share_the_same_blocks(big, cache):
    with big.open(cache_dir=cache) as checkpoint:
        assert_equal(checkpoint.load(select="layers.0.1"), {"layers.0.1": big.tensors["layers.0.1"]})
    assert len(blocks(cache)) == 1
    with big.open(cache_dir=cache) as checkpoint:
        assert_equal(dict(checkpoint.stream(memory_limit="4MiB")), big.tensors)
    assert big.sent < 1.02 * big.size
    target = {name: np.zeros_like(array) for name, array in big.tensors.items()}
    weightlift.load_into(target, big.url, cache_dir=cache)
    assert_equal(target, big.tensors)
    assert big.sent < 1.02 * big.size


def test_a_replaced_file_is_fetched_anew(big, cache):
    load(big.url, cache)
    replaced = save_big(big.folder, seed=1)
    assert_equal(load(big.url, cache), replaced)


def test_a_file_replaced_after_opening_is_changed_although_it_is_cached(big, cache):
    load(big.url, cache)
    with weightlift.open(big.url, cache_dir=cache) as checkpoint:
        save_big(big.folder, seed=1)
        with fails("changed"):
            next(checkpoint.stream(framework="numpy"))


def test_a_caller_who_may_list_but_not_read_gets_no_hit(big, cache):
    load(big.url, cache)
    big.server.hook(lambda request, reply: s3_error(403, "AccessDenied"), when=lambda request: request.range)
    with fails("access_denied"):
        next(weightlift.stream(big.url, framework="numpy", cache_dir=cache))


def test_the_same_path_and_tag_at_another_endpoint_is_another_file(big, cache, serve, tmp_path, monkeypatch):
    other = serve(FileServer(tmp_path / "other"))
    tensors = save_big(tmp_path / "other/bucket/model", seed=1)
    for server, expected in ((big.server, big.tensors), (other, tensors)):
        server.hook(lambda request, reply: reply.headers.update(ETag='"same"'))
        server.hook(lambda request, reply: None, when=lambda request: request.headers.__delitem__("If-Match"))
        point_aws_at(monkeypatch, server.url)
        url = "s3://bucket/model/model-00001-of-00002.safetensors"
        assert_equal(load(url, cache), {name: array for name, array in expected.items() if ".0." in name})


def test_a_server_that_names_no_version_is_never_cached(big, cache):
    big.server.hook(lambda request, reply: reply.headers.pop("ETag", None) and None)
    url = f"{big.server.url}/bucket/model"
    assert_equal(load(url, cache), big.tensors)
    assert not blocks(cache)
    assert "no strong ETag" in command("cache", "fill", url, "--cache-dir", cache).stderr


def test_only_a_pinned_commit_is_not_revalidated(big, cache, hub):
    commit = hub.commit("org/model", {path.name: path.read_bytes() for path in big.folder.iterdir()})
    load("hf://org/model", cache)
    for source, reads in (("hf://org/model", 2), (f"hf://org/model@{commit}", 0)):
        hub.cdn.reset()
        assert_equal(load(source, cache), big.tensors)
        assert hub.cdn.bytes_sent == reads


def take_over(block, other):
    """Puts another file's first block in this one's place, with its checksums."""
    overwrite(block.data, 0, other.data.read_bytes()[: block.end])
    overwrite(block.record, 0, other.record.read_bytes()[other.slots])


@pytest.mark.parametrize(
    "damage",
    [
        lambda first, last, other: flip(first.data, 5 * MIB),
        lambda first, last, other: flip(first.record, first.slots.stop - 8),
        lambda first, last, other: flip(first.record, first.slots.stop - 1),
        lambda first, last, other: os.truncate(last.data, last.start + MIB + 1),
        lambda first, last, other: overwrite(first.data, 0, bytes(first.end)),
        lambda first, last, other: take_over(first, other),
    ],
    ids=["a bit", "its checksum", "its seal", "cut short", "zeroed", "another block's bytes"],
)
def test_a_damaged_block_is_fetched_again(big, cache, damage):
    load(big.url, cache)
    first, _, last, other, *_ = blocks(cache)
    damage(first, last, other)
    big.server.reset()
    with warns("damaged"):
        assert_equal(load(big.url, cache), big.tensors)
    assert_equal(load(big.url, cache), big.tensors)
    assert sum(map(is_data, big.server.log)) == 1


def test_bytes_that_fail_their_hash_do_not_stay(big, cache):
    write_sums(big.folder)
    big.server.hook(lambda request, reply: setattr(reply, "body", reply.body[::-1]), when=is_data, times=1)
    with fails("corrupt"):
        load(big.url, cache, verify=True)
    assert_equal(load(big.url, cache, verify=True), big.tensors)


def test_only_the_owner_can_read_it_and_it_holds_no_secret(big, cache):
    before = os.umask(0)
    try:
        load(f"{big.server.url}/bucket/model?key=hunter2".replace("//", "//user:hunter2@"), cache)
    finally:
        os.umask(before)
    (root,) = cache.iterdir()
    assert root.name == f"weightlift-v2-{os.geteuid()}" and len(blocks(cache)) == 6
    for path in [root, *root.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
        assert "hunter2" not in path.name and (path.is_dir() or b"hunter2" not in path.read_bytes())


def test_the_least_recently_used_model_makes_room(big, cache):
    for name in "abc":
        save_big(big.folder.with_name(name), shards=1)
    for name in "abac":
        load(f"s3://bucket/{name}", cache, cache_limit="45MiB")
        time.sleep(0.02)
    usage = listed(cache)
    assert [file["url"].split("/")[3] for file in usage["files"] if file["size"] > MIB] == ["c", "a"]
    assert usage["bytes"] <= 45 * MIB


def test_a_model_past_the_limit_keeps_a_part_of_itself(big, cache):
    for _ in range(2):
        big.reset()
        with warns("full"), big.open(cache_dir=cache, cache_limit="20MiB") as checkpoint:
            assert_equal(checkpoint.load(), big.tensors)
        assert 12 * MIB <= listed(cache)["bytes"] <= 20 * MIB
    assert big.sent < big.size - 10 * MIB


def test_prune_goes_down_to_the_limit_or_to_nothing(big, cache):
    load(big.url, cache)
    litter = blocks(cache)[0].entry / "left.tmp"
    litter.write_bytes(b"x")
    os.utime(litter, (0, 0))
    assert (
        "s3://bucket/model/model-00002-of-00002.safetensors"
        in command("cache", "list", "--files", "--cache-dir", cache).stdout
    )
    command("cache", "prune", "--cache-dir", cache, check=True)
    assert len(blocks(cache)) == 6 and not litter.exists()
    command("cache", "prune", "--cache-dir", cache, "--cache-limit", "30MiB", check=True)
    assert len(blocks(cache)) == 3
    command("cache", "prune", "--cache-dir", cache, "--all", check=True)
    assert listed(cache)["files"] == []


def test_with_no_folder_set_it_lists_the_one_that_serve_uses(big, isolated):
    load(big.url, isolated / ".cache/weightlift")
    assert (
        "s3://bucket/model/model-00002-of-00002.safetensors" in command("cache", "list", "--files", check=True).stdout
    )
    assert "no cache folder" in command("cache", "fill", big.url).stderr


def test_a_folder_that_cannot_be_used_only_warns(big, cache):
    cache.write_text("a file")
    assert set(big.finish(big.start(cache_dir=cache))) == {"cache_failed"}
    assert command("cache", "fill", big.url, "--cache-dir", cache).returncode == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_folder_planted_by_another_user_is_not_trusted(big, cache):
    load(big.url, cache)
    os.chown(next(cache.iterdir()), 12345, 12345)
    big.server.reset()
    assert big.finish(big.start(cache_dir=cache)) == ["cache_failed"]
    assert big.server.bytes_sent > big.size


def slow_down(server, seconds):
    server.hook(lambda request, reply: time.sleep(seconds), when=is_data)


def test_processes_that_load_together_share_each_fetch(big, cache):
    slow_down(big.server, 0.7)
    assert [big.finish(process) for process in [big.start(cache_dir=cache) for _ in range(4)]] == [[]] * 4
    assert big.fetches <= 6


def test_locks_that_do_not_exclude_cost_only_fetches(big, cache, bad_disk):
    slow_down(big.server, 0.7)
    for process in [big.start(bad_disk(locks=1), cache_dir=cache) for _ in range(3)]:
        assert big.finish(process) == []
    assert big.fetches > 6
    big.server.reset()
    assert_equal(load(big.url, cache), big.tensors)
    assert not any(map(is_data, big.server.log))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_load_takes_over_from_a_process_that_has_fetched_only_a_part(big, cache, fate):
    def is_second(request):
        return is_data(request) and "00002-of" in request.path

    is_held = True
    big.server.stall(when=lambda request: is_held and is_second(request))
    first = big.start(cache_dir=cache)
    try:
        wait_for(lambda: len(blocks(cache)) == 3 and sum(map(is_second, big.server.log)) >= 3)
        first.send_signal(fate)
        is_held = False
        with weightlift.open(big.url, cache_dir=cache) as checkpoint:
            assert_equal(checkpoint.load(framework="numpy"), big.tensors)
        assert checkpoint.report.bytes_cached == pytest.approx(big.size / 2, abs=MIB)
    finally:
        first.kill()
        first.communicate()


def test_a_kill_at_any_moment_leaves_a_sound_cache(big, cache, bad_disk):
    moments = random.Random(1)
    for round_ in range(4):
        big.server.reset()
        process = big.start(bad_disk(delay=10_000), cache_dir=cache / str(round_))
        wait_for(lambda: any(map(is_data, big.server.log)))
        time.sleep(moments.uniform(0, 0.3))
        process.kill()
        process.communicate()
        assert_equal(load(big.url, cache / str(round_)), big.tensors)


def test_a_lone_load_skips_blocks_when_the_disk_lags_but_a_prefetch_waits(big, cache, bad_disk, monkeypatch):
    monkeypatch.delenv("_WEIGHTLIFT_DISK_WAIT")
    lagging = bad_disk(delay=120_000)
    assert big.finish(big.start(lagging, cache_dir=cache / "load", memory_limit="16MiB")) == ["cache_slow"]
    assert len(blocks(cache / "load")) < 6
    flags = ["--cache-dir", cache / "fill", "--memory-limit", "16MiB"]
    command("cache", "fill", big.url, *flags, env=os.environ | lagging, check=True)
    big.server.reset()
    assert_equal(load(big.url, cache / "fill"), big.tensors)
    assert not any(map(is_data, big.server.log))


def test_loads_in_company_wait_for_a_lagging_disk(big, cache, bad_disk, monkeypatch):
    monkeypatch.delenv("_WEIGHTLIFT_DISK_WAIT")
    for process in [big.start(bad_disk(delay=200_000), cache_dir=cache, memory_limit="16MiB") for _ in range(2)]:
        big.finish(process)
    assert big.fetches <= 6


def test_a_tensor_that_fails_its_own_checksum_does_not_stay_in_the_cache(files, tmp_path, cache):
    def garble(request, reply):
        reply.body = reply.body[:MIB] + b"?" + reply.body[MIB + 1 :]

    torch.save({"w": torch.zeros(3 * MIB, dtype=torch.uint8)}, tmp_path / "model.pt")
    is_faulty = True
    files.hook(garble, when=lambda request: is_faulty and request.range and len(request.range) > 2 * MIB)
    with fails("corrupt", "CRC-32"):
        load(f"{files.url}/model.pt", cache)
    is_faulty = False
    assert not load(f"{files.url}/model.pt", cache)["w"].any()


def test_a_full_disk_warns_a_load_and_fails_a_prefetch(big, cache, bad_disk):
    full = bad_disk(room=12 * MIB)
    assert big.finish(big.start(full, cache_dir=cache)) == ["cache_failed"]
    refused = command("cache", "fill", big.url, "--cache-dir", cache, env=os.environ | full)
    assert refused.returncode == 1 and "No space left" in refused.stderr and "free some space" in refused.stderr
    assert not list(cache.rglob("*.tmp"))
    assert_equal(load(big.url, cache), big.tensors)


def test_a_cache_that_was_opened_to_others_is_closed_again(big, tmp_path):
    (root := tmp_path / f"cache/weightlift-v2-{os.geteuid()}").mkdir(parents=True)
    root.chmod(0o775)
    weightlift.open(big.url, cache_dir=root.parent)
    assert root.stat().st_mode & 0o777 == 0o700


def test_a_whole_cached_file_is_the_file_itself(big, cache):
    load(big.url, cache)
    stored = {block.data.read_bytes() for block in blocks(cache)}
    assert stored == {path.read_bytes() for path in big.folder.glob("*.safetensors")}


def test_a_part_of_a_file_takes_only_its_own_room(big, cache):
    load(big.url, cache, select="layers.0.1")
    assert 8 * MIB < du(cache) < 9 * MIB


def test_a_url_that_is_signed_again_is_the_same_file(big, cache):
    url = f"{big.server.url}/bucket/model/model-00001-of-00002.safetensors"
    for query, fetches in (("X-Amz-Signature=1", True), ("X-Amz-Date=2&X-Amz-Signature=2", False), ("id=1", True)):
        big.server.reset()
        load(f"{url}?{query}", cache)
        assert any(map(is_data, big.server.log)) == fetches
    assert [model["name"] for model in listed(cache)["models"]] == [url]


def test_scattered_parts_of_a_block_are_each_checked(big, cache):
    name, wanted = "layers.0.2", ["layers.0.1", "layers.0.2"]
    load(big.url, cache)
    (data,) = {block.data for block in blocks(cache) if b"layers.0." in block.data.read_bytes()[:1000]}
    flip(data, data.read_bytes().index(big.tensors[name][-100:].tobytes()) + 99)
    assert_equal(load(big.url, cache, select="layers.0.1"), {"layers.0.1": big.tensors["layers.0.1"]})
    with warns("damaged"):
        assert_equal(load(big.url, cache, select=wanted), {name: big.tensors[name] for name in wanted})


@pytest.mark.filterwarnings("ignore:a cached block")
@pytest.mark.parametrize("seed", range(4))
def test_a_disk_that_lost_any_of_its_unsynced_writes_gives_no_wrong_byte(big, cache, seed):
    chance = random.Random(seed)
    if seed % 2:
        write_sums(big.folder)
    load(big.url, cache)
    for path in sorted(path for path in cache.rglob("files/*/*")):
        size = path.stat().st_size
        page = chance.randrange(0, size, 4096)
        match chance.choice(["kept", "no name", "no length", "a part", "no page", "no page"]):
            case "no name":
                path.unlink()
            case "no length":
                os.truncate(path, 0)
            case "a part":
                os.truncate(path, page)
            case "no page":
                overwrite(path, page, bytes(min(4096, size - page)))
    assert_equal(load(big.url, cache), big.tensors)
    big.server.reset()
    assert_equal(load(big.url, cache), big.tensors)
    assert not any(map(is_data, big.server.log))
    assert [model["name"] for model in listed(cache)["models"]] == [big.url]


def test_bytes_that_another_process_wrote_unhashed_are_not_covered_by_the_proof(big, cache):
    write_sums(big.folder)
    load(big.url, cache)
    block, wrong = blocks(cache)[1], bytes(CHUNK)
    checksum = zlib.crc32(wrong)
    seal = zlib.crc32(block.entry.name.encode() + (block.start + CHUNK).to_bytes(8, "little"), checksum)
    overwrite(block.data, block.start, wrong)
    overwrite(block.record, block.slots.start, (checksum | seal << 32).to_bytes(8, "little"))
    with pytest.warns(weightlift.LoadWarning, match="matched the file's hash"):
        assert_equal(load(big.url, cache), big.tensors)


SCRIBBLE = """
import sys, threading, numpy, weightlift
with weightlift.open(sys.argv[1], cache_dir=sys.argv[2]) as checkpoint:
    targets = {name: numpy.zeros(info.shape, numpy.uint8) for name, info in checkpoint.tensors.items()}
    def scribble():
        while True:
            for target in targets.values():
                target[::4096] = 0
    threading.Thread(target=scribble, daemon=True).start()
    checkpoint.load_into(targets)
"""


def test_a_program_that_changes_its_tensors_during_the_load_cannot_change_the_cache(big, cache, bad_disk):
    subprocess.run([sys.executable, "-c", SCRIBBLE, big.url, cache], env=os.environ | bad_disk(delay=5000), check=True)
    with warns("damaged"):
        assert_equal(load(big.url, cache), big.tensors)


def test_the_list_has_a_row_for_each_model_and_agrees_with_du(big, cache):
    save_big(big.folder.with_name("other"), shards=1)
    load(big.url, cache)
    load("s3://bucket", cache, subfolder="other", select="layers.0.1")
    (root,) = cache.iterdir()
    (root / "compiled/triton/kernels").mkdir(parents=True)
    (root / "compiled/triton/kernels/one").write_bytes(bytes(MIB))
    usage = listed(cache)
    rows = [(model["name"], round(model["bytes"] / MIB), round(model["size"] / MIB)) for model in usage["models"]]
    assert rows == [("(compile caches)", 1, 0), ("s3://bucket/other", 8, 20), (big.url, 40, 40)]
    assert usage["bytes"] == du(root)
    _, partial, whole, total = command("cache", "list", "--cache-dir", cache).stdout.splitlines()
    assert "of 20.0 MiB" in partial and whole.endswith(big.url) and f"holds {du(root) / MIB:.1f} MiB" in total


def test_compile_caches_count_towards_the_limit_and_are_evicted(big, cache):
    (compiled := cache / f"weightlift-v2-{os.geteuid()}/compiled/vllm").mkdir(parents=True)
    (compiled / "graph").write_bytes(bytes(10 * MIB))
    load(big.url, cache, cache_limit="45MiB")
    assert len(blocks(cache)) == 6 and not compiled.exists()


def test_prune_removes_one_model_however_its_source_is_written(big, cache, hub):
    hub.commit("org/model", {path.name: path.read_bytes() for path in big.folder.iterdir()})
    save_big(big.folder.with_name("model-2"), shards=1)
    web = f"{big.server.url}/bucket/model"
    for source in (big.url, "s3://bucket/model-2", "hf://org/model", web):
        load(source, cache)
    for source in ("org/model", f"{big.url}/", f"{web}?key=hunter2"):
        command("cache", "prune", source, "--cache-dir", cache, check=True)
    assert [model["name"] for model in listed(cache)["models"]] == ["s3://bucket/model-2"]
    assert len(blocks(cache)) == 3
    refused = command("cache", "prune", f"{web}?key=hunter2", "--cache-dir", cache)
    assert refused.returncode == 1 and f"nothing of {web}" in refused.stderr and "hunter2" not in refused.stderr


@pytest.fixture
def held_load(big, cache):
    """A process that has cached the first of its two files, and goes on with the second once `release` is set."""
    release = threading.Event()
    is_held = lambda request: is_data(request) and "/model/model-00002" in request.path  # noqa: E731
    big.server.hook(lambda request, reply: release.wait(60) and None, when=is_held)

    def start(environment=()):
        processes.append(big.start(environment, cache_dir=cache))
        wait_for(lambda: len(blocks(cache)) == 3)
        return processes[0], release

    processes = []
    yield start
    release.set()
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()


def test_what_a_load_is_using_is_neither_pruned_nor_evicted(big, cache, held_load):
    process, release = held_load()
    assert "kept 20." in command("cache", "prune", "--all", "--cache-dir", cache, check=True).stdout
    assert [model["in_use"] for model in listed(cache)["models"]] == [True]
    save_big(big.folder.with_name("other"), shards=1)
    with warns("full"):
        load("s3://bucket/other", cache, cache_limit="21MiB")
    release.set()
    assert big.finish(process) == [] and len(blocks(cache)) == 6


def test_a_lease_ends_with_its_process(cache, held_load):
    process, _ = held_load()
    process.kill()
    process.wait()
    command("cache", "prune", "--all", "--cache-dir", cache, check=True)
    assert listed(cache)["models"] == [] and du(cache) < MIB


def test_a_load_outlives_the_eviction_of_its_files_where_locks_do_not_work(big, cache, held_load, bad_disk):
    process, release = held_load(bad_disk(locks=1))
    command("cache", "prune", "--all", "--cache-dir", cache, check=True)
    assert not blocks(cache)
    release.set()
    assert big.finish(process) == []
    assert_equal(load(big.url, cache), big.tensors)


def test_a_prune_that_is_killed_leaves_nothing_that_the_next_look_does_not_clear(big, cache, bad_disk):
    load(big.url, cache)
    killed = command("cache", "prune", "--all", "--cache-dir", cache, env=os.environ | bad_disk(kill=3))
    assert killed.returncode == -signal.SIGKILL and any(cache.glob("*/trash/*"))
    assert listed(cache)["bytes"] == du(*cache.iterdir()) and not any(cache.glob("*/trash/*"))
    assert_equal(load(big.url, cache), big.tensors)


FILL_THE_DISK = """
import os, sys, warnings, weightlift
warnings.simplefilter("error")
options = {"framework": "numpy", "cache_dir": sys.argv[1], "cache_limit": "1TiB"}
weightlift.load("s3://bucket/other", **options)
with open(f"{sys.argv[1]}/ballast", "wb", buffering=0) as ballast:
    ballast.write(bytes(200 << 20))
assert os.statvfs(sys.argv[1]).f_bavail == 0
for _ in range(2):
    with weightlift.open("s3://bucket/model", **options) as checkpoint:
        checkpoint.load()
assert checkpoint.report.bytes_read == 2
"""


def test_a_full_disk_evicts_whatever_the_limit_is(big, tmp_path):
    save_big(big.folder.with_name("other"), shards=3)
    subprocess.run(
        [*on_small_disk(tmp_path / "disk", "100m"), sys.executable, "-c", FILL_THE_DISK, tmp_path / "disk"], check=True
    )
