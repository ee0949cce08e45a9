"""The node cache."""

import json
import os
import random
import signal
import stat
import time

import numpy as np
import pytest
from big import MIB, assert_equal, flip, is_data, save_big, wait_for, write_sums
from servers import FileServer, point_aws_at, s3_error
from support import command, fails

import weightlift


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def load(source, cache, **options):
    return weightlift.load(source, framework="numpy", cache_dir=cache, **options)


def blocks(cache):
    """Those that hold tensors."""
    return sorted(path for path in cache.rglob("*.block") if path.stat().st_size > MIB)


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
    for path in blocks(cache):
        with path.open("rb") as file:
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


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, other: flip(path, 5 * MIB),
        lambda path, other: flip(path, path.stat().st_size - 1),
        lambda path, other: os.truncate(path, MIB + 1),
        lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
        lambda path, other: path.write_bytes(other.read_bytes()),
    ],
    ids=["a bit", "its checksum", "cut short", "zeroed", "another block's bytes"],
)
def test_a_damaged_block_is_fetched_again(big, cache, damage):
    load(big.url, cache)
    damage(*[path for path in blocks(cache) if path.name.startswith("0-")])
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
    assert root.name == f"weightlift-v1-{os.geteuid()}" and len(blocks(cache)) == 6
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
    litter = blocks(cache)[0].with_name("left.tmp")
    litter.write_bytes(b"x")
    os.utime(litter, (0, 0))
    assert "s3://bucket/model/model-00002-of-00002.safetensors" in command("cache", "list", "--cache-dir", cache).stdout
    command("cache", "prune", "--cache-dir", cache, check=True)
    assert len(blocks(cache)) == 6 and not litter.exists()
    command("cache", "prune", "--cache-dir", cache, "--cache-limit", "30MiB", check=True)
    assert len(blocks(cache)) == 3
    command("cache", "prune", "--cache-dir", cache, "--all", check=True)
    assert listed(cache)["files"] == []


def test_with_no_folder_set_it_lists_the_one_that_serve_uses(big, isolated):
    load(big.url, isolated / ".cache/weightlift")
    assert "s3://bucket/model/model-00002-of-00002.safetensors" in command("cache", "list", check=True).stdout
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


def test_a_lone_load_skips_blocks_when_the_disk_lags_but_a_prefetch_waits(big, cache, bad_disk):
    lagging = bad_disk(delay=120_000)
    assert big.finish(big.start(lagging, cache_dir=cache / "load", memory_limit="16MiB")) == ["cache_slow"]
    assert len(blocks(cache / "load")) < 6
    flags = ["--cache-dir", cache / "fill", "--memory-limit", "16MiB"]
    command("cache", "fill", big.url, *flags, env=os.environ | lagging, check=True)
    big.server.reset()
    assert_equal(load(big.url, cache / "fill"), big.tensors)
    assert not any(map(is_data, big.server.log))


def test_loads_in_company_wait_for_a_lagging_disk(big, cache, bad_disk):
    for process in [big.start(bad_disk(delay=200_000), cache_dir=cache, memory_limit="16MiB") for _ in range(2)]:
        big.finish(process)
    assert big.fetches <= 6


def test_a_full_disk_warns_a_load_and_fails_a_prefetch(big, cache, bad_disk):
    full = bad_disk(room=12 * MIB)
    assert big.finish(big.start(full, cache_dir=cache)) == ["cache_failed"]
    refused = command("cache", "fill", big.url, "--cache-dir", cache, env=os.environ | full)
    assert refused.returncode == 1 and "No space left" in refused.stderr and "free some space" in refused.stderr
    assert not list(cache.rglob("*.tmp"))
    assert_equal(load(big.url, cache), big.tensors)


def test_a_cache_that_was_opened_to_others_is_closed_again(big, tmp_path):
    (root := tmp_path / f"cache/weightlift-v1-{os.geteuid()}").mkdir(parents=True)
    root.chmod(0o775)
    weightlift.open(big.url, cache_dir=root.parent)
    assert root.stat().st_mode & 0o777 == 0o700
