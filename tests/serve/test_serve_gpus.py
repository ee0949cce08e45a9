"""The ledger of GPUs, with a stand-in for NVML."""

import os
import subprocess
from pathlib import Path

import pytest
from support import hollow

GIB = 1 << 30
NOT_SUPPORTED, NO_PERMISSION, LOST = 3, 4, 15


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def machine(manager, nvml, monkeypatch):
    """`machine(rows)` sets the devices, as nvml.c reads them."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    manager.install("vllm")
    return lambda *rows: (manager.folder / "gpus").write_text("\n".join(rows))


@pytest.fixture
def gpus(machine, monkeypatch):
    """Three GPUs of 20 GiB, of which the last two are visible. `gpus(free)` sets how many MiB of each are free."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-bb")

    def set_free(free):
        machine(*(f"GPU-{letter * 8} 0 20480 {free}" for letter in "abc"))

    set_free(20480)
    return set_free


def placed(manager, name):
    assert (reply := manager.chat(name)).status == 200, reply.text
    start = manager.events("start", name)[-1]
    flags = dict(zip(start["args"], start["args"][1:], strict=False))
    assert manager.models()[name]["starts"][-1]["standby"] == ("--uds" in flags)
    return (
        start["env"].get("CUDA_VISIBLE_DEVICES"),
        flags.get("--gpu-memory-utilization"),
        flags.get("--tensor-parallel-size"),
    )


def test_models_spread_over_gpus_and_vllm_is_told_its_share(manager, gpus):
    model = {"source": manager.safetensors(), "memory": "12GiB"}
    manager.serve(
        {"a": model, "b": model, "c": {**model, "memory": "5GiB", "devices": [1, 0]}, "host": {"devices": []}}
    )
    assert [placed(manager, name) for name in ("a", "b", "c", "host")] == [
        ("2", "0.600", None),
        ("1", "0.600", None),
        ("1,2", "0.250", "2"),
        ("", None, None),
    ]
    assert set(manager.states().values()) == {"ready"}
    assert manager.models()["b"]["memory"]["reserved"]["gpu1"] == 12 * GIB


def test_a_model_evicts_only_on_its_own_gpu(manager, gpus):
    model = {"source": manager.safetensors(), "args": ["--gpu-memory-utilization", "0.7"]}
    manager.serve({name: {**model, "devices": [device]} for name, device in {"a": 0, "b": 1, "c": 1}.items()})
    assert [placed(manager, name)[:2] for name in "abc"] == [("2", "0.7"), ("1", "0.7"), ("1", "0.7")]
    assert manager.states() == {"a": "ready", "b": "stopped", "c": "ready"}


def test_vllms_other_name_for_its_share_counts_too(manager, gpus):
    model = {"source": manager.safetensors(), "args": ["--device-memory-utilization", "0.7"], "devices": [1]}
    manager.serve({"a": model, "b": model})
    assert [placed(manager, name)[:2] for name in "ab"] == [("1", None), ("1", None)]
    assert manager.states() == {"a": "stopped", "b": "ready"}


def test_the_only_model_takes_what_vllm_would(manager, gpus):
    manager.serve({"a": {"source": manager.safetensors()}})
    standby = manager.wait_event("import")["pid"]
    assert placed(manager, "a")[1] == "0.920" and manager.wait_event("start")["parent"] == standby


def test_a_share_leaves_room_for_the_context_and_holds_the_graphs(manager, gpus):
    gpus(10240)
    model = {"source": manager.safetensors()}
    manager.serve({"a": model})
    assert 0.45 < float(placed(manager, "a")[1]) < 0.47
    manager.reload({"b": model, "c": model})
    # 4 GiB for a KV cache of unknown shape, and as much for the rest.
    assert placed(manager, "b")[1] == "0.400"


def test_what_cannot_fit_on_a_gpu_says_who_has_the_memory(manager, gpus):
    gpus(1024)
    large = manager.safetensors("large")
    hollow(large / "large.safetensors", {"w": 21 * GIB})
    manager.serve(
        {"a": {"source": manager.safetensors(), "memory": "2GiB"}, "b": {"source": large / "large.safetensors"}}
    )
    assert not manager.chat("b").error(503, "out_of_memory", "21.0 GiB", "GPU 0 has 20.0 GiB", "`devices`")["retryable"]
    assert manager.chat("a").error(503, "out_of_memory", "other programs leave 1.0 GiB of 20.0 GiB")["retryable"]


def test_prefill_context_ranks_take_gpus_and_nccl_gets_room(manager, gpus):
    gpus(10240)
    manager.serve({"a": {"source": manager.safetensors(), "args": ["-pcp", "2"]}})
    # 10 GiB, less 0.75 for the context and 1 for NCCL, of 20.
    assert placed(manager, "a") == ("2,1", "0.412", None)


def test_a_gpu_that_cannot_be_read_hides_no_other(manager, machine):
    machine(f"GPU-a {LOST} 0 0", f"GPU-b {NOT_SUPPORTED} 0 0", "GPU-c 0 20480 20480")
    model = {"source": manager.safetensors(), "memory": "5GiB"}
    manager.serve({"chosen": model, "named": {**model, "devices": [2]}})
    assert placed(manager, "chosen") == placed(manager, "named") == ("2", "0.250", None)


@pytest.mark.parametrize(
    ("visible", "instances", "expected"),
    [
        (None, 2, ("MIG-large", "0.250")),
        ("MIG-small", 2, ("MIG-small", "0.500")),
        ("0", 2, ("MIG-small", "0.500")),
        (None, 1, ("0", "0.500")),
    ],
)
def test_a_mig_instance_is_a_gpu_of_its_own_size(manager, machine, monkeypatch, visible, instances, expected):
    machine(f"GPU-a {NO_PERMISSION} 0 0", *["MIG-small 0 10240 10240", "MIG-large 0 20480 20480"][:instances])
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    manager.serve({"a": {"source": manager.safetensors(), "memory": "5GiB"}})
    assert placed(manager, "a")[:2] == expected


def test_with_unified_memory_the_hosts_limit_bounds_the_gpu(manager, machine):
    machine(f"GPU-a {NOT_SUPPORTED} 0 0")
    model = {"source": manager.safetensors(), "memory": "1GiB"}
    manager.serve({"a": model, "b": {**model, "devices": [0]}, "large": {**model, "memory": "2GiB"}}, memory="1500MiB")
    share = GIB / (os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name, visible in (("a", None), ("b", "0")):
        found = placed(manager, name)
        assert (found[0], float(found[1])) == (visible, pytest.approx(share, abs=0.001))
        assert "--kv-cache-memory-bytes" in manager.wait_event("start", name)["args"]
    assert manager.states()["a"] == "stopped"
    manager.chat("large").error(503, "out_of_memory", "the host")


def test_sglang_is_told_its_share_less_its_working_memory_or_on_the_host_its_tokens(manager, gpus):
    manager.install_sglang()
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 512}
    model = {"source": manager.safetensors(**sizes), "engine": "sglang"}

    def told(name):
        assert (reply := manager.chat(name)).status == 200, reply.text
        start = manager.events("start", name)[-1]
        flags = dict(zip(start["args"], start["args"][1:], strict=False))
        is_of_whole_gpu = "_WEIGHTLIFT_FRACTION_OF_WHOLE_GPU" in start["env"]
        return [
            flags.get(f"--{flag}") for flag in ("mem-fraction-static", "tp-size", "max-total-tokens")
        ], is_of_whole_gpu

    manager.serve({"only": model})
    assert told("only") == ([None, None, None], False)
    own = model | {"args": ["--mem-fraction-static", "0.35"], "devices": [0]}
    manager.reload({"two": model | {"memory": "8GiB", "devices": [0, 1]}, "own": own, "host": model | {"devices": []}})
    assert told("two") == (["0.250", "2", None], True)
    assert told("own") == (["0.35", None, None], False)
    assert manager.models()["own"]["memory"]["reserved"]["gpu0"] == 10 * GIB
    assert told("host") == ([None, None, "4096"], False)
