"""Divides cards into fractions, for the solver to pack whole cards and slices around.

We choose a node's slices, but the scheduler chooses each fraction's card. So this does not look for the best
packing. It plays the moves through as a packing scheduler would place them, and keeps those that gain.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from models.automation import MAX_PODS
from models.capacity.layouts import Layout
from models.devices.catalog import cards_held
from models.devices.schedulers import TITLES
from models.kube.nodes import BoundPod
from models.planning.demand import WHO, ClusterDemand, Who, who_moves
from models.planning.hosts import GpuNode
from models.planning.inventory import OwnerKey
from models.planning.packing_scheduler import NO_ROOM, PackingScheduler
from models.planning.problem import KEPT, PodDemand, PodSetDemand, most_running
from models.refusals import Code, Refusal
from models.resize.sharing import beside_strangers

_MOST_MOVES_PLAYED = 3000  # in all, in the search for pods that would be alone
_ALONE = Refusal(Code.NO_GAIN, "No other pod would share its card, so a fraction would free nothing.")


@dataclass
class SharedOut:
    """The cards that fractions take, once the moves to them are made."""

    hosts: list[GpuNode]  # at the peak, with what the fractions leave of their cards, CPU and memory
    layouts: dict[Who, dict[int, tuple[Layout, ...]]]  # by host, after the moves of each and of those before
    declined: dict[int, Refusal] = field(default_factory=dict)  # by pod set
    moves: dict[int, list[int]] = field(default_factory=dict)  # in their order: each pod's host
    waves: dict[int, int] = field(default_factory=dict)
    cramped: list[int] = field(default_factory=list)  # those whose old pod must go before the new one fits
    need_help: set[OwnerKey] = field(default_factory=set)  # those that wait for such a move, or are one


def share_out(demand: ClusterDemand, *, moving: bool, apart: bool) -> SharedOut:
    """Places every fraction. Without `moving` all keep their size; with `apart` namespaces share no node."""
    if not any(shape.fraction for shape in (*demand.present, *demand.advised)):
        return SharedOut(list(demand.inventory.hosts), {who: {} for who in WHO})
    wanting = [
        owner
        for owner, shape in enumerate(demand.advised)
        if moving and shape.fraction and not demand.present[owner].fraction
    ]
    best = _played(demand, wanting, {}, apart)
    # A pod that ends up alone may still be needed, as when its move frees the first card for the others.
    tries = [best.alone()]
    for _ in range(max(_MOST_MOVES_PLAYED // (len(wanting) + 100), 1)):
        if not (tries and (left_out := tries.pop(0))):
            break
        other = _played(demand, wanting, best.result.declined | dict.fromkeys(left_out, _ALONE), apart)
        if other.cards_taken <= best.cards_taken:
            best, tries = other, [other.alone()]
        elif len(left_out) > 1:
            tries += ([owner] for owner in left_out)
    return replace(best.result, hosts=best.hosts_left())


def _played(
    demand: ClusterDemand, wanting: Sequence[int], declined: dict[int, Refusal], apart: bool
) -> "_Rehearsal":
    """Makes the moves, and then adds the pods of the peak. A move that lacks room for those is left out."""
    while True:
        rehearsal = _Rehearsal(demand, apart, declined)
        rehearsal.move([owner for owner in wanting if owner not in declined])
        if not (crowded := rehearsal.add_peak()):
            return rehearsal
        declined = declined | dict.fromkeys(crowded, NO_ROOM)


class _Rehearsal:
    """One run through the moves, in which pods are replaced as the engine replaces them."""

    def __init__(self, demand: ClusterDemand, apart: bool, declined: dict[int, Refusal]) -> None:
        self._demand, self._apart, self._scheduler = demand, apart, PackingScheduler(demand, apart)
        self._pod_sets, self._hosts = demand.inventory.pod_sets, demand.inventory.hosts
        self.result = SharedOut([], {}, dict(declined))
        self._wave = 0
        self._stopping: list[tuple[int, int, BoundPod]] = []  # the wave's old pods, with their set and host

    @property
    def cards_taken(self) -> int:
        """Counts the shared cards, and the whole ones that the declined pods keep."""
        kept = sum(self._demand.present[n].whole_cards * self._peak(n) for n in self.result.declined)
        return kept + sum(len(node.cards.cards) for node in self._scheduler.nodes)

    def alone(self) -> list[int]:
        """Lists the moved pod sets none of whose pods has a neighbour."""
        in_company = self._scheduler.in_company()
        return [owner for owner in self.result.moves if owner not in in_company]

    def move(self, owners: Iterable[int]) -> None:
        """Makes the moves, the largest first, in waves whose new pods all start before the old ones stop."""
        due = {owner: who_moves(self._pod_sets[owner].lead) for owner in owners}
        for who in WHO:
            own = (owner for owner, mover in due.items() if mover == who)
            queue, put_off = deque(sorted(own, key=self._card_share, reverse=True)), set[int]()
            while queue:
                host = self._next_host(owner := queue.popleft())
                # A node whose whole cards stay taken stays the fullest, and so gets the next fractions too.
                if (host is None or host in self._pod_sets[owner].hosts_now) and owner not in put_off:
                    put_off.add(owner)
                    queue.append(owner)
                elif (why := self._objection(owner) or self._replace_pods(owner, who)) is None:
                    self.result.waves[owner] = self._wave
                elif why is NO_ROOM and who != "owner":  # a person can still make room for it
                    due[owner] = "owner"
                    self.result.need_help.add(self._pod_sets[owner].lead.key[:3])
                else:
                    self.result.declined[owner] = (
                        self._scheduler.why_no_room(owner) if why is NO_ROOM else why
                    )
            self._end_wave()
            self.result.layouts[who] = self._scheduler.layouts()

    def add_peak(self) -> list[int]:
        """Adds the pods that run at each set's own peak, and lists the moves for which those lack room."""
        crowded, moves = [], self.result.moves
        for owner in self._sharing():
            for _ in range(self._peak(owner) - len(self._pod_sets[owner].hosts_now)):
                if isinstance(host := self._scheduler.start(owner), Refusal):
                    crowded += [owner] if owner in moves else []
                    break
                moves.get(owner, []).append(host)
        return crowded

    def hosts_left(self) -> list[GpuNode]:
        """Returns the hosts with the cards, CPU and memory that the fractions leave."""
        hosts, at_peak, sharing = [], self._scheduler.layouts(), set(self._sharing())
        for n, (host, node) in enumerate(zip(self._hosts, self._scheduler.nodes, strict=True)):
            own = [
                (self._scheduler.shape(owner), node.owners[owner]) for owner in sharing & node.owners.keys()
            ]
            cores = max(host.cores - sum(shape.cores * pods for shape, pods in own), 0)
            memory = max(host.memory_gib - sum(shape.memory_gib * pods for shape, pods in own), 0)
            is_touched = any(n in layouts for layouts in (at_peak, *self.result.layouts.values()))
            fixed = host.fixed or ("gets fractions of its cards" if is_touched else None)
            hosts.append(
                replace(host, cards=at_peak.get(n, host.cards), fixed=fixed, cores=cores, memory_gib=memory)
            )
        return hosts

    def _sharing(self) -> list[int]:
        """Lists the pod sets that had a fraction, and then those that have been given one."""
        return [*(n for n, shape in enumerate(self._demand.present) if shape.fraction), *self.result.moves]

    def _next_host(self, owner: int) -> int | None:
        """Finds the host of the set's first new pod. The wave ends first, unless it could fill that card.

        A card that a wave leaves half empty stays so, once the wave's old pods free one on a fuller node.
        """
        scheduler = self._scheduler
        pod, room = scheduler.new_pod(owner), MAX_PODS - len(self._stopping)
        if (n := scheduler.best_host(owner, pod)) is not None and room:
            cards = scheduler.nodes[n].cards
            if not self._stopping or cards.card_for(pod) or room * max(cards.portion(pod)) >= 1:
                return n
        self._end_wave()
        return scheduler.best_host(owner, pod)

    def _end_wave(self) -> None:
        self._wave += bool(self._stopping)
        while self._stopping:
            self._scheduler.stop(*self._stopping.pop())

    def _replace_pods(self, owner: int, who: Who) -> Refusal | None:
        """Replaces the set's pods, or changes nothing. Only a person lets an old pod stop first."""
        scheduler, old_pods = self._scheduler, self._pod_sets[owner].bound_pods
        hosts, is_cramped = [], False
        scheduler.keep()
        for number, (n, old) in enumerate(old_pods, 1):
            if (host := scheduler.start(owner)) is NO_ROOM and who == "owner":
                scheduler.stop(owner, n, old)
                host, is_cramped = scheduler.start(owner), True
            elif number < len(old_pods):
                scheduler.stop(owner, n, old)
            elif not isinstance(host, Refusal):
                self._stopping.append((owner, n, old))
            if isinstance(host, Refusal):
                scheduler.take_back()
                return host
            hosts.append(host)
        self.result.moves[owner] = hosts
        self.result.cramped += [owner] if is_cramped else []
        return None

    def _objection(self, owner: int) -> Refusal | None:
        pod_set, allowed = self._pod_sets[owner], self._scheduler.allowed(owner)
        gpu, namespace = self._demand.advised[owner].fraction, pod_set.lead.namespace
        assert gpu and gpu.scheduler
        if sum(bool(entry.current.gpu) for entry in pod_set.entries) > 1:
            return Refusal(Code.CANNOT_RESIZE, "Several of its containers ask for a GPU.")
        if not allowed:
            return Refusal(
                Code.NOT_OFFERED, f"No node that it may use is seen to run {TITLES[gpu.scheduler]}."
            )
        if not self._demand.constrained:
            return None
        if any(self._hosts[n].node.occupants is None for n in allowed):
            cause = "The report does not list the other pods on its nodes."
            return Refusal(Code.UNCHECKED, cause, "Make it with an account that can list pods everywhere.")
        strangers = (pod for n in allowed for pod in self._scheduler.nodes[n].cards.strangers(namespace))
        return beside_strangers() if self._apart and not all(pod.kept_apart for pod in strangers) else None

    def _card_share(self, owner: int) -> float:
        gpu, hosts = self._demand.advised[owner].fraction, self._scheduler.allowed(owner)
        return (gpu and hosts and cards_held(gpu, self._hosts[hosts[0]].model)) or 0

    def _peak(self, owner: int) -> int:
        pod_set = self._pod_sets[owner]
        spans, rolls = [span[:2] for span in pod_set.spans], pod_set.lead.lifecycle == "service"
        pods = PodSetDemand(PodDemand((), frozenset(), KEPT), spans, (), rolls)
        return most_running(pods, self._demand.inventory.now)
