"""The tests here add and repartition nodes, so they share a control plane that no others use."""

import os
import secrets

import pytest

from tests.recommender.applying.rig import Rig
from tests.servers.control_plane import ControlPlane
from tests.servers.kubelet import Kubelet


@pytest.fixture(scope="package")
def plane():
    with ControlPlane() as server:
        server.install_crds()
        yield server


@pytest.fixture
def rig(plane, tmp_path, monkeypatch):
    """An empty cluster: no nodes, and no pods or quotas left from an earlier test."""
    for name in [name for name in os.environ if name.startswith(("KUBE", "GPU_RIGHTSIZER"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    namespace = f"test-{secrets.token_hex(4)}"
    plane.create_namespace(namespace)
    with Kubelet(plane, namespace) as kubelet:
        yield Rig(plane, namespace, kubelet, tmp_path, monkeypatch)
    at_once = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
    workloads = ("Deployment", "StatefulSet", "DaemonSet", "CronJob", "Job", "ReplicaSet", "Pod")
    for kind in (*workloads, "Node", "ResourceQuota"):  # `apply --plan` reads every namespace's quotas
        plane.request("DELETE", plane.path(kind, None, namespace), at_once)
