"""One UTC day of a namespace's history, and the rules by which a new answer changes it.

Day `n` holds the 96 buckets that end after its midnight, up to and including the next; a *slot* is a
bucket's place in its day.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, Array, Metric, Window
from recommender.store.records import Accounts, reconcile

SLOTS = DAY_SECONDS // BUCKET_SECONDS

# What is known of a bucket. These letters are stored.
MISSING = "."  # never fetched
OPEN = "o"  # samples could still arrive when it was fetched
PARTIAL = "p"  # the server warned that its answer may be partial
FINAL = "F"
LOSSY = "x"  # was partial, and the server has forgotten it since

Mask = NDArray[np.bool_]
SeriesKey = tuple[str, str, str, str, str]  # pod, container, image, device as JSON or "", metric


class Remark(NamedTuple):
    finding: str  # as JSON
    slots: tuple[int, ...]


def day_of(bucket: int) -> int:
    return (bucket - 1) // SLOTS


def days_of(window: Window) -> range:
    return range(day_of(window.first_bucket), day_of(window.last_bucket) + 1)


@dataclass(frozen=True)
class Day:
    number: int
    states: NDArray[np.str_] = field(default_factory=lambda: np.full(SLOTS, MISSING))
    seconds: Array = field(default_factory=lambda: np.zeros(SLOTS))  # of each bucket, that had passed
    keys: Sequence[SeriesKey] = ()
    values: Array = field(default_factory=lambda: np.empty((0, SLOTS)))  # a row for each key
    accounts: Accounts = field(default_factory=dict)
    remarks: tuple[Remark, ...] = ()
    queries: tuple[str, ...] = ()
    source: str = ""  # a digest of the address that last answered

    @property
    def buckets(self) -> NDArray[np.int64]:
        return np.arange(1, SLOTS + 1) + self.number * SLOTS

    @functools.cached_property
    def filled(self) -> Mask:
        """The slots in which any series has a value."""
        return np.asarray(~np.isnan(self.values).all(axis=0))

    @property
    def settled(self) -> Mask:
        return np.asarray((self.states == FINAL) | (self.states == LOSSY))

    def inside(self, window: Window) -> Mask:
        return (self.buckets >= window.first_bucket) & (self.buckets <= window.last_bucket)

    def keys_in(self, slots: Mask) -> list[SeriesKey]:
        rows = np.flatnonzero(~np.isnan(self.values[:, slots]).all(axis=1))
        return [self.keys[row] for row in rows.tolist()]

    def without(self, slots: Mask) -> "Day":
        return replace(
            self,
            states=np.where(slots, MISSING, self.states),
            seconds=np.where(slots, 0.0, self.seconds),
            values=np.where(slots, np.nan, self.values),
            remarks=_remarks(self.remarks, ~slots),
        )

    def reopened(self) -> "Day":
        """For another server of the cluster, which may have what is empty here, or partial for good."""
        day = self if self.filled.all() else self.without(~self.filled & self.settled)
        return replace(day, states=np.where(day.states == LOSSY, PARTIAL, day.states))

    def running_seconds(self) -> Array:
        """Of all containers together, in each slot."""
        rows = [row for row, key in enumerate(self.keys) if key[4] == Metric.RUNNING_SECONDS]
        return np.asarray(np.nansum(self.values[rows], axis=0))

    def with_accounts(self, accounts: Accounts) -> "Day":
        """A day keeps the accounts of the pods that it has usage for."""
        pods = {key[0] for key in self.keys}
        standing = reconcile([self.accounts, accounts])
        return replace(self, accounts={key: each for key, each in standing.items() if key[0] in pods})


def absorb(stored: Day, fresh: Day, forgotten_through: int) -> Day:
    """The day with a new answer in it; `stored` itself if the answer adds nothing.

    Unsettled values are replaced a whole bucket at a time, because a series can be provisional too.
    Where the answer may lack something, as when it is partial or the server has forgotten the buckets up
    to `forgotten_through`, the higher of the two values stands. Settled values only ever rise, and only
    where another server saw more of the bucket, as of the one in which the first server's memory began.
    """
    had, has = stored.filled, fresh.filled
    taken = (fresh.states != MISSING) & (fresh.seconds >= stored.seconds) & (~stored.settled | (has & ~had))
    fuller = stored.settled & had & (fresh.states == FINAL) & (stored.source != fresh.source)
    if fuller.any():
        fuller &= fresh.running_seconds() > stored.running_seconds()
        taken |= fuller
    if not taken.any():
        return stored
    lacking = fuller | (fresh.states == PARTIAL) | (had & (~has | (stored.buckets <= forgotten_through)))
    replaced = taken & ~lacking
    states = np.where(taken, fresh.states, stored.states)
    still_partial = taken & lacking & (stored.states == PARTIAL)
    states[still_partial] = np.where(fresh.states == FINAL, LOSSY, PARTIAL)[still_partial]

    keys = sorted({*stored.keys, *fresh.keys})
    rows = {key: row for row, key in enumerate(keys)}
    values = _spread(fresh, rows, taken)
    if stored.keys:
        np.fmax(values, _spread(stored, rows, ~replaced), out=values)
    kept = np.flatnonzero(~np.isnan(values).all(axis=1))
    remarked = taken & (has | (fresh.states == PARTIAL))
    return replace(
        fresh,
        states=states,
        seconds=np.where(taken, fresh.seconds, stored.seconds),
        keys=[keys[row] for row in kept.tolist()],
        values=values[kept],
        accounts=stored.accounts,
        remarks=_remarks([*_remarks(stored.remarks, ~replaced), *_remarks(fresh.remarks, remarked)], None),
        queries=tuple(sorted({*stored.queries, *fresh.queries})),
    ).with_accounts(fresh.accounts)


def contradicts(stored: Day, fresh: Day) -> bool:
    """Whether two whole answers about the same buckets have no pod, or no GPU, in common."""
    both = (stored.states == FINAL) & (fresh.states == FINAL) & stored.filled & fresh.filled
    if not both.any():
        return False
    old, new = stored.keys_in(both), fresh.keys_in(both)
    for part in (0, 3):
        before, after = ({key[part] for key in keys if key[part]} for keys in (old, new))
        if part:  # a device's JSON starts with its UUID; the rest changes with the exporter's labels
            before, after = ({text.partition(",")[0] for text in texts} for texts in (before, after))
        if before and after and before.isdisjoint(after):
            return True
    return False


def _spread(day: Day, rows: Mapping[SeriesKey, int], slots: Mask) -> Array:
    values = np.full((len(rows), SLOTS), np.nan)
    values[[rows[key] for key in day.keys]] = np.where(slots, day.values, np.nan)
    return values


def _remarks(remarks: Sequence[Remark], within: Mask | None) -> tuple[Remark, ...]:
    """Each finding once, on those of its slots that are `within`."""
    slots: dict[str, set[int]] = {}
    for finding, own in remarks:
        slots.setdefault(finding, set()).update(slot for slot in own if within is None or within[slot])
    return tuple(Remark(finding, tuple(sorted(own))) for finding, own in slots.items() if own)
