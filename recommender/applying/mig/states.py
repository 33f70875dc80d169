"""A node's MIG layout, and the undo records on nodes, quotas and the ClusterPolicy.

The records are a stored format. Add fields with defaults; never rename, remove or redefine one.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from pydantic import AwareDatetime, Field

from models.devices.nvidia import CONFIG_LABEL, SHARED_SUFFIX
from models.kube.nodes import Node
from models.plan import WHOLE, QuotaChange, describe_devices
from models.resize.records import Record
from models.values import Value

UNPARTITIONED = "all-disabled"


class NodeLayout(Value):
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
        return describe_devices(self.offers)


class Repartition(Value):
    """A change of layout that has begun. Each write to the node moves `phase` along with it."""

    origin: NodeLayout
    goal: NodeLayout
    phase: Literal["draining", "labelled", "restoring"]
    was_cordoned: bool = False
    old_state: str | None = None
    deadline: AwareDatetime | None = None
    """Set where the drain waits across runs for batch work: when the node is given back."""

    @property
    def is_waiting(self) -> bool:
        return self.deadline is not None and self.phase == "draining"


class NodeRecord(Record):
    at: AwareDatetime
    original: NodeLayout
    """What undo returns to."""
    current: NodeLayout
    """What the last finished change left."""
    work: Repartition | None = None
    outlasted_by: tuple[str, ...] = ()
    """The uids of the pods that still ran when a wait was given up. None begins again while they do."""


class QuotaRecord(Record):
    changes: tuple[QuotaChange, ...] = ()
    """Oldest first."""


class PolicyRecord(Record):
    original: str | None = None
    """The ConfigMap that the ClusterPolicy named."""
    new_blocks: int = 0
    added: tuple[str, ...] = ()
    """The layouts that only our ConfigMap defines."""


def offers_of(node: Node) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for resource, count in node.gpus.items():
        counts[node.profile_given(resource) or WHOLE] += count
    return dict(+counts)


def layout_of(node: Node, keys: Iterable[str]) -> NodeLayout:
    return NodeLayout(labels={key: node.labels.get(key) for key in keys}, offers=offers_of(node))
