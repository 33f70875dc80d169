"""Node manifests with the labels and allocatable that NVIDIA's device plugin and GFD publish.

control_plane.create(gpu_node("gpu-0"))                                       # eight whole A100s
control_plane.create(gpu_node("gpu-1", gpus=2, mig=[{"1g.5gb": 7}, {}]))      # mixed: one card sliced
control_plane.create(gpu_node("gpu-2", mig={"1g.5gb": 7}, strategy="single")) # every card alike
control_plane.create(gpu_node("gpu-3", time_slices=4))
control_plane.create(gke_node("gke-0", partition="1g.5gb"))
"""

import json
from collections import Counter
from typing import NamedTuple


class Card(NamedTuple):
    product: str
    family: str
    memory_mib: int
    slices: dict  # profile -> (usable MiB, multiprocessors)


# Kept apart from the product's catalogue, so that a fault in it cannot hide in both.
CARDS = {
    "A100-40GB": Card(
        "NVIDIA-A100-SXM4-40GB",
        "ampere",
        40960,
        {
            "1g.5gb": (4864, 14),
            "1g.10gb": (9856, 14),
            "2g.10gb": (9856, 28),
            "3g.20gb": (19968, 42),
            "4g.20gb": (19968, 56),
            "7g.40gb": (40192, 98),
        },
    ),
    "A100-80GB": Card(
        "NVIDIA-A100-SXM4-80GB",
        "ampere",
        81920,
        {
            "1g.10gb": (9728, 14),
            "1g.20gb": (19968, 14),
            "2g.20gb": (19968, 28),
            "3g.40gb": (40192, 42),
            "4g.40gb": (40192, 56),
            "7g.80gb": (80640, 98),
        },
    ),
    "H100-80GB": Card(
        "NVIDIA-H100-80GB-HBM3",
        "hopper",
        81559,
        {
            "1g.10gb": (9984, 16),
            "1g.20gb": (20096, 26),
            "2g.20gb": (20096, 32),
            "3g.40gb": (40320, 60),
            "4g.40gb": (40320, 64),
            "7g.80gb": (81152, 132),
        },
    ),
    "L40S": Card("NVIDIA-L40S", "ada-lovelace", 46068, {}),
    "T4": Card("Tesla-T4", "turing", 15360, {}),
}


def node(name, cpu="64", memory="512Gi", resources=None, labels=None, taints=()):
    """A Ready node that offers `cpu`, `memory` and any further `resources`."""
    offered = {"cpu": cpu, "memory": memory, "pods": 250} | (resources or {})
    offered = {resource: str(amount) for resource, amount in offered.items()}
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"} | (labels or {})
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {key: str(value) for key, value in labels.items()}},
        "spec": {"taints": list(taints)},
        "status": {
            "capacity": offered,
            "allocatable": offered,
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
        },
    }


def gpu_node(
    name, model="A100-40GB", gpus=8, mig=None, strategy="mixed", time_slices=1, rename=False, **options
):
    """A node under NVIDIA's GPU operator. `model` is a key of CARDS, or a Card.

    `mig` is one layout for every card, or a list with one for each ({} leaves that card whole).
    `rename` advertises time-sliced resources as `<resource>.shared`. `options` go to `node`.
    """
    card = CARDS[model] if isinstance(model, str) else model
    layouts = mig if isinstance(mig, list) else [mig or {}] * gpus
    slices = sum((Counter(layout) for layout in layouts), Counter())
    labels = {
        "gpu.present": "true",
        "gpu.family": card.family,
        "gpu.product": card.product,
        "gpu.count": len(layouts),
        "gpu.memory": card.memory_mib,
        "gpu.replicas": 1,
        "gpu.sharing-strategy": "time-slicing" if time_slices > 1 else "none",
        "mig.capable": "true" if card.slices else "false",
        "mig.strategy": strategy,
    }
    if card.slices:
        labels |= {"mig.config": "custom" if slices else "all-disabled", "mig.config.state": "success"}
    offered = {"gpu": sum(not layout for layout in layouts)}
    for profile, count in slices.items():
        key = "gpu" if strategy == "single" else f"mig-{profile}"
        offered[key] = count
        labels |= _slice_labels(key, card, profile, count)
    if strategy == "single" and slices and (len(slices) > 1 or not all(layouts)):
        offered["gpu"] = 0
        labels |= {"gpu.product": f"{card.product}-MIG-INVALID", "gpu.count": 0, "gpu.memory": 0}
    if time_slices > 1:
        for key in offered:
            labels[f"{key}.replicas"] = time_slices
            labels[f"{key}.product"] += "" if rename else "-SHARED"
        offered = {key + (".shared" if rename else ""): n * time_slices for key, n in offered.items()}
    return _with(name, options, _nvidia(offered), _nvidia(labels))


def hami_node(name, model="L40S", gpus=8, slots=10, **options):
    """A node on which HAMi's device plugin has taken the place of NVIDIA's."""
    manifest, card = gpu_node(name, model, gpus, **options), CARDS[model]
    like = {"count": slots, "devmem": card.memory_mib, "devcore": 100, "mode": "hami-core", "health": True}
    cards = [{"id": f"GPU-{name}-{index}", "type": card.product, **like} for index in range(gpus)]
    manifest["metadata"]["annotations"] = {"hami.io/node-nvidia-register": json.dumps(cards)}
    manifest["metadata"]["labels"]["gpu"] = "on"
    manifest["status"]["allocatable"]["nvidia.com/gpu"] = str(gpus * slots)
    return manifest


def gke_node(name, accelerator="nvidia-tesla-a100", gpus=1, partition=None, **options):
    """A GKE node: no GFD labels, and with `partition` each `nvidia.com/gpu` is one MIG slice."""
    labels = {"cloud.google.com/gke-accelerator": accelerator}
    if partition:
        labels["cloud.google.com/gke-gpu-partition-size"] = partition
        gpus *= 7 // int(partition.partition("g")[0])
    return _with(name, options, {"nvidia.com/gpu": gpus}, labels)


def _slice_labels(key, card, profile, count):
    memory_mib, multiprocessors = card.slices[profile]
    return {
        f"{key}.product": f"{card.product}-MIG-{profile}",
        f"{key}.count": count,
        f"{key}.memory": memory_mib,
        f"{key}.multiprocessors": multiprocessors,
        f"{key}.replicas": 1,
    }


def _nvidia(values):
    return {f"nvidia.com/{key}": value for key, value in values.items()}


def _with(name, options, resources, labels):
    resources = resources | options.pop("resources", {})
    labels = labels | options.pop("labels", {})
    return node(name, resources=resources, labels=labels, **options)
