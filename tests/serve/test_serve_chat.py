"""`weightlift chat`, against a manager with scripted engines."""

import json
import os
import signal

import pytest
from support import eventually


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def script(manager, **fields):
    """Makes the engine treat each request as if it had these fields."""
    (manager.folder / "fields").write_text(json.dumps(fields))


def last_request(manager):
    return manager.events("request")[-1]["body"]


def said(manager):
    return [(message["role"], message["content"]) for message in last_request(manager)["messages"]]


@pytest.fixture(autouse=True)
def _served(manager):
    manager.serve({"m": {}})


def test_the_prompt_is_the_words_and_the_pipe(manager, shell):
    done = shell.run("chat", "m", "Say", "this")
    assert (done.stdout, done.stderr) == ("onetwo\n", "")
    assert last_request(manager) == {
        "model": "m",
        "messages": [{"role": "user", "content": "Say this"}],
        "stream": True,
    }
    shell.run("chat", "m", input="  piped é\n")
    assert said(manager) == [("user", "  piped é")]
    shell.run("chat", "m", "Sum up:", "--system", "Be brief", "--max-tokens", "5", "--temperature", "0", input="a\nb\n")
    assert said(manager) == [("system", "Be brief"), ("user", "Sum up:\n\na\nb")]
    assert (last_request(manager)["max_tokens"], last_request(manager)["temperature"]) == (5, 0)


def test_a_bad_prompt_or_setting_starts_nothing(manager, shell):
    assert "the prompt is empty" in shell.run("chat", "m", input=" \n", status=2).stderr
    assert "over 32.0 MiB" in shell.run("chat", "m", input="x" * (33 << 20), status=2).stderr
    shell.run("chat", "m", "Hi", "--temperature", "nan", status=2)
    assert manager.events("start") == []


def test_each_token_is_printed_as_it_comes(manager, shell):
    with manager.holding("stream"):
        chat = shell.begin("chat", "m", "Hi")
        chat.out.expect("one")
        assert chat.out.text == "one"
    assert (chat.wait(), chat.out.text) == (0, "onetwo\n")


def test_reasoning_and_warnings_stay_out_of_the_answer_and_json_has_the_exact_text(manager, shell):
    text, usage = "a\tb\n\x1b[2J\x9b", {"completion_tokens": 3}
    words = [
        delta(reasoning_content="hm"),
        delta(reasoning="\x07m"),
        text,
        delta("length"),
        {"choices": [], "usage": usage},
    ]
    script(manager, words=words)
    done = shell.run("chat", "m", "Hi")
    assert done.stdout == "a\tb\n\\u{1b}[2J\\u{9b}\n"
    assert done.stderr.startswith("hm\\u{7}m\nwarning: the answer was cut off")
    assert shell.json("chat", "m", "Hi") == {
        "content": text,
        "reasoning": "hm\x07m",
        "finish_reason": "length",
        "usage": usage,
    }
    assert last_request(manager)["stream_options"] == {"include_usage": True}


@pytest.mark.parametrize(
    ("fields", "printed"),
    [
        ({"stream": False, "fail with": "too long"}, ""),
        ({"words": ["one", {"error": {"message": "too long"}}]}, "one\n"),
        ({"words": ["one", {"object": "error", "message": "too long"}]}, "one\n"),
        ({"words": ["one", ['error: {"message": "too long"}\n\n']]}, "one\n"),
    ],
)
def test_an_engines_error_fails_the_command(manager, shell, fields, printed):
    script(manager, **fields)
    done = shell.run("chat", "m", "Hi", status=1)
    assert done.stdout == printed and ": too long\nhint: " in done.stderr


@pytest.mark.parametrize(("victim", "text"), [("engine", "killed by SIGKILL"), ("manager", "ended early")])
def test_an_answer_that_breaks_off_is_not_taken_for_whole(manager, shell, victim, text):
    with manager.holding("stream"):
        chat = shell.begin("chat", "m", "Hi")
        chat.out.expect("one")
        os.kill(manager.wait_event("start")["pid"] if victim == "engine" else manager.process.pid, signal.SIGKILL)
        assert chat.wait(200) == 1
    assert chat.out.text == "one\n" and text in chat.err.text


def test_a_conversation_keeps_its_good_turns(manager, shell):
    chat = shell.at_terminal("chat", "m", "--system", "Be brief")

    def say(text, answer="onetwo"):
        chat.screen.expect(">>> ")
        chat.type(text + "\n")
        chat.screen.expect(answer)

    with manager.holding("token"):
        say("first", "m: first_token")
    chat.screen.expect("onetwo")
    with manager.holding("stream"):
        say("interrupted", "one")
        chat.type("\x03")
        manager.wait_event("hung up")
    script(manager, words=[{"error": {"message": "too long"}}])
    say("refused", "too long")
    script(manager)
    say("/help", "/clear forgets")
    say('"""two\n  lines\n"""')
    history = [("user", "first"), ("assistant", "onetwo"), ("user", "two\n  lines")]
    assert said(manager) == [("system", "Be brief"), *history]
    say("/clear", "/clear")
    say("/etc/hosts is what?")
    assert said(manager) == [("system", "Be brief"), ("user", "/etc/hosts is what?")]
    chat.screen.expect(">>> ")
    chat.type("\x04")
    assert chat.wait(200) == 0


@pytest.mark.parametrize(("keys", "status"), [("/bye\n", 0), ("\x03", -signal.SIGINT)])
def test_a_conversation_can_be_left_at_the_prompt(manager, shell, keys, status):
    chat = shell.at_terminal("chat", "m")
    chat.screen.expect(">>> ")
    chat.type(keys)
    assert eventually(lambda: chat.poll() is not None) and chat.returncode == status
    assert manager.events("start") == []
