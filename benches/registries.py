"""A real registry on loopback, and the two ways to load a model from it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .loaders import Pairs, Task, read_safetensors

PROGRAMS = ("docker-registry", "oras")


def is_installed() -> bool:
    return all(map(shutil.which, PROGRAMS))


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Runs Debian's docker-registry with its blobs in `folder`, and yields its host."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    storage = {"filesystem": {"rootdirectory": str(folder / "blobs")}}
    config = folder / "config.yml"
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": f"{host}:{port}"}}))
    quiet = subprocess.DEVNULL
    words = ["docker-registry", "serve", str(config)]
    with subprocess.Popen(words, env={"PATH": os.environ["PATH"]}, stdout=quiet, stderr=quiet) as process:
        try:
            while not _accepts(host, port):
                if process.poll() is not None:
                    raise RuntimeError("docker-registry did not start")
                time.sleep(0.05)
            yield f"{host}:{port}"
        finally:
            process.kill()


def _accepts(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def _oras(*words: str, folder: Path | str) -> None:
    subprocess.run(["oras", *words, "--plain-http"], cwd=folder, check=True, capture_output=True)


def oras_push(folder: Path, reference: str) -> None:
    _oras("push", reference, *sorted(os.listdir(folder)), folder=folder)


def weightlift_push(folder: Path, reference: str) -> None:
    subprocess.run(
        [sys.executable, "-m", "weightlift", "push", folder, f"oci://{reference}"], check=True, capture_output=True
    )


def weightlift(task: Task, reference: str, **options: Any) -> Callable[[], Pairs]:
    import weightlift

    return lambda: weightlift.load(f"oci://{reference}", **options).items()


def oras(task: Task, reference: str) -> Callable[[], Pairs]:
    """Pulls every file at once to a RAM disk, and maps it. Its processor time and peak leave out oras and that disk."""

    def run() -> Pairs:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            _oras("pull", reference, "--concurrency", "16", folder=folder)
            yield from read_safetensors(Path(folder))

    return run
