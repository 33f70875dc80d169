import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from models.findings import Finding
from models.sizes import Size
from models.usage.buckets import Metric
from models.usage.history import History, PodRecord
from recommender.store.histories import HistoryStore, read_history
from tests.recommender.store.fake_source import (
    DAY,
    HOUR,
    IDENTITY,
    WARNING,
    Source,
    at,
    contents,
    plain,
    run,
    span,
)

# Times gather around midnight and the edges of buckets, where the cases are.
moments = st.builds(
    lambda day, bucket, seconds: day * DAY + bucket * 900 + seconds,
    st.integers(1, 3),
    st.integers(-3, 3) | st.integers(0, 95),
    st.sampled_from([0, 0, 1, 300, 650, 899]),
)
lengths = st.sampled_from([60, 900, 1000, HOUR, DAY, 2 * DAY + 77, 5 * DAY])
lives = st.lists(st.tuples(moments, lengths), min_size=1, max_size=3).map(
    lambda pods: {f"pod-{index}": (start, start + length) for index, (start, length) in enumerate(pods)}
)


@settings(max_examples=60)
@given(
    lives, st.lists(st.tuples(moments, st.none() | moments, lengths, st.booleans()), min_size=2, max_size=5)
)
@example(
    {"pod-0": (DAY + 500, 2 * DAY)}, [(2 * DAY, None, 2 * DAY, False), (2 * DAY, DAY + 300, HOUR, False)]
)
def test_any_order_of_runs_gives_what_a_run_without_the_store_gives(pods, runs):
    with tempfile.TemporaryDirectory() as folder:
        for now, end, length, fails in sorted(runs, key=lambda each: each[0]):
            window = span((end or now) - length, end or now)
            source = Source(pods, now)
            if fails:
                assert not run(Path(folder), Source(pods, now, failing=("pod-0",)), window).complete
            assert plain(run(Path(folder), source, window)) == plain(source(window))


@settings(max_examples=40)
@given(
    lives, st.lists(st.tuples(moments, lengths, st.sampled_from([1000, HOUR, DAY])), min_size=2, max_size=4)
)
def test_no_stored_peak_falls_whatever_the_server_forgets(pods, runs):
    with tempfile.TemporaryDirectory() as folder:
        everything, before = span(0, 5 * DAY), {}
        for now, length, remembers in sorted(runs):
            run(Path(folder), Source(pods, now, remembers), span(now - length, now))
            peaks = {
                track.key: track.usage.over(
                    Metric.MEMORY_PEAK, everything.first_bucket, everything.last_bucket
                )
                for track in read_history(Path(folder), "ml0", everything).tracks
            }
            for key, old in before.items():
                assert (peaks[key] >= old)[~np.isnan(old)].all()
            before = peaks


def test_a_later_run_asks_only_for_the_tail_and_what_is_new(tmp_path):
    run(tmp_path, Source(now=15 * DAY + 2 * HOUR + 100), span(2 * HOUR + 100, 15 * DAY + 2 * HOUR + 100))
    before = contents(tmp_path)
    later = Source(now=15 * DAY + 3 * HOUR + 100)
    run(tmp_path, later, span(3 * HOUR + 100, later.now))
    # The last two buckets that had samples, the empty one after them, and one before as a check.
    assert later.asked == [span(15 * DAY + 2 * HOUR - 2700, later.now)]
    changed = [str(name) for name, data in contents(tmp_path).items() if before.get(name) != data]
    assert changed == ["history/ml0/2026-09-16.parquet"]


def test_a_longer_window_asks_for_the_older_range_and_the_hole_once(tmp_path):
    source = Source(now=30 * DAY)
    run(tmp_path, source, span(5 * DAY, 6 * DAY))
    run(tmp_path, source, span(8 * DAY, 10 * DAY))
    source.asked.clear()
    run(tmp_path, source, span(DAY, 10 * DAY))
    run(tmp_path, source, span(DAY, 10 * DAY))
    tail = span(10 * DAY - 2700, 10 * DAY)
    assert source.asked == [span(DAY, 5 * DAY), span(6 * DAY - 2700, 8 * DAY), tail, tail]


def test_a_store_written_daily_holds_ninety_days_of_a_server_that_keeps_two(tmp_path):
    pods = {"web-0": (0, 100 * DAY), "run-1": (3 * DAY + 50, 4 * DAY)}
    for day in range(1, 91):
        source = Source(pods, now=day * DAY + HOUR, remembers=2 * DAY)
        run(tmp_path, source, span(source.now - DAY - HOUR, source.now))
    window = span(HOUR, source.now)
    assert plain(run(tmp_path, source, window)) == plain(Source(pods, source.now)(window))


@pytest.mark.parametrize("remembers", [0, DAY, 8 * DAY - 3500, 8 * DAY + 1000])
def test_what_is_stored_survives_a_server_that_has_forgotten(tmp_path, remembers):
    first = run(tmp_path, Source(now=2 * DAY + 100), span(0, 2 * DAY + 100))
    later = run(tmp_path, Source(now=10 * DAY, remembers=remembers), span(0, 10 * DAY))
    for history in (later, read_history(tmp_path, "ml0", span(0, 10 * DAY))):
        old, new = (
            next(each.usage for each in both.tracks if each.device is None) for both in (first, history)
        )
        old = old.trimmed()
        kept = new.over(Metric.MEMORY_PEAK, old.first_bucket, old.last_bucket)
        assert (kept >= old.get(Metric.MEMORY_PEAK)).all()


def test_an_end_inside_a_stored_bucket_leaves_that_bucket_as_it_was(tmp_path):
    source = Source(now=3 * DAY)
    run(tmp_path, source, span(0, 2 * DAY))
    before = contents(tmp_path)
    assert plain(run(tmp_path, source, span(0, DAY + 200))) == plain(source(span(0, DAY + 200)))
    assert contents(tmp_path) == before
    forgetful = Source(now=30 * DAY, remembers=DAY)
    assert plain(run(tmp_path, forgetful, span(0, DAY + 200))) == plain(source(span(0, DAY + 900)))


def test_a_partial_answer_stays_marked_until_a_whole_one_replaces_it(tmp_path):
    pods, window = {"web-0": (0, 9 * DAY), "web-1": (0, 9 * DAY)}, span(0, 2 * DAY)
    run(tmp_path, Source(pods, 3 * DAY, failing=("web-1",)), window)
    stored = read_history(tmp_path, "ml0", window)
    assert (stored.complete, stored.findings) == (False, (WARNING,))
    source = Source(pods, 3 * DAY)
    run(tmp_path, source, window)
    assert source.asked == [window]
    assert plain(read_history(tmp_path, "ml0", window)) == plain(source(window))


def test_a_partial_answer_that_can_no_longer_be_mended_is_marked_for_good(tmp_path):
    pods = {"web-0": (0, 99 * DAY), "web-1": (0, 99 * DAY)}
    run(tmp_path, Source(pods, 2 * DAY, failing=("web-1",)), span(0, DAY))
    source = Source(pods, 30 * DAY, remembers=5 * DAY)
    for _ in range(2):
        history = run(tmp_path, source, span(0, 30 * DAY))
        assert (history.complete, history.findings) == (False, (WARNING,))
    assert source.asked[-1].seconds < 2 * HOUR
    assert run(tmp_path, source, span(20 * DAY, 30 * DAY)).complete


def test_a_server_that_shows_nothing_is_not_believed(tmp_path):
    run(tmp_path / "store", Source({}, 3 * DAY), span(0, 2 * DAY))
    assert not (tmp_path / "store").exists()


def test_a_finding_comes_back_with_the_buckets_that_it_was_about(tmp_path):
    finding, source = Finding(code="bad-samples", message="Some were dropped."), Source(now=9 * DAY)
    store = HistoryStore(tmp_path, IDENTITY)
    store.history(
        "ml0", span(0, HOUR), at(9 * DAY), lambda gap: dataclasses.replace(source(gap), findings=(finding,))
    )
    assert run(tmp_path, source, span(0, DAY)).findings == (finding,)
    assert run(tmp_path, source, span(HOUR, DAY)).findings == ()


def test_a_record_from_metrics_never_replaces_a_confirmed_one(tmp_path):
    run(tmp_path, Source(now=DAY, record={"confirmed": True, "kind": "Notebook"}), span(0, DAY))
    (record,) = run(tmp_path, Source(now=3 * DAY), span(0, 3 * DAY)).records
    assert (record.kind, record.confirmed) == ("Notebook", True)
    assert read_history(tmp_path, "ml0", span(0, 3 * DAY)).records == (record,)


def test_a_later_record_replaces_an_earlier_one_and_older_history_does_not(tmp_path):
    sizes = [{"size": Size(cpu_request_cores=cores)} for cores in (1, 2, 3)]
    run(tmp_path, Source(now=9 * DAY, record=sizes[1]), span(HOUR, 2 * HOUR))
    run(tmp_path, Source(now=9 * DAY, record=sizes[2]), span(HOUR, 3 * HOUR))
    (then,) = run(tmp_path, Source(now=9 * DAY, record=sizes[0]), span(0, HOUR)).records
    (now,) = read_history(tmp_path, "ml0", span(0, DAY)).records
    assert (then.size.cpu_request_cores, now.size.cpu_request_cores) == (1, 3)


def test_an_outage_of_kube_state_metrics_does_not_cost_a_pod_its_owner(tmp_path):
    (known,) = run(tmp_path, Source(now=DAY), span(0, DAY)).records
    orphan = Source(now=DAY + HOUR, record={"kind": "Pod", "name": "web-0", "size": None})
    assert run(tmp_path, orphan, span(0, DAY + HOUR)).records == (known,)


def test_what_the_api_server_says_of_a_finished_pod_is_kept(tmp_path):
    source = Source({"web-0": (0, 9 * DAY), "run-1": (0, HOUR)}, 3 * DAY)
    run(tmp_path, source, span(0, 3 * DAY))
    shown = PodRecord(pod="run-1", container="app", kind="Job", name="run", exit_code=137, confirmed=True)
    pending = shown.model_copy(update={"pod": "run-2"})

    def fetch(gap):
        return dataclasses.replace(source(gap), records=(shown, pending))

    history = HistoryStore(tmp_path, IDENTITY).history("ml0", span(0, 3 * DAY), at(3 * DAY), fetch)
    assert history.records[:2] == (shown, pending)
    assert read_history(tmp_path, "ml0", span(0, 3 * DAY)).records[0] == shown


def test_a_deleted_pod_is_no_longer_waiting(tmp_path):
    pods, crashing = {"web-0": (0, DAY - HOUR)}, {"confirmed": True, "waiting_reason": "CrashLoopBackOff"}
    (then,) = run(tmp_path, Source(pods, DAY - HOUR, record=crashing), span(0, DAY - HOUR)).records
    (now,) = run(tmp_path, Source(pods, 2 * DAY), span(0, 2 * DAY)).records
    assert (then.waiting_reason, now.waiting_reason, now.confirmed) == ("CrashLoopBackOff", None, True)


def test_two_tracks_with_one_key_are_merged(tmp_path):
    source, window = Source(), span(0, 2 * DAY)

    def halves(gap):
        whole = source(gap)
        cuts = ((gap.first_bucket, gap.first_bucket + 50), (gap.first_bucket + 40, gap.last_bucket))
        tracks = [dataclasses.replace(t, usage=t.usage.between(*cut)) for t in whole.tracks for cut in cuts]
        return History(tuple(tracks), whole.records)

    assert plain(HistoryStore(tmp_path, IDENTITY).history("ml0", window, at(9 * DAY), halves)) == plain(
        source(window)
    )


def test_charts_read_only_the_pods_they_ask_for(tmp_path):
    run(tmp_path, Source({"web-0": (0, DAY), "web-1": (0, DAY)}, 2 * DAY), span(0, DAY))
    history = read_history(tmp_path, "ml0", span(0, HOUR), pods={"web-1"})
    assert {each.pod for each in (*history.tracks, *history.records)} == {"web-1"}
    assert np.array_equal(history.tracks[1].usage.get(Metric.RUNNING_SECONDS), [900] * 4)


def test_namespaces_are_those_with_usage_in_the_window(tmp_path):
    run(tmp_path, Source({"web-0": (0, HOUR)}, 9 * DAY), span(0, 3 * DAY), namespace="early")
    run(tmp_path, Source(now=9 * DAY), span(0, 3 * DAY), namespace="always")
    store = HistoryStore(tmp_path, {})
    assert store.namespaces(span(0, DAY)) == ["always", "early"]
    assert store.namespaces(span(HOUR, 3 * DAY)) == ["always"]


def test_no_namespace_name_leaves_the_store_or_meets_another(tmp_path):
    names = ["../../up", "/etc/x", "..", ".", "", "a/b", "ML0", "ml0", "ml0\n", "x" * 300, "nul\0", "données"]
    root = tmp_path / "a" / "b" / "store"
    for index, name in enumerate(names):
        run(root, Source({f"pod-{index}": (0, DAY)}, 2 * DAY), span(0, HOUR), namespace=name)
    assert all(root in file.parents for file in tmp_path.rglob("*") if file.is_file())
    assert HistoryStore(root, {}).namespaces(span(0, HOUR)) == sorted(names)
    for index, name in enumerate(names):
        assert {track.pod for track in read_history(root, name, span(0, HOUR)).tracks} == {f"pod-{index}"}
