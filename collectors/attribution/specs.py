"""Reads what a container runs, and where its pods may go, from a pod or a template."""

import hashlib
import json

from models.kube.kinds import ContainerRef
from models.quantities import parse_bytes
from models.usage.workloads import ContainerCommand
from models.values import Json, dig

_FINISHED = ("Complete", "Completed", "Succeeded", "Failed", "Error")


def program_of(slot: ContainerRef) -> ContainerCommand:
    container = slot.spec
    runtime = (container.get("runtime"), dig(container, "modelFormat", "name"))  # KServe
    words = (*(container.get("command") or ()), *(container.get("args") or ()), *filter(None, runtime))
    variables = (each for each in container.get("env") or () if isinstance(each, dict))
    return ContainerCommand(
        image=str(container.get("image") or ""),
        arguments=tuple(map(str, words)),
        environment={str(each.get("name")): str(each.get("value", "")) for each in variables},
        shared_memory_bytes=_shared_memory(slot),
    )


def arguments_digest(program: ContainerCommand) -> str:
    """Enough to see a change, and too short to give away a secret among them."""
    return hashlib.sha256(json.dumps(program.arguments).encode()).hexdigest()[:6]


def is_finished(document: Json) -> bool:
    status = document.get("status")
    conditions = dig(status, "conditions") or ()
    states = [dig(each, "type") for each in conditions if dig(each, "status") == "True"]
    states += [dig(status, key) for key in ("phase", "state", "jobDeploymentStatus")]
    return any(state in _FINISHED for state in states)


def container_status(pod: Json | None, container: str) -> Json:
    sections = (dig(pod, "status", key) or () for key in ("containerStatuses", "initContainerStatuses"))
    return next((each for section in sections for each in section if each["name"] == container), {})


def last_termination(status: Json) -> Json:
    return dig(status, "state", "terminated") or dig(status, "lastState", "terminated") or {}


def _shared_memory(slot: ContainerRef) -> int | None:
    mounted = {dig(each, "name") for each in slot.spec.get("volumeMounts") or ()}
    limits = [
        dig(volume, "emptyDir", "sizeLimit")
        for volume in dig(slot.pod, "spec", "volumes") or ()
        if dig(volume, "name") in mounted and dig(volume, "emptyDir", "medium") == "Memory"
    ]
    if not limits:
        return None
    return sum(map(parse_bytes, limits)) if all(limits) else 0
