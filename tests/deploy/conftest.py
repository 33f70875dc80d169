"""A small cluster with history, and releases of the chart on it."""

import secrets
import tempfile
from pathlib import Path

import pytest

from tests.deploy.gateway import Gateway
from tests.deploy.image import Image
from tests.deploy.releases import Release
from tests.scenarios import manifests
from tests.scenarios.telemetry import GIB, Gpu, Telemetry, noise
from tests.servers import nodes
from tests.servers.kai import Kai
from tests.servers.kubelet import Kubelet
from tests.servers.metrics_api import MetricsApi

TEAMS = ("team-a", "team-d")  # two shards take one each


@pytest.fixture(scope="session")
def image():
    # Not under pytest's own folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="image-") as folder:
        yield Image(Path(folder))


@pytest.fixture(scope="module")
def cluster(own_control_plane):
    """Each team has a Deployment, named after it, that holds a whole A100, and a queue that is unused."""
    api = own_control_plane
    api.install_crds()
    Kai(api)  # so that a report has use for the right to read its settings
    api.create(nodes.gpu_node("gpu-0", gpus=4))
    with MetricsApi(api):
        for team in TEAMS:
            api.create_namespace(team)
            api.create(manifests.custom("LocalQueue", team, "batch", {"clusterQueue": "gpus"}))
            size = {"requests": {"cpu": 8, "memory": "32Gi"}, "limits": {"nvidia.com/gpu": 1}}
            probe = {"readinessProbe": {"httpGet": {"port": 80}}}  # or else a rollout is watched for longer
            opted_in = {"gpu-rightsizer/apply": "true"}
            api.create(manifests.deployment(team, f"{team}-web", annotations=opted_in, **size | probe))
            with Kubelet(api, team):
                api.wait_for(lambda t=team: api.list("Pod", t, fieldSelector="status.phase=Running"))
        yield api


@pytest.fixture(scope="module")
def telemetry_url(cluster, start_prometheus):
    """A real Prometheus with synthetic history, in which those Deployments use a sliver of what they hold."""
    telemetry, prometheus = Telemetry(hours=8 * 24), start_prometheus()
    for team in TEAMS:
        (pod,) = cluster.list("Pod", team)
        owners = [
            ("ReplicaSet", pod["metadata"]["ownerReferences"][0]["name"]),
            ("Deployment", f"{team}-web"),
        ]
        telemetry.pod(
            team,
            pod["metadata"]["name"],
            owners=owners,
            node="gpu-0",
            uid=pod["metadata"]["uid"],
            cpu=0.5,
            memory=2 * GIB,
            requests={"cpu": 8, "memory": "32Gi"},
            gpus=[Gpu(util=noise(4, 6), fb_mib=2500)],
        )
    prometheus.write(telemetry)
    return prometheus.url


@pytest.fixture
def release(request, cluster, image):
    """Not yet installed. Its namespace is new, and restricted, unless a parameter names one."""
    with Gateway(cluster) as gateway:
        made = Release(cluster, gateway, image, getattr(request, "param", f"tools-{secrets.token_hex(3)}"))
        yield made
        made.close()
