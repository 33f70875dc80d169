"""Who runs when, and where: the report's pods over the window, and everything else that is on a node.

Runs are known to 15 minutes, so time is a row of instants: the middle of each bucket, the edge between
two buckets, and last of all now. A run counts from the first edge that it crosses to the last. Two pods
that only share a bucket, as in a rolling update or one job after another, therefore never meet.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from models.kube.nodes import BoundPod
from models.planning.hosts import UNLIMITED, Host
from models.planning.layouts import WHOLE, total
from models.quantities import GIB
from models.report import Recommendation, Report, Run
from models.usage.buckets import BUCKET_SECONDS

MAX_PODS = 20_000  # that one owner is believed to ask for
_MAX_BUCKETS = 1100 * 96  # the longest window


@dataclass
class PodSet:
    """The pods of one owner and role."""

    entries: list[Recommendation]
    spans: list[tuple[int, int, int | None]] = field(default_factory=list)
    """The first and last instant of each run, and its host if it is running now."""
    occupants: list[tuple[int, BoundPod]] = field(default_factory=list)

    @cached_property
    def lead(self) -> Recommendation:
        """The container whose GPU, runs and placement stand for the pod."""
        return min(self.entries, key=lambda entry: (entry.current.gpu is None, entry.init))

    @property
    def label(self) -> str:
        entry = self.entries[0]
        return f"{entry.namespace}/{entry.name}" + (f" ({entry.role})" if entry.role else "")


@dataclass(frozen=True)
class Census:
    hosts: tuple[Host, ...]
    pod_sets: tuple[PodSet, ...]  # those that hold a GPU
    bystanders: tuple[PodSet, ...]  # those that do not
    outsiders: dict[int, Counter[str]]  # by host, the slices and cards of pods that cannot be planned
    now: int  # the last instant


def take_census(report: Report, hosts: Sequence[Host]) -> Census:
    grouped: dict[tuple[object, ...], PodSet] = {}
    for entry in sorted(report.recommendations, key=lambda entry: (entry.init, entry.container)):
        key = (entry.namespace, entry.kind, entry.name, entry.role)
        grouped.setdefault(key, PodSet([])).entries.append(entry)
    pod_sets = [grouped[key] for key in sorted(grouped, key=str)]
    holders = [each for each in pod_sets if each.lead.current.gpu]
    others = _claim_occupants(holders, hosts)
    clock = _Clock(report)
    index = {host.node.name: number for number, host in enumerate(hosts)}
    for pod_set in pod_sets:
        _lay_out_runs(pod_set, clock, hosts, index)
    residents: dict[int, list[PodSet]] = defaultdict(list)
    for pod_set in holders:
        for _, _, home in pod_set.spans:
            if home is not None:
                residents[home].append(pod_set)
    settled = [_settle(host, others[number], residents[number]) for number, host in enumerate(hosts)]
    return Census(
        hosts=tuple(host for host, _ in settled),
        pod_sets=tuple(holders),
        bystanders=tuple(each for each in pod_sets if not each.lead.current.gpu),
        outsiders={number: held for number, (_, held) in enumerate(settled) if held},
        now=clock.now,
    )


class _Clock:
    def __init__(self, report: Report) -> None:
        periods = [report.window] if report.window else [r for e in report.recommendations for r in e.runs]
        self.end = max((period.end.timestamp() for period in periods), default=0)
        start = min((period.start.timestamp() for period in periods), default=0)
        self._first = int(max(start // BUCKET_SECONDS, self.end // BUCKET_SECONDS - _MAX_BUCKETS))
        self._last = max(math.ceil(self.end / BUCKET_SECONDS) - 1 - self._first, 0)
        self.now = 2 * self._last + 1

    def span(self, run: Run, live: bool) -> tuple[int, int]:
        first = min(max(int(run.start.timestamp() // BUCKET_SECONDS) - self._first, 0), self._last)
        if live:
            return 2 * first + 1, self.now
        last = min(math.ceil(run.end.timestamp() / BUCKET_SECONDS) - 1 - self._first, self._last)
        return (2 * first + 1, 2 * last - 1) if last > first else (2 * first, 2 * first)


def _claim_occupants(pod_sets: Iterable[PodSet], hosts: Sequence[Host]) -> dict[int, list[BoundPod]]:
    """Hands each pod on a node to its set, and returns the rest by host."""
    by_pod: dict[tuple[str | None, str | None], PodSet] = {}
    by_owner: dict[tuple[str | None, str], PodSet] = {}
    for pod_set in pod_sets:
        lead = pod_set.lead
        by_pod.update(((lead.namespace, run.pod), pod_set) for run in lead.runs)
        if lead.role is None and lead.placement.replicas:
            by_owner[lead.namespace, lead.name] = pod_set
    others: dict[int, list[BoundPod]] = defaultdict(list)
    for number, host in enumerate(hosts):
        for occupant in host.node.occupants or ():
            owner = by_pod.get((occupant.namespace, occupant.pod))
            if owner is None and occupant.pod and occupant.gpus:
                # Too new to have a run. A controller adds one or two parts to its own name.
                stems = ((occupant.namespace, occupant.pod.rsplit("-", parts)[0]) for parts in (0, 1, 2))
                owner = next((by_owner[stem] for stem in stems if stem in by_owner), None)
            if owner is None:
                others[number].append(occupant)
            else:
                owner.occupants.append((number, occupant))
    return others


def _lay_out_runs(pod_set: PodSet, clock: _Clock, hosts: Sequence[Host], index: dict[str, int]) -> None:
    lead = pod_set.lead
    asked = lead.placement.replicas
    seen = {occupant.pod: number for number, occupant in pod_set.occupants}
    live = len(seen)
    for run in sorted(lead.runs, key=lambda run: (run.end, run.start), reverse=True):
        home = index.get(run.node or "")
        if run.pod in seen:
            home, running = seen.pop(run.pod), True
        else:
            listed = home is not None and hosts[home].node.occupants is not None and bool(lead.current.gpu)
            room = asked is None or live < asked or (lead.lifecycle == "batch" and asked > 0)
            running = not listed and room and run.end.timestamp() >= clock.end
            live += running
        pod_set.spans.append((*clock.span(run, running), home if running else None))
    since = clock.now if lead.runs else 1  # with no history at all, assume that it always runs
    pod_set.spans += [(since, clock.now, home) for home in seen.values()]
    if lead.lifecycle != "batch" or not lead.runs:
        missing = min(int(not lead.runs) if asked is None else asked, MAX_PODS) - live
        pod_set.spans += [(since, clock.now, None)] * missing


def _settle(host: Host, others: list[BoundPod], residents: list[PodSet]) -> tuple[Host, Counter[str]]:
    """The host with the room that others leave on it, and the slices and cards that they hold."""
    held: Counter[str] = Counter()
    for occupant in others:
        for resource, count in occupant.gpus.items():
            held[host.profile_held(resource)] += count
    gpus = [gpu for each in residents if (gpu := each.lead.current.gpu)]
    fixed = host.fixed
    if shares := [_card_share(host, each.lead) for each in residents if _shares(each.lead)]:
        # KAI's own reservation pods hold these same cards, where they can be seen.
        held[WHOLE] = max(held[WHOLE], math.ceil(round(sum(shares), 6)))
        fixed = fixed or "runs pods on fractions of a card"
    node = host.node
    cores = UNLIMITED if node.cpu_cores is None else node.cpu_cores
    memory = UNLIMITED if node.memory_bytes is None else node.memory_bytes / GIB
    # The device plugin deals the replicas of shared cards out in turn, so each holder takes a new card.
    holders = sum(gpu.count for gpu in gpus) + sum(sum(each.gpus.values()) for each in others)
    offers = Counter[str]() if host.shared else total(host.cards)
    taken = total(((gpu.profile or WHOLE, gpu.count),) for gpu in gpus if not gpu.share)
    settled = replace(
        host,
        fixed=fixed,
        cores=max(cores - sum(occupant.cpu_cores for occupant in others), 0),
        memory_gib=max(memory - sum(occupant.memory_bytes for occupant in others) / GIB, 0),
        pods=len(residents) + sum(bool(occupant.gpus) for occupant in others),
        stateful_pods=sum(each.lead.lifecycle != "service" for each in residents),
        vacant=offers - held - taken,
        shared_cards=min(holders, len(host.cards)) if host.shared else 0,
    )
    return settled, held & offers


def _shares(entry: Recommendation) -> bool:
    return bool(entry.current.gpu and entry.current.gpu.share)


def _card_share(host: Host, entry: Recommendation) -> float:
    gpu = entry.current.gpu
    if gpu is None or gpu.share is None:
        return 0
    if gpu.share.memory_mib and host.model:
        return gpu.count * min(gpu.share.memory_mib / host.model.memory_mib, 1)
    return gpu.count * (gpu.share.fraction or 1)
