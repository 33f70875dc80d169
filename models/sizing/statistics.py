"""Statistics of series with gaps. Nothing measured gives None, never zero and never a warning."""

import math

import numpy as np

from models.usage.buckets import Array, Metric, Usage


def known(values: Array) -> Array:
    gaps = np.isnan(values)
    return values[~gaps] if gaps.any() else values


def highest(values: Array | None) -> float | None:
    if values is None or not len(values):
        return None
    peak = float(np.fmax.reduce(values))
    return None if math.isnan(peak) else peak


def total(usage: Usage, metric: Metric) -> float:
    values = usage.series.get(metric)
    return 0.0 if values is None else float(np.fmax(values, 0).sum())


def ranked(values: Array) -> Array:
    """Returns the known values, lowest first, ready for any number of percentiles."""
    ordered = np.sort(values)  # gaps go last
    return ordered[: ordered.searchsorted(np.nan)]


def percentile(ordered: Array, percent: float) -> float:
    """Returns the nearest rank of a non-empty ranked series, which is a value that was really seen."""
    return float(ordered[max(math.ceil(percent * len(ordered) / 100 - 1e-9), 1) - 1])


def average(values: Array) -> float:
    """Averages a non-empty series without gaps. On a short series this is much quicker than `mean`."""
    return float(values.sum()) / len(values)


def weighted_sum(values: Array, weights: Array) -> tuple[float, float]:
    """Returns the sum of value times weight, and the sum of the weights, where both are known."""
    products = values * weights
    if not math.isnan(whole := float(products.sum())):
        return whole, float(weights.sum())
    both = ~np.isnan(products)
    return float(products[both].sum()), float(weights[both].sum())


def block_peaks(values: Array, blocks_of: int) -> Array:
    """Returns the ranked peaks of blocks of that many buckets, counted back from the newest."""
    return ranked(np.fmax.reduceat(values[::-1], np.arange(0, len(values), blocks_of)))
