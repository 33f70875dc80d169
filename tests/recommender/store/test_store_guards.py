"""Other clusters, damaged files, newer formats and retention."""

import dataclasses
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from models.errors import RightsizerError
from models.report import Report
from models.usage.buckets import Metric
from recommender.store import day_files
from recommender.store.documents import DocumentStore
from recommender.store.histories import HistoryStore, read_history
from tests.recommender.store.fake_source import DAY, HOUR, IDENTITY, Source, at, contents, plain, run, span

WINDOW = span(0, 3 * DAY)
HOME = IDENTITY | {"api_server": "https://api.example:6443", "cluster_label": "cluster=east"}
SECOND_DAY = "history/ml0/2026-09-02.parquet"


@pytest.fixture
def store(tmp_path):
    run(tmp_path, Source(now=4 * DAY), WINDOW, HOME)
    return tmp_path


@pytest.mark.parametrize(
    "other",
    [
        {"prometheus": "http://localhost:9090"},
        {"api_server": "https://other.example:6443"},
        {"tenant": "team-b"},
        {"prometheus": "http://east.example", "cluster_label": ""},
    ],
)
def test_a_new_address_is_refused_until_the_operator_vouches_for_it_once(store, other):
    before, source = contents(store), Source(now=5 * DAY)
    with pytest.raises(RightsizerError, match="--same-cluster"):
        run(store, source, WINDOW, HOME | other)
    assert (contents(store), source.asked) == (before, [])
    run(store, source, WINDOW, HOME | other, same_cluster=True)
    for identity in (HOME, HOME | other):
        assert plain(run(store, source, WINDOW, identity)) == plain(source(WINDOW))


def test_another_value_of_the_cluster_label_cannot_be_vouched_for(store):
    with pytest.raises(RightsizerError, match="cluster=east, not of cluster=west"):
        HistoryStore(store, HOME | {"cluster_label": "cluster=west"}, same_cluster=True)


def test_dropping_the_label_on_the_same_address_cannot_be_vouched_for(store):
    before = contents(store)
    with pytest.raises(RightsizerError, match="Without that label"):
        run(store, Source(now=5 * DAY), WINDOW, IDENTITY, same_cluster=True)
    assert contents(store) == before


@pytest.mark.parametrize("other", [Source({"api-0": (0, 9 * DAY)}), Source(card="other")])
def test_another_cluster_behind_the_same_address_is_found_out(store, other):
    before = contents(store)
    with pytest.raises(RightsizerError, match="looks like another cluster"):
        run(store, other, span(0, 4 * DAY), HOME, same_cluster=True)
    assert contents(store) == before


def test_spellings_of_one_address_are_one_and_credentials_are_not_stored(tmp_path):
    for url in ("https://me:hunter2@Prom.example:443/prom/?key=hunter2", "https://prom.example/prom"):
        run(tmp_path, Source(), WINDOW, {"prometheus": url})
    assert json.loads((tmp_path / "store.json").read_text())["sources"] == [
        {"prometheus": "https://prom.example/prom"}
    ]


def test_the_store_serves_alone_when_there_is_no_prometheus_any_more(store):
    before = contents(store)
    assert plain(HistoryStore(store, {}).history("ml0", WINDOW, at(900 * DAY), None)) == plain(
        Source()(WINDOW)
    )
    assert contents(store) == before
    with pytest.raises(RightsizerError, match="belongs to the cluster"):
        HistoryStore(store, {"api_server": "https://other.example"})


THANOS = {"prometheus": "http://thanos.example"}


@pytest.mark.parametrize("first", [WINDOW, span(DAY + 3 * HOUR, 3 * DAY)], ids=["whole", "from mid-day"])
@pytest.mark.parametrize("remembers", [2 * DAY, 2.5 * DAY, 3.25 * DAY])
def test_a_server_that_remembers_more_fills_in_every_empty_bucket_and_is_asked_once(
    tmp_path, remembers, first
):
    run(tmp_path, Source(now=4 * DAY, remembers=remembers), WINDOW)
    thanos = Source(now=4 * DAY)
    run(tmp_path, thanos, first, THANOS, same_cluster=True)
    assert plain(run(tmp_path, thanos, WINDOW, THANOS)) == plain(thanos(WINDOW))
    thanos.asked.clear()
    run(tmp_path, thanos, WINDOW, THANOS)
    assert thanos.asked == [span(3 * DAY - 2700, 3 * DAY)]


@pytest.mark.parametrize("begins", [DAY + 600, 1.5 * DAY + 600])
def test_the_bucket_in_which_the_first_server_began_is_completed_and_never_cut(tmp_path, begins):
    def peaks(history):
        return [each.usage.get(Metric.MEMORY_PEAK).tolist() for each in history.tracks if not each.device]

    short, long = Source(now=4 * DAY, remembers=4 * DAY - begins), Source(now=4 * DAY)
    for name, first, second in (("up", short, long), ("down", long, short)):
        run(tmp_path / name, first, WINDOW)
        assert peaks(run(tmp_path / name, second, WINDOW, THANOS, same_cluster=True)) == peaks(long(WINDOW))


@pytest.mark.parametrize("text", [None, "", '{"gpu_rightsizer_store": 1, "sources": 7}'])
def test_history_whose_cluster_is_no_longer_known_is_read_but_not_added_to(store, text):
    (store / "store.json").unlink()
    if text is not None:
        (store / "store.json").write_text(text)
    assert plain(read_history(store, "ml0", WINDOW)) == plain(Source()(WINDOW))
    with pytest.raises(RightsizerError, match=r"store\.json is missing or damaged"):
        run(store, Source(), WINDOW, HOME)
    run(store, Source(now=4 * DAY), WINDOW, HOME, same_cluster=True)
    assert run(store, Source(now=4 * DAY), WINDOW, HOME).complete


def test_another_programs_store_json_is_left_alone(tmp_path):
    (tmp_path / "store.json").write_text('{"shop": "mine"}')
    with pytest.raises(RightsizerError, match="not gpu-rightsizer's"):
        DocumentStore(tmp_path).save(Report(recommendations=()), at(0))
    assert contents(tmp_path) == {Path("store.json"): b'{"shop": "mine"}'}


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "another day's": lambda path: path.write_bytes(path.with_name("2026-09-01.parquet").read_bytes()),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_day_is_named_set_aside_and_fetched_again(store, damage):
    DAMAGE[damage](store / SECOND_DAY)
    source = Source(now=4 * DAY)
    history = run(store, source, WINDOW, HOME)
    (finding,) = history.findings
    (aside,) = (store / "damaged").iterdir()
    assert finding.code == "store-damaged"
    assert SECOND_DAY in finding.message
    assert aside.name in finding.message
    assert source.asked[0] == span(DAY - 900, 2 * DAY)
    assert plain(read_history(store, "ml0", WINDOW)) == plain(source(WINDOW))


def test_a_damaged_day_that_cannot_be_fetched_again_makes_the_history_partial(store):
    DAMAGE["empty"](store / SECOND_DAY)
    assert not read_history(store, "ml0", WINDOW).complete
    assert not (store / "damaged").exists()
    assert not run(store, Source(now=30 * DAY, remembers=DAY), span(0, 30 * DAY), HOME).complete


def test_a_change_to_any_byte_of_a_day_is_noticed(store):
    data = (store / SECOND_DAY).read_bytes()
    assert day_files.is_intact(data)
    for place in range(len(data)):
        assert not day_files.is_intact(data[:place] + bytes([data[place] ^ 2]) + data[place + 1 :])


def test_a_newer_store_is_refused_untouched(store):
    (store / "store.json").write_text('{"gpu_rightsizer_store": 2, "sources": "of another shape"}')
    before = contents(store)
    for use in (
        lambda: run(store, Source(), WINDOW, HOME, retention=HOUR, same_cluster=True),
        lambda: read_history(store, "ml0", WINDOW),
        lambda: DocumentStore(store).latest(Report),
        lambda: DocumentStore(store).save(Report(recommendations=()), at(0)),
    ):
        with pytest.raises(RightsizerError, match=r"format 2.*Upgrade"):
            use()
    assert contents(store) == before


def test_a_newer_day_is_refused_and_not_taken_for_damage(store, monkeypatch):
    _, day = day_files.read_day(store / "history/ml0", int(WINDOW.start) // DAY + 1)
    with monkeypatch.context() as patch:
        patch.setattr(day_files, "FORMAT_VERSION", 2)
        (store / SECOND_DAY).write_bytes(day_files.encode("ml0", day))
    before = contents(store)
    with pytest.raises(RightsizerError, match=r"2026-09-02.parquet is in format 2"):
        run(store, Source(), WINDOW, HOME)
    assert contents(store) == before


def test_a_newer_report_is_refused(tmp_path):
    saved = DocumentStore(tmp_path).save(Report(recommendations=()), at(0))
    saved.path.write_bytes(gzip.compress(b'{"schema_version": 2}'))
    with pytest.raises(RightsizerError, match="format 2"):
        DocumentStore(tmp_path).latest(Report)


def days(path, namespace="ml0"):
    return sorted(int(file.stem[-2:]) for file in (path / "history" / namespace).glob("2026-09-*.parquet"))


def test_retention_removes_old_days_and_reports_and_nothing_else(tmp_path, caplog):
    root, elsewhere = tmp_path / "store", tmp_path / "elsewhere"
    for path, namespace in ((root, "ml0"), (root, "deleted"), (elsewhere, "linked")):
        run(path, Source(now=4 * DAY), WINDOW, namespace=namespace)
    (root / "history/linked").symlink_to(elsewhere / "history/linked")
    _, new = (DocumentStore(root).save(Report(recommendations=()), at(day * DAY)) for day in (1, 3))
    mine = [root / name for name in ("notes", "reports/2020.json.gz", "history/ml0/2020-01-01.parquet")]
    for path in mine:
        path.write_text("mine")
    history = run(root, Source(now=4 * DAY + HOUR), span(0, 4 * DAY), retention=2 * DAY)
    assert plain(history) == plain(Source()(span(0, 4 * DAY)))
    assert (days(root), days(root, "deleted"), days(root, "linked")) == ([3, 4], [3], [1, 2, 3])
    assert DocumentStore(root).saved(Report) == [new]
    assert f"A retention of 2d removed older files from {root}: 4 in history/, 2 in reports/." in caplog.text
    assert len(list((root / "reports").iterdir())) == 3
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_run_with_no_retention_of_its_own_keeps_to_the_stores(tmp_path):
    run(tmp_path / "long", Source(now=4 * DAY), WINDOW, retention=1000 * DAY)
    run(tmp_path / "default", Source(now=4 * DAY), WINDOW)
    for name in ("long", "default"):
        run(tmp_path / name, Source(now=402 * DAY), span(401 * DAY, 402 * DAY))
    assert (days(tmp_path / "long"), days(tmp_path / "default")) == ([1, 2, 3], [3])


def test_losing_store_json_does_not_shorten_the_retention(tmp_path):
    run(tmp_path, Source(now=4 * DAY), WINDOW, retention=1000 * DAY)
    (tmp_path / "store.json").write_text("{,}")
    for day in (500, 501):
        run(tmp_path, Source(now=day * DAY), span((day - 1) * DAY, day * DAY), same_cluster=True)
    assert days(tmp_path) == [1, 2, 3]


def test_the_store_does_not_import_pandas(tmp_path):
    code = """if True:
        import pathlib, sys
        from tests.recommender.store.fake_source import *
        run(pathlib.Path(sys.argv[1]), Source(), span(0, 5 * DAY))
        run(pathlib.Path(sys.argv[1]), Source(), span(0, 6 * DAY))
        print("pandas" in sys.modules)
    """
    command = [sys.executable, "-c", code, tmp_path]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True) == "False\n"


def test_a_metric_from_a_later_release_is_passed_over_and_not_lost(store):
    number = int(WINDOW.start) // DAY + 2
    _, day = day_files.read_day(store / "history/ml0", number)
    extra = (*day.keys[0][:4], "nvlink_peak_share")
    later = dataclasses.replace(day, keys=[*day.keys, extra], values=np.vstack([day.values, np.ones(96)]))
    (store / "history/ml0/2026-09-03.parquet").write_bytes(day_files.encode("ml0", later))
    changed = Source(now=4 * DAY, record={"confirmed": True})
    assert plain(run(store, changed, WINDOW, HOME)) == plain(changed(WINDOW))
    _, rewritten = day_files.read_day(store / "history/ml0", number)
    assert rewritten.records != day.records
    assert extra in rewritten.keys
