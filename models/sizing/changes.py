"""Restarts the history of whatever changed along with the image, the arguments or the card.

Each aspect is judged alone, so that a new image that only uses more CPU keeps last week's memory peak.
"""

from collections.abc import Callable
from dataclasses import replace

from models.devices.catalog import Catalog
from models.findings import FindingCode
from models.quantities import describe_bytes
from models.sizes import RESOURCES
from models.sizing.context import SizingContext
from models.sizing.evidence import ENOUGH_SECONDS
from models.sizing.gpu.load import card_use
from models.sizing.statistics import percentile, ranked
from models.sizing.timeline import Timeline, bucket_end, timeline_of
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, Array, Metric, Usage, Window
from models.wording import duration, resource_name

_SIGNIFICANT_RATIO = 1.25  # less than this is within the headroom
_FEWEST_BUCKETS = 4
_ROLLOUT_BUCKETS = 9  # old and new pods may run side by side for two hours
_FEWEST_RUNS = 3  # one-off runs differ anyway: one small run is not a new normal
# An aspect's metric, the smallest difference that matters, and how to say an amount.
_ASPECTS: dict[str, tuple[Metric, float, Callable[[float], str]]] = {
    "cpu": (Metric.CPU_MEAN, 0.05, "{:.2f} cores".format),
    "memory": (Metric.MEMORY_PEAK, 64 * 2**20, describe_bytes),
    "gpu": (Metric.GPU_MEAN, 0.03, "{:.0%} of a card".format),
    "gpu memory": (Metric.GPU_MEMORY_PEAK, 256, "{:,.0f} MiB".format),
}


def restart_histories(context: SizingContext) -> None:
    timeline = context.timeline
    if not context.workload.changes:
        return
    _hold_if_just_changed(context)
    usages = _usages(timeline, context.options.catalog)
    for change in reversed(context.workload.changes):
        last_old = change.last_old_bucket
        unchanged = (aspect for aspect in usages if aspect not in context.restarted)
        moved = {aspect: text for aspect in unchanged if (text := _shift(aspect, usages[aspect], last_old))}
        if not moved:
            continue
        after = _after(context, last_old)
        if context.workload.pool and after.runs < _FEWEST_RUNS:
            continue
        context.restarted.update(dict.fromkeys(moved, after))
        age = duration(timeline.window.end - bucket_end(last_old))
        context.add_finding(
            FindingCode.WORKLOAD_CHANGED,
            f"{age} before the window's end {change.what}, and typical use changed too: "
            f"{'; '.join(moved.values())}. What changed is sized on the time since then.",
        )


def _hold_if_just_changed(context: SizingContext) -> None:
    """Keeps every resource until what runs now has enough history to be compared with its past."""
    change, timeline = context.workload.changes[-1], context.timeline
    wait = bucket_end(change.last_old_bucket + 1 + _FEWEST_BUCKETS) - timeline.window.end
    has_past = context.workload.lifecycle != "batch" and timeline.running_seconds >= ENOUGH_SECONDS
    if has_past and wait >= BUCKET_SECONDS:
        context.add_finding(
            FindingCode.TOO_LITTLE_DATA,
            f"Within the last hour {change.what}. What runs now needs 1 h of history, so nothing shrinks; "
            f"advice is due in about {duration(wait)}.",
            *RESOURCES,
        )


def _after(context: SizingContext, last_old: int) -> Timeline:
    """Returns the history since a change, from the start of its first new pods, which may be their peak."""
    timeline = context.timeline
    cut = timeline.since(bucket_end(last_old))
    early = {
        pod.pod: pod
        for pod in timeline.pods
        if last_old - _ROLLOUT_BUCKETS < pod.usage.first_bucket <= last_old < pod.usage.last_bucket
    }
    if not early:
        return cut
    start = bucket_end(min(pod.usage.first_bucket for pod in early.values()) - 1)
    pods = tuple(early.get(pod.pod, pod) for pod in cut.pods)
    return timeline_of(replace(context.workload, pods=pods), Window(start, timeline.window.end))


def _usages(timeline: Timeline, catalog: Catalog) -> dict[str, Usage]:
    usages = {"cpu": timeline.container, "memory": timeline.container}
    if timeline.devices:
        busy = Usage(timeline.container.first_bucket, {Metric.GPU_MEAN: card_use(timeline, catalog).busy})
        usages |= {"gpu": busy, "gpu memory": timeline.gpu}
    return usages


def _shift(aspect: str, usage: Usage, last_old: int) -> str | None:
    metric, smallest, spell = _ASPECTS[aspect]
    # The bucket after the last old one can hold both versions, or only the new one starting up.
    old = ranked(usage.between(usage.first_bucket, last_old).get(metric))
    new = ranked(usage.between(last_old + 2, usage.last_bucket).get(metric))
    if len(old) < _FEWEST_BUCKETS or len(new) < _FEWEST_BUCKETS:
        return None
    before, now = percentile(old, 50), percentile(new, 50)
    if abs(now - before) < smallest or not (_is_below(old, new) or _is_below(new, old)):
        return None
    return f"{resource_name(aspect)} from {spell(before)} to {spell(now)}"


def _is_below(lower: Array, higher: Array) -> bool:
    """Tells whether one series is clearly lower. Under a day may be just a night, so ranges must part."""
    if min(len(lower), len(higher)) * BUCKET_SECONDS < DAY_SECONDS:
        return percentile(lower, 95) * _SIGNIFICANT_RATIO < percentile(higher, 10)
    return all(percentile(lower, rank) * _SIGNIFICANT_RATIO < percentile(higher, rank) for rank in (50, 95))
