"""Mirrors that serve only a part of the Hub's API."""

import pytest
from huggingface_hub import HfApi
from servers import Reply, save_model
from support import assert_same, fails

import weightlift

SOURCE = "hf://org/name"
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"

LACKS = {
    "expand": lambda request: "expand" in request.query,
    "tree": lambda request: "/tree/" in request.path,
    "tree and queries": lambda request: "/tree/" in request.path or request.query,
    "api": lambda request: request.path.startswith("/api/"),
}


@pytest.fixture
def model(hub, tmp_path):
    tensors = save_model(tmp_path / "m")
    files = {folder + path.name: path.read_bytes() for path in (tmp_path / "m").iterdir() for folder in ("", "a b/c/")}
    hub.commit("org/name", files)
    return tensors


@pytest.fixture(params=LACKS)
def mirror(request, hub, model):
    hub.fail(404, when=LACKS[request.param])
    return hub


def test_the_stand_in_describes_files_as_huggingface_hub_expects(hub, model, tmp_path):
    siblings = HfApi(hub.url).model_info("org/name", revision="main", files_metadata=True).siblings
    found = next(file for file in siblings if file.rfilename == SHARD)
    assert (found.size, len(found.lfs.sha256)) == ((tmp_path / "m" / SHARD).stat().st_size, 64)


def test_a_model_loads_from_its_folder_a_subfolder_or_its_index(mirror, model):
    for path in ("", "/a b/c", f"/{INDEX}"):
        assert_same(weightlift.load(SOURCE + path), model)
    with fails("not_found", "absent"):
        weightlift.load(f"{SOURCE}/absent")


def test_a_push_during_a_load_changes_nothing(mirror, model):
    with weightlift.open(SOURCE) as checkpoint:
        mirror.commit("org/name", {})
        assert_same(checkpoint.load(), model)


def test_files_are_still_compared_with_their_hashes(mirror):
    def flip_the_last_byte(request, reply):
        if reply.status == 206 and request.range.stop == int(reply.headers["Content-Range"].partition("/")[2]):
            reply.body = reply.body[:-1] + bytes([reply.body[-1] ^ 1])

    mirror.cdn.hook(flip_the_last_byte)
    with fails("corrupt"):
        weightlift.load(SOURCE)


def test_files_with_unusual_names_are_found_without_a_tree(hub, disk):
    hub.commit("org/name", {"Q8_0/m-Q8_0.gguf": (disk.put({"m.gguf": "a"}).path / "m.gguf").read_bytes()})
    hub.fail(501, when=LACKS["tree and queries"])
    assert list(weightlift.load(f"{SOURCE}:Q8_0")) == ["a"]


def test_a_mirror_that_names_no_commit_needs_one_given(hub, model):
    hub.fail(404, when=LACKS["api"])
    hub.hook(lambda _, reply: reply.headers.pop("X-Repo-Commit", None) and None)
    repo = hub.repos["org/name"]
    repo.commits[repo.refs["main"]]["config.json"] = b"{}"
    with fails("unsupported", "at which commit", "as the revision"):
        weightlift.load(SOURCE)
    assert_same(weightlift.load(SOURCE, revision=repo.refs["main"]), model)


def test_a_server_that_has_nothing_is_not_said_to_lack_the_model(hub):
    hub.hook(lambda *_: Reply(404))
    with fails("not_found", hub.url, "HF_ENDPOINT") as caught:
        weightlift.load(SOURCE)
    assert "does not exist" not in str(caught.value)
