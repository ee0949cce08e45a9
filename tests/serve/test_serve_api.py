"""The routes under /api."""

import contextlib
import json
import time
from itertools import islice, pairwise

import pytest
from support import eventually


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@contextlib.contextmanager
def following(manager, path, headers=None):
    """Yields the stream's events as (kind, data), with (None, None) for a comment."""

    def events():
        kind = data = None
        for line in response:
            if line == b"\n":
                yield kind, data
                kind = data = None
            elif line.startswith(b"event: "):
                kind = line[7:].decode().strip()
            elif line.startswith(b"data: "):
                data = json.loads(line[6:])

    with contextlib.closing(manager.send("GET", path, headers=headers)) as connection:
        response = connection.getresponse()
        assert (response.status, response.headers["content-type"]) == (200, "text/event-stream")
        yield events()


def assert_ends(events):
    """A stream that goes on reaches the limit with its heartbeats alone."""
    assert len(list(islice(events, 12))) < 12


def logs(manager, name, query=""):
    return manager.get(f"/api/models/{name}/logs{query}").json["lines"]


def test_one_model_is_found_by_any_of_its_names(manager):
    manager.serve({"org/a b": {"aliases": ["short"]}, "x": {"args": ["--say", "from x"]}, "x/logs": {}})
    model = manager.wait_for("org/a b", engine="llama.cpp")
    for path in ("org/a%20b", "org%2Fa%20b", "short"):
        assert manager.get(f"/api/models/{path}").json == model
    manager.act("x", "load")
    assert manager.get("/api/models/x/logs").json["name"] == "x/logs"
    assert "from x" in [line["text"] for line in logs(manager, "x", "?after=0")]
    assert logs(manager, "x/logs") == []
    for path in ("shrot", "shrot/logs", "shrot/logs?follow=true"):
        manager.get(f"/api/models/{path}").error(404, "not_found", "no model `shrot`", "did you mean `short`?")
    assert [event["model"] for event in manager.events("start")] == ["x"]


def test_the_log_outlives_the_engines_and_has_no_secrets_or_requests(manager):
    talker = {"args": ["--say", "hello $MY_TOKEN"], "env": {"MY_TOKEN": "made-up-secret"}, "aliases": ["also"]}
    began = time.time()
    manager.serve({"a": talker, "bad": {"args": ["--say", "Error: no luck", "--exit", "1"]}})
    for _ in range(2):
        assert manager.chat("a").status == 200
        manager.act("a", "unload")
    lines = logs(manager, "also")
    assert [line["text"] for line in lines if line["level"] == "engine"] == ["hello ***"] * 2
    assert {line["level"] for line in lines} == {"info", "engine"} and "/v1/chat" not in json.dumps(lines)
    assert all(two["seq"] == one["seq"] + 1 for one, two in pairwise(lines))
    assert began - 1 < lines[0]["time"] <= lines[-1]["time"] <= time.time()
    assert logs(manager, "a", "?lines=2")[-1]["seq"] >= lines[-1]["seq"] and len(logs(manager, "a", "?lines=2")) == 2
    assert logs(manager, "a", f"?after={lines[1]['seq']}")[0] == lines[2]
    assert logs(manager, "a", "?lines=0") == logs(manager, "a", f"?after={2**64 - 1}") == []

    error = manager.act("bad", "load").json["error"]
    (logged,) = (line["text"] for line in logs(manager, "bad") if line["level"] == "error")
    assert error["message"] in logged and error["hint"] in logged


def test_a_place_in_the_log_is_still_valid_after_a_restart(manager):
    manager.serve({"a": {}}).act("a", "load")
    last = logs(manager, "a")[-1]["seq"]
    manager.stop()
    manager.start().act("a", "load")
    assert logs(manager, "a", f"?after={last}")[0] == logs(manager, "a")[0]


@pytest.mark.parametrize(("count", "width", "kept"), [(3000, 5, range(1980, 2001)), (1500, 900, range(1100, 1166))])
def test_only_the_latest_lines_are_kept(manager, count, width, kept):
    program = manager.write_program(manager.folder / "loud", f"seq -f %0{width}.0f {count}; exit 1")
    manager.serve({"a": {}}, {"llama.cpp": {"path": program}}).act("a", "load")
    numbers = [int(line["text"]) for line in logs(manager, "a") if line["level"] == "engine"]
    assert len(numbers) in kept and numbers == list(range(count - len(numbers) + 1, count + 1))


def test_a_followed_log_has_the_backlog_then_each_line_and_ends_with_its_model(manager):
    manager.serve({"a": {"args": ["--say", "hello"]}, "b": {}}).act("a", "load")
    manager.act("a", "unload")
    with following(manager, "/api/models/a/logs?follow=true&lines=2") as events:
        manager.act("b", "load")
        manager.act("a", "load")
        seen = []
        for kind, line in islice(events, 40):
            seen += [line] if kind == "log" else []
            if line and line["text"] == "hello":
                break
        lines = logs(manager, "a")
        start = lines.index(seen[0])
        assert start > 0 and seen == lines[start : start + len(seen)] and seen[-1]["text"] == "hello"
        manager.reload({"b": {}})
        assert len(list(islice(events, 25))) < 25
    manager.reload({"a": {}})
    assert logs(manager, "a") == []


def test_without_waiting_an_action_is_accepted_at_once(manager):
    manager.serve({"a": {"aliases": ["also"]}})
    with manager.holding("start"):
        reply = manager.act("also", "load?wait=false")
        assert (reply.status, reply.json["name"], reply.json["state"]) == (202, "a", "starting")
    manager.wait_for("a", state="ready")
    with manager.holding("reply"):
        waiting = manager.begin_chat("a")
        manager.wait_event("request")
        reply = manager.act("a", "unload?wait=false")
        assert (reply.status, reply.json["state"]) == (202, "draining")
    assert waiting.getresponse().status == 200
    manager.wait_for("a", state="stopped")
    manager.act("absent", "load?wait=false").error(404, "not_found", "no model `absent`")


def test_a_disabled_model_stays_stopped_until_it_is_enabled_or_loaded(manager):
    manager.serve({"a": {}, "off": {"disabled": True}}).act("a", "load")
    for undo, state in (("enable", "stopped"), ("load", "ready")):
        model = manager.act("a", "disable").json
        assert (model["state"], model["disabled"]) == ("stopped", True)
        manager.chat("a").error(503, "unavailable", "disabled")
        model = manager.act("a", undo).json
        assert (model["state"], model["disabled"]) == (state, False)
        assert manager.chat("a").status == 200
    for action in ("enable", "load", "load?wait=false"):
        manager.act("off", action).error(409, "unavailable", "remove `disabled`")


def test_a_bad_query_or_action_is_refused_and_does_nothing(manager):
    manager.serve({"a": {}})
    for query, text in (
        ("lines=-1", "whole number"),
        ("after=", "`after`"),
        ("follow=1", "`true`"),
        ("n=1", "`lines`"),
    ):
        manager.get(f"/api/models/a/logs?{query}").error(400, "invalid_argument", text)
    manager.act("a", "load?wiat=false").error(400, "invalid_argument", "`wait`")
    manager.get("/api/models/%FF").error(400, "invalid_argument", "UTF-8")
    manager.act("a", "start").error(404, "not_found", "/load")
    assert manager.states() == {"a": "stopped"}


def test_the_server_event_gives_the_memory_and_is_the_heartbeat(manager):
    manager.serve({"a": {"memory": "128MiB"}}, memory="512MiB")
    with following(manager, "/api/events") as events:
        assert [kind for kind, _ in islice(events, 2)] == ["model", "config"]
        first, second = islice((data for kind, data in events if kind == "server"), 2)
        assert first["time"] < second["time"] <= time.time()
        assert first["memory"] == {"host": {"total": 512 << 20, "usable": 512 << 20, "free": 512 << 20}}
    manager.act("a", "load")
    assert snapshot(manager)["server"]["memory"]["host"]["free"] == 384 << 20


def snapshot(manager):
    with following(manager, "/api/events?follow=false") as events:
        events = list(islice(events, 4))
    assert [kind for kind, _ in events] == ["model", "config", "server"]
    return dict(events)


def test_a_reload_that_does_not_wait_has_its_outcome_in_the_events(manager):
    manager.serve({"a": {}}).act("a", "load")
    with manager.holding("start"):
        manager.configure({"a": {"args": ["--exit", "1"]}})
        assert manager.request("POST", "/api/reload?wait=false").status == 202
        assert snapshot(manager)["server"]["rolling_out"]
    error = eventually(lambda: snapshot(manager)["server"]["rollout_error"])
    manager.request("POST", "/api/reload").error(422, error["code"], "the old one stays")
    manager.write("nonsense")
    manager.request("POST", "/api/reload?wait=false").error(422, "bad_config")


@pytest.mark.parametrize(
    ("before", "after"),
    [({"admin_key": "old"}, {"admin_key": "new"}), ({"admin_key": "old"}, {}), ({}, {"api_keys": ["user"]})],
)
def test_streams_end_when_their_key_is_revoked(manager, before, after):
    manager.serve({"a": {}}, **before)
    with (
        following(manager, "/api/events", bearer("old")) as events,
        following(manager, "/api/models/a/logs?follow=true", bearer("old")) as lines,
    ):
        manager.configure({"a": {}, "harmless": {}}, **before)
        assert any(data.get("name") == "harmless" for _, data in islice(events, 30))
        manager.configure({"a": {}, "private": {}}, **after)
        rest = list(islice(events, 12))
        assert len(rest) < 12 and "private" not in json.dumps(rest)
        assert_ends(lines)


def test_every_route_needs_the_admin_key(manager):
    manager.serve({"a": {}}, admin_key="the-admin", api_keys=["user"])
    for path in ("models/a", "models/a/logs", "models/a/logs?follow=true", "events?follow=false"):
        manager.get(f"/api/{path}", headers=bearer("user")).error(401, "access_denied")
    for action in ("disable", "enable", "load?wait=false"):
        manager.act("a", action, headers=bearer("user")).error(401, "access_denied")


def test_polling_leaves_no_line_in_the_access_log_unless_it_is_refused(manager):
    manager.serve({"a": {}}, admin_key="the-admin")
    for key in ("the-admin", "wrong"):
        manager.get("/api/events?follow=false", headers=bearer(key))
    manager.act("a", "unload", headers=bearer("the-admin"))
    eventually(lambda: "POST /api/models/a/unload 200" in manager.log and "GET /api/events 401" in manager.log)
    assert "GET /api/events 200" not in manager.log
