"""Where the GPUs go, and what to do first."""

import streamlit as st

from dashboards.charts import trend_chart
from dashboards.visits import Visit


def show(visit: Visit) -> None:
    contents = visit.contents
    if not visit.report.recommendations:
        visit.show("frame", "no-workloads")
        return
    visit.show("overview", "now")
    if len(contents.past) > 1:
        trend, freed = st.columns(2, border=True)
        with trend:
            visit.show("overview", "trend")
            st.vega_lite_chart(spec=trend_chart(contents.past, visit.model), width="stretch")
        with freed:
            visit.show("overview", "freed", freed=contents.freed)
    visit.show("overview", "end")
