"""Reads one namespace's metrics as 15-minute buckets, for all of its pods or for the few that need it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, compress

import numpy as np

from collectors.prometheus.client import Prometheus, RangeQuery
from collectors.prometheus.discovery import NAMESPACE_LABELS, MetricSource, discover
from collectors.prometheus.labels import Labels, canonical
from collectors.prometheus.names import (
    DCGM,
    FRAMEBUFFER,
    KUBE_STATE,
    PHASE,
    POD_INFO,
    WORKING_SET,
    MetricNames,
)
from collectors.prometheus.promql import duration, matcher, one_of
from collectors.prometheus.queries import (
    Buckets,
    MetricQuery,
    RangeSelector,
    SeriesByContainer,
    SeriesKey,
    key_of,
    merged,
    over_time,
)
from models.usage.buckets import BUCKET_SECONDS, Metric, Usage, Window

USUAL_INTERVAL_SECONDS = 30
"""Between samples, where there are too few to tell."""

COARSE_STEP_BUCKETS = 8
"""For values that hardly change, and to find the series that are worth reading in full."""
ANY_METRIC = Metric.RUNNING_SECONDS
"""The name under which to read values that are not usage."""

_MAX_SPANS = 4  # so that the number of queries does not grow with the number of pods
_MIN_GAP_STEPS = 16
_COMMON_INTERVALS = (1, 5, 10, 15, 20, 30, 60, 120, 300)


class Reader:
    """It reads one bucket before and after the window too, to tell which buckets a pod only partly ran in."""

    def __init__(self, prometheus: Prometheus, namespace: str, window: Window) -> None:
        self.prometheus, self.namespace, self.window = prometheus, namespace, window
        self.tail_seconds = window.end % BUCKET_SECONDS
        self.first = window.first_bucket - 1
        self.last = window.last_bucket + (not self.tail_seconds)
        self.index = discover(prometheus, namespace, Window((self.first - 1) * BUCKET_SECONDS, window.end))
        self.queries: set[str] = set()
        self._known_keys: dict[object, list[SeriesKey]] = {}
        self._shares_at_once: dict[tuple[str, ...], float] = {}

    def read(self, *queries: MetricQuery) -> list[SeriesByContainer]:
        """The result of each query. They are sent together, so that the server is never left waiting."""
        planned = [
            (position, source, request)
            for position, query in enumerate(queries)
            for source in self.index.sources(query.names)
            for request in self._range_queries(query, source)
        ]
        replies = self.prometheus.query_ranges([request for _, _, request in planned], self.namespace)
        parts: list[list[tuple[SeriesKey, Usage]]] = [[] for _ in queries]
        for (position, source, _), reply in zip(planned, replies, strict=True):
            query = queries[position]
            unit = 1 if query.counts else query.names[source.name]
            for labels, first_bucket, values in reply:
                key = key_of(labels, query.labels)
                if self._is_ours(labels, key) and (query.wanted is None or key in query.wanted):
                    parts[position].append(
                        (key, Usage(first_bucket, {query.metric: values if unit == 1 else values / unit}))
                    )
        return [_only_wanted(merged(found), query) for found, query in zip(parts, queries, strict=True)]

    def latest(self, names: MetricNames, labels: tuple[str, ...] = ()) -> dict[SeriesKey, float]:
        """The values at the window's end, which costs the server next to nothing."""
        values: dict[SeriesKey, float] = {}
        for source in self.index.sources(names):
            for series in self.prometheus.instant(self.selector(source), self.window.end, self.namespace):
                found = canonical(series["metric"])
                key, value = key_of(found, labels), float(series["value"][1])
                if self._is_ours(found, key) and math.isfinite(value):
                    values[key] = max(value, values.get(key, value))
        return values

    def nonzero_counters(self, names: MetricNames, instance_label: str) -> dict[SeriesKey, None]:
        """The containers whose counter was ever above zero. One that is zero at the end never was."""
        now = self.latest(names, (instance_label,))
        keys = self.keys(names, (instance_label,))
        gone = {key.of_container: None for key in keys if key not in now}
        (positive,) = self.ever_positive(MetricQuery(ANY_METRIC, names, wanted=gone))
        return positive | {key.of_container: None for key, count in now.items() if count}

    def ever_positive(self, *queries: MetricQuery) -> list[dict[SeriesKey, None]]:
        """For each query, the keys with any sample above zero. Long steps and empty replies make it cheap."""
        positive = over_time("max", " > 0")
        coarse = (replace(query, expression=positive, step_buckets=COARSE_STEP_BUCKETS) for query in queries)
        return [dict.fromkeys(found) for found in self.read(*coarse)]

    def interval_seconds(self, names: MetricNames, pod: str | None, bucket: int) -> float | None:
        """The time between samples, from the raw ones of a pod, or of all pods, around a bucket."""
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
        """The scrape interval in the middle of the longest series. One job scrapes all of a kind alike."""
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
        """The key of each of a source's series. Most sources are read several times."""
        if (name := (source.written_name, source.style, labels)) not in self._known_keys:
            self._known_keys[name] = [key_of(series, labels) for series in source.series]
        return self._known_keys[name]

    def _is_ours(self, labels: Labels, key: SeriesKey) -> bool:
        for label in NAMESPACE_LABELS:
            if labels.get(label):
                return bool(key.pod) and labels[label] == self.namespace
        return bool(key.pod)

    def _range_queries(self, query: MetricQuery, source: MetricSource) -> Iterator[RangeQuery]:
        """Narrows a query to the pods and the stretches of time that are wanted."""
        if query.wanted is not None and not query.wanted:
            return
        keys = self._keys(source, query.labels)
        if query.filters:
            keys = list(compress(keys, map(query.passes_filters, source.series)))
        wanted = dict.fromkeys(keys) if query.wanted is None else query.wanted
        pods = {key.pod for key in keys if key in wanted}
        if not pods or not source.style.pod:
            return
        step = BUCKET_SECONDS * query.step_buckets
        matchers = [matcher(source.written(label), sign, value) for label, sign, value in query.filters]
        # Grouping costs the server more than it saves, unless there are copies to drop.
        grouped = len(keys) > 1.5 * len(set(keys))

        def expression(seconds: float) -> str:
            selected = RangeSelector(self.selector(source, *matchers), seconds, query.names[source.name])
            plain = query.expression(selected)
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
            if request.steps > 1 and series * request.steps > self.prometheus.max_points:
                request = replace(request, share_at_once=self._share_at_once(source))
            yield request

    def _share_at_once(self, source: MetricSource) -> float:
        """The largest share of an exporter's series that exist at one time. Short jobs make it tiny."""
        family: tuple[str, ...] = tuple(WORKING_SET)
        if source.name in chain(*DCGM):
            family = tuple(FRAMEBUFFER)
        elif source.name in chain(*KUBE_STATE):  # which lists a pod from its creation to its deletion
            family = (POD_INFO,)
        if family not in self._shares_at_once:
            step, sources = COARSE_STEP_BUCKETS * BUCKET_SECONDS, self.index.sources(family)
            end = int(self.window.end)
            start = end - int(self.window.seconds) // step * step
            counts = [RangeQuery(f"count({self.selector(own)})", start, end, 1, step) for own in sources]
            replies = chain(*self.prometheus.query_ranges(counts, self.namespace))
            at_once = sum(float(np.nanmax(reply.values)) for reply in replies)
            total = sum(len(own.series) for own in sources)
            self._shares_at_once[family] = min(at_once / total, 1) if total else 1
        return self._shares_at_once[family]

    def _spans(self, wanted: Iterable[Buckets | None], step: int) -> Iterator[tuple[int, int, float]]:
        """The first and last step of a few stretches that cover the buckets, and the seconds in a step."""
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


def _only_wanted(found: SeriesByContainer, query: MetricQuery) -> SeriesByContainer:
    """A query covers more pods and time than were wanted. What is kept must not depend on that."""
    if query.wanted is None:
        return found
    kept = {}
    for key, usage in found.items():
        if (buckets := query.wanted[key]) is not None:
            values, positions = usage.series[query.metric], buckets - usage.first_bucket
            positions = positions[(positions >= 0) & (positions < len(values))]
            if len(positions) < len(values):
                chosen = values[positions]
                values[:] = np.nan
                values[positions] = chosen
        if (trimmed := usage.trimmed()).series:
            kept[key] = trimmed
    return kept


def _usual(seconds: float) -> float:
    """cAdvisor stamps its own samples, so their gaps scatter around the scrape interval."""
    nearest = min(_COMMON_INTERVALS, key=lambda usual: abs(math.log(usual / seconds)))
    return nearest if 0.8 <= nearest / seconds <= 1.25 else max(round(seconds), 1)
