"""Plans for a cluster that runs notebooks and batch work."""

import pytest

from models.findings import Finding
from models.kube.nodes import BoundPod
from models.kube.owners import Pool
from models.planning import fitting
from models.planning.planner import make_plan
from recommender.formats.plan_text import render_plan
from tests.models.planning.fleets import CATALOG, HOURS, at, entry, job, node, plan_of, report, said, service

WHOLE = {"nvidia.com/gpu": 1}


def running(name, on, kind="Job", advised=None, codes=(), age=HOURS, **fields):
    made = entry(name, advised, [(HOURS - age, HOURS, where) for where in on], replicas=len(on))
    lifecycle = {"Job": "batch", "Workflow": "batch", "Notebook": "interactive"}.get(kind, "service")
    findings = tuple(Finding(code=code, message="") for code in codes)
    return made.model_copy(update={"kind": kind, "lifecycle": lifecycle, "findings": findings, **fields})


@pytest.fixture(params=["exact", "pooled"])
def either_solver(request, monkeypatch):
    monkeypatch.setattr(fitting, "EXACT_NODES", 10 if request.param == "exact" else 0)


def test_a_node_of_many_services_is_taken_before_one_with_a_single_job(either_solver):
    crowded = node("crowded", gpus=16)
    plan = plan_of(
        [node("batch"), crowded], running("train", ["batch"]), service("web", "1g.5gb", ["crowded"] * 14)
    )
    assert plan.order == ("crowded",) and not said(plan, "node-busy")


def test_two_nodes_that_can_be_emptied_are_taken_before_one_that_cannot(either_solver):
    nodes = [node("large"), node("small-0", gpus=1), node("small-1", gpus=1)]
    web = service("web", "3g.20gb", ["large"] * 4)
    assert plan_of(nodes, running("nb", ["large"], "Notebook"), web).order == ("small-0", "small-1")


@pytest.mark.parametrize(
    ("kind", "codes"), [("Notebook", ()), ("RayCluster", ()), ("Deployment", ["ignored"])]
)
def test_work_that_ends_is_waited_for_rather_than_work_that_stays(either_solver, kind, codes):
    work = running("stays", ["a"], kind, codes=codes), running("ends", ["b"] * 3, age=2)
    plan = plan_of([node("a"), node("b")], *work, service("web", "1g.5gb", ["a"] * 3))
    assert plan.order == ("b",) and plan.nodes[1].waits_for == ("ml0/ends",)
    assert "Batch work runs on b: ml0/ends" in said(plan, "node-busy")
    assert "waits for ml0/ends" in render_plan(plan, CATALOG)


def test_a_node_whose_gpu_is_busy_with_no_pod_named_keeps_its_layout():
    web = service("web", "1g.5gb", ["b"] * 3)
    assert plan_of([node("a"), node("b")], web).order == ("a",)
    in_use = node("a").model_copy(update={"unattributed_gpus": ("0",)})
    assert "a" not in plan_of([in_use, node("b")], web).order


def test_a_node_that_apply_keeps_cordoned_is_chosen_again():
    def order(labels):
        cordoned = node("a", labels=labels).model_copy(update={"unschedulable": True})
        return plan_of([cordoned], service("web", "1g.5gb", ["a"] * 3)).order

    assert (order({"gpu-rightsizer/waiting": "true"}), order({})) == (("a",), ())


def test_a_saving_that_needs_a_notebook_restarted_is_named():
    plan = plan_of(
        [node("a"), node("b")], running("nb", ["a"], "Notebook", "1g.5gb"), service("web", "1g.5gb", ["a"])
    )
    assert "ml0/nb." in said(plan, "freed-at-next-start")


@pytest.mark.parametrize(
    ("idle", "stopped"),
    [
        (running("w", ["a"] * 2, "Notebook", codes=["gpu-idle"]), True),
        (running("w", ["a"] * 2, "RayCluster", codes=["gpu-idle"]), True),
        (running("w", ["a"] * 2, "Notebook"), False),
        (running("w", ["a"] * 2, "Notebook", codes=["gpu-idle", "ignored"]), False),
        (running("w", ["a"] * 2, "InferenceService", codes=["gpu-idle"], model_server=True), False),
        (running("w", ["a"] * 2, "Workflow", codes=["gpu-idle"]), False),  # it cannot be started again
        (running("w", ["a"] * 2, "Deployment", codes=["gpu-idle"]), True),
        (running("w", ["a"] * 2, "Deployment", codes=["gpu-idle"], model_server=True), False),
        (running("w", ["a"] * 2, "Pod", codes=["gpu-idle"]), False),
        (running("w", ["a"] * 2, codes=["gpu-idle"], pool=Pool()), False),
    ],
)
def test_stop_idle_frees_only_what_can_be_stopped_and_is_no_model_server(idle, stopped):
    assert plan_of([node("a")], idle).gpus_after == 2
    plan = plan_of([node("a")], idle, accept=["stop-idle"])
    assert (plan.gpus_before, plan.gpus_held, plan.gpus_after) == (2, 2, 0 if stopped else 2)
    assert [(workload.name, workload.nodes) for workload in plan.idle] == [("w", ("a",))] * stopped


def test_a_workload_with_one_busy_role_is_not_stopped():
    roles = running("w", ["a"], role="Master", codes=["gpu-idle"]), running("w", ["b"], role="Worker")
    assert plan_of([node("a"), node("b")], *roles, accept=["stop-idle"]).idle == ()


def test_the_node_of_idle_notebooks_takes_the_slices_once_they_are_stopped():
    work = running("idle", ["a"] * 4, "Notebook", codes=["gpu-idle"]), running("busy", ["b"], "Notebook")
    nodes = [node("a", gpus=4), node("b", gpus=4)]
    plan = plan_of(nodes, *work, service("web", "1g.5gb", ["b"] * 3), accept=["stop-idle"])
    assert (plan.gpus_before, plan.gpus_after, plan.order) == (8, 2, ("a",))
    assert "recommend reclaim" in plan.steps[0] and not said(plan, "node-busy")


def test_finished_jobs_count_at_the_peak_but_are_not_held():
    plan = plan_of([node("a")], job("nightly", None, (0, 10), (0, 10)), service("web", None, ["a"]))
    assert (plan.gpus_before, plan.gpus_after, plan.gpus_at_peak) == (1, 1, 3)
    assert "1 in use, or 3 at the peak." in render_plan(plan, CATALOG)


def later(entries, pods):
    """A plan from a window that ended a day before the report, with these pods on the node now."""
    occupants = tuple(BoundPod(namespace="ml0", pod=name, gpus=WHOLE) for name in pods)
    nodes = (node("a", gpus=len(pods)).model_copy(update={"occupants": occupants}),)
    made = report(None, *entries, generated_at=at(HOURS + 24)).model_copy(update={"nodes": nodes})
    return make_plan(made, "performance", CATALOG)


@pytest.mark.parametrize(
    ("entries", "pods"),
    [
        (
            [running("llm", ["a"], "InferenceService", role="predictor")],
            ["llm-predictor-00002-deployment-5d9-x1"],
        ),
        (
            [running("ray", ["a"], "RayCluster", role=role) for role in ("gpu", "gpu-large")],
            ["ray-gpu-worker-x1", "ray-gpu-large-worker-x2"],
        ),
        ([running("study", [None] * 2, pool=Pool(label="study", members=("t1", "t2")))], ["t1-x1", "t2-x2"]),
        ([job("nightly", None, (0, 10))], ["nightly-29000000-x1"]),
        ([job("old", None, (0, 10)), entry("new", None, [], kind="Job", replicas=1)], ["new-x1"]),
    ],
    ids=["revision", "roles", "pool", "between runs", "no history"],
)
def test_a_pod_that_began_after_the_window_counts_once(entries, pods):
    plan = later(entries, pods)
    assert not said(plan, "does-not-fit")
    assert plan.gpus_before == plan.gpus_after == plan.gpus_held == len(pods)
