"""The report opens with cards, risks and the first things to do."""

import html
import re
import shlex
from datetime import UTC, datetime, timedelta

import pytest

from models.findings import Finding
from models.kube.nodes import Node
from models.kube.owners import Target
from models.report import Alternative, Outcome, Period, Recommendation, Report, Run, Spend
from models.sizes import Gpu, Share, Size
from recommender.formats.explanation import explain_all
from recommender.formats.opening import opening_of
from recommender.formats.render import render

END = datetime(2026, 12, 1, tzinfo=UTC)
START = END - timedelta(hours=100)
CARD = Size(gpu=Gpu(resource="nvidia.com/gpu", count=1))
SLICE = Size(gpu=Gpu(resource="nvidia.com/mig-1g.5gb", count=1, profile="1g.5gb"))
RECLAIM = "recommend reclaim --report report.json"


def entry(name, advised=CARD, pods=1, end=END, codes=(), availability="now", **fields):
    saved = 100 * pods * 6 / 7 if advised == SLICE else 0
    usual = {
        "current": CARD,
        "target": Target(api_version="apps/v1"),
        "spend": Spend(gpu_hours_held=100 * pods),
        "outcomes": {"performance": Outcome(gpu_hours_saved=saved, availability=availability)},
        "runs": [Run(pod=f"{name}-{number}", start=START, end=end) for number in range(pods)],
        "findings": [Finding(code=code, message="Seen.") for code in codes],
    }
    where = {"namespace": "ml0", "kind": "Deployment", "name": name, "container": "app"}
    return Recommendation(
        **where, confidence="high", cost=advised, performance=advised, gpu_model="A100-40GB", **usual | fields
    )


REPORT = Report(
    window=Period(start=START, end=END),
    recommendations=[
        entry("web", SLICE, pods=7),
        entry("sweep", SLICE, pods=2, end=END - timedelta(hours=9), lifecycle="batch"),
        entry("lab", codes=["gpu-idle"], spend=Spend(gpu_hours_idle=90), stop_command="kubectl scale lab"),
        entry("llm", alternatives=[Alternative(type="lower-reservation", message="", gpu_hours_saved=50)]),
        entry("later", SLICE, availability="repartition"),
        entry("train", codes=["oom-killed"]),
        entry("shared", current=Size(gpu=Gpu(resource="nvidia.com/gpu", count=1, share=Share(by="mps")))),
    ],
)


def actions(report):
    """Returns what is at risk, and what to do first."""
    *_, risks, steps, _ = opening_of(report, None)
    return risks.blocks, steps.blocks


def test_each_thing_to_do_has_the_command_that_fits_it():
    risks, steps = actions(REPORT)
    assert [action.command for action in (*risks, *steps)] == [
        "recommend explain train -n ml0",
        RECLAIM,
        "recommend apply --report report.json ml0/Deployment/web",
        "recommend patch --report report.json -f MANIFEST",
        "recommend plan --report report.json",
        "recommend apply --report report.json ml0/Deployment/llm --accept lower-reservation",
    ]


def test_all_that_one_plan_serves_share_a_step_and_leave_room_for_others():
    small = [entry(f"small-{number}", SLICE, pods=7, availability="repartition") for number in range(6)]
    report = REPORT.model_copy(update={"recommendations": (*small, REPORT.recommendations[2])})
    _, (stop, plan) = actions(report)
    assert plan.text.endswith("The same command serves 5 more (3,000 GPU-hours).")
    assert stop.command == RECLAIM


@pytest.mark.parametrize(("offered", "command"), [(CARD, "plan"), (SLICE, "apply")])
def test_an_alternative_needs_a_plan_while_no_node_offers_its_slice(offered, command):
    lower = Alternative(type="lower-reservation", message="", gpu=SLICE.gpu, gpu_hours_saved=50)
    nodes = (Node(name="a", gpus={offered.gpu.resource: 1}),)
    report = REPORT.model_copy(
        update={"recommendations": (entry("llm", alternatives=[lower]),), "nodes": nodes}
    )
    _, (step,) = actions(report)
    assert step.command.startswith(f"recommend {command} ") and step.command.endswith("lower-reservation")


def test_the_summary_is_the_block_that_the_table_and_the_markdown_open_with():
    summary = render(REPORT, "summary")
    assert (
        "Cards in use at the peak: 13, and 5 after a plan (8 freed)." in summary and "PEAK USE" not in summary
    )
    assert render(REPORT, "table").startswith(summary)
    markdown = render(REPORT, "markdown")
    assert markdown.index("Cards in use") < markdown.index("## Do this first") < markdown.index("## Advice")


def test_a_name_stays_one_argument():
    report = REPORT.model_copy(update={"recommendations": (entry("a b; `c`", SLICE),)})
    _, (step,) = actions(report)
    assert shlex.split(step.command)[-1] == "ml0/Deployment/a b; `c`"


def only_step(subject):
    _, (step,) = actions(REPORT.model_copy(update={"recommendations": (subject,)}))
    return step


def test_advice_that_apply_would_refuse_is_to_be_read_first():
    step = only_step(entry("web", SLICE).model_copy(update={"confidence": "low"}))
    assert "low confidence" in step.text and step.command == "recommend explain web -n ml0"


def test_a_workload_whose_owner_was_warned_is_left_to_reclaim():
    step = only_step(REPORT.recommendations[2].model_copy(update={"stop_at": END + timedelta(hours=12)}))
    assert "2026-12-01 12:00 UTC" in step.text and step.command == RECLAIM


def test_what_reclaim_would_refuse_has_its_own_stop_command():
    guarded = REPORT.recommendations[2].model_copy(update={"protected_from": {"stop": "gitops"}})
    assert only_step(guarded).command == "kubectl scale lab"


def test_a_shared_step_is_ranked_by_all_that_it_serves():
    small = [entry(f"small-{number}", SLICE, availability="repartition") for number in range(3)]
    _, steps = actions(REPORT.model_copy(update={"recommendations": (entry("web", SLICE, pods=2), *small)}))
    assert [step.command.split()[1] for step in steps] == ["plan", "apply"]


def test_html_has_the_terminals_steps_in_the_terminals_order():
    table = render(REPORT, "html").partition('class="steps"')[2].partition("</table>")[0]
    commands = [html.unescape(found) for found in re.findall('colspan="3"><code>(.*?)</code>', table)]
    assert commands == [step.command for step in actions(REPORT)[1]]


@pytest.mark.parametrize("output", ["summary", "html"])
def test_a_stop_whose_time_has_passed_is_overdue(output):
    late = REPORT.recommendations[2].model_copy(update={"stop_at": END - timedelta(hours=1)})
    report = REPORT.model_copy(update={"recommendations": (late,), "generated_at": END})
    text = " ".join(render(report, output).split())
    assert "stop overdue since 2026-11-30 23:00 UTC" in text and "stops after" not in text


@pytest.mark.parametrize(("ended", "offered"), [(END, True), (END - timedelta(hours=9), False)])
def test_no_size_to_paste_is_offered_for_what_has_ended(ended, offered):
    subject = entry("web", SLICE, end=ended, target=None)
    report = REPORT.model_copy(update={"recommendations": (subject,)})
    texts = render(report, "markdown"), explain_all(report, [subject])
    assert ["To paste" in text for text in texts] == [offered] * 2
