"""The integer program: which nodes change, how many cards take each layout, and which seats go where.

Nodes are pooled, and a pool has one *bin* for the nodes that stay as they are and one for each way of
cutting them. Slices, CPU and memory are counted by bin. With one node in each pool and only identical
seats grouped, that is the whole problem. With like nodes pooled, its size no longer grows with the
cluster, and `seating` works out the detail.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from models.kube.placement import HOSTNAME
from models.planning.layouts import Layout, fewest_cards, layout_of, total
from models.planning.problem import Menu, Problem
from models.planning.program import Program, Terms, minus
from models.planning.seats import KEPT, PINNED, SPARE, Seat

# Real pods never fill pooled CPU and memory to the brim.
_POOLED_FILL = 0.95
_POOLED_GAP = 0.01


@dataclass
class Bin:
    menu: Menu | None  # None for the nodes that stay as they are
    hosts: list[int] = field(default_factory=list)
    cards: Counter[Layout] = field(default_factory=Counter)
    seats: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Solution:
    bins: list[Bin]
    proved: bool

    @property
    def cards(self) -> int:
        return sum(each.cards.total() for each in self.bins)


@dataclass
class _BinVariables:
    menu: Menu | None
    nodes: list[tuple[int, list[int]]]  # how many to take of each batch of interchangeable hosts
    cards: dict[Layout, int] = field(default_factory=dict)
    seats: dict[int, int] = field(default_factory=dict)  # by sort of seat


def solve(problem: Problem, exact: bool, frozen: bool = False) -> Solution | None:
    """With `frozen`, no node changes and every seat must fit."""
    return _Model(problem, exact, frozen).solve()


def _grouped(numbers: Iterable[int], keys: Iterable[object]) -> list[list[int]]:
    groups = defaultdict(list)
    for number, key in zip(numbers, keys, strict=True):
        groups[key].append(number)
    return list(groups.values())


class _Model:
    def __init__(self, problem: Problem, exact: bool, frozen: bool) -> None:
        self._problem, self._exact, self._frozen = problem, exact, frozen
        self._program = Program()
        self._bins: list[_BinVariables] = []
        self._displaced: Terms = []
        seats = problem.seats
        self._tied = defaultdict(list) if exact else _tied_seats(problem)
        self._held = {host: total(seats[n].needs for n in self._tied[host]) for host in problem.hosts}
        loose = sorted(set(range(len(seats))).difference(*self._tied.values()))
        self._sorts = _grouped(loose, (self._sort_key(seats[number]) for number in loose))
        self._first = [seats[sort[0]] for sort in self._sorts]
        self._cores = [fmean(seats[number].cores for number in sort) for sort in self._sorts]
        self._memory = [fmean(seats[number].memory_gib for number in sort) for sort in self._sorts]
        self._homes = [Counter(seats[number].home for number in sort) for sort in self._sorts]
        self._owners = [len({seats[number].owner for number in sort}) for sort in self._sorts]
        self._most = (sum(seat.cores for seat in seats), sum(seat.memory_gib for seat in seats))
        reaches = list(dict.fromkeys(seat.hosts for seat in self._first))
        for pool in _grouped(problem.hosts, (self._pool_key(host, reaches) for host in problem.hosts)):
            self._add_pool(pool)
        self._unseated = [self._program.variable(len(sort)) for sort in self._sorts]
        for index, sort in enumerate(self._sorts):
            places: Terms = [(each.seats[index], 1) for each in self._bins if index in each.seats]
            self._program.exactly([*places, (self._unseated[index], 1)], len(sort))
        if exact:
            self._keep_rivals_apart()

    def _sort_key(self, seat: Seat) -> object:
        key = (seat.needs, seat.hosts, seat.rank)
        if self._exact:
            return *key, seat.cores, seat.memory_gib, seat.owner if seat.rivals else None
        return *key, (HOSTNAME, seat.owner) in seat.rivals

    def _pool_key(self, number: int, reaches: Sequence[frozenset[int]]) -> object:
        host = self._problem.hosts[number]
        kind = (host.model_name, host.strategy, bool(host.fixed), len(host.cards))
        return number if self._exact else (*kind, *(number in reach for reach in reaches))

    def _add_pool(self, pool: list[int]) -> None:
        hosts, program = self._problem.hosts, self._program
        keys = ((hosts[n].cards, layout_of(self._held[n]), hosts[n].disturbance.bit_length()) for n in pool)
        batches = _grouped(pool, keys)
        menus = (None, *(() if self._frozen else self._problem.menus[pool[0]]))
        bins = [
            _BinVariables(menu, [(program.variable(self._may_take(each, menu)), each) for each in batches])
            for menu in menus
        ]
        for index, batch in enumerate(batches):
            program.exactly([(each.nodes[index][0], 1) for each in bins], len(batch))
        for each in bins:
            self._add_cards(each, len(pool) * len(hosts[pool[0]].cards))
            self._add_seats(each, pool)
            self._add_room(each)
        self._bins += bins

    def _may_take(self, batch: list[int], menu: Menu | None) -> int:
        held, cards = self._held[batch[0]], self._problem.hosts[batch[0]].cards
        possible = held <= total(cards) if menu is None else held.keys() <= total(menu).keys()
        return len(batch) if possible else 0

    def _add_cards(self, bin_: _BinVariables, most: int) -> None:
        hosts, program = self._problem.hosts, self._program
        if bin_.menu is not None:
            bin_.cards = {layout: program.variable(most) for layout in bin_.menu}
            supply: Terms = [(variable, len(hosts[batch[0]].cards)) for variable, batch in bin_.nodes]
            program.at_most([*((variable, 1) for variable in bin_.cards.values()), *minus(supply)])
            return
        present: dict[Layout, Terms] = defaultdict(list)
        taken: dict[Layout, Terms] = defaultdict(list)
        for variable, batch in bin_.nodes:
            cards = hosts[batch[0]].cards
            for layout, count in Counter(cards).items():
                present[layout].append((variable, count))
            for layout, count in Counter(fewest_cards(cards, self._held[batch[0]])).items():
                taken[layout].append((variable, count))
        for layout, supply in present.items():
            bin_.cards[layout] = program.variable(most)
            program.at_most([(bin_.cards[layout], 1), *minus(supply)])
            if taken[layout]:
                program.at_most([*taken[layout], (bin_.cards[layout], -1)])

    def _add_seats(self, bin_: _BinVariables, pool: list[int]) -> None:
        program, offered = self._program, total(bin_.cards)
        rows: dict[str, Terms] = defaultdict(list)
        for index, seat in enumerate(self._first):
            if pool[0] not in seat.hosts:
                continue
            if all(offered[profile] for profile, _ in seat.needs):
                bin_.seats[index] = program.variable(len(self._sorts[index]))
                for profile, count in seat.needs:
                    rows[profile].append((bin_.seats[index], count))
                if (HOSTNAME, seat.owner) in seat.rivals:
                    nodes = ((variable, self._owners[index]) for variable, _ in bin_.nodes)
                    program.at_most([(bin_.seats[index], 1), *minus(nodes)])
            if bin_.menu is None and index in bin_.seats:
                self._count_displaced(bin_, index)
        for variable, batch in bin_.nodes:
            for profile, count in self._held[batch[0]].items():
                rows[profile].append((variable, count))
        for profile, terms in rows.items():
            supply = ((variable, dict(layout).get(profile, 0)) for layout, variable in bin_.cards.items())
            program.at_most([*terms, *minus(supply)])
        if not self._exact:
            self._keep_large_seats_whole(bin_)

    def _count_displaced(self, bin_: _BinVariables, index: int) -> None:
        """The pods that must leave a node although it does not change."""
        homes = self._homes[index]
        if len(homes) > 1 or None not in homes:
            there = [(node, sum(homes[host] for host in batch) / len(batch)) for node, batch in bin_.nodes]
            if any(count for _, count in there):
                displaced = self._program.variable(len(self._sorts[index]))
                self._program.at_most([*there, (bin_.seats[index], -1), (displaced, -1)])
                self._displaced.append((displaced, 1))

    def _keep_large_seats_whole(self, bin_: _BinVariables) -> None:
        """A pod of four cards cannot take one from each of four nodes."""
        large = {index: self._first[index].needs for index in bin_.seats if self._first[index].size > 1}
        for profile, size in {need for needs in large.values() for need in needs if need[1] > 1}:
            terms: Terms = [(bin_.seats[n], dict(each).get(profile, 0) // size) for n, each in large.items()]
            for variable, batch in bin_.nodes:
                cards = self._problem.hosts[batch[0]].cards
                best = max((dict(layout).get(profile, 0) for layout in bin_.menu or ()), default=0)
                most = total(cards)[profile] if bin_.menu is None else best * len(cards)
                terms.append((variable, -(max(most - self._held[batch[0]][profile], 0) // size)))
            self._program.at_most(terms)

    def _add_room(self, bin_: _BinVariables) -> None:
        hosts, seats = self._problem.hosts, self._problem.seats
        fill = 1 if self._exact or bin_.menu is None else _POOLED_FILL
        for name, asked, most in zip(
            ("cores", "memory_gib"), (self._cores, self._memory), self._most, strict=True
        ):
            terms: Terms = [(variable, asked[index]) for index, variable in bin_.seats.items()]
            for variable, batch in bin_.nodes:
                room = sum(getattr(hosts[host], name) for host in batch) * fill
                room -= sum(getattr(seats[number], name) for host in batch for number in self._tied[host])
                terms.append((variable, -min(max(room / len(batch), 0), most + 1)))
            self._program.at_most(terms)

    def _keep_rivals_apart(self) -> None:
        there: dict[tuple[str, str, int], Terms] = defaultdict(list)  # by key, domain and owner
        rivals = {seat.owner: seat.rivals for seat in self._first}
        for bin_ in self._bins:
            node = self._problem.hosts[bin_.nodes[0][1][0]].node
            for index, variable in bin_.seats.items():
                seat = self._first[index]
                for key in sorted({key for key, _ in seat.rivals}):
                    if (value := node.domain(key)) is not None and seat.owner is not None:
                        there[key, value, seat.owner].append((variable, 1))
        present = {place: self._program.variable(1) for place in there}
        pods = Counter(seat.owner for seat in self._problem.seats)
        for (key, value, owner), terms in there.items():
            most = 1 if (key, owner) in rivals[owner] else pods[owner]
            self._program.at_most([*terms, (present[key, value, owner], -most)])
            for other in sorted(other for theirs, other in rivals[owner] if theirs == key and other > owner):
                if (key, value, other) in present:
                    self._program.at_most(
                        [(present[key, value, owner], 1), (present[key, value, other], 1)], 1
                    )

    def solve(self) -> Solution | None:
        hosts = self._problem.hosts
        cards: Terms = [(variable, 1) for each in self._bins for variable in each.cards.values()]
        changed = [node for each in self._bins if each.menu is not None for node in each.nodes]
        node_cost = sum(host.disturbance for host in hosts.values()) + len(self._problem.seats) + 1
        upheaval: Terms = self._displaced + [
            (variable, node_cost + fmean(hosts[host].disturbance for host in batch))
            for variable, batch in changed
        ]
        objectives = [(cards, 0.0), (upheaval, 0 if self._exact else _POOLED_GAP)]
        unseated: Terms = [(variable, 1) for variable in self._unseated]
        values = self._program.minimise(objectives, zero=unseated)
        if values is None and not self._frozen:
            ranks = [seat.rank for seat in self._first]
            by_rank = [
                ([term for term, own in zip(unseated, ranks, strict=True) if own == rank], 0.0)
                for rank in range(PINNED, SPARE + 1)
                if rank in ranks
            ]
            values = self._program.minimise(by_rank + objectives, zero=[])
        return None if values is None else Solution(self._read(values), self._program.proved)

    def _read(self, values: list[int]) -> list[Bin]:
        hosts, seats = self._problem.hosts, self._problem.seats
        bins = [Bin(each.menu) for each in self._bins]
        taken: set[int] = set()
        # The bins that change come last in each pool. They pick first, and pick the emptiest nodes.
        for bin_, variables in reversed(list(zip(bins, self._bins, strict=True))):
            for variable, batch in variables.nodes:
                free = (host for host in batch if host not in taken)
                bin_.hosts += sorted(free, key=lambda host: hosts[host].disturbance)[: values[variable]]
            taken.update(bin_.hosts)
            bin_.cards.update({layout: values[variable] for layout, variable in variables.cards.items()})
            bin_.seats += (number for host in bin_.hosts for number in self._tied[host])
        bin_of: dict[int | None, int] = {host: n for n, each in enumerate(bins) for host in each.hosts}
        for index, sort in enumerate(self._sorts):
            quota = Counter({n: values[v.seats[index]] for n, v in enumerate(self._bins) if index in v.seats})
            away = []
            for number in sort:
                if quota[own := bin_of.get(seats[number].home, -1)] > 0:
                    quota[own] -= 1
                    bins[own].seats.append(number)
                else:
                    away.append(number)
            # Dealt out in proportion, so that each bin gets large and small pods alike.
            away.sort(
                key=lambda number: (
                    (seats[number].owner or 0) * bool(seats[number].rivals),
                    seats[number].cores,
                )
            )
            turns = sorted(((turn + 0.5) / count, n) for n, count in quota.items() for turn in range(count))
            for number, (_, target) in zip(away, turns, strict=False):
                bins[target].seats.append(number)
        return [each for each in bins if each.hosts]


def _tied_seats(problem: Problem) -> dict[int, list[int]]:
    """Seats that have one host and surely fit on it. As part of that host they do not split its pool."""
    tied = defaultdict(list)
    for number, seat in enumerate(problem.seats):
        if len(seat.hosts) == 1:
            tied[min(seat.hosts)].append(number)
    for number, members in tied.items():
        host, needs = problem.hosts[number], total(problem.seats[each].needs for each in members)
        cuttable = not host.fixed and host.strategy == "mixed" and needs.total() <= len(host.cards)
        if not cuttable and not needs <= total(host.cards):
            members[:] = [each for each in members if problem.seats[each].rank <= KEPT]
            if not total(problem.seats[each].needs for each in members) <= total(host.cards):
                members.clear()
    return tied
