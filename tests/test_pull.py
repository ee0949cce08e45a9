"""`weightlift pull`."""

import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from big import MIB, assert_equal, flip, is_data, save_big, wait_for, write_sums
from servers import s3_error
from support import command

import weightlift

SMALL = ["config.json", "tokenizer.json", "tokenizer.model", "chat_template.jinja", "merges.txt", "modeling_x.py"]
NESTED = ["additional_chat_templates/tools.jinja", "1_Pooling/config.json"]
UNWANTED = [
    "README.md",
    "optimizer.pt",
    "trainer_state.json",
    "pytorch_model.bin",
    "onnx/config.json",
    ".gitattributes",
]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def pull(source, folder, *flags):
    done = command("pull", source, folder, "--json", *flags)
    return json.loads(done.stdout)


def start(source, folder, environment=()):
    arguments = [sys.executable, "-m", "weightlift", "pull", source, folder]
    return subprocess.Popen(arguments, stdout=subprocess.DEVNULL, env=os.environ | dict(environment))


def visible(folder):
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if not name.startswith("."))


def assert_copy(out, source):
    for name in set(visible(out)) - {"SHA256SUMS", "weightlift.json"}:
        assert (out / name).read_bytes() == (source / name).read_bytes(), name
    subprocess.run(["sha256sum", "--check", "--strict", "--quiet", "SHA256SUMS"], cwd=out, check=True)


def add(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name}))


@pytest.mark.parametrize("local", [False, True])
def test_it_copies_what_inference_needs_and_no_more(big, out, local):
    model = visible(big.folder)
    add(big.folder, SMALL + NESTED + UNWANTED)
    (big.folder / "empty.txt").touch()
    pull(big.folder if local else big.url, out)
    assert visible(out) == sorted({*model, *SMALL, *NESTED, "empty.txt", "SHA256SUMS", "weightlift.json"})
    assert_copy(out, big.folder)
    assert json.loads(command("check", out, "--json").stdout)["verified"]


def test_a_store_that_cannot_be_listed_gives_the_usual_files(big, out):
    model = visible(big.folder)
    add(big.folder, ["tokenizer.json"])
    denied = lambda request, reply: s3_error(403, "AccessDenied") if reply.status in (200, 404) else None  # noqa: E731
    big.server.hook(denied)
    pull(big.url, out)
    assert visible(out) == sorted([*model, "tokenizer.json", "SHA256SUMS", "weightlift.json"])


def test_a_single_file_brings_only_the_usual_names_from_its_folder(big, out):
    add(big.folder, ["passwords.txt", "tokenizer.json"])
    pull(big.folder / "model-00001-of-00002.safetensors", out)
    assert "tokenizer.json" in visible(out) and "passwords.txt" not in visible(out)


def test_shards_without_an_index_get_one(big, out):
    index = big.folder / "model.safetensors.index.json"
    expected = json.loads(index.read_text())["weight_map"]
    index.unlink()
    pull(big.url, out)
    assert json.loads((out / index.name).read_text())["weight_map"] == expected
    assert_equal(weightlift.load(out, framework="numpy", verify=True), big.tensors)


def test_a_second_pull_fetches_only_what_changed_on_either_side(big, out):
    pull(big.url, out)
    big.server.reset()
    assert all(file["kept"] for file in pull(big.url, out)["files"])
    assert not any(map(is_data, big.server.log))
    flip(out / "model-00002-of-00002.safetensors", MIB)
    (big.folder / "config.json").write_text("{ }")
    fetched = [file["name"] for file in pull(big.url, out)["files"] if not file["kept"]]
    assert fetched == ["model-00002-of-00002.safetensors", "config.json"]
    assert_copy(out, big.folder)


def interrupt(big, out):
    """Kills a pull when it has two of each file's three chunks."""
    stalling = [True]
    big.server.stall(when=lambda request: stalling and request.range and request.range.start >= 16 * MIB)
    process = start(big.url, out)
    wait_for(lambda: sum(path.stat().st_size == 8 for path in out.glob(".weightlift-pull/*.crc")) == 2)
    process.kill()
    process.wait()
    stalling.clear()
    big.server.reset()


def test_it_resumes_and_shows_no_file_before_all_are_whole(big, out):
    interrupt(big, out)
    assert visible(out) == []
    pull(big.url, out)
    assert sum(big.server.asked()) < 9 * MIB
    assert_copy(out, big.folder)
    assert not (out / ".weightlift-pull").exists()


def test_a_damaged_part_is_not_resumed_from(big, out):
    interrupt(big, out)
    flip(max(out.glob(".weightlift-pull/*"), key=lambda path: path.stat().st_size), 9 * MIB)
    pull(big.url, out)
    assert 16 * MIB - 5000 < sum(big.server.asked()) < 17 * MIB
    assert_copy(out, big.folder)


def test_old_and_new_versions_never_mix(big, out):
    pull(big.url, out)
    save_big(big.folder, seed=1)
    interrupt(big, out)
    assert_equal(weightlift.load(out, framework="numpy", verify=True), big.tensors)
    newest = save_big(big.folder, seed=2)
    pull(big.url, out)
    assert_equal(weightlift.load(out, framework="numpy", verify=True), newest)


def test_a_kill_at_any_moment_is_made_good_by_the_next_pull(big, out, bad_disk):
    moments = random.Random(1)
    for folder in (out / str(round_) for round_ in range(4)):
        big.server.reset()
        process = start(big.url, folder, bad_disk(delay=30_000))
        wait_for(lambda: any(map(is_data, big.server.log)))
        time.sleep(moments.uniform(0, 0.3))
        process.kill()
        process.wait()
        pull(big.url, folder)
        assert_copy(folder, big.folder)


def test_two_pulls_into_one_folder_take_turns(big, out):
    big.server.hook(lambda request, reply: time.sleep(0.3), when=is_data)
    with ThreadPoolExecutor() as pool:
        pulls = list(pool.map(pull, [big.url] * 2, [out] * 2))
    assert sorted({file["kept"] for file in done["files"]} == {True} for done in pulls) == [False, True]
    assert_copy(out, big.folder)


def test_a_file_that_fails_its_hash_never_appears(big, out):
    write_sums(big.folder)
    flip(big.folder / "model-00002-of-00002.safetensors", 12 * MIB)
    error = pull(big.url, out)["error"]
    assert error["code"] == "corrupt" and "model-00002-of-00002" in error["message"] and visible(out) == []
    flip(big.folder / "model-00002-of-00002.safetensors", 12 * MIB)
    assert all(file["verified"] for file in pull(big.url, out)["files"])


def test_a_full_disk_is_named_and_the_pull_goes_on_later(big, out, bad_disk):
    refused = command("pull", big.url, out, env=os.environ | bad_disk(room=12 * MIB))
    assert refused.returncode == 1 and "No space left" in refused.stderr and visible(out) == []
    pull(big.url, out)
    assert_copy(out, big.folder)


@pytest.mark.parametrize("key", ["../evil.json", "/evil.json", "1_a/../../evil.json", "1_a/", "%2E%2E%2Fevil.json"])
def test_no_listing_can_make_it_write_outside_the_folder(big, out, tmp_path, key):
    entry = f"<Contents><Key>model/{key}</Key><ETag>x</ETag><Size>2</Size></Contents>"
    entry += "<CommonPrefixes><Prefix>model/1_a/../../</Prefix></CommonPrefixes></ListBucketResult>"
    lie = lambda request, reply: setattr(reply, "body", reply.body.replace(b"</ListBucketResult>", entry.encode()))  # noqa: E731
    big.server.hook(lie, when=lambda request: "list-type" in request.query)
    (tmp_path / "bucket/evil.json").write_text("{}")
    before = set(tmp_path.rglob("*"))
    pull(big.url, out)
    assert big.server.log and all(path.is_relative_to(out) for path in set(tmp_path.rglob("*")) - before)
    assert not list(out.rglob("*evil*"))


def test_links_in_the_folder_are_not_written_through(big, out, tmp_path):
    add(big.folder, NESTED)
    out.mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "precious").write_text("precious")
    (out / "config.json").symlink_to(tmp_path / "precious")
    (out / "1_Pooling").symlink_to(tmp_path / "elsewhere")
    assert "1_Pooling is a link" in pull(big.url, out)["error"]["message"]
    (out / "1_Pooling").unlink()
    pull(big.url, out, "--overwrite")
    assert (tmp_path / "precious").read_text() == "precious" and not any((tmp_path / "elsewhere").iterdir())
    assert_copy(out, big.folder)


def test_it_refuses_the_source_itself_and_a_folder_with_rival_weights(big, out):
    assert "the source itself" in pull(big.folder, big.folder)["error"]["message"]
    out.mkdir()
    (out / "model.safetensors").write_text("mine")
    assert "model.safetensors" in pull(big.url, out)["error"]["message"]
    assert visible(out) == ["model.safetensors"]


def test_it_is_served_by_the_cache(big, out, tmp_path):
    weightlift.load(big.url, framework="numpy", cache_dir=tmp_path / "cache")
    big.server.reset()
    pull(big.url, out, "--cache-dir", tmp_path / "cache")
    assert not any(map(is_data, big.server.log))
    assert_copy(out, big.folder)


def test_the_files_that_a_models_configs_name_come_too(big, out):
    config = {"auto_map": {"AutoModel": "modeling_x.X"}, "codec": {"weights": "audio/codec.pt"}, "_name_or_path": "old"}
    (big.folder / "config.json").write_text(json.dumps(config))
    (big.folder / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "head"}, {"path": "2_Dense"}]))
    needed = ["modeling_x.py", "layers/attention.py", "layers/kernels/flash.py", "audio/codec.pt"]
    needed += ["head/config.json", "head/pytorch_model.bin", "2_Dense/model.safetensors"]
    unneeded = ["2_Dense/pytorch_model.bin", "audio/sample.wav", "data/train.json", "sparse.pt"]
    add(big.folder, [*needed, *unneeded, "onnx/export.py"])
    left_out = pull(big.url, out)["left_out"]
    assert set(needed) < set(visible(out)) and left_out == [*unneeded, "onnx/"]
    assert "left out: 2_Dense/pytorch_model.bin" in command("pull", big.url, out, check=True).stdout


@pytest.mark.parametrize(
    ("model", "beside", "projector"),
    [
        ("See-Q8_0.gguf", ["See-Q4_K_M.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        ("See-Q8_0.gguf", ["Hear-Q4_0.gguf", "mmproj-Hear-f16.gguf", "See.mmproj-Q8_0.gguf"], "See.mmproj-Q8_0.gguf"),
        ("Text-Q8_0.gguf", ["See-Q4_0.gguf", "mmproj-F16.gguf"], None),
    ],
)
def test_a_gguf_model_brings_its_own_projector(disk, out, model, beside, projector):
    disk.put(dict.fromkeys([model, *beside], "a"))
    for source, flags in ((disk.path, ["--variant", "Q8_0"]), (disk.path / model, [])):
        assert [file["name"] for file in pull(source, out, *flags)["files"]] == [model, *filter(None, [projector])]


@pytest.mark.parametrize("url", ["s3://bucket/name", "gs:/bucket/name", "https://example.invalid/m", "file:///m"])
def test_a_url_is_never_a_folders_name(big, tmp_path, url):
    (here := tmp_path / "here").mkdir()
    for words in (["pull", big.url, url], ["cache", "fill", big.url, "--cache-dir", url]):
        done = command(*words, cwd=here)
        assert done.returncode == 2 and "is a URL" in done.stderr
    assert not any(here.iterdir())


@pytest.mark.parametrize(("subfolder", "copied"), [("Q8_0", True), ("Other", False)])
def test_a_projector_above_the_subfolder_is_copied_or_listed(folder, out, subfolder, copied):
    folder.put({f"{subfolder}/See-Q8_0.gguf": "a", "mmproj-F16.gguf": "b"})
    left_out = pull(folder.source, out, "--subfolder", subfolder)["left_out"]
    assert (out / "mmproj-F16.gguf").exists() == copied and left_out == ([] if copied else ["../mmproj-F16.gguf"])
