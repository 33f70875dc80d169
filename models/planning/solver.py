"""The integer program: which nodes are repartitioned, into which layouts, and where the pods go.

Like nodes form a *pool*. A pool has one *bin* for the nodes that keep their layout and one for each way to
repartition them; its interchangeable nodes form *node groups*. Like pods form *pod groups*. In the exact
program a pool is one node and only identical pods are grouped, so its answer is complete. The pooled
program does not grow with the cluster, and leaves the choice of node within a bin to `assignment`.

Variables, all whole numbers from 0:
    nodes[b, n]       nodes of node group n that go in bin b
    cards[b, l]       cards of bin b that are in use with layout l
    pods[b, g]        pods of pod group g that run in bin b
    unschedulable[g]  pods of g that run nowhere
    displaced[b, g]   pods of g that must leave a node that keeps its layout

Constraints:
    1. Each node is in one bin:  sum over b of nodes[b, n] = the size of n.
    2. Each pod is counted once:  sum over b of pods[b, g] + unschedulable[g] = the size of g.
    3. A bin uses no more cards than its nodes have; if they keep their layout, that holds for each l.
    4. For each profile, a bin's pods need no more slices than its cards offer.
    5. A bin's pods request no more CPU and memory than its nodes have left.
    6. Anti-affinity holds: in every topology domain if exact, and else as one replica for each node.
    7. If pooled: a pod with several devices finds them on one node.
    8. displaced[b, g] >= the pods of g on those nodes now - pods[b, g].

Objectives, each minimised without making an earlier one worse:
    1. Unschedulable pods, one priority at a time.
    2. Cards taken, as `GpuNode.cards_taken` counts them.
    3. Repartitioned nodes that wait for an owner; then those whose batch work will outlast a drain; then the
       hours that nodes wait for batch work.
    4. Repartitioned nodes; then their drain cost plus the displaced pods, doubled where work is protected.
       Of two nodes that are otherwise alike, one with empty partitioned cards is changed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import fmean

from models.capacity.layouts import Layout, fewest_cards, layout_of, most_per_card, total
from models.planning.hosts import LONG_BATCH_WORK, OWNERS
from models.planning.integer_program import IntegerProgram, Terms, minus
from models.planning.problem import KEPT, Geometries, PackingProblem

# Real pods never fill pooled CPU and memory to the brim.
_POOLED_FILL = 0.95
_POOLED_GAP = 0.01


@dataclass
class Bin:
    geometries: Geometries | None  # None for the nodes that keep their layout
    hosts: list[int] = field(default_factory=list)
    cards: Counter[Layout] = field(default_factory=Counter)
    pods: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Solution:
    bins: list[Bin]
    proved: bool
    cards: int


class _PodGroup:
    """Pods that the program does not tell apart. `members` are indexes into the problem's pods."""

    def __init__(self, problem: PackingProblem, members: list[int]) -> None:
        pods = [problem.pods[number] for number in members]
        self.members, self.example = members, pods[0]
        self.mean = {name: fmean(getattr(pod, name) for pod in pods) for name in ("cores", "memory_gib")}
        self.on_host = Counter(pod.current_host for pod in pods)
        self.owners = len({pod.owner for pod in pods})


@dataclass
class _BinVariables:
    geometries: Geometries | None
    nodes: dict[int, list[int]]  # the hosts of a node group, by the variable that counts them
    cards: dict[Layout, int] = field(default_factory=dict)
    pods: dict[_PodGroup, int] = field(default_factory=dict)


def solve(problem: PackingProblem, exact: bool, frozen: bool = False) -> Solution | None:
    """Builds and solves the program. With `frozen`, no node changes and every pod must fit."""
    return _Formulation(problem, exact, frozen).solve()


def _grouped(numbers: Iterable[int], key: Callable[[int], object]) -> list[list[int]]:
    groups = defaultdict(list)
    for number in numbers:
        groups[key(number)].append(number)
    return list(groups.values())


class _Formulation:
    def __init__(self, problem: PackingProblem, exact: bool, frozen: bool) -> None:
        self._problem, self._exact, self._frozen = problem, exact, frozen
        self._hosts, self._pods = problem.hosts, problem.pods
        self._program = IntegerProgram()
        self._bins: list[_BinVariables] = []
        self._displaced: Terms = []
        self._tied = defaultdict(list) if exact else _tied_pods(problem)
        self._held = {host: total(self._pods[n].needs for n in self._tied[host]) for host in self._hosts}
        movable = sorted(set(range(len(self._pods))).difference(*self._tied.values()))
        self._groups = [_PodGroup(problem, members) for members in _grouped(movable, self._pod_group_key)]
        self._requested = {
            name: sum(getattr(pod, name) for pod in self._pods) for name in ("cores", "memory_gib")
        }
        self._host_sets = list(dict.fromkeys(group.example.hosts for group in self._groups))
        for pool in _grouped(self._hosts, self._pool_key):
            self._add_pool(pool)
        self._unschedulable = {group: self._program.variable(len(group.members)) for group in self._groups}
        for group, unschedulable in self._unschedulable.items():  # constraint 2
            placed: Terms = [(bin_.pods[group], 1) for bin_ in self._bins if group in bin_.pods]
            self._program.exactly([*placed, (unschedulable, 1)], len(group.members))
        if exact:
            self._add_anti_affinity()

    def _pod_group_key(self, number: int) -> object:
        pod = self._pods[number]
        key = (pod.needs, pod.hosts, pod.priority)
        if self._exact:
            return *key, pod.cores, pod.memory_gib, pod.owner if pod.anti_affinity else None
        return *key, pod.one_per_node

    def _pool_key(self, number: int) -> object:
        host = self._hosts[number]
        kind = (host.model_name, host.strategy, bool(host.fixed), len(host.cards))
        return number if self._exact else (*kind, *(number in hosts for hosts in self._host_sets))

    def _node_group_key(self, number: int) -> object:
        host = self._hosts[number]
        return (
            host.cards,
            host.occupied_cards,
            host.has_other_pods and host.occupied_cards,
            layout_of(self._held[number]),
            host.wait,
            host.wait_cost.bit_length(),
            host.drain_cost.bit_length(),
        )

    def _add_pool(self, pool: list[int]) -> None:
        """Adds the pool's bins with their variables, and constraint 1."""
        node_groups = _grouped(pool, self._node_group_key)
        bins = [
            _BinVariables(way, {self._program.variable(self._may_take(g, way)): g for g in node_groups})
            for way in (None, *(() if self._frozen else self._problem.ways_to_repartition(pool[0])))
        ]
        for hosts, *variables in zip(node_groups, *(bin_.nodes for bin_ in bins), strict=True):
            self._program.exactly([(variable, 1) for variable in variables], len(hosts))
        for bin_ in bins:
            self._add_cards(bin_, len(pool) * len(self._hosts[pool[0]].cards))
            self._add_pods(bin_, pool)
            self._limit_cpu_and_memory(bin_)
        self._bins += bins

    def _may_take(self, hosts: list[int], geometries: Geometries | None) -> int:
        """Returns the node group's size, or 0 if the bin could not serve the pods tied to its nodes."""
        held, cards = self._held[hosts[0]], self._hosts[hosts[0]].cards
        possible = held <= total(cards) if geometries is None else held.keys() <= total(geometries).keys()
        return len(hosts) if possible else 0

    def _add_cards(self, bin_: _BinVariables, most: int) -> None:
        """Adds the `cards` variables, and constraint 3."""
        program = self._program
        if bin_.geometries is not None:
            bin_.cards = {layout: program.variable(most) for layout in bin_.geometries}
            supply: Terms = [(nodes, len(self._hosts[hosts[0]].cards)) for nodes, hosts in bin_.nodes.items()]
            program.at_most([*((variable, 1) for variable in bin_.cards.values()), *minus(supply)])
            return
        present: dict[Layout, Terms] = defaultdict(list)
        held: dict[Layout, Terms] = defaultdict(list)  # by tied pods
        for nodes, hosts in bin_.nodes.items():
            cards = self._hosts[hosts[0]].cards
            for layout, count in Counter(cards).items():
                present[layout].append((nodes, count))
            for layout, count in Counter(fewest_cards(cards, self._held[hosts[0]])).items():
                held[layout].append((nodes, count))
        for layout, supply in present.items():
            bin_.cards[layout] = program.variable(most)
            program.at_most([(bin_.cards[layout], 1), *minus(supply)])
            if held[layout]:
                program.at_most([*held[layout], (bin_.cards[layout], -1)])

    def _add_pods(self, bin_: _BinVariables, pool: list[int]) -> None:
        """Adds the `pods` variables, constraint 4, and constraint 6's one replica for each node."""
        program, offered = self._program, total(bin_.cards)
        needed: dict[str, Terms] = defaultdict(list)
        for group in self._groups:
            pod = group.example
            if pool[0] not in pod.hosts or not all(offered[profile] for profile, _ in pod.needs):
                continue
            bin_.pods[group] = pods = program.variable(len(group.members))
            for profile, count in pod.needs:
                needed[profile].append((pods, count))
            if pod.one_per_node:
                program.at_most([(pods, 1), *((nodes, -group.owners) for nodes in bin_.nodes)])
            if bin_.geometries is None:
                self._count_displaced(bin_, group)
        for nodes, hosts in bin_.nodes.items():
            for profile, count in self._held[hosts[0]].items():
                needed[profile].append((nodes, count))
        for profile, terms in needed.items():
            supply = ((cards, dict(layout).get(profile, 0)) for layout, cards in bin_.cards.items())
            program.at_most([*terms, *minus(supply)])
        if not self._exact:
            self._keep_devices_on_one_node(bin_)

    def _count_displaced(self, bin_: _BinVariables, group: _PodGroup) -> None:
        """Adds constraint 8, which counts the pods that must leave a node that keeps its layout."""
        now = [(nodes, fmean(group.on_host[host] for host in hosts)) for nodes, hosts in bin_.nodes.items()]
        if any(count for _, count in now):
            displaced = self._program.variable(len(group.members))
            self._program.at_most([*now, (bin_.pods[group], -1), (displaced, -1)])
            protected = all(self._hosts[hosts[0]].wait for hosts in bin_.nodes.values())
            self._displaced.append((displaced, 2 if protected else 1))

    def _keep_devices_on_one_node(self, bin_: _BinVariables) -> None:
        """Adds constraint 7: a pod of four cards cannot take one from each of four nodes."""
        large = {pods: group.example.needs for group, pods in bin_.pods.items() if group.example.size > 1}
        for profile, size in sorted({need for needs in large.values() for need in needs if need[1] > 1}):
            terms: Terms = [(pods, dict(needs).get(profile, 0) // size) for pods, needs in large.items()]
            for nodes, hosts in bin_.nodes.items():
                cards, way = self._hosts[hosts[0]].cards, bin_.geometries
                most = total(cards)[profile] if way is None else most_per_card(way)[profile] * len(cards)
                terms.append((nodes, -(max(most - self._held[hosts[0]][profile], 0) // size)))
            self._program.at_most(terms)

    def _limit_cpu_and_memory(self, bin_: _BinVariables) -> None:
        """Adds constraint 5. A node's room is capped at all that is requested, to keep factors small."""
        fill = 1 if self._exact or bin_.geometries is None else _POOLED_FILL
        for name, requested in self._requested.items():
            terms: Terms = [(pods, group.mean[name]) for group, pods in bin_.pods.items()]
            for nodes, hosts in bin_.nodes.items():
                left = sum(getattr(self._hosts[host], name) for host in hosts) * fill
                left -= sum(getattr(self._pods[n], name) for host in hosts for n in self._tied[host])
                terms.append((nodes, -min(max(left / len(hosts), 0), requested + 1)))
            self._program.at_most(terms)

    def _add_anti_affinity(self) -> None:
        """Adds constraint 6, with a 0-1 variable for whether an owner has pods in a topology domain."""
        in_domain: dict[tuple[str, str, int], Terms] = defaultdict(list)  # by key, domain and owner
        rules = {group.example.owner: group.example.anti_affinity for group in self._groups}
        for bin_ in self._bins:
            ((host,),) = bin_.nodes.values()
            for group, pods in bin_.pods.items():
                owner = group.example.owner
                for key in sorted({key for key, _ in rules[owner]}):
                    if (domain := self._hosts[host].node.domain(key)) is not None and owner is not None:
                        in_domain[key, domain, owner].append((pods, 1))
        present = {place: self._program.variable(1) for place in in_domain}
        replicas = Counter(pod.owner for pod in self._pods)
        for (key, domain, owner), terms in in_domain.items():
            own = present[key, domain, owner]
            self._program.at_most([*terms, (own, -1 if (key, owner) in rules[owner] else -replicas[owner])])
            for their_key, other in sorted(rules[owner]):
                if their_key == key and other > owner and (key, domain, other) in present:
                    self._program.at_most([(own, 1), (present[key, domain, other], 1)], 1)

    def solve(self) -> Solution | None:
        """Solves with every pod scheduled, the usual case, and only if that fails with objective 1."""
        cards: Terms = [term for bin_ in self._bins for term in self._cards_taken(bin_)]
        # More than all drain costs and displaced pods together, so that fewer nodes always wins.
        node_cost = sum(host.drain_cost + 1 for host in self._hosts.values()) + 2 * len(self._pods) + 1
        changed = [group for bin_ in self._bins if bin_.geometries for group in bin_.nodes.items()]
        disruption: Terms = self._displaced + [
            (
                nodes,
                node_cost
                + fmean(
                    self._hosts[host].drain_cost + 0.5 * (not self._hosts[host].empty_cards) for host in hosts
                ),
            )
            for nodes, hosts in changed
        ]
        stuck_cost = {LONG_BATCH_WORK: 1, OWNERS: len(self._hosts) + 1}
        examples = [(nodes, self._hosts[hosts[0]]) for nodes, hosts in changed]
        stuck: Terms = [(nodes, stuck_cost[host.wait]) for nodes, host in examples if host.wait in stuck_cost]
        waiting: Terms = [(nodes, host.wait_cost) for nodes, host in examples if host.wait_cost]
        objectives = [
            (cards, 0.0),
            (stuck, 0.0),
            (waiting, 0.0),
            (disruption, 0 if self._exact else _POOLED_GAP),
        ]
        values = self._program.minimise(objectives, zero=self._unschedulable.values())
        if values is None and not self._frozen:
            by_priority: dict[int, Terms] = defaultdict(list)
            for group, unschedulable in self._unschedulable.items():
                by_priority[group.example.priority].append((unschedulable, 1))
            values = self._program.minimise([(by_priority[n], 0.0) for n in sorted(by_priority)] + objectives)
        if values is None:
            return None
        taken = round(sum(values[variable] * factor for variable, factor in cards))
        return Solution(self._read_bins(values), self._program.proved, taken)

    def _cards_taken(self, bin_: _BinVariables) -> Terms:
        """States objective 2 for one bin: what its nodes take as they are, and what each card in use adds."""
        unused = bin_.geometries[0] if bin_.geometries else None
        hosts = {nodes: self._hosts[group[0]] for nodes, group in bin_.nodes.items()}
        terms: Terms = [(nodes, host.cards_taken((), unused)) for nodes, host in hosts.items()]
        host = next(iter(hosts.values()))
        base = host.cards_taken((), unused)
        return terms + [
            (cards, host.cards_taken([layout], unused) - base) for layout, cards in bin_.cards.items()
        ]

    def _read_bins(self, values: list[int]) -> list[Bin]:
        """Turns counts back into particular nodes and pods."""
        bins = [Bin(variables.geometries) for variables in self._bins]
        bin_of: dict[int | None, int] = {}
        # The bins that change come last in each pool. They pick first, and pick the emptiest nodes.
        for index, variables in reversed(list(enumerate(self._bins))):
            bin_ = bins[index]
            for nodes, hosts in variables.nodes.items():
                free = (host for host in hosts if host not in bin_of)
                bin_.hosts += sorted(free, key=lambda host: self._hosts[host].drain_cost)[: values[nodes]]
            bin_of.update(dict.fromkeys(bin_.hosts, index))
            bin_.cards.update({layout: values[cards] for layout, cards in variables.cards.items()})
            bin_.pods += (number for host in bin_.hosts for number in self._tied[host])
        for group in self._groups:
            counts = Counter({n: values[v.pods[group]] for n, v in enumerate(self._bins) if group in v.pods})
            moving = []
            for number in group.members:
                if counts[own := bin_of.get(self._pods[number].current_host, -1)] > 0:
                    counts[own] -= 1
                    bins[own].pods.append(number)
                else:
                    moving.append(number)
            # Dealt out in proportion, so that each bin gets large and small pods alike.
            turns = sorted(((turn + 0.5) / count, n) for n, count in counts.items() for turn in range(count))
            for number, (_, index) in zip(sorted(moving, key=self._dealing_order), turns, strict=False):
                bins[index].pods.append(number)
        return [bin_ for bin_ in bins if bin_.hosts]

    def _dealing_order(self, number: int) -> tuple[int, float]:
        pod = self._pods[number]
        return (pod.owner or 0) if pod.anti_affinity else 0, pod.cores


def _tied_pods(problem: PackingProblem) -> dict[int, list[int]]:
    """Finds the pods that can run on only one host and surely fit. They count as part of that host."""
    tied = defaultdict(list)
    for number, pod in enumerate(problem.pods):
        if len(pod.hosts) == 1:
            tied[min(pod.hosts)].append(number)
    for number, members in tied.items():
        host, needs = problem.hosts[number], total(problem.pods[n].needs for n in members)
        can_be_made = not host.fixed and host.strategy == "mixed" and needs.total() <= len(host.cards)
        if not can_be_made and not needs <= total(host.cards):
            members[:] = [n for n in members if problem.pods[n].priority <= KEPT]
            if not total(problem.pods[n].needs for n in members) <= total(host.cards):
                members.clear()
    return tied
