"""Pods that share a card are judged by their own series, from each source that has any."""

import pytest

from tests.scenarios.cluster import Scene, advice, codes, gpu_kept, message
from tests.scenarios.signals import sample
from tests.scenarios.telemetry import MIB, Gpu, change
from tests.servers.nodes import gpu_node

MODEL, MEMORY, CORES = "NVIDIA L40S", "nvidia.com/gpumem", "nvidia.com/gpucores"
SOURCES = ("hami", "older-hami", "kai", "dcgm")
NAMES = {
    "hami": ("hami_container_device_utilization_ratio", "hami_vgpu_memory_used_bytes"),
    "older-hami": ("Device_utilization_desc_of_container", "vGPU_device_memory_usage_in_bytes"),
    "kai": ("gpu_fractioning_gpu_sm_utilization_percent", "gpu_fractioning_gpu_memory_used_bytes"),
}


class SharedCard:
    """One card of a scene. Each pod has its own series from `source`, and the card has what it is told."""

    def __init__(self, scene, source, name):
        self.scene, self.source, self.uuid = scene, source, f"GPU-{scene.namespace}-{name}"
        self.util = 0

    def shows(self, util, fb_mib, **more):
        self.util = util
        self.scene.telemetry.unallocated_gpu(
            self.scene.namespace, Gpu(MODEL, util, fb_mib=fb_mib, uuid=self.uuid, **more)
        )
        return self

    def pod(self, name, util, fb_mib, mib=8192, cores=30, namespace=None, **details):
        scene, pod = self.scene, f"{name}-7d9f8b6c5-x0000"
        if namespace is None:
            limits = {"nvidia.com/gpu": 1, MEMORY: mib, CORES: cores}
            scene.deployment(name, **{"limits": limits, "cpu": 0.005} | details)
        holder = {"namespace": namespace or scene.namespace, "pod": pod, "container": "app"}
        if self.source == "dcgm":
            labels = holder | {"UUID": self.uuid, "gpu": "0", "modelName": MODEL, "vgpu": "1"}
            own = labels | {"pod_uid": pod}
            scene.telemetry.raw("DCGM_FI_DEV_GPU_UTIL", own, util).raw("DCGM_FI_DEV_FB_USED", own, fb_mib)
            scene.telemetry.raw("DCGM_FI_PROF_GR_ENGINE_ACTIVE", labels, lambda t: sample(self.util, t) / 100)
            return
        labels = {
            "hami": holder | {"device_uuid": self.uuid},
            "older-hami": dict(zip(("podnamespace", "podname", "ctrname"), holder.values(), strict=True))
            | {"deviceuuid": self.uuid, "namespace": "kube-system", "pod": "hami-device-plugin-x"},
            "kai": holder | {"gpu_uuid": self.uuid, "gpu": "0", "container": "metricsd"},
        }[self.source]
        activity, memory = NAMES[self.source]
        scene.telemetry.raw(activity, labels, util).raw(memory, labels, lambda t: sample(fb_mib, t) * MIB)


def share(entry, model="performance"):
    return entry[model]["gpu"]["share"]["memory_mib"], entry[model]["gpu"]["share"]["compute_percent"]


@pytest.fixture(scope="module", params=SOURCES)
def scene(request, prometheus, control_plane):
    scene = Scene(prometheus, control_plane, hours=50, step=300)
    rested = change(20, 0, scene.ago(hours=30))
    card = SharedCard(scene, request.param, "a").shows(change(90, 70, scene.ago(hours=30)), 26900)
    card.pod("too-large", 5, 3000, mib=20480)
    card.pod("too-small", 5, 7900)
    card.pod("idle", rested, 6000)
    card.pod("neighbour", 60, 10000, namespace=f"{scene.namespace}-other")
    card = SharedCard(scene, request.param, "b").shows(45, 14000)
    card.pod("unmapped", rested, change(8000, 0, scene.ago(hours=30)))
    card.pod("silent", rested, 6000)
    card = SharedCard(scene, request.param, "c").shows(29, 6000)
    card.pod("capped", 29, 6000)
    card = SharedCard(scene, request.param, "d").shows(rested, 6000, encoder=40)
    card.pod("encodes", rested, 6000)
    SharedCard(scene, request.param, "unseen").pod("no-card", rested, 6000)
    # There is no node. Until the scheduler has said so, two reports may differ.
    deployments = control_plane.list("Deployment", scene.namespace)
    control_plane.wait_for_the_scheduler(scene.namespace, pods=len(deployments))
    return scene


@pytest.fixture(scope="module")
def report(scene, module_recommend):
    return scene.report(module_recommend)


def test_a_pod_is_sized_down_and_up_from_its_own_figures(report):
    assert (share(report["too-large"]), report["too-large"]["observed"]["gpu_memory_peak_mib"]) == (
        (3584, 10),
        3000,
    )
    assert share(report["too-small"]) == (8845, 30)  # and its cores stay, while it is short of memory
    assert share(report["capped"]) == (8192, 60)  # twice the cap, which hid what it wants
    assert report["too-large"]["gpu_model"] == "L40S" and "gpu-shared" not in codes(report["too-large"])


def test_a_zero_is_idle_where_the_pods_of_all_namespaces_add_up_to_the_card(report):
    assert "gpu-idle" in codes(report["idle"])
    assert "neighbour" not in str(report.report) and "-other" not in str(report.report)


@pytest.mark.parametrize("name", ["unmapped", "silent", "no-card", "encodes"])
def test_a_zero_that_the_card_does_not_bear_out_is_not_idle(report, name):
    assert "gpu-idle" not in codes(report[name]) and gpu_kept(report[name])


def test_a_store_gives_the_same_advice(scene, report, recommend, tmp_path):
    for _ in range(2):
        assert advice(scene.report(recommend, "--store", tmp_path)) == advice(report)


def test_doctor_sees_those_pods(scene, recommend):
    result = recommend("doctor", *scene.arguments(), "-o", "json")
    (check,) = (each for each in result.json["checks"] if each["name"] == "GPUs seen")
    assert check["status"] == "ok" and "8 of the 8" in check["detail"]


def test_an_older_exporters_copies_stay_the_cards_though_it_showed_the_free_card_before(
    prometheus, recommend
):
    scene = Scene(prometheus, hours=50, step=300)
    card = Gpu(MODEL, util=5, fb_mib=3000, uuid=f"GPU-{scene.namespace}", labels={"vgpu": "1"})
    began = scene.ago(hours=40)
    scene.telemetry.unallocated_gpu(scene.namespace, Gpu(MODEL, 0, fb_mib=0, uuid=card.uuid), stop=began)
    scene.deployment("web", gpus=[card], start=began)
    entry = scene.report(recommend)["web"]
    assert gpu_kept(entry) and "not this pod's" in message(entry, "gpu-shared")


@pytest.mark.parametrize(("fb_mib", "phrase"), [(3000, "is kept"), (20000, "Give it a whole card")])
def test_a_time_sliced_pod_keeps_its_share_and_is_told_what_it_needs(
    prometheus, control_plane, recommend, fb_mib, phrase
):
    scene = Scene(prometheus, control_plane, hours=50, step=300)
    node = gpu_node(scene.namespace, "L40S", 1, time_slices=4, labels={"only": scene.namespace})
    node = control_plane.create(node)
    try:
        on_node = {"limits": {"nvidia.com/gpu": 1}, "pod_spec": {"nodeSelector": {"only": scene.namespace}}}
        card = SharedCard(scene, "dcgm", "a").shows(50, 30000)
        card.pod("web", 5, fb_mib, node=scene.namespace, **on_node)
        entry = scene.report(recommend)["web"]
    finally:
        control_plane.delete(node)
    assert gpu_kept(entry) and phrase in message(entry, "gpu-shared")
    assert entry["observed"]["gpu_memory_peak_mib"] == fb_mib
