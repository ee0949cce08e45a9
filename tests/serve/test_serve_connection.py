"""How the commands reach a manager, and what they say when they cannot."""

import json
import signal
import time
from urllib.parse import urlsplit

import pytest
import trustme
from servers import Reply, Server, json_reply, redirect

COMMANDS = [["ps"], ["logs", "m"], ["logs", "m", "-f"], ["start", "m"], ["stop", "m"], ["reload"], ["chat", "m", "Hi"]]
EVENTS = {"Content-Type": "text/event-stream"}


def errors(shell, *flags):
    """Runs every command, each of which must fail."""
    processes = [shell.begin(*words, *flags, "--json") for words in COMMANDS]
    assert [process.wait(200) for process in processes] == [1] * len(COMMANDS)
    return [json.loads(process.out.text)["error"] for process in processes]


class Proxy(Server):
    """Has the manager under /llm."""

    def __init__(self, manager, certificate=None):
        super().__init__(certificate)
        self.manager = manager

    def answer(self, request):
        assert request.target.startswith("/llm/")
        reply = self.manager.request(request.method, request.target.removeprefix("/llm"), request.body or None)
        return Reply(reply.status, reply.text.encode(), {"Content-Type": reply.headers["Content-Type"]})


def test_the_flag_overrides_the_variable_and_takes_the_usual_forms(manager, shell, deaf_url):
    url = manager.serve({"m": {}}).url
    manager.url = deaf_url
    for form in (url, f"{url}/", f"{url}/v1", urlsplit(url).netloc):
        assert shell.json("ps", "--url", form)["models"][0]["name"] == "m"
    assert "--url" in shell.json("ps", "--url", f"{url}/api", status=1)["error"]["hint"]
    done = shell.run("ps", "--url", url.replace("//", "//me:hunter2@"), status=2)
    assert "WEIGHTLIFT_ADMIN_KEY" in done.stderr and "hunter2" not in done.stderr


def test_a_manager_is_reached_through_a_tls_proxy(manager, shell, serve, monkeypatch):
    manager.serve({"m": {}})
    authority = trustme.CA()
    url = serve(Proxy(manager, authority.issue_cert("127.0.0.1"))).url + "/llm"
    assert shell.json("ps", "--url", url, status=1)["error"]["hint"].endswith("in SSL_CERT_FILE")
    authority.cert_pem.write_to_path(manager.folder / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(manager.folder / "ca.pem"))
    assert shell.json("start", "m", "--no-progress", "--url", url)["state"] == "ready"


def test_keys_come_from_the_managers_own_variables(manager, shell, monkeypatch):
    manager.serve({"m": {}}, api_keys=["user-key"], admin_key="admin-key")
    hints = [error["hint"].split()[1] for error in errors(shell)]
    assert hints == ["WEIGHTLIFT_ADMIN_KEY"] * 6 + ["WEIGHTLIFT_API_KEY"]
    monkeypatch.setenv("WEIGHTLIFT_API_KEY", "user-key")
    assert shell.run("chat", "m", "Hi").stdout == "onetwo\n"
    monkeypatch.setenv("WEIGHTLIFT_ADMIN_KEY", "wrong-key")
    assert "that is not the admin key" in shell.run("ps", status=1).stderr
    monkeypatch.setenv("WEIGHTLIFT_ADMIN_KEY", "two\nlines")
    assert "lines" not in shell.run("ps", status=2).stderr
    monkeypatch.setenv("WEIGHTLIFT_ADMIN_KEY", "admin-key\n")
    monkeypatch.delenv("WEIGHTLIFT_API_KEY")
    for words in COMMANDS:
        if "-f" not in words:
            shell.run(*words)


def test_a_manager_that_is_down_is_named(manager, shell, deaf_url):
    manager.url = deaf_url
    for error in errors(shell):
        assert (error["code"], error["retryable"]) == ("unavailable", True)
        assert f"cannot connect to {deaf_url}" in error["message"] and "`weightlift serve`" in error["hint"]


def test_a_frozen_manager_ends_every_command_and_a_slow_one_none(manager, shell):
    manager.serve({"m": {"args": ["--say", "loading"]}})
    with manager.holding("start"):
        waiting = [
            shell.begin(*words, "--timeout", "3")
            for words in (["start", "m"], ["chat", "m", "Hi"], ["logs", "m", "-f"])
        ]
        manager.wait_for("m", queued=2)
        waiting[2].out.expect("loading")
        time.sleep(6)
        assert [process.poll() for process in waiting] == [None] * 3
        manager.process.send_signal(signal.SIGSTOP)
        try:
            assert all("has not answered for 0.5 s" in error["message"] for error in errors(shell, "--timeout", "0.5"))
            for process in waiting:
                assert process.wait(200) == 1 and "has not answered for 3 s\nhint: " in process.err.text
        finally:
            manager.process.send_signal(signal.SIGCONT)


def test_a_manager_that_dies_ends_the_commands_that_wait(manager, shell):
    manager.serve({"m": {"args": ["--say", "loading"]}})
    with manager.holding("start"):
        waiting = [shell.begin("start", "m"), shell.begin("logs", "m", "-f", "--timeout", "3")]
        waiting[1].out.expect("loading")
        manager.process.kill()
        for process in waiting:
            assert process.wait(200) == 1 and "error[unavailable]" in process.err.text


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (Reply(200, b"<html>\x1b[2J", {"Content-Type": "text/html"}), "does not answer as a weightlift manager"),
        (json_reply({"models": []}), "does not answer as a weightlift manager"),
        (json_reply({"error": {"message": "no"}}, 404), "it answered HTTP 404"),
        (Reply(200, b"event: model\ndata: 1\n\nevent: log\ndata: 1\n\n", EVENTS), "not in the API's format"),
        (Reply(200, bytes(33 << 20), EVENTS), "longer than 32.0 MiB"),
        (redirect("/elsewhere"), "it answered HTTP 302"),
        (Reply(502, b"Bad Gateway"), "answered HTTP 502"),
    ],
    ids=["page", "json", "error", "events", "endless", "redirect", "gateway"],
)
def test_another_server_is_recognised_and_is_asked_to_do_nothing(manager, shell, serve, reply, text):
    server = serve(Server())
    server.hook(lambda *_: reply)
    manager.url = server.url
    for error in errors(shell, "--timeout", "200"):
        assert text in error["message"] and "--url" in error["hint"], error
    assert {request.method for request in server.log} == {"GET"}
    assert "/elsewhere" not in [request.path for request in server.log]


def test_no_text_of_a_server_acts_on_the_terminal(manager, shell, serve):
    """The real manager escapes most text itself, so a proxy puts the codes into its replies."""
    manager.serve({"MARK": {"args": ["--say", "MARK"], "aliases": ["m"]}, "bad": {"source": "./MARK"}}).chat("bad")
    proxy, codes = serve(Proxy(manager)), "\x1b]0;title\x07\x9b2J\r\u202e"
    escaped = json.dumps(codes)[1:-1].encode()
    proxy.hook(lambda _, reply: setattr(reply, "body", reply.body.replace(b"MARK", escaped)))
    quiet = "--no-progress"
    runs = [
        ["start", "m", quiet],
        ["ps"],
        ["ps", "m"],
        ["ps", "bad"],
        ["logs", "m"],
        ["reload", quiet],
        ["start", "bad", quiet],
    ]
    for words in runs:
        for flags in ([], ["--json"]):
            done = shell.run(*words, *flags, "--url", f"{proxy.url}/llm", status=int(words[:2] == ["start", "bad"]))
            printed = done.stdout + done.stderr
            assert "title" in printed and not set(printed) & set("\x1b\x07\x9b\u202e"), words
