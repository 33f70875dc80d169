"""The latency that is read from a real Prometheus, and what reading it costs."""

import numpy as np
import pytest

from collectors.prometheus.client import Prometheus
from collectors.prometheus.namespace import measure
from collectors.prometheus.transport import PrometheusAccess
from models.devices.catalog import load_catalog
from models.usage.buckets import Metric, latency_by
from models.usage.latency import LatencyLimit
from tests.collectors.test_prometheus_reading import read, values, window_of
from tests.scenarios.cluster import Scene
from tests.scenarios.latency import record_requests
from tests.scenarios.telemetry import Gpu

QUERY = 'own_latency_seconds{namespace="$namespace"}'


def served(prometheus, server, seconds, per_second=1.0, gpus=1, **telemetry):
    scene = Scene(prometheus, hours=3, **telemetry)
    scene.pod("web", gpus=[Gpu()] * gpus)
    scene.pod("web", "queue-proxy")
    record_requests(scene.telemetry, server, scene.namespace, "web", seconds, per_second)
    return scene


def latency(scene):
    """Leaves out the bucket at each end, which is only partly covered."""
    return values(read(scene), "web", Metric.LATENCY)[1:-1]


def holders(measured, metric=Metric.LATENCY):
    return {(track.pod, track.container) for track in measured.tracks if metric in track.usage.series}


def with_queries(scene, *queries):
    limits = [LatencyLimit(max_latency="1s", query=query) for query in queries]
    client = Prometheus(PrometheusAccess(scene.prometheus.url))
    return measure(client, scene.namespace, window_of(scene), load_catalog(), limits)


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ("vllm", 0.5 + 0.95 * 0.3),
        ("triton", 0.62),
        ("knative", 0.6 + 0.95 * 0.1),
        ("knative-otel", 0.5 + 0.95 * 0.25),
        ("knative-pushed", 0.5 + 0.95 * 0.25),
    ],
)
def test_each_server_gives_seconds_to_the_container_with_the_gpu(prometheus, server, expected):
    scene = served(prometheus, server, 0.62)
    assert latency(scene) == pytest.approx([expected] * 11)
    assert holders(read(scene)) == {("web", "app")}


@pytest.mark.parametrize("server", ["vllm", "triton"])
def test_victoria_metrics_gives_the_same(prometheus, victoria_metrics, server):
    expected, found = (latency(served(store, server, 0.62)) for store in (prometheus, victoria_metrics))
    assert found == pytest.approx(expected)


def test_with_no_gpu_it_goes_to_each_container(prometheus):
    assert holders(read(served(prometheus, "knative", 0.62, gpus=0))) == {
        ("web", "app"),
        ("web", "queue-proxy"),
    }


def test_the_mean_stands_beyond_the_last_bound_of_a_histogram(prometheus):
    assert latency(served(prometheus, "knative-otel", 40)) == pytest.approx([40] * 11)


@pytest.mark.parametrize("per_second", [0, 15 / 900])
def test_a_handful_of_requests_is_unknown_even_if_scraped_twice(prometheus, per_second):
    assert not holders(read(served(prometheus, "vllm", 9, per_second, duplicate=True)))


def test_statuses_are_pooled_and_the_slowest_model_stands(prometheus):
    scene = served(prometheus, "knative", 0.1, 10)
    record_requests(scene.telemetry, "knative", scene.namespace, "web", 1, 0.1, {"response_code": "504"})
    assert latency(scene).max() < 0.11
    scene = served(prometheus, "triton", 0.1, 10)
    record_requests(scene.telemetry, "triton", scene.namespace, "web", 2, 0.1, {"model": "large"})
    assert latency(scene) == pytest.approx([2] * 11)


def test_it_costs_two_queries_for_a_histogram_and_none_without_series(prometheus):
    plain = Scene(prometheus, hours=3)
    plain.pod("web", gpus=[Gpu()])
    plain.pod("web", "queue-proxy")
    without, with_series = (read(scene).queries for scene in (plain, served(prometheus, "vllm", 1)))
    assert not any("increase(" in query for query in without)
    assert len(with_series) == len(without) + 2


def own_latency(prometheus, seconds):
    scene = Scene(prometheus, hours=3)
    scene.pod("web")
    scene.telemetry.raw("own_latency_seconds", {"namespace": scene.namespace, "pod": "web"}, seconds)
    scene.write()
    return scene


def test_a_query_that_reaches_other_namespaces_gives_only_this_ones_series(prometheus):
    scene, other = own_latency(prometheus, 0.2), own_latency(prometheus, 7)
    wide = f'{QUERY} or own_latency_seconds{{namespace="{other.namespace}"}} # both'
    measured = with_queries(scene, wide, f"3 * {QUERY}", f"0 * {QUERY}", f"{QUERY} / 0")
    assert np.unique(values(measured, "web", latency_by(wide))) == pytest.approx([0.2])
    assert np.unique(values(measured, "web", latency_by(f"3 * {QUERY}"))) == pytest.approx([0.6])
    assert not holders(measured, latency_by(f"0 * {QUERY}")) | holders(measured, latency_by(f"{QUERY} / 0"))
    assert measured.findings == ()


@pytest.mark.parametrize(
    ("query", "problem"),
    [
        (f"rate({QUERY}", "refused by Prometheus (400)"),
        (f"scalar({QUERY})", "refused by Prometheus (400)"),
        (f"sum({QUERY})", "without the labels"),
        (f"{QUERY} * on (pod) own_latency_seconds", "refused by Prometheus (422)"),
    ],
)
def test_a_broken_query_is_a_finding_that_quotes_no_other_namespace(prometheus, query, problem):
    scene, other = own_latency(prometheus, 0.2), own_latency(prometheus, 7)
    measured = with_queries(scene, QUERY, query)
    (finding,) = measured.findings
    assert finding.code == "latency-unchecked"
    assert "table 2" in finding.message
    assert problem in finding.message
    assert other.namespace not in finding.message
    assert holders(measured, latency_by(QUERY)) == {("web", "app")}
