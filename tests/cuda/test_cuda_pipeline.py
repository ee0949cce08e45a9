"""The order of reads, copies and events, and what a fault leaves behind. Only the stand-in can show these."""

import ctypes
import os
import threading

import pytest
import torch
from forks import Failed
from on_gpu import MIB, assert_arrives, save
from support import eventually, fails

import weightlift


def test_copies_wait_for_the_earlier_work_of_the_callers_stream(stand_in, tmp_path):
    expected, stand_in.recycles = save(tmp_path), True
    found = weightlift.load(tmp_path, device="cuda:1", select="large.*")
    stand_in.call(1, ctypes.CDLL("libcuda.so.1").cuStreamSynchronize, stand_in.streams[1])
    assert_arrives(found, {name: expected[name] for name in ("large.0", "large.1")}, 1)


def test_a_buffer_is_reused_and_a_tensor_handed_out_only_after_the_copy(stand_in, tmp_path):
    os.environ["STAND_IN_DELAY"] = "5000"
    expected = save(tmp_path)
    assert_arrives(weightlift.stream(tmp_path, device="cuda:0", memory_limit=8 * MIB), expected)


@pytest.mark.parametrize(
    ("test", "call"),
    [
        (test_copies_wait_for_the_earlier_work_of_the_callers_stream, "cuStreamWaitEvent"),
        (test_a_buffer_is_reused_and_a_tensor_handed_out_only_after_the_copy, "cuEventSynchronize"),
    ],
)
def test_those_tests_fail_without_their_event_wait(request, tmp_path, test, call):
    # A late copy may find its buffer unmapped before any tensor is compared.
    with pytest.raises(Failed, match=r"AssertionError: (large|small|bytes|scalar|fp8)|status (11|139)"):
        run = request.getfixturevalue("stand_in").run
        run(__name__, test.__name__, "stand_in", {"tmp_path": tmp_path}, STAND_IN_SKIP=call)


def test_reads_run_on_while_copies_wait_and_stop_when_the_ring_is_full(stand_in, tmp_path):
    expected, checkpoint, seen = save(tmp_path, [16] * 4), weightlift.open(tmp_path), []

    def watch(pause):
        eventually(lambda: stand_in.queued_bytes > 6 * MIB)
        threading.Event().wait(0.2)
        seen.extend([checkpoint.report.bytes_read, stand_in.copied_bytes])
        pause.__exit__(None, None, None)

    (pause := stand_in.pausing()).__enter__()
    threading.Thread(target=watch, args=[pause]).start()
    assert_arrives(checkpoint.load(device="cuda:0", memory_limit=16 * MIB), expected)
    assert 6 * MIB < seen[0] < 9 * MIB and seen[1] == 0
    assert stand_in.peak_pinned_bytes == 8 * MIB
    assert stand_in.peak_device_bytes == sum(tensor.nbytes for tensor in expected.values())


def test_a_stream_holds_only_its_limit_on_the_gpu_and_nothing_once_it_is_dropped(stand_in, tmp_path):
    save(tmp_path, [2] * 20)
    for _ in weightlift.stream(tmp_path, device="cuda:0", memory_limit=6 * MIB):
        pass
    assert stand_in.peak_device_bytes < 10.1 * MIB
    os.environ["STAND_IN_DELAY"] = "20000"
    stream = weightlift.stream(tmp_path, device="cuda:0", select="large.*")
    next(stream)
    assert stand_in.queued_bytes > stand_in.copied_bytes
    del stream
    assert stand_in.queued_bytes == stand_in.copied_bytes


@pytest.mark.parametrize(
    "fault",
    ["cuMemcpyHtoDAsync:4", "cuEventRecord:3", "cuEventSynchronize:2", "cuMemHostRegister:3", "cuStreamCreate:2"],
)
def test_a_fault_of_the_driver_names_its_call_and_frees_nothing_in_use(stand_in, tmp_path, fault):
    save(tmp_path)
    os.environ |= {"STAND_IN_FAIL": fault, "STAND_IN_DELAY": "5000"}
    with fails("device", f"cuda:0 failed in {fault.partition(':')[0]}: CUDA_ERROR_LAUNCH_FAILED"):
        weightlift.load(tmp_path, device="cuda:0", memory_limit=4 * MIB)
    assert stand_in.device_bytes == 0


def test_a_file_that_changes_fails_the_load(stand_in, tmp_path):
    save(tmp_path, [2] * 20)
    stream = weightlift.stream(tmp_path, device="cuda:0", memory_limit=2 * MIB)
    next(stream)
    save(tmp_path, [2] * 21)
    with fails("changed"):
        list(stream)


def test_a_full_gpu_and_a_wrong_device(stand_in, tmp_path):
    save(tmp_path, [40, 40])
    os.environ["STAND_IN_MEMORY"] = str(64 * MIB)
    with fails("out_of_memory", "need 0.08 GiB", "0.06 GiB free on cuda:0"):
        weightlift.load(tmp_path, device="cuda:0")
    assert stand_in.device_bytes == 0
    for code, text, options in [
        ("device", "sees 2 GPUs", {"device": "cuda:2"}),
        ("invalid_argument", "cuda:N", {"device": "cuda:first"}),
        ("invalid_argument", "numpy", {"device": "cuda", "framework": "numpy"}),
        ("invalid_argument", "auto, on or off", {"device": "cuda", "gds": "maybe"}),
    ]:
        with fails(code, text):
            weightlift.load(tmp_path, **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_no_gpu(tmp_path):
    save(tmp_path)
    with fails("device", "GPU" if torch.version.cuda else "without CUDA"):
        weightlift.load(tmp_path, device="cuda:0")
