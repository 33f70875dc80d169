"""Fits the quotas of Kueue's ClusterQueues and Cohorts to what the nodes offer after a plan.

`apply --plan` changes one object at a time and then asks again. So devices are handed out and taken back one
by one, in an order that gives the other objects the same numbers once some have been changed.
"""

import heapq
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from models.devices.nvidia import WHOLE_GPU
from models.kube.gpu_quotas import GpuQuotas
from models.kube.kueue_flavors import node_labels, why_flavor_refuses
from models.kube.kueue_quotas import Holder, Quota, flavor_names
from models.kube.placement import Placement
from models.kube.pod_resources import read_amount
from models.plan import Move, Plan, QueueNeed, QuotaChange
from models.planning.live_needs import live_needs
from models.planning.offers import NodeOffer, Offers, offered
from models.planning.queue_flavors import QueueFlavors
from models.resize.journal import journal_if_sound
from models.values import Json
from models.wording import some

_UNKNOWN = sys.maxsize  # what a queue is taken to need if the plan has not seen all its workloads


class Stranded(NamedTuple):
    """Says why no quotas serve both the workloads of these queues and the plan."""

    queues: tuple[Holder, ...]
    cause: str
    fix: str


class QueueFit(NamedTuple):
    changes: list[QuotaChange]
    stranded: list[Stranded]


class _Pool(NamedTuple):
    """The nodes of one flavor, with every flavor that has no other nodes."""

    flavors: frozenset[str]
    before: Counter[str]
    after: Counter[str]


def fit_queues(quotas: GpuQuotas, plan: Plan, offers: Offers, workloads: Iterable[Json]) -> QueueFit:
    """Hands out the new slices, takes back the devices that go, and lists what that cannot mend."""
    fitter = _Fitter(quotas, plan, offers, workloads)
    for resource in sorted({*offers.new_resources, *(need.resource for need in fitter.moved)} - {WHOLE_GPU}):
        fitter.hand_out(resource, is_new=resource in offers.new_resources)
    fitter.give_back_whole_cards()
    shrinking = {name for pool in fitter.pools for name in pool.before - pool.after}
    stranded = [each for resource in sorted(shrinking) for each in fitter.take_back(resource)]
    return QueueFit(fitter.changes(), [*stranded, *fitter.without_quota()])


def _pools(flavors: QueueFlavors, offers: Offers) -> list[_Pool]:
    """Lists the pools, the smallest first. Under `single` a node can leave a flavor, so it counts twice."""
    states: list[NodeOffer] = [*offers.before, *offers.after]
    labels = {name: node_labels(spec) for name, spec in flavors.specs.items()}
    nodes = {
        name: {n for n, node in enumerate(states) if node.resources and wanted.items() <= node.labels.items()}
        for name, wanted in labels.items()
    }
    pools = {
        within: _Pool(within, offered(offers.before, labels[name]), offered(offers.after, labels[name]))
        for name in sorted(nodes, key=lambda name: (len(nodes[name]), name))
        if (within := frozenset(other for other in nodes if nodes[other] and nodes[other] <= nodes[name]))
    }
    return list(pools.values())


def _queue(need: QueueNeed) -> Holder:
    return Holder("ClusterQueue", need.queue or "")


def _with_confined(need: QueueNeed, needs: Iterable[QueueNeed]) -> QueueNeed:
    """Adds to the peak all that the same queue needs of these flavors, with no other to go to."""
    confined = (each for each in needs if each.queue == need.queue and {*each.flavors} <= {*need.flavors})
    return need.model_copy(update={"peak": sum(each.peak for each in confined)})


def _shortfall(need: QueueNeed, has: Callable[[Quota], float]) -> tuple[float, float]:
    """Counts what is missing for the largest job, and at the peak."""
    amounts = [has(Quota(_queue(need), flavor, need.resource)) for flavor in need.flavors]
    return max(need.largest - max(amounts, default=0), 0), max(need.peak - sum(amounts), 0)


class _Fitter:
    def __init__(self, quotas: GpuQuotas, plan: Plan, offers: Offers, workloads: Iterable[Json]) -> None:
        self._flavors = flavors = QueueFlavors(quotas)
        self._tree, self.pools = flavors.tree, _pools(flavors, offers)
        self._present = {quota: self._tree.nominal(quota) for quota in self._tree.entries}
        self.moved: list[QueueNeed] = []
        self._needs = [
            need for need in plan.queue_needs if need.queue is None or _queue(need) in self._tree.documents
        ]
        self._live = list(live_needs(workloads, flavors, plan))
        self._vacating: set[tuple[Holder, str]] = set()
        for move in plan.moves:
            if queue := flavors.queues.get((move.namespace, move.queue)):
                self.moved.append(self._need_of(move, queue))
                self._needs += [] if move.namespace in plan.queue_namespaces else self.moved[-1:]
                self._vacating |= {(holder, move.current.resource) for holder in self._tree.lineage(queue)}
        self._unseen = {Holder("ClusterQueue", name) for name in quotas.queues_used_elsewhere}
        self._unseen |= {flavors.queues[key] for key in flavors.queues if key[0] not in plan.queue_namespaces}

    def _need_of(self, move: Move, queue: Holder) -> QueueNeed:
        placement = Placement(node_selector=move.node_selector, tolerations=({"operator": "Exists"},))
        names = flavor_names(self._flavors.group_for(queue, move.planned.resource))
        return QueueNeed(
            queue=queue.name,
            flavors=tuple(n for n in names if not why_flavor_refuses(self._flavors.specs[n], placement)),
            resource=move.planned.resource,
            peak=move.planned.count * move.pods,
            largest=move.planned.count,
            workload=f"{move.kind} {move.namespace}/{move.name}",
        )

    def changes(self) -> list[QuotaChange]:
        return [
            QuotaChange(
                kind=quota.holder.kind,
                name=quota.holder.name,
                flavor=quota.flavor,
                resource=quota.resource,
                before=self._tree.entries[quota].get("nominalQuota"),
                after=self._tree.nominal(quota),
            )
            for quota in sorted(self._tree.entries, key=lambda quota: quota.holder)
            if self._tree.nominal(quota) != self._present.get(quota)
        ]

    def give_back_whole_cards(self) -> None:
        """Raises the quotas that earlier plans lowered, as far as the nodes have whole cards again."""
        tree, first = self._tree, dict[Quota, int]()
        for holder, document in tree.documents.items():
            record = journal_if_sound(document).quota
            for change in reversed(record.changes) if record else ():
                if change.resource == WHOLE_GPU and change.flavor:
                    quota = Quota(holder, change.flavor, WHOLE_GPU)
                    first[quota] = read_amount(WHOLE_GPU, str(change.before)) or 0

        def spare(pool: _Pool) -> int:
            quotas = (
                each for each in tree.entries if each.resource == WHOLE_GPU and each.flavor in pool.flavors
            )
            return min(pool.before[WHOLE_GPU], pool.after[WHOLE_GPU]) - sum(map(tree.nominal, quotas))

        for quota in sorted(first.keys() & tree.entries.keys()):
            room = min((spare(pool) for pool in self.pools if quota.flavor in pool.flavors), default=0)
            if (more := min(first[quota] - tree.nominal(quota), room)) > 0:
                tree.suppose(quota, tree.nominal(quota) + more)

    def take_back(self, resource: str) -> Iterator[Stranded]:
        """Lowers quotas to the devices that are left. Those that were overcommitted already stay so."""
        tree = self._tree
        needs = [
            QueueNeed(queue=queue.name, flavors=(name,), resource=resource, peak=_UNKNOWN)
            for queue in sorted(self._unseen)
            for name in flavor_names(self._flavors.group_for(queue, resource))
        ]
        needs += (need for need in (*self._needs, *self._live) if need.queue and need.resource == resource)
        for pool in self.pools:
            quotas = [
                each for each in tree.entries if each.resource == resource and each.flavor in pool.flavors
            ]
            if pool.after[resource] < sum(map(tree.nominal, quotas)) <= pool.before[resource]:
                yield from self._lower(quotas, pool.after[resource], needs)

    def _lower(self, quotas: Sequence[Quota], devices: int, needs: Sequence[QueueNeed]) -> Iterator[Stranded]:
        """Takes from the queues whose workloads move before any other, and first where most is unused."""
        tree, excess = self._tree, sum(map(self._tree.nominal, quotas)) - devices
        totals = [_with_confined(need, needs) for need in needs]
        lineages = {_queue(need): tree.lineage(_queue(need)) for need in needs}
        borrowing = {_queue(need) for need in totals if any(_shortfall(need, tree.nominal))}

        def at_stake(quota: Quota) -> list[QueueNeed]:
            root = tree.lineage(quota.holder)[-1]
            concerned = {quota.holder, *(queue for queue in borrowing if lineages[queue][-1] == root)}
            return [need for need in totals if quota.flavor in need.flavors and _queue(need) in concerned]

        def turn(quota: Quota) -> tuple[bool, int, Quota]:
            below = (need for need in needs if quota.holder in lineages[_queue(need)])
            used = sum(need.peak for need in below if quota.flavor in need.flavors)
            return (quota.holder, quota.resource) not in self._vacating, used - tree.nominal(quota), quota

        turns, reasons = sorted(map(turn, quotas)), dict[str, Holder]()
        while excess and turns:
            if not tree.nominal(quota := heapq.heappop(turns)[-1]):
                continue
            if harm := self._take_one(quota, at_stake(quota)):
                reasons.setdefault(harm, quota.holder)
            else:
                excess -= 1
                heapq.heappush(turns, turn(quota))
        if excess:
            flavors, resource = some(sorted({quota.flavor for quota in quotas})), quotas[0].resource
            yield Stranded(
                tuple(reasons.values()),
                f"The nodes of flavor {flavors} would have {devices} of {resource}, and its quotas cannot "
                f"go below {devices + excess}: {some(reasons, 3)}.",
                "A job counts at its present size until it has moved. Plan from a new report on every "
                "namespace (-A), keep more devices with --spare, or lower the quotas by hand.",
            )

    def _take_one(self, quota: Quota, needs: Sequence[QueueNeed]) -> str | None:
        """Lowers the quota by one device, or else says what that would harm."""
        tree, amount = self._tree, self._tree.nominal(quota)
        if quota.holder.kind == "ClusterQueue" and amount <= (tree.stated(quota, "lendingLimit") or 0):
            return f"Kueue allows ClusterQueue {quota.holder.name} no less than its lendingLimit"
        measures = [(need, tree.nominal) for need in needs if _queue(need) == quota.holder]
        tree.suppose(quota, amount - 1)
        short = [
            (need, has, missing)
            for need, has in (*measures, *((need, tree.most) for need in needs))
            if any(missing := _shortfall(need, has))
        ]
        tree.suppose(quota, amount)
        for need in (need for need, has, missing in short if missing != _shortfall(need, has)):
            if need.peak >= _UNKNOWN:
                return f"the plan has not seen all the workloads of ClusterQueue {need.queue}"
            peak = f"{need.peak} at its peak, and " if need.peak > need.largest else ""
            return f"ClusterQueue {need.queue} needs {peak}{need.largest} for {need.workload} alone"
        tree.suppose(quota, amount - 1)
        return None

    def hand_out(self, resource: str, is_new: bool) -> None:
        """Gives slices to each largest job, then to the other needs in turn, and then shares the rest."""
        needs = [need for need in self._needs if need.resource == resource]
        needs.sort(key=lambda need: (len(need.flavors), -need.largest))
        stock = _Stock(self._flavors, self.pools, resource)
        left = {n: need.peak - stock.give(need, need.largest) for n, need in enumerate(needs)}

        def tier(number: int) -> tuple[bool, int]:
            return needs[number].queue is not None, len(needs[number].flavors)

        for _, numbers in itertools.groupby(sorted(left, key=tier), key=tier):
            waiting = list(numbers)
            while waiting := [n for n in waiting if left[n] > 0 and stock.give(needs[n], 1)]:
                left |= {n: left[n] - 1 for n in waiting}
        if is_new:
            stock.share_the_rest()
        stock.settle()

    def without_quota(self) -> Iterator[Stranded]:
        """Yields a reason for each queue that could never admit some workload at its new size."""
        moved = {(need.queue, need.resource) for need in self.moved if need.resource != WHOLE_GPU}
        jobs = (need for need in self._needs if (need.queue, need.resource) in moved)
        short = (need for need in (*self.moved, *jobs) if _shortfall(need, self._tree.most)[0])
        for need in {(need.queue, need.resource): need for need in short}.values():
            yield Stranded(
                (_queue(need),),
                f"ClusterQueue {need.queue} would never admit {need.workload} at its planned size: no flavor "
                f"that it could use would have {need.largest} of {need.resource}.",
                "Give it that quota in a flavor of the sliced nodes, or plan more slices with --spare.",
            )


class _Stock:
    """The slices of one resource, and who has been given them. Quota that exists is used up first."""

    def __init__(self, flavors: QueueFlavors, pools: Sequence[_Pool], resource: str) -> None:
        self._flavors, self._tree, self._pools, self._resource = flavors, flavors.tree, pools, resource
        self._given: Counter[Quota] = Counter()
        self._taken: Counter[str] = Counter()  # by flavor
        for quota in self._tree.entries:
            self._taken[quota.flavor] += self._tree.nominal(quota) if quota.resource == resource else 0
        # The quotas that would be new, each with its holder's whole cards in that flavor.
        self._new = {
            slices: self._tree.nominal(whole)
            for whole in self._tree.entries
            if whole.resource == WHOLE_GPU
            and not self._covers((slices := whole._replace(resource=resource)).holder)
        }

    def _covers(self, holder: Holder) -> bool:
        return self._resource in (
            self._flavors.group_for(holder, self._resource).get("coveredResources") or ()
        )

    def give(self, need: QueueNeed, count: int) -> int:
        """Gives that many in the first flavor that has them, as Kueue tries flavors, and returns how many."""
        quotas = (self._source(need, flavor) for flavor in need.flavors)
        return count if any(self._give(quota, count) for quota in quotas) else 0

    def _source(self, need: QueueNeed, flavor: str) -> Quota:
        """Picks the queue's own quota, unless a Cohort above it holds the GPUs for it."""
        quotas = [Quota(holder, flavor, self._resource) for holder in self._tree.lineage(_queue(need))]
        return next((each for each in quotas if self._new.get(each) or self._tree.nominal(each)), quotas[0])

    def _give(self, quota: Quota, count: int) -> bool:
        if quota.holder.name and quota not in self._new and quota not in self._tree.entries:
            return False  # the queue has lost that flavor since the plan was made
        more = max(count - max(self._tree.nominal(quota) - self._given[quota], 0), 0)
        rooms = (
            pool.after[self._resource] - sum(self._taken[name] for name in pool.flavors)
            for pool in self._pools
            if quota.flavor in pool.flavors
        )
        if more and more > min(rooms, default=0):
            return False
        self._given[quota] += count
        self._taken[quota.flavor] += more
        return True

    def share_the_rest(self) -> None:
        """Shares what is left in proportion to whole cards, by the method of highest averages."""
        turns = [(-float(cards), quota, 1) for quota, cards in self._new.items() if cards]
        heapq.heapify(turns)
        while turns:
            _, quota, divisor = heapq.heappop(turns)
            if self._give(quota, 1):
                heapq.heappush(turns, (-self._new[quota] / (divisor + 2), quota, divisor + 2))

    def settle(self) -> None:
        """Sets the quotas in the tree. One who could borrow some covers the slice too, if only at 0."""
        tree = self._tree
        held = {
            *(+self._given),
            *(q for q in tree.entries if q.resource == self._resource and tree.nominal(q)),
        }
        lent = {(tree.lineage(quota.holder)[-1], quota.flavor) for quota in held}
        covering = {
            quota.holder
            for quota in self._new
            if (tree.lineage(quota.holder)[-1], quota.flavor) in lent
            and (quota in held or quota.holder.kind == "Cohort" or self._may_borrow(quota))
        }
        # Kueue wants a resource in every flavor of its group, or else in none.
        for quota in (quota for quota in self._new if quota.holder in covering):
            tree.suppose(quota, self._given[quota])
        for quota in (quota for quota in self._given if quota in tree.entries):
            tree.suppose(quota, max(self._given[quota], tree.nominal(quota)))

    def _may_borrow(self, quota: Quota) -> bool:
        return self._tree.stated(quota._replace(resource=WHOLE_GPU), "borrowingLimit") != 0
