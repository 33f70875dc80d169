"""A node, what its labels say about its GPUs, and which pods it admits."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal

from pydantic import Field

from models.devices.catalog import Catalog, GpuModel
from models.kube.placement import Placement
from models.sizes import SHARED_SUFFIX, WHOLE_GPU, Gpu, Share, mig_resource, profile_of
from models.values import Json, Value, dig

PRODUCT_LABEL = "nvidia.com/gpu.product"
CONFIG_LABEL = "nvidia.com/mig.config"
GKE_ACCELERATOR_LABEL = "cloud.google.com/gke-accelerator"
GKE_PARTITION_LABEL = "cloud.google.com/gke-gpu-partition-size"
HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class BoundPod(Value):
    """A pod that holds a part of a node now. Outside the report's namespaces it has no name."""

    namespace: str | None = None
    pod: str | None = None
    cpu_cores: float = 0
    memory_bytes: int = 0
    gpus: dict[str, int] = Field(default_factory=dict)
    """Counts by resource name."""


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

    @property
    def strategy(self) -> Literal["single", "mixed", "none"] | None:
        """How MIG slices are named on this node; None if it does not say."""
        if GKE_PARTITION_LABEL in self.labels:
            return "single"
        match self.labels.get("nvidia.com/mig.strategy"):
            case "single" | "mixed" | "none" as stated:
                return stated
        if any(profile_of(resource) for resource in self.gpus):
            return "mixed"
        return "single" if self.single_profile else None

    @property
    def single_profile(self) -> str | None:
        """The slice that `nvidia.com/gpu` means here, under the `single` strategy or on GKE."""
        product = re.search(r"-MIG-(\d+g\.\d+gb.*?)(-SHARED)?$", self.labels.get(PRODUCT_LABEL, ""))
        return self.labels.get(GKE_PARTITION_LABEL) or (product[1] if product else None)

    @property
    def share(self) -> Share | None:
        """Set where the device plugin offers each device several times."""
        replicas = self._number("nvidia.com/gpu.replicas") or self._number(
            "cloud.google.com/gke-max-shared-clients-per-gpu"
        )
        if not (replicas or 0) > 1 and not self.labels.get(PRODUCT_LABEL, "").endswith("-SHARED"):
            return None
        mps = "mps" in (
            self.labels.get("nvidia.com/gpu.sharing-strategy"),
            self.labels.get("cloud.google.com/gke-gpu-sharing-strategy"),
        )
        fraction = 1 / replicas if replicas and replicas > 1 else None
        return Share(by="mps" if mps else "time-slicing", fraction=fraction)

    def model(self, catalog: Catalog) -> GpuModel | None:
        name = self.labels.get(PRODUCT_LABEL) or self.labels.get(GKE_ACCELERATOR_LABEL, "")
        return catalog.find(name)

    def resolve(self, gpu: Gpu) -> Gpu:
        """What a request really gets here: `nvidia.com/gpu` can be a slice or a time-sliced share."""
        if gpu.resource.removesuffix(SHARED_SUFFIX) != WHOLE_GPU:
            return gpu
        share = gpu.share
        renamed = WHOLE_GPU + SHARED_SUFFIX in self.gpus  # then the plain name is still a whole device
        if gpu.resource.endswith(SHARED_SUFFIX) or (share is None and not renamed):
            share = self.share or share
        return gpu.model_copy(update={"profile": self.single_profile, "share": share})

    def offers(self, profile: str | None) -> int:
        """How many slices of a profile, or whole cards for None, are allocatable."""
        if self.single_profile or profile is None:
            return self.gpus.get(WHOLE_GPU, 0) if profile == self.single_profile else 0
        return self.gpus.get(mig_resource(profile), 0)

    def usable_mib(self, profile: str) -> int | None:
        """A slice's memory as this node's driver reports it, which beats the catalogue."""
        if profile == self.single_profile and "-MIG-" in self.labels.get(PRODUCT_LABEL, ""):
            return self._number("nvidia.com/gpu.memory")
        return self._number(f"{mig_resource(profile)}.memory")

    def admits(self, placement: Placement) -> bool:
        """Whether the node selector, required node affinity and tolerations allow this node."""
        if not placement.node_selector.items() <= self.labels.items():
            return False
        terms = dig(placement.affinity, "nodeAffinity", REQUIRED, "nodeSelectorTerms")
        if terms and not any(self._matches(term) for term in terms):
            return False
        return all(_tolerated(taint, placement.tolerations) for taint in self.taints)

    def _matches(self, term: Json) -> bool:
        fields = {"matchExpressions": term.get("matchFields")}
        return selects(term, self.labels) and selects(fields, {"metadata.name": self.name})

    def _number(self, label: str) -> int | None:
        text = self.labels.get(label, "")
        return int(text) if text.isdecimal() else None


def selects(selector: Json, labels: Mapping[str, str]) -> bool:
    """Whether a Kubernetes label selector, or a node selector term, matches these labels."""
    return (selector.get("matchLabels") or {}).items() <= labels.items() and all(
        _holds(rule, labels.get(rule.get("key"))) for rule in selector.get("matchExpressions") or ()
    )


def _holds(rule: Json, value: str | None) -> bool:
    values = rule.get("values") or []
    match rule.get("operator"):
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator if value and value.isdecimal() and values and values[0].isdecimal():
            return int(value) > int(values[0]) if operator == "Gt" else int(value) < int(values[0])
    return False


def _tolerated(taint: Json, tolerations: Iterable[Json]) -> bool:
    # Admission adds a toleration for the GPU taint to pods that ask for a GPU; templates lack it.
    if taint.get("effect") == "PreferNoSchedule" or taint.get("key") == WHOLE_GPU:
        return True
    return any(
        toleration.get("effect") in (None, "", taint.get("effect"))
        and toleration.get("key") in (None, "", taint.get("key"))
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
        for toleration in tolerations
    )
