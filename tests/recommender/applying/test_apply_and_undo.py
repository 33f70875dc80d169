"""`apply` changes what it is allowed to, and `undo` leaves it as it began."""

import json

import pytest

from models.quantities import GIB
from models.sizes import Gpu, Share
from tests.recommender.applying.rig import LEASE, OPT_IN, RECORD, SLICE, WHOLE, fails, ok, on_servers
from tests.scenarios import manifests


def test_without_yes_there_is_a_diff_and_no_write(rig):
    rig.node()
    web = rig.service()
    shown = ok(rig.apply(rig.report(web), "web", output="table")).stdout
    assert (
        "-   requests.cpu: 4\n" in shown and "+   requests.cpu: 500m\n" in shown and "1 would change" in shown
    )
    result = ok(rig.apply(rig.report(web), "web"))
    (outcome,) = result.json["outcomes"]
    assert result.json["dry_run"] and "+   requests.cpu: 500m" in outcome["diff"]
    wanted = {"action": "resize", "namespace": rig.namespace, "kind": "Deployment", "name": "web"}
    assert outcome.items() >= (wanted | {"phase": "proposed", "code": None}).items()
    assert not rig.api.find(LEASE)
    assert rig.api.get(web)["metadata"]["resourceVersion"] == web["metadata"]["resourceVersion"]


@on_servers
def test_the_dry_run_is_the_servers(rig):
    rig.node()
    web = rig.service()
    assert (
        "422"
        in fails(rig.apply(rig.report(rig.entry(web, memory_request_bytes=64 * GIB)), "web"), "error").stderr
    )


@on_servers
def test_a_slice_replaces_the_card_and_undo_brings_it_back(rig):
    rig.node(mig=[{"1g.5gb": 7}, {}])
    web = rig.service(gpu=WHOLE, requests={"cpu": "4", **WHOLE})
    report = rig.report(rig.entry(web, gpu=SLICE))
    assert ok(rig.apply(report, "web", "--yes")).states == {"web": "done"}
    assert rig.resources(web) == {
        "requests": {"cpu": "4", SLICE.resource: "1"},
        "limits": {"memory": "8Gi", SLICE.resource: "1"},
    }
    assert [SLICE.resource in pod["spec"]["containers"][0]["resources"]["limits"] for pod in rig.pods()] == [
        True
    ]
    assert rig.journal(web).work is None and len(rig.api.list("ReplicaSet", rig.namespace)) == 2
    rig.writes.clear()

    assert ok(rig.apply(report, "web", "--yes")).states == {"web": "nothing-to-do"}
    assert "+   limits.nvidia.com/gpu: 1" in ok(rig.undo("web")).outcomes["web"]["diff"]
    assert not rig.writes
    ok(rig.undo("web", "--yes"))
    assert rig.is_as(web)
    assert rig.reasons() == ["Rightsized", "Undone"]
    assert ok(rig.undo("web", "--yes")).states == {"web": "nothing-to-do"}
    assert ok(rig.apply(report, "web", "--yes", "--no-wait")).states == {"web": "verifying"}


def test_under_the_single_strategy_a_selector_picks_the_slice(rig):
    rig.node("whole", strategy="single")
    web = rig.service(gpu=WHOLE)
    rig.node("sliced", mig={"1g.5gb": 7}, strategy="single")
    report = rig.report(rig.entry(web, gpu=Gpu(resource="nvidia.com/gpu", count=1, profile="1g.5gb")))
    ok(rig.apply(report, "web", "--yes"))
    assert [pod["spec"]["nodeName"] for pod in rig.pods()] == ["sliced"]
    assert ok(rig.apply(report, "web", "--yes")).states == {"web": "nothing-to-do"}
    assert "can land on any MIG slice" in ok(rig.undo("web", "--yes")).stdout
    assert rig.is_as(web)


def test_only_opted_in_workloads_change_and_only_so_many(rig):
    made = [rig.service(name, replicas=0, annotations=OPT_IN) for name in "abc"]
    other = rig.service("other", replicas=0)
    report = rig.report(other, *made)
    unasked = ok(rig.apply(report)).outcomes["other"]
    assert unasked["code"] == "not-opted-in" and unasked["diff"]
    states = ok(rig.apply(report, "--yes", "--max-changes", 2)).states
    assert states == {"other": "not-opted-in", "a": "done", "b": "done", "c": "over-limit"}
    fails(rig.apply(report, "c", "other", "--max-changes", 1), "over-limit")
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


@on_servers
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
    fails(rig.undo("web", "--yes"), "conflict")
    ok(rig.undo("web", "--yes", "--on-conflict", choice))
    assert rig.resources(web) == {"requests": {"cpu": cpu, "memory": "8Gi"}, "limits": {"memory": "8Gi"}}


@pytest.mark.parametrize(
    ("text", "phrase"), [("{", "damaged"), ("[]", "damaged"), ('{"version":3}', "newer")]
)
def test_a_record_that_cannot_be_read_is_never_overwritten(rig, text, phrase):
    web = rig.service(replicas=0, annotations={RECORD: text})
    assert phrase in fails(rig.apply(rig.report(web), "web", "--yes"), "error").stderr
    assert phrase in fails(rig.undo("web", "--yes")).stderr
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
    assert "Did you mean web?" in fails(rig.apply(report, "wbe", "--yes")).stderr
    assert f"{rig.namespace}/StatefulSet/web" in fails(rig.apply(report, "web", "--yes")).stderr
    ok(rig.apply(report, "deployment/web", f"{rig.namespace}/StatefulSet/web", "--yes"))
    assert "Deployment/web or StatefulSet/web" in fails(rig.undo("web", "--yes")).stderr
    assert "no workload called other" in fails(rig.undo("other", "--yes")).stderr


@pytest.mark.parametrize("kind", ["deploy", "deployments", "deployment.apps", "Deployment.v1.apps"])
def test_kinds_are_spelt_as_for_kubectl(rig, kind):
    web = rig.service(replicas=0)
    report = rig.report(web)
    for other in ("sts", "deployment.batch"):
        assert "no advice" in fails(rig.apply(report, f"{other}/web")).stderr
    ok(rig.apply(report, f"{rig.namespace}/{kind}/web", "--yes", "--no-wait"))
    assert ok(rig.apply(report, f"{kind}/web")).states == {"web": "nothing-to-do"}
    ok(rig.undo(f"{kind}/web", "--yes", "--no-wait"))
    assert rig.is_as(web)
