"""Lists series and namespaces within the rules of Amazon's, Google's and Azure's services.

Each selector names one metric and holds no pattern, and no request covers more than 30 days.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from urllib.parse import quote

from collectors.prometheus import names
from collectors.prometheus.client import MAX_RANGE_SECONDS, Prometheus
from collectors.prometheus.labels import Labels
from collectors.prometheus.promql import duration, matcher
from collectors.prometheus.transport import OverloadedError, RefusedError
from models.usage.buckets import HOUR_SECONDS, Window

_CUT_SECONDS = 12 * HOUR_SECONDS  # Azure answers for this much of a range, and does not say so
_MAX_URL_SELECTORS = 3500  # characters; the series API is read with GET, and proxies allow 4 KiB
_SELECTORS_IN_QUERY = 10
_NOT_OFFERED = (400, 403, 404, 405, 414, 422, 501)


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
    """The values of those labels in the series that match, across the cluster."""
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
