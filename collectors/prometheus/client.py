"""Splits range queries into chunks, sends a few at a time, and turns each reply into arrays at once."""

import math
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from prometheus_api_client import PrometheusConnect

from collectors.prometheus.promql import duration, matcher
from collectors.prometheus.transport import (
    OverloadedError,
    PrometheusAccess,
    RefusedError,
    Transport,
    is_tenant,
)
from models.errors import UsageError
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Array, Window, bucket_of
from models.values import Json

Labels = dict[str, str]

_MAX_STEPS = 10_000  # Prometheus refuses more than 11,000
# Each server ignores the others' parameters.
_WHOLE_ANSWERS = {
    "partial_response": "false",  # Thanos
    "dedup": "true",
    "max_source_resolution": "0s",  # raw samples, since five-minute rates need them
    "deny_partial_response": "1",  # VictoriaMetrics
    "nocache": "1",  # or it moves the steps
}


class SeriesValues(NamedTuple):
    """One series of a reply, from a bucket on. A step without a value is NaN."""

    labels: Labels
    first_bucket: int
    values: Array


@dataclass(frozen=True)
class RangeQuery:
    """An expression to evaluate at `start`, and every `step` seconds up to and including `end`."""

    expression: str
    start: int
    end: int
    series: int  # about how many it gives
    step: int = BUCKET_SECONDS

    @property
    def steps(self) -> int:
        return (self.end - self.start) // self.step + 1


class Prometheus:
    """`namespace` is for OpenShift's tenancy port, which wants it beside the query."""

    def __init__(
        self,
        access: PrometheusAccess,
        cluster_label: str | None = None,
        concurrency: int = 2,
        max_query_points: int = 300_000,
    ) -> None:
        self._transport = Transport(access, concurrency)
        self.url = self._transport.url
        self._cluster = _cluster_matcher(cluster_label)
        self._concurrency, self._max_points = concurrency, max_query_points
        self._looks_back: bool | None = None
        self._max_steps = _MAX_STEPS  # lowered when the server says that a query is too large
        # The server gives up just before we would, which frees it and lets us ask for less.
        self._timeout = duration(access.timeout_seconds * 0.9)
        self._api = PrometheusConnect(
            self.url, session=self._transport, timeout=access.timeout_seconds, method="POST", retry=0
        )

    @property
    def identity(self) -> dict[str, str]:
        """What tells this cluster's metrics from another's. It holds no secret."""
        tenants = (str(value) for name, value in self._transport.headers.items() if is_tenant(name))
        known = {"prometheus": self.url, "cluster_label": "".join(self._cluster), "tenant": next(tenants, "")}
        return {key: value for key, value in known.items() if value}

    @property
    def max_pattern_length(self) -> int:
        """For a list of pods in a selector. In a URL, three must fit in the 4 KiB that proxies allow."""
        return 20_000 if self._transport.can_post else 500

    def selector(self, name: str, *matchers: str) -> str:
        return f"{name}{{{','.join((*matchers, *self._cluster))}}}"

    def rate_looks_back(self, at: float, namespace: str) -> bool:
        """Whether rate() counts from the sample before its range, as VictoriaMetrics' does."""
        if self._looks_back is None:
            one_point = "rate(vector(time())[1m:5m])"
            self._looks_back = bool(
                self.instant(one_point, at // BUCKET_SECONDS * BUCKET_SECONDS - BUCKET_SECONDS, namespace)
            )
        return self._looks_back

    def take_warnings(self) -> list[str]:
        warnings, self._transport.warnings = self._transport.warnings, []
        return list(dict.fromkeys(warnings))

    def series(self, selectors: Sequence[str], window: Window, namespace: str | None) -> list[Labels]:
        """The labels of what matches. It reads the index, which is a hundred times faster than samples."""
        params = self._params(namespace) | {"match[]": list(selectors)}
        try:
            return list(self._api.get_series(_time(window.start), _time(window.end), params) or ())
        except OverloadedError:
            if window.seconds <= HOUR_SECONDS or not self.instant("vector(1)", window.end, namespace):
                raise
            middle = (window.start + window.end) // 2
            halves = (Window(window.start, middle), Window(middle, window.end))
            found = (labels for half in halves for labels in self.series(selectors, half, namespace))
            return list({frozenset(labels.items()): labels for labels in found}.values())
        except RefusedError as error:
            if error.status not in (400, 403, 404, 405, 414, 501):
                raise
        # Some gateways pass only queries.
        queries = (f"last_over_time({selector}[{duration(window.seconds)}])" for selector in selectors)
        return [
            series["metric"] for query in queries for series in self.instant(query, window.end, namespace)
        ]

    def label_values(self, label: str, selector: str, window: Window) -> list[str]:
        params = self._params(None) | {"match[]": selector, "start": window.start, "end": window.end}
        return list(self._api.get_label_values(label, params) or ())

    def instant(self, expression: str, at: float, namespace: str | None) -> list[Json]:
        return list(self._api.custom_query(expression, self._params(namespace) | {"time": at}))

    def query_ranges(self, queries: Sequence[RangeQuery], namespace: str) -> list[list[SeriesValues]]:
        """The reply to each. A series may come several times, once for each chunk of time."""
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            pending = [
                [pool.submit(self._fetch, chunk, namespace) for chunk in self._chunks(query)]
                for query in queries
            ]
            for future in as_completed(chain(*pending)):
                future.result()  # the first failure ends them all
            return [[series for future in futures for series in future.result()] for futures in pending]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _chunks(self, query: RangeQuery) -> Iterator[RangeQuery]:
        total = query.steps
        most = min(max(self._max_points // max(query.series, 1), 1), self._max_steps)
        length = math.ceil(total / math.ceil(total / most)) * query.step
        for start in range(query.start, query.end + 1, length):
            yield replace(query, start=start, end=min(start + length - query.step, query.end))

    def _fetch(self, query: RangeQuery, namespace: str) -> list[SeriesValues]:
        """Halves a query that is too large, first half first, so a server that is down fails early."""
        if query.start == query.end:  # query frontends move a range's steps, but not an instant
            result = self.instant(query.expression, query.end, namespace)
            return [_bucketed(series["metric"], [series["value"]]) for series in result]
        if query.steps <= self._max_steps:
            try:
                times = _time(query.start), _time(query.end)
                result = self._api.custom_query_range(
                    query.expression, *times, str(query.step), self._params(namespace)
                )
                return [
                    _bucketed(series["metric"], series["values"]) for series in result if series.get("values")
                ]
            except OverloadedError:
                self._max_steps = min(self._max_steps, math.ceil(query.steps / 2))
        return [series for chunk in self._chunks(query) for series in self._fetch(chunk, namespace)]

    def _params(self, namespace: str | None) -> Json:
        return _WHOLE_ANSWERS | {"timeout": self._timeout, "namespace": namespace}


def _time(epoch_seconds: float) -> datetime:
    return datetime.fromtimestamp(epoch_seconds, UTC)


def _bucketed(labels: Labels, points: list[list[Any]]) -> SeriesValues:
    values = np.fromiter(map(float, map(itemgetter(1), points)), np.float64, len(points))
    first, last = bucket_of(round(points[0][0])), bucket_of(round(points[-1][0]))
    if last - first + 1 == len(points):
        return SeriesValues(labels, first, values)
    times = np.fromiter(map(itemgetter(0), points), np.float64, len(points))
    spread = np.full(last - first + 1, np.nan)
    spread[np.ceil(np.rint(times) / BUCKET_SECONDS).astype(int) - first] = values
    return SeriesValues(labels, first, spread)


def _cluster_matcher(cluster_label: str | None) -> tuple[str, ...]:
    if not cluster_label:
        return ()
    found = re.fullmatch(r"\s*([a-zA-Z_][a-zA-Z0-9_]*)\s*=\s*(.+?)\s*", cluster_label, re.S)
    if not found:
        raise UsageError("--cluster-label is not NAME=VALUE.", "Give it as, for example, cluster=east.")
    quoted = re.fullmatch(r'"([^"]+)"', found[2])
    return (matcher(found[1], "=", quoted[1] if quoted else found[2]),)
