"""A load's report, and `weightlift doctor`."""

import json
import logging
import os
import time

import numpy as np
import pytest
from big import assert_equal, is_data
from safetensors.numpy import save_file
from support import command, python

import weightlift


def test_the_report_counts_what_the_server_saw(big):
    big.server.fail(500, when=is_data, times=2)
    with weightlift.open(big.url) as checkpoint:
        assert checkpoint.report.limited_by is None
        assert_equal(checkpoint.load(framework="numpy"), big.tensors)
    report = checkpoint.report
    assert (report.tensors, report.bytes) == (8, sum(array.nbytes for array in big.tensors.values()))
    assert (report.requests, report.cache_hits) == (len(big.server.log), 0)
    assert report.retries + report.hedges >= 2 and report.bytes < report.bytes_read <= big.server.bytes_sent
    assert list(report.phases) == ["resolve", "headers", "read"] and all(report.phases.values())


def limit(source):
    return json.loads(command("load", source, "--json", check=True).stdout)["limited_by"]


def test_a_slow_source_is_named_as_the_limit(big):
    big.server.hook(lambda request, reply: time.sleep(1), when=is_data)
    assert limit(big.url) == "network"


def test_throttling_is_named_as_the_limit(big):
    big.server.fail(503, {"Retry-After": "1"}, when=is_data, times=6)
    assert limit(big.url) == "throttling"


def test_a_slow_listing_is_named_as_the_limit(big):
    big.server.hook(lambda request, reply: time.sleep(1.5), when=lambda request: not request.range)
    assert limit(big.url) == "opening"


def test_a_slow_caller_is_named_as_the_limit(big):
    with weightlift.open(big.folder) as checkpoint:
        for _ in checkpoint.stream(framework="numpy"):
            time.sleep(0.1)
    assert checkpoint.report.limited_by == "caller"


def doctor(*arguments, **environment):
    done = command("doctor", *arguments, "--json", env=os.environ | environment)
    return done.returncode, {finding["topic"]: finding for finding in json.loads(done.stdout)["findings"]}


def test_doctor_names_credentials_but_shows_none_and_makes_no_request(big):
    status, findings = doctor(AWS_ACCESS_KEY_ID="AKIAHUNTER2", HF_TOKEN="hf_hunter2")
    assert status == 0 and not big.server.log
    assert {"processors", "memory", "huge pages", "open files", "direct I/O", "cache"} < set(findings)
    assert findings["credentials"]["detail"] == "AWS_ACCESS_KEY_ID, HF_TOKEN"


def test_doctor_tries_a_source(big):
    status, findings = doctor(big.url)
    assert status == 0 and "8 tensors, 40.0 MiB, in 2 files" in findings["source"]["detail"]
    assert "GB/s over 40.0 MiB" in findings["speed"]["detail"]
    status, findings = doctor("s3://absent/model")
    assert status == 1 and "not_found" in findings["source"]["detail"] and findings["source"]["fix"]


def test_doctor_does_not_call_ok_what_it_could_not_try(tmp_path):
    assert doctor(tmp_path)[1]["direct I/O"]["status"] == "skipped"


def test_doctor_finds_a_bad_setting():
    status, findings = doctor(WEIGHTLIFT_MEMORY_LIMIT="lots")
    assert status == 1 and "WEIGHTLIFT_MEMORY_LIMIT" in findings["settings"]["detail"]


REPEAT = """
import json, os, sys, time, weightlift

def held():
    time.sleep(0.3)
    resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), resident

def loads(count):
    for number in range(count):
        source, cache = sys.argv[1 + number % 2], sys.argv[3] if number % 4 == 0 else None
        weightlift.load(source, framework="numpy", cache_dir=cache, select="layers.0.2")
    return held()

print(json.dumps([loads(40), loads(200)]))
"""


def test_two_hundred_loads_leave_nothing_behind(big, tmp_path):
    before, after = json.loads(python(REPEAT, big.url, big.folder, tmp_path / "cache"))
    assert after[:2] == before[:2]
    assert after[2] < before[2] + (8 << 20)


@pytest.fixture
def overflowing(tmp_path):
    """`a` is too large for float16, and `b` is not."""
    save_file({"a": np.full(1000, 1e6, "f4"), "b": np.ones(8, "f4")}, tmp_path / "model.safetensors")
    with weightlift.open(tmp_path, framework="numpy") as checkpoint:
        yield checkpoint


@pytest.mark.parametrize("strided", ["a", "b"])
def test_a_load_into_mixed_targets_is_reported_as_one_load(overflowing, strided):
    targets = {name: np.zeros(info.shape, "f2") for name, info in overflowing.tensors.items()}
    targets[strided] = np.zeros(2 * len(targets[strided]), "f2")[::2]
    with pytest.warns(weightlift.LoadWarning) as caught:
        overflowing.load_into(targets)
    assert [warning.message.code for warning in caught] == ["overflow"]
    assert (overflowing.report.tensors, overflowing.report.bytes) == (2, 2016)


def test_overlapping_loads_keep_their_own_warnings(overflowing):
    harmless, harmful = (overflowing.stream(select=name, dtype="float16") for name in "ba")
    assert [name for name, _ in harmless] == ["b"]
    overflowing.load(select="b")
    with pytest.warns(weightlift.LoadWarning, match="`a`"):
        list(harmful)
    assert overflowing.report.bytes == 32


def test_retries_are_logged_without_the_urls_secret(big, caplog):
    big.server.fail(500, when=is_data, times=1)
    with caplog.at_level(logging.DEBUG, "weightlift"):
        weightlift.load(f"{big.server.url}/bucket/model?token=hush", framework="numpy")
    assert any(
        level == logging.INFO and "retrying" in text and "500" in text for _, level, text in caplog.record_tuples
    )
    assert "opened" in caplog.text and "hush" not in caplog.text


def test_a_process_that_only_saves_logs_its_retries_too(big):
    big.server.fail(500, times=1)
    code = """
        import contextlib, logging, sys, numpy, weightlift
        logging.basicConfig(level=logging.INFO, stream=sys.stdout)
        with contextlib.suppress(weightlift.Error):
            weightlift.save({"w": numpy.ones(1)}, sys.argv[1], timeout=2)
    """
    assert "retrying" in python(code, f"{big.url}-saved")


def test_the_command_shows_retries_only_when_verbose(big):
    for flags, is_shown in [(["-v"], True), ([], False)]:
        big.server.fail(500, when=is_data, times=1)
        assert ("retrying" in command("load", big.url, *flags, check=True).stderr) == is_shown


def test_a_time_may_have_any_unit_in_a_variable(overflowing, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTLIFT_TIMEOUT", "5m")
    assert len(weightlift.load(tmp_path, framework="numpy")) == 2
