"""The error record, and what wrong calls get."""

import copy
import pickle
import warnings

import pytest
import torch
from servers import Server
from support import fails, hollow, python

import weightlift


@pytest.fixture
def path(tmp_path):
    return hollow(tmp_path / "model.safetensors", {"w": 100})


def absent(path):
    weightlift.load(path.parent / "absent")


def without_weights(path):
    weightlift.load(path.parent, format="gguf")


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])
    weightlift.load(path)


def replaced(path):
    checkpoint = weightlift.open(path)
    hollow(path, {"w": 101})
    checkpoint.load()


def too_big(path):
    try:
        weightlift.load(hollow(path, {"w": 8 << 40}))
    finally:
        path.unlink()


def unreachable(path):
    (server := Server()).fail(503)
    try:
        weightlift.load(f"{server.url}/{path.name}", timeout=0.2)
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("cause", "code", "builtin", "retryable"),
    [
        (absent, "not_found", FileNotFoundError, False),
        (without_weights, "no_weights", FileNotFoundError, False),
        (cut_short, "truncated", ValueError, False),
        (replaced, "changed", OSError, True),
        (too_big, "out_of_memory", MemoryError, False),
        (unreachable, "unavailable", ConnectionError, True),
    ],
)
def test_an_error_is_also_a_builtin_and_survives_pickling(path, cause, code, builtin, retryable):
    with fails(code) as caught:
        cause(path)
    error = caught.value
    error.rank = 3
    for same in (error, pickle.loads(pickle.dumps(error)), copy.deepcopy(error)):
        assert isinstance(same, builtin)
        assert (type(same), same.code, same.retryable, same.rank) == (type(error), code, retryable, 3)
        assert str(same) == f"{error.message}\nhint: {error.hint}"


def test_a_file_that_may_not_be_read_is_a_permission_error(path):
    path.chmod(0)
    code = """
        import os, sys, numpy, weightlift
        if os.geteuid() == 0:
            os.seteuid(65534)
        try:
            weightlift.open(sys.argv[1])
        except PermissionError as error:
            print(error.code, error)
    """
    said = python(code, path)
    assert said.startswith("access_denied")
    assert str(path) in said


def test_a_warning_has_a_code_points_at_the_caller_and_survives_pickling(tmp_path):
    hollow(tmp_path / "model.fp16.safetensors", {"w": 1})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weightlift.load(tmp_path)
        weightlift.open(tmp_path)
        weightlift.stream(tmp_path)
        weightlift.load_into({"w": torch.empty(1, dtype=torch.uint8)}, tmp_path)
    assert [warning.filename for warning in caught] == [__file__] * 4
    same = pickle.loads(pickle.dumps(caught[0].message))
    assert (type(same), same.code, str(same)) == (weightlift.LoadWarning, "variant_only", str(caught[0].message))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("concurrency", value) for value in (0, -1, 1.5, True, "8", 1 << 70)],
        *[("memory_limit", value) for value in (0, -5, "lots", "1,5GB", float("nan"), float("inf"), True, [1])],
        *[("timeout", value) for value in (0, -1, "soon", float("nan"), [1])],
        ("framework", "jax"),
        ("format", "onnx"),
        ("variant", 16),
        ("revision", "main"),
        ("subfolder", 3),
        ("extras", "no"),
        ("progress", "no"),
        ("shard", (0, 2)),
        ("storage_options", "anonymous"),
    ],
)
def test_a_bad_option_is_named(path, option, value):
    with fails("invalid_argument") as caught:
        weightlift.load(path.parent, **{option: value})
    assert option in caught.value.message.replace(str(path.parent), "")


@pytest.mark.parametrize("shard", [(2, 2), (-1, 2), (0, 0), ("0", 2)])
def test_a_rank_must_lie_within_its_world(path, shard):
    with fails("invalid_argument"):
        weightlift.load(path, shard=weightlift.Shard(*shard))


@pytest.mark.parametrize("source", [None, 3, "", " ", "a\0b", "s3://", "hf://a b", "http://", "file://relative"])
def test_a_bad_source_is_a_wrong_call(source):
    with fails("invalid_argument"):
        weightlift.load(source)


def test_an_unknown_scheme_is_told_the_known_ones():
    with fails("unsupported", "ftp://", "s3://"):
        weightlift.load("ftp://127.0.0.1/model")


def test_an_unknown_keyword_is_a_type_error_that_suggests_the_right_one(path):
    with pytest.raises(TypeError, match="did you mean 'memory_limit'"):
        weightlift.load(path, memory_limt=1)
    with pytest.raises(TypeError, match="variant"):
        weightlift.open(path).load(variant="fp16")


@pytest.mark.filterwarnings("ignore:the source offers no hash")
@pytest.mark.parametrize(
    ("option", "bad", "good", "given"),
    [
        ("concurrency", "many", " 4 ", 4),
        ("memory_limit", "1 parsec", "1.5 gb", "1MiB"),
        ("timeout", "0", "30s", 5),
        ("progress", "maybe", "Off", False),
        ("verify", "2", "TRUE", False),
    ],
)
def test_a_variable_is_read_at_each_call_unless_its_option_is_given(path, monkeypatch, option, bad, good, given):
    variable = f"WEIGHTLIFT_{option.upper()}"
    monkeypatch.setenv(variable, bad)
    with fails("invalid_argument", variable, bad):
        weightlift.load(path)
    assert list(weightlift.load(path, **{option: given})) == ["w"]
    for value in (good, ""):
        monkeypatch.setenv(variable, value)
        assert list(weightlift.load(path)) == ["w"]


def test_a_closed_checkpoint_says_so_and_keeps_its_report(path):
    with weightlift.open(path) as checkpoint:
        checkpoint.load()
    checkpoint.close()
    assert checkpoint.report.bytes == 100
    with fails("invalid_argument", "closed"):
        checkpoint.load()


def test_importing_the_package_imports_no_framework():
    assert python("import sys, weightlift; print({'torch', 'numpy', 'ml_dtypes'} & set(sys.modules))") == "set()\n"


def test_the_stub_of_the_native_module_is_true(tmp_path):
    pytest.importorskip("mypy")
    python("import sys, mypy.stubtest; sys.exit(mypy.stubtest.main())", "weightlift._native", cwd=tmp_path)


def test_without_torch_the_error_points_to_numpy(path):
    code = """
        import sys, weightlift
        sys.modules["torch"] = None
        try:
            weightlift.load(sys.argv[1])
        except weightlift.Error as error:
            print(error.hint)
    """
    assert "framework='numpy'" in python(code, path)
