import pytest

from models.errors import UsageError
from models.planning.fitting import Spare
from models.sizes import Gpu, Share
from tests.models.planning.fleets import (
    HOURS,
    apart,
    entry,
    job,
    layouts,
    node,
    plan_of,
    said,
    service,
    size,
)
from tests.servers.nodes import gke_node

SEVEN = {"1g.5gb": 7}
PRODUCT = "nvidia.com/gpu.product"


def cards(plan):
    return plan.gpus_before, plan.gpus_after


def test_fourteen_slivers_take_two_cards_on_the_emptier_node():
    plan = plan_of([node("a"), node("b")], service("web", "1g.5gb", ["a"] * 8 + ["b"] * 6))
    assert cards(plan) == (14, 2) and plan.order == ("b",)
    assert layouts(plan) == {"a": [{}] * 8, "b": [SEVEN] * 2 + [{}] * 6}
    (move,) = plan.moves
    assert (move.planned.resource, move.nodes, move.node_selector) == ("nvidia.com/mig-1g.5gb", ("b",), {})
    assert move.size == size("1g.5gb")
    assert "6 whole cards" in said(plan, "no-room-to-drain")


@pytest.mark.parametrize(
    ("hours", "peak"),
    [
        ([(0, 10), (20, 30), (40, 50)], 1),
        ([(0, 10), (5, 30), (40, 50)], 2),
        ([(0, 10.25), (10, 20)], 1),  # one ends and the next starts within one bucket
        ([(0, 10.5), (10, 20)], 2),
        ([(0, 10), (5, 5.25), (5, 5.25)], 3),
    ],
)
def test_demand_is_what_runs_at_the_same_time(hours, peak):
    jobs = [job(f"job-{number}", "4g.20gb", span) for number, span in enumerate(hours)]
    plan = plan_of([node("a")], *jobs)
    assert cards(plan) == (peak, peak)
    assert [move.nodes for move in plan.moves] == [("a",)] * len(jobs)


@pytest.mark.parametrize(
    ("old_ends", "new_starts"), [(100.25, 100), (100.5, 100), (HOURS, HOURS - 0.25), (0.25, 0)]
)
def test_a_rolling_update_does_not_double_the_demand(old_ends, new_starts):
    runs = [(0, old_ends, None)] * 3 + [(new_starts, HOURS, None)] * 3
    assert cards(plan_of([node("a")], entry("web", "4g.20gb", runs, replicas=3))) == (3, 3)


def test_a_service_gets_the_most_that_it_ran_with_or_asks_for_now():
    scaled = entry("web", None, [(0, HOURS, "a"), (50, 60, "a"), (50, 60, "a")], replicas=1)
    pending = entry("api", None, [(0, HOURS, "a")], replicas=5)
    assert [plan_of([node("a")], each).gpus_at_peak for each in (scaled, pending)] == [3, 5]


def test_small_jobs_use_the_cards_of_a_large_one_that_runs_at_another_time():
    jobs = [job("large", None, (0, 10), count=8), job("small", None, (20, 30), (20, 30), count=2)]
    plan = plan_of([node("a")], *jobs)
    assert cards(plan) == (8, 8) and not plan.findings


def test_kept_workloads_and_pods_outside_the_report_keep_their_cards():
    busy = node("a", others=[{"nvidia.com/gpu": 3}])
    plan = plan_of([busy], service("train", None, ["a"], count=2), service("web", "1g.5gb", ["a"] * 3))
    assert cards(plan) == (8, 6) and layouts(plan) == {"a": [SEVEN] + [{}] * 7}


def test_a_slice_held_outside_the_report_survives_on_its_node():
    cut = node("a", mig=[{"3g.20gb": 2}], others=[{"nvidia.com/mig-3g.20gb": 1}])
    plan = plan_of([cut, node("b")], service("web", "1g.5gb", ["b"] * 4))
    assert cards(plan) == (5, 1) and layouts(plan)["a"] == [{"1g.5gb": 4, "3g.20gb": 1}]


def test_slices_that_exist_are_used_before_a_node_is_touched():
    plan = plan_of([node("a"), node("b", mig=[SEVEN, {}])], service("web", "1g.5gb", ["a"] * 5))
    assert cards(plan) == (6, 1) and plan.order == () and plan.moves[0].nodes == ("b",)
    assert plan.steps == ("Resize ml0/web: what they need is on offer already.",)


def test_a_node_with_a_training_run_is_changed_last():
    training = entry("train", None, [(0, HOURS, "a")], kind="Job", replicas=1)
    assert plan_of([node("a"), node("b")], training, service("web", "1g.5gb", ["b"] * 5)).order == ("b",)
    assert "on a" in said(plan_of([node("a")], training, service("web", "1g.5gb", ["a"] * 5)), "node-busy")


def test_one_profile_name_is_laid_out_for_each_model_and_told_apart_by_a_selector():
    nodes = [node("small"), node("large", "A100-80GB")]
    plan = plan_of(
        nodes,
        service("x", "1g.10gb", ["small"] * 7),
        service("y", "1g.10gb", ["large"] * 7, card="A100-80GB-SXM"),
    )
    assert layouts(plan) == {"small": [{"1g.10gb": 4}] * 2 + [{}] * 6, "large": [{"1g.10gb": 7}] + [{}] * 7}
    assert [move.node_selector[PRODUCT][-4:] for move in plan.moves] == ["40GB", "80GB"]


def test_under_single_each_node_takes_one_profile_and_pods_select_it():
    nodes = [node(name, gpus=2, strategy="single") for name in "abc"]
    selector = {PRODUCT: "NVIDIA-A100-SXM4-40GB"}
    small = service("small", "1g.5gb", ["a", "a"], single=True, node_selector=selector)
    plan = plan_of(
        nodes, small, service("mid", "3g.20gb", ["b", "b"], single=True), service("big", None, ["c"])
    )
    assert cards(plan) == (5, 5)  # both cards of a sliced node are taken
    assert sorted(map(str, layouts(plan).values())) == sorted(
        map(str, ([SEVEN] * 2, [{"3g.20gb": 2}] * 2, [{}] * 2))
    )
    assert [(move.planned.resource, move.node_selector[PRODUCT]) for move in plan.moves] == [
        ("nvidia.com/gpu", "NVIDIA-A100-SXM4-40GB-MIG-3g.20gb"),
        ("nvidia.com/gpu", "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"),
    ]
    assert "Without one: ml0/big." in said(plan, "selector-needed") and "include 2" in said(
        plan, "cut-but-free"
    )


def test_no_node_is_repartitioned_if_that_would_leave_a_workload_without_its_old_size_or_its_new_one():
    small = service("small", "1g.5gb", ["a"] * 5, single=True)
    mid = service("mid", "3g.20gb", ["a"], single=True)
    plan = plan_of([node("a", strategy="single")], small, mid)
    assert cards(plan) == (6, 6) and plan.order == plan.moves == ()
    assert said(plan, "does-not-fit").count("under the `single` strategy") == 2


def test_gke_partitions_are_filled_but_never_changed():
    nodes = [node("cut", maker=gke_node, gpus=2, partition="1g.5gb"), node("whole", maker=gke_node, gpus=8)]
    plan = plan_of(
        nodes,
        service("x", "1g.5gb", ["whole"] * 3, single=True),
        service("y", "3g.20gb", ["whole"], single=True),
    )
    assert cards(plan) == (6, 3) and plan.order == ()
    assert [move.node_selector for move in plan.moves] == [
        {"cloud.google.com/gke-gpu-partition-size": "1g.5gb"}
    ]
    assert "ml0/y" in said(plan, "does-not-fit") and "GKE" in said(plan, "does-not-fit")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"strategy": "none"}, "strategy `none`"),
        ({"labels": {"nvidia.com/mig.capable": "false"}}, "without MIG"),
        ({"labels": {"nvidia.com/mig.config.state": "failed"}}, "has failed"),
        ({"resources": {"nvidia.com/gpu": 7}}, "fewer cards than it has"),
    ],
)
def test_a_node_that_cannot_be_repartitioned_safely_stays_and_says_why(options, reason):
    plan = plan_of([node("a", **options)], service("web", "1g.5gb", ["a"] * 3))
    assert cards(plan) == (3, 3) and plan.order == plan.moves == ()
    assert reason in said(plan, "node-left-alone") and reason in said(plan, "does-not-fit")


def test_cards_whose_slices_the_catalogue_lacks_are_not_said_to_have_no_mig():
    plan = plan_of([node("a", labels={PRODUCT: "NVIDIA-H20"})], service("web", None, ["a"]))
    assert "the catalogue lacks" in said(plan, "node-left-alone")


def test_cards_without_mig_and_unknown_cards_are_counted():
    nodes = [node("t4", "T4"), node("odd", labels={PRODUCT: "Acme-9000"})]
    plan = plan_of(
        nodes, service("x", None, ["t4"] * 2, card="T4"), service("y", None, ["odd"], card="Acme 9000")
    )
    assert cards(plan) == (3, 3) and not said(plan, "does-not-fit")


@pytest.mark.parametrize("rename", [False, True])
def test_a_time_sliced_node_counts_its_physical_cards_and_takes_no_slices(rename):
    resource = "nvidia.com/gpu" + ".shared" * rename
    shared = node("shared", gpus=2, time_slices=4, rename=rename, others=[{resource: 1}] * 5)
    plan = plan_of([shared, node("a")], service("web", "1g.5gb", ["a"] * 3))
    assert cards(plan) == (5, 3) and layouts(plan)["shared"] == [{}, {}] and plan.order == ("a",)


def test_pods_on_fractions_hold_their_cards_and_their_node():
    quarter = size().model_copy(
        update={"gpu": Gpu(resource="gpu-fraction", count=1, share=Share(by="kai", fraction=0.25))}
    )
    shared = service("shared", None, ["a"] * 5).model_copy(
        update=dict.fromkeys(("current", "performance"), quarter)
    )
    plan = plan_of([node("a"), node("b")], shared, service("web", "1g.5gb", ["b"] * 8))
    assert cards(plan) == (10, 4) and plan.order == ("b",)
    assert [card.fractions for card in plan.nodes[0].gpus if card.in_use] == [4, 1]


def test_selectors_and_taints_decide_which_node_is_repartitioned():
    taint = {"key": "team", "value": "x", "effect": "NoSchedule"}
    nodes = [node("a", labels={"pool": "x"}, taints=[taint]), node("b"), node("c", labels={"pool": "x"})]
    assert plan_of(nodes, service("web", "1g.5gb", ["c"], node_selector={"pool": "x"})).order == ("c",)
    assert plan_of(
        nodes, service("web", "1g.5gb", ["c"], node_selector={"pool": "x"}, tolerations=[taint])
    ).order == ("a",)


@pytest.mark.parametrize("extra_nodes", [0, 20])
@pytest.mark.parametrize("key", ["kubernetes.io/hostname", "zone"])
def test_anti_affinity_spreads_slices_over_its_domains(key, extra_nodes):
    nodes = [node(f"n{number}", labels={"zone": number % 3}) for number in range(3 + extra_nodes)]
    plan = plan_of(nodes, service("web", "1g.5gb", ["n0", "n1", "n2"], affinity=apart("web", key)))
    labels = {each.name: each.labels[key] for each in nodes}
    assert plan.gpus_after == len({labels[name] for name in plan.moves[0].nodes}) == 3


def test_anti_affinity_binds_the_workload_that_does_not_state_it_too():
    plan = plan_of(
        [node("a"), node("b")],
        service("x", "1g.5gb", ["a"], affinity=apart("y")),
        service("y", "1g.5gb", ["b"]),
    )
    assert plan.gpus_after == 2 and plan.moves[0].nodes != plan.moves[1].nodes


@pytest.mark.parametrize("extra_nodes", [0, 20])
@pytest.mark.parametrize("sizing", [{"cores": 20}, {"gib": 150}])
def test_slices_are_spread_so_that_their_pods_have_cpu_and_memory(sizing, extra_nodes):
    nodes = [node(f"n{number}") for number in range(3 + extra_nodes)]
    plan = plan_of(nodes, service("web", "1g.5gb", ["n0", "n1", "n2"] * 2 + ["n0"], **sizing))
    assert cards(plan) == (7, 3) and len(plan.order) == 3


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"card": "H100-80GB-SXM"}, "no node has H100-80GB-SXM"),
        ({"node_selector": {"pool": "gone"}}, "node selector"),
        ({"count": 9}, "no single node"),
        ({"cores": 100}, "100 cores"),
        ({"affinity": apart("web")}, "anti-affinity"),
        ({"count": 5}, "no cards, CPU or memory left"),
    ],
)
def test_what_does_not_fit_is_named_with_the_reason(options, why):
    plan = plan_of([node("a")], service("web", None, [None, None], **options))
    assert "ml0/web" in said(plan, "does-not-fit") and why in said(plan, "does-not-fit")


def test_spares_are_added_and_give_way_to_workloads():
    web = service("web", "1g.5gb", ["a"] * 6)
    plan = plan_of([node("a")], web, spares=[Spare("1g.5gb", 2), Spare("whole", 1, "A100-40GB")])
    assert (plan.gpus_after, plan.gpus_at_peak) == (2, 3)
    plan = plan_of([node("a")], web, spares=[Spare("whole", 8)])
    assert len(plan.moves) == 1 and "1 spare place" in said(plan, "does-not-fit")


def test_nodes_to_leave_alone_and_cordoned_ones_are_not_repartitioned():
    nodes = [node("prod-0"), node("off").model_copy(update={"unschedulable": True}), node("dev")]
    plan = plan_of(
        nodes, service("web", "1g.5gb", ["dev"] * 8), service("old", None, ["off"]), leave=["prod-*"]
    )
    assert plan.order == ("dev",) and cards(plan) == (9, 3)


@pytest.mark.parametrize(
    "options", [{"leave": ["typo"]}, {"spares": [Spare("1g.6gb", 1)]}, {"spares": [Spare("whole", 1, "Z9")]}]
)
def test_an_option_that_names_nothing_is_refused(options):
    with pytest.raises(UsageError):
        plan_of([node("a")], **options)


def test_a_plan_that_frees_nothing_says_so():
    assert said(plan_of([node("a")], service("web", "1g.5gb", ["a"])), "nothing-freed")


@pytest.mark.parametrize("nodes", [None, ()])
def test_without_nodes_the_cards_are_counted_on_examples_that_cannot_be_applied(nodes):
    web = service("web", "1g.5gb", ["unseen"] * 14, node_selector={"pool": "x"})
    plan = plan_of(
        nodes,
        web,
        service("odd", None, [None], card=None),
        service("cut", "3g.20gb", [None] * 2, now="3g.20gb"),
    )
    assert cards(plan) == (16, 4) and plan.order == plan.steps == () and plan.findings[0].code == "no-nodes"
    assert [card.profiles for each in plan.nodes for card in each.gpus].count(SEVEN) == 2


def test_a_profile_tells_the_card_where_the_report_names_none():
    assert cards(plan_of(None, service("web", "1g.5gb", [None] * 14, card=None))) == (14, 2)


def test_a_report_with_no_gpu_gives_an_empty_plan():
    assert cards(plan_of(None)) == cards(plan_of([node("a")])) == (0, 0)


def test_a_layout_is_named_after_its_content():
    def name(profile, on):
        return plan_of([node(on)], service("web", profile, [on] * 2)).nodes[0].labels["nvidia.com/mig.config"]

    assert name("1g.5gb", "a") == name("1g.5gb", "b") != name("2g.10gb", "a")
