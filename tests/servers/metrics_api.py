"""A stand-in for metrics-server, registered as an APIService, so the real API server routes and authorizes.

    with MetricsApi(control_plane) as metrics:
        metrics.set_pod(namespace, "web-0", {"app": {"cpu": "250000000n", "memory": "524288Ki"}})

Outside the block, metrics.k8s.io does not exist, as on a cluster without metrics-server.
Set `failure = 503` to play one that is installed but down.
"""

import datetime
import re

from tests.servers.loopback import LoopbackServer, Reply

_VERSION = "metrics.k8s.io/v1beta1"
_PODS = re.compile(rf"/apis/{_VERSION}(?:/namespaces/(?P<namespace>[^/]+))?/pods(?:/(?P<name>[^/]+))?")
_SERVICE = {"name": "metrics-server", "namespace": "kube-system"}
_DISCOVERY = {
    "kind": "APIResourceList",
    "apiVersion": "v1",
    "groupVersion": _VERSION,
    "resources": [
        {
            "name": "pods",
            "singularName": "",
            "namespaced": True,
            "kind": "PodMetrics",
            "verbs": ["get", "list"],
        }
    ],
}


class MetricsApi(LoopbackServer):
    def __init__(self, control_plane):
        super().__init__(control_plane.authority.issue("metrics", ["metrics-server.kube-system.svc"]))
        self.failure = None
        self._api = control_plane
        self._pods = {}

    def set_pod(self, namespace, name, containers, labels=None):
        """`containers` maps each name to its usage, in Kubernetes quantities."""
        self._pods[namespace, name] = {
            "metadata": {"name": name, "namespace": namespace, "labels": labels or {}},
            "timestamp": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "window": "15.02s",
            "containers": [{"name": container, "usage": usage} for container, usage in containers.items()],
        }

    def answer(self, request):
        if request.path == f"/apis/{_VERSION}":
            return Reply(200, _DISCOVERY)
        if not (match := _PODS.fullmatch(request.path)):
            return Reply(404, "not found")
        if self.failure:
            return Reply(self.failure, "the server is currently unable to handle the request")
        if match["name"]:
            pod = self._pods.get((match["namespace"], match["name"]))
            return Reply(200, {"kind": "PodMetrics", "apiVersion": _VERSION} | pod) if pod else Reply(404)
        items = [pod for key, pod in list(self._pods.items()) if match["namespace"] in (None, key[0])]
        return Reply(200, {"kind": "PodMetricsList", "apiVersion": _VERSION, "metadata": {}, "items": items})

    def __enter__(self):
        super().__enter__()
        address = {"type": "ExternalName", "externalName": "127.0.0.1"}
        service = {"apiVersion": "v1", "kind": "Service", "metadata": _SERVICE, "spec": address}
        registration = {
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": "v1beta1.metrics.k8s.io"},
            "spec": {
                "group": "metrics.k8s.io",
                "version": "v1beta1",
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
                "caBundle": self._api.ca_base64,
                "service": _SERVICE | {"port": self.port},
            },
        }
        self._created = [self._api.create(service), self._api.create(registration)]
        self._api.wait_for(lambda: self._discovery_status() == 200, "metrics.k8s.io to be served")
        return self

    def __exit__(self, *details):
        try:
            for created in reversed(self._created):
                self._api.delete(created)
            self._api.wait_for(lambda: self._discovery_status() == 404, "metrics.k8s.io to go")
        finally:
            super().__exit__(*details)

    def _discovery_status(self):
        return self._api.session.get(f"{self._api.url}/apis/{_VERSION}", timeout=60).status_code
