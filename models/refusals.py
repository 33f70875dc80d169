"""Why a change is not made, or did not hold. Programs and tests go by the code, never by the words."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from models.errors import RightsizerError


class Code(StrEnum):
    """The reasons that this release gives. docs/reference.md is written from the text below."""

    # It was not asked for, or there is nothing to do.
    NOT_OPTED_IN = "not-opted-in"
    """It is neither named nor annotated for this command."""
    NOTHING_TO_DO = "nothing-to-do"
    """It is already as it should be."""
    GONE = "gone"
    """It no longer exists."""
    NOT_RUNNING = "not-running"
    """It is not running."""
    NO_GAIN = "no-gain"
    """`reconcile` restarts no service, and changes no node, without a lasting gain."""

    # Its pods are protected.
    IGNORED = "ignored"
    """It, its pods or its namespace is annotated `gpu-rightsizer/ignore` or `ignore-until`."""
    DO_NOT_DISRUPT = "do-not-disrupt"
    """An annotation such as `karpenter.sh/do-not-disrupt` protects its pods."""
    DISRUPTION_BUDGET = "disruption-budget"
    """A PodDisruptionBudget protects its pods."""
    NOTEBOOK = "notebook"
    """It is a notebook that is not stopped."""
    BATCH_WORK = "batch-work"
    """It is a job that is not suspended."""
    DISTRIBUTED = "distributed"
    """Its pods work together, so the loss of one loses the work."""
    OUTAGE = "outage"
    """`reconcile` would leave it briefly with no ready pod. Annotate it `gpu-rightsizer/apply` to allow
    that."""
    LOSES_WORK = "loses-work"
    """The change would delete its volumes, or stop the jobs that run on it."""
    QUEUED = "queued"
    """Kueue might not admit it again, has no Workload to deactivate, or forbids the change."""
    NO_CONTROLLER = "no-controller"
    """An evicted pod would not come back."""
    PINNED = "pinned"
    """An evicted pod would come back to the same node."""
    UNREQUESTED_GPU = "unrequested-gpu"
    """Something on the node uses a GPU that it did not ask for."""

    # The change could not be made, or would not last.
    CANNOT_RESIZE = "cannot-resize"
    """Its sizes cannot be written, or would not be followed. Nothing is deleted and made anew."""
    CANNOT_STOP = "cannot-stop"
    """No field stops it and starts it again, or its operator would not follow that field."""
    HUB_UNAVAILABLE = "hub-unavailable"
    """Its JupyterHub is down, or refuses the token. The phase is `failed`, and the warning stays."""
    UNKNOWN_TO_HUB = "unknown-to-hub"
    """The hub does not name that pod as one running server's."""
    CANNOT_REPARTITION = "cannot-repartition"
    """The node or its MIG manager is not ready, its layout is undefined, or another node would change too."""
    CHILD = "child"
    """It belongs to another object, which would put it back."""
    GITOPS = "gitops"
    """Argo CD, Flux or Helm manages it, and would revert the change."""
    AUTOSCALED = "autoscaled"
    """An HPA, VPA or KEDA ScaledObject steers that request, or its replicas."""

    # The evidence is not enough.
    CHANGED_SINCE_REPORT = "changed-since-report"
    """It has another uid, spec, size or layout than in the report. Annotations do not count.

    Make a new report.
    """
    LOW_CONFIDENCE = "low-confidence"
    """The advice rests on little history."""
    UNCHECKED = "unchecked"
    """The account cannot read what would show the change to be safe."""
    OTHER_ADDRESS = "other-address"
    """The plan names another API server, and nothing shows the cluster to be the same."""
    MODEL_SERVER = "model-server"
    """It serves a model, so it should sleep or share a card instead of stopping."""
    IN_USE = "in-use"
    """It shows signs of use."""
    TELEMETRY_GAP = "telemetry-gap"
    """Its metrics are too incomplete to show that it is idle."""
    BAD_ANNOTATION = "bad-annotation"
    """Its `stop-idle-after`, or the record of its stop, makes no sense."""
    OLD_WARNING = "old-warning"
    """Its warning is over 90 days old."""
    UNDELIVERED = "undelivered"
    """Its stop is due, but no message has reached its owner. The phase is `waiting`.

    Run `notify`, or give `--warn-by-event`.
    """

    # The new pods could not run.
    NOT_OFFERED = "not-offered"
    """No node that is open to it offers the slice or the fraction."""
    NOT_ISOLATED = "not-isolated"
    """A fraction would not be kept safe from its neighbours."""
    NO_ROOM = "no-room"
    """There is no spare GPU to surge onto, or no room for all the new pods."""
    TOO_BUSY = "too-busy"
    """It would share a card that is too busy, or whose activity is unknown."""
    HELD_BY_OLD_POD = "held-by-old-pod"
    """The new pod starts first, and needs a host port, volume or place that the old one holds."""
    NOT_ADMITTED = "not-admitted"
    """A LimitRange, ResourceQuota, admission webhook or policy forbids the change."""
    OPEN_QUOTAS = "open-quotas"
    """Slices would escape a quota or strand a queue, or those cannot be listed."""

    # It is not its turn.
    UNDER_WAY = "under-way"
    """Another change must end first."""
    OVER_BUDGET = "over-budget"
    """Too many pods are being disrupted. Wait, or raise `--max-pods`."""
    OVER_LIMIT = "over-limit"
    """This run has begun as many changes as it may. Raise `--max-changes` or `--max-nodes`."""
    OUTSIDE_WINDOW = "outside-window"
    """No maintenance window is open. `retry_at` has the next."""
    RESTING = "resting"
    """`reconcile` changed it lately, and leaves it until `retry_at`."""
    BACKING_OFF = "backing-off"
    """The last try failed, and the next is at `retry_at`."""
    CONFLICT = "conflict"
    """Someone else has set a value that `undo` would (see `--on-conflict`), or keeps changing it."""

    # It was tried, and did not hold.
    OOM_KILLED = "oom-killed"
    """A new pod ran out of memory."""
    CRASH_LOOPING = "crash-looping"
    """A new pod keeps restarting."""
    POD_FAILED = "pod-failed"
    """A new pod failed."""
    WRONG_SIZE = "wrong-size"
    """A new pod came with other sizes."""
    WRONG_IMAGE = "wrong-image"
    """A new pod came with another image."""
    TIMED_OUT = "timed-out"
    """It went without progress for `--wait-timeout`, or passed a deadline of its own."""
    REVERTED_BY_OTHERS = "reverted-by-others"
    """Something took the change back. A resize is not tried again until you run `undo` or, after `kubectl
    rollout undo`, name it."""
    MIG_MANAGER_FAILED = "mig-manager-failed"
    """NVIDIA's MIG manager reported `failed`."""
    NOT_AS_MEANT = "not-as-meant"
    """The API server would not store the write as it was sent."""
    FORBIDDEN = "forbidden"
    """The API server answered 403."""
    ERROR = "error"
    """Any other error occurred."""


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
