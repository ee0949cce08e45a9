"""What many tests share."""

import json
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

import pytest
import torch

import weightlift


def raw(tensor):
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def assert_same(found, expected):
    """The same names, types and shapes, and the same bits."""
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert tensor.numel() == 0 or torch.equal(raw(found[name]), raw(tensor)), name


def noise(*shape, dtype=torch.float32, seed=0):
    """Seeded random bits."""
    size = torch.Size(shape).numel() * dtype.itemsize
    bits = torch.empty(-(-size // 8), dtype=torch.int64).random_(generator=torch.Generator().manual_seed(seed))
    return bits.view(torch.uint8)[:size].view(dtype).reshape(shape)


def pack(header, data=b""):
    """A safetensors file that no library would write."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@contextmanager
def fails(code, *texts):
    with pytest.raises(weightlift.Error) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    assert caught.value.hint
    for text in texts:
        assert text in str(caught.value)


def eventually(check, patience=60):
    """Returns the first true result of `check`."""
    deadline = time.monotonic() + patience
    while not (result := check()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result


def command(*args, **options):
    """Runs the `weightlift` command."""
    return subprocess.run(
        [sys.executable, "-m", "weightlift", *map(str, args)], capture_output=True, text=True, **options
    )


def python(code, *args, **options):
    """Runs `code` in a fresh interpreter, which must succeed, and returns what it printed."""
    words = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def hollow(path, sizes):
    """Writes a safetensors file of zero bytes, by name and count, that takes little room on disk.

    Each tensor's first byte and the file's last are really written, or the file would look half-downloaded.
    """
    header, end = {}, 0
    for name, size in sizes.items():
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
        end += size
    with open(path, "wb") as file:
        start = file.write(pack(header))
        file.truncate(start + end)
        for entry in (entry for entry in header.values() if entry["shape"] != [0]):
            file.seek(start + entry["data_offsets"][0])
            file.write(b"\0")
        if end:
            file.seek(start + end - 1)
            file.write(b"\0")
    return path
