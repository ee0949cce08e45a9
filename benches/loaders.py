"""The contestants. Each does its imports, then returns a function that yields a model's names and tensors."""

import json
import mmap
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Task:
    folder: Path
    """Where the model is on disk, whether or not it is read from there."""
    origin: str
    """`hot`, `cold`, or a profile of the simulated store."""
    job: str = "load"
    """`load` keeps every tensor. `stream` copies each into a buffer that exists already, as an engine does."""
    warmth: float = 2.7
    """What is touched before the run, in each size of page, as a multiple of the model's size."""

    @property
    def is_local(self) -> bool:
        return self.origin in ("hot", "cold")

    @property
    def source(self) -> str:
        return str(self.folder) if self.is_local else f"s3://{self.folder.parent.name}/{self.folder.name}"


Pairs = Iterable[tuple[str, torch.Tensor]]
Loader = Callable[[Task], Callable[[], Pairs]]


def shards(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.safetensors")))


def weightlift(task: Task, suffix: str = "", **options: Any) -> Callable[[], Pairs]:
    import weightlift

    if task.job == "load":
        return lambda: weightlift.load(task.source + suffix, **options).items()
    return lambda: weightlift.stream(task.source + suffix, **options)


def read_safetensors(folder: Path, copy: bool = False, backend: str = "mmap") -> Iterator[tuple[str, torch.Tensor]]:
    import safetensors

    opener: Any = safetensors.safe_open
    for path in shards(folder):
        with opener(path, "pt", backend=backend) as file:
            for name in file.offset_keys():
                yield name, file.get_tensor(name).clone() if copy else file.get_tensor(name)


def safetensors(task: Task, backend: str) -> Callable[[], Pairs]:
    import safetensors.torch  # noqa: F401

    # A lazy mapping of the file is not a loaded tensor.
    return partial(read_safetensors, task.folder, backend == "mmap" and task.job == "load", backend)


def runai(task: Task) -> Callable[[], Pairs]:
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    from runai_model_streamer import SafetensorsStreamer, list_safetensors

    def run() -> Pairs:
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(sorted(list_safetensors(task.source)), owned=task.job == "load")
            yield from streamer.get_tensors()

    return run


def fastsafetensors(task: Task) -> Callable[[], Pairs]:
    from fastsafetensors import fastsafe_open

    def run() -> Pairs:
        for paths in [shards(task.folder)] if task.job == "load" else [[path] for path in shards(task.folder)]:
            with fastsafe_open(paths, nogds=True, device="cpu") as file:
                yield from ((name, file.get_tensor(name)) for name in list(file.keys()))

    return run


def tensorizer(task: Task) -> Callable[[], Pairs]:
    from tensorizer import TensorDeserializer

    def run() -> Pairs:
        path = task.source.replace("s3://", os.environ.get("AWS_ENDPOINT_URL", "") + "/") + ".tensors"
        with TensorDeserializer(path, device="cpu", num_readers=16) as file:
            yield from file.items()

    return run


def torch_load(task: Task) -> Callable[[], Pairs]:
    return lambda: torch.load(task.source + ".bin", weights_only=True).items()


def boto3_download(source: str, folder: Path) -> None:
    import boto3

    bucket, _, prefix = source.removeprefix("s3://").partition("/")
    s3 = boto3.client("s3")
    keys = [found["Key"] for found in s3.list_objects_v2(Bucket=bucket, Prefix=prefix + "/")["Contents"]]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: s3.download_file(bucket, key, str(folder / Path(key).name)), keys))


def s5cmd_copy(source: str, destination: str) -> list[str]:
    """A command that copies 16 parts of 16 MiB at once for each file, since s5cmd's defaults leave the link idle."""
    options = ["--endpoint-url", os.environ["AWS_ENDPOINT_URL"], "cp", "--concurrency=16", "--part-size=16"]
    return ["s5cmd", *options, f"{source}/*", f"{destination}/"]


def s5cmd_download(source: str, folder: Path) -> None:
    subprocess.run(s5cmd_copy(source, str(folder)), stdout=subprocess.DEVNULL, check=True)


def download(task: Task, copy: Callable[[str, Path], None] = boto3_download) -> Callable[[], Pairs]:
    """What most deployments do: copy the files to a RAM disk, then map them. Its peak leaves that disk out."""
    import boto3  # noqa: F401

    def run() -> Pairs:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            copy(task.source, Path(folder))
            yield from read_safetensors(Path(folder))

    return run


def s3torchconnector(task: Task) -> Callable[[], Pairs]:
    """It has no reader of safetensors, so it is told the layout, and reads all the files at once into buffers."""
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    layout = {path: locate(path) for path in shards(task.folder)}
    config = S3ClientConfig(throughput_target_gbps=25, force_path_style=True)
    client = S3Checkpoint(os.environ["AWS_REGION"], os.environ["AWS_ENDPOINT_URL"], config)

    def read(path: str) -> mmap.mmap:
        memory = huge_pages(os.path.getsize(path))
        client.reader(f"{task.source}/{Path(path).name}").readinto(memory)
        return memory

    def run() -> Pairs:
        with ThreadPoolExecutor(len(layout)) as pool:
            for memory, tensors in zip(pool.map(read, layout), layout.values(), strict=True):
                yield from tensors_in(memory, tensors)

    return run


def huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def tensors_in(memory: mmap.mmap, tensors: list[tuple[str, int, int]]) -> Pairs:
    for name, offset, size in tensors:
        yield name, torch.frombuffer(memory, dtype=torch.bfloat16, offset=offset, count=size // 2)


def locate(path: str) -> list[tuple[str, int, int]]:
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    ranges = ((name, *entry["data_offsets"]) for name, entry in header.items())
    return [(name, 8 + length + start, end - start) for name, start, end in ranges]


class BareReader:
    """Reads with as little work as there can be. It bears no fault."""

    def __init__(self, task: Task) -> None:
        self._task, self._state = task, threading.local()
        local = {"hot": (4 << 20, os.cpu_count()), "cold": (8 << 20, 32)}
        self.chunk, self.threads = local.get(task.origin, (8 << 20, 64))

    def read(self, path: str, offset: int, view: memoryview) -> None:
        if self._task.is_local:
            descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if self._task.origin == "cold" else 0))
            os.preadv(descriptor, [view], offset)
            return os.close(descriptor)
        if not hasattr(self._state, "socket"):
            port = int(os.environ["AWS_ENDPOINT_URL"].split(":")[2])
            self._state.socket = socket.create_connection(("127.0.0.1", port))
        key, connection = "/".join(Path(path).parts[-3:]), self._state.socket
        connection.sendall(f"GET /{key} HTTP/1.1\r\nRange: bytes={offset}-{offset + len(view) - 1}\r\n\r\n".encode())
        connection.recv(connection.recv(4096, socket.MSG_PEEK).index(b"\r\n\r\n") + 4)
        connection.recv_into(view, len(view), socket.MSG_WAITALL)


def floor(task: Task, cache_dir: Path | None = None) -> Callable[[], Pairs]:
    """Not a loader: bare reads into huge pages, and on to `cache_dir`. It knows the layout."""
    layout = {path: locate(path) for path in shards(task.folder)}
    reader = BareReader(task)
    chunk = reader.chunk

    def read(path: str, offset: int, view: memoryview) -> None:
        reader.read(path, offset, view)
        if cache_dir:
            (cache_dir / f"{Path(path).name}-{offset}").write_bytes(view)

    def run() -> Pairs:
        files, reads = {}, []
        for path in layout:
            size = os.path.getsize(path)
            memory = files[path] = huge_pages(size + -size % chunk)
            view = memoryview(memory)[: None if task.is_local else size]
            reads += [(path, offset, view[offset : offset + chunk]) for offset in range(0, size, chunk)]
        with ThreadPoolExecutor(reader.threads) as pool:
            list(pool.map(lambda arguments: read(*arguments), reads))
        for path, tensors in layout.items():
            yield from tensors_in(files[path], tensors)

    return run


LOCAL: dict[str, Loader] = {
    "weightlift": weightlift,
    "floor": floor,
    "Run:ai": runai,
    "tensorizer": tensorizer,
    "fastsafetensors": fastsafetensors,
    "safetensors, mmap": partial(safetensors, backend="mmap"),
    "safetensors, pread": partial(safetensors, backend="pread"),
}
REMOTE: dict[str, Loader] = {
    **{name: LOCAL[name] for name in ("weightlift", "floor", "Run:ai", "tensorizer")},
    "download, then load": download,
}
S3_CLIENTS: dict[str, Loader] = {
    "s3torchconnector": s3torchconnector,
    "s5cmd, then load": partial(download, copy=s5cmd_download),
}
