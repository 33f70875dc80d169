"""Who waits for a GPU, as a namespace's objects show it."""

import pytest

from collectors.attribution.assembly import assemble
from collectors.attribution.cluster_view import ClusterView
from collectors.kube.inventory import Inventory
from models.capacity.over_time import Steps, over_time
from models.capacity.reasons import WaitExplainer
from models.devices.catalog import load_catalog
from models.kube.admission import Constraints
from models.kube.kinds import load_kinds
from models.sizing.policy import Options
from models.usage.buckets import DAY_SECONDS, Window
from models.usage.history import History, Track
from recommender.pipeline import size_snapshot
from tests.models.sizing.builders import DAY, END, usage
from tests.scenarios import manifests, queues

WHOLE, WINDOW = "nvidia.com/gpu", Window(END - 2 * DAY_SECONDS, END)
A_DAY_AGO = "2027-01-14T08:00:00Z"
KUEUE = {
    "local_queues": (queues.local_queue("ml0", "batch"),),
    "cluster_queues": (queues.holder("ClusterQueue", "batch", {"a100": {WHOLE: 2}}),),
    "resource_flavors": (queues.flavor("a100", {"pool": "a100"}),),
}


def live(manifest):
    manifest["metadata"] |= {"uid": manifest["metadata"]["name"], "creationTimestamp": A_DAY_AGO}
    return manifest


def workload(cards=1, owner=None, status=None, **spec):
    pods = {"name": "main", "count": cards, "template": manifests.template(limits={WHOLE: 1})}
    spec |= {"queueName": "batch", "podSets": [pods]}
    return live(manifests.custom("Workload", "ml0", "queued", spec, owner=owner, status=status))


def snapshot_of(*objects, workloads=(), quota=None, tracks=()):
    spec, status = ({key: {f"requests.{WHOLE}": str(quota)}} for key in ("hard", "used"))
    quotas = () if quota is None else (manifests.custom("ResourceQuota", "ml0", "gpus", spec, status=status),)
    inventory = Inventory(
        objects={(each["kind"], each["metadata"]["name"]): each for each in objects},
        constraints=Constraints(resource_quotas=quotas, **KUEUE),
        kueue_workloads=tuple(workloads),
    )
    explain = WaitExplainer(None, load_catalog()).explained
    return assemble(
        "ml0", WINDOW, History(tuple(tracks)), ClusterView(load_kinds(), inventory), explain=explain
    )


@pytest.mark.parametrize(
    "other",
    [
        workload(active=False),
        workload(status={"admission": {"clusterQueue": "batch"}}),
        workload(status={"conditions": [{"type": "Finished", "status": "True"}]}),
    ],
    ids=["deactivated", "admitted", "finished"],
)
def test_these_workloads_do_not_wait_nor_does_a_suspended_job_or_a_pod_without_a_gpu(other):
    job, pod = (
        live(manifests.job("ml0", "j", suspend=True, limits={WHOLE: 1})),
        live(manifests.pod("ml0", "p")),
    )
    assert snapshot_of(job, pod, workloads=[other], quota=0).waiting == ()


@pytest.mark.parametrize(("cards", "beyond"), [(2, False), (4, True)])
def test_a_workload_waits_for_its_flavors_nodes_and_may_be_beyond_its_queue(cards, beyond):
    (wait,) = snapshot_of(workloads=[workload(cards)]).waiting
    assert (wait.kind, wait.count, wait.reason, wait.beyond_quota) == ("Workload", cards, "quota", beyond)
    assert beyond or [each.node_selector for each in wait.placements] == [{"pool": "a100"}]


def test_a_requeued_workload_waits_since_then():
    requeued = {"type": "Requeued", "status": "True", "lastTransitionTime": "2027-01-15T06:00:00Z"}
    (wait,) = snapshot_of(workloads=[workload(status={"conditions": [requeued]})]).waiting
    assert END - wait.since.timestamp() == 7200


def test_a_pod_that_kueue_gates_waits_once_also_in_hours():
    pod = live(manifests.pod("ml0", "gated", limits={WHOLE: 1}))
    pending = Track("", "gated", "", None, usage(DAY, 0, waiting_cards=1))
    snapshot, catalog = snapshot_of(pod, workloads=[workload(owner=pod)], tracks=[pending]), load_catalog()
    assert [(wait.name, wait.held_by) for wait in snapshot.waiting] == [("gated", "Kueue")]
    series = over_time(snapshot, size_snapshot(snapshot, Options(catalog=catalog)), catalog)
    assert Steps(WINDOW).hours(series.waiting) == 24


def test_each_role_that_a_quota_forbids_counts_at_its_own_size():
    roles = {
        role: {"replicas": count, "template": manifests.template("pytorch", limits={WHOLE: count})}
        for role, count in (("Master", 1), ("Worker", 2))
    }
    job = live(manifests.custom("PyTorchJob", "ml0", "ddp", {"pytorchReplicaSpecs": roles}))
    assert [(wait.count, wait.reason) for wait in snapshot_of(job, quota=4).waiting] == [(5, "quota")]


def test_pods_that_find_no_node_and_pods_that_a_quota_forbids_are_told_apart():
    job = live(manifests.job("ml0", "wide", spec={"parallelism": 50}, limits={WHOLE: 1}))
    pod = live(manifests.pod("ml0", "wide-x2k4q", owner=job, limits={WHOLE: 1}))
    waits = snapshot_of(job, pod, quota=2).waiting
    assert [(wait.held_by, wait.count) for wait in waits] == [("ResourceQuota", 49), ("scheduler", 1)]
