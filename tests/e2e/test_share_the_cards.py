"""A story of docs/freeing-cards.md: light services on cards without MIG come to share them, and go back."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.scenarios.living_cluster import BUSY, HOUR, IDLE, LIGHT, Use, outcome_named, outcomes_of
from tests.scenarios.sharing_clusters import HamiCluster, KaiCluster
from tests.servers.hami import CORES, MEMORY, given_to
from tests.servers.kai import memory_of
from tests.servers.kubelet import CRASH_LOOPING, READY

GUIDE = Path(__file__).parents[2] / "docs" / "freeing-cards.md"
POLICY = re.search(r"```toml\n(\[automation\]\n.*?)```", GUIDE.read_text(), re.DOTALL)[1]
TWELVE = [f"svc-{letter}" for letter in "abcdefghijkl"]
GROWS = Use(LIGHT.util, lambda t: np.where(t < 10 * HOUR, 3000, 3450))
APPLY = {"gpu-rightsizer/apply": "true"}


@pytest.fixture
def world(tmp_path, monkeypatch):
    with HamiCluster(tmp_path, monkeypatch) as cluster:
        yield cluster


def fill(world, names, uses=(), **options):
    """Four services to a node, and then a node with one card free for the first rollout."""
    for number, name in enumerate(names):
        if number % 4 == 0:
            world.node(f"gpu-{number // 4}")
        namespace = "research" if name.startswith("lab") else "serving"
        world.service(name, dict(uses).get(name, LIGHT), namespace=namespace, **options)
    world.node("gpu-spare")


def templates(world):
    return {each["metadata"]["name"]: each["spec"]["template"] for each in world.api.list("Deployment")}


def limits_of(world, name):
    return templates(world)[name]["spec"]["containers"][0]["resources"]["limits"]


def has_fraction(pod):
    return bool(memory_of(pod)) or MEMORY in pod["spec"]["containers"][0]["resources"]["limits"]


def is_settled(world, names):
    """Tells whether each has one pod, which has a fraction, and no change is under way."""
    journals = (
        each["metadata"]["annotations"].get("gpu-rightsizer/undo", "")
        for each in world.api.list("Deployment")
    )
    shares = list(map(has_fraction, world.pods_of(*names)))
    return shares == [True] * len(names) and not any('"work"' in journal for journal in journals)


def on_cluster(world, *words):
    result = world.run(*words, "--kubeconfig", world.api.kubeconfig)
    world.settle()
    return result


def saved(world, name, result):
    assert result.code == 0, result.stderr
    (world.folder / name).write_text(result.stdout)
    return result.json


def report_now(world):
    servers = ["--prometheus-url", world.prometheus.url, "--end", world.now().isoformat()]
    return saved(world, "report.json", on_cluster(world, "-A", "--store", "store", *servers, "-qo", "json"))


def ledger(world):
    return world.run("status", "--store", "store", "-o", "json").json["ledger"]


def test_twelve_light_services_go_to_three_cards_or_fewer_one_grows_and_all_is_undone(world):
    world.quota("serving", 20)
    fill(world, TWELVE, {"svc-c": GROWS})
    world.open()
    before = templates(world)
    assert world.cards_in_use() == 12 == report_now(world)["capacity"][0]["in_use"]
    plan = saved(
        world, "plan.json", world.run("plan", "--report", "report.json", "--accept", "share", "-o", "json")
    )
    assert plan["gpus_before"] == 12 and plan["gpus_after"] == 2 and len(plan["moves"]) == 12

    world.run_until(lambda: is_settled(world, TWELVE), POLICY, minutes=10)
    cards = world.cards_in_use()
    assert cards == plan["gpus_after"] and not world.waiting()
    world.skip(hours=4)
    assert not outcomes_of(world.reconcile(POLICY), "verifying", "done") and not world.writes
    assert ledger(world)["cards_freed"] == 12 - cards == 12 - report_now(world)["capacity"][0]["in_use"]
    assert ledger(world)["gpu_hours"] == pytest.approx((12 - cards) * 4.3, rel=0.15)

    small, pods = limits_of(world, "svc-c"), {pod["metadata"]["uid"] for pod in world.running()}
    world.skip(hours=8)
    assert outcomes_of(world.reconcile(POLICY), "verifying") == {"svc-c": "verifying"}
    world.run_until(lambda: is_settled(world, TWELVE), POLICY, minutes=10)
    grown = limits_of(world, "svc-c")
    assert int(grown[MEMORY]) >= 3450 * 1.08 > int(small[MEMORY]) and grown[CORES] == small[CORES]
    assert len(pods & {pod["metadata"]["uid"] for pod in world.running()}) == 11
    (entry,) = (each for each in report_now(world)["recommendations"] if each["name"] == "svc-c")
    assert entry["observed"]["gpu_memory_peak_mib"] == 3450  # its own, and not its card's
    assert ledger(world)["cards_freed"] == 12 - world.cards_in_use() >= 9

    with world.in_real_time():
        undone = on_cluster(world, "undo", "--plan", "plan.json", "--yes", "-o", "json")
    assert undone.code == 0 and outcomes_of(undone) == dict.fromkeys(TWELVE, "done"), undone.stderr
    assert templates(world) == before and world.cards_in_use() == 12 and not world.waiting()
    world.skip(hours=1)
    assert set(outcomes_of(world.reconcile(POLICY)).values()) == {"resting"}
    assert ledger(world)["cards_freed"] == 0


def test_two_namespaces_share_cards_each_among_its_own_pods(world):
    names = [f"{prefix}-{number}" for number in range(4) for prefix in ("svc", "lab")]
    fill(world, names)
    world.open()
    world.run_until(lambda: is_settled(world, names), POLICY, minutes=10)
    assert all(len({pod["metadata"]["namespace"] for pod in pods}) == 1 for pods in world.cards().values())
    assert world.cards_in_use() <= 3
    world.api.patch(world.owners["lab-0"], {"spec": {"replicas": 3}})  # it holds for later pods too
    world.api.wait_for(lambda: world.settle() or len(world.pods_of("lab-0")) == 3, "the new replicas")
    assert all(len({pod["metadata"]["namespace"] for pod in pods}) == 1 for pods in world.cards().values())


def test_another_namespaces_own_fraction_keeps_the_cards_whole_until_the_operator_allows_it(world):
    fill(world, ["svc-a", "svc-b"], annotations=APPLY)
    world.service(
        "lab-own", LIGHT, namespace="research", limits={"nvidia.com/gpu": 1, MEMORY: 4096, CORES: 10}
    )
    world.open()
    refused = outcome_named(world.reconcile(POLICY), "svc-a")
    assert refused["code"] == "not-isolated" and "share-across-namespaces" in refused["fix"]
    assert "research" not in json.dumps(refused) and not world.writes
    report_now(world)
    by_hand = on_cluster(
        world, "apply", "--report", "report.json", "--accept", "share", "--yes", "-o", "json"
    )
    assert outcomes_of(by_hand)["svc-a"] == "not-isolated"
    across = POLICY.replace('"share"', '"share", "share-across-namespaces"')
    world.run_until(lambda: is_settled(world, ["svc-a", "svc-b"]), across, minutes=10)
    assert world.cards_in_use() <= 2 and "affinity" not in templates(world)["svc-a"]["spec"]
    world.skip(hours=1)
    world.reconcile(across)
    assert ledger(world)["cards_freed"] == 3 - world.cards_in_use()


def test_apply_takes_the_light_services_and_leaves_a_busy_one_and_hamis_quota_holds(world):
    fill(world, ["svc-a", "svc-b", "svc-c", "svc-busy"], {"svc-busy": BUSY}, annotations=APPLY)
    world.open()
    report_now(world)
    hard = {"hard": {f"limits.{CORES}": "405"}}  # each whole card counts 100
    quota = {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"namespace": "serving", "name": "hami"},
    }
    quota = world.api.create(quota | {"spec": hard})
    words = ["apply", "--report", "report.json", "--accept", "share", "svc-a", "svc-b", "svc-c", "-o", "json"]
    assert set(outcomes_of(on_cluster(world, *words)).values()) == {"not-admitted"}
    world.api.delete(quota)
    with world.in_real_time():
        applied = on_cluster(world, *words, "--yes", "--settle", "0")
    assert set(outcomes_of(applied).values()) == {"done"}, applied.stderr
    assert sorted(map(len, world.cards().values())) == [1, 3]
    assert given_to(world.pods_of("svc-busy")[0])[0][2] == 100


def test_an_idle_pod_is_stopped_beside_a_busy_one_and_one_that_only_reads_zero_is_not(world):
    world.node("gpu-0")
    world.service("whole", BUSY, cards=2)
    sizes = (("unmapped", IDLE, 40000), ("idle", IDLE, 10000), ("busy", BUSY, 33000))
    for name, use, mib in sizes:
        world.service(name, use, limits={"nvidia.com/gpu": 1, MEMORY: mib})
    assert sorted(map(len, world.cards().values())) == [1, 1, 1, 2]
    world.unmapped_work["unmapped"] = 40
    world.open()
    policy = '[automation]\nactions = ["stop-idle"]\nnamespaces = ["*"]\n'
    world.run_until(lambda: not world.pods_of("idle"), policy, hours=7)
    assert len(world.pods_of("busy", "unmapped")) == 2
    assert "unmapped" not in {name for result in world.passes for name in outcomes_of(result)}


THREE = TWELVE[:3]


def share_three(world, uses=()):
    """Returns their templates from before."""
    fill(world, THREE, uses)
    world.open()
    before = templates(world)
    world.run_until(lambda: is_settled(world, THREE), POLICY, minutes=10)
    assert world.cards_in_use() == 1
    return before


def crashes_on_a_fraction(pod):
    return CRASH_LOOPING if has_fraction(pod) else READY


def is_whole_again(world, name):
    return list(map(has_fraction, world.pods_of(name))) == [False]


def test_a_service_that_begins_to_crash_days_after_its_move_gets_its_whole_card_back(world):
    before = share_three(world)
    world.skip(hours=30)
    world.reconcile(POLICY)
    assert {
        change["verdict"] for each in report_now(world)["recommendations"] for change in each["changes"]
    } == {"ok"}
    world.fates["svc-b"] = crashes_on_a_fraction
    world.skip(minutes=20)
    world.run_until(lambda: is_whole_again(world, "svc-b"), POLICY, most=3, minutes=10)
    assert templates(world)["svc-b"] == before["svc-b"] and world.cards_in_use() == 2


def test_a_service_that_outgrows_every_fraction_gets_a_whole_card_and_undo_leaves_no_trace(world):
    before = share_three(world, {"svc-b": Use(LIGHT.util, lambda t: np.where(t < 30 * HOUR, 3000, 38000))})
    world.skip(hours=34)
    world.run_until(lambda: is_whole_again(world, "svc-b"), POLICY, most=3, minutes=10)
    world.reconcile(POLICY)
    with world.in_real_time():
        undone = on_cluster(world, "undo", "-n", "serving", "svc-b", "--yes")
    assert undone.code == 0 and templates(world)["svc-b"] == before["svc-b"], undone.stderr


def test_a_fraction_stays_on_the_model_of_card_that_it_was_sized_for(world):
    world.node("small", model="T4")
    world.service("whole", BUSY, cards=3)  # so that HAMi would rather fill this node
    fill(world, THREE)
    world.open()
    world.run_until(lambda: is_settled(world, THREE), POLICY, minutes=10)
    assert {pod["spec"]["nodeName"] for pod in world.pods_of(*THREE)} == {"gpu-0"}


def test_a_service_that_a_drain_leaves_only_another_namespaces_node_gets_a_whole_card_there(world):
    names = ["svc-a", "svc-b", "lab-a", "lab-b"]
    fill(world, names)
    world.open()
    world.run_until(lambda: is_settled(world, names), POLICY, minutes=10)
    pods = world.pods_of("lab-a", "lab-b")
    world.api.patch(world.api.get("Node", pods[0]["spec"]["nodeName"]), {"spec": {"unschedulable": True}})
    for pod in pods:
        world.api.delete(pod)
    world.settle()
    assert len(world.waiting()) == 2
    world.run_until(lambda: len(world.running()) == 4 and not world.waiting(), POLICY, minutes=20)
    assert is_whole_again(world, "lab-a") and is_whole_again(world, "lab-b")


def test_under_kai_the_ledger_counts_the_cards_and_a_move_that_does_harm_is_undone(tmp_path, monkeypatch):
    with KaiCluster(tmp_path, monkeypatch) as world:
        before = share_three(world)
        assert all("nvidia.com/gpu" not in limits_of(world, name) for name in THREE)
        world.skip(hours=4)
        world.reconcile(POLICY)
        assert ledger(world)["cards_freed"] == 2 == 3 - report_now(world)["capacity"][0]["in_use"]
        world.fates["svc-b"] = crashes_on_a_fraction
        world.skip(minutes=20)
        world.run_until(lambda: is_whole_again(world, "svc-b"), POLICY, most=3, minutes=10)
        assert templates(world)["svc-b"] == before["svc-b"] and world.cards_in_use() == 2
        world.reconcile(POLICY)
        with world.in_real_time():
            undone = on_cluster(world, "undo", "-n", "serving", "svc-a", "svc-c", "--yes")
        assert undone.code == 0 and templates(world) == before and world.cards_in_use() == 3, undone.stderr
