"""GPUs that are held and not used at all."""

from dashboards.page_context import PageContext
from models.costs.totals import totals_of
from models.findings import FindingCode
from recommender.formats.html_figures import idle_entries

ROWS = 25


def show(context: PageContext) -> None:
    entries = context.report.recommendations
    idle = idle_entries(context.report)
    unknown = sum(
        1
        for entry in entries
        if entry.current.gpu and entry.observed.running_hours and entry.spend.gpu_hours_used is None
        if not entry.has(FindingCode.GPU_IDLE)
    )
    context.show(
        "idle",
        "list",
        results=context.paginate(idle, ROWS),
        spend=totals_of(idle).spend,
        unknown=unknown,
    )
