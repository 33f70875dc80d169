"""The parts of a report that are worked out from its other parts."""

from collections.abc import Sequence

from models.capacity.needs import capacity_of
from models.capacity.over_time import Steps, all_over_time, over_time, steps_of
from models.costs.totals import add_totals
from models.devices.catalog import Catalog
from models.report import GpusOverTime, NamespaceSummary, Recommendation, Report, Totals, span_of
from models.usage.workloads import Snapshot


def with_history(
    summary: NamespaceSummary, snapshot: Snapshot, entries: Sequence[Recommendation], catalog: Catalog
) -> NamespaceSummary:
    """Adds when anything ran in the namespace, and the cards that it held, used and waited for."""
    series = over_time(snapshot, entries, catalog)
    totals = _with_waiting(summary.totals, series, Steps(snapshot.window))
    return summary.model_copy(update={"covered": span_of(entries), "over_time": series, "totals": totals})


def with_totals(report: Report, catalog: Catalog) -> Report:
    """Adds up the report's namespaces, counts the cards of its nodes, and puts the longest wait first."""
    waiting = sorted(report.waiting, key=lambda wait: (wait.since, wait.namespace, wait.name))
    report = report.model_copy(update={"waiting": tuple(waiting)})
    totals = add_totals(summary.totals for summary in report.namespaces)
    if report.queued and (steps := steps_of(report)):
        totals = _with_waiting(totals, all_over_time(report), steps)
    return report.model_copy(update={"totals": totals, "capacity": capacity_of(report, catalog)})


def _with_waiting(totals: Totals, series: GpusOverTime | None, steps: Steps) -> Totals:
    hours = steps.hours(series.waiting) if series and series.waiting else None
    return totals.model_copy(update={"gpu_hours_waiting": hours})
