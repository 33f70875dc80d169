"""The history of waiting for GPUs: Pending pods from kube-state-metrics, and queued jobs from Kueue."""

from collections import defaultdict

import numpy as np

from collectors.prometheus import names
from collectors.prometheus.client import Prometheus, RangeQuery
from collectors.prometheus.kube_state import Facts
from collectors.prometheus.promql import half_open, matcher
from collectors.prometheus.queries import MetricQuery, SeriesKey
from collectors.prometheus.reader import Reader
from collectors.prometheus.reductions import OverTime
from models.capacity.reasons import cards_for_device
from models.devices.catalog import Catalog
from models.usage.buckets import BUCKET_SECONDS, Metric, Usage, Window, merge, summed
from models.usage.history import History, Track

_CARDS = Metric.WAITING_CARDS


def pending_tracks(reader: Reader, facts: Facts, catalog: Catalog) -> list[Track]:
    """Reads the cards that pods asked for while they were Pending, which includes pulling their images."""
    cards: dict[SeriesKey, float] = defaultdict(float)
    for key, container in facts.containers.items():
        if (gpu := container.size and container.size.gpu) and not (gpu.share or container.init):
            cards[SeriesKey(key.pod, "")] += gpu.count * (cards_for_device(gpu.resource, catalog) or 0)
    samples = OverTime("sum", only_positive=True)
    pending = (("phase", "=", "Pending"),)
    (found,) = reader.read(
        MetricQuery(_CARDS, names.PHASE, samples, filters=pending, wanted=dict.fromkeys(cards))
    )
    interval, waits = reader.usual_interval(names.PHASE, found), defaultdict(list)
    for key, usage in found.items():
        share = np.minimum(usage.get(_CARDS) * interval / BUCKET_SECONDS, 1)
        # Thousands of pods wait for moments, so only one that waits for a whole bucket gets its own track.
        for pod, part in ((key.pod, share == 1), ("", share < 1)):
            if part.any():
                waits[pod].append(Usage(usage.first_bucket, {_CARDS: np.where(part, share * cards[key], 0)}))
    return [_track(pod, summed(usages, _CARDS)) for pod, usages in waits.items()]


def queued_history(prometheus: Prometheus, window: Window, catalog: Catalog) -> History:
    """Reads what waited in all of Kueue's ClusterQueues. Kueue exports it only if it is set up to."""
    selector = prometheus.selector(names.KUEUE_PENDING, matcher("resource", "!=", "cpu"))
    # Each replica of Kueue reports the same queues.
    each_queue = f"max by (cluster_queue, resource) (avg_over_time({selector}[{half_open(BUCKET_SECONDS)}]))"
    first, last = window.first_bucket * BUCKET_SECONDS, window.last_bucket * BUCKET_SECONDS
    (reply,) = prometheus.query_ranges(
        [RangeQuery(f"sum by (resource) ({each_queue})", first, last, 8)], None
    )
    by_resource = defaultdict(list)
    for labels, first_bucket, values in reply:
        if share := cards_for_device(resource := labels.get("resource", ""), catalog):
            by_resource[resource].append(Usage(first_bucket, {_CARDS: values * share}))
    total = summed(map(merge, by_resource.values()), _CARDS)
    return History((_track("", total),) if by_resource else (), complete=not prometheus.take_warnings())


def _track(pod: str, usage: Usage) -> Track:
    cards = usage.get(_CARDS)
    return Track("", pod, "", None, Usage(usage.first_bucket, {_CARDS: np.where(cards > 0, cards, np.nan)}))
