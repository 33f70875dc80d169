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
from models.ledger import Account, LedgerEntry
from models.report import Period, Prices, Recommendation, Report
from models.size_changes import SizeChange
from models.usage.buckets import BUCKET_SECONDS
from models.values import Value

_BUCKET = timedelta(seconds=BUCKET_SECONDS)
OF_NODES = "(partitioned cards)"


class StoppedIdle(Value):
    """The part of the ledger that is for workloads which are still stopped."""

    workloads: int = 0
    cards: int = 0
    gpu_hours: float = 0
    money: float | None = None


class LedgerGroup(Value):
    name: str
    """A namespace, or a value of the label. The nodes' layouts are a group of their own."""
    cards_freed: int = 0
    """Physical cards, now."""
    gpu_hours: float = 0
    cost: float | None = None
    """Of the hours whose card has a price; null if none has."""


class LedgerLine(LedgerEntry):
    namespace: str | None = None


class Ledger(Value):
    """What our own stops, resizes and layouts have freed since the store began, whatever the window."""

    since: AwareDatetime | None = None
    """Null for a report that has no ledger."""
    cards_freed: int = 0
    gpu_hours: float = 0
    cost: float | None = 0
    unmeasured_hours: float = 0
    unpriced_gpu_hours: float = 0
    """The part of `gpu_hours` that is not in `cost`."""
    by: str | None = None
    """The label of the namespaces by which `groups` go; null for by namespace."""
    groups: tuple[LedgerGroup, ...] = ()
    entries: tuple[LedgerLine, ...] = ()
    """The newest first."""


def ledger_of(accounts: Sequence[Account], by: str | None = None) -> Ledger:
    """Adds up the accounts, and groups them by namespace or by one of the namespaces' labels."""
    grouped: dict[str, list[LedgerLine]] = defaultdict(list)
    for account in accounts:
        name = account.namespace and (account.labels.get(by, f"(no {by})") if by else account.namespace)
        for entry in account.entries:
            grouped[name or OF_NODES].append(LedgerLine(**dict(entry), namespace=account.namespace))
    lines = [line for group in grouped.values() for line in group]
    groups = (_sum_of(name, group) for name, group in grouped.items())
    total = _sum_of("", lines)
    return Ledger(
        cards_freed=total.cards_freed,
        gpu_hours=total.gpu_hours,
        cost=total.cost if lines else 0,
        unmeasured_hours=round(sum(line.unmeasured_hours for line in lines), 2),
        unpriced_gpu_hours=round(sum(line.gpu_hours for line in lines if line.cost is None), 2),
        by=by,
        groups=tuple(
            sorted(groups, key=lambda group: (group.name == OF_NODES, -group.gpu_hours, group.name))
        ),
        entries=tuple(sorted(lines, key=lambda line: line.at, reverse=True)),
    )


def _sum_of(name: str, lines: Sequence[LedgerEntry]) -> LedgerGroup:
    costs = [line.cost for line in lines if line.cost is not None]
    return LedgerGroup(
        name=name,
        cards_freed=sum(line.cards_freed for line in lines),
        gpu_hours=round(sum(line.gpu_hours for line in lines), 4),
        cost=round(sum(costs), 4) if costs else None,
    )


def _stopped_idle(ledger: Ledger) -> StoppedIdle:
    stops = [line for line in ledger.entries if line.action == "stop" and line.in_force]
    total, owners = _sum_of("", stops), {(line.namespace, line.kind, line.name) for line in stops}
    return StoppedIdle(
        workloads=len(owners), cards=total.cards_freed, gpu_hours=total.gpu_hours, money=total.cost
    )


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
    scope: tuple[str, ...] | None = None
    """The namespaces that it covers; null for the whole cluster."""
    cards_in_use: int | None = None
    """In the whole cluster, as in the report's `capacity`."""
    ledger: Ledger = Ledger()
    saving: RealSaving = RealSaving()
    """Of the changes of size in the window, whoever made them."""
    stopped_idle: StoppedIdle = StoppedIdle()
    namespaces: dict[str, RealSaving] = Field(default_factory=dict)
    """Each namespace that has a change. Namespaces can share a card, so their cards need not add up."""
    shows_changes: bool = True
    """False for a report of the first release, which records none."""
    changes: tuple[ChangeStatus, ...] = ()
    """Those that need restoring first, then the newest."""
    findings: tuple[Finding, ...] = ()
    """The namespaces that could not be read, whose changes are missing here."""


def status_of(report: Report, namespaces: Collection[str] = (), by: str | None = None) -> Status:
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
    covered = sorted(namespaces or (summary.namespace for summary in report.namespaces))
    ledger = ledger_of([each for each in report.ledger if not namespaces or each.namespace in namespaces], by)
    keeps_ledger = "ledger" in report.model_fields_set and report.source != "files"
    if keeps_ledger and report.window:
        since = min((each.since for each in report.ledger), default=report.window.start)
        ledger = ledger.model_copy(update={"since": since})
    return Status(
        scope=None if report.all_namespaces and not namespaces else tuple(covered),
        cards_in_use=None if namespaces else report.cards_in_use,
        ledger=ledger,
        shows_changes=all("changes" in entry.model_fields_set for entry in report.recommendations)
        or bool(keeps_ledger or entries),
        generated_at=report.generated_at,
        source=report.source,
        window=report.window,
        prices=report.prices,
        saving=_saving(entries, occupied),
        stopped_idle=_stopped_idle(ledger),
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
