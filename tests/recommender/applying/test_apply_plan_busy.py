"""`apply --plan` on a cluster with batch work, quotas and queues."""

import contextlib
import time
from datetime import UTC, datetime

import pytest

from models.plan import WAITING_LABEL, Move, Plan
from models.sizes import Gpu
from tests.models.planning.test_planning_quotas import queue, quota
from tests.recommender.applying.rig import SLICE, WHOLE, fails, ok
from tests.recommender.applying.test_apply_plan import LAYOUT, Site
from tests.scenarios import manifests
from tests.servers import kubelet
from tests.servers.api_client import ApiError
from tests.servers.control_plane import rule

IN_SERVICE, CORDONED = {"a": ("all-disabled", False)}, {"a": ("all-disabled", True)}


@pytest.fixture
def site(rig):
    """One node of one card."""
    with contextlib.ExitStack() as stack:
        site = Site(rig, stack)
        rig.node("a", gpus=1)
        site.start()
        yield site
    assert not site.manager.harms


@pytest.fixture
def training(site):
    """The plan for a node that runs a Job."""
    site.api.create(manifests.job(site.rig.namespace, "train", limits=WHOLE))
    site.rig.kubelet.wait_until_ready(1)
    return site.plan(["a"])


def end_the_job(site):
    site.rig.kubelet.fate = lambda pod: kubelet.SUCCEEDED
    site.rig.kubelet.wait_until_ready(0)


def test_a_node_waits_across_runs_for_its_batch_work(site, training):
    assert "It would be cordoned" in ok(site.apply(training)).stdout
    fails(site.apply(training, "--yes", "--drain-deadline", "0"), "a training job")
    assert site.state() == site.before
    first, second = (ok(site.apply(training, "--yes")).stdout for _ in range(2))
    assert "of Job train, running since" in first and "1 waiting for batch work" in first
    assert "The plan is not finished" in first
    assert first == second  # the deadline is the first run's
    assert site.nodes() == CORDONED and site.api.list("Node", labelSelector=WAITING_LABEL)
    end_the_job(site)
    ok(site.apply(training, "--yes"))
    assert site.nodes() == {"a": (LAYOUT, False)} and not site.evictions()
    assert not site.api.list("Node", labelSelector=WAITING_LABEL)
    ok(site.undo("--yes"))
    assert site.state() == site.before


def test_a_node_that_needs_the_room_of_a_waiting_one_is_left_for_the_next_run(site, training):
    site.rig.node("b", gpus=1)
    site.rig.service(gpu=WHOLE)
    shown = ok(site.apply(site.plan(["b", "a"]), "--yes")).stdout
    assert "1 waiting for batch work, 1 left for the next run" in shown
    assert site.nodes() == CORDONED | {"b": ("all-disabled", False)}


def test_undo_gives_a_waiting_node_back(site, training):
    ok(site.apply(training, "--yes"))
    assert "It no longer waits" in ok(site.undo("--yes")).stdout
    assert site.state() == site.before


@pytest.mark.parametrize("ending", ["deadline", "stale plan", "uncordoned"])
def test_a_node_is_given_back_and_not_cordoned_again_for_the_same_work(site, training, ending):
    ok(site.apply(training, "--yes", "--drain-deadline", "1h" if ending == "uncordoned" else "3s"))
    assert site.nodes() == CORDONED
    if ending == "uncordoned":
        site.api.patch("/api/v1/nodes/a", {"spec": {"unschedulable": None}})
    else:
        time.sleep(3)
    old = site.plan(["a"], generated_at=datetime(2020, 1, 1, tzinfo=UTC))
    assert "is given back" in fails(site.apply(old if ending == "stale plan" else training, "--yes")).stdout
    fails(site.apply(training, "--yes"), "outlasted an earlier wait")
    assert site.nodes() == IN_SERVICE
    ok(site.undo("--yes"))
    assert site.state() == site.before and not site.manager.made


def test_work_that_ended_after_the_deadline_still_frees_the_node(site, training):
    ok(site.apply(training, "--yes", "--drain-deadline", "2s"))
    time.sleep(2)
    end_the_job(site)
    ok(site.apply(training, "--yes"))
    assert site.nodes() == {"a": (LAYOUT, False)}


def test_a_node_that_also_runs_a_notebook_does_not_wait(site, training):
    site.rig.service(labels={"notebook-name": "web"})
    fails(site.apply(training, "--yes"), "a notebook")
    assert not site.rig.writes


def test_finished_jobs_hold_no_cards(site):
    whole = Gpu(resource="nvidia.com/gpu", count=1)
    finished = [
        Move(
            namespace=site.rig.namespace,
            kind="Job",
            name=f"run-{n}",
            container="app",
            current=whole,
            planned=SLICE,
        )
        for n in range(8)
    ]
    site.rig.service(gpu=WHOLE)
    plan = Plan.model_validate_json(site.plan(["a"]).read_text())
    counts = {"moves": tuple(finished), "gpus_before": 9, "gpus_after": 2, "gpus_held": 1}
    text = ok(site.apply(site.rig.save(plan.model_copy(update=counts)))).stdout
    assert ": 0 of the plan's 7. 1 would be in use" in text


@pytest.fixture
def limits(site):
    """A quota of no GPUs, and a queue that has the one card."""
    made = (
        site.api.create(quota(site.rig.namespace, {"nvidia.com/gpu": 0})),
        site.api.create(queue("q", {"any": 1})),
    )
    yield made
    for document in made:
        site.api.delete(document)


def test_a_hole_stops_the_plan_until_it_is_patched_and_undo_takes_the_patches_back(site, limits):
    rig, plan = site.rig, site.plan(["a"])
    assert "Refused: The new slices would escape a quota" in ok(site.apply(plan)).stdout
    assert "2 would have its quota changed" in ok(site.apply(plan, "--patch-quotas")).stdout
    fails(
        site.apply(plan, "--yes"), f"ResourceQuota {rig.namespace}/gpus", "ClusterQueue q", "--patch-quotas"
    )
    assert not rig.writes
    ok(rig.with_kills(lambda: site.apply(plan, "--yes", "--patch-quotas")))
    assert site.nodes() == {"a": (LAYOUT, False)}
    with pytest.raises(ApiError, match="exceeded quota"):
        site.api.create(manifests.pod(rig.namespace, "greedy", limits={SLICE.resource: 4}))
    (flavor,) = site.api.get(limits[1])["spec"]["resourceGroups"][0]["flavors"]
    assert {entry["name"]: entry["nominalQuota"] for entry in flavor["resources"]} == {
        "nvidia.com/gpu": "0",
        SLICE.resource: "7",
    }
    ok(site.apply(plan, "--yes"))
    ok(rig.with_kills(lambda: site.undo("--yes")))
    assert all(map(rig.is_as, limits)) and site.state() == site.before


def test_undo_keeps_a_hole_closed_while_slices_remain_and_a_limit_that_someone_changed(site, limits):
    ok(site.apply(site.plan(["a"]), "--yes", "--patch-quotas"))
    key = f"requests.{SLICE.resource}"
    notebook = site.rig.service(labels={"notebook-name": "web"})
    assert "quotas that were changed stay so" in fails(site.undo("--yes"), "a notebook").stdout
    assert site.api.get(limits[0])["spec"]["hard"][key] == "0"
    site.api.delete(notebook)
    site.rig.kubelet.wait_until_ready(0)
    site.api.patch(limits[0], {"spec": {"hard": {key: "2"}}})
    fails(site.undo("--yes"), "Someone has since changed its quota")
    ok(site.undo("--yes", "--on-conflict", "keep"))
    assert site.api.get(limits[0])["spec"]["hard"][key] == "2" and site.rig.is_as(limits[1])


def test_a_later_plan_raises_only_the_limit_that_an_earlier_one_set(site, request):
    rig, key = site.rig, f"requests.{SLICE.resource}"
    limit = site.api.create(quota(rig.namespace, {"nvidia.com/gpu": 3}))
    request.addfinalizer(lambda: site.api.delete(limit))
    first = Plan.model_validate_json(site.plan(["a"]).read_text())
    ok(site.apply(rig.save(first), "--yes", "--patch-quotas"))
    assert site.api.get(limit)["spec"]["hard"][key] == "0"

    def later(pods):
        whole = Gpu(resource="nvidia.com/gpu", count=1)
        move = Move(
            namespace=rig.namespace,
            kind="Job",
            name="run",
            container="app",
            current=whole,
            planned=SLICE,
            pods=pods,
        )
        nodes = tuple(node.model_copy(update={"changed": False}) for node in first.nodes)
        return rig.save(first.model_copy(update={"moves": (move,), "nodes": nodes}))

    for pods, flags, expected in ((2, (), "0"), (2, ["--patch-quotas"], "2"), (5, ["--patch-quotas"], "3")):
        ok(site.apply(later(pods), "--yes", *flags))
        assert site.api.get(limit)["spec"]["hard"][key] == expected
    site.api.patch(limit, {"spec": {"hard": {key: "1"}}})
    assert "Someone else set that limit" in ok(site.apply(later(2), "--yes", "--patch-quotas")).stderr
    assert site.api.get(limit)["spec"]["hard"][key] == "1"
    site.api.patch(limit, {"spec": {"hard": {key: "3"}}})
    assert f"{key}: 0 -> (unset)" in ok(site.undo("--yes")).stdout
    assert rig.is_as(limit)


def test_quotas_in_git_or_out_of_sight_are_refused_unless_allowed(site, limits):
    plan = site.plan(["a"])
    site.api.patch(limits[1], {"metadata": {"labels": {"argocd.argoproj.io/instance": "kueue"}}})
    fails(site.apply(plan, "--yes", "--patch-quotas"), "Argo CD manages ClusterQueue q")
    rules = [rule("get list create patch", "nodes pods configmaps clusterpolicies.nvidia.com")]
    blind = site.api.service_account(site.rig.namespace, cluster_rules=rules)
    fails(site.apply(plan, "--yes", account=blind), "may not list resourcequotas")
    assert not site.rig.writes
    ok(site.apply(plan, "--yes", "--allow-open-quotas"))
    assert site.nodes() == {"a": (LAYOUT, False)} and site.rig.is_as(limits[0])
