"""Reads the buckets that the chart's optional recording rules have worked out already.

Prometheus evaluates a group of rules at an offset of its own choosing. So each rule wraps our expression
in a subquery, whose steps lie on the grid, and records the latest bucket that ended over five minutes ago.
That leaves time for late samples, and the value is the one that a query of the raw samples would give.

A bucket that was not recorded is unknown, never empty: it is read from the raw samples.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus import names
from collectors.prometheus.client import Prometheus
from collectors.prometheus.discovery import SeriesIndex
from collectors.prometheus.promql import duration, half_open
from collectors.prometheus.queries import Buckets, MetricQuery, SeriesByContainer, SeriesKey, joined
from collectors.prometheus.reductions import MEAN, PEAK, OverTime, RangeSelector, Rate
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Usage, Window

DELAY_BUCKETS = 2
"""From the end of a bucket to the first step on the grid by which its value has been recorded."""

_WAIT_SECONDS = 300  # of the rules, for late samples
_SHORTEST_SECONDS = 12 * HOUR_SECONDS  # of a window; in less, the further requests cost more than they save
_LEAST_SHARE_AT_ONCE = 0.02  # below it, pods are so brief that they have few raw samples
_WITH_RULES = frozenset(chain(*names.DCGM, names.WORKING_SET, names.CPU_SECONDS))

Mask = NDArray[np.bool_]


def recorded_name(name: str, reduction: object) -> str:
    """Names the series in which a rule would record that reduction of a metric. It is empty if none would."""
    if isinstance(reduction, OverTime) and reduction in (PEAK, MEAN):
        return f"gpu_rightsizer:{name}:{reduction.function}15m"
    if isinstance(reduction, Rate) and reduction.function != "slope" and not reduction.only_positive:
        # A rule that was written for another scrape interval gives other rates, and so has another name.
        return f"gpu_rightsizer:{name}:{reduction.function}15m_{reduction.reach_seconds:.0f}s"
    return ""


def recorded_value(selected: RangeSelector) -> str:
    """Picks, of a recorded series, the value of the bucket that ended `DELAY_BUCKETS` before the step."""
    return f"max_over_time({selected.range} offset {duration(BUCKET_SECONDS - _WAIT_SECONDS)})"


def share_recorded(prometheus: Prometheus, namespace: str, window: Window, index: SeriesIndex) -> float:
    """Returns the share of the window's containers that were recorded at its end, or 0 to use no rules."""
    sources = index.sources(names.WORKING_SET)
    if window.seconds < _SHORTEST_SECONDS or not sources:
        return 0
    selector = prometheus.selector(recorded_name(sources[0].name, PEAK), *sources[0].matchers(namespace))
    count = f"count(count_over_time({selector}[{half_open(HOUR_SECONDS)}]))"
    at_end = sum(float(reply["value"][1]) for reply in prometheus.instant(count, window.end, namespace))
    share = min(at_end / sum(len(source.series) for source in sources), 1)
    # VictoriaMetrics evaluates subqueries and rates in ways of its own.
    return 0 if share < _LEAST_SHARE_AT_ONCE or prometheus.rate_looks_back(window.end, namespace) else share


def may_be_recorded(query: MetricQuery) -> bool:
    """Tells whether the chart has rules for such a query's metric and reduction."""
    has_rules = query.names.keys() <= _WITH_RULES and bool(recorded_name("", query.expression))
    return has_rules and query.step_buckets == 1


@dataclass(frozen=True)
class RecordingRules:
    """Reads the buckets from `first` to `last`, from rules as far as those go."""

    first: int
    last: int
    send: Callable[[Sequence[MetricQuery]], list[SeriesByContainer]]
    keys: Callable[[names.MetricNames, tuple[str, ...]], Iterable[SeriesKey]]

    def read(self, queries: Sequence[MetricQuery]) -> list[SeriesByContainer]:
        """Reads what was recorded, then the buckets that no series has, then the gaps in single ones.

        Samples in such a gap show that one of several servers did not record. It may have had other series
        that began or ended then, and so have no gap. So those buckets are read again for all.
        """
        queries = [replace(query, recorded=may_be_recorded(query)) for query in queries]
        recorded = self.send(queries)
        missed = list(map(self._missed_by_all, queries, recorded))
        found = list(map(joined, recorded, self.send(list(map(self._of_all_series, queries, missed)))))
        in_gaps = self.send(list(map(self._gaps, queries, recorded, found, missed)))
        missed = list(map(self._with_values, queries, in_gaps))
        return list(map(joined, found, self.send(list(map(self._of_all_series, queries, missed)))))

    def _with_values(self, query: MetricQuery, found: SeriesByContainer) -> Mask:
        known = np.zeros(self.last - self.first + 1, dtype=bool)
        for usage in found.values() if query.recorded else ():
            known[self._place(usage)] |= ~np.isnan(usage.get(query.metric))
        return known

    def _missed_by_all(self, query: MetricQuery, recorded: SeriesByContainer) -> Mask:
        """Marks where the rule did not run, since it records all series or none, and where it first did.

        Behind one address there may be several servers. In that first bucket a series shows that its own
        began to record later than the others, and in the newest, which no rule has yet, that it has stopped.
        """
        missed = ~self._with_values(query, recorded)
        missed[missed.argmin()] = True
        return missed

    def _of_all_series(self, query: MetricQuery, buckets: Mask) -> MetricQuery:
        return _raw(query, dict.fromkeys(self._keys(query), np.flatnonzero(buckets) + self.first))

    def _gaps(
        self, query: MetricQuery, recorded: SeriesByContainer, found: SeriesByContainer, read: Mask
    ) -> MetricQuery:
        """Asks for the unread gaps within each series, and for all of one that has no recorded value."""
        wanted = dict.fromkeys(self._keys(query), np.flatnonzero(~read) + self.first)
        for key in recorded.keys() & wanted.keys():
            gaps = np.isnan(found[key].get(query.metric)) & ~read[self._place(found[key])]
            wanted[key] = np.flatnonzero(gaps) + found[key].first_bucket
        return _raw(query, wanted)

    def _keys(self, query: MetricQuery) -> Iterable[SeriesKey]:
        return self.keys(query.names, query.labels) if query.recorded and query.wanted != {} else ()

    def _place(self, usage: Usage) -> slice:
        return slice(usage.first_bucket - self.first, usage.last_bucket - self.first + 1)


def _raw(query: MetricQuery, buckets: Mapping[SeriesKey, Buckets]) -> MetricQuery:
    """Makes a query of the raw samples for those of the buckets that it wants."""
    if query.wanted is not None:
        buckets = {
            key: buckets[key] if own is None else np.intersect1d(own, buckets[key], assume_unique=True)
            for key, own in query.wanted.items()
            if key in buckets
        }
    return replace(query, recorded=False, wanted={key: own for key, own in buckets.items() if len(own)})
