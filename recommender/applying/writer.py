"""The one client that writes. Whether a write is a dry run is decided here and nowhere else."""

import copy
from collections.abc import Callable
from typing import Any

from collectors.kube.client import ApiError, KubeClient
from models.errors import RightsizerError
from models.kube.json_patch import json_patch
from models.values import Json

# Controllers and kubelets write status all the time, so a conflict is usually harmless and worth a retry.
ATTEMPTS = 6


class Writer(KubeClient):
    def __init__(self, reader: KubeClient, *, dry_run: bool) -> None:
        super().__init__(reader.api_client, reader.timeout_seconds, reader.namespace)
        self.dry_run = dry_run

    @property
    def server_dry_run(self) -> "Writer":
        """The same connection, on which the server validates each write and stores none."""
        return Writer(self, dry_run=True)

    def update(self, path: str, edit: Callable[[Json], None], subresource: str = "") -> Json:
        """Reads the object, lets `edit` change it or raise, and sends the difference as one JSON Patch.

        The patch holds the version that was read. After a conflict `edit` judges the new version afresh.
        """
        for _ in range(ATTEMPTS):
            before = self.get(path)
            after = copy.deepcopy(before)
            edit(after)
            if after == before:
                return before
            version = before["metadata"]["resourceVersion"]
            # The server answers a stale version with 409; a failed `test` would look like any invalid patch.
            precondition = {"op": "replace", "path": "/metadata/resourceVersion", "value": version}
            patch = [precondition, *json_patch(before, after)]
            try:
                return self._write("PATCH", f"{path}/{subresource}".rstrip("/"), patch)
            except ApiError as error:
                # The patch is applied before its version is compared, so a path that went gives 422.
                moved = error.status == 422 and self.get(path)["metadata"]["resourceVersion"] != version
                if error.status != 409 and not moved:
                    raise
        raise RightsizerError(
            f"Conflict: something else changed {before['metadata']['name']} in each of {ATTEMPTS} tries.",
            "It was left as it is. Run the command again.",
        )

    def create(self, path: str, document: Json) -> None:
        """Does nothing where the name is taken, so that a rerun can repeat it."""
        try:
            self._write("POST", path, document)
        except ApiError as error:
            if error.status != 409:
                raise

    def evict(self, pod: Json) -> bool:
        """Whether the pod is going or gone. False while a disruption budget forbids it."""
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
            return error.status == 404
        return True

    def delete_config_map(self, namespace: str, name: str) -> None:
        """The only kind that is ever deleted, and only those that `apply --plan` made."""
        self._write("DELETE", f"/api/v1/namespaces/{namespace}/configmaps/{name}", None)

    def _write(self, method: str, path: str, body: Any) -> Json:
        query = {"dryRun": "All"} if self.dry_run else {}
        content_type = "application/json-patch+json" if method == "PATCH" else "application/json"
        return self._send(method, path, query, body, content_type)
