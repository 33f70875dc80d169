"""Reads what a container runs from a pod or a template."""

import hashlib
import json

from models.kube.kinds import ContainerRef
from models.quantities import parse_bytes
from models.usage.workloads import ContainerCommand
from models.values import dig


def command_of(container: ContainerRef) -> ContainerCommand:
    """The image, arguments and variables. A KServe model's runtime and format count as arguments."""
    spec = container.spec
    runtime = (spec.get("runtime"), dig(spec, "modelFormat", "name"))  # KServe
    words = (*(spec.get("command") or ()), *(spec.get("args") or ()), *filter(None, runtime))
    variables = (item for item in spec.get("env") or () if isinstance(item, dict))
    return ContainerCommand(
        image=str(spec.get("image") or ""),
        arguments=tuple(map(str, words)),
        environment={str(item.get("name")): str(item.get("value", "")) for item in variables},
        shared_memory_bytes=_shared_memory(container),
    )


def arguments_digest(command: ContainerCommand) -> str:
    """Enough to see a change, and too short to give away a secret among them."""
    return hashlib.sha256(json.dumps(command.arguments).encode()).hexdigest()[:6]


def _shared_memory(container: ContainerRef) -> int | None:
    mounted = {dig(mount, "name") for mount in container.spec.get("volumeMounts") or ()}
    limits = [
        dig(volume, "emptyDir", "sizeLimit")
        for volume in dig(container.pod, "spec", "volumes") or ()
        if dig(volume, "name") in mounted and dig(volume, "emptyDir", "medium") == "Memory"
    ]
    if not limits:
        return None
    return sum(map(parse_bytes, limits)) if all(limits) else 0
