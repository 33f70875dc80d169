"""Which nodes a pass repartitions, on real servers with a simulated clock."""

from functools import partial

import pytest

from tests.scenarios import manifests
from tests.scenarios.living_cluster import BUSY, LIGHT, NIGHTLY, WHOLE, outcome_named, outcomes_of
from tests.servers import mig_manager
from tests.servers.kubelet import READY, UNREADY

SLICE = "nvidia.com/mig-1g.5gb"
POLICY = '[automation]\nactions = ["repartition"]\nnamespaces = ["serving"]\n'


def with_notebook_and_three_services(world):
    """A node that can never be drained."""
    world.node("gpu-0")
    world.notebook("bench", BUSY)
    for name in "abc":
        world.service(name, LIGHT)


def test_no_node_is_taken_whose_pods_must_stay_and_each_says_why(world):
    with_notebook_and_three_services(world)
    world.node("gpu-1")
    world.service("nightly", NIGHTLY)
    world.node("gpu-2")
    world.service("not-ours", LIGHT, namespace="research")
    world.node("gpu-3")
    world.service(
        "in-git", LIGHT, annotations={"argocd.argoproj.io/tracking-id": "x:apps/Deployment:serving/in-git"}
    )
    world.node("gpu-4")
    world.job("training", BUSY)
    world.node("kept-0")
    world.open()
    result = world.reconcile(POLICY + 'leave_nodes = ["kept-*"]\n')
    assert outcomes_of(result, action="repartition") == {
        "gpu-0": "not-opted-in",
        "gpu-1": "in-use",
        "gpu-2": "not-opted-in",
        "gpu-3": "gitops",
        "gpu-4": "batch-work",
        "kept-0": "ignored",
    }
    assert not world.writes


def test_no_card_is_cut_for_one_service_since_that_frees_none(world):
    world.node("gpu-0")
    world.service("alone", LIGHT)
    world.node("gpu-1")
    world.open()
    assert outcomes_of(world.reconcile(POLICY)) == {"alone": "not-offered"} and not world.writes


def test_a_node_waits_for_its_batch_work_and_is_given_back_at_the_deadline_even_with_no_report(world):
    with_notebook_and_three_services(world)
    world.node("gpu-1")
    world.job("overruns", BUSY, hours=100)
    world.open()
    world.run_until(world.cordoned, POLICY, minutes=10)
    world.skip(hours=4)
    assert outcomes_of(world.reconcile(POLICY), action="repartition") == {"gpu-1": "waiting"}
    world.skip(hours=9)
    assert world.reconcile(POLICY, "--prometheus-url", f"{world.prometheus.url}/nothing-here").code == 1
    assert not world.cordoned()
    world.skip(hours=1)
    world.reconcile(POLICY)
    assert not world.cordoned() and not world.manager.made and world.pods_of("overruns")


def test_a_node_that_is_no_longer_wanted_stops_waiting(world):
    with_notebook_and_three_services(world)
    world.node("gpu-1")
    world.job("short", BUSY, hours=6)
    world.open()
    world.run_until(world.cordoned, POLICY, minutes=10)
    for name in "abc":
        world.delete(name)
    world.skip(hours=2)
    assert outcomes_of(world.reconcile(POLICY), "cancelled") == {"gpu-1": "no-gain"} and not world.cordoned()


@pytest.mark.parametrize("strategy", ["mixed", "single"])
def test_slices_of_services_that_were_scaled_to_zero_make_way_and_the_node_then_rests(world, strategy):
    world.node("gpu-0", strategy=strategy)
    world.notebook("bench", BUSY)
    world.service("a", LIGHT, replicas=3)
    world.node("gpu-1", strategy=strategy)
    world.notebook("other-bench", BUSY)
    world.service("b", LIGHT, replicas=3)
    world.node("gpu-2", strategy=strategy)
    world.open()

    def nodes_of(*names):
        return {pod["spec"]["nodeName"] for pod in world.pods_of(*names)}

    def scale(replicas):
        for name in "ab":
            world.api.patch(world.owners[name], {"spec": {"replicas": replicas}})
        world.skip(minutes=10)

    world.run_until(lambda: nodes_of("a", "b") == {"gpu-2"} and not world.writes, POLICY, minutes=10)
    scale(0)
    world.reconcile(POLICY)
    assert len(world.manager.made) == 1  # nobody wants whole cards yet
    world.job(
        "large",
        BUSY,
        cards=4,
        hours=1,
        pod_spec={"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}},
    )
    world.skip(minutes=10)
    world.run_until(lambda: world.pods_of("large"), POLICY, minutes=10)
    scale(3)
    assert world.held()["a"] == world.held()["b"] == {WHOLE: 3} and nodes_of("a", "b") == {"gpu-0", "gpu-1"}
    for _ in range(3):
        world.skip(hours=4)
        world.reconcile(POLICY)
    assert len(world.manager.made) == 2 and not world.manager.harms


def test_a_node_whose_new_layout_fails_is_restored_and_backs_off(world):
    with_notebook_and_three_services(world)
    world.node("gpu-1")
    world.open()
    world.manager.fate = lambda _, layout: (
        mig_manager.WORKS if layout == "all-disabled" else mig_manager.FAILS
    )
    world.run_until(world.cordoned, POLICY)
    last = world.run_until(lambda: not world.cordoned(), POLICY)
    assert outcomes_of(last, "reverted") == {"gpu-1": "mig-manager-failed"}
    world.skip(hours=4)
    assert outcomes_of(world.reconcile(POLICY))["gpu-1"] == "backing-off" and world.cards_in_use() == 4


def test_a_drain_keeps_an_only_pod_up_until_its_successor_is_ready_and_gives_up_if_that_never_is(world):
    world.node("gpu-0")
    world.notebook("bench", BUSY)
    world.service("a", LIGHT, replicas=2)
    world.node("gpu-1")
    world.service("only", LIGHT)
    world.open()
    (old,) = (pod["metadata"]["uid"] for pod in world.pods_of("only"))
    world.fates["only"] = lambda pod: READY if pod["metadata"]["uid"] == old else UNREADY
    world.run_until(world.cordoned, POLICY, minutes=10)
    assert len(world.pods_of("only")) == 2
    last = world.run_until(lambda: not world.cordoned(), POLICY)
    assert outcomes_of(last, "reverted") == {"gpu-1": "timed-out"} and not world.manager.made
    assert old in (pod["metadata"]["uid"] for pod in world.pods_of("only"))


def with_a_full_quota(world, **options):
    world.service("only", LIGHT, **options)
    world.quota("serving", 3)


def with_a_volume_for_one_node(world):
    world.api.create(
        manifests.custom(
            "PersistentVolume",
            None,
            "disk",
            {
                "accessModes": ["ReadWriteOnce"],
                "capacity": {"storage": "1Gi"},
                "hostPath": {"path": "/data"},
                "claimRef": {"namespace": "serving", "name": "data"},
            },
            api_version="v1",
        )
    )
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "volumeName": "disk",
        "resources": {"requests": {"storage": "1Gi"}},
    }
    bound = {"pv.kubernetes.io/bind-completed": "yes"}
    world.api.create(manifests.custom("PersistentVolumeClaim", "serving", "data", claim, annotations=bound))
    world.service(
        "only", LIGHT, pod_spec={"volumes": [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]}
    )


def with_an_unready_sibling(world):
    world.service("only", LIGHT, replicas=2)
    (serving, _) = (pod["metadata"]["uid"] for pod in world.pods_of("only"))
    world.fates["only"] = lambda pod: READY if pod["metadata"]["uid"] == serving else UNREADY


def with_one_node_to_drain(world, make_service):
    """Returns the pods of the service on that node."""
    world.node("gpu-0")
    world.notebook("bench", BUSY)
    world.service("a", LIGHT, replicas=2)
    world.node("gpu-1")
    make_service(world)
    world.node("gpu-2")
    world.notebook("other-bench", BUSY)
    world.open()
    return world.pods_of("only")


@pytest.mark.parametrize(
    "make_service", [with_a_full_quota, with_a_volume_for_one_node, with_an_unready_sibling]
)
def test_no_node_is_taken_with_a_last_ready_pod_whose_successor_could_not_start_first(world, make_service):
    pods = with_one_node_to_drain(world, make_service)
    result = world.reconcile(POLICY)
    assert world.pods_of("only") == pods and not world.writes
    assert outcomes_of(result)["gpu-1"] == "outage"


def test_a_disruption_budget_that_keeps_a_node_is_named(world):
    with_one_node_to_drain(world, lambda _: world.service("only", LIGHT))
    world.disruption_budget("guard", "only", maxUnavailable=0)
    node = outcome_named(world.reconcile(POLICY), "gpu-1")
    assert node["code"] == "disruption-budget" and "budget guard" in node["message"] and node["fix"]


def test_an_only_pod_is_evicted_where_its_owner_accepts_the_outage(world):
    with_one_node_to_drain(world, partial(with_a_full_quota, annotations={"gpu-rightsizer/apply": "true"}))
    world.run_until(lambda: world.held()["only"] == {SLICE: 1}, POLICY)


def test_a_drain_takes_turns_where_the_quota_has_room_for_one_more_pod(world):
    def make_services(world):
        for name in ("only", "other"):
            world.service(name, LIGHT)
        world.quota("serving", 5)

    with_one_node_to_drain(world, make_services)
    world.run_until(lambda: world.held()["only"] == world.held()["other"] == {SLICE: 1}, POLICY)
    assert not any(outcomes_of(result, "cancelled", "reverted") for result in world.passes)


def test_a_node_is_given_back_when_the_quota_fills_before_its_only_pod_can_go(world):
    def make_services(world):
        for name in ("only", "other"):
            world.service(name, LIGHT)

    with_one_node_to_drain(world, make_services)
    policy = POLICY + "max_pods = 1\n"
    world.run_until(world.cordoned, policy, minutes=10)
    world.quota("serving", 4)
    world.skip(minutes=10)
    pods = world.pods_of("only", "other")
    assert outcomes_of(world.reconcile(policy), "cancelled") == {"gpu-1": "outage"}
    assert world.pods_of("only", "other") == pods and not world.cordoned()


def test_a_cordon_ends_when_the_policy_no_longer_repartitions(world):
    with_notebook_and_three_services(world)
    world.node("gpu-1")
    world.job("short", BUSY, hours=6)
    world.open()
    world.run_until(world.cordoned, POLICY, minutes=10)
    world.skip(minutes=10)
    assert world.reconcile("", yes=False).code == 0 and world.cordoned()
    assert outcomes_of(world.reconcile("")) == {"gpu-1": "not-opted-in"} and not world.cordoned()


def test_without_the_gpu_operator_the_node_says_so_and_services_still_take_the_slices_that_exist(world):
    world.node("gpu-0", mig=[{"1g.5gb": 1}, {}, {}, {}])
    world.notebook("bench", BUSY)
    world.service("a", LIGHT)
    world.node("gpu-1")
    world.notebook("other-bench", BUSY)
    world.service("b", LIGHT, replicas=3)
    world.node("gpu-2")
    world.open()
    world.manager.poll = lambda: None
    world.api.delete(mig_manager.POLICY)
    result = world.reconcile(POLICY)
    assert result.code == 0
    assert [outcomes_of(result)[name] for name in ("gpu-2", "a")] == ["cannot-repartition", "verifying"]


def test_a_pass_moves_a_pod_of_each_workload_off_the_node_within_the_budget(world):
    world.node("gpu-0")
    for name in "abc":
        world.service(name, LIGHT)
    world.node("gpu-1")
    world.notebook("bench", BUSY)
    world.open()
    world.run_until(world.cordoned, POLICY + "max_pods = 2\n")
    assert sorted(pod["spec"]["nodeName"] for pod in world.pods_of(*"abc")) == ["gpu-0", "gpu-1", "gpu-1"]
    world.skip(hours=13)
    late = world.reconcile(POLICY)
    assert outcomes_of(late, "cancelled") == {"gpu-0": "timed-out"} and not world.cordoned()


def test_nothing_is_left_without_a_pod_or_sent_to_another_model_of_card(world):
    with_notebook_and_three_services(world)
    world.node("gpu-1")
    world.service("recreated", LIGHT, spec={"strategy": {"type": "Recreate"}})
    world.node("gpu-2")
    world.service("anywhere", LIGHT)
    world.node("h100", model="H100-80GB")
    world.open()
    result = world.reconcile(POLICY)
    assert outcomes_of(result)["recreated"] == "outage" and outcomes_of(result)["gpu-2"] == "no-room"
    assert not world.writes
