"""The default models against the peers, on the Bitbrains and Alibaba traces credited in docs/evidence.md."""

import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from models.backtest.splitting import Split
from recommender.cli.backtest import run_backtest
from recommender.formats.backtest import render_backtest
from recommender.settings import Settings


def run(path):
    return run_backtest(Settings(files=[path]), Split(), datetime.now(UTC))


@pytest.fixture(scope="module")
def machines(shared_data):
    return run(shared_data / "bitbrains-cpu-memory.csv.gz")


@pytest.fixture(scope="module")
def pods(shared_data):
    return run(shared_data / "alibaba-genai-gpu.csv.gz")


@pytest.mark.parametrize(
    ("rule", "cores", "unmet", "gib", "overruns"),
    [
        ("kruize-cost", 61.7, 0.714, 765, 15),
        ("kruize-performance", 182.5, 0.0126, 765, 15),
        ("krr", 145.9, 0.0402, 734, 18),
        ("vpa", 153.6, 0.0734, 561, 48),
    ],
)
def test_the_peers_score_as_in_a_separate_restatement(machines, rule, cores, unmet, gib, overruns):
    cpu, memory = machines.totals[rule].cpu, machines.totals[rule].memory
    assert (cpu.workloads, memory.workloads, memory.overruns) == (163, 163, overruns)
    assert (cpu.cores, cpu.unmet_share, memory.gib) == pytest.approx((cores, unmet, gib), rel=0.004)


@pytest.mark.parametrize(
    ("rule", "score"), [("kruize-cost", (35.0, 11, 9)), ("kruize-performance", (46.8, 0, 5))]
)
def test_kruize_on_the_gpu_trace(pods, rule, score):
    gpu = pods.totals[rule].gpu
    assert gpu.workloads == 61
    assert (round(gpu.cards, 1), gpu.below_seen_peak, gpu.overruns) == score


def test_performance_needs_less_cpu_than_kruize_and_meets_as_much_demand(machines):
    ours, kruize = (machines.totals[rule].cpu for rule in ("performance", "kruize-performance"))
    assert ours.cores <= 0.93 * kruize.cores
    assert ours.unmet_share <= kruize.unmet_share


def test_cost_needs_no_more_cpu_than_krr_and_meets_as_much_demand_as_the_vpa(machines):
    ours, krr, vpa = (machines.totals[rule].cpu for rule in ("cost", "krr", "vpa"))
    assert ours.cores <= krr.cores
    assert ours.unmet_share <= vpa.unmet_share


def test_cost_needs_no_more_memory_than_krr_and_is_overrun_less(machines):
    ours, krr = (machines.totals[rule].memory for rule in ("cost", "krr"))
    assert ours.gib <= krr.gib
    assert ours.overruns <= 0.85 * krr.overruns


def test_performance_never_has_less_memory_than_cost(machines):
    for trial in machines.workloads:
        assert trial.sizes["performance"].memory_limit_bytes >= trial.sizes["cost"].memory_limit_bytes


@pytest.mark.parametrize(("model", "cards", "overruns"), [("cost", 1.03, 1), ("performance", 1.12, 0.5)])
def test_slices_are_safer_than_kruizes_for_about_as_many_cards(pods, model, cards, overruns):
    ours, kruize = pods.totals[model].gpu, pods.totals["kruize-performance"].gpu
    assert ours.below_seen_peak == 0
    assert ours.cards <= cards * kruize.cards
    # With an interpolated percentile Kruize has 4 overruns and not 5. The stricter count holds.
    assert ours.overruns <= overruns * min(kruize.overruns, 4)


def test_high_confidence_is_overrun_less_often_than_low(machines):
    levels = {level.confidence: level for level in machines.by_confidence}
    high, low = levels["high"], levels["low"]
    for model in ("cost", "performance"):
        assert high.overruns[model] / high.workloads < low.overruns[model] / low.workloads


def test_the_docs_give_the_figures_that_the_command_prints(machines, pods):
    page = (Path(__file__).parents[2] / "docs" / "evidence.md").read_text().replace("**", "").replace("`", "")
    rows = [line for each in (machines, pods) for line in render_backtest(each, "markdown").splitlines()]
    figures = [row for row in rows if re.fullmatch(r"\| [A-Za-z ]+( \| [0-9][0-9.%() ]*)+ \|", row)]
    assert len(figures) >= 13
    # The GPU trace has one level of confidence, which the page gives in words.
    assert [row for row in figures[:-1] if row not in page] == []


def test_the_manual_has_what_slices_and_fractions_free_on_the_gpu_trace(pods):
    manual = (Path(__file__).parents[2] / "docs" / "evidence.md").read_text("utf-8")
    assert len(pods.packing) == 4
    for score in pods.packing:
        plan = f"{score.model.title()}, {score.division.replace('mig', 'MIG')}"
        assert f"| {plan} | {score.cards_freed} | {score.moved} | {score.overruns} (" in manual


def test_by_default_fractions_are_overrun_no_more_often_than_slices(pods):
    slices, fractions = (score for score in pods.packing if score.model == "performance")
    assert fractions.cards_freed >= slices.cards_freed > 0
    assert fractions.overruns / fractions.moved <= slices.overruns / slices.moved
