"""Reads how long each pod's requests took, from its server's metrics and from the operator's queries.

No limit goes into a query, so stored history serves a limit that is stated later.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from collectors.prometheus import names
from collectors.prometheus.queries import MetricQuery, merged
from collectors.prometheus.reader import Reader
from collectors.prometheus.reductions import RangeSelector
from collectors.prometheus.transport import RefusedError
from models.findings import Finding, FindingCode
from models.usage.buckets import Metric, Usage, latency_by
from models.usage.latency import NAMESPACE_PLACEHOLDER, LatencyLimit

_LOG = logging.getLogger(__name__)
_FEWEST_REQUESTS = 20  # in a bucket; with fewer, percentile 95 is the one slowest request
# What is left tells apart a pod's models, and the copies of two scrapers.
_POOLED = "engine, version, route_tag, response_code, response_code_class, http_response_status_code"


def read_latency(reader: Reader, limits: Sequence[LatencyLimit]) -> tuple[dict[str, Usage], list[Finding]]:
    """Returns the latency of each pod, and a finding for each of the operator's queries that is broken."""
    found = [(key.pod, usage) for reply in reader.read(*_queries()) for key, usage in reply.items()]
    findings = []
    for query in dict.fromkeys(each.query for each in limits if each.query and each.covers(reader.namespace)):
        try:
            found += _by_query(reader, query)
        except (RefusedError, KeyError) as error:
            number = [each.query for each in limits].index(query) + 1
            what = f"The query of table {number} of [[latency_limits]]"
            if isinstance(error, RefusedError):
                # The server's words may quote another namespace's series, so they stay out of the report.
                _LOG.warning("%s failed for %s. %s", what, reader.namespace, error.cause)
                problem = f"was refused by Prometheus ({error.status}), whose reason is in the run's log"
            else:
                problem = "gives series without the labels namespace and pod"
            message = f"{what} {problem}. Latency is unknown until the query is corrected."
            findings.append(Finding(code=FindingCode.LATENCY_UNCHECKED, message=message))
    return merged((pod, _possible(usage)) for pod, usage in found), findings


def _queries() -> Iterator[MetricQuery]:
    """Asks for the mean, and for percentile 95 where there is a histogram. The higher of them stands."""
    for name, unit in names.REQUESTS_SERVED.items():
        statistics = (_mean,) if name in names.REQUEST_TIME else (_mean, _percentile)
        for statistic in statistics:
            yield MetricQuery(Metric.LATENCY, {name: unit}, partial(statistic, name))


def _increase(selected: RangeSelector, name: str) -> str:
    """Gives the rise of a counter that has the same labels as the selected one."""
    return f"sum without ({_POOLED}) (increase({name}{selected.range[selected.range.index('{') :]}))"


def _mean(count: str, selected: RangeSelector) -> str:
    total = names.REQUEST_TIME.get(count) or f"{count.removesuffix('_count')}_sum"
    return f"{_increase(selected, total)} / ({_increase(selected, count)} >= {_FEWEST_REQUESTS})"


def _percentile(count: str, selected: RangeSelector) -> str:
    buckets = _increase(selected, f"{count.removesuffix('_count')}_bucket")
    return f"histogram_quantile(0.95, {buckets}) and ({_increase(selected, count)} >= {_FEWEST_REQUESTS})"


def _by_query(reader: Reader, query: str) -> list[tuple[str, Usage]]:
    """Keeps the series that name this namespace. Raises KeyError if any lacks a namespace or a pod."""
    own = query.replace(NAMESPACE_PLACEHOLDER, json.dumps(reader.namespace))
    return [
        (labels["pod"], Usage(first_bucket, {latency_by(query): values}))
        # The line's end closes any comment.
        for labels, first_bucket, values in reader.evaluate(f"max by (namespace, pod) ({own}\n)")
        if labels["namespace"] == reader.namespace
    ]


def _possible(usage: Usage) -> Usage:
    """Drops all but positive times: a query that gives zero has had no requests."""
    series = {
        metric: np.where(np.isfinite(row) & (row > 0), row, np.nan) for metric, row in usage.series.items()
    }
    return Usage(usage.first_bucket, series)
