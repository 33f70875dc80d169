"""A change of one container's size, and what came of it. Part of the report, which is a stored format."""

from typing import Literal

from pydantic import AwareDatetime, Field

from models.sizes import Resource, Size
from models.values import Value

ChangeVerdict = Literal["ok", "too-early", "regressed"]
ChangedBy = Literal["apply", "webhook", "other"]
UNSCHEDULABLE = "unschedulable"
WAITS_FOR_A_POD = "It has been given more again, but no pod runs with that yet; `kubectl describe` says why."


class Signal(Value):
    """One measure of health, before and after. Null is not measured."""

    name: str
    """`oom-kills`, `restarts`, `failed-pods`, `cpu-throttling`, `gpu-saturation`, `run-hours`,
    `run-gpu-hours`, `waiting-requests`, `latency` or `unschedulable`."""
    before: float | None = None
    after: float | None = None
    text: str
    """The two figures in a sentence."""
    worse: bool = False
    blames: tuple[Resource, ...] = ()
    """The resources whose cut made it worse. Empty if it is not worse, or something else explains it."""
    explained_by: Literal["code", "load"] | None = None
    """What else changed, where that may be why it is worse."""


class Baseline(Value):
    """What a workload held before a change, against which its saving is counted."""

    size: Size
    pods: int = 1
    """How many usually ran at once."""
    run_hours: float | None = None
    """Of batch work: the mean pod-hours of a finished run."""


class ChangeSaving(Value):
    """Over the time that the new size was in force, against the first size in the window."""

    baseline: Size
    held_hours: float
    """Measured pod-hours at the new size, with failed runs and added replicas."""
    baseline_hours: float
    """The pod-hours that the same work took at the baseline."""
    unmeasured_hours: float = 0
    """Pod-hours without telemetry. They save nothing."""
    gpu_hours: float | None = None
    """Negative where more was held. Null is unknown."""
    money: float | None = None

    def at_rates(self, before: float, after: float) -> float:
        """Gives the saving in cards or money, from what one pod holds or costs at each size.

        Hours without telemetry save nothing, but any extra cost in them counts.
        """
        unmeasured = min(before - after, 0) * self.unmeasured_hours
        return before * self.baseline_hours - after * self.held_hours + unmeasured


class SizeChange(Value):
    at: AwareDatetime
    """When the first pod ran with the new size, to the nearest 15 minutes."""
    until: AwareDatetime | None = None
    """When another size took its place. Null while it is in force."""
    before: Size
    after: Size
    by: ChangedBy = "other"
    """`other` is Git, a person, or anything else that left no record."""
    verdict: ChangeVerdict
    reason: str
    signals: tuple[Signal, ...] = ()
    restored: bool = False
    """It regressed, and what was to blame has since been raised again in a pod that runs."""
    waits: bool = Field(default=False, exclude_if=lambda waits: not waits)
    """It regressed and has been given more again, but no pod runs with that yet."""
    restore_command: str | None = None
    """Null once it is no longer in force, and where only an edit by hand can restore it."""
    saving: ChangeSaving | None = None
    """Null where nothing can be counted yet."""
    cards_before: tuple[str, ...] | None = None
    """The physical cards that it was on at once, as `node/index` or a UUID. Null without GPU telemetry."""
    cards_after: tuple[str, ...] | None = None

    @property
    def needs_restoring(self) -> bool:
        return self.verdict == "regressed" and not self.restored

    @property
    def blamed(self) -> tuple[Resource, ...]:
        return tuple(dict.fromkeys(resource for signal in self.signals for resource in signal.blames))
