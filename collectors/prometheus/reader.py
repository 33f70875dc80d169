"""Reads one namespace's metrics as 15-minute buckets, for all of its pods or for the few that need it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, compress

import numpy as np

from collectors.prometheus import recorded
from collectors.prometheus.client import MAX_RANGE_SECONDS, Prometheus, RangeQuery, SeriesValues
from collectors.prometheus.discovery import MetricSource, SeriesIndex, namespace_of
from collectors.prometheus.names import PHASE, WORKING_SET, Labels, MetricNames, canonical
from collectors.prometheus.promql import duration, matcher, one_of
from collectors.prometheus.queries import (
    Buckets,
    MetricQuery,
    SeriesByContainer,
    SeriesKey,
    key_of,
    merged,
)
from collectors.prometheus.raw_samples import RawSamples, Turnover, fetch_raw
from collectors.prometheus.reductions import MEAN, OverTime, RangeSelector, Rate, Reduction
from collectors.prometheus.transport import OverloadedError
from models.usage.buckets import BUCKET_SECONDS, Array, Metric, Usage, Window

USUAL_INTERVAL_SECONDS = 30
"""Between samples, where there are too few to tell."""

COARSE_STEP_BUCKETS = 8
"""For values that hardly change, and to find the series that are worth reading in full."""
ANY_METRIC = Metric.RUNNING_SECONDS
"""The name under which to read values that are not usage."""

_ANY_POSITIVE = OverTime("max", only_positive=True)
_MAX_SPANS = 4  # so that the number of queries does not grow with the number of pods
_MIN_GAP_STEPS = 16
_COMMON_INTERVALS = (1, 5, 10, 15, 20, 30, 60, 120, 300)


class Reader:
    """Reads a namespace's metrics, with a bucket more on each side to tell where a pod only partly ran."""

    def __init__(self, prometheus: Prometheus, namespace: str, window: Window) -> None:
        self.prometheus, self.namespace, self.window = prometheus, namespace, window
        self.tail_seconds = window.end % BUCKET_SECONDS
        self.first = window.first_bucket - 1
        self.last = window.last_bucket + (not self.tail_seconds)
        self.index = SeriesIndex(prometheus, namespace, Window((self.first - 1) * BUCKET_SECONDS, window.end))
        self.queries: set[str] = set()
        self._known_keys: dict[object, list[SeriesKey]] = {}
        self._turnover = Turnover(prometheus, namespace, window, self.index)
        self._share_recorded = recorded.share_recorded(prometheus, namespace, window, self.index)
        self._at_end = cache(partial(prometheus.instant, at=window.end, namespace=namespace))
        self._raw_samples: dict[tuple[str, float], list[RawSamples] | None] = {}

    def read(self, *queries: MetricQuery) -> list[SeriesByContainer]:
        """Returns each query's result, from recording rules where the server has them."""
        if self._share_recorded:
            return recorded.RecordingRules(self.first, self.last, self._send, self.keys).read(queries)
        return self._send(queries)

    def _send(self, queries: Sequence[MetricQuery]) -> list[SeriesByContainer]:
        """Sends the queries together, so that the server is never left waiting."""
        replies: list[tuple[int, MetricSource, Iterable[SeriesValues]]] = []
        planned: list[tuple[int, MetricSource, RangeQuery]] = []
        for position, query in enumerate(queries):
            for source in self.index.sources(query.names) if query.wanted != {} else ():
                requests = list(self._range_queries(query, source))
                if (reduced := self._shortcut(query, source, requests)) is not None:
                    replies.append((position, source, reduced))
                else:
                    planned += [(position, source, request) for request in requests]
        ranges = self.prometheus.query_ranges([request for _, _, request in planned], self.namespace)
        replies += [(*plan[:2], reply) for plan, reply in zip(planned, ranges, strict=True)]
        parts: list[list[tuple[SeriesKey, Usage]]] = [[] for _ in queries]
        for position, source, reply in replies:
            query = queries[position]
            unit = 1 if query.counts else query.names[source.name]
            is_mean = query.expression == MEAN or isinstance(query.expression, Rate)
            delay = recorded.DELAY_BUCKETS if query.recorded else 0
            for labels, first_bucket, values in reply:
                key = key_of(labels, query.labels)
                if self._is_ours(labels, key) and (query.wanted is None or key in query.wanted):
                    row = _without_rounding_error(values) if is_mean else values
                    usage = Usage(first_bucket - delay, {query.metric: row if unit == 1 else row / unit})
                    parts[position].append((key, usage))
        return [_only_wanted(merged(found), query) for found, query in zip(parts, queries, strict=True)]

    def evaluate(self, expression: str, *, listed: bool = True) -> list[SeriesValues]:
        """Returns an expression's value at the end of each bucket. It may give a series for each pod.

        It is `listed` among the report's queries, unless it names devices and so differs from run to run.
        """
        self.queries.update([expression] if listed else ())
        pods = len({key.pod for key in self.keys(WORKING_SET)})
        spans = self._spans([None], BUCKET_SECONDS)
        requests = [RangeQuery(expression, start, end, pods) for start, end, _ in spans]
        return list(chain(*self.prometheus.query_ranges(requests, self.namespace)))

    def latest(self, names: MetricNames, labels: tuple[str, ...] = ()) -> dict[SeriesKey, float]:
        """Returns the values at the window's end, which costs the server next to nothing."""
        values: dict[SeriesKey, float] = {}
        for source in self.index.sources(names):
            for series in self._at_end(self.selector(source)):
                found = canonical(series["metric"])
                key, value = key_of(found, labels), float(series["value"][1])
                if self._is_ours(found, key) and math.isfinite(value):
                    values[key] = max(value, values.get(key, value))
        return values

    def nonzero_counters(self, names: MetricNames, instance_label: str) -> dict[SeriesKey, None]:
        """Finds the containers whose counter was ever above zero. One that is zero at the end never was."""
        now = self.latest(names, (instance_label,))
        keys = self.keys(names, (instance_label,))
        gone = {key.of_container: None for key in keys if key not in now}
        (positive,) = self.ever_positive(MetricQuery(ANY_METRIC, names, wanted=gone))
        return positive | {key.of_container: None for key, count in now.items() if count}

    def ever_positive(self, *queries: MetricQuery) -> list[dict[SeriesKey, None]]:
        """Finds each query's keys with a sample above zero. Long steps and empty replies make it cheap."""
        # With rules, an empty reply would not show which buckets they have missed.
        if not (self._share_recorded and all(map(recorded.may_be_recorded, queries))):
            coarse = partial(replace, expression=_ANY_POSITIVE, step_buckets=COARSE_STEP_BUCKETS)
            queries = tuple(map(coarse, queries))
        return [
            {key: None for key, usage in found.items() if (usage.get(query.metric) > 0).any()}
            for query, found in zip(queries, self.read(*queries), strict=True)
        ]

    def interval_seconds(self, names: MetricNames, pod: str | None, bucket: int) -> float | None:
        """Returns the time between samples, from the raw ones of a pod, or of all pods, around a bucket."""
        at = min((bucket + 1) * BUCKET_SECONDS, self.window.end)
        for source in self.index.sources(names):
            matchers = [matcher(source.style.pod or "pod", "=", pod)] if pod else []
            raw = f"{self.selector(source, *matchers)}[{duration(3 * BUCKET_SECONDS)}]"
            for series in self.prometheus.instant(raw, at, self.namespace):
                times = [time for time, value in series.get("values", ()) if value != "NaN"]
                if len(times) > 1:
                    gaps = sorted(np.diff(times).tolist())
                    return _usual(gaps[len(gaps) // 2])
        return None

    def usual_interval(self, names: MetricNames, found: SeriesByContainer) -> float:
        """Measures the scrape interval in the middle of the longest series. One job scrapes all alike."""
        if not found:
            return USUAL_INTERVAL_SECONDS
        key = max(found, key=lambda key: (found[key].length, key))
        known = np.flatnonzero(~np.isnan(next(iter(found[key].series.values()))))
        bucket = found[key].first_bucket + int(known[(len(known) - 1) // 2] if len(known) else 0)
        # A pod too brief for two samples of its own is listed by kube-state-metrics for longer.
        estimates = (self.interval_seconds(family, key.pod, bucket) for family in (names, PHASE))
        return next(filter(None, estimates), USUAL_INTERVAL_SECONDS)

    def selector(self, source: MetricSource, *matchers: str) -> str:
        return self.prometheus.selector(source.written_name, *source.matchers(self.namespace), *matchers)

    def keys(self, names: MetricNames, labels: tuple[str, ...] = ()) -> set[SeriesKey]:
        return {key for source in self.index.sources(names) for key in self._keys(source, labels)}

    def _keys(self, source: MetricSource, labels: tuple[str, ...]) -> list[SeriesKey]:
        """Returns the key of each of a source's series. Most sources are read several times."""
        if (name := (source.written_name, source.style, labels)) not in self._known_keys:
            self._known_keys[name] = [key_of(series, labels) for series in source.series]
        return self._known_keys[name]

    def _is_ours(self, labels: Labels, key: SeriesKey) -> bool:
        return bool(key.pod) and namespace_of(labels) in (self.namespace, None)

    def _range_queries(self, query: MetricQuery, source: MetricSource) -> Iterator[RangeQuery]:
        """Narrows a query to the pods and the stretches of time that are wanted."""
        keys = self._keys(source, query.labels)
        if query.filters:
            keys = list(compress(keys, map(query.passes_filters, source.series)))
        wanted = dict.fromkeys(keys) if query.wanted is None else query.wanted
        pods = {key.pod for key in keys if key in wanted}
        if not pods or not source.style.pod:
            return
        step = BUCKET_SECONDS * query.step_buckets
        matchers = _filters(query, source)
        # Grouping costs the server more than it saves, unless there are copies to drop.
        grouped = len(keys) > 1.5 * len(set(keys))

        if query.recorded:
            name = recorded.recorded_name(source.written_name, query.expression)
            source = replace(source, written_name=name)

        def expression(seconds: float) -> str:
            selected = RangeSelector(self.selector(source, *matchers), seconds, query.names[source.name])
            plain = recorded.recorded_value(selected) if query.recorded else query.expression(selected)
            return f"max by ({source.identity(query.labels)}) ({plain})" if grouped else plain

        self.queries.add(expression(step))
        if any(key.pod not in pods for key in keys) and (
            len(pattern := one_of(pods)) <= self.prometheus.max_pattern_length
        ):
            matchers.append(matcher(source.style.pod, "=~", pattern))
            keys = [key for key in keys if key.pod in pods]
        series = len(set(keys) if grouped else keys)
        for start, end, seconds in self._spans((wanted[key] for key in keys if key in wanted), step):
            request = RangeQuery(expression(seconds), start, end, series, step)
            if query.recorded:
                delay, latest = recorded.DELAY_BUCKETS * step, int(self.window.end) // step * step
                start, end = start + delay, min(end + delay, latest)
                request = replace(request, start=start, end=end, share_at_once=self._share_recorded)
            elif request.steps > 1 and series * request.steps > self.prometheus.max_points:
                request = replace(request, share_at_once=self._turnover.share_at_once(source))
            if request.steps > 0:
                yield request

    def _shortcut(
        self, query: MetricQuery, source: MetricSource, requests: list[RangeQuery]
    ) -> Iterable[SeriesValues] | None:
        """Answers those range queries for less where series have few samples, or else gives None."""
        brief = (each.series for each in requests if each.share_at_once < 1 or self._turnover.is_short_window)
        if query.recorded or 4 * max(brief, default=0) < len(source.series):  # or only a few are wanted
            return None
        selector, reduction = self.selector(source, *_filters(query, source)), query.expression
        if not isinstance(reduction, Reduction):
            return None
        try:
            if reduction == _ANY_POSITIVE and query.step_buckets > 1:  # it does not matter when
                return self._in_one_step(query, source, selector)
            if (asked := (selector, reduction.look_back_seconds)) not in self._raw_samples:
                self._raw_samples[asked] = None  # so that a server that refuses is asked only once
                self._raw_samples[asked] = self._fetch_if_few(source, *asked)
        except OverloadedError:  # range queries can be halved until they fit
            return None
        # What is read in long steps is read only once, so its samples are not kept.
        replies = self._raw_samples[asked] if query.step_buckets == 1 else self._raw_samples.pop(asked)
        if replies is None:
            return None
        return chain(*(reply.reduced(reduction, query.step_buckets) for reply in replies))

    def _in_one_step(
        self, query: MetricQuery, source: MetricSource, selector: str
    ) -> list[SeriesValues] | None:
        end = int(self.window.end)
        seconds = end - (self.first - 1) * BUCKET_SECONDS
        is_cheap = self._turnover.is_short_window or self._turnover.few_samples_in_series(source)
        if seconds > MAX_RANGE_SECONDS or not is_cheap:
            return None
        expression = query.expression(RangeSelector(selector, seconds, query.names[source.name]))
        return self.prometheus.query_ranges([RangeQuery(expression, end, end, 1)], self.namespace)[0]

    def _fetch_if_few(self, source: MetricSource, selector: str, look_back: float) -> list[RawSamples] | None:
        # VictoriaMetrics gives staleness markers as samples, which would pass for junk.
        if self.prometheus.rate_looks_back(self.window.end, self.namespace):
            return None
        if not (each := self._turnover.few_samples_in_series(source)):
            return None
        end = int(self.window.end) if self.tail_seconds else self.last * BUCKET_SECONDS
        window, expected = Window((self.first - 1) * BUCKET_SECONDS, end), each * len(source.series)
        return fetch_raw(self.prometheus, self.namespace, selector, window, look_back, expected)

    def _spans(self, wanted: Iterable[Buckets | None], step: int) -> Iterator[tuple[int, int, float]]:
        """Covers the buckets with a few stretches, and yields each one's start, end and seconds in a step."""
        chosen = np.zeros(self.last - self.first + 1, dtype=bool)
        for buckets in wanted:
            chosen[slice(None) if buckets is None else buckets - self.first] = True
            if buckets is None:
                break
        bucket_ends, end = (np.flatnonzero(chosen) + self.first) * BUCKET_SECONDS, int(self.window.end)
        times = np.unique(np.ceil(bucket_ends / step).astype(int)) * step
        # The last step stops at the window's end, unless it is the extra bucket after it.
        if end % step and (times > end).any():
            times = times[times < end]
            yield end, end, end % step
        gaps = np.diff(times)
        widest = [gap for gap in np.argsort(-gaps)[: _MAX_SPANS - 1] if gaps[gap] > _MIN_GAP_STEPS * step]
        for span in np.split(times, [gap + 1 for gap in sorted(widest)]):
            if len(span):
                yield int(span[0]), int(span[-1]), step


def _filters(query: MetricQuery, source: MetricSource) -> list[str]:
    return [matcher(source.written(label), sign, value) for label, sign, value in query.filters]


def _without_rounding_error(means: Array) -> Array:
    """Rounds to nine decimals, since each way of adding samples up differs in the last digits."""
    return np.asarray(np.rint(means.clip(-1e290, 1e290) * 1e9) / 1e9)


def _only_wanted(found: SeriesByContainer, query: MetricQuery) -> SeriesByContainer:
    """Drops the pods and buckets that a query covered but that were not wanted."""
    if query.wanted is None:
        return found
    kept = {}
    for key, usage in found.items():
        values = usage.series[query.metric]
        if (buckets := query.wanted[key]) is not None:
            positions = buckets - usage.first_bucket
            positions = positions[(positions >= 0) & (positions < len(values))]
            if len(positions) < len(values):
                chosen = values[positions]
                values[:] = np.nan
                values[positions] = chosen
        if not (math.isnan(values[0]) or math.isnan(values[-1])):  # the usual case, and quick
            kept[key] = usage
        elif (trimmed := usage.trimmed()).series:
            kept[key] = trimmed
    return kept


def _usual(seconds: float) -> float:
    """Rounds to a common scrape interval, since cAdvisor stamps its own samples and their gaps scatter."""
    nearest = min(_COMMON_INTERVALS, key=lambda usual: abs(math.log(usual / seconds)))
    return nearest if 0.8 <= nearest / seconds <= 1.25 else max(round(seconds), 1)
