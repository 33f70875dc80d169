"""Says what a report could not see, check or believe, and how to put that right."""

from collections.abc import Iterator, Sequence

import numpy as np

from collectors.attribution.cluster_view import ClusterView
from models.devices.nvidia import is_gpu_resource
from models.findings import Finding, FindingCode
from models.kube.kinds import ContainerRef, Ref
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Metric, Window
from models.usage.history import History
from models.usage.workloads import PodUsage, Snapshot
from models.values import dig

_GAP_BUCKETS, _GAP_SHARE = 4, 0.05  # less is the ordinary loss of scrapes

HIDDEN_GPU_METRICS_FIX = (
    "On OpenShift's tenancy port (9092), DCGM series carry the exporter's namespace and are hidden: ask an "
    "admin for the cluster-monitoring-view role and use port 9091, to scrape the exporter with "
    "`honorLabels: true`, or to run this report for you. Elsewhere, check that dcgm-exporter is scraped and "
    "maps GPUs to pods. Under HAMi it does not: scrape HAMi's monitor too."
)


def blind_spots(snapshot: Snapshot, history: History, view: ClusterView) -> Iterator[Finding]:
    ran = [workload for workload in snapshot.workloads if any(pod.usage.length for pod in workload.pods)]
    if any(workload.current.gpu for workload in ran) and not any(track.device for track in history.tracks):
        yield Finding(
            code=FindingCode.GPU_METRICS_MISSING,
            message="Pods here hold GPUs, but GPU metrics are not visible with this access. "
            + HIDDEN_GPU_METRICS_FIX,
            keeps=("gpu",),
        )
    if history.tracks and not any(Metric.MEMORY_PEAK in track.usage.series for track in history.tracks):
        yield Finding(
            code=FindingCode.PARTIAL_DATA,
            message="Prometheus has no container_memory_working_set_bytes with namespace, pod and container "
            "labels here, so memory cannot be sized. Scrape the kubelet's /metrics/cadvisor.",
        )
    if history.records and not any(record.size or record.confirmed for record in history.records):
        yield Finding(
            code=FindingCode.NOT_CHECKED,
            message="Prometheus has no kube_pod_container_resource_requests here, so requests and owners "
            "of pods that are gone are unknown or inferred from names. Install kube-state-metrics.",
        )
    if unreadable := view.inventory.unreadable:
        yield Finding(
            code=FindingCode.NOT_CHECKED,
            message=f"Could not read {', '.join(unreadable)}, so they were not taken into account. "
            "`recommend doctor` names the permissions to ask for.",
        )


def shows_waiting(snapshot: Snapshot) -> bool:
    """Says whether metrics or a queue show work that waits, which explains a namespace with no usage."""
    queued = any(wait.held_by != "scheduler" for wait in snapshot.waiting)
    return queued or bool(snapshot.pending and snapshot.pending.length)


def has_evidence(snapshot: Snapshot) -> bool:
    """Says whether anything at all was measured. A pod's mere presence is no measurement."""
    return shows_waiting(snapshot) or any(
        workload.reading
        or any(pod.devices or pod.usage.series.keys() - {Metric.RUNNING_SECONDS} for pod in workload.pods)
        for workload in snapshot.workloads
    )


def missing_samples(
    interactive: bool, pods: Sequence[PodUsage], view: ClusterView, window: Window
) -> Iterator[Finding]:
    """Yields the worst stretch without container samples in a pod that was running, as far as can be told."""
    gaps = []
    for pod in pods:
        sampled = ~np.isnan(pod.usage.get(Metric.MEMORY_PEAK))
        if not len(seen := np.flatnonzero(sampled)):
            continue
        expected = pod.usage.get(Metric.RUNNING_SECONDS) > 0
        expected[seen[0] : seen[-1]] |= not interactive  # a notebook is stopped and started under one name
        missing = int((expected & ~sampled).sum())
        if (
            not interactive
            and dig(view.inventory.objects.get(("Pod", pod.pod)), "status", "phase") == "Running"
        ):
            missing += max(window.last_bucket - pod.usage.last_bucket - 1, 0)
        if missing >= _GAP_BUCKETS and missing > _GAP_SHARE * (len(seen) + missing):
            gaps.append((missing, missing / (len(seen) + missing), pod.pod))
    if gaps:
        missing, share, name = max(gaps)
        hours = missing * BUCKET_SECONDS / HOUR_SECONDS
        yield Finding(
            code=FindingCode.PARTIAL_DATA,
            message=f"Pod {name} has no container samples for {hours:g} hours ({share:.0%} of its life), "
            "so a peak may be missing. Check the scrapes with `recommend doctor`.",
        )


def milli_bytes(container: ContainerRef | None) -> Iterator[Finding]:
    amounts = (
        {str(dig(container.resources, side, "memory")) for side in ("requests", "limits")}
        if container
        else set()
    )
    for amount in sorted(amount for amount in amounts if amount.endswith("m")):
        yield Finding(
            code=FindingCode.MILLI_BYTES,
            message=f"Memory is written as {amount}, and `m` means thousandths of a byte. Use Mi or Gi.",
        )


def restricted_changes(template: ContainerRef | None, has_gpu: bool) -> Iterator[Finding]:
    """Says what its operator demands of any new size or any other GPU, whatever the advice will be."""
    for unmet in template.unmet if template else ():
        if not unmet.only_warn and ("update" in unmet.of or (has_gpu and "gpu" in unmet.of)):
            yield Finding(code=FindingCode.CHANGE_RESTRICTED, message=str(unmet.refusal()))


def gpu_in_runtime_too(owner: Ref, template: ContainerRef | None, view: ClusterView) -> Iterator[Finding]:
    """Keeps a GPU that both may state. Pods show it once, yet the runtime's would stay beside a slice."""
    kind, document = view.kinds.get(owner[0]), view.inventory.objects.get(owner)
    if kind is None or kind.runtimes is None or template is None or template.size().gpu is None:
        return
    names = (dig(document, *path.split(".")) for path in kind.runtimes.names)
    name = str(next(filter(None, names), ""))
    runtime = view.inventory.runtimes.get((owner[0], name))
    if name and runtime is None:
        doubt, fix = "cannot be read and may ask", f"ask for the right to list cluster{kind.runtimes.plural}"
    elif _asks_for_gpu(dig(runtime, "spec")):
        doubt, fix = "asks", "use a runtime that states none"
    else:
        return
    yield Finding(
        code=FindingCode.NOT_CHECKED,
        message=f"Its runtime, {name}, {doubt} for a GPU too, and the two are merged, so a slice would be "
        f"asked for beside the card. To get advice on the GPU, {fix}.",
        keeps=("gpu",),
    )


def _asks_for_gpu(spec: object) -> bool:
    """Says whether any `limits` or `requests` block inside it has a GPU."""
    blocks = [spec]
    while blocks:
        if isinstance(block := blocks.pop(), list):
            blocks += block
        elif isinstance(block, dict):
            amounts = (block[side] for side in ("limits", "requests") if isinstance(block.get(side), dict))
            if any(is_gpu_resource(name) for stated in amounts for name in stated):
                return True
            blocks += block.values()
    return False
