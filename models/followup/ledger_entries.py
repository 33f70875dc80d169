"""Opens an entry in the ledger for each action of ours that a report shows for the first time."""

from collections.abc import Sequence
from datetime import datetime

from models.devices.catalog import Catalog
from models.followup.amounts import same_gpu
from models.followup.measures import Measures
from models.followup.periods import sized_parts
from models.followup.savings import baseline_of
from models.ledger import LedgerEntry
from models.report import Recommendation
from models.size_changes import Baseline
from models.sizes import Gpu, Size
from models.sizing.job_runs import gpu_of_run
from models.usage.buckets import Window
from models.usage.workloads import Workload


def open_resize(
    entries: list[LedgerEntry], workload: Workload, advice: Recommendation, window: Window, catalog: Catalog
) -> None:
    """Opens an entry for a GPU that we have changed, or notes a further change in the open one."""
    gpu, key = workload.current.gpu, ("resize", *workload.key[1:])
    changes = _our_gpu_changes(workload, advice)
    if not (gpu and changes and same_gpu(changes[-1][2], gpu)):
        return
    earlier = [place for place, entry in enumerate(entries) if entry.key == key]
    last = entries[earlier[-1]] if earlier else None
    if last and last.in_force:
        if any(same_gpu(before.gpu, last.given[-1]) for _, before, _ in changes) and not same_gpu(
            last.given[-1], gpu
        ):
            entries[earlier[-1]] = last.model_copy(update={"given": (*last.given, gpu)})
        return
    at, before, _ = changes[0]
    pods = tuple(
        pod for pod in sized_parts(workload, window) if pod.size and same_gpu(pod.size.gpu, before.gpu)
    )
    baseline = baseline_of(Measures(workload, before, pods, window, catalog))
    if baseline is None and last and last.baseline and same_gpu(last.baseline.size.gpu, before.gpu):
        baseline = last.baseline
    entries.append(
        opened(
            entries,
            action="resize",
            **_names(workload),
            at=at,
            gpu_model=advice.gpu_model,
            baseline=baseline or Baseline(size=before, pods=workload.placement.replicas or 1),
            given=tuple(after for _, _, after in changes if after),
        )
    )


def new_stops(
    entries: Sequence[LedgerEntry], workload: Workload, advice: Recommendation
) -> list[LedgerEntry]:
    """Opens an entry for each new stop. What we had resized before would still hold its first size.

    A run of a pool counts by its own GPUs, and by the card that its stop recorded.
    """
    resizes = (entry for entry in entries if entry.in_force and entry.key == ("resize", *workload.key[1:]))
    size = next((entry.baseline.size for entry in resizes if entry.baseline), workload.current)
    known = {(entry.key, entry.at) for entry in entries if entry.in_force}
    found = (
        opened(
            entries,
            action="stop",
            **_names(workload) | {"name": name},
            at=stop.at,
            gpu_model=(stop.gpu_model if workload.pool else None) or advice.gpu_model or stop.gpu_model,
            baseline=Baseline(
                size=size if same_gpu(gpu, workload.current.gpu) else size.model_copy(update={"gpu": gpu}),
                pods=stop.pods,
            ),
        )
        for name, stop in workload.stops.items()
        if stop.pods and (gpu := gpu_of_run(workload, name))
    )
    return [entry for entry in found if (entry.key, entry.at) not in known]


def _our_gpu_changes(workload: Workload, advice: Recommendation) -> list[tuple[datetime, Size, Gpu | None]]:
    """Lists our unbroken run of changes to its GPU that led to the present one: when, from what, and to what.

    Pods show a change best, as only they tell which slice `nvidia.com/gpu` is. The journal outlasts them.
    """
    recorded = [(each.at, each.before, each.after.gpu) for each in workload.recorded_changes]
    recorded = [change for change in recorded if not same_gpu(change[1].gpu, change[2])]
    seen: list[tuple[datetime, Size, Gpu | None]] = []
    for change in advice.changes:
        old, new = change.before.gpu, change.after.gpu
        if old and new and not same_gpu(old, new):
            asked_alike = (old.resource, old.count) == (new.resource, new.count)
            ours = change.by != "other" and bool(recorded or asked_alike)
            seen = [*seen, (change.at, change.before, new)] if ours else []
    return seen if len(seen) >= len(recorded) else recorded


def opened(earlier: Sequence[LedgerEntry], **fields: object) -> LedgerEntry:
    """Makes an entry that begins at its action, but counts no time that an earlier one has counted."""
    entry = LedgerEntry.model_validate({**fields, "settled_until": fields["at"]})
    counted = (each.settled_until for each in earlier if each.key == entry.key and not each.in_force)
    return entry.model_copy(update={"settled_until": max([entry.at, *counted])})


def _names(workload: Workload) -> dict[str, str | None]:
    return {name: value for name, value in workload.key._asdict().items() if name != "namespace"}
