"""The manager's part in compile caches: the early fetch, the parts of `load`, and `--compile`."""

import json
import subprocess

import pytest
from support import command, eventually

# Run by the scripted engine as it starts. Each worker is a process of its own.
WORKERS = """
from weightlift._serve import reports
def as_worker(pid, report, value):
    real, os.getpid = os.getpid, lambda: pid
    report(value)
    os.getpid = real
for pid, phase in [(1, "weights"), (2, "weights"), (1, "compile"), (1, "warm_up"), (2, "compile"), (2, "warm_up"),
                   (2, "compile"), (2, "warm_up"), (1, "done"), (2, "done")]:
    as_worker(pid, reports.phase, phase)
    time.sleep(0.02)
reports._send({"phase": "unheard of"})
as_worker(1, reports.compile_cache, "miss")
as_worker(2, reports.compile_cache, "local")
"""

PUBLISH = """
import sys
from pathlib import Path
from weightlift._compiled.entry import Entry
from weightlift._compiled.shared import Pointer, SharedEntries
from weightlift._vllm import prefetch
shared = SharedEntries.open({"shared_cache": sys.argv[1]})
entry = Entry(Path(sys.argv[2]), "a" * 32, "b" * 32)
entry.folder.mkdir(parents=True)
(entry.folder / "kernel.so").write_text("code")
shared.publish(entry, entry.files(lambda name: True), "a model")
shared.point(prefetch.hint(sys.argv[3], ["--max-model-len", "64"]), 0, Pointer(entry, {}), "a model")
"""


@pytest.fixture
def model(manager):
    manager.install("vllm", "1.0+cpu")
    return {"source": manager.safetensors(), "engine": "vllm"}


def test_load_is_divided_by_the_worker_that_is_furthest_behind(manager, model):
    manager.serve({"a": {**model, "args": ["--run", WORKERS]}})
    (start,) = manager.act("a", "load").json["starts"]
    names = [span["phase"] for span in start["phases"]]
    load, *parts, _ = start["phases"][names.index("load") :]
    assert [span["phase"] for span in parts] == ["weights", "compile", "warm_up", "compile", "warm_up"]
    assert load["start"] <= parts[0]["start"] and parts[-1]["end"] <= load["end"]
    assert start["compile_cache"] == "miss"
    compiling = sum(span["end"] - span["start"] for span in parts if span["phase"] == "compile")
    assert manager.metrics()["start_seconds", "a", "compile"] == pytest.approx(compiling)


def test_the_entry_is_fetched_while_the_engine_imports(manager, model, tmp_path):
    shared = tmp_path / "shared"
    subprocess.run([manager.python, "-c", PUBLISH, shared, tmp_path / "first", model["source"]], check=True)
    with manager.holding("import"):
        manager.serve({"a": {**model, "args": ["--max-model-len", "64"], "preload": True}}, shared_cache=shared)
        (kernel,) = eventually(lambda: list((tmp_path / "cache").rglob("kernel.so")))
        assert kernel.read_text() == "code" and not manager.events("start")
    assert kernel.is_relative_to(manager.wait_event("start")["env"]["VLLM_CACHE_ROOT"])


def test_compile_starts_each_model_in_turn_and_reports_a_failure(manager, model):
    compiles = {**model, "args": ["--run", WORKERS]}
    manager.configure({"a": compiles, "bad": {"args": ["--exit", "3"]}, "gguf": {}, "off": {"disabled": True}})
    done = command("serve", "--config", manager.config, "--compile")
    assert done.returncode == 1 and "listening" not in done.stderr
    lines = [line.partition(";")[0] for line in done.stdout.splitlines() if not line.startswith(" ")]
    assert lines[0] == "a: compiled and stored" and lines[2:] == ["gguf: nothing to store"]
    assert lines[1].startswith("bad: error[engine_failed]")
    assert manager.wait_event("start", "a")["env"]["_WEIGHTLIFT_COMPILE_AHEAD"]

    manager.configure({"a": compiles})
    (result,) = json.loads(command("serve", "--config", manager.config, "--compile", "--json", check=True).stdout)[
        "models"
    ]
    assert (result["name"], result["compile_cache"], result["error"]) == ("a", "miss", None)
