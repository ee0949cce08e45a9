"""Hub offline mode, with models that the node cache holds."""

import multiprocessing

import pytest
from huggingface_hub import snapshot_download
from servers import save_model
from support import assert_same, command, fails

import weightlift
from weightlift._plugin.files import Location, open_matching

SOURCE = "hf://org/name"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTLIFT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def publish(hub, tmp_path):
    """Commits a model, and returns the commit and the tensors."""

    def commit(seed=0, ref="main", shards=2):
        staged = tmp_path / f"staged-{shards}"
        model = save_model(staged, shards, seed)
        files = {path.name: path.read_bytes() for path in staged.iterdir()}
        return hub.commit("org/name", {**files, "config.json": b"{}", "1_Pooling/config.json": b"[]"}, ref), model

    return commit


@pytest.fixture
def go_offline(hub, monkeypatch):
    def switch():
        hub.reset()
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    yield switch
    assert not hub.log


def test_what_was_loaded_loads_offline_by_its_branch_or_its_commit(hub, publish, go_offline):
    hub.page_size = 2
    (first, old), (_, proposed) = publish(), publish(seed=1, ref="refs/pr/1")
    weightlift.load(SOURCE)
    weightlift.load(SOURCE, revision="refs/pr/1")
    _, new = publish(seed=2)
    weightlift.load(SOURCE)
    publish(seed=3)
    go_offline()
    assert_same(weightlift.load("org/name", verify=True), new)
    assert_same(weightlift.load(f"{SOURCE}@main"), new)
    assert_same(weightlift.load(f"{SOURCE}@{first}"), old)
    assert_same(weightlift.load(f"{SOURCE}@refs/pr/1"), proposed)
    assert len(Location(SOURCE).glob("*.safetensors")) == 2
    with fails("not_found", "offline"):
        weightlift.load(f"{SOURCE}@v2")
    with fails("not_found", "offline"):
        weightlift.load(SOURCE, cache_dir="")


def test_a_look_at_a_newer_commit_does_not_cost_the_whole_one(publish, go_offline):
    _, model = publish()
    weightlift.load(SOURCE)
    for seed in (1, 2):
        publish(seed)
        weightlift.open(SOURCE).close()
    go_offline()
    assert_same(weightlift.load(SOURCE), model)


@pytest.mark.parametrize(
    ("shards", "downloaded", "winner"), [(3, "*", "new"), (2, "*-00001-*", "old"), (2, "config.json", "old")]
)
def test_files_that_are_listed_and_opened_one_by_one_are_of_one_commit(
    hub, publish, go_offline, isolated, shards, downloaded, winner
):
    models = {"old": publish()[1]}
    weightlift.load(SOURCE)
    models["new"] = publish(seed=1, shards=shards)[1]
    hubs_cache = isolated / ".cache/huggingface/hub"
    snapshot_download("org/name", cache_dir=hubs_cache, endpoint=hub.url, allow_patterns=downloaded)
    go_offline()
    parts = open_matching(Location(SOURCE), ["*.safetensors"])
    assert_same({name: tensor for part in parts for name, tensor in part.load().items()}, models[winner])
    assert_same(weightlift.load(SOURCE), models[winner])


def test_a_model_that_is_cached_in_part_is_not_found(publish, go_offline):
    publish()
    weightlift.load(SOURCE, select="layers.0.*")
    go_offline()
    with fails("not_found", "offline", "weightlift cache fill"):
        weightlift.load(SOURCE)


@pytest.mark.parametrize("way", ["fill", "pull"])
def test_the_small_files_are_there_too_and_a_later_load_does_not_forget_them(publish, go_offline, tmp_path, way):
    publish()
    command(*(["cache", "fill", SOURCE] if way == "fill" else ["pull", SOURCE, tmp_path / "first"]), check=True)
    weightlift.load(SOURCE)
    go_offline()
    done = command("pull", SOURCE, tmp_path / "copy")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "copy/1_Pooling/config.json").read_text() == "[]"


def test_a_file_that_was_never_read_is_an_error_and_not_taken_for_absent(publish, go_offline, tmp_path):
    publish()
    weightlift.load(SOURCE)
    go_offline()
    done = command("pull", SOURCE, tmp_path / "copy")
    assert done.returncode and "is not whole in the cache" in done.stderr


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_stays_offline(publish, go_offline, cache):
    publish()
    weightlift.load(SOURCE)
    go_offline()
    checkpoint = weightlift.open(SOURCE, framework="numpy")
    command("cache", "prune", "--all", check=True)

    def load():
        with fails("unavailable", "its store is offline"):
            checkpoint.load()

    child = multiprocessing.get_context("fork").Process(target=load)
    child.start()
    child.join()
    assert child.exitcode == 0
