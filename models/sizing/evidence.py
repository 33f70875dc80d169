"""Whether there is enough history to advise on, and how far the advice can be trusted."""

import math
from datetime import UTC, datetime

import numpy as np

from models.findings import FindingCode
from models.quantities import MIB
from models.report import Confidence
from models.sizes import Resource
from models.sizing.case import EVERYTHING, Case
from models.sizing.gpu.demand import CONTEXT_MIB
from models.sizing.policy import Policy
from models.sizing.statistics import block_peaks, highest, percentile, ranked
from models.sizing.timeline import Timeline
from models.sizing.wording import counted, duration
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, HOUR_SECONDS, Array, Metric

ENOUGH_SECONDS = HOUR_SECONDS
# A metric may miss the edges of that hour: a rate needs two scrapes, and exporters notice a pod late.
ENOUGH_MEASURED_SECONDS = ENOUGH_SECONDS / 2
WELL_COVERED = 0.9
LEAST_COVERAGE = 0.45  # about half

_SHORT_RUN_SECONDS = 120  # four collections by an exporter
_HIGH_SECONDS = 7 * DAY_SECONDS * 0.97  # a week holds the weekly cycle; the slack is for restarts and edges
_HIGH_RUNS, _MEDIUM_RUNS = 20, 5  # the next run tops the peak of n like runs about once in n + 1
_STEADY, _ERRATIC = 0.5, 2.5  # multiples of headroom by which memory peaks differ
_USAGE = (Metric.CPU_MEAN, Metric.CPU_PEAK, Metric.MEMORY_PEAK, Metric.GPU_MEAN, Metric.GPU_PEAK)


def has_enough(case: Case) -> bool:
    """Says why not, if not."""
    timeline = case.timeline
    if case.workload.reading and all(timeline.peak(metric) is None for metric in _USAGE):
        case.find(
            FindingCode.SNAPSHOT_ONLY,
            "Only the current reading from metrics.k8s.io exists, and one moment says nothing about "
            "peaks. Point the tool at a Prometheus that scrapes this container.",
            EVERYTHING,
        )
        return False
    if round(timeline.running_seconds) < ENOUGH_SECONDS:
        case.find(FindingCode.TOO_LITTLE_DATA, _shortfall(case, timeline), EVERYTHING)
        return False
    return True


def is_measured(case: Case, resource: Resource, values: Array) -> bool:
    """Whether enough of CPU's or memory's own history has samples. Says why not, if not."""
    workload, name = case.workload, "CPU" if resource == "cpu" else resource
    if case.distrusts(resource):
        return False
    timeline, current = case.history(resource), workload.current
    seconds = timeline.seconds_with(values)
    if len(timeline.pods) == 1:
        coverage = seconds / max(timeline.running_seconds, 1)
    else:
        coverage = timeline.cpu_coverage if resource == "cpu" else timeline.memory_coverage
    if seconds and resource == "memory" and not (values[-1] > 0 or highest(values)):
        message = "Its working set reads zero throughout, which is no measurement, so memory is kept."
        case.find(FindingCode.METRICS_MISSING, f"{message} Check what records it.", (resource,))
    elif seconds and coverage < LEAST_COVERAGE and timeline.running_seconds >= ENOUGH_SECONDS:
        message = f"Only {coverage:.1%} of its running time has {name} samples, so {name} is kept."
        case.find(FindingCode.METRICS_MISSING, f"{message} Record it for every pod, throughout.", (resource,))
    elif seconds >= ENOUGH_MEASURED_SECONDS:
        if resource == "memory" and coverage < WELL_COVERED and not case.has(FindingCode.PARTIAL_DATA):
            message = (
                f"Memory samples cover {coverage:.0%} of its running time; a peak in the rest is unseen."
            )
            case.find(FindingCode.PARTIAL_DATA, message)
        return True
    elif seconds or resource in case.restarted:
        message = f"Has {duration(seconds)} of {name} samples for what runs now, and needs 1 h."
        case.find(FindingCode.TOO_LITTLE_DATA, message, (resource,))
    elif workload.target or current.reserved_cores or current.reserved_bytes:
        message = f"No {name} samples were found. Record them; on a cluster, by scraping cAdvisor."
        case.find(FindingCode.METRICS_MISSING, message, (resource,))
    else:  # a file without that column: there is nothing to keep and nothing to mend
        case.step(resource, f"The source has no {name} figures.")
    return False


def note_short_runs(case: Case) -> None:
    timeline = case.timeline
    if timeline.running_seconds >= ENOUGH_SECONDS and _runs_are_short(timeline):
        case.find(
            FindingCode.SHORT_RUNS,
            f"A pod runs for {duration(timeline.running_seconds / len(timeline.pods))} on average, so "
            "scrapes can miss its peaks. Try the new size on one run first.",
        )


def confidence_of(case: Case) -> Confidence:
    doubts = (
        FindingCode.CRASH_LOOPING,
        FindingCode.OOM_KILLED,
        FindingCode.SHORT_RUNS,
        FindingCode.SIGNALS_DISAGREE,
    )
    if case.has(*doubts, FindingCode.TOO_LITTLE_DATA, FindingCode.SNAPSHOT_ONLY) or any(
        map(case.distrusts, EVERYTHING)
    ):
        return "low"
    timeline = min((case.timeline, *case.restarted.values()), key=lambda each: each.window.seconds)
    # Time on the clock, not pooled time: a hundred replicas for an hour have not seen a night.
    seconds = BUCKET_SECONDS * np.count_nonzero(timeline.running > 0)
    by_runs = case.workload.lifecycle == "batch" or case.workload.pool is not None
    runs = timeline.runs if by_runs else 0
    coverage, swing = (
        _coverage(timeline),
        _swing(timeline, case.policies["cost"], by_runs=runs >= _MEDIUM_RUNS),
    )
    if (seconds < DAY_SECONDS * 0.97 and runs < _MEDIUM_RUNS) or coverage < 0.5 or swing > _ERRATIC:
        return "low"
    partial = any(
        finding.code == FindingCode.PARTIAL_DATA for finding in (*case.findings, *case.snapshot.findings)
    )
    long_enough = seconds >= _HIGH_SECONDS or runs >= _HIGH_RUNS
    return (
        "high" if long_enough and coverage >= WELL_COVERED and swing <= _STEADY and not partial else "medium"
    )


def _shortfall(case: Case, timeline: Timeline) -> str:
    have, missing = timeline.running_seconds, ENOUGH_SECONDS - timeline.running_seconds
    text = f"Has {duration(have)} of running history and needs 1 h."
    if not have:
        return f"{text} No pod was seen running in the window; queued or suspended time does not count."
    if case.workload.init:
        return f"{text} An init container seldom runs for long enough: size it by hand."
    running = len(timeline.running_pods)
    if not running or (case.workload.pool and timeline.runs > 1):
        runs = math.ceil(missing / (have / timeline.runs))
        return f"{text} Advice is due after about {counted(runs, 'more run')} of that length."
    wait = max(missing / running, 60)
    due = datetime.fromtimestamp(timeline.window.end + wait, UTC)
    return f"{text} If it keeps running, advice is due in {duration(wait)}, at {due:%Y-%m-%d %H:%M} UTC."


def _runs_are_short(timeline: Timeline) -> bool:
    return timeline.running_seconds < _SHORT_RUN_SECONDS * len(timeline.pods)


def _coverage(timeline: Timeline) -> float:
    """The share of running time with samples, for the worst covered of the metrics that exist at all."""
    series = timeline.container.series
    shares = [timeline.cpu_coverage] if Metric.CPU_MEAN in series else []
    if Metric.MEMORY_PEAK in series:
        shares.append(timeline.memory_coverage)
    if timeline.gpu_coverage is not None:
        shares += [timeline.gpu_coverage, timeline.gpu_memory_coverage or 0]
    return min(shares, default=0.0)


def _swing(timeline: Timeline, policy: Policy, by_runs: bool) -> float:
    """How far the highest memory peak is above that of the median day or run, in multiples of headroom."""
    swings = [0.0]
    for metric, usage, share, amount in (
        (Metric.MEMORY_PEAK, timeline.container, policy.memory_headroom, policy.memory_cushion_mib * MIB),
        (Metric.GPU_MEMORY_PEAK, timeline.gpu, policy.gpu_memory_headroom, CONTEXT_MIB),
    ):
        if metric not in usage.series:
            continue
        if by_runs:
            parts = timeline.pods if usage is timeline.container else timeline.devices
            peaks = ranked(np.array([highest(each.usage.series.get(metric)) for each in parts], dtype=float))
        else:
            peaks = block_peaks(usage.series[metric], DAY_SECONDS // BUCKET_SECONDS)
        if len(peaks):
            swings.append((peaks[-1] - percentile(peaks, 50)) / max(peaks[-1] * share + amount, 1))
    return float(max(swings))
