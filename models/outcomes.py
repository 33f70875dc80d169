"""What became of each action in one run of the engine, and the record of one pass of `reconcile`.

These are stored formats. Add fields with defaults; never rename, remove or redefine one.
"""

from datetime import timedelta
from enum import StrEnum
from typing import Literal

from pydantic import AwareDatetime, Field

from models.refusals import Code
from models.values import Json, Value

Action = Literal["resize", "stop-idle", "repartition", "quota", "layouts", "undo", "publish"]

STUCK_AFTER = timedelta(hours=1)  # several times as long as a rollout or a MIG manager may take


class Phase(StrEnum):
    PROPOSED = "proposed"  # a dry run would begin it
    ANNOUNCED = "announced"  # its owner has just been warned
    WAITING = "waiting"  # for a grace period or for batch work, from run to run
    DRAINING = "draining"
    VERIFYING = "verifying"  # written, and its effect is not seen yet
    DONE = "done"
    REVERTING = "reverting"
    REVERTED = "reverted"
    CANCELLED = "cancelled"  # a warning or a cordon was taken back
    FAILED = "failed"
    REFUSED = "refused"
    UNCHANGED = "unchanged"

    @property
    def is_under_way(self) -> bool:
        return self in (Phase.DRAINING, Phase.VERIFYING, Phase.REVERTING)


class Outcome(Value):
    """Where one action stands at the end of a run."""

    action: Action
    namespace: str | None
    kind: str
    name: str
    phase: Phase
    code: Code | None = None
    """Why it was not taken, or did not hold."""
    message: str = ""
    fix: str = ""
    waits_for: str | None = None
    retry_at: AwareDatetime | None = None
    diff: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    patch: tuple[Json, ...] = Field(default=(), exclude_if=lambda patch: not patch)
    """For what Git manages: the change to its manifest, as a JSON Patch."""
    since: AwareDatetime | None = Field(default=None, exclude_if=lambda time: time is None)
    """In a pass: the first of the passes in a row that left it just so."""

    @property
    def key(self) -> tuple[Action, str | None, str, str]:
        return self.action, self.namespace, self.kind, self.name


class Outcomes(Value):
    schema_version: Literal[1] = 1
    dry_run: bool
    outcomes: tuple[Outcome, ...]
    summary: tuple[str, ...] = ()
    """In words: the cards that are freed and, of a plan, what has still to move."""


class Pass(Outcomes):
    """One pass of `reconcile`: what it prints as JSON, and leaves in the store."""

    started_at: AwareDatetime
    actions: tuple[str, ...] = ()
    """Those that the policy enabled."""
    errors: tuple[str, ...] = ()
    """What kept a part of the pass from running, such as a Prometheus that was down."""
    report: str | None = None
    """The name of its report's file in the store."""
    last_acted_at: AwareDatetime | None = None
    """The start of the latest pass that had --yes and a report, which may be this one."""
    last_changed: dict[str, AwareDatetime] = Field(default_factory=dict)
    """When a pass last changed each node or size, by `Kind namespace/name`. It goes from pass to pass."""

    @property
    def events(self) -> list[Outcome]:
        """Lists what happened in this pass, as against what was declined or stayed as it was."""
        quiet = (Phase.PROPOSED, Phase.REFUSED, Phase.UNCHANGED)
        return [
            each
            for each in self.outcomes
            if each.phase not in quiet and each.since == self.started_at and each.action != "publish"
        ]

    @property
    def stuck(self) -> list[Outcome]:
        """Lists the actions that should have gone on by now, and will not without a person."""
        return [
            each
            for each in self.outcomes
            if each.phase.is_under_way or each.phase == Phase.FAILED or each.code == Code.UNDELIVERED
            if each.since and self.started_at - each.since >= STUCK_AFTER
        ]
