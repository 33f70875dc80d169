"""Entries put back together as pods and owners: bills, nodes and quotas all count whole pods."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from models.kube.placement import Placement
from models.kube.pod_resources import Resources, pod_total
from models.report import Recommendation
from models.usage.workloads import Snapshot, Workload


@dataclass(frozen=True)
class Pod:
    """The containers of one top owner and role."""

    entries: tuple[Recommendation, ...]
    workloads: tuple[Workload | None, ...]  # the usage behind each entry

    @property
    def placement(self) -> Placement:
        return self.entries[0].placement

    def total(self, containers: Sequence[Resources]) -> Resources:
        """Returns what the pod asks for, given what the container of each entry does."""
        known = next(filter(None, self.workloads), None)
        overhead, budget = (known.pod_overhead, known.pod_budget) if known else (None, None)
        ordered = sorted(zip(self.entries, self.workloads, containers, strict=True), key=_start_order)
        return pod_total(((resources, entry.init) for entry, _, resources in ordered), overhead, budget)

    @property
    def replicas(self) -> int:
        """Counts the pods that must fit: at least one, for the next run of what is not running now."""
        return self.placement.replicas or 1

    @property
    def running(self) -> int:
        return 1 if self.placement.replicas is None else self.placement.replicas


def _start_order(container: tuple[Recommendation, Workload | None, Resources]) -> float:
    entry, workload, _ = container
    if workload and workload.start_order is not None:
        return workload.start_order
    return -1 if entry.init else math.inf


def owners_of(snapshot: Snapshot, entries: Iterable[Recommendation]) -> list[Sequence[Pod]]:
    """Groups entries by top owner, with a Pod for each of the owner's roles."""
    workloads = {workload.key: workload for workload in snapshot.workloads}
    owners: dict[tuple[str, str], dict[str | None, list[Recommendation]]] = {}
    for entry in entries:
        owners.setdefault((entry.kind, entry.name), {}).setdefault(entry.role, []).append(entry)
    return [
        [Pod(tuple(role), tuple(workloads.get(entry.key) for entry in role)) for role in roles.values()]
        for roles in owners.values()
    ]
