"""What the Helm chart renders. test_chart_cluster.py gives it to Kubernetes."""

import json
import re
import shutil

import kubernetes_validate
import pytest
import yaml
from serve.chart import CHART, EVERYTHING, MODES, RELEASED, SECRET, helm, pod_of, render, render_all, write_parent

FROM_ZERO = {"kind": "keda-http", "minReplicas": 0}
INGRESS = {"enabled": True, "hosts": [{"host": "llm.example.com"}]}
SELECTOR = {"app.kubernetes.io/name": "weightlift", "app.kubernetes.io/instance": "llm"}

each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def backends(objects):
    return {
        (rule["host"], path["path"]): (service["name"], service["port"]["number"])
        for rule in objects["Ingress"]["spec"]["rules"]
        for path in rule["http"]["paths"]
        for service in [path["backend"]["service"]]
    }


@pytest.mark.parametrize("version", ["1.32", "1.35"])
@each_mode
def test_every_object_is_valid_in_other_versions_than_the_tests_cluster(mode, version):
    for found in render_all(**EVERYTHING | mode | {"autoscaling": {"kind": "hpa"}, "serviceMonitor": {}}):
        kubernetes_validate.validate(found, version, strict=True)


def test_values_reach_the_pod_as_they_were_written():
    objects = render(
        gpus=2,
        resources={"limits": {"memory": "64Gi"}},
        cache={"hostPath": {"path": "/mnt/nvme"}},
        autoscaling={"kind": "hpa"},
        vllm={"source": "s3://a/b", "args": ["--max-model-len", 1_000_000, 0.5, "$(HOME): x", "two\n  lines"]},
    )
    (container,) = pod_of(objects)["containers"]
    assert container["command"][3:10] == [
        *("--load-format=weightlift", "--tensor-parallel-size=2"),
        *("--max-model-len", "1000000", "0.5", "$$(HOME): x", "two\n  lines"),
    ]
    assert container["resources"] == {"limits": {"memory": "64Gi", "nvidia.com/gpu": "2"}}
    assert pod_of(objects)["volumes"][0] == {"name": "cache", "hostPath": {"path": "/mnt/nvme"}}
    assert "replicas" not in objects["Deployment"]["spec"] and "ConfigMap" not in objects


@each_mode
def test_each_value_has_its_effect(mode):
    objects = render(**EVERYTHING | mode)
    template, pod = objects["Deployment"]["spec"]["template"]["metadata"], pod_of(objects)
    main, logs = pod["containers"]
    assert template["labels"] == SELECTOR | {"team": "ml", "azure.workload.identity/use": "true"}
    assert template["annotations"] == {"owner": "ml@example.com", "example.com/budget": "1000000"}
    assert objects.pop("Secret")["metadata"]["name"] == "llm-extra"
    assert {found["metadata"]["labels"]["team"] for found in objects.values()} == {"ml"}
    for kind, name in {
        "Deployment": "reloader.stakater.com/auto",
        "Service": "example.com/internal",
        "ServiceAccount": "azure.workload.identity/client-id",
        "Ingress": "cert-manager.io/cluster-issuer",
    }.items():
        assert set(objects[kind]["metadata"]["annotations"]) == {"owner", name}

    assert {"name": "HF_TOKEN", "valueFrom": SECRET} in main["env"]
    assert {"name": "WEIGHTLIFT_CONCURRENCY", "value": "32"} in main["env"]
    assert [it["value"] for it in main["env"] if it["name"] == "HOME"] == ["/scratch"]
    assert main["envFrom"] == [{"secretRef": {"name": "keys"}}, {"configMapRef": {"name": "proxy"}}]
    assert pod["serviceAccountName"] == objects["ServiceAccount"]["metadata"]["name"] == "reader"
    assert (pod["volumes"][-1]["name"], main["volumeMounts"][-1]["mountPath"]) == ("scratch", "/scratch")
    assert main["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/mig-3g.40gb": "2"}
    assert (main["imagePullPolicy"], pod["imagePullSecrets"]) == ("Always", [{"name": "registry"}])
    assert (pod["runtimeClassName"], pod["priorityClassName"]) == ("nvidia", "serving")
    assert pod["dnsConfig"] == EVERYTHING["extraPodSpec"]["dnsConfig"]
    (spread,) = pod["topologySpreadConstraints"]
    assert (spread["labelSelector"], spread["matchLabelKeys"]) == ({"matchLabels": SELECTOR}, ["pod-template-hash"])

    assert (pod["securityContext"]["runAsUser"], pod["securityContext"]["runAsGroup"]) == (2000, 10001)
    assert "fsGroup" not in pod["securityContext"] and main["securityContext"]["readOnlyRootFilesystem"] is False
    assert pod["initContainers"][0]["securityContext"] == logs["securityContext"] == main["securityContext"]
    assert (main["startupProbe"]["failureThreshold"], main["startupProbe"]["periodSeconds"]) == (3600, 1)

    assert objects["Service"]["spec"]["sessionAffinity"] == "ClientIP"
    assert backends(objects) == {("llm.example.com", "/v1"): ("llm", 8080), ("ops.example.com", "/"): ("llm", 8080)}
    assert objects["Ingress"]["spec"]["ingressClassName"] == "traefik"
    assert objects["Ingress"]["spec"]["tls"] == EVERYTHING["ingress"]["tls"]
    monitor = objects["ServiceMonitor"]
    (endpoint,) = monitor["spec"]["endpoints"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus" and endpoint["interval"] == "10s"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= objects["Service"]["metadata"]["labels"].items()
    assert endpoint["port"] == objects["Service"]["spec"]["ports"][0]["name"]


@each_mode
def test_the_shared_cache_is_a_bucket_or_a_volume_and_is_off_unless_named(mode):
    def location(pod):
        return {it["name"]: it["value"] for it in pod["containers"][0]["env"]}.get("WEIGHTLIFT_SHARED_CACHE")

    assert location(pod_of(render(**mode))) is None
    assert location(pod_of(render(**mode, sharedCache={"url": "s3://bucket/shared"}))) == "s3://bucket/shared"
    pod = pod_of(render(**mode, sharedCache=EVERYTHING["sharedCache"]))
    (mount,) = (it for it in pod["containers"][0]["volumeMounts"] if it["mountPath"] == location(pod))
    assert {"name": mount["name"], **EVERYTHING["sharedCache"]["volume"]} in pod["volumes"]


def test_what_exists_already_is_used_and_not_made():
    objects = render(serviceAccount={"create": False, "name": "mine"}, existingConfigMap="models")
    assert set(objects) == {"Deployment", "Service"} and pod_of(objects)["serviceAccountName"] == "mine"
    assert pod_of(objects)["volumes"][-1]["configMap"] == {"name": "models"}
    assert pod_of(render(serviceAccount={"create": False}))["serviceAccountName"] == "default"


def test_a_users_own_selector_and_security_context_are_left_alone():
    spread = EVERYTHING["topologySpreadConstraints"][0] | {"labelSelector": {"matchLabels": {"team": "ml"}}}
    chown = {"name": "chown", "image": "busybox", "securityContext": {"runAsUser": 0, "runAsNonRoot": False}}
    pod = pod_of(render(topologySpreadConstraints=[spread], initContainers=[chown]))
    assert (pod["topologySpreadConstraints"], pod["initContainers"]) == ([spread], [chown])


@pytest.mark.parametrize(
    "values, name",
    [
        ({}, "llm"),
        ({"nameOverride": "chat"}, "llm-chat"),
        ({"nameOverride": "llm"}, "llm"),
        ({"nameOverride": "chat", "fullnameOverride": "api", "namespaceOverride": "other"}, "api"),
    ],
)
def test_all_objects_and_their_references_follow_the_name(values, name):
    enabled = {"ingress": INGRESS, "serviceMonitor": {"enabled": True}, "podDisruptionBudget": {"enabled": True}}
    objects = render(**values, **enabled, autoscaling={"kind": "keda", "prometheus": "http://prometheus"})
    namespace, scaled = values.get("namespaceOverride", "team"), objects["ScaledObject"]["spec"]
    assert {(it["metadata"]["name"], it["metadata"]["namespace"]) for it in objects.values()} == {(name, namespace)}
    assert pod_of(objects)["serviceAccountName"] == pod_of(objects)["volumes"][-1]["configMap"]["name"] == name
    assert scaled["scaleTargetRef"]["name"] == backends(objects)["llm.example.com", "/v1"][0] == name
    assert f'namespace="{namespace}", pod=~"{name}-' in scaled["triggers"][0]["metadata"]["query"]
    assert objects["ServiceMonitor"]["spec"]["namespaceSelector"] == {"matchNames": [namespace]}


@pytest.mark.parametrize("length", [3, 46, 47, 53, 63])
def test_keda_finds_the_pods_of_a_long_name(length):
    name = "m" * length
    scaled = render(fullnameOverride=name, autoscaling={"kind": "keda", "prometheus": "http://p"})["ScaledObject"][
        "spec"
    ]
    pods = scaled["triggers"][0]["metadata"]["query"].split('"')[-2]
    assert re.fullmatch(pods, f"{name}-5d8f7c6b9d-"[:58] + "x7k2p")
    assert len(scaled.get("advanced", {}).get("horizontalPodAutoscalerConfig", {}).get("name", f"keda-hpa-{name}")) < 64


def test_a_subchart_can_be_switched_off_and_takes_global_pull_secrets(tmp_path):
    values = {"chat": {"enabled": True, "podSecurityContext": {"runAsUser": None}}, "embed": {"enabled": False}}
    values["global"] = {"imagePullSecrets": ["registry"], "other": 1}
    found = render_all(chart=write_parent(tmp_path, "chat", "embed"), **values)
    assert {it["metadata"]["name"] for it in found} == {"llm", "llm-chat"}
    pod = pod_of({it["kind"]: it for it in found})
    assert pod["imagePullSecrets"] == [{"name": "registry"}] and "runAsUser" not in pod["securityContext"]


@each_mode
def test_from_zero_every_way_in_leads_through_the_interceptor(mode):
    ingress = {"enabled": True, "hosts": EVERYTHING["ingress"]["hosts"]}
    objects = render(**mode, ingress=ingress, autoscaling=FROM_ZERO | {"http": {"hosts": ["gateway.example.com"]}})
    assert set(backends(objects).values()) == {(objects["ExternalName"]["metadata"]["name"], 8080)}
    assert (
        objects["ExternalName"]["spec"]["externalName"] == "keda-add-ons-http-interceptor-proxy.keda.svc.cluster.local"
    )
    inside = ["llm-proxy.team", "llm-proxy.team.svc", "llm-proxy.team.svc.cluster.local"]
    assert objects["InterceptorRoute"]["spec"] == {
        "target": {"service": "llm", "port": 80},
        "scalingMetric": {"concurrency": {"targetValue": 16}},
        "timeouts": {"readiness": "30m", "responseHeader": "30m"},
        "rules": [
            {"hosts": [*inside, "gateway.example.com"]},
            {"hosts": ["llm.example.com"], "paths": [{"value": "/v1"}]},
            {"hosts": ["ops.example.com"], "paths": [{"value": "/"}]},
        ],
    }
    scaled = objects["ScaledObject"]["spec"]
    assert (scaled["minReplicaCount"], scaled["cooldownPeriod"]) == (0, 300)
    scaler = {"scalerAddress": "keda-add-ons-http-external-scaler.keda:9090", "interceptorRoute": "llm"}
    assert scaled["triggers"] == [{"type": "external-push", "metadata": scaler}]
    # The scaler has no metric to give until the route exists, and Helm creates objects in this order.
    assert list(objects).index("InterceptorRoute") < list(objects).index("ScaledObject")


def test_a_direct_ingress_is_beside_the_interceptor():
    objects = render(ingress=INGRESS, autoscaling=FROM_ZERO | {"http": {"directIngress": True, "namespace": "scaling"}})
    metadata = objects["Ingress"]["metadata"]
    assert (metadata["name"], metadata["namespace"]) == ("llm.team", "scaling")
    assert backends(objects) == {("llm.example.com", "/v1"): ("keda-add-ons-http-interceptor-proxy", 8080)}


@pytest.mark.parametrize(
    "values, args, delay, timeouts",
    [
        ({}, [], 5, ["--shutdown-timeout=25"]),
        ({"terminationGracePeriodSeconds": 600, "shutdownDelaySeconds": 30}, [], 30, ["--shutdown-timeout=560"]),
        ({"terminationGracePeriodSeconds": 10}, [], 5, ["--shutdown-timeout=1"]),
        ({"shutdownDelaySeconds": 0}, ["--shutdown-timeout", 7], None, ["--shutdown-timeout"]),
    ],
)
def test_plain_vllm_drains_within_the_grace_period(values, args, delay, timeouts):
    (container,) = pod_of(render(**values, vllm={"source": "s3://a/b", "args": args}))["containers"]
    assert [word for word in container["command"] if "shutdown" in word] == timeouts
    assert container.get("lifecycle") == (delay and {"preStop": {"sleep": {"seconds": delay}}})


@pytest.mark.parametrize("given", [{"minAvailable": 0}, {"minAvailable": "50%"}, {"maxUnavailable": 0}, {}])
def test_a_disruption_budget_has_one_bound(given):
    budget = render(podDisruptionBudget={"enabled": True, **given})["PodDisruptionBudget"]["spec"]
    assert {key: value for key, value in budget.items() if key.startswith("m")} == (given or {"maxUnavailable": 1})


@each_mode
def test_the_released_charts_values_get_todays_defaults(mode, tmp_path):
    """That is what `helm upgrade --reuse-values` renders with."""
    shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(RELEASED / "values.yaml", tmp_path / "chart")
    enabled = {"ingress": INGRESS, "serviceMonitor": {"enabled": True}, "podDisruptionBudget": {"enabled": True}}
    for values in (mode, mode | enabled | {"autoscaling": FROM_ZERO}):
        assert render_all(chart=tmp_path / "chart", **values) == render_all(**values)


def test_the_schema_and_the_defaults_have_the_same_values():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(schema["properties"]) - set(yaml.safe_load((CHART / "values.yaml").read_text())) == {"global", "enabled"}
    assert helm("lint", "--strict").returncode == 0


@pytest.mark.parametrize(
    "values, text",
    [
        ({"gpu": 1}, "gpu"),
        ({"ingress": {"enable": True}}, "enable"),
        ({"env": {"HF_TOKEN": SECRET}}, "valueFrom"),
        ({"fullnameOverride": "Chat API"}, "fullnameOverride"),
        ({"autoscaling": {"http": {"timeouts": {"readiness": "1 day"}}}}, "readiness"),
        ({"autoscaling": {"kind": "keda"}}, "set autoscaling.prometheus"),
        ({"autoscaling": {"kind": "hpa", "minReplicas": 0}}, "set autoscaling.kind to keda-http"),
        ({"autoscaling": {"kind": "hpa", "minReplicas": 5}}, "above autoscaling.maxReplicas"),
        ({"autoscaling": FROM_ZERO, "service": {"type": "LoadBalancer"}}, "set service.type to ClusterIP"),
        ({"autoscaling": FROM_ZERO, "ingress": {"enabled": True, "hosts": [{}]}}, "give each of ingress.hosts"),
        ({"ingress": {"enabled": True}}, "set ingress.hosts"),
        ({"podLabels": {"app.kubernetes.io/name": "other"}}, "take it out of podLabels"),
        ({"serviceAccount": {"create": False}, "serviceAccountAnnotations": {"a": "b"}}, "annotate yours"),
        ({"podDisruptionBudget": {"enabled": True, "minAvailable": 1, "maxUnavailable": 0}}, "set only one of"),
        ({"sharedCache": {"url": "/not/mounted"}}, "sharedCache"),
        ({"sharedCache": {"url": "s3://a/b", **EVERYTHING["sharedCache"]}}, "set only one of sharedCache"),
        ({"shutdownDelaySeconds": 60}, "set terminationGracePeriodSeconds to 95"),
    ],
)
def test_wrong_values_are_refused(values, text):
    done = helm("template", "llm", "--kube-version", "1.33.0", **values)
    assert done.returncode and text in done.stderr
