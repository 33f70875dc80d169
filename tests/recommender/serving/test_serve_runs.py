"""Runs and their metrics, with small programs in the report command's place."""

import sys
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from models.report import Report
from recommender.serving.metrics import report_metrics, run_metrics
from recommender.serving.runs import Runner
from tests.servers.processes import wait_for

GOOD = """print('{"recommendations": []}')"""


def samples(text):
    families = text_string_to_metric_families(text.decode())
    return [
        (each.name.removeprefix("gpu_rightsizer_"), each.labels, each.value)
        for f in families
        for each in f.samples
    ]


@pytest.fixture
def program(tmp_path):
    return tmp_path / "report.py"


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        ("raise SystemExit(1)", "The cause is above"),
        ("print('half a rep')", "It printed no report"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9"),
    ],
)
def test_a_failed_run_keeps_the_last_good_report(program, caplog, failure, said):
    runner = Runner([sys.executable, program], 120)
    program.write_text(GOOD)
    runner.run()
    good = runner.state
    program.write_text(failure)
    runner.run()
    assert runner.state.report_json == good.report_json == b'{"recommendations": []}\n'
    assert runner.state.runs.last_success == good.runs.last_success
    assert (runner.state.runs.succeeded, runner.state.runs.failed) == (1, 1)
    assert said in caplog.text


def test_a_run_past_its_deadline_is_stopped(program, caplog):
    program.write_text("import time; time.sleep(600)")
    runner = Runner([sys.executable, program], 0.2)
    runner.run()
    assert runner.state.runs.failed == 1
    assert "--deadline" in caplog.text


def test_stopping_ends_a_run_that_ignores_sigterm_and_is_no_failure(program, tmp_path, monkeypatch):
    monkeypatch.setattr("recommender.serving.runs._GRACE_SECONDS", 0.1)
    ready = tmp_path / "ready"
    program.write_text(
        f"import signal, time; signal.signal(15, signal.SIG_IGN); open({str(ready)!r}, 'w'); time.sleep(600)"
    )
    runner = Runner([sys.executable, program], 600)
    running = threading.Thread(target=runner.run, daemon=True)
    running.start()
    wait_for(ready.exists)
    runner.stop()
    running.join(60)
    assert not running.is_alive()
    runner.run()  # refused, or it would sleep
    assert runner.state.runs.failed == 0


def test_before_a_success_its_time_is_absent():
    found = samples(run_metrics(Runner([], 1).state.runs))
    assert {name for name, _, _ in found} == {"runs_total"}


def test_what_is_unset_or_unmeasured_has_no_series_and_names_stay_text():
    name = 'a"} 1\nb\\'
    gpu = {"resource": "nvidia.com/mig-1g.5gb", "count": 1, "profile": "1g.5gb"}
    entry = {"namespace": "ml0", "kind": "Job", "name": name, "container": "app", "confidence": "low"}
    entry |= {"current": {}, "cost": {"cpu_request_cores": 0.5, "gpu": gpu}, "performance": {}}
    blind = {"spend": {"gpu_hours_held": 9}, "savings": {"cost": {}}}
    spend = {"gpu_hours_held": 9, "gpu_hours_used": 0, "gpu_hours_idle": 2}
    seen = {"spend": spend, "savings": {"cost": {"gpu_hours": 3}}}
    namespaces = [{"namespace": "blind", "totals": blind}, {"namespace": "ml0", "totals": seen}]
    report = Report.model_validate({"recommendations": [entry], "namespaces": namespaces})
    labels = {
        "namespace": "ml0",
        "kind": "Job",
        "name": name,
        "role": "",
        "container": "app",
        "model": "cost",
    }
    assert samples(report_metrics(report)) == [
        ("report_info", {"source": "cluster", "policy": "default"}, 1),
        ("held_gpu_hours", {"namespace": "blind"}, 9),
        ("held_gpu_hours", {"namespace": "ml0"}, 9),
        ("used_gpu_hours", {"namespace": "ml0"}, 0),
        ("idle_gpu_hours", {"namespace": "ml0"}, 2),
        ("recoverable_gpu_hours", {"namespace": "ml0", "model": "cost"}, 5),
        ("advised_cpu_request_cores", labels, 0.5),
        ("advised_gpus", labels | {"resource": "nvidia.com/mig-1g.5gb", "profile": "1g.5gb"}, 1),
    ]
