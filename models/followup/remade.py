"""Tells by its devices when a pod was made anew under its old name, as a StatefulSet's or a notebook's is."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from models.followup.amounts import same_gpu
from models.usage.buckets import Usage, bucket_of
from models.usage.workloads import PodUsage, RecordedChange

_ROLLOUT_BUCKETS = 8  # a new slice this soon after a recorded change is part of that change


class Holding(NamedTuple):
    """A stretch of buckets in which a pod was seen on so many devices of one profile."""

    profile: str | None
    devices: int
    first: int
    last: int


def holdings_of(pod: PodUsage) -> list[Holding]:
    """Lists them, oldest first. A bucket that shows two profiles counts for the earlier one."""
    first, last = pod.usage.first_bucket, pod.usage.last_bucket
    counts: dict[str | None, np.ndarray] = {}
    for held in pod.devices:
        counts[held.device.profile] = counts.get(held.device.profile, 0) + _sampled(held.usage, first, last)
    if not counts:
        return []
    profiles, table = list(counts), np.array(list(counts.values()))
    alone = np.flatnonzero((table > 0).sum(axis=0) == 1)
    steps = zip(table.argmax(axis=0)[alone].tolist(), table.max(axis=0)[alone].tolist(), strict=True)
    starts, place = [], 0
    for (row, count), run in groupby(steps):
        starts.append((row, count, int(alone[place])))
        place += len(list(run))
    ends = [*(start for _, _, start in starts), table.shape[1]][1:]
    return [
        Holding(profiles[row], count, first + start, first + int(np.flatnonzero(table[row, :end])[-1]))
        for (row, count, start), end in zip(starts, ends, strict=True)
    ]


def _sampled(usage: Usage, first: int, last: int) -> np.ndarray:
    rows = [usage.over(metric, first, last) for metric in usage.series]
    return (~np.isnan(rows).all(axis=0)).astype(int)


def profile_ends(holdings: Sequence[Holding]) -> list[int]:
    """Lists the buckets after which the pod had another profile."""
    return [old.last for old, new in pairwise(holdings) if old.profile != new.profile]


def arrivals(
    pod: PodUsage, holdings: Sequence[Holding], records: Sequence[RecordedChange]
) -> list[tuple[RecordedChange, int]]:
    """Pairs each change that came under this pod's name with the first bucket in which it had arrived.

    That is the change's own, unless the old devices show that the pod's turn came later. It is past the pod's
    last bucket where the new pod has no sample yet.
    """
    made = [bucket_of(record.at.timestamp()) for record in records]
    found: list[tuple[RecordedChange, int]] = []
    for place, (record, bucket) in enumerate(zip(records, made, strict=True)):
        soon = min([bucket + _ROLLOUT_BUCKETS, *(following - 1 for following in made[place + 1 :])])
        ends = [
            held.last for held in holdings[:-1] if _was_replaced(held, record) and held.last >= bucket - 1
        ]
        ends += [end for end in profile_ends(holdings) if bucket - 1 <= end < soon]
        if holdings and _was_replaced(held := holdings[-1], record) and held.last <= bucket + 1:
            ends += [max(held.last, bucket - 1)] if held.first < bucket else []
        if ends or bucket <= pod.usage.last_bucket or pod.size is None:
            found.append((record, max(min(ends, default=bucket - 1) + 1, found[-1][1] if found else bucket)))
    return found


def _was_replaced(held: Holding, record: RecordedChange) -> bool:
    """Tells whether these are the devices that the change took away."""
    old = record.before.gpu
    if old is None or same_gpu(old, record.after.gpu):
        return False
    return (held.profile, held.devices) == (old.profile, old.count)
