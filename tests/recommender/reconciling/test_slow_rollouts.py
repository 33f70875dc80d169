"""How passes follow a StatefulSet, whose pods stop before their successors start."""

import pytest

from tests.scenarios.living_cluster import BUSY, LIGHT, WHOLE, devices_of, outcome_named, outcomes_of

SLICE = "nvidia.com/mig-1g.5gb"
POLICY = '[automation]\nactions = ["resize"]\nnamespaces = ["serving"]\n'


def with_spare_slices(world, replicas, **spec):
    world.node("cut", mig=[{"1g.5gb": 7}, {}, {}, {}])
    world.notebook("bench", BUSY)
    world.node("gpu-0")
    world.statefulset("index", LIGHT, replicas, **spec)
    world.open()


def is_first_on_a_slice(pod):
    return pod["metadata"]["name"] == "index-0" and SLICE in devices_of(pod)


@pytest.mark.parametrize(
    ("replicas", "management", "unready", "outcome"),
    [
        (2, "OrderedReady", "index-0", "outage"),
        (2, "Parallel", None, "outage"),
        (3, "Parallel", "index-0", "outage"),
        (3, "Parallel", None, "proposed"),
    ],
)
def test_it_moves_only_if_a_pod_stays_ready_even_in_a_rollback(world, replicas, management, unready, outcome):
    with_spare_slices(world, replicas, podManagementPolicy=management)
    world.starts_slowly("index", minutes=8, never=lambda pod: pod["metadata"]["name"] == unready)
    world.settle()
    assert outcomes_of(world.reconcile(POLICY, yes=False))["index"] == outcome


def test_a_rollout_that_keeps_its_pace_is_not_stuck(world):
    with_spare_slices(world, 4)
    world.starts_slowly("index", minutes=25)
    policy = POLICY + 'wait_timeout = "45m"\n'
    world.run_until(lambda: outcomes_of(world.passes[-1], "done"), policy, minutes=30)
    assert world.hours > 1.5 and not any(result.code for result in world.passes)


def test_a_pass_that_comes_right_at_the_deadline_replaces_the_broken_pod(world):
    with_spare_slices(world, 2)
    world.starts_slowly("index", minutes=8, never=is_first_on_a_slice)
    last = world.run_until(lambda: outcomes_of(world.passes[-1], "reverted"), POLICY, minutes=10)
    assert not any(result.code for result in world.passes) and world.held()["index"] == {WHOLE: 2}
    assert any("wait_timeout" in each["fix"] for each in last.json["outcomes"])


def test_a_broken_pod_that_cannot_be_evicted_is_stuck(world):
    with_spare_slices(world, 2)
    world.starts_slowly("index", minutes=8, never=is_first_on_a_slice)
    world.run_until(lambda: world.held()["index"] == {SLICE: 2}, POLICY, minutes=10)
    world.disruption_budget("guard", "index", minAvailable=2)
    last = world.run_until(lambda: world.passes[-1].code, POLICY, most=6, minutes=30)
    stuck = outcome_named(last, "index")
    assert stuck["phase"] == "reverting" and "kubectl delete pod -n serving index-0" in stuck["waits_for"]
