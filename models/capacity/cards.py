"""A node's physical cards, and the one rule for how many of them are in use.

Every count of cards that the product shows comes from `cards_in_use`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from models.capacity.layouts import (
    WHOLE_CARD,
    Layout,
    is_shared_out,
    layout_of,
    split_over_cards,
    with_fractions,
)
from models.devices.catalog import Catalog, GpuModel
from models.devices.nvidia import (
    COUNT_LABEL,
    GKE_ACCELERATOR_LABEL,
    GKE_PARTITION_LABEL,
    PRODUCT_LABEL,
    SHARED_SUFFIX,
    STATE_LABEL,
    WHOLE_GPU,
    product_for,
)
from models.kube.nodes import BoundPod, Node
from models.kube.shared_cards import SharedCards
from models.plan import WHOLE
from models.sizes import Gpu

MAX_CARDS = 128  # on one node; a label that says more is not believed


class NodeCards(NamedTuple):
    node: Node
    model: GpuModel | None
    layouts: tuple[Layout, ...]
    """One for each card. Nodes publish only totals of slices, so which card has which is inferred."""
    replicas: int  # how many pods each device is offered to
    doubt: str | None  # set where the node's labels and what it offers disagree; it follows the node's name

    @property
    def model_name(self) -> str:
        return self.model.id if self.model else product_for(self.node.product, None) or "unknown"

    @property
    def why_fixed(self) -> str | None:
        """Says why it cannot be given another layout, in words that follow the node's name."""
        if self.node.runs_hami or self.shared_out:
            return "hands out fractions of its cards"
        return _why_fixed(self.node, self.model) or self.doubt

    @property
    def shared_out(self) -> int:
        """How many of its cards have fractions on them."""
        return sum(map(is_shared_out, self.layouts))

    @property
    def is_time_shared(self) -> bool:
        """Whether the device plugin offers its cards only in shares, by time-slicing or MPS."""
        return self.node.share is not None or any(key.endswith(SHARED_SUFFIX) for key in self.node.gpus)

    @property
    def is_shared(self) -> bool:
        """Whether several pods may get one of its devices, in that way or in one that is not known."""
        return self.replicas > 1 or self.is_time_shared


def cards_of(node: Node, catalog: Catalog) -> NodeCards:
    model, replicas = node.model(catalog), _replicas(node)
    if node.only_dra:
        claimed = sorted(node.dra_gpus[:MAX_CARDS], key=lambda card: card.in_use is False)
        return NodeCards(
            node, model, tuple(layout_of(card.slices) or WHOLE_CARD for card in claimed), 1, None
        )
    if node.sharing and node.sharing.cards:
        count = min(node.sharing.cards, node.gpus.get(WHOLE_GPU, 0), MAX_CARDS)
        cards = NodeCards(node, model, (WHOLE_CARD,) * count, 1, None)
    else:
        layouts, doubt = _layouts(node, model, replicas)
        cards = NodeCards(node, model, layouts, replicas, doubt)
    if not any(pod.shares_a_card or pod.reserves for pod in node.occupants or ()):
        return cards
    shared = SharedCards(node, node.occupants or (), model)
    return cards._replace(layouts=with_fractions(cards.layouts, shared.pods_by_card))


def devices_held(node: Node, pods: Iterable[BoundPod] | None = None) -> Counter[str]:
    """Counts, by profile, the devices that these pods, or else all of the node's, have to themselves."""
    held: Counter[str] = Counter()
    for pod in (node.occupants or ()) if pods is None else pods:
        for resource, count in () if pod.shares_a_card or pod.reserves else pod.gpus.items():
            held[node.profile_given(resource) or WHOLE] += count
    return held


def cards_in_use(cards: NodeCards, held: Mapping[str, int]) -> int:
    """Counts the cards that nobody else could have whole, while pods hold these devices.

    A card that is divided or time-shared is taken, however empty. So is one that is busy with no pod.
    """
    node, layouts = cards.node, cards.layouts
    if node.only_dra:
        return sum(bool(card.slices) or card.in_use is not False for card in node.dra_gpus[:MAX_CARDS])
    if cards.is_time_shared:
        return len(layouts)
    whole = layouts.count(WHOLE_CARD)
    return len(layouts) - whole + min(held.get(WHOLE, 0) + len(node.unattributed_gpus), whole)


def whole_cards(gpu: Gpu | None) -> int:
    """Counts the cards that come free when a pod gives up this GPU. A slice or a share frees none."""
    return gpu.count if gpu and gpu.is_exclusive and not gpu.profile else 0


def _stated_count(node: Node) -> int:
    text = node.labels.get(COUNT_LABEL, "")
    return int(text) if text.isdecimal() and len(text) < 5 else 0


def _replicas(node: Node) -> int:
    if node.share and node.share.fraction:
        return round(1 / node.share.fraction)
    # Another device plugin may multiply what is allocatable, and set no label to say so.
    return max(node.gpus.get(WHOLE_GPU, 0) // stated, 1) if (stated := _stated_count(node)) else 1


def _layouts(node: Node, model: GpuModel | None, replicas: int) -> tuple[tuple[Layout, ...], str | None]:
    """Returns the node's cards, and a reason to leave them if labels and allocatable disagree."""
    offered: Counter[str] = Counter()
    renamed = any(resource.endswith(SHARED_SUFFIX) for resource in node.gpus)
    for resource, count in node.gpus.items():
        times = replicas if resource.endswith(SHARED_SUFFIX) or not renamed else 1
        offered[node.profile_given(resource) or WHOLE] += max(count, 0) // times
    whole = min(offered.pop(WHOLE, 0), MAX_CARDS)
    slices = layout_of(offered)
    stated = 0 if node.single_profile else _stated_count(node)
    partitioned = min(max(stated - whole, 0), MAX_CARDS)
    if not slices:
        doubt = "offers fewer cards than it has" if partitioned or not whole else None
        return (WHOLE_CARD,) * whole, doubt
    for count in [partitioned] if partitioned else range(1, MAX_CARDS + 1):
        if model and (layouts := split_over_cards(model, slices, count)):
            return (*layouts, *(WHOLE_CARD,) * whole), None
    count = partitioned or min(-(-offered.total() // 7), MAX_CARDS)
    dealt = (layout_of({name: (n + card) // count for name, n in slices}) for card in range(count))
    return (*filter(None, dealt), *(WHOLE_CARD,) * whole), "has slices that the catalogue cannot lay out"


def _why_fixed(node: Node, model: GpuModel | None) -> str | None:
    labels = node.labels
    if model is None:
        return "has a card that is not in the catalogue"
    if model.unlisted_mig and not model.profiles and node.mig_capable:
        return "has cards whose MIG slices the catalogue lacks (add them under [[gpus]] in the settings)"
    if not model.profiles or not node.mig_capable:
        return "has cards without MIG"
    if GKE_PARTITION_LABEL in labels or (GKE_ACCELERATOR_LABEL in labels and PRODUCT_LABEL not in labels):
        return "is on GKE, where a node pool's partition size is fixed when the pool is made"
    if node.strategy == "none":
        return "has the MIG strategy `none`"
    if node.unschedulable:
        return "is cordoned"
    if labels.get(STATE_LABEL, "success") != "success":
        return "has a MIG change that has failed or is not finished"
    return None
