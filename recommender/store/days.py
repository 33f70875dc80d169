"""One UTC day of a namespace's history, and the rules by which newly fetched usage and records change it.

Day `n` holds the 96 buckets that end after its midnight, up to and including the next. A `Mask` has a
boolean for each of them.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, Array, Metric, Window
from models.usage.history import PodRecord

_OWNER_FIELDS = ("kind", "name", "role", "run")
_DETAIL_FIELDS = ("labels", "node", "image", "size", "fingerprint")

BUCKETS_PER_DAY = DAY_SECONDS // BUCKET_SECONDS

# The state of a bucket. These letters are stored.
MISSING = "."  # never fetched
PROVISIONAL = "o"  # samples could still arrive when it was fetched
PARTIAL = "p"  # the server warned that its answer may be partial
FINAL = "C"  # complete: the server already had later samples
UNCHECKED = "F"  # release 0.1.0 took it for final by the clock alone, so a lagging server may have more
PARTIAL_FOR_GOOD = "x"  # was partial, and the server has forgotten it since

Mask = NDArray[np.bool_]
SeriesKey = tuple[str, str, str, str, str]  # pod, container, image, device as JSON or "", metric


class StoredRecord(NamedTuple):
    """A PodRecord as JSON, so that only the one that is chosen needs parsing."""

    confirmed: bool
    as_of: float  # epoch seconds
    text: str


StoredRecords = Mapping[tuple[str, str], StoredRecord]  # by pod and container


def stored_records(records: Iterable[PodRecord], end: float, now: float) -> StoredRecords:
    """Dates each record. Metrics describe a pod as of the query's `end`, and the API server as of now."""
    return {
        (record.pod, record.container): StoredRecord(
            record.confirmed, now if record.confirmed else min(end, now), record.model_dump_json()
        )
        for record in records
    }


def merge_records(groups: Iterable[StoredRecords]) -> dict[tuple[str, str], StoredRecord]:
    """Picks one record for each container: a confirmed one, else the later one, else the one given later."""
    chosen: dict[tuple[str, str], StoredRecord] = {}
    for group in groups:
        for key, record in group.items():
            known = chosen.get(key, record)
            known_wins = (known.confirmed, known.as_of) > (record.confirmed, record.as_of)
            older, newer = (record, known) if known_wins else (known, record)
            chosen[key] = newer if newer.confirmed or newer.text == older.text else _fill_blanks(newer, older)
    return chosen


def _fill_blanks(newer: StoredRecord, older: StoredRecord) -> StoredRecord:
    """Completes a record from an older one, so that a kube-state-metrics outage loses no owner or size."""
    new, old = PodRecord.model_validate_json(newer.text), PodRecord.model_validate_json(older.text)
    blanks = [name for name in _DETAIL_FIELDS if not getattr(new, name)]
    if new.kind == "Pod" or (new.size is None and old.size is not None):
        blanks += _OWNER_FIELDS
    filled = new.model_copy(update={name: getattr(old, name) for name in blanks})
    return newer if filled == new else newer._replace(text=filled.model_dump_json())


def day_of(bucket: int) -> int:
    return (bucket - 1) // BUCKETS_PER_DAY


def days_of(window: Window) -> range:
    return range(day_of(window.first_bucket), day_of(window.last_bucket) + 1)


@dataclass(frozen=True)
class Day:
    number: int
    states: NDArray[np.str_] = field(default_factory=lambda: np.full(BUCKETS_PER_DAY, MISSING))
    seconds: Array = field(default_factory=lambda: np.zeros(BUCKETS_PER_DAY))  # read of each bucket
    keys: Sequence[SeriesKey] = ()
    values: Array = field(default_factory=lambda: np.empty((0, BUCKETS_PER_DAY)))  # a row for each key
    records: StoredRecords = field(default_factory=dict)
    findings: Mapping[str, Mask] = field(default_factory=dict)  # as JSON, with the buckets that it is about
    queries: tuple[str, ...] = ()
    source: str = ""  # a digest of the address that last answered

    @property
    def buckets(self) -> NDArray[np.int64]:
        return np.arange(1, BUCKETS_PER_DAY + 1) + self.number * BUCKETS_PER_DAY

    @property
    def pods(self) -> set[str]:
        return {key[0] for key in self.keys}

    @functools.cached_property
    def filled(self) -> Mask:
        """Returns the buckets in which any series has a value."""
        return np.asarray(~np.isnan(self.values).all(axis=0))

    @property
    def settled(self) -> Mask:
        """Returns the buckets that need not be fetched again."""
        return self.in_state(FINAL, PARTIAL_FOR_GOOD)

    def in_state(self, *states: str) -> Mask:
        return np.asarray(np.logical_or.reduce([self.states == state for state in states]))

    def inside(self, window: Window) -> Mask:
        return (self.buckets >= window.first_bucket) & (self.buckets <= window.last_bucket)

    def has_usage(self, window: Window) -> bool:
        return bool((self.filled & self.inside(window)).any())

    def without(self, buckets: Mask) -> "Day":
        """Returns the day as if those buckets had never been fetched."""
        return replace(
            self,
            states=np.where(buckets, MISSING, self.states),
            seconds=np.where(buckets, 0.0, self.seconds),
            values=np.where(buckets, np.nan, self.values),
            findings=_findings_within((self, ~buckets)),
        )

    def reopened(self) -> "Day":
        """Unsettles the empty and partial buckets, since another server of the cluster may have them."""
        day = self if self.filled.all() else self.without(~self.filled & self.settled)
        return replace(day, states=np.where(day.states == PARTIAL_FOR_GOOD, PARTIAL, day.states))

    def running_seconds(self) -> Array:
        """Returns how long all containers together ran in each bucket."""
        rows = [row for row, key in enumerate(self.keys) if key[4] == Metric.RUNNING_SECONDS]
        return np.asarray(np.nansum(self.values[rows], axis=0))

    def with_records(self, records: StoredRecords) -> "Day":
        """Merges the records in, and keeps those of the pods that the day has usage for."""
        pods, merged = self.pods, merge_records([self.records, records])
        return replace(self, records={key: record for key, record in merged.items() if key[0] in pods})


def merge_day(stored: Day, fresh: Day, forgotten_through: int) -> Day:
    """Returns the stored day with the fetched one merged in, or `stored` itself if that adds nothing.

    Unsettled values are replaced a whole bucket at a time, because a series can be provisional too.
    Where the fetch may lack something, as when it is partial or the server has forgotten the buckets up
    to `forgotten_through`, the higher of the two values is kept. Settled values only ever rise.
    """
    fuller = _fuller_on_other_server(stored, fresh)
    read_further = (fresh.states != MISSING) & (fresh.seconds >= stored.seconds)
    updated = fuller | (read_further & (~stored.settled | (fresh.filled & ~stored.filled)))
    updated &= (stored.states != UNCHECKED) | (fresh.states != PARTIAL) | fresh.filled & ~stored.filled
    if not updated.any():
        return stored
    forgotten = stored.filled & (~fresh.filled | (stored.buckets <= forgotten_through))
    keep_higher = fuller | forgotten | (fresh.states == PARTIAL) | (stored.states == UNCHECKED)
    replaced = updated & ~keep_higher

    states = np.where(updated, fresh.states, stored.states)
    still_partial = updated & keep_higher & (stored.states == PARTIAL)
    states[still_partial] = np.where(fresh.states == FINAL, PARTIAL_FOR_GOOD, PARTIAL)[still_partial]

    keys = sorted({*stored.keys, *fresh.keys})
    rows = {key: row for row, key in enumerate(keys)}
    values = np.fmax(_aligned(fresh, rows, updated), _aligned(stored, rows, ~replaced))
    kept = np.flatnonzero(~np.isnan(values).all(axis=1))
    with_fresh_findings = updated & (fresh.filled | (fresh.states == PARTIAL))
    return replace(
        fresh,
        states=states,
        seconds=np.where(updated, fresh.seconds, stored.seconds),
        keys=[keys[row] for row in kept.tolist()],
        values=values[kept],
        records=stored.records,
        findings=_findings_within((stored, ~replaced), (fresh, with_fresh_findings)),
        queries=tuple(sorted({*stored.queries, *fresh.queries})),
    ).with_records(fresh.records)


def is_other_cluster(stored: Day, fresh: Day) -> bool:
    """Says whether two whole answers about the same buckets have no pod, or no GPU, in common."""
    both = (
        stored.in_state(FINAL, UNCHECKED) & fresh.in_state(FINAL, PROVISIONAL) & stored.filled & fresh.filled
    )
    both &= fresh.seconds == BUCKET_SECONDS
    pairs = zip(_pods_and_gpus(stored, both), _pods_and_gpus(fresh, both), strict=True)
    return any(before and after and before.isdisjoint(after) for before, after in pairs)


def _pods_and_gpus(day: Day, buckets: Mask) -> tuple[set[str], set[str]]:
    keys = [day.keys[row] for row in np.flatnonzero(~np.isnan(day.values[:, buckets]).all(axis=1)).tolist()]
    # A device's JSON starts with its UUID; the rest changes with the exporter's labels.
    return {key[0] for key in keys if key[0]}, {key[3].partition(",")[0] for key in keys if key[3]}


def _fuller_on_other_server(stored: Day, fresh: Day) -> Mask:
    """Marks the settled buckets of which another server saw more, as where the first's retention began."""
    both = stored.settled & stored.filled & (fresh.states == FINAL) & (stored.source != fresh.source)
    return np.asarray(both & (fresh.running_seconds() > stored.running_seconds()) if both.any() else both)


def _aligned(day: Day, rows: Mapping[SeriesKey, int], buckets: Mask) -> Array:
    """Returns the day's values in those buckets, each series in the row that `rows` gives it."""
    values = np.full((len(rows), BUCKETS_PER_DAY), np.nan)
    values[[rows[key] for key in day.keys]] = np.where(buckets, day.values, np.nan)
    return values


def _findings_within(*parts: tuple[Day, Mask]) -> dict[str, Mask]:
    """Returns the findings of each day, limited to the buckets given with it."""
    merged: dict[str, Mask] = {}
    for day, within in parts:
        for finding, buckets in day.findings.items():
            if (kept := buckets & within).any():
                merged[finding] = kept | merged.get(finding, kept)
    return merged
