"""What `serve` shows of the passes in its store, and how it follows those that it runs itself."""

import sys
from datetime import UTC, datetime, timedelta

import pytest

from models.outcomes import Outcome, Pass
from models.report import Report
from recommender.serving.access import ReportAccess
from recommender.serving.passes import LastPass
from recommender.serving.runs import Runner
from recommender.store.documents import DocumentStore
from recommender.store.passes import save_pass
from tests.recommender.serving.test_serve_routes import serving
from tests.recommender.serving.test_serve_runs import samples

NOW = datetime(2027, 1, 5, tzinfo=UTC)
EARLIER = NOW - timedelta(hours=2)


def outcome(action, namespace, name, phase, code=None, since=EARLIER):
    kind = "Deployment" if namespace else "Node"
    return Outcome(
        action=action, namespace=namespace, kind=kind, name=name, phase=phase, code=code, since=since
    )


PASS = Pass(
    dry_run=False,
    started_at=NOW,
    errors=["The hub of ml0 is down."],
    outcomes=[
        outcome("resize", "ml0", "web", "refused", "gitops"),
        outcome("resize", "ml1", "api", "refused", "gitops"),
        outcome("stop-idle", "ml0", "idle", "done", since=NOW),
        outcome("stop-idle", "ml1", "unheard", "refused", "undelivered"),
        outcome("repartition", None, "gpu-7", "draining"),
    ],
)


def of_passes(reply):
    return [each for each in samples(reply.content) if each[0].startswith(("last_pass", "stuck"))]


def test_the_metrics_follow_the_stores_last_pass(tmp_path):
    with serving(ReportAccess(on_loopback=True), last_pass=LastPass(tmp_path)) as get:
        assert of_passes(get("/metrics")) == []
        save_pass(tmp_path, PASS)
        unheard = {"action": "stop-idle", "phase": "refused", "code": "undelivered"}
        draining = {"action": "repartition", "phase": "draining", "code": ""}
        stuck, since = "stuck_since_timestamp_seconds", EARLIER.timestamp()
        assert of_passes(get("/metrics")) == [
            ("last_pass_timestamp_seconds", {}, NOW.timestamp()),
            ("last_pass_dry_run", {}, 0),
            ("last_pass_errors", {}, 1),
            ("last_pass_stuck", {}, 2),
            ("last_pass_outcomes", {"action": "resize", "phase": "refused", "code": "gitops"}, 2),
            ("last_pass_outcomes", {"action": "stop-idle", "phase": "done", "code": ""}, 1),
            ("last_pass_outcomes", unheard, 1),
            ("last_pass_outcomes", draining, 1),
            (stuck, unheard | {"namespace": "ml1", "kind": "Deployment", "name": "unheard"}, since),
            (stuck, draining | {"namespace": "", "kind": "Node", "name": "gpu-7"}, since),
        ]
        save_pass(tmp_path, Pass(dry_run=True, started_at=NOW + timedelta(minutes=10), outcomes=()))
        assert [value for _, _, value in of_passes(get("/metrics"))] == [NOW.timestamp() + 600, 1, 0, 0]


def test_a_caller_with_no_token_gets_counts_and_no_names(tmp_path):
    save_pass(tmp_path, PASS)
    with serving(ReportAccess(on_loopback=False), last_pass=LastPass(tmp_path)) as get:
        reply = get("/metrics")
    assert ("last_pass_stuck", {}, 2) in of_passes(reply)
    assert [name for name in ("ml0", "ml1", "unheard", "gpu-7") if name in reply.text] == []


def test_a_server_of_some_namespaces_shows_nothing_of_the_others(tmp_path):
    save_pass(tmp_path, PASS)
    assert [each.name for each in LastPass(tmp_path, ["ml0"])().outcomes] == ["web", "idle", "gpu-7"]


def test_a_store_that_cannot_be_read_costs_only_these_series(tmp_path, caplog):
    save_pass(tmp_path, PASS)
    manifest = tmp_path / "store.json"
    manifest.write_text('{"format": 99}')
    assert LastPass(tmp_path)() is None
    assert "leaves out the last pass" in caplog.text


@pytest.mark.parametrize(
    ("status", "has_report", "counts"), [(0, True, (1, 0)), (1, True, (0, 1)), (1, False, (0, 1))]
)
def test_the_report_of_a_pass_is_served_even_if_another_part_failed(
    tmp_path, caplog, status, has_report, counts
):
    caplog.set_level("INFO", "recommender")
    report = Report(recommendations=(), generated_at=NOW)
    name = DocumentStore(tmp_path).save(report, NOW).path.name
    printed = PASS.model_copy(update={"report": name if has_report else None}).model_dump_json()
    program = f"print({printed!r}); raise SystemExit({status})"
    runner = Runner([sys.executable, "-c", program], 120, passes_in=tmp_path)
    runner.run()
    assert (runner.state.runs.succeeded, runner.state.runs.failed) == counts
    assert runner.state.report_json == (report.model_dump_json().encode() if has_report else None)
    assert "ml0/idle: done" in caplog.text
