"""One entry: its use, its sizes, why, how such advice fared, and the patch."""

import streamlit as st

from dashboards.charts import daily_chart, usage_chart
from dashboards.page_context import KEY_PARAMETERS, PageContext, key_of
from dashboards.series import Series, series_of
from models.backtest.results import RULE_TITLES
from models.errors import RightsizerError
from models.findings import FindingCode
from models.kube.owners import WorkloadKey
from models.report import TERM_DAYS, Recommendation
from models.reporting.priorities import has_ended
from models.resize.advice import why_not_taken
from models.usage.buckets import Window
from recommender.formats import explanation
from recommender.formats.html_figures import gauges_of
from recommender.patching.snippets import patch_snippet
from recommender.store.histories import read_history


def show(context: PageContext) -> None:
    asked = dict(zip(WorkloadKey._fields, map(st.query_params.get, KEY_PARAMETERS), strict=True))
    asked["namespace"] = asked["namespace"] or st.query_params.get("namespace")  # as the list spells it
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
    context.set_title(f"{entry.name} in {entry.namespace}")
    siblings = [
        other
        for other in context.report.recommendations
        if other.key[:3] == entry.key[:3] and other is not entry
    ]
    status = context.contents.status
    changes = [change for change in status.changes if key_of(change) == entry.key] if status else []
    context.show("workload", "head", entry=entry, siblings=siblings, changes=changes)
    _show_usage(context, entry)
    if not has_ended(entry, context.report):
        context.show("workload", "patches", entry=entry, patches=_patches(context, entry))
    trial = next((trial for trial in context.contents.trials or () if key_of(trial) == entry.key), None)
    context.show("workload", "terms", entry=entry, term_days=TERM_DAYS, trial=trial, rules=RULE_TITLES)
    context.show("explanation", entry=entry, explanation=explanation)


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
                    if gauge.name in series:
                        chart = (daily_chart if daily else usage_chart)(
                            gauge, series[gauge.name], entry.changes
                        )
                        st.vega_lite_chart(spec=chart, width="stretch")
                    else:
                        context.show("workload", "unmeasured", gauge=gauge)


def _read_series(context: PageContext, entry: Recommendation) -> tuple[dict[str, Series], str | None]:
    """Reads the entry's history. An error is returned as text, since the rest of the page needs no store."""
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


def _patches(context: PageContext, entry: Recommendation) -> dict[str | None, str]:
    """Makes the model's patch, under None, and one for each type of alternative that `--accept` takes."""
    types = [option.accepted_as for option in entry.alternatives if not why_not_taken(entry, option)]
    nodes = context.contents.patch_nodes
    return {
        name: patch_snippet(
            entry, context.model, context.kinds, nodes, context.catalog, [name] if name else []
        )
        for name in (None, *types)
    }
