"""What each set of pods asks of the nodes, at its present size or at the advised one."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from models.devices.catalog import Catalog
from models.devices.nvidia import WHOLE_GPU
from models.planning.census import Census, PodSet
from models.planning.constraints import Admission, find_rivals, placement_key
from models.planning.hosts import Host
from models.planning.layouts import WHOLE, Layout, layout_of, total
from models.planning.seats import KEPT, PINNED, RESIZED, Seat, Want, seats_for
from models.quantities import GIB
from models.report import Recommendation
from models.sizes import Gpu, ModelName, Size


class Shape(NamedTuple):
    """One pod's totals. Pods on a shared card need nothing that the plan lays out."""

    needs: Layout
    cores: float
    memory_gib: float


def shape_of(entries: Sequence[Recommendation], model: ModelName | None) -> Shape:
    """With no model, the present size. Init containers come last; each has the pod to itself."""
    needs: dict[str, int] = {}
    cores = memory = 0.0
    for entry in entries:
        size = entry.size(model) if model else entry.current
        gpu = planned_gpu(entry, size)
        if gpu and not gpu.share:
            held = needs.get(gpu.profile or WHOLE, 0)
            needs[gpu.profile or WHOLE] = max(held, gpu.count) if entry.init else held + gpu.count
        own_cores, own_memory = size.reserved_cores or 0, (size.reserved_bytes or 0) / GIB
        cores = max(cores, own_cores) if entry.init else cores + own_cores
        memory = max(memory, own_memory) if entry.init else memory + own_memory
    return Shape(tuple(sorted(needs.items())), cores, memory)


def planned_gpu(entry: Recommendation, size: Size) -> Gpu | None:
    """Fractions are packed by their own scheduler, and no patch reaches an injected container."""
    injected = entry.target is not None and not entry.target.in_template
    return entry.current.gpu if size.gpu is None or size.gpu.share or injected else size.gpu


class Demand:
    def __init__(self, census: Census, model: ModelName, catalog: Catalog, constrained: bool = True) -> None:
        """Without `constrained`, selectors and affinities are left out, for nodes that are only examples."""
        self.census, self.model = census, model
        self._find_model, self._constrained = cache(catalog.find), constrained
        self._admission = Admission(census.hosts)
        self._rivals = find_rivals(census.pod_sets + census.bystanders) if constrained else {}
        self._offers = [total(host.cards) for host in census.hosts]
        self._model_names = {host.node.name: host.model_name for host in census.hosts}
        self._able: dict[object, frozenset[int]] = {}
        self._allowed: dict[object, frozenset[int]] = {}
        self._wants: dict[tuple[int, Shape], tuple[Want | None, list[Seat]]] = {}
        self.present = [shape_of(each.entries, None) for each in census.pod_sets]
        self.advised = [
            self._advised(each, now) for each, now in zip(census.pod_sets, self.present, strict=True)
        ]

    def _advised(self, pod_set: PodSet, now: Shape) -> Shape:
        shape = shape_of(pod_set.entries, self.model)
        if shape.needs != now.needs:
            return shape
        # The plan does not resize these, but someone may: there must be room either way.
        return Shape(now.needs, max(now.cores, shape.cores), max(now.memory_gib, shape.memory_gib))

    def moves(self, owner: int) -> bool:
        return self.advised[owner].needs != self.present[owner].needs

    def seats(self, held_back: Collection[int]) -> list[Seat]:
        """Everything that needs a place, with the pod sets in `held_back` at their present size."""
        pinned = [
            Seat(layout_of(held), frozenset([host]), PINNED, home=host)
            for host, held in self.census.outsiders.items()
        ]
        wants = []
        for owner in range(len(self.present)):
            want, stuck = self.want(owner, (self.present if owner in held_back else self.advised)[owner])
            wants += [want] if want else []
            pinned += stuck
        return pinned + seats_for(wants, self.census.now)

    def want(self, owner: int, shape: Shape) -> tuple[Want | None, list[Seat]]:
        """With it, the pods that are on a node that would not take them again: those stay put."""
        if (owner, shape) not in self._wants:
            self._wants[owner, shape] = self._want(owner, shape) if shape.needs else (None, [])
        return self._wants[owner, shape]

    def _want(self, owner: int, shape: Shape) -> tuple[Want | None, list[Seat]]:
        pod_set, moving = self.census.pod_sets[owner], shape.needs != self.present[owner].needs
        rivals = self._rivals.get(owner, frozenset())
        planned = frozenset(each for each in rivals if each[1] < len(self.present))
        hosts = self.allowed(owner, shape.needs)
        if rivals != planned:
            hosts -= self._beside(rivals - planned)
        rank = RESIZED if moving else KEPT
        seat = Seat(shape.needs, hosts, rank, owner, shape.cores, shape.memory_gib, planned)
        spans, homes, stuck = [], [], []
        for first, last, home in pod_set.spans:
            if moving or home is None or home in hosts:
                spans.append((first, last))
                homes += [] if moving or home is None else [home]
            elif not self.census.hosts[home].shared:
                stuck.append(seat._replace(hosts=frozenset([home]), rank=PINNED, home=home))
        return Want(seat, spans, homes, pod_set.lead.lifecycle == "service") if spans else None, stuck

    def card_of(self, owner: int) -> str | None:
        """The model that it was measured on, which is the only one that its size holds for."""
        lead = self.census.pod_sets[owner].lead
        if model := self._find_model(lead.gpu_model):
            return model.id
        names = (self._model_names.get(run.node or "") for run in reversed(lead.runs))
        return next(filter(None, names), lead.gpu_model if not self._constrained else None)

    def allowed(self, owner: int, needs: Layout) -> frozenset[int]:
        lead, moving = self.census.pod_sets[owner].lead, needs != self.present[owner].needs
        gpu = lead.size(self.model).gpu if moving else lead.current.gpu
        single = gpu is not None and gpu.resource == WHOLE_GPU
        profiles = tuple(profile for profile, _ in needs)
        card = self.card_of(owner)
        key = (card, profiles, single, moving, placement_key(lead.placement))
        if key not in self._allowed:
            hosts = self.able(card, profiles)
            if self._constrained:
                profile = None if profiles[0] == WHOLE else profiles[0]
                hosts &= self._admission.admitting(lead.placement, profile, moving)
            if profiles != (WHOLE,):
                # A pod spells its slice in one way, so it can use the nodes of one strategy only.
                alike = {each for each in hosts if (self.census.hosts[each].strategy == "single") == single}
                hosts = frozenset(alike) if alike or (self._constrained and not moving) else hosts
            self._allowed[key] = next((each for each in self._allowed.values() if each == hosts), hosts)
        return self._allowed[key]

    def able(self, card: str | None, profiles: Sequence[str]) -> frozenset[int]:
        """The hosts of that model, or of any, that offer these profiles or can be cut into them."""
        key = (card, *profiles)
        if key not in self._able:
            self._able[key] = frozenset(
                number
                for number, host in enumerate(self.census.hosts)
                if card in (None, host.model_name) and _can_offer(host, self._offers[number], profiles)
            )
        return self._able[key]

    def _beside(self, rivals: Iterable[tuple[str, int]]) -> set[int]:
        """The hosts in the same domain as a running pod that holds no GPU, and so will not move."""
        hosts, barred = self.census.hosts, set[int]()
        for key, other in rivals:
            spans = self.census.bystanders[other - len(self.present)].spans
            taken = {hosts[home].node.domain(key) for _, _, home in spans if home is not None} - {None}
            barred.update(number for number, host in enumerate(hosts) if host.node.domain(key) in taken)
        return barred


def _can_offer(host: Host, offers: Counter[str], profiles: Sequence[str]) -> bool:
    if host.shared or (host.strategy == "single" and len(profiles) > 1):
        return False
    if host.fixed or host.model is None:
        return all(offers[profile] for profile in profiles)
    return set(profiles) <= {WHOLE, *(profile.name for profile in host.model.profiles)}
