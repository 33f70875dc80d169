"""The values `reclaim`, which have the passes stop what is annotated."""

import time

from models.kube.kinds import load_kinds
from models.kube.objects import annotations_of
from models.kube.opt_outs import STOP_AT_ANNOTATION
from models.resize.journal import read_journal
from tests.deploy.gateway import Right, rights_in
from tests.deploy.helm import BY_HAND, RULES
from tests.scenarios import manifests
from tests.scenarios.cluster import ONE_GPU, Scene
from tests.scenarios.telemetry import Gpu
from tests.servers.kubelet import Kubelet

SERVERS = {"InferenceService", "LLMInferenceService", "LeaderWorkerSet", "RayService"}


def test_it_may_patch_exactly_the_kinds_that_it_stops_and_delete_nothing():
    kinds = [kind for kind in load_kinds().values() if kind.kind not in SERVERS]
    stoppable = [kind for kind in kinds if kind.stop and not kind.stop.final]
    assert rights_in(RULES["stop"]) == {
        *(Right("get", kind.group, kind.resource) for kind in kinds),
        *(Right("patch", kind.group, kind.resource) for kind in stoppable),
        Right("get", "", "namespaces"),
        *(Right(verb, "kueue.x-k8s.io", "workloads") for verb in ("get", "list", "patch")),
        Right("create", "", "events"),
    }


def test_the_cronjob_warns_once_confirmed_and_stops_only_where_an_event_is_enough(release, start_prometheus):
    api = release.api
    scene = Scene(start_prometheus(), api, hours=9, end=time.time() // 60 * 60 + 3600)
    opted_in = {"gpu-rightsizer/stop-idle-after": "6h"}
    spec = {"template": manifests.template(limits=ONE_GPU)}
    notebook = api.create(manifests.custom("Notebook", scene.namespace, "nb", spec, annotations=opted_in))
    scene.pod("nb-0", owners=[("StatefulSet", "nb")], labels={"notebook-name": "nb"}, gpus=[Gpu(util=0)])
    web = scene.deployment("web", annotations=opted_in, gpus=[Gpu(util=0)])
    scene.write()
    values = {
        "prometheus": {"url": scene.prometheus.url},
        "namespaces": [scene.namespace],
        "automation": BY_HAND,
    }

    def marked():
        return [each for each in (notebook, web) if STOP_AT_ANNOTATION in annotations_of(api.get(each))]

    release.install(**values, reclaim={"enabled": True})
    release.run_job("-reconcile")
    assert marked() == []
    confirmed = {"enabled": True, "confirm": True, "grace": "1s", "schedule": "@every 1s"}
    release.install(**values, reclaim=confirmed)
    for _ in range(2):  # the second finds the stops due, and no message delivered
        release.run_job("-reconcile")
        assert marked() == [notebook, web] and api.get(web)["spec"]["replicas"] == 1
    release.install(**values, reclaim=confirmed | {"warnByEvent": True})
    # It only ends pods. One that ran would have no telemetry, and that gap would cancel the stop.
    with Kubelet(api, scene.namespace, fate=lambda pod: None):
        release.run_job("-reconcile")
        assert api.get(web)["spec"]["replicas"] == 0
        api.wait_for(lambda: not api.list("Pod", scene.namespace), "its pod to go")
    release.run_job("-reconcile")  # a pass never waits, so it may be the next that sees the effect
    assert [read_journal(api.get(each)).work for each in (notebook, web)] == [None, None]
    assert "kubeflow-resource-stopped" in api.get(notebook)["metadata"]["annotations"]
    assert {"StopScheduled", "StoppedIdle"} <= {
        event["reason"] for event in api.list("Event", scene.namespace)
    }
    assert not release.gateway.refused
