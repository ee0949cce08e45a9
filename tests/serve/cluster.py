"""A real Kubernetes control plane on loopback: etcd, the API server, the controllers and the scheduler.

There is no kubelet, so no container runs. `Namespace` writes what a kubelet would report.
"""

import contextlib
import http.client
import itertools
import json
import secrets
import ssl
import subprocess

import trustme
from serve.chart import helm
from servers import free_port, program
from support import eventually

GROUPS = {
    "deployments": "/apis/apps/v1",
    "poddisruptionbudgets": "/apis/policy/v1",
    "scaledobjects": "/apis/keda.sh/v1alpha1",
}


class Cluster:
    def __init__(self, folder):
        self.folder, self.kubeconfig, self.exits = folder, folder / "kubeconfig", contextlib.ExitStack()
        self._port, self._token, self._processes, self._numbers = (
            free_port(),
            secrets.token_hex(),
            {},
            itertools.count(),
        )

    def start(self):
        authority, pem, tokens = trustme.CA(), self.folder / "server.pem", self.folder / "tokens.csv"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.cert_pem.write_to_path(self.folder / "ca.pem")
        self._tls = ssl.create_default_context(cafile=self.folder / "ca.pem")
        tokens.write_text(f"{self._token},tests,tests,system:masters\n")
        server = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": str(self.folder / "ca.pem")}
        config = {
            "clusters": [{"name": "tests", "cluster": server}],
            "users": [{"name": "tests", "user": {"token": self._token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._run(
            "etcd",
            *(f"--data-dir={self.folder}/etcd-data", "--unsafe-no-fsync", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        )
        self._run(
            "kube-apiserver",
            *(f"--etcd-servers={etcd}", f"--secure-port={self._port}", "--bind-address=127.0.0.1"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={pem}", f"--tls-private-key-file={pem}", f"--token-auth-file={tokens}"),
            *(f"--service-account-key-file={pem}", f"--service-account-signing-key-file={pem}"),
            *("--service-account-issuer=https://127.0.0.1", "--authorization-mode=RBAC"),
            "--service-cluster-ip-range=10.0.0.0/16",
            # Only a kubelet's reports would take that taint off a new node.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        eventually(self._is_ready, 200)
        client = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self._run("kube-controller-manager", *client, "--controllers=deployment,replicaset,disruption,serviceaccount")
        self._run("kube-scheduler", *client)

    def _run(self, name, *flags):
        path = program(name, "conda-forge's " + ("etcd" if name == "etcd" else "kubernetes-server"))
        log = self.exits.enter_context((self.folder / f"{name}.log").open("w"))
        process = subprocess.Popen([path, *flags], env={"HOME": str(self.folder)}, stdout=log, stderr=log)
        self._processes[name] = self.exits.enter_context(process)
        self.exits.callback(process.kill)

    def _is_ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()
        with contextlib.suppress(OSError), self.open("GET", "/readyz") as reply:
            return reply.status == 200

    @contextlib.contextmanager
    def open(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        connection = http.client.HTTPSConnection("127.0.0.1", self._port, context=self._tls, timeout=60)
        with contextlib.closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            yield connection.getresponse()

    def ask(self, method, path, body=None, allow=()):
        with self.open(method, path, body) as reply:
            answer = json.load(reply)
        assert reply.status < 300 or reply.status in allow, answer
        return answer

    def define(self, definition):
        """Adds a CustomResourceDefinition, and waits until clients can discover its kind."""
        self.ask("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        spec = definition["spec"]

        def is_served():
            with self.open("GET", f"/apis/{spec['group']}/{spec['versions'][0]['name']}") as reply:
                return f'"{spec["names"]["plural"]}"'.encode() in reply.read()

        eventually(is_served)

    def namespace(self, level="restricted"):
        name = f"team{next(self._numbers)}"
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        self.ask("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        return Namespace(self, name)


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def path(self, what):
        return f"{GROUPS.get(what.partition('/')[0], '/api/v1')}/namespaces/{self.name}/{what}"

    def get(self, what):
        return self.cluster.ask("GET", self.path(what))

    def pods(self):
        return self.get("pods")["items"]

    def helm(self, verb, *flags, **values):
        """Installs or upgrades the release `llm`. A warning, as of Pod Security or an unknown field, is a failure."""
        done = helm(verb, "llm", "--namespace", self.name, "--kubeconfig", self.cluster.kubeconfig, *flags, **values)
        assert done.returncode == 0 and "warn" not in done.stderr.lower(), done.stderr
        return done.stdout

    def add_node(self, gpus):
        """Adds a node that only this namespace uses, and returns the values that send pods there."""
        node = {
            "metadata": {"name": self.name, "labels": {"pool": self.name}},
            "spec": {"taints": [{"key": self.name, "effect": "NoSchedule"}]},
            "status": {"capacity": {"cpu": "64", "memory": "1Ti", "pods": "100", "nvidia.com/gpu": str(gpus)}},
        }
        self.cluster.ask("POST", "/api/v1/nodes", node)
        return {"nodeSelector": {"pool": self.name}, "tolerations": [{"key": self.name, "operator": "Exists"}]}

    def run_pods(self):
        """Reports each pod that has a node as ready, or as gone if it is to stop."""
        for pod in self.pods():
            path = self.path(f"pods/{pod['metadata']['name']}")
            if "deletionTimestamp" in pod["metadata"]:
                self.cluster.ask("DELETE", f"{path}?gracePeriodSeconds=0", allow=[404])
            elif "nodeName" in pod["spec"] and not is_serving(pod):
                status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
                self.cluster.ask("PATCH", f"{path}/status", {"status": status}, allow=[404])

    def finish_rollout(self):
        def has(*counts):
            found = self.get("deployments/llm")
            status = found["status"]
            is_current = status.get("observedGeneration") == found["metadata"]["generation"]
            return is_current and all(status.get(count, 0) == found["spec"]["replicas"] for count in counts)

        def is_finished():
            self.run_pods()
            return has("replicas", "updatedReplicas", "readyReplicas") and all(map(is_serving, self.pods()))

        def has_stopped_what_it_may():
            found = self.get("deployments/llm")
            return found["status"].get("updatedReplicas") or not all(map(is_serving, self.pods()))

        # Real pods are slow to start, so the controller acts before the first new one is ready.
        eventually(lambda: has() and has_stopped_what_it_may())
        eventually(is_finished)

    def fewest_serving(self, before):
        """The fewest pods that served at any moment since `before`, an earlier answer to `get("pods")`."""
        pods = {pod["metadata"]["name"]: pod for pod in before["items"]}
        now = {pod["metadata"]["name"]: pod for pod in self.pods()}
        counts = [sum(map(is_serving, pods.values()))]
        since = before["metadata"]["resourceVersion"]
        with self.cluster.open("GET", self.path(f"pods?watch=1&resourceVersion={since}")) as events:
            while _versions(pods) != _versions(now):
                event = json.loads(events.readline())
                name = event["object"]["metadata"]["name"]
                pods[name] = event["object"]
                if event["type"] == "DELETED":
                    del pods[name]
                counts.append(sum(map(is_serving, pods.values())))
        return min(counts)


def _versions(pods):
    return {name: pod["metadata"]["resourceVersion"] for name, pod in pods.items()}


def condition(pod, kind):
    return next((it for it in pod["status"].get("conditions", []) if it["type"] == kind), {})


def is_serving(pod):
    return condition(pod, "Ready").get("status") == "True" and "deletionTimestamp" not in pod["metadata"]
