"""A real Kubernetes control plane on loopback: etcd, API server, controller manager and scheduler.

Validation, RBAC, dry runs, rollouts, quotas, evictions and scheduling are the real thing. There are no
nodes until a test creates some (`nodes.gpu_node`), and no pod runs unless `kubelet.Kubelet` says so.

    control_plane.create(manifests.deployment(namespace, "web", requests={"cpu": "2"}))
    recommend("-n", namespace, "--kubeconfig", control_plane.kubeconfig)

    tenant = control_plane.service_account(namespace, [rule("get list", "pods deployments.apps")])
    recommend("-n", namespace, "--kubeconfig", tenant.kubeconfig)

`api_client.ApiClient` has create, get, find, list, patch, patch_status, delete and install_crds.
"""

import base64
import contextlib
import json
import secrets
import tempfile
from pathlib import Path

from tests.servers import binaries, certificates, processes
from tests.servers.api_client import ApiClient

CONTROLLERS = (
    "deployment,replicaset,statefulset,daemonset,job,cronjob,"
    "garbagecollector,namespace,disruption,resourcequota,clusterrole-aggregation,resourceclaim-controller"
)
# Collecting garbage less often saves the API server a seventh of its CPU, for 130 MB more memory.
_GO_SETTINGS = {"GOGC": "400"}
_RBAC = "rbac.authorization.k8s.io"


def rule(verbs, resources):
    """RBAC rules in kubectl's spelling: `rule("get list", "pods pods/resize deployments.apps *.ray.io")`."""
    parts = [resource.partition(".") for resource in resources.split()]
    return [{"apiGroups": [group], "resources": [name], "verbs": verbs.split()} for name, _, group in parts]


class Account(ApiClient):
    """An identity, in each form that the product takes: `kubeconfig`, or `url`, `token` and `ca_base64`."""

    def __init__(self, url, token, ca_file, kubeconfig, namespace=None):
        super().__init__(url, token, ca_file)
        self.ca_base64 = base64.b64encode(ca_file.read_bytes()).decode()
        self.kubeconfig = kubeconfig
        cluster = {"server": url, "certificate-authority-data": self.ca_base64}
        context = {"cluster": "test", "user": "test"} | ({"namespace": namespace} if namespace else {})
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        kubeconfig.write_text(json.dumps(document, indent=2))


class ControlPlane(Account):
    """The admin's account on a control plane of its own. Use `with ControlPlane() as control_plane:`."""

    def __init__(self, *flags):
        """`flags` are added to the API server's."""
        self._flags = flags
        self._cleanup = contextlib.ExitStack()
        self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="control-plane-")))
        self.authority = certificates.Authority(self.folder / "pki")
        url = f"https://127.0.0.1:{processes.free_port()}"
        super().__init__(url, secrets.token_hex(16), self.authority.certificate, self.folder / "kubeconfig")

    def __enter__(self):
        try:
            self._start_api_server(self._start_etcd()).wait_until_serving(self.session, f"{self.url}/readyz")
            shared = [f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
            self._start("kube-scheduler", *shared)
            rate = ["--kube-api-qps=200", "--kube-api-burst=400"]
            self._start("kube-controller-manager", *shared, *rate, f"--controllers={CONTROLLERS}")
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_):
        self.session.close()
        self._cleanup.close()

    def create_namespace(self, name, **metadata):
        """Creates the namespace if it is missing; `metadata` may hold labels and annotations."""
        manifest = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, **metadata}}
        return self.find(manifest) or self.create(manifest)

    def service_account(self, namespace, rules=(), cluster_rules=(), name=None):
        """An Account that may do `rules` in its namespace and `cluster_rules` everywhere, and no more.

        Each rule is a PolicyRule dictionary or the result of `rule()`. The kubeconfig's context names
        the namespace.
        """
        name = name or f"account-{secrets.token_hex(3)}"
        metadata = {"name": name, "namespace": namespace}
        account = self.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
        self._grant("Role", metadata, metadata, rules)
        self._grant("ClusterRole", {"name": f"{namespace}-{name}"}, metadata, cluster_rules)
        return self.account_of(account)

    def account_of(self, service_account):
        """An Account for a ServiceAccount that exists, such as one from a Helm chart."""
        name, namespace = service_account["metadata"]["name"], service_account["metadata"]["namespace"]
        reply = self.request("POST", self.path(service_account) + "/token", {"spec": {}})
        kubeconfig = self.folder / f"kubeconfig-{namespace}-{name}"
        return Account(self.url, reply["status"]["token"], self.ca_file, kubeconfig, namespace)

    def _grant(self, kind, metadata, subject, rules):
        flat = [each for entry in rules for each in ([entry] if isinstance(entry, dict) else entry)]
        if not flat:
            return
        head = {"apiVersion": f"{_RBAC}/v1", "metadata": metadata}
        self.create(head | {"kind": kind, "rules": flat})
        binding = {
            "kind": f"{kind}Binding",
            "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": metadata["name"]},
            "subjects": [{"kind": "ServiceAccount", **subject}],
        }
        self.create(head | binding)
        if "resources" in flat[0]:
            self.wait_for(lambda: self._allows(subject, flat[0], metadata.get("namespace")), "the new role")

    def _allows(self, subject, policy, namespace):
        """The authorizer reads a cache, so a new binding takes a moment to count."""
        resource, _, subresource = policy["resources"][0].partition("/")
        attributes = {
            "namespace": namespace,
            "verb": policy["verbs"][0],
            "group": policy["apiGroups"][0],
            "resource": resource,
            "subresource": subresource,
            "name": policy.get("resourceNames", [""])[0],
        }
        user = f"system:serviceaccount:{subject['namespace']}:{subject['name']}"
        review = {"spec": {"user": user, "resourceAttributes": attributes}}
        reply = self.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)
        return reply["status"]["allowed"]

    def _start(self, name, *arguments):
        process = processes.Process(self.folder, binaries.binary(name), *arguments, env=_GO_SETTINGS)
        self._cleanup.callback(process.stop)
        return process

    def _start_etcd(self):
        client, peer = (f"http://127.0.0.1:{processes.free_port()}" for _ in range(2))
        etcd = self._start(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        etcd.wait_until_serving(processes.direct_session(), f"{client}/health")
        return client

    def _start_api_server(self, etcd_url):
        serving = self.authority.issue("apiserver")
        certificates.write_key(self.folder / "accounts.key")
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        return self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.url.rpartition(':')[2]}",
            f"--tls-cert-file={serving.certificate}",
            f"--tls-private-key-file={serving.key}",
            f"--client-ca-file={self.ca_file}",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            f"--service-account-issuer={self.url}",
            "--service-cluster-ip-range=127.100.0.0/24",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            *self._flags,
        )
