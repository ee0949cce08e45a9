"""What a client can hold: time, connections and the memory of bodies."""

import contextlib
import json
import resource
import socket
import time
from pathlib import Path

import pytest
from serve.managed import finish, read_reply
from support import command, eventually

MIB = 1 << 20
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def connect(manager):
    """`connect(data)` opens a connection and sends that much."""
    with contextlib.ExitStack() as stack:

        def connect(data=b""):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", manager.port), timeout=60))
            client.sendall(data)
            return client

        yield connect


def post(body, length=None):
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (
        length or len(body),
        body,
    )


def is_closed(client):
    """Waits for the next byte, or for the end."""
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


def test_a_client_that_sends_too_slowly_is_given_up(manager, connect):
    manager.serve({"a": {}}, client_timeout="1s")
    silent, stalled, kept = connect(), connect(post(b"{", 100)), connect(HEALTH)
    assert read_reply(kept).status == 200
    headers, body = connect(b"POST /v1/completions HTTP/1.1\r\nX: "), connect(post(b"{", MIB))
    # Each byte comes in time, but not the whole.
    for trickle in (headers, body):
        with pytest.raises(OSError):
            for _ in range(600):
                trickle.sendall(b" ")
                time.sleep(0.05)
    assert is_closed(silent) and manager.metrics()["connections_closed_total", "slow_headers"] == 2
    assert read_reply(stalled).error(408, "unavailable", "too slowly", "client_timeout")["retryable"]
    # The time between two requests is not that for headers.
    kept.sendall(HEALTH)
    assert read_reply(kept).status == 200
    kept.sendall(HEALTH[:10])
    assert is_closed(kept) and manager.metrics()["connections_closed_total", "slow_headers"] == 3


def test_a_slow_upload_and_a_long_answer_outlast_the_timeouts(manager, connect):
    manager.serve({"a": {}}, client_timeout="2s", keep_alive="1s")
    body = json.dumps({"model": "a", "pause": 2.5, "prompt": "x" * MIB}).encode()
    client = connect(post(b"", len(body)))
    for start in range(0, len(body), 1 << 15):
        client.sendall(body[start : start + (1 << 15)])
        time.sleep(0.08)
    assert read_reply(client).json["body"] == json.loads(body)
    assert is_closed(client) and manager.metrics()["connections_closed_total", "idle"] == 1


def test_a_client_that_stops_reading_frees_its_model(manager, connect):
    manager.serve({"a": {}}, client_timeout="1s")
    connect(post(json.dumps({"model": "a", "stream": True, "words": ["x" * 100_000] * 200}).encode()))
    eventually(lambda: "code=slow_reader" in manager.log)
    assert manager.models()["a"]["running"] == 0


def test_a_client_that_reads_slowly_is_not_cut_off(manager, connect):
    manager.serve({"a": {}}, client_timeout="3s")
    client = connect(post(json.dumps({"model": "a", "stream": True, "words": ["x" * 100_000] * 200}).encode()))
    for _ in range(50):
        assert client.recv(20_000)
        time.sleep(0.1)
    assert manager.models()["a"]["running"] == 1


def test_large_headers_are_refused(manager, connect):
    manager.serve({"a": {}})
    assert manager.get("/health", headers={"Cookie": "x" * 30_000}).status == 200
    assert read_reply(connect(HEALTH[:-2] + b"Cookie: " + b"x" * 70_000)).status == 431


def test_idle_connections_make_way_within_the_limit_on_descriptors(manager, connect):
    manager.configure({"a": {}}, client_timeout="1h")
    manager.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200)))
    with manager.holding("stream"):
        stream = manager.client().chat.completions.create(model="a", messages=[], stream=True)
        idle = [connect() for _ in range(300)]
        assert manager.get("/health").status == 200
    assert manager.chat("a").status == 200 and is_closed(idle[0])
    assert [chunk.choices[0].delta.content for chunk in stream] == ["one", "two"]
    assert manager.act("a", "unload").status == manager.act("a", "load").status == 200
    assert "`ulimit -n` is only 200" in manager.log


def test_a_full_server_refuses_inference_and_answers_probes_and_operators(manager, connect):
    manager.serve({"a": {}}, max_connections=3)
    with manager.holding("reply"):
        waiting = [manager.begin_chat("a") for _ in range(3)]
        manager.wait_event("request", count=3)
        refused = manager.chat("a")
        assert refused.error(503, "unavailable", "3 requests", "max_connections")["retryable"]
        assert all(manager.get(path).status == 200 for path in ("/health", "/ready", "/metrics", "/api/models"))
        # These never end, and would take every spare connection.
        streams = [read_reply(connect(b"GET /api/events HTTP/1.1\r\nHost: localhost\r\n\r\n"), 0) for _ in range(40)]
        assert {reply.status for reply in streams} == {200, 503} and manager.get("/health").status == 200
    assert [finish(connection).status for connection in waiting] == [200] * 3


def test_stalled_bodies_make_way_for_a_request(manager, connect):
    manager.serve({"a": {}}, max_connections=2, client_timeout="1h")
    for _ in range(40):
        connect(post(b"{", 100))
    assert manager.get("/health").status == 200
    eventually(lambda: manager.chat("a").status == 200)


def test_bodies_that_wait_for_a_model_count_and_small_ones_always_pass(manager):
    manager.serve({"a": {}}, max_body="2MiB", max_body_memory="4MiB")
    large = "x" * (2 * MIB - 1000)
    with manager.holding("start"):
        waiting = [manager.begin_chat("a", user=large) for _ in range(2)]
        manager.wait_for("a", queued=2)
        assert 3.9 * MIB < manager.metrics()["body_memory_bytes",] <= 4 * MIB
        assert manager.chat("a", user=large).error(503, "unavailable", "4.0 MiB", "max_body_memory")["retryable"]
        waiting.append(manager.begin_chat("a", user="x" * 50_000))
        manager.wait_for("a", queued=3)
    assert [finish(connection).status for connection in waiting] == [200] * 3
    assert manager.chat("a", user=large).status == 200 and manager.metrics()["body_memory_bytes",] == 0


def test_a_stalled_body_gives_its_memory_up_and_a_length_alone_takes_none(manager, connect):
    manager.serve({"a": {}}, max_body="2MiB", max_body_memory="2MiB", client_timeout="1h")
    connect(post(b"", 2 * MIB))
    stalled = connect(post(b" " * (2 * MIB - 1), 2 * MIB))
    eventually(lambda: manager.metrics()["body_memory_bytes",] == 2 * MIB)
    eventually(lambda: manager.chat("a", user="x" * MIB).status == 200)
    read_reply(stalled).error(408, "unavailable", "others needed its memory")


def test_a_body_of_many_fields_takes_little_more_than_its_size(manager):
    manager.serve({"a": {}})
    status = Path(f"/proc/{manager.process.pid}/status")

    def peak():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) << 10

    before = peak()
    body = ("{" + "".join(f'"{number:x}":0,' for number in range(800_000)) + '"model":"absent"}').encode()
    manager.request("POST", "/v1/completions", body).error(404, "not_found")
    assert peak() - before < 3 * len(body)


def test_the_limits_follow_a_reload_and_must_agree(manager):
    manager.serve({"a": {}}, max_connections=7)
    manager.reload({"a": {}}, max_connections=9)
    eventually(lambda: manager.metrics()["connections_limit",] == 9)
    manager.configure({"a": {}}, max_body_memory="1MiB")
    checked = command("serve", "--check", "--config", manager.config)
    assert "`max_body_memory` is less than `max_body`, which is 32" in checked.stderr
