"""Whether a namespace's LimitRanges and quotas would let a workload's new pods be created.

A dry run of the owner does not tell: the API server applies both only when a controller makes a pod.
"""

from collections.abc import Iterator, Sequence

from models.actions.view import View
from models.actions.workloads import WorkloadObject
from models.kube import quotas
from models.kube.kinds import ContainerRef
from models.kube.limit_ranges import LimitRanges
from models.kube.placement import placement_of
from models.kube.pod_resources import container_resources, pod_total
from models.resize.edits import Edit

RULE_KINDS = {"LimitRange": "limitranges", "ResourceQuota": "resourcequotas"}


def unread_rules(view: View, namespace: str) -> list[str]:
    """Names the kinds of rule that this account may not list there."""
    return [kind for kind, plural in RULE_KINDS.items() if view.core(plural, namespace) is None]


def why_pod_is_forbidden(view: View, namespace: str, containers: Sequence[ContainerRef]) -> Iterator[str]:
    """Yields why a pod of these containers would be forbidden, however much of the quota were free."""
    ranges = LimitRanges(view.core("limitranges", namespace) or ())
    limits = quotas.hard_limits(view.core("resourcequotas", namespace) or ())
    placement = placement_of(containers[0].pod)
    containers = sorted(containers, key=lambda each: (each.start_order is None, each.start_order))
    asked = [ranges.with_defaults(container_resources(container.spec)) for container in containers]
    for container, resources in zip(containers, asked, strict=True):
        found = (
            *ranges.check_container(container.name, resources),
            *quotas.check_container(limits, placement, container.name, None, resources),
        )
        yield from (f"{obstacle.message} (container {container.name})" for obstacle in found)
    total = pod_total(zip(asked, (container.init for container in containers), strict=True))
    one_pod = [quotas.PodsResized(placement, total, total)]
    yield from (
        obstacle.message for obstacle in (*ranges.check_pod(total), *quotas.check_owner(limits, one_pod))
    )


def why_edits_are_forbidden(workload: WorkloadObject, edits: Sequence[Edit]) -> str | None:
    """Says why its pods would be forbidden with the edits. A rule may be newer than the pods that run."""
    view = workload.view
    namespace = workload.namespace
    edited = workload.kind.containers(workload.edited(edits))
    reasons: list[str] = []
    for role in dict.fromkeys(edit.role for edit in edits):
        old, new = ([each for each in found if each.role == role] for found in (workload.containers, edited))
        if not new:
            continue
        injected = _injected(workload, new)
        # An operator fills in what such a template leaves out, so only what the edits cause is certain.
        partial = not new[0].has_pod_template
        doubtful = set(why_pod_is_forbidden(view, namespace, [*old, *injected])) if partial else set()
        reasons += [
            why for why in why_pod_is_forbidden(view, namespace, [*new, *injected]) if why not in doubtful
        ]
    return "; ".join(dict.fromkeys(reasons)) or None


def _injected(workload: WorkloadObject, template: Sequence[ContainerRef]) -> list[ContainerRef]:
    """Finds the containers that a webhook added to a live pod, and will add to the next."""
    role, names = template[0].role, {container.name for container in template}
    alike = [pod for pod in workload.pods if role is None or workload.role_of(pod) == role]
    containers = workload.view.kinds["Pod"].containers(alike[0]) if alike else []
    return [container for container in containers if container.name not in names]
