"""The private folders that hold a model's small files for an engine."""

import os
import stat
import tempfile

import pytest
from big import flip
from support import command, python

import weightlift
from weightlift._folder import PrivateFolder, small_files_in_cache


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path


def test_it_is_private_and_lasts_as_long_as_anyone_holds_it(temporary):
    first, second, other = PrivateFolder("a"), PrivateFolder("a"), PrivateFolder("b")
    assert first.path == second.path != other.path
    assert stat.S_IMODE(first.path.parent.stat().st_mode) == 0o700
    (first.path / "config.json").touch()
    del first, other
    assert (second.path / "config.json").exists()
    del second
    assert list(temporary.iterdir()) == []


def test_what_a_killed_process_left_is_removed_by_the_next():
    left = python(
        "import os, weightlift._folder as f; held = f.PrivateFolder('a'); print(held.path, flush=True); os._exit(0)"
    )
    assert os.path.isdir(left.strip())
    PrivateFolder("b")
    assert not os.path.exists(left.strip())


def test_a_parent_that_others_can_write_to_is_not_used(temporary):
    (planted := temporary / f"weightlift-{os.geteuid()}").mkdir()
    planted.chmod(0o777)
    assert planted not in PrivateFolder("a").path.parents


def small_files(source, cache):
    with weightlift.open(source, cache_dir=cache) as checkpoint:
        return small_files_in_cache(checkpoint)


def test_with_a_cache_the_folder_is_there_and_is_kept_while_it_is_held(big, tmp_path):
    folder = small_files(big.url, cache := tmp_path / "cache")
    path = folder.path
    command("cache", "prune", "--all", "--cache-dir", cache, check=True)
    assert path.is_relative_to(cache) and (path / "config.json").read_text() == "{}"
    del folder
    command("cache", "prune", big.url, "--cache-dir", cache, check=True)
    assert not path.exists()


def test_a_damaged_small_file_in_the_cache_is_mended_at_the_same_path(big, tmp_path):
    path = small_files(big.url, tmp_path / "cache").path
    flip(path / "config.json", 0)
    assert small_files(big.url, tmp_path / "cache").path == path and (path / "config.json").read_text() == "{}"


@pytest.mark.filterwarnings("ignore:cannot use the cache")
def test_there_is_no_folder_in_the_cache_for_weights_that_it_does_not_keep(big, tmp_path):
    (tmp_path / "file").touch()
    for source, cache in ((big.url, ""), (big.folder, tmp_path / "cache"), (big.url, tmp_path / "file")):
        assert small_files(source, cache) is None
