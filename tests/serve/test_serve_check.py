"""`serve --check` has an engine parse its arguments. tests/engines does so with each real engine."""

import json

from serve.graphs import add
from serve.managed import is_alive
from support import command, eventually


def check(manager):
    done = command("serve", "--config", manager.config, "--check", "--json")
    return done.returncode, {model["name"]: model for model in json.loads(done.stdout)["models"]}


def test_a_refused_argument_gets_the_error_of_a_start_and_only_fails_its_model(manager, monkeypatch):
    monkeypatch.setenv("WEIGHTLIFT_ADMIN_KEY", "admin-secret")
    refusing = ["--say", "error: invalid argument: --ctx-sise $MY_TOKEN", "--exit", "1"]
    models = {"bad": {"args": refusing, "env": {"MY_TOKEN": "own-secret"}}, "good": {"args": ["-c", "64"]}, "bare": {}}
    manager.configure(models)
    status, found = check(manager)
    assert (status, found["good"]["error"], found["bare"]["error"]) == (1, None, None)
    assert found["bad"]["error"]["message"].endswith(
        "does not know an argument: error: invalid argument: --ctx-sise ***"
    )
    runs = {run["model"]: run for run in manager.events("dry run")}
    assert sorted(runs) == ["bad", "good"] and manager.events("start") == []
    assert runs["good"]["args"][:4] == ["-c", "64", "--model", str(manager.gguf)]
    assert "WEIGHTLIFT_ADMIN_KEY" not in runs["good"]["env"]

    monkeypatch.delenv("WEIGHTLIFT_ADMIN_KEY")
    manager.start().chat("bad")
    assert manager.wait_for("bad", state="failed")["last_error"] == found["bad"]["error"]


def test_an_engine_that_gives_no_verdict_is_ended_with_a_warning(manager):
    manager.configure({"slow": {"args": ["-c", "64"]}}, stall_timeout="2s")
    with manager.holding("start"):
        status, found = check(manager)
        eventually(lambda: not any(is_alive(run["pid"]) for run in manager.events("dry run")))
    assert (status, found["slow"]["error"]) == (0, None)
    assert found["slow"]["warnings"] == ["`args` were not checked: llama.cpp took longer than `stall_timeout`, 2 s"]


def test_a_python_engine_parses_and_does_not_run(manager):
    manager.install_openvino()
    source = add(manager.folder / "ir")
    args = {"good": ["--max-num-seqs", "4"], "flag": ["--max-num-seq", "4"], "value": ["--max-num-seqs", "four"]}
    manager.configure(
        {name: {"source": source, "args": args[name]} for name in args}, {"openvino": {"path": manager.python}}
    )
    status, found = check(manager)
    assert (status, found["good"]["error"], manager.events("start")) == (1, None, [])
    assert "does not know an argument" in found["flag"]["error"]["message"]
    assert "--max-num-seqs: it is not a whole number" in found["value"]["error"]["message"]


def test_models_share_the_imports_of_their_engine(manager):
    manager.install_openvino()
    with (manager.site / "openvino_genai.py").open("a") as module:
        module.write("scripted.NAME = None\nscripted.note('import')\n")
    model = {"source": add(manager.folder / "ir"), "args": ["--truncate"]}
    manager.configure(dict.fromkeys("abcdef", model), {"openvino": {"path": manager.python}})
    assert (check(manager)[0], len(manager.events("import"))) == (0, 1)


def test_an_engine_that_cannot_be_run_or_imported_fails_the_check(manager):
    manager.install("transformers")
    (manager.site / "transformers/cli/transformers.py").write_text("import absent_module")
    manager.llama.chmod(0o644)
    manager.configure(
        {"native": {"args": ["-c", "64"]}, "python": {"source": manager.safetensors(), "args": ["--compile"]}}
    )
    errors = {name: model["error"] for name, model in check(manager)[1].items()}
    assert [(error["code"], error["phase"]) for error in errors.values()] == [
        ("engine_missing", "load"),
        ("engine_missing", "imports"),
    ]
    assert "absent_module" in errors["python"]["message"]
