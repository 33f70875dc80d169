"""How much longer work takes on a slice or a fraction.

Fitted on the MISO measurements (Li et al., SoCC 2022): eight training models on an A100's slices.
`python -m benchmarks.slowdown` reproduces the constants and scores each model without its own rows.
"""

import math
from typing import NamedTuple

import numpy as np

from models.devices.catalog import GpuModel, MigProfile
from models.report import Slowdown
from models.sizes import ModelName
from models.sizing.context import SizingContext
from models.sizing.gpu.load import GpuLoad
from models.sizing.statistics import average

LEAST_ACTIVITY = 0.36  # nothing quieter was measured, and the fit is not stretched to it
UNCHANGED = Slowdown(low=1, expected=1, high=1)


class Fit(NamedTuple):
    weights: tuple[float, ...]
    low: float  # measured over fitted, at percentiles 5 and 95
    high: float


WITH_BANDWIDTH = Fit((0.417, 0.547), 0.82, 1.19)
WITHOUT_BANDWIDTH = Fit((0.738,), 0.71, 1.65)


def terms(busy: float, bandwidth: float | None, card: GpuModel, profile: MigProfile | None) -> list[float]:
    """Returns the time added for want of SMs and for want of bandwidth. Both are 0 on the whole card."""
    whole = card.profiles[-1]
    fewer_sms = whole.sms / (profile or whole).sms - 1
    less_bandwidth = whole.memory_slices / (profile or whole).memory_slices - 1
    if bandwidth is None:
        return [busy**2 * fewer_sms]
    return [busy**3 * fewer_sms, math.sqrt(bandwidth) * less_bandwidth]


def slowdown_of(
    busy: float, bandwidth: float | None, card: GpuModel, now: MigProfile | None, then: MigProfile | None
) -> Slowdown | None:
    """Estimates the slowdown between profiles (None is the whole card), within what was measured."""
    if busy < LEAST_ACTIVITY:
        return None
    fit = WITHOUT_BANDWIDTH if bandwidth is None else WITH_BANDWIDTH

    def run_time(profile: MigProfile | None) -> float:
        added = zip(fit.weights, terms(busy, bandwidth, card, profile), strict=True)
        return 1 + sum(weight * term for weight, term in added)

    return _range(run_time(then) / run_time(now), fit)


def slowdown_of_share(busy: float, now: float, then: float) -> Slowdown | None:
    """Estimates the slowdown between two shares of compute, taken to act like those shares of the SMs."""
    if busy < LEAST_ACTIVITY:
        return None
    before, after = (1 + WITHOUT_BANDWIDTH.weights[0] * busy**2 * (1 / share - 1) for share in (now, then))
    return _range(after / before, WITHOUT_BANDWIDTH)


def too_slow(
    context: SizingContext,
    model: ModelName,
    load: GpuLoad,
    fitted: Slowdown | None,
    compute: float,
    paid: float,
) -> str | None:
    """Says why a part of a card is too slow. `compute` is its share of the SMs, and `paid` of the price."""
    allowed = context.options.max_slowdown
    if fitted and context.workload.lifecycle == "batch" and fitted.expected * paid >= 1:
        return f"a run would take {fitted.expected:.1f} times as long, and so cost no less"
    if model == "cost":
        return None
    if fitted:
        slower, cause = fitted.high - 1, "work could take"
    else:  # a peak of twice the share takes twice as long; one inside the share, no longer
        slower = average(np.maximum(load.bursts, compute)) / compute - 1
        cause = "its bursts would on average take"
    return f"{cause} {slower:.0%} longer, and {allowed:.0%} is allowed" if slower > allowed + 1e-9 else None


def _range(expected: float, fit: Fit) -> Slowdown:
    low, high = expected * fit.low, expected * fit.high
    # A smaller slice is never faster, nor a larger one slower.
    low, high = (max(low, 1), high) if expected > 1 else (low, min(high, 1))
    return Slowdown(low=round(low, 2), expected=round(expected, 2), high=round(high, 2))
