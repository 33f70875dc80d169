"""Who may be using a workload, as far as its live objects show."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from models.kube.kinds import Kind
from models.kube.objects import controller_of, labels_of
from models.kube.opt_outs import annotation_time
from models.values import Json, dig

# Where culling is on, Kubeflow's controller copies this from the kernels and terminals every minute.
LAST_ACTIVITY_ANNOTATION = "notebooks.kubeflow.org/last-activity"


def last_activity(document: Json | None) -> datetime | None:
    """Returns when somebody last worked in a notebook, if its controller records that."""
    return annotation_time(document, LAST_ACTIVITY_ANNOTATION)


def ways_to_call(kind: Kind, document: Json, pods: Sequence[Json], services: Sequence[Json]) -> Iterator[str]:
    """Names each Service and each port of a node through which others can call the pods."""
    own = {dig(document, "metadata", "uid"), *(dig(controller_of(pod), "uid") for pod in pods)} - {None}
    for service in services:
        selector = dig(service, "spec", "selector")
        selects = selector and any(selector.items() <= labels_of(pod).items() for pod in pods)
        # KubeSpawner names a server's pod as the owner of its Service, but not as the controller.
        owners = (
            dig(service, "metadata", "ownerReferences") if kind.kind == "Pod" else [controller_of(service)]
        )
        is_own = any(dig(owner, "uid") in own for owner in owners or ())
        if selects and not _comes_with(kind, service, is_own=is_own):
            yield f"the Service {service['metadata']['name']}"
    for pod in pods:
        containers = dig(pod, "spec", "containers") or ()
        ports = (port.get("hostPort") for container in containers for port in container.get("ports") or ())
        yield from (f"the host port {port}" for port in ports if port)
        if dig(pod, "spec", "hostNetwork") and kind.lifecycle != "batch":  # a job's ranks use it for speed
            yield "the network of its node"


def _comes_with(kind: Kind, service: Json, *, is_own: bool) -> bool:
    """Tells whether every object of the kind has such a Service, which then says nothing of callers.

    An operator makes one for a notebook or a Ray head, and a job's ranks find each other by a headless one.
    """
    if dig(service, "spec", "type") in ("LoadBalancer", "NodePort") or dig(service, "spec", "externalIPs"):
        return False
    return is_own or (kind.lifecycle == "batch" and dig(service, "spec", "clusterIP") == "None")
