"""The target of the Kubernetes Vertical Pod Autoscaler 1.8, with its default flags. It has no rule for GPUs.

The VPA keeps histograms whose buckets grow by 5%, and answers with a bucket's upper edge. Percentiles
here are exact, so they can be up to 5% lower than its own.
"""

from collections.abc import Sequence

import numpy as np

from models.quantities import MIB
from models.samples.series import Signal, Trace, containers, pooled, run_starts
from models.sizes import Size
from models.usage.buckets import DAY_SECONDS, Array

_QUANTILE, _MARGIN = 0.9, 1.15
_LEAST_CORES, _LEAST_BYTES = 0.025, 250 * MIB
_MEMORY_DAYS = 8


def size_of(traces: Sequence[Trace], current: Size, end: float) -> Size:
    """Sizes at p90 plus 15%, of CPU samples and of daily memory peaks, with weights that halve daily."""
    changes: dict[str, object] = {}
    times, seconds, cores = pooled(containers(traces), Signal.CPU)
    if len(cores):
        weights = seconds * np.exp2((times - times.max()) / DAY_SECONDS)
        changes["cpu_request_cores"] = max(_quantile(cores, weights) * _MARGIN, _LEAST_CORES)
    if days := [daily for trace in traces if (daily := _daily_peaks(trace, end))]:
        ages, peaks = (np.concatenate(column) for column in zip(*days, strict=True))
        ages -= ages.min()
        recent = ages < _MEMORY_DAYS
        target = round(max(_quantile(peaks[recent], np.exp2(-ages[recent])) * _MARGIN, _LEAST_BYTES))
        changes |= {"memory_request_bytes": target, "memory_limit_bytes": target}
    return current.model_copy(update=changes)


def _daily_peaks(trace: Trace, end: float) -> tuple[Array, Array] | None:
    times, _, memory = pooled([trace.samples], Signal.MEMORY)
    if not len(memory):
        return None
    ages = (end - times) // DAY_SECONDS
    starts = run_starts(ages)
    return ages[starts], np.maximum.reduceat(memory, starts)


def _quantile(values: Array, weights: Array) -> float:
    return float(np.quantile(values, _QUANTILE, weights=weights, method="inverted_cdf"))
