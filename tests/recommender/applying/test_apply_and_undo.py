"""`apply` changes what it is allowed to, and `undo` leaves it as it began."""

import json
import signal

import pytest

from models.quantities import GIB
from models.sizes import Gpu, Share
from tests.recommender.applying.rig import OPT_IN, RECORD, SLICE, WHOLE, fails, ok, shrunk
from tests.scenarios import manifests
from tests.servers import kubelet


def test_without_yes_there_is_a_diff_and_no_write(rig):
    rig.node()
    web = rig.service()
    result = ok(rig.apply(rig.report(web), "web"))
    assert "-   requests.cpu: 4\n" in result.stdout
    assert "+   requests.cpu: 500m\n" in result.stdout
    assert "dry run passed" in result.stdout
    assert rig.api.get(web)["metadata"]["resourceVersion"] == web["metadata"]["resourceVersion"]


def test_the_dry_run_is_the_servers(rig):
    rig.node()
    web = rig.service()
    fails(rig.apply(rig.report(rig.entry(web, memory_request_bytes=64 * GIB)), "web"), "422", "memory limit")


def test_a_slice_replaces_the_card_and_undo_brings_it_back(rig):
    rig.node(mig=[{"1g.5gb": 7}, {}])
    web = rig.service(gpu=WHOLE, requests={"cpu": "4", **WHOLE})
    report = rig.report(rig.entry(web, gpu=SLICE))
    ok(rig.apply(report, "web", "--yes"))
    assert rig.resources(web) == {
        "requests": {"cpu": "4", SLICE.resource: "1"},
        "limits": {"memory": "8Gi", SLICE.resource: "1"},
    }
    assert [SLICE.resource in pod["spec"]["containers"][0]["resources"]["limits"] for pod in rig.pods()] == [
        True
    ]
    assert [path.rpartition("/")[2] for _, path in rig.writes] == ["web", "events"]

    assert "No change" in ok(rig.apply(report, "web", "--yes")).stdout
    assert "+   limits.nvidia.com/gpu: 1" in ok(rig.undo("web")).stdout
    assert len(rig.writes) == 2
    ok(rig.undo("web", "--yes"))
    assert rig.is_as(web)
    assert rig.reasons() == ["Rightsized", "Undone"]
    assert "Nothing to undo" in ok(rig.undo("web", "--yes")).stdout
    ok(rig.apply(report, "web", "--yes", "--no-wait"))


def test_under_the_single_strategy_a_selector_picks_the_slice(rig):
    rig.node("whole", strategy="single")
    web = rig.service(gpu=WHOLE)
    rig.node("sliced", mig={"1g.5gb": 7}, strategy="single")
    report = rig.report(rig.entry(web, gpu=Gpu(resource="nvidia.com/gpu", count=1, profile="1g.5gb")))
    ok(rig.apply(report, "web", "--yes"))
    assert [pod["spec"]["nodeName"] for pod in rig.pods()] == ["sliced"]
    assert "No change" in ok(rig.apply(report, "web", "--yes")).stdout
    assert "can land on any MIG slice" in ok(rig.undo("web", "--yes")).stdout
    assert rig.is_as(web)


def test_only_opted_in_workloads_change_and_only_so_many(rig):
    made = [rig.service(name, replicas=0, annotations=OPT_IN) for name in "abc"]
    other = rig.service("other", replicas=0)
    report = rig.report(other, *made)
    assert "neither named nor opted in" in ok(rig.apply(report)).stdout
    assert "1 left for the next run" in ok(rig.apply(report, "--yes", "--max-changes", 2)).stdout
    assert [rig.is_as(each) for each in (other, *made)] == [True, False, False, True]
    ok(rig.apply(report, "--yes", "--max-changes", 2))
    assert [rig.is_as(each) for each in (other, *made)] == [True, False, False, False]


def test_opting_in_after_the_report_is_not_a_change(rig):
    web = rig.service(replicas=0)
    report = rig.report(web)
    rig.api.patch(web, {"metadata": {"annotations": OPT_IN}})
    ok(rig.apply(report, "--yes"))
    assert rig.resources(web)["requests"]["cpu"] == "500m"
    ok(rig.apply(report, "--yes", "--model", "cost"))
    assert rig.resources(web)["requests"]["cpu"] == "250m"


def test_memory_is_lowered_without_an_observed_start_only_by_name(rig):
    web = rig.service(replicas=0, annotations=OPT_IN)
    report = rig.report(rig.entry(web, start_seen=False))
    assert "not lowered" in ok(rig.apply(report, "--yes")).stdout
    assert rig.resources(web) == {"requests": {"cpu": "500m", "memory": "8Gi"}, "limits": {"memory": "8Gi"}}
    ok(rig.apply(report, "web", "--yes"))
    assert rig.resources(web) == {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"memory": "2Gi"}}


def test_containers_are_found_by_name_and_injected_ones_left(rig):
    sidecar = manifests.container("log", requests={"cpu": "2"}, restartPolicy="Always")
    containers = [manifests.container(name, requests={"cpu": "2"}) for name in ("first", "second")]
    options = {"containers": containers, "pod_spec": {"initContainers": [sidecar]}}
    web = rig.api.create(manifests.deployment(rig.namespace, "web", 0, **options))
    second, log = (rig.entry(web, index, cpu_request_cores=1) for index in (1, 2))
    result = ok(
        rig.apply(rig.report(second, log, log.model_copy(update={"container": "proxy"})), "web", "--yes")
    )
    assert "proxy is not in the template" in result.stdout
    assert [rig.resources(web, index)["requests"]["cpu"] for index in range(3)] == ["2", "1", "1"]


def test_undo_after_several_applies_keeps_spelling_absent_blocks_and_others_edits(rig):
    spelt = {"name": "app", "resources": {"limits": {"cpu": 4, "memory": "8192Mi"}}}
    groups = [{"groupName": "small", "template": {"spec": {"containers": [{"name": "app"}]}}}]
    spec = {"headGroupSpec": {"template": {"spec": {"containers": [spelt]}}}, "workerGroupSpecs": groups}
    ray = rig.custom("RayCluster", "ray", spec)
    for cores in range(1, 12):
        advice = {"cpu_request_cores": cores, "cpu_limit_cores": cores, "memory_limit_bytes": cores * GIB}
        ok(rig.apply(rig.report(rig.entry(ray, 0, **advice), rig.entry(ray, 1, **advice)), "ray", "--yes"))
    new = {"groupName": "new", "template": {"spec": {"containers": [{"name": "app"}]}}}
    rig.api.patch(ray, [{"op": "add", "path": "/spec/workerGroupSpecs/0", "value": new}])
    ok(rig.undo("ray", "--yes"))
    live = rig.api.get(ray)
    assert json.dumps(live["spec"], sort_keys=True) == json.dumps(
        spec | {"workerGroupSpecs": [new, *groups]}, sort_keys=True
    )
    assert "annotations" not in live["metadata"]


def test_a_fraction_is_set_in_the_pods_annotations(rig):
    manifest = manifests.cronjob(rig.namespace, "nightly", pod_spec={"schedulerName": "kai-scheduler"})
    manifest["spec"]["jobTemplate"]["spec"]["template"]["metadata"]["annotations"] = {"gpu-fraction": "0.50"}
    nightly = rig.api.create(manifest)
    quarter = Gpu(resource="gpu-fraction", count=1, share=Share(by="kai", fraction=0.25))
    assert (
        "start later" in ok(rig.apply(rig.report(rig.entry(nightly, gpu=quarter)), "nightly", "--yes")).stdout
    )
    template = rig.api.get(nightly)["spec"]["jobTemplate"]["spec"]["template"]
    assert template["metadata"]["annotations"] == {"gpu-fraction": "0.25"}
    ok(rig.undo("cronjob/nightly", "--yes"))
    assert rig.is_as(nightly)


@pytest.mark.parametrize(("choice", "cpu"), [("keep", "3"), ("overwrite", "4")])
def test_undo_does_not_overwrite_a_later_size_unasked(rig, choice, cpu):
    web = rig.service(replicas=0)
    ok(rig.apply(rig.report(web), "web", "--yes"))
    path = "/spec/template/spec/containers/0/resources/requests/cpu"
    rig.api.patch(web, [{"op": "replace", "path": path, "value": "3"}])
    fails(rig.undo("web", "--yes"), "Someone has since set requests.cpu", "--on-conflict")
    ok(rig.undo("web", "--yes", "--on-conflict", choice))
    assert rig.resources(web) == {"requests": {"cpu": cpu, "memory": "8Gi"}, "limits": {"memory": "8Gi"}}


@pytest.mark.parametrize(
    ("text", "phrase"), [("{", "damaged"), ("[]", "damaged"), ('{"version":2}', "newer")]
)
def test_a_record_that_cannot_be_read_is_never_overwritten(rig, text, phrase):
    web = rig.service(replicas=0, annotations={RECORD: text})
    fails(rig.apply(rig.report(web), "web", "--yes"), phrase)
    fails(rig.undo("web", "--yes"), phrase)
    assert not rig.writes


def test_a_record_of_the_first_version_still_opens(rig):
    record = (
        '{"version":1,"of":"Deployment/web","steps":[{"at":"2026-12-25T06:00:00Z","later_field":1,"edits":['
        '{"container":"app","area":"requests","key":"cpu","before":"16","after":"4"},'
        '{"container":"app","area":"limits","key":"memory","after":"8Gi","new_blocks":1}]}]}'
    )
    web = rig.service(replicas=0, annotations={RECORD: record})
    ok(rig.undo("web", "--yes"))
    assert rig.resources(web) == {"requests": {"cpu": "16", "memory": "8Gi"}}


def test_names_that_are_wrong_or_ambiguous_are_explained(rig):
    web, twin = rig.service(replicas=0), rig.service(maker=manifests.statefulset, replicas=0)
    report = rig.report(web, twin)
    fails(rig.apply(report, "wbe", "--yes"), "Did you mean web?")
    fails(rig.apply(report, "web", "--yes"), f"{rig.namespace}/StatefulSet/web")
    ok(rig.apply(report, "deployment/web", f"{rig.namespace}/StatefulSet/web", "--yes"))
    fails(rig.undo("web", "--yes"), "Deployment/web or StatefulSet/web")
    fails(rig.undo("other", "--yes"), "no workload called other")


def test_in_place_the_same_pods_change_and_change_back_through_any_kill(rig):
    rig.node()
    web = rig.service(replicas=2)
    before = {pod["metadata"]["uid"]: pod["spec"] for pod in rig.pods()}
    report = rig.report(web)
    ok(rig.with_kills(lambda: rig.apply(report, "web", "--yes", "--in-place")))
    assert {pod["metadata"]["uid"] for pod in rig.pods() if shrunk(pod)} == before.keys()
    assert rig.api.get(web)["spec"] == web["spec"]
    assert sum(path.endswith("/resize") for _, path in rig.writes) == 2
    ok(rig.with_kills(lambda: rig.undo("web", "--yes")))
    assert {pod["metadata"]["uid"]: pod["spec"] for pod in rig.pods()} == before
    assert rig.is_as(web)


def test_in_place_is_rolled_back_after_an_oom_kill(rig):
    rig.node()
    web = rig.service()
    rig.kubelet.fate = lambda pod: kubelet.OOM_KILLED if shrunk(pod) else kubelet.READY
    fails(rig.apply(rig.report(web), "web", "--yes", "--in-place"), "Rolled back", "OOM-killed")
    assert rig.is_as(web)
    assert not any(map(shrunk, rig.pods()))


def test_in_place_resizes_the_requests_of_a_container_without_limits(rig):
    rig.node()
    web = rig.service(limits={})
    before = rig.pods()[0]["spec"]
    assert "gets no memory limit" in ok(rig.apply(rig.report(web), "web", "--yes", "--in-place")).stdout
    assert rig.pods()[0]["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "500m", "memory": "1Gi"}
    }
    ok(rig.undo("web", "--yes"))
    assert rig.pods()[0]["spec"] == before


def test_in_place_refuses_what_could_not_be_undone(rig):
    rig.node()
    web = rig.service(requests={}, limits={})
    fails(rig.apply(rig.report(web), "web", "--yes", "--in-place"), "requests.cpu", "in place")
    assert not rig.writes


@pytest.mark.parametrize("kind", ["deploy", "deployments", "deployment.apps", "Deployment.v1.apps"])
def test_kinds_are_spelt_as_for_kubectl(rig, kind):
    web = rig.service(replicas=0)
    report = rig.report(web)
    for other in ("sts", "deployment.batch"):
        fails(rig.apply(report, f"{other}/web"), "no advice")
    ok(rig.apply(report, f"{rig.namespace}/{kind}/web", "--yes", "--no-wait"))
    assert "No change" in ok(rig.apply(report, f"{kind}/web")).stdout
    ok(rig.undo(f"{kind}/web", "--yes", "--no-wait"))
    assert rig.is_as(web)


def test_after_a_real_kill_another_machine_undoes_it(rig, recommend):
    rig.node()
    web = rig.service()
    rig.kubelet.fate = lambda pod: kubelet.UNREADY if shrunk(pod) else kubelet.READY
    access = ("--kubeconfig", rig.api.kubeconfig)
    with recommend.start("apply", "--report", rig.report(web), "web", "--yes", *access) as process:
        try:
            rig.api.wait_for(lambda: any(map(shrunk, rig.pods())), "the new pod")
        finally:
            process.send_signal(signal.SIGKILL)
    ok(rig.undo("web", "--yes"))
    assert rig.is_as(web)
    assert not any(map(shrunk, rig.pods()))
