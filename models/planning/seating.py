"""Puts each seat on one node, checking slices, CPU, memory and anti-affinity as the scheduler would.

It follows the solver's bins where there are any, and opens more cards, or changes more nodes, only for
the seats that those leave over. Whatever it returns is feasible.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from models.planning.constraints import domain
from models.planning.layouts import WHOLE, WHOLE_CARD, Layout, fewest_cards, total
from models.planning.problem import Arrangement, Menu, Problem
from models.planning.seats import PINNED, Seat
from models.planning.solving import Bin

Mask = NDArray[np.bool_]
_SLACK = 1e-9


def seat_all(problem: Problem, bins: Sequence[Bin] = (), frozen: bool = False) -> Arrangement:
    """With `frozen`, no node is changed beyond what the bins say."""
    floor = _Floor(problem)
    for bin_ in bins:
        floor.fill(bin_)
    seats = problem.seats
    left = [number for number, host in enumerate(floor.where) if host is None]
    floor.waiting = total(seats[number].needs for number in left)
    everywhere = floor.mask(problem.hosts)
    for number in sorted(left, key=lambda number: (seats[number].rank, floor.urgency(number))):
        if not floor.seat(number, everywhere, opening=True) and not frozen:
            floor.change_a_host_for(number)
        floor.waiting.subtract(dict(seats[number].needs))
    return floor.arrangement()


class _Floor:
    """The state of every host, in arrays indexed by host number."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._seats = problem, problem.seats
        self._size = max(problem.hosts, default=0) + 1
        self.where: list[int | None] = [None] * len(problem.seats)
        self.waiting: Counter[str] = Counter()  # the slices that still need a place
        self._stock: Counter[Layout] = Counter()  # the cards that the solver gave the present bin
        self._menu: dict[int, Menu] = {}
        self._closed = {number: list(host.cards) for number, host in problem.hosts.items()}
        self._open: dict[int, list[Layout]] = defaultdict(list)
        self._room = np.zeros((2, self._size))  # cores, GiB
        self._promised = np.zeros((2, self._size))  # what the open, empty slices will probably take
        self._free = defaultdict[str, NDArray[np.int64]](lambda: np.zeros(self._size, dtype=np.int64))
        self._reach = {profile: np.zeros(self._size, dtype=np.int64) for profile in problem.profiles}
        self._claimed = np.zeros(self._size, dtype=np.int64)  # by pods that run there now
        self._masks: dict[frozenset[int], Mask] = {}
        self._domains: dict[str, NDArray[np.int64]] = {}
        self._hosts_of: dict[int | None, list[int]] = defaultdict(list)
        self._typical = _typical_pods(problem.seats)
        self._scale = np.maximum(np.mean([*self._typical.values()] or [(1, 1)], axis=0), 1e-3)[:, None]
        for number, host in problem.hosts.items():
            self._room[:, number] = host.cores, host.memory_gib
            self._measure_reach(number)
        for seat in problem.seats:
            if seat.home is not None:
                self._claimed[seat.home] += seat.count

    def mask(self, hosts: Iterable[int]) -> Mask:
        mask = np.zeros(self._size, dtype=bool)
        mask[list(hosts)] = True
        return mask

    def urgency(self, number: int) -> tuple[object, ...]:
        seat = self._seats[number]
        weight = seat.cores / self._scale[0, 0] + seat.memory_gib / self._scale[1, 0]
        return len(seat.hosts) > 1, -seat.count, seat.home is None, not seat.rivals, len(seat.hosts), -weight

    def fill(self, bin_: Bin) -> None:
        seats, within = self._seats, self.mask(bin_.hosts)
        self._stock = +bin_.cards
        self.waiting = total(seats[number].needs for number in bin_.seats)
        if bin_.menu is not None:
            for host in bin_.hosts:
                self._recut(host, bin_.menu)
        order = sorted(bin_.seats, key=lambda number: (seats[number].rank > PINNED, self.urgency(number)))
        # Seats that need a particular node, or much of one, choose first and open their own cards.
        awkward = {number for number in order if len(seats[number].hosts) == 1 or seats[number].count > 1}
        for number in (number for number in order if number in awkward):
            if not self.seat(number, within, opening=True) and seats[number].rank == PINNED:
                self._restore(number)
        self._open_stock(bin_)
        for number in (number for number in order if number not in awkward):
            self.seat(number, within, opening=seats[number].needs == WHOLE_CARD)
        self._stock = Counter()

    def _open_stock(self, bin_: Bin) -> None:
        """Spreads new cards evenly. Of cards that exist, it takes those on the busiest nodes."""
        del self._stock[WHOLE_CARD]
        if bin_.menu is None:
            for host in sorted(bin_.hosts, key=lambda host: -self._claimed[host]):
                for layout in list(self._closed[host]):
                    if self._stock[layout] > 0:
                        self._open_card(host, layout)
            return
        able = self.mask(host for host in bin_.hosts if self._closed[host] and host in self._menu)
        for layout in sorted(self._stock.elements(), key=lambda layout: -sum(dict(layout).values())):
            if able.any():
                host = int(np.where(able, self._slack(), -np.inf).argmax())
                self._open_card(host, layout)
                able[host] = bool(self._closed[host])

    def seat(self, number: int, within: Mask, opening: bool) -> bool:
        seat = self._seats[number]
        home = seat.home
        if home is not None and within[home] and self._fits_at_home(seat, home, opening):
            return self._take(number, home)
        able = within & self._admitting(seat)
        ready = able.copy()
        for profile, count in seat.needs:
            ready &= self._free[profile] >= count
            able &= self._free[profile] + self._reach[profile] >= count
        if ready.any():
            return self._take(number, int(np.where(ready, self._slack(), -np.inf).argmax()))
        if not opening or not able.any():
            return False
        preference = self._slack()
        if seat.count > 1:  # the tightest node that pushes nobody out
            profile, count = seat.needs[0]
            over = self._free[profile] + self._reach[profile] - self._claimed - count
            preference = np.where(over >= 0, -over, 1000.0 * over)
        return self._take(number, int(np.where(able, preference, -np.inf).argmax()))

    def _fits_at_home(self, seat: Seat, home: int, opening: bool) -> bool:
        for profile, count in seat.needs:
            if self._free[profile][home] + opening * self._reach[profile][home] < count:
                return False
        if seat.rank == PINNED:  # it is there, whatever the sums say
            return True
        if seat.rivals:
            return bool(self._admitting(seat)[home])
        cores, memory = self._room[:, home] + _SLACK
        return bool(cores >= seat.cores and memory >= seat.memory_gib)

    def _admitting(self, seat: Seat) -> Mask:
        if seat.hosts not in self._masks:
            self._masks[seat.hosts] = self.mask(seat.hosts)
        cores, memory = self._room
        able = self._masks[seat.hosts] & (cores >= seat.cores - _SLACK) & (memory >= seat.memory_gib - _SLACK)
        for key, other in seat.rivals:
            if self._hosts_of[other]:
                domains = self._domains_by(key)
                taken = np.zeros(self._size + 1, dtype=bool)
                taken[domains[self._hosts_of[other]]] = True
                taken[0] = False
                able &= ~taken[domains]
        return able

    def _domains_by(self, key: str) -> NDArray[np.int64]:
        """A number for each value of the label; 0 where a node lacks it."""
        if key not in self._domains:
            numbers: dict[str | None, int] = {None: 0}
            self._domains[key] = np.zeros(self._size, dtype=np.int64)
            for number, host in self._problem.hosts.items():
                self._domains[key][number] = numbers.setdefault(domain(host.node, key), len(numbers))
        return self._domains[key]

    def _slack(self) -> NDArray[np.float64]:
        cores, memory = (self._room - self._promised) / self._scale
        return np.asarray(np.minimum(cores, memory))

    def _take(self, number: int, host: int) -> bool:
        seat = self._seats[number]
        while lacking := {p: n - self._free[p][host] for p, n in seat.needs if n > self._free[p][host]}:
            layout = self._best_card(host, lacking)
            if layout is None:
                return False
            self._open_card(host, layout)
        for profile, count in seat.needs:
            self._add_free(host, profile, -count)
        self._room[0, host] -= seat.cores
        self._room[1, host] -= seat.memory_gib
        if seat.home is not None:
            self._claimed[seat.home] -= seat.count
        self._hosts_of[seat.owner].append(host)
        self.where[number] = host
        return True

    def _best_card(self, host: int, lacking: dict[str, int]) -> Layout | None:
        closed = self._closed[host]
        choices = self._menu.get(host, closed) if closed else ()
        if WHOLE in lacking:
            return WHOLE_CARD if WHOLE_CARD in choices else None

        def merit(layout: Layout) -> tuple[int, bool, int]:
            covered = sum(min(count, lacking.get(profile, 0)) for profile, count in layout)
            wanted = sum(min(count, self.waiting[profile]) for profile, count in layout)
            return covered, self._stock[layout] > 0, wanted

        best = max(choices, key=merit, default=None)
        return best if best and merit(best)[0] else None

    def _open_card(self, host: int, layout: Layout) -> None:
        closed = self._closed[host]
        closed.remove(layout if layout in closed else closed[-1])
        self._open[host].append(layout)
        self._stock[layout] -= 1
        for profile, count in layout:
            self._add_free(host, profile, count)
        if host in self._menu:
            self._measure_reach(host)
        else:
            for profile, count in layout:
                if profile in self._reach:
                    self._reach[profile][host] -= count

    def _add_free(self, host: int, profile: str, count: int) -> None:
        self._free[profile][host] += count
        if profile != WHOLE:
            cores, memory = self._typical.get(profile, (0, 0))
            self._promised[0, host] += count * cores
            self._promised[1, host] += count * memory

    def _measure_reach(self, host: int) -> None:
        """How many more of each profile the host would have if its closed cards were opened for it."""
        closed = self._closed[host]
        offers = total(closed) if host not in self._menu else Counter()
        for layout in self._menu.get(host, ()):
            for profile, count in layout:
                offers[profile] = max(offers[profile], count * len(closed))
        for profile, reach in self._reach.items():
            reach[host] = offers[profile]

    def _recut(self, host: int, menu: Menu) -> None:
        self._menu[host] = menu
        self._measure_reach(host)

    def _restore(self, number: int) -> None:
        """Gives up changing a host on which a pod that cannot move found no place."""
        host = min(self._seats[number].hosts)
        residents = [each for each, place in enumerate(self.where) if place == host]
        self._clear(host, residents)
        self._menu.pop(host, None)
        self._measure_reach(host)
        for each in (*residents, number):
            self.seat(each, self.mask([host]), opening=True)

    def _clear(self, host: int, residents: Iterable[int] = ()) -> None:
        for number in residents:
            self.where[number] = None
            self._hosts_of[self._seats[number].owner].remove(host)
        for free in self._free.values():
            free[host] = 0
        own = self._problem.hosts[host]
        self._room[:, host], self._promised[:, host] = (own.cores, own.memory_gib), 0
        self._closed[host], self._open[host] = list(own.cards), []

    def change_a_host_for(self, number: int) -> None:
        seat, hosts = self._seats[number], self._problem.hosts
        occupied = set(self.where)
        for host in sorted(
            np.flatnonzero(self._admitting(seat)).tolist(), key=lambda n: hosts[n].disturbance
        ):
            mixed = hosts[host].strategy == "mixed"
            if host in occupied and (not mixed or host in self._menu):
                continue
            cards = len(self._closed[host] if host in occupied else hosts[host].cards)
            for menu in self._problem.menus[host] if cards else ():
                best = [(count, max(dict(each).get(name, 0) for each in menu)) for name, count in seat.needs]
                if all(most for _, most in best) and sum(-(-count // most) for count, most in best) <= cards:
                    if host not in occupied:
                        self._clear(host)
                    self._recut(host, menu)
                    self._take(number, host)
                    return

    def arrangement(self) -> Arrangement:
        needs: dict[int, list[Layout]] = defaultdict(list)
        for seat, host in zip(self._seats, self.where, strict=True):
            if host is not None:
                needs[host].append(seat.needs)
        result = Arrangement(self.where)
        for host, layouts in needs.items():
            wanted, present = total(layouts), self._problem.hosts[host].cards
            result.used[host] = fewest_cards(self._open[host], wanted)
            if host in self._menu:
                as_it_is = fewest_cards(present, wanted)
                if wanted <= total(present) and len(as_it_is) <= len(result.used[host]):
                    result.used[host] = as_it_is
                else:
                    result.recut[host] = self._menu[host][0]
        return result


def _typical_pods(seats: Iterable[Seat]) -> dict[str, tuple[float, float]]:
    """The mean cores and GiB that come with one slice of each profile."""
    sums: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
    for seat in seats:
        each = sums[seat.needs[0][0]]
        each[:] = each[0] + seat.cores, each[1] + seat.memory_gib, each[2] + seat.count
    return {profile: (cores / count, memory / count) for profile, (cores, memory, count) in sums.items()}
