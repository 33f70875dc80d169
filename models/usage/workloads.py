"""All that sizing knows of one container of a top owner, and the Snapshot that holds a namespace's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property

from models.devices.claims import GpuClaim
from models.devices.nvidia import GKE_ACCELERATOR_LABEL
from models.findings import Finding
from models.kube.admission import Constraints
from models.kube.disruption import ChangedThrough
from models.kube.fingerprints import Fingerprint
from models.kube.nodes import Node
from models.kube.opt_outs import IGNORE_ANNOTATION
from models.kube.owners import Lifecycle, Pool, Target, WorkloadKey
from models.kube.placement import Placement
from models.kube.pod_resources import Amounts, Resources
from models.kube.waits import Waiting
from models.kube.waking import Waker
from models.size_changes import ChangedBy
from models.sizes import Gpu, Resource, Size
from models.usage.buckets import Reading, Usage, Window


@dataclass(frozen=True)
class ContainerCommand:
    """What the container runs. Arguments and variables can hold secrets: never report or store them."""

    image: str = ""
    arguments: tuple[str, ...] = field(default=(), repr=False)  # command and args, or a serving runtime
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    owner_fields: Mapping[str, str] = field(default_factory=dict, repr=False)  # such as numProcPerNode
    shared_memory_bytes: int | None = None  # sizeLimit of its memory-backed emptyDirs; 0 if unlimited
    referenced_variables: frozenset[str] = frozenset()
    """Those whose value is elsewhere, as in a Secret or a ConfigMap. They are empty in `environment`."""


@dataclass(frozen=True)
class Device:
    """A GPU or one of its MIG slices."""

    uuid: str  # the card's, also on a slice
    instance: str = ""  # GPU_I_ID
    model_name: str = ""  # as DCGM or nvidia-smi spells it
    profile: str | None = None
    node: str = ""
    index: str = ""
    vgpu: str = ""  # set by the exporter for each pod on a shared card
    own: bool = False  # the figures are of the pod's own processes, whoever else is on the card


@dataclass(frozen=True)
class DeviceUsage:
    device: Device
    usage: Usage  # already clipped to the time that its container ran
    shared: bool = False  # the figures are a shared card's, not this pod's own


@dataclass(frozen=True)
class PodUsage:
    """One container in one pod. `usage` has RUNNING_SECONDS wherever it or its devices have use."""

    pod: str
    usage: Usage
    devices: tuple[DeviceUsage, ...] = ()
    node: str | None = None
    run: str | None = None  # the Job or other one-off run that the pod belonged to
    size: Size | None = None  # what this pod asked for, where known
    restarts: int = 0  # over the pod's whole life, where known
    waiting_reason: str | None = None  # as of now, such as CrashLoopBackOff
    waiting_since: float | None = None  # if it is waiting now: when its node took the pod, in epoch seconds
    exit_code: int | None = None  # of its last termination
    failed: bool = False  # it ended in an error, even if the exit code is unknown
    start_missed: bool = False  # it was, or may have been, running before its first sample
    ended: bool | None = None  # None where the API server does not say
    fingerprint: Fingerprint | None = None  # of a one-off run
    bound: bool = False  # the API server shows it on a node now, where it holds its requests


@dataclass(frozen=True)
class Change:
    """The image, arguments or card changed. Whether usage changed too is for sizing to judge."""

    last_old_bucket: int
    what: str  # "the image changed from a to b"


@dataclass(frozen=True)
class RecordedChange:
    """A change of size of which `apply` or the webhook left a record."""

    by: ChangedBy
    at: datetime
    before: Size
    after: Size


@dataclass(frozen=True)
class RecordedStop:
    """A stop by `reclaim` or, where it `sleeps`, a scaling to zero that `apply` allowed."""

    at: datetime
    pods: int  # of this container's role
    sleeps: bool = False
    gpu_model: str | None = None


@dataclass(frozen=True)
class Member:
    """One object behind an entry that has not ended: the owner itself, or one run of a pool."""

    owner: str | None = None
    stop_at: datetime | None = None
    would_stop: bool = True  # it meets its operator's preconditions for a stop


@dataclass(frozen=True)
class Workload:
    key: WorkloadKey
    current: Size
    pods: tuple[PodUsage, ...] = ()
    lifecycle: Lifecycle = "service"
    program: ContainerCommand = field(default_factory=ContainerCommand)
    target: Target | None = None  # None if the API server was not read, or the owner is gone
    api_group: str | None = None  # only where another group has a kind of the same name
    pool: Pool | None = None
    placement: Placement = field(default_factory=Placement)
    distributed: bool = False  # its kind makes GPU pods work together, and there are several
    whole_cores: bool = False  # its kind counts CPUs in whole cores, as Ray does
    init: bool = False  # an init container that runs to completion; sidecars are not
    start_order: int | None = None  # its place among the pod's init containers and sidecars
    pod_overhead: Amounts = field(default_factory=dict)  # what its RuntimeClass adds to each pod
    pod_budget: Resources = field(default_factory=lambda: Resources({}, {}))  # the pod's `spec.resources`
    claim: GpuClaim | None = None  # where DRA gives it its GPU
    owner: str | None = None  # the person to tell
    ignored: bool = False
    stated_weights: str | None = None  # the size of its model's weights, as its owner annotated it
    stated_latency: str | None = None  # its limit on latency, as annotated on it or else on its namespace
    ignored_by: str = IGNORE_ANNOTATION  # which annotation, and any mistake in it
    max_snooze: timedelta | None = None  # where the policy caps snoozes
    snoozed_too_long: bool = False  # it is ignored, but only by a snooze that holds off no stop
    stops: Mapping[str, RecordedStop] = field(default_factory=dict)  # by member, while they are in force
    waiting: Waiting | None = None  # of its pods, or of one of its runs
    changed_by: ChangedThrough | None = None
    stop_at: datetime | None = None  # when `reclaim` has warned that it will stop the owner
    members: Mapping[str, Member] = field(default_factory=dict)  # by name
    runs_notebook: bool = False  # whatever its kind, as Jupyter in a Deployment does
    last_activity: datetime | None = None  # by the notebook's own account
    called_through: str | None = None  # "the Service web"
    protected_from: Mapping[str, str] = field(default_factory=dict)  # "stop": "gitops"
    waker: Waker | None = None  # what would start it again on a request
    autoscalers: Mapping[Resource, str] = field(default_factory=dict)  # "cpu": "HorizontalPodAutoscaler web"
    changes: tuple[Change, ...] = ()  # oldest first
    recorded_changes: tuple[RecordedChange, ...] = ()  # oldest first
    reading: Reading | None = None
    findings: tuple[Finding, ...] = ()  # from collection; carried into the report


def gpu_then(pod: PodUsage, asked: Gpu | None, now: Gpu | None) -> Gpu | None:
    """Works out a past pod's GPU, as its request shows no time-slicing nor, under `single`, the slice."""
    if asked and asked.is_claim and asked.share and asked.share.fraction:
        return asked
    if asked is None and now and now.is_claim:  # kube-state-metrics does not show a claim
        asked = now.model_copy(update={"profile": None})
    if asked is None or now is None:
        return asked or (now if now and (now.share or pod.devices) else None)
    same = asked.resource == now.resource
    profile = pod.devices[0].device.profile if pod.devices else now.profile if same else None
    stated = asked.share is not None and asked.share.by != "time-slicing"
    share = now.share if same and not (stated or now.scheduler) else asked.share
    return asked.model_copy(update={"profile": asked.profile or profile, "share": share})


@dataclass(frozen=True)
class Snapshot:
    namespace: str
    window: Window
    workloads: tuple[Workload, ...]
    nodes: tuple[Node, ...] | None = None  # None where nodes cannot be read
    constraints: Constraints = field(default_factory=Constraints)
    findings: tuple[Finding, ...] = ()
    queries: tuple[str, ...] = ()  # the PromQL behind the usage
    waiting: tuple[Waiting, ...] = ()
    pending: Usage | None = None  # the WAITING_CARDS of its Pending pods; None without kube-state-metrics
    listed_kinds: frozenset[str] = frozenset()  # the API server listed these, so what is missing is gone

    @cached_property
    def nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes or ()}

    @cached_property
    def node_types(self) -> tuple[Node, ...]:
        """Returns one node for each combination of card, MIG strategy, scheduler and slice sizes."""
        types = {}
        for node in self.nodes or ():
            sizes = [(label, mib) for label, mib in node.labels.items() if label.endswith(".memory")]
            types[node.product, node.strategy, node.sharing, GKE_ACCELERATOR_LABEL in node.labels, *sizes] = (
                node
            )
        return tuple(types.values())
