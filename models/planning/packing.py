"""Chooses how to solve a packing problem: node by node where it is small, pooled where it is not."""

from collections import defaultdict
from collections.abc import Sequence

from models.kube.placement import HOSTNAME
from models.planning.assignment import assign_pods
from models.planning.hosts import GpuNode
from models.planning.problem import Packing, PackingProblem, PodDemand
from models.planning.solver import Solution, solve

EXACT_NODES = 10
EXACT_NODES_TIMES_SHAPES = 200
WORTHWHILE_GAIN = 0.01
"""Where the answer is not proved best, nodes change only to free more than this share of the cards."""


def pack(hosts: Sequence[GpuNode], pods: Sequence[PodDemand]) -> Packing:
    whole = Packing([None] * len(pods))
    shortfall = 0
    for members, numbers in _independent_parts(hosts, pods):
        part = _pack(
            PackingProblem({host: hosts[host] for host in members}, [pods[number] for number in numbers])
        )
        for number, host in zip(numbers, part.hosts, strict=True):
            whole.hosts[number] = host
        whole.used |= part.used
        whole.repartitioned |= part.repartitioned
        shortfall += max(part.cards - (part.target or part.cards), 0)
    whole.target = whole.cards - shortfall
    return whole


def _independent_parts(
    hosts: Sequence[GpuNode], pods: Sequence[PodDemand]
) -> list[tuple[list[int], list[int]]]:
    """Splits the problem by model of card, except where some pod ties two models together."""
    host_sets = {
        host_set: {hosts[host].model_name for host in host_set} for host_set in {pod.hosts for pod in pods}
    }
    zoned = [host_sets[pod.hosts] for pod in pods if any(key != HOSTNAME for key, _ in pod.anti_affinity)]
    part = {host.model_name: host.model_name for host in hosts}
    for models in (*host_sets.values(), set().union(*zoned)):
        joined = {part[model] for model in models}
        part = {model: min(joined) if own in joined else own for model, own in part.items()}
    numbers = defaultdict(list)
    for number, pod in enumerate(pods):
        if pod.hosts:
            numbers[part[min(host_sets[pod.hosts])]].append(number)
    return [
        (sorted(set().union(*{pods[number].hosts for number in members})), members)
        for members in numbers.values()
    ]


def _pack(problem: PackingProblem) -> Packing:
    shapes = {(pod.needs, pod.hosts, pod.cores, pod.memory_gib, pod.anti_affinity) for pod in problem.pods}
    small = len(problem.hosts) <= EXACT_NODES and len(problem.hosts) * len(shapes) <= EXACT_NODES_TIMES_SHAPES
    exact = solve(problem, exact=True) if small else None
    if exact and exact.proved:
        return _as_solved(problem, exact)
    pooled = solve(problem, exact=False)
    candidates = [assign_pods(problem, pooled.bins if pooled else ())]
    candidates += [_as_solved(problem, exact)] if exact else []
    best = min(candidates, key=lambda packing: packing.score(problem))
    best.target = pooled.cards if pooled else None
    return (best.repartitioned and _without_changes(problem, best)) or best


def _without_changes(problem: PackingProblem, best: Packing) -> Packing | None:
    """Packs onto today's layouts if that is about as good, so a second plan leaves the first alone."""
    frozen = solve(problem, exact=False, frozen=True)
    enough = best.cards * (1 + WORTHWHILE_GAIN)
    if frozen is None or frozen.cards > enough:
        return None
    for bins in (frozen.bins, ()):
        kept = assign_pods(problem, bins, frozen=True)
        if kept.unschedulable(problem) <= best.unschedulable(problem) and kept.cards <= enough:
            kept.target = best.target
            return kept
    return None


def _as_solved(problem: PackingProblem, solution: Solution) -> Packing:
    result = Packing([None] * len(problem.pods))
    for bin_ in solution.bins:
        (host,) = bin_.hosts
        result.used[host] = list(bin_.cards.elements())
        if bin_.geometries is not None:
            result.repartitioned[host] = bin_.geometries[0]
        for number in bin_.pods:
            result.hosts[number] = host
    return result
