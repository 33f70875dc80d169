"""Fills a Prometheus with what the chart's recording rules would have recorded of its history."""

import numpy as np

from tests.deploy.helm import pick, render
from tests.servers.prometheus import Series


def rule_group(interval_seconds=60):
    values = {"enabled": True, "cadvisorIntervalSeconds": interval_seconds}
    (group,) = pick(render(recordingRules=values), "PrometheusRule", "-buckets")["spec"]["groups"]
    return group


def record(prometheus, namespace, start, end, offset=437.125, interval_seconds=60, kept=None):
    """Has the server evaluate each rule every 15 minutes, `offset` seconds past the grid, as its own would.

    Only that namespace is recorded. `kept(labels, times)` marks the evaluations that took place.
    """
    for rule in rule_group(interval_seconds)["rules"]:
        for series in prometheus.query_range(rule["expr"], start // 900 * 900 + offset, end, 900):
            labels = series["metric"] | {"__name__": rule["record"]}
            if namespace in labels.values():
                points = np.array(series["values"], dtype=float)
                points = points[kept(labels, points[:, 0])] if kept else points
                prometheus.write([Series(labels, *points.T)])
