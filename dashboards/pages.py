"""What the overview and the lists of workloads, idle GPUs, waits, changes and checks show."""

import secrets
from collections import Counter
from collections.abc import Sequence

import pandas as pd
import streamlit as st

from dashboards.charts import demand_chart, trend_chart
from dashboards.page_context import PageContext
from dashboards.passes import events, standing
from dashboards.selection import ADVICE, ORDERS, select
from models.capacity.over_time import all_over_time
from models.costs.totals import totals_of
from models.findings import FindingCode
from models.report import Recommendation, Report
from models.reporting.priorities import coming_stops, idle_entries
from models.sizes import ModelName
from recommender.formats.csv_rows import entry_row, write_csv
from recommender.formats.html_figures import advice_label
from recommender.formats.summaries import data_findings

_ROWS, _CHECKS, _OUTCOMES = 25, 50, 10
_FILTER_PIXELS = 240
_WORST_FIRST = ("failed", "warning", "skipped", "ok")
_FILTERS = {
    "namespace": "Namespace",
    "owner": "Owner",
    "gpu": "GPU type",
    "advice": "Advice",
    "finding": "Finding",
}


def overview(context: PageContext) -> None:
    """Shows where the GPUs go, and what to do first."""
    contents = context.contents
    if not context.report.recommendations:
        context.show("frame", "no-workloads")
        return
    context.show("overview", "now", outlook=contents.outlook(context.model, context.catalog))
    saved, *trend = st.columns(2 if len(contents.past) > 1 else 1, border=True)
    with saved:
        context.show("overview", "saved")
    for column in trend:
        column.vega_lite_chart(spec=trend_chart(contents.past, context.model), width="stretch")
    context.show("overview", "end")


def workloads(context: PageContext) -> None:
    """Lists every entry, to search, filter, sort and export. The choices are kept in the address."""
    report, model = context.report, context.model
    if not report.recommendations:
        context.show("frame", "no-workloads")
        return
    table = context.contents.workload_tables[model]
    with st.container(horizontal=True, vertical_alignment="bottom", key="filters"):
        search = st.text_input(
            "Search",
            placeholder="Name, kind or owner",
            key="search",
            width=_FILTER_PIXELS,
            bind="query-params",
            on_change=_to_first_page,
        )
        filters = {column: _choice(label, column, table) for column, label in _FILTERS.items()}
        order = st.selectbox(
            "Sort by",
            list(ORDERS),
            key="sort",
            width=_FILTER_PIXELS,
            bind="query-params",
            on_change=_to_first_page,
        )
        chosen = [report.recommendations[place] for place in select(table, search, filters, order)]
        # A download's address is made from its name and content, and is open to any viewer who knows it.
        token = st.session_state.setdefault("export-token", secrets.token_hex(8))
        st.download_button(
            "Export CSV",
            lambda: _export(report, chosen, model),
            file_name=f"workloads-{token}.csv",
            mime="text/csv",
            on_click="ignore",
        )
    context.show("workloads", results=context.paginate(chosen, _ROWS))


def _choice(label: str, key: str, table: pd.DataFrame) -> str | None:
    options = ADVICE.values() if key == "advice" else sorted(table[key].explode().dropna().unique())
    # Streamlit would drop a value that is no option, and every row would then seem to match it.
    asked = st.query_params.get(key) or st.session_state.get(key)
    return st.selectbox(
        label,
        list(dict.fromkeys([*options, asked] if asked else options)),
        index=None,
        placeholder="All",
        key=key,
        width=max(_FILTER_PIXELS, 80 + 9 * len(asked or "")),  # its two buttons, and the whole value
        bind="query-params",
        on_change=_to_first_page,
    )


def _export(report: Report, entries: Sequence[Recommendation], model: ModelName) -> str:
    """Writes the rows of `-o csv`, each with the advice and the owner that the list shows."""
    rows = [
        entry_row(report, entry) | {"advice": advice_label(entry, report, model).label, "owner": entry.owner}
        for entry in entries
    ]
    return write_csv([*entry_row(report, report.recommendations[0]), "advice", "owner"], rows)


def _to_first_page() -> None:
    st.query_params.pop("page", None)


def idle(context: PageContext) -> None:
    """Lists the GPUs that are held and not used at all, and those of which that cannot be told."""
    entries, stops = idle_entries(context.report), coming_stops(context.report)
    warned = {entry.key for entry in stops}
    unjudged = [
        (entry, reason) for entry in context.report.recommendations if (reason := _why_unjudged(entry))
    ]
    context.show(
        "idle",
        results=context.paginate([*stops, *(entry for entry in entries if entry.key not in warned)], _ROWS),
        spend=totals_of(entries).spend,
        stops=stops,
        unjudged=context.paginate(unjudged, _ROWS, "unjudged"),
    )


def _why_unjudged(entry: Recommendation) -> str | None:
    """Says why an entry may hold an idle GPU without our knowing, if it may."""
    if not entry.current.gpu or entry.placement.replicas == 0 or entry.has(FindingCode.GPU_IDLE):
        return None
    if entry.observed.running_hours and entry.spend.gpu_hours_used is None:
        return "It has no credible GPU telemetry of its own."
    return "Its GPU metrics stop before the report ends." if entry.observed.gpu_silent else None


def capacity(context: PageContext) -> None:
    """Shows whether to buy cards, the cards held, used and waited for over time, and who waits now."""
    context.show("capacity", "cards")
    if series := all_over_time(context.report):
        st.container(border=True).vega_lite_chart(spec=demand_chart(series), width="stretch")
    context.show("capacity", "waiting", results=context.paginate(context.report.waiting, _ROWS))


def changes(context: PageContext) -> None:
    """Shows the ledger, what the automation does, and each change of size with what came of it."""
    status, passes = context.contents.status, context.contents.passes
    assert status
    context.show(
        "changes",
        status=status,
        results=context.paginate(status.changes, _ROWS),
        last=passes[0] if passes else None,
        standing=context.paginate(standing(passes[0]) if passes else (), _OUTCOMES, "actions"),
        events=context.paginate(events(passes), _OUTCOMES, "events"),
    )


def health(context: PageContext) -> None:
    """Shows the latest result of `recommend doctor`, and what the report says of its own data."""
    diagnosis, report = context.contents.diagnosis, context.contents.report
    checks = sorted(diagnosis.checks if diagnosis else (), key=lambda check: _WORST_FIRST.index(check.status))
    context.show(
        "health",
        diagnosis=diagnosis,
        counts=Counter(check.status for check in checks),
        results=context.paginate(checks, _CHECKS),
        data_findings=context.paginate(data_findings(report) if report else (), _CHECKS, "findings"),
    )
