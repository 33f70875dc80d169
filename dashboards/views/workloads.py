"""Every entry: search, filter, sort and export. The choices are kept in the address."""

import secrets

import pandas as pd
import streamlit as st

from dashboards.page_context import PageContext
from dashboards.selection import ADVICE, ORDERS, select
from recommender.formats.csv_rows import render_csv

ROWS = 25
_FILTERS = {"namespace": "Namespace", "gpu": "GPU type", "advice": "Advice", "finding": "Finding"}


def show(context: PageContext) -> None:
    report = context.report
    if not report.recommendations:
        context.show("frame", "no-workloads")
        return
    table = context.contents.workload_tables[context.model]
    with st.container(horizontal=True, vertical_alignment="bottom", key="filters"):
        search = st.text_input(
            "Search",
            placeholder="Name, kind or container",
            key="search",
            bind="query-params",
            on_change=_to_first_page,
        )
        filters = {column: _choice(label, column, table) for column, label in _FILTERS.items()}
        order = st.selectbox(
            "Sort by", list(ORDERS), key="sort", bind="query-params", on_change=_to_first_page
        )
        chosen = [report.recommendations[place] for place in select(table, search, filters, order)]
        # A download's address is made from its name and content, and is open to any viewer who knows it.
        token = st.session_state.setdefault("export-token", secrets.token_hex(8))
        st.download_button(
            "Export CSV",
            lambda: render_csv(report, chosen),
            file_name=f"workloads-{token}.csv",
            mime="text/csv",
            on_click="ignore",
        )
    context.show("workloads", "list", results=context.paginate(chosen, ROWS))


def _choice(label: str, key: str, table: pd.DataFrame) -> str | None:
    options = ADVICE.values() if key == "advice" else sorted(table[key].explode().dropna().unique())
    return st.selectbox(
        label,
        list(options),
        index=None,
        placeholder="All",
        key=key,
        bind="query-params",
        on_change=_to_first_page,
    )


def _to_first_page() -> None:
    st.query_params.pop("page", None)
