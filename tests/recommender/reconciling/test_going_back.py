"""How services that a pass gave slices get whole cards again, on real servers with a simulated clock."""

from datetime import datetime

import pytest

from tests.scenarios.living_cluster import BUSY, LIGHT, WHOLE, outcome_named, outcomes_of

SLICE = "nvidia.com/mig-1g.5gb"
POLICY = '[automation]\nactions = ["repartition"]\nnamespaces = ["serving"]\n'


def with_two_services_moved(world, quota=10, replicas_of_a=1):
    world.quota("serving", quota)
    for node, name in (("gpu-0", "a"), ("gpu-1", "b")):
        world.node(node)
        world.notebook(f"bench-{name}", BUSY)
        world.service(name, LIGHT, replicas=replicas_of_a if name == "a" else 1)
    world.node("gpu-2")
    world.open()

    world.run_until(lambda: world.cards_in_use() == 3 and not world.writes, POLICY)


def test_a_service_grows_on_slices_and_gets_whole_cards_back_when_a_replica_finds_none(world):
    def scale(name, replicas):
        world.api.patch(world.owners[name], {"spec": {"replicas": replicas}})
        world.settle()

    with_two_services_moved(world)
    scale("a", 6)
    assert world.held()["a"] == {SLICE: 6}  # at once, with no pass to raise its quota
    scale("b", 2)
    world.skip(minutes=10)
    world.run_until(lambda: world.held()["b"] == {WHOLE: 2}, POLICY, most=2, minutes=10)


def test_running_services_go_back_to_whole_cards_for_a_job_that_needs_their_node(world):
    with_two_services_moved(world)
    world.job("large", BUSY, cards=4)
    world.skip(hours=2)
    node = outcome_named(world.reconcile(POLICY), "gpu-2")
    assert node["code"] == "resting" and not world.writes
    world.skip(seconds=(datetime.fromisoformat(node["retry_at"]) - world.now()).total_seconds())
    rehearsed = world.reconcile(POLICY, yes=False)
    assert outcomes_of(rehearsed, "proposed").keys() == {"gpu-2", "a", "b"} and not world.writes
    world.run_until(lambda: world.pods_of("large"), POLICY, most=6)
    assert (world.held()["a"], world.held()["b"], world.partitioned_cards()) == ({WHOLE: 1}, {WHOLE: 1}, 0)


def test_no_node_is_cordoned_and_no_service_goes_back_while_one_of_them_must_stay(world):
    def require_left_as(code):
        world.skip(minutes=10)
        assert outcomes_of(world.reconcile(POLICY))["gpu-2"] == code and not world.writes

    with_two_services_moved(world)
    service = world.owners["a"]
    world.job("large", BUSY, cards=4)
    world.skip(hours=30)
    for mark, code in (
        ("karpenter.sh/do-not-disrupt", "do-not-disrupt"),
        ("gpu-rightsizer/ignore", "ignored"),
    ):
        world.api.patch(service, {"metadata": {"annotations": {mark: "true"}}})
        require_left_as(code)
        world.api.patch(service, {"metadata": {"annotations": {mark: None}}})
    world.disruption_budget("guard", "a", maxUnavailable=0)
    require_left_as("disruption-budget")
    world.api.delete("PodDisruptionBudget", "guard", "serving")
    world.api.patch(service, {"spec": {"strategy": {"type": "Recreate", "rollingUpdate": None}}})
    require_left_as("outage")


def test_the_cordon_ends_at_once_when_a_service_that_has_yet_to_go_back_is_protected(world):
    with_two_services_moved(world)
    world.job("large", BUSY, cards=4)
    world.skip(hours=30)
    policy = POLICY + "max_changes = 1\n"
    world.run_until(world.cordoned, policy, most=1)
    (staying,) = (name for name in "ab" if SLICE in world.held()[name])
    world.disruption_budget("guard", staying, maxUnavailable=0)
    world.skip(minutes=10)
    assert outcomes_of(world.reconcile(policy), "cancelled") == {"gpu-2": "disruption-budget"}
    assert not world.cordoned()


@pytest.mark.parametrize("minutes", [8, 15], ids=["in time", "past wait_timeout"])
def test_a_node_keeps_waiting_while_slow_services_go_back_one_after_another(world, minutes):
    with_two_services_moved(world, quota=4, replicas_of_a=3)
    for name in "ab":
        world.starts_slowly(name, minutes)
    world.job("large", BUSY, cards=4)
    world.skip(hours=30)
    world.run_until(lambda: world.pods_of("large"), POLICY, minutes=10)
    assert not any(outcomes_of(result, "cancelled") for result in world.passes)
    assert (world.held()["a"], world.held()["b"]) == ({WHOLE: 3}, {WHOLE: 1})


def test_no_service_goes_back_where_the_quota_has_no_room_for_all_of_them(world):
    with_two_services_moved(world, quota=4, replicas_of_a=2)
    world.service("chat", BUSY, replicas=2, pod_spec={"nodeSelector": {"kubernetes.io/hostname": "gpu-0"}})
    world.job("large", BUSY, cards=4)
    world.skip(hours=30)
    assert outcomes_of(world.reconcile(POLICY))["gpu-2"] == "not-admitted" and not world.writes


def test_a_way_back_is_stuck_until_its_pods_start(world):
    with_two_services_moved(world)
    world.starts_slowly("a", minutes=120)
    world.job("large", BUSY, cards=4)
    world.skip(hours=30)
    for minutes in (15, 70):
        world.reconcile(POLICY)
        world.skip(minutes=minutes)
    result = world.reconcile(POLICY, "-o", "table")
    assert result.code == 1 and "Stuck:\n  undo Deployment serving/a: failed" in result.stdout
    assert world.cordoned() and "repartition Node gpu-2" in result.stdout
    world.skip(hours=1)
    assert world.reconcile(POLICY).code == 0
