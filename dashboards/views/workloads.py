"""Every entry: search, filter, sort and export. The choices are kept in the address."""

import secrets
from collections.abc import Sequence

import pandas as pd
import streamlit as st

from dashboards.page_context import PageContext
from dashboards.selection import ADVICE, ORDERS, select
from models.report import Recommendation, Report
from models.sizes import ModelName
from recommender.formats.csv_rows import entry_row, write_csv
from recommender.formats.html_figures import advice_label

ROWS = 25
_FILTERS = {
    "namespace": "Namespace",
    "owner": "Owner",
    "gpu": "GPU type",
    "advice": "Advice",
    "finding": "Finding",
}


def show(context: PageContext) -> None:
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
            lambda: _export(report, chosen, model),
            file_name=f"workloads-{token}.csv",
            mime="text/csv",
            on_click="ignore",
        )
    context.show("workloads", "list", results=context.paginate(chosen, ROWS))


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
        bind="query-params",
        on_change=_to_first_page,
    )


def _export(report: Report, entries: Sequence[Recommendation], model: ModelName) -> str:
    """The rows of `-o csv`, each with the advice and the owner that the list shows."""
    rows = [
        entry_row(report, entry) | {"advice": advice_label(entry, report, model).label, "owner": entry.owner}
        for entry in entries
    ]
    return write_csv([*entry_row(report, report.recommendations[0]), "advice", "owner"], rows)


def _to_first_page() -> None:
    st.query_params.pop("page", None)
