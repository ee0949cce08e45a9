"""Ways to get a model into the simulated store, and the floor that they are held to."""

import filecmp
import mmap
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from . import measure, store
from .loaders import Task, s5cmd_copy
from .measure import Figures

PART = 8 << 20
CONNECTIONS = 64

Copier = Callable[[Task, str, Path], int]
"""Copies a task's model to a URL, given an empty folder. It returns the most memory that its programs held."""


def bare_upload(files: Mapping[str, memoryview], destination: str) -> None:
    """Not a writer: parts sent at once from memory to s3://BUCKET/PREFIX, with no hash, checksum or record."""
    state, prefix = threading.local(), destination.removeprefix("s3:/")

    def send(method: str, name: str, query: str, body: memoryview | bytes = b"") -> str:
        if not hasattr(state, "connection"):
            state.connection = HTTPConnection(urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc)
        state.connection.request(method, f"{prefix}/{name}?{query}", body)
        reply = state.connection.getresponse()
        assert reply.status == 200, reply.status
        return str(reply.read().decode())

    def begin(name: str) -> str:
        return "uploadId=" + str(re.findall("<UploadId>(.*)</UploadId>", send("POST", name, "uploads"))[0])

    def send_part(name: str, offset: int) -> None:
        send("PUT", name, f"partNumber={offset // PART + 1}&{uploads[name]}", files[name][offset : offset + PART])

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        uploads = dict(zip(files, pool.map(begin, files), strict=True))
        parts = [(name, offset) for name, data in files.items() for offset in range(0, len(data), PART)]
        list(pool.map(lambda part: send_part(*part), parts))
        list(pool.map(lambda name: send("POST", name, uploads[name]), files))


def _run(*words: str | Path) -> int:
    """Runs a program, and returns the most memory that it was seen to hold.

    The figure from `wait4` would not do, since a child starts with its parent's.
    """
    peak = 0
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            marks = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max([peak, *(1024 * int(mark) for mark in marks)])
            time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"{Path(words[0]).name} ended with status {process.returncode}")
    return peak


def push(task: Task, destination: str, scratch: Path) -> int:
    return _run(sys.executable, "-m", "weightlift", "push", task.source, destination)


def s5cmd(task: Task, destination: str, scratch: Path) -> int:
    return max(_run(*s5cmd_copy(task.source, str(scratch))), _run(*s5cmd_copy(str(scratch), destination)))


def floor(task: Task, destination: str, scratch: Path) -> int:
    """Only the upload, from the page cache."""
    files = {}
    for path in task.folder.iterdir():
        with path.open("rb") as file:
            files[path.name] = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    bare_upload(files, destination)
    return 0


COPIERS: dict[str, Copier] = {"weightlift push": push, "s5cmd, down and up": s5cmd, "floor, upload alone": floor}


def copy(copier: Copier, task: Task, scratch: Path) -> Figures:
    """Times a copy into the bucket that `scratch` is, and checks its bytes, or its sizes if the store keeps none."""
    is_kept = not store.PROFILES[task.origin].uncached
    (scratch / "disk").mkdir()
    measure.set_page_cache(task.folder.iterdir(), hot=is_kept)
    measure.warm_up(int(1.3 * measure.size_of(task.folder)) if is_kept else 2 << 30)
    began = time.perf_counter()
    peak = copier(task, f"s3://{scratch.name}/copy", scratch / "disk")
    seconds = time.perf_counter() - began
    shutil.rmtree(scratch / "disk")
    store.join(os.environ["AWS_ENDPOINT_URL"])
    for path in task.folder.glob("*.safetensors"):
        found = scratch / "copy" / path.name
        if not (filecmp.cmp(path, found, shallow=False) if is_kept else found.stat().st_size == path.stat().st_size):
            raise ValueError(f"wrong bytes in {path.name}")
    return {"seconds": seconds, "peak": peak} if peak else {"seconds": seconds}
