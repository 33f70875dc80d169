"""Cuts a fetched History into days, and joins days into the History of a window."""

import dataclasses
from collections.abc import Container, Sequence

import numpy as np
import orjson

from collectors.store.days import (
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
from collectors.store.records import accounts_of
from models.history import History, Track
from models.usage import BUCKET_SECONDS, Array, Metric, Usage, Window, bucket_of
from models.workloads import Device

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
    """The tracks of days given oldest first: trimmed, and sorted by pod, container, image and device."""
    numbers: dict[SeriesKey, int] = {}
    rows_of_days = []
    for index, day in enumerate(days):
        if not index or day.keys != days[index - 1].keys:
            rows = np.array([numbers.setdefault(key, len(numbers)) for key in day.keys], dtype=np.intp)
        rows_of_days.append(rows)
    tracks: dict[tuple[str, str, str, str], int] = {}
    track_of = np.array([tracks.setdefault(key[:4], len(tracks)) for key in numbers], dtype=np.intp)

    # One buffer holds every series over its own track's days, so a short run takes little room.
    first, last = np.full(len(tracks), np.iinfo(np.intp).max), np.zeros(len(tracks), dtype=np.intp)
    for day, rows in zip(days, rows_of_days, strict=True):
        first[track_of[rows]] = np.minimum(first[track_of[rows]], day.number)
        last[track_of[rows]] = day.number
    lengths = (last - first + 1)[track_of]
    starts = np.cumsum(lengths) - lengths
    buffer = np.full((int(lengths.sum()), SLOTS), np.nan)
    for day, rows in zip(days, rows_of_days, strict=True):
        buffer[starts[rows] + day.number - first[track_of[rows]]] = day.values

    series: dict[tuple[str, str, str, str], dict[Metric, Array]] = {}
    for key, start, length in zip(numbers, starts.tolist(), lengths.tolist(), strict=True):
        if key[4] in _METRICS and (pods is None or key[0] in pods):  # a later release may store more
            series.setdefault(key[:4], {})[_METRICS[key[4]]] = buffer[start : start + length].reshape(-1)
    joined = []
    for name in sorted(series):
        usage = Usage(int(first[tracks[name]]) * SLOTS + 1, series[name]).within(window).trimmed()
        if usage.length:
            joined.append(Track(*name[:3], _device(name[3]) if name[3] else None, usage))
    return tuple(joined)


def _device(text: str) -> Device:
    fields = orjson.loads(text)
    return Device(**{name: fields[name] for name in _DEVICE_FIELDS if name in fields})
