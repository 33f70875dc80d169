"""How the samples of a series become one value for each bucket.

Each reduction is written twice: as PromQL, and as the same arithmetic on raw samples. Tests hold the two
equal on a real Prometheus.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus.promql import duration, half_open
from models.samples.series import run_starts
from models.usage.buckets import BUCKET_SECONDS, Array

Integers = NDArray[np.int64]

BURST_SECONDS = 300
_BUCKET_MS, _BURST_MS = BUCKET_SECONDS * 1000, BURST_SECONDS * 1000
_STEPS_MS = range(_BURST_MS, _BUCKET_MS + 1, _BURST_MS)
_TIME_BITS = 42  # epoch milliseconds fit, which leaves room for two million series in one number


class RangeSelector(NamedTuple):
    """A metric's selector and the time that one step covers, from which an expression is built."""

    selector: str
    seconds: float  # less than a whole step at the window's end
    unit: float

    @property
    def range(self) -> str:
        return f"{self.selector}[{half_open(self.seconds)}]"


class Samples(NamedTuple):
    """At least one sample, in order of series and then of time, for the buckets of a stretch of time."""

    series: Integers
    times_ms: Integers
    values: Array
    start_ms: int  # on the grid; samples before it serve only the rate of the first bucket
    end_ms: int

    @property
    def buckets(self) -> Integers:
        return -(-self.times_ms // _BUCKET_MS)


class Points(NamedTuple):
    """The values of buckets, in order of series and then of time."""

    series: Integers
    buckets: Integers
    values: Array

    def where(self, kept: NDArray[np.bool_]) -> "Points":
        return Points(self.series[kept], self.buckets[kept], self.values[kept])


@dataclass(frozen=True)
class OverTime:
    """Reduces a gauge, as `<function>_over_time` does."""

    function: Literal["max", "avg", "sum", "count"]
    only_positive: bool = False
    look_back_seconds = 0

    def __call__(self, selected: RangeSelector) -> str:
        return f"{self.function}_over_time({selected.range}){' > 0' if self.only_positive else ''}"

    def of(self, samples: Samples) -> Points:
        """Reduces as PromQL does: a NaN is counted, spoils a sum or a mean, and leaves a peak alone."""
        buckets = samples.buckets
        starts = run_starts(samples.series << _TIME_BITS | buckets)
        counts = np.diff(starts, append=len(buckets)).astype(np.float64)
        if self.function == "max":
            values = np.fmax.reduceat(samples.values, starts)
        elif self.function == "count":
            values = counts
        else:
            values = np.add.reduceat(samples.values, starts) / (counts if self.function == "avg" else 1)
        points = Points(samples.series[starts], buckets[starts], values)
        return points.where(values > 0) if self.only_positive else points


@dataclass(frozen=True)
class Rate:
    """Reduces a counter: to its `mean` rate, its highest five-minute rate (`burst`), or its `slope`.

    Each range reaches back to the sample before it, so that use between two buckets counts in one of them.
    """

    function: Literal["mean", "burst", "slope"]
    reach_seconds: float
    only_positive: bool = False

    @property
    def look_back_seconds(self) -> float:
        return BURST_SECONDS + self.reach_seconds

    def __call__(self, selected: RangeSelector) -> str:
        seconds = BURST_SECONDS if self.function == "burst" else max(selected.seconds, BURST_SECONDS)
        function = "deriv" if self.function == "slope" else "rate"
        expression = f"{function}({selected.selector}[{half_open(seconds + self.reach_seconds)}])"
        if self.function == "burst" and selected.seconds > BURST_SECONDS:
            steps = f"{half_open(selected.seconds)}:{duration(BURST_SECONDS)}"
            expression = f"max_over_time({expression}[{steps}])"
        return f"{expression} > 0" if self.only_positive else expression

    def of(self, samples: Samples) -> Points:
        """Works out what the expression gives, in each bucket whose range may hold a sample."""
        with_samples = np.unique(samples.series << _TIME_BITS | samples.buckets)
        reached = np.arange(np.ceil(self.look_back_seconds / BUCKET_SECONDS) + 1, dtype=np.int64)
        series, buckets = np.divmod(np.unique(with_samples[:, None] + reached), 1 << _TIME_BITS)
        starts = (buckets - 1) * _BUCKET_MS
        ends = np.minimum(starts + _BUCKET_MS, samples.end_ms)
        reach_ms = round(self.reach_seconds) * 1000
        if self.function == "burst":
            last_steps = np.where(ends - starts > _BURST_MS, ends - ends % _BURST_MS, ends)
            steps = (np.minimum(starts + after, last_steps) for after in _STEPS_MS)
            rates = [_rates(samples, series, step, np.array(_BURST_MS + reach_ms)) for step in steps]
            values = np.fmax.reduce(rates)
        else:
            lengths = np.maximum(ends - starts, _BURST_MS) + reach_ms
            values = (_slopes if self.function == "slope" else _rates)(samples, series, ends, lengths)
        kept = values > 0 if self.only_positive else ~np.isnan(values)
        return Points(series, buckets, values).where(kept & (starts >= samples.start_ms) & (starts < ends))


Reduction = OverTime | Rate
PEAK, MEAN = OverTime("max"), OverTime("avg")


def _ranges(samples: Samples, series: Integers, ends: Integers, lengths: Integers) -> tuple[Integers, ...]:
    """Finds the samples in each range. Returns their positions end to end, and each range's start and count.

    An empty range is given one sample, which like any lone sample has no rate.
    """
    ordered, own = samples.series << _TIME_BITS | samples.times_ms, series << _TIME_BITS
    firsts, stops = (ordered.searchsorted(own | times, "right") for times in (ends - lengths, ends))
    counts = np.maximum(stops - firsts, 1)
    starts = np.cumsum(counts) - counts
    positions = np.arange(counts.sum()) + np.repeat(firsts - starts, counts)
    return np.minimum(positions, len(ordered) - 1), starts, counts


def _rates(samples: Samples, series: Integers, ends: Integers, lengths: Integers) -> Array:
    """Gives rate() as Prometheus 2.34 does. Later ones read a little lower just after a counter begins."""
    positions, starts, counts = _ranges(samples, series, ends, lengths)
    values, times, lasts = samples.values[positions], samples.times_ms[positions], starts + counts - 1
    lost_at_reset = np.append(np.where(values[1:] < values[:-1], values[:-1], 0), 0)
    lost_at_reset[lasts] = 0
    rise = values[lasts] - values[starts] + np.add.reduceat(lost_at_reset, starts)
    sampled = (times[lasts] - times[starts]) / 1000
    usual_gap = sampled / (counts - 1)
    before, after = (times[starts] - ends + lengths - 1) / 1000, (ends - times[lasts]) / 1000
    since_zero = np.where((rise > 0) & (values[starts] >= 0), sampled * (values[starts] / rise), np.inf)
    # The rise is extended to an end of the range that is about one gap away, and else by half a gap.
    before, after = (
        np.where(gap < usual_gap * 1.1, gap, usual_gap / 2) for gap in (np.minimum(before, since_zero), after)
    )
    return np.asarray(rise * ((sampled + before + after) / sampled) / ((lengths - 1) / 1000))


def _slopes(samples: Samples, series: Integers, ends: Integers, lengths: Integers) -> Array:
    """Gives deriv(), the slope of a line fitted by least squares."""
    positions, starts, counts = _ranges(samples, series, ends, lengths)
    firsts = np.repeat(positions[starts], counts)
    seconds = (samples.times_ms[positions] - samples.times_ms[firsts]) / 1000
    rises = samples.values[positions] - samples.values[firsts]
    centred = seconds - np.repeat(np.add.reduceat(seconds, starts) / counts, counts)
    return np.asarray(np.add.reduceat(centred * rises, starts) / np.add.reduceat(centred**2, starts))
