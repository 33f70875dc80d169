"""What a back-test found. Its JSON form is a stored format: add fields with defaults, and change none.

Slowdown is not scored.
"""

from typing import Literal

from pydantic import AwareDatetime, Field

from models.findings import Finding
from models.kube.owners import OfContainer
from models.report import Confidence, Period
from models.sizes import ModelName, Size
from models.values import Value

Rule = Literal["cost", "performance", "kruize-cost", "kruize-performance", "krr", "vpa"]
RULE_TITLES: dict[Rule, str] = {
    "cost": "Cost",
    "performance": "Performance",
    "kruize-cost": "Kruize cost",
    "kruize-performance": "Kruize performance",
    "krr": "KRR",
    "vpa": "VPA",
}


class CpuScore(Value):
    workloads: int = 1
    cores: float
    """Requested, for one replica of each workload."""
    demand_core_hours: float
    unmet_core_hours: float
    """Demand above the request."""
    unmet_share: float


class MemoryScore(Value):
    workloads: int = 1
    gib: float
    """The limit, for one replica of each workload."""
    overruns: int
    """The workloads that passed it at least once, or were OOM-killed at a limit as high."""


class GpuScore(Value):
    workloads: int = 1
    cards: float
    """A slice counts as the larger of its shares of the card's compute and memory."""
    below_seen_peak: int
    """The workloads given less GPU memory than they had already used."""
    overruns: int
    """The workloads that later used more GPU memory than they were given."""


class Score(Value):
    """Of one workload, or summed over many. Null where a resource was not scored, or the rule has none."""

    cpu: CpuScore | None = None
    memory: MemoryScore | None = None
    gpu: GpuScore | None = None

    @property
    def overrun(self) -> bool:
        return any(part.overruns for part in (self.memory, self.gpu) if part)


class Peaks(Value):
    cpu_cores: float | None = None
    memory_bytes: int | None = None
    gpu_memory_mib: float | None = None
    oom_killed_at_bytes: int | None = None
    """The highest limit at which it was killed for lack of memory."""


class Trial(OfContainer):
    """One workload: what each rule advised on the earlier part, and how that fared in the later one."""

    confidence: Confidence
    """Of our advice, as it was at the end of the earlier part."""
    sized_on: Period
    scored_on: Period
    earlier: Peaks
    later: Peaks
    sizes: dict[Rule, Size]
    scores: dict[Rule, Score]


class RunScore(Value):
    """Of batch runs, each at the size that was advised when it began."""

    runs: int = 1
    killed: int
    """Those that passed their memory limit or their GPU's memory."""
    gib_hours: float
    """The limit times each pod's running time. A killed run is charged again, at its owner's size."""
    requested_gib_hours: float | None = None
    """At the sizes that they really had; null if any of those is unknown."""


class RunTrial(OfContainer):
    """One batch workload, scored run by run."""

    runs: int
    """All of them, with those that came too early to be sized."""
    scores: dict[Rule, RunScore]


class ConfidenceScore(Value):
    confidence: Confidence
    workloads: int
    """Those whose memory or GPU memory was scored."""
    overruns: dict[ModelName, int]
    """Those that passed either."""


Division = Literal["mig", "fractions"]


class PackingScore(Value):
    """What a plan frees when it divides cards in one way, and how the pods that it moves fare later."""

    model: ModelName
    division: Division
    cards: int
    cards_freed: int
    moved: int
    overruns: int
    """The moved pods that later used more GPU memory than they were given."""


class Backtest(Value):
    schema_version: Literal[1] = 1
    generated_at: AwareDatetime | None = None
    source: Literal["cluster", "files", "demo"] = "cluster"
    """`demo` is synthetic data."""
    split: str
    """How each workload's history was divided, in words."""
    totals: dict[Rule, Score]
    by_confidence: tuple[ConfidenceScore, ...] = ()
    left_out: dict[str, int] = Field(default_factory=dict)
    """The number of workloads, by reason."""
    findings: tuple[Finding, ...] = ()
    workloads: tuple[Trial, ...] = ()
    run_totals: dict[Rule, RunScore] = Field(default_factory=dict)
    run_by_run: tuple[RunTrial, ...] = ()
    packing: tuple[PackingScore, ...] = ()
    """Of the services that hold one whole card."""
