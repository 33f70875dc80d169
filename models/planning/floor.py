"""The state of every node while seats are placed: open cards, empty slices, CPU, memory and neighbours.

It checks each placement as the scheduler would, so any state that it reaches is feasible. A card is
*open* once it counts as in use. Arrays are indexed by host number.
"""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from models.planning.layouts import WHOLE, WHOLE_CARD, Layout, fewest_cards, most_per_card, total
from models.planning.problem import Arrangement, Menu, Problem
from models.planning.seats import PINNED, Seat

Mask = NDArray[np.bool_]
_ROUNDING = 1e-9


class Floor:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.seats = problem, problem.seats
        self.where: list[int | None] = [None] * len(problem.seats)
        self.residents: dict[int, set[int]] = defaultdict(set)
        self.waiting: Counter[str] = Counter()  # the slices that still need a place
        self.stock: Counter[Layout] = Counter()  # the cards that the solver gave the bin being filled
        self.menus: dict[int, Menu] = {}  # of the hosts that change
        self.closed = {number: list(host.cards) for number, host in problem.hosts.items()}
        self._size = size = max(problem.hosts, default=0) + 1
        self.claimed = np.zeros(size, dtype=np.int64)  # by pods that run there now and have no seat yet
        self._open: dict[int, list[Layout]] = defaultdict(list)
        self._cores, self._memory = np.zeros(size), np.zeros(size)
        self._promised_cores, self._promised_memory = np.zeros(size), np.zeros(size)
        self._free = defaultdict[str, NDArray[np.int64]](lambda: np.zeros(size, dtype=np.int64))
        self._reach = {profile: np.zeros(size, dtype=np.int64) for profile in problem.profiles}
        self._masks: dict[frozenset[int], Mask] = {}
        self._domains: dict[str, NDArray[np.int64]] = {}
        self._hosts_of: dict[int | None, list[int]] = defaultdict(list)
        self._typical = _typical_pods(problem.seats)
        self._unit = [
            max(float(mean), 1e-3) for mean in np.mean([*self._typical.values()] or [(1, 1)], axis=0)
        ]
        for number, host in problem.hosts.items():
            self._cores[number], self._memory[number] = host.cores, host.memory_gib
            self._measure_reach(number)
        for seat in problem.seats:
            if seat.home is not None:
                self.claimed[seat.home] += seat.size

    def mask(self, hosts: Iterable[int]) -> Mask:
        mask = np.zeros(self._size, dtype=bool)
        mask[list(hosts)] = True
        return mask

    def weight(self, number: int) -> float:
        return self.seats[number].cores / self._unit[0] + self.seats[number].memory_gib / self._unit[1]

    def roomiest(self, among: Mask) -> int:
        """The host with most CPU and memory for each of its empty slices."""
        cores = self._cores / (self._promised_cores + self._unit[0])
        memory = self._memory / (self._promised_memory + self._unit[1])
        return int(np.where(among, np.minimum(cores, memory), -np.inf).argmax())

    def admitting(self, seat: Seat) -> Mask:
        if seat.hosts not in self._masks:
            self._masks[seat.hosts] = self.mask(seat.hosts)
        able = self._masks[seat.hosts] & (self._cores >= seat.cores - _ROUNDING)
        able &= self._memory >= seat.memory_gib - _ROUNDING
        for key, other in seat.rivals:
            if self._hosts_of[other]:
                domains = self._domains_by(key)
                taken = np.zeros(self._size + 1, dtype=bool)
                taken[domains[self._hosts_of[other]]] = True
                taken[0] = False
                able &= ~taken[domains]
        return able

    def with_slices(self, seat: Seat, opening: bool = False) -> Mask:
        enough = (
            (self._free[profile] + self._reach[profile] if opening else self._free[profile]) >= count
            for profile, count in seat.needs
        )
        return functools.reduce(operator.and_, enough)

    def seat(self, number: int, within: Mask, opening: bool) -> bool:
        """At home if it can, else on an open card, else, with `opening`, on a new one."""
        seat = self.seats[number]
        if seat.home is not None and within[seat.home] and self.seat_on(number, seat.home, opening):
            return True
        able = within & self.admitting(seat)
        if (ready := able & self.with_slices(seat)).any():
            return self.take(number, self.roomiest(ready))
        if not opening or not (able := able & self.with_slices(seat, opening=True)).any():
            return False
        profile, count = seat.needs[0]
        over = self._free[profile] + self._reach[profile] - self.claimed - count
        if count > 1:  # the tightest node that pushes nobody out
            return self.take(
                number, int(np.where(able, np.where(over < 0, 1000 * over, -over), -np.inf).argmax())
            )
        unclaimed = able & (over >= 0)
        return self.take(number, self.roomiest(unclaimed if unclaimed.any() else able))

    def seat_on(self, number: int, host: int, opening: bool = False) -> bool:
        seat = self.seats[number]
        for profile, count in seat.needs:
            if self._free[profile][host] + (self._reach[profile][host] if opening else 0) < count:
                return False
        if seat.rank != PINNED:  # a pinned pod is there, whatever the sums say
            if self._cores[host] < seat.cores - _ROUNDING or self._memory[host] < seat.memory_gib - _ROUNDING:
                return False
            if host not in seat.hosts or (seat.rivals and not self.admitting(seat)[host]):
                return False
        return self.take(number, host)

    def take(self, number: int, host: int) -> bool:
        """Unchecked, but for the slices."""
        needs = self.seats[number].needs
        while lacking := {p: n - self._free[p][host] for p, n in needs if n > self._free[p][host]}:
            layout = self._best_card(host, lacking)
            if layout is None:
                return False
            self.open_card(host, layout)
        self._charge(self.seats[number], host, 1)
        self._hosts_of[self.seats[number].owner].append(host)
        self.residents[host].add(number)
        self.where[number] = host
        return True

    def lift(self, number: int) -> int:
        """Takes a seat off its host, and says which that was."""
        host = self.where[number]
        assert host is not None
        self._charge(self.seats[number], host, -1)
        self._hosts_of[self.seats[number].owner].remove(host)
        self.residents[host].remove(number)
        self.where[number] = None
        return host

    def _charge(self, seat: Seat, host: int, sign: int) -> None:
        for profile, count in seat.needs:
            self._add_free(host, profile, -sign * count)
        self._cores[host] -= sign * seat.cores
        self._memory[host] -= sign * seat.memory_gib
        if seat.home is not None:
            self.claimed[seat.home] -= sign * seat.size

    def _best_card(self, host: int, lacking: dict[str, int]) -> Layout | None:
        choices = self.menus.get(host, self.closed[host]) if self.closed[host] else ()
        if WHOLE in lacking:
            return WHOLE_CARD if WHOLE_CARD in choices else None

        def merit(layout: Layout) -> tuple[int, bool, int]:
            covered = sum(min(count, lacking.get(profile, 0)) for profile, count in layout)
            wanted = sum(min(count, self.waiting[profile]) for profile, count in layout)
            return covered, self.stock[layout] > 0, wanted

        best = max(choices, key=merit, default=None)
        return best if best and merit(best)[0] else None

    def open_card(self, host: int, layout: Layout) -> None:
        closed = self.closed[host]
        closed.remove(layout if layout in closed else closed[-1])
        self._open[host].append(layout)
        self.stock[layout] -= 1
        for profile, count in layout:
            self._add_free(host, profile, count)
            if profile in self._reach:
                self._reach[profile][host] -= count
        if host in self.menus:
            self._measure_reach(host)

    def _add_free(self, host: int, profile: str, count: int) -> None:
        self._free[profile][host] += count
        if profile != WHOLE and profile in self._typical:
            self._promised_cores[host] += count * self._typical[profile][0]
            self._promised_memory[host] += count * self._typical[profile][1]

    def _measure_reach(self, host: int) -> None:
        """How many more of each profile the host would have if its closed cards were opened for it."""
        menu, closed = self.menus.get(host), self.closed[host]
        offers = total(closed) if menu is None else most_per_card(menu)
        for profile, reach in self._reach.items():
            reach[host] = offers[profile] * (1 if menu is None else len(closed))

    def _domains_by(self, key: str) -> NDArray[np.int64]:
        """A number for each value of the label; 0 where a node lacks it."""
        if key not in self._domains:
            numbers: dict[str | None, int] = {None: 0}
            self._domains[key] = np.zeros(self._size, dtype=np.int64)
            for number, host in self.problem.hosts.items():
                self._domains[key][number] = numbers.setdefault(host.node.domain(key), len(numbers))
        return self._domains[key]

    def recut(self, host: int, menu: Menu | None) -> None:
        """Lets the host's closed cards take layouts from a menu. An empty host closes all its cards first."""
        if not self.residents[host]:
            for profile, free in self._free.items():
                self._add_free(host, profile, -int(free[host]))
            self.closed[host], self._open[host] = list(self.problem.hosts[host].cards), []
        self.menus.pop(host, None)
        if menu is not None:
            self.menus[host] = menu
        self._measure_reach(host)

    def arrangement(self) -> Arrangement:
        """Without the cards that ended up empty, and without the changes that gained nothing."""
        result = Arrangement(self.where)
        for host, residents in self.residents.items():
            wanted, present = (
                total(self.seats[each].needs for each in residents),
                self.problem.hosts[host].cards,
            )
            result.used[host] = fewest_cards(self._open[host], wanted)
            if host in self.menus:
                as_it_is = fewest_cards(present, wanted)
                if wanted <= total(present) and len(as_it_is) <= len(result.used[host]):
                    result.used[host] = as_it_is
                else:
                    result.recut[host] = self.menus[host][0]
        return result


def _typical_pods(seats: Iterable[Seat]) -> dict[str, tuple[float, float]]:
    """The mean cores and GiB that come with one slice of each profile."""
    sums: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
    for seat in seats:
        each = sums[seat.needs[0][0]]
        each[:] = each[0] + seat.cores, each[1] + seat.memory_gib, each[2] + seat.size
    return {profile: (cores / count, memory / count) for profile, (cores, memory, count) in sums.items()}
