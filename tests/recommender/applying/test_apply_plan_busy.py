"""`apply --plan` on a cluster with batch work, quotas and queues."""

from datetime import UTC, datetime

import pytest

from models.plan import WAITING_LABEL, Move, Plan
from models.sizes import Gpu
from tests.models.planning.test_planning_quotas import queue, quota
from tests.recommender.applying.rig import LAYOUT, OPT_IN, SLICE, WHOLE, fails, ok, on_servers
from tests.scenarios import manifests
from tests.servers import kubelet
from tests.servers.api_client import ApiError
from tests.servers.control_plane import rule
from tests.servers.mig_manager import POLICY

IN_SERVICE, CORDONED = {"a": ("all-disabled", False)}, {"a": ("all-disabled", True)}


@pytest.fixture
def site(site):
    """One node of one card."""
    site.rig.node("a", gpus=1)
    site.start()
    return site


@pytest.fixture
def training(site):
    """The plan for a node that runs a Job."""
    site.api.create(manifests.job(site.rig.namespace, "train", limits=WHOLE))
    site.rig.kubelet.wait_until_ready(1)
    return site.plan(["a"])


def end_the_job(site):
    site.rig.kubelet.fate = lambda pod: kubelet.SUCCEEDED
    site.rig.kubelet.wait_until_ready(0)


@on_servers
def test_a_node_waits_across_runs_for_its_batch_work(site, training):
    assert ok(site.apply(training)).states["a"] == "proposed"
    fails(site.apply(training, "--yes", "--drain-deadline", "0"), "batch-work")
    assert site.state() == site.before
    first = ok(site.apply(training, "--yes")).outcomes["a"]
    assert first["phase"] == "waiting" and "Job train" in first["waits_for"]
    written = len(site.rig.writes)
    assert ok(site.apply(training, "--yes")).states["a"] == "waiting"
    assert len(site.rig.writes) == written  # so the deadline is the first run's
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
    states = ok(site.apply(site.plan(["b", "a"]), "--yes")).states
    assert (states["a"], states["b"]) == ("waiting", "no-room")
    assert site.nodes() == CORDONED | {"b": ("all-disabled", False)}


def test_undo_gives_a_waiting_node_back(site, training):
    ok(site.apply(training, "--yes"))
    ok(site.undo("--yes"))
    assert site.state() == site.before


@pytest.mark.parametrize("ending", ["deadline", "stale plan", "uncordoned"])
def test_a_node_is_given_back_and_not_cordoned_again_for_the_same_work(site, training, ending):
    ok(site.apply(training, "--yes", "--drain-deadline", "1h"))
    assert site.nodes() == CORDONED
    if ending == "uncordoned":
        site.api.patch("/api/v1/nodes/a", {"spec": {"unschedulable": None}})
    else:
        site.rig.clock.skip(3600)
    old = site.plan(["a"], generated_at=datetime(2020, 1, 1, tzinfo=UTC))
    fails(site.apply(old if ending == "stale plan" else training, "--yes"))
    assert site.nodes() == IN_SERVICE
    fails(site.apply(training, "--yes"), "batch-work")
    assert site.nodes() == IN_SERVICE
    ok(site.undo("--yes"))
    assert site.state() == site.before and not site.manager.made


def test_work_that_ended_after_the_deadline_still_frees_the_node(site, training):
    ok(site.apply(training, "--yes", "--drain-deadline", "2s"))
    site.rig.clock.skip(2)
    end_the_job(site)
    ok(site.apply(training, "--yes"))
    assert site.nodes() == {"a": (LAYOUT, False)}


def test_a_node_that_also_runs_a_notebook_does_not_wait(site, training):
    site.rig.service(labels={"notebook-name": "web"})
    fails(site.apply(training, "--yes"), "notebook")
    assert not site.rig.writes


def test_a_job_with_no_gpu_does_not_hold_up_its_node(site):
    site.api.create(manifests.job(site.rig.namespace, "report"))
    site.rig.kubelet.wait_until_ready(1)
    assert ok(site.apply(site.plan(["a"]), "--yes")).states["a"] == "done" and not site.evictions()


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
    text = ok(site.apply(site.rig.save(plan.model_copy(update=counts)))).stderr
    assert ": 0 of the plan's 7. 1 card would be in use" in text


@pytest.fixture
def limits(site):
    """A quota of no GPUs, and a queue that has the one card."""
    made = (
        site.api.create(quota(site.rig.namespace, {"nvidia.com/gpu": 0})),
        site.api.create(queue("q", {"any": 1})),
    )
    site.api.wait_for(lambda: site.api.get(made[0])["status"].get("hard"))
    return made


@on_servers
def test_a_hole_stops_the_plan_until_it_is_patched_and_undo_takes_the_patches_back(site, limits):
    rig, plan = site.rig, site.plan(["a"])
    for flags, state in (((), "open-quotas"), (["--patch-quotas"], "proposed")):
        assert dict.fromkeys(("gpus", "q"), state).items() <= ok(site.apply(plan, *flags)).states.items()
    assert fails(site.apply(plan, "--yes")).states["a"] == "open-quotas"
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


PROTECTED = {"karpenter.sh/do-not-disrupt": "true"}


@pytest.mark.parametrize("obstacle", ["do-not-disrupt", "no-room", "gitops"])
def test_no_quota_changes_while_no_node_can_go_on(site, obstacle):
    if obstacle == "gitops":
        site.api.patch(POLICY, {"metadata": {"labels": {"argocd.argoproj.io/instance": "operator"}}})
    else:
        site.rig.service(gpu=WHOLE, annotations=PROTECTED if obstacle == "do-not-disrupt" else {})
    site.api.create(queue("q", {"any": 1}))
    plan = site.plan(["a"])
    assert ok(site.apply(plan, "--patch-quotas")).states["q"] == obstacle
    assert fails(site.apply(plan, "--yes", "--patch-quotas")).states["q"] == obstacle
    assert not site.rig.writes


def test_quotas_change_for_a_node_that_only_waits_for_batch_work(site, training, limits):
    ok(site.apply(training, "--yes", "--patch-quotas"))
    assert site.nodes() == CORDONED and not any(map(site.rig.is_as, limits))


@pytest.mark.parametrize("stays", [False, True])
def test_a_move_to_slices_that_exist_goes_on_and_quotas_change_only_if_it_empties_a_node(site, stays):
    rig = site.rig
    mover = rig.service("mover", gpu=WHOLE, annotations=OPT_IN)
    if stays:
        rig.service(labels={"notebook-name": "web"})
    rig.node("sliced", gpus=1, mig={"1g.5gb": 7})
    limit = site.api.create(queue("q", {"any": 1}))
    plan = Plan.model_validate_json(site.plan(["a"], [mover]).read_text())
    moves = tuple(move.model_copy(update={"nodes": ("sliced",)}) for move in plan.moves)
    result = site.apply(rig.save(plan.model_copy(update={"moves": moves})), "--yes", "--patch-quotas")
    (fails if stays else ok)(result)
    assert rig.where("mover") == ["sliced"] and rig.is_as(limit) == stays
    assert site.nodes()["a"] == ("all-disabled" if stays else LAYOUT, False)


def test_undo_keeps_a_hole_closed_while_slices_remain_and_a_limit_that_someone_changed(site, limits):
    ok(site.apply(site.plan(["a"]), "--yes", "--patch-quotas"))
    key = f"requests.{SLICE.resource}"
    notebook = site.rig.service(labels={"notebook-name": "web"})
    fails(site.undo("--yes"), "notebook", "open-quotas")
    assert site.api.get(limits[0])["spec"]["hard"][key] == "0"
    site.api.delete(notebook)
    site.rig.kubelet.wait_until_ready(0)
    site.api.patch(limits[0], {"spec": {"hard": {key: "2"}}})
    fails(site.undo("--yes"), "conflict")
    ok(site.undo("--yes", "--on-conflict", "keep"))
    assert site.api.get(limits[0])["spec"]["hard"][key] == "2" and site.rig.is_as(limits[1])


def test_a_later_plan_raises_only_the_limit_that_an_earlier_one_set(site):
    rig, key = site.rig, f"requests.{SLICE.resource}"
    limit = site.api.create(quota(rig.namespace, {"nvidia.com/gpu": 3}))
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
    fails(site.apply(plan, "--yes", "--patch-quotas"), "gitops")
    rules = [rule("get list create patch", "nodes pods configmaps clusterpolicies.nvidia.com")]
    blind = site.api.service_account(site.rig.namespace, cluster_rules=rules)
    fails(site.apply(plan, "--yes", account=blind), "open-quotas")
    assert not site.rig.writes
    ok(site.apply(plan, "--yes", "--allow-open-quotas"))
    assert site.nodes() == {"a": (LAYOUT, False)} and site.rig.is_as(limits[0])


def test_no_run_repartitions_while_the_quota_controller_is_behind(site, limits):
    site.api.enforces_quotas, plan = False, site.plan(["a"])
    for _ in range(2):
        assert fails(site.apply(plan, "--yes", "--patch-quotas"), "timed-out").states["a"] == "open-quotas"
    assert site.nodes() == IN_SERVICE and not site.manager.made
    site.api.enforces_quotas = True
    site.api.play()
    ok(site.apply(plan, "--yes", "--patch-quotas"))
    assert site.nodes() == {"a": (LAYOUT, False)}


def test_the_limit_on_slices_stays_with_a_node_that_undo_leaves_sliced(site, limits):
    ok(site.apply(site.plan(["a"]), "--yes", "--patch-quotas"))
    site.api.patch(
        "/api/v1/nodes/a",
        {"metadata": {"labels": {"nvidia.com/mig.config": "all-1g.5gb"}}, "spec": {"unschedulable": True}},
    )
    site.api.wait_for(lambda: site.manager.seen["a"] == "all-1g.5gb")
    assert ok(site.undo("--yes", "--on-conflict", "keep")).states["gpus"] == "open-quotas"
    assert site.api.get(limits[0])["spec"]["hard"][f"requests.{SLICE.resource}"] == "0"
    ok(site.undo("--yes", "--allow-open-quotas"))
    assert site.rig.is_as(limits[0])
