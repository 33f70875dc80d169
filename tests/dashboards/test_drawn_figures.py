"""Averages, ended workloads and cards, as the HTML report and the dashboard draw them."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from dashboards.plan_page import drawings, slices
from models.findings import Finding
from models.kube.owners import Target
from models.kube.placement import Placement
from models.plan import Card, NodePlan
from models.report import NamespaceSummary, Observed, Outcome, Period, Recommendation, Report, Run, Spend
from models.reporting.priorities import first_steps, idle_entries
from models.sizes import Gpu, Size
from recommender.formats.html_figures import advice_label
from recommender.formats.render import render

NOW, DAY = datetime(2026, 12, 1, tzinfo=UTC), timedelta(days=1)
WHOLE = Size(gpu=Gpu(resource="nvidia.com/gpu", count=1))
SLICE = Size(gpu=Gpu(resource="nvidia.com/mig-1g.5gb", count=1, profile="1g.5gb"))
SERVER = Recommendation(
    namespace="ml0",
    kind="Deployment",
    name="a",
    container="main",
    confidence="high",
    current=WHOLE,
    cost=SLICE,
    performance=SLICE,
    gpu_model="A100-40GB",
    observed=Observed(running_hours=48),
    outcomes={"cost": Outcome(gpu_hours_saved=41)},
    placement=Placement(replicas=2),
    target=Target(api_version="apps/v1"),
    runs=(Run(pod="a", start=NOW - DAY, end=NOW),),
)


def changed(entry=SERVER, **fields):
    return entry.model_copy(update=fields)


ENDED = (Run(pod="a", start=NOW - DAY, end=NOW - DAY / 2),)


def report(entry, end, namespace="ml0"):
    return Report(
        window=Period(start=end - DAY, end=end),
        recommendations=(entry,) if entry else (),
        namespaces=(NamespaceSummary(namespace=namespace),),
    )


GONE = changed(runs=ENDED, target=None, placement=Placement(replicas=0))


@pytest.mark.parametrize(
    ("span", "expected"),
    [
        (Period(start=NOW - DAY / 3, end=NOW), "3 GPUs on average over the 8 hours covered"),
        (None, "1 GPU on average over the 24 hours covered"),
    ],
)
def test_the_average_is_over_the_time_that_metrics_cover(span, expected):
    whole = report(changed(spend=Spend(gpu_hours_held=24)), NOW)
    summaries = (NamespaceSummary(namespace="ml0", covered=span),)
    page = render(whole.model_copy(update={"namespaces": summaries}), "html")
    assert (expected in page, "Its metrics cover" in page) == (True, span is not None)


@pytest.mark.parametrize(
    ("entry", "action"),
    [
        pytest.param(GONE, "ended", id="deleted"),
        pytest.param(changed(GONE, target=SERVER.target), "gpu", id="scaled to zero"),
        pytest.param(changed(GONE, lifecycle="batch"), "gpu", id="between runs"),
        pytest.param(changed(GONE, placement=Placement(replicas=1)), "gpu", id="no longer scraped"),
        pytest.param(
            changed(GONE, runs=(Run(pod="a", start=NOW - DAY, end=NOW - timedelta(minutes=20)),)),
            "gpu",
            id="restarting",
        ),
    ],
)
def test_only_what_is_gone_has_ended_and_is_no_first_step(entry, action):
    whole = report(entry, NOW)
    assert advice_label(entry, whole, "cost").action == action
    assert bool(first_steps(whole, "cost")) == (action != "ended")


def test_an_ended_workloads_row_says_when_and_advises_nothing():
    row = render(report(GONE, NOW), "html").partition('<table class="rows">')[2].partition("</table>")[0]
    assert ("Ended" in row, "last ran 2026-11-30 12:00 UTC" in row) == (True, True)
    assert ("confidence" in row, "1g.5gb" in row) == (False, False)


def test_cards_are_marked_as_freed_or_taken_and_slices_as_spare():
    cut = {"1g.5gb": 7}
    node = NodePlan(
        name="a",
        gpus_before=tuple(Card(index=index, in_use=index < 2) for index in range(3)),
        gpus=(
            Card(index=0, profiles=cut, in_use=True),
            Card(index=1),
            Card(index=2, profiles=cut, in_use=True),
        ),
        slices_needed={"1g.5gb": 9},
    )
    drawn = drawings(node)
    assert [(each.freed, each.taken) for each in drawn] == [(False, False), (True, False), (False, True)]
    assert [sum(piece.spare for piece in slices(each.after, None, each.spare)) for each in drawn] == [0, 0, 5]


@pytest.mark.parametrize("target", [SERVER.target, None], ids=["stopped", "deleted"])
def test_an_idle_workload_leaves_every_list_as_soon_as_it_is_stopped(target):
    idle = changed(spend=Spend(gpu_hours_idle=20), findings=(Finding(code="gpu-idle", message=""),))
    before, after = (
        report(entry, NOW) for entry in (idle, changed(idle, placement=Placement(replicas=0), target=target))
    )
    for whole, listed in ((before, 1), (after, 0)):
        assert (len(idle_entries(whole)), len(first_steps(whole, "cost"))) == (listed,) * 2
    assert advice_label(after.recommendations[0], after, "cost").label == "Stopped"


def test_the_first_steps_less_what_grows_add_up_to_the_total():
    entries = tuple(
        changed(name=name, outcomes={"performance": Outcome(gpu_hours_saved=hours)})
        for name, hours in (("shrinks", 41), ("grows", -12))
    )
    page = render(report(None, NOW).model_copy(update={"recommendations": entries}), "html")
    steps = page.partition('class="steps"')[2].partition("</table>")[0]
    assert (re.findall("<b>(.*?)</b> GPU-hours", steps), "<strong>29</strong>" in page) == (
        ["41", "-12"],
        True,
    )
