"""The story of docs/sharing.md: light services on cards without MIG come to share them, and go back."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.scenarios.hami_cluster import HamiCluster
from tests.scenarios.living_cluster import BUSY, HOUR, LIGHT, Use, outcome_named, outcomes_of
from tests.servers.hami import CORES, MEMORY, given_to

GUIDE = Path(__file__).parents[2] / "docs" / "sharing.md"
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


def is_settled(world, names):
    """Tells whether each has one pod, which has a fraction, and no change is under way."""
    journals = (
        each["metadata"]["annotations"].get("gpu-rightsizer/undo", "")
        for each in world.api.list("Deployment")
    )
    shares = [MEMORY in pod["spec"]["containers"][0]["resources"]["limits"] for pod in world.pods_of(*names)]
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
