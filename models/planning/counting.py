"""The cards in use before and after a plan, and who must act for each of those that come free.

Nothing here is a peak: both counts are of the pods that run now, so the API server can confirm them.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from models.capacity.cards import NodeCards, cards_in_use
from models.capacity.layouts import WHOLE_CARD, Layout
from models.findings import FindingCode
from models.kube.waits import Waiting
from models.plan import WHOLE, Gain, Move
from models.planning.demand import ClusterDemand, Who, who_moves
from models.planning.fitting import FittedPlan
from models.planning.hosts import GpuNode
from models.planning.inventory import OwnerKey, PodSet
from models.planning.problem import PodDemand
from models.planning.waiting import WaitingPods

_LACK_A_DEVICE = ("no-free-device", "fragmented", "no-such-device")


class _Release(NamedTuple):
    """Whole cards that a running pod gives up. It is negative for one that takes more."""

    who: Who
    host: int
    cards: int


class Count(NamedTuple):
    before: list[int]  # by host
    after: list[int]
    gain: Gain
    still_waiting: list[Waiting]


def count_cards(
    today: ClusterDemand,
    gone: Collection[OwnerKey],
    layouts: Sequence[tuple[Layout, ...]],
    moves: Sequence[Move],
    fitted: FittedPlan,
    stuck: Collection[int],
) -> Count:
    """Counts each node's cards in use.

    `gone` are the workloads that the plan stops or lets sleep, and `stuck` the hosts that it changes but the
    engine could not empty.
    """
    hosts, changed = today.inventory.hosts, fitted.packing.repartitioned.keys()
    closed = {hosts[n].node.name for n in stuck}
    held_up = fitted.shared.need_help | {
        move.key[:3] for move in moves if move.nodes and closed.issuperset(move.nodes)
    }
    releases = list(_releases(today, gone, moves, held_up))

    def state(nodes: Collection[int], *who: Who) -> "_State":
        divided = {n: layouts[n] for n in nodes} | (fitted.shared.layouts[who[-1]] if who else {})
        cards = [
            host.physical._replace(layouts=divided[n]) if n in divided else host.physical
            for n, host in enumerate(hosts)
        ]
        return _State(hosts, cards, (release for release in releases if release.who in who))

    before, after = state(()).in_use(), state(changed, "engine", "git", "owner")
    by_engine = sum(state(changed - stuck, "engine").in_use())
    with_git = sum(state(changed - stuck, "engine", "git").in_use())
    by_all = sum(after.in_use())
    placed = Counter(pod for pod, host in fitted.assigned if host is not None)
    left = [
        each.wait
        for each in fitted.waiting
        if each.wait.reason in _LACK_A_DEVICE and not after.admit(each, placed)
    ]
    with_waiting = after.in_use()
    gain = Gain(
        installed=sum(len(host.cards) for host in hosts),
        by_engine=sum(before) - by_engine,
        by_git=by_engine - with_git,
        by_owners=with_git - by_all,
        for_waiting=sum(with_waiting) - by_all,
        idle_kept=_held_by(
            today, lambda pod_set: pod_set.lead.has(FindingCode.GPU_IDLE) and pod_set.lead.key[:3] not in gone
        ),
        opted_out=_held_by(today, lambda pod_set: pod_set.lead.has(FindingCode.IGNORED)),
    )
    return Count(before, with_waiting, gain, left)


class _State:
    """The nodes' cards, and the whole ones that pods hold, once some steps of a plan are taken."""

    def __init__(
        self, hosts: Sequence[GpuNode], cards: Sequence[NodeCards], releases: Iterable[_Release]
    ) -> None:
        self._cards, self._whole = cards, [host.held[WHOLE] for host in hosts]
        for release in releases:
            self._whole[release.host] -= release.cards
        homeless: Counter[str] = Counter()  # pods whose node has no whole card left for them, by model
        own = [n for n, host in enumerate(hosts) if not host.shared]
        for n in own:
            homeless[hosts[n].model_name] += max(self._whole[n] - cards[n].layouts.count(WHOLE_CARD), 0)
        free = (len(each.layouts) - used for each, used in zip(cards, self.in_use(), strict=True))
        self._free = {n: count for n, count in enumerate(free) if count}  # by host, for those that have any
        for n in own:
            arriving = min(self._free.get(n, 0), homeless[hosts[n].model_name])
            homeless[hosts[n].model_name] -= arriving
            self._take(n, arriving)

    def in_use(self) -> list[int]:
        held = ({WHOLE: max(whole, 0)} for whole in self._whole)
        return list(map(cards_in_use, self._cards, held))

    def admit(self, waiting: WaitingPods, placed: Counter[PodDemand]) -> bool:
        """Gives the pods whole cards as far as they are free, and tells whether all of them get a device."""
        pod, pods = waiting.pod, waiting.wait.pods
        if waiting.wait.profile:  # a slice takes no further card, and the packing says whether there is one
            placed[pod] -= pods
            return waiting.is_planned or placed[pod] >= 0
        for n in sorted(self._free.keys() & pod.hosts):
            fitting = min(self._free[n] // pod.size, pods)
            self._take(n, fitting * pod.size)
            if not (pods := pods - fitting):
                return True
        return False

    def _take(self, n: int, cards: int) -> None:
        self._whole[n] += cards
        if left := self._free.pop(n, 0) - cards:
            self._free[n] = left


def _releases(
    today: ClusterDemand, gone: Collection[OwnerKey], moves: Sequence[Move], held_up: Collection[OwnerKey]
) -> Iterator[_Release]:
    moved = {move.key[:4] for move in moves}
    for owner, pod_set in enumerate(today.inventory.pod_sets):
        lead = pod_set.lead
        who: Who
        cards = today.present[owner].whole_cards
        if lead.key[:3] in gone:
            who = "engine" if lead.should_stop else lead.changed_by or "engine"
        elif lead.key[:4] in moved:
            cards -= today.advised[owner].whole_cards
            who = "owner" if lead.key[:3] in held_up else who_moves(lead)
        else:
            continue
        yield from (_Release(who, host, cards) for host in pod_set.hosts_now)


def _held_by(today: ClusterDemand, chosen: Callable[[PodSet], bool]) -> int:
    return sum(
        shape.whole_cards * len(pod_set.hosts_now)
        for pod_set, shape in zip(today.inventory.pod_sets, today.present, strict=True)
        if chosen(pod_set)
    )
