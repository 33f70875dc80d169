"""What `recommend status` shows: every change in a report, and the saving that was really made.

Its JSON form is versioned. Add fields with defaults; never rename, remove or redefine one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime, Field

from models.findings import Finding, FindingCode
from models.kube.owners import OfContainer
from models.report import Period, Prices, Recommendation, Report, Run
from models.size_changes import SizeChange
from models.usage.buckets import BUCKET_SECONDS
from models.values import Value

_BUCKET = timedelta(seconds=BUCKET_SECONDS)
_HOUR = timedelta(hours=1)


class StoppedIdle(Value):
    """What `reclaim` saved on workloads that are still stopped, had they gone on holding their GPUs."""

    workloads: int = 0
    cards: int = 0
    """The physical cards that they left, without those that a neighbour was on and still is."""
    gpu_hours: float = 0
    money: float | None = None


def stopped_idle(report: Report, namespaces: Collection[str]) -> StoppedIdle:
    if (window := report.window) is None:
        return StoppedIdle()
    running = [run for entry in report.recommendations for run in entry.runs if run.lasts_until(window.end)]
    owners, cards, gpu_hours, money = set(), set(), 0.0, []
    for entry in report.recommendations:
        if (namespaces and entry.namespace not in namespaces) or not (last := _last_runs(entry, window)):
            continue
        since = max(entry.reclaimed_at or window.start, last[0].end)
        # At the rate of the hours that it ran.
        share = len(last) * max((window.end - since) / _HOUR, 0) / entry.observed.running_hours
        gpu_hours += (entry.spend.gpu_hours_held or 0) * share
        money += [] if entry.spend.money is None else [entry.spend.money * share]
        owners.add(entry.key[:3])
        neighbours = (run for run in running if run.start < since - _BUCKET)
        cards |= _cards(last) - _cards(neighbours)
    total = round(sum(money), 4) if money else None
    return StoppedIdle(workloads=len(owners), cards=len(cards), gpu_hours=round(gpu_hours, 4), money=total)


def _last_runs(entry: Recommendation, window: Period) -> list[Run]:
    """Lists the runs that `reclaim` ended, the last first; none until the metrics show them gone too."""
    runs = sorted(entry.runs, key=lambda run: run.end, reverse=True)
    if not (entry.reclaimed_at and runs and entry.observed.running_hours) or runs[0].lasts_until(window.end):
        return []
    return [run for run in runs if run.end >= runs[0].end - _BUCKET]


def _cards(runs: Iterable[Run]) -> set[tuple[str | None, str]]:
    return {(run.node, index) for run in runs for index in run.gpus}


class ChangeStatus(OfContainer, SizeChange):
    owner: str | None = None


class RealSaving(Value):
    """What changes of size really saved, net of what grew, of longer runs and of reruns."""

    cards_before: int = 0
    """The physical cards that the changed workloads were on."""
    cards_after: int = 0
    """Those that they are on now, and those that they left to a neighbour. Unseen, a card is not freed."""
    cards_after_restoring: int = 0
    """The same, once what regressed has its earlier size again."""
    gpu_hours: float = 0
    money: float | None = None
    gpu_hours_regressed: float = 0
    """The part of `gpu_hours` that regressed changes saved."""
    unmeasured_hours: float = 0
    """Pod-hours without telemetry, for which no saving is counted."""
    uncounted_changes: int = 0
    """Changes with no figure yet."""


class Status(Value):
    schema_version: Literal[1] = 1
    generated_at: AwareDatetime | None = None
    """The report's."""
    source: Literal["cluster", "files", "demo"] = "cluster"
    window: Period | None = None
    prices: Prices | None = None
    saving: RealSaving = RealSaving()
    stopped_idle: StoppedIdle = StoppedIdle()
    """Apart from `saving`, which is for changes of size."""
    namespaces: dict[str, RealSaving] = Field(default_factory=dict)
    """Each namespace that has a change. Namespaces can share a card, so their cards need not add up."""
    changes: tuple[ChangeStatus, ...] = ()
    """Those that need restoring first, then the newest."""
    findings: tuple[Finding, ...] = ()
    """The namespaces that could not be read, whose changes are missing here."""


def status_of(report: Report, namespaces: Collection[str] = ()) -> Status:
    """Gathers the report's changes and savings in those namespaces, or in all."""
    changed: dict[str, list[Recommendation]] = defaultdict(list)
    for entry in report.recommendations:
        if entry.changes and (not namespaces or entry.namespace in namespaces):
            changed[entry.namespace].append(entry)
    entries = [entry for group in changed.values() for entry in group]
    changes = (
        ChangeStatus(**dict(change), **entry.key._asdict(), owner=entry.owner)
        for entry in entries
        for change in entry.changes
    )
    occupied = _occupied_since(report) if entries else {}
    return Status(
        generated_at=report.generated_at,
        source=report.source,
        window=report.window,
        prices=report.prices,
        saving=_saving(entries, occupied),
        stopped_idle=stopped_idle(report, namespaces),
        namespaces={name: _saving(changed[name], occupied) for name in sorted(changed)},
        changes=tuple(
            sorted(changes, key=lambda change: (not change.needs_restoring, -change.at.timestamp()))
        ),
        findings=tuple(
            finding
            for finding in report.findings
            if finding.code == FindingCode.NAMESPACE_FAILED
            and (not namespaces or finding.namespace in namespaces)
        ),
    )


def _occupied_since(report: Report) -> dict[str, datetime]:
    """Finds each card on which an unchanged workload runs at the window's end, and since when one has."""
    since: dict[str, datetime] = {}
    for entry in report.recommendations:
        for run in () if _changed_gpu(entry) else entry.runs:
            if report.window and run.lasts_until(report.window.end):
                for card in (f"{run.node}/{index}" for index in run.gpus):
                    since[card] = min(run.start, since.get(card, run.start))
    return since


def _changed_gpu(entry: Recommendation) -> list[SizeChange]:
    """Lists its changes from the first that touched the GPU; none if it has gone back to that GPU."""
    moved = [index for index, change in enumerate(entry.changes) if change.before.gpu != change.after.gpu]
    changes = list(entry.changes[moved[0] :]) if moved else []
    return changes if changes and changes[0].before.gpu != changes[-1].after.gpu else []


def _saving(entries: Sequence[Recommendation], occupied: dict[str, datetime]) -> RealSaving:
    before: set[str] = set()
    after: set[str] = set()
    after_restoring: set[str] = set()
    for changes in filter(None, map(_changed_gpu, entries)):
        first, last = changes[0], changes[-1]
        if first.cards_before is None:
            continue
        shared = {card for card in first.cards_before if occupied.get(card, first.at) < first.at - _BUCKET}
        now = shared.union(first.cards_before if last.cards_after is None else last.cards_after)
        before.update(first.cards_before)
        after.update(now)
        harmed = next((change for change in changes if change.needs_restoring), None)
        after_restoring.update(shared.union(harmed.cards_before or now) if harmed else now)
    every = [change for entry in entries for change in entry.changes]
    savings = [change.saving for change in every if change.saving]
    priced = [saving.money for saving in savings if saving.money is not None]
    return RealSaving(
        cards_before=len(before),
        cards_after=len(after),
        cards_after_restoring=len(after_restoring),
        gpu_hours=_gpu_hours(every),
        money=round(sum(priced), 4) if priced else None,
        gpu_hours_regressed=_gpu_hours(change for change in every if change.verdict == "regressed"),
        unmeasured_hours=round(sum(saving.unmeasured_hours for saving in savings), 3),
        uncounted_changes=len(every) - sum(saving.gpu_hours is not None for saving in savings),
    )


def _gpu_hours(changes: Iterable[SizeChange]) -> float:
    return round(sum(change.saving.gpu_hours or 0 for change in changes if change.saving), 4)
