"""How much longer work takes on a slice.

Fitted on the MISO measurements (Li et al., SoCC 2022): eight training models on an A100's slices.
`python -m tests.bench.slowdown` reproduces the constants and scores each model without its own rows.
"""

import math
from typing import NamedTuple

from models.gpus import GpuModel, MigProfile
from models.report import Slowdown

LEAST_ACTIVITY = 0.36  # nothing quieter was measured, and the fit is not stretched to it


class Fit(NamedTuple):
    weights: tuple[float, ...]
    low: float  # measured over fitted, at percentiles 5 and 95
    high: float


WITH_BANDWIDTH = Fit((0.417, 0.547), 0.82, 1.19)
WITHOUT_BANDWIDTH = Fit((0.738,), 0.71, 1.65)


def terms(busy: float, bandwidth: float | None, card: GpuModel, profile: MigProfile | None) -> list[float]:
    """The time added for want of SMs and for want of bandwidth. Both are zero on the whole card."""
    whole = card.profiles[-1]
    fewer_sms = whole.sms / (profile or whole).sms - 1
    less_bandwidth = whole.memory_slices / (profile or whole).memory_slices - 1
    if bandwidth is None:
        return [busy**2 * fewer_sms]
    return [busy**3 * fewer_sms, math.sqrt(bandwidth) * less_bandwidth]


def slowdown_of(
    busy: float, bandwidth: float | None, card: GpuModel, now: MigProfile | None, then: MigProfile | None
) -> Slowdown | None:
    """From one profile to another, where None is the whole card. None outside what was measured."""
    if busy < LEAST_ACTIVITY:
        return None
    fit = WITHOUT_BANDWIDTH if bandwidth is None else WITH_BANDWIDTH

    def run_time(profile: MigProfile | None) -> float:
        added = zip(fit.weights, terms(busy, bandwidth, card, profile), strict=True)
        return 1 + sum(weight * term for weight, term in added)

    expected = run_time(then) / run_time(now)
    low, high = expected * fit.low, expected * fit.high
    # A smaller slice is never faster, nor a larger one slower.
    low, high = (max(low, 1), high) if expected > 1 else (low, min(high, 1))
    return Slowdown(low=round(low, 2), expected=round(expected, 2), high=round(high, 2))
