"""A live top owner, and the pods that belong to it."""

import re
from dataclasses import dataclass
from typing import Any

from collectors.kube.client import KubeClient
from models.errors import RightsizerError
from models.kube.kinds import Kind
from models.kube.objects import controller_of, is_terminating, labels_of
from models.kube.owners import undo_command
from models.kube.placement import selects
from models.values import Json, dig


@dataclass(frozen=True)
class Owner:
    kind: Kind
    document: Json

    @property
    def name(self) -> str:
        return str(self.document["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.document["metadata"]["namespace"])

    @property
    def path(self) -> str:
        return self.kind.path(self.namespace, self.name, self.document["apiVersion"])

    @property
    def title(self) -> str:
        return f"{self.kind.kind} {self.namespace}/{self.name}"

    @property
    def undo_command(self) -> str:
        return undo_command(self.namespace, self.kind.kind, self.name)

    def spec(self, *path: str) -> Any:
        return dig(self.document, "spec", *path)

    def status(self, *path: str) -> Any:
        return dig(self.document, "status", *path)

    @property
    def rolls(self) -> bool:
        """Whether a change to its template replaces the pods that run now."""
        manual = self.spec("paused") or self.spec("updateStrategy", "type") == "OnDelete"
        return self.kind.live_patch in ("rolls", "restarts") and not manual

    @property
    def rolling(self) -> bool:
        """Whether it is still replacing its pods."""
        rules = self.kind.rollout
        return bool(rules.updated) and self.rolls and rules.is_replacing_pods(self.document)

    def reread(self, client: KubeClient) -> "Owner":
        return Owner(self.kind, client.get(self.path))

    def pods(self, client: KubeClient) -> list[Json]:
        """Its pods that are not being deleted, finished ones included."""
        if self.kind.kind == "Pod":
            return [client.get(self.path)]
        labels = self.spec("selector", "matchLabels") if self.kind.group == "apps" else None
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        pods = client.list(f"/api/v1/namespaces/{self.namespace}/pods", labelSelector=selector)
        return [pod for pod in pods if self._owns(pod) and not is_terminating(pod)]

    def _owns(self, pod: Json) -> bool:
        labels, controller = labels_of(pod), controller_of(pod) or {}
        if controller.get("uid") == self.document["metadata"]["uid"]:
            return True
        if self.kind.kind == "Deployment":
            ours = str(controller.get("name")).rpartition("-")[0] == self.name
            return ours and selects(self.spec("selector") or {}, labels)
        return self.kind.owner_label is not None and labels.get(self.kind.owner_label) == self.name

    def role_of(self, pod: Json) -> str | None:
        if (value := labels_of(pod).get(self.kind.role_label or "")) is None:
            return None
        return self.kind.role_values.get(value) or self.kind.role_values.get("*") or value


def find_named(client: KubeClient, kind: Kind, namespace: str, name: str) -> Owner | None:
    """The object, in the first of its kind's API versions that has it."""
    require_names(namespace, name)
    paths = (kind.path(namespace, name, kind.api_version(version)) for version in kind.versions)
    document = next(filter(None, map(client.find, paths)), None)
    return Owner(kind, document) if document else None


def require_names(*names: str) -> None:
    """Names from a file or a command line become parts of a URL."""
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,252}", name, re.ASCII):
            raise RightsizerError(f"{name[:80]!r} is not a Kubernetes name.", "Check the name, or the file.")
