"""Where the GPUs go, and what to do first."""

import streamlit as st

from dashboards.charts import trend_chart
from dashboards.page_context import PageContext
from models.reporting.cards import count_cards


def show(context: PageContext) -> None:
    contents = context.contents
    if not context.report.recommendations:
        context.show("frame", "no-workloads")
        return
    context.show("overview", "now", cards=count_cards(context.report, context.model, context.catalog))
    saved, *trend = st.columns(2 if len(contents.past) > 1 else 1, border=True)
    with saved:
        context.show("overview", "saved")
    for column in trend:
        column.vega_lite_chart(spec=trend_chart(contents.past, context.model), width="stretch")
    context.show("overview", "end")
