"""What each page says."""

import html
import json
import re
from collections import Counter
from datetime import timedelta

import pytest

from collectors.documents import read_document
from dashboards.page_context import workload_url
from models.devices.catalog import load_catalog
from models.findings import Finding
from models.followup.status import Status, status_of
from models.kube.placement import Placement
from models.plan import Plan
from models.planning.fitting import Spare
from models.planning.planner import make_plan
from models.report import Period, Report
from models.reporting.merging import restrict
from models.wording import moment
from recommender.formats import status_words, words
from recommender.formats.entry_rows import LABELS
from recommender.formats.render import render
from recommender.store.documents import DocumentStore
from tests.dashboards.clients import PAGES, InProcess

SIZE = {"cpu_request_cores": 1}
LEAST = {"namespace": "ml0", "kind": "Job", "name": "bare", "container": "c", "confidence": "low"}
LEAST |= {"current": SIZE, "cost": SIZE, "performance": SIZE}


@pytest.fixture(scope="module")
def demo(demo_store):
    return InProcess(store=demo_store)


def names(page):
    return re.findall(r'<div class="who">\s*<a [^>]*>([^<]*)</a>', page.html)


def steps_on(page):
    """Counts each step's whole text, with the resource and the model that it is listed under."""
    steps = Counter()
    for resource, body in re.findall("<h3>Steps for (.*?)</h3>(.*?)</div>", page.html, re.DOTALL):
        for whose, items in re.findall(r'(?:<p class="dim">(\w+):</p>\s*)?<ul>(.*?)</ul>', body, re.DOTALL):
            model = None if whose in ("", "Both") else whose.lower()
            for item in re.findall("<li>(.*?)</li>", items):
                steps[resource, model, html.unescape(re.sub("</?code>", "", item))] += 1
    return steps


@pytest.mark.parametrize("model", ["performance", "cost"])
def test_the_overview_gives_the_reports_own_totals(demo, demo_report, model):
    spend, savings = demo_report.totals.spend, demo_report.totals.savings[model]
    text = demo.visit(f"?model={model}").text
    assert f"Held {words.hours(spend.gpu_hours_held)} GPU-hours" in text
    assert f"Used {words.hours(spend.gpu_hours_used)} GPU-hours" in text
    money = words.money(savings.money + spend.money_idle, demo_report.prices)
    assert f"Recoverable {words.hours(savings.gpu_hours + spend.gpu_hours_idle)} GPU-hours {money}" in text


def test_the_overview_has_the_trend_and_what_was_really_saved(demo, demo_report):
    page = demo.visit()
    assert "vega_lite_chart" in page.kinds
    assert "in 6 reports" in page.charts[0]["title"]["subtitle"]
    assert status_words.ledger_line(status_of(demo_report)) in page.text
    assert "At risk: ml0/ocr (Regressed)," in page.text


def test_the_changes_page_gives_the_verdicts_the_saving_and_what_to_restore(demo, demo_report):
    page, status = demo.visit("changes"), status_of(demo_report)
    assert names(page) == ["ocr", "label-ui", "keyword-spotter"]
    assert re.findall('class="pill [a-z]*">([^<]*)', page.html) == ["regressed", "too-early", "ok"]
    assert "Saved so far 411 GPU-hours" in page.text and "they saved 432 GPU-hours" in page.text
    assert page.to_copy == [status.changes[0].restore_command]


def test_a_regressed_workloads_page_has_the_change_and_the_patch_that_restores_it(demo):
    page = demo.visit("workload?name=ocr")
    assert ("2g.10gb → 1g.5gb" in page.text, "nvidia.com/mig-2g.10gb: 1" in page.to_copy[0]) == (True, True)


@pytest.mark.parametrize("address", PAGES)
def test_every_page_says_that_the_demo_is_synthetic_and_how_old_it_is(demo, address):
    text = demo.visit(address).text
    assert ("Synthetic data." in text, "Report made" in text, "stale" in text) == (True, True, False)


def test_every_sort_of_entry_has_a_page_at_its_own_address(demo, demo_report):
    sorts = {
        (each.kind, each.role, *(f.code for f in each.findings[:1])): each
        for each in demo_report.recommendations
    }
    for entry in sorts.values():
        page = demo.visit(workload_url(entry, "cost").removeprefix("./"))
        assert page.title == f"{entry.name} in {entry.namespace} · GPU right-sizer"
        assert steps_on(page) == Counter(
            (LABELS[step.resource], step.model, step.text.replace("`", "")) for step in entry.steps
        )
        assert all(finding.code in page.text for finding in entry.findings)
        assert any("metadata:" in text for text in page.to_copy) == (entry.cost != entry.current)


def test_a_workloads_page_has_four_charts_the_terms_the_back_test_and_a_patch(demo):
    for view in ("", "&view=daily"):
        page = demo.visit(f"workload?name=embedder{view}")
        assert page.kinds.count("vega_lite_chart") == 4
    for expected in ("Short 1 day", "Long 15 days", "Kruize cost", "nvidia.com/mig-1g.5gb: 1"):
        assert expected in page.text


def test_a_gpu_without_telemetry_is_not_drawn_as_unused(demo):
    page = demo.visit("workload?name=detector")
    assert (page.kinds.count("vega_lite_chart"), page.text.count("Not measured.")) == (2, 2)


def test_an_address_that_names_several_entries_or_none_says_so(demo):
    assert names(demo.visit("workload?name=torch-dist")) == ["torch-dist"] * 2
    assert "No such workload" in demo.visit("workload?name=nobody").text
    assert "No such workload" in demo.visit("workload").text
    assert "No such workload" in demo.visit("workload?namespace=speech&name=embedder").text


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("search=TORCH+worker", ["torch-dist"]),
        ("advice=Stop&sort=Name", ["data-explore", "workbench"]),
        ("finding=oom-killed", ["feature-builder"]),
        ("namespace=speech&gpu=L4&sort=Least+GPU+use", ["latency-reference", "text-to-speech"]),
        ("search=.*", []),
        ("namespace=nope", []),
        ("finding=regresed", []),
        ("advice=No+advice&namespace=data-science&sort=Name", ["finetune-queued", "smoke-test"]),
        ("owner=noor@example.com&sort=Name", ["detector", "label-ui"]),
    ],
)
def test_the_address_searches_filters_and_sorts(demo, query, expected):
    assert names(demo.visit(f"workloads?{query}")) == expected


def test_the_pages_of_the_list_hold_every_entry_once(demo, demo_report):
    listed = [name for number in (1, 2) for name in names(demo.visit(f"workloads?page={number}"))]
    assert sorted(listed) == sorted(entry.name for entry in demo_report.recommendations)


@pytest.mark.parametrize(
    "query", ["page=-1", "page=%C2%B2", "page=" + "9" * 5000, "sort=x&model=x", "path=x"]
)
def test_nonsense_in_the_address_is_ignored(demo, query):
    assert names(demo.visit(f"workloads?{query}"))


def test_idle_gpus_come_with_their_hours_and_the_command_that_stops_them(demo, demo_report):
    page = demo.visit("idle")
    assert names(page)[:2] == ["data-explore", "workbench"]  # a coming stop first
    assert ("290" in page.text, "Owner: tomas@example.com" in page.text) == (True, True)
    entries = [entry for entry in demo_report.recommendations if entry.stop_command]
    assert sorted(page.to_copy[1::2]) == sorted(entry.stop_command for entry in entries)
    assert all("gpu-rightsizer/ignore-until=" in command for command in page.to_copy[::2])
    labels = re.findall(r'<b>([^<]*)</b> <small>[^<]*</small></p>\s*<div class="copy"', page.html)
    assert labels == ["Keep it", "Stop it now"] * 2
    assert page.text.count("kubeflow-resource-stopped") == 2
    assert "detector" in page.text.partition("Not judged")[2]


def test_a_coming_stop_is_on_the_overview_the_idle_page_and_its_own(demo, demo_report):
    when = f"after {moment(demo_report.window.end + timedelta(hours=9))} UTC"
    assert f"Idle and warned: ml0/data-explore (stops {when})" in demo.visit().text
    for address in ("idle", "workload?name=data-explore"):
        assert f"Warned: stops {when}" in demo.visit(address).text


def test_the_changes_page_has_every_figure_that_status_gives_for_the_same_store(demo, demo_store, recommend):
    status, text = (
        Status(**recommend("status", "--store", demo_store, "-o", "json").json),
        demo.visit("changes").text,
    )
    ledger = status.ledger
    assert f"Cards freed {ledger.cards_freed} now Whole physical cards. In use: {status.cards_in_use}" in text
    lines = [
        status_words.scope(status)[-1],
        *status_words.in_the_window(status),
        *map(status_words.why, status.changes),
    ]
    lines += map(" ".join, status_words.ledger_table(status).rows)
    assert ledger.groups and [line for line in lines if line not in text] == []


def test_the_capacity_page_draws_held_used_and_waiting_and_gives_each_reason(demo, demo_report):
    page = demo.visit("capacity")
    assert re.findall('class="pill warn">([^<]*)', page.html) == ["cpu-or-memory", "fragmented", "quota"]
    latest = {row["what"]: row["gpus"] for row in page.charts[0]["layer"][0]["data"]["values"]}
    assert latest["Waiting"] == sum(wait.count for wait in demo_report.waiting) == 7
    assert 0 < latest["Used"] < latest["Held"] <= demo_report.cards_in_use


def test_the_overview_counts_cards_as_the_terminal_does(demo, demo_report):
    held, freed = re.search(
        r"Cards in use: (\d+) of \d+\. This program can free (\d+)", render(demo_report, "summary")
    ).groups()
    assert f"Cards that can be freed {freed} of {held} in use" in demo.visit().text


def test_an_alternative_has_its_hours_and_its_own_patch(demo):
    page = demo.visit("workload?name=llm-chat")
    assert "With --accept lower-reservation it frees 206 GPU-hours." in page.text
    assert ["gpu-memory-utilization" in patch for patch in page.to_copy] == [False, True]


def test_a_workload_without_advice_says_so_and_why(demo):
    text = demo.visit("workload?name=finetune-queued").text
    assert "No advice for GPU, CPU, memory. Has" in text
    assert [word for word in ("Keep ", "nothing to change", "No change") if word in text] == []


def test_a_workloads_page_gives_one_account(demo):
    embedder, reranker = (demo.visit(f"workload?name={name}").text for name in ("embedder", "reranker"))
    assert ("1 free" in embedder, "No node offers" in embedder) == (True, False)
    assert ("3 pods now" in embedder, "1,080 hours over 6 pods, 3 of them now" in embedder) == (True, True)
    assert "Confidence is low: its highest memory peak is well above" in reranker
    assert ("memory: 6400Mi" in reranker, "6.25Gi" in reranker) == (True, False)


def test_a_role_links_to_the_others_of_its_workload(demo):
    page = demo.visit("workload?name=torch-dist&role=Master")
    assert re.search('Also in this PyTorchJob: <a href="[^"]*role=Worker[^"]*">Worker pytorch', page.html)


def test_a_chart_carries_its_title_legend_and_unit_to_a_full_screen(demo):
    cpu = demo.visit("workload?name=embedder").charts[2]
    sizes = cpu["layer"][0]["encoding"]
    assert (cpu["title"]["text"], "cores" in sizes["y"]["axis"]["labelExpr"]) == ("CPU", True)
    assert (sizes["color"]["scale"]["domain"][0], bool(sizes["color"]["legend"])) == ("current 4", True)


def test_a_plans_counts_agree_without_real_nodes_and_with_spares(demo_store, tmp_path):
    stored, path = DocumentStore(demo_store).saved(Report)[-1].path, tmp_path / "plan.json"
    report = restrict(read_document(stored, Report), {"speech"})  # as "No plan yet" says to read it
    plan = make_plan(report, "cost", load_catalog(), spares=[Spare(profile="whole", count=9, gpu_model="L4")])
    path.write_text(plan.model_dump_json())
    added = plan.gpus_after - plan.gpus_before
    dashboard = InProcess(report=stored, plan=path)
    page = dashboard.visit("plan")
    assert (added > 0, f"Added {added} whole" in page.text) == (True, True)
    marked = page.html.count(">repartition</span>")
    assert (marked > 0, f"{words.counted(marked, 'example node')} to repartition" in page.text) == (
        True,
        True,
    )


def test_the_plan_draws_every_card_before_and_after(demo, demo_store):
    plan, page = DocumentStore(demo_store).latest(Plan), demo.visit("plan")
    assert len(re.findall('<div class="card[ "]', page.html)) == 2 * sum(
        len(node.gpus) for node in plan.nodes
    )
    assert f"Freed {plan.gain.by_engine} whole cards" in page.text
    assert f"In use now {plan.gpus_before} cards" in page.text
    assert 0 < page.html.count(' spare" style') < page.html.count('<span class="g')


def test_health_puts_failures_first_with_their_fix(demo):
    text = demo.visit("health").text
    assert (
        text.index("failed GPU telemetry team-vision") < text.index("Fix:") < text.index("ok GPU telemetry")
    )


def test_a_report_file_is_followed_through_every_state(demo_report, tmp_path):
    path = tmp_path / "report.json"
    path.write_text(demo_report.model_dump_json(), encoding="utf-16")
    dashboard = InProcess(report=path, stale_after_seconds=2 * 86400)

    def shows(address, text):
        page = dashboard.visit(address)
        assert text in page.text
        return page

    bare = shows("workload?name=embedder", "as the report holds it")
    assert ("vega_lite_chart" in bare.kinds, "peak" in bare.text) == (False, True)
    assert "1g.5gb" in shows("plan", "No plan yet").text
    shows("health", "No checks are stored")

    path.write_text("")  # as in the middle of `> report.json`
    assert "embedder" in shows("workloads", "is not JSON").text

    old = Period(start=demo_report.window.start, end=demo_report.window.end - timedelta(days=3))
    path.write_text(demo_report.model_copy(update={"window": old}).model_dump_json())
    text = shows("", "This report is stale. Its data ends 3 days ago").text
    assert ("is not JSON" in text, "Report made" in text) == (False, False)

    path.write_text(json.dumps({"schema_version": 1, "recommendations": [LEAST]}))
    for address in (*PAGES, "workload?name=bare"):
        assert "could not be drawn" not in shows(address, "Report of unknown age").text

    path.write_text(json.dumps({"schema_version": 1, "recommendations": []}))
    shows("", "No workloads to show")


def test_a_store_is_followed_from_missing_to_filled_to_damaged(demo_report, tmp_path):
    store, now = tmp_path / "store", demo_report.generated_at
    dashboard = InProcess(store=store)
    assert "No report yet" in dashboard.visit().text
    assert not store.exists()
    DocumentStore(store).save(demo_report, now)
    assert "once a store holds two reports" in dashboard.visit().text
    DocumentStore(store).save(demo_report, now + timedelta(hours=1)).path.write_bytes(b"torn")
    assert re.search("is damaged.*transcribe", dashboard.visit().text)
    failure = Finding(code="namespace-failed", message="It got 403.", namespace="locked")
    partial = demo_report.model_copy(update={"findings": (failure,)})
    DocumentStore(store).save(partial, now + timedelta(hours=2))
    assert re.search("not be read: locked.*none of it counts as freed", dashboard.visit().text)


def showing(report, entries, folder):
    path = folder / "report.json"
    path.write_text(report.model_copy(update={"recommendations": tuple(entries)}).model_dump_json())
    return InProcess(report=path)


def named(report, name):
    return next(entry for entry in report.recommendations if entry.name == name)


@pytest.mark.parametrize("view", ["", "&view=daily"])
def test_a_charts_caption_is_the_peak_that_it_draws_and_the_change_is_marked(demo, demo_report, view):
    chart, (change,) = demo.visit(f"workload?name=ocr{view}").charts[0], named(demo_report, "ocr").changes
    rows = [row for layer in chart["layer"] for row in layer["data"]["values"]]
    peak = max(row.get("peak") or 0 for row in rows)
    assert peak > 100 and chart["title"]["subtitle"] == f"peak {peak:.0f}% of the 1g.5gb held now"
    marks = {row["time"] for row in rows if row.get("tip", "").endswith("2g.10gb → 1g.5gb")}
    assert marks == {change.at.timestamp() * 1000}


@pytest.mark.parametrize(("address", "figure"), [("", "Recoverable"), ("changes", "Saved so far")])
def test_twelve_regressions_make_one_banner_and_leave_the_totals_on_top(
    demo_report, tmp_path, address, figure
):
    harmed = (named(demo_report, "ocr").model_copy(update={"namespace": f"team-{n}"}) for n in range(12))
    above = showing(demo_report, harmed, tmp_path).visit(address).html.partition(figure)[0]
    assert (above.count('class="banner"'), above.count('class="note') <= 2) == (1, True)
    assert "kubectl" not in above


def test_a_stop_whose_time_has_passed_is_overdue_on_every_page(demo_report, tmp_path):
    late = named(demo_report, "workbench").model_copy(update={"stop_at": demo_report.window.start})
    dashboard = showing(demo_report, [late], tmp_path)
    for address in ("", "idle", "workload?name=workbench"):
        text = dashboard.visit(address).text
        assert ("stop overdue since" in text, "stops after" in text) == (True, False), address


def test_an_ended_workload_has_no_patch(demo_report, tmp_path):
    entry, end = named(demo_report, "embedder"), demo_report.window.end - timedelta(days=1)
    gone = {
        "target": None,
        "placement": Placement(replicas=0),
        "runs": (entry.runs[0].model_copy(update={"end": end}),),
    }
    page = showing(demo_report, [entry.model_copy(update=gone)], tmp_path).visit("workload?name=embedder")
    assert ("Ended" in page.text, "Patch" in page.text, page.to_copy) == (True, False, [])


@pytest.mark.parametrize("model", ["cost", "performance"])
def test_the_terms_are_those_of_the_chosen_model(demo, demo_report, model):
    size = named(demo_report, "embedder").terms["short"]
    cells = (spell(getattr(size, model)) for spell in (words.cpu_of, words.memory_of))
    assert (
        f"Short 1 day 1g.5gb {' '.join(cells)} Medium"
        in demo.visit(f"workload?name=embedder&model={model}").text
    )
