"""The fields that every Kubernetes object, and every pod, has in the same place."""

from collections.abc import Sequence
from datetime import datetime

from models.values import Json, dig

_FAILED = ("Failed", "Error", "Aborted", "Terminated", "ValidationFailed")
_FINISHED = ("Complete", "Completed", "Succeeded", *_FAILED)


FIELD_MANAGER = "gpu-rightsizer"  # the name under which the API server lists what we wrote


def labels_of(document: Json) -> dict[str, str]:
    return dig(document, "metadata", "labels") or {}


def annotations_of(document: Json) -> dict[str, str]:
    return dig(document, "metadata", "annotations") or {}


def controller_of(document: Json) -> Json | None:
    references = dig(document, "metadata", "ownerReferences") or ()
    return next((reference for reference in references if reference.get("controller")), None)


def owner_reference(document: Json) -> Json | None:
    """Returns the controller, or else the first owner. A static pod's Node does not count."""
    owners = (controller_of(document), *(dig(document, "metadata", "ownerReferences") or ()))
    return next((owner for owner in owners if owner and owner["kind"] != "Node"), None)


def set_by_another(document: Json, path: Sequence[str]) -> bool:
    """Tells whether the API server lists us among the object's writers, but another as that of this field."""
    entries = dig(document, "metadata", "managedFields") or ()
    field = ("fieldsV1", *(f"f:{key}" for key in path))
    writers = {entry.get("manager") for entry in entries if dig(entry, *field) is not None}
    ours = any(entry.get("manager") == FIELD_MANAGER for entry in entries)
    return ours and bool(writers) and FIELD_MANAGER not in writers


def uid_of(document: Json) -> str:
    return str(document["metadata"]["uid"])


def timestamp(time: datetime) -> str:
    """Spells a time in UTC as the API server does."""
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


def time_at(document: Json, *path: str) -> datetime | None:
    """Reads a timestamp that the API server has written, if there is one at the path."""
    text = dig(document, *path)
    return datetime.fromisoformat(text) if text else None


def pod_name(pod: Json) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def is_terminating(document: Json) -> bool:
    return "deletionTimestamp" in document["metadata"]


def has_ended(pod: Json) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def is_alive(pod: Json) -> bool:
    """Tells whether a pod runs or is about to: it has not ended, and is not being deleted."""
    return not (has_ended(pod) or is_terminating(pod))


def is_finished(document: Json) -> bool:
    """Tells whether a pod, or a job of any kind, has run to its end."""
    return any(state in _FINISHED for state in _states(document))


def has_failed(document: Json) -> bool:
    """Tells whether a pod, or a job of any kind, has ended without doing its work."""
    ray_failed = dig(document, "status", "jobStatus") == "FAILED"
    return ray_failed or any(state in _FAILED for state in _states(document))


def _states(document: Json) -> list[object]:
    status = document.get("status")
    states = [dig(item, "type") for item in dig(status, "conditions") or () if dig(item, "status") == "True"]
    states += [dig(status, key) for key in ("phase", "state", "jobDeploymentStatus")]
    states.append(dig(status, "state", "phase"))  # Volcano
    return states


def condition(document: Json, name: str) -> Json:
    conditions = dig(document, "status", "conditions") or ()
    return next((stated for stated in conditions if stated.get("type") == name), {})


def is_ready(document: Json) -> bool:
    return condition(document, "Ready").get("status") == "True"


def node_of(pod: Json) -> str:
    return str(dig(pod, "spec", "nodeName") or "")


def container_statuses(pod: Json) -> list[Json]:
    sections = ("containerStatuses", "initContainerStatuses")
    return [status for section in sections for status in dig(pod, "status", section) or ()]


def container_status(pod: Json | None, container: str) -> Json:
    return next((status for status in container_statuses(pod or {}) if status["name"] == container), {})


def last_termination(status: Json) -> Json:
    return dig(status, "state", "terminated") or dig(status, "lastState", "terminated") or {}


def scale_target(autoscaler: Json) -> tuple[str, str]:
    """Returns the kind and name that an HPA, a VPA or a ScaledObject acts on. KEDA may omit the kind."""
    target = dig(autoscaler, "spec", "scaleTargetRef") or dig(autoscaler, "spec", "targetRef")
    return dig(target, "kind") or "Deployment", dig(target, "name") or ""
