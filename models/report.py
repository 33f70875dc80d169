"""The report: the one input to the formats, the dashboard, the planner and the applier.

Its JSON form is a stored format. Add fields with defaults; never rename, remove or redefine one.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime, Field

from models.devices.claims import GpuClaim
from models.devices.schedulers import CardSharing
from models.findings import Finding, FindingCode
from models.kube.disruption import ChangedThrough
from models.kube.gpu_quotas import GpuQuotas
from models.kube.job_identity import JobIdentity
from models.kube.nodes import Node
from models.kube.obstacles import Obstacle
from models.kube.owners import Lifecycle, OfContainer, Pool, Target
from models.kube.placement import Placement
from models.kube.waits import Waiting
from models.ledger import Account
from models.size_changes import SizeChange
from models.sizes import Gpu, ModelName, Resource, Size
from models.usage.buckets import BUCKET_SECONDS, Reading
from models.values import Value

Term = Literal["short", "medium", "long"]
TERM_DAYS: dict[Term, int] = {"short": 1, "medium": 7, "long": 15}
Confidence = Literal["low", "medium", "high"]
SignOfUse = Literal["cpu", "activity", "callers", "comes-back"]


class Period(Value):
    start: AwareDatetime
    end: AwareDatetime


class Run(Period):
    """An unbroken stretch in which one pod ran, to the nearest 15 minutes."""

    pod: str
    node: str | None = None
    gpus: tuple[str, ...] = ()
    """The indexes of its cards on the node, where DCGM names them."""

    def lasts_until(self, end: datetime) -> bool:
        """Tells whether the pod still ran at the end of a window, which is known only to the last bucket."""
        return self.end > end - timedelta(seconds=BUCKET_SECONDS)


class Step(Value):
    """One step on the way to a number, in words."""

    resource: Resource
    model: ModelName | None = None
    """Null where it holds for both."""
    text: str


class TermSizes(Value):
    cost: Size
    performance: Size


class Observed(Value):
    """What was measured in the window. Null is not measured; it never means zero."""

    running_hours: float = 0
    """Summed over pods and runs."""
    waiting_hours: float = 0
    """Held on a node with the container not running, as in a crash loop. Summed likewise."""
    pods: int = 0
    runs: int | None = None
    finished_runs: int | None = Field(default=None, exclude_if=lambda count: count is None)
    """Those of `runs` that have ended without failing."""
    cpu_mean_cores: float | None = None
    cpu_peak_cores: float | None = None
    memory_peak_bytes: int | None = None
    rss_peak_bytes: int | None = None
    gpu_mean_share: float | None = None
    """Of the device held, 0 to 1."""
    gpu_peak_share: float | None = None
    gpu_memory_peak_mib: float | None = None
    gpu_idle_hours: float | None = None
    """Set with `gpu-idle`."""
    unused_hours: float | None = Field(default=None, exclude_if=lambda hours: hours is None)
    """With `gpu-idle`, where another sign of use or a gap came after the GPU's work: the hours since."""
    sign_of_use: SignOfUse | None = Field(default=None, exclude_if=lambda sign: sign is None)
    """With `gpu-idle`: what shows that it is in use all the same, and must not be stopped."""
    works_on_cpu: bool = Field(default=False, exclude_if=lambda works: not works)
    """With `gpu-idle`: its CPU shows work in the last six hours, so it should give up the GPU, not stop."""
    gpu_coverage: float | None = None
    """The share of running time that has GPU telemetry."""
    gpu_silent: bool = Field(default=False, exclude_if=lambda silent: not silent)
    """It should be running, but its GPU's metrics stop before the window ends. It may be idle unseen."""
    ended_idle: bool = Field(default=False, exclude_if=lambda idle: not idle)
    """It no longer runs, and its GPU was idle for its last six hours or more."""
    start_seen: bool = False
    """Whether a container start, with any peak it brings, lies in the window."""
    reading: Reading | None = None

    @property
    def held_hours(self) -> float:
        """The hours for which its requests were set aside."""
        return self.running_hours + self.waiting_hours


class IdleObject(Value):
    """One object behind an entry, such as one Job of a pool, that has an idle GPU or a coming stop."""

    name: str
    owner: str | None = None
    unused_hours: float = 0
    """For how long nothing has shown use; zero unless its GPU is idle."""
    sign_of_use: SignOfUse | None = None
    stop_at: AwareDatetime | None = None
    gpu_model: str | None = Field(default=None, exclude_if=lambda model: model is None)
    """Of a pool's run: its own card, which need not be the entry's."""


class StoppedObject(Value):
    """One object behind an entry that we stopped, and that has not been started since."""

    name: str
    owner: str | None = None
    at: AwareDatetime


class GpuNeed(Value):
    """What a GPU must offer, headroom included. Shares are of one whole card of the present model."""

    memory_mib: float
    compute_share: float
    bandwidth_share: float | None = None


class Slowdown(Value):
    """Run time on the advised GPU over run time now: 1.25 is a quarter longer."""

    low: float
    expected: float
    high: float


class FieldValue(Value):
    path: tuple[str, ...]
    """Keys, from the object's root."""
    value: int | str


class ScaleToZero(Value):
    """How a model server can sleep between requests, and what that would have done in the window."""

    by: Literal["knative", "keda"]
    api_version: str
    kind: str
    name: str
    """The object to edit, in the entry's namespace: its own InferenceService, or a ScaledObject."""
    values: tuple[FieldValue, ...]
    """What to set there."""
    after_seconds: int
    """How long it stays awake after its last request."""
    gpu_hours_saved: float
    cold_starts: int
    """How often work came after it would have gone to sleep."""


class FlagValue(Value):
    """A number to give one of a program's flags."""

    name: str = Field(pattern=r"^--[a-z][a-z0-9_-]{0,62}$")
    value: str = Field(pattern=r"^[0-9]{1,20}(\.[0-9]{1,6})?$")


class Alternative(Value):
    """Advice for a person to weigh. It is never in a SIZE, and only `--accept` makes it a change."""

    type: Literal["fraction", "time-slicing", "gpu-type", "lower-reservation", "fewer-gpus", "scale-to-zero"]
    message: str
    gpu: Gpu | None = None
    gpu_model: str | None = None
    scale_to_zero: ScaleToZero | None = Field(default=None, exclude_if=lambda how: how is None)
    flag: FlagValue | None = Field(default=None, exclude_if=lambda flag: flag is None)
    """With `lower-reservation`: what to set, on `gpu` if there is one. Absent where it is not known."""
    change_first: str | None = Field(default=None, exclude_if=lambda name: name is None)
    """With `fewer-gpus`: the name of a setting that counts on more GPUs than would be left."""
    gpu_hours_saved: float | None = Field(default=None, exclude_if=lambda hours: hours is None)
    """What `--accept` of it would have freed in the window. Absent where that cannot take it."""
    request_slowdown: float | None = Field(default=None, exclude_if=lambda factor: factor is None)
    """As in an outcome, for `gpu`."""
    cost_gpu: Gpu | None = Field(default=None, exclude_if=lambda gpu: gpu is None)
    """With `fraction`: what the cost model takes instead of `gpu`."""
    config: str | None = Field(default=None, exclude_if=lambda text: text is None)
    """With `time-slicing`: the config for NVIDIA's device plugin."""

    @property
    def accepted_as(self) -> str:
        """The word for it in `--accept`."""
        return "share" if self.type == "fraction" else self.type


class Outcome(Value):
    """What taking one model's advice would do, over the hours that the workload ran in the window."""

    gpu_need: GpuNeed | None = None
    """Null where the GPU was not sized."""
    slowdown: Slowdown | None = None
    request_slowdown: float | None = Field(default=None, exclude_if=lambda factor: factor is None)
    """For a service: up to how many times as long one request takes on the advised GPU."""
    gpu_hours_saved: float | None = None
    """Negative where it grows."""
    money_saved: float | None = None
    run_cost: tuple[float, float] | None = None
    """Batch work: the range of one run's GPU cost, as a share of its cost now."""
    availability: Literal["now", "repartition", "blocked", "unknown"] = "unknown"
    obstacles: tuple[Obstacle, ...] = ()
    """What stands in the way, where `availability` is `repartition` or `blocked`."""


class Spend(Value):
    """GPU-hours count whole cards: an hour on a slice is its share of an hour."""

    gpu_hours_held: float | None = None
    gpu_hours_used: float | None = None
    gpu_hours_idle: float | None = None
    """Held while `gpu-idle`: freed by stopping the workload, not by resizing it."""
    money: float | None = None
    money_idle: float | None = None


class Recommendation(OfContainer):
    confidence: Confidence
    confidence_reason: str | None = Field(default=None, exclude_if=lambda reason: reason is None)
    """Why it is not `high`."""
    current: Size
    cost: Size
    performance: Size
    terms: dict[Term, TermSizes] = Field(default_factory=dict)
    observed: Observed = Field(default_factory=Observed)
    findings: tuple[Finding, ...] = ()
    gpu_model: str | None = None
    """The catalogue's id, or the card's own name if the catalogue lacks it."""
    spend: Spend = Field(default_factory=Spend)
    outcomes: dict[ModelName, Outcome] = Field(default_factory=dict)
    alternatives: tuple[Alternative, ...] = ()
    steps: tuple[Step, ...] = ()
    lifecycle: Lifecycle = "service"
    init: bool = False
    model_server: bool = False
    """It answers requests with a model, so a quiet GPU may only be waiting for one."""
    owner: str | None = None
    """Whom to tell, as an annotation or a label has it: a user's own text. Null if unknown."""
    stop_command: str | None = Field(default=None, exclude_if=lambda command: command is None)
    """What stops it, where it is idle and that is the advice."""
    reclaimed_at: AwareDatetime | None = Field(default=None, exclude_if=lambda time: time is None)
    """When `reclaim` stopped it, while it stays stopped."""
    stop_at: AwareDatetime | None = Field(default=None, exclude_if=lambda time: time is None)
    """When `reclaim` has warned that it will stop the workload."""
    idle_runs: tuple[IdleObject, ...] = Field(default=(), exclude_if=lambda runs: not runs)
    """Of a pool: those of its runs that are idle or warned, each judged by itself."""
    run_gpus: dict[str, Gpu | None] = Field(default_factory=dict, exclude_if=lambda gpus: not gpus)
    """Of a pool: the GPUs of each unfinished run that differs from `current` in them. Null is none."""
    stopped_runs: tuple[StoppedObject, ...] = Field(default=(), exclude_if=lambda runs: not runs)
    """Of a pool: those of its runs that we stopped."""
    protected_from: dict[str, str] = Field(default_factory=dict, exclude_if=lambda codes: not codes)
    """Of one with a GPU: the code with which the engine would now refuse to `evict` or to `stop` it."""
    changed_by: ChangedThrough | None = Field(default=None, exclude_if=lambda who: who is None)
    """Of one with a GPU that `apply` would not change now: whether that takes its `owner`, or `git`."""
    target: Target | None = None
    api_group: str | None = Field(default=None, exclude_if=lambda group: group is None)
    """Only where another group has a kind of the same name: `batch.volcano.sh` for Volcano's Job."""
    pool: Pool | None = None
    job: JobIdentity | None = Field(default=None, exclude_if=lambda job: job is None)
    """What its one-off runs had in common, to tell another run of them from another job."""
    placement: Placement = Field(default_factory=Placement)
    runs: tuple[Run, ...] = ()
    claim: GpuClaim | None = Field(default=None, exclude_if=lambda claim: claim is None)
    """Set where DRA gives it its GPU."""
    sharing: CardSharing | None = Field(default=None, exclude_if=lambda sharing: sharing is None)
    """The scheduler that would give it a fraction, where its GPU was sized and one is known."""
    changes: tuple[SizeChange, ...] = ()
    """Its changes of size, oldest first."""

    def size(self, model: ModelName) -> Size:
        return self.cost if model == "cost" else self.performance

    def outcome(self, model: ModelName) -> Outcome:
        return self.outcomes.get(model) or Outcome()

    def has(self, code: str) -> bool:
        return any(finding.code == code for finding in self.findings)

    @property
    def arguments_seen(self) -> bool:
        """Whether the whole spec of one of its runs was seen."""
        return self.job is not None and self.job.arguments_seen

    @property
    def arguments_unseen(self) -> bool:
        """Whether it pools runs whose whole spec was never seen, so that a name is all that matches one."""
        return self.pool is not None and not self.arguments_seen

    @property
    def should_stop(self) -> bool:
        """Whether its GPU is idle, and nothing else shows that it is in use."""
        in_use = self.model_server or self.observed.sign_of_use or self.observed.works_on_cpu
        return self.has(FindingCode.GPU_IDLE) and not in_use

    @property
    def is_doubtful(self) -> bool:
        """Whether `apply` leaves its advice to the owner, for low confidence or for its operator's rules."""
        return self.confidence == "low" or self.has(FindingCode.CHANGE_RESTRICTED)

    @property
    def was_given_up(self) -> bool:
        """Whether it was stopped or deleted while its GPU was idle. A sleeping server or a series goes on."""
        idle = self.has(FindingCode.GPU_IDLE) or self.observed.ended_idle or self.reclaimed_at is not None
        sleeps = self.waits_for_work and self.target is not None
        repeats = self.kind == "CronJob" or (self.pool is not None and len(self.pool.members) > 1)
        return idle and self.placement.replicas == 0 and not (sleeps or repeats)

    @property
    def waits_for_work(self) -> bool:
        """Whether a quiet GPU is likely to be wanted again, so that it should sleep or share a card."""
        return self.model_server or self.observed.sign_of_use in ("callers", "comes-back")

    @property
    def is_hub_server(self) -> bool:
        """Whether it is a JupyterHub's pod, whose user has the hub's pages and no command line."""
        return self.kind == "Pod" and self.lifecycle == "interactive"

    @property
    def stopped_objects(self) -> tuple[StoppedObject, ...]:
        if self.pool or self.reclaimed_at is None:
            return self.stopped_runs
        return (StoppedObject(name=self.name, owner=self.owner, at=self.reclaimed_at),)

    @property
    def idle_objects(self) -> tuple[IdleObject, ...]:
        """Lists the objects behind it that `reclaim` looks at, and whose owners hear of a stop."""
        if self.pool or not (self.has(FindingCode.GPU_IDLE) or self.stop_at):
            return self.idle_runs
        seen = self.observed
        hours = (seen.gpu_idle_hours or 0) if seen.unused_hours is None else seen.unused_hours
        sign = "cpu" if seen.works_on_cpu else seen.sign_of_use
        return (
            IdleObject(
                name=self.name, owner=self.owner, unused_hours=hours, sign_of_use=sign, stop_at=self.stop_at
            ),
        )


class Savings(Value):
    gpu_hours: float = 0
    """By resizing; the sum of the three below and of what is blocked."""
    gpu_hours_now: float = 0
    gpu_hours_after_repartitioning: float = 0
    gpu_hours_unchecked: float = 0
    gpu_hours_by_alternatives: float = 0
    """What `--accept` would free beyond `gpu_hours` and the idle hours, by each entry's best alternative."""
    money: float | None = None


class Totals(Value):
    spend: Spend = Field(default_factory=Spend)
    savings: dict[ModelName, Savings] = Field(default_factory=dict)
    gpu_hours_waiting: float | None = None
    """The whole-card hours that pods and queued jobs asked for while they waited."""


class GpusOverTime(Value):
    """The mean number of cards in each step of time. A slice is its share of a card, and null is unknown."""

    start: AwareDatetime
    step_seconds: int = Field(gt=0)
    held: tuple[float | None, ...] = ()
    used: tuple[float | None, ...] = ()
    waiting: tuple[float | None, ...] = ()


class Capacity(Value):
    """Whole physical cards of one model. One that is partitioned or time-shared is in use, however empty."""

    model: str
    installed: int
    in_use: int | None
    """Null, as are the needs, where the pods of all namespaces could not be listed."""
    needed_now: int | None
    """Those in use, and enough more for all that waits."""
    needed_after_advice: int | None
    """For what runs and waits now, with idle workloads stopped and the `performance` sizes packed."""
    beyond_quota: int = 0
    """The part of both needs that is for workloads which a quota would hold back however many cards came."""


class NamespaceSummary(Value):
    namespace: str
    totals: Totals = Field(default_factory=Totals)
    covered: Period | None = None
    """From the first time that anything ran here to the last, which may be less than the window."""
    resource_quota: dict[str, str] = Field(default_factory=dict)
    """A suggested `spec.hard`."""
    limit_range: dict[str, dict[str, str]] = Field(default_factory=dict)
    """Suggested `defaultRequest` and `default` for containers."""
    notebook_sizes: tuple[Size, ...] = ()
    queries: tuple[str, ...] = ()
    over_time: GpusOverTime | None = Field(default=None, exclude_if=lambda series: series is None)


class Prices(Value):
    """Which prices the money figures come from."""

    currency: str
    date: str
    source: str


class Report(Value):
    schema_version: Literal[1] = 1
    generated_at: AwareDatetime | None = None
    source: Literal["cluster", "files", "demo"] = "cluster"
    """`demo` is synthetic data."""
    cluster: str | None = None
    """The API server's address, where one was read."""
    policy: Literal["default", "kruize"] = "default"
    window: Period | None = None
    prices: Prices | None = None
    totals: Totals = Field(default_factory=Totals)
    findings: tuple[Finding, ...] = ()
    recommendations: tuple[Recommendation, ...]
    namespaces: tuple[NamespaceSummary, ...] = ()
    all_namespaces: bool = False
    """Whether the run asked for every namespace."""
    nodes: tuple[Node, ...] | None = None
    """The nodes that have GPUs; null where nodes could not be read."""
    waiting: tuple[Waiting, ...] = ()
    """What waited for a GPU when the report was made, the longest wait first."""
    queued: GpusOverTime | None = Field(default=None, exclude_if=lambda series: series is None)
    """As `waiting`, what Kueue's own metrics show for all its queues. Only with `all_namespaces`."""
    capacity: tuple[Capacity, ...] | None = None
    """Null where nodes could not be read."""
    ledger: tuple[Account, ...] = ()
    """Since the store began; without a store, for the window."""
    kueue_version: str | None = None
    """The version of `kueue.x-k8s.io` that the cluster serves."""
    gpu_quotas: GpuQuotas | None = None
    """The quotas and queues that a plan must change with the nodes; null where nodes could not be read."""
    shard: tuple[int, int] | None = Field(default=None, exclude_if=lambda shard: shard is None)
    """The index and the count, on one shard's part of a report."""
    shard_settings: str | None = Field(default=None, exclude_if=lambda digest: digest is None)
    """On a part, a digest of the namespaces asked for and the sizing settings. Parts must agree on it."""

    @property
    def cards_in_use(self) -> int | None:
        """The physical cards in use in the whole cluster, if its nodes and pods could be read."""
        counts = [model.in_use for model in self.capacity or ()]
        return None if not counts or None in counts else sum(filter(None, counts))

    def not_covering(self, namespaces: Iterable[str]) -> list[str]:
        """Lists those of the namespaces about which the report says nothing."""
        covered = {finding.namespace for finding in self.findings}
        covered.update(summary.namespace for summary in self.namespaces)
        covered.update(entry.namespace for entry in self.recommendations)
        return sorted(set(namespaces) - covered)


def span_of(entries: Iterable[Recommendation]) -> Period | None:
    """Returns the period from the first to the last time that any of their pods was seen running."""
    runs = [run for entry in entries for run in entry.runs]
    return Period(start=min(run.start for run in runs), end=max(run.end for run in runs)) if runs else None
