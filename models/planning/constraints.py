"""Where a pod may run: its own node constraints, and the pods that it may not run beside."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from models.devices.nvidia import PRODUCT_LABEL, product_for
from models.kube.placement import (
    HOSTNAME,
    Placement,
    anti_affinity_terms,
    label_keys,
    term_selects,
)
from models.planning.hosts import GpuNode
from models.planning.inventory import PodSet
from models.values import Json

AntiAffinity = frozenset[tuple[str, int]]
"""Topology keys, each with a pod set that must not share a value of it."""


def placement_key(placement: Placement) -> str:
    """Returns a key that is the same for placements that admit the same nodes."""
    parts = (placement.node_selector, placement.affinity.get("nodeAffinity"), placement.tolerations)
    return json.dumps(parts, sort_keys=True) if any(parts) else ""


class NodeFilter:
    """Finds the nodes that admit a pod. It checks one of each group of like nodes, to stay quick."""

    def __init__(self, hosts: Sequence[GpuNode]) -> None:
        self._hosts = hosts
        self._groups: dict[frozenset[str], list[list[int]]] = {}
        self._by_hostname: dict[str | None, list[int]] = defaultdict(list)
        for number, host in enumerate(hosts):
            self._by_hostname[host.node.labels.get(HOSTNAME)].append(number)

    def admitting(self, placement: Placement, profile: str | None, moving: bool) -> frozenset[int]:
        """Returns the hosts that would take the pod once they offer `profile`.

        A pod that is `moving` gets a new selector for its slice, so its old one does not bind it.
        """
        keys = label_keys(placement)
        selector = placement.node_selector
        moved = placement.for_any_slice() if moving else placement
        admitted: set[int] = set()
        pinned = (
            [[number] for number in self._by_hostname[selector[HOSTNAME]]] if HOSTNAME in selector else None
        )
        for group in self._grouped_by(keys) if pinned is None else pinned:
            host = self._hosts[group[0]]
            node, single = host.node, host.strategy == "single"
            if single and not host.fixed and PRODUCT_LABEL in keys and PRODUCT_LABEL in node.labels:
                product = {PRODUCT_LABEL: product_for(node.labels[PRODUCT_LABEL], profile)}
                node = node.model_copy(update={"labels": node.labels | product})
            if not node.unschedulable and node.admits(moved if single else placement):
                admitted.update(group)
        return frozenset(admitted)

    def _grouped_by(self, keys: frozenset[str]) -> list[list[int]]:
        if keys not in self._groups:
            groups = defaultdict(list)
            for number, host in enumerate(self._hosts):
                node = host.node
                name = node.name if HOSTNAME in keys else None
                state = (host.strategy, bool(host.fixed), node.unschedulable, str(node.taints), name)
                groups[(*state, *map(node.labels.get, keys))].append(number)
            self._groups[keys] = list(groups.values())
        return self._groups[keys]


def find_anti_affinity(pod_sets: Sequence[PodSet]) -> dict[int, AntiAffinity]:
    """Finds each pod set's required anti-affinity, which binds both sides whichever one states it."""
    placements = [(pod_set.lead.namespace, pod_set.lead.placement) for pod_set in pod_sets]
    by_label: dict[tuple[str, str], list[int]] = defaultdict(list)
    for number, (_, placement) in enumerate(placements):
        for label in placement.labels.items():
            by_label[label].append(number)
    anti_affinity: dict[int, set[tuple[str, int]]] = defaultdict(set)
    for number, (namespace, placement) in enumerate(placements):
        for term in anti_affinity_terms(placement.affinity):
            selector, key = term.get("labelSelector"), term.get("topologyKey") or HOSTNAME
            for other in _candidates(selector, by_label, len(placements)):
                theirs, labels = placements[other][0], placements[other][1].labels
                if term_selects(term, namespace, theirs, labels):
                    anti_affinity[number].add((key, other))
                    anti_affinity[other].add((key, number))
    return {number: frozenset(rules) for number, rules in anti_affinity.items()}


def _candidates(
    selector: Json | None, by_label: dict[tuple[str, str], list[int]], count: int
) -> Iterator[int]:
    if selector is None:
        return
    for label in (selector.get("matchLabels") or {}).items():
        yield from by_label.get(label, ())
        return
    for rule in selector.get("matchExpressions") or ():
        if rule.get("operator") == "In":
            for value in rule.get("values") or ():
                yield from by_label.get((rule.get("key"), value), ())
            return
    yield from range(count)
