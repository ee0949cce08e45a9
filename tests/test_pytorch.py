"""Files that `torch.save` wrote, against `torch.load`."""

import argparse
import enum
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict

import numpy
import pytest
import torch
from formats import assert_loads, flip, replace, tied_model
from support import assert_same, fails, noise, raw

import weightlift

partly_hashed = pytest.mark.filterwarnings("ignore:the source offers no hash")
DTYPES = """uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64 complex128
float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz float4_e2m1fn_x2"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pytorch_model.bin"


@pytest.fixture(params=["zip", "legacy"])
def save(request, path):
    def save(value, **options):
        torch.save(value, path, _use_new_zipfile_serialization=request.param == "zip", **options)
        return path

    return save


def by_torch(path):
    return torch.load(path, weights_only=False)


def own(*shape, **options):
    """Noise that is the whole of its storage."""
    return noise(*shape, **options).clone()


def test_every_dtype_matches_torch(path):
    state = {name: own(3, 5, dtype=getattr(torch, name)) for name in DTYPES.split()}
    torch.save(state | {"bool": torch.tensor([True, False, True])}, path)
    assert_loads(path, by_torch(path), verify=True)


def test_the_older_layout_holds_every_dtype_too(path):
    # torch cannot read its newer dtypes back from this layout, so the saved tensors are the reference.
    state = {name: own(3, 5, dtype=getattr(torch, name)) for name in DTYPES.split()}
    torch.save(state, path, _use_new_zipfile_serialization=False)
    assert_loads(path, state)


@partly_hashed
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_modules_state_dict_matches_torch(save, protocol):
    path = save(tied_model().state_dict(), pickle_protocol=protocol)
    assert_loads(path, by_torch(path), verify=True)


def test_a_module_is_filled_in_place(save):
    saved, model = tied_model(), tied_model()
    for parameter in model.parameters():
        parameter.data.zero_()
    weightlift.load_into(model, save(saved.state_dict()))
    assert_same(model.state_dict(), saved.state_dict())


@partly_hashed
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128])
def test_views_of_one_storage_match_torch(save, dtype):
    base = own(6, 40, 70, dtype=dtype)
    views = {
        "transposed": base.transpose(1, 2),
        "whole": base,
        "permuted": base.permute(2, 0, 1),
        "rows": base[2:4],
        "overlapping rows": base[3:5],
        "columns": base[:, :, 10:30],
        "steps": base[::2, 1::3, ::7],
        "expanded": base[1, :, :1].expand(3, 40, 9),
        "windows": base[0, 0].unfold(0, 5, 2),
        "diagonal": base[5].diagonal(),
        "scalar": base[5, 39, 69],
        "empty": base[3, :0],
    }
    assert_loads(save(views), by_torch(save(views)), verify=True)
    for name, view in views.items():
        assert_loads(save({name: view}), {name: view})


def test_large_views_are_gathered_in_pieces(path):
    base = own(2100, 2300, dtype=torch.bfloat16)
    torch.save({"a": base, "tied": base, "transposed": base.T}, path)
    assert_same(weightlift.load(path), by_torch(path))


def test_shared_bytes_are_fetched_once(save):
    tied, flat = own(1 << 20), own(1024, 1024, seed=1)
    path = save({"embed": tied, "q": flat[:, :512], "k": flat[:, 512:], "head": tied})
    with weightlift.open(path) as checkpoint:
        headers = checkpoint.report.bytes_read
        assert_same(checkpoint.load(), by_torch(path))
        assert checkpoint.report.bytes_read - headers < tied.nbytes + flat.nbytes + 4096


def test_a_view_is_read_without_the_rest_of_its_storage(save):
    flat = own(1 << 20)
    with weightlift.open(save({"a": flat[:-100], "b": flat[-100:]})) as checkpoint:
        headers = checkpoint.report.bytes_read
        assert_same(checkpoint.load(select="b"), {"b": flat[-100:]})
        assert checkpoint.report.bytes_read - headers == 400


def test_parameters_and_tensors_with_attributes_load(save):
    marked, parameter = own(3), torch.nn.Parameter(own(4))
    marked.note = parameter.note = "kept by torch"
    state = {"plain": torch.nn.Parameter(own(2, 2)), "marked": marked, "parameter": parameter}
    assert_same(weightlift.load(save(state)), {name: value.detach() for name, value in state.items()})


@pytest.mark.parametrize("protocol", [2, 4])
def test_values_that_are_not_tensors_are_skipped(save, protocol):
    others = [None, True, 2**70, -(2**40), 1.5, "é", b"\xff", bytearray(b"x"), {1}, 2j, [], {"a": (1, [2])}]
    others += [torch.Size([2]), torch.bfloat16, torch.device("cpu"), torch.strided]
    state = {f"other{at}": value for at, value in enumerate(others)} | {"w": own(2)}
    assert_same(weightlift.load(save(state, pickle_protocol=protocol)), {"w": state["w"]})


@pytest.mark.parametrize("keys", [["state_dict"], ["model"], ["module"], ["model_state_dict"], ["module", "model"]])
def test_a_wrapper_is_looked_inside(save, keys):
    state = wrapped = {"w": own(2)}
    for key in keys:
        wrapped = {"epoch": 3, "model": "resnet", "optimizer": {"state": {0: {"step": torch.ones(1)}}}, key: wrapped}
    assert_same(weightlift.load(save(wrapped)), state)


def test_tensors_outside_the_state_dict_are_named_in_a_warning(save):
    state = {"w": own(20)}
    path = save({"model": state | {"extra": {"scale": own(1)}}, "rng": own(3)})
    with pytest.warns(weightlift.LoadWarning, match="rng, extra") as caught:
        assert_same(weightlift.load(path), state)
    assert caught[0].message.code == "skipped_tensors"


def test_a_file_with_no_state_dict_gives_its_tensors_by_path(save):
    a, b = own(2), own(3)
    assert_same(weightlift.load(save({"ema": {"w": a}, "layers": [None, {7: b}]})), {"ema.w": a, "layers.1.7": b})
    assert_same(weightlift.load(save(a)), {"tensor": a})
    with fails("no_weights", "holds no tensors"):
        weightlift.open(save({"epoch": 3}))


def warnings_of(path):
    with pytest.warns(weightlift.LoadWarning) as caught:
        tensors = weightlift.load(path)
    return tensors, {warning.message.code: str(warning.message).rpartition(": ")[2] for warning in caught}


def test_every_other_set_of_weights_is_named_and_an_optimizer_is_not(save):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model(own(4)).sum().backward()
    optimizer.step()
    saved = {"model_ema": model.state_dict(), "opt": optimizer.state_dict(), "model": model.state_dict()}
    saved |= {"classifier": [own(1)], "callbacks": {"best": torch.tensor(0.5)}}
    tensors, said = warnings_of(save(saved))
    assert_same(tensors, model.state_dict())
    assert said == {"skipped_tensors": "model_ema, classifier"}


@pytest.mark.parametrize("small", [{"step": torch.tensor(3)}, {"mean": torch.ones(3)}, {"model": {"w": torch.ones(3)}}])
def test_the_main_weights_are_not_lost_to_a_small_tensor(save, small):
    assert torch.equal(weightlift.load(save({"net": {"w": own(100)}, **small}))["net.w"], own(100))


@pytest.mark.parametrize("key", ["optimized_model", "optimal", "scaler", "model_no_optim", "optimizer"])
def test_weights_are_not_lost_for_the_words_in_their_key(save, key):
    assert set(weightlift.load(save({key: {"w": own(100)}, "loss": torch.tensor(0.5)}))) == {f"{key}.w", "loss"}
    if key != "optimizer":
        assert warnings_of(save({"model": {"w": own(9)}, key: {"w": own(9)}}))[1] == {"skipped_tensors": key}


@pytest.mark.parametrize("size", [101, 5000])
def test_the_main_weights_are_not_lost_to_a_larger_tensor(save, size):
    saved = {"net": {"w": own(90), "b": own(10)}, "queue": own(size)}
    assert set(weightlift.load(save(saved))) == {"net.w", "net.b", "queue"}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_weights_that_are_numpy_arrays_are_not_lost_to_small_tensors(save, protocol):
    arrays, tiny = {"w": numpy.ones((10, 10), "f4")}, {"w": own(2)}
    for value in [
        {"weights": arrays, "step": torch.tensor(5)},
        {"model": arrays, "head": tiny},
        {"weights": arrays, "model": tiny},
        {"ckpt": {"weights": arrays, "head": tiny}},
    ]:
        with fails("unsafe_pickle", "numpy"):
            weightlift.open(save(value, pickle_protocol=protocol))
    for value, named in [({"model": {"w": own(200)}}, "ema"), ({"net": {"w": own(200)}}, "ckpt.ema")]:
        value |= {"ema": arrays}
        said = warnings_of(save(value if named == "ema" else {"ckpt": value}, pickle_protocol=protocol))[1]
        assert said["skipped_tensors"] == named


def test_an_object_beside_the_weights_is_skipped_at_any_depth(save):
    args, step = argparse.Namespace(), torch.ones(1)
    tensors, said = warnings_of(save({"ckpt": {"net": {"w": own(99)}, "step": step, "args": args}}))
    assert (set(tensors), said) == ({"ckpt.net.w", "ckpt.step"}, {"skipped_objects": "ckpt (argparse.Namespace)"})
    assert "ckpt.net.w" in warnings_of(save({"ckpt": {"net": {"w": own(99)}, "run": {"step": step, "args": args}}}))[0]


def test_loose_weights_are_not_lost_to_a_small_wrapper(save):
    tensors, said = warnings_of(save({"w": own(100), "module": {"scale": own(1)}}))
    assert (list(tensors), said) == (["w"], {"skipped_tensors": "module"})


class Callback(dict):
    """Has items, attributes and a parent that refers back to it."""

    def __init__(self, parent=None):
        self.parent, self["child"] = parent, None if parent is not None else Callback(self)


class Mode(enum.IntEnum):
    MIN = 1


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("key", ["model", "net"])
def test_a_trainers_objects_beside_the_weights_are_skipped_unbuilt_and_named(save, protocol, key):
    saved = {
        "args": argparse.Namespace(out=pathlib.PurePosixPath("/out"), mode=Mode.MIN, lists=defaultdict(list)),
        "numpy": [numpy.float64(1.5), numpy.random.RandomState(0).get_state()],
        "callbacks": {Callback: {"best": torch.tensor(0.5), "object": Callback()}},
    }
    if key == "net":
        saved["callbacks"] = [Callback, Callback()]
    tensors, said = warnings_of(save(saved | {key: {"w": own(2)}}, pickle_protocol=protocol))
    assert_same(tensors, {"w" if key == "model" else "net.w": own(2)})
    assert list(said) == ["skipped_objects"]
    assert all(text in said["skipped_objects"] for text in ("args (argparse.Namespace)", "numpy (numpy.", "Callback"))


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("protocol", [2, 4])
def test_an_unknown_class_where_the_weights_are_is_refused_by_name(save, protocol):
    for value, name in [
        ({"w": own(2), "v": numpy.ones(3)}, "numpy"),
        ({"model": {"w": own(2), "v": own(2).as_subclass(Subclass)}}, "Subclass"),
        ({"net": {"w": own(2), "args": argparse.Namespace()}}, "argparse.Namespace"),
        ({"model": tied_model(), "step": torch.ones(1)}, "ModuleDict"),
        ({"net": tied_model(), "head": {"w": own(1)}}, "ModuleDict"),
        ({"model": {"w": numpy.ones(3)}, "step": torch.ones(1)}, "numpy"),
        (tied_model(), "ModuleDict"),
    ]:
        with fails("unsafe_pickle", name):
            weightlift.open(save(value, pickle_protocol=protocol))


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("function", [os.mkdir, subprocess.call, eval, getattr, shutil.rmtree, torch.load])
def test_a_call_that_could_do_harm_is_refused_wherever_it_is(save, tmp_path, protocol, function):
    class Payload:
        def __reduce__(self):
            return function, (str(tmp_path / "ran"),)

    with fails("unsafe_pickle", function.__name__):
        weightlift.open(
            save({"model": {"w": own(2)}, "args": argparse.Namespace(a=Payload())}, pickle_protocol=protocol)
        )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.empty(3, device="meta"), "meta device"),
        (lambda: own(3, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: own(3, dtype=torch.int16).view(torch.bits16), "dtype"),
    ],
)
def test_a_tensor_that_cannot_be_loaded_is_named(save, make, words):
    with fails("unsupported", "`odd`", words):
        weightlift.open(save({"w": own(2), "odd": make()}))


def test_a_file_from_a_big_endian_machine_matches_torch(path, monkeypatch):
    base = own(4, 6)
    state = {name: own(5, dtype=getattr(torch, name)) for name in ("uint8", "bfloat16", "int64", "complex64")}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        torch.save(state | {"a": base, "tied": base, "transposed": base.T}, path)
    assert not torch.equal(raw(by_torch(path)["a"]), raw(base))
    assert_loads(path, by_torch(path), verify=True)


def repack(path, compression):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in reversed(archive.namelist())}
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.comment = b"x" * 60_000
        for name, content in records.items():
            archive.writestr(name, content)


def test_an_archive_from_another_zip_writer_loads_unless_it_is_compressed(path):
    state = {f"w{at}": own(50_001, dtype=torch.float16, seed=at) for at in range(5)}
    torch.save(state, path)
    repack(path, zipfile.ZIP_STORED)
    assert_loads(path, state, verify=True)
    repack(path, zipfile.ZIP_DEFLATED)
    with fails("unsupported", "compressed"):
        weightlift.open(path)


@partly_hashed
@pytest.mark.parametrize(
    "setting", [{"save.storage_alignment": n} for n in (8, 4096)] + [{"save.compute_crc32": False}]
)
def test_the_writers_settings_change_nothing(path, setting):
    with torch.utils.serialization.config.patch(setting):
        torch.save(tied_model().state_dict(), path)
    assert_loads(path, by_torch(path), verify=True)


class Sparse:
    """A file that leaves a hole for the inside of each large write."""

    def __init__(self, file):
        self.file, self.flush = file, file.flush

    def write(self, data):
        data = memoryview(data)
        if len(data) < 1 << 20:
            return self.file.write(data)
        self.file.write(data[:4096])
        self.file.seek(len(data) - 8192, os.SEEK_CUR)
        self.file.write(data[-4096:])
        return len(data)


@partly_hashed
def test_a_zip_above_4_gib_matches_torch(path):
    large = torch.from_numpy(numpy.zeros((1 << 32) + 1000, numpy.uint8))
    large[:100], large[-100:] = noise(100, dtype=torch.uint8), noise(100, dtype=torch.uint8, seed=1)
    state = {"before": own(5), "large": large, "start": large[:200], "end": large[-200:], "empty": own(0)}
    state |= {"after": own(7, dtype=torch.bfloat16), "last": own(9)}
    try:
        with path.open("wb") as file:
            torch.save(state, Sparse(file))
        expected = torch.load(path, mmap=True)
        assert torch.equal(expected["end"], large[-200:])
        with weightlift.open(path) as checkpoint:
            assert checkpoint.tensors["large"].shape == tuple(expected.pop("large").shape)
            assert_same(checkpoint.load(select=list(expected), verify=True), expected)
    finally:
        path.unlink()


@pytest.mark.parametrize(("tensors", "most"), [(300, 2), (6000, 4)])
def test_opening_over_a_network_takes_a_few_requests(save, files, tensors, most):
    block = own(256)
    path = save({f"layers.{at}.weight": block.clone() for at in range(tensors)})
    with weightlift.open(f"{files.url}/{path.name}") as checkpoint:
        assert len([request for request in files.log if request.range and len(request.range) > 1]) <= most
        assert_same(checkpoint.load(), dict.fromkeys(checkpoint.tensors, block))
        assert len(checkpoint.tensors) == tensors


def test_verify_finds_a_flipped_bit(path):
    state = {"a": own(100), "b": own(10, 10, seed=1).T}
    torch.save(state, path)
    flip(path, path.read_bytes().index(raw(state["b"].T).numpy().tobytes()) + 399)
    assert_same(weightlift.load(path, select="a", verify=True), {"a": state["a"]})
    for options in ({"verify": True}, {}, {"dtype": "float16"}):
        with fails("corrupt", path.name, "`b`", "CRC-32"):
            weightlift.load(path, **options)
    weightlift.load(path, verify=False)


def test_a_damaged_pickle_is_found_without_verify(path):
    torch.save({"weight": own(3)}, path)
    replace(path, b"weight", b"height")
    with fails("corrupt", "data.pkl"):
        weightlift.open(path)


def test_a_view_that_leaves_its_storage_is_corrupt(path):
    torch.save({"w": own(200)[123:]}, path, _use_new_zipfile_serialization=False)
    replace(path, b"K\x7bK\x4d", b"K\x7cK\x4d")
    with fails("corrupt", "`w` needs 804 bytes", "800"):
        weightlift.open(path)


def test_bytes_after_the_older_layout_are_allowed_once_its_counts_agree(path):
    state = {"w": own(77)}
    torch.save(state, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes() + b"more")
    assert_same(weightlift.load(path), state)
    replace(path, (77).to_bytes(8, "little"), (78).to_bytes(8, "little"))
    with fails("corrupt", "size"):
        weightlift.open(path)


@pytest.mark.parametrize("share", [0.01, 0.5, 0.999])
def test_a_file_that_was_cut_short_is_truncated(save, share):
    path = save(tied_model().state_dict())
    os.truncate(path, int(path.stat().st_size * share))
    with fails("truncated", path.name):
        weightlift.open(path)


def test_other_pickles_and_archives_are_named(path):
    path.write_bytes(pickle.dumps({"a": 1}))
    with fails("not_a_checkpoint", "a pickle"):
        weightlift.open(path)
    with path.open("wb") as file:
        numpy.savez(file, a=numpy.ones(2))
    with fails("not_a_checkpoint", "data.pkl"):
        weightlift.open(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", b"")
        archive.writestr("model/constants.pkl", b"")
    with fails("unsupported", "TorchScript"):
        weightlift.open(path)
