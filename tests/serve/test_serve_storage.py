"""A model's own storage options, `timeout` and `verify`, and the hints that name them."""

import json
import re
from pathlib import Path

import pytest
from big import MIB, flip, save_big, write_sums
from serve.managed import descendants
from servers import FileServer, Reply, s3_error
from support import command

SECRET = "hush-hush-1234"


@pytest.fixture
def guarded(files):
    """A web server that wants `SECRET` as its token."""
    files.fail(401, when=lambda request: request.headers.get("Authorization") != f"Bearer {SECRET}")
    return files


def test_each_model_has_its_own_server_and_keys(manager, serve, monkeypatch):
    models = {}
    servers = {}
    for name in "ab":
        manager.write_gguf(manager.folder / name / "bucket/m.gguf")
        servers[name] = serve(FileServer(manager.folder / name))
        monkeypatch.setenv(f"TEAM_{name.upper()}", SECRET + name)
        keys = {"aws_access_key_id": f"id-of-{name}", "secret_access_key": {"env": f"TEAM_{name.upper()}"}}
        models[name] = {"source": "s3://bucket/m.gguf", "storage_options": {"endpoint_url": servers[name].url, **keys}}
    manager.serve(models)
    for name, server in servers.items():
        assert manager.chat(name).status == 200
        assert server.log and all(f"=id-of-{name}/" in request.headers["Authorization"] for request in server.log)
    assert SECRET not in json.dumps(manager.events("start"))


@pytest.mark.parametrize("token", [{"env": "TEAM_A"}, SECRET], ids=["variable", "literal"])
def test_a_secret_reaches_its_own_loader_and_nothing_else(manager, guarded, monkeypatch, token):
    manager.install("vllm", "1.0+cpu")
    source = manager.safetensors()
    if token != SECRET:
        monkeypatch.setenv("TEAM_A", SECRET)
    url = f"{guarded.url}/bucket/model"
    # `--load` uses no cache, so it needs the token.
    own = {"source": url, "storage_options": {"token": token}, "args": ["--load", url]}
    own["args"] += ["--say", "I know $_WEIGHTLIFT_HANDOVER"]
    manager.serve({"a": own, "b": {"source": source}, "c": {}})
    assert [manager.chat(name).status for name in "abc"] == [200] * 3
    assert SECRET in json.dumps(manager.wait_event("start", "a")["env"])
    assert SECRET not in json.dumps([manager.wait_event("start", name) for name in "bc"])
    assert "I know" in manager.log

    shown = [manager.log, *(manager.get(path).text for path in ("/api/models", "/api/models/a/logs", "/metrics"))]
    shown += [Path(f"/proc/{pid}/cmdline").read_text() for pid in descendants(manager.process.pid)]
    shown += [json.dumps(manager.wait_event("start", "a")["args"])]
    stored = (path for path in manager.folder.glob("cache/**/*") if path.is_file())
    assert not any(SECRET in text for text in shown + [path.read_text(errors="replace") for path in stored])


def test_a_secret_is_hidden_in_its_engines_output_however_that_prints_it(manager, guarded):
    manager.write_gguf(manager.folder / "bucket/a.gguf")
    keys = {"storage_options": {"token": SECRET}, "args": ["--say", f"it is {SECRET}", "--exit", "1"]}
    reply = manager.serve({"a": {"source": f"{guarded.url}/bucket/a.gguf", **keys}}).chat("a")
    assert "it is ***" in reply.text and SECRET not in reply.text + manager.log


def test_a_standby_that_inherited_a_secret_is_not_used_once_a_model_claims_that(manager, guarded, monkeypatch):
    manager.install("vllm", "1.0+cpu")
    models = {"b": {"source": manager.safetensors()}}
    monkeypatch.setenv("TEAM_A", SECRET)
    monkeypatch.setenv("HF_TOKEN", "for-everyone")
    manager.serve(models).wait_event("import")
    models["a"] = {"source": guarded.url, "storage_options": {"token": {"env": "TEAM_A"}}}
    models["c"] = {"storage_options": {"token": {"env": "HF_TOKEN"}}}
    manager.reload(models)
    assert manager.chat("b").status == 200
    variables = manager.wait_event("start", "b")["env"]
    assert "TEAM_A" not in variables and variables["HF_TOKEN"] == "for-everyone"


def test_an_adapter_takes_its_models_options_only_in_the_same_store(manager, guarded, serve):
    for name in ("a", "near", "far", "own"):
        manager.write_gguf(manager.folder / f"bucket/{name}.gguf")
    other = serve(FileServer(manager.folder))
    adapters = {
        "near": f"{guarded.url}/bucket/near.gguf",
        "far": f"{other.url}/bucket/far.gguf",
        "own": {"source": f"{other.url}/bucket/own.gguf", "storage_options": {"token": "its-own"}},
    }
    model = {"adapters": adapters, "source": f"{guarded.url}/bucket/a.gguf", "storage_options": {"token": SECRET}}
    manager.serve({"a": model})
    assert [manager.chat(name).status for name in adapters] == [200] * 3
    sent = {(it.path, it.headers.get("Authorization")) for it in other.log if re.search(r"(far|own)\.gguf$", it.path)}
    assert sent == {("/bucket/far.gguf", None), ("/bucket/own.gguf", "Bearer its-own")}


def test_verify_and_timeout_are_each_models_own_and_reach_its_loader(manager, files):
    manager.install("vllm", "1.0+cpu")
    save_big(source := manager.folder / "bucket/model")
    write_sums(source)
    flip(min(source.glob("*.safetensors")), 9 * MIB)
    url = f"{files.url}/bucket/model"
    lax = {"source": url, "verify": False, "timeout": "90s", "concurrency": 3, "args": ["--use-loader"]}
    files.hook(lambda request, reply: Reply(500), when=lambda request: "down" in request.path)
    down = {"source": f"{files.url}/down.gguf", "timeout": "200ms"}
    manager.serve({"strict": {"source": url, "args": ["--use-loader"]}, "lax": lax, "down": down})
    manager.chat("strict").error(503, "corrupt")
    assert manager.chat("lax").status == 200
    args = manager.wait_event("start", "lax")["args"]
    options = json.loads(args[args.index("--model-loader-extra-config") + 1])
    assert (options["verify"], options["timeout"], options["concurrency"]) == (False, 90, 3)
    assert re.search(r"in 0\.\d s|for 200ms", manager.chat("down").error(503, "unavailable")["message"])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('storage_options = "token"', "must be a table"),
        (f'storage_options.tokn = "{SECRET}"', "`tokn` is not a storage option"),
        ('storage_options.token = { env = "NOT_SET" }', "the variable NOT_SET for `token` is not set"),
        (f'storage_options.token = {{ env = "{SECRET}" }}', "the variable for `token` is not set"),
        ('storage_options.token = { file = "a" }', '{ env = "NAME" }'),
        ('storage_options.token = "${TEAM_A}"', 'token = { env = "NAME" }'),
        ('storage_options.token = " "', "is empty"),
        (f'storage_options.token = ["{SECRET}"]', "must be text"),
        ('storage_options = { region = "a", AWS_REGION = "b" }', "given twice"),
        ('storage_options.anonymous = "maybe"', "true or false"),
        ("timeout = 0", "is zero"),
        ("concurrency = 0", "from 1 to 1024"),
        ('verify = "always"', "true or false"),
        ('adapters.sql = { revision = "v1" }', "the adapter `sql` has no `source`"),
        ('adapters.sql = { sorce = "a" }', "did you mean `source`"),
    ],
)
def test_a_bad_setting_is_pointed_at_and_never_quoted(manager, line, said):
    manager.write(f'[models.a]\nsource = "a.gguf"\n{line}\n')
    done = command("serve", "--check", "--config", manager.config)
    assert done.returncode and "weightlift.toml:3:" in done.stderr and said in done.stderr, done.stderr
    assert SECRET not in done.stderr


def test_a_hint_names_the_key_that_mends_the_model(manager, guarded):
    manager.write_gguf(manager.folder / "bucket/a.gguf")
    model = {"source": f"{guarded.url}/bucket/a.gguf"}
    manager.serve({"a": model}).chat("a").error(503, "access_denied", "`storage_options.token`")
    manager.reload({"a": {**model, "storage_options": {"token": SECRET}}})
    assert manager.chat("a").status == 200


def test_a_hint_that_names_a_variable_says_what_overrides_it(manager, files):
    files.hook(lambda request, reply: s3_error(403, "SignatureDoesNotMatch"))
    storage = {"endpoint_url": files.url, "access_key_id": "id", "secret_access_key": "wrong"}
    manager.serve({"a": {"source": "s3://bucket/a.gguf", "storage_options": storage}})
    hint = manager.chat("a").error(503, "access_denied", "AWS_SECRET_ACCESS_KEY")["hint"]
    assert hint.count("`storage_options` override") == 1


def test_without_a_config_a_hint_names_a_variable_or_says_that_it_needs_a_config(manager, guarded, monkeypatch):
    def hint():
        done = command("serve", "--check", "--json", f"{guarded.url}/a.gguf")
        return json.loads(done.stdout)["models"][0]["error"]["hint"]

    assert "`storage_options.token` (a key of the file for `weightlift serve --config`)" in hint()
    guarded.fail(500)
    monkeypatch.setenv("WEIGHTLIFT_TIMEOUT", "0.2")
    assert "raise WEIGHTLIFT_TIMEOUT" in hint()
