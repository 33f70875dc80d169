"""The node labels that pods select. Under `single` and on GKE they decide what `nvidia.com/gpu` means."""

import re
from collections.abc import Iterable

from models.devices.catalog import Catalog
from models.kube.nodes import (
    GKE_ACCELERATOR_LABEL,
    GKE_PARTITION_LABEL,
    HOSTNAME,
    PRODUCT_LABEL,
    REQUIRED,
    Node,
)
from models.kube.placement import Placement
from models.sizes import WHOLE_GPU, Gpu
from models.values import dig


def label_keys(placement: Placement) -> frozenset[str]:
    """The node labels that a placement looks at. A match on the node's name counts as the hostname."""
    keys = set(placement.node_selector)
    for term in dig(placement.affinity, "nodeAffinity", REQUIRED, "nodeSelectorTerms") or ():
        keys.update(rule.get("key") for rule in term.get("matchExpressions") or ())
        keys.update([HOSTNAME] if term.get("matchFields") else [])
    return frozenset(keys)


def product_for(product: str, profile: str | None) -> str:
    """The product label of the same card once it is cut into `profile`, or left whole."""
    whole = re.sub(r"(-MIG-.*|-SHARED)$", "", product)
    return f"{whole}-MIG-{profile}" if profile else whole


def slice_selector(
    gpu: Gpu, gpu_model: str | None, nodes: Iterable[Node] | None, catalog: Catalog
) -> dict[str, str] | None:
    """What a pod must select to get this slice.

    Empty where the resource's name says it all. None where a selector is needed but the card is unknown.
    """
    if gpu.resource != WHOLE_GPU or gpu.profile is None:
        return {}
    model = catalog.find(gpu_model)
    if model is None:
        return None
    alike = [node for node in nodes or () if node.model(catalog) is model]
    if not alike:
        spelt = [name.replace(" ", "-") for name in model.names if " " in name]
        # With several names for one model, a guess would leave the pod pending for ever.
        return {PRODUCT_LABEL: product_for(spelt[0], gpu.profile)} if len(spelt) == 1 else None
    return node_selector(max(alike, key=lambda node: node.offers(gpu.profile) > 0), gpu.profile)


def node_selector(node: Node, profile: str | None) -> dict[str, str]:
    """The labels by which to find nodes like this one, once `nvidia.com/gpu` means `profile` on them."""
    if profile and (GKE_PARTITION_LABEL in node.labels or PRODUCT_LABEL not in node.labels):
        return {GKE_PARTITION_LABEL: profile}
    if PRODUCT_LABEL in node.labels:
        return {PRODUCT_LABEL: product_for(node.labels[PRODUCT_LABEL], profile)}
    return {key: value for key, value in node.labels.items() if key == GKE_ACCELERATOR_LABEL}
