"""The second promise: the store that release 19f67eb wrote opens whole, and still means the same."""

import gzip
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from collectors.documents import read_document
from models.report import Report
from recommender.cli.main import main
from recommender.store.documents import DocumentStore
from recommender.store.regressions import recall
from recommender.store.sent_notices import SentNotices
from tests.compatibility.surface import DOCUMENTS
from tests.recommender.store.test_stored_documents import assert_holds

RECORDING = Path(__file__).parent / "19f67eb"
STORE = RECORDING / "store"


def recorded(name):
    return json.loads((RECORDING / name).read_text())


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command on a copy of the store, and returns what it printed."""
    shutil.copytree(STORE, tmp_path / "store")
    monkeypatch.chdir(tmp_path)

    def run(*words):
        assert main([*words, "--store", "store"]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", ["report", "plan"])
def test_a_saved_document_opens_whole(name):
    opened = read_document(RECORDING / f"{name}.json", DOCUMENTS[name])
    assert_holds(opened.model_dump(mode="json"), recorded(f"{name}.json"))


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_stored_document_opens_whole(name):
    store = DocumentStore(STORE)
    (saved,) = store.saved(DOCUMENTS[name])
    written = json.loads(gzip.decompress(saved.path.read_bytes()))
    assert_holds(store.load(saved, DOCUMENTS[name]).model_dump(mode="json"), written)


def test_the_history_alone_gives_the_usage_that_was_reported(run):
    report = recorded("report.json")
    window = ("--window", "3d", "--end", report["window"]["end"])
    today = json.loads(run("-A", "--prometheus-only", *window, "-o", "json"))
    before, after = ({e["name"]: e["observed"] for e in r["recommendations"]} for r in (report, today))
    assert len(before) == 3
    assert_holds(after, before)


def test_status_gives_the_same_verdicts_and_saving(run):
    status = recorded("status.json")
    assert [change["verdict"] for change in status["changes"]] == ["regressed", "ok"]
    today = json.loads(run("status", "-o", "json"))
    assert_holds(today, {name: status[name] for name in ("changes", "saving")})


def test_the_regression_is_remembered():
    (written,) = recorded("store/regressions/released.json")["regressions"]
    end = DocumentStore(STORE).latest(Report).window.end
    ((key, (change,)),) = recall(STORE, "released", end.timestamp()).items()
    assert_holds({"workload": list(key), "change": change.model_dump(mode="json")}, written)


def test_owners_are_not_told_again_what_the_release_told_them(run, tmp_path):
    sent = recorded("store/notices/sent.json")
    assert SentNotices(STORE).delivered() == {
        key: datetime.fromisoformat(at) for key, at in sent["delivered"].items()
    }
    path, now = tmp_path / "store" / "notices" / "sent.json", datetime.now(UTC).isoformat()
    path.write_text(json.dumps(sent | {"delivered": dict.fromkeys(sent["delivered"], now)}))
    assert "saturated" not in run("notify")
    path.unlink()
    assert "saturated" in run("notify")
