import functools
import shutil

import pytest
import served
from forks import Forks, program
from huggingface_hub import snapshot_download
from serve.managed import Manager
from servers import FileServer, point_aws_at

QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}


def pytest_itemcollected(item):
    item.add_marker("network")  # Real models come from the Hub.


@pytest.fixture(scope="session", autouse=True)
def no_telemetry():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def real_model(request):
    """`real_model(name)` is a folder in the bucket `models`, made on first use and kept between runs."""
    bucket = request.config.cache.mkdir("served") / "models"

    def download(repo, folder):
        patterns = ["*.json", "*.txt", "model.safetensors"]
        snapshot_download(repo, local_dir=folder, allow_patterns=patterns, ignore_patterns=["*/*/*"], token=False)

    def embedder_for_openvino(folder):
        served.export_to_openvino(get("embedder"), folder, "feature-extraction")
        shutil.copytree(get("embedder") / "1_Pooling", folder / "1_Pooling")

    def reranker_for_openvino(folder):
        served.export_to_openvino(get("reranker"), folder, "text-classification")

    makers = {
        "chat": functools.partial(download, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        "chat-gguf": lambda folder: served.convert_to_gguf(get("chat"), folder),
        "chat-openvino": lambda folder: served.export_to_openvino(get("chat"), folder, "text-generation-with-past"),
        "embedder": functools.partial(download, "sentence-transformers/all-MiniLM-L6-v2"),
        "embedder-openvino": embedder_for_openvino,
        "reranker": functools.partial(download, "cross-encoder/ms-marco-MiniLM-L6-v2"),
        "reranker-openvino": reranker_for_openvino,
    }

    def get(name):
        if not (bucket / name).exists():
            shutil.rmtree(unfinished := bucket / f"{name}.unfinished", ignore_errors=True)
            unfinished.mkdir(parents=True)
            makers[name](unfinished)
            unfinished.rename(bucket / name)
        return bucket / name

    return get


class WithEngines(Manager):
    def configure(self, models, standby=None, **server):
        homes = {name: {"path": served.ENGINES / name} for name in ("vllm", "sglang", "transformers", "openvino")}
        homes["sentence-transformers"] = homes["transformers"]
        homes = {name: home | ({} if standby is None else {"standby": standby}) for name, home in homes.items()}
        super().configure(models, {**homes, "llama.cpp": {"path": served.ENGINES / "llama.cpp"}}, **server)

    def serve(self, models, **settings):
        self.configure(models, **settings)
        return self.start()


@pytest.fixture
def manager(tmp_path, serve, real_model, monkeypatch):
    """A manager of the real engines, for which `real_model(NAME)` is at s3://models/NAME."""
    point_aws_at(monkeypatch, serve(FileServer(real_model("chat").parents[1])).url)
    manager = WithEngines(tmp_path)
    yield manager
    manager.stop()
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


@pytest.fixture
def bucket(files, tmp_path, monkeypatch):
    """Its folders are at s3://bucket/."""
    point_aws_at(monkeypatch, files.url)
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"


@pytest.fixture(scope="module")
def transformers(tmp_path_factory):
    forks = Forks(program("transformers"), "engines/inside_transformers.py", tmp_path_factory.mktemp("home"))
    yield forks
    forks.close()
