"""A node's MIG layout, and the undo records on nodes and on the ClusterPolicy.

The records are a stored format. Add fields with defaults; never rename, remove or redefine one.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from pydantic import AwareDatetime, Field

from models.devices.nvidia import CONFIG_LABEL, SHARED_SUFFIX, WHOLE_GPU, profile_of
from models.kube.nodes import Node
from models.plan import Card
from models.values import Value
from recommender.applying.records import Record

UNPARTITIONED = "all-disabled"
WHOLE = "whole"


class Layout(Value):
    labels: dict[str, str | None]
    """Null is absent."""
    offers: dict[str, int] = Field(default_factory=dict)
    """Devices by profile; `whole` counts unpartitioned cards."""

    @property
    def name(self) -> str:
        return self.labels.get(CONFIG_LABEL) or UNPARTITIONED

    def labels_match(self, node: Node) -> bool:
        return all(node.labels.get(key) == value for key, value in self.labels.items())

    def offered_by(self, node: Node) -> bool:
        """Time-slicing multiplies what a node offers, so there only the profiles are compared."""
        live = offers_of(node)
        shared = node.share or any(resource.endswith(SHARED_SUFFIX) for resource in node.gpus)
        return live.keys() == self.offers.keys() if shared else live == self.offers

    def describe(self) -> str:
        return (
            ", ".join(f"{count} x {profile}" for profile, count in sorted(self.offers.items())) or "no GPUs"
        )


class Work(Value):
    """A change of layout that has begun. Each write to the node moves `phase` along with it."""

    origin: Layout
    goal: Layout
    phase: Literal["draining", "labelled", "restoring"]
    was_cordoned: bool = False
    old_state: str | None = None


class NodeRecord(Record):
    at: AwareDatetime
    original: Layout
    """What undo returns to."""
    current: Layout
    """What the last finished change left."""
    work: Work | None = None


class PolicyRecord(Record):
    original: str | None = None
    """The ConfigMap that the ClusterPolicy named."""
    new_blocks: int = 0
    added: tuple[str, ...] = ()
    """The layouts that only our ConfigMap defines."""


def offers_of(node: Node) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for resource, count in node.gpus.items():
        plain = resource.removesuffix(SHARED_SUFFIX) == WHOLE_GPU
        counts[(node.single_profile if plain else profile_of(resource)) or WHOLE] += count
    return dict(+counts)


def offers_in(cards: Iterable[Card]) -> dict[str, int]:
    return dict(sum((Counter(card.profiles or {WHOLE: 1}) for card in cards), Counter()))


def layout_of(node: Node, keys: Iterable[str]) -> Layout:
    return Layout(labels={key: node.labels.get(key) for key in keys}, offers=offers_of(node))
