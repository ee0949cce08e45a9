"""The ways in which people name a model on the Hub."""

import pytest
from servers import Hub, save_model
from support import assert_same, command, fails

import weightlift


def files_of(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


@pytest.fixture
def model(hub, tmp_path):
    tensors = save_model(tmp_path / "m")
    for repo in ("gpt2", "org/name"):
        hub.commit(repo, files_of(tmp_path / "m"))
    return tensors


@pytest.fixture
def quants(hub, disk):
    disk.put(dict.fromkeys(["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q8_0.gguf"], "a"))
    hub.commit("org/gguf", files_of(disk.path))


def chosen(source, **options):
    return weightlift.load(source, framework="numpy", **options)["a"].tobytes().decode()


@pytest.mark.parametrize(
    "source",
    [
        "gpt2",
        "hf://gpt2",
        "hf://gpt2@main/model.safetensors.index.json",
        "hf.co/org/name",
        "https://huggingface.co/gpt2",
        "https://huggingface.co/org/name/?library=transformers",
        "https://huggingface.co/org/name/blob/main/model.safetensors.index.json",
        "MIRROR/org/name/tree/main",
    ],
)
def test_a_model_loads_by_any_of_its_names(hub, model, source, monkeypatch, deaf_url):
    # Were a page taken for a web server's, the request would end here.
    monkeypatch.setenv("HTTPS_PROXY", deaf_url)
    assert_same(weightlift.load(source.replace("MIRROR", hub.url)), model)


def test_a_page_gives_its_revision_and_folder(hub, model, tmp_path):
    other = save_model(tmp_path / "other", seed=1)
    hub.commit("org/name", files_of(tmp_path / "other", "text encoder/"), "refs/pr/2")
    assert_same(weightlift.load(f"{hub.url}/org/name/tree/refs%2Fpr%2F2/text%20encoder"), other)


def test_a_lone_word_is_local_if_it_exists_names_a_file_or_is_written_to(hub, model, tmp_path):
    with fails("not_found"):
        weightlift.load("model.safetensors")
    local = save_model(tmp_path / "other", seed=1)
    command("push", tmp_path / "other", "gpt2", check=True)
    assert_same(weightlift.load("gpt2"), local)
    assert not hub.log


@pytest.mark.parametrize("offline", ["0", "1"])
@pytest.mark.parametrize("word", ["lama", "gpt2-tuned", "out:final"])
def test_a_mistyped_folder_is_not_named_to_the_hub(hub, tmp_path, monkeypatch, word, offline):
    monkeypatch.setenv("HF_HUB_OFFLINE", offline)
    with fails("not_found", str(tmp_path / "here" / word)) as caught:
        weightlift.load(word)
    assert "Hub" not in str(caught.value) and not hub.log


@pytest.mark.parametrize(("offline", "code"), [("0", "unavailable"), ("1", "not_found")])
@pytest.mark.parametrize("source", ["gpt2", "models/lama"])
def test_an_id_that_may_be_a_folder_is_called_one_without_the_hub(monkeypatch, deaf_url, source, offline, code):
    monkeypatch.setenv("HF_ENDPOINT", deaf_url)
    monkeypatch.setenv("HF_HUB_OFFLINE", offline)
    with fails(code, "no local path has that name"):
        weightlift.load(source)


@pytest.mark.parametrize("source", ["org/gguf:{}", "hf://org/gguf:{}@main", "hf.co/org/gguf:{}"])
def test_a_quant_follows_a_colon(quants, source):
    for quant in ("Q4_K_M", "UD-Q4_K_M"):
        assert chosen(source.format(quant.lower())) == f"m-{quant}.gguf"
    assert chosen(source.format("m-Q8_0.gguf")) == "m-Q8_0.gguf"


def test_each_quant_is_found_again_offline(quants, tmp_path, monkeypatch):
    names = {f"org/gguf:{quant}": f"m-{quant}.gguf" for quant in ("Q4_K_M", "Q8_0")}
    for _ in ("online", "offline"):
        assert {source: chosen(source, cache_dir=tmp_path / "cache") for source in names} == names
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_two_quants_are_refused(quants):
    assert chosen("org/gguf:Q8_0", variant="q8_0") == "m-Q8_0.gguf"
    with fails("invalid_argument", "`Q8_0`", "`Q4_K_M`"):
        weightlift.load("org/gguf:Q8_0", variant="Q4_K_M")


@pytest.mark.parametrize("state", ["private", "gated"])
def test_a_hint_never_asks_for_a_token_that_is_set(hub, model, monkeypatch, state):
    setattr(hub.repos["org/name"], state, True)
    monkeypatch.setenv("HF_TOKEN", Hub.STRANGER)
    for options, hint in [({}, "that it may read org/name"), ({"anonymous": True}, "`anonymous` out")]:
        with pytest.raises(weightlift.Error, match=hint) as caught:
            weightlift.load("org/name", storage_options=options)
        assert "HF_TOKEN" not in caught.value.hint
