"""Buckets read from a real Prometheus, wherever a pod's life and the window fall on the grid."""

from itertools import pairwise

import numpy as np
import pytest

from collectors.prometheus.client import Prometheus
from collectors.prometheus.namespace import measure
from collectors.prometheus.transport import PrometheusAccess
from models.devices.catalog import load_catalog
from models.usage.buckets import Metric, Window, merge
from tests.scenarios.cluster import Scene
from tests.scenarios.telemetry import GIB, Gpu, noise, spike

LIVES = [(offset, minutes) for offset in range(15) for minutes in (2, 14, 29)]


@pytest.fixture(scope="module", params=[0, 7], ids=["samples on the grid", "samples off the grid"])
def scene(request, prometheus):
    scene = Scene(prometheus, end=Scene(prometheus).ago(hours=2) // 900 * 900 + request.param, hours=8)
    for offset, minutes in LIVES:
        start = scene.ago(hours=5, minutes=offset)
        scene.pod(
            f"run-{offset}-{minutes}", start=start, stop=start + 60 * minutes, cpu=2, gpus=[Gpu(linger=600)]
        )
    gap = {
        "memory": spike(GIB, None, scene.ago(hours=6), 4000),
        "cpu": spike(1, None, scene.ago(hours=6), 4000),
    }
    scene.pod("gappy", **gap)
    junk = Gpu(util=spike(noise(0, 90), 4000, scene.ago(hours=4), 60))
    scene.pod(
        "steady",
        cpu=noise(1, 2),
        throttled=0.1,
        oom_at=scene.ago(hours=3),
        limits={"cpu": 2, "memory": "1Gi"},
        gpus=[junk],
    )
    scene.write()
    return scene


def read(scene, start, end):
    client = Prometheus(PrometheusAccess(scene.prometheus.url))
    return measure(client, scene.namespace, Window(start, end), load_catalog()).tracks


def test_a_short_life_is_neither_stretched_nor_thinned(scene):
    tracks = read(scene, scene.telemetry.start, scene.telemetry.end)
    for offset, minutes in LIVES:
        usage = merge(
            each.usage for each in tracks if each.pod == f"run-{offset}-{minutes}" and not each.device
        )
        assert np.nansum(usage.get(Metric.RUNNING_SECONDS)) == 60 * (minutes + 1)
        cores = usage.get(Metric.CPU_MEAN)
        assert cores[~np.isnan(cores)] == pytest.approx(2)


@pytest.mark.parametrize("buckets", [1, 3, 7])
def test_a_bucket_does_not_depend_on_the_window_it_is_read_in(scene, buckets):
    start, end = scene.ago(hours=6.5) // 900 * 900, scene.ago(hours=2.5) // 900 * 900
    cuts = [*np.arange(start, end, 900 * buckets), end]
    pieces = [track for first, last in pairwise(cuts) for track in read(scene, first, last)]
    whole = read(scene, start, end)
    assert {track.key for track in pieces} == {track.key for track in whole}
    for track in whole:
        joined = merge(each.usage for each in pieces if each.key == track.key)
        assert (joined.first_bucket, joined.series.keys()) == (
            track.usage.first_bucket,
            track.usage.series.keys(),
        )
        for metric, row in track.usage.series.items():
            np.testing.assert_array_equal(joined.series[metric], row, f"{track.pod} {metric}")
