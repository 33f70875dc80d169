"""A service's limit on latency, and how slow its requests were for long enough to count."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from models.devices.catalog import GpuModel, MigProfile
from models.durations import parse_latency
from models.findings import FindingCode
from models.sizing.context import SizingContext
from models.sizing.policy import Options
from models.sizing.statistics import known
from models.usage.buckets import Array, Metric, Usage, latency_by, merge
from models.usage.latency import MAX_LATENCY_ANNOTATION
from models.usage.workloads import PodUsage, Workload

_LASTING, _AMONG = 4, 8  # buckets: a level counts once it is reached for an hour in two


class Limit(NamedTuple):
    seconds: float
    metric: Metric

    def figures(self, pods: Iterable[PodUsage]) -> Array:
        """Returns the slowest replica's latency in each bucket that has one, without any pod's start."""
        warm = (_without_starts(pod.usage, self.metric) for pod in pods if self.metric in pod.usage.series)
        return known(merge(warm).get(self.metric))


def limit_of(workload: Workload, options: Options) -> Limit | None:
    """Returns the strictest limit stated for a service. The first of its tables with a query measures it."""
    tables = [
        table for table in options.latency_limits if table.covers(workload.key.namespace, workload.key.name)
    ]
    stated = [table.max_latency for table in tables]
    with suppress(ValueError):  # `find_miswritten_limit` tells its owner
        stated += [parse_latency(workload.stated_latency)] if workload.stated_latency else []
    if not stated or workload.lifecycle != "service":
        return None
    return Limit(min(stated), next((latency_by(t.query) for t in tables if t.query), Metric.LATENCY))


def _without_starts(usage: Usage, metric: Metric) -> Usage:
    """Leaves out the bucket of each start with the next, and the first figure, as a model may load slowly."""
    values = usage.get(metric)
    starts = (usage.get(Metric.RESTARTS) > 0) | (usage.get(Metric.STARTED_AGAIN) > 0)
    starts[:1] = True
    cold = starts | np.roll(starts, 1)
    cold[np.flatnonzero(~np.isnan(values))[:1]] = True
    return Usage(usage.first_bucket, {metric: np.where(cold, np.nan, values)})


def slowest_hour(figures: Array) -> float | None:
    """Returns the highest latency that four of eight figures in a row reached, or None with too few."""
    if len(figures) < _LASTING:
        return None
    stretches = sliding_window_view(figures, min(len(figures), _AMONG))
    return float(np.sort(stretches)[:, -_LASTING].max())


def spelt_latency(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{round(seconds, 2):g} s"


def measure_latency(context: SizingContext) -> None:
    """Records the slowest hour on each profile that it has had, and says how much room its limit leaves."""
    held, limit = context.workload.current.gpu, limit_of(context.workload, context.options)
    if not (held and limit):
        return
    parts = defaultdict(list)
    for pod in context.history("gpu").pods:
        for gpu in pod.devices:  # a pod that keeps its name may have had several
            usage = pod.usage.between(gpu.usage.first_bucket, gpu.usage.last_bucket)
            parts[gpu.device.profile].append(replace(pod, usage=usage))
    levels = {name: level for name, pods in parts.items() if (level := slowest_hour(limit.figures(pods)))}
    context.latency_limit, context.latency_on = limit.seconds, levels
    stated = f"Its limit on latency is {spelt_latency(limit.seconds)}"
    if now := levels.get(held.profile):
        context.add_step(
            "gpu",
            f"{stated}, and requests took {spelt_latency(now)} in their slowest hour. No GPU is advised "
            f"on which they could take over {max(limit.seconds / now, 1):.1f} times as long.",
        )
        return
    source = "the query in [[latency_limits]]"
    if limit.metric == Metric.LATENCY:
        source = "the scrape of vLLM, Triton or Knative, or give a query in [[latency_limits]]"
    context.add_finding(
        FindingCode.LATENCY_UNCHECKED,
        f"{stated}, but under an hour of requests has been measured on this GPU, so the advice is not "
        f"checked against it. If it has had requests, check {source}.",
    )


def would_break(context: SizingContext, slowdown: float) -> str | None:
    """Says how requests that take so many times as long would break the stated limit, if they would."""
    held, limit = context.workload.current.gpu, context.latency_limit
    if held and (now := context.latency_on.get(held.profile)) and now * slowdown > limit:
        return (
            f"requests could take {slowdown:g} x {spelt_latency(now)} = {spelt_latency(now * slowdown)}, "
            f"and its limit is {spelt_latency(limit)}"
        )
    return None


def did_break(context: SizingContext, card: GpuModel, profile: MigProfile) -> str | None:
    """Says that a slice of this size or more has broken the limit, where a larger GPU has held it."""
    limit = context.latency_limit
    shares = {name: card.sm_share(card.profile(name)) for name in context.latency_on}
    holding = max((shares[name] for name, level in context.latency_on.items() if level <= limit), default=0)
    for name, level in context.latency_on.items():
        if level > limit and card.sm_share(profile) <= shares[name] < holding:
            return (
                f"requests took {spelt_latency(level)} on {name}, "
                f"and a larger GPU held its limit of {spelt_latency(limit)}"
            )
    return None


def find_miswritten_limit(context: SizingContext) -> None:
    """Keeps what a limit would protect until its annotation is corrected."""
    if text := context.workload.stated_latency:
        try:
            parse_latency(text)
        except ValueError as error:
            message = f'Its annotation {MAX_LATENCY_ANNOTATION}: "{text[:40]}" cannot be read: {error}.'
            context.add_finding(FindingCode.LATENCY_UNCHECKED, message, "gpu", "cpu")
