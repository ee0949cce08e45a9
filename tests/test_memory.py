"""The promises about memory."""

import os
import random
import time

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support import fails, hollow, pack, python

import weightlift

MIB = 1 << 20
# Sizes of the process in MiB.
MEASURES = """
        import sys, numpy, weightlift
        def measure(field):
            return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) // 1024
        base = measure("RssAnon")
        def held():
            return measure("RssAnon") - base
"""


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Tensors of many sizes, each full of the number in its name."""
    sizes = random.Random(0).choices([0, 1, 63, 5000, 300_000, MIB, 3 * MIB + 1], k=60)
    path = tmp_path_factory.mktemp("marked") / "model.safetensors"
    save_file({f"{mark:02}": np.full(size, mark, np.uint8) for mark, size in enumerate(sizes)}, path)
    yield path
    path.unlink()


def intact(name, tensor):
    return bool((tensor == int(name)).all())


def uncache(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def settled(checkpoint, at_least):
    """The bytes read so far, once there are `at_least` that many and no more arrive."""
    deadline, seen = time.monotonic() + 60, -1
    while (now := checkpoint.report.bytes_read) < at_least or now != seen:
        assert time.monotonic() < deadline
        seen = now
        time.sleep(0.1)
    return now


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_writing_to_a_tensor_changes_neither_its_neighbours_nor_the_file(marked, framework):
    tensors = weightlift.load(marked, framework=framework)
    for name in list(tensors)[::2]:
        tensors.pop(name)[...] = 255
    assert all(intact(*item) for item in tensors.items())
    assert all(intact(*item) for item in weightlift.stream(marked))


def test_each_tensor_has_a_storage_of_its_own_size(marked):
    for tensor in weightlift.load(marked).values():
        assert (tensor.untyped_storage().nbytes(), tensor.storage_offset()) == (tensor.nbytes, 0)


@pytest.mark.parametrize("framework", ["torch", "numpy"])
@pytest.mark.parametrize("cached", [True, False])
def test_memory_is_not_reused_while_even_a_view_of_it_lives(marked, framework, cached):
    if not cached:
        uncache(marked)
    kept = {}
    for name, tensor in weightlift.stream(marked, framework=framework, memory_limit="8MiB"):
        assert intact(name, tensor)
        if int(name) % 3 == 0:
            kept[name] = tensor[len(tensor) // 2 :]
    weightlift.load(marked)
    assert len(kept) == 20
    assert all(intact(*item) for item in kept.items())


def test_tensors_from_the_page_cache_start_on_64_bytes(marked):
    marked.read_bytes()
    assert {tensor.data_ptr() % 64 for tensor in weightlift.load(marked).values()} == {0}


@pytest.mark.parametrize("shift", [0, 1, 2, 4])
def test_tensors_read_from_disk_are_aligned_to_their_elements(tmp_path, shift):
    values = np.arange(300_000, dtype=np.float64)
    header = b'{"w": {"dtype": "F64", "shape": [300000], "data_offsets": [0, 2400000]}}'
    (path := tmp_path / "model.safetensors").write_bytes(pack(header.ljust(96 + shift), values.tobytes()))
    uncache(path)
    found = weightlift.load(path)["w"]
    assert found.data_ptr() % 8 == 0
    assert torch.equal(found, torch.from_numpy(values))


def test_dropping_tensors_frees_their_memory(tmp_path):
    path = hollow(tmp_path / "model.safetensors", {f"{i}": 8 * MIB + 5 for i in range(24)})
    code = """
        tensors = list(weightlift.load(sys.argv[1], framework="numpy").values())
        print(held())
        del tensors[:12]
        print(held())
        del tensors
        print(held())
    """
    everything, half, nothing = map(int, python(MEASURES + code, path).split())
    assert 192 <= everything < 192 + 24
    assert 96 <= half < 96 + 24
    assert nothing < 16


def test_dropping_a_torch_tensor_frees_its_memory(tmp_path):
    tensor = weightlift.load(hollow(tmp_path / "model.safetensors", {"w": 64 * MIB}))["w"]

    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident()
    del tensor
    assert before - resident() > 60 * MIB


def test_a_stream_stays_within_its_limit_and_frees_its_recycled_pages_at_the_end(tmp_path):
    path = hollow(tmp_path / "model.safetensors", {f"{i}": (1 + i % 7) * MIB + i for i in range(96)})
    code = """
        stream = weightlift.stream(sys.argv[1], framework="numpy", memory_limit="32MiB")
        print(max(held() for _ in stream), held())
    """
    peak, after = map(int, python(MEASURES + code, path).split())
    assert peak < 32 + 8 + 20
    assert after < 16


@pytest.mark.parametrize("from_environment", [False, True])
def test_reads_run_ahead_of_the_caller_up_to_the_limit(tmp_path, monkeypatch, from_environment):
    path = hollow(tmp_path / "model.safetensors", {f"{i}": MIB for i in range(64)})
    monkeypatch.setenv("WEIGHTLIFT_MEMORY_LIMIT", "16 MiB" if from_environment else "1GiB")
    with weightlift.open(path) as checkpoint:
        headers = checkpoint.report.bytes_read
        stream = checkpoint.stream(memory_limit=None if from_environment else 16 * MIB)
        assert settled(checkpoint, 8 * MIB) - headers <= 16 * MIB
        for _ in range(20):
            next(stream)
        assert settled(checkpoint, 28 * MIB) - headers <= 36 * MIB


def test_a_tensor_above_the_limit_is_read_alone_and_only_when_asked_for(tmp_path):
    path = hollow(tmp_path / "model.safetensors", {"a": 1000, "b": 8 * MIB, "c": 8 * MIB, "d": 1000})
    with weightlift.open(path) as checkpoint:
        headers = checkpoint.report.bytes_read
        stream = checkpoint.stream(memory_limit=MIB)
        assert [next(stream)[0], next(stream)[0]] == ["a", "b"]
        assert settled(checkpoint, 0) - headers == 1000 + 8 * MIB
        assert [(name, len(tensor)) for name, tensor in stream] == [("c", 8 * MIB), ("d", 1000)]


@pytest.mark.parametrize("limit", [1, 4096, "1MiB", "4MiB"])
@pytest.mark.parametrize("concurrency", [1, None])
def test_a_caller_that_keeps_everything_never_deadlocks(marked, limit, concurrency):
    tensors = dict(weightlift.stream(marked, memory_limit=limit, concurrency=concurrency))
    assert list(tensors) == [f"{mark:02}" for mark in range(60)]
    assert all(intact(*item) for item in tensors.items())


def test_what_cannot_fit_is_refused_before_any_read(tmp_path):
    path = hollow(tmp_path / "model.safetensors", {"small": 10, "vast": 8 << 40})
    with weightlift.open(path) as checkpoint:
        headers = checkpoint.report.bytes_read
        for start in (checkpoint.load, checkpoint.stream):
            with fails("out_of_memory", "8.0 TiB", "is free") as caught:
                start()
            assert isinstance(caught.value, MemoryError)
            assert checkpoint.report.bytes_read == headers
        assert list(checkpoint.load(select="small")) == ["small"]
    path.unlink()


def test_a_model_larger_than_memory_can_be_streamed(tmp_path):
    path = hollow(tmp_path / "model.safetensors", {"0": 128 * MIB} | {f"{i + 1}": 1 << 30 for i in range(1 << 12)})
    assert next(weightlift.stream(path, memory_limit=MIB))[0] == "0"
    path.unlink()


def test_a_limit_on_address_space_is_out_of_memory(tmp_path):
    path = hollow(tmp_path / "model.safetensors", {"w": 1024 * MIB})
    code = """
        import resource
        checkpoint = weightlift.open(sys.argv[1], framework="numpy")
        resource.setrlimit(resource.RLIMIT_AS, [(measure("VmSize") + 512) << 20] * 2)
        try:
            checkpoint.load()
        except MemoryError as error:
            print(error.code, "1.0 GiB" in str(error))
    """
    assert python(MEASURES + code, path) == "out_of_memory True\n"
