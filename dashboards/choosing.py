"""Which stored report the dashboard shows, so that someone's ad-hoc run does not replace the shared view."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from models.report import NamespaceSummary, Period, Report
from recommender.formats.html_figures import ENDED_AFTER, covered
from recommender.store.documents import DocumentStore, Saved

_SOURCES = ("cluster", "files", "demo")  # the first that the store has is shown
_NEWEST, _OLDER = 100, 30  # how many reports are weighed: the newest, and a sample of the others
_MISSED_FOR = timedelta(days=30)


class Stored(NamedTuple):
    saved: Saved
    totals: Report
    window: Period


@dataclass(frozen=True)
class Omissions:
    """What the store holds beyond the report that is shown."""

    missing: frozenset[str] = frozenset()  # namespaces that were running when another report last saw them
    passed_over: frozenset[str] = frozenset()  # the namespaces of later runs

    def within(self, names: frozenset[str]) -> "Omissions":
        return replace(self, missing=self.missing & names, passed_over=self.passed_over & names)


def choose_report(
    store: DocumentStore, wanted: Sequence[str], fresh_for: timedelta
) -> tuple[Report | None, Omissions]:
    """Of the reports within `fresh_for` of the newest data, the one with the most of what is running.

    Ties go to the longer window, and then to the later one. With `wanted`, only those namespaces count.
    """
    for source in _SOURCES:
        stored = list(_sample(store, source))
        stored = [each for each in stored if each.totals.policy == "default"] or stored
        if not stored:
            if report := store.latest(Report, source):  # it has no window
                return report, Omissions()
            continue
        newest = max(each.window.end for each in stored)
        running = _running(each for each in stored if each.window.end >= newest - _MISSED_FOR)
        running = running.intersection(wanted) if wanted else running
        ranked = sorted(stored, key=lambda each: _rank(each, running, newest - fresh_for))
        for chosen in reversed(ranked):
            if report := store.load(chosen.saved, Report):
                later = (each for each in stored if each.window.end > chosen.window.end)
                passed_over = frozenset(name for each in later for name in _names(each.totals))
                return report, Omissions(running - _names(report), passed_over)
    return None, Omissions()


def comparable(past: Sequence[Report], report: Report) -> list[Report]:
    """The past reports that cover each of this one's namespaces with GPUs, or are older than it."""
    holders = {each.namespace for each in report.namespaces if each.totals.spend.gpu_hours_held}
    began = _beginnings((*past, report))
    return [
        each
        for each in past
        if each.window
        and all(name in began and began[name] >= each.window.end for name in holders - _names(each))
    ]


def _beginnings(reports: Iterable[Report]) -> dict[str, datetime]:
    """When namespaces first ran, where a report's metrics reach back to before that."""
    first: dict[str, tuple[datetime, bool]] = {}
    for report in reports:
        span = covered(report)
        for each in report.namespaces:
            if span and each.covered:
                seen = each.covered.start, each.covered.start <= span.start + ENDED_AFTER
                first[each.namespace] = min(seen, first.get(each.namespace, seen))
    return {name: start for name, (start, cut_off) in first.items() if not cut_off}


def _sample(store: DocumentStore, source: str) -> Iterable[Stored]:
    saved = store.saved(Report, source)
    older = saved[:-_NEWEST]
    for each in (*older[:: len(older) // _OLDER + 1], *saved[-_NEWEST:]):
        if (totals := store.load_totals(each)) and totals.window:
            yield Stored(each, totals, totals.window)


def _rank(stored: Stored, running: frozenset[str], fresh_since: datetime) -> tuple[bool, int, int, datetime]:
    window = stored.window
    if window.end < fresh_since:
        return False, 0, 0, window.end
    hours = round((window.end - window.start) / timedelta(hours=1))
    return True, len(running & _names(stored.totals)), hours, window.end


def _running(stored: Iterable[Stored]) -> frozenset[str]:
    """By the last report of each namespace, so that one that was wound up is not missed."""
    last = {
        summary.namespace: _runs_at(summary, each.window.end)
        for each in sorted(stored, key=lambda each: each.window.end)
        for summary in each.totals.namespaces
    }
    return frozenset(filter(last.__getitem__, last))


def _runs_at(summary: NamespaceSummary, end: datetime) -> bool:
    if summary.covered:
        return summary.covered.end >= end - ENDED_AFTER
    return bool(summary.totals.spend.gpu_hours_held or summary.totals.spend.money)


def _names(report: Report) -> frozenset[str]:
    return frozenset(each.namespace for each in report.namespaces)
