"""What each set of pods asks of the nodes, at its present or advised size, and which may take it."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

from models.capacity.layouts import Layout, layout_of, total
from models.devices.catalog import Catalog
from models.devices.nvidia import PRODUCT_LABEL, WHOLE_GPU, product_for
from models.kube.kueue_flavors import in_flavor
from models.kube.kueue_quotas import Holder
from models.kube.placement import (
    HOSTNAME,
    Placement,
    label_keys,
    owners_anti_affinity,
    term_selects,
)
from models.kube.pod_resources import Resources, pod_total
from models.plan import FRACTION, WHOLE
from models.planning.hosts import GpuNode
from models.planning.inventory import PodInventory, PodSet
from models.planning.problem import KEPT, PINNED, RESIZED, AntiAffinity, PodDemand, PodSetDemand, peak_pods
from models.planning.queue_flavors import QueueFlavors
from models.quantities import GIB
from models.report import Recommendation
from models.sizes import Gpu, ModelName, Size
from models.values import Json

Who = Literal["engine", "git", "owner"]
WHO: tuple[Who, ...] = ("engine", "git", "owner")


def who_moves(entry: Recommendation) -> Who:
    """Says who must act for the entry to get its new GPU."""
    restarts_work = entry.lifecycle != "service" and entry.kind != "CronJob"
    return "owner" if restarts_work or entry.is_doubtful else entry.changed_by or "engine"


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
        for term in owners_anti_affinity(placement.affinity):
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


class PodShape(NamedTuple):
    """One pod's totals. `needs` are the cards and slices that it has to itself."""

    needs: Layout
    cores: float
    memory_gib: float
    fraction: Gpu | None = None

    @property
    def whole_cards(self) -> int:
        return dict(self.needs).get(WHOLE, 0)


def shape_of(entries: Sequence[Recommendation], model: ModelName | None) -> PodShape:
    """Returns what a pod of these containers requests: as the model advises or, with none, today."""
    containers, fraction = [], None
    for entry in sorted(entries, key=lambda entry: not entry.init):
        size = entry.size(model) if model else entry.current
        requests = {"cpu": round((size.reserved_cores or 0) * 1000), "memory": size.reserved_bytes or 0}
        if (gpu := planned_gpu(entry, size)) and not (gpu.share or entry.claim):
            requests[gpu.profile or WHOLE] = gpu.count
        elif gpu and gpu.scheduler and gpu.share and (gpu.share.memory_mib or gpu.share.fraction):
            fraction = gpu
        containers.append((Resources(requests, {}), entry.init))
    pod = pod_total(containers).requests
    cores, memory_gib = pod.pop("cpu") / 1000, pod.pop("memory") / GIB
    return PodShape(layout_of(pod), cores, memory_gib, fraction)


def planned_gpu(entry: Recommendation, size: Size) -> Gpu | None:
    """Returns the GPU to plan for. It stays today's for a claim or a turn, and for an injected container."""
    injected = entry.target is not None and not entry.target.in_template
    is_planned = size.gpu is not None and (size.gpu.share is None or size.gpu.scheduler is not None)
    return size.gpu if is_planned and not injected else entry.current.gpu


class ClusterDemand:
    def __init__(
        self,
        inventory: PodInventory,
        model: ModelName,
        catalog: Catalog,
        flavors: QueueFlavors,
        constrained: bool = True,
    ) -> None:
        """Leaves out selectors and affinities unless `constrained`, as example nodes have no labels."""
        self.inventory, self.model, self.flavors = inventory, model, flavors
        self._find_model, self.constrained = cache(catalog.find), constrained
        self.node_filter = NodeFilter(inventory.hosts)
        self.anti_affinity = (
            find_anti_affinity(inventory.pod_sets + inventory.cpu_only_pod_sets) if constrained else {}
        )
        self._offers = [total(host.cards) for host in inventory.hosts]
        self._model_names = {host.node.name: host.model_name for host in inventory.hosts}
        self._capable: dict[object, frozenset[int]] = {}
        self._allowed: dict[object, frozenset[int]] = {}
        self._demands: dict[tuple[int, PodShape], tuple[PodSetDemand | None, list[PodDemand]]] = {}
        self.present = [shape_of(pod_set.entries, None) for pod_set in inventory.pod_sets]
        self.advised = [
            self._advised(pod_set, now) for pod_set, now in zip(inventory.pod_sets, self.present, strict=True)
        ]

    def _advised(self, pod_set: PodSet, now: PodShape) -> PodShape:
        shape = shape_of(pod_set.entries, self.model)
        if (shape.needs, shape.fraction) != (now.needs, now.fraction):
            return shape
        # The plan does not resize these, but someone may: there must be room either way.
        return now._replace(
            cores=max(now.cores, shape.cores), memory_gib=max(now.memory_gib, shape.memory_gib)
        )

    def moves(self, owner: int) -> bool:
        return self.advised[owner].needs != self.present[owner].needs

    def whole_cards_staying(self) -> Counter[int]:
        """Counts, by host, the whole cards of the pods that run there now and would still need them."""
        inventory = self.inventory
        staying = Counter({host: held[WHOLE] for host, held in inventory.unmanaged_devices.items()})
        for pod_set, *shapes in zip(inventory.pod_sets, self.present, self.advised, strict=True):
            for host in pod_set.hosts_now:
                staying[host] += min(shape.whole_cards for shape in shapes)
        return staying

    def pods(self, held_back: Collection[int]) -> list[PodDemand]:
        """Lists every pod that needs a node, with the pod sets in `held_back` at their present size."""
        pinned = [
            PodDemand(layout_of(held), frozenset([host]), PINNED, current_host=host)
            for host, held in self.inventory.unmanaged_devices.items()
        ]
        demands = []
        for owner in range(len(self.present)):
            demand, stuck = self.pod_set_demand(
                owner, (self.present if owner in held_back else self.advised)[owner]
            )
            demands += [demand] if demand else []
            pinned += stuck
        return pinned + peak_pods(demands, self.inventory.now)

    def pod_set_demand(self, owner: int, shape: PodShape) -> tuple[PodSetDemand | None, list[PodDemand]]:
        """Returns a pod set's demand, and its pods that are pinned to a node that would not readmit them."""
        if (owner, shape) not in self._demands:
            self._demands[owner, shape] = self._pod_set_demand(owner, shape) if shape.needs else (None, [])
        return self._demands[owner, shape]

    def _pod_set_demand(self, owner: int, shape: PodShape) -> tuple[PodSetDemand | None, list[PodDemand]]:
        pod_set, moving = self.inventory.pod_sets[owner], shape.needs != self.present[owner].needs
        anti_affinity = self.anti_affinity.get(owner, frozenset())
        planned = frozenset(rule for rule in anti_affinity if rule[1] < len(self.present))
        hosts = self.allowed(owner, shape.needs)
        if anti_affinity != planned:
            hosts -= self._anti_affine_hosts(anti_affinity - planned)
        priority = RESIZED if moving else KEPT
        pod = PodDemand(shape.needs, hosts, priority, owner, shape.cores, shape.memory_gib, planned)
        spans, current_hosts, stuck = [], [], []
        for first, last, current_host in pod_set.spans:
            if moving or current_host is None or current_host in hosts:
                spans.append((first, last))
                current_hosts += [] if moving or current_host is None else [current_host]
            elif not self.inventory.hosts[current_host].shared:
                only = frozenset([current_host])
                stuck.append(pod._replace(hosts=only, priority=PINNED, current_host=current_host))
        rolls = pod_set.lead.lifecycle == "service"
        return (PodSetDemand(pod, spans, current_hosts, rolls) if spans else None), stuck

    def card_of(self, owner: int) -> str | None:
        """Returns the model of card that the pod set was measured on; its size holds for no other."""
        lead = self.inventory.pod_sets[owner].lead
        if model := self._find_model(lead.gpu_model):
            return model.id
        names = (self._model_names.get(run.node or "") for run in reversed(lead.runs))
        return next(filter(None, names), lead.gpu_model if not self.constrained else None)

    def allowed(self, owner: int, needs: Layout) -> frozenset[int]:
        lead, moving = self.inventory.pod_sets[owner].lead, needs != self.present[owner].needs
        gpu = lead.size(self.model).gpu if moving else lead.current.gpu
        single = gpu is not None and gpu.resource == WHOLE_GPU
        profiles = tuple(profile for profile, _ in needs)
        card = self.card_of(owner)
        placements = self._placements(owner, moving)
        key = (card, profiles, single, moving, *map(placement_key, placements))
        if key not in self._allowed:
            hosts = self.capable(card, profiles)
            if self.constrained:
                profile = None if profiles[0] in (WHOLE, FRACTION) else profiles[0]
                admitting = (self.node_filter.admitting(each, profile, moving) for each in placements)
                hosts &= frozenset[int]().union(*admitting)
            if profiles not in ((WHOLE,), (FRACTION,)):
                # A pod spells its slice in one way, so it can use the nodes of one strategy only.
                alike = {n for n in hosts if (self.inventory.hosts[n].strategy == "single") == single}
                hosts = frozenset(alike) if alike or (self.constrained and not moving) else hosts
            self._allowed[key] = next((known for known in self._allowed.values() if known == hosts), hosts)
        return self._allowed[key]

    def queue_of(self, owner: int) -> Holder | None:
        lead = self.inventory.pod_sets[owner].lead
        return self.flavors.queues.get((lead.namespace, lead.placement.queue))

    def usable_flavors(self, owner: int, queue: Holder, moving: bool) -> list[str]:
        """Lists the flavors in which the queue could give the pod its advised or its present GPU."""
        lead = self.inventory.pod_sets[owner].lead
        gpu = planned_gpu(lead, lead.size(self.model) if moving else lead.current)
        assert gpu is not None
        placement = lead.placement
        if moving and gpu.resource == WHOLE_GPU:
            placement = placement.for_any_slice()
        elif moving:  # the resize adds this where the nodes have the taint
            tolerations = (*placement.tolerations, {"key": WHOLE_GPU, "operator": "Exists"})
            placement = placement.model_copy(update={"tolerations": tolerations})
        return self.flavors.usable(queue, placement, gpu.resource, gpu.count)

    def _placements(self, owner: int, moving: bool) -> list[Placement]:
        """Lists the pod's placement in each flavor that Kueue could give it. With none, it cannot move."""
        own = self.inventory.pod_sets[owner].lead.placement
        if (queue := self.queue_of(owner)) is None:
            return [own]
        found = [
            in_flavor(own, self.flavors.specs[name]) for name in self.usable_flavors(owner, queue, moving)
        ]
        return found if found or moving else [own]

    def capable(self, card: str | None, profiles: Sequence[str]) -> frozenset[int]:
        """Returns the hosts of that model, or of any, that offer these profiles now or once repartitioned."""
        key = (card, *profiles)
        if key not in self._capable:
            self._capable[key] = frozenset(
                number
                for number, host in enumerate(self.inventory.hosts)
                if card in (None, host.model_name) and _can_offer(host, self._offers[number], profiles)
            )
        return self._capable[key]

    def _anti_affine_hosts(self, anti_affinity: Iterable[tuple[str, int]]) -> set[int]:
        """Returns the hosts in the same domain as a running pod that holds no GPU, and so will not move."""
        hosts, barred = self.inventory.hosts, set[int]()
        for key, other in anti_affinity:
            spans = self.inventory.cpu_only_pod_sets[other - len(self.present)].spans
            taken = {hosts[host].node.domain(key) for _, _, host in spans if host is not None} - {None}
            barred.update(number for number, host in enumerate(hosts) if host.node.domain(key) in taken)
        return barred


def _can_offer(host: GpuNode, offers: Counter[str], profiles: Sequence[str]) -> bool:
    if host.shared or (host.strategy == "single" and len(profiles) > 1):
        return False
    if set(profiles) <= {WHOLE, FRACTION} and offers[WHOLE] + offers[FRACTION]:
        return True  # a card is whole again once its fractions have gone
    if host.fixed or host.model is None:
        return all(offers[profile] for profile in profiles)
    return set(profiles) <= {WHOLE, *(profile.name for profile in host.model.profiles)}
