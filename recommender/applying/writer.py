"""The one client that writes."""

from typing import Any

from collectors.kube.client import ApiError, KubeClient
from models.kube.json_patch import json_patch
from models.kube.objects import FIELD_MANAGER
from models.refusals import Code, Refusal
from models.values import Json

# Controllers and kubelets write status all the time, so a conflict is usually harmless and worth a retry.
ATTEMPTS = 6


class Conflict(Refusal):
    """The object changed between our read and our write, which was therefore not made."""


class Denied(ApiError):
    """An admission webhook or policy refused a write that this account has the right to make."""


class Writer(KubeClient):
    """Every write asks for strict validation, so that a field which the server would drop is an error."""

    def __init__(self, reader: KubeClient, *, dry_run: bool) -> None:
        super().__init__(reader.api_client, reader.timeout_seconds, reader.namespace)
        self.dry_run = dry_run

    def patch(self, path: str, before: Json, after: Json, subresource: str = "") -> Json:
        """Sends the difference as one JSON Patch, which holds only if the object is still `before`.

        A pod's subresource needs only the same pod: the kubelet never stops writing its status.
        """
        key = "uid" if subresource else "resourceVersion"
        held = before["metadata"][key]
        # The server answers a stale version with 409; a failed `test` would look like any invalid patch.
        patch = [{"op": "replace", "path": f"/metadata/{key}", "value": held}, *json_patch(before, after)]
        try:
            return self._write("PATCH", f"{path}/{subresource}".rstrip("/"), patch)
        except ApiError as error:
            # The patch is applied before its version is compared, so a path that went gives 422.
            live = self.find(path) if error.status in (404, 422) else before
            if error.status == 409 or live is None or live["metadata"][key] != held:
                cause = f"Conflict: something else keeps changing {before['metadata']['name']}."
                raise Conflict(Code.CONFLICT, cause, "Run the command again.") from error
            if error.status == 404 and subresource == "resize":
                cause = "This cluster cannot resize pods in place, which came with Kubernetes 1.33."
                raise Refusal(Code.CANNOT_RESIZE, cause, "Leave out --in-place.") from error
            raise

    def put(self, path: str, document: Json) -> Json:
        return self._write("PUT", path, document)

    def create(self, path: str, document: Json) -> Json | None:
        """Creates the object. It returns None where the name is taken, so that a rerun can repeat it."""
        try:
            return self._write("POST", path, document)
        except ApiError as error:
            if error.status != 409:
                raise
            return None

    def evict(self, pod: Json) -> bool:
        """Asks for the pod to be evicted. Returns False if it has gone or a disruption budget forbids it."""
        namespace, name, uid = (pod["metadata"][key] for key in ("namespace", "name", "uid"))
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": namespace, "name": name},
            "deleteOptions": {"preconditions": {"uid": uid}},
        }
        try:
            self._write("POST", f"/api/v1/namespaces/{namespace}/pods/{name}/eviction", eviction)
        except ApiError as error:
            if error.status not in (404, 409, 429):
                raise
            return False
        return True

    def delete_pod(self, pod: Json) -> bool:
        """Deletes a pod, unless it has changed since it was read: it may have recovered."""
        namespace, name, version = (pod["metadata"][key] for key in ("namespace", "name", "resourceVersion"))
        options = {"preconditions": {"resourceVersion": version}, "dryRun": ["All"] if self.dry_run else []}
        self._write("DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}", options)
        return True

    def delete(self, path: str) -> None:
        """Deletes an object that we made, unless it has gone already, as with its owner."""
        try:
            self._write("DELETE", path, None)
        except ApiError as error:
            if error.status != 404:
                raise

    def _write(self, method: str, path: str, body: Any) -> Json:
        query = {} if method == "DELETE" else {"fieldValidation": "Strict", "fieldManager": FIELD_MANAGER}
        content_type = "application/json-patch+json" if method == "PATCH" else "application/json"
        try:
            return self._send(
                method, path, query | ({"dryRun": "All"} if self.dry_run else {}), body, content_type
            )
        except ApiError as error:
            if error.status != 403 or not _is_from_admission(error.body):
                raise
            fix = "An admission webhook or policy forbids this change, so more permissions would not help."
            raise Denied(error.status, error.cause, fix, error.body) from error


def _is_from_admission(status: Json) -> bool:
    """Tells a 403 from the authorizer's, which always has `details` of the resource and never any causes."""
    details = status.get("details")
    return status.get("kind") == "Status" and (details is None or "causes" in details)
