from datetime import UTC, datetime

import altair
import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dashboards.charts import MOST_POINTS, daily_chart, trend_chart, usage_chart
from dashboards.series import Series, series_of
from models.devices.catalog import load_catalog
from models.quantities import GIB
from models.report import NamespaceSummary, Period, Recommendation, Report, Run, Spend, Totals
from models.sizes import Gpu, Size
from models.usage.buckets import Metric, Usage, Window
from models.usage.history import Track
from models.usage.workloads import Device
from recommender.formats.html_figures import gauges_of

CATALOG, NAN = load_catalog(), float("nan")
WHOLE = Size(memory_limit_bytes=8 * GIB, gpu=Gpu(resource="nvidia.com/gpu", count=1))
SLICE = Size(memory_limit_bytes=4 * GIB, gpu=Gpu(resource="nvidia.com/mig-1g.5gb", count=1, profile="1g.5gb"))


def at(bucket):
    return datetime.fromtimestamp(bucket * 900, UTC)


def entry(**last_buckets):
    runs = tuple(Run(pod=pod, start=at(0), end=at(last)) for pod, last in last_buckets.items())
    key = {"namespace": "ml0", "kind": "Job", "name": "a", "container": "main", "gpu_model": "A100-40GB"}
    return Recommendation(**key, confidence="low", current=WHOLE, cost=SLICE, performance=SLICE, runs=runs)


def track(pod, metric, values, container="main", device=None):
    return Track(pod, container, "", device, Usage(1, {metric: np.array(values, dtype=float)}))


def gauge(name):
    return next(each for each in gauges_of(entry(), CATALOG) if each.name == name)


def values(chart, field):
    return [row[field] for layer in chart["layer"] for row in layer["data"]["values"] if field in row]


def test_a_series_is_the_busiest_of_the_entrys_own_pods_while_they_ran():
    tracks = [
        track("a", Metric.MEMORY_PEAK, [1, 5, NAN, 1]),
        track("b", Metric.MEMORY_PEAK, [3, 2, 99, 99]),  # it ended after two buckets
        track("a", Metric.MEMORY_PEAK, [99] * 4, container="sidecar"),
        track("other", Metric.MEMORY_PEAK, [99] * 4),
    ]
    series = series_of(entry(a=4, b=2), tracks, Window(0, 3600), CATALOG)
    assert list(series) == ["memory"]
    np.testing.assert_equal(series["memory"].peak, [3, 5, NAN, 1])


def test_activity_on_an_earlier_slice_is_drawn_as_a_share_of_the_card_held_now():
    tracks = [track("a", Metric.GPU_PEAK, [1], device=Device("GPU-0", profile="3g.20gb"))]
    assert series_of(entry(a=1), tracks, Window(0, 900), CATALOG)["gpu"].peak == pytest.approx([42 / 108])


@given(st.lists(st.floats(0, 100) | st.just(NAN), min_size=1, max_size=200), st.integers(1, 50))
def test_thinning_keeps_every_peak_and_every_gap(peaks, most):
    thin = Series(0, 900, np.array(peaks), np.array(peaks)).thinned(most)
    size = round(thin.step / 900)
    assert len(thin.peak) <= most
    for index, (peak, mean) in enumerate(zip(thin.peak, thin.mean, strict=True)):
        known = [each for each in peaks[index * size : (index + 1) * size] if not np.isnan(each)]
        np.testing.assert_allclose([peak, mean], [max(known), np.mean(known)] if known else NAN, atol=1e-9)


def test_one_spike_in_a_year_is_drawn_beside_the_sizes():
    peaks = np.full(365 * 96, float(GIB))
    peaks[12345] = 9 * GIB
    chart = usage_chart(gauge("memory"), Series(0, 900, peaks))
    assert max(filter(None, values(chart, "peak"))) == 9
    assert len(values(chart, "peak")) <= MOST_POINTS + 3
    assert values(chart, "size") == [8, 4, 4]
    assert chart["layer"][0]["encoding"]["y"]["scale"]["domain"][1] > 9


def test_a_gap_breaks_the_line_and_is_never_a_zero():
    chart = usage_chart(gauge("gpu"), Series(0, 900, np.array([0.5, NAN, 0.25])))
    assert [row["peak"] for row in chart["layer"][-1]["data"]["values"]] == [50, 50, None, 25, 25, None]
    assert values(chart, "size") == pytest.approx([100, 100 * 14 / 108, 100 * 14 / 108])


def test_a_days_whiskers_reach_its_extremes():
    peaks = np.full(3 * 96, NAN)
    peaks[:5], peaks[-1] = [1, 2, 3, 4, 90], 7
    assert Series(0, 900, peaks).days() == {0: [1, 2, 3, 4, 90], 2 * 86400: [7] * 5}


def past(days, held):
    totals = Totals(spend=Spend(gpu_hours_held=held))
    window, namespaces = Period(start=at(0), end=at(96 * days)), (NamespaceSummary(namespace="ml0"),)
    return Report(recommendations=(), window=window, totals=totals, namespaces=namespaces)


def test_the_trend_compares_windows_of_different_lengths_and_leaves_out_the_unknown():
    chart = trend_chart([past(1, 48), past(7, 336)], "cost")
    assert (values(chart, "gpus"), values(chart, "what")) == ([2, 2], ["Held", "Held"])


def test_every_chart_is_valid_vega_lite():
    series = Series(0, 900, np.array([0.5, NAN, 0.25]), np.array([0.2, NAN, 0.1]))
    validator = jsonschema.Draft7Validator(altair.vegalite.core.load_schema())
    charts = usage_chart(gauge("gpu"), series), daily_chart(gauge("gpu"), series)
    for chart in (*charts, trend_chart([past(1, 48)], "cost")):
        validator.validate(chart)
