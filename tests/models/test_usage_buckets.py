"""Usage's short cuts give what padding every row to a common grid would."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from models.usage.buckets import Metric, Usage, merge

METRICS = (Metric.CPU_MEAN, Metric.MEMORY_PEAK)
GRID = 20


@st.composite
def usages(draw):
    length = draw(st.integers(0, 5))
    row = st.lists(st.sampled_from([np.nan, 0.0, 1.0, 2.0]), min_size=length, max_size=length).map(np.array)
    return Usage(draw(st.integers(0, 8)), draw(st.dictionaries(st.sampled_from(METRICS), row)))


def padded(usage, metric):
    grid = np.full(GRID, np.nan)
    for position, value in enumerate(usage.series.get(metric, ())):
        grid[usage.first_bucket + position] = value
    return grid


@given(usages(), st.integers(0, 14), st.integers(-1, 14))
def test_over_pads_and_copies(usage, first, last):
    found = usage.over(METRICS[0], first, last)
    np.testing.assert_array_equal(found, padded(usage, METRICS[0])[first : last + 1])
    assert not np.shares_memory(found, usage.get(METRICS[0]))


@given(usages())
def test_trimming_loses_only_gaps(usage):
    trimmed = usage.trimmed()
    for metric in METRICS:
        np.testing.assert_array_equal(padded(trimmed, metric), padded(usage, metric))
    if trimmed.series:
        known = ~np.isnan(list(trimmed.series.values()))
        assert known.any(axis=1).all()
        assert known[:, [0, -1]].any(axis=0).all()


@given(st.lists(usages(), min_size=1, max_size=4))
def test_merging_keeps_the_higher_value(parts):
    for metric in METRICS:
        expected = np.fmax.reduce([padded(part, metric) for part in parts])
        np.testing.assert_array_equal(padded(merge(parts), metric), expected)
