"""Cuts a fetched History into days, and joins days into the History of a window."""

import dataclasses
import itertools
from collections.abc import Container, Sequence

import numpy as np
import orjson

from models.usage.buckets import BUCKET_SECONDS, Array, Metric, Usage, Window, bucket_of
from models.usage.history import History, Track
from models.usage.workloads import Device
from recommender.store.days import (
    FINAL,
    MISSING,
    OPEN,
    PARTIAL,
    SLOTS,
    Day,
    Remark,
    SeriesKey,
    day_of,
    days_of,
)
from recommender.store.records import accounts_of

PROVISIONAL_BUCKETS = 2  # the one that holds now and the one before: scrapes and remote writes arrive late

_METRICS = {metric.value: metric for metric in Metric}
_DEVICE_FIELDS = [field.name for field in dataclasses.fields(Device)]


def cut(history: History, window: Window, now: float, source: str) -> dict[int, Day]:
    """A Day for each that the fetched window touches, with data or without."""
    rows = _rows_by_day(history.tracks, window)
    accounts = accounts_of(history.records, window.end, now)
    days = {}
    for number, series in rows.items():
        blank = Day(number)
        inside = blank.inside(window)
        seconds = np.clip(min(window.end, now) - (blank.buckets - 1) * BUCKET_SECONDS, 0, BUCKET_SECONDS)
        final = (seconds == BUCKET_SECONDS) & (blank.buckets <= bucket_of(now) - PROVISIONAL_BUCKETS)
        states = np.where(final, FINAL, OPEN) if history.complete else np.full(SLOTS, PARTIAL)
        slots = tuple(np.flatnonzero(inside).tolist())
        days[number] = Day(
            number,
            states=np.where(inside, states, MISSING),
            seconds=np.where(inside, seconds, 0.0),
            keys=list(series),
            values=np.array(list(series.values())).reshape(-1, SLOTS),
            accounts=accounts,
            remarks=tuple(Remark(finding.model_dump_json(), slots) for finding in history.findings),
            queries=history.queries,
            source=source,
        )
    return days


def _rows_by_day(tracks: Sequence[Track], window: Window) -> dict[int, dict[SeriesKey, Array]]:
    days: dict[int, dict[SeriesKey, Array]] = {number: {} for number in days_of(window)}
    for track in tracks:
        usage = track.usage.within(window)
        if not usage.length:
            continue
        device = orjson.dumps(track.device).decode() if track.device else ""
        first, last = day_of(usage.first_bucket), day_of(usage.last_bucket)
        offset = usage.first_bucket - 1 - first * SLOTS
        keys = [(track.pod, track.container, track.image, device, str(metric)) for metric in usage.series]
        rows = np.full((len(keys), last - first + 1, SLOTS), np.nan)
        rows.reshape(len(keys), -1)[:, offset : offset + usage.length] = list(usage.series.values())
        for which, index in np.argwhere(~np.isnan(rows).all(axis=2)).tolist():
            series, key, row = days[first + index], keys[which], rows[which, index]
            series[key] = np.fmax(series[key], row) if key in series else row
    return days


def join(days: Sequence[Day], window: Window, pods: Container[str] | None = None) -> tuple[Track, ...]:
    """The tracks of the days: trimmed, and sorted by pod, container, image and device."""
    layouts = {id(day.keys): day.keys for day in days}  # days with the same series share one list
    keys = sorted(set().union(*layouts.values()))
    numbers = {key: number for number, key in enumerate(keys)}
    rows_of = {name: np.array([numbers[key] for key in own], dtype=np.intp) for name, own in layouts.items()}
    tracks = [(name, [key[4] for key in own]) for name, own in itertools.groupby(keys, lambda key: key[:4])]
    track_of = np.repeat(np.arange(len(tracks)), [len(metrics) for _, metrics in tracks])

    # One buffer holds every series over its own track's days, so a short run takes little room.
    first, last = np.full(len(tracks), np.iinfo(np.intp).max), np.zeros(len(tracks), dtype=np.intp)
    for day in days:
        present = track_of[rows_of[id(day.keys)]]
        first[present], last[present] = (
            np.minimum(first[present], day.number),
            np.maximum(last[present], day.number),
        )
    lengths = (last - first + 1)[track_of]
    origins = np.cumsum(lengths) - lengths - first[track_of]
    buffer = np.full((int(lengths.sum()), SLOTS), np.nan)
    for day in days:
        buffer[origins[rows_of[id(day.keys)]] + day.number] = day.values

    joined, stop = [], 0
    for (name, metrics), first_day, last_day in zip(tracks, first.tolist(), last.tolist(), strict=True):
        start, stop = stop, stop + len(metrics) * (last_day - first_day + 1)
        pod, container, image, device = name
        if pods is None or pod in pods:
            block = buffer[start:stop].reshape(len(metrics), -1)
            if usage := _trimmed(metrics, block, first_day * SLOTS + 1, window):
                joined.append(Track(pod, container, image, _device(device) if device else None, usage))
    return tuple(joined)


def _trimmed(metrics: Sequence[str], block: Array, first_bucket: int, window: Window) -> Usage | None:
    """`Usage.within(window).trimmed()` for a row of values a metric, without a pass for each."""
    skipped = max(window.first_bucket - first_bucket, 0)
    block = block[:, skipped : max(window.last_bucket - first_bucket + 1, 0)]
    known = ~np.isnan(block)
    filled = np.flatnonzero(known.any(axis=0))
    if not len(filled):
        return None
    rows = zip(metrics, block[:, filled[0] : filled[-1] + 1], np.asarray(known.any(axis=1)), strict=True)
    # A later release may have stored metrics that this one does not know.
    series = {_METRICS[metric]: row for metric, row, seen in rows if seen and metric in _METRICS}
    return Usage(first_bucket + skipped + int(filled[0]), series) if series else None


def _device(text: str) -> Device:
    fields = orjson.loads(text)
    return Device(**{name: fields[name] for name in _DEVICE_FIELDS if name in fields})
