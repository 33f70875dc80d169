"""Chooses how to solve a packing problem: node by node where it is small, pooled where it is not."""

from collections import defaultdict
from collections.abc import Sequence

from models.kube.placement import HOSTNAME
from models.planning.hosts import Host
from models.planning.problem import Arrangement, Problem
from models.planning.seating import seat_all
from models.planning.seats import Seat
from models.planning.solving import Solution, solve

EXACT_NODES = 10
EXACT_NODES_TIMES_SHAPES = 200
WORTHWHILE_GAIN = 0.01
"""Where the answer is not proved best, nodes change only to free more than this share of the cards."""


def pack(hosts: Sequence[Host], seats: Sequence[Seat]) -> Arrangement:
    whole = Arrangement([None] * len(seats))
    shortfall = 0
    for members, numbers in _independent_parts(hosts, seats):
        part = _pack(Problem({host: hosts[host] for host in members}, [seats[each] for each in numbers]))
        for number, host in zip(numbers, part.where, strict=True):
            whole.where[number] = host
        whole.used |= part.used
        whole.recut |= part.recut
        shortfall += max(part.cards - (part.target or part.cards), 0)
    whole.target = whole.cards - shortfall
    return whole


def _independent_parts(hosts: Sequence[Host], seats: Sequence[Seat]) -> list[tuple[list[int], list[int]]]:
    """One part for each model of card, unless some seat ties two models together."""
    reaches = {reach: {hosts[host].model_name for host in reach} for reach in {seat.hosts for seat in seats}}
    zoned = [reaches[seat.hosts] for seat in seats if any(key != HOSTNAME for key, _ in seat.rivals)]
    part = {host.model_name: host.model_name for host in hosts}
    for models in (*reaches.values(), set().union(*zoned)):
        joined = {part[model] for model in models}
        part = {model: min(joined) if own in joined else own for model, own in part.items()}
    numbers = defaultdict(list)
    for number, seat in enumerate(seats):
        if seat.hosts:
            numbers[part[min(reaches[seat.hosts])]].append(number)
    return [
        (sorted(set().union(*{seats[number].hosts for number in members})), members)
        for members in numbers.values()
    ]


def _pack(problem: Problem) -> Arrangement:
    shapes = {(seat.needs, seat.hosts, seat.cores, seat.memory_gib, seat.rivals) for seat in problem.seats}
    small = len(problem.hosts) <= EXACT_NODES and len(problem.hosts) * len(shapes) <= EXACT_NODES_TIMES_SHAPES
    exact = solve(problem, exact=True) if small else None
    if exact and exact.proved:
        return _as_solved(problem, exact)
    pooled = solve(problem, exact=False)
    candidates = [seat_all(problem, pooled.bins if pooled else ())]
    candidates += [_as_solved(problem, exact)] if exact else []
    best = min(candidates, key=lambda each: each.score(problem))
    best.target = pooled.cards if pooled else None
    return (best.recut and _without_changes(problem, best)) or best


def _without_changes(problem: Problem, best: Arrangement) -> Arrangement | None:
    """Today's layouts, if they are about as good. Without this a second plan could shuffle the first."""
    frozen = solve(problem, exact=False, frozen=True)
    enough = best.cards * (1 + WORTHWHILE_GAIN)
    if frozen is None or frozen.cards > enough:
        return None
    for bins in (frozen.bins, ()):
        kept = seat_all(problem, bins, frozen=True)
        if kept.unseated(problem) <= best.unseated(problem) and kept.cards <= enough:
            kept.target = best.target
            return kept
    return None


def _as_solved(problem: Problem, solution: Solution) -> Arrangement:
    result = Arrangement([None] * len(problem.seats))
    for bin_ in solution.bins:
        (host,) = bin_.hosts
        result.used[host] = list(bin_.cards.elements())
        if bin_.menu is not None:
            result.recut[host] = bin_.menu[0]
        for number in bin_.seats:
            result.where[number] = host
    return result
