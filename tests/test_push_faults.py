"""Uploads that meet failures, signals, kills and other writers. A reader must never see a mixture."""

import collections
import fcntl
import itertools
import os
import random
import signal
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from destinations import (
    RECORD,
    Relay,
    digests,
    files_in,
    is_completion,
    is_part,
    make_model,
    outcome,
    push,
    refused,
    start_push,
    uploaded,
)
from servers import Reply, s3_error
from support import eventually

import weightlift

BUCKETS = pytest.mark.parametrize("place", ["s3", "gcs", "azure"], indirect=True)


@dataclass
class Model:
    folder: Path
    tensors: dict


@pytest.fixture
def models(tmp_path):
    """Two of the same shape, and one that is split in another way."""
    shards = {"old": 2, "tuned": 2, "resharded": 3}
    return {
        name: Model(tmp_path / name, make_model(tmp_path / name, seed, shards[name]))
        for seed, name in enumerate(shards)
    }


def loaded(place, models):
    """Which model a load gives, or "unfinished". Anything else fails. No hash helps it to tell."""
    try:
        found = weightlift.load(place.url, framework="numpy", verify=False)
    except weightlift.Error as error:
        assert "is unfinished" in str(error), error
        return "unfinished"
    for name, model in models.items():
        if found.keys() == model.tensors.keys() and all(np.array_equal(found[k], model.tensors[k]) for k in found):
            return name
    pytest.fail("a load gave a mixture")


def assert_no_mixture_for_other_readers(place, models):
    """They know nothing of the record. With a config and an index all must be there; vLLM may glob the shards."""
    found = {name: digest for name, digest in place.model().items() if not name.startswith(".")}
    wholes = [digests(files_in(model.folder)) for model in models.values()]
    if {"config.json", "model.safetensors.index.json"} <= found.keys():
        assert found in wholes
    elif not place.url.startswith("az:"):
        shards = {item for item in found.items() if item[0].endswith(".safetensors")}
        assert any(shards <= whole.items() for whole in wholes)


def push_and_kill(relay, *arguments, at, is_delivered=True):
    """Kills a push at the first request for which `at` holds. The server gets no later one."""

    def before(request):
        with lock:
            started.wait()
            if process.poll() is not None:
                return Reply(503)
            if at(request):
                process.kill()
                process.wait()
                return None if is_delivered else Reply(503)

    lock, started = threading.Lock(), threading.Event()
    relay.before = before
    with start_push(*arguments, environment=relay.environment) as process:
        started.set()
        process.wait()
    eventually(lambda: not relay._open)
    relay.before = lambda request: None
    return process.returncode


@pytest.mark.parametrize(("place", "kills"), [("s3", 50), ("gcs", 8), ("azure", 8)], indirect=["place"])
def test_a_killed_writer_leaves_the_old_model_the_new_one_or_an_error(place, kills, models, serve):
    relay, seen, rng = serve(Relay(place)), set(), random.Random(0)
    push(models["old"].folder, place.url)
    push(models["tuned"].folder, place.url, "--overwrite", environment=relay.environment)
    current, length = "tuned", len(relay.changes())
    steps = itertools.cycle(rng.sample(range(length), length))
    while kills:
        new = rng.choice([name for name in models if name != current])
        countdown = itertools.count(next(steps), -1)
        status = push_and_kill(
            relay,
            *(models[new].folder, place.url, "--overwrite"),
            at=lambda request, countdown=countdown: request.method != "GET" and next(countdown) == 0,
            is_delivered=rng.random() < 0.7,
        )
        assert status in (0, -signal.SIGKILL)
        kills -= status != 0
        found = loaded(place, models)
        assert found in (current, new, "unfinished")
        seen.add("old" if found == current else found)
        assert_no_mixture_for_other_readers(place, models)
        # The unfinished upload may still be an earlier writer's, which only `--overwrite` takes over.
        flags, current = ["--overwrite"] * (current == "unfinished"), found
        # Half of the time, the next writer finds what this one left.
        if found == "unfinished" and (rng.random() < 0.5 or not kills):
            push(models[new].folder, place.url, *flags)
            place.assert_holds(models[new].folder)
            current = new
    assert {"old", "unfinished"} <= seen
    push(models["old"].folder, place.url, "--overwrite")
    place.assert_holds(models["old"].folder)


def test_a_writer_of_a_local_folder_may_be_killed_at_any_change(local, models, bad_disk):
    seen, status, changes = set(), None, itertools.count(1)
    while status != 0:
        push(models["old"].folder, local.url, "--overwrite")
        local.assert_holds(models["old"].folder)
        assert not Path(local.url, ".weightlift-upload").exists()
        environment = bad_disk(kill=next(changes))
        with start_push(models["tuned"].folder, local.url, "--overwrite", environment=environment) as process:
            status = process.wait()
        assert status in (0, -signal.SIGKILL)
        seen.add(loaded(local, models))
        assert_no_mixture_for_other_readers(local, models)
    assert seen == {"old", "unfinished", "tuned"}


def test_a_first_upload_resumes_and_no_other_takes_its_place(s3, models, serve):
    relay, old = serve(Relay(s3)), models["old"].folder
    push_and_kill(relay, old, s3.url, "--concurrency=1", at=is_completion)
    assert loaded(s3, models) == "unfinished"
    (done,) = s3.model()
    assert "is unfinished" in refused("invalid_argument", models["tuned"].folder, s3.url)
    assert uploaded(push(old, s3.url)) == files_in(old).keys() - {done}
    s3.assert_holds(old)


def test_resuming_a_first_upload_removes_and_replaces_nothing_of_the_users(s3, models, serve):
    old, mine = models["old"].folder, {"chat_template.jinja": b"mine"}
    s3.put("chat_template.jinja", b"mine")
    push_and_kill(serve(Relay(s3)), old, s3.url, at=is_part)
    s3.put("tokenizer.json", b"mine too")
    assert "tokenizer.json  differs" in refused("invalid_argument", old, s3.url)
    s3.put("tokenizer.json", (old / "tokenizer.json").read_bytes())
    push(old, s3.url)
    s3.assert_holds(old, mine)


def test_a_disk_that_fails_only_when_it_is_flushed_keeps_the_old_model(local, models, bad_disk):
    push(models["old"].folder, local.url)
    before, environment = digests(local.files()), bad_disk(flush=1 << 20)
    assert "free some room" in refused("io", models["tuned"].folder, local.url, "--overwrite", environment=environment)
    assert digests(local.files()) == before


def test_the_next_writer_aborts_what_a_killed_one_left_and_nothing_else(s3, minio, models, serve):
    bucket, _, prefix = s3.url.removeprefix("s3://").partition("/")
    minio.client().create_multipart_upload(Bucket=bucket, Key=f"{prefix}data.tar")
    push(models["old"].folder, s3.url)
    push_and_kill(serve(Relay(s3)), models["resharded"].folder, s3.url, "--overwrite", at=is_part)
    assert s3.open_uploads() and loaded(s3, models) == "old"
    push(models["old"].folder, s3.url)
    assert s3.open_uploads() == []
    assert minio.client().list_multipart_uploads(Bucket=bucket, Prefix=f"{prefix}data.tar")["Uploads"]


class Gate:
    """Holds a relay's requests for which `when` holds, until it is opened."""

    def __init__(self, relay, when):
        self.reached, self.opened, self._when = threading.Event(), threading.Event(), when
        relay.before = self._hold

    def _hold(self, request):
        if self._when(request):
            self.reached.set()
            self.opened.wait(120)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("has_model", [False, True])
def test_an_interrupted_upload_leaves_nothing(s3, models, serve, number, has_model):
    if has_model:
        push(models["old"].folder, s3.url)
    before, relay = digests(s3.files()), serve(Relay(s3))
    gate = Gate(relay, is_part)
    with start_push(models["tuned"].folder, s3.url, "--overwrite", environment=relay.environment) as process:
        assert gate.reached.wait(60) and s3.open_uploads()
        process.send_signal(number)
        assert process.wait(60) == -number
    gate.opened.set()
    assert (digests(s3.files()), s3.open_uploads()) == (before, [])


def test_an_upload_is_not_aborted_while_the_store_is_storing_a_part(s3, models, serve):
    """The store would keep that part for good. The writer waits two seconds for its reply."""
    relay = serve(Relay(s3))
    gate = Gate(relay, is_part)
    with start_push(models["tuned"].folder, s3.url, environment=relay.environment) as process:
        assert gate.reached.wait(60)
        began = time.monotonic()
        process.terminate()
        time.sleep(0.5)
        aborts = [request for request in relay.log if request.method == "DELETE" and "uploadId" in request.query]
        assert not aborts or time.monotonic() - began > 2
        gate.opened.set()
        process.wait(60)
    assert s3.open_uploads() == []


def test_a_signal_during_the_swap_lets_it_end(s3, models, serve):
    push(models["old"].folder, s3.url)
    relay = serve(Relay(s3))
    gate = Gate(relay, lambda request: request.method == "DELETE" and request.path.endswith(".safetensors"))
    with start_push(models["tuned"].folder, s3.url, "--overwrite", environment=relay.environment) as process:
        assert gate.reached.wait(60)
        process.terminate()
        time.sleep(0.5)
        gate.opened.set()
        process.wait(60)
    assert loaded(s3, models) == "tuned"
    s3.assert_holds(models["tuned"].folder)


@BUCKETS
def test_failed_damaged_and_unanswered_requests_are_repeated(place, models, serve):
    """Each change is first refused, and then carried out with its reply lost."""

    def before(request):
        if request.method != "GET" and next(attempts[request.method, request.target, "refused"]) == 0:
            return rng.choice([s3_error(500, "InternalError"), s3_error(503, "SlowDown")])
        # Azurite reports damage with a code of its own, which is not retried.
        if is_part(request) and place.url[:2] != "az" and next(attempts[request.target, "damaged"]) == 0:
            request.body = b"?" + request.body[1:]

    def lose(request, reply):
        is_done = request.method != "GET" and reply.status < 300
        if is_done and next(attempts[request.method, request.target, request.headers["If-Match"]]) == 0:
            return s3_error(502, "BadGateway")

    relay, rng = serve(Relay(place)), random.Random(0)
    relay.before = before
    relay.hook(lose)
    for name, flags in {"old": [], "tuned": ["--overwrite"]}.items():
        attempts = collections.defaultdict(itertools.count)
        push(models[name].folder, place.url, *flags, environment=relay.environment)
        place.assert_holds(models[name].folder)
        assert loaded(place, models) == name


def test_azure_refuses_a_damaged_block(azure, models, serve):
    relay = serve(Relay(azure))
    relay.before = lambda request: setattr(request, "body", request.body[::-1]) if is_part(request) else None
    assert "HTTP 400" in refused("io", models["old"].folder, azure.url, environment=relay.environment)
    assert azure.files() == {}


def test_writes_to_gcs_are_conditional(gcs, models, serve):
    """The emulator ignores conditions, so this looks at the requests."""
    relay = serve(Relay(gcs))
    push(models["old"].folder, gcs.url, environment=relay.environment)
    claim, commit = (request for request in relay.changes() if request.query.get("name") == f"m/{RECORD}")
    assert claim.query["ifGenerationMatch"] == "0" != commit.query["ifGenerationMatch"]
    assert [request.query["ifGenerationMatch"] for request in relay.log if is_completion(request)] == ["0", "0"]


def test_a_failure_inside_a_successful_reply_is_not_success(s3, models, serve):
    relay, failures = serve(Relay(s3)), iter([s3_error(200, "InternalError")] * 2)
    relay.before = lambda request: next(failures, None) if is_completion(request) else None
    push(models["old"].folder, s3.url, environment=relay.environment)
    s3.assert_holds(models["old"].folder)


@pytest.mark.parametrize("fault", ["fails", "stalls"])
def test_a_store_that_takes_no_parts_keeps_the_old_model(s3, models, serve, fault):
    push(models["old"].folder, s3.url)
    before, relay = digests(s3.files()), serve(Relay(s3))
    gate = Gate(relay, is_part)
    if fault == "fails":
        relay.before = lambda request: s3_error(500, "InternalError") if is_part(request) else None
    flags = ("--overwrite", "--timeout=3")
    text = refused("unavailable", models["tuned"].folder, s3.url, *flags, environment=relay.environment)
    gate.opened.set()
    assert ("InternalError" if fault == "fails" else "made no progress") in text
    assert (digests(s3.files()), s3.open_uploads()) == (before, [])


@pytest.mark.parametrize(("header", "warnings"), [("if-", ["no_conditional_writes"]), ("x-amz-checksum-", [])])
def test_a_server_that_lacks_a_feature_is_written_without_it(s3, models, serve, header, warnings):
    def before(request):
        if request.method != "GET" and any(name.lower().startswith(header) for name in request.headers):
            return s3_error(501, "NotImplemented")

    relay = serve(Relay(s3))
    relay.before = before
    for name in ("old", "tuned"):
        result = push(models[name].folder, s3.url, "--overwrite", environment=relay.environment)
        assert [warning["code"] for warning in result["warnings"]] == warnings
        s3.assert_holds(models[name].folder)


def is_record(request):
    return request.method == "PUT" and request.path.endswith(f"/{RECORD}")


def is_commit(request):
    return is_record(request) and b'"complete"' in request.body


@pytest.mark.parametrize("place", ["s3", "azure"], indirect=True)
def test_a_writer_that_is_overtaken_fails_and_leaves_no_mixture(place, models, serve):
    relay = serve(Relay(place))
    for slow, moment in itertools.product(["tuned", "resharded"], [is_part, is_record, is_completion, is_commit]):
        push(models["old"].folder, place.url, "--overwrite")
        fast = "tuned" if slow == "resharded" else "resharded"
        gate = Gate(relay, moment)
        with start_push(models[slow].folder, place.url, "--overwrite", environment=relay.environment) as process:
            assert gate.reached.wait(60)
            push(models[fast].folder, place.url, "--overwrite")
            gate.opened.set()
            assert "another writer" in outcome(process)["error"]["message"]
        # Azure cannot abort the slow writer's blocks, so that finishes shards which it must then take back.
        assert loaded(place, models) == fast, (slow, moment)
        place.assert_holds(models[fast].folder)


@pytest.mark.parametrize("winner_has_ended", [True, False])
def test_a_template_that_lands_late_does_not_join_the_winners_model(s3, models, serve, winner_has_ended):
    (models["tuned"].folder / "chat_template.jinja").write_text("the loser's")
    relay, own = serve(Relay(s3)), serve(Relay(s3))
    late = Gate(relay, lambda request: request.method == "PUT" and request.path.endswith(".jinja"))
    ending = Gate(own, lambda request: request.method == "PUT" and request.path.endswith("/config.json"))
    with start_push(models["tuned"].folder, s3.url, environment=relay.environment) as loser:
        assert late.reached.wait(60)
        eventually(lambda: "tokenizer.json" in s3.files())
        with start_push(models["resharded"].folder, s3.url, "--overwrite", environment=own.environment) as winner:
            assert ending.reached.wait(60)
            if winner_has_ended:
                ending.opened.set()
                winner.wait(60)
            late.opened.set()
            assert "another writer" in outcome(loser)["error"]["message"]
            ending.opened.set()
            assert ("error" not in outcome(winner)) == winner_has_ended
    if not winner_has_ended:
        assert loaded(s3, models) == "unfinished"
        push(models["resharded"].folder, s3.url)
    s3.assert_holds(models["resharded"].folder)


def test_two_writers_at_once_leave_one_model(s3, models):
    bucket = s3.url
    for flags in [[], ["--overwrite"]] * 4:
        s3.url = bucket + uuid.uuid4().hex
        if flags:
            push(models["old"].folder, s3.url)
        racers = {name: start_push(models[name].folder, s3.url, *flags) for name in ("tuned", "resharded")}
        winners = [name for name, process in racers.items() if "error" not in outcome(process)]
        assert flags or len(winners) == 1
        assert loaded(s3, models) in (winners + ["unfinished"] * bool(flags) if winners else ["old", "unfinished"])


def test_a_local_folder_has_one_writer_at_a_time(local, models):
    local.put("README.md", b"")
    folder = os.open(local.url, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    assert "another process is writing" in refused("unavailable", models["old"].folder, local.url)
    os.close(folder)
    assert local.files() == {"README.md": b""}
