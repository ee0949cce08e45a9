"""`weightlift.save`, against the safetensors library's reader."""

import gc
import json
import os
import signal
import threading
import uuid
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import torch
from destinations import uploads_to
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import load_file
from support import assert_same, eventually, fails, noise, python

import weightlift
from weightlift import _exports, _native, _options, _saving
from weightlift._requests import TensorRequest, WeightsRequest

TORCH_TYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64
float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz float4_e2m1fn_x2""".split()  # noqa: SIM905


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def read(folder):
    """Every tensor in the folder, as the safetensors library reads it."""
    return {name: t for path in sorted(folder.glob("*.safetensors")) for name, t in load_file(path).items()}


def header(path):
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return 8 + length, json.loads(file.read(length))


def test_every_dtype_is_read_back_and_aligned(folder):
    tensors = {name: noise(3, 5, dtype=getattr(torch, name), seed=seed) for seed, name in enumerate(TORCH_TYPES)}
    tensors["bool"] = noise(3, 5, dtype=torch.int8) > 0
    assert weightlift.load(weightlift.save(tensors, folder)).keys() == tensors.keys()
    assert_same(read(folder), tensors)
    start, entries = header(folder / "model.safetensors")
    assert [name for name, t in tensors.items() if (start + entries[name]["data_offsets"][0]) % t.itemsize] == []


def test_views_are_saved_as_their_values(folder):
    base, waves = noise(6, 10, 14), torch.randn(9, 7, dtype=torch.complex64)
    views = {
        "whole": base,
        "tied": base,
        "overlapping": base[2:5],
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1::2, 3:, ::5],
        "expanded": base[0, :, :1].expand(4, 10, 3),
        "windows": base.flatten().unfold(0, 9, 4),
        "scalar": base[3, 4, 5],
        "empty": base[:, 5:5],
        "conjugate": waves.conj().T,
        "conjugate scalar": waves[1, 1].conj(),
        "negative": waves.conj().imag,
        "parameter": torch.nn.Parameter(base[1].T),
    }
    assert views["negative"].is_neg() and views["conjugate"].is_conj()
    weightlift.save(views, folder)
    assert_same(read(folder), {name: t.detach().resolve_conj().resolve_neg() for name, t in views.items()})


def test_large_views_are_cut_into_parts_at_any_byte(folder):
    base = torch.randn(3, 1031, 907, dtype=torch.complex64)
    views = {
        "odd": noise(3, dtype=torch.int64),
        "gathered": base.transpose(1, 2),
        "staged": base.conj().transpose(0, 2),
    }
    weightlift.save(views, folder, memory_limit="16MiB")
    assert_same(read(folder), {name: t.resolve_conj() for name, t in views.items()})


def test_transposed_pairs_of_4_bit_floats_stay_pairs(folder):
    pairs = noise(4, 6, dtype=torch.uint8)
    weightlift.save({"w": pairs.view(torch.float4_e2m1fn_x2).T}, folder)
    assert header(folder / "model.safetensors")[1]["w"]["shape"] == [6, 8]
    assert torch.equal(read(folder)["w"].view(torch.uint8), pairs.T)


def test_numpy_arrays_of_any_layout_and_byte_order(folder):
    base = np.arange(2 * 3 * 4, dtype="<f4").reshape(2, 3, 4)
    arrays = {
        "plain": base,
        "read-only": np.frombuffer(b"abcdefgh", "<u2"),
        "unaligned": np.frombuffer(b"abcdefghi", "<u4", offset=1),
        "big-endian": base.astype(">f4"),
        "big-endian complex": (base + 2j).astype(">c8").T,
        "big-endian scalar": np.array(7, ">i8"),
        "reversed": base[::-1, :, ::-2],
        "fortran": np.asfortranarray(base),
        "broadcast": np.broadcast_to(base[0, 0], (5, 4)),
        "field": np.array([(1, 2.5), (3, 4.5)], "u1,<f8")["f1"],
        "scalar": np.float16(1.5),
        "empty": np.zeros((0, 3), bool),
        "bfloat16": base.astype(ml_dtypes.bfloat16).T,
        "fp8": base.astype(ml_dtypes.float8_e4m3fn),
    }
    weightlift.save(arrays, folder)
    found = read(folder)
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        assert (str(found[name].dtype), found[name].tolist()) == (f"torch.{array.dtype.name}", array.tolist()), name


def test_numpy_is_saved_without_torch(folder):
    code = "import sys, numpy, weightlift; weightlift.save({'a': numpy.ones(2)}, sys.argv[1]); print(*sys.modules)"
    assert "torch" not in python(code, folder).split()
    assert read(folder)["a"].tolist() == [1, 1]


def test_a_module_with_tied_weights_loads_strictly(folder):
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9))
        model[2].weight = model[0].weight
        return model

    weightlift.save(saved := build(), folder)
    (loaded := build()).load_state_dict(read(folder))
    assert_same(loaded.state_dict(), saved.state_dict())


def test_shards_and_their_index_are_those_of_the_hubs_library(folder):
    tensors = {f"layers.{n}": noise(size, seed=n) for n, size in enumerate([100, 150, 2, 200, 30, 250])}
    weightlift.save(tensors, folder, max_shard_size="1KB")
    expected = split_torch_state_dict_into_shards(tensors, max_shard_size="1KB")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index == {"metadata": expected.metadata, "weight_map": expected.tensor_to_filename}
    assert {path.name: sorted(load_file(path)) for path in folder.glob("*.safetensors")} == expected.filename_to_tensors
    assert_same(weightlift.load(folder, verify=True), tensors)


def test_a_tensor_above_the_shard_size_gets_a_file_of_its_own(folder):
    weightlift.save({"a": noise(1), "b": noise(99), "c": noise(1)}, folder, max_shard_size=100)
    assert [list(load_file(path)) for path in sorted(folder.glob("*.safetensors"))] == [["a"], ["b"], ["c"]]


def test_metadata_names_and_files_keep_their_text(folder):
    name, metadata = 'é "\\\n\0 😀/..', {"step": "7", 'a"\n': "ü"}
    weightlift.save({name: noise(2)}, folder, metadata=metadata, files={"config.json": '{"é": 1}', "a/b.bin": b"\xff"})
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        assert (file.keys(), file.metadata()) == ([name], {**metadata, "format": "pt"})
    assert (folder / "config.json").read_text("utf-8") == '{"é": 1}' and (folder / "a/b.bin").read_bytes() == b"\xff"


def test_a_file_cannot_leave_the_folder(folder):
    with fails("unsupported", "../outside"):
        weightlift.save({"a": noise(1)}, folder, files={"../outside": b""})
    assert list(folder.parent.iterdir()) == []


def test_a_relative_folder_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_same(weightlift.load(weightlift.save({"a": noise(1)}, "runs/last")), read(tmp_path / "runs/last"))


def test_another_model_is_replaced_only_with_overwrite(folder):
    old, new = {"a": noise(99), "b": noise(99)}, {"a": noise(5, seed=1)}
    weightlift.save(old, folder, max_shard_size=400, files={"config.json": "{}"})
    with pytest.raises(weightlift.Error, match="overwrite"):
        weightlift.save(new, folder)
    assert_same(read(folder), old)
    weightlift.save(new, folder, overwrite=True)
    assert_same(read(folder), new)
    assert (folder / "config.json").exists() and not (folder / "model.safetensors.index.json").exists()


def test_tensors_that_map_the_files_which_they_replace(folder):
    weightlift.save(tensors := {"a": noise(1 << 20), "b": noise(9)}, folder)
    mapped = read(folder)
    weightlift.save({"c": noise(77), **mapped}, folder, overwrite=True)
    assert_same(read(folder), {"c": noise(77), **tensors})


class Computed(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def freed():
    (tensor := torch.ones(4)).untyped_storage().resize_(0)
    return tensor


def shrunk():
    (tensor := torch.ones(4)).untyped_storage().resize_(8)
    return tensor


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "code", "text"),
    [
        (lambda: torch.ones(2, device="meta"), "invalid_argument", "meta device"),
        (lambda: torch.nn.LazyLinear(2).weight, "invalid_argument", "lazy"),
        (freed, "invalid_argument", "freed"),
        (shrunk, "invalid_argument", "freed"),
        (lambda: torch.eye(2).to_sparse(), "unsupported", "to_dense"),
        (lambda: torch.eye(2).to_sparse_csr(), "unsupported", "to_dense"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "unsupported", "unbind"),
        (Computed, "unsupported", "Computed"),
        (lambda: torch.ones(2, dtype=torch.complex128), "unsupported", "complex64"),
        (lambda: torch.ones(2, dtype=torch.complex32), "unsupported", "complex32"),
        (lambda: torch.ones([1] * 64).unsqueeze(0), "too_large", "65 dimensions"),
        (lambda: np.array(["text"]), "unsupported", "safetensors lacks"),
        (lambda: np.array([None]), "unsupported", "object"),
        (lambda: np.ma.array([1.0], mask=[True]), "unsupported", "filled"),
        (lambda: {"nested": torch.ones(1)}, "invalid_argument", "of type dict"),
        (lambda: 3, "invalid_argument", "of type int"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused_before_anything_is_written(folder, make, code, text):
    with fails(code, "bad", text):
        weightlift.save({"good": noise(2), "bad": make()}, folder)
    assert not folder.exists()


def test_a_distributed_tensor_is_refused(folder, monkeypatch):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        tensor = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        with fails("unsupported", "'w'", "full_tensor"):
            weightlift.save({"w": tensor}, folder)
        weightlift.save({"w": tensor.full_tensor()}, folder)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"tensors": {}}, "no tensors"),
        ({"tensors": "model"}, "and then the destination"),
        ({"tensors": {"__metadata__": np.ones(1)}}, "__metadata__"),
        ({"tensors": {"": np.ones(1)}}, "another name"),
        ({"tensors": {0: np.ones(1)}}, "of type int"),
        ({"tensors": {"\udc80": np.ones(1)}}, "Unicode"),
        ({"dest": None}, "destination"),
        ({"metadata": {"step": 7}}, "json.dumps"),
        ({"max_shard_size": "large"}, "max_shard_size"),
        ({"max_shard_size": 0}, "max_shard_size"),
        ({"files": {"config.json": {}}}, "config.json"),
        ({"files": {"model.safetensors": b""}}, "model.safetensors"),
        ({"overwrite": "yes"}, "overwrite"),
    ],
)
def test_a_wrong_call_writes_nothing(folder, change, text):
    with fails("invalid_argument", text):
        weightlift.save(**{"tensors": {"a": np.ones(1)}, "dest": folder, **change})
    assert list(folder.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("memory", "view"),
    [
        (np.zeros(3, "u1"), None),
        (torch.UntypedStorage(4), (1, [1])),
        (np.zeros(8, "u1")[::2], None),
        (np.zeros(4), None),
    ],
)
def test_the_native_module_reads_only_the_memory_that_it_is_given(folder, memory, view):
    weights = WeightsRequest(None, [TensorRequest("a", "U8", [4], memory, view)], {})
    with pytest.raises(ValueError, match=r"but has 3|past the end|flat, contiguous"):
        _native.save([weights], str(folder), _options.save_request({}))


def test_no_whole_copy_is_made(folder):
    code = """
        import sys, torch, weightlift
        def peak():
            return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) >> 10
        base = torch.ones(1 << 12, 1 << 12, dtype=torch.complex64)
        before = peak()
        weightlift.save({"a": base, "b": base[:, 1:], "c": base.conj()}, sys.argv[1], memory_limit="32MiB")
        print(peak() - before)
    """
    assert int(python(code, folder)) < 120
    (folder / "model.safetensors").unlink()


def test_the_tensors_are_let_go_when_it_returns(folder):
    gc.disable()
    try:
        alive = weakref.ref(array := np.ones(1 << 20))
        weightlift.save({"a": array, "b": array[::2]}, folder)
        del array
        assert alive() is None
    finally:
        gc.enable()


def test_a_tensor_that_is_given_other_memory_meanwhile_is_saved_as_it_was(folder):
    tensor = noise(1 << 20).clone()
    weights = _saving.weights(None, {"a": tensor}, None)
    tensor.set_(torch.zeros(1 << 20))
    _saving.write([weights], folder, _options.save_request({}))
    assert_same(read(folder), {"a": noise(1 << 20)})


@pytest.fixture
def bucket(minio):
    minio.client().create_bucket(Bucket=(name := uuid.uuid4().hex))
    return name


def test_a_bucket_gets_the_same_files_as_a_folder(minio, bucket, folder):
    tensors = {"a": noise(1500, 4096), "b": noise(300, 70, seed=1).T}
    source = weightlift.save(tensors, f"s3://{bucket}/model", max_shard_size="1MB")
    assert_same(weightlift.load(source, verify=True), tensors)
    weightlift.save(tensors, folder, max_shard_size="1MB")
    for path in (*folder.glob("model*"), folder / "SHA256SUMS"):
        assert minio.client().get_object(Bucket=bucket, Key=f"model/{path.name}")["Body"].read() == path.read_bytes()


def test_ctrl_c_stops_a_save_and_aborts_its_upload(minio, bucket, request):
    s3 = minio.client()
    # A shell starts its background jobs with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt():
        """It runs only if the save has released the GIL."""
        eventually(lambda: s3.list_multipart_uploads(Bucket=bucket, Prefix="model/model.safetensors").get("Uploads"))
        os.kill(os.getpid(), signal.SIGINT)

    (thread := threading.Thread(target=interrupt)).start()
    with pytest.raises(KeyboardInterrupt):
        weightlift.save({"a": noise(1, 1 << 20).expand(2000, -1)}, f"s3://{bucket}/model", memory_limit="64MiB")
    thread.join()
    assert not list(uploads_to(s3, bucket, "model/model.safetensors"))
    weightlift.save(tensors := {"a": noise(3)}, f"s3://{bucket}/model")
    assert_same(weightlift.load(f"s3://{bucket}/model"), tensors)


def test_a_copy_that_fails_is_raised_and_leaves_the_old_model(folder, monkeypatch):
    def fail(*arguments):
        assert threading.current_thread() is threading.main_thread()
        raise RuntimeError("the device was lost")

    weightlift.save(old := {"a": noise(3)}, folder)
    monkeypatch.setattr(_exports, "_stage_torch", fail)
    with pytest.raises(RuntimeError, match="the device was lost"):
        weightlift.save({"a": torch.ones(3, dtype=torch.complex64).conj()}, folder, overwrite=True)
    assert_same(weightlift.load(folder), old)


def test_a_url_that_became_a_path_makes_no_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with fails("invalid_argument", "two slashes"):
        weightlift.save({"w": torch.ones(1)}, Path("s3://bucket/model"))
    assert not (tmp_path / "s3:").exists()
