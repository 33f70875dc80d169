"""What a real cluster leaves in a store besides reports, for the synthetic one: history and a diagnosis."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from models.reporting.diagnosis import Check, Diagnosis
from models.usage.buckets import Window
from models.usage.history import History, Track
from models.usage.snapshot import Snapshot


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
