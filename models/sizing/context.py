"""What the sizing rules read about one workload over one window, and where they record what they decide."""

import math
from dataclasses import dataclass, field

from models.devices.schedulers import CardSharing
from models.findings import Finding, FindingCode
from models.report import Alternative, Outcome, SignOfUse, Step
from models.runtimes.parsing import DetectedRuntime
from models.sizes import ModelName, Resource
from models.sizing.policy import Options, Policies
from models.sizing.timeline import Timeline
from models.usage.workloads import Snapshot, Workload


@dataclass
class SizingContext:
    workload: Workload
    snapshot: Snapshot
    options: Options
    policies: Policies
    timeline: Timeline
    runtimes: list[DetectedRuntime]
    findings: list[Finding]
    sizes_only: bool = False  # of a part of the history: whatever only informs may be skipped
    steps: list[Step] = field(default_factory=list)
    alternatives: list[Alternative] = field(default_factory=list)
    outcomes: dict[ModelName, Outcome] = field(default_factory=dict)
    restarted: dict[str, Timeline] = field(default_factory=dict)  # by aspect, where its history starts anew
    latency_limit: float = math.inf  # in seconds, as is the next
    latency_on: dict[str | None, float] = field(default_factory=dict)  # by profile; None is the whole card
    sharing: CardSharing | None = None  # the scheduler that would share its card
    idle_hours: float | None = None
    unused_hours: float | None = None  # these two are set with `idle_hours`
    sign_of_use: SignOfUse | None = None

    def for_sizes_in(self, timeline: Timeline) -> "SizingContext":
        """Returns a fresh context for a part of the history, such as a term or one run."""
        fixed = (self.workload, self.snapshot, self.options, self.policies)
        return SizingContext(*fixed, timeline, self.runtimes, list(self.workload.findings), sizes_only=True)

    def history(self, aspect: str) -> Timeline:
        """Returns the history that still describes `cpu`, `memory`, `gpu` or `gpu memory`."""
        return self.restarted.get(aspect, self.timeline)

    def add_finding(self, code: str, message: str, *keeps: Resource) -> None:
        """Records a finding, and forbids the rules that follow to shrink the resources in `keeps`."""
        self.findings.append(Finding(code=code, message=message, keeps=keeps))

    def add_step(self, resource: Resource, text: str, model: ModelName | None = None) -> None:
        """Records a line for `explain`."""
        if not self.sizes_only:
            self.steps.append(Step(resource=resource, model=model, text=text))

    def has(self, *codes: str) -> bool:
        return any(finding.code in codes for finding in self.findings)

    def blocking_findings(self, resource: Resource) -> list[str]:
        """Returns the codes of the findings that forbid the resource to shrink, in the order found."""
        return list(dict.fromkeys(finding.code for finding in self.findings if resource in finding.keeps))

    def blocking_finding(self, resource: Resource) -> str | None:
        return next(iter(self.blocking_findings(resource)), None)

    def has_bad_samples(self, resource: Resource) -> bool:
        """Tells whether so many of a resource's samples were impossible that the rest say nothing."""
        return FindingCode.BAD_SAMPLES in self.blocking_findings(resource)
