"""`weightlift.local_folder`."""

from pathlib import Path

import pytest
from big import flip
from safetensors.torch import load_file
from servers import point_aws_at, save_model
from support import assert_same, command, fails

import weightlift

SOURCE = "s3://bucket/model"


@pytest.fixture
def publish(files, tmp_path, monkeypatch):
    def write(seed=0):
        tensors = save_model(tmp_path / "bucket/model", shards=1, seed=seed)
        (tmp_path / "bucket/model/config.json").write_text("{}")
        return tensors

    point_aws_at(monkeypatch, files.url)
    return write


def test_the_weights_are_fetched_once_into_the_usual_cache(publish, files, isolated):
    tensors = publish()
    with weightlift.local_folder(SOURCE) as first:
        assert Path(first).is_relative_to(isolated / ".cache/weightlift")
        assert sorted(path.name for path in Path(first).iterdir()) == ["config.json", "model.safetensors"]
    files.reset()
    with weightlift.local_folder(SOURCE) as second:
        assert_same(load_file(f"{second}/model.safetensors"), tensors)
    assert first == second and files.bytes_sent < 10_000
    assert SOURCE in command("cache", "list").stdout


def test_the_folder_stays_for_as_long_as_the_block(publish, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTLIFT_CACHE_DIR", str(tmp_path / "cache"))
    old = publish()
    with (lease := weightlift.local_folder(SOURCE)) as folder:
        new = publish(seed=1)
        with weightlift.local_folder(SOURCE) as newer:
            assert_same(load_file(f"{newer}/model.safetensors"), new)
        command("cache", "prune", "--all", check=True)
        assert_same(load_file(f"{folder}/model.safetensors"), old)
    command("cache", "prune", "--all", check=True)
    assert not Path(folder).exists()
    with fails("invalid_argument", "released"), lease:
        pass


def test_damage_in_the_cache_is_repaired_before_a_library_sees_it(publish):
    tensors = publish()
    with weightlift.local_folder(SOURCE) as folder:
        flip(Path(folder, "model.safetensors").resolve(), 300_000)
    with pytest.warns(weightlift.LoadWarning) as caught, weightlift.local_folder(SOURCE) as folder:
        assert_same(load_file(f"{folder}/model.safetensors"), tensors)
    assert [warning.message.code for warning in caught] == ["cache_damaged"]


def test_wrong_calls_are_refused(publish):
    publish()
    with pytest.raises(TypeError, match="dtype"):
        weightlift.local_folder(SOURCE, dtype="float16")
    with fails("invalid_argument", "cache"):
        weightlift.local_folder(SOURCE, cache_dir="")
    with fails("not_found"):
        weightlift.local_folder("s3://bucket/absent")
