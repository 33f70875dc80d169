"""Divides cards into fractions, for the solver to pack whole cards and slices around.

We choose a node's slices, but the scheduler chooses each fraction's card. So this does not look for the best
packing. It plays the moves through as a packing scheduler would place them, and keeps those that gain.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from models.automation import MAX_PODS
from models.capacity.layouts import Layout, with_fractions
from models.devices.catalog import cards_held
from models.devices.nvidia import WHOLE_GPU
from models.devices.schedulers import TITLES
from models.kube.nodes import BoundPod
from models.kube.shared_cards import SharedCards
from models.plan import FRACTION
from models.planning.demand import WHO, ClusterDemand, PodShape, Who, who_moves
from models.planning.hosts import GpuNode
from models.planning.problem import KEPT, PodDemand, PodSetDemand, most_running
from models.quantities import GIB
from models.refusals import Code, Refusal
from models.resize.sharing import ACROSS_NAMESPACES, beside_strangers

MOST_ACTIVITY = 1.0
"""What a card's pods may add up to, each with its model's headroom. So their own figures stay below 87%."""

_SINGLE_TRIES = 6
_ALONE = Refusal(Code.NO_GAIN, "No other pod would share its card, so a fraction would free nothing.")
_NO_ROOM = Refusal(Code.NO_ROOM, "No node that it may use has room for its fraction, CPU and memory.")
_NODES_TAKEN = Refusal(
    Code.NOT_ISOLATED,
    "Only nodes on which another namespace shares cards have room for its fraction.",
    f"Free a card on another node, or accept {ACROSS_NAMESPACES} too.",
)
_TOO_BUSY = Refusal(
    Code.TOO_BUSY,
    "Its scheduler would put it on a card whose pods are too busy for it, or whose activity is not known.",
    "Give those pods fractions that cover their activity.",
)


@dataclass
class SharedOut:
    """The cards that fractions take, once the moves to them are made."""

    hosts: list[GpuNode]  # at the peak, with what the fractions leave of their cards, CPU and memory
    layouts: dict[Who, dict[int, tuple[Layout, ...]]]  # by host, after the moves of each and of those before
    moves: dict[int, list[int]] = field(default_factory=dict)  # by pod set, in their order: each pod's host
    waves: dict[int, int] = field(default_factory=dict)  # by pod set
    declined: dict[int, Refusal] = field(default_factory=dict)
    cramped: list[int] = field(default_factory=list)  # those whose old pod must go before the new one fits


def share_out(demand: ClusterDemand, *, moving: bool, apart: bool) -> SharedOut:
    """Places every fraction. Without `moving` all keep their size; with `apart` namespaces share no node."""
    if not any(shape.fraction for shape in (*demand.present, *demand.advised)):
        return SharedOut(list(demand.inventory.hosts), {who: {} for who in WHO})
    wanting = [
        owner
        for owner, shape in enumerate(demand.advised)
        if moving and shape.fraction and shape.fraction != demand.present[owner].fraction
    ]
    best = _played(demand, wanting, {}, apart)
    # A pod that ends up alone may still be needed, as when its move frees the first card for the others.
    while alone := best.alone():
        for left_out in (alone, *([owner] for owner in alone[:_SINGLE_TRIES] if len(alone) > 1)):
            other = _played(demand, wanting, best.declined | dict.fromkeys(left_out, _ALONE), apart)
            if other.cards_taken <= best.cards_taken:
                best = other
                break
        else:
            break
    return best.result()


def _played(
    demand: ClusterDemand, wanting: Sequence[int], declined: dict[int, Refusal], apart: bool
) -> "_Scheduler":
    """Makes the moves, and then adds the pods of the peak. A move that lacks room for those is left out."""
    while True:
        scheduler = _Scheduler(demand, apart, dict(declined))
        scheduler.move([owner for owner in wanting if owner not in declined])
        if not (crowded := scheduler.add_peak()):
            return scheduler
        declined = declined | dict.fromkeys(crowded, _NO_ROOM)


@dataclass
class _Node:
    cards: SharedCards
    cores: float
    memory_gib: float
    owners: Counter[int] = field(default_factory=Counter)  # its pods, by pod set

    def copy(self) -> "_Node":
        return replace(self, cards=self.cards.copy(), owners=self.owners.copy())


class _Scheduler:
    """The nodes as a packing scheduler sees them, while pods are replaced as the engine replaces them."""

    def __init__(self, demand: ClusterDemand, apart: bool, declined: dict[int, Refusal]) -> None:
        self._demand, self._apart, self.declined = demand, apart, declined
        self._pod_sets, self._hosts = demand.inventory.pod_sets, demand.inventory.hosts
        self._moves: dict[int, list[int]] = {}
        self._moving: set[int] = set()  # those whose next pod has the advised size
        self._cramped: list[int] = []
        self._wave, self._waves = 0, dict[int, int]()
        self._stopping: list[
            tuple[int, int, BoundPod]
        ] = []  # the wave's old pods, each with its set and host
        self._layouts: dict[Who, dict[int, tuple[Layout, ...]]] = {}
        self._owner_of: dict[int, tuple[int, BoundPod]] = {}  # by the id of a pod, which the pod keeps taken
        pods = {n: list(others) for n, others in enumerate(demand.inventory.other_pods)}
        for owner, pod_set in enumerate(self._pod_sets):
            for n, pod in pod_set.bound_pods:
                pods[n].append(pod)
                self._owner_of[id(pod)] = owner, pod
        self._nodes = [
            _Node(SharedCards(host.node, pods[n], host.model), host.cores, host.memory_gib)
            for n, host in enumerate(self._hosts)
        ]
        for owner, pod_set in enumerate(self._pod_sets):
            for n in pod_set.hosts_now:
                self._charge(n, owner, 1)

    @property
    def cards_taken(self) -> int:
        """Counts the shared cards, and the whole ones that the declined pods keep."""
        kept = sum(self._demand.present[owner].whole_cards * self._peak(owner) for owner in self.declined)
        return kept + sum(len(node.cards.cards) for node in self._nodes)

    def alone(self) -> list[int]:
        """Lists the pod sets that give up whole cards, and none of whose pods has a neighbour."""
        shared = (pods for node in self._nodes for pods in node.cards.cards.values() if len(pods) > 1)
        in_company = {
            self._owner_of[id(pod)][0] for pods in shared for pod in pods if id(pod) in self._owner_of
        }
        return [n for n in self._moves if n not in in_company and not self._demand.present[n].fraction]

    def move(self, owners: Collection[int]) -> None:
        """Makes the moves, the largest first, in waves whose new pods all start before the old ones stop."""
        self._moving = set(owners)
        for who in WHO:
            own = [owner for owner in owners if who_moves(self._pod_sets[owner].lead) == who]
            queue, put_off = deque(sorted(own, key=self._card_share, reverse=True)), set[int]()
            while queue:
                host = self._next_host(owner := queue.popleft())
                # A node whose whole cards stay taken stays the fullest, and so gets the next fractions too.
                if (host is None or host in self._pod_sets[owner].hosts_now) and owner not in put_off:
                    put_off.add(owner)
                    queue.append(owner)
                else:
                    self._try_move(owner)
            self._end_wave()
            self._layouts[who] = self._present_layouts()
        self._moving = set(self._moves)

    def _next_host(self, owner: int) -> int | None:
        """Finds the host of the set's first new pod. The wave ends first, unless it could fill that card.

        A card that a wave leaves half empty stays so, once the wave's old pods free one on a fuller node.
        """
        pod, room = self._new_pod(owner), MAX_PODS - len(self._stopping)
        if (n := self._best_host(owner, pod)) is not None and room:
            cards = self._nodes[n].cards
            if not self._stopping or cards.card_for(pod) or room * max(cards.portion(pod)) >= 1:
                return n
        self._end_wave()
        return self._best_host(owner, pod)

    def _end_wave(self) -> None:
        self._wave += bool(self._stopping)
        while self._stopping:
            self._stop(*self._stopping.pop())

    def _stop(self, owner: int, n: int, old: BoundPod) -> None:
        self._nodes[n].cards.remove(old)
        self._charge(n, owner, -1, is_old=True)

    def add_peak(self) -> list[int]:
        """Adds the pods that run at each set's own peak, and lists the moves for which those lack room."""
        crowded = []
        sharing = (owner for owner, shape in enumerate(self._demand.present) if shape.fraction)
        for owner in dict.fromkeys((*sharing, *self._moves)):
            for _ in range(self._peak(owner) - len(self._pod_sets[owner].hosts_now)):
                if isinstance(host := self._start(owner), Refusal):
                    crowded += [owner] if owner in self._moves else []
                    break
                self._moves.get(owner, []).append(host)
        return crowded

    def result(self) -> SharedOut:
        hosts, at_peak = [], self._present_layouts()
        for n, (host, node) in enumerate(zip(self._hosts, self._nodes, strict=True)):
            own = ((self._shape(owner), pods) for owner, pods in node.owners.items())
            shapes = [(shape, pods) for shape, pods in own if shape.fraction]
            cores = max(host.cores - sum(shape.cores * pods for shape, pods in shapes), 0)
            memory = max(host.memory_gib - sum(shape.memory_gib * pods for shape, pods in shapes), 0)
            is_touched = any(n in layouts for layouts in (at_peak, *self._layouts.values()))
            fixed = host.fixed or ("gets fractions of its cards" if is_touched else None)
            hosts.append(
                replace(host, cards=at_peak.get(n, host.cards), fixed=fixed, cores=cores, memory_gib=memory)
            )
        return SharedOut(hosts, self._layouts, self._moves, self._waves, self.declined, self._cramped)

    def _try_move(self, owner: int) -> None:
        """Replaces the set's pods, each new one starting before an old one stops, or changes nothing."""
        if why := self._objection(owner):
            self.declined[owner] = why
            return
        pod_set, is_cramped = self._pod_sets[owner], False
        before = {n: self._nodes[n].copy() for n in {*self._allowed(owner), *pod_set.hosts_now}}
        self._moves[owner] = []
        for number, (n, old) in enumerate(pod_set.bound_pods, 1):
            if (host := self._start(owner)) is _NO_ROOM:
                self._stop(owner, n, old)
                host, is_cramped = self._start(owner), True
            elif number < len(pod_set.bound_pods):
                self._stop(owner, n, old)
            elif not isinstance(host, Refusal):
                self._stopping.append((owner, n, old))
            if isinstance(host, Refusal):
                self._nodes = [before.get(n, node) for n, node in enumerate(self._nodes)]
                self.declined[owner] = self._why_no_room(owner) if host is _NO_ROOM else host
                del self._moves[owner]
                return
            self._moves[owner].append(host)
        self._waves[owner] = self._wave
        self._cramped += [owner] if is_cramped else []

    def _objection(self, owner: int) -> Refusal | None:
        pod_set, allowed = self._pod_sets[owner], self._allowed(owner)
        gpu, namespace = self._demand.advised[owner].fraction, pod_set.lead.namespace
        assert gpu and gpu.scheduler
        if sum(bool(entry.current.gpu) for entry in pod_set.entries) > 1:
            return Refusal(Code.CANNOT_RESIZE, "Several of its containers ask for a GPU.")
        if not allowed:
            return Refusal(
                Code.NOT_OFFERED, f"No node that it may use is seen to run {TITLES[gpu.scheduler]}."
            )
        if self._demand.constrained and any(self._hosts[n].node.occupants is None for n in allowed):
            cause = "The report does not list the other pods on its nodes."
            return Refusal(Code.UNCHECKED, cause, "Make it with an account that can list pods everywhere.")
        if self._apart and not self._demand.present[owner].fraction:
            reach = self._demand.node_filter.admitting(pod_set.lead.placement, None, moving=False)
            strangers = (pod for n in reach for pod in self._nodes[n].cards.strangers(namespace))
            if self._demand.constrained and not all(pod.kept_apart for pod in strangers):
                return beside_strangers()
        return None

    def _why_no_room(self, owner: int) -> Refusal:
        pod = self._new_pod(owner)
        with_others = pod.model_copy(update={"kept_apart": False})
        is_barred = self._best_host(owner, pod) is None and self._best_host(owner, with_others) is not None
        return _NODES_TAKEN if is_barred else _NO_ROOM

    def _start(self, owner: int) -> int | Refusal:
        """Starts one more pod of the set, and says on which host."""
        pod = self._new_pod(owner)
        if (n := self._best_host(owner, pod)) is None:
            return _NO_ROOM
        cards = self._nodes[n].cards
        neighbours = cards.cards[card] if (card := cards.card_for(pod)) else ()
        self._owner_of[id(pod)] = owner, pod
        if neighbours and sum(map(self._activity, (pod, *neighbours))) > MOST_ACTIVITY + 1e-9:
            return _TOO_BUSY
        cards.add(pod)
        self._charge(n, owner, 1)
        return n

    def _best_host(self, owner: int, pod: BoundPod) -> int | None:
        """Picks as the scheduler does. HAMi takes the fullest node; KAI prefers one with a shared card."""

        def score(n: int) -> tuple[bool, float]:
            cards = self._nodes[n].cards
            return not pod.gpus and cards.card_for(pod) is not None, cards.fullness

        return max(self._hosts_with_room(owner, pod), key=score, default=None)

    def _hosts_with_room(self, owner: int, pod: BoundPod) -> Iterator[int]:
        barred = {
            (key, host.node.domain(key))
            for key, other in self._demand.anti_affinity.get(owner, ())
            for host, node in zip(self._hosts, self._nodes, strict=True)
            if node.owners[other] > 0 and host.node.domain(key) is not None
        }
        for n in self._allowed(owner):
            node = self._nodes[n]
            if (
                node.cores >= pod.cpu_cores - 1e-9
                and node.memory_gib >= pod.memory_bytes / GIB - 1e-9
                and not any(self._hosts[n].node.domain(key) == domain for key, domain in barred)
                and node.cards.has_room_for(pod)
                and not (pod.kept_apart and node.cards.strangers(pod.namespace or ""))
            ):
                yield n

    def _allowed(self, owner: int) -> list[int]:
        demand = self._demand
        gpu = demand.advised[owner].fraction or demand.present[owner].fraction
        hosts = sorted(demand.allowed(owner, ((FRACTION, 1),)))
        needs_hami = gpu is not None and gpu.scheduler == "hami"
        return [n for n in hosts if not demand.constrained or self._hosts[n].node.runs_hami == needs_hami]

    def _new_pod(self, owner: int) -> BoundPod:
        present = self._demand.present[owner]
        shape = self._demand.advised[owner] if owner in self._moving else present
        gpu, pod_set = shape.fraction, self._pod_sets[owner]
        assert gpu and gpu.share
        is_apart = any(pod.kept_apart for _, pod in pod_set.bound_pods) if present.fraction else self._apart
        return BoundPod(
            namespace=pod_set.lead.namespace,
            cpu_cores=shape.cores,
            memory_bytes=round(shape.memory_gib * GIB),
            gpus={WHOLE_GPU: gpu.count} if gpu.scheduler == "hami" else {},
            kept_apart=is_apart,
        ).with_share(gpu.share)

    def _activity(self, pod: BoundPod) -> float:
        """Returns the most that a pod is taken to use: its cap, or else what was measured, or else all."""
        if pod.gpu_compute_percent or id(pod) not in self._owner_of:
            return pod.gpu_compute_percent / 100 or 1
        entry = self._pod_sets[self._owner_of[id(pod)][0]].lead
        need, peak = entry.outcome(self._demand.model).gpu_need, entry.observed.gpu_peak_share
        return need.compute_share if need else 1 if peak is None else peak

    def _card_share(self, owner: int) -> float:
        gpu, hosts = self._demand.advised[owner].fraction, self._allowed(owner)
        return (gpu and hosts and cards_held(gpu, self._hosts[hosts[0]].model)) or 0

    def _shape(self, owner: int) -> PodShape:
        return (self._demand.advised if owner in self._moves else self._demand.present)[owner]

    def _charge(self, n: int, owner: int, pods: int, *, is_old: bool = False) -> None:
        node, shape = self._nodes[n], self._demand.present[owner] if is_old else self._shape(owner)
        node.cores -= pods * shape.cores
        node.memory_gib -= pods * shape.memory_gib
        node.owners[owner] += pods

    def _peak(self, owner: int) -> int:
        pod_set = self._pod_sets[owner]
        spans, rolls = [span[:2] for span in pod_set.spans], pod_set.lead.lifecycle == "service"
        pods = PodSetDemand(PodDemand((), frozenset(), KEPT), spans, (), rolls)
        return most_running(pods, self._demand.inventory.now)

    def _present_layouts(self) -> dict[int, tuple[Layout, ...]]:
        """Gives the cards of each host that has fractions now, or had any before."""
        return {
            n: with_fractions(host.cards, node.cards.pods_by_card)
            for n, (host, node) in enumerate(zip(self._hosts, self._nodes, strict=True))
            if node.cards.cards or host.physical.shared_out
        }
