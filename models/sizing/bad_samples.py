"""Impossible samples. A few change nothing; when many are gone, those that are left are the quiet ones."""

import numpy as np

from models.findings import FindingCode
from models.sizes import Resource
from models.sizing.context import SizingContext
from models.sizing.statistics import highest, total
from models.sizing.timeline import Timeline
from models.sizing.wording import counted
from models.usage.buckets import BUCKET_SECONDS, Array, Metric, Usage

_FEW = 10  # samples
# A bucket does not say how many samples it had, so there are two measures: one for sparse, one for dense.
_MANY_BUCKETS = 0.25
_MUCH_TIME, _SAMPLE_SECONDS = 0.05, 60
_NAMES: dict[Resource, str] = {"gpu": "the GPU", "cpu": "CPU", "memory": "memory"}


def find_bad_samples(context: SizingContext) -> None:
    timeline = context.timeline
    if all(Metric.DROPPED_SAMPLES not in usage.series for usage in (timeline.container, timeline.gpu)):
        return
    usages = [timeline.container]
    if Metric.DROPPED_SAMPLES in timeline.gpu.series:
        usages += [gpu.usage for gpu in timeline.devices]
    count = sum(total(usage, Metric.DROPPED_SAMPLES) for usage in usages)
    if not count:
        return
    affected = _affected_resources(timeline) if _lost_much(timeline.container, timeline) else set()
    if _lost_much(timeline.gpu, timeline):
        affected.add("gpu")
    keeps = tuple(resource for resource in _NAMES if resource in affected)
    seen = f"Left out {counted(count, 'impossible sample')}, such as activity far above 100%."
    if keeps:
        names = " or ".join(_NAMES[resource] for resource in keeps)
        advice = f"That is too many to size {names} on the rest. Check the units, and what records them."
        context.add_finding(FindingCode.BAD_SAMPLES, f"{seen} {advice}", *keeps)
    elif not context.has(FindingCode.BAD_SAMPLES):
        context.add_finding(FindingCode.BAD_SAMPLES, f"{seen} If this is frequent, check what records them.")


def _lost_much(usage: Usage, timeline: Timeline) -> bool:
    if total(usage, Metric.DROPPED_SAMPLES) < _FEW:
        return False
    counts, buckets = np.fmax(usage.get(Metric.DROPPED_SAMPLES), 0), np.count_nonzero(timeline.running)
    seconds = np.minimum(counts * _SAMPLE_SECONDS, BUCKET_SECONDS).sum()
    return bool(
        np.count_nonzero(counts) >= _MANY_BUCKETS * buckets
        or seconds >= _MUCH_TIME * BUCKET_SECONDS * buckets
    )


def _affected_resources(timeline: Timeline) -> set[Resource]:
    """Infers which resources lost samples from gaps in the same buckets, or else assumes that all did."""
    usage = timeline.container
    hit = usage.get(Metric.DROPPED_SAMPLES) > 0
    rows: dict[Resource, Array] = {
        "gpu": timeline.busy,
        "cpu": usage.get(Metric.CPU_MEAN),
        "memory": usage.get(Metric.MEMORY_PEAK),
    }
    measured = {resource: row for resource, row in rows.items() if highest(row) is not None}
    emptied = {resource for resource, row in measured.items() if np.isnan(row[hit]).mean() > 0.5}
    return emptied or set(measured)
