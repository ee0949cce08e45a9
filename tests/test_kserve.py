"""deploy/kserve.yaml, whose container is run as a plain process, with the arguments and variables that KServe adds."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from manual import ROOT
from registries import contents
from safetensors.torch import load_file
from servers import save_model
from support import assert_same

SPEC = yaml.safe_load((ROOT / "deploy/kserve.yaml").read_text())["spec"]
CONTAINER = SPEC["container"]


def initialize(uri, folder, **variables):
    assert any(uri.startswith(it["prefix"]) for it in SPEC["supportedUriFormats"])
    variables |= {it["name"]: it["value"] for it in CONTAINER["env"]}
    # The image's user may have no home folder.
    variables |= {"PATH": str(Path(sys.executable).parent), "HOME": "/dev/null/home"}
    words = [*CONTAINER["command"], uri, folder]
    return subprocess.run(words, env=os.environ | variables, capture_output=True, text=True, umask=0o022)


def test_the_container_is_valid_in_a_pod():
    spec = {"initContainers": [CONTAINER], "containers": [{"name": "kserve-container"}]}
    kubernetes_validate.validate(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}, "1.35", strict=True
    )
    assert CONTAINER["name"] == "storage-initializer" and "args" not in CONTAINER


@pytest.mark.parametrize("kind", ["s3", "hub", "modelpack", "modelcar"])
def test_the_model_server_finds_the_model_after_a_restart_too(kind, request, tmp_path):
    tensors = save_model(source := tmp_path / "bucket/llama", shards=1)
    (source / "config.json").write_text("{}")
    variables = {}
    if kind == "s3":
        uri, url = "s3://bucket/llama", request.getfixturevalue("files").url
        variables = {"AWS_ENDPOINT_URL": url, "AWS_DEFAULT_REGION": "us-east-1", "S3_USE_HTTPS": "0"}
        variables |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    elif kind == "hub":
        uri = "hf://org/name"
        request.getfixturevalue("hub").commit("org/name", contents(source))
    else:
        registry = request.getfixturevalue("registry")
        uri = (
            registry.modelpack(contents(source)) if kind == "modelpack" else registry.image(contents(source, "models/"))
        )
    (mount := tmp_path / "mnt/models").mkdir(parents=True)
    for _ in range(2):
        done = initialize(uri, mount, **variables)
        assert done.returncode == 0, done.stderr
        assert_same(load_file(mount / "model.safetensors"), tensors)
    # The model server may run as another user.
    assert all((mount / name).stat().st_mode & stat.S_IROTH for name in contents(source))


def test_a_failure_stops_the_pod_with_its_cause(registry, tmp_path):
    done = initialize(f"{registry.repository}:absent", tmp_path)
    assert done.returncode and "error[not_found]" in done.stderr
