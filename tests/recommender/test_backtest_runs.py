"""Batch work in a usage file: each pod is a run, sized on the runs that had finished before it began."""

import json

import pytest

from models.backtest.results import Backtest

T0 = 1_780_000_000


@pytest.fixture
def usage(tmp_path):
    def write(*runs, kind="Job"):
        """Each run is its start and length in minutes, and its MiB."""
        rows = (
            f"{T0 + 60 * minute},align,{kind},run-{index},{mib}\n"
            for index, (start, length, mib) in enumerate(runs)
            for minute in range(start, start + length)
        )
        path = tmp_path / "usage.csv"
        path.write_text("timestamp,workload,kind,pod,memory_mib\n" + "".join(rows))
        return path

    return write


TEN = [(20 * index, 10, 1024) for index in range(10)]


def test_a_run_is_sized_only_on_runs_that_had_finished(recommend, usage):
    # The second large run begins while the first still runs; the third learns from them.
    path = usage(*TEN, (200, 30, 4096), (210, 30, 4096), (300, 30, 4096), (400, 30, 1024))
    result = Backtest.model_validate(recommend("backtest", "--from", path, "-o", "json").json)
    score = result.run_totals["performance"]
    assert (result.run_by_run[0].runs, score.runs, score.killed) == (14, 4, 2)
    assert score.gib_hours == pytest.approx((2 * (1.5 + 4) + 2 * 5.25) / 2)
    assert "2 (50.00%)" in recommend("backtest", "--from", path).stdout


def test_a_service_is_not_scored_by_runs(recommend, usage):
    path = usage(*TEN, *((200 + 20 * index, 10, 1024) for index in range(10)), kind="")
    assert recommend("backtest", "--from", path, "-o", "json").json["run_by_run"] == []


def test_the_kind_column_makes_a_pool_that_patches_the_next_job(recommend, usage, tmp_path):
    report = recommend("--from", usage(*TEN, kind="job"), "-o", "json").json
    [entry] = report["recommendations"]
    assert (entry["kind"], entry["lifecycle"], entry["observed"]["runs"]) == ("Job", "batch", 10)
    template = {"spec": {"containers": [{"name": "bwa", "image": "bwa"}]}}
    metadata = {"generateName": "align-", "namespace": "lab"}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": template}}
    (tmp_path / "report.json").write_text(json.dumps(report))
    (tmp_path / "job.json").write_text(json.dumps(job))
    result = recommend("patch", "--report", tmp_path / "report.json", "-f", tmp_path / "job.json")
    assert "1536Mi" in result.stdout and "never seen" in " ".join(result.stderr.split())
