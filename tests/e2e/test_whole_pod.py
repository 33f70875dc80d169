"""Whatever else is in the pod, what `patch` writes is admitted and runs where the report says it can."""

import json
import random

import pytest
import yaml

from models.kube.kinds import load_kinds
from models.kube.pod_resources import gpus_of
from models.report import Report
from recommender.patching.snippets import patch_snippet
from tests.scenarios import manifests
from tests.scenarios.cluster import ONE_GPU, Scene, codes, gpu_kept, message
from tests.scenarios.telemetry import GIB, Gpu
from tests.servers import nodes
from tests.servers.control_plane import ControlPlane

TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
OTHER = {"key": "team", "operator": "Exists"}
SLIVER = {"cpu": 0.5, "memory": 2 * GIB, "gpus": [Gpu(util=5, fb_mib=3000)], "spec": {"replicas": 0}}
ASKS = {"requests": {"cpu": "2", "memory": "8Gi"}, "limits": {"memory": "8Gi"}}
POD_SPECS = {
    "plain": {},
    "init-card": {"initContainers": [manifests.container("init", limits=ONE_GPU)]},
    "tight": {"resources": {"limits": {"cpu": "500m", "memory": "2Gi"}}},
    "roomy": {"resources": {"requests": {"cpu": "16", "memory": "64Gi"}}},
    "tolerant": {"tolerations": [OTHER]},
}


def random_pod_spec(chance):
    sidecar = manifests.container("side", requests={"cpu": "100m"}, restartPolicy="Always")
    inits = [
        manifests.container("fetch", requests={"cpu": "1"}),
        manifests.container("warm", limits=ONE_GPU),
        sidecar,
    ]
    parts = {
        "initContainers": chance.sample(inits, chance.randrange(3)),
        "tolerations": chance.sample([OTHER, TOLERATION], chance.randrange(3)),
        "nodeSelector": chance.choice([{}, {}, {"pool": "sliced"}, {"pool": "whole"}]),
        "resources": chance.choice([{}, {}, {"limits": {"cpu": "4", "memory": "9Gi"}}]),
    }
    return {key: value for key, value in parts.items() if value}


@pytest.fixture(scope="module")
def plane():
    with ControlPlane("--enable-admission-plugins=ExtendedResourceToleration") as server:
        yield server


@pytest.fixture(scope="module")
def scene(prometheus, plane):
    for number in range(2):
        for pool, mig in (("sliced", [{"1g.5gb": 7}] * 4 + [{}] * 4), ("whole", None)):
            node = nodes.gpu_node(f"{pool}-{number}", mig=mig, labels={"pool": pool})
            node.setdefault("spec", {})["taints"] = [TAINT]
            plane.create(node)
    scene, chance = Scene(prometheus, plane, hours=30), random.Random(0)
    for name, pod_spec in (
        POD_SPECS | {f"w{number}": random_pod_spec(chance) for number in range(15)}
    ).items():
        scene.deployment(name, pod_spec=pod_spec, **SLIVER, **({} if name == "tight" else ASKS))
    return scene


@pytest.fixture(scope="module")
def report(scene, module_recommend):
    entries = scene.report(module_recommend)
    (module_recommend.cwd / "report.json").write_text(json.dumps(entries.report))
    return entries


@pytest.fixture(scope="module")
def patched(scene, report, module_recommend):
    listed = json.dumps(scene.api.list("Deployment", scene.namespace))
    result = module_recommend("patch", "--report", "report.json", "-f", "-", stdin=listed)
    return {deployment["metadata"]["name"]: deployment for deployment in result.json}


def test_every_patched_pod_is_admitted_and_is_scheduled_where_the_report_says_so(scene, report, patched):
    api, promised = scene.api, []
    for name, deployment in patched.items():
        deployment["metadata"].pop("resourceVersion")  # its controller may write at any time
        api.request("PUT", f"{api.path(deployment)}?dryRun=All", deployment)
        template = deployment["spec"]["template"]
        assert len(gpus_of(template)) == 1, name
        entry = report[name, "app"]
        if not gpu_kept(entry) and entry["outcomes"]["performance"]["availability"] == "now":
            promised.append(api.create(manifests.custom("Pod", scene.namespace, name, template["spec"])))
    assert len(promised) >= 8
    for pod in promised:
        api.wait_for(lambda pod=pod: api.get(pod)["spec"].get("nodeName"), pod["metadata"]["name"])


def test_an_init_container_with_a_card_keeps_the_pods_gpu_and_claims_no_saving(report):
    entry = report["init-card", "app"]
    assert gpu_kept(entry) and "several-gpu-containers" in codes(entry)
    assert not entry["outcomes"]["cost"]["gpu_hours_saved"]


def test_a_pods_own_budget_is_named_and_its_containers_get_none(report, patched):
    assert "memory to 64Gi" in message(report["roomy"], "pod-level-resources")
    (container,) = patched["tight"]["spec"]["template"]["spec"]["containers"]
    assert container["resources"] == {"limits": {"nvidia.com/mig-1g.5gb": "1"}}


def test_the_toleration_joins_those_that_are_there_however_the_change_is_made(
    scene, report, patched, module_recommend
):
    def tolerations(deployment):
        return deployment["spec"]["template"]["spec"].get("tolerations")

    assert tolerations(patched["plain"]) == [TOLERATION]
    assert tolerations(patched["tolerant"]) == [OTHER, TOLERATION]
    document = Report.model_validate(report.report)
    entry = next(entry for entry in document.recommendations if entry.name == "tolerant")
    snippet = patch_snippet(entry, "performance", load_kinds(), document.nodes)
    assert tolerations(yaml.safe_load(snippet)) == [OTHER, TOLERATION]

    account = ("--kubeconfig", scene.api.kubeconfig, "--yes", "--no-wait")
    before = [scene.api.get(patched[name]) for name in ("plain", "tolerant")]
    result = module_recommend(
        "apply", "--report", "report.json", "plain", "tolerant", "--allow-low-confidence", *account
    )
    assert result.code == 0, result.stderr
    assert [tolerations(scene.api.get(old)) for old in before] == [[TOLERATION], [OTHER, TOLERATION]]
    assert module_recommend("undo", "-n", scene.namespace, "plain", "tolerant", *account).code == 0
    assert [scene.api.get(old)["spec"] for old in before] == [old["spec"] for old in before]
