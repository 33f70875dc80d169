"""`apply --plan` and `undo --plan`: layouts, drains and moves."""

import json
from datetime import UTC, datetime

import pytest

from collectors.kube.client import ApiError
from models.findings import Finding
from models.kube.nodes import read_node
from models.plan import Card, NodePlan, Plan
from tests.recommender.applying.rig import (
    CONFIG_FILE,
    LAYOUT,
    OPT_IN,
    SEVEN,
    SLICE,
    WHOLE,
    fails,
    ok,
    on_servers,
)
from tests.scenarios import manifests
from tests.servers import kubelet, mig_manager
from tests.servers.control_plane import rule
from tests.servers.mig_manager import CONFIG, POLICY, STATE, known_layouts

ALL_GPUS = {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}


@pytest.fixture
def chain(site):
    return site.chain()


@pytest.fixture
def busy(site):
    return site.busy()


def test_a_dry_run_shows_each_step_and_writes_nothing(site, busy):
    text = ok(site.apply(site.plan(["a"], [busy]), output="table")).stdout
    for phrase in (
        "+   ConfigMap gpu-operator/",
        f"+   {CONFIG}: planned (7 x 1g.5gb)",
        "must leave it",
        SLICE.resource,
    ):
        assert phrase in text
    assert site.state() == site.before
    assert site.rig.where("web") == ["a"]


@on_servers
def test_moves_empty_the_next_node_and_undo_puts_everything_back(site, chain):
    plan, mover = chain
    assert {ok(site.apply(plan)).states[name] for name in "ab"} == {"proposed"}
    ok(site.apply(plan, "--yes"))
    assert site.manager.made == [("a", LAYOUT), ("b", LAYOUT)]
    assert site.nodes() == {"a": (LAYOUT, False), "b": (LAYOUT, False)}
    assert known_layouts(site.api).keys() == {LAYOUT, *mig_manager.STOCK_LAYOUTS}
    assert (site.rig.where("mover"), site.evictions()) == (["a"], [])
    written = len(site.rig.writes)
    assert set(ok(site.apply(plan, "--yes")).states.values()) == {"nothing-to-do"}
    assert set(ok(site.undo()).states.values()) == {"proposed"}
    assert len(site.rig.writes) == written
    ok(site.undo("--yes"))
    assert site.state() == site.before
    assert site.rig.is_as(mover)
    assert set(ok(site.undo("--yes")).states.values()) == {"nothing-to-do"}


def test_undo_counts_the_gpu_that_an_unfinished_move_is_about_to_free(site, chain):
    rig, (plan, mover), start = site.rig, chain, site.rig.clock.now()
    rig.kubelet.fate = lambda pod: (
        kubelet.READY if (rig.clock.now() - start).seconds > 60 or pod["spec"]["nodeName"] == "b" else None
    )
    rig.kill_after = lambda writes: "/deployments/" in writes[-1][1]
    assert site.apply(plan, "--yes").code == -9
    rig.kill_after = None
    site.api.wait_for(lambda: set(rig.where("mover")) == {"a", "b"}, "both pods")
    ok(site.undo("--yes"))
    assert site.state() == site.before and rig.is_as(mover)


@pytest.mark.parametrize(
    ("fate", "code"),
    [
        (mig_manager.FAILS, "mig-manager-failed"),
        (mig_manager.HANGS, "timed-out"),
        (mig_manager.SILENT, "timed-out"),
    ],
)
def test_a_failed_manager_restores_the_node_which_then_backs_off(site, chain, fate, code):
    plan, mover = chain
    site.manager.fate = lambda _, layout: fate if layout == LAYOUT or fate == mig_manager.SILENT else "works"
    assert fails(site.apply(plan, "--yes"), code).outcomes["a"]["phase"] == "reverted"
    assert site.nodes() == dict.fromkeys("ab", ("all-disabled", False)) and site.rig.is_as(mover)
    site.api.wait_for(lambda: set(site.manager.seen.values()) == {"all-disabled"})
    site.manager.fate = lambda *_: mig_manager.WORKS
    fails(site.apply(plan, "--yes"), "backing-off")
    ok(site.apply(plan, "--yes", "--allow-retry"))
    assert site.nodes() == {"a": (LAYOUT, False), "b": (LAYOUT, False)}


@pytest.mark.parametrize("refusals", [1, 1000])
def test_a_429_on_the_last_write_is_tried_again_or_named_and_mended_by_the_next_run(site, refusals):
    node, left = site.rig.node("a", gpus=1), iter(range(refusals))
    site.start()
    plan = site.plan(["a"])

    def throttle(_, path):
        if path.endswith("/nodes/a") and site.manager.made and next(left, None) is not None:
            raise ApiError(429, "The API server is busy.")

    site.rig.before_write = throttle
    result = site.apply(plan, "--yes")
    if refusals > 1:
        assert "cordoned" in fails(result, "error").outcomes["a"]["fix"] and site.nodes()["a"][1]
        site.rig.before_write = lambda *_: None
        result = site.apply(plan, "--yes")
    assert ok(result).states["a"] == "done"
    assert site.nodes() == {"a": (LAYOUT, False)} and not site.rig.journal(node).work


def test_after_two_nodes_have_failed_no_more_pods_are_evicted(site):
    site.rig.node("c", gpus=1)
    site.rig.service(gpu=WHOLE)
    for name in "abd":
        site.rig.node(name, gpus=1)
    site.start()
    site.manager.fate = lambda _, layout: mig_manager.FAILS if layout == LAYOUT else mig_manager.WORKS
    states = fails(site.apply(site.plan(["a", "b", "c"]), "--yes")).states
    assert [states[name] for name in "abc"] == ["mig-manager-failed", "mig-manager-failed", "backing-off"]
    assert not site.evictions()


def test_a_node_that_has_lost_its_gpus_stays_cordoned(site, chain):
    def breaks(name, _):
        site.api.patch_status(f"/api/v1/nodes/{name}", {"allocatable": {"nvidia.com/gpu": "0"}})
        return mig_manager.FAILS

    site.manager.fate = breaks
    assert "cordoned" in fails(site.apply(chain[0], "--yes"), "mig-manager-failed").outcomes["a"]["fix"]
    assert site.nodes() == {"a": ("all-disabled", True), "b": ("all-disabled", False)}


def test_a_node_that_was_cordoned_stays_so(site):
    site.api.patch(site.rig.node("a", gpus=1), {"spec": {"unschedulable": True}})
    site.start()
    ok(site.apply(site.plan(["a"]), "--yes"))
    assert site.nodes() == {"a": (LAYOUT, True)}
    ok(site.undo("--yes"))
    assert site.state() == site.before


@on_servers
def test_a_disruption_budget_holds_and_a_rerun_drains_the_node_once_it_is_lifted(site, busy):
    budget, plan = site.rig.budget(minAvailable=1), site.plan(["a"])
    fails(site.apply(plan, "--yes"), "disruption-budget")
    assert not site.rig.writes
    site.api.delete(budget)
    ok(site.apply(plan, "--yes"))
    assert (site.nodes()["a"], site.rig.where()) == ((LAYOUT, False), ["b"])


@pytest.mark.parametrize(
    ("options", "other_node", "code"),
    [
        ({}, {"gpus": 0}, "no-room"),
        ({}, {"cpu": "2"}, "no-room"),
        ({}, {"taints": [{"key": "team", "effect": "NoSchedule"}]}, "no-room"),
        ({"pod_spec": {"nodeSelector": {"kubernetes.io/hostname": "a"}}}, {}, "no-room"),
        ({}, {"mig": SEVEN, "strategy": "single", "layout": "all-1g.5gb"}, "no-room"),
        ({"pod_spec": {"tolerations": [{"operator": "Exists"}]}}, {}, "pinned"),
        ({"node": "a"}, {}, "pinned"),
        ({"labels": {"notebook-name": "web"}}, {}, "notebook"),
        ({"labels": {"training.kubeflow.org/replica-type": "worker"}}, {}, "batch-work"),
        ({"annotations": {"gpu-rightsizer/ignore": "true"}}, {}, "ignored"),
    ],
)
def test_a_node_is_skipped_rather_than_harm_a_pod(site, options, other_node, code):
    site.rig.node("a", gpus=1)
    site.rig.service(gpu=WHOLE, **options)
    site.rig.node("b", **{"gpus": 1} | other_node)
    site.start()
    assert ok(site.apply(site.plan(["a"]))).states["a"] == code
    fails(site.apply(site.plan(["a"]), "--yes"), code)
    assert not site.rig.writes


@pytest.mark.parametrize(("maker", "code"), [(manifests.job, "batch-work"), (manifests.pod, "no-controller")])
def test_the_nodes_after_a_skipped_one_are_still_done(site, maker, code):
    site.rig.node("a", gpus=1)
    site.api.create(maker(site.rig.namespace, "train", limits=WHOLE))
    site.rig.kubelet.wait_until_ready(1)
    for name in "bcd":
        site.rig.node(name, gpus=1)
    site.start()
    result = fails(site.apply(site.plan(["a", "b", "c"]), "--yes", "--max-nodes", 1, "--drain-deadline", 0))
    assert [result.states[name] for name in "abc"] == [code, "done", "over-limit"]
    assert site.manager.made == [("b", LAYOUT)]


def test_a_pod_whose_volume_is_on_the_node_stays(site):
    site.rig.node("a", gpus=1)
    site.rig.service(gpu=WHOLE, pod_spec=site.rig.local_volume("a"))
    site.rig.node("b", gpus=1)
    site.start()
    fails(site.apply(site.plan(["a"]), "--yes"), "no-room")
    assert not site.rig.writes


def test_a_node_stays_whose_gpu_is_used_without_a_request(site):
    rig = site.rig
    rig.node("a", gpus=1)
    rig.service(**ALL_GPUS)
    seen_busy = read_node(rig.node("b", gpus=1)).model_copy(update={"unattributed_gpus": ("0",)})
    site.start()
    result = fails(site.apply(site.plan(["a", "b"]), "--report", rig.report(nodes=[seen_busy]), "--yes"))
    assert result.states["a"] == result.states["b"] == "unrequested-gpu" and not rig.writes


def test_a_move_that_fails_is_rolled_back_before_the_next_node(site, chain):
    plan, mover = chain
    site.rig.kubelet.fate = lambda pod: (
        kubelet.OOM_KILLED if pod["spec"]["nodeName"] == "a" else kubelet.READY
    )
    fails(site.apply(plan, "--yes"), "oom-killed")
    assert site.rig.has_spec_of(mover)
    assert site.nodes()["b"] == ("all-disabled", False)


@on_servers
def test_a_403_is_met_before_anything_is_written(site, busy):
    reading = rule(
        "get list", "nodes pods configmaps resourcequotas clusterpolicies.nvidia.com *.apps *.kueue.x-k8s.io"
    )
    writing = rule("create patch", "nodes configmaps clusterpolicies.nvidia.com")
    account = site.api.service_account(site.rig.namespace, cluster_rules=[reading, writing])
    plan = site.plan(["a"])
    assert "pods/eviction" in fails(site.apply(plan, "--yes", account=account), "forbidden").stderr
    assert (
        "403" in fails(site.apply(plan, "--yes", account=site.api.service_account(site.rig.namespace))).stderr
    )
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
    assert phrase in fails(site.apply(site.plan(["a"], **fields), "--yes")).stderr
    assert not site.rig.writes


def test_nodes_that_are_not_as_planned_are_left(site):
    site.rig.node("a", gpus=1, mig={"3g.20gb": 2}, layout="all-3g.20gb")
    site.api.patch(site.rig.node("b", gpus=1), {"metadata": {"labels": {STATE: "pending"}}})
    site.start()
    states = fails(site.apply(site.plan(["a", "b", "c"]), "--yes")).states
    assert [states[name] for name in "abc"] == ["changed-since-report", "cannot-repartition", "gone"]
    assert not site.rig.writes


@on_servers
def test_generated_layouts_in_use_are_kept_and_an_unset_name_is_unset_again(site):
    balanced = [{"devices": "all", "mig-enabled": True, "mig-devices": {"3g.20gb": 2}}]
    site.api.delete("ConfigMap", mig_manager.STOCK, mig_manager.NAMESPACE)
    site.api.create(mig_manager.config_map("other-mig-config", {"all-balanced": balanced}))
    whole = {"all-disabled": mig_manager.STOCK_LAYOUTS["all-disabled"]}
    site.api.create(mig_manager.config_map("a-mig-config", whole))
    site.api.patch(POLICY, {"spec": {"migManager": {"config": None}}})
    site.rig.node("a", gpus=1)
    site.rig.node("other", gpus=1, mig={"3g.20gb": 2}, layout="all-balanced")
    site.start()
    ok(site.apply(site.plan(["a"]), "--yes"))
    assert known_layouts(site.api).keys() == {"all-balanced", "all-disabled", LAYOUT}
    assert known_layouts(site.api)["all-balanced"] == balanced
    ok(site.undo("--yes"))
    site.api.wait_for(lambda: site.state() == site.before, "the node's own ConfigMap to be made again")


def test_a_node_is_not_labelled_before_its_manager_has_the_new_file(site):
    site.rig.node("a", gpus=1)
    site.api.create(manifests.pod(mig_manager.NAMESPACE, "m", node="a", labels={"app": "nvidia-mig-manager"}))
    site.start()
    fails(site.apply(site.plan(["a"]), "--yes"), "timed-out")
    assert not site.manager.made
    assert site.nodes() == {"a": ("all-disabled", False)}


def test_undo_leaves_a_layout_that_someone_has_set_since(site):
    node = site.rig.node("a", gpus=1)
    site.start()
    ok(site.apply(site.plan(["a"]), "--yes"))
    site.api.patch(node, {"spec": {"unschedulable": True}, "metadata": {"labels": {CONFIG: "all-3g.20gb"}}})
    site.api.wait_for(lambda: len(site.manager.made) == 2)
    fails(site.undo("--yes"), "conflict")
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
    fails(site.apply(site.plan(["a"]), "--yes"), "under-way")
    assert not site.rig.writes


def test_a_workload_that_the_plan_would_strand_is_named(site):
    site.rig.node("a", gpus=1)
    nightly = site.api.create(manifests.cronjob(site.rig.namespace, "nightly", limits=WHOLE))
    site.start()
    plan = site.plan(["a"], [nightly])
    assert "nightly asks for 1 x whole GPU, which no node offers" in ok(site.apply(plan)).stderr
    assert "no node offers" not in ok(site.apply(plan, "nightly", "--yes")).stderr
    assert site.rig.resources(nightly) == {"limits": {SLICE.resource: "1"}}


@on_servers
def test_under_single_a_pod_that_moves_back_does_not_take_a_slice_for_a_card(site):
    rig = site.rig
    rig.node("b", gpus=1, strategy="single", cpu="5")  # the scheduler prefers the roomier node
    mover = rig.service("mover", gpu=WHOLE, annotations=OPT_IN)
    rig.node("a", gpus=1, strategy="single")
    site.start()
    ok(site.apply(site.plan(["a"], [mover], single=True), "--yes"))
    assert rig.where("mover") == ["a"]
    ok(rig.with_kills(lambda: site.undo("--yes")))
    assert (rig.where("mover"), site.evictions()) == (["b"], [])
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
        text = ok(site.apply(plan, *flags)).stderr
        assert ": -1 of the plan's 1. 3 " in text
        assert "Still to move: 2 of 2" in text
        assert "/helm: Helm manages it" in text
        assert "/quiet: Name it or opt it in" in text
    both = ("helm", "quiet", "--allow-gitops")
    assert ": 1 of the plan's 1. 1 card would be in use" in ok(site.apply(plan, *both)).stderr
    text = ok(site.apply(plan, *both, "--yes")).stderr
    assert "Cards freed: 1 of the plan's 1. 1 card is in use" in text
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
    assert ok(site.apply(plan)).states["a"] == "proposed"
    assert "--allow-trimmed" in fails(site.apply(plan, "--yes")).stderr
    ok(site.apply(plan, "--yes", "--allow-trimmed"))
    assert site.manager.made == [("a", LAYOUT)]
    ok(site.rig.run("undo", "--plan", plan, "--yes"))
    assert site.state() == site.before


def test_no_pod_is_evicted_whose_successor_a_limit_range_forbids(site, busy):
    site.rig.custom("LimitRange", "rule", {"limits": [{"type": "Container", "max": {"memory": "4Gi"}}]})
    fails(site.apply(site.plan(["a"]), "--yes"), "not-admitted")
    assert not site.rig.writes


def test_undo_says_in_plain_words_which_kinds_it_could_not_list(site):
    site.rig.node("a", gpus=1)
    site.start()
    rules = [rule("get list", "nodes pods configmaps clusterpolicies.nvidia.com")]
    said = ok(site.undo(account=site.api.service_account(site.rig.namespace, cluster_rules=rules))).stderr
    assert "Cannot list Deployment objects (403), so their moves were not undone." in said
