"""Which metrics exist for a namespace, and under which labels they name its pods.

A scrape that does not honour labels moves the workload's to `exported_*` and puts the exporter's own in
their place, so each series is resolved by itself, `exported_*` first.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from collectors.prometheus import names
from collectors.prometheus.client import Labels, Prometheus
from collectors.prometheus.promql import matcher, one_of
from models.usage.buckets import Window

NAMESPACE_LABELS = ("exported_namespace", "pod_namespace", "namespace")
POD_LABELS = ("exported_pod", "pod_name", "pod")
CONTAINER_LABELS = ("exported_container", "container_name", "container")

_CADVISOR = frozenset(chain(*names.CADVISOR))
_DCGM = frozenset(chain(*names.DCGM))
_EXPORTER = re.compile("dcgm[-_]?exporter|^nvidia-dcgm(-|$)")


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
    series: list[Labels]

    def matchers(self, namespace: str) -> list[str]:
        found = [matcher(self.style.namespace, "=", namespace)]
        if self.style.namespace == "namespace":  # in the exporter's namespace these are other tenants'
            found += [matcher(label, "=", "") for label in NAMESPACE_LABELS[:2] if self.name in _DCGM]
        if self.name in _CADVISOR:  # not the pod's total, nor its sandbox
            found += [matcher(self.style.container, "!=", value) for value in ("", "POD")]
        return found

    def identity(self, extra: tuple[str, ...]) -> str:
        """The labels to group by, so that only copies of one series fall together."""
        present = {label for labels in self.series for label in labels}
        naming = {"exported_namespace", "exported_pod", "exported_container", *self.style, *extra}
        return ", ".join(sorted(naming & present))


def label_style_of(labels: Labels) -> LabelStyle:
    return LabelStyle(
        _first(NAMESPACE_LABELS, labels), _first(POD_LABELS, labels), _first(CONTAINER_LABELS, labels)
    )


def pod_and_container(labels: Labels) -> tuple[str, str]:
    """The pod and container that a series is about; empty where it names none, or only the exporter."""
    _, pod_label, container_label = label_style_of(labels)
    pod, container = labels.get(pod_label, ""), labels.get(container_label, "")
    if not ("UUID" in labels or "uuid" in labels or "gpu" in labels):
        return pod, container
    exporters = container_label == "container" and _EXPORTER.search(container)
    if pod_label == "pod":
        return ("", "") if exporters or _EXPORTER.search(pod) else (pod, container)
    return pod, "" if exporters or (container_label, container) == ("container", "exporter") else container


def _first(choices: tuple[str, ...], labels: Labels) -> str:
    for label in choices:
        if labels.get(label):
            return label
    return ""


class SeriesIndex:
    """The series of one namespace in a window."""

    def __init__(self, series: Iterable[Labels]) -> None:
        grouped: dict[str, dict[LabelStyle, list[Labels]]] = defaultdict(lambda: defaultdict(list))
        for labels in series:
            name, style = labels.get("__name__", ""), label_style_of(labels)
            if name in _CADVISOR and not (style.pod and labels.get(style.container, "POD") != "POD"):
                continue
            if name not in _DCGM or pod_and_container(labels)[0]:
                grouped[name][style].append(labels)
        self._sources = {
            name: [MetricSource(name, style, found) for style, found in sorted(styles.items())]
            for name, styles in grouped.items()
        }

    def sources(self, metric_names: Iterable[str]) -> list[MetricSource]:
        return [source for name in metric_names for source in self._sources.get(name, ())]

    def series(self, metric_names: Iterable[str]) -> Iterator[Labels]:
        return (labels for source in self.sources(metric_names) for labels in source.series)


def discover(prometheus: Prometheus, namespace: str, window: Window) -> SeriesIndex:
    """In calls whose URLs stay short, since the series API is read with GET."""
    families = ((*names.DCGM, *names.CADVISOR, names.KV_CACHE, names.QUEUE), names.KUBE_STATE)
    found: list[Labels] = []
    for family in families:
        named = matcher("__name__", "=~", one_of(chain(*family)))
        # A pod has a series for each of five phases; only one matters.
        phase = matcher("phase", "=~", "Running|")
        selectors = [
            prometheus.selector("", named, matcher(label, "=", namespace), phase)
            for label in NAMESPACE_LABELS
        ]
        found += prometheus.series(selectors, window, namespace)
    return SeriesIndex(
        labels for labels in found if labels.get(_first(NAMESPACE_LABELS, labels)) == namespace
    )


def namespaces_with_metrics(prometheus: Prometheus, window: Window) -> list[str]:
    named = one_of(chain(names.WORKING_SET, names.CPU_SECONDS, names.FRAMEBUFFER, names.GPU_UTIL))
    selector = prometheus.selector("", matcher("__name__", "=~", named))
    return sorted(
        {name for label in NAMESPACE_LABELS for name in prometheus.label_values(label, selector, window)}
    )
