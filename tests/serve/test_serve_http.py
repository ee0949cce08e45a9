"""Routes, keys, limits, events and metrics."""

import json

import openai
import pytest
from support import eventually


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_a_request_and_its_reply_pass_through_without_the_clients_key(manager):
    manager.serve({"a": {}, "b": {}})
    body = {"model": "b", "input": "é", "status": 418, "seed": 2**63 + 1}
    reply = manager.request("POST", "/v1/embeddings?x=1", body, {"X-Request-Id": "7", "Cookie": "c", **bearer("k")})
    assert (reply.status, reply.json["path"], reply.json["body"]) == (418, "/v1/embeddings?x=1", body)
    assert (
        reply.json["headers"]["x-request-id"] == "7" and not {"authorization", "cookie"} & reply.json["headers"].keys()
    )
    heard = manager.client().audio.transcriptions.with_raw_response.create(model="a", file=b"sound")
    assert json.loads(heard.text)["choices"][0]["message"]["content"] == "a to None"


def test_each_event_arrives_before_the_next_is_made(manager):
    manager.serve({"a": {}})
    with manager.holding("stream"):
        stream = manager.client().chat.completions.create(model="a", messages=[], stream=True)
        assert next(stream).choices[0].delta.content == "one"
    assert [chunk.choices[0].delta.content for chunk in stream] == ["two"]


def test_bad_requests_are_refused_and_wake_nothing(manager):
    manager.serve({"chat": {}, "other": {}}, max_body="1KiB")
    with pytest.raises(openai.NotFoundError, match="no model `Chatt`") as caught:
        manager.client().chat.completions.create(model="Chatt", messages=[])
    assert caught.value.body["hint"] == "did you mean `chat`?"
    manager.chat(str(manager.gguf)).error(404, "not_found")
    manager.chat(None).error(400, "invalid_argument", "names no model")
    manager.chat(7).error(400, "invalid_argument", "not a string")
    for body in (b"", b"{", b"[]", b"\xff"):
        manager.request("POST", "/v1/completions", body).error(400, "invalid_argument", "JSON object")
    large = json.dumps({"model": "chat", "prompt": "x" * (4 << 20)}).encode()
    for body in (large, iter([large[:600], large[600:]])):
        manager.request("POST", "/v1/completions", body).error(413, "too_large", "1.0 KiB", "max_body")
    for path in ("/sleep", "/collective_rpc", "/v1/load_lora_adapter", "/load_model", "/v1/completions/../../sleep"):
        manager.request("POST", path, {"model": "chat"}).error(404, "not_found", "no route")
    manager.get("/v1/completions").error(405, "not_found")
    manager.act("absent", "load").error(404, "not_found")
    manager.act("chat", "sleep").error(404, "not_found")
    assert set(manager.states().values()) == {"stopped"} and manager.events("start") == []


def test_adapters_are_models_to_a_client(manager):
    adapters = {name: manager.write_gguf(manager.folder / f"{name}.gguf") for name in ("poet", "sql")}
    manager.serve({"org/a": {"adapters": adapters}})
    client = manager.client()
    assert [(model.id, model.parent) for model in client.models.list()] == [
        ("org/a", None),
        ("poet", "org/a"),
        ("sql", "org/a"),
    ]
    assert client.models.retrieve("org/a").id == "org/a"
    for name, scales in {"org/a": [0, 0], "poet": [1, 0], "sql": [0, 1]}.items():
        assert [item["scale"] for item in manager.chat(name).json["body"]["lora"]] == scales
    assert len(manager.events("start")) == 1


def test_api_keys_do_not_administer(manager, monkeypatch):
    monkeypatch.setenv("WEIGHTLIFT_API_KEY", "from-variable")
    manager.serve({"a": {}}, api_keys=["from-file"])
    manager.get("/api/models", headers=bearer("from-file")).error(403, "access_denied", "WEIGHTLIFT_ADMIN_KEY")
    manager.configure({"a": {}}, api_keys=["from-file"], admin_key="the-admin")
    eventually(lambda: manager.get("/api/models", headers=bearer("the-admin")).status == 200)
    for headers in ({}, bearer("from-fil"), bearer(""), {"Authorization": "from-file"}):
        manager.chat("a", headers=headers).error(401, "access_denied", "API key")
        manager.get("/v1/models", headers=headers).error(401, "access_denied")
    for path in ("/api/models", "/api/events"):
        manager.get(path, headers=bearer("from-file")).error(401, "access_denied", "admin key")
    manager.act("a", "load", headers=bearer("from-file")).error(401, "access_denied")
    assert manager.events("start") == []
    for headers in (bearer("from-file"), bearer("from-variable"), bearer("the-admin"), {"x-api-key": "from-file"}):
        assert manager.chat("a", headers=headers).status == 200
    assert all(manager.get(path).status == 200 for path in ("/", "/health", "/ready", "/metrics"))
    assert "from-variable" not in json.dumps(manager.events("start")) + manager.log


def test_without_keys_other_sites_and_relays_may_not_administer(manager):
    manager.serve({"a": {}})
    rebound = {"Host": "other.test", "Origin": "http://other.test"}
    for headers in ({"Origin": "http://other.test"}, {"Origin": "null"}, rebound, {"X-Forwarded-For": "192.0.2.1"}):
        manager.act("a", "load", headers=headers).error(403, "access_denied", "WEIGHTLIFT_ADMIN_KEY")
    for headers in ({"Origin": "http://other.test"}, rebound):
        manager.chat("a", headers=headers).error(403, "access_denied")
    assert manager.events("start") == []
    assert manager.act("a", "load", headers={"Origin": manager.url}).status == 200


def test_events_tell_the_state_and_then_each_change(manager):
    manager.serve({"a": {}, "b": {}})
    connection = manager.send("GET", "/api/events")
    response = connection.getresponse()
    manager.act("a", "load")
    manager.act("a", "unload")
    manager.reload({"a": {}})
    states, kind = [], None
    while kind != b"event: removed\n":
        kind, data, _ = (response.readline() for _ in range(3))
        model = json.loads(data.removeprefix(b"data: "))
        if model.get("name") == "a" and model["state"] not in states[-1:]:
            states.append(model["state"])
    assert states == ["stopped", "starting", "ready", "draining", "stopped"] and model == {"name": "b"}
    connection.close()


def test_prometheus_reads_the_metrics(manager):
    odd = 'a "b" \\n'
    manager.serve({odd: {"memory": "1GiB"}, "b": {"memory": "1GiB"}, "c": {"source": "./absent"}}, memory="1.5GiB")
    assert [manager.chat(name).status for name in ("b", odd, odd, "c")] == [200, 200, 200, 503]
    with manager.holding("reply"):
        waiting = manager.begin_chat(odd)
        manager.wait_event("request", count=4)
        manager.wait_for(odd, running=1)
        found = manager.metrics()
    expected = {
        ("model_state", odd, "ready"): 1,
        ("model_state", "b", "ready"): 0,
        ("requests_running", odd): 1,
        ("requests_queued", odd): 0,
        ("requests_total", odd, "200"): 2,
        ("requests_total", "c", "503"): 1,
        ("starts_total", "b"): 1,
        ("evictions_total", "b"): 1,
        ("failures_total", "c", "not_found"): 1,
        ("memory_reserved_bytes", odd, "host"): 1 << 30,
        ("memory_usable_bytes", "host"): 3 << 29,
    }
    assert {key: found[key] for key in expected} == expected
    assert found["start_seconds", "b", "total"] >= found["start_seconds", "b", "load"] > 0
    waiting.close()


def test_sglang_is_told_which_adapter_a_request_is_for(manager):
    manager.install_sglang()
    adapters = {name: manager.safetensors(name) for name in ("one", "two")}
    manager.serve({"a": {"source": manager.safetensors(), "engine": "sglang", "adapters": adapters}})
    chosen = [manager.chat(name, lora_path="other").json["body"]["lora_path"] for name in ("a", "one", "two")]
    given = [json.loads(arg) for arg in manager.wait_event("start")["args"] if "lora_name" in arg]
    paths = {adapter["lora_name"]: adapter["lora_path"] for adapter in given}
    assert chosen[0] is None and [paths[name] for name in chosen[1:]] == list(map(str, adapters.values()))
