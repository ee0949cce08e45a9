"""The Helm chart, installed and upgraded on a real control plane."""

import shutil

import manual
import pytest
import yaml
from serve.chart import EVERYTHING, MODES, RELEASED, write_parent
from serve.cluster import Cluster, condition, is_serving
from serve.crds import definitions
from support import eventually

each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    with cluster.exits:
        cluster.start()
        for definition in definitions():
            cluster.define(definition)
        runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        cluster.ask("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
        priority = {"metadata": {"name": "serving"}, "value": 1000, "preemptionPolicy": "Never"}
        cluster.ask("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority)
        cluster.ask("POST", "/api/v1/namespaces", {"metadata": {"name": "keda"}})
        yield cluster
    shutil.rmtree(cluster.folder)


@pytest.fixture
def team(cluster):
    """A namespace that enforces the Pod Security level `restricted`."""
    return cluster.namespace()


@each_mode
def test_every_value_installs_and_each_autoscaler_can_follow_another(team, mode):
    assert f"http://llm.{team.name}:8080/v1" in team.helm("install", **EVERYTHING | mode)
    (pod,) = eventually(team.pods)
    assert (pod["spec"]["priority"], pod["metadata"]["labels"]["azure.workload.identity/use"]) == (1000, "true")
    behavior = {"scaleDown": {"stabilizationWindowSeconds": 600}}
    for scaling in (
        {"kind": "hpa"},
        {"kind": "keda", "prometheus": "http://prometheus"},
        {"kind": "keda-http", "minReplicas": 0},
        {"kind": "keda-http", "http": {"directIngress": True}},
    ):
        notes = team.helm("upgrade", **EVERYTHING | mode, autoscaling=scaling | {"behavior": behavior})
    assert f"http://llm-proxy.{team.name}:8080/v1" in notes
    assert [it["metadata"]["uid"] for it in team.pods()] == [pod["metadata"]["uid"]]


@manual.each("values")
def test_the_manuals_values_install(team, example):
    team.helm("install", **yaml.safe_load(example.text))


@pytest.mark.parametrize(
    "mode, install, upgrade",
    [("manager", [], []), ("vllm", ["--server-side=false"], []), ("manager", [], ["--reuse-values"])],
    ids=["applied by the server", "as Helm 3 does", "reusing values"],
)
def test_an_upgrade_from_the_released_chart_keeps_its_objects_and_a_ready_pod(cluster, mode, install, upgrade):
    team = cluster.namespace("privileged")
    values = {
        **MODES[mode],
        **team.add_node(gpus=4),
        "imagePullSecrets": [{"name": "registry"}],
        "gpus": 2,
        "resources": {"limits": {"memory": "64Gi"}},
        "service": {"type": "NodePort", "port": 8080},
        "jsonLogs": True,
        "secrets": ["keys"],
        "env": {"AWS_REGION": "eu-west-1"},
        "serviceAccountAnnotations": {"eks.amazonaws.com/role-arn": "role"},
        "cache": {"hostPath": {"path": "/mnt/nvme/weightlift"}},
        "sharedMemory": "1Gi",
    }

    def lasting():
        objects = [team.get(f"{kind}/llm") for kind in ("deployments", "services", "serviceaccounts")]
        (pod,) = team.pods()
        (container,) = pod["spec"]["containers"]
        return (
            [it["metadata"]["uid"] for it in objects],
            (objects[1]["spec"], objects[2]["metadata"]["annotations"], pod["spec"]["securityContext"]),
            (pod["spec"]["volumes"], pod["spec"]["imagePullSecrets"], pod["metadata"]["annotations"]),
            [container[field] for field in ("resources", "envFrom", "securityContext", "volumeMounts", "lifecycle")],
        )

    team.helm("install", *install, chart=RELEASED, **values)
    team.finish_rollout()
    before, pods = lasting(), team.get("pods")
    team.helm("upgrade", *upgrade, image="weightlift:new", **({} if upgrade else values))
    team.finish_rollout()
    assert team.fewest_serving(pods) == 1 and lasting() == before
    assert team.pods()[0]["spec"]["containers"][0]["image"] == "weightlift:new"


def test_with_no_spare_gpu_a_single_pod_serves_on_until_recreate_is_asked_for(team):
    values = team.add_node(gpus=1)
    team.helm("install", **values)
    team.finish_rollout()
    before = team.get("pods")
    team.helm("upgrade", **values, image="weightlift:new")
    eventually(
        lambda: any("nvidia.com/gpu" in condition(pod, "PodScheduled").get("message", "") for pod in team.pods())
    )
    eventually(lambda: team.get("deployments/llm")["status"].get("updatedReplicas"))
    assert team.fewest_serving(before) == 1

    team.helm("upgrade", **values, image="weightlift:newer", strategy={"type": "Recreate"})
    team.finish_rollout()
    assert team.fewest_serving(before) == 0


def test_two_pods_are_upgraded_with_no_spare_gpu_and_evicted_one_at_a_time(team):
    values = team.add_node(gpus=2) | {"replicas": 2, "podDisruptionBudget": {"enabled": True}}
    team.helm("install", **values)
    team.finish_rollout()
    before = team.get("pods")
    team.helm("upgrade", **values, image="weightlift:new")
    team.finish_rollout()
    assert team.fewest_serving(before) == 1

    def evict(pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        return team.cluster.ask("POST", team.path(f"pods/{name}/eviction"), eviction, allow=[429])["code"]

    first, second = team.pods()
    eventually(lambda: evict(first) == 201)
    assert evict(second) == 429 and sum(map(is_serving, team.pods())) == 1


def test_an_upgrade_leaves_the_number_of_pods_to_the_autoscaler(team):
    scaling = {"kind": "keda-http", "minReplicas": 0}
    team.helm("install", autoscaling=scaling)
    target = team.get("scaledobjects/llm")["spec"]["scaleTargetRef"]["name"]
    team.cluster.ask("PATCH", team.path(f"deployments/{target}/scale"), {"spec": {"replicas": 0}})
    team.helm("upgrade", autoscaling=scaling, image="weightlift:new")
    assert team.get("deployments/llm")["spec"]["replicas"] == 0


def test_two_aliases_of_a_subchart_have_their_own_pods(team, tmp_path):
    team.helm("install", chart=write_parent(tmp_path, "chat", "embed"), embed=MODES["vllm"])
    eventually(lambda: len(team.pods()) == 2)
    for name, command in {"llm-chat": "weightlift", "llm-embed": "vllm"}.items():
        selector = team.get(f"services/{name}")["spec"]["selector"]
        (pod,) = (pod for pod in team.pods() if selector.items() <= pod["metadata"]["labels"].items())
        assert pod["spec"]["containers"][0]["command"][0] == command
