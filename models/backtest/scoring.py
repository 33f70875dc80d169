"""How one size fared against later use, and the sums over many workloads."""

from collections.abc import Sequence
from typing import TypeVar, get_args

import numpy as np

from models.backtest.results import (
    ConfidenceScore,
    CpuScore,
    GpuScore,
    MemoryScore,
    Peaks,
    RunScore,
    Score,
    Trial,
)
from models.devices.catalog import GpuModel, cards_held
from models.quantities import GIB
from models.report import Confidence
from models.samples.series import Samples, Signal, Trace, containers, devices, pooled
from models.sizes import MODEL_NAMES, Gpu, Size
from models.sizing.failures import is_real_limit
from models.sizing.statistics import highest
from models.usage.buckets import HOUR_SECONDS, Array, Metric, Window
from models.usage.workloads import PodUsage

_Part = TypeVar("_Part", CpuScore, MemoryScore, GpuScore)


def peaks_of(traces: Sequence[Trace], pods: Sequence[PodUsage], part: Window) -> Peaks:
    """Returns the peaks of one part of a history. OOM kills come from the pods, as traces lack them."""
    limits = (highest(pod.usage.within(part).series.get(Metric.OOM_LIMIT)) for pod in pods)
    killed_at = max((round(limit) for limit in limits if limit and is_real_limit(limit)), default=None)
    memory = _highest(containers(traces), Signal.MEMORY)
    return Peaks(
        cpu_cores=_highest(containers(traces), Signal.CPU),
        memory_bytes=None if memory is None else round(memory),
        gpu_memory_mib=_highest(devices(traces), Signal.GPU_MEMORY),
        oom_killed_at_bytes=killed_at,
    )


def _highest(parts: Sequence[Samples], signal: Signal) -> float | None:
    values = pooled(parts, signal)[2]
    return float(values.max()) if len(values) else None


def score_cpu(size: Size, seconds: Array, cores: Array) -> CpuScore:
    """Scores how much demand was above the request. With no request, all of it was."""
    request = size.reserved_cores or 0.0
    demand, unmet = (float((row * seconds).sum()) for row in (cores, np.maximum(cores - request, 0)))
    return _cpu(1, request, demand / HOUR_SECONDS, unmet / HOUR_SECONDS)


def score_memory(size: Size, later: Peaks) -> MemoryScore | None:
    """Scores the limit against later use, or else the request, so that having no limit gains nothing."""
    limit = size.memory_limit_bytes or size.memory_request_bytes
    if limit is None or (later.memory_bytes is None and later.oom_killed_at_bytes is None):
        return None
    exceeded = (later.memory_bytes or 0) > limit or (later.oom_killed_at_bytes or 0) >= limit
    return MemoryScore(gib=limit / GIB, overruns=int(exceeded))


def score_gpu(gpu: Gpu | None, card: GpuModel | None, earlier: Peaks, later: Peaks) -> GpuScore | None:
    """Scores a GPU against the memory that a slice really offers, which is less than its name says."""
    if gpu is None or earlier.gpu_memory_mib is None or later.gpu_memory_mib is None:
        return None
    if gpu.is_exclusive and gpu.profile is None:
        return GpuScore(cards=gpu.count, below_seen_peak=0, overruns=0)
    if card and gpu.is_exclusive and (profile := card.profile(gpu.profile)):
        cards, memory_mib = gpu.count * card.card_share(profile), float(profile.usable_mib)
    elif card and gpu.scheduler and gpu.share:
        cards = cards_held(gpu, card) or gpu.count
        memory_mib = gpu.share.memory_mib or card.memory_mib * (gpu.share.fraction or 1)
    else:
        return None
    return GpuScore(
        cards=cards,
        below_seen_peak=int(earlier.gpu_memory_mib > memory_mib),
        overruns=int(later.gpu_memory_mib > memory_mib),
    )


def add_run_scores(scores: Sequence[RunScore]) -> RunScore:
    requested = [score.requested_gib_hours for score in scores]
    return RunScore(
        runs=sum(score.runs for score in scores),
        killed=sum(score.killed for score in scores),
        gib_hours=round(sum(score.gib_hours for score in scores), 6),
        requested_gib_hours=None if None in requested else round(sum(filter(None, requested)), 6),
    )


def by_confidence(trials: Sequence[Trial]) -> tuple[ConfidenceScore, ...]:
    scored = [trial for trial in trials if trial.scores["cost"].memory or trial.scores["cost"].gpu]
    levels = get_args(Confidence)
    groups = {level: [trial for trial in scored if trial.confidence == level] for level in levels}
    return tuple(
        ConfidenceScore(
            confidence=level,
            workloads=len(group),
            overruns={model: sum(trial.scores[model].overrun for trial in group) for model in MODEL_NAMES},
        )
        for level, group in reversed(groups.items())
        if group
    )


def add_scores(scores: Sequence[Score]) -> Score:
    cpu = _add([score.cpu for score in scores])
    return Score(
        cpu=cpu and _cpu(cpu.workloads, cpu.cores, cpu.demand_core_hours, cpu.unmet_core_hours),
        memory=_add([score.memory for score in scores]),
        gpu=_add([score.gpu for score in scores]),
    )


def _add(parts: Sequence[_Part | None]) -> _Part | None:
    """Sums the scores field by field, over the workloads that were scored."""
    scored = [part for part in parts if part]
    if not scored:
        return None
    sums = {name: sum(getattr(part, name) for part in scored) for name in type(scored[0]).model_fields}
    return scored[0].model_copy(update=sums)


def _cpu(workloads: int, cores: float, demand: float, unmet: float) -> CpuScore:
    return CpuScore(
        workloads=workloads,
        cores=round(cores, 6),
        demand_core_hours=round(demand, 6),
        unmet_core_hours=round(unmet, 6),
        unmet_share=round(unmet / demand, 6) if demand else 0,
    )
