"""History that outlives Prometheus: a run fetches what the store lacks, and gets the whole window."""

import functools
import logging
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from collectors.text_files import DamagedFile
from models.errors import RightsizerError
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Window, bucket_of
from models.usage.history import QUEUES, History, PodRecord, Track
from recommender.store.day_files import NamespaceHistory, read_day
from recommender.store.day_split import split_into_days
from recommender.store.days import (
    Day,
    StoredRecords,
    day_of,
    days_of,
    is_other_cluster,
    merge_day,
    merge_records,
    stored_records,
)
from recommender.store.folders import Folder
from recommender.store.layout import days_in, digest, namespace_folders
from recommender.store.manifest import read_manifest, register_cluster, source_of, update_manifest
from recommender.store.retention import apply_retention, oldest_day

log = logging.getLogger(__name__)

# The newest bucket with samples may be unfinished. So may the one before, since a query carries a sample
# forward by five minutes.
PROVISIONAL_BUCKETS = 2
# A judgement. After this long a GPU's silence is taken for a broken exporter, and is not asked about again.
GPU_LAG_BUCKETS = 6 * HOUR_SECONDS // BUCKET_SECONDS


class _Fetched(NamedTuple):
    """One range of the window, as Prometheus gave it."""

    window: Window
    history: History
    days: Mapping[int, Day]
    forgotten_through: int  # the last bucket that the server seems to have lost some of; 0 if none


def read_history(path: Path, namespace: str, window: Window, pods: Container[str] | None = None) -> History:
    """Returns what is stored of the window, for those pods or all. Writes nothing."""
    read_manifest(path)
    return NamespaceHistory(Folder(path), namespace, window).history(pods)


class HistoryStore:
    """The history in one store. `identity` may hold prometheus, cluster_label, tenant and api_server.

    A `retention_seconds` of None is the one that the store was last given. `same_cluster` vouches for
    addresses that the store has not seen.
    """

    def __init__(
        self,
        path: Path,
        identity: Mapping[str, str],
        retention_seconds: float | None = None,
        *,
        same_cluster: bool = False,
    ) -> None:
        self._folder, self._retention_seconds = Folder(path), retention_seconds
        self._register = functools.partial(
            register_cluster, root=path, identity=identity, same_cluster=same_cluster
        )
        self._source = digest(str(source_of(identity)).encode())
        self._oldest_day: int | None = None
        self._register(read_manifest(path))  # refuses another cluster before anything is fetched

    def namespaces(self, window: Window) -> list[str]:
        """Returns the namespaces with stored usage in the window, sorted."""
        found = (_namespace_in(folder, window) for folder in namespace_folders(self._folder.root))
        return sorted(name for name in found if name is not None and name != QUEUES)

    def history(
        self, namespace: str, window: Window, now: datetime, fetch: Callable[[Window], History] | None
    ) -> History:
        """Returns the window's history, and fetches and stores what is missing unless `fetch` is None."""
        if fetch is None:
            return NamespaceHistory(self._folder, namespace, window).history()
        stored, clock = NamespaceHistory(self._folder, namespace, window, self._source), now.timestamp()
        parts = self._fetch(stored, fetch, clock)
        records = merge_records(
            stored_records(part.history.records, part.window.end, clock) for part in parts
        )
        # A server that shows nothing at all may be the wrong one, or still starting: ask again next time.
        if any(day.keys for part in parts for day in part.days.values()):
            oldest_kept = self._prepare(clock)
            _save_usage(stored, parts, oldest_kept)
            _save_changed_records(stored, records, oldest_kept)
        _trim_last_bucket(stored, parts[-1])
        # What this run saw at the window's end describes that end better than anything stored later.
        latest = stored_records(parts[-1].history.records, math.inf, math.inf)
        joined = stored.history(fresh=merge_records([records, latest]))
        histories = [*(part.history for part in parts), joined]
        return History(
            tracks=joined.tracks,
            records=_with_waiting_reasons(joined.records, parts[-1].history),
            findings=tuple(dict.fromkeys(finding for history in histories for finding in history.findings)),
            queries=tuple(sorted({query for history in histories for query in history.queries})),
            complete=all(history.complete for history in histories),
        )

    def _fetch(
        self, stored: NamespaceHistory, fetch: Callable[[Window], History], now: float
    ) -> list[_Fetched]:
        """Fetches each range that the store lacks."""
        answers = {gap: fetch(gap) for gap in stored.ranges_to_fetch()}
        final_through = last_final_bucket(
            (track for answer in answers.values() for track in answer.tracks), now
        )
        return [self._split(stored, gap, answer, now, final_through) for gap, answer in answers.items()]

    def _split(
        self, stored: NamespaceHistory, gap: Window, history: History, now: float, final_through: int
    ) -> _Fetched:
        """Splits an answer into days, and compares them with the stored ones."""
        days = split_into_days(history, gap, now, final_through, self._source)
        if any(is_other_cluster(stored.days[number], day) for number, day in days.items()):
            raise RightsizerError(
                f"{self._folder.root} holds other pods or GPUs, for the same minutes, than Prometheus "
                "shows: this looks like another cluster.",
                "Check where the URL leads, as after a port-forward, or pass another --store.",
            )
        starts = [int(day.buckets[day.filled][0]) for day in days.values() if day.keys]
        first_shown = min(starts, default=gap.last_bucket + 1)
        # Not the last bucket: what is stored of it may all lie after the window's end.
        before = Window(gap.start, (min(first_shown, gap.last_bucket) - 1) * BUCKET_SECONDS)
        has_forgotten = any(stored.days[number].has_usage(before) for number in days)
        return _Fetched(gap, replace(history, tracks=()), days, first_shown if has_forgotten else 0)

    def _prepare(self, now: float) -> int:
        """Makes room and registers the cluster before the first write. Returns the oldest day to keep."""
        if self._oldest_day is None:
            retention_seconds = apply_retention(self._folder, self._retention_seconds, now, history=True)
            update_manifest(self._folder, self._register)
            self._oldest_day = oldest_day(now, retention_seconds)
        return self._oldest_day


def _save_usage(stored: NamespaceHistory, parts: Sequence[_Fetched], oldest_kept: int) -> None:
    """Merges each fetched day into its file. Days past the retention, or still to come, stay in memory."""
    if any(day.keys for number, day in parts[0].days.items() if number < oldest_kept):
        log.warning("Part of the window is older than --retention, so that part is not stored.")
    for part in parts:
        for number, fresh in part.days.items():
            change = functools.partial(merge_day, fresh=fresh, forgotten_through=part.forgotten_through)
            if number < oldest_kept or not (fresh.keys or fresh.seconds.any()):
                stored.days[number] = change(stored.days[number])
            else:
                stored.update(number, change)


def _save_changed_records(stored: NamespaceHistory, records: StoredRecords, oldest_kept: int) -> None:
    """Writes news of a pod whose usage was all stored before, such as its exit code, to its last day."""
    known = stored.records()
    merged = merge_records([known, records])
    changed = {key: new for key, new in merged.items() if key not in known or new.text != known[key].text}
    for number, day in reversed(stored.days.items()):
        pods = day.pods if changed and number >= oldest_kept else set()
        if own := {key: changed.pop(key) for key in list(changed) if key[0] in pods}:
            stored.update(number, functools.partial(Day.with_records, records=own))


def _trim_last_bucket(stored: NamespaceHistory, last: _Fetched) -> None:
    """Uses the fetched last bucket, in memory only, where the stored one reaches past the window's end."""
    bucket = last.window.last_bucket
    day, fresh = stored.days[day_of(bucket)], last.days[day_of(bucket)]
    too_long = (day.buckets == bucket) & (day.seconds > fresh.seconds)
    if too_long.any() and last.history.complete and last.forgotten_through < bucket:
        stored.days[day.number] = merge_day(day.without(too_long), fresh, last.forgotten_through)


def _with_waiting_reasons(records: Sequence[PodRecord], latest: History) -> tuple[PodRecord, ...]:
    """Takes waiting reasons from the latest answer alone: a deleted pod does not stay in CrashLoopBackOff."""
    reasons = {(record.pod, record.container): record.waiting_reason for record in latest.records}
    return tuple(
        record.model_copy(update={"waiting_reason": reasons.get((record.pod, record.container))})
        for record in records
    )


def _namespace_in(folder: Path, window: Window) -> str | None:
    """Returns the name of the folder's namespace, if it has usage in the window."""
    for number in reversed(days_in(folder)):
        try:
            found = read_day(folder, number) if number in days_of(window) else None
        except DamagedFile:
            if folder.name.startswith("_"):
                continue
            return folder.name  # so that the run comes to it, and names the damage
        if found and found[1].has_usage(window):
            return found[0]
    return None


def last_final_bucket(tracks: Iterable[Track], now: float) -> int:
    """Finds the last bucket that late samples can no longer change, by the newest samples in the tracks.

    Remote writes and replicas run late, so the clock alone cannot tell, and empty trailing time is never
    final. GPU metrics may come by a slower way than the containers' own, so a pod that still runs while its
    GPUs have recently gone silent holds the result back too.
    """
    containers: dict[str, int] = {}  # by pod, the newest bucket with a value
    gpus: dict[str, int] = {}
    for track in tracks:
        filled = np.flatnonzero(~np.isnan(list(track.usage.series.values())).all(axis=0))
        if len(filled) and not track.is_of_waiting:
            newest = gpus if track.device else containers
            newest[track.pod] = max(newest.get(track.pod, 0), track.usage.first_bucket + int(filled[-1]))
    # Where GPU metrics are the ones ahead, the containers' decide.
    reached = min(max(containers.values() or gpus.values(), default=0), bucket_of(now))
    running = (pod for pod, bucket in containers.items() if bucket >= reached and pod in gpus)
    late = [gpus[pod] for pod in running if gpus[pod] >= reached - GPU_LAG_BUCKETS]
    return min([reached, *late]) - PROVISIONAL_BUCKETS
