"""Plans that give pods fractions of a card."""

import random

import pytest

from models.devices.schedulers import CardSharing
from models.kube.nodes import BoundPod
from models.planning.planner import make_plan
from models.report import Alternative, GpuNeed, Outcome
from models.sizes import Gpu, Share
from tests.models.planning.fleets import CATALOG, HOURS, apart, entry, node, report, said, service
from tests.servers.nodes import gpu_node, hami_node

HAMI, KAI = CardSharing(by="hami"), CardSharing(by="kai")
USABLE_MIB = 44225  # 96% of an L40S


def hami(name, gpus=4, pods=(), **options):
    made = node(name, "L40S", gpus, maker=hami_node, **options)
    return made.model_copy(update={"occupants": tuple(pods)})


def plain(name, gpus=4, **options):
    return node(name, "L40S", gpus, maker=gpu_node, **options)


def offered(made, mib=3584, cores=10, sharing=HAMI):
    gpu = Gpu(
        resource="nvidia.com/gpu", count=1, share=Share(by="hami", memory_mib=mib, compute_percent=cores)
    )
    if sharing and sharing.by != "hami":
        gpu = Gpu(resource="gpu-fraction", count=1, share=Share(by=sharing.by, memory_mib=mib))
        made = made.model_copy(
            update={"placement": made.placement.model_copy(update={"scheduler": f"{sharing.by}-scheduler"})}
        )
    return made.model_copy(
        update={
            "alternatives": (Alternative(type="fraction", message="", gpu=gpu),),
            "outcomes": {"performance": Outcome(gpu_need=GpuNeed(memory_mib=mib, compute_share=cores / 100))},
            "sharing": sharing,
        }
    )


def light(name, on, mib=3584, percent=10, sharing=HAMI, **options):
    return offered(service(name, None, on, card="L40S", **options), mib, percent, sharing)


def spread(count, per_node=4, **options):
    return [light(f"svc-{number:02}", [f"n{number // per_node}"], **options) for number in range(count)]


def planned(nodes, entries, *accept):
    return make_plan(report(nodes, *entries), "performance", CATALOG, accept=["share", *accept])


def shared(plan):
    return sorted(card.fractions for each in plan.nodes for card in each.gpus if card.fractions)


def kept(plan):
    return {each.name: each.code for each in plan.not_shared}


def four_nodes(maker=hami):
    return [maker(f"n{number}") for number in range(4)]


def test_nothing_is_shared_unless_it_is_accepted():
    plan = make_plan(report(four_nodes(), *spread(12)), "performance", CATALOG)
    assert (plan.gpus_before, plan.gpus_after, plan.moves) == (12, 12, ())


@pytest.mark.parametrize(
    ("mib", "percent", "cards"),
    [
        (3584, 10, 2),  # HAMi gives a card to ten pods at most
        (10240, 10, 3),
        (11264, 10, 4),  # four would fit, but for the driver's memory
        (3584, 30, 4),
        (USABLE_MIB // 2, 10, 6),
    ],
)
def test_twelve_pods_take_as_few_cards_as_their_memory_and_their_activity_allow(mib, percent, cards):
    plan = planned(four_nodes(), spread(12, mib=mib, percent=percent))
    assert (plan.gpus_before, plan.gpus_after, plan.gain.by_engine) == (12, cards, 12 - cards)
    assert sum(shared(plan)) == len(plan.moves) == 12 and not plan.order
    assert all(not card.profiles for each in plan.nodes for card in each.gpus)
    assert "binpack" in said(plan, "gpu-fraction")


def test_a_pod_that_would_be_alone_on_its_card_keeps_the_card():
    plan = planned([hami("n0", 8)], spread(3, mib=20000))
    assert (plan.gpus_after, shared(plan), list(kept(plan).values())) == (2, [2], ["no-gain"])
    assert "No other pod would share" in said(plan, "not-shared")


def test_cpu_and_memory_must_fit_beside_the_shared_card():
    nodes = [hami(f"n{number}", 2, cpu="10") for number in range(4)]
    plan = planned(nodes, spread(6, per_node=2, cores=4))
    assert max(shared(plan)) == 2 and plan.gpus_after >= 3


def test_replicas_that_must_stay_apart_share_no_node():
    entries = [light(name, ["n0", "n1"], affinity=apart(name)) for name in "ab"]
    plan = planned([hami(f"n{number}") for number in range(3)], entries)
    assert plan.gpus_after in (2, 3) and all(len(move.nodes) == 2 for move in plan.moves)


def test_room_is_kept_for_the_replicas_of_the_peak():
    runs = [(0, HOURS, "n0"), *[(10, 20, "n0")] * 3]
    scaled = offered(entry("scaled", None, runs, card="L40S", replicas=1), mib=20000)
    plan = planned([hami("n0", 8)], [scaled, light("web", ["n0"], mib=20000)])
    assert (plan.gpus_before, plan.gpus_after, plan.gpus_at_peak) == (2, 1, 3)


def test_namespaces_share_no_node_unless_that_is_accepted_too():
    entries = [light(f"{each}-{n}", ["n0"], namespace=each) for each in ("ml0", "ml1") for n in range(3)]
    plan = planned([hami("n0", 8)], entries)
    assert len({move.namespace for move in plan.moves}) == 1 and plan.gpus_after == 4
    assert set(kept(plan).values()) == {"not-isolated"}
    plan = planned([hami("n0", 8), hami("n1", 8)], entries)
    assert shared(plan) == [3, 3]
    assert any("keep off each other's nodes" in finding.message for finding in plan.findings)
    assert shared(planned([hami("n0", 8)], entries, "share-across-namespaces")) == [6]


def stranger(**fields):
    return BoundPod(gpus={"nvidia.com/gpu": 1}, gpu_memory_mib=4096, cards=("GPU-n1-0",), **fields)


def test_a_fraction_of_another_namespace_within_reach_rules_sharing_out():
    nodes = [hami("n0", 8, labels={"pool": "a"}), hami("n1", pods=[stranger(gpu_compute_percent=10)])]
    plan = planned(nodes, spread(3))
    assert (plan.gpus_before, plan.gpus_after, set(kept(plan).values())) == (4, 4, {"not-isolated"})
    assert shared(planned(nodes, spread(3, node_selector={"pool": "a"}))) == [1, 3]


def test_no_pod_goes_beside_one_whose_activity_nothing_caps_or_shows():
    nodes = [hami("n1", 8, pods=[stranger()])]
    plan = planned(nodes, [light(name, ["n1"]) for name in "ab"], "share-across-namespaces")
    assert not plan.moves and kept(plan) == {"a": "too-busy", "b": "too-busy"}


@pytest.mark.parametrize(
    ("sharing", "code", "phrase"),
    [
        (None, "not-offered", "not known to be HAMi"),
        (HAMI, "not-offered", "seen to run HAMi"),
        (CardSharing(by="kai", enforces_memory=False), "not-isolated", "hamicore"),
        (CardSharing(by="kai", obstacle="spreads"), "no-gain", "placementStrategy.gpu: binpack"),
        (CardSharing(by="kai", obstacle="turned-off"), "not-offered", "gpuSharing"),
    ],
)
def test_a_scheduler_that_is_missing_spreads_or_enforces_nothing_frees_nothing(sharing, code, phrase):
    plan = planned(four_nodes(plain), spread(12, sharing=sharing))
    assert (plan.gpus_after, plan.moves, set(kept(plan).values())) == (12, (), {code})
    assert phrase in said(plan, "not-shared")


@pytest.mark.parametrize(
    ("sharing", "accept"),
    [
        (KAI, ()),
        (CardSharing(by="runai"), ()),
        (CardSharing(by="kai", enforces_memory=False), ["share-unenforced"]),
    ],
)
def test_kai_and_runai_fill_a_shared_card_before_they_take_another(sharing, accept):
    plan = planned(four_nodes(plain), spread(12, mib=7000, sharing=sharing), *accept)
    assert shared(plan) == [6, 6] and {move.planned.resource for move in plan.moves} == {"gpu-fraction"}


@pytest.mark.parametrize(
    ("change", "code"), [({"lifecycle": "batch"}, "batch-work"), ({"lifecycle": "interactive"}, "notebook")]
)
def test_only_services_are_given_a_fraction(change, code):
    plan = planned([hami("n0", 8)], [each.model_copy(update=change) for each in spread(3)])
    assert not plan.moves and set(kept(plan).values()) == {code}


def test_a_full_cluster_is_told_that_the_first_rollout_has_no_card_to_start_on():
    plan = planned(four_nodes()[:3], spread(12))
    assert plan.gpus_after <= 3 and "maxUnavailable" in said(plan, "no-room-to-drain")
    assert plan.gain.by_engine == 0


@pytest.mark.parametrize("setting", ["topologySpreadConstraints", "hami.io/gpu-scheduler-policy"])
def test_pods_that_their_owner_spreads_keep_their_cards(setting):
    plan = planned([hami("n0", 8)], spread(3, spread_by=setting))
    assert not plan.moves and set(kept(plan).values()) == {"no-gain"} and setting in said(plan, "not-shared")


def test_a_fraction_is_pinned_to_its_model_of_card():
    plan = planned([hami("n0", 8), node("small", "T4", 4, maker=hami_node)], spread(3))
    assert [move.node_selector for move in plan.moves] == [{"nvidia.com/gpu.product": "NVIDIA-L40S"}] * 3


def test_what_git_manages_is_counted_apart():
    entries = [
        each.model_copy(update={"changed_by": "git" if n < 2 else None}) for n, each in enumerate(spread(4))
    ]
    gain = planned([hami("n0", 8)], entries).gain
    assert (gain.by_engine, gain.by_git) == (1, 2)


def test_fractions_and_slices_go_into_one_plan():
    plan = planned(
        [hami("n0", 8), node("a100", gpus=8)], [*spread(4), service("web", "1g.5gb", ["a100"] * 7)]
    )
    assert (plan.gpus_before, plan.gpus_after, plan.order, shared(plan)) == (11, 2, ("a100",), [4])


def test_a_report_without_nodes_is_planned_on_example_nodes():
    plan = planned(None, spread(12, mib=10240))
    assert (plan.gpus_before, plan.gpus_after, len(plan.moves)) == (12, 3, 12)


@pytest.mark.parametrize("seed", range(25))
def test_no_plan_costs_a_card_mixes_namespaces_or_counts_on_more_than_the_cards_hold(seed):
    dice = random.Random(seed)
    nodes = [hami(f"n{number}", 4, cpu="16") for number in range(dice.randint(2, 5))]
    places = [each.name for each in nodes] * 4
    dice.shuffle(places)
    entries = []
    while len(places) > 2:
        on = [places.pop() for _ in range(dice.randint(1, 2))]
        asked = dice.choice((2048, 9000, 20000, 30000)), dice.choice((5, 20, 45))
        entries.append(
            light(
                f"s{len(entries)}",
                on,
                *asked,
                namespace=dice.choice(("ml0", "ml1")),
                cores=dice.randint(1, 4),
            )
        )
    plan = planned(nodes, entries)
    moved = sum(move.pods for move in plan.moves)
    assert plan.gpus_after == plan.gpus_before - moved + len(shared(plan)) <= plan.gpus_before - bool(moved)
    assert sum(shared(plan)) == moved and len(plan.moves) + len(plan.not_shared) == len(entries)
    for each in plan.nodes:
        assert len({move.namespace for move in plan.moves if each.name in move.nodes}) <= 1
    for field, most in (("memory_mib", USABLE_MIB), ("compute_percent", 100)):
        assert sum(getattr(move.planned.share, field) * move.pods for move in plan.moves) <= most * len(
            shared(plan)
        )
