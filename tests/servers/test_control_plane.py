"""The control plane, the kubelet and the metrics stand-in behave as a cluster does."""

import pytest

from tests.scenarios import manifests
from tests.servers import kinds, kubelet, nodes
from tests.servers.api_client import ApiError
from tests.servers.control_plane import rule


def test_every_custom_kind_is_stored_with_its_status(control_plane, namespace):
    for kind in kinds.CUSTOM_KINDS:
        manifest = manifests.custom(kind, namespace, namespace, {"any": [1]}, status={"seen": True})
        created = control_plane.create(manifest)
        assert (created["spec"], created["status"]) == ({"any": [1]}, {"seen": True})
        control_plane.delete(created)
        assert control_plane.find(created) is None


def test_every_manifest_maker_is_accepted(control_plane, namespace):
    for name in ("pod", "deployment", "statefulset", "daemonset", "job", "cronjob"):
        manifest = getattr(manifests, name)(namespace, name, requests={"cpu": 2}, annotations={"a": "b"})
        assert control_plane.create(manifest)["metadata"]["annotations"]["a"] == "b"


def test_a_tenant_sees_its_namespace_only(control_plane, namespace, metrics_api):
    metrics_api.set_pod(namespace, "web-0", {"app": {"cpu": "5n", "memory": "1Ki"}})
    tenant = control_plane.service_account(namespace, [rule("list", "pods pods.metrics.k8s.io")])
    (reading,) = tenant.list(f"/apis/metrics.k8s.io/v1beta1/namespaces/{namespace}/pods")
    assert reading["containers"] == [{"name": "app", "usage": {"cpu": "5n", "memory": "1Ki"}}]
    assert tenant.list("Pod", namespace) == []
    for forbidden in ("Node", "Pod", "/apis/metrics.k8s.io/v1beta1/pods"):
        with pytest.raises(ApiError, match="403"):
            tenant.list(forbidden)


def test_a_rollout_finishes_or_sticks_as_the_kubelet_is_told(control_plane, namespace):
    def fate(pod):
        return kubelet.OOM_KILLED if pod["spec"]["containers"][0]["image"] == "bad" else kubelet.READY

    def roll_to(image):
        path = "/spec/template/spec/containers/0/image"
        control_plane.patch(web, [{"op": "replace", "path": path, "value": image}])

    def containers():
        pods = control_plane.list("Pod", namespace)
        return [(pod["status"].get("containerStatuses") or [{}])[0] for pod in pods]

    web = control_plane.create(manifests.deployment(namespace, "web", node="anywhere"))
    with kubelet.Kubelet(control_plane, namespace, fate) as running:
        running.wait_until_ready(1)
        roll_to("good")
        control_plane.wait_for(lambda: [each.get("image") for each in containers()] == ["good"])
        roll_to("bad")
        (killed,) = control_plane.wait_for(lambda: [each for each in containers() if each.get("lastState")])
    assert killed["lastState"]["terminated"]["reason"] == "OOMKilled"
    assert len(containers()) == 2


def test_quotas_and_disruption_budgets_get_a_status(control_plane, namespace):
    guarded = control_plane.create(manifests.deployment(namespace, "web", node="anywhere"))
    budget = {"minAvailable": 1, "selector": guarded["spec"]["selector"]}
    budget = control_plane.create(manifests.custom("PodDisruptionBudget", namespace, "web", budget))
    with kubelet.Kubelet(control_plane, namespace) as running:
        (pod,) = running.wait_until_ready(1)
    quota = control_plane.create(manifests.custom("ResourceQuota", namespace, "q", {"hard": {"pods": "5"}}))
    control_plane.wait_for(lambda: control_plane.get(quota)["status"].get("used") == {"pods": "1"})
    control_plane.wait_for(lambda: control_plane.get(budget)["status"]["currentHealthy"] == 1)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
    with pytest.raises(ApiError, match="429"):
        control_plane.request("POST", control_plane.path(pod) + "/eviction", eviction)


def test_the_scheduler_fills_seven_slices_and_no_more(own_control_plane, namespace):
    own_control_plane.create(nodes.gpu_node("gpu-0", gpus=1, mig={"1g.5gb": 7}))
    own_control_plane.create(manifests.deployment(namespace, "web", 8, limits={"nvidia.com/mig-1g.5gb": 1}))
    with kubelet.Kubelet(own_control_plane) as running:
        running.wait_until_ready(7)
    (left,) = own_control_plane.wait_for(
        lambda: own_control_plane.list("Pod", namespace, fieldSelector="spec.nodeName=")
    )
    assert left["status"]["phase"] == "Pending"


@pytest.mark.parametrize(
    ("options", "offered", "suffix"),
    [
        ({}, {"gpu": "2"}, ""),
        ({"mig": [{"3g.20gb": 2}, {}]}, {"gpu": "1", "mig-3g.20gb": "2"}, ""),
        ({"mig": {"1g.5gb": 7}, "strategy": "single"}, {"gpu": "14"}, "-MIG-1g.5gb"),
        ({"time_slices": 4}, {"gpu": "8"}, "-SHARED"),
        ({"time_slices": 4, "rename": True}, {"gpu.shared": "8"}, ""),
    ],
)
def test_gpu_nodes_advertise_what_the_device_plugin_would(options, offered, suffix):
    node = nodes.gpu_node("gpu-0", gpus=2, **options)
    allocatable = node["status"]["allocatable"]
    assert {key.partition("/")[2]: n for key, n in allocatable.items() if "/" in key} == offered
    assert node["metadata"]["labels"]["nvidia.com/gpu.product"] == "NVIDIA-A100-SXM4-40GB" + suffix
