"""Each real engine starts from the cache while its store is down."""

import secrets

import pytest
from servers import FileServer
from support import eventually
from test_serve_engines import ARGS, MODELS, greedy

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("engine", MODELS)
def test_a_new_manager_gives_the_same_text_without_the_store(manager, real_model, serve, monkeypatch, engine):
    folder = real_model(MODELS[engine])
    store = serve(FileServer(folder.parents[1]))
    monkeypatch.setenv("TEAM_A", secret := secrets.token_hex())
    storage = {"endpoint_url": store.url, "access_key_id": "team-a", "secret_access_key": {"env": "TEAM_A"}}
    model = {"source": f"s3://models/{folder.name}", "engine": engine, "args": ARGS.get(engine, [])}
    expected = greedy(manager.serve({"chat": {**model, "storage_options": storage}}).client(), "chat")
    version = manager.models()["chat"]["version"]
    assert "sea" in expected and secret not in manager.log
    assert all("=team-a/" in request.headers["Authorization"] for request in store.log)
    eventually(lambda: list(manager.folder.glob("cache/*/manifests/*/manifest")))
    manager.stop()

    store.stop()
    assert greedy(manager.start().client(), "chat") == expected
    status = manager.models()["chat"]
    assert status["version"] == version and "the store was unavailable" in status["warnings"][0]
