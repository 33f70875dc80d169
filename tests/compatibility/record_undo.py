"""Records each sort of undo record that release 19f67eb writes, with the cluster before and after.

It runs that release's commands on real servers, through that release's own test rigs. From a checkout of it:

    PYTHONPATH=. .venv/bin/python THIS_FOLDER/record_undo.py THIS_FOLDER/19f67eb/undo-records.json
"""

import contextlib
import json
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.models.planning.test_planning_quotas import queue, quota
from tests.recommender.applying.rig import OPT_IN, RECORD, WHOLE, Rig, fails, ok
from tests.recommender.applying.test_apply_plan import LAYOUT, Site
from tests.recommender.applying.test_reclaim import Team
from tests.recommender.webhook import sweep
from tests.recommender.webhook.test_webhook_answers import Bench
from tests.scenarios import manifests
from tests.scenarios.telemetry import Gpu
from tests.servers import mig_manager
from tests.servers.control_plane import ControlPlane
from tests.servers.kubelet import Kubelet
from tests.servers.prometheus import Prometheus

NAMESPACE = "released"
KINDS = ("ClusterPolicy", "Node", "ResourceQuota", "ClusterQueue", "Deployment", "Job")


# Each scenario builds a cluster, yields, and then has the release change it.
def template(site):
    rig = site.rig
    rig.node("a", gpus=1)
    web = rig.service()
    yield
    ok(rig.apply(rig.report(web), "web", "--yes"))
    ok(rig.apply(rig.report(rig.entry(web, cpu_request_cores=0.75)), "web", "--yes"))


def interrupted(site):
    rig = site.rig
    rig.node("a", gpus=1)
    web = rig.service()
    yield
    rig.kill_after = lambda writes: True
    assert rig.apply(rig.report(web), "web", "--yes").code == -9


def in_place(site):
    rig = site.rig
    rig.node("a", gpus=1)
    web = rig.service()
    yield
    ok(rig.apply(rig.report(web), "web", "--in-place", "--yes"))


def stop(site):
    site.rig.node("a", gpus=1)
    with Prometheus() as prometheus:
        team = Team(prometheus, site.api, site.rig.folder)
        site.api.create(manifests.deployment(team.namespace, "web", limits=WHOLE))
        metadata = site.rig.kubelet.wait_until_ready(1)[0]["metadata"]
        owners = [("ReplicaSet", metadata["ownerReferences"][0]["name"]), ("Deployment", "web")]
        team.scene.pod(metadata["name"], owners=owners, uid=metadata["uid"], cpu=0.01, gpus=[Gpu(util=0)])
        team.make_report()
        yield
        for _ in range(2):
            team.reclaim("--yes", "--grace", "1s")
            time.sleep(2)


def plan(site):
    rig = site.rig
    site.api.create(quota(NAMESPACE, {"nvidia.com/gpu": 2}))
    site.api.create(queue("batch", {"any": 2}))
    rig.node("b", gpus=1)
    web = rig.service(gpu=WHOLE, annotations=OPT_IN)
    rig.node("a", gpus=1)
    site.start()
    yield
    ok(site.apply(site.plan(["a"], [web]), "--yes", "--patch-quotas"))


def waiting(site, deadline="12h"):
    site.rig.node("a", gpus=1)
    site.api.create(manifests.job(NAMESPACE, "train", limits=WHOLE))
    site.rig.kubelet.wait_until_ready(1)
    site.start()
    yield
    ok(site.apply(site.plan(["a"]), "--yes", "--drain-deadline", deadline))


def outlasted(site):
    yield from waiting(site, "2s")
    time.sleep(3)
    fails(site.apply(site.plan(["a"]), "--yes"))


def killed_in(site, phase):
    def has_reached(_):
        annotations = site.api.get("Node", "a")["metadata"].get("annotations", {})
        return (json.loads(annotations.get(RECORD, "{}")).get("work") or {}).get("phase") == phase

    site.rig.node("a", gpus=1)
    site.start()
    yield
    site.rig.kill_after = has_reached
    assert site.apply(site.plan(["a"]), "--yes").code == -9
    time.sleep(2)  # the MIG manager goes on with what it was told


def draining(site):
    yield from killed_in(site, "draining")


def labelled(site):
    yield from killed_in(site, "labelled")


def restoring(site):
    for _ in killed_in(site, "restoring"):
        site.manager.fate = lambda node, layout: mig_manager.FAILS if layout == LAYOUT else mig_manager.WORKS
        yield


def objects_of(api):
    """Lists the cluster's objects without their bookkeeping. Only a node's status cannot be worked out."""
    found = [each for kind in KINDS for each in api.list(kind)]
    found += api.list("ConfigMap", mig_manager.NAMESPACE)
    found += [pod for pod in api.list("Pod") if "deletionTimestamp" not in pod["metadata"]]
    for document in found:
        for key in ("managedFields", "resourceVersion", "creationTimestamp", "generation"):
            document["metadata"].pop(key, None)
        document["metadata"].get("annotations", {}).pop("deployment.kubernetes.io/revision", None)
        if document["kind"] not in ("Node", "ClusterPolicy"):
            document.pop("status", None)
    return found


def record(scenario, folder):
    with ControlPlane() as api, pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        api.install_crds()
        api.create_namespace(NAMESPACE)
        rig = Rig(api, NAMESPACE, stack.enter_context(Kubelet(api)), folder, patch)
        steps = scenario(Site(rig, stack))
        next(steps)
        before = objects_of(api)
        next(steps, None)
        return {"at": datetime.now(UTC).isoformat(), "before": before, "after": objects_of(api)}


def record_webhook(folder):
    submitted = sweep.submission(mode="all")
    admitted = Bench(folder).submit(submitted)
    return {"at": datetime.now(UTC).isoformat(), "before": [submitted], "after": [admitted]}


if __name__ == "__main__":
    scenarios = (template, interrupted, in_place, stop, plan)
    scenarios += (waiting, outlasted, draining, labelled, restoring)
    with tempfile.TemporaryDirectory() as scratch:
        recorded = {scenario.__name__: record(scenario, Path(scratch)) for scenario in scenarios}
        recorded["webhook"] = record_webhook(Path(scratch))
    lines = (f"{json.dumps(name)}: {json.dumps(content)}" for name, content in recorded.items())
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
