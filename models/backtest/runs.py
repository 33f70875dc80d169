"""Batch work, run by run: each run is sized on those that had finished before it began."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from models.backtest import scoring
from models.backtest.results import RULE_TITLES, Peaks, Rule, RunScore, RunTrial
from models.backtest.splitting import as_of
from models.devices.catalog import GpuModel
from models.kube.job_identity import ENOUGH_RUNS
from models.quantities import GIB
from models.samples.series import SampledWorkload, Trace
from models.sizes import Size
from models.sizing.job_runs import pods_by_run
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Window
from models.usage.workloads import PodUsage, Workload

_GROWTH = 1.25  # sizing afresh for every run would take time in the square of their number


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
