"""`rig` is a simulated cluster, unless the test is marked `on_servers`.

Those tests add and repartition nodes, so they share a control plane that no others use.
"""

import contextlib
import os
import secrets

import pytest

from tests.recommender.applying.rig import Rig, Site
from tests.recommender.applying.simulated import SimulatedCluster
from tests.servers.control_plane import ControlPlane


@pytest.fixture(scope="package")
def plane():
    with ControlPlane() as server:
        server.install_crds()
        yield server


@pytest.fixture
def rig(request, tmp_path, monkeypatch):
    """An empty cluster: no nodes, and no pods or quotas left from an earlier test."""
    for name in [name for name in os.environ if name.startswith(("KUBE", "GPU_RIGHTSIZER"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    real = "plane" in request.fixturenames
    api = request.getfixturevalue("plane") if real else SimulatedCluster()
    namespace = f"test-{secrets.token_hex(4)}"
    api.create_namespace(namespace)
    with contextlib.ExitStack() as stack:
        yield Rig(api, namespace, stack, tmp_path, monkeypatch)
    if real:
        api.delete("Namespace", namespace)  # first, so that a late controller can make no pod again
        at_once = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
        workloads = ("Deployment", "StatefulSet", "DaemonSet", "CronJob", "Job", "ReplicaSet", "Pod")
        for kind in (*workloads, "Node", "ResourceQuota", "ClusterQueue"):  # a plan reads them all
            api.request("DELETE", api.path(kind, None, namespace), at_once)


@pytest.fixture
def site(rig):
    """The rig under NVIDIA's GPU operator."""
    yield (site := Site(rig))
    assert not site.manager.harms
