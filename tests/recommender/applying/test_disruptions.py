"""Every way of disrupting a pod passes the same guards, and a plan promises only what passes them."""

import pytest

from collectors.cluster import read_view
from collectors.kube.groups import Groups
from models.devices.catalog import load_catalog
from models.kube.admission import Constraints
from models.kube.nodes import read_node
from models.planning.planner import make_plan
from models.report import Report
from recommender.cli import acting
from tests.recommender.applying.rig import KINDS, SLICE, STOPS_FIRST, WHOLE, fails, ok, on_servers, shrunk
from tests.scenarios import manifests
from tests.servers import kubelet
from tests.servers.control_plane import rule

RESTARTS = {"resizePolicy": [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]}
DUE = {"gpu-rightsizer/stop-idle-after": "8h"}


def disrupt(site, web, way):
    """Tries to disrupt the pods of `web`, which run on node `a`, and returns the code or the phase."""
    rig = site.rig
    if way == "evict":
        return site.apply(site.plan(["a"]), "--yes").states["a"]
    if way == "stop":
        rig.reclaim(rig.report(rig.idle(web)), "--yes", "--grace", 0)
        rig.clock.skip(2)
        return rig.reclaim(rig.report(rig.idle(web)), "--yes").states["web"]
    if way == "undo":
        return rig.undo("web", "--yes").states["web"]
    return rig.apply(rig.report(web), "web", "--yes", *(["--in-place"] if way == "in place" else [])).states[
        "web"
    ]


WAYS = ["roll", "in place", "evict", "stop", "undo"]


@pytest.fixture
def web(site, way):
    """One replica on `a`, which stops before its successor starts, with a spare card on `b`."""
    site.rig.node("a", gpus=1)
    web = site.rig.service(gpu=WHOLE, spec=STOPS_FIRST, annotations=DUE, **RESTARTS)
    if way == "undo":
        ok(site.rig.apply(site.rig.report(web), "web", "--yes"))
    site.rig.node("b", gpus=1)
    site.start()
    return web


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("annotations", "state"),
    [
        ({"karpenter.sh/do-not-disrupt": "true"}, "do-not-disrupt"),
        ({"karpenter.sh/do-not-disrupt": "30m"}, "do-not-disrupt"),
        ({"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}, "do-not-disrupt"),
        ({"descheduler.alpha.kubernetes.io/prefer-no-eviction": ""}, "do-not-disrupt"),
        ({"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}, "done"),
    ],
)
def test_an_owners_mark_on_a_pod_holds_for_every_way(site, web, way, annotations, state):
    (pod,) = site.rig.pods()
    site.api.patch(pod, {"metadata": {"annotations": annotations}})
    assert disrupt(site, web, way) == state
    assert (pod["spec"] in [each["spec"] for each in site.rig.pods()]) == (state != "done")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("budget", "state"), [({"minAvailable": 1}, "disruption-budget"), ({"maxUnavailable": 1}, "done")]
)
def test_a_disruption_budget_holds_for_every_way(site, web, way, budget, state):
    site.rig.budget(**budget)
    assert disrupt(site, web, way) == state


@pytest.mark.parametrize(
    ("spec", "budget", "state"),
    [
        ({}, {"minAvailable": 3}, "done"),  # a surge keeps all three up
        ({}, {"maxUnavailable": 0}, "disruption-budget"),
        (STOPS_FIRST, {"maxUnavailable": 2}, "disruption-budget"),
        (STOPS_FIRST, {"maxUnavailable": 3}, "done"),
    ],
)
def test_a_rollout_is_held_to_the_pods_that_it_takes_down_at_once(rig, spec, budget, state):
    rig.node()
    web = rig.service(replicas=3, spec=spec)
    rig.budget(**budget)
    assert rig.apply(rig.report(web), "web", "--yes").states == {"web": state}


@pytest.mark.parametrize(("spec", "state"), [({}, "done"), (STOPS_FIRST, "unchecked")])
def test_budgets_that_cannot_be_listed_rule_out_what_takes_a_pod_down(rig, spec, state):
    rig.node()
    reading = rule("list", "pods limitranges resourcequotas")
    tenant = rig.api.service_account(rig.namespace, [rule("get patch", "deployments.apps"), reading])
    assert rig.apply(rig.report(rig.service(spec=spec)), "web", "--yes", account=tenant).states == {
        "web": state
    }


@pytest.mark.parametrize(
    ("holds", "modes", "nodes", "spec", "state"),
    [
        ({"ports": [{"containerPort": 80, "hostPort": 80}]}, None, 1, {}, "held-by-old-pod"),
        ({"ports": [{"containerPort": 80, "hostPort": 80}]}, None, 2, {}, "proposed"),
        ({"ports": [{"containerPort": 80, "hostPort": 80}]}, None, 1, STOPS_FIRST, "proposed"),
        ({}, "ReadWriteOncePod", 2, {}, "held-by-old-pod"),
        ({}, "ReadWriteOncePod", 1, STOPS_FIRST, "proposed"),
        ({}, "ReadWriteOnce", 1, {}, "proposed"),
        ({"gpu": WHOLE}, "ReadWriteOnce", 2, {}, "held-by-old-pod"),
        ({"gpu": WHOLE}, "ReadWriteMany", 2, {}, "proposed"),
    ],
)
def test_what_the_old_pod_holds_and_its_successor_needs(rig, holds, modes, nodes, spec, state):
    for index in range(nodes):
        rig.node(f"gpu-{index}", gpus=1)
    if modes:
        rig.custom("PersistentVolumeClaim", "data", {"accessModes": [modes]})
        holds = holds | {
            "pod_spec": {"volumes": [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]}
        }
    assert rig.apply(rig.report(rig.service(spec=spec, **holds)), "web").states == {"web": state}


def test_a_pod_is_not_stopped_for_a_slice_from_which_its_volume_cannot_be_reached(rig):
    rig.node("a", gpus=1)
    web = rig.service(gpu=WHOLE, spec=STOPS_FIRST, pod_spec=rig.local_volume("a"))
    rig.node("b", mig={"1g.5gb": 7})
    fails(rig.apply(rig.report(rig.entry(web, gpu=SLICE)), "web", "--yes"), "no-room")


def check_restarts_one_at_a_time(rig):
    rig.node()
    web, down, looks = rig.service(replicas=3, **RESTARTS), [], {}
    rig.budget(maxUnavailable=1)

    def restarts(pod):
        """A resized container is down for the kubelet's next three looks."""
        key = pod["metadata"]["uid"]
        looks[key] = looks.get(key, 0) + shrunk(pod)
        down.append(sum(0 < count <= 3 for count in looks.values()))
        return kubelet.UNREADY if 0 < looks[key] <= 3 else kubelet.READY

    rig.kubelet.fate = restarts
    assert ok(rig.apply(rig.report(web), "web", "--yes", "--in-place", "--no-wait")).states["web"] in (
        "verifying",
        "done",
    )
    assert max(down) == 1 and [shrunk(pod) for pod in rig.pods()] == [True] * 3


def test_in_place_containers_that_restart_do_so_one_at_a_time(rig):
    check_restarts_one_at_a_time(rig)


@on_servers
def test_in_place_restarts_keep_to_a_real_disruption_budget(rig):
    check_restarts_one_at_a_time(rig)


@pytest.mark.parametrize(
    ("options", "other", "code"),
    [
        ({}, None, None),
        ({"maker": manifests.job, "labels": {"kueue.x-k8s.io/queue-name": "main"}}, None, "queued"),
        ({"labels": {"argocd.argoproj.io/instance": "a"}}, None, "gitops"),
        ({"annotations": {"karpenter.sh/do-not-disrupt": "true"}}, None, "do-not-disrupt"),
        (
            {},
            ("HorizontalPodAutoscaler", {"scaleTargetRef": {"kind": "Deployment", "name": "web"}}),
            "autoscaled",
        ),
        (
            {},
            ("PodDisruptionBudget", {"selector": {"matchLabels": {}}, "minAvailable": 1}),
            "disruption-budget",
        ),
        ({"maker": manifests.pod}, None, "cannot-stop"),
    ],
)
def test_a_plan_counts_exactly_the_stops_that_reclaim_makes(rig, options, other, code):
    node, options = rig.node(), options | {"annotations": DUE | options.get("annotations", {})}
    web = rig.api.create(
        options.pop("maker", manifests.deployment)(rig.namespace, "web", limits=WHOLE, **options)
    )
    (pod,) = rig.kubelet.wait_until_ready(1)
    if other:
        rig.custom(other[0], "web", other[1])
        rig.api.play()
    view = read_view(Groups(acting.require_kube(None)), rig.namespace, KINDS, Constraints())
    protected_from, _ = view.protections((web["kind"], "web"), [("Pod", pod["metadata"]["name"])])
    report = rig.report(
        rig.idle(web).model_copy(update={"protected_from": protected_from}), nodes=[read_node(node)]
    )

    plan = make_plan(
        Report.model_validate_json(report.read_text()), "performance", load_catalog(), accept=["stop-idle"]
    )
    assert ok(rig.reclaim(report, "--yes")).outcomes["web"]["code"] == code
    assert [idle.name for idle in plan.idle] == ([] if code else ["web"])
    assert [f"({code})" in each.message for each in plan.findings if each.code == "idle-kept"] == (
        [True] if code else []
    )


@pytest.mark.parametrize(
    ("fate", "state"), [(kubelet.UNREADY, "do-not-disrupt"), (kubelet.OOM_KILLED, "done")]
)
def test_a_mark_does_not_keep_undo_from_rescuing_pods_that_have_all_crashed(rig, fate, state):
    rig.node()
    web = rig.service()
    ok(rig.apply(rig.report(web), "web", "--yes"))
    rig.api.patch(web, {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}})
    rig.doom(fate)
    rig.api.play()
    assert rig.undo("web", "--yes").states == {"web": state}
