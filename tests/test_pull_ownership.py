"""What `weightlift pull` may replace and remove in its folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from big import MIB, assert_equal, flip, is_data, save_big
from safetensors.torch import save_file
from support import command

import weightlift

FIRST, INDEX = "model-00001-of-00002.safetensors", "model.safetensors.index.json"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def pull(source, folder, *flags):
    return json.loads(command("pull", source, folder, "--json", *flags).stdout)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", [FIRST, "config.json", INDEX, "model.safetensors", "SHA256SUMS"])
@pytest.mark.parametrize("same_size", [False, True])
def test_a_file_that_no_pull_wrote_is_lost_only_with_overwrite(big, out, name, same_size):
    theirs = big.folder / name
    (out / name).write_bytes(b"m" * (theirs.stat().st_size if same_size and theirs.exists() else 7))
    before, error = contents(out), pull(big.url, out)["error"]
    assert name in error["message"] and "--overwrite" in error["hint"]
    assert contents(out) == before and not any(map(is_data, big.server.log))
    pull(big.url, out, "--overwrite")
    assert_equal(weightlift.load(out, framework="numpy", verify=True), big.tensors)


def test_a_list_of_hashes_that_cannot_be_read_is_not_replaced(big, out):
    # No one can open a link to itself, not even root.
    (out / "SHA256SUMS").symlink_to("SHA256SUMS")
    assert "SHA256SUMS  cannot be read" in pull(big.url, out)["error"]["message"]
    assert (out / "SHA256SUMS").is_symlink()


def test_other_files_and_identical_ones_are_no_obstacle(big, out):
    (out / "notes.txt").write_text("mine")
    shutil.copy(big.folder / "config.json", out)
    assert [file["name"] for file in pull(big.url, out)["files"] if file["kept"]] == ["config.json"]
    assert pull(big.url, out)["removed"] == [] and (out / "notes.txt").read_text() == "mine"


def test_a_pulled_file_that_was_edited_or_saved_over_is_the_users(big, out):
    pull(big.url, out)
    (out / "config.json").write_text('{"mine": 1}')
    tuned = save_big(out.with_name("tuned"), seed=1)
    for shard in out.with_name("tuned").glob("*.safetensors"):
        shard.replace(out / shard.name)
    message = pull(big.url, out)["error"]["message"]
    assert "config.json  has been changed" in message and FIRST in message
    assert_equal(weightlift.load(out, framework="numpy", verify=False), tuned)


def test_a_file_that_was_changed_in_place_is_repaired_and_set_aside(big, out):
    pull(big.url, out)
    flip(out / FIRST, MIB)
    changed = (out / FIRST).read_bytes()
    assert [warning["code"] for warning in pull(big.url, out)["warnings"]] == ["set_aside"]
    assert (out / FIRST).read_bytes() == (big.folder / FIRST).read_bytes()
    assert [path.read_bytes() for path in out.glob(".weightlift-replaced/*")] == [changed]


@pytest.mark.parametrize("moved", [False, True])
def test_what_has_left_the_source_leaves_the_folder(big, out, moved):
    stale = ["additional_chat_templates/tools.jinja", "chat_template.jinja"]
    (big.folder / "additional_chat_templates").mkdir()
    for name in [*stale, "edited.jinja"]:
        (big.folder / name).write_text("old")
    pull(big.url, out)
    (out / "edited.jinja").write_text("my own")
    shutil.rmtree(big.folder)
    folder = big.folder.with_name("next") if moved else big.folder
    resharded = save_big(folder, seed=1, shards=1)
    removed = pull(f"s3://bucket/{folder.name}", out)["removed"]
    assert removed == [*stale, FIRST, "model-00002-of-00002.safetensors"]
    assert {path.name for path in out.glob("[!.]*")} == {
        *contents(folder),
        "SHA256SUMS",
        "weightlift.json",
        "edited.jinja",
    }
    assert_equal(weightlift.load(out, framework="numpy", verify=True), resharded)


def test_models_that_can_share_a_folder_do(disk, out):
    ranks = [f"ranks/model-rank-{rank}-part-0.safetensors" for rank in (0, 1)]
    disk.put(dict.fromkeys(["a/A-Q4_0.gguf", "a/A-Q8_0.gguf", "b/B-Q4_0.gguf", *ranks], "w"))
    pulls = [
        ("a", "--variant=Q4_0"),
        ("a", "--variant=Q8_0"),
        ("b",),
        ("ranks", "--shard=0/2"),
        ("ranks", "--shard=1/2"),
    ]
    assert [pull(disk.path / source, out, *flags)["removed"] for source, *flags in pulls] == [[]] * 5


def test_an_adapter_does_not_replace_its_base(disk, big, out):
    pull(big.url, out)
    disk.put({"adapter_model.safetensors": "lora", "adapter_config.json": b"{}"})
    assert f"{FIRST}  is of another model" in pull(disk.path, out)["error"]["message"]


def test_a_record_cannot_make_it_remove_a_file_elsewhere(big, out, tmp_path):
    pull(big.url, out)
    record = json.loads((out / ".weightlift-pull.json").read_text())
    shutil.copy(out / "config.json", tmp_path / "config.json")
    (out / "up").symlink_to(tmp_path)
    for name in ("../config.json", str(tmp_path / "config.json"), "up/config.json"):
        record[name] = record["config.json"]
    (out / ".weightlift-pull.json").write_text(json.dumps(record))
    assert pull(big.url, out)["removed"] == [] and (tmp_path / "config.json").exists()


def test_a_file_that_is_written_while_it_runs_is_not_replaced(big, out):
    big.server.hook(lambda *_: (out / "config.json").write_text("mine") and None, when=is_data, times=1)
    assert pull(big.url, out)["error"]["code"] == "changed" and (out / "config.json").read_text() == "mine"


def test_a_folder_of_version_1_is_its_own(big, out):
    shutil.copytree(Path(__file__).parent / "stored/pull-v1", out, dirs_exist_ok=True)
    assert pull(big.url, out)["removed"] == ["model.safetensors"]
    assert_equal(weightlift.load(out, framework="numpy", verify=True), big.tensors)


@pytest.mark.parametrize("second", ["a/styleB.safetensors", "b/styleB.safetensors", "b/model.safetensors"])
def test_a_named_file_is_not_replaced_by_another(disk, out, second):
    disk.put({"a/styleA.safetensors": "a", second: "b"})
    pull(disk.path / "a/styleA.safetensors", out)
    assert "styleA.safetensors  is of another model" in pull(disk.path / second, out)["error"]["message"]
    assert (out / "styleA.safetensors").exists()


def test_a_named_file_does_not_replace_a_model(disk, out):
    disk.put({"a/model.safetensors": "a", "b/style.safetensors": "b"})
    pull(disk.path / "a", out)
    assert "model.safetensors  is of another model" in pull(disk.path / "b", out)["error"]["message"]


def test_a_named_file_goes_once_it_has_left_its_source(disk, out):
    pull(disk.put({"styleA.safetensors": "a"}).path, out)
    (disk.path / "styleA.safetensors").rename(disk.path / "styleB.safetensors")
    assert pull(disk.path, out)["removed"] == ["styleA.safetensors"]


@pytest.mark.parametrize("successor", ["model.safetensors", "other.safetensors"])
def test_a_file_that_was_there_already_stays_the_users(disk, out, successor):
    shutil.copy(disk.put({"model.safetensors": "a"}).path / "model.safetensors", out)
    assert all(pull(disk.path, out)["files"][0]["kept"] for _ in range(2))
    (disk.path / "model.safetensors").unlink()
    before = contents(out)
    assert "model.safetensors" in pull(disk.put({successor: "b"}).path, out)["error"]["message"]
    assert contents(out) == before


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["model.safetensors", "config.json"], ["B.gguf", "config.json"]),
        (["model.safetensors", "config.json"], ["B.gguf", "chat_template.jinja"]),
        (["A.gguf", "chat_template.jinja"], ["model.safetensors", "config.json"]),
        (["A.gguf", "mmproj-F16.gguf"], ["B.gguf", "mmproj-F16.gguf"]),
    ],
)
def test_two_models_are_never_mixed(disk, out, first, second):
    for source, (weights, beside) in {"a": first, "b": second}.items():
        disk.put({f"{source}/{weights}": "w", f"{source}/{beside}": json.dumps({source: 1}).encode()})
    pull(disk.path / "a", out)
    before = contents(out)
    assert f"{first[0]}  is of another model" in pull(disk.path / "b", out)["error"]["message"]
    assert contents(out) == before
    pull(disk.path / "b", out, "--overwrite")
    assert {path.name for path in out.glob("[!.]*")} == {*second, "SHA256SUMS", "weightlift.json"}


def test_a_projector_goes_with_the_weights_that_it_came_with(disk, out):
    disk.put({"a/model.gguf": "a", "a/mmproj-F16.gguf": "p", "b/model.gguf": "b"})
    assert [pull(disk.path / source, out)["removed"] for source in "ab"] == [[], ["mmproj-F16.gguf"]]


def test_the_users_own_list_of_hashes_loses_nothing(disk, out):
    disk.put({"model.safetensors": "a"})
    mine, sums = f"My files\n# kept elsewhere\n{'1' * 64} *absent.bin\n", out / "SHA256SUMS"
    signed = f"-----BEGIN PGP SIGNED MESSAGE-----\n\n{mine}-----BEGIN PGP SIGNATURE-----\n\nAA==\n"
    for text in (signed, mine.replace("absent.bin", "model.safetensors")):
        sums.write_text(text)
        assert "SHA256SUMS" in pull(disk.path, out)["error"]["message"] and sums.read_text() == text
    sums.write_text(mine)
    first, _ = (pull(disk.path, out)["files"][0] for _ in range(2))
    assert sums.read_text() == f"{mine}{first['sha256']}  model.safetensors\n"


@pytest.mark.parametrize("name", ["embeddings.index.json", "adapter_model_old.bin", "pytorch_model_backup.bin"])
def test_a_file_that_only_resembles_a_models_is_left_alone(big, out, name):
    (out / name).write_text("mine")
    for flags in ([], ["--overwrite"]):
        assert pull(big.url, out, *flags)["removed"] == []
    assert (out / name).read_text() == "mine"


@pytest.mark.parametrize("stem", ["adapter_model", "diffusion_pytorch_model"])
def test_old_weights_in_a_preferred_format_do_not_hide_the_pulled_ones(tmp_path, out, stem):
    config = "adapter_config.json" if stem == "adapter_model" else "config.json"
    for value, suffix, write in [(1, "safetensors", save_file), (2, "bin", torch.save)]:
        (source := tmp_path / suffix).mkdir()
        (source / config).write_text("{}")
        write({"w": torch.tensor([value])}, source / f"{stem}.{suffix}")
        pull(source, out, "--overwrite")
    assert not (out / f"{stem}.safetensors").exists()
    assert torch.load(out / f"{stem}.bin")["w"] == 2


@pytest.mark.parametrize("name", ["best.pt.tar", "best.pth.tar", "BEST.PT.TAR"])
def test_another_pulled_model_is_not_removed_whatever_its_extension(big, tmp_path, out, name):
    (source := tmp_path / "first").mkdir()
    (source / "config.json").write_text('{"first": 1}')
    torch.save({"w": torch.ones(1)}, source / name)
    pull(source, out)
    assert "--overwrite" in pull(big.url, out)["error"]["hint"]
    assert (out / name).exists()


@pytest.mark.parametrize("verb", ["pull", "push"])
def test_a_copy_keeps_the_index_that_its_config_names(big, out, verb):
    (big.folder / INDEX).rename(big.folder / "odd.safetensors.index.json")
    (big.folder / "config.json").write_text('{"transformers_weights": "odd.safetensors.index.json"}')
    command(verb, big.url, out, check=True)
    assert_equal(weightlift.load(out, framework="numpy", verify=True), big.tensors)
    # vLLM ignores that key, and looks for the standard index.
    assert json.loads((out / INDEX).read_text())["weight_map"].keys() == big.tensors.keys()
