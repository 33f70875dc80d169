"""The synthetic cluster's nodes, labelled as GPU Feature Discovery would, and its quotas."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from models.devices import nvidia
from models.devices.nvidia import SHARED_SUFFIX, WHOLE_GPU, mig_resource
from models.kube.admission import Constraints
from models.kube.gpu_quotas import GpuQuotas
from models.kube.nodes import BoundPod, Node
from models.quantities import GIB
from models.usage.workloads import Device
from models.values import Json

KUEUE_VERSION = "v1beta2"
QUEUE = "user-queue"


@dataclass(frozen=True)
class Machine:
    model_name: str = ""
    cards: int = 0
    memory_mib: int = 0
    mig_capable: bool = True
    slices: Mapping[str, int] = field(default_factory=dict)  # on each card
    replicas: int = 1  # above 1, each card is time-sliced


_A100 = "NVIDIA A100-SXM4-40GB"
MACHINES: Mapping[str, Machine] = {
    **{f"a100-{number}": Machine(_A100, 4, 40960) for number in range(5)},
    "a100-mig": Machine(_A100, 2, 40960, slices={"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1}),
    **{f"h100-{number}": Machine("NVIDIA H100 80GB HBM3", 4, 81559) for number in range(2)},
    "l4-0": Machine("NVIDIA L4", 2, 23034, mig_capable=False),
    "t4-shared": Machine("Tesla T4", 1, 15360, mig_capable=False, replicas=4),
    "prototype-0": Machine("Example X1", 1, 49152, mig_capable=False),  # in no catalogue
    "cpu-0": Machine(),
}


def device(node: str, index: int, profile: str | None, instance: int) -> Device:
    return Device(
        uuid=f"GPU-synthetic-{node}-{index}",
        instance=str(instance) if profile else "",
        model_name=MACHINES[node].model_name,
        profile=profile,
        node=node,
        index=str(index),
    )


def node(name: str, occupants: Iterable[BoundPod]) -> Node:
    machine = MACHINES[name]
    gpus = {mig_resource(profile): count * machine.cards for profile, count in machine.slices.items()}
    if machine.replicas > 1:
        gpus = {WHOLE_GPU + SHARED_SUFFIX: machine.cards * machine.replicas}
    return Node(
        name=name,
        labels={"kubernetes.io/hostname": name, **_gpu_labels(machine)},
        cpu_cores=126,
        memory_bytes=960 * GIB,
        gpus=gpus or ({WHOLE_GPU: machine.cards} if machine.cards else {}),
        occupants=tuple(occupants),
    )


def _gpu_labels(machine: Machine) -> dict[str, str]:
    if not machine.cards:
        return {}
    labels = {
        f"{WHOLE_GPU}.present": "true",
        nvidia.PRODUCT_LABEL: machine.model_name.replace(" ", "-"),
        nvidia.COUNT_LABEL: str(machine.cards),
        nvidia.MEMORY_LABEL: str(machine.memory_mib),
        nvidia.REPLICAS_LABELS[0]: str(machine.replicas),
        nvidia.MIG_CAPABLE_LABEL: str(machine.mig_capable).lower(),
        nvidia.STRATEGY_LABEL: "mixed",
    }
    if machine.mig_capable:
        labels[nvidia.CONFIG_LABEL] = "all-balanced" if machine.slices else "all-disabled"
        labels[nvidia.STATE_LABEL] = "success"
    for profile, count in machine.slices.items():
        labels[f"{mig_resource(profile)}.count"] = str(count * machine.cards)
    return labels


def constraints(namespace: str, queued: bool) -> Constraints:
    hard = {f"requests.{WHOLE_GPU}": "16"}
    metadata = {"name": "gpus", "namespace": namespace}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard}}
    local_queue = {"metadata": {"name": QUEUE, "namespace": namespace}, "spec": {"clusterQueue": "shared"}}
    return Constraints(
        resource_quotas=(quota,),
        limit_ranges=(),
        local_queues=(_kueue("LocalQueue", local_queue),) if queued else (),
        cluster_queues=(_cluster_queue(),),
        resource_flavors=(_kueue("ResourceFlavor", {"metadata": {"name": "default"}, "spec": {}}),),
    )


def gpu_quotas(namespaces: Iterable[str], queued: Container[str]) -> GpuQuotas:
    """Returns the same objects as `constraints` gives, across these namespaces."""
    own, shared = [constraints(name, name in queued) for name in namespaces], constraints("", queued=False)
    return GpuQuotas(
        resource_quotas=tuple(quota for rules in own for quota in rules.resource_quotas or ()),
        local_queues=tuple(queue for rules in own for queue in rules.local_queues or ()),
        cluster_queues=shared.cluster_queues,
        resource_flavors=shared.resource_flavors,
    )


def _cluster_queue() -> Json:
    quotas = {"cpu": "200", "memory": "1Ti", WHOLE_GPU: "4"}
    resources = [{"name": name, "nominalQuota": amount} for name, amount in quotas.items()]
    group = {"coveredResources": list(quotas), "flavors": [{"name": "default", "resources": resources}]}
    return _kueue("ClusterQueue", {"metadata": {"name": "shared"}, "spec": {"resourceGroups": [group]}})


def _kueue(kind: str, body: Json) -> Json:
    return {"apiVersion": f"kueue.x-k8s.io/{KUEUE_VERSION}", "kind": kind, **body}
