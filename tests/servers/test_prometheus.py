"""Scenarios, read back through PromQL, give the values that they were built from."""

import numpy as np
import pytest

from tests.scenarios.telemetry import GIB, MIB, Gpu, Telemetry, spike
from tests.servers.prometheus import Series

WEB = [("ReplicaSet", "web-5d9"), ("Deployment", "web")]


@pytest.mark.parametrize("store", ["prometheus", "victoria_metrics"])
def test_usage_reads_back(store, namespace, request):
    server = request.getfixturevalue(store)
    telemetry = Telemetry(hours=6)
    memory = spike(GIB, 3 * GIB, at=telemetry.ago(hours=2), seconds=120)
    limits = {"cpu": "1500m", "memory": "4Gi"}
    for name in ("web-a", "web-b"):
        telemetry.pod(
            namespace, name, owners=WEB, cpu=0.5, memory=memory, throttled=0.25, limits=limits, gpus=[Gpu()]
        )
    server.write(telemetry.pod(namespace, "web-a", "sidecar", cpu=0.125))

    def value(promql):
        promql = promql.replace("APP", 'NS,pod="web-a",container="app"')
        return server.value(promql.replace("NS", f'namespace="{namespace}"'), telemetry.end)

    assert value("rate(container_cpu_usage_seconds_total{APP}[15m])") == pytest.approx(0.5)
    assert value(
        'rate(container_cpu_usage_seconds_total{NS,pod="web-a",container=""}[15m])'
    ) == pytest.approx(0.625)
    assert value("rate(container_cpu_cfs_throttled_periods_total{APP}[15m])") == pytest.approx(2.5)
    assert value("max_over_time(container_memory_working_set_bytes{APP}[6h])") == 3 * GIB
    assert value('kube_pod_container_resource_requests{APP,resource="cpu"}') == 1.5
    assert value('kube_pod_container_resource_limits{APP,resource="nvidia_com_gpu"}') == 1
    assert value('kube_replicaset_owner{NS,replicaset="web-5d9",owner_name="web"}') == 1
    assert value("count(count by (UUID) (DCGM_FI_DEV_FB_USED{exported_NS}))") == 2


@pytest.mark.parametrize(
    ("options", "selector", "expected"),
    [
        ({}, 'DCGM_FI_DEV_GPU_UTIL{exported_namespace="%s",namespace="gpu-operator"}', 5),
        ({"label_style": "plain"}, 'DCGM_FI_PROF_GR_ENGINE_ACTIVE{namespace="%s",pod="p"}', 0.05),
        ({"label_style": "legacy"}, 'dcgm_fb_used{pod_namespace="%s",pod_name="p"}', 3000),
        ({"generation": "new"}, 'DCGM_FI_DEV_FB_USED_BYTES{exported_namespace="%s"}', 3000 * MIB),
        ({"duplicate": True}, 'sum(DCGM_FI_DEV_FB_FREE{exported_namespace="%s"})', 2 * 37960),
        ({"labels": {"cluster": "east"}}, 'kube_pod_info{namespace="%s",cluster="east"}', 1),
        ({"omit": ["dcgm"]}, 'absent({exported_namespace="%s"})', 1),
    ],
)
def test_exporter_variants(prometheus, namespace, options, selector, expected):
    telemetry = Telemetry(hours=1, **options).pod(namespace, "p", gpus=[Gpu(util=5, fb_mib=3000)])
    prometheus.write(telemetry)
    assert prometheus.value(selector % namespace, telemetry.end) == pytest.approx(expected)


def test_a_rename_leaves_one_generation_at_a_time(prometheus, namespace):
    end = 1_750_000_020
    telemetry = Telemetry(end, hours=2, renamed_at=end - 3600)
    prometheus.write(telemetry.pod(namespace, "p", gpus=[Gpu(profile="1g.5gb")]))
    selector = f'{{__name__=~".*(GPU_UTIL|GR_ENGINE).*",exported_namespace="{namespace}"}}'
    for at, name in ((end - 3660, "ACTIVE"), (end - 3600, "UTIL_RATIO")):
        (only,) = prometheus.query(selector, at)
        assert only["metric"]["__name__"] == f"DCGM_FI_PROF_GR_ENGINE_{name}"


def test_a_pod_waits_runs_is_killed_ends_and_goes(prometheus, namespace):
    telemetry = Telemetry(hours=6)
    created, start, oom_at, stop, deleted = (telemetry.ago(hours=hours) for hours in (6, 5, 4, 3, 2))
    life = {"created": created, "start": start, "oom_at": oom_at, "stop": stop, "deleted": deleted}
    prometheus.write(telemetry.pod(namespace, "p", **life, gpus=[Gpu(linger=600)]))
    mine = f'{{namespace="{namespace}"}}'

    def label(promql, name, at):
        return [each["metric"][name] for each in prometheus.query(promql, at)]

    phases = [label(f"kube_pod_status_phase{mine} == 1", "phase", at + 60) for at in life.values()]
    assert phases == [["Pending"], ["Running"], ["Running"], ["Succeeded"], []]
    reason = f"kube_pod_container_status_last_terminated_reason{mine}"
    assert [label(reason, "reason", at) for at in (oom_at - 60, oom_at)] == [[], ["OOMKilled"]]
    assert (
        len(set(label(f'container_memory_rss{{namespace="{namespace}",container="app"}}', "id", oom_at))) == 2
    )
    lingering = f'DCGM_FI_DEV_FB_USED{{exported_namespace="{namespace}"}}'
    assert [label(lingering, "exported_pod", stop + after) for after in (600, 660)] == [["p"], []]


def test_own_flags_apply(start_prometheus):
    server = start_prometheus("--query.max-samples=10")
    server.write([Series({"__name__": "x"}, 1.7e9 + np.arange(100), np.ones(100))])
    with pytest.raises(RuntimeError, match="422"):
        server.query("x[5m]", 1.7e9 + 100)
