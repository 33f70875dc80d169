"""The cards that were held, used and waited for, step by step through a window."""

import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

import numpy as np

from models.devices.catalog import Catalog, cards_held
from models.kube.waits import Waiting
from models.report import GpusOverTime, Recommendation, Report
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Array, Metric, Usage, Window
from models.usage.workloads import Snapshot, Workload, gpu_then

_MOST_STEPS = 120  # so that a report on a thousand namespaces stays small


class Steps:
    """Divides a window into equal steps of whole buckets."""

    def __init__(self, window: Window) -> None:
        self._window, self._buckets = window, (window.first_bucket, window.last_bucket)
        self._ends = np.arange(window.first_bucket, window.last_bucket + 1) * float(BUCKET_SECONDS)
        self._size = max(math.ceil(len(self._ends) / _MOST_STEPS), 1)
        self._starts = np.arange(0, len(self._ends), self._size)
        self.shares = self.since(window.start)
        """How much of each bucket lies in the window."""

    def since(self, start: float) -> Array:
        """Returns the share of each bucket that lies in the window and after that time."""
        begins = np.maximum(self._ends - BUCKET_SECONDS, max(start, self._window.start))
        return np.asarray(np.maximum(np.minimum(self._ends, self._window.end) - begins, 0) / BUCKET_SECONDS)

    def row(self, usage: Usage, metric: Metric) -> Array:
        return usage.over(metric, *self._buckets)

    def waited(self, waits: Iterable[Waiting]) -> Array:
        """Returns the cards that those which still wait have asked for since they began."""
        return sum(
            ((wait.cards or 0) * self.since(wait.since.timestamp()) for wait in waits), self.shares * 0
        )

    def series(self, **rows: Array | None) -> GpusOverTime:
        """Averages each row over the steps. A step is unknown where all of its buckets are."""

        def means(row: Array) -> tuple[float | None, ...]:
            sums, known = (
                np.add.reduceat(part, self._starts)
                for part in (np.nan_to_num(row), self.shares * ~np.isnan(row))
            )
            return tuple(
                round(total / share, 3) if share else None
                for total, share in zip(sums.tolist(), known.tolist(), strict=True)
            )

        return GpusOverTime(
            start=datetime.fromtimestamp(self._ends[0] - BUCKET_SECONDS, UTC),
            step_seconds=self._size * BUCKET_SECONDS,
            **{name: means(row) for name, row in rows.items() if row is not None},
        )

    def of_queues(self, queued: Usage) -> GpusOverTime:
        return self.series(waiting=np.nan_to_num(self.row(queued, Metric.WAITING_CARDS)) * self.shares)

    def hours(self, means: Sequence[float | None]) -> float:
        """Adds up the card-hours behind such averages."""
        lengths = np.add.reduceat(self.shares, self._starts).tolist()
        buckets = sum((mean or 0) * length for mean, length in zip(means, lengths, strict=False))
        return round(buckets * BUCKET_SECONDS / HOUR_SECONDS, 2)


def over_time(snapshot: Snapshot, entries: Sequence[Recommendation], catalog: Catalog) -> GpusOverTime | None:
    """Describes one namespace; None if it has neither held a GPU nor waited for one."""
    steps, first = Steps(snapshot.window), snapshot.window.first_bucket
    held, used, measured = np.zeros((3, len(steps.shares)))
    for workload, entry in zip(snapshot.workloads, entries, strict=True):
        for usage, cards, busy in _pods(workload, entry, snapshot.window, catalog):
            place = slice(usage.first_bucket - first, usage.last_bucket - first + 1)
            held[place] += cards
            used[place] += np.fmax(cards * busy, 0)
            measured[place] += cards * ~np.isnan(busy)
    pods, others = ([wait for wait in snapshot.waiting if wait.has_pods == side] for side in (True, False))
    waiting = None
    if snapshot.pending is not None or snapshot.waiting:
        pending = np.nan_to_num(steps.row(snapshot.pending or Usage(), Metric.WAITING_CARDS))
        waiting = np.maximum(pending, steps.waited(pods)) + steps.waited(others)
    if not (held.any() or snapshot.waiting or (waiting is not None and waiting.any())):
        return None
    return steps.series(held=held, used=np.where((held > 0) & (measured == 0), np.nan, used), waiting=waiting)


def _pods(
    workload: Workload, entry: Recommendation, window: Window, catalog: Catalog
) -> Iterator[tuple[Usage, Array, Array]]:
    """Yields each pod's buckets, with the cards that it held in them and how busy those were."""
    card = catalog.find(entry.gpu_model)
    for pod in workload.pods if workload.current.gpu and not workload.init else ():
        gpu = gpu_then(pod, (pod.size or workload.current).gpu, workload.current.gpu)
        if (usage := pod.usage.within(window)).length and gpu and (share := cards_held(gpu, card)):
            span = usage.first_bucket, usage.last_bucket
            rows = [held.usage.over(Metric.GPU_MEAN, *span) for held in pod.devices if not held.shared]
            cards = share * np.fmax(usage.get(Metric.RUNNING_SECONDS), 0) / BUCKET_SECONDS
            yield usage, cards, rows[0] if len(rows) == 1 else _mean_of_known(rows)


def _mean_of_known(rows: list[Array]) -> Array:
    seen = np.sum([~np.isnan(row) for row in rows], axis=0)
    return np.where(seen > 0, np.nansum(rows, axis=0) / np.maximum(seen, 1), np.nan)


def steps_of(report: Report) -> Steps | None:
    return (
        Steps(Window(report.window.start.timestamp(), report.window.end.timestamp()))
        if report.window
        else None
    )


def all_over_time(report: Report) -> GpusOverTime | None:
    """Adds up the report's namespaces, and what Kueue's metrics show beyond the jobs that still wait."""
    parts = [summary.over_time for summary in report.namespaces if summary.over_time]
    if not (steps := steps_of(report)) or not (parts or report.queued):
        return None
    if report.queued:
        known = steps.series(waiting=steps.waited(wait for wait in report.waiting if wait.held_by == "Kueue"))
        pairs = zip(report.queued.waiting, known.waiting, strict=False)
        more = tuple(max((queued or 0) - (listed or 0), 0) for queued, listed in pairs)
        parts.append(known.model_copy(update={"waiting": more}))

    def summed(name: str) -> tuple[float | None, ...]:
        columns = zip(*filter(None, (getattr(part, name) for part in parts)), strict=False)
        known = ([value for value in column if value is not None] for column in columns)
        return tuple(round(sum(values), 3) if values else None for values in known)

    return parts[0].model_copy(update={name: summed(name) for name in ("held", "used", "waiting")})
