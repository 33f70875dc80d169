"""The synthetic cluster as a source: the Snapshots, history and diagnosis that a real one gives."""

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta

from collectors.demo import hardware
from collectors.demo.workloads import DemoWorkload, TypicalUsage, load_workloads, pod_name, pods_of, tables
from collectors.sources import Collection
from models.capacity.reasons import WaitExplainer
from models.devices.catalog import load_catalog
from models.devices.nvidia import PRODUCT_LABEL, WHOLE_GPU
from models.errors import RightsizerError
from models.findings import Finding, FindingCode
from models.kube.admission import Constraints
from models.kube.kinds import Kind, load_kinds
from models.kube.nodes import BoundPod, Node
from models.kube.owners import Pool, Target
from models.kube.placement import QUEUE_LABEL, Placement
from models.kube.waits import Waiting
from models.quantities import GIB
from models.reporting.diagnosis import Check, Diagnosis
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Reading, Window
from models.usage.history import History, Track
from models.usage.workloads import ContainerCommand, RecordedChange, Snapshot, Workload
from models.values import Json

_TENANT = "team-vision"  # read as its tenant would read it: no nodes, and no GPU metrics

SYNTHETIC = Finding(
    code=FindingCode.SYNTHETIC_DATA,
    message="This is the built-in demo cluster. Its data is synthetic: nothing here was measured.",
)
_HIDDEN_METRICS = Finding(
    code=FindingCode.GPU_METRICS_MISSING,
    message="Pods here hold GPUs, but no DCGM series is visible in this namespace. "
    "Ask an admin to scrape the exporter with honorLabels, or for the cluster-monitoring-view role.",
    keeps=("gpu",),
)


def collect_demo(namespaces: Sequence[str], window: Window, days_ago: float = 0) -> Collection:
    """Reads those namespaces of the demo, or all if none is given, as they were set up `days_ago`."""
    specs = load_workloads(days_ago)
    known = list(dict.fromkeys(spec.namespace for spec in specs))
    if unknown := [name for name in namespaces if name not in known]:
        raise RightsizerError(
            f"The demo cluster has no namespace {', '.join(map(repr, unknown))}.",
            f"It has {', '.join(known)}.",
        )
    chosen = list(namespaces) or known
    # Ending on the grid leaves no unfinished bucket, whose length would depend on the clock.
    end = math.floor(window.end / BUCKET_SECONDS) * BUCKET_SECONDS
    window = Window(end - window.seconds, end)
    nodes, kinds = _nodes(specs, chosen), load_kinds()
    return Collection(
        source="demo",
        window=window,
        snapshots=(_snapshot(name, specs, window, nodes, kinds) for name in chosen),
        nodes=nodes,
        kueue_version=hardware.KUEUE_VERSION,
        gpu_quotas=hardware.gpu_quotas(
            (name for name in chosen if name != _TENANT),
            queued={spec.namespace for spec in specs if QUEUE_LABEL in spec.labels},
        ),
        findings=(SYNTHETIC,),
    )


def _snapshot(
    namespace: str,
    specs: list[DemoWorkload],
    window: Window,
    nodes: tuple[Node, ...],
    kinds: Mapping[str, Kind],
) -> Snapshot:
    own = [spec for spec in specs if spec.namespace == namespace]
    workloads = tuple(_workload(spec, kinds[spec.kind], window) for spec in own)
    if namespace == _TENANT:
        return Snapshot(namespace, window, workloads, None, Constraints((), (), ()), (_HIDDEN_METRICS,))
    queued = any(QUEUE_LABEL in spec.labels for spec in own)
    constraints, explainer = hardware.constraints(namespace, queued), WaitExplainer(nodes, load_catalog())
    waits = (_wait(table, window) for table in tables("waiting") if table["namespace"] == namespace)
    waiting = tuple(map(explainer.explained, waits))
    return Snapshot(
        namespace, window, workloads, nodes, constraints, waiting=waiting, listed_kinds=frozenset(kinds)
    )


def _wait(table: Json, window: Window) -> Waiting:
    selector = {PRODUCT_LABEL: table["product"]} if "product" in table else {}
    wait = Waiting(
        namespace=table["namespace"],
        kind="Job",
        name=table["name"],
        resource=WHOLE_GPU,
        count=table["cards"],
        devices_per_pod=table["cards"],
        since=datetime.fromtimestamp(window.end - table["hours"] * HOUR_SECONDS, UTC),
        cpu_cores=table["cpu_cores"],
        placement=Placement(node_selector=selector, queue=table.get("queue")),
    )
    return wait.model_copy(update={"held_by": "Kueue"}) if "queue" in table else wait


def _workload(spec: DemoWorkload, kind: Kind, window: Window) -> Workload:
    pods, load = pods_of(spec, window), spec.load
    end = datetime.fromtimestamp(window.end, UTC)
    uid = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{spec.namespace}/{spec.kind}/{spec.name}"))
    target = Target(api_version=kind.api_version(), uid=uid, resource_version="1", generation=1)
    reading = Reading(cpu_cores=load.cpu_cores, memory_bytes=round(load.memory_gib * GIB))
    changed_at = end - timedelta(days=spec.replaced_days_ago or 0)
    record = RecordedChange("apply", changed_at, spec.before_rollout().size, spec.size)
    return Workload(
        recorded_changes=(record,) if spec.applied and spec.earlier else (),
        key=spec.key,
        current=spec.size,
        pods=pods,
        lifecycle=kind.lifecycle,
        program=ContainerCommand(image=spec.image, arguments=spec.arguments),
        target=None if spec.schedule else target,
        pool=Pool(members=tuple(pod.run for pod in pods if pod.run)) if spec.schedule else None,
        placement=Placement(
            replicas=0 if spec.schedule else len(spec.pods),
            queue=spec.labels.get(QUEUE_LABEL),
            labels=spec.labels,
        ),
        distributed=spec.distributed,
        whole_cores=kind.whole_cores,
        init=spec.init,
        ignored=spec.ignored,
        owner=spec.owner,
        stop_at=end + timedelta(hours=spec.stop_in_hours) if spec.stop_in_hours else None,
        autoscalers={"cpu": f"HorizontalPodAutoscaler {spec.name}"} if spec.autoscaled else {},
        reading=None if spec.scraped else reading,
        findings=tuple(_gaps(load, window)),
    )


def _gaps(load: TypicalUsage, window: Window) -> Iterator[Finding]:
    began, length = load.unscraped or (0, 0)
    if (hours := length - max(began - window.seconds / HOUR_SECONDS, 0)) > 0:
        message = (
            f"Its pods have no samples for {hours:g} hours, so a peak may be missing. Check the scrapes."
        )
        yield Finding(code=FindingCode.PARTIAL_DATA, message=message)


def _nodes(specs: list[DemoWorkload], visible: Sequence[str]) -> tuple[Node, ...]:
    """Returns each node with the pods that hold a GPU on it now."""
    occupants: dict[str, list[BoundPod]] = {name: [] for name in hardware.MACHINES}
    for spec in specs:
        size, named = spec.size, spec.namespace in visible
        if size.gpu is None or spec.schedule:
            continue
        for ordinal, pod in enumerate(spec.pods):
            bound = BoundPod(
                namespace=spec.namespace if named else None,
                pod=pod_name(spec, ordinal) if named else None,
                cpu_cores=size.reserved_cores or 0,
                memory_bytes=size.reserved_bytes or 0,
                gpus={size.gpu.resource: size.gpu.count},
            )
            occupants[pod.node].append(bound)
    return tuple(hardware.node(name, held) for name, held in occupants.items())


def history_of(snapshot: Snapshot, window: Window) -> History:
    tracks = []
    for workload in snapshot.workloads:
        container = workload.key.container
        for pod in workload.pods:
            tracks.append(Track(pod.pod, container, workload.program.image, None, pod.usage.within(window)))
            tracks += (
                Track(pod.pod, container, "", held.device, held.usage.within(window)) for held in pod.devices
            )
    return History(tuple(track for track in tracks if track.usage.length))


def diagnosis_of(snapshots: Sequence[Snapshot], now: datetime) -> Diagnosis:
    detail = "The demo is synthetic and contacts no server."
    checks = [Check(name=name, status="skipped", detail=detail) for name in ("Kubernetes API", "Prometheus")]
    checks += (check for snapshot in snapshots for check in _checks(snapshot))
    return Diagnosis(generated_at=now, checks=tuple(checks))


def _checks(snapshot: Snapshot) -> Iterator[Check]:
    holders = [pod for workload in snapshot.workloads if workload.current.gpu for pod in workload.pods]
    fix = "Scrape dcgm-exporter with `honorLabels: true`, so that tenants see their series."
    seen = sum(bool(pod.devices) for pod in holders)
    yield Check(
        name="GPU telemetry",
        status="ok" if seen == len(holders) else "failed",
        detail=f"{seen} of {len(holders)} pods that asked for a GPU have DCGM series.",
        fix=None if seen == len(holders) else fix,
        namespace=snapshot.namespace,
    )
    if snapshot.nodes is None:
        yield Check(
            name="Permissions",
            status="warning",
            detail="This tenant may not list nodes, so advice is not checked against them.",
            fix="Grant `list` on nodes, or have an admin make the report.",
            namespace=snapshot.namespace,
        )
