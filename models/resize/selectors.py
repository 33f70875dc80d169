"""The node selector and toleration that a pod needs to reach its new GPU."""

from collections.abc import Mapping, Sequence

from models.devices import nvidia
from models.devices.catalog import Catalog, GpuModel
from models.kube.nodes import Node
from models.kube.placement import Placement, tolerates
from models.refusals import Code, Refusal
from models.resize.advice import ContainerResize
from models.sizes import CLAIM_RESOURCE, Gpu


def selector_changes(
    placement: Placement,
    advice: ContainerResize,
    nodes: Sequence[Node] | None,
    catalog: Catalog,
    *,
    allow_unavailable: bool,
) -> dict[str, str | None]:
    """Returns the labels to set, with None to remove one. Raises Refusal if the right one is unknown.

    Under the `single` strategy and on GKE, only the node says which slice a pod gets.
    """
    old, new, held = advice.current.gpu, advice.wanted.gpu, placement.node_selector
    old = old or Gpu(resource=nvidia.WHOLE_GPU, count=1)
    if advice.packs and not advice.selector:
        return dict(_to_its_model(placement, catalog.find(advice.gpu_model), nodes or (), catalog))
    if advice.selector or new is None or old.profile == new.profile:
        return dict(advice.selector)
    stale: dict[str, str | None] = {key: None for key in held if nvidia.single_profile({key: held[key]})}
    if new.resource != nvidia.WHOLE_GPU or (new.profile is None and old.resource != nvidia.WHOLE_GPU):
        return stale
    # The advice holds for one model of card: the same profile is another size on another.
    model = catalog.find(advice.gpu_model)
    allowed = [
        node
        for node in nodes or ()
        if (model is None or node.model(catalog) is model) and _may_run_on(node, placement)
    ]
    labels: Sequence[Mapping[str, str]] = [node.labels for node in allowed if node.offers(new)]
    if not labels and allow_unavailable:
        labels = [node.labels for node in allowed if model] or _expected_labels(held, model)
    if not labels:
        raise _nodes_unread(new) if nodes is None else not_offered(new)
    selectors = (nvidia.node_selector(node_labels, new.profile) for node_labels in labels)
    # One that the template already has comes first, so that a rerun changes nothing.
    return stale | max(selectors, key=lambda selector: selector.items() <= held.items())


def _to_its_model(
    placement: Placement, model: GpuModel | None, nodes: Sequence[Node], catalog: Catalog
) -> Mapping[str, str]:
    """Keeps a fraction on the card that it was sized for. Its scheduler would take any model's fullest."""
    own = [node for node in nodes if model and node.model(catalog) is model and node.admits(placement)]
    selectors = [nvidia.node_selector(node.labels, None) for node in own if node.gpus.get(nvidia.WHOLE_GPU)]
    return max(selectors, key=selectors.count, default={})


def taints_to_tolerate(
    placement: Placement, advice: ContainerResize, nodes: Sequence[Node] | None
) -> list[str]:
    """Lists the GPU taint if a slice needs it: admission tolerates it only for `nvidia.com/gpu`."""
    if advice.wanted.gpu is None or advice.wanted.gpu.resource in (nvidia.WHOLE_GPU, CLAIM_RESOURCE):
        return []
    taints = [taint for node in nodes or () for taint in node.taints if taint.get("key") == nvidia.WHOLE_GPU]
    if nodes is None and advice.gpu_taint_tolerated:
        taints = [{"key": nvidia.WHOLE_GPU, "effect": "NoSchedule"}]
    unmet = any(
        taint.get("effect") == "NoSchedule" and not tolerates(placement.tolerations, taint)
        for taint in taints
    )
    return [nvidia.WHOLE_GPU] if unmet else []


def _may_run_on(node: Node, placement: Placement) -> bool:
    """Tells whether the node admits the pod under any layout. A pod that selects a product keeps its card."""
    pinned = placement.node_selector.get(nvidia.PRODUCT_LABEL)
    same = pinned is None or nvidia.product_for(pinned, None) == nvidia.product_for(node.product, None)
    return same and node.admits(placement.for_any_slice())


def _expected_labels(held: Mapping[str, str], model: GpuModel | None) -> list[Mapping[str, str]]:
    """Guesses the nodes' labels, where no node tells, from the pod's own selector or the catalogue."""
    if any(key in held for key in nvidia.SLICE_LABELS):
        return [held]
    names = [name.replace(" ", "-") for name in model.names if " " in name] if model else []
    # With several names for one model, a guess would leave the pod pending for ever.
    return [{nvidia.PRODUCT_LABEL: names[0]}] if len(names) == 1 else []


def _name(gpu: Gpu) -> str:
    return gpu.profile or "a whole card"


def _nodes_unread(gpu: Gpu) -> Refusal:
    return Refusal(
        Code.NOT_OFFERED,
        f"Only a node selector can ask for {_name(gpu)} here, and the nodes cannot be read.",
        "Use a report that an admin made, or ask for the permission to list nodes.",
    )


def not_offered(gpu: Gpu) -> Refusal:
    return Refusal(
        Code.NOT_OFFERED,
        f"No node that it may run on offers {_name(gpu)} ({gpu.resource}).",
        "An admin can make the slices with `recommend plan` and `recommend apply --plan`.",
    )
