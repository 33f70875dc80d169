"""A namespace's history and its live objects, put together as the Snapshot that sizing takes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from collectors.attribution.autoscalers import Autoscalers
from collectors.attribution.cluster_view import ClusterView
from collectors.attribution.owners import Owners
from collectors.attribution.pods import mark_shared, pod_usage
from collectors.attribution.pooling import pool_runs
from collectors.attribution.records import records_of
from collectors.attribution.specs import is_finished
from collectors.attribution.workloads import Group, Member, workload_of
from collectors.kube.inventory import owner_reference
from collectors.prometheus.kube_state import Facts
from models.kube.kinds import Ref
from models.kube.nodes import Node
from models.kube.owners import WorkloadKey
from models.usage.buckets import BUCKET_SECONDS, Metric, Window
from models.usage.history import History, PodRecord, Track
from models.usage.snapshot import Snapshot
from models.usage.workloads import Workload
from models.values import dig


def assemble(
    namespace: str,
    window: Window,
    history: History,
    view: ClusterView,
    nodes: tuple[Node, ...] | None = None,
    group_by_label: str | None = None,
) -> Snapshot:
    """Lists every workload that ran in the window or could run now, whether or not it has history."""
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
    members = [Member(record, pods[key], tracks[key]) for key, record in records.items()]
    groups = _groups(namespace, members, view, group_by_label)
    workloads = [workload_of(group, view, by_name, window) for group in groups]
    autoscalers = Autoscalers(view.inventory.autoscalers, Owners(view.kinds, view.inventory, {}))
    distributed = _distributed(workloads, view)
    return Snapshot(
        namespace=namespace,
        window=window,
        workloads=tuple(
            replace(
                each,
                autoscalers=autoscalers.of((each.key.kind, each.key.name), each.key.container),
                distributed=each.current.gpu is not None and (each.key.kind, each.key.name) in distributed,
            )
            for each in workloads
        ),
        nodes=nodes,
        constraints=view.inventory.constraints,
        findings=(*history.findings, *view.findings.values()),
        queries=history.queries,
    )


def _records(
    history: History, tracked: Iterable[tuple[str, str]], view: ClusterView
) -> dict[tuple[str, str], PodRecord]:
    wanted = set(tracked)
    pods = {pod for pod, _ in wanted}
    for ref, document in view.inventory.objects.items():
        if ref[0] == "Pod" and (ref[1] in pods or not is_finished(document)):
            wanted.update((ref[1], slot.name) for slot in view.containers(ref))
    known = {(record.pod, record.container): record for record in history.records}
    fresh = records_of(sorted(wanted - known.keys()), view, Facts())
    known |= {(record.pod, record.container): record for record in fresh}
    return {key: known[key] for key in sorted(wanted)}


def _groups(namespace: str, members: list[Member], view: ClusterView, label: str | None) -> list[Group]:
    objects = view.inventory.objects
    labels: dict[Ref, dict[str, str]] = defaultdict(dict)
    for member in members:
        labels[member.record.kind, member.record.name].update(member.record.labels)
    for ref in _able_to_run(view):
        labels[ref].update(view.labels(ref))
    prefixes = {ref: dig(objects.get(ref), "metadata", "generateName") or "" for ref in labels}
    pools = pool_runs(labels, view.kinds, label, prefixes)
    groups: dict[WorkloadKey, Group] = {}

    def group_of(owner: Ref, role: str | None, container: str) -> Group:
        name, pool = pools.get(owner, (owner[1], None))
        key = WorkloadKey(namespace, owner[0], name, role, container)
        group = groups.setdefault(key, Group(key, pool))
        group.owners[owner] = None
        return group

    for member in members:
        record = member.record
        group_of((record.kind, record.name), record.role, record.container).members.append(member)
    for ref in labels:
        if ref[0] != "Pod" and ref in objects and not is_finished(objects[ref]):
            for slot in view.containers(ref):
                group_of(ref, slot.role, slot.name)
    return [groups[key] for key in sorted(groups, key=lambda key: tuple(part or "" for part in key))]


def _able_to_run(view: ClusterView) -> Iterator[Ref]:
    for ref, document in view.inventory.objects.items():
        if ref[0] != "Pod" and not owner_reference(document) and not is_finished(document):
            yield ref


def _distributed(workloads: list[Workload], view: ClusterView) -> set[Ref]:
    """The owners whose kind makes GPU pods work together, and that ask for or ran more than one at a time."""
    holders: dict[Ref, list[Workload]] = defaultdict(list)
    for workload in workloads:
        kind = view.kinds.get(workload.key.kind)
        if kind and kind.distributed and workload.current.gpu and not workload.init:
            holders[workload.key.kind, workload.key.name].append(workload)
    return {
        owner
        for owner, parts in holders.items()
        if _asks_for_several(owner, parts, view) or _ran_together(parts)
    }


def _asks_for_several(owner: Ref, parts: list[Workload], view: ClusterView) -> bool:
    if dig(view.inventory.objects.get(owner), "spec", "leaderWorkerTemplate", "size") not in (None, 1):
        return True
    slots = [slot for slot in view.containers(owner) if slot.size().gpu and not slot.init]
    return len({part.key.role for part in parts}) > 1 or sum(slot.replicas or 1 for slot in slots) > 1


def _ran_together(parts: list[Workload]) -> bool:
    by_run: dict[str | None, list[np.ndarray]] = defaultdict(list)
    for pod in (pod for part in parts for pod in part.pods):
        seconds = pod.usage.get(Metric.RUNNING_SECONDS)
        ran = np.flatnonzero(seconds > 0) + pod.usage.first_bucket
        by_run[pod.run].append(np.stack([ran, seconds[ran - pod.usage.first_bucket]]))
    for rows in by_run.values():
        buckets, seconds = np.concatenate(rows, axis=1)
        if (
            len(buckets)
            and np.bincount((buckets - buckets.min()).astype(int), seconds).max() > 1.2 * BUCKET_SECONDS
        ):
            return True
    return False
