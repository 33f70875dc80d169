"""Each action alone, run by the chart's CronJob under its own account on a real API server."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from recommender.store.passes import last_pass
from tests.deploy.conftest import TEAMS
from tests.deploy.helm import BY_HAND, NAME, template_of
from tests.deploy.test_chart_installed import create_secret
from tests.scenarios import manifests, queues
from tests.scenarios.cluster import ONE_GPU, Scene
from tests.scenarios.telemetry import GIB, Gpu
from tests.servers import nodes
from tests.servers.api_client import ApiError
from tests.servers.jupyterhub import JupyterHub
from tests.servers.kubelet import Kubelet
from tests.servers.kueue import QUEUE, Kueue
from tests.servers.mig_manager import MigManager, install_operator
from tests.servers.receivers import Receiver

PATHS = {
    "sizerecommendations": "/apis/gpu-rightsizer.io/v1alpha1/namespaces/{}/sizerecommendations",
    "deployments": "/apis/apps/v1/namespaces/{}/deployments",
    "jobs": "/apis/batch/v1/namespaces/{}/jobs",
    "cronjobs": "/apis/batch/v1/namespaces/{}/cronjobs",
    "workloads": "/apis/kueue.x-k8s.io/v1beta2/namespaces/{}/workloads",
    "pods": "/api/v1/namespaces/{}/pods",
    "resourcequotas": "/api/v1/namespaces/{}/resourcequotas",
    "clusterqueues": "/apis/kueue.x-k8s.io/v1beta2/clusterqueues",
    "nodes": "/api/v1/nodes",
}


def may_patch(release, namespace):
    """Tries each on an object that does not exist. The server checks the right before it looks."""

    def is_allowed(path):
        with pytest.raises(ApiError) as answer:
            release.account("-reconcile").request("PATCH", f"{path.format(namespace)}/absent", {})
        return answer.value.status != 403

    return {name for name, path in PATHS.items() if is_allowed(path)}


def install(release, url, action, automation=(), **values):
    policy = BY_HAND | {"actions": [action], "namespaces": ["*"], "confirm": True} | dict(automation)
    release.install(prometheus={"url": url}, dashboard={"enabled": False}, automation=policy, **values)


def pass_until(release, is_done, passes=12):
    for _ in range(passes):
        log = release.run_job("-reconcile")
        if is_done():
            assert release.gateway.lacked == set()
            return
    pytest.fail(log)


def size_of(api, deployment):
    return template_of(api.get(deployment))["spec"]["containers"][0]["resources"]


def test_messages_alone_are_sent_once_confirmed_under_the_reports_account(release, telemetry_url):
    values = {"prometheus": {"url": telemetry_url}, "namespaces": TEAMS[:1]}
    with Receiver() as receiver:
        create_secret(release, "urls", GPU_RIGHTSIZER_NOTIFY_URL=receiver.apprise_url)
        for confirm in (False, True):
            release.install(**values, notify={"enabled": True, "secret": "urls", "confirm": confirm})
            release.run_job("-reconcile")
            assert len(receiver.posts) == confirm
    assert release.gateway.refused == set() and last_pass(release.store).actions == ()
    assert not release.api.find("ServiceAccount", f"{NAME}-reconcile", release.namespace)


def test_repartition_cuts_a_card_moves_the_services_and_closes_the_quota(release, telemetry_url):
    api, webs = release.api, [release.api.get("Deployment", f"{team}-web", team) for team in TEAMS]
    install_operator(api)
    api.create(nodes.gpu_node("spare", gpus=4))
    hard = {"hard": {"requests.nvidia.com/gpu": "2"}}
    quota = api.create(manifests.custom("ResourceQuota", TEAMS[0], "gpus", hard, api_version="v1"))
    install(release, telemetry_url, "repartition")
    with Kubelet(api), MigManager(api):
        pass_until(
            release, lambda: all("nvidia.com/mig-1g.5gb" in size_of(api, web)["limits"] for web in webs)
        )
    assert "requests.nvidia.com/mig-1g.5gb" in api.get(quota)["spec"]["hard"]
    assert may_patch(release, TEAMS[0]) == set(PATHS) - {"sizerecommendations", "jobs", "workloads"}


@pytest.mark.parametrize("cluster_wide", [True, False])
def test_publish_writes_its_own_kind_and_nothing_else(release, telemetry_url, cluster_wide):
    team, other = TEAMS if cluster_wide else reversed(TEAMS)
    install(release, telemetry_url, "publish", namespaces=[team], rbac={"clusterWide": cluster_wide})
    release.run_job("-reconcile")
    assert len(release.api.get(PATHS["sizerecommendations"].format(team))["items"]) == 1
    assert (may_patch(release, team), may_patch(release, other)) == ({"sizerecommendations"}, set())
    assert not (cluster_wide and release.gateway.lacked)


def test_resize_gives_a_stopped_workbench_its_size(release, start_prometheus):
    api = release.api
    scene = Scene(start_prometheus(), api, hours=8 * 24)
    size = {"requests": {"cpu": "8", "memory": "32Gi"}}
    spec, stopped = (
        {"template": manifests.template(**size)},
        {"kubeflow-resource-stopped": "2026-01-01T00:00:00Z"},
    )
    notebook = api.create(manifests.custom("Notebook", scene.namespace, "nb", spec, annotations=stopped))
    pod = {"owners": [("StatefulSet", "nb")], "labels": {"notebook-name": "nb"}, "stop": scene.ago(hours=2)}
    scene.pod("nb-0", cpu=0.5, memory=2 * GIB, **pod, **size)
    scene.write()
    install(release, scene.prometheus.url, "resize", namespaces=[scene.namespace])
    pass_until(release, lambda: size_of(api, notebook)["requests"]["cpu"] != "8", passes=1)
    assert may_patch(release, scene.namespace) == {"deployments", "cronjobs", "pods"}
    assert may_patch(release, TEAMS[0]) == set()


def test_stop_idle_tells_the_owners_and_stops_a_hubs_server_and_a_queued_job(
    release, start_prometheus, tmp_path
):
    api = release.api
    scene = Scene(start_prometheus(), api, hours=9, end=time.time() // 60 * 60 + 3600)
    namespace, kueue = scene.namespace, Kueue(api, scene.namespace)
    api.create(queues.holder("ClusterQueue", namespace, {"any": ONE_GPU}))
    api.create(queues.local_queue(namespace, namespace))
    job = api.create(manifests.job(namespace, "run", suspend=True, labels={QUEUE: namespace}, limits=ONE_GPU))
    kueue.poll()
    (of_job,) = api.wait_for(lambda: api.list("Pod", namespace))
    with JupyterHub(api, namespace, tmp_path) as hub, Receiver() as receiver:
        yesterday = datetime.now(UTC) - timedelta(days=1)
        server = hub.start(
            "ada", manifests.pod(namespace, "jupyter-ada", limits=ONE_GPU), active_at=yesterday
        )
        for pod, owners in ((of_job, [("Job", "run")]), (server, [])):
            scene.pod(pod["metadata"]["name"], owners=owners, limits=ONE_GPU, gpus=[Gpu(util=0)])
        scene.write()
        create_secret(release, "hub", token=hub.token_file.read_text())
        create_secret(release, "urls", GPU_RIGHTSIZER_NOTIFY_URL=receiver.apprise_url)
        hubs = [{"namespace": namespace, "url": hub.url, "tokenSecret": {"name": "hub"}}]
        policy = {"stopIdleAfter": "6h", "grace": "1s", "jupyterhubs": hubs}
        notify = {"enabled": True, "secret": "urls", "confirm": True}
        install(
            release,
            scene.prometheus.url,
            "stop-idle",
            policy,
            namespaces=[namespace, TEAMS[0]],
            notify=notify,
        )
        with Kubelet(api, namespace, fate=lambda pod: None), kueue:
            pass_until(release, lambda: api.get(job)["spec"]["suspend"] and not api.find(server), passes=4)
    assert receiver.posts and kueue.workload_of(job)["spec"]["active"] is False
    assert may_patch(release, TEAMS[0]) == {"deployments", "jobs", "workloads"}
    assert may_patch(release, namespace) == {"deployments", "jobs", "workloads", "pods"}
