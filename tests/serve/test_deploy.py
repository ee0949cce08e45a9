"""The chart's pod as a real process, and the images' recipes."""

import json
import os
import re
from pathlib import Path

import pytest
from serve.chart import as_process, render
from serve.managed import finish, toml
from servers import free_port
from support import eventually


def test_the_rendered_command_and_config_serve_pass_their_probes_and_drain(manager):
    config = f"""
        engines."llama.cpp".path = {toml(manager.llama)}
        models.chat = {toml({"source": manager.gguf, "preload": True})}
    """
    scaling = {"kind": "keda", "prometheus": "http://prometheus"}
    objects = render(config=config, host="127.0.0.1", port=free_port(), gpus=0, jsonLogs=True, autoscaling=scaling)
    container, (program, *words), variables = as_process(objects, manager.folder)
    alive, ready = (container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("liveness", "readiness"))
    with manager.holding("start"):
        assert program == "weightlift" and manager.launch(*words, env=os.environ | variables)
        assert manager.port == container["ports"][0]["containerPort"]
        assert (manager.get(alive).status, manager.get(ready).status) == (200, 503)
    eventually(lambda: manager.get(ready).status == 200)

    metric = objects["ScaledObject"]["spec"]["triggers"][0]["metadata"]["query"].split('"')[1]
    with manager.holding("reply"):
        connection = manager.begin_chat("chat")
        eventually(lambda: f"\n{metric} 1\n" in manager.get("/metrics").text)
        manager.process.terminate()
        eventually(lambda: manager.get(ready).status == 503)
    assert finish(connection).status == 200 and manager.process.wait(30) == 0
    assert all("level" in json.loads(line) for line in manager.log.splitlines())


def test_probes_and_the_service_monitor_need_no_key_and_the_ingress_leads_only_to_what_does(manager):
    config = f"""
        engines."llama.cpp".path = {toml(manager.llama)}
        models.chat.source = {toml(manager.gguf)}
    """
    values = {"serviceMonitor": {"enabled": True}, "ingress": {"enabled": True, "hosts": [{"host": "llm.example.com"}]}}
    keys = {"WEIGHTLIFT_API_KEY": "for-clients", "WEIGHTLIFT_ADMIN_KEY": "for-operators"}
    objects = render(config=config, host="127.0.0.1", port=free_port(), env=keys, **values)
    container, (_, *words), variables = as_process(objects, manager.folder)
    manager.launch(*words, env=os.environ | variables)
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert manager.get(container[probe]["httpGet"]["path"]).status == 200
    assert "weightlift_model_state" in manager.get(objects["ServiceMonitor"]["spec"]["endpoints"][0]["path"]).text
    (route,) = objects["Ingress"]["spec"]["rules"][0]["http"]["paths"]
    assert manager.get(route["path"] + "/models").status == 401


@pytest.mark.parametrize("image", ["cpu", "vllm"])
def test_an_image_builds_the_wheel_as_a_release_does(image):
    root = Path(__file__).parents[2]
    recipe = (root / f"deploy/{image}.Dockerfile").read_text()
    assert re.search(r"^maturin build .* --out ", (root / "scripts/package").read_text(), re.M)[0] in recipe
    assert re.search(r'rust-version = "(.*)"', (root / "Cargo.toml").read_text()).expand(r"FROM rust:\1-") in recipe
