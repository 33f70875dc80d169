"""Findings that sit on most entries stay out of the lists, and in the data and the explanation."""

import pytest

from dashboards.selection import select, workload_table
from models.findings import Finding
from recommender.formats.explanation import explain_all
from recommender.formats.render import render
from tests.models.costs.advice import entry, report, size

QUIET = ["qos-changes", "slice-latency"]
CODES = [*QUIET, "memory-cache"]
REPORT = report(
    entry(size(1, 1)).model_copy(
        update={"findings": tuple(Finding(code=code, message="Text.") for code in CODES)}
    )
)


def codes_in(text):
    return [code for code in CODES if code in text]


@pytest.mark.parametrize("output", ["table", "markdown", "html"])
def test_the_formats_for_people_leave_them_out(output):
    assert codes_in(render(REPORT, output)) == ["memory-cache"]


def test_the_data_and_the_explanation_keep_them():
    texts = [render(REPORT, output) for output in ("json", "yaml", "csv")]
    for text in (*texts, explain_all(REPORT, REPORT.recommendations[:1])):
        assert codes_in(text) == CODES


def test_the_dashboard_neither_offers_nor_finds_them():
    table = workload_table(REPORT, "cost")
    assert list(table["finding"].explode()) == ["memory-cache"]
    assert [select(table, code, {}, "Name") for code in CODES] == [[], [], [0]]
