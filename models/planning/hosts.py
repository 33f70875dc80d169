"""A node as the planner sees it: its cards as they are divided today, and whether that may change."""

import fnmatch
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from models.capacity.cards import NodeCards, cards_of
from models.capacity.layouts import WHOLE_CARD, Layout, fewest_cards
from models.devices.catalog import Catalog, GpuModel
from models.devices.nvidia import (
    CONFIG_LABEL,
)
from models.errors import UsageError
from models.kube.nodes import Node
from models.kube.placement import label_keys
from models.plan import DRAIN_HOURS, WAITING_LABEL
from models.report import Report

UNLIMITED = 1e9
_MOST_HOURS = 1000  # keeps the factors of the integer program small

NOTHING, BATCH_WORK, LONG_BATCH_WORK, OWNERS = range(4)

Strategy = Literal["single", "mixed"]


@dataclass(frozen=True)
class GpuNode:
    node: Node
    model: GpuModel | None
    model_name: str
    strategy: Strategy
    cards: tuple[Layout, ...]
    physical: NodeCards
    fixed: str | None = None  # why its layout stays, to follow the node's name
    shared: bool = False  # its devices are time-shared, or given by DRA: nothing is planned onto it
    cores: float = UNLIMITED  # left for the pods that the plan places
    memory_gib: float = UNLIMITED
    pods: int = 0  # that hold a GPU now
    has_other_pods: bool = False  # some of them are outside the report
    stateful_pods: int = 0  # those of them that are training runs or notebooks
    batch_work: tuple[str, ...] = ()  # the workloads on it that cannot be evicted, but end by themselves
    is_waited_for: bool = False  # waiting pods would take the cards that the plan's stops free on it
    batch_hours: float = 0  # until the last of them is likely to end
    # Those that stay until their owners stop them, each with the code of what protects it.
    lasting_work: dict[str, str] = field(default_factory=dict)
    free_devices: Counter[str] = field(default_factory=Counter)  # the slices and cards that nobody holds
    held: Counter[str] = field(default_factory=Counter)  # those that pods hold

    @cached_property
    def occupied_cards(self) -> int:
        """The fewest partitioned cards that could hold the slices in use."""
        return len(fewest_cards([card for card in self.cards if card != WHOLE_CARD], self.held))

    @cached_property
    def empty_cards(self) -> int:
        """The other partitioned cards."""
        return len(self.cards) - self.cards.count(WHOLE_CARD) - self.occupied_cards

    def cards_taken(self, used: Sequence[Layout], unused: Layout | None) -> int:
        """Counts the cards that a plan tries to keep few. `unused` is None if the layout stays.

        A partitioned card is taken until its node changes. But no node is changed only to make empty cards
        whole, or to gather pods that the engine may not evict, so neither counts as a gain.
        """
        if unused is None:
            return self.occupied_cards + list(used).count(WHOLE_CARD)
        kept = self.occupied_cards if self.wait or self.has_other_pods else 0
        return kept + len(used) if unused == WHOLE_CARD else len(self.cards) - self.empty_cards

    @property
    def drain_cost(self) -> int:
        """Weighs a drain by its pods. One that would lose its work counts as ten."""
        return self.pods + 9 * self.stateful_pods

    @property
    def wait(self) -> int:
        """What a drain must wait for: NOTHING, BATCH_WORK, LONG_BATCH_WORK or OWNERS."""
        if self.lasting_work:
            return OWNERS
        if self.is_waited_for or self.batch_hours > DRAIN_HOURS:
            return LONG_BATCH_WORK
        return BATCH_WORK if self.batch_work else NOTHING

    @property
    def wait_cost(self) -> int:
        """Weighs the wait for its batch work by the hours for which it would stay cordoned."""
        return 1 + int(min(self.batch_hours, _MOST_HOURS)) if self.batch_work else 0

    @property
    def drain_order(self) -> tuple[int, int, int]:
        """Sorts the node that is better to repartition first."""
        return self.wait, self.wait_cost, self.drain_cost


def read_gpu_nodes(
    report: Report, catalog: Catalog, leave: Sequence[str], strategy: Strategy | None
) -> list[GpuNode]:
    """Reads the report's nodes, sorted by name. `strategy` holds for nodes that do not state one."""
    nodes = sorted(
        {node.name: _uncordoned(node) for node in report.nodes or ()}.values(), key=lambda node: node.name
    )
    names = [node.name for node in nodes]
    reasons: dict[str, str] = {}
    for entry in report.recommendations:
        if CONFIG_LABEL in label_keys(entry.placement):
            reason = f"is selected by a workload through its label {CONFIG_LABEL}"
            reasons |= {node.name: reason for node in nodes if node.admits(entry.placement)}
    for pattern in leave:
        if not (matches := fnmatch.filter(names, pattern)):
            raise UsageError(f"--leave {pattern} matches no node of the report.", "Check the node's name.")
        reasons |= dict.fromkeys(matches, "was named with --leave")
    assumed = strategy or ("single" if {node.strategy for node in nodes} - {None} == {"single"} else "mixed")
    return [_host(node, catalog, assumed, reasons.get(node.name)) for node in nodes]


def _uncordoned(node: Node) -> Node:
    """Removes the cordon of an `apply --plan` that is waiting, so that a new plan can use the node."""
    if WAITING_LABEL not in node.labels:
        return node
    taints = tuple(taint for taint in node.taints if taint.get("key") != "node.kubernetes.io/unschedulable")
    return node.model_copy(update={"unschedulable": False, "taints": taints})


def _host(node: Node, catalog: Catalog, strategy: Strategy, reason: str | None) -> GpuNode:
    cards = cards_of(node, catalog)
    fixed = "shares its cards among pods" if cards.is_shared else cards.why_fixed
    return GpuNode(
        node=node,
        model=cards.model,
        model_name=cards.model_name,
        strategy=node.strategy if node.strategy in ("single", "mixed") else strategy,
        cards=cards.layouts,
        physical=cards,
        fixed="hands out its GPUs through DRA" if node.dra_gpus else fixed or reason,
        shared=cards.is_shared or node.only_dra,
    )
