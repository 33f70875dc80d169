"""Rules, autoscalers and scaling that came after the report, and reports that were cut down."""

import json

import pytest

from models.findings import Finding
from models.kube.obstacles import blocked_by
from models.report import Outcome
from tests.recommender.applying.rig import OPT_IN, STOPS_FIRST, fails, ok, on_servers
from tests.recommender.applying.test_apply_refusals import refused
from tests.scenarios import manifests
from tests.servers.control_plane import rule

WEB = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}
ON_QUEUE = [
    {"type": "External", "external": {"metric": {"name": "queue"}, "target": {"type": "Value", "value": 1}}}
]


def limit_range(rig, **item):
    return rig.custom("LimitRange", "rule", {"limits": [{"type": "Container"} | item]})


def quota(rig, hard, **spec):
    made = rig.custom("ResourceQuota", "rule", {"hard": hard, **spec})
    rig.api.wait_for(lambda: rig.api.get(made)["status"].get("used"))


@pytest.mark.parametrize(
    ("item", "phrase"),
    [
        ({"min": {"cpu": "1"}}, "no less cpu than 1, and the advice is 500m"),
        ({"type": "Pod", "min": {"memory": "4Gi"}}, "allows a pod no less memory"),
        ({"maxLimitRequestRatio": {"memory": "1.5"}}, "at most 1.5 times"),
        ({"default": {"cpu": "200m"}}, "default cpu limit"),
    ],
)
def test_a_new_limit_range_stops_a_dry_run_too_and_has_no_override(rig, item, phrase):
    report = rig.report(rig.service(replicas=0, spec=STOPS_FIRST))
    limit_range(rig, **item)
    assert phrase in fails(rig.apply(report, "web"), "not-admitted").stderr
    refused(rig, report, "not-admitted")


def test_a_limit_range_is_held_against_the_model_in_use_and_said_once(rig):
    report = rig.report(rig.service(replicas=0))
    limit_range(rig, min={"cpu": "300m"})
    ok(rig.apply(report, "web"))
    result = fails(rig.apply(report, "web", "--model", "cost", output="table"))
    assert "the advice is 250m" in result.stderr
    assert (result.stdout + result.stderr).count("LimitRange rule") == 1


REPORTED = {
    "outcomes": {
        model: Outcome(
            availability="blocked", obstacles=[blocked_by("LimitRange", "cpu", f"old wants 1.5, not {cpu}")]
        )
        for model, cpu in (("cost", "250m"), ("performance", "500m"))
    }
}


def test_what_the_report_found_counts_only_where_the_rules_cannot_be_read(rig):
    entry = rig.entry(rig.service(replicas=0))
    tenant = rig.api.service_account(
        rig.namespace, [rule("get patch", "deployments.apps"), rule("list", "pods")]
    )
    notes = ok(rig.apply(rig.report(entry), "web", account=tenant)).outcomes["web"]["notes"]
    assert "scaledobjects, limitranges, resourcequotas" in notes[0]
    report = rig.report(entry.model_copy(update=REPORTED))
    ok(rig.apply(report, "web"))
    assert "not 500m" in refused(rig, report, "not-admitted", account=tenant)
    assert "250m" not in rig.apply(report, "web", account=tenant).stderr


@pytest.mark.parametrize(
    ("hard", "scopes", "phrase"),
    [
        ({"limits.cpu": "100"}, [], "each container must set it"),
        ({"requests.cpu": "400m"}, ["NotTerminating"], "the advice needs 500m"),
        ({"requests.cpu": "700m"}, ["NotBestEffort"], "no room for its new pods"),
        ({"requests.cpu": "1"}, [], None),
        ({"requests.cpu": "400m"}, ["Terminating"], None),
    ],
)
def test_a_new_quota_refuses_only_what_it_would_forbid(rig, hard, scopes, phrase):
    rig.node()
    report = rig.report(rig.service(replicas=2, spec=STOPS_FIRST))
    quota(rig, hard, scopes=scopes)
    if phrase:
        assert phrase in refused(rig, report, "not-admitted")
    else:
        ok(rig.apply(report, "web"))


@on_servers
def test_in_place_the_server_holds_a_resize_to_a_new_limit_range(rig):
    rig.node()
    report = rig.report(rig.service())
    limit_range(rig, min={"cpu": "1"})
    rig.api.wait_for(lambda: rig.apply(report, "web", "--in-place").code, "the server to see the rule")
    assert "minimum cpu" in fails(rig.apply(report, "web", "--in-place", "--yes"), "forbidden").stderr
    assert not rig.writes


def test_undo_stops_no_pod_whose_old_size_is_now_forbidden(rig):
    rig.node()
    ok(rig.apply(rig.report(rig.service(spec=STOPS_FIRST)), "web", "--yes"))
    limit_range(rig, max={"memory": "4Gi"})
    rig.writes.clear()
    fails(rig.undo("web", "--yes", "--allow-no-room"), "not-admitted")
    assert not rig.writes


@pytest.mark.parametrize(
    ("kind", "spec", "steers"),
    [
        ("VerticalPodAutoscaler", {"targetRef": WEB}, True),
        ("VerticalPodAutoscaler", {"targetRef": WEB, "updatePolicy": {"updateMode": "Off"}}, False),
        ("VerticalPodAutoscaler", {"targetRef": WEB | {"name": "other"}}, False),
        ("ScaledObject", {"scaleTargetRef": {"name": "web"}, "triggers": [{"type": "memory"}]}, True),
    ],
)
def test_a_new_autoscaler(rig, kind, spec, steers):
    report = rig.report(rig.service(replicas=0))
    rig.custom(kind, "scaler", spec)
    if steers:
        refused(rig, report, "autoscaled")
    else:
        ok(rig.apply(report, "web"))


def test_unattended_nothing_changes_where_autoscalers_cannot_be_listed(rig):
    report = rig.report(rig.service(replicas=0, annotations=OPT_IN))
    blind = rig.api.service_account(
        rig.namespace, [rule("get patch", "deployments.apps"), rule("list", "pods")]
    )
    assert ok(rig.apply(report, "--yes", account=blind)).states == {"web": "unchecked"}
    assert ok(rig.apply(report, "--yes", "--allow-unchecked", account=blind)).states == {"web": "done"}


def test_a_limit_may_rise_under_an_autoscaler(rig):
    report = rig.report(rig.entry(rig.service(replicas=0), memory_limit_bytes=2**34))
    rig.custom("VerticalPodAutoscaler", "scaler", {"targetRef": WEB})
    assert ok(rig.apply(report, "web")).states == {"web": "proposed"}


def test_scaling_passes_only_under_an_autoscaler_and_only_alone(rig):
    web = rig.service(replicas=0)
    report = rig.report(web)
    rig.api.patch(web, {"spec": {"replicas": 2}})
    rig.custom("VerticalPodAutoscaler", "off", {"targetRef": WEB, "updatePolicy": {"updateMode": "Off"}})
    assert "from 0 to 2" in refused(rig, report, "changed-since-report")
    rig.custom(
        "HorizontalPodAutoscaler", "web", {"scaleTargetRef": WEB, "maxReplicas": 3, "metrics": ON_QUEUE}
    )
    assert ok(rig.apply(report, "web")).states == {"web": "proposed"}
    rig.api.patch(web, {"spec": {"minReadySeconds": 1}})
    assert "its spec was edited" in refused(rig, report, "changed-since-report")
    rig.api.patch(web, [cpu_request("3")])
    assert "CPU 3" in refused(rig, report, "changed-since-report")


def cpu_request(value):
    return {"op": "add", "path": "/spec/template/spec/containers/0/resources/requests/cpu", "value": value}


def trim(path):
    fields = (
        "namespace",
        "kind",
        "name",
        "role",
        "container",
        "confidence",
        "current",
        "cost",
        "performance",
    )
    whole = json.loads(path.read_text())
    entries = [{field: entry[field] for field in fields} for entry in whole["recommendations"]]
    path.write_text(
        json.dumps({"schema_version": 1, "findings": whole["findings"], "recommendations": entries})
    )
    return path


def test_a_trimmed_report_is_shown_and_is_applied_with_its_flag(rig):
    web = rig.service(replicas=0)
    report = trim(rig.report(web))
    shown = ok(rig.apply(report, "web"))
    assert shown.states == {"web": "proposed"}
    assert "--allow-trimmed" in shown.stderr
    assert "`generated_at`" in fails(rig.apply(report, "web", "--yes")).stderr and not rig.writes
    ok(rig.apply(report, "web", "--yes", "--allow-trimmed"))
    assert rig.resources(web)["requests"]["cpu"] == "500m"
    assert ok(rig.apply(report, "web", "--yes", "--allow-trimmed")).states == {"web": "nothing-to-do"}
    ok(rig.undo("web", "--yes"))
    assert rig.is_as(web)


@pytest.mark.parametrize(
    "resources",
    [
        {"requests": {"cpu": "3", "memory": "8Gi"}, "limits": {"memory": "8Gi"}},
        {"requests": {"cpu": "4", "memory": "8Gi"}, "limits": {"memory": "8Gi", "cpu": "4"}},
        {},
    ],
)
def test_a_trimmed_report_must_have_the_live_sizes(rig, resources):
    web = rig.service(replicas=0)
    report = trim(rig.report(web))
    rig.api.patch(
        web, [{"op": "add", "path": "/spec/template/spec/containers/0/resources", "value": resources}]
    )
    fails(rig.apply(report, "web", "--yes", "--allow-trimmed"), "changed-since-report")
    assert not rig.writes


def test_the_flag_for_trimmed_reports_admits_neither_the_demo_nor_an_unread_workload(rig):
    entry = rig.entry(rig.api.create(manifests.deployment(rig.namespace, "web", 0, requests={"cpu": 4})))
    demo = trim(rig.report(entry, findings=[Finding(code="synthetic-data", message="Demo.")]))
    assert "synthetic" in fails(rig.apply(demo, "web", "--yes", "--allow-trimmed")).stderr
    unread = rig.report(entry.model_copy(update={"target": None}))
    fails(rig.apply(unread, "web", "--yes", "--allow-trimmed"), "cannot-resize")
