"""One entry: its use, its sizes, why, how such advice fared, and the patch."""

import streamlit as st

from dashboards.charts import daily_chart, usage_chart
from dashboards.links import KEY_PARAMETERS, key_of
from dashboards.page_context import PageContext
from dashboards.series import Series, series_of
from models.backtest.results import RULE_TITLES
from models.errors import RightsizerError
from models.findings import FindingCode
from models.kube.owners import WorkloadKey
from models.report import TERM_DAYS, Recommendation
from models.resize.alternatives import why_not_taken
from models.usage.buckets import Window
from recommender.formats.explanation import explain
from recommender.formats.html_gauges import gauges_of
from recommender.formats.terminal import printable
from recommender.patching.snippets import patch_snippet
from recommender.store.histories import read_history


def show(context: PageContext) -> None:
    asked = dict(zip(WorkloadKey._fields, map(st.query_params.get, KEY_PARAMETERS), strict=True))
    # A short address such as ?ns=ml0&name=embedder will do where it names one entry.
    matches = [
        entry
        for entry in context.report.recommendations
        if entry.name == asked["name"]
        and all(value in (None, getattr(entry, name)) for name, value in asked.items())
    ]
    entry = next((match for match in matches if match.key == tuple(asked.values())), None)
    if entry is None and len(matches) != 1:
        context.show("workload", "choose", matches=matches[:100])
        return
    entry = entry or matches[0]
    context.show("workload", "head", entry=entry)
    _show_usage(context, entry)
    trial = next((trial for trial in context.contents.trials or () if key_of(trial) == entry.key), None)
    context.show("workload", "terms", entry=entry, term_days=TERM_DAYS, trial=trial, rules=RULE_TITLES)
    why, patch = st.columns([2, 1], border=True)
    with why:
        context.show("workload", "why", explanation=explain(context.report, entry))
    with patch:
        _show_patch(context, entry)


def _show_usage(context: PageContext, entry: Recommendation) -> None:
    gauges, (series, problem) = gauges_of(entry, context.catalog), _read_series(context, entry)
    if not any(gauge.name in series for gauge in gauges):
        context.show("workload", "gauges", entry=entry, gauges=gauges, problem=problem)
        return
    daily = st.query_params.get("view") == "daily"
    with st.container(border=True):
        context.show("workload", "usage", daily=daily, problem=problem)
        for pair in (gauges[:2], gauges[2:]):
            for column, gauge in zip(st.columns(2, gap="medium") if pair else (), pair, strict=True):
                with column:
                    context.show("workload", "chart", gauge=gauge, measured=gauge.name in series)
                    if gauge.name in series:
                        chart = (daily_chart if daily else usage_chart)(gauge, series[gauge.name])
                        st.vega_lite_chart(spec=chart, width="stretch")


def _read_series(context: PageContext, entry: Recommendation) -> tuple[dict[str, Series], str | None]:
    """With what went wrong, if anything: the rest of the page does not need the store."""
    store, period = context.launch.store, context.report.window
    # The store keeps no history of files, and a pod of the same name in it would be another's.
    if not (store and period and entry.runs) or context.report.source == "files":
        return {}, None
    window = Window(period.start.timestamp(), period.end.timestamp())
    try:
        history = read_history(store, entry.namespace, window, {run.pod for run in entry.runs})
    except RightsizerError as error:
        return {}, str(error)
    damage = next(
        (finding.message for finding in history.findings if finding.code == FindingCode.STORE_DAMAGED), None
    )
    return series_of(entry, history.tracks, window, context.catalog), damage


def _show_patch(context: PageContext, entry: Recommendation) -> None:
    options = (option.type for option in entry.alternatives if not why_not_taken(entry, option))
    for accept in ((), *((name,) for name in options)):
        nodes = context.report.nodes
        snippet = patch_snippet(entry, context.model, context.kinds, nodes, context.catalog, accept)
        context.show("workload", "patch", entry=entry, changes=bool(snippet), accept=accept)
        if snippet:
            st.code(printable(snippet, lines=True), language=None, wrap_lines=True)
