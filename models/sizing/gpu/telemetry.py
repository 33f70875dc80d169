"""Whether GPU telemetry can be believed, and whether it shows all of the work.

Missing or contradictory figures never make a GPU look small, and nor do video and graphics, which
utilisation does not show.
"""

import numpy as np
from numpy.typing import NDArray

from models.devices.catalog import GpuModel
from models.findings import FindingCode
from models.sizes import Gpu
from models.sizing.context import SizingContext
from models.sizing.evidence import ENOUGH_SECONDS, LEAST_COVERAGE, WELL_COVERED, note_gaps
from models.sizing.gpu.load import ACTIVE, has_same_profiles
from models.sizing.statistics import highest, known
from models.sizing.timeline import Timeline, activity, mean_activity, video_activity
from models.usage.buckets import BUCKET_SECONDS, Metric, Usage
from models.usage.workloads import DeviceUsage
from models.wording import duration

_OVER_FULL = 1.1  # of the catalogue's memory; a card without ECC has a sixteenth more
_CLEARLY_BUSY = 0.2
_LASTING_BUCKETS = 4  # signals are sampled at different moments, so a brief conflict means nothing
# The catalogue has no power figures, but draw grows with the SMs: on an A100 these are 194 W and 119 W.
_WORKING_WATTS_PER_SM, _RESTING_WATTS_PER_SM = 1.8, 1.1
_USUAL_SMS = 132  # for an unknown card
_PINNED = 0.99
_PLATEAU_WIDTH = 0.02
_SECOND_OPINIONS = {
    Metric.ENGINE_PEAK: "graphics-engine activity",
    Metric.SM_PEAK: "SM activity",
    Metric.DRAM_PEAK: "memory traffic",
}
_ENGINES = {Metric.GPU_ENCODER_PEAK: "encoder", Metric.GPU_DECODER_PEAK: "decoder"}
_VARIANTS = {"+gfx": "graphics", "+me": "video"}  # of a MIG profile, as in 1g.5gb+me
_ENGINE_EFFECTS = {
    "video": (
        FindingCode.GPU_VIDEO,
        "GPU utilisation does not show the video engines, and a slice has fewer of them or none, so the GPU "
        "is neither sliced nor shared.",
    ),
    "graphics": (FindingCode.GPU_GRAPHICS, "An ordinary MIG slice cannot render, so the GPU is kept."),
}


def find_sharing(context: SizingContext, held: Gpu) -> bool:
    by = held.share.by if held.share else None
    devices = context.history("gpu").devices
    shared = any(gpu.shared for gpu in devices)
    if by == "mps" or (by == "time-slicing" and (shared or not devices)):  # MPS hides whose the work is
        how = f"Its card is shared by {'MPS' if by == 'mps' else by}"
    elif held.share and by == "dra" and (held.share.memory_mib or (held.share.fraction or 1) < 1):
        how = "Its claimed device is shared with other containers"
    elif by not in (None, "dra") and (shared or not devices):
        how = f"It holds a {by} fraction of a card"
    elif shared:
        how = "Its card is shared with other pods"
    else:
        return False
    busy = known(context.timeline.busy)
    seen = f" The card was {busy.mean():.0%} active on average." if len(busy) else ""
    why = (
        "so the figures are the whole card's, not this pod's. None of its own were found, or they read 0 "
        "while its card was in use. Scrape HAMi's, KAI's or dcgm-exporter's figures for each pod, or run it "
        "once on a card of its own."
    )
    context.add_finding(FindingCode.GPU_SHARED, f"{how}, {why}{seen}", "gpu")
    return True


def find_gaps(context: SizingContext, held: Gpu) -> None:
    timeline = context.history("gpu")
    coverage = timeline.gpu_coverage or 0
    of_memory = context.history("gpu memory").gpu_memory_coverage or 0
    if not coverage and not timeline.devices:
        problem = "No GPU metrics were found for its pods"
    elif not coverage:
        needed = "profiling metrics, which a slice needs" if held.profile else "utilisation"
        problem = f"Its GPU reports no activity metric; the source must record {needed}"
    elif coverage < LEAST_COVERAGE:
        problem = f"GPU metrics cover only {coverage:.0%} of its running time"
    elif not of_memory:
        problem = "Its GPU reports activity but not framebuffer use"
    elif of_memory < LEAST_COVERAGE:
        problem = f"GPU memory is known for only {of_memory:.1%} of its running time"
    elif pod := _pod_without_framebuffer(timeline):
        problem = f"A GPU of pod {pod} reports activity but not framebuffer use"
    else:
        if (coverage := min(coverage, of_memory)) < WELL_COVERED:
            note_gaps(context, "GPU metrics", coverage)
        return
    if not context.has(FindingCode.GPU_METRICS_MISSING):
        if any(gpu.device.own for gpu in timeline.devices):
            problem += ". A pod's own figure of 0 is unknown, unless its card's pods add up to the card"
        advice = "Unknown is not idle, so the GPU is kept. On a cluster, `recommend doctor` shows why."
        context.add_finding(FindingCode.GPU_METRICS_MISSING, f"{problem}. {advice}", "gpu")


def find_conflict(context: SizingContext, card: GpuModel | None) -> bool:
    for gpu in context.history("gpu").devices:
        if conflict := _over_full(context, gpu, card) or _conflict(gpu, card):
            advice = "One of the two is wrong, so the GPU is kept. Check what records them."
            context.add_finding(FindingCode.SIGNALS_DISAGREE, f"{conflict}. {advice}", "gpu")
            return True
    return False


def find_mixed_cards(context: SizingContext, card: GpuModel) -> None:
    """Keeps a GPU whose pods run on several models of card, since no one profile exists on all."""
    devices = context.timeline.devices
    if len(devices) == 1:
        return
    newest = max(gpu.usage.last_bucket for gpu in devices)
    names = {gpu.device.model_name for gpu in devices if gpu.usage.last_bucket == newest} - {""}
    if not all(has_same_profiles(context.options.catalog.find(name), card) for name in names):
        advice = "Pin it to one model with a node selector to get advice."
        context.add_finding(
            FindingCode.MIXED_GPUS, f"Its pods run on {' and '.join(sorted(names))}. {advice}", "gpu"
        )


def find_hang(context: SizingContext, card: GpuModel | None) -> None:
    """Finds a stuck collective, which spins at 100% while it moves no data and draws little power."""
    if not (context.timeline.busy[-2:] >= _PINNED).any():
        return
    for gpu in (gpu for pod in context.timeline.running_pods for gpu in pod.devices):
        usage = gpu.usage
        if not mean_activity(usage.between(usage.last_bucket, usage.last_bucket))[0] >= _PINNED:
            continue
        power, dram = usage.get(Metric.POWER_MEAN), usage.get(Metric.DRAM_PEAK)
        resting = power < _RESTING_WATTS_PER_SM * card.sms if card else np.zeros(usage.length, dtype=bool)
        stuck = (mean_activity(usage) >= _PINNED) & np.where(np.isnan(power), dram < ACTIVE, resting)
        buckets = len(stuck) if stuck.all() else int(np.argmin(stuck[::-1]))
        if buckets >= _LASTING_BUCKETS:
            sign = "moving no memory" if np.isnan(power[-1]) else f"drawing only {power[-1]:.0f} W"
            context.add_finding(
                FindingCode.POSSIBLY_HUNG,
                f"Its GPU has read 100% busy for {duration(buckets * BUCKET_SECONDS)} while {sign}, as a "
                "stuck job does. Check that its log still advances.",
                "gpu",
            )
            return


def find_plateau(context: SizingContext, timeline: Timeline, card: GpuModel, held: Gpu) -> None:
    """Keeps a slice of g parts whose activity stops at 1/g, as some DCGM versions show saturation."""
    profile = card.profile(held.profile) if held.profile else None
    if profile is None or profile.compute_slices == 1:
        return
    level = 1 / profile.compute_slices
    for gpu in timeline.devices:
        peaks = activity(gpu.usage)
        peaks = peaks[peaks >= ACTIVE]
        if card.profile(gpu.device.profile) != profile or not len(peaks):
            continue
        if peaks.max() <= level + _PLATEAU_WIDTH and np.mean(peaks >= level - _PLATEAU_WIDTH) >= 0.5:
            context.add_finding(
                FindingCode.SLICE_PLATEAU,
                f"Activity stops at {level:.0%}, which is how some DCGM versions show a saturated "
                f"{profile.name}. It does not shrink; compare its throughput on a larger slice.",
                "gpu",
            )
            return


def _pod_without_framebuffer(timeline: Timeline) -> str | None:
    """Names a pod with a device that reports no memory, and so may be the one that holds the most."""
    if len(timeline.devices) > 1:
        for pod in timeline.running_pods:
            for usage in (gpu.usage for gpu in pod.devices):
                lasting = usage.length * BUCKET_SECONDS >= ENOUGH_SECONDS
                current = usage.last_bucket >= pod.usage.last_bucket - 1
                if lasting and current and highest(usage.series.get(Metric.GPU_MEMORY_PEAK)) is None:
                    return pod.pod
    return None


def _over_full(context: SizingContext, gpu: DeviceUsage, card: GpuModel | None) -> str | None:
    peak = highest(gpu.usage.series.get(Metric.GPU_MEMORY_PEAK)) or 0
    if card is None or peak <= card.memory_mib * _OVER_FULL:
        return None
    own = context.options.catalog.find(gpu.device.model_name)  # it may have run on a larger card before
    if own is None or peak <= own.memory_mib * _OVER_FULL:
        return None
    return f"GPU memory reads {peak:,.0f} MiB, but its card, {own.id}, has {own.memory_mib:,}"


def _conflict(gpu: DeviceUsage, card: GpuModel | None) -> str | None:
    usage = gpu.usage
    series, busy = usage.series, mean_activity(usage)
    peak = np.fmax(activity(usage), video_activity(usage))  # video, too, draws power and moves memory
    # A mean is compared with the other's peak, which no honest difference in sampling can put far below it.
    # One small kernel keeps a card busy on few SMs, so only no SM activity at all is a conflict.
    for metric, floor in ((Metric.ENGINE_PEAK, busy / 4), (Metric.SM_PEAK, ACTIVE / 2)):
        if metric in series and _lasts(usage, (busy >= _CLEARLY_BUSY) & (series[metric] < floor)):
            return f"Utilisation reaches {highest(busy):.0%} while {_SECOND_OPINIONS[metric]} stays near zero"
    for metric, name in _SECOND_OPINIONS.items():
        if metric in series:
            floor = ACTIVE if metric is Metric.DRAM_PEAK else series[metric] / 4
            if _lasts(usage, (series[metric] >= _CLEARLY_BUSY) & (peak < floor)):
                return f"Utilisation stays near zero while {name} reaches {highest(series[metric]):.0%}"
    power, working = series.get(Metric.POWER_MEAN), _WORKING_WATTS_PER_SM * (card.sms if card else _USUAL_SMS)
    if power is not None and _lasts(usage, (power > working) & (peak < ACTIVE)):
        return f"Activity reads zero while the card draws up to {highest(power):.0f} W"
    if highest(series.get(Metric.GPU_MEMORY_PEAK)) == 0 and _lasts(usage, busy >= ACTIVE):
        return "The GPU is active while its framebuffer use reads zero"
    return None


def _lasts(usage: Usage, buckets: NDArray[np.bool_]) -> bool:
    return int(np.count_nonzero(buckets)) >= min(_LASTING_BUCKETS, usage.length)


def find_engines(context: SizingContext, held: Gpu) -> None:
    """Keeps a GPU whose video engines were seen at work, or that is set up for video or graphics."""
    signs: dict[str, tuple[str, str]] = {}  # by need: what shows it, and any remedy. The last is the best
    for detected in context.runtimes:
        if need := detected.runtime.needs:
            signs[need] = f"{detected.runtime.name} asks for {need}", detected.runtime.remedy or ""
    for suffix, variant_need in _VARIANTS.items():
        if suffix in (held.profile or ""):
            signs[variant_need] = f"Its {held.profile} slice was chosen for {variant_need}", ""
    peaks = {name: context.history("gpu").peak(metric) or 0 for metric, name in _ENGINES.items()}
    if used := [f"{name} reached {min(peak, 1):.0%}" for name, peak in peaks.items() if peak >= ACTIVE]:
        signs["video"] = f"Its video {' and its '.join(used)}", ""
    for sort, (sign, remedy) in signs.items():
        code, effect = _ENGINE_EFFECTS[sort]
        context.add_finding(code, f"{sign}. {effect} {remedy}".strip(), "gpu")
