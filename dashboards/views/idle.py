"""GPUs that are held and not used at all, and those of which that cannot be told."""

from dashboards.page_context import PageContext
from models.costs.totals import totals_of
from models.findings import FindingCode
from models.report import Recommendation, Report
from recommender.formats.html_figures import coming_stops, idle_entries

ROWS = 25


def show(context: PageContext) -> None:
    report = context.report
    idle, stops = idle_entries(report), coming_stops(report)
    warned = {entry.key for entry in stops}
    context.show(
        "idle",
        "list",
        results=context.paginate([*stops, *(entry for entry in idle if entry.key not in warned)], ROWS),
        spend=totals_of(idle).spend,
        stops=stops,
        unjudged=context.paginate(not_judged(report), ROWS, "unjudged"),
    )


def not_judged(report: Report) -> list[tuple[Recommendation, str]]:
    """The entries that may hold an idle GPU without our knowing, each with the reason."""
    holders = (
        entry
        for entry in report.recommendations
        if entry.current.gpu and entry.placement.replicas != 0 and not entry.has(FindingCode.GPU_IDLE)
    )
    return [(entry, reason) for entry in holders if (reason := _why_unknown(entry))]


def _why_unknown(entry: Recommendation) -> str | None:
    if entry.observed.running_hours and entry.spend.gpu_hours_used is None:
        return "It has no credible GPU telemetry of its own."
    if entry.observed.gpu_silent:
        return "Its GPU metrics stop before the report ends."
    return None
