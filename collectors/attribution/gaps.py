"""Says what a namespace's report could not see or check, and how to put that right."""

from collections.abc import Iterator

from collectors.attribution.cluster_view import ClusterView
from models.findings import Finding
from models.history import History
from models.snapshot import Snapshot
from models.usage import Metric

HIDDEN_GPU_METRICS_FIX = (
    "On OpenShift's tenancy port (9092), DCGM series carry the exporter's namespace and are hidden: ask an "
    "admin for the cluster-monitoring-view role and use port 9091, to scrape the exporter with "
    "`honorLabels: true`, or to run this report for you. Elsewhere, check that dcgm-exporter is scraped and "
    "maps GPUs to pods."
)


def blind_spots(snapshot: Snapshot, history: History, view: ClusterView) -> Iterator[Finding]:
    ran = [each for each in snapshot.workloads if any(pod.usage.length for pod in each.pods)]
    if any(each.current.gpu for each in ran) and not any(track.device for track in history.tracks):
        yield Finding(
            code="gpu-metrics-missing",
            message="Pods here hold GPUs, but GPU metrics are not visible with this access. "
            + HIDDEN_GPU_METRICS_FIX,
            keeps=("gpu",),
        )
    if history.tracks and not any(Metric.MEMORY_PEAK in track.usage.series for track in history.tracks):
        yield Finding(
            code="partial-data",
            message="Prometheus has no container_memory_working_set_bytes with namespace, pod and container "
            "labels here, so memory cannot be sized. Scrape the kubelet's /metrics/cadvisor.",
        )
    if history.records and not any(record.size or record.confirmed for record in history.records):
        yield Finding(
            code="not-checked",
            message="Prometheus has no kube_pod_container_resource_requests here, so requests and owners "
            "of pods that are gone are unknown or inferred from names. Install kube-state-metrics.",
        )
    if unreadable := view.inventory.unreadable:
        yield Finding(
            code="not-checked",
            message=f"Could not read {', '.join(unreadable)}, so they were not taken into account. "
            "`recommend doctor` names the permissions to ask for.",
        )


def has_evidence(snapshot: Snapshot) -> bool:
    """Whether anything at all was measured. A pod's mere presence is no measurement."""
    return any(
        workload.reading
        or any(pod.devices or pod.usage.series.keys() - {Metric.RUNNING_SECONDS} for pod in workload.pods)
        for workload in snapshot.workloads
    )
