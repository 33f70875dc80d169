"""Whether Kueue could ever admit a workload, in v1beta1 or v1beta2.

Quota that others use now is no obstacle: waiting for it is what a queue is for. Kueue's configuration
cannot be read, and may exempt resources or count them as others, so what it could explain is left unchecked.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from models.devices.nvidia import is_gpu_resource
from models.kube.admission import Constraints
from models.kube.objects import condition
from models.kube.obstacles import Obstacle, blocked_by, not_checked
from models.kube.placement import Placement
from models.kube.pod_resources import Amounts, only_gpus, read_amount, spell
from models.values import Json, dig

KUEUE, KUEUE_VERSIONS = "kueue.x-k8s.io", ("v1beta2", "v1beta1")

_DEEPEST = 16  # levels of cohorts; a cycle, which Kueue refuses to use, must not hang the report
_CREDITS = re.compile("gpu|accel|credit|cost", re.I)  # names that admins give to what GPUs are converted into


class QueueAdmission(NamedTuple):
    obstacles: list[Obstacle]
    flavors: list[Json]  # the specs of the ResourceFlavors that it could get its GPU, or else its CPU, from


def has_admitted(workloads: Iterable[Json], uid: str) -> bool:
    """Tells whether one of Kueue's Workloads holds quota for the object with this uid."""
    return any(
        dig(workload, "status", "admission") is not None
        and condition(workload, "Finished").get("status") != "True"
        and any(reference["uid"] == uid for reference in dig(workload, "metadata", "ownerReferences") or ())
        for workload in workloads
    )


def _by_name(objects: tuple[Json, ...] | None) -> dict[str, Json] | None:
    return (
        None
        if objects is None
        else {dig(item, "metadata", "name"): item.get("spec") or {} for item in objects}
    )


def _cohort(spec: Json) -> str | None:
    """Names a ClusterQueue's cohort, or a Cohort's parent."""
    return (
        spec.get("cohortName") or spec.get("cohort") or spec.get("parentName") or spec.get("parent") or None
    )


class _QuotaTree:
    """The ClusterQueues' quotas, and those of the tree of Cohorts above them."""

    def __init__(self, queues: Mapping[str, Json], cohorts: Mapping[str, Json]) -> None:
        self._cohorts = cohorts
        self._children: dict[str | None, list[tuple[Json, str | None]]] = defaultdict(list)
        for spec, name in (
            *((spec, None) for spec in queues.values()),
            *((cohorts[name], name) for name in cohorts),
        ):
            self._children[_cohort(spec)].append((spec, name))
        self._subtree = cache(self._subtree_quota)

    def most(self, queue: Json, flavor: str, resource: str) -> float:
        """Returns the queue's own quota and all that it may borrow, if nobody else uses any."""
        if (own := _stated(queue, flavor, resource, "nominalQuota")) is None:
            return 0
        path: list[tuple[Json, float]] = [(queue, own)]
        while (parent := _cohort(path[-1][0])) and len(path) <= _DEEPEST:
            path.append((self._cohorts.get(parent, {}), self._subtree(parent, flavor, resource, _DEEPEST)))
        available = path.pop()[1]
        for spec, quota in reversed(path):
            kept = quota - _limited(quota, spec, flavor, resource, "lendingLimit")
            available = quota + _limited(kept + available - quota, spec, flavor, resource, "borrowingLimit")
        return available

    def _subtree_quota(self, cohort: str, flavor: str, resource: str, depth: int) -> float:
        """Adds up a cohort's own quota and what its children lend to it."""
        total: float = _stated(self._cohorts.get(cohort, {}), flavor, resource, "nominalQuota") or 0
        for spec, name in self._children[cohort] if depth else ():
            own = _stated(spec, flavor, resource, "nominalQuota") or 0
            quota = self._subtree(name, flavor, resource, depth - 1) if name else own
            total += _limited(quota, spec, flavor, resource, "lendingLimit")
        return total


def _stated(spec: Json, flavor: str, resource: str, field: str) -> int | None:
    for group in spec.get("resourceGroups") or ():
        for listed in group.get("flavors") or ():
            for quota in listed.get("resources") or () if listed.get("name") == flavor else ():
                if quota.get("name") == resource and field in quota:
                    return read_amount(resource, str(quota[field]))
    return None


def _limited(amount: float, spec: Json, flavor: str, resource: str, field: str) -> float:
    limit = _stated(spec, flavor, resource, field)
    return amount if limit is None else min(amount, limit)


class Queues:
    def __init__(self, constraints: Constraints) -> None:
        self._local = _by_name(constraints.local_queues)
        self._cluster = _by_name(constraints.cluster_queues) if self._local else None
        self._flavors = _by_name(constraints.resource_flavors) or {}
        self._cohorts_known = constraints.cohorts is not None
        self._tree = _QuotaTree(self._cluster or {}, _by_name(constraints.cohorts) or {})

    def admit(self, placement: Placement, before: Amounts, after: Amounts, count: int = 1) -> QueueAdmission:
        """Judges `count` workloads of these amounts: a whole job is one, and so is a Deployment's pod."""
        if placement.queue is None:
            return QueueAdmission([], [])
        if self._local and placement.queue not in self._local:
            return QueueAdmission(
                [blocked_by("Kueue", "gpu", f"its LocalQueue {placement.queue} does not exist")], []
            )
        grown = [name for name, amount in after.items() if amount > before.get(name, 0)]
        if not self._local or self._cluster is None:  # with no queue at all, Kueue may not be installed
            return QueueAdmission([not_checked("Kueue", name) for name in grown], [])
        name = self._local[placement.queue].get("clusterQueue", "")
        if (queue := self._cluster.get(name)) is None:
            return QueueAdmission([blocked_by("Kueue", "gpu", f"its ClusterQueue {name} does not exist")], [])
        obstacles = list(_uncovered(name, queue, before, after))
        flavors: list[Json] = []
        for group in queue.get("resourceGroups") or ():
            wanted = {key: after[key] for key in group.get("coveredResources") or () if after.get(key)}
            if not wanted:
                continue
            names = [flavor.get("name", "") for flavor in group.get("flavors") or ()]
            places = {flavor: self._places(queue, flavor, wanted, placement) for flavor in names}
            if sum(places.values()) < count:
                obstacles += self._shortage(name, queue, places, wanted, placement, count, grown)
            if not flavors or only_gpus(wanted):
                flavors = [self._flavors.get(flavor, {}) for flavor in names if places[flavor]]
        return QueueAdmission(obstacles, flavors)

    def _selects(self, flavor: str, placement: Placement) -> bool:
        labels: Mapping[str, str] = self._flavors.get(flavor, {}).get("nodeLabels") or {}
        return all(placement.node_selector.get(key, value) == value for key, value in labels.items())

    def _places(self, queue: Json, flavor: str, wanted: Amounts, placement: Placement) -> int:
        """Counts how many such workloads the flavour could hold at once."""
        if not self._selects(flavor, placement):
            return 0
        return min(int(self._tree.most(queue, flavor, key) // amount) for key, amount in wanted.items())

    def _shortage(
        self,
        name: str,
        queue: Json,
        places: Mapping[str, int],
        wanted: Amounts,
        placement: Placement,
        count: int,
        grown: list[str],
    ) -> list[Obstacle]:
        """Says why the flavours hold too few. A workload that asks for no more than before is not blocked."""
        growing = [key for key in wanted if key in grown]
        if not growing:
            return [] if count > 1 and any(places.values()) else [not_checked("Kueue", next(iter(wanted)))]
        if _cohort(queue) and not self._cohorts_known:
            return [not_checked("Kueue", key) for key in growing]
        source = f" with what cohort {_cohort(queue)} can lend" if _cohort(queue) else ""
        reasons = []
        for flavor in places:
            if not self._selects(flavor, placement):
                reasons.append(("gpu", f"flavour {flavor} is for other nodes than its selector names"))
                continue
            key = min(wanted, key=lambda key: self._tree.most(queue, flavor, key) / wanted[key])
            has, needs = spell(key, self._tree.most(queue, flavor, key)), spell(key, wanted[key] * count)
            reasons.append(
                (key, f"flavour {flavor} has {has} of {key}{source}, and the advice needs {needs}")
            )
        text = f"ClusterQueue {name}: " + "; ".join(reason for _, reason in reasons[:3])
        return [blocked_by("Kueue", key, text) for key, _ in reasons[:1]]


def _uncovered(name: str, queue: Json, before: Amounts, after: Amounts) -> Iterator[Obstacle]:
    """Yields the new resources that the queue has no quota for. Any that it has run with must be exempt."""
    covered = {
        key for group in queue.get("resourceGroups") or () for key in group.get("coveredResources") or ()
    }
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
