"""The manager's public interface, which only ever grows. `--snapshot-update` records an addition."""

import json
import re

from interface import fields
from manual import ROOT
from serve.graphs import add
from support import command

SOURCE = ROOT / "crates/weightlift-serve/src"
GENERATIVE = ("chat/completions", "completions", "embeddings", "rerank", "tokenize")


def describe(manager, requests):
    """Each request's status, and the fields of a reply that is the manager's own."""
    for method, path in requests:
        reply = manager.request(method, path, {"model": "m"} if method == "POST" else None)
        is_own = reply.text.endswith("\n") and reply.headers["Content-Type"] == "application/json"
        yield "\n    ".join([f"{method} {path} {reply.status}", *(sorted(fields(reply.json)) if is_own else ())])


def test_serve(manager, snapshot):
    manager.serve({"m": {}, "lost": {"source": "./absent"}})
    text = "".join(path.read_text() for path in (SOURCE / "http").rglob("mod.rs"))
    drivers = "".join(path.read_text() for path in sorted((SOURCE / "engines/drivers").glob("*.rs"), reverse=True))
    listed = "".join(re.findall(r"inference_routes: &\[(.*?)\]", drivers, re.DOTALL))
    forwarded = dict.fromkeys(re.findall(r'"(/[^"]+)"', listed))
    asked = [("POST", path) for path in [*forwarded, "/api/models/lost/load", "/api/models/m/load", "/api/reload"]]
    asked += [("GET", path) for path in ("/v1/models", "/v1/models/m", "/api/models", "/health", "/ready", "/")]
    declared = re.findall(r'"(\w+)", (GAUGE|COUNTER|HISTOGRAM),', (SOURCE / "http/metrics.rs").read_text())
    metrics = [f"weightlift_{name} {kind.lower()}" for name, kind in declared]
    lines = [*describe(manager, asked), *metrics]
    # A metric is served only while it has a sample.
    served = set(re.findall("^# TYPE (.*)", manager.get("/metrics").text, re.MULTILINE))
    assert {"weightlift_requests_total counter", "weightlift_model_state gauge"} <= served <= set(metrics)
    lines += sorted(re.findall(r'\.route\("(\S+)"', text))
    assert "\n".join(lines) == snapshot


def test_ovms(manager, snapshot, monkeypatch):
    manager.install_openvino()
    monkeypatch.setenv("PYTHONPATH", str(manager.site))
    manager.ovms("--model_name", "m", "--model_path", add(manager.folder / "m"))
    posted = ["/v1/config/reload", *(f"{at}/{route}" for at in ("/v1", "/v3", "/v3/v1") for route in GENERATIVE)]
    got = ["/v1/config", "/v1/models/m", "/v3/models", "/v3/models/m", "/v3/models/absent", "/v2"]
    got += ["/v2/health/live", "/v2/health/ready", "/v2/models/m/ready"]
    asked = [*(("POST", path) for path in posted), *(("GET", path) for path in got)]
    assert "\n".join(describe(manager, asked)) == snapshot


def test_json(manager, snapshot, monkeypatch):
    manager.configure({"m": {}, "lost": {"source": "./absent"}})
    monkeypatch.setenv("MODEL_NAME", "org/name")
    monkeypatch.setenv("MAX_MODEL_LEN", "0")
    runs = [("serve", "--check", "--config", manager.config), ("runpod", "--print-config")]
    found = {" ".join(words[:2]): fields(json.loads(command(*words, "--json").stdout)) for words in runs}
    assert "\n".join(f"{name} {field}" for name, paths in found.items() for field in sorted(paths)) == snapshot


def test_commands_json(manager, shell, snapshot):
    """A model's own object is that of GET /api/models."""
    manager.serve({"m": {}}).act("m", "load")
    runs = [("ps",), ("logs", "m", "-n1"), ("chat", "m", "Hi"), ("reload",)]
    found = {words[0]: fields(shell.json(*words)) for words in runs}
    found["ps"] = {field for field in found["ps"] if not field.startswith(".models[].")}
    assert "\n".join(f"{name} {field}" for name, paths in found.items() for field in sorted(paths)) == snapshot
