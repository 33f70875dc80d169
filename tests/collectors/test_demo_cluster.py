"""The synthetic cluster, through the real sizing, pricing and planning."""

from datetime import UTC, datetime, timedelta

import pytest

from models.devices.catalog import load_catalog
from models.followup.status import status_of
from models.planning.planner import make_plan
from recommender import pipeline
from recommender.settings import Settings

NOW = datetime(2026, 12, 1, 9, 7, tzinfo=UTC)


def demo(now=NOW, **settings):
    return pipeline.run(Settings(demo=True, **settings), now)


@pytest.fixture(scope="module")
def report():
    return demo()


def named(report, name):
    return [entry for entry in report.recommendations if entry.name == name]


def advice(report):
    return {entry.key: (entry.cost, entry.performance, entry.spend) for entry in report.recommendations}


def test_it_is_labelled_synthetic(report):
    assert (report.source, report.findings[0].code) == ("demo", "synthetic-data")


def test_neither_the_clock_nor_the_scope_changes_the_advice(report):
    assert advice(demo(NOW + timedelta(days=40, minutes=200))) == advice(report)
    assert advice(demo(namespaces="ml0")).items() < advice(report).items()


@pytest.mark.parametrize("window", ["10m", "1d", "90d"])
def test_any_window_has_every_workload(report, window):
    assert advice(demo(window=window)).keys() == advice(report).keys()


def test_it_shows_every_finding_code_of_the_interface(report):
    assert {finding.code for entry in report.recommendations for finding in entry.findings} >= {
        *("too-little-data", "snapshot-only", "partial-data", "bad-samples", "gpu-metrics-missing"),
        *("signals-disagree", "gpu-idle", "gpu-memory-preallocated", "gpu-shared", "distributed"),
        *("unknown-gpu", "crash-looping", "oom-killed", "cpu-starved", "autoscaled", "not-schedulable"),
    }


def test_distributed_training_keeps_its_cards_gains_requests_and_has_a_lagging_rank(report):
    master, worker = named(report, "torch-dist")
    for entry in (master, worker):
        assert (entry.cost.gpu, entry.current.cpu_request_cores) == (entry.current.gpu, None)
        assert entry.cost.cpu_request_cores and entry.cost.memory_request_bytes
    assert any("torch-dist-worker-1" in finding.message for finding in worker.findings)


def test_one_off_jobs_pool_into_one_entry(report):
    (entry,) = named(report, "ml-train-resnet")
    assert (entry.observed.runs, entry.cost.gpu.profile) == (45, "2g.10gb")


def test_queued_time_is_not_idle_time_and_an_unused_notebook_is(report):
    (queued,), (notebook, proxy) = named(report, "finetune-queued"), named(report, "workbench")
    assert (queued.has("gpu-idle"), queued.spend.gpu_hours_held) == (False, None)
    assert (notebook.observed.gpu_idle_hours, proxy.container) == (290, "oauth-proxy")
    assert {entry.role for entry in named(report, "ray-tune")} == {"head", "gpu-workers"}


def test_a_crash_loop_is_not_low_usage(report):
    trial, barrier = named(report, "nni-trial")
    assert (trial.has("crash-looping"), trial.cost, barrier.init) == (True, trial.current, True)


def test_a_tenant_without_gpu_metrics_still_gets_cpu_advice(report):
    (entry,) = named(report, "detector")
    assert (entry.has("gpu-metrics-missing"), entry.cost.gpu) == (True, entry.current.gpu)
    assert entry.cost.cpu_request_cores < entry.current.cpu_request_cores


def test_its_plan_frees_cards_and_everything_fits(report):
    plan = make_plan(report, "performance", load_catalog())
    assert plan.gpus_after - plan.gain.for_waiting <= plan.gpus_before - 5
    assert "does-not-fit" not in {finding.code for finding in plan.findings}


def test_a_crash_looping_pod_is_billed_for_all_the_time_that_it_held_its_card(report):
    (trial,) = (entry for entry in named(report, "nni-trial") if entry.current.gpu)
    assert (trial.observed.running_hours, trial.spend.gpu_hours_held) == (2.4, 48)


def test_it_has_a_change_with_each_verdict_owners_and_a_coming_stop(report):
    status = status_of(report)
    verdicts = {change.name: change.verdict for change in status.changes}
    assert verdicts == {"ocr": "regressed", "keyword-spotter": "ok", "label-ui": "too-early"}
    # Two cards became two slices in seven for 10 days, and two slices became one for 6.
    assert status.saving.gpu_hours == pytest.approx(24 * (10 * 2 * 6 / 7 + 6 / 7))
    (notebook,) = named(report, "data-explore")
    assert (notebook.owner, notebook.stop_at) == ("amara@example.com", report.window.end + timedelta(hours=9))
