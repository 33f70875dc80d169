"""Turns pods over time into seats: the places that must exist so that whatever ran together fits.

Pods that want the same profile on the same nodes take turns in the same seats.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.planning.constraints import Rivals
from models.planning.layouts import Layout

# Who gives way when not everything fits: the higher rank.
PINNED, KEPT, RESIZED, SPARE = range(4)


class Seat(NamedTuple):
    needs: Layout
    hosts: frozenset[int]
    rank: int
    owner: int | None = None  # a pod set of the census
    cores: float = 0
    memory_gib: float = 0
    rivals: Rivals = frozenset()
    home: int | None = None  # where its pod runs now, if it could stay there

    @property
    def size(self) -> int:
        """How many slices or cards."""
        return self.needs[0][1] if len(self.needs) == 1 else sum(count for _, count in self.needs)

    @property
    def turn_key(self) -> tuple[object, ...]:
        """Equal for seats whose pods can take turns."""
        shape = self.needs[0][0] if len(self.needs) == 1 else self.needs
        return shape, self.hosts, self.owner if self.rivals else None


class Want(NamedTuple):
    """The pods of one set: what each needs, and when."""

    seat: Seat
    spans: Sequence[tuple[int, int]]
    homes: Sequence[int]
    rolls: bool  # a service, whose pods overlap for a moment when they are replaced


def seats_for(wants: Iterable[Want], now: int) -> list[Seat]:
    seats: list[Seat] = []
    turns: dict[object, list[tuple[Want, int]]] = defaultdict(list)
    for want in wants:
        always = len(want.spans)
        if any(first > 1 or last < now for first, last in want.spans):
            always = int(_running(want, now)[1:].min())
            turns[want.seat.turn_key].append((want, always))
        seats += _copies(want.seat, always, want.homes)
    for group in turns.values():
        seats += _take_turns(group, now)
    return seats


def _running(want: Want, now: int) -> NDArray[np.int32]:
    pods = np.zeros(now + 1, dtype=np.int32)
    for first, last in want.spans:
        pods[first : last + 1] += 1
    if want.rolls and len(want.spans) > 1:
        before, after = pods[:-2], pods[2:]
        blip = (before > 0) & (after > 0)
        pods[1:-1] = np.where(blip, np.minimum(pods[1:-1], np.maximum(before, after)), pods[1:-1])
    return pods


def _copies(seat: Seat, count: int, homes: Sequence[int]) -> list[Seat]:
    return [seat._replace(home=home) for home in homes[:count]] + [seat] * (count - len(homes))


def _take_turns(group: list[tuple[Want, int]], now: int) -> list[Seat]:
    """The largest pods first; each adds seats only for what it adds to the peak."""
    seats: list[Seat] = []
    busy = np.zeros(now + 1, dtype=np.int32)
    capacity = 0
    group.sort(key=lambda each: (-each[0].seat.size, -each[0].seat.cores, -each[0].seat.memory_gib))
    for want, always in group:
        size = want.seat.size
        pods = np.maximum(_running(want, now) - always, 0)
        busy += pods * size
        added = max(-(-(int(busy.max()) - capacity) // size), 0)
        homes = want.homes[always:]
        _borrow(seats, want.seat, (int(pods.max()) - added) * size, homes[added:])
        seats += _copies(want.seat, added, homes)
        capacity += added * size
    return seats


def _borrow(seats: list[Seat], guest: Seat, count: int, homes: Sequence[int]) -> None:
    """Grows the smallest seats so that they also have the CPU and memory of a guest."""
    waiting = list(homes)
    for index in range(len(seats) - 1, -1, -1):
        if count <= 0:
            return
        seat = seats[index]
        count -= seat.size
        home = waiting.pop() if waiting and seat.home is None and seat.size == guest.size else seat.home
        cores, memory = max(seat.cores, guest.cores), max(seat.memory_gib, guest.memory_gib)
        rank = min(seat.rank, guest.rank)
        if (cores, memory, rank, home) != (seat.cores, seat.memory_gib, seat.rank, seat.home):
            seats[index] = seat._replace(cores=cores, memory_gib=memory, rank=rank, home=home)
