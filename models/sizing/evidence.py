"""Whether there is enough history to advise on, and how far the advice can be trusted."""

import math
from datetime import UTC, datetime

import numpy as np

from models.findings import FindingCode
from models.quantities import MIB
from models.report import Confidence
from models.sizes import RESOURCES, Resource
from models.sizing.context import SizingContext
from models.sizing.gpu.load import CONTEXT_MIB
from models.sizing.policy import Policy
from models.sizing.statistics import block_peaks, highest, percentile, ranked, total
from models.sizing.timeline import Timeline
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, HOUR_SECONDS, Array, Metric, Usage
from models.wording import counted, duration, moment, resource_name

ENOUGH_SECONDS = HOUR_SECONDS
WELL_COVERED = 0.9
LEAST_COVERAGE = 0.45  # about half

_SHORT_RUN_SECONDS = 120  # four collections by an exporter
_HIGH_SECONDS = 7 * DAY_SECONDS * 0.97  # a week holds the weekly cycle; the slack is for restarts and edges
_HIGH_RUNS, _MEDIUM_RUNS = 20, 5  # the next run tops the peak of n like runs about once in n + 1
_STEADY, _ERRATIC = 0.5, 2.5  # multiples of headroom by which memory peaks differ
_FAILURES = (FindingCode.CRASH_LOOPING, FindingCode.OOM_KILLED, FindingCode.SIGNALS_DISAGREE)
_WEAK_EVIDENCE = (
    FindingCode.SHORT_HISTORY,
    FindingCode.SHORT_RUNS,
    FindingCode.TOO_LITTLE_DATA,
    FindingCode.SNAPSHOT_ONLY,
)
_USAGE = (Metric.CPU_MEAN, Metric.CPU_PEAK, Metric.MEMORY_PEAK, Metric.GPU_MEAN, Metric.GPU_PEAK)
_FEW_BAD_SAMPLES = 10
# A bucket does not say how many samples it had, so there are two measures: one for sparse, one for dense.
_MANY_BUCKETS = 0.25
_MUCH_TIME, _SAMPLE_SECONDS = 0.05, 60
_NAMES: dict[Resource, str] = {"gpu": "the GPU", "cpu": "CPU", "memory": "memory"}


def least_measured_seconds(context: SizingContext) -> float:
    """Returns the time that a metric must cover. It is less, since exporters notice a pod late."""
    return context.options.min_history_seconds / 2


def note_waiting(context: SizingContext) -> None:
    """Says for what it waits, and why. That keeps every size of a workload that has yet to run."""
    if wait := context.workload.waiting:
        seen = (
            f"It has waited for {wait.count} x {wait.resource} since {moment(wait.since)} UTC "
            f"({wait.reason})."
        )
        kept = RESOURCES if _has_only_waited(context) else ()
        context.add_finding(FindingCode.WAITING, f"{seen} {wait.message} {wait.remedy}", *kept)


def _has_only_waited(context: SizingContext) -> bool:
    return context.workload.waiting is not None and not any(pod.usage.length for pod in context.workload.pods)


def has_enough(context: SizingContext) -> bool:
    """Tells whether it ran for long enough to be sized. If not, adds a finding that keeps everything."""
    timeline = context.timeline
    if context.workload.reading and all(timeline.peak(metric) is None for metric in _USAGE):
        context.add_finding(
            FindingCode.SNAPSHOT_ONLY,
            "Only the current reading from metrics.k8s.io exists, and one moment says nothing about "
            "peaks. Point the tool at a Prometheus that scrapes this container.",
            *RESOURCES,
        )
        return False
    if round(timeline.running_seconds) < context.options.min_history_seconds:
        if not _has_only_waited(context):
            context.add_finding(FindingCode.TOO_LITTLE_DATA, _shortfall(context, timeline), *RESOURCES)
        return False
    if round(timeline.running_seconds) < ENOUGH_SECONDS:
        context.add_finding(
            FindingCode.SHORT_HISTORY,
            f"Sized on only {duration(timeline.running_seconds)}. A later phase, such as evaluation or "
            "saving a checkpoint, may need more memory: make sure that the trial went through each.",
        )
    return True


def is_measured(context: SizingContext, resource: Resource, values: Array) -> bool:
    """Tells whether enough of CPU's or memory's own history has samples, and records why if not."""
    workload, name = context.workload, resource_name(resource)
    if context.has_bad_samples(resource):
        return False
    timeline, current = context.history(resource), workload.current
    seconds = timeline.seconds_with(values)
    coverage = timeline.cpu_coverage if resource == "cpu" else timeline.memory_coverage
    if seconds and resource == "memory" and not (values[-1] > 0 or highest(values)):
        message = "Its working set reads zero throughout, which is no measurement, so memory is kept."
        context.add_finding(FindingCode.METRICS_MISSING, f"{message} Check what records it.", resource)
    elif seconds and coverage < LEAST_COVERAGE and timeline.running_seconds >= ENOUGH_SECONDS:
        message = f"Only {coverage:.1%} of its running time has {name} samples, so {name} is kept."
        context.add_finding(
            FindingCode.METRICS_MISSING, f"{message} Record it for every pod, throughout.", resource
        )
    elif seconds >= least_measured_seconds(context):
        if resource == "memory" and coverage < WELL_COVERED and not context.has(FindingCode.PARTIAL_DATA):
            note_gaps(context, "Memory samples", coverage)
        return True
    elif seconds or resource in context.restarted:
        needed = duration(context.options.min_history_seconds)
        message = f"Has {duration(seconds)} of {name} samples for what runs now, and needs {needed}."
        context.add_finding(FindingCode.TOO_LITTLE_DATA, message, resource)
    elif workload.target or current.reserved_cores or current.reserved_bytes:
        message = f"No {name} samples were found. Record them; on a cluster, by scraping cAdvisor."
        context.add_finding(FindingCode.METRICS_MISSING, message, resource)
    else:  # a file without that column: there is nothing to keep and nothing to mend
        context.add_step(resource, f"The source has no {name} figures.")
    return False


def note_gaps(context: SizingContext, what: str, coverage: float) -> None:
    message = f"{what} cover {coverage:.0%} of its running time; a peak in the rest is unseen."
    context.add_finding(FindingCode.PARTIAL_DATA, message)


def note_short_runs(context: SizingContext) -> None:
    timeline = context.timeline
    mean_run = timeline.running_seconds / max(len(timeline.pods), 1)
    if timeline.running_seconds >= ENOUGH_SECONDS and mean_run < _SHORT_RUN_SECONDS:
        context.add_finding(
            FindingCode.SHORT_RUNS,
            f"A pod runs for {duration(mean_run)} on average, so "
            "scrapes can miss its peaks. Try the new size on one run first.",
        )


def confidence_of(context: SizingContext) -> tuple[Confidence, str | None]:
    """Rates the advice by the history's length, coverage and steadiness, and gives the reason."""
    if not context.timeline.running_seconds:
        return "low", "it was not seen running"
    if code := next(filter(context.has, (*_FAILURES, *_WEAK_EVIDENCE)), None):
        return "low", f"it has the finding {code}"
    if any(map(context.has_bad_samples, RESOURCES)):
        return "low", "some of its samples were impossible"
    timeline = min(
        (context.timeline, *context.restarted.values()), key=lambda history: history.window.seconds
    )
    # Time on the clock, not pooled time: a hundred replicas for an hour have not seen a night.
    seconds = BUCKET_SECONDS * int(np.count_nonzero(timeline.running > 0))
    by_runs = context.workload.lifecycle == "batch" or context.workload.pool is not None
    runs = timeline.runs if by_runs else 0
    coverage = _coverage(timeline)
    variation = _peak_variation(timeline, context.policies["cost"], by_runs=runs >= _MEDIUM_RUNS)
    codes = {finding.code for finding in (*context.findings, *context.snapshot.findings)}
    short = f"its history is {duration(seconds)} long" + (f", with {counted(runs, 'run')}" if runs else "")
    uneven = "its highest memory peak is well above its usual one, so a higher one may come"
    doubts: tuple[tuple[bool, Confidence, str], ...] = (
        (seconds < DAY_SECONDS * 0.97 and runs < _MEDIUM_RUNS, "low", short),
        (coverage < 0.5, "low", f"metrics cover {coverage:.0%} of its running time"),
        (variation > _ERRATIC, "low", uneven),
        (seconds < _HIGH_SECONDS and runs < _HIGH_RUNS, "medium", short),
        (coverage < WELL_COVERED or FindingCode.PARTIAL_DATA in codes, "medium", "its metrics have gaps"),
        (variation > _STEADY, "medium", uneven),
    )
    return next(((level, reason) for applies, level, reason in doubts if applies), ("high", None))


def _shortfall(context: SizingContext, timeline: Timeline) -> str:
    have, needed = timeline.running_seconds, context.options.min_history_seconds
    missing, text = needed - have, f"Has {duration(have)} of running history and needs {duration(needed)}."
    if not have:
        return f"{text} No pod was seen running in the window; queued or suspended time does not count."
    if context.options.target_gpu:  # a trial run's log
        return f"{text} If the trial went through every phase, accept less with --min-history."
    if context.workload.init:
        return f"{text} An init container seldom runs for long enough: size it by hand."
    running = len(timeline.running_pods)
    if not running or (context.workload.pool and timeline.runs > 1):
        runs = math.ceil(missing / (have / timeline.runs))
        return f"{text} Advice is due after about {counted(runs, 'more run')} of that length."
    wait = max(missing / running, 60)
    due = datetime.fromtimestamp(timeline.window.end + wait, UTC)
    return f"{text} If it keeps running, advice is due in {duration(wait)}, at {due:%Y-%m-%d %H:%M} UTC."


def _coverage(timeline: Timeline) -> float:
    """Returns the share of running time with samples, for the worst covered metric that exists."""
    series = timeline.container.series
    shares = [timeline.cpu_coverage] if Metric.CPU_MEAN in series else []
    if Metric.MEMORY_PEAK in series:
        shares.append(timeline.memory_coverage)
    if timeline.gpu_coverage is not None:
        shares += [timeline.gpu_coverage, timeline.gpu_memory_coverage or 0]
    return min(shares, default=0.0)


def _peak_variation(timeline: Timeline, policy: Policy, by_runs: bool) -> float:
    """Measures how far the top memory peak is above the median day's or run's, in multiples of headroom."""
    variations = [0.0]
    for metric, usage, share, amount in (
        (Metric.MEMORY_PEAK, timeline.container, policy.memory_headroom, policy.memory_cushion_mib * MIB),
        (Metric.GPU_MEMORY_PEAK, timeline.gpu, policy.gpu_memory_headroom, CONTEXT_MIB),
    ):
        if metric not in usage.series:
            continue
        if by_runs:
            parts = timeline.pods if usage is timeline.container else timeline.devices
            peaks = ranked(np.array([highest(part.usage.series.get(metric)) for part in parts], dtype=float))
        else:
            peaks = block_peaks(usage.series[metric], DAY_SECONDS // BUCKET_SECONDS)
        if len(peaks):
            variations.append((peaks[-1] - percentile(peaks, 50)) / max(peaks[-1] * share + amount, 1))
    return float(max(variations))


def find_bad_samples(context: SizingContext) -> None:
    """Reports impossible samples, and keeps a resource that lost many: those left are its quiet ones."""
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
    if total(usage, Metric.DROPPED_SAMPLES) < _FEW_BAD_SAMPLES:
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
