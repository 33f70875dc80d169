"""DRA with the real API server, claim controller and scheduler. The ResourceSlices are made up."""

import json

import pytest
import yaml

from tests.recommender.applying.rig import Ran, ok
from tests.scenarios import dra, manifests
from tests.scenarios.cluster import Scene, codes, gpu_kept, message, profiles
from tests.scenarios.telemetry import Gpu
from tests.servers.control_plane import rule
from tests.servers.nodes import node

HOURS = 26
ASKED = {"cpu": "4", "memory": "16Gi"}
CHANNEL = "compute-domain-default-channel.nvidia.com"
# name: its claims, and its GPU as DCGM sees it
WORKLOADS = {
    "web": (dra.claiming(ASKED, gpu="card", link="channel"), Gpu(util=5, fb_mib=3000)),
    "larger": (dra.claiming(ASKED, gpu="card"), Gpu(util=5, fb_mib=15000)),
    "idle": (dra.claiming(ASKED, gpu="any-slice"), Gpu(profile="2g.10gb", util=0, fb_mib=0)),
    "custom": (dra.claiming(ASKED, gpu="a100"), Gpu(util=5, fb_mib=3000)),
    "network": (dra.claiming(ASKED, nic="nic"), None),
    "sharers": (dra.claiming(ASKED, shared=["ours"]), Gpu(util=5, fb_mib=3000, uuid="GPU-shared")),
}


def pods_of(scene, name):
    return scene.api.list("Pod", scene.namespace, labelSelector=f"app={name}")


def allocated(scene, pod):
    claims = scene.api.list(f"/apis/{dra.VERSION}/namespaces/{scene.namespace}/resourceclaims")
    own = (claim for claim in claims if pod["metadata"]["uid"] in str(claim["status"].get("reservedFor")))
    return sorted(
        result["device"] for claim in own for result in claim["status"]["allocation"]["devices"]["results"]
    )


@pytest.fixture(scope="module")
def scene(prometheus, own_control_plane):
    api, scene = own_control_plane, Scene(prometheus, own_control_plane, hours=HOURS)
    gpus = [*map(dra.whole, range(5)), dra.mig(5, "2g.10gb"), dra.mig(6, "1g.5gb"), dra.mig(6, "1g.5gb", 1)]
    for item in (
        node("dra-0"),
        *dra.classes(),
        dra.resource_slice("dra-0", [dra.mig(7, "3g.20gb")]),  # outdated by the next
        dra.resource_slice("dra-0", gpus, generation=2),
        dra.resource_slice("dra-0", [{"name": "eth1"}], driver="dra.net"),
        dra.resource_slice(
            "dra-0", [{"name": f"channel-{n}"} for n in range(2)], "compute-domain.nvidia.com"
        ),
    ):
        api.create(item)
    two_parts = f"device.capacity['{dra.DRIVER}'].memory.compareTo(quantity('9Gi')) >= 0"
    for item in (
        dra.template("card", dra.request()),
        dra.template("a100", dra.request("a100")),
        dra.template("any-slice", dra.request("mig.nvidia.com", two_parts)),
        dra.template("channel", dra.request(CHANNEL, name="channel")),
        dra.template("nic", dra.request("rdma", name="nic")),
        dra.claim("ours", dra.request()),
    ):
        api.create(item, scene.namespace)
    for name, (claims, _) in WORKLOADS.items():
        api.create(manifests.deployment(scene.namespace, name, 1 + (name == "sharers"), **claims))

    def bound():
        return (
            len(api.list("Pod", scene.namespace, fieldSelector="spec.nodeName=dra-0")) == len(WORKLOADS) + 1
        )

    api.wait_for(bound, "every pod to be scheduled")
    for name, (_, gpu) in WORKLOADS.items():
        for pod in pods_of(scene, name):
            api.patch_status(pod, {"phase": "Running"})
            scene.pod(pod["metadata"]["name"], node="dra-0", requests=ASKED, gpus=[gpu] * bool(gpu))
    return scene


@pytest.fixture(scope="module")
def report(scene, module_recommend):
    report = scene.report(module_recommend)
    (module_recommend.cwd / "report.json").write_text(json.dumps(report.report))
    return report


def test_a_claimed_card_beside_an_nvlink_channel_is_one_gpu_with_hours_and_a_profile(report):
    web = report["web"]
    assert web["current"]["gpu"] == {
        "resource": "resource-claim",
        "count": 1,
        "profile": None,
        "share": {"by": "dra", "fraction": 1, "memory_mib": None, "compute_percent": None},
    }
    assert web["cost"]["gpu"] == web["current"]["gpu"] | {"profile": "1g.5gb"}
    assert web["spend"]["gpu_hours_held"] == pytest.approx(HOURS, abs=0.1) and web["spend"]["money"] > 0
    assert web["outcomes"]["cost"]["gpu_hours_saved"] == pytest.approx(HOURS * 6 / 7, abs=0.1)


def test_availability_follows_the_slices_that_exist_now(report):
    assert report["web"]["outcomes"]["cost"]["availability"] == "now"
    assert profiles(report["larger"])[0] == "3g.20gb"
    assert report["larger"]["outcomes"]["cost"]["availability"] == "blocked"
    assert "ResourceSlice" in message(report["larger"], "not-schedulable")


def test_a_claimed_slice_can_be_idle(report):
    assert report["idle"]["current"]["gpu"]["profile"] == "2g.10gb" and "gpu-idle" in codes(report["idle"])
    assert report["idle"]["spend"]["gpu_hours_idle"] == pytest.approx(HOURS * 2 / 7, abs=0.1)


def test_a_network_card_is_no_gpu(report):
    assert report["network"]["current"]["gpu"] is None
    assert not [code for code in codes(report["network"]) if code.startswith("gpu")]


def test_pods_on_one_claim_are_kept_and_add_up_to_one_card(report):
    assert gpu_kept(report["sharers"]) and "gpu-shared" in codes(report["sharers"])
    assert report["sharers"]["spend"]["gpu_hours_held"] == pytest.approx(HOURS, abs=0.1)


def test_a_tenant_gets_what_can_be_known(scene, report, recommend):
    own = "pods deployments.apps replicasets.apps"
    claims = "resourceclaims.resource.k8s.io resourceclaimtemplates.resource.k8s.io"
    tenant = scene.report(
        recommend, account=scene.api.service_account(scene.namespace, [rule("list", f"{own} {claims}")])
    )
    for name in WORKLOADS:
        assert (tenant[name]["current"], tenant[name]["spend"]) == (
            report[name]["current"],
            report[name]["spend"],
        )
    assert tenant["web"]["cost"] == report["web"]["cost"]
    assert tenant["web"]["outcomes"]["cost"]["availability"] == "unknown"
    assert profiles(report["custom"])[0] == "1g.5gb" and gpu_kept(tenant["custom"])
    assert "DeviceClass a100" in message(tenant["custom"], "gpu-claim")
    assert "1g.5gb" in message(tenant["custom"], "gpu-claim")


def test_without_claims_the_gpu_is_kept_and_doctor_names_the_rights(scene, recommend):
    account = scene.api.service_account(
        scene.namespace, [rule("list", "pods deployments.apps replicasets.apps")]
    )
    blind = scene.report(recommend, account=account)
    assert gpu_kept(blind["web"]) and "may not list ResourceClaimTemplates" in message(
        blind["web"], "gpu-claim"
    )
    assert blind["web"]["spend"]["gpu_hours_held"] == pytest.approx(HOURS, abs=0.1)  # by DCGM
    assert blind["network"]["spend"]["gpu_hours_held"] is None
    checks = recommend("doctor", *scene.arguments(account=account), "-o", "json").stdout
    assert all(name in checks for name in ("resourceclaimtemplates", "resourceslices", "deviceclasses"))


def test_plan_counts_the_node_and_leaves_it_alone(report, module_recommend):
    plan = module_recommend("plan", "--report", "report.json", "-o", "json").json
    (planned,) = plan["nodes"]
    assert (planned["name"], planned["changed"], len(planned["gpus"])) == ("dra-0", False, 7)
    assert (plan["gpus_before"], plan["gpus_after"], plan["moves"]) == (6, 6, [])  # one is cut and empty
    assert codes(plan) == {"node-left-alone", "cut-but-free"} and "DRA" in message(plan, "node-left-alone")


def test_apply_leaves_a_new_template_to_patch_and_changes_the_rest(scene, report, module_recommend):
    arguments = ("apply", "--report", "report.json", "--kubeconfig", scene.api.kubeconfig, "-o", "json")
    result = Ran(*ok(module_recommend(*arguments, "web", "network")))
    assert result.states == {"web": "proposed", "network": "proposed"}
    assert all("requests.cpu" in " ".join(outcome["diff"]) for outcome in result.outcomes.values())
    assert "recommend patch" in " ".join(result.outcomes["web"]["notes"])


def test_the_patched_workload_is_scheduled_on_the_advised_slice(scene, report, module_recommend):
    (old,) = pods_of(scene, "web")
    manifest = yaml.safe_dump(manifests.deployment(scene.namespace, "web", **WORKLOADS["web"][0]))
    patched = module_recommend("patch", "--report", "report.json", "-f", "-", stdin=manifest)
    deployment, template = yaml.safe_load_all(patched.stdout)
    scene.api.create(template)
    scene.api.patch(deployment, {"spec": deployment["spec"]})

    def new_pods():
        return [
            pod
            for pod in pods_of(scene, "web")
            if pod["spec"].get("nodeName") and pod["metadata"]["uid"] != old["metadata"]["uid"]
        ]

    scene.api.wait_for(new_pods, "the new pod to be scheduled")
    channel, gpu = allocated(scene, new_pods()[0])
    assert channel.startswith("channel-") and gpu.startswith("gpu-6-mig-1g5gb-")
    after = scene.report(module_recommend)["web"]
    assert after["current"]["gpu"] == after["performance"]["gpu"] == report["web"]["performance"]["gpu"]
    assert after["spend"]["gpu_hours_held"] == pytest.approx(HOURS, abs=0.1)  # the past was on a whole card
