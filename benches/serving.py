"""Times the model manager: from a request to the first token, the proxy, and batching."""

import contextlib
import http.client
import json
import os
import shlex
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from . import loaders, measure, store
from .engines import ROOT
from .measure import Figures

QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
WEIGHTLIFT = [sys.executable, "-m", "weightlift"]


def home(engine: str) -> Path:
    return ROOT / ".engines" / engine


def ask(port: int, path: str, body: Mapping[str, Any] | None = None) -> Any:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
        connection.request(
            "POST" if body else "GET", path, json.dumps(body) if body else None, {"Content-Type": "application/json"}
        )
        reply = connection.getresponse()
        text = reply.read()
    if reply.status != 200:
        raise ConnectionError(text.decode())
    return json.loads(text or "{}")


def first_token(port: int, model: str) -> None:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "temperature": 0}
    assert ask(port, "/v1/chat/completions", body)["choices"][0]["message"]["content"]


@contextlib.contextmanager
def listening(words: Sequence[object], environment: Mapping[str, str], probe: str = "/health") -> Iterator[int]:
    """Runs a server whose last argument is to be its port, and yields that once `probe` answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(
        [*map(str, words), str(port)], env={**os.environ, **QUIET, **environment}, **quiet
    ) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(ConnectionError):
                    ask(port, probe)
                    break
                time.sleep(0.01)
            yield port
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@dataclass(frozen=True)
class Start:
    """One way to start a model. Compile caches in `cache` are kept from run to run, and weights are not."""

    engine: str
    args: Sequence[str]
    source: str
    cache: Path

    def _forget_weights(self) -> None:
        for folder in (*self.cache.glob("*/files"), *self.cache.glob("*/models"), self.cache / "download"):
            shutil.rmtree(folder, ignore_errors=True)
        self.cache.mkdir(exist_ok=True)

    def download_then_start(self, url: str) -> Figures:
        self._forget_weights()
        os.environ.update(store.client_environment(url))
        (folder := self.cache / "download").mkdir()
        kept = {"VLLM_CACHE_ROOT": self.cache / "alone", "TORCHINDUCTOR_CACHE_DIR": self.cache / "alone/inductor"}
        variables = {name: str(path) for name, path in kept.items()} | {"VLLM_USE_AOT_COMPILE": "0"}
        variables["PATH"] = f"{home(self.engine)}/bin:{os.environ['PATH']}"
        words = [home(self.engine) / "bin" / self.engine, "serve", folder, *self.args, "--host", "127.0.0.1", "--port"]
        measure.warm_up(4 << 30)
        began = time.perf_counter()
        loaders.boto3_download(self.source, folder)
        with listening(words, variables) as port:
            first_token(port, str(folder))
            return {"seconds": time.perf_counter() - began}

    def _manager(self, standby: bool, url: str) -> contextlib.AbstractContextManager[int]:
        self._forget_weights()
        config = f"""
            server.cache_dir = {json.dumps(str(self.cache))}
            engines.{self.engine} = {{path = {json.dumps(str(home(self.engine)))}, standby = {json.dumps(standby)}}}
            models.m = {{source = {json.dumps(self.source)}, engine = "{self.engine}", args = {json.dumps(self.args)}}}
        """
        (path := self.cache / "weightlift.toml").write_text(config)
        variables = store.client_environment(url) if url else {}
        return listening([*WEIGHTLIFT, "serve", "--config", path, "--port"], variables)

    def with_new_manager(self, url: str) -> Figures:
        """As in a new pod, where the request waits for the standby's imports."""
        manager = self._manager(True, url)
        measure.warm_up(4 << 30)
        began = time.perf_counter()
        with manager as port:
            first_token(port, "m")
            return {"seconds": time.perf_counter() - began}

    def managed(self, standby: bool, url: str) -> Figures:
        with self._manager(standby, url) as port:
            while standby and (ask(port, "/api/models")[0]["standby"] or {}).get("state") in (None, "starting"):
                time.sleep(0.2)
            measure.warm_up(4 << 30)
            held = _standby_memory(port) if standby else {}
            began = time.perf_counter()
            first_token(port, "m")
            seconds = time.perf_counter() - began
            (start,) = ask(port, "/api/models")[0]["starts"]
        assert start["standby"] == standby
        imports = next(span["end"] - span["start"] for span in start["phases"] if span["phase"] == "imports")
        return {"seconds": seconds, "imports": imports, **held}

    def fetch(self, url: str) -> Figures:
        self._forget_weights()
        words = [*WEIGHTLIFT, "cache", "fill", self.source, "--cache-dir", str(self.cache)]
        began = time.perf_counter()
        subprocess.run(words, env=os.environ | store.client_environment(url), check=True, capture_output=True)
        return {"seconds": time.perf_counter() - began}


def _standby_memory(port: int) -> Figures:
    # The manager measures every five seconds while nothing starts.
    time.sleep(5.5)
    return {"standby": ask(port, "/api/models")[0]["standby"]["memory"]}


def round_trips(folder: Path, is_direct: bool) -> Figures:
    """The median of small requests on one connection."""
    import gguf

    writer = gguf.GGUFWriter(folder / "m.gguf", "llama")
    writer.add_tensor("weight", np.zeros(16, np.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    script = shlex.join([sys.executable, str(Path(__file__).with_name("echo.py"))])
    (engine := folder / "llama-server").write_text(f'#!/bin/sh\nexec {script} "$@"\n')
    engine.chmod(0o755)
    words = [*WEIGHTLIFT, "serve", folder / "m.gguf", "--engine", "llama.cpp", "--engine-path", engine, "--port"]
    body, times = {"model": "m", "prompt": "word " * 200}, []
    with listening(words, {"WEIGHTLIFT_CACHE_DIR": str(folder)}, "/ready") as port:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        if is_direct:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(ask(port, "/v1/completions", body))
        for _ in range(3000):
            began = time.perf_counter()
            connection.request("POST", "/v1/completions", json.dumps(body))
            connection.getresponse().read()
            times.append(time.perf_counter() - began)
    return {"latency": statistics.median(times)}


def export_to_openvino(model: Path, folder: Path) -> None:
    words = [str(home("openvino") / "bin/optimum-cli"), "export", "openvino", "--task", "text-generation-with-past"]
    subprocess.run([*words, "--model", model, folder], env=os.environ | QUIET, check=True, capture_output=True)


@contextlib.contextmanager
def ovms(model: Path) -> Iterator[int]:
    words = [home("openvino") / "bin/python", "-m", "weightlift", "ovms", "--model_name", "m", "--model_path", model]
    with listening([*words, "--rest_bind_address", "127.0.0.1", "--rest_port"], {}, "/v2/health/ready") as port:
        yield port


def eight_requests(port: int, at_once: int) -> Figures:
    def request(number: int) -> None:
        body = {
            "model": "m",
            "prompt": f"Story number {number}:",
            "max_tokens": 48,
            "ignore_eos": True,
            "temperature": 0,
        }
        assert ask(port, "/v3/completions", body)["usage"]["completion_tokens"] == 48

    began = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(request, range(8)))
    return {"seconds": time.perf_counter() - began}
