"""`--policy kruize`: a report's entry by Kruize's rules, with its terms and their minimum histories."""

from collections.abc import Iterator

from models.findings import Finding, FindingCode
from models.peers import kruize_rules as rules
from models.peers.kruize_rules import Intervals, intervals_of
from models.report import TERM_DAYS, Recommendation, Step, TermSizes
from models.samples.bucketing import traces_of
from models.samples.series import SampledWorkload, traces_within
from models.sizes import MODEL_NAMES, RESOURCES, Resource, Size
from models.sizing.entries import describe
from models.sizing.policy import Options
from models.sizing.timeline import timeline_of
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, Window
from models.usage.snapshot import Snapshot
from models.usage.workloads import Workload

# By a term's days, the intervals that Kruize asks for: 30 minutes, 2 days and 8 days.
_LEAST_INTERVALS = {1: 2, 7: 192, 15: 768}
_IGNORED = Finding(
    code=FindingCode.IGNORED, message="Annotated to be ignored, so it is not sized.", keeps=RESOURCES
)


def size_like_kruize(workload: Workload, snapshot: Snapshot, options: Options) -> Recommendation:
    window = snapshot.window
    entry = describe(workload, timeline_of(workload, window), snapshot, options)
    if workload.ignored:
        return entry.model_copy(update={"findings": (*entry.findings, _IGNORED)})
    traces, sampled = traces_of(workload), isinstance(workload, SampledWorkload)
    end = window.end if sampled else window.last_bucket * BUCKET_SECONDS

    def last(seconds: float) -> Intervals:
        # Kruize's window includes both of its ends, so that a day is 97 intervals.
        closed = Window(window.end - seconds - 0.001, end)
        return intervals_of(traces_within(traces, closed), slice_activity=sampled)

    intervals, least = last(window.seconds), _least(window.seconds)
    sizes, enough = _sizes(intervals, window.seconds, workload.current), intervals.count >= least
    terms = {
        term: sizes if seconds == window.seconds else _sizes(last(seconds), seconds, workload.current)
        for term, days in TERM_DAYS.items()
        if (seconds := days * DAY_SECONDS) <= window.seconds
    }
    findings = _unanswered(intervals, workload.current) if enough else [_too_little(intervals.count, least)]
    return entry.model_copy(
        update={
            "cost": sizes.cost,
            "performance": sizes.performance,
            "terms": terms,
            "findings": (*entry.findings, *findings),
            "steps": tuple(_steps(intervals)) if enough else (),
        }
    )


def _least(seconds: float) -> int:
    """Returns the intervals that a window needs, which are those of the longest term inside it."""
    fitting = (count for days, count in _LEAST_INTERVALS.items() if days * DAY_SECONDS <= seconds)
    return max(fitting, default=_LEAST_INTERVALS[1])


def _sizes(intervals: Intervals, seconds: float, current: Size) -> TermSizes:
    if intervals.count < _least(seconds):
        return TermSizes(cost=current, performance=current)
    return TermSizes(**{model: rules.size_of(intervals, model, current) for model in MODEL_NAMES})


def _too_little(count: int, least: int) -> Finding:
    return Finding(
        code=FindingCode.TOO_LITTLE_DATA,
        message=f"Has {count} intervals of 15 minutes, and Kruize needs {least} for this window. "
        "It needs 2 with --term short and 192 with --term medium.",
        keeps=RESOURCES,
    )


def _unanswered(intervals: Intervals, current: Size) -> Iterator[Finding]:
    def finding(resource: Resource, why: str) -> Finding:
        return Finding(
            code=FindingCode.KRUIZE_NO_ANSWER, message=f"Kruize gives no {why}.", keeps=(resource,)
        )

    idle = [model for model in MODEL_NAMES if rules.cpu_cores(intervals, model) is None]
    if idle and (len(intervals.cpu_cores) or current.reserved_cores is not None):
        why = "use is a millicore or less" if len(intervals.cpu_cores) else "no use was measured"
        yield finding("cpu", f"CPU size under {' or '.join(idle)}: {why}")
    if rules.memory_mib(intervals) is None and current.reserved_bytes is not None:
        yield finding("memory", "memory size: no use was measured")
    if current.gpu and rules.gpu(intervals, "cost") is None:
        yield finding(
            "gpu", "GPU size: it needs some use of an H200, or of an A100 or H100 named with its GB"
        )


def _steps(intervals: Intervals) -> Iterator[Step]:
    for model, percentile in rules.PERCENTILES.items():
        if (cores := rules.cpu_cores(intervals, model)) is not None:
            small = intervals.cpu_cores.max() < 1
            pick = "all are under one core, so the highest" if small else f"p{percentile}"
            text = f"Kruize adds use and throttling in {len(intervals.cpu_cores)} intervals; {pick}"
            yield Step(resource="cpu", model=model, text=f"{text} is {cores:.6g} cores.")
        if need := rules.gpu_need(intervals, model):
            text = f"Kruize's p{percentile} is {need[0]:.1%} of compute and {need[1]:.1%} of memory"
            yield Step(resource="gpu", model=model, text=f"{text}; it takes the first profile with both.")
    if (mib := rules.memory_mib(intervals)) is not None:
        peak, spike = intervals.memory_mib.max(), intervals.spike_mib.max(initial=0)
        yield Step(
            resource="memory",
            text=f"Kruize adds to the peak of {peak:,.1f} MiB the lesser of 20% and 1.05 times "
            f"the largest spike ({spike:,.1f} MiB, rounded up): {mib:,.1f} MiB.",
        )
