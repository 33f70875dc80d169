"""Telemetry that has misled other tools, loaded into a real Prometheus. The right answer must not move."""

import numpy as np
import pytest

from tests.scenarios import manifests
from tests.scenarios.cluster import Scene, advice, codes, gpu_kept, message, profiles
from tests.scenarios.telemetry import GIB, Gpu, change, noise, spike

ASKS = {"requests": {"cpu": "4", "memory": "16Gi"}, "limits": {"memory": "16Gi"}}
SMALLEST = ("1g.5gb", "1g.5gb")


def small(**changes):
    return [Gpu(**{"util": 5, "fb_mib": 3000} | changes)]


def ordinary(prometheus, **telemetry):
    scene = Scene(prometheus, hours=26, **telemetry)
    peak = spike(3000, 8000, scene.ago(hours=20), 120)
    scene.deployment(
        "a", 2, cpu=noise(0.3, 0.9), memory=2 * GIB, gpus=small(util=noise(2, 8), fb_mib=peak), **ASKS
    )
    scene.deployment("b", gpus=small(profile="3g.20gb"), limits={"nvidia.com/mig-3g.20gb": 1})
    scene.deployment("killed", oom_at=scene.ago(hours=3), memory=GIB, limits={"memory": "2Gi"})
    return scene


@pytest.fixture(scope="module")
def clean(prometheus, module_recommend):
    scene = ordinary(prometheus)
    report = scene.report(module_recommend)
    assert profiles(report["a"])[0] == "1g.10gb"
    return scene, report


@pytest.mark.parametrize(
    "form",
    [
        {"label_style": "plain"},
        {"label_style": "legacy"},
        {"label_style": "legacy", "generation": "old"},
        {"generation": "new"},
        {"renamed_at": "half way"},
        {"duplicate": True},
        {"duplicate": True, "label_style": "plain", "renamed_at": "half way"},
    ],
    ids=str,
)
def test_names_labels_and_copies_change_nothing(prometheus, clean, recommend, form):
    scene, expected = clean
    form = form | ({"renamed_at": scene.ago(hours=13, minutes=4)} if "renamed_at" in form else {})
    report = ordinary(prometheus, end=scene.telemetry.end, **form).report(recommend)
    assert advice(report) == advice(expected)
    assert report["a"]["observed"]["running_hours"] == expected["a"]["observed"]["running_hours"]


def test_a_label_picks_one_cluster_out_of_a_shared_store(prometheus, recommend):
    east = Scene(prometheus, hours=3, labels={"cluster": 'ea"st\\'})
    west = Scene(prometheus, namespace=east.namespace, hours=3, labels={"cluster": "west"})
    east.deployment("web", memory=GIB)
    west.deployment("web", memory=9 * GIB)
    west.write()
    assert (
        east.report(recommend, "--cluster-label", 'cluster=ea"st\\')["web"]["observed"]["memory_peak_bytes"]
        == GIB
    )


@pytest.fixture(scope="module")
def report(prometheus, module_recommend):
    scene = Scene(
        prometheus, end=Scene(prometheus).ago(minutes=1) + 7, hours=26
    )  # off the grid, as real ones
    ago = scene.ago

    def with_junk(value, *junk):
        for hours, bad in enumerate(junk, 1):
            value = spike(value, bad, ago(hours=2 * hours, minutes=5), 60)
        return value

    junk = small(
        util=with_junk(5, 2619, 4294967295, 9.2e18, -400),
        engine=with_junk(0.05, 140737488355328),
        dram=0.02,
        power=70,
        fb_mib=with_junk(3000, 2147483632, np.inf, 65535),
    )
    scene.deployment("junk", gpus=junk, memory=with_junk(GIB, 9.2e18), **ASKS)
    hidden = spike(with_junk(3000, 2147483632), 15000, ago(hours=2, minutes=4), 60)
    scene.deployment("peak-beside-junk", gpus=small(fb_mib=hidden), **ASKS)
    for run in range(8):
        start = ago(hours=3 * run + 2, minutes=run)
        util = change(95, 0, start + 601)
        owners = [("Job", f"lingering-{run:05d}")]
        scene.pod(
            f"lingering-{run:05d}-bcdfg",
            owners=owners,
            start=start,
            stop=start + 600,
            gpus=small(util=util, linger=1800),
            **ASKS,
        )
    scene.deployment(
        "half-labelled",
        gpus=small(util=change(None, 5, ago(hours=8)), fb_mib=change(None, 3000, ago(hours=8))),
        **ASKS,
    )
    scene.deployment("unseen", cpu=0.05, limits={"nvidia.com/gpu": 1})
    scene.deployment("stuck-engine", gpus=small(util=99, engine=0, power=350), **ASKS)
    scene.deployment("stuck-util", gpus=small(util=0, engine=0.9, power=350), **ASKS)
    scene.deployment("full", gpus=small(fb_mib=31566, dram=None, mem_copy=2), **ASKS)
    scene.deployment("gke", gpus=small(util=None, engine=None, dram=None, sm=0.05, power=70), **ASKS)
    on_slice = {"limits": {"nvidia.com/mig-3g.20gb": 1}}
    scene.deployment("plateau", gpus=small(profile="3g.20gb", engine=0.33), **on_slice)
    scene.deployment("over-full", gpus=small(profile="3g.20gb", engine=1.05), **on_slice)
    scene.deployment("no-profiling", gpus=small(profile="3g.20gb", engine=None, dram=None), **on_slice)
    for name in ("copy-a", "copy-b"):
        scene.deployment(
            name, gpus=small(uuid=f"GPU-copied-{scene.namespace}", labels={"vgpu": name}), **ASKS
        )
    for name in ("both-a", "both-b"):
        scene.deployment(name, gpus=small(uuid=f"GPU-both-{scene.namespace}"), **ASKS)
    handed = {"uuid": f"GPU-handed-{scene.namespace}"}
    scene.deployment("before", stop=ago(hours=9, minutes=7), gpus=small(linger=1800, **handed), **ASKS)
    scene.deployment("after", start=ago(hours=9, minutes=6), gpus=small(**handed), **ASKS)
    scene.deployment("single", gpus=small(profile="3g.20gb"), limits={"nvidia.com/gpu": 1})
    scene.deployment("invented", gpus=small(model="ACME Z9000"), **ASKS)
    scene.deployment("cache", memory=62 * GIB, rss=6 * GIB, limits={"memory": "64Gi"})
    scene.deployment("oom", memory=GIB, oom_at=[ago(hours=h) for h in range(1, 11)], limits={"memory": "4Gi"})
    scene.deployment(
        "oom-unsampled", cpu=None, memory=None, oom_at=ago(hours=1), restarts=20, limits={"memory": "4Gi"}
    )
    scene.deployment("starved", cpu=2, throttled=0.6, gpus=small(util=10), limits={"cpu": "2"})
    scene.deployment("two-cards", gpus=[Gpu(util=80, fb_mib=9000), Gpu(util=0, fb_mib=0)], **ASKS)
    scene.deployment(
        "gappy", memory=spike(GIB, None, ago(hours=20), 36000), cpu=spike(1, None, ago(hours=20), 36000)
    )
    scene.deployment(
        "rebuilt",
        image="example.invalid/app:1",
        stop=ago(hours=12),
        memory=12 * GIB,
        gpus=small(fb_mib=30000),
        **ASKS,
    )
    scene.replica(
        "rebuilt", 1, image="example.invalid/app:2", start=ago(hours=12), memory=2 * GIB, gpus=small(), **ASKS
    )
    scene.deployment("llm", image="example.invalid/vllm-openai:1", gpus=small(util=20, fb_mib=36900), **ASKS)
    labels = {"namespace": scene.namespace, "pod": "llm-7d9f8b6c5-x0000", "model_name": "m"}
    scene.telemetry.raw("vllm:kv_cache_usage_perc", labels, 0.04).raw("vllm:num_requests_waiting", labels, 0)
    for minute in range(15):
        scene.deployment(
            f"cron-{minute}", cpu=lambda t, at=minute: np.where(t // 60 % 15 == at, 4, 0.01), **ASKS
        )
    later = small(util=change(5, 95, ago(hours=5)), fb_mib=change(3000, 30000, ago(hours=5)), linger=6 * 3600)
    scene.deployment("cadvisor-stops", stop=ago(hours=6), gpus=later, **ASKS)
    for run in range(8):
        job, start = f"failing-{run:05d}", ago(hours=3 * run + 2)
        ended = {"start": start, "stop": start + 1200, "deleted": start + 1500, "ended": "Failed"}
        scene.pod(f"{job}-bcdfg", owners=[("Job", job)], gpus=small(), **ended, **ASKS)
    unnamed = {"exported_container": "", "container": "exporter"}
    scene.deployment("no-container-label", gpus=small(labels=unnamed), **ASKS)
    return scene.report(module_recommend)


def test_cpu_counts_at_whichever_minute_it_is_used(report):
    for minute in range(15):
        assert report[f"cron-{minute}"]["observed"]["cpu_mean_cores"] == pytest.approx(0.276, rel=0.03)
        assert report[f"cron-{minute}"]["cost"]["cpu_request_cores"] >= 0.276


def test_a_gpu_at_work_counts_after_container_metrics_stop(report):
    entry = report["cadvisor-stops"]
    assert (entry["observed"]["gpu_memory_peak_mib"], gpu_kept(entry)) == (30000, True)
    assert "partial-data" in codes(entry)


def test_runs_that_keep_failing_are_not_shrunk_though_they_are_gone(report):
    assert "crash-looping" in codes(report["failing"])
    assert report["failing"]["cost"] == report["failing"]["current"]


def test_the_exporters_container_is_not_taken_for_the_pods(report):
    assert profiles(report["no-container-label"]) == SMALLEST


def test_where_all_metrics_begin_is_not_a_start(report):
    assert not report["junk"]["observed"]["start_seen"]
    assert report["after"]["observed"]["start_seen"]


def test_impossible_values_are_dropped_and_counted(report):
    entry = report["junk"]
    assert profiles(entry) == SMALLEST
    seen = entry["observed"]
    assert (seen["gpu_mean_share"], seen["gpu_peak_share"]) == (0.05, 0.05)
    assert (seen["gpu_memory_peak_mib"], seen["memory_peak_bytes"]) == (3000, GIB)
    assert "bad-samples" in codes(entry)


def test_a_real_peak_in_the_same_bucket_as_junk_survives(report):
    assert report["peak-beside-junk"]["observed"]["gpu_memory_peak_mib"] == 15000


def test_series_that_outlive_their_pod_are_cut_off(report):
    entry = report["lingering"]
    assert entry["observed"]["gpu_mean_share"] == pytest.approx(0.95, abs=0.01)
    assert entry["observed"]["running_hours"] == pytest.approx(8 * 11 / 60, abs=0.01)
    assert gpu_kept(entry)


def test_time_without_a_label_is_unknown_and_not_zero(report):
    seen = report["half-labelled"]["observed"]
    assert seen["gpu_mean_share"] == 0.05
    assert seen["gpu_coverage"] == pytest.approx(8 / 26, abs=0.02)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("unseen", "gpu-metrics-missing"),
        ("no-profiling", "gpu-metrics-missing"),
        ("stuck-engine", "signals-disagree"),
        ("stuck-util", "signals-disagree"),
        ("copy-a", "gpu-shared"),
        ("both-b", "gpu-shared"),
        ("invented", "unknown-gpu"),
        ("starved", "cpu-starved"),
        ("two-cards", "distributed"),
        ("llm", "gpu-memory-preallocated"),
    ],
)
def test_the_gpu_is_kept_with_a_reason_and_never_called_idle(report, name, code):
    entry = report[name]
    assert gpu_kept(entry)
    assert code in codes(entry)
    assert "gpu-idle" not in codes(entry)
    assert not entry["outcomes"]["cost"]["gpu_hours_saved"]


def test_a_card_handed_from_one_pod_to_the_next_is_not_shared(report):
    assert profiles(report["after"]) == profiles(report["before"]) == SMALLEST


def test_memory_comes_from_the_framebuffer_and_not_from_memory_activity(report):
    assert gpu_kept(report["full"])


def test_sm_activity_stands_in_where_it_is_all_there_is(report):
    assert profiles(report["gke"]) == SMALLEST


def test_a_slice_that_may_be_saturated_does_not_shrink(report):
    for name in ("plateau", "over-full"):
        assert set(profiles(report[name])) <= {"3g.20gb", "4g.20gb", None}
    assert "bad-samples" not in codes(report["over-full"])


def test_a_slice_under_the_plain_name_is_recognised_without_nodes(report):
    assert report["single"]["current"]["gpu"] == {
        "resource": "nvidia.com/gpu",
        "count": 1,
        "profile": "3g.20gb",
    }
    assert report["single"]["cost"]["gpu"] == {"resource": "nvidia.com/gpu", "count": 1, "profile": "1g.5gb"}


def test_page_cache_neither_raises_memory_nor_is_cut(report):
    entry = report["cache"]
    assert entry["observed"]["rss_peak_bytes"] == 6 * GIB
    assert entry["cost"]["memory_limit_bytes"] == 64 * GIB


def test_memory_goes_once_above_the_limit_that_failed(report):
    for name in ("oom", "oom-unsampled"):
        assert "oom-killed" in codes(report[name])
        assert 4 * GIB < report[name]["cost"]["memory_limit_bytes"] <= 6 * GIB


def test_a_starved_gpu_gets_more_cpu(report):
    assert report["starved"]["cost"]["cpu_request_cores"] > 2


def test_an_unused_card_is_named(report):
    assert "GPU-" in message(report["two-cards"], "distributed")


def test_a_gap_is_reported(report):
    assert "partial-data" in codes(report["gappy"])
    assert "partial-data" not in codes(report["junk"])


def test_a_new_image_is_sized_on_what_runs_now(report):
    entry = report["rebuilt"]
    assert profiles(entry) == SMALLEST
    assert any("app:2" in finding["message"] for finding in entry["findings"])


def test_vllm_is_advised_from_its_own_metrics(report):
    assert "lower-reservation" in {each["type"] for each in report["llm"]["alternatives"]}


def test_owners_are_inferred_without_kube_state_metrics(prometheus, recommend):
    scene = Scene(prometheus, hours=3, omit="kube-state")
    scene.pod("web-7d9f8b6c5-x2k4q", memory=GIB, gpus=small())
    scene.pod("web-7d9f8b6c5-b7c2d", memory=2 * GIB, gpus=small())
    for run in ("3f9a1c2e", "77b0d1aa", "4567bcdf"):
        scene.pod(f"ml-train-bert-{run}-x2k4q", gpus=small())
    for rank in ("master-0", "worker-0", "worker-1"):
        scene.pod(f"ddp-{rank}", gpus=small())
    report = scene.report(recommend)
    assert report.names == ["ddp", "ml-train-bert", "web"]
    assert report["ml-train-bert"]["observed"]["runs"] == 3
    assert gpu_kept(report["ddp", "Worker"])
    assert (report["web"]["kind"], profiles(report["web"])) == ("Deployment", SMALLEST)
    assert "kube-state-metrics" in message(report.report, "not-checked")


def test_a_kill_takes_its_limit_from_the_pod_where_metrics_lack_it(prometheus, control_plane, recommend):
    scene = Scene(prometheus, control_plane, hours=3, omit="kube_pod_container_resource_limits")
    control_plane.create(manifests.pod(scene.namespace, "killed", **ASKS))
    scene.pod("killed", oom_at=scene.ago(hours=1), **ASKS)
    assert scene.report(recommend)["killed"]["cost"]["memory_limit_bytes"] == 20 * GIB


def test_kube_state_metrics_alone_is_no_metrics(prometheus, recommend):
    scene = Scene(prometheus, hours=3, omit="cadvisor")
    scene.deployment("web", **ASKS)
    result = recommend(*scene.arguments())
    assert (result.code, result.stdout) == (1, "")
    assert "container_memory_working_set_bytes{" in result.stderr
