"""Wherever a service is advised a smaller GPU, it is told how much longer its requests take."""

import csv
import io
import re

import pytest
import yaml

from dashboards.page_context import workload_url
from models.devices.catalog import load_catalog
from models.planning.planner import make_plan
from models.report import Outcome, Slowdown
from recommender.cli.main import main
from recommender.formats.explanation import explain_all
from recommender.formats.plan_text import render_plan
from recommender.formats.render import render
from recommender.notifying.messages import messages_of
from tests.dashboards.clients import InProcess
from tests.scenarios import manifests

ON_A_SEVENTH, ON_A_HALF = "requests take up to 8x as long", "requests take up to 2.2x as long"


def flat(text):
    return re.sub(r"\s+", " ", text.replace("\\", "")).lower()


@pytest.fixture
def embedder(demo_report):
    return next(entry for entry in demo_report.recommendations if entry.name == "embedder")


@pytest.fixture
def alone(demo_report, embedder):
    return demo_report.model_copy(update={"recommendations": (embedder,)})


@pytest.mark.parametrize(("output", "places"), [("summary", 1), ("table", 2), ("markdown", 3), ("html", 2)])
def test_each_format_says_it_beside_each_mention_of_the_slice(alone, output, places):
    assert flat(render(alone, output)).count(ON_A_SEVENTH) >= places


def test_csv_has_it_for_a_service_and_not_for_a_job(demo_report):
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(render(demo_report, "csv")))}
    assert rows["embedder"]["performance_request_slowdown"] == "8"
    assert rows["ml-train-resnet"]["cost_request_slowdown"] == ""


def test_explain_and_the_owners_message_say_it(alone, embedder):
    ((notice,),) = (message.notices for message in messages_of(alone, (), ()))
    assert ON_A_SEVENTH in " ".join(notice.lines)
    assert flat(explain_all(alone, [embedder])).count(ON_A_SEVENTH) == 3  # each model, and the block to paste


def test_a_plan_says_it_for_a_new_size_and_for_an_accepted_alternative(demo_report):
    plan = make_plan(demo_report, "performance", load_catalog(), accept=["lower-reservation"])
    shown = flat(render_plan(plan, load_catalog()))
    assert ON_A_SEVENTH in shown and ON_A_HALF in shown


def test_the_plan_command_says_it_with_no_alternative_accepted(demo_report, tmp_path, capsys):
    (tmp_path / "report.json").write_text(render(demo_report, "json"))
    assert main(["plan", "--report", str(tmp_path / "report.json")]) == 0
    assert ON_A_SEVENTH in flat(capsys.readouterr().out)


def test_patch_says_it(alone, embedder, tmp_path, capsys):
    (tmp_path / "report.json").write_text(render(alone, "json"))
    manifest = manifests.deployment("ml0", "embedder", limits={"nvidia.com/gpu": 1})
    manifest["spec"]["template"]["spec"]["containers"][0]["name"] = embedder.container
    (tmp_path / "app.yaml").write_text(yaml.safe_dump(manifest))
    assert main(["patch", "--report", str(tmp_path / "report.json"), "-f", str(tmp_path / "app.yaml")]) == 0
    assert ON_A_SEVENTH in flat(capsys.readouterr().err)


def test_the_dashboard_says_it(demo_store, embedder):
    dashboard = InProcess(store=demo_store)
    for address in ("", "workloads", "plan", workload_url(embedder, "performance")):
        assert ON_A_SEVENTH in flat(dashboard.visit(address).text), address


def test_it_stands_right_beside_the_confidence(demo_store, alone, embedder):
    assert (
        f"high confidence {ON_A_SEVENTH}" in InProcess(store=demo_store).visit("workload?name=embedder").text
    )
    assert ON_A_SEVENTH in flat(explain_all(alone, [embedder]).partition("Measured")[0])


def test_an_alternative_has_it_in_the_owners_message_and_on_its_page(demo_store, demo_report):
    chat = next(entry for entry in demo_report.recommendations if entry.name == "llm-chat")
    (message,) = messages_of(demo_report.model_copy(update={"recommendations": (chat,)}), (), ())
    assert ON_A_HALF in " ".join(message.notices[0].lines)
    assert ON_A_HALF in InProcess(store=demo_store).visit("workload?name=llm-chat").text.partition("Patch")[0]


@pytest.mark.parametrize("lifecycle", ["batch", "interactive"])
def test_a_job_and_a_notebook_are_told_how_much_longer_their_work_takes(alone, embedder, lifecycle):
    outcome = Outcome(gpu_hours_saved=9, slowdown=Slowdown(low=1, expected=1.02, high=1.08))
    entry = embedder.model_copy(update={"lifecycle": lifecycle, "outcomes": {"performance": outcome}})
    report = alone.model_copy(update={"recommendations": (entry,)})
    (message,) = messages_of(report, (), ())
    for text in (render(report, "summary"), render(report, "html"), " ".join(message.notices[0].lines)):
        assert "work takes up to 1.08x as long" in flat(text)
