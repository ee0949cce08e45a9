"""Every failure reaches the API with its cause and a fix."""

import json
import os
import signal
import subprocess
import time

import openai
import pytest
from serve.managed import finish
from servers import point_aws_at, save_model
from support import command, eventually, hollow

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 1000\n"


def check(manager):
    done = command("serve", "--config", manager.config, "--check", "--json")
    return done.returncode, {model["name"]: model for model in json.loads(done.stdout)["models"]}


def test_faults_in_files_and_engines_are_found_before_any_process_starts(manager):
    manager.install("transformers")
    folders = {name: manager.safetensors(name) for name in ("good", "shard", "pointer", "config")}
    (folders["shard"] / "model-00002-of-00002.safetensors").unlink()
    (folders["pointer"] / "model-00001-of-00002.safetensors").write_text(POINTER)
    (folders["config"] / "config.json").unlink()
    (ir := manager.folder / "ir").mkdir()
    (ir / "openvino_model.bin").write_bytes(bytes(8192))
    good = folders["good"]
    cases = {
        "shard": ({"source": folders["shard"]}, "missing_shards", "model-00002-of-00002.safetensors"),
        "pointer": ({"source": folders["pointer"]}, "lfs_pointer", "git lfs pull"),
        "config": ({"source": folders["config"]}, "not_found", "has no config.json"),
        "tokenizer": ({"source": manager.safetensors("bare", vocab_size=8)}, "not_found", "has no tokenizer"),
        "absent": ({"source": manager.folder / "absent"}, "not_found", "absent"),
        "gguf": ({"engine": "transformers"}, "unsupported", "set the engine to llama.cpp"),
        "safetensors": ({"source": good, "engine": "llama.cpp"}, "unsupported", "which llama.cpp cannot read"),
        "unexported": ({"source": good, "engine": "openvino"}, "unsupported", "optimum-cli export openvino"),
        "ir": ({"source": ir, "engine": "transformers"}, "unsupported", "set the engine to openvino"),
        "engine": ({"source": good, "engine": "vllm"}, "engine_missing", "pip install vllm"),
        "chosen": ({"source": ir}, "engine_missing", "pip install openvino-genai"),
        "large": ({"source": hollow(manager.folder / "l.safetensors", {"w": 1 << 42})}, "out_of_memory", "4.0 TiB"),
        "given": ({"memory": "4000GiB"}, "out_of_memory", "lower its `memory`"),
        "device": ({"devices": [3]}, "bad_config", "GPU 3"),
        "lora": ({"source": good, "adapters": {"tuned": good}}, "unsupported", "LoRA"),
    }
    homes = {name: {"standby": False} for name in ("vllm", "openvino")}
    homes["transformers"] = {"path": manager.python, "standby": False}
    manager.serve({"good": {"source": good}} | {name: case[0] for name, case in cases.items()}, homes)
    status, found = check(manager)
    assert (status, found["good"]["error"], found["good"]["engine"]) == (1, None, "transformers")
    for name, (_, code, text) in cases.items():
        reply = manager.chat(name)
        error = reply.error(503, code, text)
        assert error.pop("type") == "server_error" and reply.headers["X-Should-Retry"] == "false"
        assert manager.wait_for(name, state="failed")["last_error"] == error == found[name]["error"]
        eventually(lambda line=f"[{name}] error[{code}]: {error['message']}": line in manager.log)
    assert manager.events("import") == manager.events("start") == []


def test_a_lost_adapter_fails_the_check_and_its_own_requests(manager):
    manager.serve({"a": {"adapters": {"lost": "./lost.gguf"}}})
    status, found = check(manager)
    assert (status, found["a"]["error"]["code"]) == (1, "not_found")
    manager.chat("lost").error(503, "not_found", "the adapter `lost`")
    assert manager.chat("a").status == 200


def test_a_check_of_a_good_model_starts_nothing(manager):
    done = command("serve", manager.gguf, "--engine", "llama.cpp", "--engine-path", manager.llama.parent, "--check")
    assert (done.returncode, done.stdout.split(",")[0]) == (0, "tiny: ok; llama.cpp"), done.stderr
    assert manager.events("start") == []


def test_a_missing_program_says_how_to_install_it(manager):
    manager.serve({"a": {}}, {"llama.cpp": {"path": manager.folder / "nowhere"}})
    manager.chat("a").error(503, "engine_missing", "nowhere", "conda install")


def test_wrong_credentials_are_named_and_not_shown(manager, minio, monkeypatch):
    source = minio.upload(manager.write_gguf(manager.folder / "up/m.gguf").parent, "serve", "m")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-wrong-secret")
    manager.serve({"a": {"source": source, "engine": "llama.cpp"}})
    reply = manager.chat("a")
    reply.error(503, "access_denied", "s3://serve/m", "SignatureDoesNotMatch")
    assert "the-wrong-secret" not in reply.text + manager.log


def test_mended_files_are_served_with_no_restart(manager):
    whole = manager.gguf.read_bytes()
    manager.gguf.write_text(POINTER)
    manager.serve({"a": {}})
    for _ in range(3):
        manager.chat("a").error(503, "lfs_pointer")
    assert len(manager.wait_for("a", state="failed")["starts"]) == manager.log.count("error[") == 1
    manager.gguf.write_bytes(whole)
    assert manager.chat("a").status == 200


def test_a_permanent_failure_is_remembered_until_the_files_or_the_config_change(manager):
    manager.serve({"a": {"args": ["--say", "error: invalid argument: --nope", "--exit", "1"]}})
    for _ in range(3):
        error = manager.chat("a").error(503, "bad_config", "--nope", "`args`")
        assert (error["phase"], error["retryable"], error["evidence"]) == (
            "load",
            False,
            ["error: invalid argument: --nope"],
        )
    assert len(manager.events("start")) == 1
    manager.write_gguf(manager.gguf, size=128)
    manager.chat("a").error(503, "bad_config")
    manager.act("a", "load").error(503, "bad_config")
    assert len(manager.events("start")) == 3
    manager.reload({"a": {}})
    assert manager.chat("a").status == 200


def test_an_unknown_failure_has_the_logs_tail_and_backs_off(manager):
    lines = [f"line {number}" for number in range(50)]
    manager.serve({"a": {"args": ["--say", "\n".join(lines), "--exit", "7"]}})
    error = manager.chat("a").error(503, "engine_failed", "status 7", "shows no cause")
    assert error["retryable"] and error["evidence"] == lines[-20:]
    replies = []
    eventually(lambda: replies.append(manager.chat("a")) or len(manager.events("start")) == 2)
    assert replies[-1].headers["Retry-After"] == "2"
    assert {reply.json["error"]["message"] for reply in replies} == {error["message"]}


def test_an_engine_that_cannot_make_a_token_is_not_ready(manager):
    manager.serve({"a": {"args": ["--probe-status", "500"]}})
    assert manager.chat("a").error(503, "engine_failed", "no head for that")["phase"] == "first_token"


@pytest.mark.parametrize("forked", [False, True])
def test_an_engine_killed_during_its_start(manager, forked):
    manager.install("transformers")
    manager.serve({"a": {"source": manager.safetensors()} if forked else {}})
    with manager.holding("start"):
        waiting = manager.begin_chat("a")
        os.kill(manager.wait_event("start")["pid"], signal.SIGKILL)
        error = finish(waiting).error(503, "engine_failed", "killed by SIGKILL", "again")
    assert (error["phase"], error["retryable"], manager.models()["a"]["starts"][0]["standby"]) == ("load", True, forked)
    eventually(lambda: manager.chat("a").status == 200)


def test_an_engine_killed_mid_stream_or_mid_request(manager):
    manager.serve({"a": {}})
    with manager.holding("stream"), manager.holding("reply"):
        stream = manager.client().chat.completions.create(model="a", messages=[], stream=True)
        assert next(stream).choices[0].delta.content == "one"
        waiting = manager.begin_chat("a")
        os.kill(manager.wait_event("request", count=2)["pid"], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="killed by SIGKILL") as caught:
            next(stream)
        error = finish(waiting).error(502, "engine_failed", "killed by SIGKILL", "again")
    assert caught.value.body == error and error["phase"] == "serving"
    assert manager.chat("a").status == 200


def test_a_start_times_out_on_silence_and_not_on_its_length(manager):
    manager.serve({"slow": {"args": ["--chatter"]}, "dots": {"args": ["--dots"]}, "stuck": {}}, stall_timeout="2s")
    with manager.holding("start"):
        slow, dots = manager.begin_chat("slow"), manager.begin_chat("dots")
        manager.wait_event("chatter", count=10)
        manager.chat("stuck").error(503, "engine_failed", "stalled", "stall_timeout")
    assert finish(slow).status == finish(dots).status == 200


def test_a_silent_engine_lives_while_its_loader_moves_bytes_and_no_longer(manager, files, monkeypatch):
    monkeypatch.setenv("WEIGHTLIFT_PROGRESS", "0")
    monkeypatch.setenv("WEIGHTLIFT_TIMEOUT", "60")
    manager.install("transformers")
    models = {}
    for name in ("slow", "stuck"):
        save_model(manager.folder / name, shards=8)
        args = ["--load", f"{files.url}/{name}/model.safetensors.index.json"]
        models[name] = {"source": manager.safetensors(), "args": args}

    def is_data(request, name):
        return request.path.startswith(f"/{name}/") and request.range and request.range.stop > 300_000

    files.hook(lambda request, reply: time.sleep(2), when=lambda request: is_data(request, "slow"))
    files.hook(lambda request, reply: setattr(reply, "stall_at", 0), when=lambda request: is_data(request, "stuck"))
    manager.serve(models, {"transformers": {"path": manager.python, "standby": False}}, stall_timeout="8s")
    slow = manager.begin_chat("slow")
    error = manager.chat("stuck").error(503, "engine_failed", "stalled")
    assert len(error["evidence"]) == 1 and error["evidence"][0].startswith("weightlift: read ")
    assert finish(slow).status == 200 and manager.models()["slow"]["starts"][0]["seconds"] > 12


def test_a_full_disk(manager, files, monkeypatch):
    point_aws_at(monkeypatch, files.url)
    manager.write_gguf(manager.folder / "bucket/m.gguf", size=8 << 20)
    (disk := manager.folder / "disk").mkdir()
    mounted = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none "$0" && exec "$@"',
        disk,
    ]
    if subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a small disk")
    manager.command = [*mounted, *manager.command]
    manager.serve({"a": {"source": "s3://bucket/m.gguf"}}, cache_dir=disk)
    assert manager.chat("a").error(503, "io", "8.0 MiB", "is free", "free some space")["phase"] == "fetch"
    checked = subprocess.run([*manager.command, "serve", "--config", manager.config, "--check"], capture_output=True)
    assert checked.returncode == 1 and b"free some space" in checked.stdout


def test_secrets_and_control_codes_of_an_engine_reach_no_log_or_reply(manager, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_first_secret")
    said = "$HF_TOKEN $MY_PASSWORD https://me:third-secret@host/a?sig=fourth-secret \x1b[31mred\x1b]0;title\x07"
    manager.serve({"a": {"args": ["--say", said, "--exit", "1"], "env": {"MY_PASSWORD": "second-secret"}}})
    error = manager.chat("a").error(503, "engine_failed")
    assert error["evidence"] == [r"*** *** https://***@host/a?*** red\u{1b}]0;title\u{7}"]
    eventually(lambda: "hint:" in manager.log)
    assert not any(text in manager.log for text in ("_secret", "-secret", "\x1b", "\x07"))
