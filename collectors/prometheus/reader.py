"""Reads one namespace's metrics as 15-minute buckets, for all of its pods or for the few that need it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus.client import Labels, Prometheus, Sweep
from collectors.prometheus.discovery import NAMESPACE_LABELS, Source, discover, holder_of
from collectors.prometheus.names import PHASE, Names
from collectors.prometheus.promql import duration, half_open, matcher, one_of
from models.usage.buckets import BUCKET_SECONDS, Metric, Usage, Window, merge

Buckets = NDArray[np.intp]
Where = tuple[tuple[str, bool, str], ...]
"""Each is a label, whether it must equal the value or differ from it, and the value."""
K = TypeVar("K", bound=Hashable)

USUAL_INTERVAL_SECONDS = 30
"""Between samples, where there are too few to tell."""

_MAX_SPANS = 4  # so that the number of queries does not grow with the number of pods
_MIN_GAP_BUCKETS = 16
_COMMON_INTERVALS = (1, 5, 10, 15, 20, 30, 60, 120, 300)


class Key(NamedTuple):
    pod: str
    container: str
    extra: tuple[str, ...] = ()  # the values of an Ask's `labels`


Found = dict[Key, Usage]


class Over(NamedTuple):
    """What an expression is built from."""

    selector: str
    seconds: float  # of the bucket, which is less than 15 minutes at the window's end
    unit: float

    @property
    def range(self) -> str:
        return f"{self.selector}[{half_open(self.seconds)}]"


def highest(over: Over) -> str:
    return f"max_over_time({over.range})"


@dataclass(frozen=True)
class Ask:
    metric: Metric  # the name under which the values come back
    names: Names
    expression: Callable[[Over], str] = highest
    labels: tuple[str, ...] = ()  # that tell series of one container apart
    where: Where = ()
    wanted: Mapping[Key, Buckets | None] | None = None  # None is all keys, or all buckets
    every: int = 1  # buckets to a step
    counts: bool = False  # the values are numbers of samples, so they have no unit


class Reader:
    """It reads one bucket before and after the window too, to tell which buckets a pod only partly ran in."""

    def __init__(self, prometheus: Prometheus, namespace: str, window: Window) -> None:
        self._prometheus, self._namespace, self.window = prometheus, namespace, window
        self.tail_seconds = window.end % BUCKET_SECONDS
        self.first = window.first_bucket - 1
        self.last = window.last_bucket + (not self.tail_seconds)
        self.index = discover(prometheus, namespace, Window((self.first - 1) * BUCKET_SECONDS, window.end))
        self.queries: set[str] = set()

    def read(self, *asks: Ask) -> list[Found]:
        """Copies of a series, as from two scrapers, count once: the higher value stands."""
        planned = [
            (position, source, sweep)
            for position, ask in enumerate(asks)
            for source in self.index.sources(ask.names)
            for sweep in self._sweeps(ask, source)
        ]
        answers = self._prometheus.sweep([sweep for _, _, sweep in planned], self._namespace)
        parts: list[list[tuple[Key, Usage]]] = [[] for _ in asks]
        for (position, source, _), rows in zip(planned, answers, strict=True):
            ask = asks[position]
            unit = 1 if ask.counts else ask.names[source.name]
            for labels, first_bucket, values in rows:
                key = key_of(labels, ask.labels)
                if self._is_ours(labels, key) and (ask.wanted is None or key in ask.wanted):
                    usage = Usage(first_bucket, {ask.metric: values if unit == 1 else values / unit})
                    parts[position].append((key, usage))
        return [_as_wanted(merged(found), ask) for found, ask in zip(parts, asks, strict=True)]

    def latest(self, names: Names, labels: tuple[str, ...] = ()) -> dict[Key, float]:
        """The values at the window's end, which costs the server next to nothing."""
        values: dict[Key, float] = {}
        for source in self.index.sources(names):
            selector = self._prometheus.selector(source.name, *source.matchers(self._namespace))
            for each in self._prometheus.instant(selector, self.window.end, self._namespace):
                key, value = key_of(each["metric"], labels), float(each["value"][1])
                if self._is_ours(each["metric"], key) and math.isfinite(value):
                    values[key] = max(value, values.get(key, value))
        return values

    def risen(self, names: Names, instance_label: str) -> dict[Key, None]:
        """The containers whose counter may have risen: all but those where it is still zero at the end."""
        now = self.latest(names, (instance_label,))
        keys = (key_of(labels, (instance_label,)) for labels in self.index.series(names))
        return {Key(key.pod, key.container): None for key in keys if now.get(key) != 0}

    def interval_seconds(self, names: Names, pod: str | None, bucket: int) -> float | None:
        """The time between samples, from the raw ones of a pod, or of all pods, around a bucket."""
        at = min((bucket + 1) * BUCKET_SECONDS, self.window.end)
        for source in self.index.sources(names):
            matchers = source.matchers(self._namespace)
            matchers += [matcher(source.spelling.pod or "pod", "=", pod)] if pod else []
            raw = f"{self._prometheus.selector(source.name, *matchers)}[{duration(3 * BUCKET_SECONDS)}]"
            for each in self._prometheus.instant(raw, at, self._namespace):
                times = [time for time, value in each.get("values", ()) if value != "NaN"]
                if len(times) > 1:
                    gaps = sorted(np.diff(times).tolist())
                    return _usual(gaps[len(gaps) // 2])
        return None

    def usual_interval(self, names: Names, found: Found) -> float:
        """From the middle of the longest series found. One job scrapes all of a kind at one interval."""
        if not found:
            return USUAL_INTERVAL_SECONDS
        key = max(found, key=lambda key: (found[key].length, key))
        known = np.flatnonzero(~np.isnan(next(iter(found[key].series.values()))))
        bucket = found[key].first_bucket + int(known[(len(known) - 1) // 2] if len(known) else 0)
        # A pod too brief for two samples of its own is listed by kube-state-metrics for longer.
        estimates = (self.interval_seconds(each, key.pod, bucket) for each in (names, PHASE))
        return next(filter(None, estimates), USUAL_INTERVAL_SECONDS)

    def rate_looks_back(self) -> bool:
        return self._prometheus.rate_looks_back(self.window.end, self._namespace)

    def _is_ours(self, labels: Labels, key: Key) -> bool:
        named = (labels[label] for label in NAMESPACE_LABELS if labels.get(label))
        return bool(key.pod) and next(named, self._namespace) == self._namespace

    def _sweeps(self, ask: Ask, source: Source) -> Iterator[Sweep]:
        series = [
            labels
            for labels in source.series
            if all((labels.get(label, "") == value) == equal for label, equal, value in ask.where)
        ]
        keys = [key_of(labels, ask.labels) for labels in series]
        wanted = {key: None if ask.wanted is None else ask.wanted.get(key, _NONE) for key in keys}
        wanted = {key: buckets for key, buckets in wanted.items() if buckets is None or len(buckets)}
        if not wanted or not source.spelling.pod:
            return
        matchers = source.matchers(self._namespace)
        matchers += [matcher(label, "=" if equal else "!=", value) for label, equal, value in ask.where]
        # Grouping costs the server more than it saves, unless there are copies to drop.
        grouped = len(keys) > 1.5 * len(set(keys))
        self.queries.add(self._expression(ask, source, matchers, BUCKET_SECONDS * ask.every, grouped))
        pods = {key.pod for key in wanted}
        if any(key.pod not in pods for key in keys) and (
            len(pattern := one_of(pods)) <= self._prometheus.max_pattern_length
        ):
            matchers.append(matcher(source.spelling.pod, "=~", pattern))
            keys = [key for key in keys if key.pod in pods]
        for start, end, seconds in self._times(wanted.values(), ask.every):
            expression = self._expression(ask, source, matchers, seconds, grouped)
            yield Sweep(
                expression, start, end, len(set(keys) if grouped else keys), BUCKET_SECONDS * ask.every
            )

    def _expression(
        self, ask: Ask, source: Source, matchers: list[str], seconds: float, grouped: bool
    ) -> str:
        over = Over(self._prometheus.selector(source.name, *matchers), seconds, ask.names[source.name])
        if not grouped:
            return ask.expression(over)
        present = {label for labels in source.series for label in labels}
        identity = {"exported_namespace", "exported_pod", "exported_container", *source.spelling, *ask.labels}
        return f"max by ({', '.join(sorted(identity & present))}) ({ask.expression(over)})"

    def _times(self, wanted: Iterable[Buckets | None], every: int) -> Iterator[tuple[int, int, float]]:
        """The first and last time of each sweep, and the seconds that a step looks back."""
        chosen = np.zeros(self.last - self.first + 1, dtype=bool)
        for buckets in wanted:
            chosen[slice(None) if buckets is None else buckets - self.first] = True
        step, end = every * BUCKET_SECONDS, int(self.window.end)
        times = np.unique(-((np.flatnonzero(chosen) + self.first) // -every)) * step
        # The last step stops at the window's end, unless it is the extra bucket after it.
        if end % step and times[-1] > end:
            times = times[times < end]
            yield end, end, end % step
        gaps = np.diff(times)
        cuts = [cut for cut in np.argsort(-gaps)[: _MAX_SPANS - 1] if gaps[cut] > _MIN_GAP_BUCKETS * step]
        for span in np.split(times, np.array(sorted(cuts), dtype=int) + 1):
            if len(span):
                yield int(span[0]), int(span[-1]), step


_NONE: Buckets = np.empty(0, dtype=np.intp)


def key_of(labels: Labels, extra: tuple[str, ...] = ()) -> Key:
    return Key(*holder_of(labels), tuple([labels.get(label, "") for label in extra]))


def merged(parts: Iterable[tuple[K, Usage]]) -> dict[K, Usage]:
    grouped: dict[K, list[Usage]] = defaultdict(list)
    for key, usage in parts:
        grouped[key].append(usage)
    return {key: merge(usages) for key, usages in grouped.items()}


def joined(*found: Mapping[K, Usage]) -> dict[K, Usage]:
    return merged(item for each in found for item in each.items())


def buckets_where(found: Found, test: Callable[[Usage], NDArray[np.bool_]]) -> dict[Key, Buckets]:
    """For each key that has any, the buckets that pass."""
    passed = {key: np.flatnonzero(test(usage)) + usage.first_bucket for key, usage in found.items()}
    return {key: buckets for key, buckets in passed.items() if len(buckets)}


def _as_wanted(found: Found, ask: Ask) -> Found:
    """A query covers more pods and time than were wanted. What is kept must not depend on that."""
    if ask.wanted is None:
        return found
    for key, usage in found.items():
        if (buckets := ask.wanted[key]) is not None:
            unwanted = ~np.isin(np.arange(usage.length) + usage.first_bucket, buckets)
            usage.series[ask.metric][unwanted] = np.nan
    return {key: trimmed for key, usage in found.items() if (trimmed := usage.trimmed()).length}


def _usual(seconds: float) -> float:
    """cAdvisor stamps its own samples, so their gaps scatter around the scrape interval."""
    nearest = min(_COMMON_INTERVALS, key=lambda usual: abs(math.log(usual / seconds)))
    return nearest if 0.8 <= nearest / seconds <= 1.25 else max(round(seconds), 1)
