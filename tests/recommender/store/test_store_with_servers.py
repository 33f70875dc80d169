"""The whole command with --store and --shard, on a real Prometheus and a real API server."""

import json
import time
from datetime import UTC, datetime

import pytest

from models.report import Report
from recommender import pipeline
from recommender.settings import Settings
from recommender.store.documents import DocumentStore
from tests.scenarios import manifests
from tests.scenarios.telemetry import GIB, Gpu, Telemetry, noise, spike
from tests.servers import nodes
from tests.servers.prometheus import Prometheus

DAY = 86400
HELD = {"requests": {"cpu": 8, "memory": "32Gi"}, "limits": {"memory": "32Gi"}}
TEAMS = ("team-a", "team-b", "team-c", "team-d")
WEB = [("ReplicaSet", "web-5d9"), ("Deployment", "web")]


def moment(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def run(now, **settings):
    return pipeline.run(Settings(**settings), moment(now))


def busy(telemetry, namespace):
    """A server, a finished Job and a pod that was killed for memory."""
    card, ago = Gpu(util=noise(2, 9), fb_mib=noise(2000, 3000)), telemetry.ago
    telemetry.pod(namespace, "web-5d9-abcde", owners=WEB, cpu=noise(0.2, 1), gpus=[card], **HELD)
    job = {"owners": [("Job", "train")], "start": ago(hours=20, minutes=7), "stop": ago(hours=4, minutes=2)}
    telemetry.pod(namespace, "train-x7k2p", cpu=3, gpus=[Gpu(util=95, fb_mib=30000)], **job, **HELD)
    database = {"owners": [("StatefulSet", "db")], "oom_at": ago(hours=3, minutes=3)}
    return telemetry.pod(namespace, "db-0", memory=noise(GIB, 2 * GIB), **database, **HELD)


def test_each_later_run_gives_the_report_of_a_run_without_the_store(prometheus, namespace, tmp_path):
    telemetry = busy(Telemetry(hours=30), namespace)
    prometheus.write(telemetry)
    source = {"namespaces": [namespace], "prometheus_url": prometheus.url, "prometheus_only": True}
    now = 0
    for minutes_ago in (400, 243, 184, 60, 59, 0, 500):
        end = telemetry.ago(minutes=minutes_ago)
        now, options = max(end, now + 1), {"end": moment(end), "term": "short"}
        with_store, without = run(now, store=tmp_path, **source, **options), run(now, **source, **options)
        # The store lists the queries behind whole days, and some are sent only when there is a call for them.
        queries = {"namespaces": {0: {"queries"}}}
        assert with_store.model_dump(exclude=queries) == without.model_dump(exclude=queries), minutes_ago
        assert set(with_store.namespaces[0].queries) >= set(without.namespaces[0].queries)
        assert len(without.recommendations) == 3
        assert DocumentStore(tmp_path).latest(Report) == with_store


def test_a_store_written_every_ten_days_sizes_and_backtests_ninety_days_that_prometheus_forgot(
    start_prometheus, recommend, tmp_path
):
    telemetry = Telemetry(time.time() // 900 * 900 - 3600, hours=90 * 24, step=300, omit=["other-phases"])
    monthly = spike(3000, 17000, at=telemetry.ago(days=80), seconds=600)
    telemetry.pod("ml0", "web-5d9-abcde", owners=WEB, cpu=0.5, gpus=[Gpu(util=5, fb_mib=monthly)], **HELD)
    server = start_prometheus("--web.enable-admin-api")
    server.write(telemetry)
    source = {"namespaces": ["ml0"], "prometheus_url": server.url, "prometheus_only": True}
    remembered = run(telemetry.end, window="90d", **source)
    for days_ago in reversed(range(0, 90, 10)):  # test_stored_history.py has ninety daily runs
        run(telemetry.ago(days=days_ago), window="11d", store=tmp_path, **source)

    forget = {"match[]": '{__name__=~".+"}', "end": telemetry.ago(days=15)}
    server._session.post(f"{server.url}/api/v1/admin/tsdb/delete_series", params=forget).raise_for_status()
    (forgetful,) = run(telemetry.end, window="90d", **source).recommendations
    (stored,) = run(telemetry.end, window="90d", store=tmp_path, **source).recommendations
    assert (forgetful.observed.gpu_memory_peak_mib, stored.observed.gpu_memory_peak_mib) == (3000, 17000)
    assert stored.observed.running_hours == pytest.approx(90 * 24, abs=0.25)
    assert stored == remembered.recommendations[0]

    server.stop()
    flags = ["-A", "--store", tmp_path, "--end", telemetry.end_rfc3339, "--prometheus-only", "-o", "json"]
    assert Report(**recommend(*flags, "--window", "90d").json).recommendations == (stored,)
    tested = recommend("backtest", *flags, "--size-on", "60d", "--score-on", "30d").json
    assert [each["name"] for each in tested["workloads"]] == ["web"]


@pytest.fixture(scope="module")
def teams():
    """A Prometheus with four namespaces and no others, for runs with -A."""
    telemetry = Telemetry(hours=26, step=300)
    for name in TEAMS:
        busy(telemetry, name)
    with Prometheus() as server:
        server.write(telemetry)
        yield telemetry, server


def test_shards_at_once_leave_the_report_that_a_single_run_gives(
    teams, own_control_plane, recommend, tmp_path
):
    _, server = teams
    own_control_plane.create(nodes.gpu_node("node-0"))
    for name in TEAMS:
        own_control_plane.create_namespace(name)
        own_control_plane.create(manifests.pod(name, "lab", node="node-0", limits={"nvidia.com/gpu": "1"}))
    flags = ["-A", "--term", "short", "--prometheus-url", server.url, "-o", "json"]
    flags += ["--kubeconfig", own_control_plane.kubeconfig]
    shards = [recommend.start(*flags, "--store", tmp_path, "--shard", f"{index}/3") for index in range(3)]
    outputs = [shard.communicate(timeout=300) for shard in shards]
    assert [shard.returncode for shard in shards] == [0, 0, 0], outputs
    assert all(len(json.loads(stdout)["namespaces"]) < 4 for stdout, _ in outputs)

    (saved,) = DocumentStore(tmp_path).saved(Report)
    merged = DocumentStore(tmp_path).load(saved, Report)
    single = Report(**recommend(*flags, "--end", merged.window.end.isoformat()).json)
    assert merged.model_dump(exclude={"generated_at"}) == single.model_dump(exclude={"generated_at"})
    assert len(merged.namespaces) == len(merged.nodes[0].occupants) == 4


def test_files_from_shards_with_other_namespaces_or_settings_are_not_merged(teams, recommend, tmp_path):
    telemetry, server = teams
    flags = ["--term", "short", "--prometheus-only", "--prometheus-url", server.url, "-o", "json"]
    flags += ["--end", telemetry.end_rfc3339]
    (tmp_path / "0.json").write_text(recommend(*flags, "-A", "--shard", "0/2").stdout)

    def merged_with(*more):
        second = recommend(*flags, *more, "--shard", "1/2").stdout
        return recommend("merge", tmp_path / "0.json", "-", "-o", "json", stdin=second)

    whole = merged_with("-A").json
    assert (len(whole["namespaces"]), "shard_settings" in whole) == (4, False)
    for refused in (merged_with("-n", "team-a"), merged_with("-A", "--max-slowdown", "50%")):
        assert (refused.code, refused.stdout) == (1, "")
        assert "different settings" in refused.stderr
