"""Renders the Helm chart, and runs its pod as a plain process."""

import json
import shutil
import subprocess
from pathlib import Path

import yaml
from servers import program

CHART = Path(__file__).parents[2] / "deploy/chart"
RELEASED = Path(__file__).parent / "released_chart"
"""The chart as it was first released, from which an upgrade must work. Its files never change."""


def helm(*words, chart=CHART, **values):
    words = [program("helm", "conda-forge's kubernetes-helm"), *words, chart, "--values", "-"]
    return subprocess.run(words, input=json.dumps(values), capture_output=True, text=True)


def render_all(release="llm", **values):
    done = helm("template", release, "--namespace", "team", "--kube-version", "1.33.0", **values)
    assert done.returncode == 0, done.stderr
    return [found for found in yaml.safe_load_all(done.stdout) if found]


def render(**values):
    """The objects, by kind. The Service that stands for KEDA's interceptor is under `ExternalName`."""
    return {
        "ExternalName" if "externalName" in found.get("spec", {}) else found["kind"]: found
        for found in render_all(**values)
    }


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def write_parent(folder, *aliases):
    """A chart that has ours once for each alias, and a Service of its own with the release's name."""
    shutil.copytree(CHART, folder / "charts/weightlift")
    uses = [{"name": "weightlift", "version": "*", "alias": name, "condition": f"{name}.enabled"} for name in aliases]
    description = {"apiVersion": "v2", "name": "app", "version": "1.0.0", "dependencies": uses}
    (folder / "Chart.yaml").write_text(json.dumps(description))
    (folder / "templates").mkdir()
    (folder / "templates/service.yaml").write_text(
        "apiVersion: v1\nkind: Service\nmetadata: {name: {{ .Release.Name }}}\nspec: {ports: [{port: 80}]}\n"
    )
    return folder


def as_process(objects, root):
    """The container, its command and its variables, with each of its volumes a folder in `root`."""
    (container,) = pod_of(objects)["containers"]
    mounts = {mount["mountPath"]: root / mount["name"] for mount in container["volumeMounts"]}
    for folder in mounts.values():
        folder.mkdir()
    for name, text in objects.get("ConfigMap", {}).get("data", {}).items():
        (root / "config" / name).write_text(text)

    def moved(text):
        flag, equals, value = text.rpartition("=")
        at = next((at for at in mounts if value.startswith(at + "/") and not value.startswith(str(root))), None)
        return (flag + equals + (str(mounts[at]) + value[len(at) :] if at else value)).replace("$$", "$")

    return (
        container,
        list(map(moved, container["command"])),
        {it["name"]: moved(it["value"]) for it in container["env"]},
    )


MODES = {"manager": {}, "vllm": {"vllm": {"source": "s3://models/llama"}}}

SECRET = {"secretKeyRef": {"name": "hub", "key": "token"}}
EVERYTHING = {
    "imagePullPolicy": "Always",
    "imagePullSecrets": [{"name": "registry"}],
    "commonLabels": {"team": "ml"},
    "commonAnnotations": {"owner": "ml@example.com"},
    "deploymentAnnotations": {"reloader.stakater.com/auto": True},
    "podLabels": {"azure.workload.identity/use": True},
    "podAnnotations": {"example.com/budget": 1_000_000},
    "secrets": ["keys"],
    "env": {"HF_TOKEN": {"valueFrom": SECRET}, "WEIGHTLIFT_CONCURRENCY": 32, "HOME": "/scratch"},
    "extraEnvFrom": [{"configMapRef": {"name": "proxy"}}],
    "serviceAccount": {"name": "reader", "annotations": {"azure.workload.identity/client-id": "id"}},
    "cache": {"persistentVolumeClaim": {"claimName": "nvme"}},
    "sharedCache": {"volume": {"persistentVolumeClaim": {"claimName": "shared"}}},
    "extraVolumes": [{"name": "scratch", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    "gpus": 2,
    "gpuResource": "nvidia.com/mig-3g.40gb",
    "resources": {"limits": {"memory": "64Gi"}},
    "topologySpreadConstraints": [
        {"maxSkew": 1, "topologyKey": "topology.kubernetes.io/zone", "whenUnsatisfiable": "ScheduleAnyway"}
    ],
    "runtimeClassName": "nvidia",
    "priorityClassName": "serving",
    "initContainers": [{"name": "prepare", "image": "busybox"}],
    "extraContainers": [{"name": "logs", "image": "busybox"}],
    "extraPodSpec": {"dnsConfig": {"options": [{"name": "ndots", "value": "2"}]}},
    "podSecurityContext": {"runAsUser": 2000, "fsGroup": None},
    "securityContext": {"readOnlyRootFilesystem": False},
    "startupProbe": {"failureThreshold": 3600},
    "podDisruptionBudget": {"enabled": True},
    "service": {"port": 8080, "annotations": {"example.com/internal": True}, "sessionAffinity": "ClientIP"},
    "ingress": {
        "enabled": True,
        "className": "traefik",
        "annotations": {"cert-manager.io/cluster-issuer": "acme"},
        "hosts": [{"host": "llm.example.com"}, {"host": "ops.example.com", "paths": [{"path": "/"}]}],
        "tls": [{"secretName": "tls", "hosts": ["llm.example.com"]}],
    },
    "serviceMonitor": {
        "enabled": True,
        "labels": {"release": "prometheus"},
        "interval": "10s",
        "metricRelabelings": [{"action": "labeldrop", "regex": "engine"}],
    },
    "extraObjects": [{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "{{ .Release.Name }}-extra"}}],
}
"""One use of nearly each value."""
