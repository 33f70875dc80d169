"""What the cluster's nodes say about a card's slices: their real memory, and how they are asked for."""

from models.devices.catalog import GpuModel, MigProfile
from models.devices.nvidia import GKE_ACCELERATOR_LABEL, WHOLE_GPU, mig_resource, profile_of
from models.kube.nodes import Node
from models.sizes import Gpu
from models.sizing.context import SizingContext

_PLAUSIBLE = (0.5, 1.15)  # times the catalogue's figure; a label outside this is wrong


def as_on_nodes(context: SizingContext, card: GpuModel) -> GpuModel:
    """Returns the card with the least usable memory that any node's driver reports for each profile."""
    nodes, profiles = _node_types(context, card), []
    if not nodes:
        return card
    for profile in card.profiles:
        low, high = (profile.usable_mib * factor for factor in _PLAUSIBLE)
        labels = (node.usable_mib(profile.name) or 0 for node in nodes)
        stated = min((mib for mib in labels if low <= mib <= high), default=None)
        profiles.append(profile.model_copy(update={"usable_mib": stated}) if stated else profile)
    return card.model_copy(update={"profiles": tuple(profiles)})


def request_for(context: SizingContext, card: GpuModel, profile: MigProfile | None) -> Gpu:
    """Returns what a container asks for to get that profile, or the whole card for None."""
    if (held := context.workload.current.gpu) and held.is_claim:
        return held.model_copy(update={"profile": profile and profile.name})
    if profile is None:
        return Gpu(resource=WHOLE_GPU, count=1)
    resource = WHOLE_GPU if _strategy(context, card) == "single" else mig_resource(profile.name)
    return Gpu(resource=resource, count=1, profile=profile.name)


def _strategy(context: SizingContext, card: GpuModel) -> str:
    """Finds the MIG strategy from its own request, its nodes, the user's setting, or else like nodes."""
    held = context.workload.current.gpu
    if held and held.profile:
        return "mixed" if profile_of(held.resource) else "single"
    for pod in sorted(context.timeline.pods, key=lambda pod: -pod.usage.last_bucket):
        for name in (pod.node, *(gpu.device.node for gpu in pod.devices)):
            node = context.snapshot.nodes_by_name.get(name or "")
            if node and _has_card(context, node, card) and (strategy := _strategy_of(node)):
                return strategy
    stated = set(filter(None, map(_strategy_of, _node_types(context, card))))
    return context.options.mig_strategy or (stated.pop() if len(stated) == 1 else "mixed")


def _strategy_of(node: Node) -> str | None:
    strategy = node.strategy or ("single" if GKE_ACCELERATOR_LABEL in node.labels else None)
    return None if strategy == "none" else strategy


def _node_types(context: SizingContext, card: GpuModel) -> list[Node]:
    return [node for node in context.snapshot.node_types if _has_card(context, node, card)]


def _has_card(context: SizingContext, node: Node, card: GpuModel) -> bool:
    model = node.model(context.options.catalog)
    return model is not None and model.id == card.id
