"""How NVIDIA's device plugin, GPU operator and GKE spell resources and node labels."""

import re
from collections.abc import Mapping

WHOLE_GPU = "nvidia.com/gpu"
MIG_PREFIX = "nvidia.com/mig-"
SHARED_SUFFIX = ".shared"
HAMI_MEMORY = "nvidia.com/gpumem"
HAMI_PERCENT = "nvidia.com/gpumem-percentage"
HAMI_CORES = "nvidia.com/gpucores"
HAMI_RESOURCES = (HAMI_MEMORY, HAMI_PERCENT, HAMI_CORES)

PRODUCT_LABEL = "nvidia.com/gpu.product"
CONFIG_LABEL = "nvidia.com/mig.config"
GKE_ACCELERATOR_LABEL = "cloud.google.com/gke-accelerator"
GKE_PARTITION_LABEL = "cloud.google.com/gke-gpu-partition-size"
STATE_LABEL = "nvidia.com/mig.config.state"
STRATEGY_LABEL = "nvidia.com/mig.strategy"
MIG_CAPABLE_LABEL = "nvidia.com/mig.capable"
COUNT_LABEL = "nvidia.com/gpu.count"
MEMORY_LABEL = "nvidia.com/gpu.memory"
REPLICAS_LABELS = ("nvidia.com/gpu.replicas", "cloud.google.com/gke-max-shared-clients-per-gpu")
SHARING_LABELS = ("nvidia.com/gpu.sharing-strategy", "cloud.google.com/gke-gpu-sharing-strategy")
SLICE_LABELS = (PRODUCT_LABEL, GKE_PARTITION_LABEL)
"""Under the `single` strategy and on GKE, these decide which slice `nvidia.com/gpu` is."""

CLUSTER_POLICIES_PATH = "/apis/nvidia.com/v1/clusterpolicies"
OPERATOR_NAMESPACES = ("gpu-operator", "nvidia-gpu-operator")
OPERATOR_APP_PREFIX = "nvidia-"
MIG_MANAGER_SELECTOR = "app=nvidia-mig-manager"
MIG_MANAGER_LABEL = "nvidia.com/gpu.deploy.mig-manager"
REBOOT_VARIABLE = "WITH_REBOOT"
VISIBLE_DEVICES_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
"""Gives a container the GPUs that it names, whether or not the pod has asked for any."""


def mig_resource(profile: str) -> str:
    """Returns the resource name of a profile under the `mixed` strategy."""
    return MIG_PREFIX + profile.replace("+", ".")


def profile_of(resource: str) -> str | None:
    """Returns the MIG profile that a resource name spells: `nvidia.com/mig-1g.5gb.me` is `1g.5gb+me`."""
    if not resource.startswith(MIG_PREFIX):
        return None
    return re.sub(r"(?<=gb)\.", "+", resource.removeprefix(MIG_PREFIX).removesuffix(SHARED_SUFFIX))


def is_gpu_resource(resource: str) -> bool:
    return resource.removesuffix(SHARED_SUFFIX) == WHOLE_GPU or resource.startswith(MIG_PREFIX)


def is_gpu_key(key: str) -> bool:
    """Tells whether a resource, annotation or label is one by which a pod asks for a GPU or a part of one."""
    return key.startswith(("nvidia.com/", "gpu-"))


def is_fraction_key(key: str) -> bool:
    """Tells whether a resource or an annotation is one that states a part of a card's memory."""
    return key.startswith((HAMI_MEMORY, "gpu-fraction", "gpu-memory", "nvidia.com/container."))


def resource_of_metric_label(spelt: str) -> str:
    """Turns kube-state-metrics' `nvidia_com_mig_1g_5gb` back into `nvidia.com/mig-1g.5gb`."""
    if not spelt.startswith("nvidia_com_"):
        return spelt
    name = re.sub("^(mig|gpumem)_", r"\1-", spelt.removeprefix("nvidia_com_"))
    return "nvidia.com/" + name.replace("_", ".")


def single_profile(labels: Mapping[str, str]) -> str | None:
    """Returns the slice that `nvidia.com/gpu` means on a node with these labels; None for a whole card."""
    product = re.search(r"-MIG-(\d+g\.\d+gb.*?)(-SHARED)?$", labels.get(PRODUCT_LABEL, ""))
    return labels.get(GKE_PARTITION_LABEL) or (product[1] if product else None)


def without_slice_labels(selector: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in selector.items() if key not in SLICE_LABELS}


def product_for(product: str, profile: str | None) -> str:
    """Returns the product label of the same card once it is partitioned into `profile`, or left whole."""
    whole = re.sub(r"(-MIG-.*|-SHARED)$", "", product)
    return f"{whole}-MIG-{profile}" if profile else whole


def node_selector(labels: Mapping[str, str], profile: str | None) -> dict[str, str]:
    """Returns a selector for nodes with such labels, once `nvidia.com/gpu` means `profile` on them."""
    if profile and (GKE_PARTITION_LABEL in labels or PRODUCT_LABEL not in labels):
        return {GKE_PARTITION_LABEL: profile}
    if PRODUCT_LABEL in labels:
        return {PRODUCT_LABEL: product_for(labels[PRODUCT_LABEL], profile)}
    return {key: value for key, value in labels.items() if key == GKE_ACCELERATOR_LABEL}


def time_slicing_config(replicas: int) -> str:
    """Writes the device plugin's config. The new name keeps a pod from getting a share unawares."""
    return f"""\
version: v1
flags:
  plugin: {{sharedDevicesAllocationPolicy: packed}}  # from 0.20; the default spreads
sharing:
  timeSlicing:  # or mps, which caps memory at a card's divided by replicas
    renameByDefault: true
    failRequestsGreaterThanOne: true
    resources: [{{name: {WHOLE_GPU}, replicas: {replicas}}}]
"""
