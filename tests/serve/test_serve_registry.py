"""Serving from an OCI registry."""

from pathlib import Path

import pytest
from big import save_big
from registries import contents, tar
from serve.test_serve_outages import assert_from_cache, load, serve_once, stop, sums


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
@pytest.mark.parametrize("form", ["raw", "tar", "image"])
def test_a_model_is_named_by_its_digest_and_starts_while_the_registry_is_down(manager, registry, engine, form):
    manager.install(engine, *["1.0+cpu"] * (engine == "vllm"))
    tensors = save_big(source := manager.folder / "model")
    (source / "config.json").write_text("{}")
    url = {
        "raw": lambda: registry.modelpack(contents(source)),
        "tar": lambda: registry.modelkit(tar(contents(source))),
        "image": lambda: registry.image(contents(source, "models/")),
    }[form]()
    version = serve_once(manager, {"a": {"source": url, "args": ["--use-loader"] * (engine == "vllm")}})
    assert version == f"digest {registry.last['digest'][:19]}"
    manager.stop()
    registry.stop()
    assert_from_cache(manager.start(), version)
    if engine == "vllm":
        assert [event["sums"] for event in manager.events("loaded")] == [sums(tensors)] * 2
    else:
        folder = Path(manager.events("start")[-1]["folder"], "a")
        assert all((folder / name).read_bytes() == data for name, data in contents(source).items())


def test_each_start_follows_the_tag(manager, registry):
    def push(size):
        model = manager.write_gguf(manager.folder / "a.gguf", size=size).read_bytes()
        return registry.artifact([registry.layer("application/vnd.ollama.image.model", model)])

    first = serve_once(manager, {"a": {"source": push(1 << 20), "storage_options": {"plain_http": True}}})
    push(2 << 20)
    assert first != load(manager)["version"] == f"digest {registry.last['digest'][:19]}"
    stop(manager)
