"""Finds which metrics exist for a namespace, and under which labels they name its pods.

A scrape that does not honour labels moves the workload's to `exported_*` and puts the exporter's own in
their place, so each series is resolved by itself, `exported_*` first.
"""

import re
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from collectors.prometheus import names
from collectors.prometheus.client import Prometheus
from collectors.prometheus.listing import list_label_values, list_series
from collectors.prometheus.names import Labels, canonical, canonical_key
from collectors.prometheus.promql import matcher
from models.usage.buckets import Window
from models.wording import listed

NAMESPACE_LABELS = ("exported_namespace", "pod_namespace", "namespace")
POD_LABELS = ("exported_pod", "pod_name", "pod")
CONTAINER_LABELS = ("exported_container", "container_name", "container")
CLUSTER_LABELS = ("cluster", "cluster_name", "k8s_cluster_name")

_CADVISOR = frozenset(chain(*names.CADVISOR))
_DCGM = frozenset(chain(*names.DCGM))
_EXPORTER = re.compile("dcgm[-_]?exporter|^nvidia-dcgm(-|$)")


class LabelStyle(NamedTuple):
    """The labels that hold a series' namespace, pod and container; empty where it has none."""

    namespace: str
    pod: str
    container: str


_PUSHED = LabelStyle("k8s_namespace_name", "k8s_pod_name", "")  # Knative's, over OTLP
_OLDER_HAMI = LabelStyle("podnamespace", "podname", "ctrname")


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
    if "kn_revision_name" in keys and _PUSHED.namespace in keys and _PUSHED.pod in keys:
        return _PUSHED
    if set(_OLDER_HAMI) <= set(keys):
        return _OLDER_HAMI
    choices = (NAMESPACE_LABELS, POD_LABELS, CONTAINER_LABELS)
    return LabelStyle(*(next((label for label in labels if label in keys), "") for labels in choices))


def namespace_of(labels: Labels) -> str | None:
    return labels.get(_style_of_keys(tuple(labels)).namespace)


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
        selectors: list[str] = []
        for name in in_both_cases(metric_names):
            # A pod has a series for each of five phases; only two matter.
            phases = (
                [[matcher("phase", "=", phase)] for phase in ("Running", "Pending")]
                if name in names.PHASE
                else [[]]
            )
            pushed = [_PUSHED.namespace] if name == names.KNATIVE_INVOCATIONS else []
            is_older_hami = name.lower() in map(str.lower, names.OLDER_HAMI)
            for label in [_OLDER_HAMI.namespace] if is_older_hami else (*NAMESPACE_LABELS, *pushed):
                if label != "pod_namespace" or name.lower().startswith("dcgm_"):
                    scope = matcher(label, "=", self._namespace)
                    selectors += (self._prometheus.selector(name, scope, *phase) for phase in phases)
        list_series(self._prometheus, selectors, self._window, self._namespace, self._add)
        self._settle(metric_names)

    def _add(self, reply: Iterable[Labels]) -> None:
        """Takes series as the server spells them. Those of no pod or of another namespace are left out."""
        with self._adding:
            for written in reply:
                # Values are interned, since each pod repeats its own in two dozen series.
                labels = canonical(dict(zip(written, map(sys.intern, written.values()), strict=True)))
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
        f"Prometheus has this namespace in several clusters ({listed(clusters)}). Their pods cannot be "
        "told apart, so nothing in it shrinks or stops.",
        f"Choose one cluster, as with --cluster-label {clusters[0]}.",
    )
