"""Which pods run when and where, which of them may not be disturbed, and what else is on each node.

Runs are known to 15 minutes, so time is a row of instants: the middle of each bucket, the edge between
two buckets, and last of all now. A run counts from the first edge that it crosses to the last. Two pods
that only share a bucket, as in a rolling update or one job after another, therefore never meet.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from models.capacity.cards import devices_held
from models.capacity.layouts import total
from models.devices.catalog import cards_held
from models.kube.kinds import Kind
from models.kube.nodes import BoundPod
from models.plan import WHOLE
from models.planning.hosts import UNLIMITED, GpuNode
from models.planning.protections import Protections
from models.quantities import GIB
from models.refusals import Code
from models.report import Recommendation, Report, Run
from models.reporting.priorities import is_demand
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS

OwnerKey = tuple[str, str, str]
"""Namespace, kind and name."""
MAX_PODS = 20_000  # that one owner is believed to ask for
_MAX_BUCKETS = 1100 * 96  # the longest window


def idle_owners(report: Report, kinds: Mapping[str, Kind]) -> dict[OwnerKey, str | None]:
    """Lists the workloads whose every GPU is idle, each with the code for which `reclaim` would not stop it.

    A pool is left out: it stands for later runs too, which need their cards whatever the present ones do.
    """
    entries: dict[OwnerKey, list[Recommendation]] = defaultdict(list)
    for entry in report.recommendations:
        if entry.current.gpu:
            entries[entry.key[:3]].append(entry)
    protections = Protections(kinds)
    return {
        owner: next(filter(None, (protections.of(entry).get("stop") for entry in own)), None)
        for owner, own in entries.items()
        if all(entry.should_stop and entry.pool is None for entry in own)
    }


@dataclass
class PodSet:
    """The pods of one owner and role."""

    entries: list[Recommendation]
    spans: list[tuple[int, int, int | None]] = field(default_factory=list)
    """The first and last instant of each run, and its host if it is running now."""
    bound_pods: list[tuple[int, BoundPod]] = field(default_factory=list)

    @property
    def hosts_now(self) -> list[int]:
        """The host of each of its pods that runs now."""
        return [host for _, _, host in self.spans if host is not None]

    @property
    def counts_its_waiting_pods(self) -> bool:
        """Whether replicas that wait are planned with it, at its size. Other pods get what they ask for."""
        lead = self.lead
        return lead.lifecycle != "batch" and bool(lead.runs and lead.placement.replicas)

    @cached_property
    def lead(self) -> Recommendation:
        """The container whose GPU, runs and placement stand for the pod."""
        return min(self.entries, key=lambda entry: (entry.current.gpu is None, entry.init))

    @property
    def label(self) -> str:
        entry = self.entries[0]
        return f"{entry.namespace}/{entry.name}" + (f" ({entry.role})" if entry.role else "")


@dataclass(frozen=True)
class PodInventory:
    hosts: tuple[GpuNode, ...]
    pod_sets: tuple[PodSet, ...]  # those that hold a GPU
    cpu_only_pod_sets: tuple[PodSet, ...]  # those that do not
    unmanaged_devices: dict[int, Counter[str]]  # by host, the slices and cards of pods that cannot be planned
    other_pods: tuple[Sequence[BoundPod], ...]  # by host, the pods that no pod set accounts for
    now: int  # the last instant


def take_inventory(
    report: Report, hosts: Sequence[GpuNode], kinds: Mapping[str, Kind], stopped: Container[OwnerKey] = ()
) -> PodInventory:
    """Groups the report's entries into pod sets and finds where each runs, as if `stopped` did not."""
    grouped: dict[tuple[object, ...], PodSet] = {}
    for entry in sorted(report.recommendations, key=lambda entry: (entry.init, entry.container)):
        key = (entry.namespace, entry.kind, entry.name, entry.role)
        grouped.setdefault(key, PodSet([])).entries.append(entry)
    pod_sets = [grouped[key] for key in sorted(grouped, key=str)]
    others = _match_bound_pods([pod_set for pod_set in pod_sets if pod_set.lead.current.gpu], hosts)
    pod_sets = [
        pod_set
        for pod_set in pod_sets
        if pod_set.lead.key[:3] not in stopped and (pod_set.bound_pods or is_demand(pod_set.lead, report))
    ]
    waiting = {wait.owner for wait in report.waiting}
    timeline = _Timeline(report)
    index = {host.node.name: number for number, host in enumerate(hosts)}
    running: dict[int | None, list[PodSet]] = defaultdict(list)  # a set once for each of its pods
    for pod_set in pod_sets:
        lead = pod_set.lead
        names = (lead.name, *(lead.pool.members if lead.pool else ()))
        waits = any((lead.namespace, lead.kind, name) in waiting for name in names)
        _add_spans(
            pod_set, timeline, hosts, index, all_asked_for=pod_set.counts_its_waiting_pods or not waits
        )
        for _, _, host in pod_set.spans:
            running[host].append(pod_set)
    protections = Protections(kinds)
    with_usage = [
        _with_usage(_with_work(host, running[n], protections, timeline.end), others[n], running[n])
        for n, host in enumerate(hosts)
    ]
    return PodInventory(
        hosts=tuple(host for host, _ in with_usage),
        pod_sets=tuple(pod_set for pod_set in pod_sets if pod_set.lead.current.gpu),
        cpu_only_pod_sets=tuple(pod_set for pod_set in pod_sets if not pod_set.lead.current.gpu),
        unmanaged_devices={number: held for number, (_, held) in enumerate(with_usage) if held},
        other_pods=tuple(others[n] for n in range(len(hosts))),
        now=timeline.now,
    )


class _Timeline:
    def __init__(self, report: Report) -> None:
        periods = [report.window] if report.window else [r for e in report.recommendations for r in e.runs]
        self.end = max((period.end.timestamp() for period in periods), default=0)
        start = min((period.start.timestamp() for period in periods), default=0)
        self._first = int(max(start // BUCKET_SECONDS, self.end // BUCKET_SECONDS - _MAX_BUCKETS))
        self._last = max(math.ceil(self.end / BUCKET_SECONDS) - 1 - self._first, 0)
        self.now = 2 * self._last + 1
        made = report.generated_at.timestamp() if report.generated_at else self.end
        self.ends_in_the_past = made - self.end > BUCKET_SECONDS

    def span(self, run: Run, live: bool) -> tuple[int, int]:
        first = min(max(int(run.start.timestamp() // BUCKET_SECONDS) - self._first, 0), self._last)
        if live:
            return 2 * first + 1, self.now
        last = min(math.ceil(run.end.timestamp() / BUCKET_SECONDS) - 1 - self._first, self._last)
        return (2 * first + 1, 2 * last - 1) if last > first else (2 * first, 2 * first)


def _match_bound_pods(pod_sets: Iterable[PodSet], hosts: Sequence[GpuNode]) -> dict[int, list[BoundPod]]:
    """Gives each pod on a node to its set, and returns the rest by host."""
    by_pod: dict[tuple[str | None, str | None], PodSet] = {}
    by_owner: dict[tuple[str | None, str], list[PodSet]] = defaultdict(list)
    for pod_set in pod_sets:
        lead = pod_set.lead
        by_pod.update(((lead.namespace, run.pod), pod_set) for run in lead.runs)
        for name in {lead.name, *(lead.pool.members if lead.pool else ())}:
            by_owner[lead.namespace, name].append(pod_set)
    others: dict[int, list[BoundPod]] = defaultdict(list)
    for number, host in enumerate(hosts):
        for pod in host.node.occupants or ():
            if owner := by_pod.get((pod.namespace, pod.pod)) or _owner_by_name(pod, by_owner):
                owner.bound_pods.append((number, pod))
            else:
                others[number].append(pod)
    return others


def _owner_by_name(pod: BoundPod, by_owner: Mapping[tuple[str | None, str], list[PodSet]]) -> PodSet | None:
    """Finds the set of a pod that began after the window, by the owner and role in the pod's name."""
    parts = pod.pod.split("-") if pod.pod and (pod.gpus or pod.shares_a_card) else []
    for length in range(len(parts), 0, -1):
        if pod_sets := by_owner.get((pod.namespace, "-".join(parts[:length]))):
            rest = f"-{'-'.join(parts[length:])}-"

            def likelihood(pod_set: PodSet, rest: str = rest) -> tuple[bool, int]:
                role = (pod_set.lead.role or "").lower()
                return bool(pod_set.lead.placement.replicas), len(role) if f"-{role}-" in rest else 0

            return max(pod_sets, key=likelihood)
    return None


def _add_spans(
    pod_set: PodSet, timeline: _Timeline, hosts: Sequence[GpuNode], index: dict[str, int], all_asked_for: bool
) -> None:
    """Adds a span for each run and, with `all_asked_for`, for each further pod that its owner asks for."""
    lead = pod_set.lead
    asked = lead.placement.replicas
    seen = {bound_pod.pod: number for number, bound_pod in pod_set.bound_pods}
    live = len(seen)
    for run in sorted(lead.runs, key=lambda run: (run.end, run.start), reverse=True):
        current_host = index.get(run.node or "")
        if run.pod in seen:
            current_host, running = seen.pop(run.pod), True
        else:
            listed = (
                current_host is not None
                and hosts[current_host].node.occupants is not None
                and bool(lead.current.gpu)
            )
            wanted = (
                asked is None
                or live < asked
                or (lead.lifecycle == "batch" and asked > 0 and not pod_set.bound_pods)
            )
            running = not listed and wanted and run.end.timestamp() >= timeline.end
            live += running
        pod_set.spans.append((*timeline.span(run, running), current_host if running else None))
    # With no history at all, assume that it always runs, unless it may have begun after the window.
    since = timeline.now if lead.runs or timeline.ends_in_the_past else 1
    pod_set.spans += [(since, timeline.now, current_host) for current_host in seen.values()]
    if all_asked_for and (lead.lifecycle != "batch" or not lead.runs):
        missing = min(int(not lead.runs) if asked is None else asked, MAX_PODS) - live
        pod_set.spans += [(since, timeline.now, None)] * missing


def _with_work(host: GpuNode, running: Iterable[PodSet], protections: Protections, now: float) -> GpuNode:
    """Returns the host with the workloads that `apply --plan` would not evict from it."""
    batch, lasting = dict[str, float](), dict[str, str]()
    for pod_set in running:
        lead = pod_set.lead
        # A notebook counts even with no GPU, since a change of layout can reboot the node.
        matters = lead.current.gpu or lead.lifecycle == "interactive"
        if matters and (code := protections.of(lead).get("evict")):
            if code != Code.BATCH_WORK:
                lasting[pod_set.label] = code
            elif pod_set.label not in batch:
                batch[pod_set.label] = _hours_left(lead.runs, host.node.name, now)
    return (
        replace(
            host,
            batch_work=tuple(sorted(batch)),
            batch_hours=max(batch.values(), default=0),
            lasting_work=dict(sorted(lasting.items())),
        )
        if batch or lasting
        else host
    )


def _hours_left(runs: Sequence[Run], node: str, now: float) -> float:
    """Guesses how long a node's runs go on: to the usual length of earlier ones, or as long again."""
    live = [run.end.timestamp() > now - BUCKET_SECONDS for run in runs]
    lengths = [(run.end - run.start).total_seconds() / HOUR_SECONDS for run in runs]
    usual = statistics.median([hours for hours, on in zip(lengths, live, strict=True) if not on] or [0])
    ages = (hours for hours, on, run in zip(lengths, live, runs, strict=True) if on and run.node == node)
    return max((usual - age if age <= usual else age for age in ages), default=0)


def _with_usage(host: GpuNode, others: list[BoundPod], running: list[PodSet]) -> tuple[GpuNode, Counter[str]]:
    """Returns the host with the CPU and memory that other pods leave, and the devices that they hold."""
    held = devices_held(host.node, others)
    running = [pod_set for pod_set in running if pod_set.lead.current.gpu]
    gpus = [gpu for pod_set in running if (gpu := pod_set.lead.current.gpu)]
    fixed, node = host.fixed, host.node
    # Where the node's pods are listed, its layouts have the fractions already.
    unlisted = (gpu for gpu in gpus if gpu.share and not (gpu.scheduler and node.occupants is not None))
    if shares := [cards_held(gpu, host.model) or gpu.count for gpu in unlisted]:
        held[WHOLE] = max(held[WHOLE], math.ceil(round(sum(shares), 6)))
        fixed = fixed or "runs pods on fractions of a card"
    if node.unattributed_gpus:  # in use by something that no pod accounts for, which cannot be moved
        held[WHOLE] += min(len(node.unattributed_gpus), max(len(host.cards) - len(gpus) - held[WHOLE], 0))
        fixed = fixed or "has a GPU that is busy with no pod named"
    cores = UNLIMITED if node.cpu_cores is None else node.cpu_cores
    memory = UNLIMITED if node.memory_bytes is None else node.memory_bytes / GIB
    offers = Counter[str]() if host.shared else total(host.cards)
    taken = total(((gpu.profile or WHOLE, gpu.count),) for gpu in gpus if not gpu.share)
    with_usage = replace(
        host,
        fixed=fixed,
        cores=max(cores - sum(bound_pod.cpu_cores for bound_pod in others), 0),
        memory_gib=max(memory - sum(bound_pod.memory_bytes for bound_pod in others) / GIB, 0),
        pods=len(running) + sum(bool(bound_pod.gpus) for bound_pod in others),
        has_other_pods=any(bound_pod.gpus for bound_pod in others),
        stateful_pods=sum(pod_set.lead.lifecycle != "service" for pod_set in running),
        free_devices=offers - held - taken,
        held=taken + held if node.occupants is None else devices_held(node),
    )
    return with_usage, held & offers
