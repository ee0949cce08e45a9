"""`serve --check` with each real engine's parser, and the commands with real llama.cpp."""

import json
import re
import subprocess

import pytest
from serve.managed import descendants, tcp_listeners
from serve.shell import WEIGHTLIFT, Shell

pytestmark = pytest.mark.timeout(900)

MODELS = {"vllm": "chat", "transformers": "chat", "llama.cpp": "chat-gguf", "openvino": "chat-openvino"}
# Arguments, and what the error says of them. The first of each engine are good.
ARGUMENTS = {
    "llama.cpp": [
        ("--ctx-size 512 --flash-attn on", None),
        ("--ctx-sise 512", "does not know an argument.*--ctx-sise"),
        ("--ctx-size many", "refuses the value.*--ctx-size"),
        ("--cache-type-k q9", "refuses the value.*q9"),
        ("--chat-template", "belongs to no flag"),
    ],
    "vllm": [
        ("--max_model_len 1k --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3", None),
        ("--max-modle-len 512", "does not know an argument.*--max-modle-len"),
        ("--dtype flaot16", "refuses the value.*flaot16"),
        ("--enable-auto-tool-choice", "refuses the value.*requires --tool-call-parser"),
        ("--reasoning-parser qwen33", "refuses the value.*qwen33"),
    ],
    "transformers": [
        ("--reasoning off --default-seed 1", None),
        ("--defualt-seed 1", "does not know an argument.*--defualt-seed"),
        ("--reasoning maybe", "refuses the value.*maybe"),
    ],
    "openvino": [
        ("--max-num-seqs 4", None),
        ("--max-num-seq 4", "does not know an argument.*--max-num-seq"),
        ("--tool-parser hermes9", "refuses the value.*hermes9"),
    ],
}


def check(manager, models):
    manager.configure(models, stall_timeout="10m")
    words = [*WEIGHTLIFT, "serve", "--config", manager.config, "--check", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        while True:
            assert tcp_listeners(descendants(process.pid)) == []
            try:
                printed, _ = process.communicate(timeout=0.5)
            except subprocess.TimeoutExpired:
                continue
            return process.returncode, {model["name"]: model for model in json.loads(printed)["models"]}


@pytest.mark.parametrize("engine", MODELS)
def test_a_check_has_the_engine_parse_its_arguments(manager, real_model, engine):
    model = {"source": f"s3://models/{real_model(MODELS[engine]).name}", "engine": engine}
    cases = {f"m{at}": case for at, case in enumerate(ARGUMENTS[engine])}
    status, found = check(manager, {name: {**model, "args": args.split()} for name, (args, _) in cases.items()})
    assert (status, found["m0"]["error"], found["m0"]["warnings"]) == (1, None, [])
    for name, (_, pattern) in list(cases.items())[1:]:
        error = found[name]["error"]
        assert error["code"] == "bad_config" and re.search(pattern, error["message"]) and "`args`" in error["hint"], (
            error
        )
    fetched = sum(path.stat().st_blocks * 512 for path in (manager.folder / "cache").rglob("*") if path.is_file())
    assert fetched < found["m0"]["weights"] / 2


def test_a_check_leaves_the_log_of_a_running_llama_cpp_alone(manager, real_model, tmp_path):
    logs = [tmp_path / "by-flag", tmp_path / "by-variable"]
    for log in logs:
        log.write_text("kept")
    model = {"source": real_model("chat-gguf"), "args": ["--log-file", logs[0]], "env": {"LLAMA_LOG_FILE": logs[1]}}
    assert check(manager, {"m": model})[0] == 0
    assert [log.read_text() for log in logs] == ["kept", "kept"]


@pytest.mark.smoke
def test_the_commands_operate_llama_cpp(manager, real_model):
    model = {"source": f"s3://models/{real_model('chat-gguf').name}", "args": ["--ctx-size", "512"]}
    shell = Shell(manager.serve({"org/chat": model}))
    started = shell.run("start", "org/chat")
    assert "org/chat: fetch" in started.stderr and started.stdout.startswith("org/chat: ready after")
    assert re.search(r"^org/chat +ready +llama.cpp .* MiB", shell.run("ps").stdout, re.MULTILINE)
    assert re.search(r"^\| .*model loaded", shell.run("logs", "org/chat").stdout, re.MULTILINE)

    prompt, settings = "Describe the sea in two sentences.", {"max_tokens": 12, "temperature": 0}
    reply = manager.client().chat.completions.create(
        model="org/chat", messages=[{"role": "user", "content": prompt}], **settings
    )
    words = ["chat", "org/chat", "--max-tokens", "12", "--temperature", "0"]
    assert shell.run(*words, prompt).stdout == reply.choices[0].message.content + "\n"
    answer = shell.json(*words, input=prompt)
    assert (answer["finish_reason"], answer["usage"]["completion_tokens"]) == ("length", 12)
    assert "exceeds the available context size" in shell.run(*words, input="sea " * 2000, status=1).stderr

    manager.configure({"org/chat": {**model, "args": ["--ctx-sise", "256"]}})
    failed = shell.run("reload", status=1)
    assert "the rollout failed; serving" in failed.stdout and "invalid argument: --ctx-sise" in failed.stderr
    manager.configure({"org/chat": {**model, "args": ["--ctx-size", "256"]}})
    assert re.match("org/chat: (rolled out|up to date)", shell.run("reload").stdout)
    assert shell.run("stop", "org/chat", "--disable").stdout == "org/chat: stopped and disabled\n"
    assert "is disabled" in shell.run(*words, prompt, status=1).stderr


@pytest.mark.parametrize("engine", ["transformers", "openvino"])
def test_chat_reads_the_streams_of_other_engines(manager, real_model, engine):
    shell = Shell(manager.serve({"m": {"source": real_model(MODELS[engine]), "engine": engine}}, standby=False))
    answer = shell.json("chat", "m", "Describe the sea in two sentences.", "--max-tokens", "8", "--temperature", "0")
    assert "sea" in answer["content"] and (answer["finish_reason"], answer["usage"]["completion_tokens"]) == (
        "length",
        8,
    )
