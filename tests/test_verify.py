"""`verify=True` and `weightlift check`, against hashes of whole files."""

import json

import numpy as np
import pytest
import torch
from big import MIB, assert_equal, flip, write_sums
from support import assert_same, command, fails, noise

import weightlift

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def verify(source, **options):
    with weightlift.open(source) as checkpoint:
        tensors = checkpoint.load(framework="numpy", verify=True, **options)
    return tensors, checkpoint.report


def unraced(report, big):
    """The bytes read, less the longest request for each one that was raced. On a busy machine, any may be."""
    return report.bytes_read - report.hedges * max(big.server.asked(), default=0)


def check(source):
    return json.loads(command("check", source, "--json").stdout)


@pytest.mark.parametrize("local", [False, True])
def test_sound_files_are_verified_in_one_pass(big, local):
    write_sums(big.folder)
    tensors, report = verify(big.folder if local else big.url)
    assert_equal(tensors, big.tensors)
    assert report.verified and unraced(report, big) < 1.02 * big.size
    assert "verified 2 weight files" in command("check", big.url, check=True).stdout


@pytest.mark.parametrize("offset", [1000, 16 * MIB, 20 * MIB - 700])
def test_one_wrong_bit_is_corrupt_however_the_file_is_read(big, offset):
    write_sums(big.folder)
    flip(big.folder / SECOND, offset)
    weightlift.load(big.url, framework="numpy", verify=False)
    with fails("corrupt", SECOND, "SHA256SUMS"):
        verify(big.url)
    with fails("corrupt", SECOND):
        verify(big.url, select="layers.1.1", memory_limit="1MiB")
    with fails("corrupt", SECOND):
        weightlift.load_into({name: np.zeros_like(a) for name, a in big.tensors.items()}, big.url, verify=True)
    assert verify(big.url, select="layers.0.*")[1].verified


def test_a_stream_raises_before_the_last_tensor_of_a_bad_file(big):
    write_sums(big.folder)
    flip(big.folder / FIRST, 1000)
    seen = []
    with fails("corrupt", FIRST):
        for name, _ in weightlift.stream(big.url, framework="numpy", verify=True, memory_limit="8MiB"):
            seen.append(name)
    assert seen and "layers.0.3" not in seen


def test_a_selection_reads_its_whole_files_and_no_others(big):
    write_sums(big.folder)
    tensors, report = verify(big.url, select="layers.1.1")
    assert_equal(tensors, {"layers.1.1": big.tensors["layers.1.1"]})
    assert report.verified and 0.5 * big.size <= report.bytes_read and unraced(report, big) < 0.52 * big.size


def test_a_header_that_was_damaged_only_when_it_was_opened_is_caught(big):
    write_sums(big.folder)
    retype = lambda request, reply: setattr(reply, "body", reply.body.replace(b'"U8"', b'"I8"', 1))  # noqa: E731
    big.server.hook(retype, when=lambda request: request.path.endswith(FIRST), times=1)
    with fails("corrupt", FIRST, "header"):
        verify(big.url)


def test_tensors_that_share_bytes_are_hashed_once(tmp_path):
    base = noise(3 * MIB)
    state = {"a": base[: 2 * MIB], "b": base[MIB:], "c": base[MIB:]}
    torch.save(state, tmp_path / "pytorch_model.bin")
    write_sums(tmp_path)
    assert_same(dict(weightlift.stream(tmp_path, verify=True, memory_limit="4MiB")), state)


def test_without_a_hash_nothing_is_called_verified(big):
    with pytest.warns(weightlift.LoadWarning, match="offers no hash") as caught:
        assert not verify(big.url)[1].verified
    assert caught[0].message.code == "no_hash" and caught[0].filename == __file__
    for arguments in (["check", big.url], ["load", big.url, "--verify"]):
        done = command(*arguments, check=True)
        assert "offers no hash" in done.stdout + done.stderr and "verified" not in done.stdout + done.stderr
    assert not check(big.url)["verified"]


def test_a_list_that_misses_a_file_verifies_only_the_rest(big):
    write_sums(big.folder)
    sums = big.folder / "SHA256SUMS"
    sums.write_text("".join(line for line in sums.read_text().splitlines(keepends=True) if SECOND not in line))
    with pytest.warns(weightlift.LoadWarning, match=SECOND):
        assert not verify(big.url)[1].verified
    assert [file["hashes"] for file in check(big.url)["files"] if file["weights"]] == [["SHA256SUMS"], []]


def test_a_load_that_was_told_not_to_or_did_not_end_is_not_verified(big, monkeypatch):
    write_sums(big.folder)
    with weightlift.open(big.url, framework="numpy") as checkpoint:
        checkpoint.load(verify=False)
        assert not checkpoint.report.verified
        monkeypatch.setenv("WEIGHTLIFT_VERIFY", "True")
        next(checkpoint.stream())
        assert not checkpoint.report.verified
        checkpoint.load()
        assert checkpoint.report.verified


def test_a_list_that_cannot_be_read_is_not_passed_over(big):
    (big.folder / "SHA256SUMS").write_text("<html>")
    with fails("corrupt", "SHA256SUMS", "<html>"):
        verify(big.url)


def test_check_names_every_bad_file(big):
    write_sums(big.folder)
    for name in (FIRST, SECOND):
        flip(big.folder / name, 9 * MIB)
    (big.folder / "config.json").write_text("{ }")
    error = check(big.url)["error"]
    assert error["code"] == "corrupt" and all(name in error["message"] for name in (FIRST, SECOND, "config.json"))


def test_check_reads_the_source_and_not_the_cache(big, tmp_path, monkeypatch):
    write_sums(big.folder)
    monkeypatch.setenv("WEIGHTLIFT_CACHE_DIR", str(tmp_path / "cache"))
    verify(big.url)
    flip(big.folder / FIRST, 9 * MIB)
    assert check(big.url)["error"]["code"] == "corrupt"


def test_the_hub_vouches_for_its_files(big, hub):
    hub.commit("org/model", {path.name: path.read_bytes() for path in big.folder.iterdir()})
    assert verify("hf://org/model")[1].verified
    assert check("hf://org/model")["files"][0]["hashes"] == ["the Hub"]
    hub.cdn.hook(lambda request, reply: setattr(reply, "body", reply.body[::-1]), when=lambda r: r.range.start > MIB)
    with fails("corrupt", FIRST, "the Hub says"):
        verify("hf://org/model")


def test_check_uses_the_hashes_inside_a_file(tmp_path):
    torch.save({"a": noise(4096)}, path := tmp_path / "model.pt")
    assert check(path)["verified"]
    flip(path, 8000)
    assert check(path)["error"]["code"] == "corrupt"
