import gzip
import json
import shutil
from pathlib import Path

import pytest

from collectors.documents import read_document
from models.backtest.results import Backtest
from models.plan import Plan
from models.report import NamespaceSummary, Report, Spend, Totals
from models.reporting.diagnosis import Diagnosis
from recommender.store.documents import DocumentStore
from recommender.store.histories import read_history
from tests.recommender.store.fake_source import DAY, HOUR, Source, at, plain, run, span

# Written by the first release from synthetic data. Never write these again: add another folder.
VERSION_1 = Path(__file__).parent / "version-1"


def report(hours, source="cluster"):
    totals = Totals(spend=Spend(gpu_hours_held=hours))
    summary = NamespaceSummary(namespace="ml0", totals=totals, queries=("up",))
    return Report(recommendations=(), source=source, totals=totals, namespaces=(summary,))


def hours_of(reports):
    return [each.namespaces[0].totals.spend.gpu_hours_held for each in reports]


def test_a_store_that_does_not_exist_is_empty_and_is_not_created(tmp_path):
    store = DocumentStore(tmp_path / "none")
    assert (store.latest(Report), store.saved(Plan), store.totals()) == (None, [], [])
    assert read_history(tmp_path / "none", "ml0", span(0, DAY)).tracks == ()
    assert not (tmp_path / "none").exists()


def test_documents_come_back_by_kind_source_and_time(tmp_path):
    store, diagnosis = DocumentStore(tmp_path), Diagnosis(generated_at=at(9), checks=())
    for seconds, document in (
        (2, report(2)),
        (1, report(1)),
        (3, report(3, "demo")),
        (2, report(2)),
        (9, diagnosis),
    ):
        store.save(document, at(seconds))
    assert [saved.saved_at for saved in store.saved(Report)] == [at(1), at(2), at(3)]
    assert (store.latest(Report), store.latest(Report, "cluster")) == (report(3, "demo"), report(2))
    assert store.latest(Diagnosis) == diagnosis
    assert hours_of(store.totals("cluster")) == [1, 2]


def test_the_trend_is_thinned_evenly_and_ends_with_the_newest(tmp_path):
    for hours in range(1, 10):
        DocumentStore(tmp_path).save(report(hours), at(hours))
    assert hours_of(DocumentStore(tmp_path).totals(limit=3)) == [3, 6, 9]


def test_totals_that_are_lost_or_damaged_come_from_the_report(tmp_path):
    store = DocumentStore(tmp_path)
    for hours in (1, 2):
        store.save(report(hours), at(hours))
    before = store.totals()
    lost, damaged = sorted(tmp_path.rglob("*.totals.json.gz"))
    lost.unlink()
    damaged.write_bytes(b"\0" * 50)
    assert store.totals() == before


def test_a_damaged_report_is_skipped_by_readers_and_set_aside_by_the_next_writer(tmp_path):
    store = DocumentStore(tmp_path)
    _, newest = (store.save(report(hours), at(hours)) for hours in (1, 2))
    newest.path.write_bytes(newest.path.read_bytes()[:-3])
    assert store.latest(Report) == report(1)
    assert list(store.damaged) == [newest.path]
    store.save(report(3), at(3))
    (aside,) = (tmp_path / "damaged").iterdir()
    assert newest.path.name in aside.name
    assert hours_of(store.totals()) == [1, 3]


def test_a_shards_part_cannot_be_saved_as_a_report(tmp_path):
    with pytest.raises(ValueError, match="part"):
        DocumentStore(tmp_path).save(report(1).model_copy(update={"shard": (0, 2)}), at(0))


def assert_holds(opened, written):
    """Everything that was written is in what was opened, which may have gained fields."""
    if isinstance(written, dict):
        for key, value in written.items():
            assert_holds(opened[key], value)
    elif isinstance(written, list):
        for pair in zip(opened, written, strict=True):
            assert_holds(*pair)
    else:
        assert opened == written


@pytest.mark.parametrize("shape", [Report, Plan, Backtest, Diagnosis])
def test_documents_of_version_1_open_whole(shape):
    store = DocumentStore(VERSION_1 / "store")
    (saved,) = store.saved(shape)
    assert_holds(
        store.load(saved, shape).model_dump(mode="json"), json.loads(gzip.decompress(saved.path.read_bytes()))
    )


def test_a_report_of_version_1_opens_whole():
    opened = read_document(VERSION_1 / "report.json", Report)
    assert_holds(opened.model_dump(mode="json"), json.loads((VERSION_1 / "report.json").read_text()))
    assert [each.totals for each in DocumentStore(VERSION_1 / "store").totals()] == [opened.totals]


def test_history_of_version_1_opens_whole_and_can_be_added_to(tmp_path):
    store = shutil.copytree(VERSION_1 / "store", tmp_path / "store")
    pods = {"web-0": (0, 9 * DAY), "run-1": (HOUR, 3 * HOUR + 20)}
    then, window = Source(pods, DAY + HOUR + 100), span(0, DAY + HOUR + 100)
    assert plain(read_history(store, "ml0", window)) == plain(then(window))
    later = Source(pods, 2 * DAY)
    assert plain(run(store, later, span(0, 2 * DAY))) == plain(Source(pods, 2 * DAY)(span(0, 2 * DAY)))
    run(store, later, span(0, 2 * DAY))
    # It is checked once, in case its server lagged.
    assert later.asked == [span(0, 2 * DAY), span(2 * DAY - HOUR + 900, 2 * DAY)]
