"""`ps`, `logs`, `start`, `stop` and `reload`, against a manager with scripted engines."""

import json
import re
import signal
import threading

import manual
import pytest
from serve.managed import finish
from servers import point_aws_at
from support import eventually

BROKEN = ["--say", "error: invalid argument: --oops", "--exit", "1"]


def rows(shell):
    header, *lines = shell.run("ps").stdout.partition("\n\n")[0].splitlines()
    starts = [found.start() for found in re.finditer(r"\S+", header)]
    cells = [[line[a:b].strip() for a, b in zip(starts, [*starts[1:], None], strict=True)] for line in lines]
    return {row[0]: dict(zip(header.split(), row, strict=True)) for row in cells}


def test_ps_shows_what_each_model_does_and_why(manager, shell):
    models = {"busy": {"pinned": True}, "idle": {"idle": "100ms"}, "bad": {"args": BROKEN}, "off": {"disabled": True}}
    manager.serve(models)
    manager.chat("idle"), manager.chat("bad"), manager.act("busy", "load")
    manager.wait_for("idle", state="stopped"), manager.wait_for("bad", state="failed")
    with manager.holding("reply"):
        request = manager.begin_chat("busy")
        version = manager.wait_for("busy", running=1)["version"]
        found = rows(shell)
    finish(request)
    assert re.fullmatch(r"[\d.]+ [MG]iB", found["busy"].pop("MEMORY"))
    assert list(found["busy"].values()) == ["busy", "ready", "llama.cpp", version, "1", "0", "pinned"]
    assert re.fullmatch(r"stopped \d+ \w+ ago because it is idle", found["idle"]["NOTES"])
    assert re.fullmatch(r"bad_config \d+ \w+ ago: llama.cpp does not know .* --oops", found["bad"]["NOTES"])
    assert (found["off"]["STATE"], found["off"]["NOTES"]) == ("stopped", "disabled")
    assert re.search(r"\nfree: [\d.]+ \w+ of [\d.]+ \w+ on host\n$", shell.run("ps").stdout)

    details = shell.run("ps", "bad").stdout
    assert (
        str(manager.gguf) in details and "| error: invalid argument: --oops" in details and "hint: correct" in details
    )
    listed = shell.json("ps")
    assert [model for model in listed["models"] if model["name"] == "bad"] == [manager.models()["bad"]]
    assert listed["memory"]["host"]["total"] > listed["memory"]["host"]["free"] and listed["config_error"] is None
    assert len(manager.events("start")) == 3


def test_start_shows_the_phases_and_the_fetch_as_they_happen(manager, shell, files, monkeypatch):
    point_aws_at(monkeypatch, files.url)
    manager.write_gguf(manager.folder / "bucket/m.gguf", 48 << 20)
    released = threading.Event()
    files.hook(
        lambda *_: released.wait(200) and None,
        when=lambda it: it.range and it.range.stop > 40 << 20 and len(it.range) > 1 << 20,
    )
    manager.serve({"m": {"source": "s3://bucket/m.gguf"}})
    with manager.holding("token"):
        start = shell.begin("start", "m")
        try:
            eventually(lambda: re.search(r"m: fetch [1-9]\d% of 48.0 MiB\n", start.err.text))
        finally:
            released.set()
        start.err.expect("m: load\nm: first_token\n")
        assert (start.poll(), start.out.text) == (None, "")
    assert start.wait() == 0
    version = re.escape(manager.models()["m"]["version"])
    assert re.fullmatch(rf"m: ready after [\d.]+ s \(open .*first_token [\d.]+\), serving {version}\n", start.out.text)
    again = shell.run("start", "m")
    assert again.stdout.startswith("m: ready already") and again.stderr == ""


def test_at_a_terminal_progress_is_one_line_and_ctrl_c_leaves_the_start_running(manager, shell):
    manager.serve({"m": {}})
    with manager.holding("token"):
        start = shell.at_terminal("start", "m")
        start.screen.expect("m: first_token")
        assert "\n" not in start.screen.text
        start.type("\x03")
        assert start.wait() == -signal.SIGINT
    manager.wait_for("m", state="ready")


def test_a_failed_start_gives_the_cause_and_the_engines_lines(manager, shell):
    manager.serve({"m": {"args": BROKEN}})
    done = shell.run("start", "m", "--no-progress", "--json", status=1)
    assert done.stderr.startswith("error[bad_config]: llama.cpp does not know an argument")
    assert "\nphase: load\n  | error: invalid argument: --oops\nhint: correct it" in done.stderr
    assert json.loads(done.stdout) == {"error": manager.wait_for("m", state="failed")["last_error"]}


def test_stop_waits_for_requests_and_only_disable_holds_under_traffic(manager, shell):
    manager.serve({"m": {}}).act("m", "load")
    with manager.holding("reply"):
        request = manager.begin_chat("m")
        manager.wait_for("m", running=1)
        stop = shell.begin("stop", "m")
        stop.err.expect("m: waiting for 1 request to end")
        manager.wait_for("m", state="draining")
        assert stop.poll() is None
    assert (finish(request).status, stop.wait(), stop.out.text) == (200, 0, "m: stopped, until its next request\n")
    assert manager.chat("m").status == 200

    assert shell.run("stop", "m", "--disable").stdout == "m: stopped and disabled\n"
    manager.chat("m").error(503, "unavailable", "weightlift start m")
    assert shell.run("start", "m", "--on-demand").stdout == "m: enabled, stopped\n"
    assert manager.chat("m").status == 200
    assert shell.json("stop", "m", "--disable")["disabled"]
    assert {"state": "ready", "disabled": False}.items() <= shell.json("start", "m").items()


def test_no_wait_returns_while_the_work_goes_on_and_all_stops_every_model(manager, shell):
    manager.serve({"a": {}, "b": {}, "off": {"disabled": True}}).act("b", "load")
    with manager.holding("start"):
        assert shell.run("start", "a", "--no-wait").stdout == "a: starting\n"
        eventually(lambda: rows(shell)["a"]["NOTES"] == "load")
    manager.wait_for("a", state="ready")
    with manager.holding("reply"):
        request = manager.begin_chat("a")
        manager.wait_for("a", running=1)
        assert shell.run("stop", "a", "--no-wait").stdout == "a: stopping\n"
    assert finish(request).status == 200
    stopped = shell.json("stop", "--all")["models"]
    assert {model["name"]: model["state"] for model in stopped} == dict.fromkeys(["a", "b", "off"], "stopped")
    assert "remove `disabled`" in shell.run("start", "off", status=1).stderr


def test_reload_reports_each_model_once_its_rollout_has_ended(manager, shell):
    source = manager.write_gguf(manager.folder / "own.gguf")
    manager.serve({"changed": {"source": source}, "same": {}, "cold": {}})
    old = manager.act("changed", "load").json["version"]
    same = manager.act("same", "load").json["version"]
    manager.write_gguf(manager.folder / "new.gguf", 128).replace(source)
    with manager.holding("token"):
        reload = shell.begin("reload")
        reload.err.expect("changed: first_token")
        assert rows(shell)["changed"]["NOTES"] == "rollout starting; first_token" and reload.poll() is None
        assert shell.json("reload", "--no-wait")["models"][0]["outcome"] == "rolling_out"
        manager.configure({"changed": {"source": source}, "same": {}, "new": {}})
        manager.wait_for("new")
    assert reload.wait() == 0
    new = manager.models()["changed"]["version"]
    assert re.sub(r"in [\d.]+ s", "in T", reload.out.text).splitlines() == [
        f"changed: rolled out in T; serving {new} in place of {old}",
        "new: added; stopped",
        f"same: up to date; serving {same}",
        "cold: removed",
    ]


def test_reload_fails_with_the_reason_of_every_failed_rollout(manager, shell):
    manager.serve({"a": {}, "b": {}, "c": {}})
    version, *_ = [manager.act(name, "load").json["version"] for name in "abc"]
    manager.configure({"a": {"args": BROKEN}, "b": {"source": "./typo.gguf"}, "c": {}})
    done = shell.run("reload", status=1)
    assert done.stdout.splitlines() == [
        *(f"{name}: the rollout failed; serving {version}" for name in "ab"),
        f"c: up to date; serving {version}",
    ]
    assert re.findall(r"^(.*)error\[(\w+)\]", done.stderr, re.MULTILINE) == [
        ("[a] ", "bad_config"),
        ("[b] ", "not_found"),
    ]
    assert "| error: invalid argument: --oops" in done.stderr and "typo.gguf" in done.stderr

    report = shell.json("reload", status=1)
    assert [(model["outcome"], len(model["errors"])) for model in report["models"]] == [("failed", 1)] * 2 + [
        ("no_rollout", 0)
    ]
    assert "the old one stays" in report["error"]["message"]
    assert re.match(r"rollout failed \d+ \w+ ago: llama.cpp does not know", rows(shell)["a"]["NOTES"])
    assert "--oops" in shell.run("ps", "a").stdout and "the last good version serves" in shell.run("start", "a").stderr
    unread = shell.begin("reload")
    unread.stdout.close()
    assert unread.wait() == 1


def test_a_preloaded_model_that_cannot_start_fails_a_reload(manager, shell):
    manager.serve({"m": {}})
    manager.configure({"m": {}, "new": {"source": "./typo.gguf", "preload": True}})
    done = shell.run("reload", status=1)
    assert "failed" in done.stdout and "typo.gguf" in done.stderr


def test_a_bad_config_fails_a_reload_and_ps_warns_of_it(manager, shell):
    manager.serve({"m": {}})
    manager.write("[models.m]\nsorce = 'x'\n")
    done = shell.run("reload", status=1)
    assert done.stdout == "" and "sorce" in done.stderr and "`source`" in done.stderr
    listed = shell.run("ps")
    assert "keeps its earlier config" in listed.stderr and "sorce" in listed.stderr and "\nm " in listed.stdout


def test_a_reload_that_changes_the_key_succeeds(manager, shell, monkeypatch):
    manager.serve({"m": {}}, admin_key="first-key")
    monkeypatch.setenv("WEIGHTLIFT_ADMIN_KEY", "first-key")
    headers = {"Authorization": "Bearer first-key"}
    manager.act("m", "load", headers=headers)
    manager.write_gguf(manager.folder / "new.gguf", 128).replace(manager.gguf)
    with manager.holding("token"):
        reload = shell.begin("reload")
        reload.err.expect("m: first_token")
        manager.configure({"m": {}}, admin_key="second-key")
        eventually(lambda: manager.get("/api/models", headers=headers).status == 401)
    assert reload.wait() == 0 and "has changed the keys" in reload.err.text


def test_logs_prints_the_lines_of_one_model(manager, shell):
    manager.serve({"a": {"args": ["--say", "first\nsecond"]}, "b": {"args": ["--say", "other"]}})
    manager.act("a", "load"), manager.act("b", "load")
    kept = manager.get("/api/models/a/logs").json["lines"]
    lines = shell.run("logs", "a").stdout.splitlines()
    assert "| first\n| second" in "\n".join(lines) and "| other" not in lines and len(lines) == len(kept)
    assert shell.run("logs", "a", "-n", "2").stdout.splitlines() == lines[-2:]
    assert (
        re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}Z (.*)\n", shell.run("logs", "a", "-tn1").stdout)[1] == lines[-1]
    )
    assert list(map(json.loads, shell.run("logs", "a", "--json").stdout.splitlines())) == kept


def test_following_outlasts_engines_and_managers_and_repeats_nothing(manager, shell):
    manager.serve({"m": {"args": ["--say", "one"]}, "other": {}}).act("m", "load")
    logs = shell.begin("logs", "m", "-f", "--timeout", "200")
    logs.out.expect("| one\n")
    manager.reload({"m": {"args": ["--say", "two"]}, "other": {}})
    logs.out.expect("| two\n")
    manager.stop()
    manager.configure({"m": {"args": ["--say", "three"], "preload": True}, "other": {}})
    manager.launch("serve", "--port", manager.port, "--config", manager.config)
    logs.out.expect("| three\n")
    manager.reload({"other": {}})
    assert logs.wait() == 1 and "there is no model `m`" in logs.err.text
    assert re.findall(r"^\| (.*)", logs.out.text, re.MULTILINE) == ["one", "two", "three"]


@pytest.mark.parametrize("words", [["ps"], ["logs", "m"], ["logs", "m", "-fn0"], ["chat", "m", "Hi"]], ids=" ".join)
def test_a_closed_pipe_ends_a_command_quietly(manager, shell, words):
    manager.serve({"m": {}}).act("m", "load")
    process = shell.begin(*words)
    process.stdout.close()
    assert (process.wait(200), process.err.text) == (0, "")


def test_names_may_have_any_characters(manager, shell):
    names = ["org/name", "org/name/logs", "a/load", "50% é?#&+:@", "%2e%2e"]
    manager.serve(
        {name: {"args": ["--say", f"I am {at}"], "aliases": [f"alias/{at}"]} for at, name in enumerate(names)}
    )
    for at, name in enumerate(names):
        assert shell.json("start", name)["name"] == shell.json("ps", f"alias/{at}")["models"][0]["name"] == name
        assert f"| I am {at}\n" in shell.run("logs", name).stdout
        assert shell.run("chat", name, "Hi").stdout == "onetwo\n"
        assert shell.run("stop", f"alias/{at}").stdout.startswith(f"{name}: stopped")


@pytest.mark.parametrize("command", ["ps", "logs", "start", "stop", "chat"])
def test_an_unknown_name_gets_a_hint_for_the_shell(manager, shell, command):
    manager.serve({"llama": {}})
    assert "did you mean `llama`?" in shell.run(command, "lama", status=1).stderr
    for name in ("zzz", "..", "", "llama/logs/logs"):
        error = shell.json(command, name, status=1)["error"]
        assert error["code"] == "not_found" and re.search("`weightlift ps`|did you mean", error["hint"]), error


@manual.each("operate")
def test_an_example_runs(example, manager, shell):
    manager.serve({"chat": {}}).act("chat", "load")
    assert example.run(env=shell.environment(), input="")
