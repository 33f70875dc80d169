"""A coded remark on a workload or a report. docs/findings.md lists each code with its remedy."""

from enum import StrEnum

from models.sizes import Resource
from models.values import Value


class FindingCode(StrEnum):
    """The codes that this release gives. Scripts depend on them, so none is ever renamed."""

    # History
    WAITING = "waiting"
    TOO_LITTLE_DATA = "too-little-data"
    SNAPSHOT_ONLY = "snapshot-only"
    METRICS_MISSING = "metrics-missing"
    PARTIAL_DATA = "partial-data"
    BAD_SAMPLES = "bad-samples"
    SHORT_HISTORY = "short-history"
    SHORT_RUNS = "short-runs"
    WORKLOAD_CHANGED = "workload-changed"
    NO_START_OBSERVED = "no-start-observed"

    # CPU and memory
    REGRESSED = "regressed"
    REGRESSED_BEFORE = "regressed-before"
    CRASH_LOOPING = "crash-looping"
    OOM_KILLED = "oom-killed"
    KILLED = "killed"
    CPU_STARVED = "cpu-starved"
    CPU_THROTTLED = "cpu-throttled"
    MEMORY_CACHE = "memory-cache"
    SHARED_MEMORY = "shared-memory"
    QOS_CHANGES = "qos-changes"
    POD_LEVEL_RESOURCES = "pod-level-resources"
    RUNTIME_SETTING = "runtime-setting"
    MEMORY_GROWING = "memory-growing"
    NOT_RUNNING = "not-running"
    AUTOSCALED = "autoscaled"
    MILLI_BYTES = "milli-bytes"
    LATENCY_UNCHECKED = "latency-unchecked"
    IGNORED = "ignored"

    # GPU
    GPU_METRICS_MISSING = "gpu-metrics-missing"
    SIGNALS_DISAGREE = "signals-disagree"
    GPU_IDLE = "gpu-idle"
    GPU_UNUSED = "gpu-unused"
    GPU_MEMORY_PREALLOCATED = "gpu-memory-preallocated"
    GPU_SHARED = "gpu-shared"
    GPU_CLAIM = "gpu-claim"
    GPU_VIDEO = "gpu-video"
    GPU_GRAPHICS = "gpu-graphics"
    SLICES_UNKNOWN = "slices-unknown"
    DISTRIBUTED = "distributed"
    SEVERAL_GPU_CONTAINERS = "several-gpu-containers"
    OTHER_CARD = "other-card"
    CARD_TOO_SMALL = "card-too-small"
    UNKNOWN_GPU = "unknown-gpu"
    MIXED_GPUS = "mixed-gpus"
    NO_MIG = "no-mig"
    POSSIBLY_HUNG = "possibly-hung"
    SLICE_PLATEAU = "slice-plateau"
    SLICE_LATENCY = "slice-latency"
    GPU_FRACTION = "gpu-fraction"

    # Admission and cost
    NOT_SCHEDULABLE = "not-schedulable"
    CHANGE_RESTRICTED = "change-restricted"
    NO_SAVING_PER_RUN = "no-saving-per-run"
    SLICE_NOT_CHEAPER = "slice-not-cheaper"

    # The whole report
    NAMESPACE_FAILED = "namespace-failed"
    NOT_CHECKED = "not-checked"
    UNATTRIBUTED_GPU = "unattributed-gpu"
    MIXED_CLUSTERS = "mixed-clusters"
    STORE_DAMAGED = "store-damaged"
    SYNTHETIC_DATA = "synthetic-data"
    KRUIZE_NO_ANSWER = "kruize-no-answer"

    # Plans
    NO_NODES = "no-nodes"
    DOES_NOT_FIT = "does-not-fit"
    NODE_BUSY = "node-busy"
    NO_ROOM_TO_DRAIN = "no-room-to-drain"
    NODE_LEFT_ALONE = "node-left-alone"
    SELECTOR_NEEDED = "selector-needed"
    CUT_BUT_FREE = "cut-but-free"
    NOTHING_FREED = "nothing-freed"
    NOT_PROVED_BEST = "not-proved-best"
    FREED_AT_NEXT_START = "freed-at-next-start"
    QUOTA_HOLE = "quota-hole"
    QUOTA_TOO_LOW = "quota-too-low"
    QUEUE_STRANDED = "queue-stranded"
    STILL_WAITING = "still-waiting"
    IDLE_KEPT = "idle-kept"
    NOT_SHARED = "not-shared"


class Finding(Value):
    code: str
    """A FindingCode, or one that a later release added."""
    message: str
    """What was seen and what to do about it."""
    keeps: tuple[Resource, ...] = ()
    """The resources that get no advice, or may not shrink, because of this finding."""
    namespace: str | None = None
    """Set on a report's own findings that concern one namespace."""
