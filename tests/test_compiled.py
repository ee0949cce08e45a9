"""Entries of the compile cache, and their way through a shared cache. No engine runs here."""

import io
import json
import os
import socket
import subprocess
import venv
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from servers import point_aws_at
from support import fails

import weightlift
from weightlift import _native, _options
from weightlift._compiled import shared as shared_module
from weightlift._compiled.entry import BadArchiveError, Entry, FolderLease
from weightlift._compiled.shared import Pointer, SharedEntries
from weightlift._serve.sglang import compile_cache as sglang_cache
from weightlift._vllm import prefetch

KEY, VARIANT = "a" * 32, "b" * 32
FILES = {"inductor/ab/kernel.so": b"\x7fELF" * 1000, "graph/rank_0_0/model": b"graph"}


def everything(entry):
    return entry.files(lambda name: True)


def contents(entry):
    return {name: (entry.folder / name).read_bytes() for name in everything(entry)}


def write(entry, files):
    for name, data in files.items():
        (entry.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (entry.folder / name).write_bytes(data)


def compiled(root, files=FILES, key=KEY):
    write(entry := Entry(root, key, VARIANT), files)
    entry.record(everything(entry))
    return entry


def reject(entry):
    with closing(FolderLease(entry.folder)) as lease:
        entry.reject(lease)


def archive(members, comment=f"{KEY}-{VARIANT}"):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as file:
        file.comment = comment.encode()
        for member, data in members.items():
            file.writestr(member, data)
    return packed.getvalue()


@pytest.fixture
def shared(tmp_path):
    return SharedEntries.open({"shared_cache": tmp_path / "shared"})


@pytest.fixture
def empty(tmp_path):
    return Entry(tmp_path / "second", KEY, VARIANT)


def test_another_machine_gets_what_one_has_published(tmp_path, shared, empty):
    assert not shared.fetch(empty) and empty.is_wanted() and not empty.verify()
    first = compiled(tmp_path / "first")
    assert shared.publish(first, everything(first), "a model")
    assert shared.fetch(empty) and contents(empty) == FILES
    assert empty.verify() and empty.is_new() and not empty.is_wanted()
    empty.record(everything(empty))
    assert not empty.is_new()
    assert not shared.fetch(Entry(empty.root, KEY, "c" * 32))


def test_an_entry_is_published_once_in_a_bucket(tmp_path, minio, empty):
    minio.upload(tmp_path / "nothing", "compiled")
    shared = SharedEntries.open({"shared_cache": "s3://compiled/prefix"})
    first, other = compiled(tmp_path / "first"), compiled(tmp_path / "other", {"model": b"other"})
    assert [shared.publish(entry, everything(entry), "a model") for entry in (first, other)] == [True, False]
    assert shared.fetch(empty) and contents(empty) == FILES


def test_links_and_files_that_are_being_written_are_not_packed(tmp_path, empty):
    first = compiled(tmp_path / "first", {**FILES, "growing.so": b"half"})
    (tmp_path / "private").mkdir()
    (tmp_path / "private/token").write_text("secret")
    (first.folder / "file").symlink_to(tmp_path / "private/token")
    (first.folder / "folder").symlink_to(tmp_path / "private")
    listing = everything(first)
    (first.folder / "growing.so").write_bytes(b"half and more")
    empty.unpack(first.pack(listing))
    assert contents(empty) == FILES


@pytest.mark.parametrize("name", ["../out", "a/../../out", "{tmp}/out", "a//b", "./a", "folder/", "link/out"])
def test_an_archives_entries_do_not_leave_their_folder(tmp_path, empty, name):
    empty.folder.mkdir(parents=True)
    (empty.folder / "link").symlink_to(tmp_path)
    with pytest.raises(BadArchiveError):
        empty.unpack(archive({name.format(tmp=tmp_path): b"x"}))
    assert not list(tmp_path.rglob("out")) and not empty.verify()


def test_an_archive_makes_no_link_and_writes_through_none(tmp_path, empty):
    (tmp_path / "outside").write_text("mine")
    empty.folder.mkdir(parents=True)
    (empty.folder / "old").symlink_to(tmp_path / "outside")
    link = zipfile.ZipInfo("new")
    link.external_attr = 0o120777 << 16
    empty.unpack(archive({link: b"../outside", "old": b"theirs"}))
    assert contents(empty) == {"new": b"../outside", "old": b"theirs"}
    assert (tmp_path / "outside").read_text() == "mine"


@pytest.mark.parametrize(
    "packed",
    [b"", archive(FILES)[:-40], archive(FILES, "another"), archive(FILES).replace(b"ELF\x7f", b"ELF!", 1)],
    ids=["empty", "short", "foreign", "flipped"],
)
def test_a_damaged_or_foreign_archive_is_no_entry(empty, packed):
    with pytest.raises(BadArchiveError):
        empty.unpack(packed)
    assert not empty.verify() and empty.is_wanted()


def test_a_damaged_unit_is_replaced_by_the_next_machine_that_compiles(tmp_path, shared, empty):
    first = compiled(tmp_path / "first")
    shared.publish(first, everything(first), "a model")
    (unit,) = (tmp_path / "shared").rglob("data")
    os.truncate(unit, unit.stat().st_size - 1)
    with fails("corrupt"):
        shared.fetch(empty)
    assert shared.publish(first, everything(first), "a model") and shared.fetch(empty)


def test_a_whole_unit_that_is_no_archive_makes_way_too(tmp_path, shared, empty):
    cache = _native.SharedCache.open(_options.open_request({"shared_cache": tmp_path / "shared"}), 60)
    cache.put_unit(f"compiled/weightlift-v1/{empty.name}", "a model", b"no archive", 60)
    with pytest.raises(ValueError, match="cannot be unpacked"):
        shared.fetch(empty)
    first = compiled(tmp_path / "first")
    assert shared.publish(first, everything(first), "a model") and shared.fetch(empty)


def test_a_damaged_file_on_the_disk_is_removed_and_the_entry_wanted_again(tmp_path):
    entry = compiled(tmp_path)
    (entry.folder / "inductor/ab/kernel.so").write_bytes(b"\x7fELF" * 999 + bytes(4))
    assert not entry.verify() and entry.is_wanted()
    assert list(contents(entry)) == ["graph/rank_0_0/model"]


def test_a_rejected_entry_is_not_fetched_again(tmp_path):
    reject(entry := compiled(tmp_path))
    assert not entry.verify() and not entry.is_wanted() and not contents(entry)


def test_a_rejection_spares_a_siblings_entry_unless_the_next_start_fails_too(tmp_path):
    sibling, entry = compiled(tmp_path), Entry(tmp_path, KEY, "c" * 32)
    sibling.keep_local()
    entry.unpack(archive({"graph/other/model": b"bad"}, entry.name))
    write(entry, {"inductor/cd/half.so": b"left by a killed compiler"})
    reject(entry)
    assert sibling.verify() and sibling.is_local_only() and contents(entry) == FILES | {".local-only": b""}
    assert not (entry.folder / "graph/other").exists()
    reject(entry)
    assert not contents(entry)


def test_a_rejection_spares_what_another_start_is_writing(tmp_path):
    entry, other = compiled(tmp_path), {"inductor/cd/new.so": b"being written"}
    with closing(FolderLease(entry.folder)):
        write(entry, other)
        for _ in range(2):
            reject(entry)
            assert contents(entry) == other
    reject(entry)
    assert not contents(entry)


def test_an_environment_that_is_reached_through_a_link_is_the_same_software(tmp_path):
    venv.create(tmp_path / "real", symlinks=True)
    (site,) = (tmp_path / "real").glob("lib/*/site-packages")
    (site / "engine").mkdir()
    (site / "engine/__init__.py").touch()
    (site / "weightlift.pth").write_text(str(Path(weightlift.__file__).parents[1]))
    (tmp_path / "link").symlink_to("real")
    code = "from weightlift._compiled.machine import *; resolve_environment(); import engine"
    code += "; print(engine.__file__, software('engine'))"
    real, link = (subprocess.check_output([tmp_path / name / "bin/python", "-c", code]) for name in ("real", "link"))
    assert real == link


def test_tritons_groups_follow_their_folder(tmp_path, empty):
    group = {"child_paths": {"add.cubin": "/first/triton/HASH/add.cubin"}}
    empty.unpack(archive({"triton/HASH/__grp__add.json": json.dumps(group), "triton/HASH/add.cubin": b"code"}))
    moved = json.loads(contents(empty)["triton/HASH/__grp__add.json"])
    assert moved == {"child_paths": {"add.cubin": str(empty.folder / "triton/HASH/add.cubin")}} and empty.verify()


def test_a_silent_store_is_given_up_on(monkeypatch, empty):
    monkeypatch.setattr(shared_module, "_ANSWER_TIMEOUT", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_aws_at(monkeypatch, f"http://127.0.0.1:{silent.getsockname()[1]}")
        with fails("unavailable", "within 1 s"):
            SharedEntries.open({"shared_cache": "s3://compiled"}).fetch(empty)


@pytest.mark.parametrize(
    "text",
    [
        b"\xff",
        b"[]",
        json.dumps({"key": "../" + KEY, "variant": VARIANT, "notes": {}}).encode(),
        json.dumps({"key": KEY, "variant": VARIANT, "notes": {"../out.json": ""}}).encode(),
    ],
)
def test_a_foreign_pointer_is_refused(tmp_path, shared, text):
    cache = _native.SharedCache.open(_options.open_request({"shared_cache": tmp_path / "shared"}), 60)
    cache.put_unit("compiled/weightlift-v1/hint/0", "a pointer", text, 60)
    with pytest.raises(ValueError):
        shared.follow("hint", 0, tmp_path)


def model(folder, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"hidden_size": 64, **config}))
    return str(folder)


def test_fine_tunes_have_one_hint_under_the_manager_and_without_it(tmp_path):
    base = model(tmp_path / "base", eos_token_id=1, transformers_version="4.0")
    tuned = model(tmp_path / "tuned", eos_token_id=2, _name_or_path="base")
    managed = ["serve", base, "-tp", "2", "--max-model-len", "8", "--uds", "/a.sock", "--served-model-name", "a"]
    plain = ["serve", "s3://tuned", "--port", "1", "--max_model_len=8", "--load-format", "weightlift", "-tp", "2"]
    assert prefetch.hint(base, managed) == prefetch.hint(tuned, plain)
    assert prefetch.hint(base, managed) != prefetch.hint(base, [*managed, "--dtype", "half"])
    assert prefetch.hint(base, managed) != prefetch.hint(model(tmp_path / "wide", hidden_size=128), managed)


def test_a_prefetch_brings_every_ranks_entry_and_the_notes(tmp_path, shared, monkeypatch):
    folder = model(tmp_path / "model")
    args = ["serve", folder, "--model-loader-extra-config", json.dumps({"shared_cache": str(tmp_path / "shared")})]
    keys = [KEY, "c" * 32]
    for rank, key in enumerate(keys):
        entry = compiled(tmp_path / "first", key=key)
        shared.publish(entry, everything(entry), "a model")
        shared.point(prefetch.hint(folder, args), rank, Pointer(entry, {"llama.json": "{}"}), "a model")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "second"))
    prefetch.for_command(args)
    assert all(Entry(tmp_path / "second", key, VARIANT).verify() for key in keys)
    assert (tmp_path / "second/modelinfos/llama.json").read_text() == "{}"


def test_sglangs_kernels_reach_a_machine_with_a_fine_tune_and_its_weights_do_not(tmp_path, shared, monkeypatch):
    def start(machine, *flags, **config):
        (folder := tmp_path / machine / "model").mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps({"hidden_size": 64, "_name_or_path": machine, **config}))
        monkeypatch.setattr(
            os, "environ", {"SGLANG_CACHE_DIR": str(tmp_path / machine), "_WEIGHTLIFT_COMPILE_AHEAD": "1"}
        )
        loader = [
            "--load-format",
            "weightlift",
            "--model-loader-extra-config",
            json.dumps({"shared_cache": shared.url}),
        ]
        cache = sglang_cache.restore([*flags, *loader, "--model-path", str(folder), "--served-model-name", machine])
        return (
            cache,
            Path(os.environ["TRITON_CACHE_DIR"], "kernel.cubin"),
            Path(os.environ["SGLANG_CACHE_DIR"], "ple/table"),
        )

    cache, *files = start("first")
    for path in files:
        path.parent.mkdir()
        path.write_text("bytes")
    cache.store()
    _, kernel, weights = start("second", "--max-total-tokens", "9")
    assert kernel.read_text() == "bytes" and kernel.is_relative_to(tmp_path / "second") and not weights.exists()
    assert not start("wider", hidden_size=128)[1].exists() and not start("half", "--dtype", "half")[1].exists()
