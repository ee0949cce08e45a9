"""Files that tensorizer wrote, against its own reader."""

import os
import struct

import pytest
import torch
from formats import assert_loads, flip, replace, tied_model
from servers import need_sodium
from support import assert_same, fails, noise, raw
from tensorizer import DecryptionParams, EncryptionParams, TensorDeserializer, TensorSerializer, _crypt

import weightlift

KEY = bytes(range(32))
DTYPES = """uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64 complex128
float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tensors"


def save(path, state, encryption=None):
    writer = TensorSerializer(path, encryption=encryption)
    (writer.write_module if isinstance(state, torch.nn.Module) else writer.write_state_dict)(state)
    writer.close()
    return path


def by_tensorizer(path, **options):
    with TensorDeserializer(path, device="cpu", verify_hash=True, **options) as reader:
        return {name: tensor.detach() for name, tensor in reader.items()}


def version(path):
    return path.read_bytes()[5]


def cheaply(passphrase):
    return EncryptionParams.from_string(passphrase, opslimit=2, memlimit=65536, salt=b"sixteen byte sal")


def test_version_1_matches_tensorizer(path):
    save(path, {"a": noise(3, 5), "scalar": torch.tensor(7), "flags": torch.tensor([True, False]), "é": noise(2)})
    assert version(path) == 1
    assert_loads(path, by_tensorizer(path), verify=True)


def test_every_dtype_matches_tensorizer(path):
    save(path, {name: noise(3, 5, dtype=getattr(torch, name)) for name in DTYPES.split()})
    assert version(path) == 2
    assert_loads(path, by_tensorizer(path), verify=True)


@pytest.mark.parametrize("verify", [False, True])
def test_a_module_matches_tensorizer(path, verify):
    for state in (tied_model(), tied_model().state_dict()):
        assert_loads(save(path, state), by_tensorizer(path), verify=verify)


@pytest.mark.parametrize("verify", [False, True])
def test_a_meta_tensor_is_zeros(path, verify):
    save(path, {"a": noise(9), "meta": torch.empty(40, 30, device="meta"), "b": noise(3)})
    assert version(path) == 4
    assert_loads(path, by_tensorizer(path), verify=verify)


def test_zeros_in_a_stream_do_not_show_recycled_pages(path):
    ones, meta = torch.ones(1 << 20), torch.empty(1 << 20, device="meta")
    save(path, {f"t{at}": meta if at % 3 == 2 else ones for at in range(9)})
    found = [bool(tensor.any()) for _, tensor in weightlift.stream(path, memory_limit="16MiB")]
    assert found == [True, True, False] * 3


def test_version_5_has_long_dimensions(path):
    state = {"a": noise(3), "long": torch.empty(1 << 33, dtype=torch.uint8, device="meta"), "b": noise(2, 2)}
    assert version(save(path, state)) == 5
    with weightlift.open(path) as checkpoint:
        assert checkpoint.tensors["long"].shape == (1 << 33,)
        expected = by_tensorizer(path, filter_func=lambda name: name != "long")
        assert_same(checkpoint.load(select=["a", "b"], verify=True), expected)


def test_nested_names_are_joined_with_dots(path):
    a, b = noise(2), noise(3)
    assert_loads(save(path, {"layers": [{"w": a}, {"w": b}]}), {"layers.0.w": a, "layers.1.w": b}, verify=True)


def test_opening_over_a_network_takes_one_read(path, files):
    state = {f"layers.{at}.weight": noise(1000, seed=at) for at in range(200)}
    with weightlift.open(f"{files.url}/{save(path, state).name}") as checkpoint:
        assert len([request for request in files.log if request.range and len(request.range) > 1]) == 1
        files.reset()
        assert_same(checkpoint.load(verify=True), state)
        assert [request.path for request in files.log] == ["/SHA256SUMS", f"/{path.name}"]


def test_verify_finds_a_flipped_bit_however_the_file_is_read(path):
    state = {"a": noise(5), "b": noise(2_200_000, seed=1)}
    assert_same(weightlift.load(save(path, state), verify=True), state)
    flip(path, -9)
    assert not torch.equal(raw(weightlift.load(path, verify=False)["b"]), raw(state["b"]))
    with fails("corrupt", path.name, "`b`", "CRC-32"):
        weightlift.load(path)
    stream = weightlift.stream(path, verify=True, memory_limit=1000)
    assert next(stream)[0] == "a"
    for read in (lambda: next(stream), lambda: weightlift.load_into(state, path, verify=True)):
        with fails("corrupt", path.name, "`b`", "SHA-256"):
            read()


def test_verify_covers_the_crc_and_the_index(path):
    flip(save(path, {"w": noise(4)}), path.read_bytes().index(b"\x02\x00\x04") + 3)
    with fails("corrupt", "`w`", "CRC-32"):
        weightlift.load(path, verify=True)
    replace(save(path, {"w": noise(4)}), b"<f4", b"<i4")
    with fails("corrupt", "`w`", "disagrees with the index"):
        weightlift.load(path, verify=True)


@pytest.mark.parametrize("verify", [False, True])
def test_a_key_opens_an_encrypted_file(path, verify):
    need_sodium()
    save(path, tied_model().state_dict(), EncryptionParams(KEY))
    assert version(path) == 3
    expected = by_tensorizer(path, encryption=DecryptionParams.from_key(KEY))
    assert_loads(path, expected, decryption_key=KEY, verify=verify)


def test_each_chunk_is_decrypted_with_its_own_nonce(path, monkeypatch):
    need_sodium()
    # Counting up from this nonce carries into its next bytes.
    monkeypatch.setattr(_crypt.ChunkedEncryption, "random_nonce", lambda: b"\xfe\xff" + bytes(22))
    state = {"large": noise((8 << 20) + 5, dtype=torch.uint8)}
    assert_same(weightlift.load(save(path, state, EncryptionParams(KEY)), decryption_key=KEY, verify=True), state)


def test_a_passphrase_opens_an_encrypted_file(path, monkeypatch):
    need_sodium()
    encryption = cheaply("sésame")
    save(path, {"a": noise(70), "meta": torch.empty(3, device="meta"), "b": noise(2, 3)}, encryption)
    expected = by_tensorizer(path, encryption=DecryptionParams.from_string("sésame"))
    assert_loads(path, expected, passphrase="sésame", verify=True)
    assert_same(weightlift.load(path, decryption_key=encryption.key), expected)
    monkeypatch.setenv("WEIGHTLIFT_PASSPHRASE", "sésame")
    assert_same(weightlift.load(path), expected)


def test_a_missing_or_wrong_secret_is_named_and_never_shown(path):
    need_sodium()
    save(path, {"w": noise(4)}, cheaply("right"))
    assert weightlift.open(path).tensors["w"].shape == (4,)
    with fails("access_denied", path.name, "is encrypted", "passphrase"):
        weightlift.load(path)
    with fails("access_denied", "cannot be decrypted") as caught:
        weightlift.load(path, passphrase="hunter2")
    assert "hunter2" not in str(caught.value)
    with fails("invalid_argument", "32 bytes", "has 64"):
        weightlift.load(path, decryption_key=KEY.hex().encode())
    with fails("access_denied", "not a passphrase"):
        weightlift.load(save(path, {"w": noise(4)}, EncryptionParams(KEY)), passphrase="right")


def test_changed_ciphertext_fails_without_verify(path):
    need_sodium()
    flip(save(path, {"w": noise(4)}, EncryptionParams(KEY)), -9)
    with fails("access_denied", "`w`", "damaged"):
        weightlift.load(path, decryption_key=KEY)


@pytest.mark.parametrize("cost", [(1, 3 << 30), (1 << 30, 65536), (1 << 63, 1 << 20)])
def test_a_key_that_costs_too_much_is_not_derived(path, cost):
    need_sodium()
    replace(save(path, {"w": noise(4)}, cheaply("x")), struct.pack("<QQ", 2, 65536), struct.pack("<QQ", *cost))
    with fails("too_large", path.name, "deriving"):
        weightlift.load(path, passphrase="x")


@pytest.mark.parametrize("size", [40, 1000, 262_500])
def test_a_file_that_was_cut_short_is_truncated(path, size):
    os.truncate(save(path, {"w": noise(1000)}), size)
    with fails("truncated", path.name):
        weightlift.open(path)


def test_a_later_version_is_unsupported(path):
    replace(save(path, {"w": noise(1)}), b"|TZR|\x01", b"|TZR|\x06")
    with fails("unsupported", "version 6"):
        weightlift.open(path)
