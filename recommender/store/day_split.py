"""Splits a fetched History into days, and joins days into the History of a window."""

import dataclasses
import itertools
from collections.abc import Container, Sequence

import numpy as np
import orjson

from models.findings import FindingCode
from models.usage.buckets import BUCKET_SECONDS, Array, Usage, Window, stored_metric
from models.usage.history import History, Track
from models.usage.workloads import Device
from recommender.store.days import (
    BUCKETS_PER_DAY,
    FINAL,
    MISSING,
    PARTIAL,
    PROVISIONAL,
    Day,
    SeriesKey,
    day_of,
    days_of,
    stored_records,
)

_DEVICE_FIELDS = [field.name for field in dataclasses.fields(Device)]


def split_into_days(
    history: History, window: Window, now: float, final_through: int, source: str
) -> dict[int, Day]:
    """Returns a Day for each that the fetched window touches, with data or without."""
    records = stored_records(history.records, window.end, now)
    # Each run finds a broken query anew, and one that was corrected must leave no finding.
    findings = [finding for finding in history.findings if finding.code != FindingCode.LATENCY_UNCHECKED]
    days = {}
    for number, series in _rows_by_day(history.tracks, window).items():
        buckets, inside = Day(number).buckets, Day(number).inside(window)
        seconds = np.clip(min(window.end, now) - (buckets - 1) * BUCKET_SECONDS, 0, BUCKET_SECONDS)
        final = (seconds == BUCKET_SECONDS) & (buckets <= final_through)
        states = np.where(final, FINAL, PROVISIONAL) if history.complete else PARTIAL
        days[number] = Day(
            number,
            states=np.where(inside, states, MISSING),
            seconds=np.where(inside, seconds, 0.0),
            keys=list(series),
            values=np.array(list(series.values())).reshape(-1, BUCKETS_PER_DAY),
            records=records,
            findings={finding.model_dump_json(): inside for finding in findings},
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
        device = _spelt(track.device) if track.device else ""
        first, last = day_of(usage.first_bucket), day_of(usage.last_bucket)
        offset = usage.first_bucket - 1 - first * BUCKETS_PER_DAY
        keys = [(track.pod, track.container, track.image, device, str(metric)) for metric in usage.series]
        rows = np.full((len(keys), last - first + 1, BUCKETS_PER_DAY), np.nan)
        rows.reshape(len(keys), -1)[:, offset : offset + usage.length] = list(usage.series.values())
        for metric_index, day_index in np.argwhere(~np.isnan(rows).all(axis=2)).tolist():
            series, key, row = days[first + day_index], keys[metric_index], rows[metric_index, day_index]
            series[key] = np.fmax(series[key], row) if key in series else row
    return days


def join_days(days: Sequence[Day], window: Window, pods: Container[str] | None = None) -> tuple[Track, ...]:
    """Joins days, given oldest first, into trimmed tracks sorted by pod, container, image and device."""
    key_lists = {id(day.keys): day.keys for day in days}  # days with the same series share one list
    keys = sorted(set().union(*key_lists.values()))
    series_of = {key: series for series, key in enumerate(keys)}
    series_in = {name: np.array([series_of[key] for key in own], np.intp) for name, own in key_lists.items()}
    tracks = [(name, [key[4] for key in own]) for name, own in itertools.groupby(keys, lambda key: key[:4])]
    track_of = np.repeat(np.arange(len(tracks)), [len(metrics) for _, metrics in tracks])
    first, last = np.zeros((2, len(tracks)), np.intp)  # each track's first and last day
    for day, mirrored in zip(days, reversed(days), strict=True):
        last[track_of[series_in[id(day.keys)]]] = day.number
        first[track_of[series_in[id(mirrored.keys)]]] = mirrored.number

    # One buffer has a row for each series and each day of its own track, so a short run takes little room.
    # A series' values for day n are in row origins[series] + n.
    lengths = (last - first + 1)[track_of]
    origins = np.cumsum(lengths) - lengths - first[track_of]
    buffer = np.full((int(lengths.sum()), BUCKETS_PER_DAY), np.nan)
    for day in days:
        buffer[origins[series_in[id(day.keys)]] + day.number] = day.values

    joined, stop = [], 0
    for (name, metrics), first_day, last_day in zip(tracks, first.tolist(), last.tolist(), strict=True):
        start, stop = stop, stop + len(metrics) * (last_day - first_day + 1)
        pod, container, image, device = name
        if pods is None or pod in pods:
            block = buffer[start:stop].reshape(len(metrics), -1)
            if usage := _trimmed(metrics, block, first_day * BUCKETS_PER_DAY + 1, window):
                joined.append(Track(pod, container, image, _device(device) if device else None, usage))
    return tuple(joined)


def _trimmed(metrics: Sequence[str], block: Array, first_bucket: int, window: Window) -> Usage | None:
    """Does what `Usage.within(window).trimmed()` does, in one pass over all of a block's metrics."""
    skipped = max(window.first_bucket - first_bucket, 0)
    block = block[:, skipped : max(window.last_bucket - first_bucket + 1, 0)]
    known = ~np.isnan(block)
    filled = np.flatnonzero(known.any(axis=0))
    if not len(filled):
        return None
    rows = zip(metrics, block[:, filled[0] : filled[-1] + 1], np.asarray(known.any(axis=1)), strict=True)
    series = {metric: row for name, row, seen in rows if seen and (metric := stored_metric(name))}
    return Usage(first_bucket + skipped + int(filled[0]), series) if series else None


def _spelt(device: Device) -> str:
    """Spells a device for a series' key. The key of a card's series is the same in every release."""
    return orjson.dumps({name: value for name, value in vars(device).items() if value is not False}).decode()


def _device(text: str) -> Device:
    fields = orjson.loads(text)
    return Device(**{name: fields[name] for name in _DEVICE_FIELDS if name in fields})
