"""The config file and the flags."""

import json
import os
import signal
import socket

import pytest
from serve.managed import finish, is_alive
from support import command, eventually

MODEL = '[models.chat]\nsource = "tiny.gguf"\n'


@pytest.mark.parametrize(
    ("text", "place", "texts"),
    [
        ("[models.chat]\nsource = tiny.gguf\n", "2:10", ["syntax error", "quotes"]),
        ("[models.chat]\nsource = “tiny.gguf”\n", "2:10", ["straight quotes"]),
        (MODEL + 'source = "b"\n', "3:1", ["duplicate", "once"]),
        (MODEL + "  prelaod = true\n", "3:3", ["unknown key `prelaod`", "did you mean `preload`?"]),
        (MODEL + "[sever]\n", "3:2", ["did you mean `server`?"]),
        (MODEL + "[server]\nmax-queue = 1\n", "4:1", ["did you mean `max_queue`?"]),
        ("port = 1\n" + MODEL, "1:1", ["put it under [server]"]),
        (MODEL + 'engine = "llamacpp"\n', "3:10", ["did you mean `llama.cpp`?"]),
        (MODEL + 'idle = "soon"\n', "3:8", ["`idle` must be a time", "5m"]),
        (MODEL + 'args = "--a 1"\n', "3:8", ["must be a list"]),
        (MODEL + 'args = ["-é", "--ctx-size 1"]\n', "3:15", ["apart"]),
        (MODEL + 'args = ["--hf-token=hush"]\n', "3:9", ["HF_TOKEN"]),
        (MODEL + "devices = [0, 0]\n", "3:15", ["twice"]),
        (MODEL + 'adapters.chat = "x"\n', "3:10", ["given twice"]),
        (MODEL + '[server]\napi_keys = "hush"\n', "4:12", ["must be a list"]),
        (MODEL + "[server]\nadmin_key = hush\n", "4:13", ["syntax error"]),
        (MODEL + "[server]\nport = 70000\n", "4:8", ["0 to 65535"]),
        ('[models.llama-3.1]\nsource = "a"\n', "1:17", ['[models."llama-3.1"]']),
        ('[models."../up"]\nsource = "a"\n', "1:9", ["`..`"]),
        ("\n[models.chat]\n", "2:9", ["has no `source`"]),
        ("", "1:1", ["no model"]),
    ],
)
def test_a_config_error_has_its_place_and_a_fix(manager, text, place, texts):
    manager.write(text)
    done = command("serve", "--config", manager.config, "--json")
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["code"]) == (1, "bad_config")
    assert error["message"].startswith(f"{manager.config}:{place}: "), error
    assert all(text in done.stderr for text in texts) and "hush" not in done.stderr, done.stderr


def test_a_config_as_people_save_it_reads_as_a_clean_one(manager):
    clean = '# é\n[engines."llama.cpp"]\npath = "bin"\n' + MODEL + 'engine = "llama.cpp"\nmemory = "1GiB"\n'
    typed = (
        clean.replace('"llama.cpp"]', "llama.cpp]").replace('= "llama.cpp"', "=\t' LLaMA.cpp '").replace("GiB", " gib")
    )
    saved = [clean.replace("\n", end).encode(code) for end in ("\r\n", "\r") for code in ("utf-8-sig", "utf-16")]
    for text in [clean, typed, clean.rstrip(), *saved]:
        manager.write(text)
        done = command("serve", "--config", manager.config, "--check", cwd="/")
        assert done.stdout == "chat: ok; llama.cpp, 192 B of weights, about 1.0 GiB on host\n", (text, done.stderr)


@pytest.mark.parametrize(
    ("args", "status", "text"),
    [
        ([], 2, "<SOURCE>"),
        (["a", "--config", "b"], 2, "cannot be used with"),
        (["a", "--engine", "vlm"], 2, "did you mean `vllm`?"),
        (["a", "--name", "a//b"], 2, "--name"),
        (["a", "--", "--port", "1"], 2, "before any `--`"),
        (["--config", "absent.toml"], 1, "absent.toml cannot be read"),
        (["--config", "/dev/zero"], 1, "larger than"),
    ],
)
def test_a_wrong_call_says_what_to_change(args, status, text):
    done = command("serve", *args)
    assert done.returncode == status and text in done.stderr, done.stderr


def test_a_port_in_use_is_an_error(manager):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = command("serve", manager.gguf, "--port", taken.getsockname()[1])
    assert done.returncode == 1 and "cannot listen" in done.stderr and "another port" in done.stderr


def test_one_source_needs_no_config(manager, monkeypatch):
    monkeypatch.setenv("PATH", f"{manager.llama.parent}{os.pathsep}{os.environ['PATH']}")
    manager.start("tiny.gguf", "--json", "--", "--ctx-size", "64", "a b; $(c)", cwd=manager.folder)
    manager.wait_for("tiny", state="ready", engine="llama.cpp")
    assert manager.wait_event("start")["args"][:5] == ["--ctx-size", "64", "a b; $(c)", "--model", str(manager.gguf)]
    assert manager.chat(None).status == 200
    eventually(lambda: "ready in" in manager.log)
    records = [json.loads(line) for line in manager.log.splitlines() if "ready in" in line]
    assert (records[-1]["model"], records[-1]["level"]) == ("tiny", "info")


def test_a_changed_file_is_followed_and_only_changed_models_restart(manager):
    manager.serve({"kept": {}, "changed": {}, "removed": {}})
    pids = {name: manager.chat(name).json["pid"] for name in ("kept", "changed", "removed")}
    with manager.holding("stream"):
        streams = [manager.begin_chat(name, stream=True) for name in ("changed", "removed")]
        manager.wait_event("request", count=5)
        manager.configure({"kept": {"idle": "1h"}, "changed": {"args": ["--new"]}, "added": {"preload": True}})
        manager.wait_for("added", state="ready")
        manager.wait_for("changed", rollout=None)
        assert manager.states() == {"kept": "ready", "changed": "ready", "removed": "draining", "added": "ready"}
        manager.chat("removed").error(404, "not_found")
        waiting = manager.begin_chat("changed")
    assert all(finish(stream).text.endswith("[DONE]\n\n") for stream in streams)
    restarted = finish(waiting).json["pid"], manager.wait_event("start", "changed", 2)
    assert restarted[0] == restarted[1]["pid"] and "--new" in restarted[1]["args"]
    assert manager.chat("kept").json["pid"] == pids["kept"]
    eventually(lambda: "removed" not in manager.states())
    assert not is_alive(pids["removed"])


def test_a_bad_reload_leaves_the_models_alone_and_says_why(manager):
    manager.serve({"a": {}})
    pid, good = manager.chat("a").json["pid"], manager.config.read_text()
    manager.write(good + "models.b = {source = oops}\n")
    manager.process.send_signal(signal.SIGHUP)
    place = f"{manager.config}:4:22: syntax error"
    eventually(lambda: place in manager.log)
    manager.request("POST", "/api/reload").error(422, "bad_config", place, "quotes")
    manager.chat("b").error(404, "bad_config", place, "quotes")
    assert manager.chat("a").json["pid"] == pid and "weightlift_config_error 1" in manager.get("/metrics").text
    manager.write(good)
    eventually(lambda: "weightlift_config_error 0" in manager.get("/metrics").text)
