"""What was really freed: GPUs that an earlier report advised giving up, and that are no longer held.

A fall in the total would not do: it counts jobs that merely ended, and new workloads hide real gains.
"""

from collections.abc import Container
from dataclasses import dataclass
from datetime import datetime

from models.devices.catalog import Catalog
from models.devices.shares import cards_held
from models.kube.owners import WorkloadKey
from models.report import Recommendation, Report
from models.reporting.coverage import ENDED_AFTER, covered_hours
from models.reporting.ordering import recoverable_gpu_hours
from models.sizes import Gpu


@dataclass(frozen=True)
class Release:
    key: WorkloadKey
    before: Gpu
    after: Gpu | None  # None: stopped, or it no longer asks for one
    gpus: float  # whole cards, on average over time


@dataclass(frozen=True)
class Freed:
    since: datetime
    releases: tuple[Release, ...]  # largest first

    @property
    def gpus(self) -> float:
        return sum(release.gpus for release in self.releases)

    def within(self, namespaces: Container[str]) -> "Freed":
        return Freed(
            self.since, tuple(release for release in self.releases if release.key.namespace in namespaces)
        )


def freed_since(before: Report, now: Report, catalog: Catalog) -> Freed | None:
    hours = covered_hours(before)
    if not (before.window and now.window and hours):
        return None
    current = {entry.key: entry for entry in now.recommendations}
    covered = {summary.namespace for summary in now.namespaces}
    found = (
        _release(entry, current.get(entry.key), hours, now.window.end, catalog)
        for entry in before.recommendations
        if entry.namespace in covered and recoverable_gpu_hours(entry) > 0
    )
    releases = sorted(
        (release for release in found if release and release.gpus > 0), key=lambda release: -release.gpus
    )
    return Freed(before.window.end, tuple(releases))


def _release(
    then: Recommendation, now: Recommendation | None, hours: float, end: datetime, catalog: Catalog
) -> Release | None:
    held = then.current.gpu
    if held is None:
        return None
    if now is None or _stopped(now, end):
        idle_hours, gpu_hours = then.observed.gpu_idle_hours, then.spend.gpu_hours_idle
        return Release(then.key, held, None, gpu_hours / idle_hours) if idle_hours and gpu_hours else None
    cards = cards_held(held, catalog.find(then.gpu_model))
    left = (
        cards_held(now.current.gpu, catalog.find(now.gpu_model or then.gpu_model)) if now.current.gpu else 0
    )
    if not cards or left is None or left >= cards:
        return None
    # More replicas on smaller slices may hold as much as before.
    replicas = then.placement.replicas, now.placement.replicas
    growth = max(replicas[1] / replicas[0], 1) if replicas[0] and replicas[1] else 1
    pods = then.observed.running_hours / hours
    return Release(then.key, held, now.current.gpu, pods * (cards - left * growth))


def _stopped(entry: Recommendation, end: datetime) -> bool:
    """A service or notebook that runs no more. Batch work is between runs, and a gap may be Prometheus's."""
    gone = entry.placement.replicas == 0 or entry.target is None or entry.lifecycle == "interactive"
    return entry.lifecycle != "batch" and gone and all(run.end < end - ENDED_AFTER for run in entry.runs)
