"""Runs the back-test, in which every rule sees the same earlier history and is held to the same later one.

Batch work is also scored run by run: each run is sized on those that had finished before it began. Every
run counts as the same job, whatever its arguments, so some are sized here that the webhook would leave alone.
The peers' minimum histories are waived, so that every rule answers for the same workloads.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from models.backtest import scoring
from models.backtest.packing import Candidate, score_packing
from models.backtest.results import (
    RULE_TITLES,
    Backtest,
    Division,
    Peaks,
    Rule,
    RunScore,
    RunTrial,
    Score,
    Trial,
)
from models.backtest.splitting import Split, as_of, parts_of
from models.capacity.cards import whole_cards
from models.devices.catalog import GpuModel
from models.findings import Finding, FindingCode
from models.kube.job_identity import ENOUGH_RUNS
from models.peers import krr, kruize, vpa
from models.peers.kruize import Intervals, intervals_of
from models.quantities import GIB
from models.report import Period, Recommendation
from models.samples.bucketing import traces_of
from models.samples.series import SampledWorkload, Signal, Trace, containers, pooled, traces_within
from models.sizes import ModelName, Size
from models.sizing.job_runs import pods_by_run
from models.sizing.policy import Options
from models.sizing.workload import size_workload
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Window
from models.usage.workloads import PodUsage, Snapshot, Workload

_GROWTH = 1.25  # sizing afresh for every run would take time in the square of their number
_WITHOUT_GPU_RULE = ("krr", "vpa")
_TOO_SHORT = "under an hour to size on"


class Advice(NamedTuple):
    sizes: dict[Rule, Size]
    card: GpuModel | None


Adviser = Callable[[Workload, Sequence[Trace], Window], Advice | None]
"""Every rule's size from a workload's past, its traces and their window; None if it is too early."""


class _Run(NamedTuple):
    start: float
    end: float
    traces: list[Trace]
    pods: list[PodUsage]
    peaks: Peaks


def run_trial(workload: Workload, traces: Sequence[Trace], advise: Adviser) -> RunTrial | None:
    """Scores each run at the size advised when it began. Returns None if no run could be sized."""
    runs = _runs(workload, traces)
    scores: dict[Rule, list[RunScore]] = defaultdict(list)
    for run, advice in _advice_by_run(workload, runs, advise):
        for rule, size in advice.sizes.items() if _is_measured(run, advice) else ():
            scores[rule].append(_score(run, size, advice.card, workload.current))
    if not scores:
        return None
    totals = {rule: scoring.add_run_scores(scores[rule]) for rule in RULE_TITLES}
    return RunTrial(**workload.key._asdict(), runs=len(runs), scores=totals)


def _runs(workload: Workload, traces: Sequence[Trace]) -> list[_Run]:
    by_pod = {trace.pod: trace for trace in traces}
    runs = []
    for pods in pods_by_run(pod for pod in workload.pods if pod.pod in by_pod).values():
        own = [by_pod[pod.pod] for pod in pods]
        start = min(float(trace.samples.times[0]) for trace in own)
        end = max(float(trace.samples.times[-1]) for trace in own)
        runs.append(
            _Run(start, end, own, pods, scoring.peaks_of(own, pods, Window(start - 1, end + BUCKET_SECONDS)))
        )
    return sorted(runs, key=lambda run: (run.start, run.end))


def _advice_by_run(
    workload: Workload, runs: Sequence[_Run], advise: Adviser
) -> Iterator[tuple[_Run, Advice]]:
    """Yields each run with its advice, which is renewed after a new peak or a quarter more runs."""
    by_end = sorted(runs, key=lambda run: run.end)
    finished, sized_from, highest = 0, 0, (0.0, 0.0, 0.0)
    advice, new_peak = None, False
    for run in runs:
        while by_end[finished].end < run.start:
            peaks = by_end[finished].peaks
            seen = (peaks.memory_bytes or 0, peaks.gpu_memory_mib or 0, peaks.oom_killed_at_bytes or 0)
            new_peak |= any(now > before for now, before in zip(seen, highest, strict=True))
            highest = (max(seen[0], highest[0]), max(seen[1], highest[1]), max(seen[2], highest[2]))
            finished += 1
        if finished >= ENOUGH_RUNS and (new_peak or finished >= sized_from * _GROWTH):
            advice = _advise_on(workload, by_end[:finished], advise)
            sized_from, new_peak = finished, False
        if advice:
            yield run, advice


def _advise_on(workload: Workload, finished: Sequence[_Run], advise: Adviser) -> Advice | None:
    window = Window(min(run.start for run in finished) - BUCKET_SECONDS, finished[-1].end)
    traces = tuple(trace for run in finished for trace in run.traces)
    past = replace(workload, pods=tuple(pod for run in finished for pod in run.pods))
    if isinstance(past, SampledWorkload):  # its pods are whole runs, so they need no cutting
        return advise(replace(past, traces=traces, changes=()), traces, window)
    return advise(as_of(past, window), traces, window)


def _is_measured(run: _Run, advice: Advice) -> bool:
    """Tells whether the run can be scored for every rule; if not, it is scored for none."""
    memory = all(scoring.score_memory(size, run.peaks) for size in advice.sizes.values())
    return memory or bool(scoring.score_gpu(advice.sizes["cost"].gpu, advice.card, run.peaks, run.peaks))


def _score(run: _Run, size: Size, card: GpuModel | None, current: Size) -> RunScore:
    """Scores one run. One that is killed is charged twice: at the advised size, then at the owner's."""
    memory = scoring.score_memory(size, run.peaks)
    gpu = scoring.score_gpu(size.gpu, card, run.peaks, run.peaks)
    killed = any(part.overruns for part in (memory, gpu) if part)
    hours = sum(float(trace.samples.seconds.sum()) for trace in run.traces) / HOUR_SECONDS
    own = (run.pods[-1].size or current).reserved_bytes
    gib = memory.gib if memory else 0
    rerun_gib = own / GIB if own else max(gib, (run.peaks.memory_bytes or 0) / GIB)
    return RunScore(
        killed=int(killed),
        gib_hours=(gib + rerun_gib * killed) * hours if memory else 0,
        requested_gib_hours=own / GIB * hours if own and memory else None,
    )


def backtest(snapshots: Iterable[Snapshot], options: Options, split: Split | None = None) -> Backtest:
    """Back-tests every workload of the snapshots. The caller fills in the source and the time."""
    split = split or Split()
    trials: list[Trial] = []
    candidates: list[Candidate] = []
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
                trials.append(outcome.trial)
                candidates += [outcome] if outcome.advice else []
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
        packing=score_packing(candidates, options.catalog),
    )


def _split_trial(workload: Workload, snapshot: Snapshot, options: Options, split: Split) -> Candidate | str:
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

    past = as_of(workload, earlier)
    then = replace(snapshot, window=earlier, workloads=(past,))
    entry, sizes = _advise(past, before, then, options)
    peaks = scoring.peaks_of(before, workload.pods, earlier)
    later_peaks = scoring.peaks_of(after, workload.pods, later)
    scores = _scores(sizes, options.catalog.find(entry.gpu_model), peaks, later_peaks, after)
    if any(gpu.shared for pod in workload.pods for gpu in pod.devices):  # its peaks are the card's
        scores = {rule: score.model_copy(update={"gpu": None}) for rule, score in scores.items()}
    if scores["cost"] == Score():
        return "no resource measured in both parts"
    trial = Trial(
        **workload.key._asdict(),
        confidence=entry.confidence,
        sized_on=Period.model_validate({"start": earlier.start, "end": earlier.end}),
        scored_on=Period.model_validate({"start": later.start, "end": later.end}),
        earlier=peaks,
        later=later_peaks,
        sizes=sizes,
        scores=scores,
    )
    if not (
        scores["cost"].gpu and workload.lifecycle == "service" and whole_cards(workload.current.gpu) == 1
    ):
        return Candidate(trial, {})
    ways: dict[Division, Options] = {
        "mig": replace(options, sharing=None),
        "fractions": replace(options, sharing=options.sharing or "hami"),
    }
    return Candidate(
        trial,
        {way: entry if each == options else size_workload(past, then, each) for way, each in ways.items()},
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
    size = kruize.size_of(intervals, model, current)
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
