"""The Hugging Face Hub, through a stand-in that `huggingface_hub` accepts too."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import safetensors.torch
from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download
from servers import Hub, Reply, Server, redirect, save_model
from support import assert_same, fails, noise

import weightlift
from weightlift._plugin.files import Location

REPO = "org/name"
SOURCE = f"hf://{REPO}"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.fixture
def publish(hub, tmp_path):
    """Commits a model, and returns the commit and the tensors."""

    def commit(seed=0, ref="main", folder=""):
        model = save_model(tmp_path / "staged", seed=seed)
        files = {folder + path.name: path.read_bytes() for path in (tmp_path / "staged").iterdir()}
        return hub.commit(REPO, {**files, "config.json": b"{}"}, ref), model

    return commit


@pytest.fixture
def model(publish):
    return publish()[1]


@pytest.fixture
def cache(isolated):
    return isolated / ".cache/huggingface/hub"


@pytest.fixture
def download(hub, cache):
    """Fills the user's cache with `huggingface_hub`."""

    def run(**options):
        folder = snapshot_download(REPO, endpoint=hub.url, **{"cache_dir": cache, "token": False, **options})
        hub.reset()
        hub.cdn.reset()
        return folder

    return run


@contextmanager
def warns_of_the_copy(*texts):
    with pytest.warns(weightlift.LoadWarning) as caught:
        yield
    assert [warning.message.code for warning in caught] == ["hub_unavailable"]
    assert all(text in str(caught[0].message) for text in texts)


def files_asked(hub):
    return {request.path.rpartition("/")[2] for request in hub.log if "/resolve/" in request.path}


@pytest.mark.parametrize("source", [SOURCE, REPO, f"{SOURCE}@main", f"{SOURCE}/model.safetensors.index.json"])
def test_a_model_loads_and_nothing_is_written(model, isolated, source):
    assert_same(weightlift.load(source), model)
    assert not list(isolated.iterdir())


@pytest.mark.parametrize(
    ("ref", "written"), [("v1.0", "v1.0"), ("refs/pr/7", "refs/pr/7"), ("a/b#c", "a%2Fb%23c"), ("old", None)]
)
def test_a_revision_is_a_branch_a_pull_request_or_a_commit(publish, model, ref, written):
    commit, other = publish(seed=1, ref=ref)
    assert_same(weightlift.load(f"{SOURCE}@{written or commit}"), other)
    assert_same(weightlift.load(REPO, revision=ref if written else commit), other)
    assert_same(weightlift.load(REPO), model)


def test_two_revisions_are_refused(model):
    with fails("invalid_argument", "`a`", "`b`"):
        weightlift.load(f"{SOURCE}@a", revision="b")


def test_a_push_during_a_load_changes_nothing(publish, model):
    with weightlift.open(SOURCE) as checkpoint:
        publish(seed=1)
        assert_same(checkpoint.load(), model)


def test_a_mirror_that_serves_another_commit_is_noticed(hub, model):
    hub.hook(lambda _, reply: reply.headers.update({"X-Repo-Commit": "f" * 40}), when=lambda r: SHARDS[0] in r.path)
    with fails("changed", SHARDS[0]):
        weightlift.load(SOURCE)


def test_a_redirect_to_another_commit_stays_refused(hub, model):
    with weightlift.open(SOURCE) as checkpoint:
        hub.expire_signatures()
        hub.hook(lambda _, reply: reply.headers.update({"X-Repo-Commit": "f" * 40}))
        for _ in range(2):
            with fails("changed"):
                checkpoint.load(select="layers.0.2")


def test_a_subfolder_is_given_either_way(publish):
    _, model = publish(folder="text encoder/2/")
    assert_same(weightlift.load(f"{SOURCE}/text encoder/2"), model)
    assert_same(weightlift.load(SOURCE, subfolder="text encoder/2"), model)
    with fails("not_found", f"{SOURCE}/vae"):
        weightlift.load(f"{SOURCE}/vae")


@pytest.mark.parametrize("path", ["", "/model.safetensors.index.json"])
def test_listings_are_paged_and_stay_on_the_mirror(hub, model, path):
    def name_another_host(_, reply):
        if "Link" in reply.headers:
            reply.headers["Link"] = reply.headers["Link"].replace(hub.url, hub.cdn.url)

    hub.page_size = 1
    hub.hook(name_another_host)
    assert_same(weightlift.load(SOURCE + path), model)
    assert {request.query.get("cursor") for request in hub.log} == {None, "1", "2", "3"}


@pytest.mark.parametrize("path", ["", "/absent.safetensors"])
def test_a_listing_that_repeats_a_page_ends_at_once(hub, model, path):
    def repeat(request, reply):
        if "/tree/" in request.path:
            reply.headers["Link"] = f'<{hub.url}{request.path}?cursor=1>; rel="next"'

    hub.hook(repeat)
    with fails("too_large", "listing"):
        weightlift.load(SOURCE + path)
    assert len(hub.log) < 20


def test_a_renamed_repository_is_followed_with_the_token(hub, model, monkeypatch):
    hub.repos[REPO].private, hub.page_size = True, 2
    monkeypatch.setenv("HF_TOKEN", Hub.TOKEN)
    hub.hook(lambda r, _: redirect(r.target.replace("old/name", REPO), 307), when=lambda r: "old/name" in r.path)
    assert_same(weightlift.load("hf://old/name"), model)


@pytest.mark.parametrize("path", ["", "/model.safetensors.index.json"])
@pytest.mark.parametrize(
    ("state", "token", "revision", "theirs", "code", "said"),
    [
        ("private", Hub.STRANGER, "main", errors.RepositoryNotFoundError, "not_found", "or it is private"),
        ("gated", None, "main", errors.GatedRepoError, "access_denied", "no token was given"),
        ("gated", Hub.STRANGER, "main", errors.GatedRepoError, "access_denied", "ask for access at http://127.0.0.1"),
        ("open", None, "v9", errors.RevisionNotFoundError, "not_found", "no revision `v9`"),
        ("open", None, "e" * 40, errors.RevisionNotFoundError, "not_found", "no revision `eeee"),
        ("open", "hf_revoked_secret", "main", errors.HfHubHTTPError, "access_denied", "Invalid credentials"),
    ],
)
def test_a_refusal_means_what_it_means_to_huggingface_hub(hub, model, path, state, token, revision, theirs, code, said):
    hub.repos[REPO].private, hub.repos[REPO].gated = state == "private", state == "gated"
    with pytest.raises(theirs):
        HfApi(hub.url).get_hf_file_metadata(
            url=f"{hub.url}/{REPO}/resolve/{revision}/config.json", token=token or False
        )
    with fails(code, said) as caught:
        weightlift.load(SOURCE + path, revision=revision, storage_options={"token": token})
    assert "secret" not in str(caught.value)


def test_an_unknown_id_may_be_private_or_a_mistyped_path(hub):
    with fails("not_found", "or it is private", "no local path", "HF_TOKEN"):
        weightlift.load("models/llama")
    assert len(hub.log) == 1


@pytest.mark.parametrize(
    ("status", "headers", "said"),
    [
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "disabled"),
        (402, {"X-Error-Code": "EgressLimitReached", "X-Error-Message": "5 TB used"}, "5 TB used"),
        (401, {"X-Error-Message": "User Access Token is expired"}, "expired"),
    ],
)
def test_the_hubs_other_refusals_are_passed_on(hub, model, status, headers, said):
    hub.fail(status, headers)
    with fails("access_denied", said):
        weightlift.load(SOURCE)


def test_a_server_that_is_not_the_hub_is_named(hub):
    hub.hook(lambda *_: Reply(200, b"<html>Sign in to the network</html>"))
    with fails("io", "HF_ENDPOINT"):
        weightlift.load(SOURCE)


@pytest.mark.parametrize("state", ["private", "gated"])
def test_the_token_opens_a_repository_and_never_reaches_the_cdn(hub, model, state):
    setattr(hub.repos[REPO], state, True)
    assert_same(weightlift.load(SOURCE, storage_options={"token": Hub.TOKEN}), model)
    assert {request.headers["Authorization"] for request in hub.cdn.log} == {None}


def test_a_redirect_is_fetched_once_and_again_when_it_expires(hub, model):
    with weightlift.open(SOURCE) as checkpoint:
        hub.reset()
        assert_same(checkpoint.load(), model)
        assert not hub.log
        hub.expire_signatures()
        assert_same(checkpoint.load(), model)
    assert files_asked(hub) == set(SHARDS)


def test_a_blocked_cdn_is_named_without_its_signature(hub, model):
    hub.cdn.fail(403)
    with fails("access_denied", f"localhost:{hub.cdn.port}", "firewall") as caught:
        weightlift.load(SOURCE)
    assert "secret" not in str(caught.value)


def test_a_mirror_that_sends_a_token_holder_elsewhere_is_named(hub, model, serve, monkeypatch):
    hub.repos[REPO].private = True
    (mirror := serve(Server())).hook(lambda request, _: redirect(hub.url + request.target, 308))
    monkeypatch.setenv("HF_ENDPOINT", mirror.url)
    with fails("access_denied", "HF_ENDPOINT redirects"):
        weightlift.load(SOURCE, storage_options={"token": Hub.TOKEN})


def test_a_rate_limit_is_waited_out_and_logged(hub, model, caplog):
    hub.fail(429, {"RateLimit": '"resolvers";r=0;t=1'}, when=lambda request: ".safetensors" in request.path, times=3)
    assert_same(weightlift.load(SOURCE), model)
    said = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert said and all("rate limit for callers with no token" in line and "in 1 s" in line for line in said)


def test_the_command_waits_for_a_window_that_outlasts_the_default_timeout(hub, model):
    hub.fail(429, {"RateLimit": '"api";r=0;t=240', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'})
    with subprocess.Popen([sys.executable, "-m", "weightlift", "load", SOURCE], stderr=subprocess.PIPE) as process:
        try:
            assert re.match(rb"warning: .*rate limit.* 240 s; waiting", process.stderr.readline())
            assert process.poll() is None
        finally:
            process.kill()


@pytest.mark.parametrize(("seconds", "options"), [(240, {"timeout": 30}), (3600, {})])
def test_a_rate_limit_past_a_chosen_timeout_or_any_window_fails_at_once(hub, model, seconds, options):
    hub.fail(429, {"RateLimit": f'"api";r=0;t={seconds}'})
    with fails("unavailable", f"{seconds} s", "HF_TOKEN"):
        weightlift.load(SOURCE, **options)
    assert len(hub.log) == 1


def test_a_whole_copy_is_used_rather_than_waiting_for_a_rate_limit(hub, model, download):
    download()
    hub.fail(429, {"RateLimit": '"api";r=0;t=240'})
    with warns_of_the_copy("rate limit"):
        assert_same(weightlift.load(SOURCE), model)


def ask_huggingface_hub(expression):
    """It reads its variables on import, so it gets a process of its own."""
    script = f"from huggingface_hub import constants, utils; print({expression})"
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


@pytest.mark.parametrize(
    ("variables", "token"),
    [
        ({}, "usual"),
        ({"HF_TOKEN": ""}, "usual"),
        ({"XDG_CACHE_HOME": "~/xdg"}, "xdg"),
        ({"XDG_CACHE_HOME": "~/xdg", "HF_HOME": "$HOME/hf"}, "home"),
        ({"HF_HOME": "~/hf", "HF_TOKEN_PATH": "${HOME}/$mine"}, "mine"),
        ({"HUGGING_FACE_HUB_TOKEN": "old"}, "old"),
        ({"HUGGING_FACE_HUB_TOKEN": "old", "HF_TOKEN": " new\n"}, "new"),
        ({"HF_TOKEN": "new", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
    ],
)
def test_the_token_is_the_one_that_huggingface_hub_sends(hub, isolated, monkeypatch, variables, token):
    saved = {".cache/huggingface/token": "usual", "xdg/huggingface/token": "xdg", "hf/token": "home", "$mine": "mine"}
    for path, text in saved.items():
        (isolated / path).parent.mkdir(parents=True, exist_ok=True)
        (isolated / path).write_text(text + "\r\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for options in [{}, {"token": "given"}, {"anonymous": True}]:
        with pytest.raises(weightlift.Error):
            weightlift.open(SOURCE, storage_options=options)
    sent = [request.headers["Authorization"] for request in hub.log]
    assert sent == [token and f"Bearer {token}", "Bearer given", None]
    assert ask_huggingface_hub("utils.get_token_to_send(None)") == str(token)


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"])
def test_the_cache_is_where_huggingface_hub_keeps_it(hub, model, download, monkeypatch, variable):
    monkeypatch.setenv(variable, "~/elsewhere")
    download(cache_dir=ask_huggingface_hub("constants.HF_HUB_CACHE"))
    assert_same(weightlift.load(SOURCE), model)
    assert not files_asked(hub)


def test_only_what_the_cache_lacks_is_fetched(hub, model, download):
    download(ignore_patterns=SHARDS[1])
    assert_same(weightlift.load(SOURCE), model)
    assert files_asked(hub) == {SHARDS[1]}


@pytest.mark.parametrize("damage", ["dangling", "short"])
def test_a_damaged_copy_is_fetched_instead(hub, model, download, damage):
    blob = os.path.realpath(os.path.join(download(), SHARDS[0]))
    os.remove(blob) if damage == "dangling" else os.truncate(blob, 1000)
    assert_same(weightlift.load(SOURCE), model)
    assert files_asked(hub) == {SHARDS[0]}


def test_a_new_commit_wins_and_reuses_the_files_that_it_keeps(hub, model, download):
    download()
    repo, changed = hub.repos[REPO], {name: noise(256, 128, seed=99) for name in model if name.startswith("layers.1")}
    hub.commit(REPO, {**repo.commits[repo.refs["main"]], SHARDS[1]: safetensors.torch.save(changed)})
    assert_same(weightlift.load(SOURCE), model | changed)
    assert files_asked(hub) == {SHARDS[1]}


def test_a_pinned_commit_that_is_cached_makes_no_request(hub, publish, download):
    commit, model = publish()
    download(revision=commit)
    assert_same(weightlift.load(SOURCE, revision=commit), model)
    assert not hub.log


def test_a_lesser_set_in_the_cache_does_not_stand_for_a_pinned_commit(hub, cache):
    whole, half = {"a": noise(4)}, {"a": noise(4, seed=1)}
    files = {"model.safetensors": whole, "model.fp16.safetensors": half}
    commit = hub.commit(REPO, {name: safetensors.torch.save(tensors) for name, tensors in files.items()})
    hf_hub_download(REPO, "model.fp16.safetensors", endpoint=hub.url, cache_dir=cache, token=False)
    assert_same(weightlift.load(SOURCE, revision=commit), whole)


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline_the_cache_serves_and_no_request_is_made(hub, publish, model, download, monkeypatch, variable):
    _, proposed = publish(seed=1, ref="refs/pr/1")
    download()
    download(revision="refs/pr/1")
    publish(seed=2)
    monkeypatch.setenv(variable, "1")
    assert_same(weightlift.load(SOURCE), model)
    assert_same(weightlift.load(f"{SOURCE}@refs/pr/1"), proposed)
    with fails("not_found", "offline", "hf download org/name --revision v2"):
        weightlift.load(f"{SOURCE}@v2")
    assert Location(SOURCE).glob("*.safetensors") == SHARDS
    assert not hub.log


def test_offline_a_partial_copy_names_what_is_missing(model, download, monkeypatch):
    download(ignore_patterns=SHARDS[1])
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    with fails("missing_shards", "offline", SHARDS[1]):
        weightlift.load(SOURCE)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_whole_copy_stands_in_for_a_failing_hub(hub, model, download, status):
    download()
    hub.fail(status)
    with warns_of_the_copy(str(status)):
        assert_same(weightlift.load(SOURCE, timeout=0.3), model)


def test_a_partial_copy_does_not_stand_in(hub, model, download):
    download(ignore_patterns=SHARDS[1])
    hub.fail(503)
    with fails("unavailable", "503"):
        weightlift.load(SOURCE, timeout=0.3)


def test_a_copy_made_with_a_token_serves_without_one(hub, model, download):
    hub.repos[REPO].gated = True
    download(token=Hub.TOKEN)
    assert_same(weightlift.load(SOURCE), model)
    hub.repos[REPO].private = True
    with warns_of_the_copy("private"):
        assert_same(weightlift.load(SOURCE), model)


def test_a_copy_does_not_hide_a_deleted_branch(hub, model, download):
    download()
    del hub.repos[REPO].refs["main"]
    with fails("not_found", "no revision `main`"):
        weightlift.load(SOURCE)


def test_a_repositorys_cache_folder_loads_as_a_path(hub, publish, model, download, cache):
    _, old = publish(seed=1, ref="old")
    download(revision="old")
    download()
    assert_same(weightlift.load(cache / "models--org--name"), model)
    assert_same(weightlift.load(cache / "models--org--name", revision="old"), old)
    assert not hub.log
