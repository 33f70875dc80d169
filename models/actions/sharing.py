"""What the live cluster has against a fraction of a card: other tenants on its nodes, and HAMi's quota."""

from collections.abc import Iterator, Sequence

from models.actions.workloads import WorkloadObject
from models.devices.nvidia import HAMI_CORES, HAMI_MEMORY, WHOLE_GPU
from models.kube.nodes import share_of
from models.kube.objects import has_ended, node_of
from models.kube.placement import placement_of
from models.kube.pod_resources import pod_requests, read_amount
from models.refusals import Code, Refusal
from models.resize.advice import ContainerResize
from models.resize.edits import Edit, find_container
from models.resize.sharing import beside_strangers
from models.values import Json, dig


def other_tenants(
    workload: WorkloadObject, advice: Sequence[ContainerResize], edits: Sequence[Edit]
) -> Iterator[Refusal]:
    """Refuses a fraction that is to stay within its namespace, unless the nodes show that it would."""
    cluster = workload.view.cluster
    for each in (each for each in advice if each.shares_within and each.wanted.gpu != each.current.gpu):
        container = find_container(workload.kind, workload.edited(edits), each.role, each.container)
        if cluster is None or container is None:
            cause = "This account cannot see whose fractions are on the nodes that it may run on."
            yield Refusal(Code.UNCHECKED, cause, "Ask an admin to apply it.")
        elif any(
            not pod.kept_apart
            for name in cluster.sharing_nodes
            if cluster.nodes[name].admits(placement_of(container.pod))
            for pod in cluster.shared_cards(name).strangers(workload.namespace)
        ):
            yield beside_strangers()


def over_hamis_quota(
    workload: WorkloadObject, replacements: Sequence[tuple[Json, Json]], *, surges: bool
) -> Refusal | None:
    """Checks the limits on GPU memory and cores, which HAMi enforces and Kubernetes does not count."""
    view = workload.view
    if not any((share := share_of(new)) and share.by == "hami" for _, new in replacements):
        return None
    cards = {node.name: node.card_mib or 0 for node in view.nodes or ()}

    def charge(pod: Json, resource: str) -> int:
        asked, memory = pod_requests(pod), cards.get(node_of(pod), 0)
        share = share_of(pod)
        unstated = round(memory * ((share and share.fraction) or 1)) if resource == HAMI_MEMORY else 0
        return asked.get(resource, unstated) * asked.get(WHOLE_GPU, 0)

    for quota in view.core("resourcequotas", workload.namespace) or ():
        for resource in (HAMI_MEMORY, HAMI_CORES):
            if (hard := read_amount(resource, str(dig(quota, "spec", "hard", f"limits.{resource}")))) is None:
                continue
            pods = (pod for pod in view.core("pods", workload.namespace) or () if not has_ended(pod))
            used = sum(charge(pod, resource) for pod in pods)
            for old, new in replacements:
                used += charge(new, resource) - charge(old, resource)
                if used + surges * charge(old, resource) > hard:
                    name = quota["metadata"]["name"]
                    cause = f"ResourceQuota {name} has no room for its new pods (limits.{resource}: {hard})."
                    return Refusal(
                        Code.NOT_ADMITTED, cause, "Free some of the quota, or ask an admin to raise it."
                    )
    return None
