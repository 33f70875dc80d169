"""Reads each pod's own figures on a card that it may share: HAMi's, KAI's, and dcgm-exporter's per process.

All three give 0 for a pod whose processes they cannot find. So a zero counts only where the card's pods, of
every namespace, add up to the card. Those other namespaces' figures go no further than that sum.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from collectors.prometheus import names
from collectors.prometheus.client import Prometheus
from collectors.prometheus.discovery import in_both_cases, namespace_of, pod_and_container
from collectors.prometheus.gauges import Gauge, read_gauges
from collectors.prometheus.names import Labels, MetricNames, canonical
from collectors.prometheus.promql import half_open, matcher, one_of
from collectors.prometheus.queries import joined
from collectors.prometheus.reader import Reader
from models.usage.buckets import BUCKET_SECONDS, Array, Metric, Usage
from models.usage.workloads import Device

DeviceKey = tuple[str, str, Device]
"""A pod, its container, and the device."""

CARD_LABELS = ("device_uuid", "deviceuuid", "gpu_uuid")  # HAMi's, its older one, and KAI's
_DCGM_CARD_LABELS = ("UUID", "uuid")
_PER_PROCESS = (Metric.GPU_MEAN, Metric.GPU_PEAK, Metric.GPU_MEMORY_PEAK)
_VIDEO = {Metric.GPU_ENCODER_PEAK: names.ENCODER, Metric.GPU_DECODER_PEAK: names.DECODER}
_MOST_MIB = 1024**2
# Card and pods are sampled at different moments. The first two are less than one working process takes.
_SPARE_MIB, _SPARE_ACTIVITY, _SPARE_SHARE = 256, 0.01, 0.05


class _Series(NamedTuple):
    pod: tuple[str | None, str, str] | None  # with its namespace and container
    labels: Labels
    values: Array  # for each of the reader's buckets


def with_own_figures(reader: Reader, devices: Mapping[DeviceKey, Usage]) -> dict[DeviceKey, Usage]:
    """Adds each pod's own figures as a device of their own. What is left of DCGM's is the card's."""
    by_scheduler = _read_schedulers(reader)
    marked = {
        card_of(labels)
        for labels in reader.index.series(names.FRAMEBUFFER)
        if "pod_uid" in labels or "vgpu" in labels
    }
    maybe_own = [key for key in devices if key[2].uuid in marked and not key[2].instance]
    cards = _Cards(reader, {device.uuid for _, _, device in (*by_scheduler, *maybe_own)})
    found = dict(devices)
    for pod, container, device in maybe_own:
        own, found[pod, container, device] = cards.split(pod, device.uuid, devices[pod, container, device])
        found[pod, container, replace(device, own=True)] = cards.believed(device.uuid, own, by_dcgm=True)
    for (pod, container, device), usage in by_scheduler.items():
        named = replace(device, model_name=cards.model_name(device.uuid))
        found[pod, container, named] = cards.believed(device.uuid, usage, by_dcgm=False)
    return {key: usage for key, usage in found.items() if usage.length}


def card_of(labels: Mapping[str, str]) -> str:
    return next(filter(None, map(labels.get, (*_DCGM_CARD_LABELS, *CARD_LABELS))), "")


def _read_schedulers(reader: Reader) -> dict[DeviceKey, Usage]:
    found = read_gauges(
        reader,
        Gauge(names.POD_ACTIVITY, lambda _: 1, Metric.GPU_PEAK, Metric.GPU_MEAN, CARD_LABELS),
        Gauge(names.POD_MEMORY, lambda _: _MOST_MIB, Metric.GPU_MEMORY_PEAK, labels=CARD_LABELS),
    )
    # KAI's figures are the pod's, so any container that they name is its exporter.
    return {
        (key.pod, "" if key.extra[-1] else key.container, Device(max(key.extra), own=True)): usage
        for key, usage in joined(*found).items()
        if any(key.extra)
    }


class _Cards:
    """What these cards, and all the pods on them, did. Each metric is read when it is first needed."""

    def __init__(self, reader: Reader, cards: Collection[str]) -> None:
        self._reader, self._cards = reader, cards
        self._unknown = np.full(reader.last - reader.first + 1, np.nan)
        self._read = cache(self._by_card)

    def model_name(self, card: str) -> str:
        series = [*self._of(names.FRAMEBUFFER, card), *self._of(names.HAMI_CARD_MEMORY, card)]
        named = (
            each.labels.get(key) for each in series for key in ("modelName", "device_type", "devicetype")
        )
        return next(filter(None, named), "").removeprefix("NVIDIA-")  # HAMi puts that before the name

    def split(self, pod: str, card: str, usage: Usage) -> tuple[Usage, Usage]:
        """Parts a pod's series into its own and the card's. Only a per-process exporter has both at once."""
        series = self._of(names.FRAMEBUFFER, card)
        has_card = ~np.isnan(self._highest(each for each in series if not each.pod))
        copied = ~np.isnan(self._placed(usage, Metric.GPU_MEMORY_PEAK)) & ~has_card
        # Any exporter has both in the bucket in which a pod takes a free card, or leaves one.
        is_own = has_card & ~np.r_[copied[1:], False] & ~np.r_[False, copied[:-1]]
        utilisation = (each for each in self._of(names.GPU_UTIL, card) if each.pod and each.pod[1] == pod)
        is_busy_own = is_own & ~np.isnan(self._highest(utilisation))  # or a counter of the card stood in
        own, rest = {}, {metric: self._placed(usage, metric) for metric in usage.series}
        for metric in rest.keys() & _PER_PROCESS:
            mask = is_own if metric is Metric.GPU_MEMORY_PEAK else is_busy_own
            own[metric], rest[metric] = (np.where(each, rest[metric], np.nan) for each in (mask, ~mask))
        return Usage(self._reader.first, own).trimmed(), Usage(self._reader.first, rest).trimmed()

    def believed(self, card: str, usage: Usage, *, by_dcgm: bool) -> Usage:
        """Drops the zeros that the card does not bear out, and adds its video, which may be any pod's."""
        if not usage.length:
            return usage
        rows = {metric: self._placed(usage, metric) for metric in (*usage.series, *_PER_PROCESS)}
        no_memory, at_rest = rows[Metric.GPU_MEMORY_PEAK] == 0, rows[Metric.GPU_PEAK] == 0
        if no_memory.any():
            whole = self._of_card(card, names.FRAMEBUFFER, names.HAMI_CARD_MEMORY)
            pods = self._of_pods(card, names.FRAMEBUFFER if by_dcgm else names.POD_MEMORY)
            no_memory &= ~(whole * (1 - _SPARE_SHARE) - pods <= _SPARE_MIB)
        if at_rest.any():
            whole = self._of_card(card, names.GPU_UTIL, names.ENGINE_ACTIVE, names.HAMI_CARD_ACTIVITY)
            pods = self._of_pods(card, names.GPU_UTIL if by_dcgm else names.POD_ACTIVITY)
            at_rest &= no_memory | ~(whole * (1 - _SPARE_SHARE) - pods < _SPARE_ACTIVITY)
        for metric, unknown in zip(_PER_PROCESS, (at_rest, at_rest, no_memory), strict=True):
            rows[metric] = np.where(unknown, np.nan, rows[metric])
        for metric, family in _VIDEO.items():
            video = np.minimum(self._of_card(card, family), 1)
            rows[metric] = np.where((video > 0) & ~np.isnan(rows[Metric.GPU_MEMORY_PEAK]), video, np.nan)
        return Usage(self._reader.first, rows).trimmed()

    def _of_card(self, card: str, *families: MetricNames) -> Array:
        """Returns the card's highest figure. A series of a pod is a copy of it, unless it has a `pod_uid`."""
        series = (each for family in families for each in self._of(family, card))
        return self._highest(each for each in series if not (each.pod and "pod_uid" in each.labels))

    def _of_pods(self, card: str, family: MetricNames) -> Array:
        by_pod = defaultdict(list)
        for each in self._of(family, card):
            by_pod[each.pod].append(each)
        rows = [self._highest(copies) for pod, copies in by_pod.items() if pod]
        return np.asarray(np.nansum([self._unknown, *rows], axis=0))

    def _highest(self, series: Iterable[_Series]) -> Array:
        return reduce(np.fmax, (each.values for each in series), self._unknown)

    def _placed(self, usage: Usage, metric: Metric) -> Array:
        return usage.over(metric, self._reader.first, self._reader.last)

    def _of(self, family: MetricNames, card: str) -> list[_Series]:
        return self._read(tuple(family.items()))[card]

    def _by_card(self, family: tuple[tuple[str, float], ...]) -> dict[str, list[_Series]]:
        reader, found = self._reader, defaultdict(list)
        function = "max" if dict(family) in _VIDEO.values() else "avg"
        expression = " or ".join(
            f"{function}_over_time({selector}[{half_open(BUCKET_SECONDS)}]) / {unit:.0f}"
            for name, unit in family
            for selector in _selectors(reader.prometheus, name, self._cards)
        )
        for labels, first_bucket, values in reader.evaluate(expression, listed=False):
            pod, container = pod_and_container(labels)
            row = self._placed(Usage(first_bucket, {Metric.GPU_MEAN: values}), Metric.GPU_MEAN)
            holder = (namespace_of(labels), pod, container) if pod else None
            found[card_of(labels)].append(_Series(holder, labels, row))
        return found


def _selectors(prometheus: Prometheus, name: str, cards: Collection[str]) -> Iterator[str]:
    """Selects a metric's series of these cards, or of all cards where there are too many to name."""
    labels = _DCGM_CARD_LABELS if name.lower().startswith("dcgm_") else CARD_LABELS
    is_short = len(pattern := one_of(cards)) <= prometheus.max_pattern_length
    for spelling in in_both_cases([name]):
        yield from (
            prometheus.selector(spelling, matcher(key, "=~", pattern if is_short else ".+")) for key in labels
        )


def cards_with_pods(prometheus: Prometheus, cards: Collection[str], at: float) -> set[str]:
    """Picks those of the cards on which a pod's own figures showed memory in the hour before `at`."""
    used = " or ".join(
        f"max_over_time({selector}[1h]) > 0"
        for name in (*names.POD_MEMORY, *names.FRAMEBUFFER)
        for selector in _selectors(prometheus, name, cards)
    )
    series = (canonical(result["metric"]) for result in prometheus.instant(used, at, None))
    own = (labels for labels in series if labels.keys() & {"pod_uid", "vgpu", *CARD_LABELS})
    return {card_of(labels) for labels in own if pod_and_container(labels)[0]}
