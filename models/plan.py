"""A MIG plan: what `plan` writes, and `apply --plan` and the dashboard read.

Its JSON form is a stored format. Add fields with defaults; never rename, remove or redefine one.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

from pydantic import AwareDatetime, Field

from models.findings import Finding
from models.kube.owners import Target
from models.report import Period
from models.sizes import Gpu, ModelName, Size
from models.values import Json, Value

WHOLE = "whole"
"""Stands in for a profile where the card is not partitioned."""


class Card(Value):
    index: int
    profiles: dict[str, int] = Field(default_factory=dict)
    """Instances by profile; empty on an unpartitioned card."""
    in_use: bool = False


def devices_of(cards: Iterable[Card]) -> Counter[str]:
    """What the cards offer, by profile."""
    return sum((Counter(card.profiles or {WHOLE: 1}) for card in cards), Counter())


def describe_devices(devices: Mapping[str, int]) -> str:
    return ", ".join(f"{count} x {profile}" for profile, count in sorted(devices.items())) or "no GPUs"


class NodePlan(Value):
    name: str
    gpu_model: str | None = None
    strategy: str | None = None
    gpus: tuple[Card, ...]
    gpus_before: tuple[Card, ...] = ()
    slices_needed: dict[str, int] | None = None
    """By profile, the slices that pods take at the peak, after the plan. The others are spare."""
    changed: bool = False
    labels: dict[str, str] = Field(default_factory=dict)
    """The labels to set; `nvidia.com/mig.config` names a layout in `mig_parted_config`."""


class Move(Value):
    """A container whose GPU request changes once the slices exist."""

    namespace: str
    kind: str
    name: str
    role: str | None = None
    container: str
    target: Target | None = None
    confidence: Literal["low", "medium", "high"] = "low"
    current: Gpu
    planned: Gpu
    size: Size | None = None
    """The whole size that the plan made room for, CPU and memory too."""
    start_seen: bool = False
    """As in the report's `observed`."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """What must be added to the pod to get that slice, under the `single` strategy."""
    nodes: tuple[str, ...] = ()


class Plan(Value):
    schema_version: Literal[1] = 1
    generated_at: AwareDatetime | None = None
    """The report's, as are `source`, `cluster`, `window` and `policy`."""
    source: Literal["cluster", "files", "demo"] = "cluster"
    cluster: str | None = None
    window: Period | None = None
    policy: Literal["default", "kruize"] = "default"
    model: ModelName = "performance"
    gpus_before: int
    gpus_after: int
    nodes: tuple[NodePlan, ...]
    mig_parted_config: str
    moves: tuple[Move, ...] = ()
    order: tuple[str, ...] = ()
    """The changed nodes, emptiest first."""
    steps: tuple[str, ...] = ()
    kueue: tuple[Json, ...] = ()
    findings: tuple[Finding, ...] = ()
