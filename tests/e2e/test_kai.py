"""KAI's settings decide whether a service gets a fraction. Its scheduler is not run: the pods are bound."""

import pytest

from tests.scenarios import manifests
from tests.scenarios.cluster import Scene
from tests.scenarios.telemetry import Gpu
from tests.servers.control_plane import ControlPlane
from tests.servers.kubelet import Kubelet
from tests.servers.nodes import gpu_node

VERSION = "kai.scheduler/v1"


@pytest.fixture(scope="module")
def scene(prometheus):
    with ControlPlane() as api, Kubelet(api) as kubelet:
        for kind in ("Config", "SchedulingShard"):
            api.install_crd(kind, VERSION)
        api.create(gpu_node("gpu-0", "L40S", 4))
        scene = Scene(prometheus, api, hours=80, step=300)
        api.create(
            manifests.custom(
                "ResourceQuota", scene.namespace, "gpus", {"hard": {"requests.nvidia.com/gpu": 4}}
            )
        )
        on_node = {"schedulerName": "kai-scheduler", "nodeName": "gpu-0"}
        for name in "abc":
            scene.deployment(
                name, gpus=[Gpu("NVIDIA L40S", util=5, fb_mib=3000)], pod_spec=on_node, node="gpu-0"
            )
        api.create(manifests.pod("kube-system", "kai-resource-isolator-libsync-x1", node="gpu-0"))
        kubelet.wait_until_ready(4)
        yield scene


@pytest.mark.parametrize(
    ("sharing", "hamicore", "placement", "code"),
    [
        (True, True, "binpack", None),
        (True, False, "binpack", "not-isolated"),
        (True, True, "spread", "no-gain"),
        (False, True, "binpack", "not-offered"),
    ],
)
def test_a_plan_shares_cards_only_where_kai_shares_packs_and_enforces(
    scene, recommend, tmp_path, sharing, hamicore, placement, code
):
    specs = {
        "Config": {
            "admission": {"gpuSharing": sharing},
            "binder": {"plugins": {"hamicore": {"enabled": hamicore}}},
        },
        "SchedulingShard": {"placementStrategy": {"gpu": placement}},
    }
    made = [
        scene.api.create(manifests.custom(kind, None, "kai", spec, api_version=VERSION))
        for kind, spec in specs.items()
    ]
    try:
        (report := tmp_path / "report.json").write_text(recommend(*scene.arguments(), "-o", "json").stdout)
    finally:
        for each in made:
            scene.api.delete(each)
    plan = recommend("plan", "--report", report, "--accept", "share", "-o", "json").json
    assert {each["code"] for each in plan["not_shared"]} == {code} - {None}
    assert (plan["gpus_before"], plan["gpus_after"]) == (3, 3 if code else 1)
    assert ("quota-hole" in {finding["code"] for finding in plan["findings"]}) == (code is None)
    applying = ["apply", "--report", report, "--accept", "share", "a", "--kubeconfig", scene.api.kubeconfig]
    (outcome,) = recommend(*applying, "-o", "json").json["outcomes"]
    diff = " ".join(outcome["diff"])
    assert outcome["phase"] == "proposed" and ("annotations.gpu-memory: 4422" in diff) == (code is None)
