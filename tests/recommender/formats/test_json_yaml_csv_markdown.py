import csv
import html
import io
import json
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from models.findings import Finding
from models.report import Report
from recommender import pipeline
from recommender.formats.blocks import Code, Item, Section, Table, escape, to_markdown
from recommender.formats.csv_rows import safe_cell
from recommender.formats.render import render
from recommender.formats.terminal import printable
from recommender.formats.yaml_text import to_yaml
from recommender.settings import Settings
from tests.models.costs.advice import WHOLE, entry, mig, report, size

SCHEMA = Path(__file__).parents[3] / "docs" / "report.schema.json"
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(scope="module")
def demo():
    return pipeline.run(Settings(demo=True), datetime(2026, 12, 1, tzinfo=UTC))


def test_the_published_schema_is_the_reports():
    fix = "run: python -m tests.docs.schema > docs/report.schema.json"
    written = subprocess.check_output([sys.executable, "-m", "tests.docs.schema"], cwd=SCHEMA.parents[1])
    assert json.loads(SCHEMA.read_text()) == json.loads(written), fix


def test_the_demo_report_meets_the_schema_and_a_broken_one_does_not(demo):
    schema, document = json.loads(SCHEMA.read_text()), json.loads(render(demo, "json"))
    jsonschema.validate(document, schema)
    document["recommendations"][0]["cost"]["memory_limit_bytes"] = "4Gi"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, schema)


def test_json_and_yaml_both_hold_the_whole_report(demo):
    assert Report.model_validate_json(render(demo, "json")) == demo
    assert yaml.safe_load(render(demo, "yaml")) == json.loads(render(demo, "json"))


def test_json_and_yaml_are_ascii_whatever_the_names():
    odd = report(entry(size(1, 1), name="界\U0001f600"))
    for output in ("json", "yaml"):
        assert render(odd, output).isascii()
    assert json.loads(render(odd, "json")) == yaml.safe_load(render(odd, "yaml"))


@pytest.mark.parametrize(
    "text",
    ["no", "On", "y", "007", "1e3", "0o7", "0x1F", "1:30", "~", "null", ".inf", "2026-01-01", "", "=", "<<"],
)
def test_a_string_that_any_yaml_version_would_retype_is_quoted(text):
    assert to_yaml({text: text}) == f'"{text}": "{text}"\n'


TEXT = st.text() | st.text("ab :#-,'\"\n%()", max_size=8) | st.just("k" * 1100)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12))
def test_yaml_reads_back_as_it_was_written(data):
    assert repr(yaml.safe_load(to_yaml(data))) == repr(data)


def test_csv_has_plain_numbers_and_empty_cells_for_the_unknown():
    grown = entry(size(0.00001, 4, mig("1g.5gb")), size(1, 4, mig("2g.10gb")), name='a,"b"', hours=70)
    (row,) = csv.DictReader(io.StringIO(render(report(grown), "csv")))
    assert (row["name"], row["role"], row["cost_gpu_profile"]) == ('a,"b"', "", "2g.10gb")
    assert (row["current_cpu_request_cores"], row["current_cpu_limit_cores"]) == ("0.00001", "")
    assert (row["cost_memory_limit_bytes"], row["cost_gpu_hours_saved"]) == ("4294967296", "-10")


def test_csv_has_the_same_header_with_no_rows_and_labels_the_demo(demo):
    lines = render(demo, "csv").splitlines()
    assert render(Report(recommendations=()), "csv").splitlines() == lines[:1]
    assert len(lines) == len(demo.recommendations) + 1 and all("synthetic" in line for line in lines[1:])


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1", "a\n=1", "\uff1d1"]
)
def test_no_text_cell_starts_a_formula(text):
    assert not re.search(r"(^|[;\n\r])\s*[=+\-@\uff1d]", safe_cell(text))


@given(
    st.text("ab1 \\`*_[]()|~<>&#!:/.-+=$@\n;", min_size=1)
    | st.sampled_from(["1. a", "12) a", "&amp;", "---"])
)
def test_markdown_renders_text_as_that_text(text):
    expected = html.escape(printable(text).strip(), quote=False)
    page = MARKDOWN.render(to_markdown("", [Section("", [Table(["h"], [[text]]), Item(text)])]))
    assert f"<td>{expected}</td>" in page and f"<li>{expected}</li>" in page
    assert MARKDOWN.render(escape(text)) == (f"<p>{expected}</p>\n" if expected else "")


def test_no_line_of_code_closes_its_fence():
    lines = ["```", "# a", "  ````", "b\n```"]
    (fence,) = MARKDOWN.parse(to_markdown("", [Section("", [Code(lines)])]))
    assert fence.content.splitlines() == list(map(printable, lines))


def test_a_markdown_report_has_no_markup_of_its_users():
    odd = "<img src=x> [a](https://example.test) | *b* `c` $d$"
    finding = Finding(code=odd, message=f"{odd}\n# e", namespace=odd)
    hostile = entry(size(1, 1, WHOLE), name=odd, namespace=odd, container=odd, findings=(finding,))
    text = render(report(hostile, findings=(finding,)), "markdown")
    page = MARKDOWN.render(text)
    assert not re.search(r"<(img|a|em|code)\b|<h1>e", page) and "https://" not in text
    assert f"<td>{html.escape(odd)}</td>" in page


def test_the_markdown_demo_is_labelled_and_has_each_entry_and_namespace_defaults(demo):
    text = render(demo, "markdown")
    assert "SYNTHETIC" in text and "| ml0 | ResourceQuota | requests.cpu=" in text
    assert all(f"{each.kind}/{each.name}" in text for each in demo.recommendations)
