"""A plan: what `plan` writes, and `apply --plan` and the dashboard read.

Its JSON form is a stored format. Add fields with defaults; never rename, remove or redefine one.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

from pydantic import AwareDatetime, Field

from models.findings import Finding
from models.kube.owners import OfContainer, Target
from models.refusals import Code
from models.report import FlagValue, Period, ScaleToZero
from models.sizes import Gpu, ModelName, Size
from models.values import Json, Value

WHOLE = "whole"
"""Stands in for a profile where the card is not partitioned."""

FRACTION = "fraction"
"""Stands in for a profile where a scheduler divides the card among pods."""

WAITING_LABEL = "gpu-rightsizer/waiting"
"""On a node that `apply --plan` keeps cordoned until its batch work ends. Plans take it as schedulable."""


DRAIN_HOURS = 12
"""How long a node stays cordoned for its batch work by default, which is half of a plan's --max-age."""


class Card(Value):
    index: int
    profiles: dict[str, int] = Field(default_factory=dict)
    """Instances by profile; empty on an unpartitioned card."""
    in_use: bool = False
    """A partitioned card is, however empty."""
    fractions: int = Field(default=0, exclude_if=lambda pods: not pods)
    """How many pods share it under HAMi, KAI or Run:ai."""


def devices_of(cards: Iterable[Card]) -> Counter[str]:
    """Counts what the cards offer, by profile."""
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
    waits_for: tuple[str, ...] = ()
    """The workloads that must end or be stopped before it can change."""
    wait_hours: int = 0
    """How long its batch work is likely to go on, judged by how long such work has run."""
    labels: dict[str, str] = Field(default_factory=dict)
    """The labels to set; `nvidia.com/mig.config` names a layout in `mig_parted_config`."""


class Move(OfContainer):
    """A container whose GPU request changes: to a fraction, or to a slice once that exists."""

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
    pods: int = 1
    """How many of its pods run at the peak."""
    rolls: bool = False
    """Whether it is a service, whose rollouts may start a pod before they stop one."""
    wave: int = Field(default=0, exclude_if=lambda wave: not wave)
    """Moves to fractions pack best if those of one wave start together, once the wave before has ended."""
    queue: str | None = None
    """Its Kueue LocalQueue."""
    flag: FlagValue | None = Field(default=None, exclude_if=lambda flag: flag is None)
    """From `--accept lower-reservation`: it is set in the same write as the GPU."""
    request_slowdown: float | None = Field(default=None, exclude_if=lambda factor: factor is None)
    """As in the report's outcome."""
    scale_to_zero: ScaleToZero | None = Field(default=None, exclude_if=lambda how: how is None)


class IdleWorkload(Value):
    """A workload whose cards the plan counts as free, since `reclaim` can stop it."""

    namespace: str
    kind: str
    name: str
    nodes: tuple[str, ...] = ()


class KeptWhole(OfContainer):
    """A container that gets no fraction, though the report has one for it."""

    code: Code
    cause: str
    fix: str = ""


class QuotaChange(Value):
    """One number in a ResourceQuota's `spec.hard`, or one `nominalQuota` of a ClusterQueue or Cohort."""

    kind: Literal["ResourceQuota", "ClusterQueue", "Cohort"]
    namespace: str | None = None
    name: str
    flavor: str | None = None
    resource: str
    before: str | int | None = None
    """As it was spelt; null where the resource had no limit."""
    after: int

    @property
    def title(self) -> str:
        return f"{self.kind} {'/'.join(filter(None, (self.namespace, self.name)))}"

    def describe(self, undone: bool = False) -> str:
        what = f"{self.resource} in flavor {self.flavor}" if self.flavor else f"requests.{self.resource}"
        before = "(unset)" if self.before is None else self.before
        return f"{what}: {self.after} -> {before}" if undone else f"{what}: {before} -> {self.after}"


class QueueNeed(Value):
    """What those workloads of a ClusterQueue that can use the same flavors need after the plan."""

    queue: str | None
    """Null for pods that Kueue does not queue, and that take slices on the flavors' nodes."""
    flavors: tuple[str, ...]
    resource: str
    peak: int = Field(ge=0)
    """The most devices that they hold at one time."""
    largest: int = Field(default=0, ge=0)
    """The most that Kueue must admit all at once, for `workload` at its present or its planned size."""
    workload: str = ""


class Gain(Value):
    """The whole cards that a plan frees, by who must act. A negative number is cards taken."""

    installed: int
    by_engine: int
    """What `reclaim` and `apply --plan` would free by themselves, of workloads that are named or opted in."""
    by_git: int
    """What a commit to the manifests would free besides."""
    by_owners: int
    """What takes a person: a notebook's restart, a job's next run, a node that the engine cannot empty."""
    for_waiting: int
    """The cards that waiting pods would take at once. `gpus_after` counts them as in use."""
    idle_kept: int
    """Held by idle workloads that the plan does not stop."""
    opted_out: int
    """Held by workloads that have opted out of advice."""


class Plan(Value):
    schema_version: Literal[1] = 1
    generated_at: AwareDatetime | None = None
    """The report's, as are `source`, `cluster`, `window` and `policy`."""
    source: Literal["cluster", "files", "demo"] = "cluster"
    cluster: str | None = None
    window: Period | None = None
    policy: Literal["default", "kruize"] = "default"
    model: ModelName = "performance"
    namespaces: tuple[str, ...] | None = None
    """Those of the report. Null in plans of the first release."""
    gpus_before: int
    gpus_after: int
    """These two count the physical cards in use by the pods that run now. Without `gain` they are peaks."""
    gpus_held: int | None = None
    """The cards in use when the report was made; null on example nodes."""
    gpus_at_peak: int | None = None
    """The cards in use after the plan, once all that ran together in the window, and all that waits, runs."""
    gain: Gain | None = None
    """Null on example nodes, and where only the window's past has pods with a GPU."""
    nodes: tuple[NodePlan, ...]
    mig_parted_config: str
    moves: tuple[Move, ...] = ()
    other_changes: tuple[Move, ...] = ()
    """Accepted alternatives that leave the GPU request as it is, so that `planned` is `current`."""
    not_shared: tuple[KeptWhole, ...] = ()
    order: tuple[str, ...] = ()
    """The changed nodes, emptiest first."""
    steps: tuple[str, ...] = ()
    accepted: tuple[str, ...] = ()
    """The types from `--accept` that it takes as changes."""
    idle: tuple[IdleWorkload, ...] = ()
    slices_today: dict[str, dict[str, int]] = Field(default_factory=dict)
    """By namespace and resource, the slices that workloads ask for before the plan. New limits count them."""
    queue_needs: tuple[QueueNeed, ...] = ()
    queue_namespaces: tuple[str, ...] = ()
    """The namespaces that `queue_needs` counts in full. A queue that serves any other is never lowered."""
    stranded_queues: tuple[str, ...] = ()
    """The ClusterQueues and Cohorts whose jobs the plan would strand. With any, `apply --plan` refuses."""
    quota_changes: tuple[QuotaChange, ...] = ()
    resource_quotas: tuple[Json, ...] = ()
    """The ResourceQuotas that `quota_changes` concern, with the changes made."""
    kueue: tuple[Json, ...] = ()
    """The same for ClusterQueues and Cohorts, after any ResourceFlavors that the new layouts need."""
    hardware_profiles: tuple[Json, ...] = ()
    """An Open Data Hub HardwareProfile for each new slice."""
    findings: tuple[Finding, ...] = ()
