"""A packing problem and an answer to it, in the terms that the solver and the seating share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from models.planning.hosts import Host
from models.planning.layouts import WHOLE, WHOLE_CARD, Layout, fullest_layouts
from models.planning.seats import PINNED, SPARE, Seat

Menu = tuple[Layout, ...]
"""The layouts that a node's cards may take after one way of cutting it. Idle cards take the first."""


@dataclass(frozen=True)
class Problem:
    hosts: Mapping[int, Host]
    seats: Sequence[Seat]

    @cached_property
    def profiles(self) -> list[str]:
        return sorted({profile for seat in self.seats for profile, _ in seat.needs})

    @cached_property
    def menus(self) -> dict[int, tuple[Menu, ...]]:
        """For each host, the ways to cut it: one under `mixed`, one for each profile under `single`."""
        known: dict[tuple[str, str], tuple[Menu, ...]] = {}
        for host in self.hosts.values():
            if not host.fixed and (host.model_name, host.strategy) not in known:
                known[host.model_name, host.strategy] = self._menus(host)
        return {
            number: () if host.fixed else known[host.model_name, host.strategy]
            for number, host in self.hosts.items()
        }

    def _menus(self, host: Host) -> tuple[Menu, ...]:
        assert host.model is not None
        if host.strategy == "mixed":
            return ((WHOLE_CARD, *fullest_layouts(host.model, self.profiles)),)
        menus = (
            (WHOLE_CARD,) if profile == WHOLE else fullest_layouts(host.model, [profile])
            for profile in self.profiles
        )
        return tuple(filter(None, menus))


@dataclass
class Arrangement:
    where: list[int | None]  # the host of each seat
    used: dict[int, list[Layout]] = field(default_factory=dict)  # by host, the cards in use
    recut: dict[int, Layout] = field(default_factory=dict)  # the changed hosts, and how idle cards are cut
    target: int | None = None  # the cards that the solver hoped for, if this is not a proved optimum

    @property
    def cards(self) -> int:
        return sum(map(len, self.used.values()))

    def unseated(self, problem: Problem) -> tuple[int, ...]:
        """How many seats of each rank have no place."""
        ranks = [seat.rank for seat, host in zip(problem.seats, self.where, strict=True) if host is None]
        return tuple(ranks.count(rank) for rank in range(PINNED, SPARE + 1))

    def score(self, problem: Problem) -> tuple[int, ...]:
        disturbed = sum(problem.hosts[host].disturbance for host in self.recut)
        return *self.unseated(problem), self.cards, len(self.recut), disturbed
