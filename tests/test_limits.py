"""Files past a stated limit, and files whose numbers ask for far more than they hold."""

import json
import os
import resource
import struct
import zipfile

import pytest
import torch
from support import assert_same, command, fails, noise, pack
from tensorizer import TensorSerializer

import weightlift

HEADER_BYTES, TENSORS, DIMENSIONS, NESTING, VALUES, STEPS = 512 << 20, 10_000_000, 64, 64, 16_000_000, 20_000_000


@pytest.fixture
def write(tmp_path):
    def write(name, content, size=None):
        """With a `size`, a hole follows the content."""
        path = tmp_path / name
        path.write_bytes(content)
        if size:
            os.truncate(path, size)
        return path

    return write


@pytest.fixture
def archive(tmp_path):
    def archive(pickle):
        path = tmp_path / "model.pt"
        with zipfile.ZipFile(path, "w") as file:
            file.writestr("model/data.pkl", b"\x80\x02" + pickle + b".")
            file.writestr("model/data/0", bytes(4))
        return path

    return archive


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value


def pickled_tensor(dimensions=1):
    storage = b"(" + text(b"storage") + b"ctorch\nFloatStorage\n" + text(b"0") + text(b"cpu") + b"K\x01tQ"
    ones = b"(" + b"K\x01" * dimensions + b"t"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\x00" + ones + ones + b"\x89NtR"


def gguf(rest=b"", tensors=0, fields=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, fields) + rest


def gguf_field(kind, value):
    return gguf(struct.pack("<Q1sI", 1, b"k", kind) + value, fields=1)


def tensorize(path, state):
    writer = TensorSerializer(path)
    writer.write_state_dict(state)
    writer.close()
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.safetensors", struct.pack("<Q", HEADER_BYTES + 1) + b"{"),
        ("m.gguf", gguf_field(8, struct.pack("<Q", HEADER_BYTES))),
        ("m.pt", b"\x80\x02X" + struct.pack("<I", HEADER_BYTES)),
    ],
    ids=["safetensors", "gguf", "pytorch"],
)
def test_a_header_past_the_limit_is_refused_and_one_past_the_file_is_truncated(write, name, content):
    with fails("too_large", name, "512.0 MiB"):
        weightlift.open(write(name, content, size=1 << 30))
    smaller = content.replace(b"\0\0\x20", b"\0\0\x10")
    with fails("truncated", name):
        weightlift.open(write(name, smaller, size=1 << 20))


def test_too_many_tensors_are_refused_from_their_count(write):
    for path in (
        write("m.gguf", gguf(tensors=TENSORS + 1)),
        write("m.tensors", b"|TZR|\x01" + bytes(51) + struct.pack("<QQ", TENSORS + 1, 0)),
    ):
        with fails("too_large", "number of tensors"):
            weightlift.open(path)
    with fails("truncated"):
        weightlift.open(write("m.gguf", gguf(tensors=TENSORS)))


def test_too_many_values_are_refused_from_their_count(write):
    for content in (gguf(fields=VALUES + 1), gguf_field(9, struct.pack("<IQ", 0, 1 << 63))):
        with fails("too_large", "values in metadata"):
            weightlift.open(write("m.gguf", content))


@pytest.mark.parametrize("kind", ["safetensors", "gguf", "pytorch", "tensorizer"])
def test_dimensions_load_up_to_the_limit_and_no_further(write, archive, kind):
    def save(count):
        if kind == "safetensors":
            header = {"w": {"dtype": "F32", "shape": [1] * count, "data_offsets": [0, 4]}}
            return write("m.safetensors", pack(header, bytes(4)))
        if kind == "gguf":
            return write("m.gguf", gguf(struct.pack(f"<Q1sI{count}QIQ", 1, b"w", count, *[1] * count, 0, 0), 1), 1024)
        if kind == "pytorch":
            return archive(b"}" + text(b"w") + pickled_tensor(count) + b"s")
        entry = struct.pack(f"<H1sBB3sB{count}IQQQ", 1, b"w", 2, 3, b"<f4", count, *[1] * count, 600, 1000, 4)
        return write("m.tensors", b"|TZR|\x01" + bytes(51) + struct.pack("<QQ", 1, 500) + entry, 1004)

    assert weightlift.load(save(DIMENSIONS), verify=False)["w"].shape == (1,) * DIMENSIONS
    with fails("too_large", "dimensions of `w`"):
        weightlift.open(save(DIMENSIONS + 1))


@pytest.mark.parametrize("kind", ["json", "gguf", "marks", "tuples"])
def test_deep_nesting_is_refused(write, archive, kind):
    def save(depth):
        if kind == "json":
            return write("m.safetensors", pack(b'{"__metadata__":{"k":' + b"[" * depth + b"]" * depth + b"}}"))
        if kind == "gguf":
            return write("m.gguf", gguf_field(9, struct.pack("<IQ", 9, 1) * (depth - 1) + bytes(12)))
        value = b"(" * depth + b"t" * depth if kind == "marks" else b"N" + b"\x85" * depth
        return archive(b"}" + text(b"w") + pickled_tensor() + b"s" + text(b"deep") + value + b"s")

    weightlift.open(save(NESTING - 1))
    for depth in (NESTING + 1, 100_000):
        with fails("too_large", "nesting"):
            weightlift.open(save(depth))


def test_a_pickle_that_contains_itself_is_refused(archive):
    with fails("too_large", "nesting"):
        weightlift.open(archive(b"}q\x00" + text(b"model") + b"h\x00s"))


def test_a_pickle_of_too_many_steps_is_refused(archive):
    with fails("too_large", "steps"):
        weightlift.open(archive(b"\x80\x02" * STEPS + b"}"))


def test_a_small_pickle_cannot_unfold_without_bound(archive):
    doubled = b"2\x86"
    with fails("too_large", "steps"):
        weightlift.open(archive(b"N" + doubled * 60))
    with fails("too_large", "header's size"):
        weightlift.open(archive(b"}" + text(b"k" * (1 << 20)) + pickled_tensor() + doubled * 40 + b"s"))
    with fails("corrupt", "out of turn"):
        weightlift.open(archive(b"}r\xff\xff\xff\xff"))


def test_a_small_file_with_a_vast_tensor_opens_but_does_not_load(tmp_path):
    small = {"small": noise(3)}
    torch.save(small | {"vast": torch.ones(1).expand(1 << 28, 1 << 28)}, tmp_path / "m.pt")
    tensorize(tmp_path / "m.tensors", small | {"vast": torch.empty(1 << 28, 1 << 28, device="meta")})
    for name in ("m.pt", "m.tensors"):
        with weightlift.open(tmp_path / name) as checkpoint:
            assert checkpoint.tensors["vast"].nbytes == 1 << 58
            assert_same(checkpoint.load(select="small"), small)
            with fails("out_of_memory"):
                checkpoint.load()
            with fails("out_of_memory"):
                list(checkpoint.stream())


def test_staging_counts_against_the_memory_limit(tmp_path):
    storage = noise(1024, 256)
    torch.save({f"column{at}": storage.clone()[:, 0] for at in range(40)}, tmp_path / "m.pt")
    with weightlift.open(tmp_path / "m.pt") as checkpoint:
        headers = checkpoint.report.bytes_read
        for handed_out, _ in enumerate(checkpoint.stream(memory_limit="4MiB"), 1):
            assert checkpoint.report.bytes_read - headers <= (handed_out + 4) << 20
        assert handed_out == 40


def test_names_put_no_control_codes_on_a_terminal(tmp_path, write, archive):
    name = "a\x1b[2J\r\x07\x9b\u202eb"
    codes, raw = set(name) - set("ab[2J"), name.encode()
    torch.save({name: noise(1)}, tmp_path / "m.bin")
    field = struct.pack("<Q", len(raw)) + raw
    for path, status in (
        (tmp_path / "m.bin", 0),
        (write("m.gguf", gguf(field + struct.pack("<I", 8) + field, fields=1)), 0),
        (archive(b"c" + raw + b"\n" + raw + b"\n"), 1),
    ):
        result = command("inspect", path)
        output = result.stdout + result.stderr
        assert (result.returncode, codes & set(output)) == (status, set())
        assert r"a\u{1b}[2J\r" in output
    assert json.dumps(name)[:10] in command("inspect", "--json", tmp_path / "m.bin").stdout
    assert list(weightlift.load(tmp_path / "m.bin")) == [name]


def under_limit(mebibytes, *words):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20, mebibytes << 20))

    return command(*words, preexec_fn=limit)


def test_a_long_header_of_garbage_is_refused_at_its_first_bytes(write):
    path = write("m.safetensors", struct.pack("<Q", 500 << 20) + b"{", 700 << 20)
    assert "error[corrupt]" in under_limit(600, "load", path).stderr


@pytest.mark.parametrize("kind", ["tensors", "metadata", "one text", "gguf", "pickle", "index"])
def test_a_header_that_memory_cannot_hold_is_an_error(write, archive, kind):
    names = range(1_000_000)
    if kind == "tensors":
        entries = (b'"%d":{"dtype":"U8","shape":[1],"data_offsets":[%d,%d]}' % (n, n, n + 1) for n in names)
        path = write("m.safetensors", pack(b"{" + b",".join(entries) + b"}", bytes(len(names))))
    elif kind == "metadata":
        path = write("m.safetensors", pack(b'{"__metadata__":{"k":[' + b'"a",' * 15_000_000 + b"0]}}"))
    elif kind == "one text":
        path = write("m.safetensors", pack(b'{"__metadata__":{"k":"' + b"a" * (200 << 20) + b'"}}'))
    elif kind == "gguf":
        path = write("m.gguf", gguf_field(9, struct.pack("<IQ", 0, 15_000_000)), 16_000_000)
    elif kind == "pickle":
        path = archive(b"]" * 15_000_000)
    else:
        path = write(
            "model.safetensors.index.json", json.dumps({"weight_map": dict.fromkeys(range(3_000_000), "m")}).encode()
        )
    done = under_limit(700, "load", path)
    assert done.returncode == 1 and "error[out_of_memory]" in done.stderr and "ulimit -v" in done.stderr, done.stderr
