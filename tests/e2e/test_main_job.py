"""`recommend --namespace` on both real servers, against values worked out by hand."""

from datetime import datetime

import pytest

from tests.scenarios import manifests
from tests.scenarios.cluster import Scene, codes, gpu_kept, message, profiles
from tests.scenarios.telemetry import GIB, Gpu, spike
from tests.servers.control_plane import rule

ASKS = {"requests": {"cpu": "4", "memory": "16Gi"}, "limits": {"memory": "16Gi"}}
MODELS = ("cost", "performance")


@pytest.fixture(scope="module")
def scene(prometheus, control_plane):
    scene = Scene(prometheus, control_plane, hours=48)
    at = scene.ago(hours=30, minutes=7)
    scene.deployment("small", 2, cpu=0.5, memory=2 * GIB, gpus=[Gpu(util=5, fb_mib=3000)], **ASKS)
    scene.deployment("just-over", cpu=2, memory=8 * GIB, gpus=[Gpu(util=5, fb_mib=4950)], **ASKS)
    peaks = {
        "memory": spike(2 * GIB, 12 * GIB, at, 120),
        "gpus": [Gpu(util=5, fb_mib=spike(3000, 15000, at, 120))],
    }
    scene.deployment("peaky", **peaks, **ASKS)
    scene.deployment("busy", gpus=[Gpu(util=95, fb_mib=3000)], **ASKS)
    scene.deployment(
        "saturated", gpus=[Gpu(profile="1g.5gb", util=99.6, fb_mib=3000)], limits={"nvidia.com/mig-1g.5gb": 1}
    )
    scene.deployment(
        "roomy-slice",
        gpus=[Gpu(profile="3g.20gb", util=6, fb_mib=2000)],
        limits={"nvidia.com/mig-3g.20gb": 1},
    )
    scene.deployment("uneven", memory=1 * GIB, **ASKS)
    scene.replica("uneven", 1, memory=6 * GIB, stop=scene.ago(hours=20), **ASKS)
    scene.deployment("unused", cpu=0, **ASKS)
    scene.deployment("young", start=scene.ago(minutes=20), **ASKS)
    scene.deployment("exact", requests={"cpu": "300m", "memory": "129e6"}, limits={"memory": "1500M"})
    for make in (manifests.statefulset, manifests.daemonset, manifests.cronjob, manifests.pod):
        control_plane.create(make(scene.namespace, make.__name__, **ASKS))
    scene.pod("statefulset-0", owners=[("StatefulSet", "statefulset")], **ASKS)
    scene.pod("daemonset-k2x9z", owners=[("DaemonSet", "daemonset")], **ASKS)
    scene.pod("pod", **ASKS)
    for run in range(4):
        job, start = f"cronjob-2990000{run}", scene.ago(hours=10 * run + 5, minutes=3)
        owners = [("Job", job), ("CronJob", "cronjob")]
        scene.pod(f"{job}-b7c2d", owners=owners, start=start, stop=start + 1740, cpu=1, **ASKS)
    return scene


@pytest.fixture(scope="module")
def report(scene, module_recommend):
    return scene.report(module_recommend)


def test_a_sliver_of_a_card_gets_the_smallest_slice(report):
    for model in MODELS:
        assert report["small"][model]["gpu"] == {
            "resource": "nvidia.com/mig-1g.5gb",
            "count": 1,
            "profile": "1g.5gb",
        }


def test_a_slice_is_judged_by_its_usable_memory_and_not_its_name(report):
    assert profiles(report["just-over"]) == ("1g.10gb", "1g.10gb")


def test_a_two_minute_peak_in_two_days_is_respected(report):
    entry = report["peaky"]
    assert entry["observed"]["memory_peak_bytes"] == 12 * GIB
    assert entry["observed"]["gpu_memory_peak_mib"] == 15000
    assert entry["cost"]["gpu"]["profile"] == "3g.20gb"
    assert entry["performance"]["gpu"]["profile"] in ("3g.20gb", None)
    assert all(entry[model]["memory_limit_bytes"] > 12 * GIB for model in MODELS)


def test_a_busy_card_is_kept(report):
    assert gpu_kept(report["busy"])


def test_slices_move_up_and_down(report):
    assert all(profile not in ("1g.5gb", "1g.10gb") for profile in profiles(report["saturated"]))
    assert profiles(report["roomy-slice"]) == ("1g.5gb", "1g.5gb")


def test_containers_that_share_a_name_are_not_merged(report):
    for name, cores, size in (("small", 0.5, 2 * GIB), ("just-over", 2, 8 * GIB)):
        assert report[name]["observed"]["memory_peak_bytes"] == size
        assert report[name]["observed"]["cpu_mean_cores"] == pytest.approx(cores, rel=0.01)
        assert cores <= report[name]["cost"]["cpu_request_cores"] <= 1.35 * cores
        assert size < report[name]["cost"]["memory_request_bytes"] <= 1.35 * size


def test_a_replica_that_is_gone_still_sets_the_peak(report):
    assert report["uneven"]["observed"]["memory_peak_bytes"] == 6 * GIB
    assert report["uneven"]["observed"]["running_hours"] == pytest.approx(48 + 28, abs=0.1)


def test_running_hours_count_each_pod_and_only_while_it_ran(report):
    assert report["small"]["observed"]["running_hours"] == pytest.approx(96, abs=0.1)
    runs = report["cronjob"]["observed"]
    assert (runs["running_hours"], runs["runs"]) == (2, 4)
    assert runs["cpu_mean_cores"] == pytest.approx(1, rel=0.02)


def test_each_built_in_kind_is_reported_on_its_top_owner(report):
    kinds = {name: report[name]["kind"] for name in ("statefulset", "daemonset", "cronjob", "pod", "small")}
    assert list(kinds.values()) == ["StatefulSet", "DaemonSet", "CronJob", "Pod", "Deployment"]
    assert all(report[name]["cost"]["memory_request_bytes"] < GIB for name in kinds if name != "small")
    assert len(report.all) == 14


def test_a_measured_zero_gets_a_floor(report):
    assert 0 < report["unused"]["cost"]["cpu_request_cores"] <= 0.1


def test_twenty_minutes_are_too_few(report):
    entry = report["young"]
    assert entry["cost"] == entry["performance"] == entry["current"]
    assert "21 min" in message(entry, "too-little-data")


def test_current_sizes_are_read_exactly(report):
    current = report["exact"]["current"]
    assert list(current.values()) == [0.3, None, 129_000_000, 1_500_000_000, None]


def test_the_report_says_how_much_of_the_window_is_covered(scene, report):
    covered = {
        key: datetime.fromisoformat(value).timestamp()
        for key, value in report.report["namespaces"][0]["covered"].items()
    }
    assert covered == {"start": pytest.approx(scene.telemetry.start, abs=900), "end": scene.telemetry.end}


def test_the_biggest_gpu_saving_comes_first(report):
    assert report.all[0]["name"] == "small"


def test_the_table_fits_and_progress_stays_off_stdout(scene, recommend):
    result = recommend(*scene.arguments())
    assert max(map(len, result.stdout.splitlines())) <= 100
    assert "1g.5gb" in result.stdout
    assert f"Reading {scene.namespace}" in result.stderr
    assert "Reading" not in result.stdout


def test_explain_gives_queries_that_prometheus_answers(scene, report, recommend):
    assert "max_over_time(DCGM_FI_DEV_FB_USED{" in recommend("explain", "small", *scene.arguments()).stdout
    queries = report.report["namespaces"][0]["queries"]
    assert sum(bool(scene.prometheus.query(query, scene.telemetry.end)) for query in queries) >= 8


def test_a_past_window_leaves_out_later_and_earlier_peaks(scene, recommend):
    assert scene.report(recommend, "--window", "29h")["peaky"]["observed"]["memory_peak_bytes"] == 2 * GIB
    past = scene.report(recommend, "--end", scene.rfc3339(hours=30, minutes=8))
    assert past["peaky"]["observed"]["memory_peak_bytes"] == 2 * GIB
    included = scene.report(recommend, "--end", scene.rfc3339(hours=30, minutes=7))
    assert included["peaky"]["observed"]["memory_peak_bytes"] == 12 * GIB


def test_prometheus_alone_gives_the_same_sizes_and_says_what_it_could_not_check(scene, report, recommend):
    alone = scene.report(recommend, "--prometheus-only")
    assert "autoscalers" in message(alone.report, "not-checked")
    assert alone.names == report.names
    for name in ("small", "peaky", "saturated", "cronjob"):
        assert [alone[name][key] for key in ("current", *MODELS)] == [
            report[name][key] for key in ("current", *MODELS)
        ]


def test_the_namespace_comes_from_the_context(scene, recommend):
    account = scene.api.service_account(scene.namespace, [rule("list", "pods")])
    result = recommend(*scene.arguments(account=account)[2:], "-o", "json")
    assert {entry["namespace"] for entry in result.json["recommendations"]} == {scene.namespace}


def test_a_reading_stands_beside_history_and_alone_shrinks_nothing(
    prometheus, control_plane, metrics_api, recommend
):
    scene = Scene(prometheus, control_plane, hours=3)
    for name in ("known", "new"):
        control_plane.create(manifests.pod(scene.namespace, name, **ASKS))
        metrics_api.set_pod(scene.namespace, name, {"app": {"cpu": "250000000n", "memory": "524288Ki"}})
    scene.pod("known", **ASKS)
    report = scene.report(recommend)
    reading = {"cpu_cores": 0.25, "memory_bytes": GIB // 2}
    assert report["known"]["observed"]["reading"] == report["new"]["observed"]["reading"] == reading
    assert "snapshot-only" in codes(report["new"]) - codes(report["known"])
    alone = recommend("-n", scene.namespace, "--kubeconfig", control_plane.kubeconfig, "-o", "json").json
    for entry in alone["recommendations"]:
        assert "snapshot-only" in codes(entry)
        assert entry["cost"] == entry["current"]
    metrics_api.failure = 503
    assert "pods.metrics.k8s.io" in message(scene.report(recommend).report, "not-checked")


def test_a_second_run_after_applying_says_no_change(prometheus, control_plane, recommend):
    scene = Scene(prometheus, control_plane, hours=30)
    scene.deployment("web", cpu=0.5, memory=2 * GIB, gpus=[Gpu(util=5, fb_mib=3000)], **ASKS)
    size = scene.report(recommend)["web"]["performance"]
    resources = {
        "requests": {"cpu": str(size["cpu_request_cores"]), "memory": str(size["memory_request_bytes"])},
        "limits": {"memory": str(size["memory_limit_bytes"]), size["gpu"]["resource"]: "1"},
    }
    change = [{"op": "replace", "path": "/spec/template/spec/containers/0/resources", "value": resources}]
    control_plane.patch(control_plane.path("Deployment", "web", scene.namespace), change)
    again = scene.report(recommend)["web"]
    assert again["performance"] == again["current"] == size
