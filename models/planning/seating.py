"""Puts each seat on one node.

It follows the solver's bins where there are any. For a seat that those leave over it tries, in this
order: an empty slice anywhere, trading places with other seats, one more card, and one more node.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from models.planning.floor import Floor
from models.planning.layouts import WHOLE, WHOLE_CARD, Layout, most_per_card, total
from models.planning.problem import Arrangement, Problem
from models.planning.seats import PINNED
from models.planning.solving import Bin

# Trading places is a search, so it is rationed: for each seat, and for the whole problem.
_TRADES_EACH, _TRADES_IN_ALL = 150, 6000


def seat_all(problem: Problem, bins: Sequence[Bin] = (), frozen: bool = False) -> Arrangement:
    """With `frozen`, no node is changed beyond what the bins say."""
    floor, seats = Floor(problem), problem.seats
    for bin_ in bins:
        _fill(floor, bin_)
    left = [number for number, host in enumerate(floor.where) if host is None]
    floor.waiting = total(seats[number].needs for number in left)
    everywhere, trader = floor.mask(problem.hosts), _Trader(floor)
    for number in sorted(left, key=lambda number: (seats[number].rank, _urgency(floor, number))):
        sliced = seats[number].needs[0][0] != WHOLE
        thrifty = bins and sliced and (floor.seat(number, everywhere, opening=False) or trader.seat(number))
        seated = thrifty or floor.seat(number, everywhere, opening=True) or trader.seat(number, opening=True)
        if not seated and not frozen:
            _change_a_host_for(floor, number)
        for profile, count in seats[number].needs:
            floor.waiting[profile] -= count
    return floor.arrangement()


def _urgency(floor: Floor, number: int) -> tuple[object, ...]:
    seat = floor.seats[number]
    reach = len(seat.hosts)
    return reach > 1, -seat.size, seat.home is None, not seat.rivals, reach, -floor.weight(number)


def _fill(floor: Floor, bin_: Bin) -> None:
    seats, within = floor.seats, floor.mask(bin_.hosts)
    floor.stock = +bin_.cards
    floor.waiting = total(seats[number].needs for number in bin_.seats)
    for host in bin_.hosts if bin_.menu else ():
        floor.recut(host, bin_.menu)
    order = sorted(bin_.seats, key=lambda number: (seats[number].rank > PINNED, _urgency(floor, number)))
    # Seats that need a particular node, or much of one, choose first and open their own cards.
    awkward = {number for number in order if len(seats[number].hosts) == 1 or seats[number].size > 1}
    for number in (number for number in order if number in awkward):
        if not floor.seat(number, within, opening=True) and seats[number].rank == PINNED:
            _restore(floor, number)
    _open_stock(floor, bin_)
    for number in (number for number in order if number not in awkward):
        floor.seat(number, within, opening=seats[number].needs == WHOLE_CARD)
    floor.stock = Counter()


def _open_stock(floor: Floor, bin_: Bin) -> None:
    """Spreads new cards evenly. Of cards that exist, it takes those on the busiest nodes."""
    del floor.stock[WHOLE_CARD]
    if bin_.menu is None:
        for host in sorted(bin_.hosts, key=lambda host: -floor.claimed[host]) if +floor.stock else ():
            for layout in list(floor.closed[host]):
                if floor.stock[layout] > 0:
                    floor.open_card(host, layout)
        return
    able = floor.mask(host for host in bin_.hosts if floor.closed[host] and host in floor.menus)
    for layout in sorted(floor.stock.elements(), key=lambda layout: -sum(dict(layout).values())):
        if able.any():
            floor.open_card(host := floor.roomiest(able), layout)
            able[host] = bool(floor.closed[host])


def _restore(floor: Floor, number: int) -> None:
    """Gives up changing a host on which a pod that cannot move found no place."""
    host = min(floor.seats[number].hosts)
    residents = sorted(floor.residents[host])
    for each in residents:
        floor.lift(each)
    floor.recut(host, None)
    for each in (*residents, number):
        floor.seat_on(each, host, opening=True)


def _change_a_host_for(floor: Floor, number: int) -> None:
    seat, hosts = floor.seats[number], floor.problem.hosts
    for host in sorted(
        np.flatnonzero(floor.admitting(seat)).tolist(), key=lambda each: hosts[each].disturbance
    ):
        occupied = bool(floor.residents[host])
        if occupied and (hosts[host].strategy == "single" or host in floor.menus):
            continue
        cards = len(floor.closed[host] if occupied else hosts[host].cards)
        for menu in floor.problem.menus[host] if cards else ():
            most = most_per_card(menu)
            if (
                sum(-(-count // most[name]) if most[name] else cards + 1 for name, count in seat.needs)
                <= cards
            ):
                floor.recut(host, menu)
                floor.take(number, host)
                return


class _Trader:
    """Finds room where slices are empty but constraints, CPU or memory keep a seat from them."""

    def __init__(self, floor: Floor) -> None:
        self._floor, self._tries = floor, _TRADES_IN_ALL
        self._alike: dict[Layout, list[int]] = defaultdict(list)
        for number in sorted(range(len(floor.seats)), key=floor.weight):
            if floor.seats[number].rank != PINNED and len(floor.seats[number].hosts) > 1:
                self._alike[floor.seats[number].needs].append(number)

    def seat(self, number: int, opening: bool = False) -> bool:
        floor = self._floor
        seat = floor.seats[number]
        if self._tries <= 0 or seat.rank == PINNED or not floor.with_slices(seat, opening).any():
            return False
        if self._displace(number, opening):
            return True
        # Else make room beside an empty slice, by sending away one of the heaviest pods there.
        for host in [each for each in np.flatnonzero(floor.with_slices(seat)).tolist() if each in seat.hosts][
            :2
        ]:
            movable = (each for each in floor.residents[host] if floor.seats[each].rank != PINNED)
            for other in sorted(movable, key=lambda each: (-floor.weight(each), each))[:2]:
                floor.lift(other)
                if floor.seat_on(number, host):
                    if self._rehouse(other, opening) or self._displace(other, opening):
                        return True
                    floor.lift(number)
                floor.take(other, host)
        return False

    def _displace(self, number: int, opening: bool) -> bool:
        """Takes the place of a seat with the same needs, the lightest first, that can go elsewhere."""
        floor = self._floor
        seat = floor.seats[number]
        barred = {
            floor.where[each] for each in self._alike[seat.needs] if floor.seats[each].owner == seat.owner
        }
        hosts = seat.hosts - barred if seat.rivals else seat.hosts
        others = (each for each in self._alike[seat.needs] if floor.where[each] in hosts)
        for other in itertools.islice(others, _TRADES_EACH):
            self._tries -= 1
            host = floor.lift(other)
            if floor.seat_on(number, host):
                if self._rehouse(other, opening):
                    return True
                floor.lift(number)
            floor.take(other, host)
        return False

    def _rehouse(self, number: int, opening: bool) -> bool:
        floor = self._floor
        return floor.seat(number, floor.with_slices(floor.seats[number], opening), opening)
