"""The back-test: every rule sees the same earlier history and is held to the same later one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from models.backtest import scoring
from models.backtest.results import RULE_TITLES, Backtest, Peaks, Rule, RunTrial, Score, Trial
from models.backtest.runs import Advice, run_trial
from models.backtest.splitting import Split, as_of, parts_of
from models.devices.catalog import GpuModel
from models.findings import Finding, FindingCode
from models.kube.job_identity import ENOUGH_RUNS
from models.peers import krr, kruize_rules, vpa
from models.peers.kruize_rules import Intervals, intervals_of
from models.report import Period, Recommendation
from models.samples.bucketing import traces_of
from models.samples.series import SampledWorkload, Signal, Trace, containers, pooled, traces_within
from models.sizes import ModelName, Size
from models.sizing.policy import Options
from models.sizing.workload import size_workload
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Window
from models.usage.snapshot import Snapshot
from models.usage.workloads import Workload

_WITHOUT_GPU_RULE = ("krr", "vpa")
_TOO_SHORT = "under an hour to size on"


def backtest(snapshots: Iterable[Snapshot], options: Options, split: Split | None = None) -> Backtest:
    """Back-tests every workload of the snapshots. The caller fills in the source and the time."""
    split = split or Split()
    trials: list[Trial] = []
    run_trials: list[RunTrial] = []
    left_out: Counter[str] = Counter()
    findings: list[Finding] = []
    for snapshot in snapshots:
        findings += (item.model_copy(update={"namespace": snapshot.namespace}) for item in snapshot.findings)
        for workload in snapshot.workloads:
            run_trials += filter(None, [_run_by_run(workload, snapshot, options)])
            outcome = _split_trial(workload, snapshot, options, split)
            if isinstance(outcome, str):
                left_out[outcome] += 1
            else:
                trials.append(outcome)
    return Backtest(
        split=split.describe(),
        totals={rule: scoring.add_scores([trial.scores[rule] for trial in trials]) for rule in RULE_TITLES},
        by_confidence=scoring.by_confidence(trials),
        left_out=dict(left_out),
        findings=tuple(findings),
        workloads=tuple(trials),
        run_totals={
            rule: scoring.add_run_scores([trial.scores[rule] for trial in run_trials])
            for rule in (RULE_TITLES if run_trials else ())
        },
        run_by_run=tuple(run_trials),
    )


def _split_trial(workload: Workload, snapshot: Snapshot, options: Options, split: Split) -> Trial | str:
    """Returns the trial, or the reason that there is none."""
    if workload.ignored:
        return "the ignore annotation"
    sampled, traces = isinstance(workload, SampledWorkload), _traces(workload, snapshot.window)
    if not traces:
        return _TOO_SHORT
    earlier, later = parts_of(traces, split, on_grid=not sampled)
    before, after = traces_within(traces, earlier), traces_within(traces, later)
    if sum(trace.samples.seconds.sum() for trace in before) < HOUR_SECONDS:
        return _TOO_SHORT
    if not after:
        return "nothing later to score on"
    if (least := split.least_coverage) and min(_coverage(before, earlier), _coverage(after, later)) < least:
        return f"under {least:.0%} of a part covered"

    entry, sizes = _advise(as_of(workload, earlier), before, replace(snapshot, window=earlier), options)
    peaks = scoring.peaks_of(before, workload.pods, earlier)
    later_peaks = scoring.peaks_of(after, workload.pods, later)
    scores = _scores(sizes, options.catalog.find(entry.gpu_model), peaks, later_peaks, after)
    if scores["cost"] == Score():
        return "no resource measured in both parts"
    return Trial(
        **workload.key._asdict(),
        confidence=entry.confidence,
        sized_on=Period.model_validate({"start": earlier.start, "end": earlier.end}),
        scored_on=Period.model_validate({"start": later.start, "end": later.end}),
        earlier=peaks,
        later=later_peaks,
        sizes=sizes,
        scores=scores,
    )


def _advise(
    past: Workload, traces: Sequence[Trace], snapshot: Snapshot, options: Options
) -> tuple[Recommendation, dict[Rule, Size]]:
    """Returns our entry and every rule's size, as of the end of the snapshot's window."""
    entry = size_workload(past, replace(snapshot, workloads=(past,)), options)
    intervals = intervals_of(traces, slice_activity=isinstance(past, SampledWorkload))
    return entry, {
        "cost": entry.cost,
        "performance": entry.performance,
        "kruize-cost": _kruize(intervals, "cost", past.current),
        "kruize-performance": _kruize(intervals, "performance", past.current),
        "krr": krr.size_of(traces, past.current),
        "vpa": vpa.size_of(traces, past.current, snapshot.window.end),
    }


def _run_by_run(workload: Workload, snapshot: Snapshot, options: Options) -> RunTrial | None:
    def advise(past: Workload, traces: Sequence[Trace], window: Window) -> Advice | None:
        entry, sizes = _advise(past, traces, replace(snapshot, window=window), options)
        early = any(
            found.code == FindingCode.TOO_LITTLE_DATA and "memory" in found.keeps for found in entry.findings
        )
        return None if early else Advice(sizes, options.catalog.find(entry.gpu_model))

    if workload.lifecycle != "batch" or workload.ignored or len(workload.pods) <= ENOUGH_RUNS:
        return None
    return run_trial(workload, _traces(workload, snapshot.window), advise)


def _traces(workload: Workload, window: Window) -> tuple[Trace, ...]:
    return traces_within(traces_of(workload), Window(window.start, window.last_bucket * BUCKET_SECONDS))


def _kruize(intervals: Intervals, model: ModelName, current: Size) -> Size:
    """Returns Kruize's size once for each GPU held: it assumes one, and losing the rest is no saving."""
    size = kruize_rules.size_of(intervals, model, current)
    if size.gpu is None or current.gpu is None:
        return size
    return size.model_copy(update={"gpu": size.gpu.model_copy(update={"count": current.gpu.count})})


def _coverage(traces: Sequence[Trace], part: Window) -> float:
    """Returns the share of the part's buckets in which any pod has a sample."""
    buckets = np.concatenate([np.ceil(trace.samples.times / BUCKET_SECONDS) for trace in traces])
    return len(np.unique(buckets)) / (part.last_bucket - part.first_bucket + 1)


def _scores(
    sizes: dict[Rule, Size], card: GpuModel | None, peaks: Peaks, later_peaks: Peaks, after: Sequence[Trace]
) -> dict[Rule, Score]:
    """Scores each resource for every rule or for none, so that totals cover the same workloads."""
    _, seconds, cores = pooled(containers(after), Signal.CPU)
    has_cpu = len(cores) > 0 and peaks.cpu_cores is not None
    memory = {rule: scoring.score_memory(size, later_peaks) for rule, size in sizes.items()}
    gpu = {
        rule: scoring.score_gpu(size.gpu, card, peaks, later_peaks)
        for rule, size in sizes.items()
        if rule not in _WITHOUT_GPU_RULE
    }
    return {
        rule: Score(
            cpu=scoring.score_cpu(size, seconds, cores) if has_cpu else None,
            memory=memory[rule] if all(memory.values()) and peaks.memory_bytes is not None else None,
            gpu=gpu.get(rule) if all(gpu.values()) else None,
        )
        for rule, size in sizes.items()
    }
