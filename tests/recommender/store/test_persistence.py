"""How shards meet in a store, and `recommend merge`."""

import codecs
import functools
import os
from datetime import UTC, datetime, timedelta

import pytest

from models.errors import RightsizerError
from models.report import Period, Report
from models.reporting.merging import merge_reports
from recommender import pipeline
from recommender.settings import Settings
from recommender.store.documents import DocumentStore
from recommender.store.folders import Folder, ReadOnlyStore
from recommender.store.persistence import save_report, save_result, shard_end
from tests.recommender.store.fake_source import DAY, IDENTITY, Source, at, contents, run, span

NOW = datetime.now(UTC).replace(minute=1, second=0, microsecond=0) - timedelta(days=2)
MINUTE = timedelta(minutes=1)


@functools.cache
def demo(index=None):
    names = [demo().namespaces[index].namespace] if index is not None else []
    return pipeline.run(Settings(demo=True, term="short", namespaces=names), NOW)


def begin(store, index, now, **more):
    """Starts a shard; calling the result finishes it."""
    settings = Settings(store=store, shard=f"{index}/2", **more)
    end = shard_end(settings, now)
    window = Period(start=end - timedelta(1), end=end)
    part = demo(index).model_copy(update={"shard": settings.shard, "window": window, "generated_at": now})
    return lambda: save_report(part, settings, now) or part


def ends(store):
    return [report.window.end for report in DocumentStore(store).totals()]


def test_only_the_last_shard_to_finish_stores_a_report_and_it_is_the_whole(tmp_path):
    first, second = begin(tmp_path, 0, NOW), begin(tmp_path, 1, NOW + 20 * MINUTE)
    parts = [second()]
    assert (DocumentStore(tmp_path).latest(Report), ends(tmp_path)) == (None, [])
    parts.append(first())
    assert DocumentStore(tmp_path).latest(Report) == merge_reports(parts)
    assert ends(tmp_path) == [NOW]


def test_the_next_run_starts_afresh_even_after_a_shard_failed(tmp_path):
    for minutes, shards in ((0, [0, 1]), (5, [0]), (10, [0, 1]), (60, [0]), (120, [1, 0])):
        for index in shards:
            begin(tmp_path, index, NOW + minutes * MINUTE)()
    assert ends(tmp_path) == [NOW, NOW + 10 * MINUTE, NOW + 120 * MINUTE]


def test_shards_of_a_named_run_meet_across_hours_retries_and_other_runs(tmp_path):
    for minutes, index, name in (
        (0, 0, "a"),
        (1, 1, "b"),
        (2, 0, "a"),
        (300, 1, "a"),
        (400, 0, "a"),
        (401, 1, "a"),
    ):
        begin(tmp_path, index, NOW + minutes * MINUTE, shard_run=name)()
    assert ends(tmp_path) == [NOW, NOW + 400 * MINUTE]


def test_shards_with_other_sizing_settings_do_not_meet(tmp_path, recommend):
    begin(tmp_path, 0, NOW)()
    begin(tmp_path, 1, NOW, max_slowdown="50%")()
    assert ends(tmp_path) == []
    assert "sizing settings" in " ".join(recommend("merge", "--store", tmp_path).stderr.split())


def test_without_a_store_shards_end_on_the_last_quarter_of_an_hour():
    assert {shard_end(Settings(shard="0/2"), NOW + n * MINUTE) for n in range(14)} == {NOW - MINUTE}


def test_old_parts_are_cleared_away(tmp_path):
    for index in (0, 1):
        begin(tmp_path, index, NOW)()
    (folder,) = (tmp_path / "shards").glob("2*")
    os.utime(folder, (0, 0))
    save_result(demo().model_copy(update={"source": "cluster"}), Settings(store=tmp_path), NOW)
    assert not folder.exists()
    assert len(ends(tmp_path)) == 2


def test_another_clusters_report_is_not_stored(tmp_path):
    east, west = (
        demo().model_copy(update={"cluster": f"https://{name}.example"}) for name in ("east", "west")
    )
    save_result(east, Settings(store=tmp_path), NOW)
    with pytest.raises(RightsizerError, match="belongs to the cluster at https://east"):
        save_result(west, Settings(store=tmp_path), NOW + MINUTE)
    assert DocumentStore(tmp_path).latest(Report) == east


def test_a_store_that_cannot_be_written_fails_only_a_run_that_read_prometheus(tmp_path, monkeypatch):
    def refuse(*_):
        raise ReadOnlyStore("Cannot write.")

    monkeypatch.setattr(Folder, "write", refuse)
    save_result(demo(), Settings(store=tmp_path), NOW)
    with pytest.raises(ReadOnlyStore):
        save_result(demo(), Settings(store=tmp_path, prometheus_url="http://prometheus.example"), NOW)


def test_merge_joins_the_parts_in_a_store_once_all_are_there(tmp_path, recommend):
    assert "holds no shard's part" in recommend("merge", "--store", tmp_path).stderr
    parts = [begin(tmp_path, 0, NOW)()]
    early = recommend("merge", "--store", tmp_path)
    assert (early.code, early.stdout) == (1, "")
    assert "missing: 1/2" in early.stderr
    parts.append(begin(tmp_path, 1, NOW)())
    assert Report(**recommend("merge", "--store", tmp_path, "-o", "json").json) == merge_reports(parts)
    assert ends(tmp_path) == [NOW]


def test_merge_joins_files_however_they_were_saved(tmp_path, recommend):
    (tmp_path / "0.json").write_bytes(codecs.BOM_UTF8 + demo(0).model_dump_json().encode())
    (tmp_path / "1.json").write_text(demo(1).model_dump_json(indent=1), newline="\r\n")
    merged = recommend("merge", tmp_path / "1.json", tmp_path / "0.json", "-o", "json")
    assert Report(**merged.json) == merge_reports([demo(0), demo(1)])
    assert recommend("merge").code == 2


def test_a_report_dated_far_ahead_does_not_expire_the_others(tmp_path, recommend):
    save_result(demo(), Settings(store=tmp_path), NOW)
    ahead = demo().model_copy(update={"generated_at": NOW + timedelta(9000)})
    assert recommend("merge", "-", "--store", tmp_path, stdin=ahead.model_dump_json()).code == 0
    first, second = DocumentStore(tmp_path).saved(Report)
    assert first.saved_at < second.saved_at < NOW + timedelta(3)


@pytest.fixture
def filled(tmp_path):
    """Three days of the cluster `east`, and a report that is older than any retention."""
    run(tmp_path, Source(now=4 * DAY), span(0, 3 * DAY), IDENTITY | {"cluster_label": 'cluster="east"'})
    DocumentStore(tmp_path).save(Report(recommendations=()), NOW - timedelta(2000))
    return tmp_path


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--retention 6m", "for six months, give 180d"),
        ("--retention 6M --shard 0/2", "is 6 minutes"),
        ("--retention 23h --window 1h", "at least 1d"),
        ("--retention 14d", "shorter than the window of 15d"),
        ("--retention 30d --window 90d", "add --window 30d"),
        ("backtest --retention 20d", "shorter than the window of 21d"),
        ("backtest --shard 0/2", "cannot be sharded"),
    ],
)
def test_wrong_usage_is_refused_before_the_store_is_touched(filled, recommend, words, message):
    before = contents(filled), sorted(filled.rglob("*"))
    result = recommend(*words.split(), "-A", "--prometheus-only", "--store", filled)
    assert result.code == 2
    assert message in result.stderr
    assert (contents(filled), sorted(filled.rglob("*"))) == before


def test_a_short_retention_with_a_window_to_match_frees_space(filled):
    save_result(demo().model_copy(update={"source": "cluster"}), Settings(store=filled, retention="1d"), NOW)
    assert len(DocumentStore(filled).saved(Report)) == 1


@pytest.mark.parametrize("source", ["demo", "files"])
@pytest.mark.parametrize("asked", [{}, {"retention": "1d"}])
def test_the_demo_and_files_leave_the_clusters_retention_and_files_alone(filled, source, asked):
    before = contents(filled)
    save_result(demo().model_copy(update={"source": source}), Settings(store=filled, **asked), NOW)
    assert contents(filled).items() > before.items()


@pytest.mark.parametrize(
    ("source", "asked", "kept"),
    [("demo", {}, 3), ("demo", {"retention": "1d"}, 1), ("files", {"retention": "1d"}, 3)],
)
def test_scheduled_runs_on_the_demo_or_files_prune_their_own_reports(filled, source, asked, kept):
    for days_ago in (500, 30, 2, 0):
        report = Report(recommendations=(), source=source)
        save_result(report, Settings(store=filled, **asked), NOW - timedelta(days_ago))
    assert [len(DocumentStore(filled).saved(Report, name)) for name in (source, "cluster")] == [kept, 1]
    assert len(list((filled / "reports").iterdir())) == 2 * (kept + 1)


@pytest.mark.parametrize("command", [(), ("serve", "--schedule", "@daily", "--port", 0)])
def test_shard_run_without_a_store_is_refused(recommend, command):
    result = recommend(*command, "-A", "--shard", "0/2", "--shard-run", "nightly")
    assert (result.code, "--shard-run needs --store" in result.stderr) == (2, True)


@pytest.mark.parametrize(("label", "code"), [("cluster=east", 0), ("cluster=west", 1), ("region=west", 1)])
def test_the_store_alone_answers_only_for_its_own_cluster_label(filled, recommend, label, code):
    words = ("-A", "--prometheus-only", "--end", at(3 * DAY).isoformat(), "-o", "json")
    result = recommend(*words, "--store", filled, "--cluster-label", label)
    assert (result.code, "web" in result.stdout, label in result.stderr) == (code, not code, bool(code))
