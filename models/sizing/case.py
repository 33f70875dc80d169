"""One workload over one window, with the notes that the rules make on the way to its sizes."""

from dataclasses import dataclass, field

from models.findings import Finding, FindingCode
from models.report import Alternative, Outcome
from models.sizes import ModelName, Resource
from models.sizing.options import Options
from models.sizing.policy import Policies
from models.sizing.timeline import Timeline
from models.usage.snapshot import Snapshot
from models.usage.workloads import Workload

EVERYTHING: tuple[Resource, ...] = ("gpu", "cpu", "memory")


@dataclass
class Case:
    workload: Workload
    snapshot: Snapshot
    options: Options
    policies: Policies
    timeline: Timeline
    findings: list[Finding]
    sizes_only: bool = False  # a term: whatever only informs may be skipped
    steps: list[tuple[Resource, ModelName | None, str]] = field(default_factory=list)
    alternatives: list[Alternative] = field(default_factory=list)
    outcomes: dict[ModelName, Outcome] = field(default_factory=dict)
    restarted: dict[str, Timeline] = field(default_factory=dict)  # by aspect, where its history starts anew
    idle_hours: float | None = None

    def history(self, aspect: str) -> Timeline:
        """The history that still describes `cpu`, `memory`, `gpu` or `gpu memory`."""
        return self.restarted.get(aspect, self.timeline)

    def find(self, code: str, message: str, keeps: tuple[Resource, ...] = ()) -> None:
        self.findings.append(Finding(code=code, message=message, keeps=keeps))

    def step(self, resource: Resource, text: str, model: ModelName | None = None) -> None:
        self.steps.append((resource, model, text))

    def has(self, *codes: str) -> bool:
        return any(finding.code in codes for finding in self.findings)

    def distrusts(self, resource: Resource) -> bool:
        """Whether so many of its samples were impossible that the rest say nothing."""
        return any(each.code == FindingCode.BAD_SAMPLES and resource in each.keeps for each in self.findings)

    def held_by(self, resource: Resource) -> str | None:
        """The code of the first finding that forbids the resource to shrink."""
        return next((finding.code for finding in self.findings if resource in finding.keeps), None)
