"""Values over time. A *signal* is a number, or a function from an array of epoch seconds to values.

A signal of None, or a NaN within one, is a sample that was never scraped.
"""

import datetime

import numpy as np

from tests.servers.prometheus import STALE, Series


def sample(signal, times):
    values = signal(times) if callable(signal) else np.nan if signal is None else signal
    samples = np.empty(times.shape)  # on a short pod's few samples, several times as quick as broadcast_to
    samples[...] = values
    return samples


def epoch(moment):
    """Epoch seconds from a number, an aware datetime or RFC 3339 text."""
    if isinstance(moment, str):
        moment = datetime.datetime.fromisoformat(moment)
    return moment.timestamp() if isinstance(moment, datetime.datetime) else moment


def spike(base, peak, at, seconds):
    """`peak` for `seconds` from `at`, and otherwise `base`. With a peak of None it is a gap."""
    return lambda t: np.where((t >= epoch(at)) & (t < epoch(at) + seconds), sample(peak, t), sample(base, t))


def change(before, after, at):
    return lambda t: np.where(t < epoch(at), sample(before, t), sample(after, t))


def noise(low, high, seed=0):
    """Uniform between the two, and the same on every run."""
    return lambda t: np.random.default_rng(seed).uniform(low, high, len(t))


def scraped(name, labels, times, values, stale_at=None):
    """The Series that a scrape leaves: no sample for a NaN, and a staleness marker at `stale_at`."""
    values = sample(values, times)
    if np.count_nonzero(missing := np.isnan(values)):
        times, values = times[~missing], values[~missing]
    if stale_at is not None and len(times):
        times, values = np.concatenate((times, [stale_at])), np.concatenate((values, [STALE]))
    return Series({"__name__": name, **labels}, times, values)
