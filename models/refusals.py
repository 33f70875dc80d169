"""Why a change is not made, or did not hold. Programs and tests go by the code, never by the words."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from models.errors import RightsizerError


class Code(StrEnum):
    """docs/engine.md explains each of these, and a test compares the two lists."""

    # It was not asked for, or there is nothing to do.
    NOT_OPTED_IN = "not-opted-in"
    NOTHING_TO_DO = "nothing-to-do"
    GONE = "gone"
    NOT_RUNNING = "not-running"
    NO_GAIN = "no-gain"
    # Its pods are protected.
    IGNORED = "ignored"
    DO_NOT_DISRUPT = "do-not-disrupt"
    DISRUPTION_BUDGET = "disruption-budget"
    NOTEBOOK = "notebook"
    BATCH_WORK = "batch-work"
    DISTRIBUTED = "distributed"
    OUTAGE = "outage"
    LOSES_WORK = "loses-work"
    QUEUED = "queued"
    NO_CONTROLLER = "no-controller"
    PINNED = "pinned"
    UNREQUESTED_GPU = "unrequested-gpu"
    # The change could not be made, or would not last.
    CANNOT_RESIZE = "cannot-resize"
    CANNOT_STOP = "cannot-stop"
    HUB_UNAVAILABLE = "hub-unavailable"
    UNKNOWN_TO_HUB = "unknown-to-hub"
    CANNOT_REPARTITION = "cannot-repartition"
    CHILD = "child"
    GITOPS = "gitops"
    AUTOSCALED = "autoscaled"
    # The evidence is not enough.
    CHANGED_SINCE_REPORT = "changed-since-report"
    LOW_CONFIDENCE = "low-confidence"
    UNCHECKED = "unchecked"
    OTHER_ADDRESS = "other-address"
    MODEL_SERVER = "model-server"
    IN_USE = "in-use"
    TELEMETRY_GAP = "telemetry-gap"
    BAD_ANNOTATION = "bad-annotation"
    OLD_WARNING = "old-warning"
    UNDELIVERED = "undelivered"
    # The new pods could not run.
    NOT_OFFERED = "not-offered"
    NOT_ISOLATED = "not-isolated"
    NO_ROOM = "no-room"
    TOO_BUSY = "too-busy"
    HELD_BY_OLD_POD = "held-by-old-pod"
    NOT_ADMITTED = "not-admitted"
    OPEN_QUOTAS = "open-quotas"
    # It is not its turn.
    UNDER_WAY = "under-way"
    OVER_BUDGET = "over-budget"
    OVER_LIMIT = "over-limit"
    OUTSIDE_WINDOW = "outside-window"
    RESTING = "resting"
    BACKING_OFF = "backing-off"
    CONFLICT = "conflict"
    # It was tried, and did not hold.
    OOM_KILLED = "oom-killed"
    CRASH_LOOPING = "crash-looping"
    POD_FAILED = "pod-failed"
    WRONG_SIZE = "wrong-size"
    WRONG_IMAGE = "wrong-image"
    TIMED_OUT = "timed-out"
    REVERTED_BY_OTHERS = "reverted-by-others"
    MIG_MANAGER_FAILED = "mig-manager-failed"
    NOT_AS_MEANT = "not-as-meant"
    FORBIDDEN = "forbidden"
    ERROR = "error"


@dataclass(eq=False)
class Refusal(RightsizerError):
    """One workload or node is left alone, for a reason. The run goes on to the next."""

    code: Code
    cause: str
    fix: str = ""
    clears_soon: bool = False
    """It should go by itself within minutes, so a run may wait for that."""
    retry_at: datetime | None = None

    def __post_init__(self) -> None:
        super().__init__(self.cause, self.fix)

    def explaining(self, what: str) -> "Refusal":
        """Makes this the lasting reason for something else, with the same code, fix and time to try again."""
        return Refusal(self.code, f"{what} {self.cause}", self.fix, retry_at=self.retry_at)
