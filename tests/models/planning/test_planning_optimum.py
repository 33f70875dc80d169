"""The planner against trying every assignment, and against its own second run."""

import itertools
import random
from collections import Counter
from functools import cache

import pytest

from models.planning import fitting
from models.planning.planner import make_plan
from tests.models.planning.fleets import (
    CATALOG,
    apart,
    carried_out,
    check_config,
    fleet,
    legal_layouts,
    node,
    report,
    service,
)

PROFILES = ["1g.5gb", "1g.5gb", "1g.10gb", "2g.10gb", "3g.20gb", "4g.20gb", None]
PRESENT = [{}, {}, {}, {"1g.5gb": 7}, {"3g.20gb": 2}]


@cache
def cards_for(profiles):
    """The fewest cards for these slices, by trying every legal first card."""
    if not profiles:
        return 0
    if profiles[0] == "whole":
        return 1 + cards_for(profiles[1:])
    left = Counter(profiles)
    firsts = (Counter(each) for each in legal_layouts("A100-40GB") if profiles[0] in each)
    return 1 + min(cards_for(tuple(sorted((left - first).elements()))) for first in firsts if first <= left)


@cache
def host_cost(present, strategy, profiles):
    """The cards that it takes besides those partitioned today, and whether it changes. None if it cannot."""
    options = []
    if Counter(profiles) <= sum((Counter(dict(card) or ["whole"]) for card in present), Counter()):
        options.append((profiles.count("whole"), 0))
    if cards_for(profiles) <= len(present) and (strategy == "mixed" or len(set(profiles)) == 1):
        cuts_all = strategy == "single" and profiles[0] != "whole"
        options.append((present.count(()) if cuts_all else cards_for(profiles), 1))
    return min(options, default=None)


def cards_taken(plan):
    """The same of a plan."""
    stay_cut = [n for n in plan.nodes if not n.changed or (n.strategy == "single" and n.gpus[0].profiles)]
    return plan.gpus_at_peak - sum(bool(card.profiles) for n in stay_cut for card in n.gpus_before)


def small_case(seed):
    rng = random.Random(seed)
    strategy = rng.choice(["mixed", "mixed", "single"])
    hosts = []
    for number in range(rng.randint(2, 3)):
        cards = [rng.choice(PRESENT) for _ in range(rng.randint(1, 3))]
        cards = [cards[0]] * len(cards) if strategy == "single" else cards
        hosts.append(
            {
                "name": f"n{number}",
                "cards": cards,
                "cores": rng.choice([8, 16, 64]),
                "zone": rng.choice("ab"),
                "pods": 0,
            }
        )
    pods, entries = [], []
    while len(pods) < 6:
        name, profile, cores = f"w{len(entries)}", rng.choice(PROFILES), rng.choice([1, 1, 3, 5])
        zone, spread = rng.choice([None, None, None, "a"]), rng.random() < 0.25
        on = []
        for _ in range(rng.choice([1, 1, 2])):
            room = [h for h in hosts if h["cards"].count({}) > h["pods"] and zone in (None, h["zone"])]
            home = rng.choice(room) if room and rng.random() < 0.7 else {"name": None, "pods": 0}
            home["pods"] += 1
            on.append(home["name"])
            pods.append((name, profile or "whole", cores, zone, spread))
        placement = {
            "node_selector": {"zone": zone} if zone else {},
            "affinity": apart(name) if spread else {},
        }
        entries.append(service(name, profile, on, cores=cores, single=strategy == "single", **placement))
    nodes = [
        node(h["name"], mig=h["cards"], strategy=strategy, cpu=h["cores"], labels={"zone": h["zone"]})
        for h in hosts
    ]
    return hosts, pods, strategy, report(nodes, *entries)


def brute_force(hosts, pods, strategy):
    """The least (cards, nodes changed, pods on them) over every way to put the pods on the nodes."""
    scores = []
    for places in itertools.product(range(len(hosts)), repeat=len(pods)):
        score = (0, 0, 0)
        for number, host in enumerate(hosts):
            here = [pod for pod, place in zip(pods, places, strict=True) if place == number]
            spread = [name for name, *_, apart in here if apart]
            present = tuple(tuple(card.items()) for card in host["cards"])
            cost = host_cost(present, strategy, tuple(sorted(pod[1] for pod in here)))
            allowed = all(pod[3] in (None, host["zone"]) for pod in here) and len(spread) == len(set(spread))
            if cost is None or not allowed or sum(pod[2] for pod in here) > host["cores"]:
                break
            score = (score[0] + cost[0], score[1] + cost[1], score[2] + cost[1] * host["pods"])
        else:
            scores.append(score)
    return min(scores, default=None)


@pytest.mark.parametrize("seeds", [range(start, start + 30) for start in (0, 30, 60)], ids=str)
def test_small_plans_equal_the_optimum_found_by_trying_everything(seeds):
    feasible = 0
    for seed in seeds:
        hosts, pods, strategy, before = small_case(seed)
        best, plan = brute_force(hosts, pods, strategy), make_plan(before, "cost", CATALOG)
        check_config(plan)
        assert any(each.code == "does-not-fit" for each in plan.findings) == (best is None), seed
        if best:
            feasible += 1
            disturbed = sum(host["pods"] for host in hosts if host["name"] in plan.order)
            assert (cards_taken(plan), len(plan.order), disturbed) == best, seed
            second = make_plan(carried_out(before, plan), "cost", CATALOG)
            assert (second.order, second.moves, second.gpus_at_peak) == ((), (), plan.gpus_at_peak), seed
    assert feasible >= 8


def test_pooled_plans_never_claim_what_trying_everything_cannot_do(monkeypatch):
    monkeypatch.setattr(fitting, "EXACT_NODES", 0)
    optimal = 0
    for seed in range(30):
        hosts, pods, strategy, before = small_case(seed)
        best, plan = brute_force(hosts, pods, strategy), make_plan(before, "cost", CATALOG)
        check_config(plan)
        if not any(each.code == "does-not-fit" for each in plan.findings):
            assert best and cards_taken(plan) >= best[0], seed
            optimal += cards_taken(plan) == best[0]
    assert optimal >= 8


@pytest.mark.parametrize(("seed", "nodes"), [(1, 40), (2, 60), (3, 120)])
def test_a_large_plan_schedules_everything_and_a_second_changes_nothing(seed, nodes):
    before = fleet(random.Random(seed), nodes)
    plan = make_plan(before, "cost", CATALOG)
    check_config(plan)
    assert plan.gpus_after < 0.7 * plan.gpus_before
    resized = {each.name for each in before.recommendations if each.cost != each.current}
    assert {move.name for move in plan.moves} == resized
    second = make_plan(carried_out(before, plan), "cost", CATALOG)
    assert (second.order, second.moves) == ((), ())
    assert "does-not-fit" not in {each.code for each in (*plan.findings, *second.findings)}


def test_the_order_of_a_report_does_not_change_its_plan():
    before = fleet(random.Random(4), 40)
    update = {"recommendations": before.recommendations[::-1], "nodes": before.nodes[::-1]}
    assert make_plan(before.model_copy(update=update), "cost", CATALOG) == make_plan(before, "cost", CATALOG)
