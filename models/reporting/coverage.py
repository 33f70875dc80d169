"""How much of a report's window its metrics cover."""

from datetime import timedelta

from models.findings import FindingCode
from models.report import Period, Recommendation, Report

ENDED_AFTER = timedelta(hours=1)  # without a pod; a restart or a late scrape is shorter


def covered(report: Report) -> Period | None:
    """Returns the part of the window that metrics cover, which is what averages are taken over.

    It is the whole window where a namespace that held GPUs does not say.
    """
    window, summaries = report.window, report.namespaces
    spans = [summary.covered for summary in summaries if summary.covered]
    silent = any(summary.totals.spend.gpu_hours_held and not summary.covered for summary in summaries)
    if window and spans and not silent:
        start, end = min(span.start for span in spans), max(span.end for span in spans)
        window = Period(start=max(start, window.start), end=min(end, window.end))
    return window if window and window.end > window.start else None


def covered_hours(report: Report) -> float | None:
    span = covered(report)
    return (span.end - span.start) / timedelta(hours=1) if span else None


def was_just_stopped(entry: Recommendation) -> bool:
    """Tells whether a workload whose last samples show an idle GPU has since been stopped or deleted.

    Suspending a CronJob does not end the run that it has started.
    """
    return entry.has(FindingCode.GPU_IDLE) and entry.placement.replicas == 0 and entry.kind != "CronJob"
