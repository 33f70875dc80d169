"""Reads what a container runs from a pod or a template."""

from models.kube.kinds import ContainerRef
from models.quantities import parse_bytes
from models.usage.workloads import ContainerCommand
from models.values import Json, dig


def command_of(container: ContainerRef) -> ContainerCommand:
    """Returns the image, arguments and variables. A KServe model's runtime and format count as arguments."""
    spec = container.spec
    runtime = (spec.get("runtime"), dig(spec, "modelFormat", "name"))  # KServe
    words = (*(spec.get("command") or ()), *(spec.get("args") or ()), *filter(None, runtime))
    listed = (item for item in spec.get("env") or () if isinstance(item, dict))
    # A variable that is read from the container's own resources follows a resize, and so pins nothing.
    variables = [item for item in listed if not dig(item, "valueFrom", "resourceFieldRef")]
    return ContainerCommand(
        image=str(spec.get("image") or ""),
        arguments=tuple(map(str, words)),
        environment={str(item.get("name")): str(item.get("value", "")) for item in variables},
        shared_memory_bytes=_shared_memory(container),
        referenced_variables=frozenset(str(item.get("name")) for item in variables if item.get("valueFrom")),
    )


def owner_fields(document: Json | None, container: ContainerRef | None) -> dict[str, str]:
    """Returns the plain values beside and above a container's template, such as `rayStartParams.num-cpus`."""
    if document is None or container is None:
        return {}
    path = container.resources_path if container.pod_spec_path is None else container.pod_spec_path[:-1]
    fields: dict[str, object] = {}
    for depth in range(1, len(path)):  # outermost first, so that the nearest value stands
        block = dig(document, *path[:depth])
        for key, value in block.items() if isinstance(block, dict) else ():
            inner = value.items() if isinstance(value, dict) and key != path[depth] else ()
            fields |= {key: value} | {f"{key}.{name}": nested for name, nested in inner}
    return {name: str(value) for name, value in fields.items() if isinstance(value, str | int | float)}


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
