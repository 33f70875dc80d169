"""Which stored report is shown, and which past ones it is compared with."""

from datetime import UTC, datetime, timedelta

import pytest

from dashboards.charts import trend_chart
from dashboards.reading import ContentsReader
from models.findings import Finding
from models.plan import Plan
from models.report import NamespaceSummary, Period, Report, Spend, Totals
from models.reporting.diagnosis import Check, Diagnosis
from recommender.dashboard_process.launch import Launch
from recommender.store.documents import DocumentStore

NOW, DAY = datetime(2026, 12, 1, tzinfo=UTC), timedelta(days=1)
BOTH = {"ml0": (99, 0), "ml1": (99, 0)}


def report(ago, spans=BOTH, days=15, **fields):
    """Made `ago` days ago. Each namespace holds one GPU, from and until so many days ago."""
    end = NOW - ago * DAY
    window, summaries = Period(start=end - days * DAY, end=end), []
    for name, (since, until) in spans.items():
        span = Period(start=max(NOW - since * DAY, window.start), end=min(NOW - until * DAY, end))
        totals = Totals(spend=Spend(gpu_hours_held=(span.end - span.start) / DAY * 24))
        summaries.append(NamespaceSummary(namespace=name, totals=totals, covered=span))
    return Report(generated_at=end, window=window, recommendations=(), namespaces=tuple(summaries), **fields)


@pytest.fixture
def read(tmp_path):
    def contents(*reports, **launch):
        for place, each in enumerate(reports):
            DocumentStore(tmp_path).save(each, NOW + timedelta(seconds=place))
        return ContentsReader(Launch(store=tmp_path, **launch)).contents()

    return contents


def held(contents):
    rows = trend_chart(contents.past, "cost")["layer"][0]["data"]["values"]
    return [round(row["gpus"], 2) for row in rows if row["what"] == "Held"]


@pytest.mark.parametrize(
    "ad_hoc",
    [
        pytest.param(report(0, {"ml0": (99, 0)}), id="one namespace"),
        pytest.param(report(0, source="demo"), id="demo"),
        pytest.param(report(0, source="files"), id="files"),
        pytest.param(report(0, policy="kruize"), id="another policy"),
        pytest.param(report(0, days=1), id="a shorter window"),
        pytest.param(report(9), id="an earlier end"),
    ],
)
def test_an_ad_hoc_run_does_not_replace_the_scheduled_report(read, ad_hoc):
    contents = read(report(1), ad_hoc)
    assert (contents.report, contents.omissions.missing) == (report(1), frozenset())


def test_only_those_whose_namespaces_a_later_run_covered_are_told_of_it(read):
    contents = read(report(1), report(0, {"ml0": (99, 0)}))
    assert contents.omissions.passed_over == {"ml0"}
    assert not contents.within(frozenset({"ml1"})).omissions.passed_over


def test_a_dashboard_for_one_namespace_takes_its_newest_report(read):
    narrow = report(0, {"ml0": (99, 0)})
    assert read(report(1), narrow, namespaces=("ml0",)).report == narrow


def test_a_stale_wide_report_gives_way_and_what_is_missing_is_named_to_those_who_may_see_it(read):
    contents = read(report(3), narrow := report(0, {"ml0": (99, 0)}))
    assert (contents.report, contents.omissions.missing) == (narrow, {"ml1"})
    assert not contents.within(frozenset({"ml0"})).omissions.missing


def test_a_namespace_that_was_wound_up_is_not_missed(read):
    contents = read(report(1, BOTH | {"gone": (99, 15)}), report(0))
    assert (contents.report, contents.omissions.missing) == (report(0), frozenset())


def test_the_trend_is_flat_while_short_retention_fills_the_window(read):
    young = {"ml0": (10, 0), "ml1": (10, 0)}
    assert held(read(report(5, young), report(2, young), report(0, young))) == [2, 2, 2]


def test_the_trend_leaves_out_narrower_reports(read):
    contents = read(report(20, {"ml0": (99, 0)}), report(5), report(2, {"ml0": (99, 0)}), report(0))
    assert held(contents) == [2, 2]


def test_a_new_namespace_is_growth_and_keeps_the_trend(read):
    assert held(read(report(5), report(0, BOTH | {"new": (3, 0)}))) == [2, 2.2]


def without_ml1(ago):
    failure = Finding(code="namespace-failed", message="It got 403.", namespace="ml1")
    return report(ago, {"ml0": (99, 0)}, findings=(failure,))


def test_a_namespace_that_could_not_be_read_is_no_fall_in_the_trend(read):
    contents = read(report(9), report(6), without_ml1(0))
    assert held(contents) == [1, 1, 1]
    assert contents.omissions.missing == frozenset()
    assert held(read(report(-3))) == [2, 2, 2]


def test_a_fuller_earlier_report_says_what_a_later_run_could_not_read(read):
    contents = read(report(0.01), without_ml1(0))
    assert (contents.report, contents.omissions.failed) == (report(0.01), {"ml1"})
    assert contents.within(frozenset({"ml0"})).omissions.failed == frozenset()


def diagnosis(*namespaces):
    checks = (Check(name="a", status="ok", detail="", namespace=name) for name in (None, *namespaces))
    return Diagnosis(generated_at=NOW, checks=tuple(checks))


def plan(*namespaces, **fields):
    return Plan(gpus_before=1, gpus_after=1, nodes=(), mig_parted_config="", namespaces=namespaces, **fields)


def test_an_ad_hoc_doctor_or_plan_does_not_replace_the_clusters(read):
    whole = diagnosis(*BOTH), plan(*BOTH)
    contents = read(report(0), *whole, diagnosis("ml1"), plan("ml1"), plan(*BOTH, policy="kruize"))
    assert (contents.diagnosis, contents.plan) == whole
    assert contents.check_omissions.passed_over == contents.plan_omissions.passed_over == {"ml1"}
    assert not contents.within(frozenset({"ml0"})).check_omissions.passed_over


@pytest.mark.parametrize(
    ("later", "namespaces"),
    [
        pytest.param(diagnosis("ml1", "ml0"), (), id="as wide"),
        pytest.param(diagnosis("ml1"), ("ml1",), id="all that this dashboard shows"),
        pytest.param(diagnosis(), (), id="it could list no namespace"),
    ],
)
def test_a_later_diagnosis_that_leaves_nothing_out_is_shown(read, later, namespaces):
    assert read(report(0), diagnosis(*BOTH, "gone"), later, namespaces=namespaces).diagnosis == later


def test_a_stale_plan_gives_way_and_what_is_missing_is_named(read, tmp_path):
    DocumentStore(tmp_path).save(plan(*BOTH), NOW - 3 * DAY)
    contents = read(report(0), plan("ml1"))
    assert (contents.plan, contents.plan_omissions.missing) == (plan("ml1"), {"ml0"})
