"""Pushing to a real registry, with oras as the reader."""

import json
import signal
import subprocess
import sys
import threading
import time

import pytest
from registries import BlobHost, TokenService, basic, contents, digest, oras
from safetensors.torch import save_file
from servers import Reply, save_model
from support import assert_same, command, eventually, fails, noise

import weightlift


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "llama"


@pytest.fixture
def tensors(folder):
    tensors = save_model(folder)
    (folder / "config.json").write_text("{}")
    (folder / "merges.txt").touch()
    return tensors


@pytest.fixture
def url(registry):
    return f"{registry.repository}:v1"


def push(*words):
    done = command("push", "--json", *words)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*words):
    done = command("push", *words)
    assert done.returncode
    return done.stderr


def is_weights(request):
    return request.method == "PATCH" and len(request.body) > 100_000


def unfinished(registry):
    """The uploads of weights that were neither completed nor aborted."""
    ended = {request.path for request in registry.log if request.method in ("PUT", "DELETE")}
    return {request.path for request in registry.log if is_weights(request)} - ended


def test_oras_pulls_a_modelpack_of_raw_layers(registry, url, folder, tensors, tmp_path):
    pushed = push(folder, url)
    oras("pull", "--plain-http", f"{registry.direct}:v1", "-o", tmp_path / "pulled")
    pulled = contents(tmp_path / "pulled")
    assert pulled.items() >= contents(folder).items() and set(pulled) - set(contents(folder)) == {
        "SHA256SUMS",
        "weightlift.json",
    }
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=tmp_path / "pulled", check=True)
    assert pushed["destination"] == f"{url}@{oras('resolve', '--plain-http', f'{registry.direct}:v1').strip()}"
    assert_same(weightlift.load(pushed["destination"]), tensors)

    manifest = registry.manifest()
    assert manifest["artifactType"] == "application/vnd.cncf.model.manifest.v1+json"
    types = {layer["annotations"]["org.cncf.model.filepath"]: layer["mediaType"] for layer in manifest["layers"]}
    assert types["config.json"] == "application/vnd.cncf.model.weight.config.v1.raw"
    assert types["model-00001-of-00002.safetensors"] == "application/vnd.cncf.model.weight.v1.raw"
    assert json.loads(registry.stored(manifest["config"]["digest"]).read_text()) == {
        "descriptor": {},
        "config": {"format": "safetensors"},
        "modelfs": {"type": "layers", "diffIds": [layer["digest"] for layer in manifest["layers"]]},
    }
    changes = [request.path for request in registry.log if request.method not in ("GET", "HEAD")]
    assert [path for path in changes if "/manifests/" in path] == changes[-1:]


def test_a_file_of_many_parts_streams_in_order_within_little_memory(url, tmp_path):
    tensors = {"a": noise(11 << 20)}
    save_file(tensors, tmp_path / "model.safetensors")
    push(tmp_path, url, "--memory-limit", "24MiB")
    assert_same(weightlift.load(url), tensors)


def test_a_slow_source_is_not_taken_for_a_stalled_registry(url, files, tmp_path):
    """The source makes progress all the time, but takes longer than the timeout for a whole part."""

    def trickle(request, reply):
        time.sleep(0.5)
        reply.cut_at = 1 << 20

    tensors = {"a": noise(4 << 20)}
    save_file(tensors, tmp_path / "model.safetensors")
    files.hook(trickle, when=lambda request: len(request.range or ()) > 1 << 20)
    push(f"{files.url}/model.safetensors", url, "--timeout=3", "--concurrency=1")
    assert_same(weightlift.load(url), tensors)


def test_save_writes_to_a_registry(registry, url):
    weightlift.save(tensors := {"a": noise(1000), "b": noise(30, 20, seed=1).T}, url)
    assert_same(weightlift.load(url), tensors)
    with fails("invalid_argument", "holds another model"):
        weightlift.save({"a": noise(1000)}, url)


def test_blobs_that_are_there_are_not_sent_again(registry, url, folder, tensors, serve):
    first = push(folder, url)
    serve(BlobHost(registry))
    registry.reset()
    for again in (push(folder, url), push(folder, f"{registry.repository}:v2")):
        assert again["destination"][-64:] == first["destination"][-64:] and all(file["kept"] for file in again["files"])
    assert not any(request.method in ("POST", "PATCH") for request in registry.log)
    (folder / "config.json").write_text('{"a": 1}')
    assert [file["name"] for file in push(folder, url, "--overwrite")["files"] if not file["kept"]] == ["config.json"]


def test_a_second_mirror_of_the_hub_reads_no_weights(hub, url, folder, tensors):
    save_file(tensors := {"a": noise(2 << 20)}, folder / "model.safetensors")
    hub.commit("org/name", {name: (folder / name).read_bytes() for name in ("config.json", "model.safetensors")})
    push("hf://org/name", url)
    hub.cdn.reset()
    push("hf://org/name", url)
    assert hub.cdn.bytes_sent < 1 << 20
    assert_same(weightlift.load(url), tensors)


def test_a_modelcar_is_repacked_with_raw_layers(registry, url, folder, tensors):
    push(registry.image(contents(folder, "models/"), tag="image"), url)
    assert {digest(data) for data in contents(folder).values()} < {it["digest"] for it in registry.manifest()["layers"]}


@pytest.mark.parametrize("shards", [1, 2])
def test_another_model_is_replaced_only_with_overwrite(registry, url, folder, tensors, tmp_path, shards):
    push(folder, url)
    other = save_model(tmp_path / "other", shards, seed=1)
    for name in ("config.json", "merges.txt"):
        (tmp_path / "other" / name).write_bytes((folder / name).read_bytes())
    registry.reset()
    assert "holds another model" in refusal(tmp_path / "other", url)
    assert {request.method for request in registry.log} == {"GET"}
    assert bool(push(tmp_path / "other", url, "--overwrite")["removed"]) == (shards == 1)
    assert_same(weightlift.load(url), other)


def test_a_model_that_appears_during_a_push_is_not_replaced(registry, url, folder, tensors, tmp_path):
    other = save_model(tmp_path / "other", seed=1)
    registry.hook(lambda *_: registry.modelpack(contents(tmp_path / "other")) and None, when=is_weights, times=1)
    assert "holds another model" in refusal(folder, url)
    assert_same(weightlift.load(url), other)


@pytest.mark.parametrize("method", ["POST", "PATCH", "PUT"])
def test_a_lost_reply_is_retried(registry, url, folder, tensors, method):
    registry.fail(502, when=lambda request: request.method == method, times=3)
    push(folder, url)
    assert_same(weightlift.load(url), tensors)
    assert not unfinished(registry)


@pytest.mark.parametrize("cause", ["damage", "too large", "wrong source", "SIGINT", "SIGKILL"])
def test_a_failed_push_leaves_the_old_model(registry, url, folder, tensors, cause):
    push(folder, url)
    save_model(folder, seed=1)
    words = [folder, url, "--overwrite"]
    if cause == "damage":
        registry.refuse = lambda request: is_weights(request) and setattr(request, "body", request.body[::-1])
        assert "DIGEST_INVALID" in refusal(*words)
    elif cause == "too large":
        registry.refuse = lambda request: is_weights(request) and Reply(413)
        assert "smaller shards" in refusal(*words)
    elif cause == "wrong source":
        (folder / "SHA256SUMS").write_text(f"{'0' * 64}  model-00001-of-00002.safetensors\n")
        assert "does not match its hash" in refusal(*words)
    else:
        ended = threading.Event()
        registry.refuse = lambda request: is_weights(request) and ended.wait() and Reply(500)
        registry.reset()
        with subprocess.Popen([sys.executable, "-m", "weightlift", "push", *words]) as process:
            eventually(lambda: sum(map(is_weights, registry.log)) == 2)
            process.send_signal(getattr(signal, cause))
        ended.set()
    assert_same(weightlift.load(url), tensors)
    assert cause == "SIGKILL" or not unfinished(registry)


def test_a_push_needs_the_right_to_and_outlives_its_tokens(registry, url, folder, tensors, serve, isolated):
    tokens = serve(TokenService(registry))
    shown = refusal(folder, url, "-O", "username=reader", "-O", f"password={tokens.PASSWORD}")
    assert "error[access_denied]" in shown and "may write to it" in shown and "secret" not in shown
    (isolated / ".docker").mkdir()
    login = {"auth": basic("writer", tokens.PASSWORD)}
    (isolated / ".docker/config.json").write_text(json.dumps({"auths": {registry.host: login}}))
    for method in ("POST", "PATCH"):
        registry.hook(lambda *_: tokens.valid.clear(), when=lambda request, it=method: request.method == it, times=2)
    push(folder, url)
    assert_same(weightlift.load(url), tensors)


def test_an_upload_on_another_host_gets_no_credentials(registry, url, folder, tensors, serve):
    tokens = serve(TokenService(registry))
    other = serve(type(registry)(registry.upstream, registry.folder))

    def send_elsewhere(request, reply):
        if reply.status == 202:
            reply.headers["Location"] = other.url + reply.headers["Location"]

    registry.hook(send_elsewhere)
    push(folder, url, "-O", "username=writer", "-O", f"password={tokens.PASSWORD}")
    assert any(map(is_weights, other.log)) and not any("Authorization" in request.headers for request in other.log)


def test_a_slice_of_a_pushed_model_is_verified(registry, url, folder, tensors):
    push(folder, url)
    marker = tensors["layers.0.1"].numpy().tobytes()[5000:5016]
    registry.hook(lambda request, reply: setattr(reply, "body", reply.body.replace(marker, bytes(16))))
    with fails("corrupt"):
        weightlift.load(url, select="layers.0.1")


def test_a_wrong_destination_is_named(registry, url, folder, tensors, deaf_url):
    for destination, text in {
        f"{url}/folder": "pushed to a tag",
        f"{registry.repository}@sha256:{'0' * 64}": "pushed to a tag",
        f"oci://{registry.host}/Llama": "lower-case",
        deaf_url.replace("http", "oci") + "/llama": "cannot connect",
    }.items():
        assert text in refusal(folder, destination)
    with fails("not_found"):
        weightlift.load(url)
