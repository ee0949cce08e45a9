"""Real models on the real Hub, against the `safetensors` package. Only these tests leave this machine."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file
from support import assert_same

import weightlift

pytestmark = pytest.mark.network
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"]


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    """The id, and its weights in a cache that outlasts the run and that weightlift is not told of."""
    cache = request.config.cache.mkdir("hub")
    try:
        return request.param, Path(hf_hub_download(request.param, "model.safetensors", cache_dir=cache, token=False))
    except Exception as error:
        pytest.skip(f"cannot download {request.param}: {error}")


def test_a_model_from_the_hub_equals_the_reference_readers(model, isolated):
    name, file = model
    try:
        with weightlift.open(f"hf://{name}", timeout=120) as checkpoint:
            found = checkpoint.load()
    except weightlift.Error as error:
        if error.code != "unavailable":
            raise
        pytest.skip(f"the Hub is out of reach: {error}")
    assert_same(found, load_file(file))
    assert list(isolated.iterdir()) == [], "a remote load writes nothing to disk"


def test_its_folder_in_the_hubs_cache_streams_the_same(model):
    _, file = model
    with weightlift.open(file.parents[2]) as checkpoint, safe_open(file, "pt") as reference:
        assert list(checkpoint.tensors) == reference.offset_keys()
        assert checkpoint.metadata == (reference.metadata() or {})
        assert_same(dict(checkpoint.stream(memory_limit="16MiB")), load_file(file))
