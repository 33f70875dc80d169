"""Whether Kueue could ever admit a workload, in v1beta1 or v1beta2.

Quota that others use now is no obstacle: waiting for it is what a queue is for.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from models.kube.admission import Constraints
from models.kube.obstacles import Obstacle, blocked_by, not_checked
from models.kube.placement import Placement
from models.kube.pod_resources import Amounts, kind_of, read_amount, spell
from models.values import Json, dig


class QueueAdmission(NamedTuple):
    obstacles: list[Obstacle]
    flavors: list[Json]  # the specs of the ResourceFlavors that it could get its GPU, or else its CPU, from


def _by_name(objects: tuple[Json, ...] | None) -> dict[str, Json] | None:
    return (
        None
        if objects is None
        else {dig(item, "metadata", "name"): item.get("spec") or {} for item in objects}
    )


def _cohort(queue: Json) -> str | None:
    return queue.get("cohortName") or queue.get("cohort") or None


def _quotas(queue: Json) -> Iterator[tuple[str, Json]]:
    for group in queue.get("resourceGroups") or ():
        for flavor in group.get("flavors") or ():
            for quota in flavor.get("resources") or ():
                yield flavor.get("name"), quota


def _amount(quota: Json, field: str) -> int | None:
    return read_amount(quota.get("name", ""), str(quota[field])) if field in quota else None


def _lent(quota: Json) -> int:
    limit = _amount(quota, "lendingLimit")
    return (_amount(quota, "nominalQuota") or 0) if limit is None else limit


class Queues:
    def __init__(self, constraints: Constraints) -> None:
        self._local = _by_name(constraints.local_queues)
        self._cluster = _by_name(constraints.cluster_queues) if self._local else None
        self._flavors = _by_name(constraints.resource_flavors) or {}
        self._lendable: dict[tuple[str, str, str], int] = {}
        for queue in (self._cluster or {}).values():
            if cohort := _cohort(queue):
                for flavor, quota in _quotas(queue):
                    key = (cohort, flavor, quota.get("name", ""))
                    self._lendable[key] = self._lendable.get(key, 0) + _lent(quota)

    def admit(self, placement: Placement, before: Amounts, after: Amounts) -> QueueAdmission:
        """The amounts are for all of the owner's pods, which Kueue admits together."""
        if placement.queue is None:
            return QueueAdmission([], [])
        if self._local and placement.queue not in self._local:
            return QueueAdmission(
                [blocked_by("Kueue", "gpu", f"its LocalQueue {placement.queue} does not exist")], []
            )
        if not self._local or self._cluster is None:  # with no queue at all, Kueue may not be installed
            grown = (name for name, amount in after.items() if amount > before.get(name, 0))
            return QueueAdmission([not_checked("Kueue", name) for name in grown], [])
        name = self._local[placement.queue].get("clusterQueue", "")
        if name not in self._cluster:
            return QueueAdmission([blocked_by("Kueue", "gpu", f"its ClusterQueue {name} does not exist")], [])
        return self._admit(name, self._cluster[name], placement, before, after)

    def _admit(
        self, name: str, queue: Json, placement: Placement, before: Amounts, after: Amounts
    ) -> QueueAdmission:
        groups = queue.get("resourceGroups") or ()
        covered = {resource for group in groups for resource in group.get("coveredResources") or ()}
        # What it has already run with, uncovered, must be exempt in Kueue's own configuration.
        obstacles = [
            blocked_by("Kueue", resource, f"ClusterQueue {name} has no quota for {resource}")
            for resource, amount in after.items()
            if amount and resource not in covered and not before.get(resource)
        ]
        flavors: list[Json] = []
        for group in groups:
            wanted = {key: after[key] for key in group.get("coveredResources") or () if after.get(key)}
            if not wanted:
                continue
            tried = [
                (flavor, self._refusal(queue, flavor, wanted, placement))
                for flavor in group.get("flavors") or ()
            ]
            fitting = [
                self._flavors.get(flavor.get("name"), {}) for flavor, refusal in tried if refusal is None
            ]
            if not fitting:
                refusals = [refusal for _, refusal in tried if refusal]
                text = f"ClusterQueue {name}: " + "; ".join(refusal.message for refusal in refusals[:3])
                obstacles += [refusal.model_copy(update={"message": text}) for refusal in refusals[:1]]
            elif not flavors or any(kind_of(key) == "gpu" for key in wanted):
                flavors = fitting
        return QueueAdmission(obstacles, flavors)

    def _refusal(self, queue: Json, flavor: Json, wanted: Amounts, placement: Placement) -> Obstacle | None:
        name = flavor.get("name", "")
        labels: Mapping[str, str] = self._flavors.get(name, {}).get("nodeLabels") or {}
        if any(placement.node_selector.get(key, value) != value for key, value in labels.items()):
            return blocked_by("Kueue", "gpu", f"flavour {name} is for other nodes than its selector names")
        quotas = {quota.get("name"): quota for quota in flavor.get("resources") or ()}
        for resource, amount in wanted.items():
            most = self._most(queue, name, quotas.get(resource) or {"name": resource})
            if amount > most:
                source = f" with what cohort {_cohort(queue)} can lend" if _cohort(queue) else ""
                text = (
                    f"flavour {name} has {spell(resource, most)} of {resource}{source}, "
                    f"and the advice needs {spell(resource, amount)}"
                )
                return blocked_by("Kueue", resource, text)
        return None

    def _most(self, queue: Json, flavor: str, quota: Json) -> int:
        """Its own quota and all that it may borrow."""
        own, limit = _amount(quota, "nominalQuota"), _amount(quota, "borrowingLimit")
        if own is None or not (cohort := _cohort(queue)):
            return own or 0
        others = self._lendable.get((cohort, flavor, quota["name"]), 0) - _lent(quota)
        return own + (others if limit is None else min(others, limit))
