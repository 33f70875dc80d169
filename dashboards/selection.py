"""Searching, filtering and sorting a report's entries."""

from collections.abc import Mapping

import pandas as pd

from models.report import Recommendation, Report
from models.reporting.priorities import money_recoverable, recoverable
from models.sizes import ModelName
from recommender.formats import summaries, words
from recommender.formats.html_figures import advice_label, gpu_type

ADVICE = {
    "stop": "Stop",
    "gpu": "Change GPU",
    "resize": "Resize",
    "fix": "At risk",
    "keep": "Keep",
    "none": "No advice",
    "ended": "Ended",
}

# By title: the columns to sort by, and whether they rise. Ties keep the report's order, and unknown goes
# last: it is neither the most nor the least.
ORDERS = {
    "Most recoverable": (["recoverable"], False),
    "Most money": (["money"], False),
    "Most held": (["held"], False),
    "Least GPU use": (["gpu_use"], True),
    "Name": (["name", "namespace"], True),
    "Namespace": (["namespace", "name"], True),
}


def workload_table(report: Report, model: ModelName) -> pd.DataFrame:
    """Makes a row for each entry, indexed by its place in the report."""
    return pd.DataFrame([_row(entry, report, model) for entry in report.recommendations])


def select(table: pd.DataFrame, search: str, filters: Mapping[str, str | None], order: str) -> list[int]:
    """Finds the places of the entries that have every word of `search` and each filter's value, in order."""
    for word in search.casefold().split():
        table = table[table["text"].str.contains(word, regex=False)]
    for column, value in filters.items():
        if value is not None:
            cells = table[column].explode()  # an entry has several findings
            table = table.loc[cells[cells == value].index]
    columns, ascending = ORDERS[order]
    return list(table.sort_values(columns, ascending=ascending, kind="stable").index)


def _row(entry: Recommendation, report: Report, model: ModelName) -> dict[str, object]:
    codes = summaries.listed_codes(entry)
    text = [
        f"{entry.namespace}/{entry.name}",
        words.workload(entry),
        entry.gpu_model or "",
        entry.owner or "",
        *codes,
    ]
    return {
        "text": " ".join(text).casefold(),
        "name": entry.name.casefold(),
        "namespace": entry.namespace,
        "owner": entry.owner,
        "gpu": gpu_type(entry),
        "advice": ADVICE[advice_label(entry, report, model).action],
        "finding": codes,
        "recoverable": max(recoverable(entry, model) or 0, 0),
        "money": money_recoverable(entry, model),
        "held": entry.spend.gpu_hours_held,
        "gpu_use": entry.observed.gpu_mean_share,
    }
