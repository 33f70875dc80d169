"""Time that a lagging Prometheus has not yet filled is never stored as final."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recommender import pipeline
from recommender.settings import Settings
from recommender.store import day_files
from recommender.store.days import MISSING, UNCHECKED
from recommender.store.histories import HistoryStore, read_history
from recommender.store.layout import day_path, days_in
from tests.recommender.store.fake_source import DAY, HOUR, IDENTITY, START, Source, at, plain, run, span
from tests.scenarios.telemetry import GIB, Telemetry, spike


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 600, 1300, HOUR, 5 * HOUR, DAY + 77]), min_size=1, max_size=4))
def test_however_late_samples_come_the_store_ends_up_with_them_all(lags):
    with tempfile.TemporaryDirectory() as folder:
        for hour, lag in enumerate([*lags, 0]):
            source = Source(now=2 * DAY + hour * HOUR + 100, late=lag)
            history = run(Path(folder), source, span(0, source.now))
        assert plain(history) == plain(source(span(0, source.now)))


def without_gpus_after(source, seconds):
    def fetch(gap):
        history, early = source(gap), span(0, seconds)
        tracks = [
            dataclasses.replace(track, usage=track.usage.within(early)) if track.device else track
            for track in history.tracks
        ]
        return dataclasses.replace(history, tracks=tuple(tracks))

    return fetch


@pytest.mark.parametrize(
    ("silent_hours", "asked_from"), [(2, 2 * DAY - 2 * HOUR - 2700), (20, 2 * DAY - 2700)]
)
def test_gpu_metrics_that_lag_alone_are_asked_for_again_but_not_for_ever(tmp_path, silent_hours, asked_from):
    fetch = without_gpus_after(Source(now=2 * DAY, late=0), 2 * DAY - silent_hours * HOUR)
    HistoryStore(tmp_path, IDENTITY).history("ml0", span(0, 2 * DAY), at(2 * DAY), fetch)
    later = Source(now=2 * DAY + HOUR)
    run(tmp_path, later, span(0, later.now))
    assert later.asked == [span(asked_from, later.now)]


@pytest.fixture
def released(tmp_path):
    """As 0.1.0 left a store after a run on a server that was three hours behind."""
    run(tmp_path, Source(now=2 * DAY, late=3 * HOUR + 400), span(0, 2 * DAY))
    folder = tmp_path / "history/ml0"
    for number in days_in(folder):
        _, day = day_files.read_day(folder, number)
        day = dataclasses.replace(day, states=np.where(day.states == MISSING, MISSING, UNCHECKED))
        day_path(folder, number).write_bytes(day_files.encode("ml0", day))
    return tmp_path


def peaks(history):
    return {key: values for key, values in plain(history)[0].items() if "peak" in key[1]}


def test_a_store_that_lost_late_samples_heals_with_one_longer_fetch(released):
    source, window = Source(now=3 * DAY), span(0, 3 * DAY)
    for _ in range(2):
        assert peaks(run(released, source, window)) == peaks(Source(now=3 * DAY)(window))
    assert source.asked == [window, span(3 * DAY - 2700, 3 * DAY)]


@pytest.mark.parametrize("trouble", [{"remembers": DAY}, {"failing": ("web-0",)}])
def test_healing_loses_nothing_when_the_server_has_forgotten_or_warns(released, trouble):
    old, pods = span(0, DAY), {"web-0": (0, 99 * DAY), "new-0": (8 * DAY, 99 * DAY)}
    before = plain(read_history(released, "ml0", old))
    run(released, Source(pods, 9 * DAY, **trouble), span(0, 9 * DAY))
    assert plain(read_history(released, "ml0", old)) == before


def test_a_peak_that_reaches_a_real_prometheus_an_hour_late_is_sized_on(prometheus, namespace, tmp_path):
    end = Telemetry().end // 900 * 900 - HOUR
    memory = spike(2 * GIB, 12 * GIB, at=end - 2700, seconds=120)

    def peak_after_samples_until(arrived, now):
        telemetry = Telemetry(arrived, hours=6)
        telemetry.pod(
            namespace, "db-0", memory=memory, owners=[("StatefulSet", "db")], limits={"memory": "16Gi"}
        )
        prometheus.write(telemetry)
        options = {"prometheus_url": prometheus.url, "prometheus_only": True, "term": "short"}
        report = pipeline.run(Settings(namespaces=[namespace], store=tmp_path, **options), at(now - START))
        return report.recommendations[0].observed.memory_peak_bytes

    assert peak_after_samples_until(end - HOUR, end) == 2 * GIB
    assert peak_after_samples_until(end + HOUR, end + HOUR) == 12 * GIB
