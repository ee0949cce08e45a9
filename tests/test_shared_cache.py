"""Weights in the cache that machines share. Each process here stands for a machine."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import warnings
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from big import BLOCK, CHUNK, MIB, Big, assert_equal, flip, is_data, save_big, wait_for, with_mount, write_sums
from destinations import Relay, files_in
from servers import FileServer, s3_error
from support import command, fails, python

import weightlift

ROOT = "weightlift-shared-v1"
PATIENT = {"timeout": 150}
"""With this a load waits long for the shared cache and for other machines, so that a busy machine changes nothing."""


@pytest.fixture
def model(files, tmp_path):
    """Six blocks in two files, on a web server."""
    folder = tmp_path / "site/model"
    return Big(files, folder, save_big(folder), f"{files.url}/site/model/model.safetensors.index.json")


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def relay(s3, serve, monkeypatch):
    """It stands between this process and the bucket `s3`."""
    relay = serve(Relay(s3))
    monkeypatch.setenv(s3.variable, relay.url)
    return relay


def load(model, shared, **options):
    """Checks the tensors, and returns the report's figures with the codes of the warnings."""
    model.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with model.open(shared_cache=shared, **PATIENT | options) as checkpoint:
            assert_equal(checkpoint.load(), model.tensors)
    report = checkpoint.report
    codes = [found.message.code for found in caught if isinstance(found.message, weightlift.LoadWarning)]
    return SimpleNamespace(got=report.bytes_from_shared, added=report.bytes_to_shared, warnings=codes)


def weights(model):
    return sum(path.stat().st_size for path in model.folder.glob("*.safetensors"))


def fetched_blocks(model):
    """How often the origin was asked for a whole block. A retry or a hedge asks only for the rest of one."""
    return sum(is_data(request) and request.range.start % BLOCK == 0 for request in model.server.log)


def blocks(shared):
    return sorted(shared.glob(f"{ROOT}/files/*/*/*.block"))


def claims(shared):
    return sorted(shared.glob(f"{ROOT}/files/*/*/*.claim-*"))


def holders(shared):
    return list(shared.glob(f"{ROOT}/holders/*"))


def cache(*words, shared):
    done = command("cache", *words, "--shared-cache", shared, "--json")
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def hold_back(server, **which):
    """Keeps replies with data back until the event that it returns is set."""
    go = threading.Event()
    server.hook(lambda request, reply: go.wait(100) and None, **{"when": is_data} | which)
    return go


def test_a_second_machine_draws_no_weights_from_the_origin(model, place):
    first = load(model, place.url)
    assert (first.added, first.warnings) == (weights(model), [])
    assert model.sent < 1.02 * model.size
    second = load(model, place.url)
    assert second.got >= sum(array.nbytes for array in model.tensors.values())
    assert (second.added, second.warnings, model.fetches) == (0, [], 0)

    (row,) = cache("list", shared=place.url)["models"]
    assert (row["name"], row["size"]) == (model.url, weights(model))
    assert row["bytes"] == sum(map(len, place.files().values()))
    assert len(cache("prune", model.url, shared=place.url)["removed"]) == 2
    assert place.files() == {}


# The GCS emulator ignores conditions.
@pytest.mark.parametrize("place", ["local", "s3", "azure"], indirect=True)
def test_machines_that_start_together_fetch_each_block_once(model, place, tmp_path):
    go = hold_back(model.server)
    node_caches = [{}, {"cache_dir": tmp_path / "a"}, {"cache_dir": tmp_path / "b"}, {"memory_limit": "20MiB"}]
    machines = [model.start(shared_cache=place.url, **PATIENT, **options) for options in node_caches]
    # Each proves its access to a file with one byte, after the one that found it.
    wait_for(lambda: sum(request.range == range(1) and "00001-of" in request.path for request in model.server.log) >= 8)
    go.set()
    assert [model.finish(machine) for machine in machines] == [[]] * 4
    assert fetched_blocks(model) - model.hedges <= 6
    assert not any("holders" in name for name in place.files())


def test_a_machine_that_waits_fetches_later_blocks_meanwhile(model, shared):
    def is_first_block(request):
        """Also true of a hedge, which would otherwise end the wait."""
        return is_data(request) and "00001-of" in request.path and request.range.start < BLOCK

    go = hold_back(model.server, when=is_first_block)
    one_at_a_time = {"shared_cache": shared, "concurrency": 1, **PATIENT}
    first = model.start(**one_at_a_time)
    wait_for(lambda: model.fetches >= 1)
    # The second cannot pass the first block, and yet fetches the other file.
    stream = """
        import sys, weightlift
        options = {"shared_cache": sys.argv[2], "memory_limit": 1, "timeout": 150}
        print(sum(1 for _ in weightlift.stream(sys.argv[1], framework="numpy", **options)))
    """
    counts = []
    second = threading.Thread(target=lambda: counts.append(python(stream, model.url, shared)))
    second.start()
    wait_for(lambda: len(blocks(shared)) == 5)
    assert counts == []
    go.set()
    second.join()
    assert model.finish(first) == [] and counts == ["8\n"]


def test_the_claims_of_a_stopped_machine_are_taken_over_once(model, shared):
    go = hold_back(model.server)
    dying = model.start(shared_cache=shared, **PATIENT)
    try:
        wait_for(lambda: model.fetches == 6)
        dying.send_signal(signal.SIGSTOP)
        # No clock is compared with another's.
        for path in [*claims(shared), *holders(shared)]:
            os.utime(path, (4e9, 4e9))
        go.set()
        model.reset()
        others = [model.start(shared_cache=shared, timeout=60) for _ in range(2)]
        assert [model.finish(machine) for machine in others] == [[], []]
        assert len(blocks(shared)) == 6
        assert sum(path.name.endswith("claim-1") for path in claims(shared)) == 6
        dying.send_signal(signal.SIGCONT)
        model.finish(dying)
        assert load(model, shared).warnings == [] and model.fetches == 0
    finally:
        dying.kill()
        dying.communicate()


def test_a_dead_machines_heartbeat_is_removed_even_if_the_origin_is_slow(model, shared):
    go = hold_back(model.server)
    dying = model.start(shared_cache=shared, **PATIENT)
    wait_for(lambda: model.fetches == 6)
    dying.kill()
    dying.communicate()
    go.set()
    # The probe of the origin's speed gets no answer, so only the heartbeat can end the wait.
    never = hold_back(model.server, when=lambda request: request.range == range(BLOCK // 16))
    load(model, shared, timeout=30)
    never.set()
    assert len(blocks(shared)) == 6 and holders(shared) == []


def test_a_machine_that_is_alive_and_far_slower_is_overtaken(model, shared):
    # Its token tells the slow machine's requests apart, so that those which it repeats later are held back too.
    go = hold_back(model.server, when=lambda request: is_data(request) and "authorization" in request.headers)
    slow = model.start(shared_cache=shared, timeout=1000, storage_options={"token": "slow"})
    wait_for(lambda: model.fetches == 6)
    load(model, shared, timeout=10)
    assert slow.poll() is None and holders(shared)
    go.set()
    assert model.finish(slow) == [] and len(blocks(shared)) == 6


def test_a_load_that_is_abandoned_gives_up_its_claims(model, shared):
    go = hold_back(model.server, when=lambda request: is_data(request) and "00002-of" in request.path)
    with model.open(shared_cache=shared, **PATIENT) as checkpoint:
        stream = checkpoint.stream()
        next(stream)
        wait_for(lambda: len(claims(shared)) == 6)
        del stream
        wait_for(lambda: not holders(shared))
    go.set()
    assert load(model, shared).warnings == [] and len(blocks(shared)) == 6


def test_the_stored_form_is_the_one_that_the_manual_gives(model, shared):
    load(model, shared)
    for entry in (shared / ROOT / "files").iterdir():
        source = (model.folder / json.loads((entry / "about.json").read_text())["url"].rpartition("/")[2]).read_bytes()
        stored = b"".join((entry / f"0/{index}.block").read_bytes() for index in range(3))
        chunks = [(offset, source[offset : offset + CHUNK]) for offset in range(0, len(source), CHUNK)]
        sums = [zlib.crc32(entry.name.encode() + struct.pack("<Q", offset) + chunk) for offset, chunk in chunks]
        assert stored == b"".join(chunk + struct.pack("<I", crc) for (_, chunk), crc in zip(chunks, sums, strict=True))


DAMAGE = {
    "a bit": lambda block, other: flip(block, 3 * MIB),
    "a checksum": lambda block, other: flip(block, 20 * (CHUNK + 4) - 1),
    "cut short": lambda block, other: os.truncate(block, MIB),
    "empty": lambda block, other: os.truncate(block, 0),
    "another block": lambda block, other: block.write_bytes(other.read_bytes()),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("node_cache", ["", "node"])
def test_a_damaged_block_is_fetched_again_and_repaired(model, shared, damage, node_cache, tmp_path):
    load(model, shared)
    block, other, *_ = blocks(shared)
    sound = block.read_bytes()
    DAMAGE[damage](block, other)
    assert load(model, shared, cache_dir=node_cache and tmp_path / node_cache).warnings == ["shared_cache_damaged"]
    assert block.read_bytes() == sound and model.sent < 1.1 * BLOCK


def test_damaged_claims_and_descriptions_hold_nothing_up(model, shared):
    load(model, shared)
    for path in blocks(shared):
        path.unlink()
    for number, path in enumerate([*claims(shared), *shared.rglob("about.json")]):
        path.write_bytes([b"", b"\xff../..", bytes(MIB)][number % 3])
    assert [row["name"] for row in cache("list", shared=shared)["models"]] == ["(unknown)"]
    assert load(model, shared).added == weights(model)
    assert [row["name"] for row in cache("list", shared=shared)["models"]] == [model.url]


def upload_wrong_bytes(model, shared):
    """A machine that verifies nothing gets one wrong bit from the origin, and seals it with a sound checksum."""
    write_sums(model.folder)

    def garble(request, reply):
        reply.body = bytes([reply.body[0] ^ 1]) + reply.body[1:]

    def is_garbled(request):
        return not done.is_set() and "00001-of" in request.path and request.range and request.range.start == BLOCK

    done = threading.Event()
    model.server.hook(garble, when=is_garbled)
    weightlift.load(model.url, framework="numpy", shared_cache=shared, verify=False, **PATIENT)
    done.set()


@pytest.mark.parametrize("node_cache", [False, True])
def test_a_load_turns_to_the_origin_for_bytes_that_were_wrong_before_their_upload(model, shared, node_cache, tmp_path):
    upload_wrong_bytes(model, shared)
    options = {"shared_cache": shared, "cache_dir": tmp_path / "node" if node_cache else None, **PATIENT}
    with pytest.warns(weightlift.LoadWarning, match="has failed its hash"), model.open(**options) as checkpoint:
        assert_equal(checkpoint.load(), model.tensors)
    report = checkpoint.report
    assert (report.verified, report.tensors) == (True, len(model.tensors))
    assert len(blocks(shared)) == 3
    assert load(model, shared).warnings == []


def test_a_load_into_a_callers_tensors_turns_to_the_origin_too(model, shared):
    upload_wrong_bytes(model, shared)
    target = {name: torch.zeros(len(array), dtype=torch.uint8) for name, array in model.tensors.items()}
    with pytest.warns(weightlift.LoadWarning, match="has failed its hash"):
        weightlift.load_into(target, model.url, shared_cache=shared, **PATIENT)
    assert_equal(target, model.tensors)


def test_a_pull_turns_to_the_origin_too(model, shared, tmp_path):
    upload_wrong_bytes(model, shared)
    pulled = command("pull", model.url, tmp_path / "copy", "--shared-cache", shared, "--timeout", "150")
    assert pulled.returncode == 0 and "has failed its hash" in pulled.stderr, pulled.stderr
    assert_equal(weightlift.load(tmp_path / "copy", framework="numpy", verify=True), model.tensors)


def test_a_file_that_is_wrong_at_the_origin_too_fails_the_load(model, shared):
    write_sums(model.folder)
    flip(model.folder / "model-00001-of-00002.safetensors", BLOCK)
    options = {"framework": "numpy", "shared_cache": shared, **PATIENT}
    weightlift.load(model.url, verify=False, **options)
    with fails("corrupt", "does not match its hash"):
        weightlift.load(model.url, **options)


def test_a_stream_fails_on_wrong_bytes_and_removes_them(model, shared):
    upload_wrong_bytes(model, shared)
    with fails("corrupt"):
        list(weightlift.stream(model.url, framework="numpy", shared_cache=shared, **PATIENT))
    assert len(blocks(shared)) == 3
    assert load(model, shared).warnings == []


def test_a_fill_replaces_bytes_that_were_wrong_before_their_upload(model, shared, tmp_path):
    upload_wrong_bytes(model, shared)
    filled = cache("fill", model.url, "--cache-dir", tmp_path / "node", "--timeout", "150", shared=shared)
    assert [warning["code"] for warning in filled["warnings"]] == ["shared_cache_damaged"]
    assert load(model, shared).warnings == [] and model.fetches == 0


def test_a_machine_that_cannot_remove_wrong_bytes_says_so_and_then_reads_the_origin(model, s3, relay):
    upload_wrong_bytes(model, s3.url)
    relay.before = lambda request: request.method != "GET" and s3_error(403, "AccessDenied")
    with model.open(shared_cache=s3.url, **PATIENT) as checkpoint:
        with fails("corrupt") as caught:
            list(checkpoint.stream())
        assert "cache prune" in caught.value.hint
        assert_equal(dict(checkpoint.stream()), model.tensors)
    with pytest.warns(weightlift.LoadWarning) as warned, model.open(shared_cache=s3.url, **PATIENT) as checkpoint:
        assert_equal(checkpoint.load(), model.tensors)
    assert any("cache prune" in str(warning.message) for warning in warned)


def test_a_replaced_file_is_fetched_anew(model, shared):
    load(model, shared)
    model.tensors = save_big(model.folder, seed=1)
    load(model, shared)
    assert len(blocks(shared)) == 12


def test_a_reader_proves_its_own_access_even_to_a_pinned_version(model, hub, shared):
    commit = hub.commit("org/gated", files_in(model.folder))
    options = {"framework": "numpy", "shared_cache": shared, "storage_options": {"token": hub.TOKEN}, **PATIENT}
    weightlift.load(f"hf://org/gated@{commit}", **options)
    assert len(blocks(shared)) == 6
    with weightlift.open(f"hf://org/gated@{commit}", **options) as checkpoint:
        for server in (hub, hub.cdn):
            server.fail(403)
        with fails("access_denied"):
            checkpoint.load()
    assert checkpoint.report.bytes_from_shared == 0
    assert not any(b"_secret" in data for data in files_in(shared).values())


def test_signed_urls_share_an_entry_that_holds_no_signature(model, shared):
    plain = model.url
    for signature in ("hush1", "hush2"):
        model.url = f"{plain}?X-Amz-Signature={signature}"
        load(model, shared)
    assert model.fetches == 0
    assert not any("hush" in name or b"hush" in data for name, data in files_in(shared).items())


def test_a_models_storage_options_are_not_used_for_the_shared_cache(model, s3, relay):
    model.url = "s3://site/model"
    own = {"endpoint_url": model.server.url, "access_key_id": "the-models-key", "secret_access_key": "x"}
    assert load(model, s3.url, storage_options=own).added == weights(model)
    assert {request.method for request in model.server.log} == {"GET"}
    assert relay.log and not any("the-models-key" in str(request.headers) for request in relay.log)


def test_a_source_in_the_same_store_or_on_a_disk_is_not_copied(model, s3, minio, relay, shared):
    model.url = minio.upload(model.folder, "beside-the-cache", "model")
    assert load(model, s3.url).added == 0
    assert not any(ROOT in request.target for request in relay.log)
    assert "cached nothing" in command("cache", "fill", model.url, "--shared-cache", s3.url, check=True).stdout
    # The same server stands for another region here.
    elsewhere = {"region": "eu-west-1"}
    assert load(model, s3.url, storage_options=elsewhere).added == weights(model)
    model.url = str(model.folder)
    load(model, shared)
    assert not shared.exists()


@pytest.mark.parametrize("place", ["gcs", "azure"], indirect=True)
def test_a_source_in_the_same_bucket_is_not_copied(place):
    header = json.dumps({"a": {"dtype": "U8", "shape": [2 * MIB], "data_offsets": [0, 2 * MIB]}}).encode()
    place.put("model.safetensors", struct.pack("<Q", len(header)) + header + bytes(2 * MIB))
    weightlift.load(place.url, framework="numpy", shared_cache=f"{place.url}/cache")
    assert list(place.files()) == ["model.safetensors"]


def test_a_file_with_no_version_is_not_shared(model, shared):
    model.server.hook(lambda request, reply: reply.headers.pop("ETag", None) and None)
    assert load(model, shared).warnings == [] and not shared.exists()
    assert cache("fill", model.url, shared=shared)["error"]["code"] == "unsupported"


def test_slices_share_only_the_blocks_that_they_touch_and_read_only_their_chunks(model, s3, relay):
    name = "layers.0.3"
    for expected_fetches in (1, 0):
        model.reset()
        relay.reset()
        with model.open(shared_cache=s3.url, **PATIENT) as checkpoint:
            assert np.array_equal(checkpoint[name][:1000], model.tensors[name][:1000])
        assert model.fetches == expected_fetches
    assert relay.bytes_sent < 3 * CHUNK
    assert sum(name.endswith(".block") for name in s3.files()) == 1


def test_ranks_on_several_machines_draw_the_model_once(model, shared):
    dims = {"layers.*.2": 0, "layers.*.3": 0}
    for rank in range(2):
        with model.open(shared_cache=shared, **PATIENT) as checkpoint:
            found = checkpoint.load(shard=weightlift.Shard(rank, 2, dims))
        assert np.array_equal(found["layers.1.3"], np.split(model.tensors["layers.1.3"], 2)[rank])
    assert model.sent < 1.02 * model.size


def test_a_pull_goes_through_it_and_a_check_does_not(model, shared, tmp_path):
    load(model, shared)
    model.reset()
    patient = ("--shared-cache", shared, "--timeout", "150")
    pulled = command("pull", model.url, tmp_path / "pulled", *patient, check=True)
    assert "MiB from the shared cache" in pulled.stdout and model.fetches == 0
    for path in model.folder.glob("*.safetensors"):
        assert (tmp_path / "pulled" / path.name).read_bytes() == path.read_bytes()
    command("check", model.url, *patient, check=True)
    assert model.server.bytes_sent > weights(model)


def test_a_shared_cache_that_is_down_or_absent_only_warns(model, minio, deaf_url, monkeypatch, tmp_path):
    assert load(model, "s3://no-such-bucket/cache").warnings == ["shared_cache_failed"]
    (tmp_path / "a file").touch()
    assert load(model, tmp_path / "a file").warnings == ["shared_cache_failed"]
    monkeypatch.setenv("AWS_ENDPOINT_URL", deaf_url)
    assert load(model, "s3://bucket/cache").warnings == ["shared_cache_failed"]
    assert "was not filled" in cache("fill", model.url, shared="s3://bucket/cache")["error"]["message"]


def test_a_shared_cache_that_never_answers_is_given_up_for_later_loads_too(model, monkeypatch):
    with socket.create_server(("127.0.0.1", 0), backlog=100) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with model.open(shared_cache="s3://bucket/cache", timeout=10) as checkpoint:
            with pytest.warns(weightlift.LoadWarning, match="the shared cache is not used"):
                assert_equal(checkpoint.load(), model.tensors)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                assert_equal(checkpoint.load(), model.tensors)


def is_block(request):
    return request.path.endswith(".block")


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_a_shared_cache_that_is_far_slower_than_the_origin_is_left_behind(model, s3, relay, method):
    if method == "GET":
        load(model, s3.url)
    go = threading.Event()
    relay.before = lambda request: request.method == method and is_block(request) and go.wait(100) and None
    # Which of the two it is depends on how busy this machine is.
    assert load(model, s3.url, timeout=30).warnings in (["shared_cache_slow"], ["shared_cache_failed"])
    go.set()


def test_claims_that_get_no_answer_are_given_up_although_heartbeats_get_one(model, s3, relay):
    go = threading.Event()
    relay.before = lambda request: ".claim-" in request.path and go.wait(100) and None
    codes = load(model, s3.url, timeout=10).warnings
    attempts = Counter(request.path for request in relay.log if ".claim-" in request.path)
    go.set()
    assert codes == ["shared_cache_failed"] and max(attempts.values(), default=0) <= 2


@pytest.mark.parametrize("fault", ["fail", "cut", "stall"])
def test_faults_of_the_shared_cache_are_retried(model, s3, relay, fault):
    relay.fail(503, when=lambda request: request.method == "PUT", times=2)
    # The store has taken these claims, but the replies say otherwise.
    relay.fail(500, when=lambda request: request.method == "PUT" and ".claim-" in request.path, times=2)
    first = load(model, s3.url)
    assert (first.added, first.warnings) == (weights(model), [])
    {"fail": lambda **which: relay.fail(500, **which), "cut": relay.cut, "stall": relay.stall}[fault](
        when=is_block, times=2
    )
    assert load(model, s3.url).warnings == [] and model.fetches == 0


def test_a_read_only_bucket_is_read_and_gets_nothing(model, s3, relay):
    weightlift.load(model.url, framework="numpy", shared_cache=s3.url, select="layers.0.*", **PATIENT)
    relay.before = lambda request: request.method != "GET" and s3_error(403, "AccessDenied")
    partly = load(model, s3.url)
    assert (partly.added, partly.warnings) == (0, ["shared_cache_read_only"])
    assert not any(is_data(request) and "00001-of" in request.path for request in model.server.log)
    assert cache("fill", model.url, shared=s3.url)["error"]["code"] == "access_denied"
    assert "it can only be read" in command("doctor", model.url, "--shared-cache", s3.url).stdout


def test_a_read_only_mount_that_has_the_model_gives_no_warning(model, shared):
    load(model, shared)
    model.reset()
    read_only = with_mount('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', shared)
    words = [sys.executable, "-m", "weightlift", "load", model.url, "--shared-cache", shared, "--timeout", "150"]
    result = json.loads(subprocess.check_output([*read_only, *words, "--json"]))
    assert (result["warnings"], model.fetches) == ([], 0) and result["bytes_from_shared"] >= result["bytes"]


def test_a_store_without_conditions_still_gives_the_right_bytes(model, s3, relay):
    relay.before = lambda request: request.headers.__delitem__("If-None-Match")
    machines = [model.start(shared_cache=s3.url, **PATIENT) for _ in range(2)]
    assert [model.finish(machine) for machine in machines] == [[], []]
    assert "has no conditional writes" in command("doctor", model.url, "--shared-cache", s3.url).stdout


def test_a_prune_during_a_load_costs_only_a_fetch(model, s3, relay, minio):
    load(model, s3.url)
    pruned, turn = [], threading.Lock()

    def prune_first(request):
        with turn:
            if is_block(request) and not pruned:
                direct = os.environ | {s3.variable: minio.url}
                pruned.append(command("cache", "prune", "--all", "--shared-cache", s3.url, env=direct, check=True))

    relay.before = prune_first
    after = load(model, s3.url)
    assert (after.added, after.warnings) == (weights(model), [])


def test_the_requests_for_a_block_are_two_writes_once_and_a_read_for_each_machine(model, s3, relay, tmp_path):
    load(model, s3.url, cache_dir=tmp_path / "a")
    assert sum("/0/" in request.path for request in relay.changes()) == 2 * 6
    relay.reset()
    load(model, s3.url, cache_dir=tmp_path / "b")
    assert len({request.path for request in relay.log if is_block(request)}) == 6
    assert len({request.query["prefix"] for request in relay.log if "prefix" in request.query}) == 2
    assert [request.path.rpartition("/")[2] for request in relay.changes()] == ["about.json"] * 2
    relay.reset()
    load(model, s3.url, cache_dir=tmp_path / "b")
    assert relay.log == []


@pytest.mark.parametrize("node_cache", ["absent", "empty", "full"])
def test_fill_stores_every_block(model, shared, node_cache, tmp_path):
    flags = ["--cache-dir", tmp_path / "node"] * (node_cache != "absent")
    if node_cache == "full":
        command("cache", "fill", model.url, *flags, check=True)
    filled = cache("fill", model.url, *flags, "--timeout", "150", shared=shared)
    assert filled["bytes_to_shared"] == weights(model) and fetched_blocks(model) - filled["hedges"] <= 6
    assert load(model, shared).warnings == [] and model.fetches == 0


def test_prune_removes_the_least_recently_used_and_only_when_the_flag_names_it(model, shared, serve, monkeypatch):
    first, second = model.url, model.url.replace(model.server.url, serve(FileServer(model.server.root)).url)
    for model.url in (first, second):
        load(model, shared)
    for path in shared.rglob("about.json"):
        about = json.loads(path.read_text())
        path.write_text(json.dumps(about | {"used": 1 if about["model"] == first else 2}))
    model.url = first
    load(model, shared)

    monkeypatch.setenv("WEIGHTLIFT_SHARED_CACHE", str(shared))
    command("cache", "prune", "--all", check=True)
    assert cache("prune", shared=shared)["error"]["code"] == "invalid_argument"
    assert cache("prune", "s3://another/model", shared=shared)["error"]["code"] == "not_found"
    assert len(blocks(shared)) == 12
    pruned = cache("prune", "--cache-limit", "50MiB", shared=shared)
    assert [row["name"] for row in pruned["removed_models"]] == [second]
    assert [row["name"] for row in pruned["models"]] == [first]
    assert f"{shared / ROOT} holds 40.0 MiB\n" in command("cache", "list", "--shared-cache", shared).stdout


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_prune_leaves_what_is_not_its_own(model, shared, tmp_path):
    load(model, shared)
    group = blocks(shared)[0].parent.relative_to(shared)
    theirs = ["data", f"{ROOT}/files/notes/data", f"{ROOT}/holders/.keep", f"{group}/.nfs01", f"{group.parent}/a/data"]
    write_files(shared, dict.fromkeys(theirs, "kept"))
    write_files(tmp_path / "outside", {"data": "kept"})
    (shared / ROOT / "files/link").symlink_to(tmp_path / "outside")
    assert cache("prune", "--all", shared=shared)["models"] == []
    (shared / ROOT / "files/link").unlink()
    assert set(files_in(shared)) == set(theirs) and (tmp_path / "outside/data").exists()


def test_a_prune_within_the_limit_removes_what_killed_loads_left_long_ago(shared):
    def leftovers(digit, date):
        staged = f".weightlift-upload/{digit * 32}-{digit * 16}"
        texts = {staged: "half", f"holders/{digit * 16}": str(int(date * 1000))}
        write_files(shared / ROOT, texts)
        os.utime(shared / ROOT / staged, (date, date))
        return set(texts)

    leftovers("a", time.time() - 7200)
    recent = leftovers("b", time.time())
    pruned = cache("prune", "--cache-limit", "1GiB", shared=shared)
    assert [row["name"] for row in pruned["removed_models"]] == ["(left by killed loads)"]
    assert set(files_in(shared / ROOT)) == recent


def test_it_is_off_unless_named(model, shared, monkeypatch):
    load(model, None)
    monkeypatch.setenv("WEIGHTLIFT_SHARED_CACHE", f" {shared} ")
    load(model, "")
    assert not shared.exists()
    assert load(model, None).added == weights(model)
    assert "give a source to try it" in command("doctor").stdout
    assert "can be read and written" in command("doctor", model.url).stdout and holders(shared) == []


@pytest.mark.parametrize(
    "place", ["https://user:hush@127.0.0.1/cache", "hf://org/name", "s3://key:hush@bucket", Path("s3://bucket/cache")]
)
def test_a_place_that_cannot_be_a_shared_cache_is_refused(model, place):
    with fails("invalid_argument", "neither a folder nor a prefix") as caught:
        weightlift.open(model.url, shared_cache=place)
    assert "hush" not in str(caught.value) and model.server.log == []
