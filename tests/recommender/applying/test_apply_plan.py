"""`apply --plan` and `undo --plan`, with the real scheduler and disruption budgets."""

import contextlib
import itertools
import json
import threading
from datetime import UTC, datetime

import pytest
import yaml

from models.findings import Finding
from models.plan import Card, Move, NodePlan, Plan
from models.sizes import Gpu
from tests.recommender.applying.rig import OPT_IN, SLICE, WHOLE, fails, ok, target_of
from tests.scenarios import manifests
from tests.servers import kubelet, mig_manager
from tests.servers.control_plane import rule
from tests.servers.mig_manager import CONFIG, POLICY, STATE, MigManager, install_operator, known_layouts

SEVEN = {"1g.5gb": 7}
LAYOUT = "planned"
CONFIG_FILE = yaml.safe_dump(
    {
        "version": "v1",
        "mig-configs": {LAYOUT: [{"devices": [0], "mig-enabled": True, "mig-devices": SEVEN}]},
    }
)


class Site:
    """Nodes of one card each under the GPU operator."""

    def __init__(self, rig, stack):
        self.rig, self.api, self._stack = rig, rig.api, stack
        install_operator(rig.api)

    def start(self):
        self.manager = self._stack.enter_context(MigManager(self.api))
        self.before = self.state()

    def plan(self, nodes, moved=(), single=False, **fields):
        after, before = (Card(index=0, profiles=SEVEN),), (Card(index=0),)
        moves = [
            Move(
                namespace=self.rig.namespace,
                kind=workload["kind"],
                name=workload["metadata"]["name"],
                container="app",
                target=target_of(self.api.get(workload)),
                confidence="high",
                current=Gpu(resource="nvidia.com/gpu", count=1),
                planned=SLICE.model_copy(update={"resource": "nvidia.com/gpu"}) if single else SLICE,
                node_selector={"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}
                if single
                else {},
            )
            for workload in moved
        ]
        planned = [
            NodePlan(name=name, gpus=after, gpus_before=before, changed=True, labels={CONFIG: LAYOUT})
            for name in nodes
        ]
        usual = {"generated_at": datetime.now(UTC), "mig_parted_config": CONFIG_FILE, "order": nodes}
        return self.rig.save(Plan(gpus_before=2, gpus_after=1, nodes=planned, moves=moves, **usual | fields))

    def apply(self, plan, *arguments, **options):
        patience = ["--settle", "0", "--wait-timeout", "60"]
        return self.rig.run("apply", "--plan", plan, *patience, *arguments, **options)

    def undo(self, *arguments, **options):
        return self.rig.run("undo", "--plan", "--wait-timeout", "60", *arguments, **options)

    def nodes(self):
        """Each node's layout, and whether it is cordoned."""
        return {
            node["metadata"]["name"]: (
                node["metadata"]["labels"].get(CONFIG),
                "unschedulable" in node["spec"],
            )
            for node in self.api.list("Node")
        }

    def state(self):
        """All that undo must put back, outside the workloads."""
        objects = (*self.api.list("Node"), self.api.get(POLICY))
        maps = [each["metadata"]["name"] for each in self.api.list("ConfigMap", mig_manager.NAMESPACE)]
        return maps, [
            (o["metadata"].get("labels"), o["metadata"].get("annotations"), o["spec"]) for o in objects
        ]

    def evictions(self):
        return [path for _, path in self.rig.writes if path.endswith("/eviction")]


@pytest.fixture
def site(rig):
    with contextlib.ExitStack() as stack:
        yield (site := Site(rig, stack))
    assert not site.manager.harms


@pytest.fixture
def chain(site):
    """`a` is empty, and `b` is emptied only by a move onto `a`. Gives the plan and the workload."""
    rig = site.rig
    rig.node("b", gpus=1)
    mover = rig.service("mover", gpu=WHOLE, annotations=OPT_IN)
    rig.node("a", gpus=1)
    site.start()
    return site.plan(["a", "b"], [mover]), mover


@pytest.fixture
def busy(site):
    """`a` runs a service that can go to `b`."""
    site.rig.node("a", gpus=1)
    web = site.rig.service(gpu=WHOLE)
    site.rig.node("b", gpus=1)
    site.start()
    return web


def where(rig, name):
    return [pod["spec"].get("nodeName") for pod in rig.pods(name)]


def test_a_dry_run_shows_each_step_and_writes_nothing(site, busy):
    text = ok(site.apply(site.plan(["a"], [busy]))).stdout
    for phrase in (
        "+   ConfigMap gpu-operator/",
        f"+   {CONFIG}: planned (7 x 1g.5gb)",
        "Evicts pod",
        SLICE.resource,
    ):
        assert phrase in text
    assert site.state() == site.before
    assert where(site.rig, "web") == ["a"]


def test_moves_empty_the_next_node_and_undo_puts_everything_back(site, chain):
    plan, mover = chain
    ok(site.apply(plan, "--yes"))
    assert site.manager.made == [("a", LAYOUT), ("b", LAYOUT)]
    assert site.nodes() == {"a": (LAYOUT, False), "b": (LAYOUT, False)}
    assert known_layouts(site.api).keys() == {LAYOUT, *mig_manager.STOCK_LAYOUTS}
    assert (where(site.rig, "mover"), site.evictions()) == (["a"], [])
    written = len(site.rig.writes)
    assert "No change" in ok(site.apply(plan, "--yes")).stdout
    assert "-   ConfigMap gpu-operator/" in ok(site.undo()).stdout
    assert len(site.rig.writes) == written
    ok(site.undo("--yes"))
    assert site.state() == site.before
    assert site.rig.is_as(mover)
    assert "no change" in ok(site.undo("--yes")).stdout


def test_a_kill_after_any_write_is_finished_by_a_rerun(site):
    rig = site.rig
    rig.node("a", gpus=1)
    keeper = rig.service("keeper", gpu=WHOLE)
    rig.node("b", gpus=1)
    mover = rig.service("mover", gpu=WHOLE, annotations=OPT_IN)
    rig.node("c", gpus=1)
    site.start()
    plan = site.plan(["a", "b"], [mover])
    ok(rig.with_kills(lambda: site.apply(plan, "--yes")))
    writes = [path.rpartition("/")[2] for _, path in rig.writes if not path.endswith("/events")]
    assert writes == ["configmaps", "cluster-policy", "a", "eviction", "a", "a", "mover", "b", "b", "b"]
    assert site.nodes() == {"a": (LAYOUT, False), "b": (LAYOUT, False), "c": ("all-disabled", False)}
    assert (where(rig, "keeper"), where(rig, "mover")) == (["c"], ["a"])
    ok(rig.with_kills(lambda: site.undo("--yes")))
    assert site.state() == site.before
    assert rig.is_as(mover)
    assert rig.is_as(keeper)


def test_a_kill_after_any_write_is_taken_back_by_undo(site, chain):
    rig, (plan, mover) = site.rig, chain
    for count in itertools.count(1):
        rig.writes.clear()
        rig.kill_after = lambda writes, count=count: sum("/events" not in path for _, path in writes) == count
        killed = site.apply(plan, "--yes").code == -9
        rig.kill_after = None
        ok(site.undo("--yes"))
        assert site.state() == site.before, count
        assert rig.is_as(mover), count
        if not killed:
            break
    assert count == 10


def test_undo_counts_the_gpu_that_an_unfinished_move_is_about_to_free(site, chain):
    rig, (plan, mover), released = site.rig, chain, threading.Event()
    rig.kubelet.fate = lambda pod: (
        kubelet.READY if released.is_set() or pod["spec"]["nodeName"] == "b" else None
    )
    rig.kill_after = lambda writes: "/deployments/" in writes[-1][1]
    assert site.apply(plan, "--yes").code == -9
    rig.kill_after = None
    site.api.wait_for(
        lambda: {pod["spec"].get("nodeName") for pod in rig.pods("mover")} == {"a", "b"}, "both pods"
    )
    threading.Timer(2, released.set).start()
    ok(site.undo("--yes"))
    assert site.state() == site.before
    assert rig.is_as(mover)


@pytest.mark.parametrize(
    ("fate", "phrase"),
    [
        (mig_manager.FAILS, "failed to make"),
        (mig_manager.HANGS, "pending"),
        (mig_manager.SILENT, "not answered"),
    ],
)
def test_a_failed_manager_restores_the_node_and_a_rerun_finishes(site, chain, fate, phrase):
    plan, mover = chain
    site.manager.fate = lambda _, layout: fate if layout == LAYOUT or fate == mig_manager.SILENT else "works"
    fails(
        site.apply(plan, "--yes", "--wait-timeout", {"fails": 60, "hangs": 5, "silent": 1}[fate]),
        phrase,
        "was restored",
    )
    site.api.wait_for(lambda: site.state()[1][:2] == site.before[1][:2], "the nodes as they were")
    assert site.rig.is_as(mover)
    site.api.wait_for(lambda: site.manager.seen["a"] == "all-disabled")
    site.manager.fate = lambda *_: mig_manager.WORKS
    ok(site.apply(plan, "--yes"))
    assert site.nodes() == {"a": (LAYOUT, False), "b": (LAYOUT, False)}


def test_a_kill_during_a_restore_is_finished_too(site, chain):
    plan, _ = chain
    fates = iter([mig_manager.FAILS])
    site.manager.fate = lambda *_: next(fates, mig_manager.WORKS)
    ok(site.rig.with_kills(lambda: site.apply(plan, "--yes")))
    assert site.manager.made == [("a", "all-disabled"), ("a", LAYOUT), ("b", LAYOUT)]


def test_a_node_that_has_lost_its_gpus_stays_cordoned(site, chain):
    def breaks(name, _):
        site.api.patch_status(f"/api/v1/nodes/{name}", {"allocatable": {"nvidia.com/gpu": "0"}})
        return mig_manager.FAILS

    site.manager.fate = breaks
    fails(site.apply(chain[0], "--yes"), "stays cordoned")
    assert site.nodes() == {"a": ("all-disabled", True), "b": ("all-disabled", False)}


def test_a_node_that_was_cordoned_stays_so(site):
    site.api.patch(site.rig.node("a", gpus=1), {"spec": {"unschedulable": True}})
    site.start()
    ok(site.apply(site.plan(["a"]), "--yes"))
    assert site.nodes() == {"a": (LAYOUT, True)}
    ok(site.undo("--yes"))
    assert site.state() == site.before


def test_a_disruption_budget_holds_and_a_rerun_finishes_once_it_is_lifted(site, busy):
    budget = site.rig.custom(
        "PodDisruptionBudget", "web", {"minAvailable": 1, "selector": busy["spec"]["selector"]}
    )
    site.api.wait_for(lambda: site.api.get(budget)["status"].get("currentHealthy") == 1)
    plan = site.plan(["a"])
    fails(site.apply(plan, "--yes", "--wait-timeout", 1), "disruption budget", "was restored")
    assert (site.nodes()["a"], where(site.rig, "web")) == (("all-disabled", False), ["a"])
    site.api.delete(budget)
    ok(site.apply(plan, "--yes"))
    assert (site.nodes()["a"], where(site.rig, "web")) == ((LAYOUT, False), ["b"])


@pytest.mark.parametrize(
    ("options", "other_node", "phrase"),
    [
        ({}, {"gpus": 0}, "nowhere to run"),
        ({}, {"cpu": "2"}, "nowhere to run"),
        ({}, {"taints": [{"key": "team", "effect": "NoSchedule"}]}, "nowhere to run"),
        ({"pod_spec": {"nodeSelector": {"kubernetes.io/hostname": "a"}}}, {}, "nowhere to run"),
        ({}, {"mig": SEVEN, "strategy": "single", "layout": "all-1g.5gb"}, "could land on a MIG slice"),
        ({"pod_spec": {"tolerations": [{"operator": "Exists"}]}}, {}, "would come back"),
        ({"node": "a"}, {}, "would come back"),
        ({"labels": {"notebook-name": "web"}}, {}, "a notebook"),
        ({"labels": {"training.kubeflow.org/replica-type": "worker"}}, {}, "a training job"),
        ({"annotations": {"gpu-rightsizer/ignore": "true"}}, {}, "gpu-rightsizer/ignore"),
    ],
)
def test_a_node_is_skipped_rather_than_harm_a_pod(site, options, other_node, phrase):
    site.rig.node("a", gpus=1)
    site.rig.service(gpu=WHOLE, **options)
    site.rig.node("b", **{"gpus": 1} | other_node)
    site.start()
    fails(site.apply(site.plan(["a"]), "--yes"), phrase)
    assert not site.rig.writes


@pytest.mark.parametrize(
    ("maker", "phrase"), [(manifests.job, "a training job"), (manifests.pod, "no known controller")]
)
def test_the_nodes_after_a_skipped_one_are_still_done(site, maker, phrase):
    site.rig.node("a", gpus=1)
    site.api.create(maker(site.rig.namespace, "train", limits=WHOLE))
    site.rig.kubelet.wait_until_ready(1)
    for name in "bcd":
        site.rig.node(name, gpus=1)
    site.start()
    result = fails(site.apply(site.plan(["a", "b", "c"]), "--yes", "--max-nodes", 1), phrase)
    assert "--max-nodes is 1" in result.stdout
    assert site.manager.made == [("b", LAYOUT)]


def test_a_pod_whose_volume_is_on_the_node_stays(site):
    rig, name = site.rig, site.rig.namespace
    here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["a"]}]}
    size = {"accessModes": ["ReadWriteOnce"]}
    volume = size | {"capacity": {"storage": "1Gi"}, "local": {"path": "/data"}}
    volume["nodeAffinity"] = {"required": {"nodeSelectorTerms": [here]}}
    site.api.create(manifests.custom("PersistentVolume", None, name, volume, api_version="v1"))
    claim = size | {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
    rig.custom("PersistentVolumeClaim", "data", claim, annotations={"pv.kubernetes.io/bind-completed": "yes"})
    rig.node("a", gpus=1)
    rig.node("b", gpus=1)
    rig.service(
        gpu=WHOLE, pod_spec={"volumes": [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]}
    )
    site.start()
    fails(site.apply(site.plan(["a"]), "--yes"), "nowhere to run")


def test_a_move_that_fails_is_rolled_back_before_the_next_node(site, chain):
    plan, mover = chain
    site.rig.kubelet.fate = lambda pod: (
        kubelet.OOM_KILLED if pod["spec"]["nodeName"] == "a" else kubelet.READY
    )
    fails(site.apply(plan, "--yes"), "Rolled back", "OOM-killed")
    assert site.rig.is_as(mover)
    assert site.nodes()["b"] == ("all-disabled", False)


def test_a_403_is_met_before_anything_is_written(site, busy):
    reading = rule(
        "get list", "nodes pods configmaps resourcequotas clusterpolicies.nvidia.com *.apps *.kueue.x-k8s.io"
    )
    writing = rule("create patch", "nodes configmaps clusterpolicies.nvidia.com")
    account = site.api.service_account(site.rig.namespace, cluster_rules=[reading, writing])
    plan = site.plan(["a"])
    fails(site.apply(plan, "--yes", account=account), "403", "pods/eviction")
    fails(site.apply(plan, "--yes", account=site.api.service_account(site.rig.namespace)), "403")
    assert not site.rig.writes
    ok(site.apply(plan, "--yes"))


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"source": "demo"}, "demo"),
        ({"generated_at": datetime(2020, 1, 1, tzinfo=UTC)}, "stale"),
        ({"findings": [Finding(code="no-nodes", message="")]}, "example nodes"),
        ({"cluster": "https://other.invalid"}, "--allow-other-address"),
        ({"mig_parted_config": "mig-configs: ["}, "not valid YAML"),
        ({"mig_parted_config": "version: v1\nmig-configs: {}"}, "no layout"),
    ],
)
def test_plans_that_are_refused(site, fields, phrase):
    site.rig.node("a", gpus=1)
    site.start()
    fails(site.apply(site.plan(["a"], **fields), "--yes"), phrase)
    assert not site.rig.writes


def test_nodes_that_are_not_as_planned_are_left(site):
    site.rig.node("a", gpus=1, mig={"3g.20gb": 2}, layout="all-3g.20gb")
    site.api.patch(site.rig.node("b", gpus=1), {"metadata": {"labels": {STATE: "pending"}}})
    site.start()
    fails(
        site.apply(site.plan(["a", "b", "gone"]), "--yes"), "changed since the plan", "at work", "no longer"
    )
    assert not site.rig.writes


def test_generated_layouts_in_use_are_kept_and_an_unset_name_is_unset_again(site):
    balanced = [{"devices": "all", "mig-enabled": True, "mig-devices": {"3g.20gb": 2}}]
    site.api.delete("ConfigMap", mig_manager.STOCK, mig_manager.NAMESPACE)
    site.api.create(mig_manager.config_map("other-mig-config", {"all-balanced": balanced}))
    site.api.patch(POLICY, {"spec": {"migManager": {"config": None}}})
    site.rig.node("a", gpus=1)
    site.rig.node("other", gpus=1, mig={"3g.20gb": 2}, layout="all-balanced")
    site.start()
    ok(site.apply(site.plan(["a"]), "--yes"))
    assert known_layouts(site.api).keys() == {"all-balanced", "all-disabled", LAYOUT}
    assert known_layouts(site.api)["all-balanced"] == balanced
    ok(site.undo("--yes"))
    assert site.state() == site.before


def test_a_node_is_not_labelled_before_its_manager_has_the_new_file(site):
    site.rig.node("a", gpus=1)
    old = site.api.create(
        manifests.pod(mig_manager.NAMESPACE, "m", node="a", labels={"app": "nvidia-mig-manager"})
    )
    site.start()
    try:
        fails(site.apply(site.plan(["a"]), "--yes", "--wait-timeout", 1), "did not restart")
    finally:
        site.api.delete(old, gracePeriodSeconds=0)
    assert site.nodes() == {"a": ("all-disabled", False)}


def test_undo_leaves_a_layout_that_someone_has_set_since(site):
    node = site.rig.node("a", gpus=1)
    site.start()
    ok(site.apply(site.plan(["a"]), "--yes"))
    site.api.patch(node, {"spec": {"unschedulable": True}, "metadata": {"labels": {CONFIG: "all-3g.20gb"}}})
    site.api.wait_for(lambda: len(site.manager.made) == 2)
    fails(site.undo("--yes"), "Someone has since set")
    ok(site.undo("--yes", "--on-conflict", "keep"))
    assert site.nodes() == {"a": ("all-3g.20gb", True)}
    assert site.api.get(POLICY)["spec"]["migManager"]["config"]["name"] == mig_manager.STOCK


def test_without_waiting_a_node_is_still_not_drained_under_a_move(site, chain):
    ok(site.apply(chain[0], "--yes", "--no-wait"))
    assert site.nodes() == {"a": (LAYOUT, False), "b": (LAYOUT, False)}
    assert not site.evictions()


def test_a_node_is_not_drained_under_a_stuck_rollout(site, busy):
    site.rig.kubelet.fate = lambda pod: kubelet.READY if pod["spec"]["nodeName"] == "a" else kubelet.UNREADY
    site.api.patch(
        busy, [{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "new"}]
    )
    fails(site.apply(site.plan(["a"]), "--yes", "--wait-timeout", 1), "has not finished")
    assert not site.rig.writes


def test_a_workload_that_the_plan_would_strand_is_named(site):
    site.rig.node("a", gpus=1)
    nightly = site.api.create(manifests.cronjob(site.rig.namespace, "nightly", limits=WHOLE))
    site.start()
    plan = site.plan(["a"], [nightly])
    assert "nightly asks for 1 GPU, which no node offers" in ok(site.apply(plan)).stderr
    assert "no node offers" not in ok(site.apply(plan, "nightly", "--yes")).stderr
    assert site.rig.resources(nightly) == {"limits": {SLICE.resource: "1"}}


def test_under_single_a_pod_that_moves_back_does_not_take_a_slice_for_a_card(site):
    rig = site.rig
    rig.node("b", gpus=1, strategy="single", cpu="5")  # the scheduler prefers the roomier node
    mover = rig.service("mover", gpu=WHOLE, annotations=OPT_IN)
    rig.node("a", gpus=1, strategy="single")
    site.start()
    ok(site.apply(site.plan(["a"], [mover], single=True), "--yes"))
    assert where(rig, "mover") == ["a"]
    ok(rig.with_kills(lambda: site.undo("--yes")))
    assert (where(rig, "mover"), site.evictions()) == (["b"], [])
    assert site.state() == site.before
    assert rig.is_as(mover)


def test_the_cards_that_are_really_freed_and_the_moves_that_are_left(site):
    rig = site.rig
    rig.node("b", gpus=2)
    helm = rig.service("helm", gpu=WHOLE, annotations=OPT_IN, labels={"app.kubernetes.io/managed-by": "Helm"})
    quiet = rig.service("quiet", gpu=WHOLE)
    rig.node("a", gpus=1)
    site.start()
    plan = Plan.model_validate_json(site.plan(["a"], [helm, quiet]).read_text())
    kept = NodePlan(name="b", gpus=(Card(index=0), Card(index=1)))
    plan = rig.save(plan.model_copy(update={"nodes": (*plan.nodes, kept)}))
    for flags in ((), ("--yes",)):
        text = ok(site.apply(plan, *flags)).stdout
        assert ": 0 of the plan's 1. 2 " in text
        assert "Still to move: 2 of 2" in text
        assert "/helm: Helm manages it" in text
        assert "/quiet: Name it or opt it in" in text
    both = ("helm", "quiet", "--allow-gitops")
    assert ": 1 of the plan's 1. 1 would be in use" in ok(site.apply(plan, *both)).stdout
    text = ok(site.apply(plan, *both, "--yes")).stdout
    assert "Cards freed: 1 of the plan's 1. 1 are in use" in text
    assert "Still to move" not in text


def test_a_plan_for_the_other_model_is_pointed_out(site, busy):
    plan = site.plan(["a"], model="cost")
    assert "made for the cost model" in ok(site.apply(plan, "--model", "performance")).stderr
    for flags in ((), ("--model", "cost")):
        assert "model" not in ok(site.apply(plan, *flags)).stderr


def test_a_trimmed_plan_finds_its_nodes_and_layouts(site, busy):
    nodes = [
        {"name": name, "gpus": [{"index": 0, "profiles": cut}]} for name, cut in (("a", SEVEN), ("b", {}))
    ]
    plan = site.rig.folder / "trimmed.json"
    plan.write_text(
        json.dumps(
            {
                "schema_version": 1,
                "gpus_before": 1,
                "gpus_after": 1,
                "nodes": nodes,
                "mig_parted_config": CONFIG_FILE,
            }
        )
    )
    assert "1 would be repartitioned" in ok(site.apply(plan)).stdout
    fails(site.apply(plan, "--yes"), "`generated_at`", "--allow-trimmed")
    ok(site.apply(plan, "--yes", "--allow-trimmed"))
    assert site.manager.made == [("a", LAYOUT)]
    ok(site.rig.run("undo", "--plan", plan, "--yes"))
    assert site.state() == site.before


def test_no_pod_is_evicted_whose_successor_a_limit_range_forbids(site, busy):
    site.rig.custom("LimitRange", "rule", {"limits": [{"type": "Container", "max": {"memory": "4Gi"}}]})
    fails(site.apply(site.plan(["a"]), "--yes"), "LimitRange rule")
    assert not site.rig.writes
