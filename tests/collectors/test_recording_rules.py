"""With the chart's recording rules, a run reads the same buckets from far fewer samples."""

import re
import time

import numpy as np
import pytest
import yaml

from collectors.prometheus.client import Prometheus as Client
from collectors.prometheus.transport import PrometheusAccess
from models.usage.buckets import Metric
from tests.collectors.test_prometheus_reading import RESOURCES, assert_same_tracks, read, values
from tests.deploy.recording import record, rule_group
from tests.scenarios.cluster import Scene
from tests.scenarios.telemetry import GIB, Gpu, noise, spike
from tests.servers import processes
from tests.servers.prometheus import Prometheus


@pytest.fixture(scope="module")
def prometheus():
    """A server of its own, since rules evaluate every namespace."""
    with Prometheus() as server:
        yield server


def mixed_scene(prometheus, **options):
    """Steady pods, a rollout, a gap, junk, a slice, an idle card, and one burst of video decoding."""
    scene = Scene(prometheus, hours=30, omit=("pod-level", "other-phases"), **options)

    def service(name, seed, gpu=None, **details):
        gpu = Gpu(**{"util": noise(1, 40, seed), "fb_mib": noise(2000, 9000, seed)} | (gpu or {}))
        usage = {"cpu": noise(0.2, 3, seed), "memory": noise(GIB, 3 * GIB, seed), "gpus": [gpu]}
        scene.deployment(name, **usage | details, **RESOURCES)

    service("steady", 1)
    service("old", 2, stop=scene.ago(hours=11, minutes=7))
    service("new", 3, start=scene.ago(hours=11, minutes=2))
    service("newest", 4, start=scene.ago(minutes=12))
    service("gap", 5, {"util": spike(noise(1, 40, 5), None, scene.ago(hours=9), 4000)})
    service("junk", 6, {"util": spike(noise(1, 40, 6), 2147483632, scene.ago(hours=7), 120)})
    service("slice", 7, {"profile": "3g.20gb"})
    service("idle", 8, {"util": 0}, restarts=1)
    service("video", 9, {"decoder": spike(0, 90, scene.ago(hours=20), 60)})
    return scene


def read_with_rules(scene, start_proxy, **recording):
    """Checks that the rules change no bucket, and returns the long ranges that still read raw samples."""
    expected = read(scene)
    record(scene.prometheus, scene.namespace, scene.telemetry.start, scene.telemetry.end, **recording)
    proxy = start_proxy(scene.prometheus.url)
    found = read(scene, Client(PrometheusAccess(proxy.url)))
    assert_same_tracks(found, expected)
    assert values(found, "video", Metric.GPU_DECODER_PEAK) == pytest.approx([0.9])
    assert any("gpu_rightsizer:" in query for query in found.queries)
    ranges = [request for request in proxy.requests if request.path.endswith("_range")]
    long = (
        each for each in ranges if float(each.params["end"][0]) - float(each.params["start"][0]) > 20 * 3600
    )
    return [request.query for request in long if "gpu_rightsizer:" not in request.query]


def of_all_pods(queries):
    return [query for query in queries if "pod=~" not in query and query.startswith(("max_", "avg_", "rate"))]


@pytest.mark.parametrize(
    ("offset", "options"),
    [
        (0, {}),
        (300, {"generation": "new", "label_style": "plain"}),
        (300.001, {"duplicate": True}),
        (899.999, {"end": time.time() // 900 * 900 - 900}),
    ],
)
def test_rules_at_any_offset_give_the_same_buckets(prometheus, start_proxy, offset, options):
    raw = read_with_rules(mixed_scene(prometheus, **options), start_proxy, offset=offset)
    assert not of_all_pods(raw)
    assert all("> 0" in query for query in raw if "restarts_total" in query)  # of the pod that is gone


@pytest.mark.parametrize(
    "lost",
    [
        pytest.param(lambda labels, hours: hours > 13, id="installed-lately"),
        pytest.param(lambda labels, hours: (hours > 19) & (hours < 21), id="server-was-down"),
        pytest.param(
            lambda labels, hours: (hours > 0) & ("DEC_UTIL" in labels["__name__"]), id="a-rule-fails"
        ),
        pytest.param(lambda labels, hours: (hours > 0) & ("video" in str(labels)), id="a-shard-has-none"),
        pytest.param(lambda labels, hours: (hours > 5) & ("video" in str(labels)), id="a-shard-began-later"),
        pytest.param(lambda labels, hours: (hours < 25) & ("video" in str(labels)), id="a-shard-has-stopped"),
        pytest.param(
            lambda labels, hours: (
                (hours > 8) & (hours < 14) & bool(re.search("steady|old-|new-", str(labels)))
            ),
            id="a-shard-missed-a-rollout",
        ),
        pytest.param(lambda labels, hours: (hours > 1) & (np.arange(len(hours)) % 7 == 3), id="now-and-then"),
    ],
)
def test_what_the_rules_missed_is_read_from_the_raw_samples(prometheus, start_proxy, lost):
    scene = mixed_scene(prometheus)
    read_with_rules(
        scene, start_proxy, kept=lambda labels, times: ~lost(labels, (scene.ago() - times) / 3600)
    )


def test_rules_for_another_scrape_interval_are_not_used_for_cpu(prometheus, start_proxy):
    raw = of_all_pods(read_with_rules(mixed_scene(prometheus), start_proxy, interval_seconds=30))
    assert len(raw) == 2 and all("container_cpu_usage" in query for query in raw)


def test_the_advice_is_the_same(prometheus, recommend):
    scene = mixed_scene(prometheus)
    without = scene.report(recommend, "--window", "30h").report
    record(prometheus, scene.namespace, scene.telemetry.start, scene.telemetry.end)
    with_rules = scene.report(recommend, "--window", "30h").report
    assert "gpu_rightsizer:" in str(with_rules["namespaces"][0]["queries"])
    assert with_rules["recommendations"] == without["recommendations"]
    assert with_rules["totals"] == without["totals"]


def test_a_server_loads_the_rules_and_records_the_last_finished_bucket(tmp_path):
    group = rule_group()
    assert group["interval"] == "15m"
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [group | {"interval": "1s"}]}))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"]}))
    with Prometheus(config=tmp_path / "config.yaml") as server:
        scene = Scene(server, hours=1, end=time.time() // 60 * 60)
        scene.pod("web", gpus=[Gpu(fb_mib=lambda times: times / 900)])
        scene.write()
        recorded = "gpu_rightsizer:DCGM_FI_DEV_FB_USED:max15m[5s]"
        (series,) = processes.wait_for(lambda: server.query(recorded), "the rule's first value")
    at, value = series["values"][-1]
    assert float(value) == (at - 300.001) // 900
