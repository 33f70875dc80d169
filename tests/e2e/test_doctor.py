"""`recommend doctor` on the real servers."""

import pytest

from tests.scenarios.cluster import ONE_GPU, Scene
from tests.scenarios.telemetry import Gpu
from tests.servers.control_plane import rule
from tests.servers.proxies import LOGIN_PAGE, status


@pytest.fixture(scope="module")
def scene(prometheus, control_plane):
    scene = Scene(prometheus, control_plane, hours=48, step=30, generation="new")
    scene.deployment("seen", 2, gpus=[Gpu()])
    scene.deployment("unseen", limits=ONE_GPU)
    return scene


def checks(result):
    found = result.json["checks"]
    assert all(check["fix"] for check in found if check["status"] in ("warning", "failed"))
    return {check["name"]: check for check in found}


def test_it_describes_the_telemetry(scene, recommend):
    result = recommend("doctor", *scene.arguments(), "-o", "json")
    found = checks(result)
    assert result.code == 0
    assert "4.9 or newer" in found["metric generation"]["detail"]
    assert "exported_*" in found["label style"]["detail"]
    assert found["scrape interval"]["detail"] == "cAdvisor every 30 s, DCGM every 30 s."
    assert found["retention"]["detail"] == "Metrics go back 2.0 days. The window is 15 days."
    assert "2 of the 3 GPUs" in found["GPUs seen"]["detail"]
    assert "unseen-" in found["GPUs seen"]["detail"]
    assert found["permissions"]["status"] == "ok"


def test_a_tenant_is_told_what_to_ask_for(scene, start_proxy, recommend):
    tenant = scene.api.service_account(scene.namespace, [rule("list", "pods deployments.apps")])
    proxy = start_proxy(scene.prometheus.url, tenancy={scene.namespace})
    result = recommend("doctor", *scene.arguments(proxy.url, tenant), "-o", "json")
    found = checks(result)
    assert result.code == 1
    assert "honorLabels" in found["GPUs seen"]["fix"]
    assert "nodes" in found["cluster permissions"]["detail"]
    assert "resourcequotas" in found["permissions"]["detail"]


def test_one_failure_does_not_hide_the_other_checks(scene, start_proxy, recommend):
    proxy = start_proxy(scene.prometheus.url, faults=lambda _: LOGIN_PAGE)
    result = recommend("doctor", *scene.arguments(proxy.url))
    assert result.code == 1
    assert "login page" in result.stdout
    assert "Workloads, autoscalers and quota can be read." in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 100


def test_with_nothing_configured_it_says_what_to_set(recommend):
    result = recommend("doctor")
    assert result.code == 1
    assert "--prometheus-url" in result.stdout


def test_a_metrics_server_that_is_down_is_not_a_missing_permission(scene, metrics_api, recommend):
    metrics_api.failure = 503
    found = checks(recommend("doctor", *scene.arguments(), "-o", "json"))
    assert found["permissions"]["status"] == "ok"
    assert "check metrics-server" in found["metrics.k8s.io"]["fix"]


def test_refusals_of_either_server_get_a_fix_that_fits(scene, start_proxy, recommend):
    prometheus = start_proxy(scene.prometheus.url, faults=lambda _: status(400))
    api = start_proxy(scene.prometheus.url, tls=True, faults=lambda _: status(503))
    variables = {"KUBE_SERVER": api.url, "KUBE_TOKEN": "made-up", "KUBE_CA_DATA": api.ca_file.read_text()}
    found = checks(
        recommend("doctor", "-n", "ml0", "--prometheus-url", prometheus.url, "-o", "json", env=variables)
    )
    assert "readyz" in found["API server access"]["fix"]
    assert "--prometheus-url" in found["Prometheus access"]["fix"]
    assert "recommend doctor" not in found["Prometheus access"]["fix"]
