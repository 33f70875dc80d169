"""A stop, and its undo, are done when the pods are seen to go and to come back."""

from dataclasses import replace

import pytest

from models.automation import Automation
from models.refusals import Code, Refusal
from recommender.cli import acting
from tests.recommender.applying.rig import WHOLE, fails, ok, shrunk
from tests.scenarios import manifests
from tests.servers import kubelet
from tests.servers.control_plane import rule

OPTS_IN = {"gpu-rightsizer/stop-idle-after": "8h"}
STOP_AT, STOPPED = "gpu-rightsizer/stop-at", "kubeflow-resource-stopped"


def idle_service(rig, name="web"):
    return rig.service(name, gpu=WHOLE, annotations=OPTS_IN)


def due(rig, *workloads):
    """Warns the workloads and lets the grace period pass. Gives the report."""
    report = rig.report(*map(rig.idle, workloads))
    assert set(ok(rig.reclaim(report, "--yes")).states.values()) == {"announced"}
    rig.clock.skip(12 * 3600 + 1)
    return report


def annotations(rig, workload):
    return rig.api.get(workload)["metadata"]["annotations"]


@pytest.fixture
def web(rig):
    """An idle service on the cluster's only card."""
    rig.node(gpus=1)
    return idle_service(rig)


@pytest.fixture
def notebook(rig):
    """A Notebook with a pod, and no operator to act on a stop."""
    rig.node(gpus=1)
    made = rig.custom("Notebook", "nb", {"template": manifests.template(limits=WHOLE)}, annotations=OPTS_IN)
    rig.api.create(manifests.pod(rig.namespace, "nb-0", labels={"notebook-name": "nb"}, limits=WHOLE))
    rig.kubelet.wait_until_ready(1)
    return made


def test_a_stop_is_done_when_the_pods_are_gone_and_its_undo_when_they_are_ready(rig, web):
    assert ok(rig.reclaim(due(rig, web), "--yes")).states == {"web": "done"}
    assert not rig.api.list("Pod", rig.namespace)
    assert ok(rig.undo("web", "--yes")).states == {"web": "done"}
    assert rig.steady(web) and rig.is_as(web)
    assert rig.reasons() == ["StopScheduled", "StoppedIdle", "Undone"]


def test_a_stop_that_has_no_effect_says_that_it_waits_and_is_taken_back_at_its_deadline(rig, notebook):
    report = due(rig, notebook)
    outcome = ok(rig.reclaim(report, "--yes")).outcomes["nb"]
    assert outcome["phase"] == "verifying" and "nb-0" in outcome["waits_for"]
    rig.clock.skip(600)
    assert fails(rig.reclaim(report, "--yes"), "timed-out").outcomes["nb"]["phase"] == "reverted"
    assert STOPPED not in annotations(rig, notebook)
    assert ok(rig.reclaim(report, "--yes")).states == {"nb": "backing-off"}


def test_undo_of_a_stop_with_no_card_free_says_that_it_waits(rig, web):
    ok(rig.reclaim(due(rig, web), "--yes"))
    other = rig.service("other", gpu=WHOLE)
    outcome = ok(rig.undo("web", "--yes")).outcomes["web"]
    assert outcome["phase"] == "verifying" and "room" in outcome["waits_for"]
    rig.api.delete(other)
    assert ok(rig.undo("web", "--yes", "--no-wait")).states == {"web": "verifying"}
    rig.api.wait_for(lambda: rig.steady(web))
    assert ok(rig.undo("web", "--yes")).states == {"web": "done"} and rig.is_as(web)


def test_undo_of_a_stop_fails_if_the_pods_do_not_come_back_well(rig, web):
    ok(rig.reclaim(due(rig, web), "--yes"))
    rig.kubelet.fate = lambda pod: kubelet.CRASH_LOOPING
    fails(rig.undo("web", "--yes"), "crash-looping")
    assert rig.is_as(web)


def test_a_report_from_before_its_undo_brings_no_new_warning(rig, web):
    report = due(rig, web)
    ok(rig.reclaim(report, "--yes"))
    ok(rig.undo("web", "--yes"))
    assert ok(rig.reclaim(report, "--yes")).states == {"web": "in-use"}


def test_starting_it_again_keeps_the_sizes_that_it_ran_with(rig):
    rig.node()
    web = idle_service(rig)
    ok(rig.apply(rig.report(web), "web", "--yes"))
    ok(rig.reclaim(due(rig, rig.api.get(web)), "--yes"))
    assert ok(rig.undo("web", "--yes")).outcomes["web"]["notes"]
    assert [shrunk(pod) for pod in rig.pods()] == [True]
    ok(rig.undo("web", "--yes"))
    assert rig.is_as(web)


def test_undo_leaves_a_stop_that_its_owner_has_made_since(rig, notebook):
    ok(rig.reclaim(due(rig, notebook), "--yes", "--no-wait"))
    rig.api.patch(notebook, {"metadata": {"annotations": {STOPPED: "by its owner, later"}}})
    ok(rig.undo("nb", "--yes"))
    assert annotations(rig, notebook) == OPTS_IN | {STOPPED: "by its owner, later"}


def test_a_stop_waits_while_a_disruption_budget_is_short_for_now(rig, web):
    report = due(rig, web)
    rig.budget(maxUnavailable=1)
    sibling = rig.api.create(manifests.pod(rig.namespace, "other", labels={"app": "web"}, limits=WHOLE))
    rig.api.play()
    assert ok(rig.reclaim(report, "--yes")).states == {"web": "waiting"}
    rig.api.delete(sibling)
    rig.api.play()
    assert ok(rig.reclaim(report, "--yes")).states == {"web": "done"}


def test_one_run_warns_only_so_many_and_stops_only_so_many(rig):
    rig.node(gpus=3)
    report = rig.report(*(rig.idle(idle_service(rig, name)) for name in "abc"))

    def states(limit):
        return list(ok(rig.reclaim(report, "--yes", "--max-changes", limit)).states.values())

    assert states(1) == ["announced", "over-limit", "over-limit"]
    assert states(2) == ["waiting", "announced", "announced"]
    rig.clock.skip(12 * 3600 + 1)
    assert states(2) == ["done", "done", "over-limit"]


@pytest.mark.parametrize(
    ("since", "code"), [("a new pod", "in-use"), ("a gap", "telemetry-gap"), ("four months", "old-warning")]
)
def test_what_has_happened_since_the_warning_cancels_the_stop(rig, web, since, code):
    due(rig, web)
    if since == "a new pod":
        rig.api.delete(rig.pods()[0])
        rig.kubelet.wait_until_ready(1)
    rig.objection = Refusal(Code.TELEMETRY_GAP, "A gap.") if since == "a gap" else None
    rig.clock.skip(120 * 86400 if since == "four months" else 0)
    outcome = ok(rig.reclaim(rig.report(rig.idle(web)), "--yes")).outcomes["web"]
    assert (outcome["phase"], outcome["code"]) == ("cancelled", code)
    assert rig.is_as(web) and STOP_AT not in annotations(rig, web)


@pytest.mark.parametrize(("flags", "state"), [((), "unchecked"), (["--allow-unchecked"], "done")])
@pytest.mark.parametrize("listed", ["services", "horizontalpodautoscalers.autoscaling scaledobjects.keda.sh"])
def test_autoscalers_or_services_that_cannot_be_listed_rule_out_a_stop(rig, web, listed, flags, state):
    rules = [
        rule(
            "get list patch create",
            f"namespaces pods events deployments.apps poddisruptionbudgets.policy {listed}",
        )
    ]
    account = rig.api.service_account(rig.namespace, rules)
    assert ok(rig.reclaim(due(rig, web), "--yes", *flags, account=account)).states == {"web": state}
    assert len(rig.pods()) == (state == "unchecked")


@pytest.mark.parametrize(
    ("own", "hours", "code"),
    [
        (None, 23, "in-use"),
        (None, 25, None),
        ("8h", 9, None),
        ("30d", 25, None),
        ("soon", 25, None),
        ("soon", 23, "in-use"),
    ],
)
def test_under_the_policy_an_annotation_can_only_shorten_the_limit(rig, monkeypatch, own, hours, code):
    options = acting.ActingFlags.options
    policy = Automation(actions=["stop-idle"], namespaces=["test-*"])
    monkeypatch.setattr(acting.ActingFlags, "options", lambda flags: replace(options(flags), policy=policy))
    rig.node()
    web = rig.service(gpu=WHOLE, annotations=own and {"gpu-rightsizer/stop-idle-after": own})
    assert ok(rig.reclaim(rig.report(rig.idle(web, hours)), "--yes")).states == {"web": code or "announced"}
