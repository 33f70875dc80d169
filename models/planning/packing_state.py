"""What every node has left while pods are assigned to nodes one at a time.

Each assignment is checked as the scheduler would check it, so any state that is reached is feasible.
A card starts *unused*; once a pod needs it, it is *used* and its slices are free for other pods too.
Arrays are indexed by host number, and a pod is named by its index in the problem.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from models.capacity.layouts import WHOLE_CARD, Layout, fewest_cards, most_per_card, total
from models.kube.node_index import Counts, Mask
from models.plan import WHOLE
from models.planning.problem import PINNED, Geometries, Packing, PackingProblem, PodDemand

_ROUNDING = 1e-9


class PackingState:
    def __init__(self, problem: PackingProblem) -> None:
        self.problem, self.pods = problem, problem.pods
        self._size = size = max(problem.hosts, default=0) + 1
        self.host_of: list[int | None] = [None] * len(problem.pods)
        self.pods_on: dict[int, set[int]] = defaultdict(set)
        self._hosts_of_owner: dict[int | None, list[int]] = defaultdict(list)
        self.waiting: Counter[str] = Counter()  # the slices that unassigned pods need
        self.planned_cards: Counter[Layout] = Counter()  # what the solver gave the bin being filled
        self.geometries: dict[int, Geometries] = {}  # of the hosts that are repartitioned
        self.unused_cards = {number: list(host.cards) for number, host in problem.hosts.items()}
        self._used_cards: dict[int, list[Layout]] = defaultdict(list)
        self.reserved = np.zeros(size, dtype=np.int64)  # devices of unassigned pods that run there now
        # By profile: the free slices on used cards, and the most that the unused cards could add.
        self._free = defaultdict[str, Counts](lambda: np.zeros(size, dtype=np.int64))
        self._potential = {profile: np.zeros(size, dtype=np.int64) for profile in problem.profiles}
        # What is left, and what typical pods would request to fill the free slices.
        self._cores, self._memory = np.zeros(size), np.zeros(size)
        self._expected_cores, self._expected_memory = np.zeros(size), np.zeros(size)
        self._typical = _typical_requests(problem.pods)
        means = np.mean([*self._typical.values()] or [(1, 1)], axis=0)
        self._mean_cores, self._mean_memory = (max(float(mean), 1e-3) for mean in means)
        self._masks: dict[frozenset[int], Mask] = {}
        self._domains: dict[str, Counts] = {}
        for number, host in problem.hosts.items():
            self._cores[number], self._memory[number] = host.cores, host.memory_gib
            self._update_potential(number)
        for pod in problem.pods:
            if pod.current_host is not None:
                self.reserved[pod.current_host] += pod.size

    def mask(self, hosts: Iterable[int]) -> Mask:
        mask = np.zeros(self._size, dtype=bool)
        mask[list(hosts)] = True
        return mask

    def weight(self, number: int) -> float:
        """Returns a pod's CPU and memory as one figure, each relative to the mean."""
        return self.pods[number].cores / self._mean_cores + self.pods[number].memory_gib / self._mean_memory

    def least_allocated(self, among: Mask) -> int:
        """Returns the host with most CPU and memory for each of its free slices."""
        cores = self._cores / (self._expected_cores + self._mean_cores)
        memory = self._memory / (self._expected_memory + self._mean_memory)
        return _best(among, np.minimum(cores, memory))

    def admitting(self, pod: PodDemand) -> Mask:
        """Returns the hosts that pass every check but the one for devices."""
        if pod.hosts not in self._masks:
            self._masks[pod.hosts] = self.mask(pod.hosts)
        passed = self._masks[pod.hosts] & (self._cores >= pod.cores - _ROUNDING)
        passed &= self._memory >= pod.memory_gib - _ROUNDING
        for key, other in pod.anti_affinity:
            if self._hosts_of_owner[other]:
                domains = self._domains_by(key)
                forbidden = np.zeros(self._size + 1, dtype=bool)
                forbidden[domains[self._hosts_of_owner[other]]] = True
                forbidden[0] = False
                passed &= ~forbidden[domains]
        return passed

    def with_devices(self, pod: PodDemand, new_cards: bool = False) -> Mask:
        """Returns the hosts that have the pod's devices free, or with `new_cards` could have."""
        enough = np.ones(self._size, dtype=bool)
        for profile, count in pod.needs:
            enough &= self._free[profile] + (self._potential[profile] if new_cards else 0) >= count
        return enough

    def try_assign(self, number: int, among: Mask, new_cards: bool) -> bool:
        """Tries the pod's present node, then a used card, and then, with `new_cards`, an unused one."""
        pod = self.pods[number]
        current = pod.current_host
        if current is not None and among[current] and self.try_assign_to(number, current, new_cards):
            return True
        hosts = among & self.admitting(pod)
        if (ready := hosts & self.with_devices(pod)).any():
            return self.assign(number, self.least_allocated(ready))
        if not new_cards or not (hosts := hosts & self.with_devices(pod, new_cards=True)).any():
            return False
        profile, count = pod.needs[0]
        surplus = self._free[profile] + self._potential[profile] - self.reserved - count
        if count > 1:  # the tightest node that pushes nobody out
            return self.assign(number, _best(hosts, np.where(surplus < 0, 1000 * surplus, -surplus)))
        unreserved = hosts & (surplus >= 0)
        return self.assign(number, self.least_allocated(unreserved if unreserved.any() else hosts))

    def try_assign_to(self, number: int, host: int, new_cards: bool = False) -> bool:
        """Assigns the pod to one host if it passes the same checks, without looking at the others."""
        pod = self.pods[number]
        for profile, count in pod.needs:
            if self._free[profile][host] + (self._potential[profile][host] if new_cards else 0) < count:
                return False
        if pod.priority != PINNED:  # a pinned pod is there, whatever the sums say
            if self._cores[host] < pod.cores - _ROUNDING or self._memory[host] < pod.memory_gib - _ROUNDING:
                return False
            if host not in pod.hosts or (pod.anti_affinity and not self.admitting(pod)[host]):
                return False
        return self.assign(number, host)

    def assign(self, number: int, host: int) -> bool:
        """Puts the pod on the host, using more cards as needed. It checks nothing but the devices."""
        pod = self.pods[number]
        while lacking := {p: n - self._free[p][host] for p, n in pod.needs if n > self._free[p][host]}:
            layout = self._best_layout(host, lacking)
            if layout is None:
                return False
            self.use_card(host, layout)
        self._charge(pod, host, 1)
        self._hosts_of_owner[pod.owner].append(host)
        self.pods_on[host].add(number)
        self.host_of[number] = host
        return True

    def unassign(self, number: int) -> int:
        """Takes a pod off its host, and says which that was."""
        host = self.host_of[number]
        assert host is not None
        self._charge(self.pods[number], host, -1)
        self._hosts_of_owner[self.pods[number].owner].remove(host)
        self.pods_on[host].remove(number)
        self.host_of[number] = None
        return host

    def _charge(self, pod: PodDemand, host: int, sign: int) -> None:
        for profile, count in pod.needs:
            self._add_free(host, profile, -sign * count)
        self._cores[host] -= sign * pod.cores
        self._memory[host] -= sign * pod.memory_gib
        if pod.current_host is not None:
            self.reserved[pod.current_host] -= sign * pod.size

    def _best_layout(self, host: int, lacking: dict[str, int]) -> Layout | None:
        """Picks the next card's layout: by how much of `lacking` it covers, the solver's choice, then use."""
        unused = self.unused_cards[host]
        choices = self.geometries.get(host, unused) if unused else ()
        if WHOLE in lacking:
            return WHOLE_CARD if WHOLE_CARD in choices else None

        def merit(layout: Layout) -> tuple[int, bool, int]:
            covered = sum(min(count, lacking.get(profile, 0)) for profile, count in layout)
            wanted = sum(min(count, self.waiting[profile]) for profile, count in layout)
            return covered, self.planned_cards[layout] > 0, wanted

        best = max(choices, key=merit, default=None)
        return best if best and merit(best)[0] else None

    def use_card(self, host: int, layout: Layout) -> None:
        unused = self.unused_cards[host]
        unused.remove(layout if layout in unused else unused[-1])
        self._used_cards[host].append(layout)
        self.planned_cards[layout] -= 1
        for profile, count in layout:
            self._add_free(host, profile, count)
        self._update_potential(host)

    def _add_free(self, host: int, profile: str, count: int) -> None:
        self._free[profile][host] += count
        if profile != WHOLE and profile in self._typical:
            self._expected_cores[host] += count * self._typical[profile][0]
            self._expected_memory[host] += count * self._typical[profile][1]

    def _update_potential(self, host: int) -> None:
        geometries, unused = self.geometries.get(host), self.unused_cards[host]
        offers = total(unused) if geometries is None else most_per_card(geometries)
        for profile, potential in self._potential.items():
            potential[host] = offers[profile] * (1 if geometries is None else len(unused))

    def _domains_by(self, key: str) -> Counts:
        """Numbers the hosts by their value of the label, with 0 where a node lacks it."""
        if key not in self._domains:
            numbers: dict[str | None, int] = {None: 0}
            self._domains[key] = np.zeros(self._size, dtype=np.int64)
            for number, host in self.problem.hosts.items():
                self._domains[key][number] = numbers.setdefault(host.node.domain(key), len(numbers))
        return self._domains[key]

    def repartition(self, host: int, geometries: Geometries | None) -> None:
        """Lets the host's unused cards take these layouts, or for None their own. An empty host is reset."""
        if not self.pods_on[host]:
            for profile, free in self._free.items():
                self._add_free(host, profile, -int(free[host]))
            self.unused_cards[host], self._used_cards[host] = list(self.problem.hosts[host].cards), []
        self.geometries.pop(host, None)
        if geometries is not None:
            self.geometries[host] = geometries
        self._update_potential(host)

    def packing(self) -> Packing:
        """Returns the result, without the cards that ended up empty and the changes that gained nothing."""
        result = Packing(self.host_of)
        for number in sorted({*self.pods_on, *self.geometries}):
            host, needs = self.problem.hosts[number], total(self.pods[n].needs for n in self.pods_on[number])
            result.used[number] = used = fewest_cards(self._used_cards[number], needs)
            if number in self.geometries:
                unchanged, unused = fewest_cards(host.cards, needs), self.geometries[number][0]
                if needs <= total(host.cards) and host.cards_taken(unchanged, None) <= host.cards_taken(
                    used, unused
                ):
                    result.used[number] = unchanged
                else:
                    result.repartitioned[number] = unused
        return result


def _best(among: Mask, scores: np.ndarray) -> int:
    return int(np.where(among, scores, -np.inf).argmax())


def _typical_requests(pods: Iterable[PodDemand]) -> dict[str, tuple[float, float]]:
    """Returns the mean cores and GiB that come with one slice of each profile."""
    sums: dict[str, tuple[float, float, int]] = {}
    for pod in pods:
        cores, memory, count = sums.get(pod.needs[0][0], (0, 0, 0))
        sums[pod.needs[0][0]] = cores + pod.cores, memory + pod.memory_gib, count + pod.size
    return {profile: (cores / count, memory / count) for profile, (cores, memory, count) in sums.items()}
