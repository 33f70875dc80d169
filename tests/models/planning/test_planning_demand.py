"""Plans follow what waits and what has gone, and promise only what the engine would do."""

import random

import pytest

from models.capacity.needs import capacity_of
from models.capacity.reasons import WaitExplainer
from models.kube.gpu_quotas import GpuQuotas
from models.kube.placement import Placement
from models.kube.waits import Waiting
from models.planning.planner import make_plan
from models.report import Observed
from recommender.formats.cards import whether_to_buy
from tests.models.planning.fleets import (
    CATALOG,
    HOURS,
    at,
    entry,
    fleet,
    layouts,
    node,
    plan_of,
    report,
    said,
    service,
)
from tests.models.planning.test_planning_busy import either_solver, running  # noqa: F401
from tests.scenarios import queues

HOST = "kubernetes.io/hostname"
SEVEN = {"1g.5gb": 7}
pytestmark = pytest.mark.usefixtures("either_solver")


def wait(name="job", cards=1, pods=1, resource="nvidia.com/gpu", **fields):
    return Waiting(
        namespace="ml0",
        kind="Job",
        name=name,
        resource=resource,
        count=cards * pods,
        devices_per_pod=cards,
        since=at(0),
        **fields,
    )


def on(name, waiting):
    return waiting.model_copy(update={"placement": Placement(node_selector={HOST: name})})


def with_waits(made, *waits):
    waiting = tuple(map(WaitExplainer(made.nodes, CATALOG).explained, waits))
    made = made.model_copy(update={"waiting": waiting, "all_namespaces": True})
    return made.model_copy(update={"capacity": capacity_of(made, CATALOG)})


def planned(made, *waits):
    return make_plan(with_waits(made, *waits), "performance", CATALOG)


@pytest.mark.parametrize(
    "gone",
    [
        running("lab", ["a"], "Notebook", "1g.5gb", ["gpu-idle"]),
        entry("lab", "1g.5gb", [(0, 100, "a")]).model_copy(update={"observed": Observed(ended_idle=True)}),
        entry("web", "1g.5gb", [(0, 100, "a")]).model_copy(update={"target": None}),
    ],
    ids=["just stopped", "stopped long ago", "deleted"],
)
def test_what_was_stopped_or_deleted_gets_no_slice(gone):
    gone = gone.model_copy(update={"placement": gone.placement.model_copy(update={"replicas": 0})})
    made = report([node("a")], gone).model_copy(update={"nodes": (node("a"),)})
    plan = make_plan(made, "performance", CATALOG)
    assert (plan.order, plan.moves, plan.gpus_before, plan.gpus_at_peak) == ((), (), 0, 0)


def test_empty_partitioned_cards_are_taken_and_are_made_whole_only_once_they_are_wanted():
    made = report([node("cut", gpus=4, mig=SEVEN), node("full", gpus=2)], service("web", None, ["full"] * 2))
    for plan in (planned(made), planned(made, wait(held_by="Kueue", beyond_quota=True))):
        assert (plan.order, plan.gpus_before, plan.gpus_after) == ((), 6, 6)
    plan = planned(made, wait(pods=3))
    assert layouts(plan)["cut"] == [{}] * 4
    assert (plan.gpus_after, plan.gain.by_engine, plan.gain.for_waiting) == (5, 4, 3)
    assert not said(plan, "still-waiting") + said(plan, "nothing-freed")


def test_a_large_job_gets_the_partitioned_node_and_not_one_that_others_would_have_to_leave():
    nodes = [node("cut", gpus=4, mig=SEVEN), node("a", gpus=4), node("b", gpus=4)]
    made = report(nodes, running("train", ["a", "b"]))
    assert planned(made, wait(cards=4)).order == ("cut",)
    assert "Job second (fragmented)" in said(
        planned(made, wait(cards=4), wait("second", cards=4)), "still-waiting"
    )


def test_slices_that_are_waited_for_are_cut():
    plan = planned(report([node("a", gpus=2)]), wait(pods=3, resource="nvidia.com/mig-1g.5gb"))
    assert layouts(plan)["a"] == [SEVEN, {}] and not said(plan, "still-waiting")


@pytest.mark.parametrize(
    ("kinds", "order"), [(("Deployment", "Notebook"), ("a",)), (("Notebook", "Notebook"), ())]
)
def test_the_last_pod_is_moved_off_a_card_if_the_engine_may_evict_it(kinds, order):
    nodes = [node(name, mig=[SEVEN, {}]) for name in "ab"]
    entries = (
        running(name, [name], kind).model_copy(
            update=dict.fromkeys(("current", "performance"), service("", "1g.5gb", []).cost)
        )
        for name, kind in zip("ab", kinds, strict=True)
    )
    plan = plan_of(nodes, *entries)
    assert (plan.order, plan.gpus_before, plan.gpus_after) == (order, 2, 2 - len(order))


def test_a_node_whose_work_will_soon_end_is_taken_before_one_with_a_week_old_job():
    nodes = [node(name, gpus=4) for name in ("old", "young", "notebooks")]
    work = running("week", ["old"], age=7 * 24), running("fresh", ["young"] * 3, age=2)
    plan = plan_of(
        nodes, *work, running("nb", ["notebooks"], "Notebook"), service("web", "1g.5gb", ["notebooks"] * 3)
    )
    assert (plan.order, plan.gain.by_engine) == (("young",), 2)


def test_earlier_runs_say_how_long_a_job_will_go_on():
    sweep = running("sweep", ["a"], age=1)
    earlier = entry("sweep", None, [(0, 40, "a"), (50, 90, "a")]).runs
    sweep = sweep.model_copy(
        update={"runs": (*sweep.runs, *(run.model_copy(update={"pod": str(run.end)}) for run in earlier))}
    )
    plan = plan_of([node("a")], sweep, service("web", "1g.5gb", ["a"] * 3))
    assert (plan.nodes[0].wait_hours, plan.gain.by_engine, plan.gain.by_owners) == (39, 0, 2)


def test_the_promise_leaves_out_git_owners_and_what_opted_out():
    entries = (
        service("web", "1g.5gb", ["a"] * 3),
        running("synced", ["a"], "Deployment", "1g.5gb", changed_by="git"),
        running("nb", ["a"] * 2, "Notebook", "1g.5gb"),
        running("private", ["a"], "Deployment", codes=["ignored"]),
        running("idle", ["a"], "Notebook", codes=["gpu-idle"]),
    )
    plan = plan_of([node("a"), node("b")], *entries)
    figures = {"by_engine": 2, "by_git": 1, "by_owners": 2, "opted_out": 1, "idle_kept": 1, "for_waiting": 0}
    assert (plan.gpus_before, plan.gpus_after, dict(plan.gain)) == (8, 3, figures | {"installed": 16})


@pytest.mark.parametrize(
    ("advised", "waits", "needed", "verdict"),
    [
        (None, (), (4, 4), "Do not buy: there are cards enough"),
        ("1g.5gb", (wait(pods=2),), (6, 3), "Do not buy: A100-40GB is short today"),
        (None, (wait(pods=2),), (6, 6), "buy 2 x A100-40GB."),
        (None, (wait(pods=2, held_by="Kueue", beyond_quota=True),), (6, 6), "Do not buy"),
        (None, (wait(pods=8, resource="nvidia.com/mig-1g.5gb"),), (6, 6), "buy 2 x A100-40GB."),
        (None, (wait(pods=2, held_by="ResourceQuota"),), (6, 6), "Do not buy"),
        (
            None,
            (wait(pods=6, resource="nvidia.com/mig-3g.20gb", held_by="ResourceQuota"),),
            (7, 7),
            "Do not buy",
        ),
        (None, (wait(pods=5, cpu_cores=640),), (4, 4), "no node could ever run job"),
        (None, (wait(cards=8),), (4, 4), "no node could ever run job"),
    ],
)
def test_one_sentence_says_whether_to_buy(advised, waits, needed, verdict):
    made = with_waits(report([node("a", gpus=4)], service("web", advised, ["a"] * 4)), *waits)
    (a100,) = made.capacity
    assert (a100.in_use, a100.needed_now, a100.needed_after_advice) == (4, *needed)
    assert verdict in whether_to_buy(made)


FULL = report(
    [node("a", gpus=2), node("t4", "T4", labels={"pool": "t4"})], service("web", "1g.5gb", ["a"] * 2)
)


@pytest.mark.parametrize(
    ("nodes", "waits", "needed", "verdict"),
    [
        (
            [],
            [wait(pods=3, held_by="Kueue", flavors=(Placement(node_selector={HOST: "a"}),))],
            4,
            "buy 2 x A100",
        ),
        ([node("b", "H100-80GB", gpus=3)], [wait(pods=11)], 1, "Do not buy"),
        (
            [node("b", "H100-80GB", gpus=1, time_slices=4)],
            [on("b", wait(str(n))) for n in range(4)],
            1,
            "buy 1 x H100",
        ),
    ],
    ids=["by its flavor", "over two models", "shares"],
)
def test_waits_go_to_the_models_that_could_serve_them(nodes, waits, needed, verdict):
    made = with_waits(FULL.model_copy(update={"nodes": (*FULL.nodes, *nodes)}), *waits)
    assert made.capacity[0].needed_after_advice == needed and verdict in whether_to_buy(made)


def test_slices_free_nothing_where_no_node_can_be_partitioned():
    made = report([node("a", gpus=4, strategy="none")], service("web", "1g.5gb", ["a"] * 4))
    assert "buy 2 x A100-40GB" in whether_to_buy(with_waits(made, wait(cards=2)))


@pytest.mark.parametrize(
    ("spare", "promised"),
    [({}, 3), ({"taints": [{"key": "theirs", "effect": "NoSchedule"}]}, 0), ({"cpu": "500m"}, 0)],
    ids=["usable", "tainted", "no CPU"],
)
def test_only_room_that_the_pods_could_use_lets_a_node_be_drained(spare, promised):
    nodes = [node("a", gpus=2), node("b", gpus=2), node("spare", gpus=2, **spare)]
    plan = plan_of(nodes, service("web", "1g.5gb", ["a", "a", "b", "b"]), leave=["spare"])
    assert (plan.gain.by_engine, bool(said(plan, "no-room-to-drain"))) == (promised, not promised)


def test_a_node_that_the_stops_empty_is_promised():
    idle = running("idle", ["a"] * 2, "Notebook", codes=["gpu-idle"])
    nodes, web = [node("a", gpus=2), node("b", gpus=4)], service("web", "1g.5gb", ["b"] * 4)
    plan = plan_of(nodes, idle, web, accept=["stop-idle"], leave=["b"])
    assert (plan.gain.by_engine, plan.gain.by_owners) == (5, 0)


def test_a_node_whose_stopped_cards_would_go_to_waiting_pods_is_not_promised():
    idle = running("idle", ["a"] * 2, "Notebook", codes=["gpu-idle"])
    made = report([node("a", gpus=2), node("b", gpus=4)], idle, service("web", "1g.5gb", ["b"] * 4))
    plan = make_plan(with_waits(made, wait()), "performance", CATALOG, accept=["stop-idle"], leave=["b"])
    assert (plan.gain.by_engine, plan.gain.by_owners) == (2, 3)
    assert "Cordon it before the stops" in said(plan, "node-busy")


def test_a_queue_that_waits_for_the_cards_that_are_made_whole_is_named():
    quotas = GpuQuotas(
        cluster_queues=[queues.holder("ClusterQueue", "batch", {"default": {"nvidia.com/gpu": 2}})],
        local_queues=[queues.local_queue("ml0", "batch")],
        resource_flavors=[queues.flavor("default", {})],
    )
    made = report([node("cut", gpus=4, mig=SEVEN)], gpu_quotas=quotas)
    plan = planned(made, wait(held_by="Kueue", placement=Placement(queue="batch")))
    assert "in ClusterQueue batch" in said(plan, "still-waiting")


@pytest.mark.parametrize("seed", range(6))
def test_on_random_clusters_the_figures_add_up_and_agree_with_the_capacity(seed):
    rng = random.Random(seed)
    made = with_waits(fleet(rng, 6), *(wait(f"job-{n}", rng.choice([1, 1, 2, 8])) for n in range(5)))
    plan = make_plan(made, "performance", CATALOG)
    held = sum(sum(pod.gpus.values()) for each in made.nodes for pod in each.occupants)
    assert plan.gpus_before == made.cards_in_use == held
    gain = plan.gain
    assert plan.gpus_after == held - gain.by_engine - gain.by_git - gain.by_owners + gain.for_waiting
    live = {
        (each.namespace, each.name): sum(run.end == at(HOURS) for run in each.runs)
        for each in made.recommendations
    }
    moved = sum(live[move.namespace, move.name] for move in plan.moves)
    cut = sum(bool(card.profiles) for each in plan.nodes for card in each.gpus)
    assert plan.gpus_after == held - moved + cut + gain.for_waiting
