"""The nodes as HAMi, KAI or Run:ai sees them, and the node and card that it gives to each new fraction."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache

from models.capacity.layouts import Layout, with_fractions
from models.devices.nvidia import WHOLE_GPU
from models.kube.nodes import BoundPod
from models.kube.shared_cards import SharedCards
from models.plan import FRACTION
from models.planning.demand import ClusterDemand, PodShape
from models.quantities import GIB
from models.refusals import Code, Refusal
from models.resize.sharing import ACROSS_NAMESPACES

_MOST_ACTIVITY = 1 + 1e-9  # of a card's pods together, each with its model's headroom

NO_ROOM = Refusal(Code.NO_ROOM, "No node that it may use has room for its fraction, CPU and memory.")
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
class NodeState:
    cards: SharedCards
    cores: float
    memory_gib: float
    owners: Counter[int] = field(default_factory=Counter)  # its pods, by pod set

    def copy(self) -> "NodeState":
        return replace(self, cards=self.cards.copy(), owners=self.owners.copy())

    def charge(self, owner: int, shape: PodShape, pods: int) -> None:
        self.cores -= pods * shape.cores
        self.memory_gib -= pods * shape.memory_gib
        self.owners[owner] += pods


class PackingScheduler:
    """Starts and stops the pods of a plan's pod sets. With `apart`, new fractions avoid other namespaces."""

    def __init__(self, demand: ClusterDemand, apart: bool) -> None:
        self._demand, self._apart = demand, apart
        self._pod_sets, self._hosts = demand.inventory.pod_sets, demand.inventory.hosts
        self._before: dict[int, NodeState] = {}
        self._owner_of: dict[int, tuple[int, BoundPod]] = {}  # by the id of a pod, which the pod keeps taken
        self.allowed = cache(self._allowed)
        pods = [list(others) for others in demand.inventory.other_pods]
        for owner, pod_set in enumerate(self._pod_sets):
            for n, pod in pod_set.bound_pods:
                pods[n].append(pod)
                self._owner_of[id(pod)] = owner, pod
        self.nodes = [
            NodeState(SharedCards(host.node, bound, host.model), host.cores, host.memory_gib)
            for host, bound in zip(self._hosts, pods, strict=True)
        ]
        for owner, pod_set in enumerate(self._pod_sets):
            for n in pod_set.hosts_now:
                self.nodes[n].charge(owner, demand.present[owner], 1)

    def shape(self, owner: int) -> PodShape:
        """Returns what the set's next pod asks for: the fraction that it has, or else the advised one."""
        present = self._demand.present[owner]
        return present if present.fraction else self._demand.advised[owner]

    def new_pod(self, owner: int) -> BoundPod:
        shape, pod_set = self.shape(owner), self._pod_sets[owner]
        gpu, has_one = shape.fraction, self._demand.present[owner].fraction
        assert gpu and gpu.share
        return BoundPod(
            namespace=pod_set.lead.namespace,
            cpu_cores=shape.cores,
            memory_bytes=round(shape.memory_gib * GIB),
            gpus={WHOLE_GPU: gpu.count} if gpu.scheduler == "hami" else {},
            kept_apart=any(pod.kept_apart for _, pod in pod_set.bound_pods) if has_one else self._apart,
        ).with_share(gpu.share)

    def best_host(self, owner: int, pod: BoundPod) -> int | None:
        """Picks as the scheduler does. HAMi takes the fullest node; KAI prefers one with a shared card."""

        def score(n: int) -> tuple[bool, float]:
            cards = self.nodes[n].cards
            return not pod.gpus and cards.card_for(pod) is not None, cards.fullness

        return max(self._hosts_with_room(owner, pod), key=score, default=None)

    def start(self, owner: int) -> int | Refusal:
        """Starts one more pod of the set, and says on which host."""
        pod = self.new_pod(owner)
        if (n := self.best_host(owner, pod)) is None:
            return NO_ROOM
        cards = self.nodes[n].cards
        neighbours = cards.cards[card].pods if (card := cards.card_for(pod)) else ()
        self._owner_of[id(pod)] = owner, pod
        if neighbours and sum(map(self._activity, (pod, *neighbours))) > _MOST_ACTIVITY:
            return _TOO_BUSY
        self._changing(n).cards.add(pod)
        self.nodes[n].charge(owner, self.shape(owner), 1)
        return n

    def stop(self, owner: int, n: int, pod: BoundPod) -> None:
        """Stops one of the pods that the set has today."""
        self._changing(n).cards.remove(pod)
        self.nodes[n].charge(owner, self._demand.present[owner], -1)

    def keep(self) -> None:
        """Keeps the starts and stops so far, so that `take_back` returns to this point."""
        self._before.clear()

    def take_back(self) -> None:
        for n, node in self._before.items():
            self.nodes[n] = node
        self.keep()

    def why_no_room(self, owner: int) -> Refusal:
        pod = self.new_pod(owner)
        with_others = pod.model_copy(update={"kept_apart": False})
        is_barred = self.best_host(owner, pod) is None and self.best_host(owner, with_others) is not None
        return _NODES_TAKEN if is_barred else NO_ROOM

    def in_company(self) -> set[int]:
        """Finds the pod sets of which any pod has a neighbour on its card."""
        cards = (card for node in self.nodes for card in node.cards.cards.values() if len(card.pods) > 1)
        known = (self._owner_of.get(id(pod)) for card in cards for pod in card.pods)
        return {owner for owner, _ in filter(None, known)}

    def layouts(self) -> dict[int, tuple[Layout, ...]]:
        """Gives the cards of each host that has fractions now, or had any before."""
        return {
            n: with_fractions(host.cards, node.cards.pods_by_card)
            for n, (host, node) in enumerate(zip(self._hosts, self.nodes, strict=True))
            if node.cards.cards or host.physical.shared_out
        }

    def _changing(self, n: int) -> NodeState:
        if n not in self._before:
            self._before[n] = self.nodes[n].copy()
        return self.nodes[n]

    def _allowed(self, owner: int) -> list[int]:
        """Lists the hosts that run the set's scheduler. A new fraction is pinned to one product of card."""
        demand, gpu = self._demand, self.shape(owner).fraction
        hosts = sorted(demand.allowed(owner, ((FRACTION, 1),)))
        if demand.constrained:
            hosts = [
                n for n in hosts if self._hosts[n].node.runs_hami == bool(gpu and gpu.scheduler == "hami")
            ]
        if demand.present[owner].fraction or not hosts:
            return hosts
        home = next((n for n in self._pod_sets[owner].hosts_now if n in hosts), hosts[0])
        return [n for n in hosts if self._hosts[n].node.product == self._hosts[home].node.product]

    def _hosts_with_room(self, owner: int, pod: BoundPod) -> Iterator[int]:
        barred = {
            (key, host.node.domain(key))
            for key, other in self._demand.anti_affinity.get(owner, ())
            for host, node in zip(self._hosts, self.nodes, strict=True)
            if node.owners[other] > 0 and host.node.domain(key) is not None
        }
        for n in self.allowed(owner):
            node = self.nodes[n]
            if (
                node.cores >= pod.cpu_cores - 1e-9
                and node.memory_gib >= pod.memory_bytes / GIB - 1e-9
                and not any(self._hosts[n].node.domain(key) == domain for key, domain in barred)
                and node.cards.has_room_for(pod)
                and not (pod.kept_apart and any(node.cards.strangers(pod.namespace)))
            ):
                yield n

    def _activity(self, pod: BoundPod) -> float:
        """Returns the most that a pod is taken to use: its cap, or else what was measured, or else all."""
        if pod.gpu_compute_percent or id(pod) not in self._owner_of:
            return pod.gpu_compute_percent / 100 or 1
        entry = self._pod_sets[self._owner_of[id(pod)][0]].lead
        need, peak = entry.outcome(self._demand.model).gpu_need, entry.observed.gpu_peak_share
        return need.compute_share if need else 1 if peak is None else peak
