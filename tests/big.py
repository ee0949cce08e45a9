"""A model of several cache blocks behind a server, and processes that load it without importing torch."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from servers import FileServer, point_aws_at

import weightlift

MIB = 1 << 20
BLOCK, CHUNK = 8 * MIB, 64 << 10

LOAD = """
import json, sys, warnings, weightlift, zlib
with warnings.catch_warnings(record=True) as caught:
    checkpoint = weightlift.open(sys.argv[1], framework="numpy", **json.loads(sys.argv[2]))
    sums = {name: zlib.crc32(array) for name, array in checkpoint.load().items()}
print(json.dumps([sums, [w.message.code for w in caught], checkpoint.report.hedges]))
"""


def save_big(folder, seed=0, shards=2):
    """Each file has 20 MiB, in tensors that straddle the blocks' edges."""
    folder.mkdir(parents=True, exist_ok=True)
    random, tensors, index = np.random.default_rng(seed), {}, {}
    for shard in range(shards):
        name = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        sizes = (7 * MIB + 3, 100, 3 * MIB, 10 * MIB - 1000)
        part = {f"layers.{shard}.{n}": np.frombuffer(random.bytes(size), np.uint8) for n, size in enumerate(sizes)}
        save_file(part, folder / "new")
        (folder / "new").replace(folder / name)
        tensors, index = tensors | part, index | dict.fromkeys(part, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text("{}")
    return tensors


def assert_equal(found, expected):
    assert sorted(found) == sorted(expected)
    assert all(np.array_equal(found[name], array) for name, array in expected.items())


def write_sums(folder):
    lines = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in sorted(folder.iterdir())]
    (folder / "SHA256SUMS").write_text("".join(lines))


def flip(path, offset):
    """Damages one bit, and leaves the file's size and date as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@dataclass(frozen=True)
class CachedBlock:
    entry: Path
    start: int
    end: int

    @property
    def data(self):
        return self.entry / "data"

    @property
    def record(self):
        return self.entry / "checksums"

    @property
    def slots(self):
        """Where the record has the block's checksums."""
        return slice(self.start // CHUNK * 8, -(-self.end // CHUNK) * 8)

    def is_present(self):
        slots = self.record.read_bytes()[self.slots]
        return len(slots) == self.slots.stop - self.slots.start and np.frombuffer(slots, np.uint64).all()

    def drop(self):
        overwrite(self.record, self.slots.start, bytes(self.slots.stop - self.slots.start))


def cached_blocks(cache, least=MIB):
    """The whole blocks in a cache, by default only those that hold tensors."""
    found = []
    for record in sorted(cache.glob("weightlift-v2-*/files/*/checksums")):
        size = (record.parent / "data").stat().st_size
        found += [CachedBlock(record.parent, start, min(size, start + BLOCK)) for start in range(0, size, BLOCK)]
    return [block for block in found if block.end - block.start > least and block.is_present()]


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def du(*paths):
    # It fails if a file is removed while it counts, and still gives the total of the rest.
    assert all(map(os.path.exists, paths))
    lines = subprocess.run(["du", "-skc", *paths], capture_output=True, text=True).stdout.splitlines()
    return int(lines[-1].split()[0]) << 10


def with_mount(script, folder):
    """The start of a command that runs in a mount namespace of its own, after `script` has mounted "$0"."""
    words = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{script} && exec "$@"', folder]
    if not shutil.which("unshare") or subprocess.run([*words, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a disk")
    return words


def on_small_disk(folder, size):
    folder.mkdir()
    return with_mount(f'mount -t tmpfs -o size={size} none "$0"', folder)


def is_data(request):
    """Whether it asks for more than a header."""
    return bool(request.range) and len(request.range) > MIB


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@dataclass
class Big:
    server: FileServer
    folder: Path
    tensors: dict
    url: str = "s3://bucket/model"
    hedges: int = 0

    @property
    def fetches(self):
        """The requests for data, less those that finished processes raced against their own."""
        return sum(map(is_data, self.server.log)) - self.hedges

    @property
    def sent(self):
        """The bytes sent, less a cache block for each request that was raced. On a busy machine, any may be."""
        return self.server.bytes_sent - self.hedges * 8 * MIB

    def reset(self):
        self.server.reset()
        self.hedges = 0

    @contextlib.contextmanager
    def open(self, **options):
        """Opens the model in this process, and counts its hedges."""
        with weightlift.open(self.url, framework="numpy", **options) as checkpoint:
            yield checkpoint
        self.hedges += checkpoint.report.hedges

    @property
    def size(self):
        return sum(path.stat().st_size for path in self.folder.iterdir())

    def start(self, environment=(), **options):
        arguments = [sys.executable, "-c", LOAD, self.url, json.dumps(options, default=str)]
        return subprocess.Popen(arguments, stdout=subprocess.PIPE, env=os.environ | dict(environment))

    def finish(self, process):
        """Checks the tensors of a process from `start`, and returns the codes of its warnings."""

        found, warnings, hedges = json.loads(process.communicate(timeout=100)[0])
        self.hedges += hedges
        assert found == {name: zlib.crc32(array) for name, array in self.tensors.items()}
        return warnings


@pytest.fixture
def big(files, tmp_path, monkeypatch):
    point_aws_at(monkeypatch, files.url)
    return Big(files, tmp_path / "bucket/model", save_big(tmp_path / "bucket/model"))


@pytest.fixture(scope="session")
def bad_disk(tmp_path_factory):
    """`bad_disk(delay=...)` gives the variables that make a process's disk misbehave. See bad_disk.c."""
    if sys.platform != "linux":
        pytest.skip("it preloads a library that makes Linux system calls")
    library = tmp_path_factory.mktemp("bad_disk") / "bad_disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("bad_disk.c")], check=True)
    return lambda **how: {"LD_PRELOAD": str(library), **{f"BAD_DISK_{k.upper()}": str(v) for k, v in how.items()}}
