"""Starts from the cache while a store is down, and the version that is kept for that and for a failed rollout."""

import json
import os
import shutil
import signal
import threading
import zlib
from pathlib import Path

import pytest
from big import MIB, du, flip, on_small_disk, save_big, write_sums
from huggingface_hub import snapshot_download
from serve.managed import finish
from servers import free_port
from support import command, eventually

WARNING = "the store was unavailable"


@pytest.fixture
def bucket(bucket, monkeypatch):
    # An outage is noticed after 5 s, or after this if it is shorter.
    monkeypatch.setenv("WEIGHTLIFT_TIMEOUT", "3")
    return bucket


@pytest.fixture
def black_hole():
    """`black_hole(server)` makes it take requests and never answer."""
    ended = threading.Event()
    yield lambda server: server.hook(lambda request, reply: ended.wait() and None)
    ended.set()


def gguf(manager, name="a", mebibytes=1):
    return manager.write_gguf(manager.folder / f"bucket/{name}.gguf", size=mebibytes * MIB)


def given(manager, flag="--model"):
    """The bytes of the file that llama.cpp was last given."""
    args = manager.events("start")[-1]["args"]
    return Path(args[args.index(flag) + 1].strip('"')).read_bytes()


def sums(tensors):
    return {name: zlib.crc32(array) for name, array in tensors.items()}


def load(manager, name="a"):
    reply = manager.act(name, "load")
    assert reply.status == 200, reply.text
    return reply.json


def stop(manager, name="a"):
    """Stops the model, and waits until its version has been recorded and nothing in the cache is in use."""
    assert manager.act(name, "unload").status == 200
    eventually(lambda: not list(manager.folder.glob("cache/*/leases/*")))


def serve_once(manager, models, **server):
    manager.serve(models, **server)
    version = load(manager)["version"]
    stop(manager)
    return version


def assert_from_cache(manager, version):
    model = load(manager)
    (warning,) = model["warnings"]
    assert model["version"] == version and WARNING in warning and version in warning
    eventually(lambda: warning in manager.log)


@pytest.mark.parametrize("outage", ["refused", "black hole", 500, 503, 530])
def test_a_new_manager_starts_the_version_last_served(manager, bucket, black_hole, monkeypatch, outage):
    source = gguf(manager).read_bytes()
    version = serve_once(manager, {"a": {"source": "s3://bucket/a.gguf"}})
    manager.stop()
    if outage == "refused":
        bucket.stop()
    elif outage == "black hole":
        black_hole(bucket)
        # The start must not wait for this.
        monkeypatch.setenv("WEIGHTLIFT_TIMEOUT", "1h")
    else:
        bucket.fail(outage)
    assert_from_cache(manager.start(), version)
    assert given(manager) == source and manager.chat("a").status == 200


def test_the_version_last_served_stands_in_for_an_unfinished_upload(manager, bucket):
    source = gguf(manager)
    old, folder = source.read_bytes(), manager.folder / "bucket/model"
    command("pull", source, folder, check=True)
    version = serve_once(manager, {"a": {"source": "s3://bucket/model"}})
    (folder / "weightlift.json").write_text('{"format": "weightlift-blocks", "version": 1, "state": "unfinished"}')
    gguf(manager, mebibytes=2).replace(folder / "a.gguf")
    assert_from_cache(manager, version)
    assert given(manager) == old and manager.chat("a").status == 200 and "is unfinished" in manager.log


def test_an_unreachable_proxy_is_an_outage(manager, files, monkeypatch, deaf_url):
    gguf(manager)
    monkeypatch.setenv("http_proxy", files.url)
    monkeypatch.setenv("HTTP_PROXY", files.url)
    version = serve_once(manager, {"a": {"source": "http://store.invalid/bucket/a.gguf"}})
    manager.stop()
    monkeypatch.setenv("http_proxy", deaf_url)
    monkeypatch.setenv("HTTP_PROXY", deaf_url)
    assert_from_cache(manager.start(), version)


def test_a_store_that_lists_and_cannot_be_read_is_an_outage(manager, bucket):
    gguf(manager)
    version = serve_once(manager, {"a": {"source": "s3://bucket", "format": "gguf"}})
    bucket.fail(502, when=lambda request: request.range)
    assert_from_cache(manager, version)


@pytest.mark.parametrize("kind", ["s3", "web", "hub"])
@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_a_folder_of_shards_reaches_each_engine(manager, bucket, hub, engine, kind):
    manager.install(engine, "1.0+cpu")
    tensors = save_big(source := manager.folder / "bucket/model")
    write_sums(source)
    hub.commit("org/name", {path.name: path.read_bytes() for path in source.iterdir()})
    uri = {"s3": "s3://bucket/model", "web": f"{bucket.url}/bucket/model", "hub": "org/name"}[kind]
    version = serve_once(manager, {"a": {"source": uri, "args": ["--use-loader"] * (engine == "vllm")}})
    manager.stop()
    bucket.stop()
    hub.stop()
    assert_from_cache(manager.start(), version)
    if engine == "vllm":
        assert [event["sums"] for event in manager.events("loaded")] == [sums(tensors)] * 2
        return
    folder = Path(manager.events("start")[-1]["folder"], "a")
    assert all((folder / path.name).read_bytes() == path.read_bytes() for path in source.glob("[cm]*"))


def test_an_engines_loader_reads_the_version_that_the_manager_opened(manager, bucket):
    manager.install("vllm", "1.0+cpu")
    tensors = save_big(manager.folder / "bucket/model")
    manager.serve({"a": {"source": "s3://bucket/model", "args": ["--use-loader"]}})
    with manager.holding("start"):
        waiting = manager.begin_chat("a")
        manager.wait_event("start")
        eventually(lambda: du(manager.folder / "cache") > 40 * MIB)
        manager.wait_for("a", fetch=None)
        save_big(manager.folder / "bucket/model", seed=1)
    assert finish(waiting).status == 200
    assert [event["sums"] for event in manager.events("loaded")] == [sums(tensors)]


def test_weights_that_the_engine_did_not_wait_for_are_cached_afterwards(manager, bucket, cache):
    manager.install("vllm", "1.0+cpu")
    save_big(manager.folder / "bucket/model")
    ready = threading.Event()
    bucket.hook(lambda request, reply: ready.wait() and None, when=lambda it: it.range and it.range.stop > MIB)
    manager.serve({"a": {"source": "s3://bucket/model", "timeout": "5m"}})
    version = load(manager)["version"]
    assert du(cache) < 10 * MIB
    ready.set()
    # Once the fetch has ended, the run has a lease, and the engine has one on its config.
    eventually(lambda: du(cache) > 40 * MIB and len(list(cache.glob("*/leases/*"))) == 2)
    stop(manager)
    bucket.stop()
    assert_from_cache(manager, version)


def test_the_status_follows_the_fetch(manager, bucket):
    size = gguf(manager, mebibytes=20).stat().st_size
    rest = threading.Event()
    bucket.hook(lambda request, reply: rest.wait() and None, when=lambda it: it.range and it.range.stop > 16 * MIB)
    waiting = manager.serve({"a": {"source": "s3://bucket/a.gguf", "timeout": "5m"}}).begin_chat("a")
    fetch = eventually(lambda: (fetch := manager.models()["a"]["fetch"]) and fetch["done"] >= 16 * MIB and fetch)
    rest.set()
    assert fetch["done"] < fetch["total"] == size and finish(waiting).status == 200


@pytest.mark.parametrize(("status", "code"), [(401, "access_denied"), (403, "access_denied"), (404, "not_found")])
def test_a_refusal_is_no_outage_and_no_later_outage_undoes_it(manager, bucket, status, code):
    gguf(manager)
    version = serve_once(manager, {"a": {"source": f"{bucket.url}/bucket/a.gguf"}})
    answer = [status]
    bucket.hook(lambda request, reply: setattr(reply, "status", answer[0]), when=lambda request: answer[0])
    manager.act("a", "load").error(503, code)
    answer[0] = 500
    manager.act("a", "load").error(503, "unavailable")
    assert len(manager.events("start")) == 1

    answer[0] = None
    assert "warnings" not in load(manager)
    stop(manager)
    answer[0] = 500
    assert_from_cache(manager, version)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda cache: shutil.rmtree(next(cache.glob("*/files/*"))),
        lambda cache: flip(next(cache.glob("*/files/*/data")), MIB // 2),
        lambda cache: [flip(path, path.stat().st_size - 20) for path in cache.glob("*/manifests/*/manifest")],
    ],
    ids=["evicted", "damaged weights", "damaged manifest"],
)
def test_a_copy_that_is_not_sound_reaches_no_engine(manager, bucket, cache, spoil):
    gguf(manager)
    serve_once(manager, {"a": {"source": "s3://bucket/a.gguf"}})
    bucket.stop()
    spoil(cache)
    manager.chat("a").error(503, "unavailable")
    assert len(manager.events("start")) == 1


def test_another_source_or_server_is_not_taken_for_the_cached_one(manager, bucket, deaf_url):
    gguf(manager)
    serve_once(manager, {"a": {"source": "s3://bucket/a.gguf"}})
    manager.stop()
    bucket.stop()
    elsewhere = {"source": "s3://bucket/a.gguf", "storage_options": {"endpoint_url": deaf_url}}
    manager.serve({"a": elsewhere, "b": {"source": "s3://bucket/b.gguf"}, "renamed": {"source": "s3://bucket/a.gguf"}})
    manager.chat("a").error(503, "unavailable")
    manager.chat("b").error(503, "unavailable")
    assert manager.chat("renamed").status == 200


def test_a_version_that_never_made_a_token_is_not_the_one_last_served(manager, bucket):
    first = gguf(manager).read_bytes()
    version = serve_once(manager, {"a": {"source": "s3://bucket/a.gguf"}})
    gguf(manager, mebibytes=2)
    with manager.holding("token"):
        manager.request("POST", "/api/models/a/load?wait=false")
        manager.wait_event("probed", count=2)
        manager.process.kill()
        manager.process.wait()
    bucket.stop()
    assert_from_cache(manager.start(), version)
    assert given(manager) == first


def test_a_failed_swap_brings_back_files_that_were_replaced(manager, bucket, cache):
    first = gguf(manager, mebibytes=10).read_bytes()
    # Neither the memory nor the cache's limit has room for two versions.
    manager.serve({"a": {"source": "s3://bucket/a.gguf", "memory": "600MiB"}}, memory="1GiB", cache_limit="15MiB")
    version = load(manager)["version"]
    gguf(manager, mebibytes=11)
    with manager.holding("token"):
        reloading = manager.send("POST", "/api/reload")
        new = manager.wait_event("probed", count=2)
        command("cache", "prune", "--all", "--cache-dir", cache, check=True)
        os.kill(new["pid"], signal.SIGKILL)
        manager.wait_event("start", count=3)
    finish(reloading).error(422, "engine_failed")
    assert manager.chat("a").status == 200 and given(manager) == first
    assert manager.models()["a"]["version"] == version and WARNING not in manager.log


@pytest.mark.parametrize("engine", ["llama.cpp", "vllm"])
def test_a_replaced_version_leaves_the_cache_once_its_engine_has_drained(manager, bucket, cache, engine):
    manager.install("vllm", "1.0+cpu")
    folder = manager.folder / "bucket/model"
    write = {
        "llama.cpp": lambda seed: manager.write_gguf(folder / "a.gguf", size=40 * MIB + 4 * seed),
        "vllm": lambda seed: save_big(folder, seed),
    }[engine]
    write(0)
    manager.serve({"a": {"source": "s3://bucket/model", "args": ["--use-loader"] * (engine == "vllm")}})
    first = load(manager)["version"]
    write(1)
    with manager.holding("stream"):
        streaming = manager.begin_chat("a", stream=True)
        manager.wait_event("request")
        manager.request("POST", "/api/reload?wait=false")
        eventually(lambda: manager.models()["a"]["version"] != first)
        eventually(lambda: du(cache) > 80 * MIB)
    assert finish(streaming).status == 200
    eventually(lambda: du(cache) < 42 * MIB)


def test_a_disk_with_room_for_one_version_gives_the_old_one_up(manager, bucket):
    gguf(manager, mebibytes=10)
    disk = manager.folder / "disk"
    manager.command = [*on_small_disk(disk, "15m"), *manager.command]
    manager.serve({"a": {"source": "s3://bucket/a.gguf"}}, cache_dir=disk, cache_limit="1TiB")
    first = load(manager)["version"]
    inside = Path(f"/proc/{manager.wait_event('start')['parent']}/root{disk}")
    assert manager.act("a", "unload").status == 200
    eventually(lambda: list(inside.glob("*/manifests/*")) and not list(inside.glob("*/leases/*")))
    gguf(manager, mebibytes=11)
    assert load(manager)["version"] != first and "no room for two versions" in manager.log


def test_new_settings_roll_out_in_an_outage_and_a_look_for_new_files_says_that_it_cannot(manager, bucket):
    gguf(manager)
    manager.serve({"a": {"source": "s3://bucket/a.gguf"}})
    version = load(manager)["version"]
    eventually(lambda: len(list(manager.folder.glob("cache/*/manifests/*/manifest"))) == 2)
    bucket.fail(500)
    manager.request("POST", "/api/reload").error(422, "unavailable", "the old one stays")
    manager.reload({"a": {"source": "s3://bucket/a.gguf", "args": ["--new"]}})
    assert "--new" in manager.events("start")[-1]["args"]
    assert_from_cache(manager, version)


def test_an_adapter_comes_from_the_cache_while_only_its_own_store_is_down(manager, bucket):
    adapter = gguf(manager, "sql").read_bytes()
    serve_once(manager, {"a": {"adapters": {"sql": "s3://bucket/sql.gguf"}}})
    manager.stop()
    bucket.stop()
    (warning,) = load(manager.start())["warnings"]
    assert WARNING in warning and "the adapter `sql`" in warning
    assert manager.chat("sql").status == 200 and given(manager, "--lora") == adapter


def test_a_config_with_a_source_of_its_own_comes_from_the_cache(manager, bucket, hub, monkeypatch):
    manager.install("vllm", "1.0+cpu")
    weights = manager.safetensors()
    hub.commit("org/name", {"config.json": (config := (weights / "config.json").read_bytes())})
    (weights / "config.json").unlink()
    variables = {"MODEL_NAME": "org/name", "TENSORIZER_URI": "s3://bucket/model", "SERVED_MODEL_NAME": "a"}
    variables |= {"PYTHONPATH": f"{manager.site}:{os.environ.get('PYTHONPATH', '')}"}
    variables |= {"BASE_PATH": manager.folder, "WEIGHTLIFT_CACHE_DIR": manager.folder / "cache"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    for is_down in (False, True):
        monkeypatch.setenv("PORT", str(free_port()))
        manager.launch("runpod", "--host", "127.0.0.1")
        assert manager.chat("a").status == 200
        assert ("the config and the tokenizer came from the cache" in manager.log) == is_down
        assert Path(manager.events("start")[-1]["args"][1], "config.json").read_bytes() == config
        eventually(lambda: len(list(manager.folder.glob("cache/*/manifests/*/manifest"))) >= 6)
        manager.stop()
        hub.stop()


@pytest.mark.parametrize("engine", ["llama.cpp", "transformers"])
def test_a_model_that_was_only_filled_starts_in_an_outage(manager, bucket, cache, engine):
    manager.install("transformers")
    source = manager.safetensors() if engine == "transformers" else gguf(manager)
    command("cache", "fill", f"s3://bucket/{source.name}", "--cache-dir", cache, check=True)
    bucket.stop()
    manager.serve({"a": {"source": f"s3://bucket/{source.name}", "engine": engine}})
    assert WARNING in load(manager)["warnings"][0]


def test_offline_mode_serves_a_hub_model_from_the_node_cache(manager, hub, monkeypatch):
    manager.install("vllm", "1.0+cpu")
    tensors = save_big(source := manager.folder / "model")
    commit = hub.commit("org/name", {path.name: path.read_bytes() for path in source.iterdir()})
    assert serve_once(manager, {"a": {"source": "org/name", "args": ["--use-loader"]}}) == f"commit {commit[:12]}"
    manager.stop()
    hub.reset()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model = load(manager.start())
    assert (model["version"], model.get("warnings"), hub.log) == (f"commit {commit[:12]}", None, [])
    assert manager.events("loaded")[-1]["sums"] == sums(tensors)


@pytest.mark.parametrize(("source", "name"), [("gpt2", "gpt2"), ("HUB/org/name/tree/main", "org/name")])
def test_a_hub_model_is_served_under_its_id_however_it_is_written(manager, hub, monkeypatch, source, name):
    monkeypatch.setenv("PATH", str(manager.llama.parent), prepend=os.pathsep)
    hub.commit(name, {"a.gguf": gguf(manager).read_bytes()})
    manager.start(source.replace("HUB", hub.url), cwd=manager.folder)
    manager.wait_for(name, state="ready")


def test_the_version_last_served_wins_over_an_older_copy_in_the_hubs_cache(manager, hub, isolated):
    hub.commit("org/name", {"a.gguf": gguf(manager).read_bytes()})
    snapshot_download("org/name", cache_dir=isolated / ".cache/huggingface/hub", endpoint=hub.url)
    hub.commit("org/name", {"a.gguf": (newer := gguf(manager, mebibytes=2).read_bytes())})
    version = serve_once(manager, {"a": {"source": "org/name"}})
    hub.stop()
    assert_from_cache(manager, version)
    assert given(manager) == newer


def test_a_version_is_named_by_its_etag_or_by_a_digest_that_covers_the_config(manager, bucket):
    manager.install("transformers")
    etag = bucket.etag(gguf(manager).stat()).strip('"')
    folder = manager.safetensors()
    manager.serve({"a": {"source": "s3://bucket/a.gguf"}, "b": {"source": "s3://bucket/model"}})
    assert load(manager)["version"] == f"ETag {etag}"
    first = load(manager, "b")["version"]
    etag = bucket.etag(min(folder.glob("*.safetensors")).stat()).strip('"')
    assert first.startswith("digest ") and first.endswith(f" (ETags {etag} and 1 more)")
    (folder / "config.json").write_text(json.dumps({"rope_theta": 1}))
    assert manager.request("POST", "/api/reload").status == 200
    assert manager.models()["b"]["version"] not in (first, None)


@pytest.fixture
def behind(manager, hub, isolated):
    """Serves a model whose copy in the Hub's own cache is one commit behind. Returns a function that updates that."""

    def download():
        snapshot_download("org/name", cache_dir=isolated / ".cache/huggingface/hub", endpoint=hub.url)

    hub.commit("org/name", {"a.gguf": gguf(manager).read_bytes()})
    download()
    hub.commit("org/name", {"a.gguf": gguf(manager, mebibytes=2).read_bytes()})
    serve_once(manager, {"a": {"source": "org/name"}})
    return download


def test_a_hub_that_denies_access_does_not_roll_a_model_back_to_an_older_copy(manager, hub, behind):
    version = load(manager)["version"]
    hub.repos["org/name"].private = True
    manager.request("POST", "/api/reload").error(422, "not_found", "the old one stays")
    assert manager.models()["a"]["version"] == version


@pytest.mark.parametrize("newest", ["the node cache", "the Hub's cache"])
def test_offline_mode_takes_the_cache_that_saw_the_branch_last(manager, hub, behind, monkeypatch, newest):
    manager.stop()
    if newest == "the Hub's cache":
        hub.commit("org/name", {"a.gguf": gguf(manager, mebibytes=3).read_bytes()})
        behind()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    load(manager.start())
    assert given(manager) == (manager.folder / "bucket/a.gguf").read_bytes()


def test_a_fallback_does_not_bring_back_a_model_whose_access_was_withdrawn(manager, bucket):
    gguf(manager)
    model = {"source": "s3://bucket/a.gguf", "timeout": "1s"}
    serve_once(manager, {"a": model})
    bucket.fail(403)
    manager.chat("a").error(503, "access_denied")
    bucket.fail(503)
    manager.configure({"a": {**model, "args": ["--new"]}})
    manager.request("POST", "/api/reload")
    manager.chat("a").error(503, "unavailable")
    assert len(manager.events("start")) == 1
