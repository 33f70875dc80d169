"""A pod is more than one container's `resources`."""

import pytest

from models.devices.requests import read_size, resource_changes
from models.kube.nodes import Node, bound_pod_of
from models.kube.owners import WorkloadKey
from models.kube.pod_resources import pod_budget
from models.quantities import GIB
from models.report import Recommendation, TermSizes
from models.sizes import Gpu, Share, Size
from models.sizing.whole_pod import reconcile_pods
from models.usage.workloads import Workload
from tests.scenarios import manifests

CARD = Gpu(resource="nvidia.com/gpu", count=1)
SMALL, LARGE = (
    Gpu(resource=f"nvidia.com/mig-{name}", count=1, profile=name) for name in ("1g.5gb", "2g.10gb")
)
SINGLE = Gpu(resource="nvidia.com/gpu", count=1, profile="1g.5gb")


def reconciled(*containers, budget=None):
    """Each container is its name, its advised GPU and whether it is an init container."""
    workloads, entries = [], []
    for name, gpu, init in containers:
        key = WorkloadKey("ml0", "Deployment", "web", None, name)
        current = Size(gpu=gpu and CARD)
        advised = Size(cpu_request_cores=0.75, memory_request_bytes=2 * GIB, gpu=gpu)
        sizes = {"cost": advised, "performance": advised}
        workloads.append(Workload(key, current, pod_budget=pod_budget({"spec": {"resources": budget}})))
        terms = {"short": TermSizes(**sizes)}
        entries.append(
            Recommendation(
                **key._asdict(), confidence="high", current=current, init=init, terms=terms, **sizes
            )
        )
    return reconcile_pods(workloads, entries)


@pytest.mark.parametrize(
    ("first", "init", "second", "kept"),
    [
        (CARD, True, SMALL, True),
        (CARD, False, SMALL, True),
        (CARD, False, SINGLE, True),
        (LARGE, True, SMALL, True),
        (SMALL, True, SMALL, False),
        (LARGE, False, SMALL, False),
        (None, True, SMALL, False),
    ],
)
def test_the_gpus_of_one_pod_change_together_or_not_at_all(first, init, second, kept):
    _, main = reconciled(("prepare", first, init), ("app", second, False))
    assert main.has("several-gpu-containers") == kept
    assert main.cost.gpu == main.performance.gpu == main.terms["short"].cost.gpu == (CARD if kept else second)
    assert main.cost.cpu_request_cores == 0.75


def test_a_pods_own_budget_is_named_with_what_its_containers_need():
    main, _ = reconciled(("app", SMALL, False), ("proxy", None, False), budget={"limits": {"memory": "64Gi"}})
    assert main.cost == Size(cpu_request_cores=0.75, gpu=SMALL)
    (finding,) = main.findings
    assert "memory to 64Gi" in finding.message and "need 4Gi" in finding.message


@pytest.mark.parametrize(
    ("spec", "cores", "gib"),
    [
        ({"resources": {"requests": {"cpu": "16", "memory": "64Gi"}}}, 16, 64),
        ({"resources": {"limits": {"cpu": "16", "memory": "64Gi"}}}, 1, 64),
        (
            {
                "initContainers": [
                    manifests.container("side", requests={"cpu": 1}, restartPolicy="Always"),
                    manifests.container("init", requests={"cpu": 4}),
                ],
                "overhead": {"cpu": "250m"},
            },
            5.25,
            0,
        ),
    ],
)
def test_a_node_counts_what_the_scheduler_reserves(spec, cores, gib):
    held = bound_pod_of(manifests.pod("ml0", "web", requests={"cpu": "1"}, pod_spec=spec))
    assert (held.cpu_cores, held.memory_bytes) == (cores, gib * GIB)


@pytest.mark.parametrize(
    ("limits", "share"),
    [
        ({"gpu": 1, "gpucores": 100}, None),
        ({"gpu": 1, "gpucores": 100, "gpumem-percentage": 100}, None),
        ({"gpu": 1, "gpucores": 100, "gpumem": 4096}, Share(by="hami", memory_mib=4096, compute_percent=100)),
        ({"gpumem": 4096}, Share(by="hami", memory_mib=4096)),
    ],
)
def test_hami_is_a_fraction_only_where_it_asks_for_a_part(limits, share):
    resources = {"limits": {f"nvidia.com/{name}": amount for name, amount in limits.items()}}
    assert read_size(resources).gpu == CARD.model_copy(update={"share": share})
    left = resources["limits"] | resource_changes(resources, Size(gpu=SMALL))["limits"]
    assert [name for name, amount in left.items() if amount] == [SMALL.resource]


@pytest.mark.parametrize(("replicas", "fraction"), [("4", 0.25), ("1", None), ("0", None), ("many", None)])
def test_a_slice_with_replicas_is_shared_and_is_not_offered_as_exclusive(replicas, fraction):
    node = Node(name="a", labels={f"{SMALL.resource}.replicas": replicas}, gpus={SMALL.resource: 28})
    share = node.resolve(SMALL).share
    assert (share and share.fraction) == fraction
    assert node.offers(SMALL) == (0 if fraction else 28)
