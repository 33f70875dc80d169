"""The dashboard over a run on the real Prometheus and API server, and what is copied from it."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest

from models.devices.requests import read_size
from models.sizes import Size
from tests.dashboards.clients import InProcess
from tests.dashboards.test_pages import names
from tests.recommender.applying.test_reclaim import Team
from tests.scenarios import manifests
from tests.scenarios.cluster import Scene
from tests.scenarios.signals import change, spike
from tests.scenarios.telemetry import GIB, Gpu
from tests.servers import binaries
from tests.servers.nodes import gpu_node
from tests.servers.processes import WAIT_TIMEOUT_S

ASKS = {"requests": {"cpu": "4", "memory": "16Gi"}, "limits": {"memory": "16Gi"}}
SLIVER = {"util": 5, "fb_mib": 3000}
UNUSED = {"util": 0, "fb_mib": 500}


def on(node):
    product = {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-3g.20gb"} if node == "single" else {}
    return {"node": node, "pod_spec": {"nodeSelector": {"pool": node, **product}}}


@pytest.fixture(scope="module")
def scene(prometheus, own_control_plane):
    for name, layout, strategy in (
        ("mixed", [{"1g.5gb": 7}, {}, {}, {}, {}], "mixed"),
        ("single", {"3g.20gb": 2}, "single"),
    ):
        own_control_plane.create(gpu_node(name, mig=layout, strategy=strategy, labels={"pool": name}))
    own_control_plane.create(
        gpu_node("small", mig={"1g.5gb": 7}, strategy="single", labels={"pool": "single"})
    )
    scene = Scene(prometheus, own_control_plane, hours=26)
    memory, early = spike(2 * GIB, 6 * GIB, scene.ago(hours=9, minutes=7), 120), scene.ago(hours=2)
    scene.deployment("mixed", cpu=0.5, memory=memory, gpus=[Gpu(**SLIVER)], **on("mixed"), **ASKS)
    scene.deployment("single", gpus=[Gpu(profile="3g.20gb", **SLIVER)], **on("single"), **ASKS)
    scene.deployment("idle", gpus=[Gpu(**UNUSED)], **on("mixed"))
    scene.deployment("unscraped", gpus=[Gpu(**UNUSED)], stop=early, **on("mixed"))
    lost = Gpu(util=change(0, None, early), fb_mib=change(500, None, early), encoder=None, decoder=None)
    scene.deployment("exporter-down", gpus=[lost], **on("mixed"))
    return scene


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def report(scene, store, module_recommend):
    return scene.report(module_recommend, "--store", store)


@pytest.fixture(scope="module")
def dashboard(report, store):
    return InProcess(store=store)


def paste(scene, command):
    """Runs a command in a shell, exactly as it was copied."""
    with tempfile.TemporaryDirectory() as home:  # for kubectl's cache
        path = f"{Path(binaries.binary('kubectl')).parent}:{os.environ['PATH']}"
        env = {"PATH": path, "HOME": home, "KUBECONFIG": str(scene.api.kubeconfig)}
        result = subprocess.run(command, shell=True, env=env, capture_output=True, timeout=WAIT_TIMEOUT_S)
    assert result.returncode == 0, result.stderr


def test_charts_draw_what_prometheus_held(dashboard):
    drawn = {
        chart["title"]["text"]: [row["peak"] for row in chart["layer"][-1]["data"]["values"] if row["peak"]]
        for chart in dashboard.visit("workload?name=mixed").charts
    }
    peaks = {"GPU activity": 5, "GPU memory": 3000 / 1024, "CPU": 0.5, "Memory": 6}
    assert {title: max(values) for title, values in drawn.items()} == pytest.approx(peaks, rel=0.01)
    assert sorted(set(drawn["Memory"])) == [2, 6]


def test_a_limited_views_patch_equals_the_full_views(dashboard, scene, store):
    limited = InProcess(store=store, namespaces=[scene.namespace])
    full, own = (server.visit("workload?name=single") for server in (dashboard, limited))
    assert ("Limited to" in own.text, "MIG-1g.5gb" in own.to_copy[0]) == (True, True)
    assert own.to_copy == full.to_copy


@pytest.mark.parametrize(
    ("name", "gpu", "product"),
    [
        ("mixed", "nvidia.com/mig-1g.5gb", None),
        ("single", "nvidia.com/gpu", "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"),
    ],
)
def test_a_copied_patch_applies(dashboard, scene, report, name, gpu, product):
    patch = dashboard.visit(f"workload?name={name}").to_copy[0]
    paste(scene, f"kubectl -n {scene.namespace} patch deployment {name} --patch {shlex.quote(patch)}")
    pod = scene.api.get("Deployment", name, scene.namespace)["spec"]["template"]["spec"]
    resources = pod["containers"][0]["resources"]
    size, advised = read_size(resources), Size.model_validate(report[name]["performance"])
    assert (
        size.model_copy(update={"gpu": advised.gpu})
        == advised
        != Size.model_validate(report[name]["current"])
    )
    assert resources["limits"].keys() == {"memory", gpu}
    assert (pod["nodeSelector"]["pool"], pod["nodeSelector"].get("nvidia.com/gpu.product")) == (name, product)


def test_a_copied_command_stops_what_is_idle_and_lost_metrics_are_no_all_clear(
    dashboard, scene, store, module_recommend
):
    page = dashboard.visit("idle")
    assert (names(page)[0], sorted(names(page)[1:])) == ("idle", ["exporter-down", "unscraped"])
    paste(scene, page.to_copy[1])
    assert scene.api.get("Deployment", "idle", scene.namespace)["spec"]["replicas"] == 0
    scene.report(module_recommend, "--store", store)
    page = dashboard.visit("idle")
    assert "no other GPU was found idle" in page.text
    assert sorted(names(page)) == ["exporter-down", "unscraped"]
    overview = dashboard.visit().text
    assert ("recommend reclaim" in overview, "Saved so far: 0 GPU-hours" in overview) == (False, True)


def test_the_snooze_keeps_reclaim_off_that_one_and_the_stop_stops_that_one(
    prometheus, control_plane, tmp_path
):
    team = Team(prometheus, control_plane, tmp_path)
    for name in ("kept", "left", "stopped"):
        team.notebook(name)
    for name in (runs := ("sweep-x7k2p", "sweep-b4c9d")):  # their one entry has the name of neither
        team.job(name)
    team.make_report()
    assert len(team.reclaim("--yes").states) == 5
    team.make_due()
    team.make_report()
    page = InProcess(report=team.report).visit("idle")
    snoozes, stops = (dict(zip(names(page), page.to_copy[start::2], strict=True)) for start in (0, 1))
    for command in (snoozes["kept"], snoozes["sweep"], stops["stopped"]):
        paste(team.scene, command)

    def stopped():
        return {name for name in team.objects if "kubeflow-resource-stopped" in team.annotations(name)}

    assert stopped() == {"stopped"}
    team.reclaim("--yes")
    assert stopped() == {"stopped", "left"}
    assert [team.live(name)["spec"]["suspend"] for name in runs] == [False, False]


def test_the_restore_command_restores_that_one_container_and_no_other(
    prometheus, control_plane, recommend, tmp_path
):
    scene, small = Scene(prometheus, control_plane, hours=60), "nvidia.com/mig-1g.5gb"
    cut = scene.ago(hours=12)
    for name in ("ocr", "other"):
        earlier = {"limits": {"nvidia.com/gpu": 1}, "gpus": [Gpu(util=30, fb_mib=3000)]}
        now = {"limits": {small: 1}, "gpus": [Gpu(profile="1g.5gb", util=100, fb_mib=3000)]}
        scene.replica(name, 0, stop=cut, requests={"cpu": "4"}, **earlier)
        scene.replica(name, 1, start=cut, requests={"cpu": "2"}, **now)
        containers = [
            manifests.container("proxy", requests={"cpu": "1"}),
            manifests.container("app", requests={"cpu": "2", small: 1}, limits={small: 1}),
        ]
        control_plane.create(manifests.deployment(scene.namespace, name, containers=containers))
    scene.report(recommend, "--store", tmp_path / "store")
    page = InProcess(store=tmp_path / "store").visit("changes")

    def specs():
        return {
            each["metadata"]["name"]: each["spec"]
            for each in control_plane.list("Deployment", scene.namespace)
        }

    expected = specs()
    restored = {"requests": {"cpu": "2"}, "limits": {"nvidia.com/gpu": "1"}}
    expected["ocr"]["template"]["spec"]["containers"][1]["resources"] = restored
    paste(scene, dict(zip(names(page), page.to_copy, strict=True))["ocr"])
    assert specs() == expected
