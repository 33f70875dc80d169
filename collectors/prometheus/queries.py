"""What to read of a metric, and the buckets by container that come back."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus.discovery import pod_and_container
from collectors.prometheus.names import Labels, MetricNames
from collectors.prometheus.reductions import PEAK, RangeSelector
from models.usage.buckets import Metric, Usage, merge

Buckets = NDArray[np.intp]
LabelFilters = tuple[tuple[str, str, str], ...]
"""Each is a label, `=` or `!=`, and a value."""
K = TypeVar("K", bound=Hashable)


class SeriesKey(NamedTuple):
    pod: str
    container: str
    extra: tuple[str, ...] = ()  # the values of a query's `labels`

    @property
    def of_container(self) -> "SeriesKey":
        return SeriesKey(self.pod, self.container)


SeriesByContainer = dict[SeriesKey, Usage]


@dataclass(frozen=True)
class MetricQuery:
    metric: Metric  # the name under which the values come back
    names: MetricNames
    expression: Callable[[RangeSelector], str] = PEAK
    labels: tuple[str, ...] = ()  # that tell series of one container apart
    filters: LabelFilters = ()
    wanted: Mapping[SeriesKey, Buckets | None] | None = None  # None is all keys, or all buckets
    step_buckets: int = 1
    counts: bool = False  # the values are numbers of samples, so they have no unit
    recorded: bool = False  # it reads what a recording rule made of the expression

    def passes_filters(self, labels: Labels) -> bool:
        return all((labels.get(label, "") == value) == (sign == "=") for label, sign, value in self.filters)


def key_of(labels: Labels, extra: tuple[str, ...] = ()) -> SeriesKey:
    pod, container = pod_and_container(labels)
    return SeriesKey(pod, container, tuple(map(labels.get, extra, repeat(""))))


def merged(parts: Iterable[tuple[K, Usage]]) -> dict[K, Usage]:
    """Merges the usage of each key. Copies, as from two scrapers, count once: the higher stands."""
    found: dict[K, Usage] = {}
    more: dict[K, list[Usage]] = defaultdict(list)
    for key, usage in parts:
        if found.setdefault(key, usage) is not usage:
            more[key].append(usage)
    return found | {key: merge([found[key], *usages]) for key, usages in more.items()}


def joined(*results: Mapping[K, Usage]) -> dict[K, Usage]:
    filled = [result for result in results if result]
    return dict(filled[0]) if len(filled) == 1 else merged(chain(*(result.items() for result in filled)))


def buckets_where(
    found: SeriesByContainer, test: Callable[[Usage], NDArray[np.bool_]]
) -> dict[SeriesKey, Buckets]:
    """Returns the buckets that pass the test, for each key that has any."""
    passed = {key: test(usage).nonzero()[0] + usage.first_bucket for key, usage in found.items()}
    return {key: buckets for key, buckets in passed.items() if len(buckets)}
