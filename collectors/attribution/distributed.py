"""Which workloads' GPUs work together across pods, or may do so for all that is known."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from collectors.attribution.cluster_view import ClusterView
from models.findings import Finding, FindingCode
from models.kube.kinds import Ref, kind_id
from models.usage.buckets import BUCKET_SECONDS, Metric, summed
from models.usage.workloads import PodUsage, Workload

_HANDOVER = 1.2  # pods in a bucket, on average: one that starts while the last one ends is still alone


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
    if not kind.distributed or not holders:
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
