"""Puts a namespace's history and its live objects together as the Snapshot that sizing takes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from collectors.attribution.cluster_view import ClusterView
from collectors.attribution.owners import Autoscalers, Owners
from collectors.attribution.pods import mark_shared, pod_usage
from collectors.attribution.pooling import pool_runs
from collectors.attribution.records import records_of
from collectors.attribution.waiting import waits_in
from collectors.attribution.workloads import ContainerHistory, WorkloadParts, workload_of
from collectors.prometheus import names
from collectors.prometheus.kube_state import Facts
from models.findings import Finding, FindingCode
from models.kube.kinds import Ref, kind_id, split_kind_id
from models.kube.nodes import Node
from models.kube.objects import owner_reference
from models.kube.owners import WorkloadKey
from models.kube.waits import Waiting
from models.kube.waking import keda_waker
from models.usage.buckets import BUCKET_SECONDS, Metric, Window, summed
from models.usage.history import History, PodRecord, Track
from models.usage.workloads import PodUsage, Snapshot, Workload

_HANDOVER = 1.2  # pods in a bucket, on average: one that starts while the last one ends is still alone


def assemble(
    namespace: str,
    window: Window,
    history: History,
    view: ClusterView,
    nodes: tuple[Node, ...] | None = None,
    group_by_label: str | None = None,
    explain: Callable[[Waiting], Waiting] = lambda wait: wait,
) -> Snapshot:
    """Lists every workload that ran in the window or could run now, whether or not it has history."""
    pending = [track for track in history.tracks if track.is_of_waiting]
    history = history.without_waiting()
    waiting = tuple(map(explain, waits_in(namespace, view, pending)))
    waits = {(wait.kind, wait.name): wait for wait in waiting}
    by_name = {node.name: node for node in nodes or ()}
    tracks: dict[tuple[str, str], list[Track]] = defaultdict(list)
    for track in history.tracks:
        tracks[track.pod, track.container].append(track)
    records = _records(history, tracks.keys(), view)
    objects = view.inventory.objects
    begin = min((track.usage.first_bucket for track in history.tracks), default=window.first_bucket)
    pods = mark_shared(
        {
            key: pod_usage(record, tracks[key], objects.get(("Pod", record.pod)), by_name, window, begin)
            for key, record in records.items()
        }
    )
    histories = [ContainerHistory(record, pods[key], tracks[key]) for key, record in records.items()]
    groups = _groups(namespace, histories, view, group_by_label)
    autoscalers = Autoscalers(view.inventory.autoscalers, Owners(view.kinds, view.inventory, {}))
    workloads = [
        replace(
            workload := workload_of(group, view, by_name, window),
            waker=workload.waker or keda_waker(autoscalers.targeting(group.ref)),
            waiting=_wait_of(group, waits) if workload.current.gpu else None,
            autoscalers=autoscalers.of(group.ref, group.key.container),
            findings=(*workload.findings, *(finding for finding in history.findings if finding.keeps)),
        )
        for group in groups
    ]
    return Snapshot(
        namespace=namespace,
        window=window,
        workloads=mark_distributed(workloads, view),
        nodes=nodes,
        constraints=view.inventory.constraints,
        findings=(*history.findings, *view.findings.values()),
        queries=history.queries,
        waiting=waiting,
        pending=summed((track.usage for track in pending), Metric.WAITING_CARDS)
        if pending or _shows_phases(history)
        else None,
        listed_kinds=frozenset(split_kind_id(kind)[0] for kind in view.inventory.listed_kinds),
    )


def _shows_phases(history: History) -> bool:
    """Tells whether kube-state-metrics was there to be asked, so that no Pending pod means none."""
    return any(metric in query for metric in names.PHASE for query in history.queries)


def _wait_of(group: WorkloadParts, waits: Mapping[tuple[str, str], Waiting]) -> Waiting | None:
    own = (waits.get((group.key.kind, name)) for _, name in group.owners)
    return min(filter(None, own), key=lambda wait: wait.since, default=None)


def _records(
    history: History, tracked: Iterable[tuple[str, str]], view: ClusterView
) -> dict[tuple[str, str], PodRecord]:
    wanted = set(tracked)
    pods = {pod for pod, _ in wanted}
    for ref in view.inventory.objects:
        if ref[0] == "Pod" and (ref[1] in pods or view.is_active(ref)):
            wanted.update((ref[1], container.name) for container in view.containers(ref))
    known = {(record.pod, record.container): record for record in history.records}
    fresh = records_of(sorted(wanted - known.keys()), view, Facts())
    known |= {(record.pod, record.container): record for record in fresh}
    return {key: known[key] for key in sorted(wanted)}


def _groups(
    namespace: str, histories: list[ContainerHistory], view: ClusterView, label: str | None
) -> list[WorkloadParts]:
    """Sorts the histories, and the containers of owners that could run now, into the report's entries."""
    objects = view.inventory.objects
    labels: dict[Ref, dict[str, str]] = defaultdict(dict)
    for history in histories:
        labels[history.record.owner].update(history.record.labels)
    for ref, document in objects.items():
        if ref[0] != "Pod" and not owner_reference(document) and view.is_active(ref):
            labels[ref].update(view.labels(ref))
    pools = pool_runs(
        labels, view, label.split(",") if label else (), [history.record for history in histories]
    )
    groups: dict[tuple[str, ...], WorkloadParts] = {}

    def group_of(owner: Ref, role: str | None, container: str) -> WorkloadParts:
        name, pool = pools.get(owner, (owner[1], None))
        key = WorkloadKey(namespace, split_kind_id(owner[0])[0], name, role, container)
        parts = WorkloadParts(key, (owner[0], name), pool)
        group = groups.setdefault((key.kind, name, role or "", container, owner[0]), parts)
        group.owners[owner] = None
        return group

    for history in histories:
        record = history.record
        kind, document = view.kinds.get(record.owner[0]), objects.get(record.owner, {})
        role = kind.sized_role(document, record.role) if kind else record.role
        group_of(record.owner, role, record.container).histories.append(history)
    for ref in labels:
        if ref[0] != "Pod" and view.is_active(ref):
            for container in view.containers(ref):
                group_of(ref, container.role, container.name)
    return [groups[key] for key in sorted(groups)]


def mark_distributed(workloads: Sequence[Workload], view: ClusterView) -> tuple[Workload, ...]:
    """Sets `distributed` on the GPU containers of such owners, and says so where it is only assumed."""
    refs = [(kind_id(view.kinds, item.key.kind, item.api_group), item.key.name) for item in workloads]
    by_owner: dict[Ref, list[Workload]] = defaultdict(list)
    for ref, workload in zip(refs, workloads, strict=True):
        by_owner[ref].append(workload)
    together = {ref for ref, parts in by_owner.items() if _work_together(ref, parts, view)}
    return tuple(
        _marked(workload, ref, view) if ref in together and workload.current.gpu else workload
        for ref, workload in zip(refs, workloads, strict=True)
    )


def _marked(workload: Workload, owner: Ref, view: ClusterView) -> Workload:
    assumed = Finding(
        code=FindingCode.NOT_CHECKED,
        message=f"Its owner is of an unknown kind, {owner[0]}, so GPU pods that run at the same time are "
        "taken to work together. If they do not, describe the kind under [[kinds]] in the settings file.",
    )
    findings = workload.findings if owner[0] in view.kinds else (*workload.findings, assumed)
    return replace(workload, distributed=True, findings=findings)


def _work_together(owner: Ref, parts: Sequence[Workload], view: ClusterView) -> bool:
    holders = [part for part in parts if part.current.gpu and not part.init]
    pods = list({pod.pod: pod for part in holders for pod in part.pods}.values())
    kind = view.kinds.get(owner[0])
    if kind is None or kind.kind == "Pod":  # a pod owns others too, as a Spark driver does
        live = [pod for pod in pods if view.is_active(("Pod", pod.pod))]
        return not parts[0].pool and (len(live) > 1 or _overlap(pods))
    if any(part.key.role in kind.distributed_roles for part in parts):
        return True
    if not kind.distributed or not holders or kind.has_lone_pods(view.inventory.objects.get(owner, {})):
        return False
    runs: dict[str | None, list[PodUsage]] = defaultdict(list)
    for pod in pods:
        runs[pod.run].append(pod)
    objects = [(owner[0], name) for name in parts[0].pool.members] if parts[0].pool else [owner]
    return (
        len({part.key.role for part in holders}) > 1
        or any(
            kind.asks_for_several_gpu_pods(view.inventory.objects.get(ref, {}), view.containers(ref))
            for ref in objects
        )
        or any(map(_overlap, runs.values()))
    )


def _overlap(pods: Iterable[PodUsage]) -> bool:
    seconds = summed((pod.usage for pod in pods), Metric.RUNNING_SECONDS).get(Metric.RUNNING_SECONDS)
    return bool((seconds > _HANDOVER * BUCKET_SECONDS).any())
