"""Assigns each pod to one node.

It follows the solver's bins where there are any. For a pod that those leave over it tries, in this
order: a free slice anywhere, a swap with other pods, one more card, and repartitioning one more node.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from models.capacity.layouts import WHOLE_CARD, Layout, most_per_card, total
from models.plan import WHOLE
from models.planning.packing_state import PackingState
from models.planning.problem import PINNED, Packing, PackingProblem
from models.planning.solver import Bin

# Swapping is a search, so it is limited: for each pod, and for the whole problem.
_SWAPS_FOR_EACH_POD, _SWAPS_IN_ALL = 150, 6000


def assign_pods(problem: PackingProblem, bins: Sequence[Bin] = (), frozen: bool = False) -> Packing:
    """Finds a node for as many pods as it can. With `frozen`, only the bins may repartition a node."""
    state, pods = PackingState(problem), problem.pods
    for bin_ in bins:
        _fill_bin(state, bin_)
    left = [number for number, host in enumerate(state.host_of) if host is None]
    state.waiting = total(pods[number].needs for number in left)
    everywhere, swaps = state.mask(problem.hosts), _SwapSearch(state)
    for number in sorted(left, key=lambda number: (pods[number].priority, _hardest_first(state, number))):
        # Only the solver's count of cards is worth a search to keep, and only slices can share a card.
        for new_cards in (False, True) if bins and pods[number].needs[0][0] != WHOLE else (True,):
            if state.try_assign(number, everywhere, new_cards) or swaps.try_assign(number, new_cards):
                break
        if state.host_of[number] is None and not frozen:
            _repartition_a_node_for(state, number)
        state.waiting.subtract(dict(pods[number].needs))
    return state.packing()


def _hardest_first(state: PackingState, number: int) -> tuple[object, ...]:
    pod = state.pods[number]
    choices, unplaced = len(pod.hosts), pod.current_host is None
    return choices > 1, -pod.size, unplaced, not pod.anti_affinity, choices, -state.weight(number)


def _fill_bin(state: PackingState, bin_: Bin) -> None:
    """Assigns the bin's pods to its nodes, as far as they fit on the cards that the solver gave it."""
    pods, among = state.pods, state.mask(bin_.hosts)
    state.planned_cards = +bin_.cards
    state.waiting = total(pods[number].needs for number in bin_.pods)
    for host in bin_.hosts if bin_.geometries else ():
        state.repartition(host, bin_.geometries)
    flexible = []
    for number in sorted(bin_.pods, key=lambda n: (pods[n].priority > PINNED, _hardest_first(state, n))):
        # Pods that need a particular node, or much of one, go first and choose their own cards.
        if len(pods[number].hosts) > 1 and pods[number].size == 1:
            flexible.append(number)
        elif not state.try_assign(number, among, new_cards=True) and pods[number].priority == PINNED:
            _keep_layout_for(state, number)
    _use_planned_cards(state, bin_)
    for number in flexible:
        state.try_assign(number, among, new_cards=pods[number].needs == WHOLE_CARD)
    state.planned_cards = Counter()


def _use_planned_cards(state: PackingState, bin_: Bin) -> None:
    """Spreads new layouts evenly. Of the layouts that exist, it takes those on the busiest nodes."""
    planned = state.planned_cards
    del planned[WHOLE_CARD]
    if bin_.geometries is None:
        for host in sorted(bin_.hosts, key=lambda host: -state.reserved[host]) if +planned else ():
            for layout in list(state.unused_cards[host]):
                if planned[layout] > 0:
                    state.use_card(host, layout)
        return
    with_cards = state.mask(h for h in bin_.hosts if state.unused_cards[h] and h in state.geometries)
    for layout in sorted(planned.elements(), key=lambda layout: -sum(dict(layout).values())):
        if with_cards.any():
            state.use_card(host := state.least_allocated(with_cards), layout)
            with_cards[host] = bool(state.unused_cards[host])


def _keep_layout_for(state: PackingState, pinned: int) -> None:
    """Gives up repartitioning the node of a pod that cannot move and did not fit the new layout."""
    host = min(state.pods[pinned].hosts)
    others = sorted(state.pods_on[host])
    for number in others:
        state.unassign(number)
    state.repartition(host, None)
    for number in (*others, pinned):
        state.try_assign_to(number, host, new_cards=True)


def _repartition_a_node_for(state: PackingState, number: int) -> None:
    """Takes the node that is cheapest to drain among those with enough cards to spare."""
    pod, hosts = state.pods[number], state.problem.hosts
    for host in sorted(
        np.flatnonzero(state.admitting(pod)).tolist(), key=lambda host: hosts[host].drain_order
    ):
        occupied = bool(state.pods_on[host])
        if occupied and (hosts[host].strategy == "single" or host in state.geometries):
            continue
        spare_cards = len(state.unused_cards[host] if occupied else hosts[host].cards)
        for geometries in state.problem.ways_to_repartition(host) if spare_cards else ():
            most = most_per_card(geometries)
            cards = (math.ceil(count / most[name]) if most[name] else math.inf for name, count in pod.needs)
            if sum(cards) <= spare_cards:
                state.repartition(host, geometries)
                state.assign(number, host)
                return


class _SwapSearch:
    """Moves other pods where slices are free but constraints, CPU or memory keep a pod from them."""

    def __init__(self, state: PackingState) -> None:
        self._state, self._tries = state, _SWAPS_IN_ALL
        self._movable: dict[Layout, list[int]] = defaultdict(list)  # by needs, the lightest first
        for number in sorted(range(len(state.pods)), key=state.weight):
            if state.pods[number].priority != PINNED and len(state.pods[number].hosts) > 1:
                self._movable[state.pods[number].needs].append(number)

    def try_assign(self, number: int, new_cards: bool) -> bool:
        state, pod = self._state, self._state.pods[number]
        if self._tries <= 0 or pod.priority == PINNED or not state.with_devices(pod, new_cards).any():
            return False
        if self._swap_with_like_pod(number, new_cards):
            return True
        # Else free CPU and memory beside a free slice, by moving one of the heaviest pods there.
        with_slice = (host for host in np.flatnonzero(state.with_devices(pod)).tolist() if host in pod.hosts)
        for host in itertools.islice(with_slice, 2):
            movable = (other for other in state.pods_on[host] if state.pods[other].priority != PINNED)
            for other in sorted(movable, key=lambda other: (-state.weight(other), other))[:2]:
                if self._swap(number, other, new_cards, again=True):
                    return True
        return False

    def _swap_with_like_pod(self, number: int, new_cards: bool) -> bool:
        """Takes the place of a pod with the same needs that can go elsewhere."""
        state, pod = self._state, self._state.pods[number]
        alike = self._movable[pod.needs]
        with_replica = {state.host_of[other] for other in alike if state.pods[other].owner == pod.owner}
        hosts = pod.hosts - with_replica if pod.anti_affinity else pod.hosts
        for other in itertools.islice((n for n in alike if state.host_of[n] in hosts), _SWAPS_FOR_EACH_POD):
            self._tries -= 1
            if self._swap(number, other, new_cards):
                return True
        return False

    def _swap(self, number: int, other: int, new_cards: bool, again: bool = False) -> bool:
        """Gives `other`'s host to the pod, if `other` finds a new one: with `again`, by a second swap."""
        state = self._state
        host = state.unassign(other)
        if state.try_assign_to(number, host):
            moved = state.try_assign(other, state.with_devices(state.pods[other], new_cards), new_cards)
            if moved or (again and self._swap_with_like_pod(other, new_cards)):
                return True
            state.unassign(number)
        state.assign(other, host)
        return False
