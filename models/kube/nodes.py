"""A node, what its labels say about its GPUs, and which pods it admits."""

from collections.abc import Container
from contextlib import suppress
from typing import Literal

from pydantic import AwareDatetime, Field

from models.devices import nvidia
from models.devices.catalog import Catalog, GpuModel
from models.devices.nvidia import (
    GKE_PARTITION_LABEL,
    PRODUCT_LABEL,
    SHARED_SUFFIX,
    WHOLE_GPU,
    is_gpu_resource,
    mig_resource,
    profile_of,
)
from models.devices.requests import FRACTION_RESOURCE, read_size
from models.devices.resource_slices import DraGpu
from models.devices.schedulers import (
    KAI_ISOLATOR_PREFIX,
    RESERVATION_NAMESPACES,
    CardSharing,
    cards_given,
    hami_on,
)
from models.kube.objects import annotations_of, labels_of
from models.kube.placement import APART_LABEL, HOSTNAME, Placement, is_tolerated, selects
from models.kube.pod_resources import only_gpus, pod_requests
from models.quantities import parse_bytes, parse_cores
from models.sizes import Gpu, Share
from models.values import Json, Value, dig

UNFINISHED_PODS = "status.phase!=Succeeded,status.phase!=Failed"  # a field selector


class BoundPod(Value):
    """A pod that holds a part of a node now. Outside the report's namespaces it has no name."""

    namespace: str | None = None
    pod: str | None = None
    cpu_cores: float = 0
    memory_bytes: int = 0
    gpus: dict[str, int] = Field(default_factory=dict)
    """Counts by resource name."""
    fraction: float = Field(default=0, exclude_if=lambda share: not share)
    gpu_memory_mib: int = Field(default=0, exclude_if=lambda amount: not amount)
    """What it has of a card's memory under HAMi, KAI or Run:ai: as a share, or else as an amount."""
    gpu_compute_percent: int = Field(default=0, exclude_if=lambda amount: not amount)
    cards: tuple[str, ...] = Field(default=(), exclude_if=lambda cards: not cards)
    """The scheduler's names for the cards that it shares."""
    kept_apart: bool = Field(default=False, exclude_if=lambda apart: not apart)
    """Its anti-affinity keeps our fractions of other namespaces off its node."""
    isolates: bool = Field(default=False, exclude_if=lambda isolates: not isolates)
    """It is the pod that lets KAI enforce memory on this node."""
    reserves: bool = Field(default=False, exclude_if=lambda reserves: not reserves)
    """It is KAI's or Run:ai's own pod, which holds a card on behalf of such fractions."""

    @property
    def shares_a_card(self) -> bool:
        return bool(self.fraction or self.gpu_memory_mib)

    def with_share(self, share: Share) -> "BoundPod":
        return self.model_copy(
            update={
                "fraction": 0 if share.memory_mib else share.fraction or 0,
                "gpu_memory_mib": share.memory_mib or 0,
                "gpu_compute_percent": share.compute_percent or 0,
            }
        )


class Repartitioned(Value):
    """The layout that `apply --plan` gave a node, while the node still has it."""

    at: AwareDatetime
    whole_before: int
    """How many of its cards were not partitioned before the first such change."""


class Node(Value):
    name: str
    labels: dict[str, str] = Field(default_factory=dict)
    taints: tuple[Json, ...] = ()
    unschedulable: bool = False
    cpu_cores: float | None = None
    """Allocatable, as are `memory_bytes` and `gpus`."""
    memory_bytes: int | None = None
    gpus: dict[str, int] = Field(default_factory=dict)
    occupants: tuple[BoundPod, ...] | None = None
    """Null where pods could not be listed across the cluster."""
    dra_gpus: tuple[DraGpu, ...] = Field(default=(), exclude_if=lambda cards: not cards)
    """The cards that it publishes in ResourceSlices."""
    unattributed_gpus: tuple[str, ...] = Field(default=(), exclude_if=lambda cards: not cards)
    """The indexes of its cards that were busy in the last hour with no pod named."""
    repartitioned: Repartitioned | None = Field(default=None, exclude_if=lambda change: change is None)
    sharing: CardSharing | None = Field(default=None, exclude_if=lambda sharing: sharing is None)
    """The scheduler that hands out fractions of its cards, if HAMi or KAI was seen to."""

    @property
    def runs_hami(self) -> bool:
        return self.sharing is not None and self.sharing.by == "hami"

    @property
    def card_mib(self) -> int | None:
        """The memory of each card, as its labels or HAMi state it."""
        stated = (self._number(nvidia.MEMORY_LABEL), self.sharing.memory_mib if self.sharing else None)
        return min(filter(None, stated), default=None)

    @property
    def only_dra(self) -> bool:
        """Whether DRA, and no device plugin, hands out its GPUs."""
        return bool(self.dra_gpus) and not any(self.gpus.values())

    @property
    def strategy(self) -> Literal["single", "mixed", "none"] | None:
        """Tells how MIG slices are named on this node; None if it does not say."""
        if GKE_PARTITION_LABEL in self.labels:
            return "single"
        match self.labels.get(nvidia.STRATEGY_LABEL):
            case "single" | "mixed" | "none" as stated:
                return stated
        if any(profile_of(resource) for resource in self.gpus):
            return "mixed"
        return "single" if self.single_profile else None

    @property
    def single_profile(self) -> str | None:
        """The slice that `nvidia.com/gpu` means here, under the `single` strategy or on GKE."""
        return nvidia.single_profile(self.labels)

    @property
    def product(self) -> str:
        labelled = self.labels.get(PRODUCT_LABEL) or self.labels.get(nvidia.GKE_ACCELERATOR_LABEL)
        return labelled or (self.dra_gpus[0].product if self.dra_gpus else "")

    @property
    def mig_capable(self) -> bool:
        """Tells whether its cards can be partitioned, which is assumed unless a label says otherwise."""
        return self.labels.get(nvidia.MIG_CAPABLE_LABEL) != "false"

    @property
    def share(self) -> Share | None:
        """Describes how its devices are shared, if the device plugin offers each of them several times."""
        replicas = next(filter(None, map(self._number, nvidia.REPLICAS_LABELS)), None)
        if not (replicas or 0) > 1 and not self.labels.get(PRODUCT_LABEL, "").endswith("-SHARED"):
            return None
        mps = "mps" in map(self.labels.get, nvidia.SHARING_LABELS)
        fraction = 1 / replicas if replicas and replicas > 1 else None
        return Share(by="mps" if mps else "time-slicing", fraction=fraction)

    def model(self, catalog: Catalog) -> GpuModel | None:
        return catalog.find(self.product)

    def profile_given(self, resource: str) -> str | None:
        """Names the slice that a request for this resource gets here; None for a whole card."""
        return profile_of(resource) or self.single_profile

    def resolve(self, gpu: Gpu) -> Gpu:
        """Returns what a request gets here, since `nvidia.com/gpu` can be a slice or a time-sliced share."""
        if gpu.resource.removesuffix(SHARED_SUFFIX) != WHOLE_GPU:
            return self._resolve_slice(gpu)
        share = gpu.share
        renamed = WHOLE_GPU + SHARED_SUFFIX in self.gpus  # then the plain name is still a whole device
        if gpu.resource.endswith(SHARED_SUFFIX) or (share is None and not renamed):
            share = self.share or share
        return gpu.model_copy(update={"profile": self.single_profile, "share": share})

    def _resolve_slice(self, gpu: Gpu) -> Gpu:
        """Marks a slice as time-sliced, unless the node offers the shared ones under another name."""
        name = gpu.resource.removesuffix(SHARED_SUFFIX)
        replicas = self._number(f"{name}.replicas") or 1
        if replicas == 1 or (gpu.resource == name and name + SHARED_SUFFIX in self.gpus):
            return gpu
        return gpu.model_copy(update={"share": Share(by="time-slicing", fraction=1 / replicas)})

    def offers(self, gpu: Gpu) -> int:
        """Counts the allocatable devices of this kind: 0 if its resource name means another device here."""
        if gpu.resource == FRACTION_RESOURCE:
            return 0 if self.single_profile else self.gpus.get(WHOLE_GPU, 0)
        if not self.gpus.get(gpu.resource):
            return 0
        given = self.resolve(gpu)
        same = given.profile == gpu.profile and (given.share is None) == (gpu.share is None)
        return self.gpus[gpu.resource] if same else 0

    def domain(self, topology_key: str) -> str | None:
        return self.labels.get(topology_key, self.name if topology_key == HOSTNAME else None)

    def usable_mib(self, profile: str) -> int | None:
        """Returns a slice's memory as this node's driver reports it, which overrides the catalogue."""
        single = profile == self.single_profile and "-MIG-" in self.labels.get(PRODUCT_LABEL, "")
        stated = self._number(nvidia.MEMORY_LABEL if single else f"{mig_resource(profile)}.memory")
        return min(filter(None, (card.usable_mib.get(profile) for card in self.dra_gpus)), default=stated)

    def admits(self, placement: Placement) -> bool:
        """Tells whether the node selector, required node affinity and tolerations allow this node."""
        if not placement.node_selector.items() <= self.labels.items():
            return False
        terms = placement.node_terms()
        if terms and not any(self._matches(term) for term in terms):
            return False
        return all(is_tolerated(taint, placement.tolerations) for taint in self.taints)

    def _matches(self, term: Json) -> bool:
        fields = {"matchExpressions": term.get("matchFields")}
        return selects(term, self.labels) and selects(fields, {"metadata.name": self.name})

    def _number(self, label: str) -> int | None:
        text = self.labels.get(label, "")
        return int(text) if text.isdecimal() else None


def read_node(raw: Json) -> Node:
    """Reads the API server's Node, without the pods on it."""
    name, offered = raw["metadata"]["name"], dig(raw, "status", "allocatable") or {}
    node = Node(
        name=name,
        labels=raw["metadata"].get("labels") or {},
        taints=tuple(dig(raw, "spec", "taints") or ()),
        unschedulable=bool(dig(raw, "spec", "unschedulable")),
        cpu_cores=parse_cores(offered["cpu"]) if "cpu" in offered else None,
        memory_bytes=parse_bytes(offered["memory"]) if "memory" in offered else None,
        gpus={key: parse_bytes(amount) for key, amount in offered.items() if is_gpu_resource(key)},
    )
    sharing = hami_on(raw)
    return node.model_copy(update={"sharing": sharing}) if sharing and not node.share else node


def bound_pod_of(pod: Json, named: Container[str] = ()) -> BoundPod:
    """Reads what a pod holds of its node. It keeps its name only if its namespace is in `named`."""
    namespace, requests = dig(pod, "metadata", "namespace"), pod_requests(pod)
    name, share = dig(pod, "metadata", "name"), share_of(pod)
    bound = BoundPod(
        namespace=namespace if namespace in named else None,
        pod=name if namespace in named else None,
        cpu_cores=requests.get("cpu", 0) / 1000,
        memory_bytes=requests.get("memory", 0),
        gpus=only_gpus(requests),
        cards=cards_given(pod) if share else (),
        kept_apart=APART_LABEL in labels_of(pod),
        isolates=str(name).startswith(KAI_ISOLATOR_PREFIX) and dig(pod, "status", "phase") == "Running",
        reserves=namespace in RESERVATION_NAMESPACES,
    )
    return bound.with_share(share) if share else bound


def share_of(pod: Json) -> Share | None:
    """Returns the pod's fraction of a card. Of several containers, the one that asks for most counts."""
    containers = dig(pod, "spec", "containers") or ()
    limits = (key for each in containers for key in dig(each, "resources", "limits") or ())
    if not any(nvidia.is_fraction_key(key) for key in (*annotations_of(pod), *limits)):
        return None
    with suppress(ValueError):  # the server does not check annotations
        gpus = filter(
            None, (read_size(each.get("resources"), each.get("name"), pod).gpu for each in containers)
        )
        shares = [gpu.share for gpu in gpus]
        parts = [share for share in shares if share and (share.memory_mib or (share.fraction or 1) < 1)]
        if parts and len(parts) == len(shares):
            return max(parts, key=lambda share: (share.memory_mib or 0, share.fraction or 0))
    return None
