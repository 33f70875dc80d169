"""What is read from a real Prometheus when exporters, labels or the server itself are unusual."""

import re
import threading
import time
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collectors.attribution.cluster_view import ClusterView
from collectors.checks.telemetry import TelemetryChecks
from collectors.prometheus.client import Prometheus, RangeQuery
from collectors.prometheus.names import canonical
from collectors.prometheus.namespace import measure
from collectors.prometheus.queries import SeriesKey, merged
from collectors.prometheus.raw_samples import fetch_raw
from collectors.prometheus.reductions import RangeSelector, Rate
from collectors.prometheus.transport import PrometheusAccess
from models.devices.catalog import load_catalog
from models.kube.kinds import load_kinds
from models.usage.buckets import Metric, Usage, Window, merge
from tests.scenarios.cluster import Scene, codes, gpu_kept, message, profiles
from tests.scenarios.telemetry import GIB, Gpu, change, noise, spike
from tests.servers.prometheus import Series
from tests.servers.proxies import status

RESOURCES = {"requests": {"cpu": "4", "memory": "8Gi"}, "limits": {"memory": "8Gi"}}


def window_of(scene):
    scene.write()
    return Window(scene.telemetry.start, scene.telemetry.end)


def read(scene, client=None):
    client = client or Prometheus(PrometheusAccess(scene.prometheus.url))
    return measure(client, scene.namespace, window_of(scene), load_catalog())


def values(measured, pod, metric):
    """The metric's known values in the pods whose names begin so."""
    row = merge(track.usage for track in measured.tracks if track.pod.startswith(pod)).get(metric)
    return row[~np.isnan(row)]


def checks(scene):
    client = Prometheus(PrometheusAccess(scene.prometheus.url))
    found = TelemetryChecks(client, scene.namespace, window_of(scene)).run(ClusterView(load_kinds()))
    return {check.name: check for check in found}


def assert_same_tracks(found, expected):
    by_key = {track.key: track.usage for track in found.tracks}
    assert by_key.keys() == {track.key for track in expected.tracks}
    for track in expected.tracks:
        assert by_key[track.key].first_bucket == track.usage.first_bucket
        assert by_key[track.key].series.keys() == track.usage.series.keys()
        for metric, row in track.usage.series.items():  # a sum may be added up in another order
            np.testing.assert_allclose(by_key[track.key].series[metric], row, 1e-9, err_msg=str(metric))


@pytest.mark.parametrize("generation", ["old", "new", "legacy"])
def test_video_engines_are_read_as_shares(prometheus, generation):
    scene = Scene(prometheus, hours=6, generation=generation)
    scene.pod("encodes", gpus=[Gpu("Tesla T4", util=0, encoder=98)])
    scene.pod("decodes", gpus=[Gpu(decoder=spike(0, 90, scene.ago(hours=3), 60))])
    scene.pod("just-now", gpus=[Gpu("A card of tomorrow", encoder=change(0, 40, scene.ago(minutes=1)))])
    scene.pod("junk", gpus=[Gpu("Tesla T4", encoder=spike(0, 2147483632, scene.ago(hours=3), 60))])
    measured = read(scene)
    assert values(measured, "encodes", Metric.GPU_ENCODER_PEAK) == pytest.approx([0.98] * 25)
    assert values(measured, "decodes", Metric.GPU_DECODER_PEAK) == pytest.approx([0.9])
    assert values(measured, "just-now", Metric.GPU_ENCODER_PEAK) == pytest.approx([0.4])
    for pod in ("decodes", "junk"):
        assert not len(values(measured, pod, Metric.GPU_ENCODER_PEAK))


@pytest.fixture(scope="module")
def report(prometheus, module_recommend):
    scene = Scene(prometheus, hours=26, step=120)
    kills = [scene.ago(hours=hours) for hours in range(2, 16, 2)]
    scene.deployment("children", memory=4 * GIB, oom_events_at=kills, **RESOURCES)
    scene.deployment("gone", stop=scene.ago(hours=5), oom_events_at=kills[3:4], **RESOURCES)
    edge = scene.ago(hours=3) // 900 * 900
    scene.deployment("once", oom_events_at=[edge - 200], oom_at=edge + 60, **RESOURCES)
    for name, labels in {
        "no-profile": {"GPU_I_ID": "3"},
        "odd-profile": {"GPU_I_ID": "3", "GPU_I_PROFILE": "0g.0gb"},
        "placeholder": {"GPU_I_ID": "3", "GPU_I_PROFILE": "[N/A]"},
        "no-model": {"modelName": "[N/A]"},
    }.items():
        scene.deployment(name, gpus=[Gpu(util=5, fb_mib=3000, labels=labels)], **RESOURCES)
    return scene.report(module_recommend, "--window", "26h")


@pytest.mark.parametrize(("name", "count"), [("children", "7 times"), ("gone", "once"), ("once", "once")])
def test_a_rise_in_oom_events_is_one_kill(report, name, count):
    assert f"memory {count}, at a limit of 8Gi" in message(report[name], "oom-killed")
    assert report[name]["cost"]["memory_limit_bytes"] > 8 * GIB


@pytest.mark.parametrize("name", ["no-profile", "odd-profile", "placeholder", "no-model"])
def test_a_device_with_senseless_labels_is_kept(report, name):
    assert gpu_kept(report[name])
    assert report[name]["current"]["gpu"]["profile"] is None
    assert codes(report[name]) & {"bad-samples", "unknown-gpu"}


def test_an_impossible_limit_makes_the_size_unknown(prometheus):
    scene = Scene(prometheus, hours=1)
    scene.pod("negative", limits={"memory": -1}, requests={"cpu": "4"}, owners=[("?", "x")])
    facts = read(scene).facts
    assert facts.containers[SeriesKey("negative", "app")].size is None
    assert ("Pod", "negative") not in facts.owners


def test_a_ratio_in_percent_is_read_and_a_junk_ratio_is_not_taken_for_one(prometheus):
    scene, at = Scene(prometheus, hours=3, generation="new"), Scene(prometheus).ago(hours=1)
    scene.pod("percent", gpus=[Gpu(util=spike(spike(3700, 100, at - 3600, 1800), 2e11, at, 60))])
    scene.pod("junk", gpus=[Gpu(util=spike(100, 3700, at, 60))])
    scene.pod("upgraded", gpus=[Gpu(util=change(8000, 80, at // 900 * 900 + 1))])
    measured = read(scene)
    assert set(values(measured, "percent", Metric.GPU_PEAK).round(6)) == {0.01, 0.37}
    assert set(values(measured, "junk", Metric.GPU_PEAK)) == {1}
    assert set(values(measured, "upgraded", Metric.GPU_MEAN).round(6)) == {0.8}


def test_dcgm_in_lower_case_is_read(prometheus, recommend):
    scene = Scene(prometheus, hours=3)
    scene.deployment("whole", gpus=[Gpu(util=5, fb_mib=3000)])
    scene.deployment("slice", gpus=[Gpu(util=5, fb_mib=3000, profile="3g.20gb")])
    written = [
        series._replace(
            labels={key.lower(): value for key, value in series.labels.items()} | {"__name__": name.lower()}
        )
        if (name := series.labels["__name__"]).startswith("DCGM")
        else series
        for series in scene.telemetry
    ]
    prometheus.write(written)
    scene.write = lambda: None
    report = scene.report(recommend)
    assert report["slice"]["current"]["gpu"]["profile"] == "3g.20gb"
    assert profiles(report["whole"])[0] == profiles(report["slice"])[0] == "1g.5gb"


def test_one_namespace_in_two_clusters_is_noticed_and_nothing_in_it_shrinks(prometheus, recommend):
    test = Scene(prometheus, hours=3, labels={"cluster": "test"})
    prod = Scene(prometheus, namespace=test.namespace, hours=3, labels={"cluster": "prod"})
    for scene in (test, prod):
        scene.deployment("web", requests={"cpu": 8, "memory": "32Gi"})
        scene.write()
    entries = test.report(recommend)
    assert "cluster=prod, cluster=test" in message(entries.report, "mixed-clusters")
    assert entries["web"]["cost"] == entries["web"]["performance"] == entries["web"]["current"]
    assert "--cluster-label cluster=prod" in checks(test)["clusters"].fix
    assert not read(test, Prometheus(PrometheusAccess(prometheus.url), "cluster=test")).findings


@pytest.mark.parametrize(
    "dropped",
    [
        None,
        "kube_job_owner",
        *(f"kube_pod_container_status_{part}terminated_reason" for part in ("", "last_")),
    ],
)
def test_doctor_says_what_a_dropped_metric_costs(prometheus, dropped):
    scene = Scene(prometheus, hours=3, omit=dropped or ())
    scene.pod("run-x2k4q", owners=[("Job", "run")], stop=scene.ago(hours=1), deleted=scene.ago(minutes=30))
    scene.pod("web", restarts=1)
    check = checks(scene).get("dropped metrics")
    assert (check and check.detail.partition(":")[0]) == (dropped and f"No {dropped}")


@pytest.fixture(scope="module")
def short_jobs(prometheus):
    scene = Scene(prometheus, hours=48, omit=("pod-level", "other-phases"))
    for run in range(60):
        start = scene.ago(minutes=47 * run + 30)
        scene.pod(
            f"run-{run}", start=start, stop=start + 1200, cpu=noise(1, 2, run), gpus=[Gpu()], **RESOURCES
        )
    return scene


def test_short_jobs_take_few_chunks_and_read_the_same(short_jobs, start_proxy):
    proxy = start_proxy(short_jobs.prometheus.url)
    chunked = read(short_jobs, Prometheus(PrometheusAccess(proxy.url), max_query_points=1000))
    assert_same_tracks(chunked, read(short_jobs))
    of_cpu = [request for request in proxy.requests if "container_cpu_usage" in request.query]
    assert 1 < len(of_cpu) <= 5  # 36, if all 60 pods were taken to run throughout


def test_what_cannot_change_advice_is_neither_listed_nor_read(short_jobs, start_proxy):
    """An A100 has no encoder, and these pods are neither pinned at 0 or 100% nor near their memory limit."""
    proxy = start_proxy(short_jobs.prometheus.url)
    read(short_jobs, Prometheus(PrometheusAccess(proxy.url)))
    asked = repr(proxy.requests)
    assert "DEC_UTIL" in asked and "kube_pod_owner" in asked
    assert not [name for name in ("ENC_UTIL", "POWER_USAGE", "MEM_COPY", "memory_rss") if name in asked]


def test_a_busy_card_still_gets_a_second_opinion(prometheus, recommend):
    """Without it, the first would be stopped on the word of a stuck counter, and the second sliced."""
    scene = Scene(prometheus, hours=60, step=300)
    scene.deployment("stuck", gpus=[Gpu(util=change(100, 0, scene.ago(hours=50)), engine=0)])
    later, burst = scene.ago(hours=48), spike(5, 100, scene.ago(hours=9), 300)
    engine_alone = {
        "engine": change(0.9, 0.05, later),
        "dram": change(None, spike(0.02, 0.6, scene.ago(hours=9), 300), later),
    }
    scene.deployment("engine-alone", gpus=[Gpu(util=change(None, burst, later), fb_mib=3000, **engine_alone)])
    report = scene.report(recommend, "--window", "60h")
    assert "signals-disagree" in codes(report["stuck"]) and "gpu-idle" not in codes(report["stuck"])
    assert gpu_kept(report["engine-alone"])


@pytest.mark.parametrize(("past_the_grid", "duplicate"), [(0, False), (420, True)])
def test_raw_samples_give_the_same_buckets_as_range_queries(
    prometheus, start_proxy, past_the_grid, duplicate
):
    end = time.time() // 900 * 900 - 1800 + past_the_grid
    scene = Scene(prometheus, end=end, hours=24, duplicate=duplicate, omit=("pod-level", "other-phases"))
    for run in range(16):
        start = scene.ago(minutes=97 * run + 10)
        odd = (None, 2147483632, -1, 0)[run % 4]  # a gap of two whole buckets, junk, and idleness
        util = spike(noise(1, 99, run), odd, start + 300, 1800 if odd is None else 120)
        memory = None if run == 5 else noise(GIB, 2 * GIB, run)
        gpu = Gpu(util=util, profile="1g.5gb" if run % 3 == 0 else None)
        scene.pod(f"run-{run}", start=start, stop=start + 2700, memory=memory, gpus=[gpu], **RESOURCES)
    labels = {"namespace": scene.namespace, "pod": "not-a-number", "container": "app", "UUID": "GPU-1"}
    life = {"start": scene.ago(hours=2), "stop": scene.ago(hours=1)}
    scene.telemetry.raw("DCGM_FI_DEV_GPU_UTIL", labels, spike(7, None, scene.ago(minutes=99), 60), **life)

    def is_raw(request):
        return request.path.endswith("/query") and request.query.endswith("999ms]")

    expected = read(scene)
    for faults in ((), lambda request: status(413) if is_raw(request) else None):
        proxy = start_proxy(prometheus.url, faults=faults)
        assert_same_tracks(
            read(scene, Prometheus(PrometheusAccess(proxy.url), max_query_points=400)), expected
        )
        assert any(is_raw(request) and "FB_USED" in request.query for request in proxy.requests)
        reduced = [request for request in proxy.requests if "max_over_time(DCGM_FI_DEV_FB" in request.query]
        assert bool(reduced) == bool(faults)


def test_the_shortcuts_find_what_short_pods_asked_for_and_suffered(prometheus, start_proxy):
    scene = Scene(prometheus, hours=48, omit=("pod-level", "other-phases"))
    for run in range(20):
        life = {"start": (start := scene.ago(hours=2 * run + 1)), "stop": start + 1200}
        harm = {"oom_events_at": [start + 600], "gpus": [Gpu(decoder=spike(0, 9, start + 300, 60))]}
        scene.pod(
            f"run-{run}", requests={"cpu": run + 1}, **life, **(harm if run == 7 else {"gpus": [Gpu()]})
        )
    for hours, limits in ((30, {"memory": "9Gi", "nvidia.com/gpu": 1}), (10, {"memory": "2Gi"})):
        scene.pod("made-anew", start=scene.ago(hours=hours), stop=scene.ago(hours=hours - 0.3), limits=limits)
    # It was resized in place, and its last two runs ended with different codes.
    start, labels = (
        scene.ago(hours=20) // 7200 * 7200,
        {"namespace": scene.namespace, "pod": "odd", "container": "app"},
    )
    life = {"start": start - 600, "stop": start + 1800}
    scene.telemetry.raw(
        "kube_pod_container_resource_requests",
        labels | {"resource": "cpu"},
        change(8, 2, start - 300),
        **life,
    )
    scene.telemetry.raw(
        "kube_pod_container_resource_limits",
        labels | {"resource": "cpu"},
        8,
        start=start - 600,
        stop=start - 300,
    )
    scene.telemetry.raw("kube_pod_container_resource_limits", labels | {"resource": "memory"}, GIB, **life)
    scene.telemetry.raw(
        "kube_pod_container_status_last_terminated_exitcode", labels, change(137, 1, start + 900), **life
    )

    def is_shortcut(request):
        return bool(re.search(r"\}\[\d{3,}m\w+\]$|\[2\d{3}m.* > 0$", request.query))

    expected = read(scene)
    remade = expected.facts.containers[SeriesKey("made-anew", "app")].size
    assert (remade.memory_limit_bytes, remade.gpu) == (2 * GIB, None)
    odd = expected.facts.containers[SeriesKey("odd", "app")]
    assert (odd.size.cpu_request_cores, odd.size.cpu_limit_cores, odd.exit_code) == (2, None, 137)
    assert len(values(expected, "run-7", Metric.OOM_LIMIT)) == 1
    assert values(expected, "run-7", Metric.GPU_DECODER_PEAK) == pytest.approx([0.09])
    for faults in ((), lambda request: status(413) if is_shortcut(request) else None):
        proxy = start_proxy(prometheus.url, faults=faults)
        found = read(scene, Prometheus(PrometheusAccess(proxy.url), max_query_points=200))
        assert_same_tracks(found, expected)
        assert found.facts == expected.facts
        asked = " ".join(request.query for request in proxy.requests if is_shortcut(request))
        assert all(name in asked for name in ("resource_requests", "DEC_UTIL", "oom_events"))


@pytest.mark.parametrize(("step", "requests"), [(60, 1), (10, 6)])
def test_a_short_window_with_few_samples_reads_a_metric_once(prometheus, start_proxy, step, requests):
    scene = Scene(prometheus, hours=5, step=step)
    scene.pod("steady", cpu=noise(0.2, 3, 1), memory=noise(GIB, 2 * GIB, 1), gpus=[Gpu(util=noise(1, 90, 1))])
    scene.pod("new", cpu=noise(0.2, 3, 2), start=scene.ago(minutes=37))
    whole, proxy = read(scene), start_proxy(prometheus.url)
    window = Window(scene.ago(hours=1) // 900 * 900, scene.telemetry.end)
    found = measure(Prometheus(PrometheusAccess(proxy.url)), scene.namespace, window, load_catalog())
    tracks = (replace(track, usage=track.usage.within(window)) for track in whole.tracks)
    assert_same_tracks(found, replace(whole, tracks=tuple(tracks)))
    of_cpu = [each for each in proxy.requests if "container_cpu" in each.query and "/query" in each.path]
    assert len(of_cpu) == requests


@pytest.mark.parametrize("seed", range(8))
def test_a_counter_reduced_here_is_what_the_server_gives(prometheus, seed):
    """The samples are uneven, and have resets, gaps, lone samples, a NaN, and times on the grid."""
    dice, scene = np.random.default_rng(seed), Scene(prometheus)
    start, interval = (time.time() // 900 - 20) * 900, (10, 30, 60, 120)[seed % 4]
    end = start + 9000 + (0, 1, 180, 300, 301, 600, 745, 899)[seed]
    for pod in range(30):
        jitter = dice.uniform(-0.4, 0.4, 200).round(3) * (pod % 2)
        gaps = np.rint(interval * (dice.choice([1, 1, 1, 1, 1, 1, 2, 12], 200) + jitter) * 1000) / 1000
        times = (start - 1500 + 60 * dice.integers(170) + gaps.cumsum())[: dice.choice([1, 2, 5, 40, 200])]
        counted = (dice.uniform(0, 3, len(times)) * interval * (pod % 7 > 0)).cumsum() + pod % 3 * 1e5
        counted[len(times) // 2 :] -= counted[len(times) // 2] * (pod % 4 == 0)
        counted[3:4] = np.nan if pod == 5 else counted[3:4]
        labels = {"__name__": "seconds_total", "namespace": scene.namespace, "pod": str(pod)}
        prometheus.write([Series(labels, times, counted)])
    client = Prometheus(PrometheusAccess(prometheus.url), max_query_points=500)
    selector = client.selector("seconds_total", f'namespace="{scene.namespace}"')

    def by_pod(replies):
        usages = ((labels["pod"], Usage(first, {Metric.CPU_MEAN: row})) for labels, first, row in replies)
        found = {pod: usage.trimmed() for pod, usage in merged(usages).items()}
        return {pod: usage for pod, usage in found.items() if usage.length}

    for rate in (*(Rate(each, interval) for each in ("mean", "burst", "slope")), Rate("mean", 0, True)):
        steps = [(start + 900, end // 900 * 900, 900), *([(end, end, end % 900)] if end % 900 else [])]
        asked = [RangeQuery(rate(RangeSelector(selector, s, 1)), int(a), int(b), 1) for a, b, s in steps]
        expected = by_pod(chain(*client.query_ranges(asked, None)))
        parts = fetch_raw(client, scene.namespace, selector, Window(start, end), rate.look_back_seconds, 2000)
        found = by_pod(chain(*(part.reduced(rate) for part in parts)))
        assert len(parts) > 1 and len(found) > 8 and found.keys() == expected.keys()
        for pod, usage in expected.items():
            assert found[pod].first_bucket == usage.first_bucket
            rows = (each.get(Metric.CPU_MEAN) for each in (found[pod], usage))
            np.testing.assert_allclose(*rows, rtol=1e-6, atol=1e-9, err_msg=f"{rate} of {pod}")


def test_a_second_of_503s_leaves_no_lasting_cost(short_jobs, start_proxy):
    began, refused, lock = [], [], threading.Lock()

    def outage(request):
        with lock:
            if request.path.endswith("_range") and not began:
                began.append(time.monotonic())
        if began and time.monotonic() < began[0] + 1:
            refused.append(request)
            return status(503)
        return None

    calm = start_proxy(short_jobs.prometheus.url)
    troubled = start_proxy(short_jobs.prometheus.url, faults=outage)
    assert_same_tracks(
        *(read(short_jobs, Prometheus(PrometheusAccess(proxy.url))) for proxy in (troubled, calm))
    )
    assert 0 < len(refused) < 12
    assert len(troubled.requests) == len(calm.requests) + len(refused)


@given(st.integers(1, 50_000), st.integers(1, 3000), st.floats(0, 1), st.integers(1, 10**6))
def test_a_chunk_stays_within_the_budget_of_points(series, steps, share, points):
    length = RangeQuery("up", 900, 900 * steps, series, share_at_once=share).steps_within(points)
    met = min(series * share + series * (1 - share) * length / steps, series)
    assert length == 1 or met * length <= points * (1 + 1e-9)


@given(st.sampled_from([str.lower, str.upper, str.title]))
def test_labels_in_any_case_are_the_same(recase):
    labels = {
        "__name__": "DCGM_FI_DEV_FB_USED",
        "modelName": "7",
        "reason": "OOMKilled",
        "owner_kind": "CronJob",
    }
    assert canonical({recase(key): recase(value) for key, value in labels.items()}) == labels
