"""Raw JSON calls to a Kubernetes API server, independent of the client that the product uses.

A *target* is a manifest, a path, or a kind with a name and a namespace:

    api.get(manifest)
    api.get("/api/v1/nodes/gpu-0")
    api.get("Deployment", "web", "ml0")
    api.list("Pod", "ml0", labelSelector="app=web")
"""

import json

from tests.servers import kinds, processes


class ApiError(Exception):
    """The API server refused; `status` is the HTTP code."""

    def __init__(self, response):
        request = response.request
        super().__init__(f"{request.method} {request.path_url}: {response.status_code} {response.text}")
        self.status = response.status_code


class ApiClient:
    """One identity's view of the API server."""

    wait_for = staticmethod(processes.wait_for)

    def __init__(self, url, token, ca_file):
        self.url, self.token, self.ca_file = url, token, ca_file
        self.session = processes.direct_session()
        self.session.verify = str(ca_file)
        self.session.headers["Authorization"] = f"Bearer {token}"
        self._api_versions = dict(kinds.API_VERSIONS)
        self._resources = {}

    def request(self, method, path, body=None, content_type="application/json", **params):
        """The decoded reply, or ApiError."""
        data = None if body is None else json.dumps(body)
        headers = {"Content-Type": content_type}
        response = self.session.request(method, self.url + path, params, data, headers, timeout=90)
        if not response.ok:
            raise ApiError(response)
        return response.json()

    def create(self, manifest, namespace=None):
        """Creates it, `status` included, and returns what the server stored."""
        namespace = namespace or manifest["metadata"].get("namespace")
        collection = self._collection(manifest["apiVersion"], manifest["kind"], namespace)
        created = self.request("POST", collection, manifest)
        return self.patch_status(created, manifest["status"]) if manifest.get("status") else created

    def get(self, target, name=None, namespace=None):
        return self.request("GET", self.path(target, name, namespace))

    def find(self, target, name=None, namespace=None):
        """Like `get`, but None where there is no such object."""
        try:
            return self.get(target, name, namespace)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def list(self, target, namespace=None, **params):
        """The items of a kind or a path, each with its `kind` and `apiVersion` so that it is a target."""
        reply = self.request("GET", self.path(target, None, namespace), **params)
        identity = {"apiVersion": reply["apiVersion"], "kind": reply["kind"].removesuffix("List")}
        return [identity | item for item in reply["items"]]

    def patch(self, target, change):
        """Patches a manifest or a path: a dictionary is a merge patch, a list a JSON Patch."""
        style = "merge" if isinstance(change, dict) else "json"
        return self.request("PATCH", self.path(target), change, f"application/{style}-patch+json")

    def patch_status(self, target, status):
        return self.patch(self.path(target) + "/status", {"status": status})

    def delete(self, target, name=None, namespace=None, **options):
        """Deletes it and, in the background, what it owns. `options` are DeleteOptions fields."""
        body = {"propagationPolicy": "Background"} | options
        return self.request("DELETE", self.path(target, name, namespace), body)

    def wait_for_the_scheduler(self, namespace, pods):
        """Waits until the scheduler has placed, or given up on, exactly that many pods of the namespace."""
        self.wait_for(
            lambda: sum(bool(pod["status"].get("conditions")) for pod in self.list("Pod", namespace)) == pods,
            f"the scheduler to decide on {pods} pods",
        )

    def path(self, target, name=None, namespace=None):
        if isinstance(target, dict):
            metadata = target["metadata"]
            collection = self._collection(target["apiVersion"], target["kind"], metadata.get("namespace"))
            return f"{collection}/{metadata['name']}"
        if target.startswith("/"):
            return target
        collection = self._collection(self._api_versions[target], target, namespace)
        return f"{collection}/{name}" if name else collection

    def install_crds(self, kueue="v1beta2"):
        """Installs every kind in `kinds.CUSTOM_KINDS` and our own, with Kueue's in the version given."""
        wanted = {
            kind: f"kueue.x-k8s.io/{kueue}" if version.startswith("kueue.") else version
            for kind, version in kinds.CUSTOM_KINDS.items()
        }
        self._install(wanted | kinds.NAMESAKES | kinds.OWN_KINDS)

    def install_crd(self, kind, api_version=None):
        """Installs one custom kind: a known one, or any other given its `api_version`."""
        self._install({kind: api_version or kinds.API_VERSIONS[kind]})

    def _install(self, wanted):
        for kind, api_version in wanted.items():
            definition = kinds.crd(kind, api_version)
            if not self.find(definition):
                self.create(definition)
            self._api_versions.setdefault(kind, api_version)
            if kind in kinds.CUSTOM_KINDS:
                self._api_versions[kind] = api_version
        for kind, api_version in wanted.items():
            self.wait_for(lambda k=kind, v=api_version: self._discover(v, k), f"{kind} to be served")

    def _discover(self, api_version, kind):
        if (api_version, kind) not in self._resources:
            listing = self.find(_root(api_version)) or {"resources": []}
            for resource in listing["resources"]:
                if "/" not in resource["name"]:
                    self._resources[api_version, resource["kind"]] = resource
        return self._resources.get((api_version, kind))

    def _collection(self, api_version, kind, namespace):
        resource = self._discover(api_version, kind)
        if resource is None:
            raise LookupError(f"{api_version} {kind} is not served: call install_crds() or install_crd()")
        scope = f"/namespaces/{namespace}" if namespace and resource["namespaced"] else ""
        return f"{_root(api_version)}{scope}/{resource['name']}"


def _root(api_version):
    return "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
