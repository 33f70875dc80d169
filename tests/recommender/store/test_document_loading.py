"""The one loader of documents: migrations, newer formats, and the lean readings of a report."""

import gzip
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from collectors.documents import read_document
from models.devices.catalog import load_catalog
from models.errors import RightsizerError
from models.findings import FindingCode
from models.kube.kinds import load_kinds
from models.planning.planner import make_plan
from models.report import Report
from models.reporting.migrations import with_model_servers
from models.versions import NewerFormat
from recommender import pipeline
from recommender.settings import Settings
from recommender.store.documents import DocumentStore, unpack
from recommender.store.lean_reports import read_lean_report, read_submitted_entries
from recommender.store.regressions import recall
from recommender.store.sent_notices import SentNotices
from recommender.webhook import reports

FIRST_RELEASE = Path(__file__).parents[2] / "compatibility" / "bc62479" / "report.json"
RESERVES = [{"code": "gpu-memory-preallocated", "message": "It reserves the card."}]
KINDS = load_kinds()


@pytest.mark.parametrize(
    ("fields", "serves"),
    [
        ({}, False),
        ({"kind": "InferenceService"}, True),
        ({"findings": RESERVES}, True),
        ({"findings": RESERVES, "lifecycle": "batch"}, False),
        ({"kind": "InferenceService", "model_server": False}, False),
    ],
)
def test_a_report_of_the_first_release_gets_its_model_servers(tmp_path, fields, serves):
    content, path = json.loads(FIRST_RELEASE.read_text()), tmp_path / "report.json.gz"
    content["recommendations"][0] |= fields
    path.write_bytes(gzip.compress(json.dumps(content).encode()))
    assert with_model_servers(content)["recommendations"][0].get("model_server", False) == serves
    for report in (read_document(path, Report), unpack(path, Report)):
        assert report.recommendations[0].model_server == serves


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("report.json", lambda root: read_document(root / "report.json", Report)),
        ("report.json", lambda root: read_lean_report(root / "report.json")),
        ("report.json", lambda root: reports.read_for_admission(root / "report.json", KINDS)),
        ("regressions/ml0.json", lambda root: recall(root, "ml0", 0)),
        ("notices/sent.json", lambda root: SentNotices(root).delivered()),
        ("store.json", lambda root: DocumentStore(root).saved(Report)),
    ],
)
def test_every_reader_refuses_a_newer_format(tmp_path, name, read):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"schema_version": 2, "gpu_rightsizer_store": 2}')
    with pytest.raises(NewerFormat, match=f"{name} is in format 2"):
        read(tmp_path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("lean") / "report.json"
    report = pipeline.run(
        Settings(demo=True, term="short", namespaces=["ml0"]), datetime(2026, 9, 1, tzinfo=UTC)
    )
    path.write_text(report.model_dump_json())
    return path


def test_a_lean_report_has_the_sizes_and_runs_without_the_explanations(saved):
    whole, lean = (read.recommendations for read in (read_document(saved, Report), read_lean_report(saved)))
    assert [(e.key, e.performance, e.runs) for e in lean] == [(e.key, e.performance, e.runs) for e in whole]
    assert any(entry.steps for entry in whole) and not any(entry.steps for entry in lean)


def test_a_lean_report_gives_the_plan_of_the_whole_one(saved):
    whole, lean = (
        make_plan(read, "performance", load_catalog(), accept=["stop-idle"])
        for read in (read_document(saved, Report), read_lean_report(saved))
    )
    assert lean == whole and whole.idle and whole.moves


def test_a_child_process_reads_the_same_as_the_webhook_itself(saved, monkeypatch, tmp_path):
    (tmp_path / "models.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reports, "_SMALL_FILE_BYTES", 2**30)
    itself = reports.read_for_admission(saved, KINDS)
    monkeypatch.setattr(reports, "_SMALL_FILE_BYTES", 0)
    assert reports.read_for_admission(saved, KINDS) == itself
    assert 0 < len(itself.recommendations) < len(read_document(saved, Report).recommendations)


@pytest.mark.parametrize(
    ("seconds", "cause"), [(600, "is not a report: it is not JSON"), (0, "ran out of time")]
)
def test_a_failure_in_the_child_process_comes_back_with_its_cause(tmp_path, monkeypatch, seconds, cause):
    monkeypatch.setattr(reports, "_READ_SECONDS", seconds)
    (tmp_path / "report.json").write_text("cut off " * 10_000)
    with pytest.raises(RightsizerError, match=cause) as raised:
        reports.read_for_admission(tmp_path / "report.json", KINDS)
    assert raised.value.fix


def test_the_webhook_still_knows_that_a_job_was_measured_with_several_gpu_pods(tmp_path):
    content, path = json.loads(FIRST_RELEASE.read_text()), tmp_path / "report.json"
    findings = [{"code": "distributed", "message": "Its pods work together."}]
    content["recommendations"][0] |= {"kind": "PyTorchJob", "api_group": "kubeflow.org", "findings": findings}
    path.write_text(json.dumps(content))
    assert read_submitted_entries(path, KINDS).recommendations[0].has(FindingCode.DISTRIBUTED)
