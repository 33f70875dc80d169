"""Which past reports can be compared with the one that is shown."""

from collections.abc import Iterable
from datetime import datetime

from models.report import Report
from models.reporting.coverage import ENDED_AFTER, covered
from recommender.store.documents import DocumentStore
from recommender.store.latest import names_of

TREND_POINTS = 90


def earlier_totals(store: DocumentStore, report: Report) -> list[Report]:
    """The totals of earlier reports, oldest first, with one for each end of a window.

    Each has the same policy, and covers every namespace that holds GPUs now, unless that began later.
    """
    past = store.totals(report.source, TREND_POINTS)
    holders = {summary.namespace for summary in report.namespaces if summary.totals.spend.gpu_hours_held}
    began = _beginnings((*past, report))
    by_end = {
        other.window.end: other
        for other in past
        if other.window and report.window and other.window.end < report.window.end
        if other.policy == report.policy
        if all(name in began and began[name] >= other.window.end for name in holders - names_of(other))
    }
    return [by_end[end] for end in sorted(by_end)]


def _beginnings(reports: Iterable[Report]) -> dict[str, datetime]:
    """When namespaces first ran, where a report's metrics reach back to before that."""
    first: dict[str, tuple[datetime, bool]] = {}
    for report in reports:
        span = covered(report)
        for summary in report.namespaces:
            if span and summary.covered:
                seen = summary.covered.start, summary.covered.start <= span.start + ENDED_AFTER
                first[summary.namespace] = min(seen, first.get(summary.namespace, seen))
    return {name: start for name, (start, cut_off) in first.items() if not cut_off}
