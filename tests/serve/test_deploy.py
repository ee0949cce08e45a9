"""The Helm chart, against Kubernetes' own schemas and the real command, and the images' recipes."""

import json
import os
import re
from pathlib import Path

import kubernetes_validate
import pytest
from serve.chart import as_process, helm, render
from serve.managed import finish, toml
from servers import free_port
from support import eventually

FULL = {
    "gpus": 2,
    "resources": {"limits": {"memory": "64Gi"}},
    "secrets": ["keys"],
    "env": {"AWS_REGION": "eu-west-1"},
    "cache": {"hostPath": {"path": "/mnt/nvme"}},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "autoscaling": {"kind": "hpa"},
}


@pytest.mark.parametrize("version", ["1.32", "1.35"])
@pytest.mark.parametrize("values", [{}, FULL, {**FULL, "vllm": {"source": "s3://a/b"}}])
def test_every_object_is_valid(values, version):
    for found in render(**values).values():
        kubernetes_validate.validate(found, version, strict=True)


def test_values_reach_the_pod_as_they_were_written():
    objects = render(**FULL, vllm={"source": "s3://a/b", "args": ["--max-model-len", 1_000_000, 0.5, "$(HOME): x"]})
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["command"][3:9] == [
        *("--load-format=weightlift", "--tensor-parallel-size=2"),
        *("--max-model-len", "1000000", "0.5", "$$(HOME): x"),
    ]
    assert container["resources"] == {"limits": {"memory": "64Gi", "nvidia.com/gpu": "2"}}
    assert pod["volumes"][0] == {"name": "cache", "hostPath": {"path": "/mnt/nvme"}}
    assert "replicas" not in objects["Deployment"]["spec"] and "ConfigMap" not in objects


def test_wrong_values_are_refused():
    assert helm("lint", "--strict").returncode == 0
    for values, text in (({"gpu": 1}, "gpu"), ({"autoscaling": {"kind": "keda"}}, "set autoscaling.prometheus")):
        done = helm("template", "llm", "--kube-version", "1.33.0", **values)
        assert done.returncode and text in done.stderr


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


@pytest.mark.parametrize("image", ["cpu", "vllm"])
def test_an_image_builds_the_wheel_as_a_release_does(image):
    root = Path(__file__).parents[2]
    recipe = (root / f"deploy/{image}.Dockerfile").read_text()
    assert re.search(r"^maturin build .* --out ", (root / "scripts/package").read_text(), re.M)[0] in recipe
    assert re.search(r'rust-version = "(.*)"', (root / "Cargo.toml").read_text()).expand(r"FROM rust:\1-") in recipe
