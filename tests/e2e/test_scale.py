"""Many pods, small servers and another metrics store. Counts are tested here; times are in benchmarks."""

import re
import subprocess
import sys

import pytest

from tests.scenarios import manifests
from tests.scenarios.cluster import Scene, advice, profiles
from tests.scenarios.telemetry import GIB, Gpu, noise, spike

ASKS = {"requests": {"cpu": "4", "memory": "16Gi"}, "limits": {"memory": "16Gi"}}


def varied(server, count=3, **telemetry):
    scene = Scene(server, **{"hours": 26} | telemetry)
    for index in range(count):
        gpu = Gpu(
            util=noise(2, 12, index), fb_mib=spike(3000, 4000 * (index % 3) + 3000, scene.ago(hours=9), 120)
        )
        scene.deployment(
            f"web-{index}",
            2,
            cpu=noise(0.2, 1.5, index),
            memory=noise(GIB, 3 * GIB, index),
            gpus=[gpu],
            **ASKS,
        )
    scene.deployment("killed", oom_at=scene.ago(hours=2, minutes=3), limits={"memory": "2Gi"})
    scene.deployment("junk", gpus=[Gpu(util=spike(5, 2619, scene.ago(hours=2, minutes=5), 60), fb_mib=3000)])
    for run in range(4):
        job, start = f"train-{run:05d}", scene.ago(hours=2 * run + 1, minutes=7 * run)
        gpu = Gpu(util=10, fb_mib=6000, linger=300)
        scene.pod(
            f"{job}-x2k4q", owners=[("Job", job)], start=start, stop=start + 2400, cpu=1, gpus=[gpu], **ASKS
        )
    return scene


def measured(entry):
    return {name: float(value) for name, value in entry["observed"].items() if value is not None}


def test_queries_do_not_grow_with_the_number_of_workloads(prometheus, start_proxy, recommend):
    counts, end = [], None
    for workloads in (2, 30):
        proxy, scene = start_proxy(prometheus.url), varied(prometheus, workloads, hours=10, end=end)
        scene.report(recommend, "--window", "10h", url=proxy.url)
        counts.append(len(proxy.requests))
        end = scene.telemetry.end
    assert counts[0] == counts[1]


def test_a_small_sample_budget_gives_the_same_report(prometheus, start_prometheus, start_proxy, recommend):
    scene = varied(prometheus)
    tight = varied(start_prometheus("--query.max-samples=400"), end=scene.telemetry.end)
    expected = advice(scene.report(recommend, "--window", "2d"))
    assert advice(tight.report(recommend, "--window", "2d")) == expected
    proxy = start_proxy(prometheus.url)
    assert (
        advice(scene.report(recommend, "--window", "2d", "--max-query-points", 200, url=proxy.url))
        == expected
    )
    spans = [
        int(request.params["end"][0]) - int(request.params["start"][0])
        for request in proxy.requests
        if request.path.endswith("_range") and "max_over_time(DCGM_FI_DEV_FB_USED" in request.query
    ]
    assert (max(spans) / 900 + 1) * 7 <= 200  # seven GPUs are held throughout


def test_a_sample_budget_too_small_for_one_step_is_named(start_prometheus, recommend):
    scene = varied(start_prometheus("--query.max-samples=5"), hours=10)
    result = recommend(*scene.arguments())
    assert (result.code, result.stdout) == (1, "")
    assert "raise --query.max-samples" in result.stderr


def test_a_window_past_the_limit_on_steps_is_cut_up(prometheus, recommend):
    scene = Scene(prometheus, hours=24 * 130, step=900, omit=("kube-state", "pod-level"))
    scene.pod("old", memory=spike(GIB, 5 * GIB, scene.ago(days=125), 900))
    assert scene.report(recommend, "--window", "130d")["old"]["observed"]["memory_peak_bytes"] == 5 * GIB


def test_1500_finished_pods_behind_a_short_url_limit(start_prometheus, start_proxy, recommend):
    scene = Scene(start_prometheus(), hours=30, label_style="plain", omit=("pod-level", "other-phases"))
    for run in range(1500):
        job, start = f"score-{run:08x}", scene.ago(minutes=run + 10)
        gpu = Gpu(util=5, fb_mib=8000 if run == 700 else 3000)
        scene.pod(
            f"{job}-x2k4q", owners=[("Job", job)], start=start, stop=start + 240, cpu=1, gpus=[gpu], **ASKS
        )
    proxy = start_proxy(scene.prometheus.url, tenancy=True, max_url_length=4096)
    (entry,) = scene.report(recommend, "--window", "30h", url=proxy.url).all
    assert (entry["name"], entry["observed"]["runs"], entry["observed"]["running_hours"]) == (
        "score",
        1500,
        125,
    )
    assert profiles(entry)[0] == "1g.10gb"
    assert 1 <= entry["cost"]["cpu_request_cores"] <= 1.35
    assert len(proxy.requests) < 60


def test_long_lists_are_paged(prometheus, control_plane, recommend):
    scene = Scene(prometheus, control_plane, hours=2)
    scene.deployment("web")
    for index in range(510):
        control_plane.create(manifests.cronjob(scene.namespace, f"nightly-{index}"))
    assert len(scene.report(recommend).all) == 511


@pytest.mark.parametrize("offset", [0, 427], ids=["on the grid", "off the grid"])
def test_victoria_metrics_gives_the_same_report(prometheus, victoria_metrics, recommend, offset):
    end = Scene(prometheus).ago(hours=1) // 900 * 900 + offset
    expected, found = (varied(server, end=end).report(recommend) for server in (prometheus, victoria_metrics))
    assert advice(found) == advice(expected)
    for ours, theirs in zip(found.all, expected.all, strict=True):
        assert measured(ours) == pytest.approx(measured(theirs), rel=1e-3)


def test_a_run_loads_no_library_that_it_does_not_use(prometheus, recommend):
    program = (
        "import sys; from recommender.cli.main import main; main(); print(*sys.modules, file=sys.stderr)"
    )
    arguments = map(str, (*varied(prometheus, hours=10).arguments(), "-o", "json"))
    env = {name: str(value) for name, value in recommend.env.items()}
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments],
        capture_output=True,
        text=True,
        env=env,
        cwd=recommend.cwd,
    )
    assert "web-0" in done.stdout
    assert not re.search(r" (pandas|scipy|streamlit|pyarrow|kubernetes) ", done.stderr)
