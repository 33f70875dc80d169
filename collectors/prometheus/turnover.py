"""How quickly an exporter's series come and go, which decides how its metrics are best read."""

import math
from functools import cache
from itertools import chain

import numpy as np

from collectors.prometheus import names
from collectors.prometheus.client import Prometheus, RangeQuery
from collectors.prometheus.discovery import MetricSource, SeriesIndex
from collectors.prometheus.promql import half_open
from models.usage.buckets import DAY_SECONDS, HOUR_SECONDS, Array, Window

_COUNT_STEP_SECONDS = 2 * HOUR_SECONDS
_MAX_BRIEF_SECONDS = 4 * HOUR_SECONDS


class Turnover:
    """One metric speaks for each exporter, and each question is put to the server once."""

    def __init__(self, prometheus: Prometheus, namespace: str, window: Window, index: SeriesIndex) -> None:
        self._prometheus, self._namespace, self._window, self._index = prometheus, namespace, window, index
        self._shares = cache(self._shares_of_series)

    def share_at_once(self, source: MetricSource) -> float:
        """The largest share of an exporter's series that exist at one time. Short jobs make it tiny."""
        shares = self._shares(_family(source), "count({})", _COUNT_STEP_SECONDS)
        return 1 if shares is None else min(sum(float(np.nanmax(row)) for row in shares), 1)

    def samples_in_series(self, source: MetricSource) -> float:
        """The samples in the exporter's average series. Infinite where counting them would cost much."""
        shares = self._shares(_family(source), "count({})", _COUNT_STEP_SECONDS)
        if shares is None or _total(shares) * _COUNT_STEP_SECONDS > _MAX_BRIEF_SECONDS:
            return math.inf
        daily = f"sum(count_over_time({{}}[{half_open(DAY_SECONDS)}]))"
        return _total(self._shares(_family(source), daily, DAY_SECONDS) or []) or math.inf

    def _shares_of_series(self, family: tuple[str, ...], template: str, step: int) -> list[Array] | None:
        """An expression's values over the window, divided by the number of series. None without series."""
        sources = self._index.sources(family)
        if not (total := sum(len(source.series) for source in sources)):
            return None
        end = int(self._window.end)
        start = end - int(self._window.seconds) // step * step
        selectors = (
            self._prometheus.selector(source.written_name, *source.matchers(self._namespace))
            for source in sources
        )
        queries = [RangeQuery(template.format(selector), start, end, 1, step) for selector in selectors]
        replies = chain(*self._prometheus.query_ranges(queries, self._namespace))
        return [reply.values / total for reply in replies]


def _family(source: MetricSource) -> tuple[str, ...]:
    if source.name in chain(*names.DCGM):
        return tuple(names.FRAMEBUFFER)
    if source.name in chain(*names.KUBE_STATE):  # which lists a pod from its creation to its deletion
        return (names.POD_INFO,)
    return tuple(names.WORKING_SET)


def _total(rows: list[Array]) -> float:
    return sum(float(np.nansum(row)) for row in rows)
