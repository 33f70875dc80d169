import re
from datetime import UTC, datetime
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.findings import Finding
from models.report import Alternative, Prices, Recommendation, Report, Spend
from models.sizes import Gpu, Size
from recommender import pipeline
from recommender.formats import words
from recommender.formats.html_figures import GpuHours, by_namespace
from recommender.formats.html_pages import MOST_DETAILED
from recommender.formats.render import render
from recommender.settings import Settings

GPU = Size(gpu=Gpu(resource="nvidia.com/gpu", count=1))


class Parsed(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(render(report, "html"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += f" {data}"


def entry(name="a", **fields):
    named = {"namespace": name, "kind": name, "name": name, "container": name, "confidence": "low"}
    return Recommendation(**named, current=GPU, cost=GPU, performance=GPU, **fields)


def naming(text):
    finding, other = Finding(code=text, message=text), Alternative(type="fraction", message=text)
    held = Spend(gpu_hours_held=1, money=1)
    return Report(
        recommendations=(
            entry(text, gpu_model=text, spend=held, findings=(finding,), alternatives=(other,)),
        ),
        findings=(finding,),
        prices=Prices(currency=text, date=text, source=text),
    )


def test_the_demo_has_every_entry_its_charts_and_nothing_to_run_or_fetch():
    report = pipeline.run(Settings(demo=True), datetime.now(UTC))
    page = Parsed(report)
    assert "Synthetic data." in page.text
    assert f"Held {words.hours(report.totals.spend.gpu_hours_held)} GPU-hours" in page.text
    assert page.tags.count("article") == len(report.recommendations)
    assert "svg" in page.tags
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert "src" not in page.attributes
    text = render(report, "html")
    assert set(re.findall('href="([^"]*)"', text)) == {
        f"#{name}" for name in re.findall(' id="([^"]*)"', text)
    }
    assert not [each for each in ("url(", "@import") if each in page.text]


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([*"<>\"'&é\u202e\x1b{%", "<script>", "</title>", "<!--"]), min_size=1).map(
        "".join
    )
)
def test_no_text_changes_the_pages_structure(text):
    plain, hostile = Parsed(naming("a")), Parsed(naming(text))
    assert (hostile.tags, hostile.attributes) == (plain.tags, plain.attributes)
    assert "\u202e" not in hostile.text


def test_the_file_is_ascii_and_still_spells_any_name():
    assert render(naming("größe"), "html").isascii()
    assert "größe" in Parsed(naming("größe")).text


def test_unmeasured_hours_are_neither_used_nor_recoverable():
    text = Parsed(Report(recommendations=(entry(spend=Spend(gpu_hours_held=10)),))).text
    assert "Used unknown 10 held without GPU telemetry Recoverable unknown" in text


def test_an_empty_report_says_so():
    assert "This report has no workloads." in Parsed(Report(recommendations=())).text


def test_a_large_report_lists_everything_and_draws_the_first():
    page = Parsed(Report(recommendations=tuple(entry(f"n{index}") for index in range(MOST_DETAILED + 1))))
    assert (page.tags.count("article"), f"n{MOST_DETAILED} " in page.text) == (MOST_DETAILED, True)


def test_small_namespaces_are_summed_and_not_dropped():
    entries = tuple(entry(f"n{held}", spend=Spend(gpu_hours_held=held)) for held in range(1, 6))
    groups = by_namespace(Report(recommendations=entries), "cost", 3)
    assert [(name, hours.held) for name, hours in groups] == [("n5", 5), ("n4", 4), (None, 6)]


@given(st.floats(0, 100), st.none() | st.floats(0, 100), st.floats(0, 100), st.floats(-100, 100))
def test_a_bars_parts_add_up_to_what_was_held(held, used, idle, resizing):
    parts = GpuHours(held, used, idle, resizing, None, None, held / 4).parts.values()
    assert (sum(parts), min(parts) >= 0) == (pytest.approx(held), True)
