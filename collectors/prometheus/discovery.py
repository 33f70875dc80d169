"""Finds which metrics exist for a namespace, and under which labels they name its pods.

A scrape that does not honour labels moves the workload's to `exported_*` and puts the exporter's own in
their place, so each series is resolved by itself, `exported_*` first.

Listings keep to the rules of Amazon's, Google's and Azure's services: each selector names one metric and
holds no pattern, and no request covers more than 30 days.
"""

import math
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain, pairwise
from typing import NamedTuple
from urllib.parse import quote

from collectors.prometheus import names
from collectors.prometheus.client import MAX_RANGE_SECONDS, Prometheus
from collectors.prometheus.names import Labels, canonical, canonical_key
from collectors.prometheus.promql import duration, matcher
from collectors.prometheus.transport import OverloadedError, RefusedError
from models.usage.buckets import HOUR_SECONDS, Window
from models.wording import listed

NAMESPACE_LABELS = ("exported_namespace", "pod_namespace", "namespace")
POD_LABELS = ("exported_pod", "pod_name", "pod")
CONTAINER_LABELS = ("exported_container", "container_name", "container")
CLUSTER_LABELS = ("cluster", "cluster_name", "k8s_cluster_name")

_CADVISOR = frozenset(chain(*names.CADVISOR))
_DCGM = frozenset(chain(*names.DCGM))
_EXPORTER = re.compile("dcgm[-_]?exporter|^nvidia-dcgm(-|$)")

_CUT_SECONDS = 12 * HOUR_SECONDS  # Azure answers for this much of a range, and does not say so
_MAX_URL_SELECTORS = 3500  # characters; the series API is read with GET, and proxies allow 4 KiB
_SELECTORS_IN_QUERY = 10
_NOT_OFFERED = (400, 403, 404, 405, 414, 422, 501)


class LabelStyle(NamedTuple):
    """The labels that hold a series' namespace, pod and container; empty where it has none."""

    namespace: str
    pod: str
    container: str


@dataclass(frozen=True)
class MetricSource:
    """One metric under one style of labels."""

    name: str
    style: LabelStyle
    written_name: str  # in the server's own case
    series: list[Labels] = field(default_factory=list)
    written_labels: dict[str, str] = field(default_factory=dict)  # those that the server spells otherwise

    def written(self, label: str) -> str:
        return self.written_labels.get(label, label)

    def matchers(self, namespace: str) -> list[str]:
        found = [matcher(self.style.namespace, "=", namespace)]
        if self.style.namespace == "namespace":  # in the exporter's namespace these are other tenants'
            found += [matcher(label, "=", "") for label in NAMESPACE_LABELS[:2] if self.name in _DCGM]
        if self.name in _CADVISOR:  # not the pod's total, nor its sandbox
            found += [matcher(self.style.container, "!=", value) for value in ("", "POD")]
        return found

    def identity(self, extra: tuple[str, ...]) -> str:
        """Returns the labels to group by, so that only copies of one series fall together."""
        present = {label for labels in self.series for label in labels}
        naming = {"exported_namespace", "exported_pod", "exported_container", *self.style, *extra}
        return ", ".join(map(self.written, sorted(naming & present)))


@lru_cache(maxsize=1024)  # series of one metric have the same keys
def _style_of_keys(keys: tuple[str, ...]) -> LabelStyle:
    choices = (NAMESPACE_LABELS, POD_LABELS, CONTAINER_LABELS)
    return LabelStyle(*(next((label for label in labels if label in keys), "") for labels in choices))


def pod_and_container(labels: Labels) -> tuple[str, str]:
    """Returns a series' pod and container, which are empty where it names none, or only the exporter."""
    _, pod_label, container_label = _style_of_keys(tuple(labels))
    pod, container = labels.get(pod_label, ""), labels.get(container_label, "")
    if not ("UUID" in labels or "uuid" in labels or "gpu" in labels):
        return pod, container
    exporters = container_label == "container" and _EXPORTER.search(container)
    if pod_label == "pod":
        return ("", "") if exporters or _EXPORTER.search(pod) else (pod, container)
    return pod, "" if exporters or (container_label, container) == ("container", "exporter") else container


class SeriesIndex:
    """The series of one namespace in a window. Metrics that few pods need are listed on first use."""

    def __init__(self, prometheus: Prometheus, namespace: str, window: Window) -> None:
        self._prometheus, self._namespace, self._window = prometheus, namespace, window
        self._unlisted = set(chain(*names.SELDOM_READ))
        self._sources: dict[str, dict[tuple[LabelStyle, str], MetricSource]] = defaultdict(dict)
        self._adding, self._listing = threading.Lock(), threading.Lock()
        self._list([name for name in chain(*names.ALL) if name not in self._unlisted])

    def _list(self, metric_names: list[str]) -> None:
        selectors = []
        for name in in_both_cases(metric_names):
            # A pod has a series for each of five phases; only one matters.
            phase = [matcher("phase", "=", "Running")] if name in names.PHASE else []
            for label in NAMESPACE_LABELS:
                if label != "pod_namespace" or name.lower().startswith("dcgm_"):
                    scope = matcher(label, "=", self._namespace)
                    selectors.append(self._prometheus.selector(name, scope, *phase))
        list_series(self._prometheus, selectors, self._window, self._namespace, self._add)
        self._settle(metric_names)

    def _add(self, reply: Iterable[Labels]) -> None:
        """Takes series as the server spells them. Those of no pod or of another namespace are left out."""
        with self._adding:
            for written in reply:
                labels = canonical(written)
                name, style = labels.get("__name__", ""), _style_of_keys(tuple(labels))
                if labels.get(style.namespace) != self._namespace or not _names_a_workload(
                    name, style, labels
                ):
                    continue
                sources, key = self._sources[name], (style, written.get("__name__", name))
                source = sources.get(key) or sources.setdefault(key, MetricSource(name, *key))
                source.series.append(labels)
                if written.keys() != labels.keys():
                    source.written_labels.update((canonical_key(label), label) for label in written)

    def _settle(self, metric_names: list[str]) -> None:
        """Drops series that were listed twice, and sorts the rest, since replies come in any order."""
        for name in metric_names:
            for source in self._sources.get(name, {}).values():
                distinct = {tuple(labels.values()): labels for labels in source.series}
                source.series[:] = [distinct[values] for values in sorted(distinct)]

    def sources(self, metric_names: Iterable[str]) -> list[MetricSource]:
        asked = list(metric_names)
        if not self._unlisted.isdisjoint(asked):
            with self._listing:
                families = (family for family in names.SELDOM_READ if not family.keys().isdisjoint(asked))
                if missing := [name for name in chain(*families) if name in self._unlisted]:
                    self._list(missing)
                    self._unlisted = self._unlisted.difference(missing)
        by_style = [self._sources.get(name, {}) for name in asked]
        return [sources[key] for sources in by_style for key in sorted(sources)]

    def series(self, metric_names: Iterable[str]) -> Iterator[Labels]:
        return (labels for source in self.sources(metric_names) for labels in source.series)

    def mixed_clusters(self) -> list[str]:
        """Lists the clusters as NAME=VALUE, if one metric has series of this namespace from several."""
        for family in (names.WORKING_SET, [names.POD_INFO], names.FRAMEBUFFER):
            for label in CLUSTER_LABELS:
                values = {labels[label] for labels in self.series(family) if labels.get(label)}
                if len(values) > 1:
                    return [f"{label}={value}" for value in sorted(values)]
        return []


def _names_a_workload(name: str, style: LabelStyle, labels: Labels) -> bool:
    if name in _CADVISOR:
        return bool(style.pod) and labels.get(style.container, "POD") != "POD"
    return name not in _DCGM or bool(pod_and_container(labels)[0])


def namespaces_with_metrics(prometheus: Prometheus, window: Window) -> list[str]:
    metrics = in_both_cases(chain(names.WORKING_SET, names.CPU_SECONDS, names.FRAMEBUFFER, names.GPU_UTIL))
    selectors = [prometheus.selector(name) for name in metrics]
    return sorted(list_label_values(prometheus, NAMESPACE_LABELS, selectors, window))


def in_both_cases(metric_names: Iterable[str]) -> list[str]:
    """Returns each name, and its lower-case form, which AKS's collector writes."""
    return list(dict.fromkeys(spelling for name in metric_names for spelling in (name, name.lower())))


def mixed_clusters_problem(clusters: list[str]) -> tuple[str, str]:
    """Returns the cause and the fix, for the report and for `doctor`."""
    return (
        f"Prometheus has this namespace in several clusters ({listed(clusters)}). Their pods are sized "
        "together, and pods of the same name count as one, at the higher use.",
        f"Choose one cluster, as with --cluster-label {clusters[0]}.",
    )


def list_series(
    prometheus: Prometheus,
    selectors: Sequence[str],
    window: Window,
    namespace: str | None,
    take: Callable[[list[Labels]], None],
) -> None:
    """Hands each reply to `take`, so that none is kept whole. A series may come several times."""

    def read(batch: Sequence[str], part: Window) -> None:
        take(_series(prometheus, batch, part, namespace))

    parts = _parts(window, _longest_listing(prometheus, window, namespace))
    prometheus.run_all(partial(read, batch, part) for part in parts for batch in _batches(selectors))


def list_label_values(
    prometheus: Prometheus, labels: Sequence[str], selectors: Sequence[str], window: Window
) -> set[str]:
    """Returns the values of those labels in the series that match, across the cluster."""
    found: set[str] = set()
    if not _cuts_series(prometheus, None):  # Azure, which does, has label values only for metric names
        try:
            for part in _parts(window, MAX_RANGE_SECONDS):
                found.update(*(prometheus.label_values(label, selectors, part) for label in labels))
            return found
        except RefusedError as error:
            if error.status not in _NOT_OFFERED:
                raise

    def take(reply: list[Labels]) -> None:
        found.update(series[label] for series in reply for label in labels if label in series)

    list_series(prometheus, selectors, window, None, take)
    return found


def _longest_listing(prometheus: Prometheus, window: Window, namespace: str | None) -> int:
    is_cut = window.seconds > _CUT_SECONDS and _cuts_series(prometheus, namespace)
    return _CUT_SECONDS if is_cut else MAX_RANGE_SECONDS


def _cuts_series(prometheus: Prometheus, namespace: str | None) -> bool:
    """Asks for a range whose last 12 hours are still to come. A server that cuts it finds nothing there.

    A proxy hides a service's address, so this goes by behaviour. It is settled by the first series seen.
    """
    if prometheus.cuts_series is not None:
        return prometheus.cuts_series
    scope = matcher("namespace", "=", namespace) if namespace else matcher("namespace", "!=", "")
    selector, now = prometheus.selector(next(iter(names.WORKING_SET)), scope), time.time()
    for seconds in (HOUR_SECONDS, MAX_RANGE_SECONDS):  # the short one is cheap, and nearly always enough
        ahead = Window(now - seconds, now + _CUT_SECONDS + HOUR_SECONDS)
        try:
            if prometheus.series([selector], ahead, namespace):
                prometheus.cuts_series = False
                break
            if prometheus.instant(f"count(last_over_time({selector}[{duration(seconds)}]))", now, namespace):
                prometheus.cuts_series = True
                break
        except OverloadedError:
            return True  # there are series, and short listings are the safer guess
        except RefusedError as error:
            if error.status not in _NOT_OFFERED:
                raise
            break
    return bool(prometheus.cuts_series)


def _series(
    prometheus: Prometheus, selectors: Sequence[str], window: Window, namespace: str | None
) -> list[Labels]:
    try:
        return prometheus.series(selectors, window, namespace)
    except OverloadedError:
        if window.seconds <= HOUR_SECONDS or not prometheus.instant("vector(1)", window.end, namespace):
            raise
        halves = _parts(window, math.ceil(window.seconds / 2))
        return list(chain(*(_series(prometheus, selectors, half, namespace) for half in halves)))
    except RefusedError as error:
        if error.status not in _NOT_OFFERED:
            raise
    # Some gateways pass only queries. `or` takes series of two metrics for one, unless a label differs.
    seconds = duration(window.seconds)
    tagged = [
        f'label_replace(last_over_time({selector}[{seconds}]), "selector", "{number}", "", "")'
        for number, selector in enumerate(selectors)
    ]
    queries = (
        " or ".join(tagged[at : at + _SELECTORS_IN_QUERY])
        for at in range(0, len(tagged), _SELECTORS_IN_QUERY)
    )
    return [
        series["metric"] for query in queries for series in prometheus.instant(query, window.end, namespace)
    ]


def _parts(window: Window, most_seconds: int) -> list[Window]:
    starts = range(math.floor(window.start), math.ceil(window.end), most_seconds)
    return [Window(start, end) for start, end in pairwise([*starts, window.end])]


def _batches(selectors: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    length = 0
    for selector in selectors:
        own = len(quote(f"&match[]={selector}"))
        if batch and length + own > _MAX_URL_SELECTORS:
            yield batch
            batch, length = [], 0
        batch.append(selector)
        length += own
    yield batch
