import contextlib
import json
import shlex
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from serve.managed import Manager
from serve.shell import Shell
from servers import point_aws_at, save_model
from support import eventually

HERE = Path(__file__).parent

# Stands for the command of a Python engine. Its import is noted, and its start can be made to fail after a fork.
_PYTHON_ENGINE = """
import os, signal, sys, threading, time
sys.path.append({here!r})
import scripted
IMPORTER = os.getpid()
scripted.NAME = None
scripted.note("import")
while scripted.is_held("import"):
    time.sleep(0.01)
if os.environ.get("START_A_THREAD"):
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
if os.environ.get("OPEN_A_DEVICE"):
    DEVICE = open("/dev/zero")
    sys.modules["weightlift._serve.standby"]._DEVICES += (DEVICE.name,)
if driver := os.environ.get("DRIVER"):
    driver = __import__("ctypes").CDLL(driver)
    if os.environ.get("START_THE_DRIVER"):
        driver.cuInit(0)

def main():
    if os.environ.get("CRASH_IF_FORKED") and os.getpid() != IMPORTER:
        os.kill(os.getpid(), signal.SIGBUS)
    if "--uds" not in sys.argv:
        sys.argv += ["--uds", __import__("uvicorn").Config().uds]
    scripted.main()

app = main
"""

# The parts of vLLM that its standby calls or patches.
_VLLM_MODULES = {
    "vllm/platforms.py": "class current_platform:\n    is_cpu = bool\n",
    "vllm/utils/system_utils.py": "_maybe_force_spawn = None\n",
    "vllm/model_executor/models/registry.py": "_run_in_subprocess = None\n",
}

# Replaces a worker's server with scripted.py, after the real one has parsed its arguments.
_WORKER = """
import sys
sys.path.append({here!r})
import scripted
worker = sys.modules["weightlift._serve.{name}"]
CrossEncoder = SentenceTransformer = None

def run(args):
    worker._parser().parse_args(args)
    sys.argv = ["{name}", *args]
    scripted.main()

worker.run = run
"""

# Takes the place of SGLang's server, and of all in its adapter that reaches into SGLang.
_SGLANG = """
import sys
sys.path.append({here!r})
import scripted
adapter = sys.modules["weightlift._serve.sglang"]

def run(args):
    sys.argv = ["sglang", *args]
    scripted.main()

adapter.run, adapter.preload = run, lambda: None
"""


def write_gguf(path, size=64, **numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    for key, number in numbers.items():
        writer.add_uint32(f"llama.{key.replace('__', '.')}", number)
    writer.add_tensor("token_embd.weight", np.zeros(size // 4, np.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


class Scripted(Manager):
    """A manager whose engines are all scripted.py."""

    write_gguf, write_program = staticmethod(write_gguf), staticmethod(write_program)

    def __init__(self, folder):
        super().__init__(folder)
        self.gguf = write_gguf(folder / "tiny.gguf")
        python = shlex.quote(sys.executable)
        self.llama = write_program(
            folder / "bin/llama-server", f'exec {python} -S {shlex.quote(str(HERE))}/scripted.py "$@"'
        )
        self.site = folder / "site"
        self.python = write_program(
            folder / "env/bin/python",
            f'PYTHONPATH={shlex.quote(str(self.site))}${{PYTHONPATH:+:$PYTHONPATH}} exec {python} "$@"',
        )

    def install(self, engine, version="1.0"):
        """Makes vllm or transformers importable in `self.python`."""
        command = {"vllm": "entrypoints/cli/main.py", "transformers": "cli/transformers.py"}[engine]
        for name in (f"{engine}/__init__.py", f"{engine}/{command}", "fastapi/__init__.py", "uvicorn/__init__.py"):
            (self.site / name).parent.mkdir(parents=True, exist_ok=True)
            (self.site / name).write_text(_PYTHON_ENGINE.format(here=str(HERE)) if name.endswith(command) else "")
        (self.site / "uvicorn/__init__.py").write_text("class Config:\n    def __init__(self, uds): self.uds = uds\n")
        for name, text in _VLLM_MODULES.items() if engine == "vllm" else ():
            (self.site / name).parent.mkdir(parents=True, exist_ok=True)
            (self.site / name).write_text(text)
        (self.site / f"{engine}-{version}.dist-info").mkdir()

    def install_openvino(self):
        (self.site / "openvino").mkdir(parents=True, exist_ok=True)
        (self.site / "openvino/opset13.py").touch()
        (self.site / "openvino_genai.py").write_text(_WORKER.format(here=str(HERE), name="openvino"))

    def install_sglang(self):
        (self.site / "sglang/srt/entrypoints").mkdir(parents=True)
        for name in ("__init__.py", "srt/entrypoints/http_server.py"):
            (self.site / "sglang" / name).touch()
        (self.site / "sglang/launch_server.py").write_text(_SGLANG.format(here=str(HERE)))

    def install_sentence_transformers(self, version="6.0.0"):
        (self.site / f"sentence_transformers-{version}.dist-info").mkdir(parents=True)
        (self.site / "sentence_transformers.py").write_text(
            _WORKER.format(here=str(HERE), name="sentence_transformers")
        )

    def safetensors(self, name="bucket/model", **config):
        save_model(self.folder / name)
        (self.folder / name / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"], **config}))
        return self.folder / name

    def configure(self, models, engines=(), **server):
        """A model with no source is a small GGUF file."""
        homes = {"llama.cpp": {"path": self.llama}}
        installed = (name for name in ("vllm", "sglang", "transformers") if (self.site / name).exists())
        homes |= {name: {"path": self.python} for name in installed}
        if (self.site / "sentence_transformers.py").exists():
            homes["sentence-transformers"] = {"path": self.python}
        models = {name: {"source": self.gguf, **keys} for name, keys in models.items()}
        super().configure(models, homes | dict(engines), **server)

    def serve(self, models, engines=(), **server):
        self.configure(models, engines, **server)
        return self.start()

    def reload(self, models, engines=(), **server):
        self.configure(models, engines, **server)
        assert self.request("POST", "/api/reload").status == 200

    def events(self, kind, model=...):
        """The events that the scripted engines have written to their journal."""
        path = self.folder / "journal"
        events = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [event for event in events if event["event"] == kind and model in (..., event["model"])]

    def wait_event(self, kind, model=..., count=1):
        return eventually(lambda: self.events(kind, model)[count - 1 :])[0]

    @contextlib.contextmanager
    def holding(self, point):
        """While this is open, engines pause at `import`, `start`, `swap`, `token`, `reply` or `stream`."""
        (self.folder / f"hold-{point}").touch()
        try:
            yield
        finally:
            (self.folder / f"hold-{point}").unlink()


@pytest.fixture
def manager(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPT", str(tmp_path))
    # The machine's own GPUs would change what is reserved.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    manager = Scripted(tmp_path)
    yield manager
    manager.stop()


@pytest.fixture
def bucket(files, monkeypatch):
    """The server behind `s3://bucket`, which holds the files in the manager's folder `bucket`."""
    point_aws_at(monkeypatch, files.url)
    return files


@pytest.fixture
def cache(manager):
    return manager.folder / "cache"


@pytest.fixture
def shell(manager):
    shell = Shell(manager)
    with shell.exits:
        yield shell
