"""Asks Prometheus again just before a stop, and judges the answer by the report's own rule of idleness."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property

import numpy as np

from collectors.attribution.assembly import assemble
from collectors.attribution.cluster_view import ClusterView, StopFacts
from collectors.attribution.records import history_of
from collectors.cluster import read_view
from collectors.kube.client import KubeClient
from collectors.kube.groups import Groups
from collectors.prometheus.client import Prometheus
from collectors.prometheus.dcgm import reporting_gpus
from collectors.prometheus.namespace import measure
from models.actions.idle_candidates import Candidate
from models.errors import RightsizerError
from models.kube.admission import Constraints
from models.kube.opt_outs import max_snooze_in
from models.refusals import Code, Refusal
from models.sizing.gpu.signs_of_use import IDLE_SECONDS
from models.sizing.job_runs import gpu_of_run
from models.sizing.timeline import activity, timeline_of
from models.sizing.workload import size_workload
from models.usage.buckets import HOUR_SECONDS, Window, bucket_of
from models.usage.workloads import PodUsage, Snapshot, Workload
from models.values import dig
from recommender.applying.clock import Clock
from recommender.pipeline import options_of
from recommender.settings import Settings
from recommender.sources.connections import open_prometheus

_REUSE_SECONDS = 15  # one reading serves the workloads of a namespace that are stopped together
_LEAST_CPU_COVERAGE = 0.9


@dataclass(frozen=True)
class _Reading:
    snapshot: Snapshot
    view: ClusterView
    reporting: Counter[str]  # by pod, the GPUs that have a sample of the last few minutes
    doubts: tuple[str, ...]  # why the answer may not be whole
    finished_at: float


class FreshCheck:
    """Reads a namespace's latest metrics. They are newer than anything that a store keeps."""

    def __init__(self, client: KubeClient, settings: Settings, clock: Clock) -> None:
        self._client = client
        self._settings = settings
        self._options = options_of(settings)
        self._clock = clock
        self._last: _Reading | None = None

    def objection(self, candidate: Candidate, idle_limit: timedelta, warned_at: datetime) -> Refusal | None:
        """Says why it must not be stopped. Every GPU must have been watched, and idle, since the warning."""
        since, limit = warned_at.timestamp(), max(idle_limit.total_seconds(), IDLE_SECONDS)
        start = min(since, self._clock.now().timestamp()) - limit - HOUR_SECONDS
        reading = self._read(candidate.namespace, start)
        if reading.doubts:
            return Refusal(Code.TELEMETRY_GAP, f"There may be a gap in its telemetry. {reading.doubts[0]}")
        parts = _workloads_of(candidate, reading.snapshot)
        holders = [each for each in parts if gpu_of_run(each, candidate.name)]
        if not holders:
            return Refusal(Code.CHANGED_SINCE_REPORT, "It no longer holds a GPU.")
        for workload in holders:
            if why := _gap(workload, candidate.name, reading, since):
                return why
        entries = tuple(size_workload(workload, reading.snapshot, self._options) for workload in holders)
        if any(entry.model_server for entry in entries):
            return Refusal(Code.MODEL_SERVER, "It is a model server.")
        # It was idle for hours before the warning, so an unbroken spell reaches well beyond that.
        needed = max(limit, reading.snapshot.window.end - since + HOUR_SECONDS)
        now = replace(candidate, entries=entries)
        if not now.in_use and now.idle.total_seconds() < needed:
            return Refusal(
                Code.IN_USE, "It has been used since the report, or has not been idle for long enough."
            )
        return now.in_use

    @cached_property
    def _prometheus(self) -> Prometheus:
        if (prometheus := open_prometheus(self._settings)) is None:
            raise RightsizerError(
                "Its stop is due, but no Prometheus is set to check that it is still idle.",
                "Give --prometheus-url, or set PROMETHEUS_URL.",
            )
        return prometheus

    def _read(self, namespace: str, start: float) -> _Reading:
        last, options, now = self._last, self._options, self._clock.now().timestamp()
        covered = last and last.snapshot.namespace == namespace and last.snapshot.window.start <= start
        if last and covered and now - last.finished_at < _REUSE_SECONDS:
            return last
        prometheus = self._prometheus
        view = read_view(Groups(self._client), namespace, options.kinds, Constraints())
        view.stop_facts = StopFacts(
            self._clock.now().date(), max_snooze_in(self._settings.automation, namespace)
        )
        window = Window(int(start), int(now))
        history = history_of(measure(prometheus, namespace, window, options.catalog), view)
        self._last = _Reading(
            assemble(namespace, window, history, view),
            view,
            reporting_gpus(prometheus, namespace, window.end),
            (*(finding.message for finding in history.findings), *prometheus.take_warnings()),
            self._clock.now().timestamp(),
        )
        return self._last


def _workloads_of(candidate: Candidate, snapshot: Snapshot) -> Iterator[Workload]:
    """Yields its containers, or those of the pool that it is a run of."""
    for workload in snapshot.workloads:
        same_kind = (workload.key.kind, workload.api_group) == (candidate.kind, candidate.api_group)
        names = workload.pool.members if workload.pool else (workload.key.name,)
        if same_kind and candidate.name in names and not workload.init:
            yield workload


def _gap(workload: Workload, name: str, reading: _Reading, since: float) -> Refusal | None:
    """Every pod must have reported each of its GPUs in each 15 minutes since the warning, and just now."""
    held = gpu_of_run(workload, name)
    if workload.pool:
        workload = replace(workload, pods=tuple(pod for pod in workload.pods if pod.run == name))
    window, count = reading.snapshot.window, held.count if held else 0
    timeline = timeline_of(workload, window)
    pods = {pod.pod: pod for pod in (*timeline.since(since).pods, *timeline.running_pods)}
    objects = reading.view.inventory.objects
    names = (pod.pod for pod in workload.pods)
    running = {name for name in names if dig(objects.get(("Pod", name)), "status", "phase") == "Running"}
    whole = [pod for pod in workload.pods if pod.pod in pods]
    watched = (
        whole
        and running <= pods.keys()
        and all(
            reading.reporting[pod.pod] >= count and _reports_throughout(pod, count, since, window)
            for pod in whole
        )
    )
    if not watched:
        return Refusal(Code.TELEMETRY_GAP, "There is a gap in its GPU's telemetry since the warning.")
    recent = timeline.since(min(since, window.end - IDLE_SECONDS))
    if recent.cpu_coverage < _LEAST_CPU_COVERAGE:
        return Refusal(
            Code.TELEMETRY_GAP, "There is a gap in its CPU's telemetry, so work there could be missed."
        )
    return None


def _reports_throughout(pod: PodUsage, count: int, since: float, window: Window) -> bool:
    first, last = bucket_of(since), window.last_bucket - 1  # the last may be too young to hold a sample
    if first > last:
        return True
    known = sum(np.count_nonzero(~np.isnan(activity(gpu.usage.between(first, last)))) for gpu in pod.devices)
    return bool(known >= count * (last - first + 1))
