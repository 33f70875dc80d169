"""Whether Kueue could ever admit a workload, in v1beta1 or v1beta2.

Quota that others use now is no obstacle: waiting for it is what a queue is for. Kueue's configuration
cannot be read, and may exempt resources or count them as others, so what it could explain is left unchecked.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from models.devices.nvidia import WHOLE_GPU, is_gpu_resource, single_profile
from models.kube.admission import Constraints
from models.kube.kueue_flavors import flavor_specs, in_flavor, why_flavor_refuses, without_flavors
from models.kube.kueue_quotas import Holder, Quota, QuotaTree, cohort_of, flavor_names, resource_groups
from models.kube.objects import condition
from models.kube.obstacles import Obstacle, blocked_by, not_checked
from models.kube.placement import Placement, selects
from models.kube.pod_resources import Amounts, only_gpus, read_amount, spell
from models.values import Json, dig

KUEUE, KUEUE_VERSIONS = "kueue.x-k8s.io", ("v1beta2", "v1beta1")
COHORT_VERSIONS = (*KUEUE_VERSIONS, "v1alpha1")

_DEFAULT_QUEUE = "default"
_CREDITS = re.compile("gpu|accel|credit|cost", re.I)  # names that admins give to what GPUs are converted into


class QueueAdmission(NamedTuple):
    obstacles: list[Obstacle]
    placements: list[Placement]  # each way in which Kueue could place it, with its flavors' nodes
    taken: Counter[Quota]  # by it and by the job's earlier pod sets


class _Request(NamedTuple):
    """What a pod set asks of one resource group."""

    queue: Holder
    placement: Placement
    amounts: Amounts
    taken: Mapping[Quota, int]


def has_finished(workload: Json) -> bool:
    """Tells whether Kueue has marked the Workload as finished."""
    return condition(workload, "Finished").get("status") == "True"


def holds_quota(workload: Json) -> bool:
    """Tells whether Kueue has admitted the Workload, and it has not finished."""
    admitted = dig(workload, "status", "admission") is not None
    return admitted and not has_finished(workload)


def workloads_of(workloads: Iterable[Json], uid: str) -> list[Json]:
    """Picks the Workloads of the object with this uid."""
    return [
        workload
        for workload in workloads
        if any(reference["uid"] == uid for reference in dig(workload, "metadata", "ownerReferences") or ())
    ]


def with_default_queue(placement: Placement, local_queues: Iterable[Json] | None) -> Placement:
    """Puts a job with no queue label in the LocalQueue named `default`, if there is one, as Kueue does."""
    names = (dig(queue, "metadata", "name") for queue in local_queues or ())
    if placement.queue is None and _DEFAULT_QUEUE in names:
        return placement.model_copy(update={"queue": _DEFAULT_QUEUE})
    return placement


class Queues:
    """The queues that one namespace can use."""

    def __init__(self, constraints: Constraints) -> None:
        self._constraints = constraints
        self._local = {queue["metadata"]["name"]: queue for queue in constraints.local_queues or ()}
        self._flavors = flavor_specs(constraints.resource_flavors)
        listed = (constraints.cluster_queues or (), constraints.cohorts or ()) if self._local else ((), ())
        self._tree = QuotaTree(*listed)

    def admit(
        self,
        placement: Placement,
        before: Amounts,
        after: Amounts,
        count: int = 1,
        taken: Counter[Quota] | None = None,
    ) -> QueueAdmission:
        """Judges `count` times these amounts: those of a Deployment's pod, or of all pods of a job's role.

        Each role of a job gets its own flavors, out of what the earlier ones have not `taken`.
        """
        found = self._admit(placement, before, after, count, taken or Counter())
        if found.obstacles and placement.selector_may_be_kueues:
            own = without_flavors(placement, self._flavors.values())
            if not (other := self._admit(own, before, after, count, taken or Counter())).obstacles:
                return other._replace(obstacles=[not_checked("Kueue", WHOLE_GPU)])
        return found

    def is_full_for(self, placement: Placement, amounts: Amounts) -> bool:
        """Tells whether what its ClusterQueue has reserved now leaves no room for these amounts."""
        queue = self._queue_of(placement)
        document = self._tree.documents.get(queue, {})
        reserved = {
            Quota(queue, flavor["name"], use["name"]): read_amount(use["name"], str(use.get("total"))) or 0
            for flavor in dig(document, "status", "flavorsReservation") or ()
            for use in flavor.get("resources") or ()
        }
        return any(
            not any(self._places(_Request(queue, placement, wanted, reserved), name) for name in names)
            for wanted, names in _by_group(document, amounts)
        )

    def has_waiting(self, placement: Placement) -> bool | None:
        """Tells whether workloads wait in its ClusterQueue, or returns None if that cannot be read."""
        document = self._tree.documents.get(self._queue_of(placement))
        return None if document is None else bool(dig(document, "status", "pendingWorkloads"))

    def _queue_of(self, placement: Placement) -> Holder:
        return Holder("ClusterQueue", dig(self._local.get(placement.queue), "spec", "clusterQueue") or "")

    def _admit(
        self, placement: Placement, before: Amounts, after: Amounts, count: int, taken: Counter[Quota]
    ) -> QueueAdmission:
        grown = [name for name, amount in after.items() if amount > before.get(name, 0)]
        if single_profile(placement.node_selector):  # the same resource name stands for another device
            grown.append(WHOLE_GPU)
        queue = self._queue_of(placement)
        if (document := self._tree.documents.get(queue)) is None:
            return QueueAdmission(self._without_queue(placement, grown), [placement], taken)
        obstacles = [blocked_by("Kueue", "gpu", why) for why in self._why_inactive(placement, document)]
        obstacles += _uncovered(queue.name, document, before, after)
        if self._constraints.resource_flavors is None:
            obstacles += (not_checked("Kueue", name) for name in grown if is_gpu_resource(name))
        placements, taken = [placement], taken.copy()
        # Where flavors of two groups set the same label, the GPU's must stand.
        for wanted, names in sorted(_by_group(document, after), key=lambda group: not only_gpus(group[0])):
            request = _Request(queue, placement, wanted, taken)
            places = {name: self._places(request, name) for name in names}
            if sum(places.values()) < count:
                obstacles += self._shortage(request, places, count, grown)
            if fitting := [name for name in names if places[name]]:
                specs = [self._flavors.get(name, {}) for name in fitting]
                placements = [in_flavor(each, spec) for each in placements for spec in specs]
                taken.update({Quota(queue, fitting[0], key): amount for key, amount in wanted.items()})
        return QueueAdmission(obstacles, placements, taken)

    def _without_queue(self, placement: Placement, grown: list[str]) -> list[Obstacle]:
        """Says what stands in the way where no ClusterQueue was found for the placement."""
        if placement.queue is None:
            return []
        if self._local and placement.queue not in self._local:
            return [blocked_by("Kueue", "gpu", f"its LocalQueue {placement.queue} does not exist")]
        if not self._local or self._constraints.cluster_queues is None:  # Kueue may not even be installed
            return [not_checked("Kueue", name) for name in grown]
        return [
            blocked_by("Kueue", "gpu", f"its ClusterQueue {self._queue_of(placement).name} does not exist")
        ]

    def _why_inactive(self, placement: Placement, queue: Json) -> list[str]:
        """Says why the queues admit nothing from this namespace. One missing flavor is enough for that."""
        title = f"ClusterQueue {queue['metadata']['name']}"
        named = ((f"LocalQueue {placement.queue}", self._local[placement.queue]), (title, queue))
        reasons = [
            f"{name} has stopPolicy {policy}"
            for name, document in named
            if (policy := dig(document, "spec", "stopPolicy")) not in (None, "None")
        ]
        if self._constraints.resource_flavors is not None:
            flavors = (name for group in resource_groups(queue) for name in flavor_names(group))
            missing = (name for name in flavors if name not in self._flavors)
            reasons += (f"{title} names the ResourceFlavor {name}, which does not exist" for name in missing)
        labels, selector = self._constraints.namespace_labels, dig(queue, "spec", "namespaceSelector")
        if labels is not None and (selector is None or not selects(selector, labels)):
            reasons.append(f"{title} has no namespaceSelector that matches the namespace")
        if (active := condition(queue, "Active")).get("status") == "False":
            reasons.append(f"{title} is not active ({active.get('reason')})")
        return reasons[:1]

    def _left(self, request: _Request, flavor: str, resource: str) -> float:
        quota = Quota(request.queue, flavor, resource)
        return max(self._tree.most(quota) - request.taken.get(quota, 0), 0)

    def _places(self, request: _Request, flavor: str) -> int:
        """Counts how many times the flavor could hold the request."""
        if why_flavor_refuses(self._flavors.get(flavor, {}), request.placement):
            return 0
        return min(int(self._left(request, flavor, key) // amount) for key, amount in request.amounts.items())

    def _shortage(
        self, request: _Request, places: Mapping[str, int], count: int, grown: list[str]
    ) -> list[Obstacle]:
        """Says why the flavors hold too few. Quota does not block what asks for no more than before."""
        wanted, cohort = request.amounts, cohort_of(self._tree.documents[request.queue])
        refusals = {
            name: why_flavor_refuses(self._flavors.get(name, {}), request.placement) for name in places
        }
        if not all(refusals.values()):
            if not (growing := [key for key in wanted if key in grown]):
                return (
                    [] if count > 1 and any(places.values()) else [not_checked("Kueue", next(iter(wanted)))]
                )
            if cohort and self._constraints.cohorts is None:
                return [not_checked("Kueue", key) for key in growing]
        source = f" with what cohort {cohort} can lend" if cohort else ""
        reasons = []
        for flavor, refusal in refusals.items():
            key = min(wanted, key=lambda key: self._left(request, flavor, key) / wanted[key])
            quota = Quota(request.queue, flavor, key)
            has = spell(key, self._tree.most(quota))
            needs = spell(key, wanted[key] * count + request.taken.get(quota, 0))
            short = f"has {has} of {key}{source}, and the advice needs {needs}"
            reasons.append(("gpu" if refusal else key, f"flavor {flavor} {refusal or short}"))
        text = f"ClusterQueue {request.queue.name}: " + "; ".join(reason for _, reason in reasons[:3])
        return [blocked_by("Kueue", key, text) for key, _ in reasons[:1]]


def _by_group(queue: Json, amounts: Amounts) -> Iterator[tuple[Amounts, list[str]]]:
    """Yields the amounts that each resource group covers, with that group's flavors."""
    for group in resource_groups(queue):
        if wanted := {key: amounts[key] for key in group.get("coveredResources") or () if amounts.get(key)}:
            yield wanted, flavor_names(group)


def _uncovered(name: str, queue: Json, before: Amounts, after: Amounts) -> Iterator[Obstacle]:
    """Yields the new resources that the queue has no quota for. Any that it has run with must be exempt."""
    covered = {key for group in resource_groups(queue) for key in group.get("coveredResources") or ()}
    # The signs of `resources.transformations`: it ran on a GPU that has no quota, or there is one of credits.
    converts = not covered.issuperset(only_gpus(before)) or any(
        _CREDITS.search(key) and not key.endswith("/gpu") and not is_gpu_resource(key) for key in covered
    )
    for key, amount in after.items():
        if amount and key not in covered and not before.get(key):
            if converts and is_gpu_resource(key):
                yield not_checked("Kueue", key)
            else:
                yield blocked_by("Kueue", key, f"ClusterQueue {name} has no quota for {key}")
