"""Every entry: search, filter, sort and export. The choices are kept in the address."""

import secrets
from collections.abc import Iterable

import streamlit as st

from dashboards.selection import ADVICE, ORDERS, Selection
from dashboards.visits import Visit
from recommender.formats.csv_rows import render_csv
from recommender.formats.html_figures import gpu_type

ROWS = 25


def show(visit: Visit) -> None:
    report = visit.report
    if not report.recommendations:
        visit.show("frame", "no-workloads")
        return
    entries = report.recommendations
    with st.container(horizontal=True, vertical_alignment="bottom", key="filters"):
        search = st.text_input(
            "Search",
            placeholder="Name, kind or container",
            key="search",
            bind="query-params",
            on_change=_rewind,
        )
        selection = Selection(
            search=search,
            namespace=_choice("Namespace", "namespace", sorted({entry.namespace for entry in entries})),
            gpu=_choice("GPU type", "gpu", sorted(set(map(gpu_type, entries)))),
            advice=_choice("Advice", "advice", ADVICE.values()),
            finding=_choice(
                "Finding", "finding", sorted({f.code for entry in entries for f in entry.findings})
            ),
            order=st.selectbox("Sort by", list(ORDERS), key="sort", bind="query-params", on_change=_rewind),
        )
        chosen = selection.of(report, visit.model)
        # A download's address is made from its name and content, and is open to any viewer who knows it.
        token = st.session_state.setdefault("export-token", secrets.token_hex(8))
        st.download_button(
            "Export CSV",
            lambda: render_csv(report, chosen),
            file_name=f"workloads-{token}.csv",
            mime="text/csv",
            on_click="ignore",
        )
    visit.show("workloads", "list", leaf=visit.leaf(chosen, ROWS))


def _choice(label: str, key: str, options: Iterable[str]) -> str | None:
    return st.selectbox(
        label, list(options), index=None, placeholder="All", key=key, bind="query-params", on_change=_rewind
    )


def _rewind() -> None:
    st.query_params.pop("page", None)
