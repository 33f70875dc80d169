"""Whether a namespace's LimitRanges and quotas would let a workload's new pods be created.

A dry run of the owner does not tell: the API server applies both only when a controller makes a pod.
"""

import copy
from collections.abc import Iterator, Sequence

from collectors.kube.client import KubeClient
from models.kube import quotas
from models.kube.kinds import ContainerRef
from models.kube.limit_ranges import LimitRanges
from models.kube.objects import has_ended
from models.kube.obstacles import describe
from models.kube.placement import placement_of
from models.kube.pod_resources import container_resources, pod_total
from models.resize.edits import Edit, make
from models.resize.guards import Refusal
from models.values import Json
from recommender.applying.changes import WorkloadChange
from recommender.applying.objects import Owner
from recommender.applying.session import Session

RULE_KINDS = ("LimitRange", "ResourceQuota")


class NamespaceRules:
    """One namespace's, as they are now. None is what this account may not list."""

    def __init__(self, client: KubeClient, namespace: str) -> None:
        self._ranges = client.try_list(f"/api/v1/namespaces/{namespace}/limitranges")
        self._quotas = client.try_list(f"/api/v1/namespaces/{namespace}/resourcequotas")

    @property
    def unread(self) -> list[str]:
        lists = zip(RULE_KINDS, (self._ranges, self._quotas), strict=True)
        return [kind for kind, found in lists if found is None]

    def against(self, containers: Sequence[ContainerRef]) -> Iterator[str]:
        """Why a pod of these containers would be forbidden, however much of the quota were free."""
        ranges, limits = LimitRanges(self._ranges or ()), quotas.hard_limits(self._quotas or ())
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

    def against_edits(
        self, session: Session, owner: Owner, edits: Sequence[Edit], pods: Sequence[Json]
    ) -> str | None:
        """Every container counts, edited or not: a rule may be newer than the pods that run."""
        after = copy.deepcopy(owner.document)
        make(owner.kind, after, edits)
        reasons: list[str] = []
        for role in dict.fromkeys(edit.role for edit in edits):
            old, new = (
                [container for container in owner.kind.containers(document) if container.role == role]
                for document in (owner.document, after)
            )
            if not new:
                continue
            injected = _injected(session, owner, new, pods)
            # An operator fills in what such a template leaves out, so only what the edits cause is certain.
            partial = not new[0].has_pod_template
            doubtful = set(self.against([*old, *injected])) if partial else set()
            reasons += [why for why in self.against([*new, *injected]) if why not in doubtful]
        return "; ".join(dict.fromkeys(reasons)) or None


def refuse_inadmissible(session: Session, change: WorkloadChange, pods: Sequence[Json]) -> list[str]:
    """Has no override: unlike nodes, a rule does not give way to waiting pods. Notes what was not read."""
    rules = NamespaceRules(session.client, change.owner.namespace)
    if why := rules.against_edits(session, change.owner, change.edits, pods):
        raise Refusal(f"Its new pods would be forbidden: {why}.", "Ask an admin to change that rule.")
    for kind in rules.unread:
        if reported := [obstacle for obstacle in change.obstacles if obstacle.source == kind]:
            cause = f"The report found that its new pods would be forbidden: {describe(reported)}."
            raise Refusal(cause, "Ask an admin to change that rule, and make a new report.")
    return [f"{kind}s cannot be listed with this account, so they were not checked." for kind in rules.unread]


def _injected(
    session: Session, owner: Owner, template: Sequence[ContainerRef], pods: Sequence[Json]
) -> list[ContainerRef]:
    """The containers that a webhook added to a live pod, and will add to the next."""
    role, names = template[0].role, {container.name for container in template}
    alike = [pod for pod in pods if not has_ended(pod) and (role is None or owner.role_of(pod) == role)]
    return [
        container
        for pod in alike[:1]
        for container in session.kinds["Pod"].containers(pod)
        if container.name not in names
    ]
