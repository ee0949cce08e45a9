"""The `weightlift` command."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from support import command, hollow, noise, pack

import weightlift

WEIGHTLIFT = [sys.executable, "-m", "weightlift"]


@pytest.fixture
def model(tmp_path):
    tensors = {"embed": noise(256, 4), "norm": noise(4), "head": noise(8, 4, dtype=torch.bfloat16)}
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    hollow(tmp_path / "model.fp16.safetensors", {"half": 10})
    (tmp_path / "optimizer.pt").write_bytes(b"state")
    (tmp_path / "onnx").mkdir()
    return tmp_path


def report(*args):
    done = command(*args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_load_prints_the_size_the_rate_and_where_the_time_went(model):
    done = command("load", model)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("loaded 3 tensors, 4.1 KiB, from 1 file in ")
    for text in ("GB/s", "finding files", "reading headers", "reading tensors"):
        assert text in done.stdout


def test_load_reports_its_figures_as_json(model):
    found = report("load", model)
    assert (found["files"], found["tensors"], found["bytes"], found["warnings"]) == (1, 3, 4176, [])
    assert found["seconds"] == pytest.approx(sum(found["phases"].values()))
    assert found["bytes_per_second"] == pytest.approx(4176 / found["seconds"])


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        (["--select", "n*", "--select", "head"], 80),
        (["--variant", "fp16"], 10),
        (["--memory-limit", "1KiB", "--concurrency", "1", "--timeout", "5", "--no-progress"], 4176),
    ],
)
def test_flags_reach_the_load(model, flags, size):
    assert report("load", model, *flags)["bytes"] == size


def test_an_ambiguous_folders_files_are_listed_once(tmp_path):
    for name in ("one", "two"):
        hollow(tmp_path / f"{name}.safetensors", {"w": 10})
    error = command("load", tmp_path).stderr
    assert error.startswith("error[ambiguous]") and error.count("one.safetensors") == 1


def test_inspect_shows_the_tensors_then_each_file_with_its_reason_and_the_totals(model):
    done = command("inspect", model)
    assert (done.returncode, done.stderr) == (0, "")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert lines[0] == "tensors" and lines[lines.index("files") + 1].startswith("chosen model.safetensors 4.3 KiB ")
    for line in (
        "skipped optimizer.pt 5 B trainer state",
        "skipped onnx/ a subfolder",
        'format "pt"',
        "embed F32 4.0 KiB [256, 4]",
        "BF16 1 32 64 B",
        "F32 2 1028 4.0 KiB",
        "all 3 1060 4.1 KiB",
    ):
        assert line in lines


def test_inspect_reports_as_json(model):
    found = report("inspect", model)
    chosen = {file["name"]: file["chosen"] for file in found["files"] if file["reason"]}
    assert chosen == {"model.safetensors": True, "model.fp16.safetensors": False, "optimizer.pt": False, "onnx/": False}
    head = {"name": "head", "dtype": "BF16", "shape": [8, 4], "nbytes": 64, "file": "model.safetensors"}
    assert found["tensors"][-1] == head
    assert found["dtypes"]["F32"] == {"tensors": 2, "parameters": 1028, "bytes": 4112}
    assert (found["total"]["parameters"], found["metadata"]) == (1060, {"format": "pt"})


def test_inspect_reads_only_headers(tmp_path):
    path = hollow(tmp_path / "model.safetensors", {"vast": 8 << 40})
    assert report("inspect", path)["total"]["bytes"] == 8 << 40
    path.unlink()


@pytest.mark.parametrize("verb", ["load", "inspect"])
def test_a_warning_goes_to_stderr_and_into_the_json(model, verb):
    (model / "model.safetensors").unlink()
    done = command(verb, model, "--json")
    assert done.stderr.startswith("warning[variant_only]: ")
    assert [warning["code"] for warning in json.loads(done.stdout)["warnings"]] == ["variant_only"]


@pytest.mark.parametrize("verb", ["load", "inspect"])
def test_a_failure_exits_with_1_and_the_record_that_python_gets_with_flags_in_its_hint(model, verb):
    with pytest.raises(weightlift.Error) as caught:
        weightlift.open(model, variant="int8")
    error = caught.value
    done = command(verb, model, "--variant", "int8")
    hint = "set --variant to fp16"
    assert (done.returncode, done.stdout, done.stderr) == (1, "", f"error[no_weights]: {error.message}\nhint: {hint}\n")
    done = command(verb, model, "--variant", "int8", "--json")
    record = {"code": "no_weights", "message": error.message, "hint": hint, "retryable": False}
    assert (done.returncode, json.loads(done.stdout)) == (1, {"error": record})


@pytest.mark.parametrize(
    ("args", "says"),
    [
        ([], "Usage"),
        (["lift"], "lift"),
        (["load"], "SOURCE"),
        (["load", ".", "--fast"], "--fast"),
        (["load", ".", "--memory-limit", "lots"], "--memory-limit"),
        (["load", ".", "--concurrency", "0"], "concurrency"),
        (["load", ".", "--select", "typo"], "typo"),
        (["inspect", ".", "--format", "onnx"], "safetensors"),
        (["inspect", ".", "-o", "anonymous"], "NAME=VALUE"),
    ],
)
def test_a_wrong_call_exits_with_2(model, args, says):
    done = command(*args, cwd=model)
    assert (done.returncode, done.stdout) == (2, "")
    assert says in done.stderr


def test_help_and_version_go_to_stdout():
    assert command("--version").stdout == f"weightlift {weightlift.__version__}\n"
    done = command("load", "--help")
    assert done.returncode == 0
    assert "--memory-limit" in done.stdout


def test_a_reader_that_leaves_early_causes_no_complaint(tmp_path):
    path = hollow(tmp_path / "model.safetensors", {f"tensor.{i}": 1 for i in range(10_000)})
    with subprocess.Popen([*WEIGHTLIFT, "inspect", path], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"tensors\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_output_that_cannot_be_written_is_a_failure(model):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*WEIGHTLIFT, "inspect", model], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("error[io]")


CODES = "\x1b]0;title\x07\r\x9b2J\x7f\u202e\nerror: forged"


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize("dtype", ["U8", CODES], ids=["report", "error"])
def test_names_from_files_put_no_control_codes_on_a_terminal(tmp_path, flags, dtype):
    header = {CODES: {"dtype": dtype, "shape": [1], "data_offsets": [0, 1]}, "__metadata__": {CODES: CODES}}
    (tmp_path / "model.safetensors").write_bytes(pack(header, b"x"))
    (tmp_path / f"{CODES}.safetensors").touch()
    (tmp_path / CODES).mkdir()
    done = subprocess.run([*WEIGHTLIFT, "inspect", tmp_path, *flags], capture_output=True)
    lines = (done.stdout + done.stderr).decode().split("\n")
    assert any("forged" in line for line in lines)
    assert all(line.isprintable() and not line.lstrip().startswith("error: forged") for line in lines)
    if flags and dtype == "U8":
        assert json.loads(done.stdout)["tensors"][0]["name"] == CODES
