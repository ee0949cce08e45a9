"""A registry's credentials, tokens, redirects and TLS."""

import json
import os
import time

import pytest
import trustme
from registries import BlobHost, Registry, TokenService, basic, contents, docker_registry, is_blob, oras
from servers import Reply, save_model
from support import assert_same, command, fails

import weightlift

PASSWORD = TokenService.PASSWORD
READER = {"username": "reader", "password": PASSWORD}


@pytest.fixture
def model(registry, tmp_path):
    tensors = save_model(tmp_path / "model")
    return registry.modelpack(contents(tmp_path / "model")), tensors


@pytest.fixture
def tokens(registry, serve):
    return serve(TokenService(registry))


@pytest.fixture
def log_in(isolated):
    def write(config, path=isolated / ".docker/config.json"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(config))

    return write


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """Makes the credential helper `test` of a shell script."""

    def write(script):
        (tmp_path / "docker-credential-test").write_text(f'#!/bin/sh\n[ "$1" = get ] || exit 9\n{script}\n')
        (tmp_path / "docker-credential-test").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return write


def test_what_oras_login_saved_opens_a_registry_with_passwords(tmp_path):
    tensors = save_model(tmp_path / "model")
    # This is PASSWORD, hashed with bcrypt.
    (tmp_path / "users").write_text("reader:$2b$04$abcdefghijklmnopqrstuuil3jce5xPpmQ.pMxW9FNwb2t4dhV9Iy\n")
    with docker_registry(tmp_path, auth={"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}}) as port:
        host = f"127.0.0.1:{port}"
        with fails("access_denied", "UNAUTHORIZED", f"docker login {host}"):
            weightlift.load(f"oci://{host}/model")
        oras("login", "--plain-http", "--username", "reader", "--password-stdin", host, input=PASSWORD)
        oras("push", "--plain-http", f"{host}/model:latest", *contents(tmp_path / "model"), cwd=tmp_path / "model")
        assert_same(weightlift.load(f"oci://{host}/model"), tensors)
        with fails("access_denied", "`anonymous` out"):
            weightlift.load(f"oci://{host}/model", storage_options={"anonymous": True})
        with fails("access_denied", "this user may read it"):
            weightlift.load(f"oci://{host}/model", storage_options={"username": "reader", "password": "wrong"})


def test_a_public_model_takes_one_anonymous_token(model, tokens):
    tokens.public = True
    assert_same(weightlift.load(model[0]), model[1])
    assert [request.headers.get("Authorization") for request in tokens.log] == [None]


@pytest.mark.parametrize("place", ["options", "auth", "URL key", "identity", "DOCKER_CONFIG", "REGISTRY_AUTH_FILE"])
def test_credentials_are_found(model, registry, tokens, log_in, place, tmp_path, monkeypatch):
    login = {"identitytoken": tokens.IDENTITY} if place == "identity" else {"auth": basic("reader", PASSWORD)}
    key = f"https://{registry.host}/v1/" if place == "URL key" else registry.host
    config = {"auths": {"other.invalid": {"auth": basic("other", "other")}, key: login}}
    if place.isupper():
        log_in(config, tmp_path / "config.json")
        monkeypatch.setenv(place, str(tmp_path if place == "DOCKER_CONFIG" else tmp_path / "config.json"))
    elif place != "options":
        log_in(config)
    assert_same(weightlift.load(model[0], storage_options=READER if place == "options" else {}), model[1])
    assert not any("Basic" in request.headers.get("Authorization", "") for request in registry.log)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_a_script_wrote_is_read(model, registry, tokens, encoding, tmp_path, monkeypatch):
    auth = basic("reader", PASSWORD)
    config = {"auths": {registry.host: {"auth": f"{auth[:8]}\n{auth[8:]}\n"}}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    assert_same(weightlift.load(model[0]), model[1])


@pytest.mark.parametrize("key", ["credsStore", "credHelpers"])
@pytest.mark.parametrize("login", [("reader", PASSWORD), ("<token>", TokenService.IDENTITY)])
def test_a_helper_is_asked_about_the_registry(model, registry, tokens, log_in, helper, key, login):
    reply = json.dumps({"Username": login[0], "Secret": login[1]})
    helper(f"""[ "$(cat)" = {registry.host} ] && echo '{reply}'""")
    log_in({"credsStore": "absent"} | {key: "test" if key == "credsStore" else {registry.host: "test"}})
    assert_same(weightlift.load(model[0]), model[1])


def test_a_helper_that_has_nothing_fails_or_hangs(model, tokens, log_in, helper):
    tokens.public = True
    log_in({"credsStore": "test"})
    with fails("access_denied", "docker-credential-test cannot be run"):
        weightlift.load(model[0])
    helper("echo credentials not found in native keychain; exit 1")
    assert_same(weightlift.load(model[0]), model[1])
    for status in (0, 3):
        helper(f"echo secret; echo secret >&2; exit {status}")
        done = command("load", "--verbose", model[0])
        assert "docker-credential-test" in done.stderr and "secret" not in done.stdout + done.stderr
    helper("exec sleep 600")
    with fails("unavailable"):
        weightlift.load(model[0], timeout=1)


def test_no_message_holds_a_secret(model, registry, tokens, log_in, serve):
    def refusal(url=model[0]):
        done = command("load", "--verbose", url)
        shown = done.stdout + done.stderr
        assert done.returncode and "secret" not in shown and basic("reader", "wrong-secret") not in shown
        return shown

    assert "credentials go in" in refusal(f"oci://reader:secret@{registry.host}/model")
    log_in({"auths": {registry.host: "secret"}})
    assert "config.json" in refusal()
    log_in({"auths": {registry.host: {"auth": basic("reader", "wrong-secret")}}})
    assert "error[access_denied]" in refusal() and len(tokens.log) <= 2
    log_in({"auths": {registry.host: READER}})
    serve(BlobHost(registry)).fail(403)
    assert "allow that in any firewall" in refusal()


def test_a_token_is_renewed_when_it_is_refused_and_before_it_expires(model, registry, tokens):
    with weightlift.open(model[0], storage_options=READER) as checkpoint:
        tokens.valid.clear()
        tokens.lifetime = 2
        assert_same(checkpoint.load(), model[1])
        time.sleep(2)
        expired = {f"Bearer {token}" for token in tokens.valid}
        registry.reset()
        assert_same(checkpoint.load(), model[1])
    assert registry.log and not expired & {request.headers["Authorization"] for request in registry.log}


def test_a_redirect_gets_no_credentials_and_is_asked_for_again_when_it_expires(model, registry, tokens, serve):
    blobs = serve(BlobHost(registry))
    with weightlift.open(model[0], storage_options=READER) as checkpoint:
        registry.reset()
        assert_same(checkpoint.load(), model[1])
        assert not any(map(is_blob, registry.log))
        blobs.signature = "another"
        assert_same(checkpoint.load(), model[1])
    assert blobs.log and not any("Authorization" in request.headers for request in blobs.log)


def test_the_challenge_of_a_redirects_target_is_not_answered(model, registry, tokens, serve):
    blobs = serve(BlobHost(registry))
    blobs.hook(lambda request, reply: Reply(401, headers={"WWW-Authenticate": f'Bearer realm="{blobs.url}/token"'}))
    with fails("access_denied"):
        weightlift.load(model[0], storage_options=READER)
    assert not any(request.path == "/token" or "Authorization" in request.headers for request in blobs.log)


def test_tls_is_used_and_verified(registry_process, serve, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    registry = serve(Registry(*registry_process, authority.issue_cert("127.0.0.1")))
    tensors = save_model(tmp_path / "model")
    url = registry.modelpack(contents(tmp_path / "model"))
    with fails("io", "certificate"):
        weightlift.load(url)
    assert_same(weightlift.load(url, storage_options={"ca_bundle": tmp_path / "ca.pem"}), tensors)


def test_plain_http_beyond_loopback_must_be_asked_for(model, registry, monkeypatch):
    # The proxy joins every host to this machine's loopback, so the name is never looked up.
    host = f"registry.invalid:{registry.upstream}"
    registry.refuse = lambda request: Reply(200) if request.method == "CONNECT" else None
    monkeypatch.setenv("ALL_PROXY", registry.url)
    url = model[0].replace(registry.host, host)
    with fails("io", "does not speak TLS", f"WEIGHTLIFT_PLAIN_HTTP={host}"):
        weightlift.load(url)
    assert {request.method for request in registry.log} == {"CONNECT"}
    assert_same(weightlift.load(url, storage_options={"plain_http": True}), model[1])
    monkeypatch.setenv("WEIGHTLIFT_PLAIN_HTTP", f"other.invalid, {host}")
    assert_same(weightlift.load(url), model[1])

    registry.require('Bearer realm="http://tokens.invalid/token"', lambda *_: False)
    with fails("access_denied", "does not use HTTPS"):
        weightlift.load(model[0], storage_options=READER)
