"""The day files of one namespace, as one run reads and changes them."""

import logging
from collections.abc import Callable, Container

import numpy as np

from collectors.text_files import DamagedFile
from models.findings import Finding, FindingCode
from models.usage.buckets import BUCKET_SECONDS, Window
from models.usage.history import History, PodRecord
from recommender.store.day_files import KnownKeys, encode, read_day
from recommender.store.day_split import join_days
from recommender.store.days import PARTIAL, PARTIAL_FOR_GOOD, Day, days_of
from recommender.store.folders import Folder
from recommender.store.layout import day_path, namespace_folder
from recommender.store.records import StoredRecords, merge_records

log = logging.getLogger(__name__)


class NamespaceHistory:
    """Holds the window's days in memory. A run that fetches gives its `source`, the digest of its server."""

    def __init__(self, folder: Folder, namespace: str, window: Window, source: str | None = None) -> None:
        self._folder, self._namespace, self._window, self._source = folder, namespace, window, source
        self._path = namespace_folder(folder.root, namespace)
        self._damage: dict[int, Finding] = {}
        self._keys: KnownKeys = {}
        self.days = {number: self._read(number) for number in days_of(window)}

    def ranges_to_fetch(self) -> list[Window]:
        """The parts of the window that are not settled, oldest first; the last one ends the window."""
        window, unsettled, whole_days = self._window, [], []
        for day in self.days.values():
            holes = ~day.settled[day.inside(window)]
            unsettled.append(holes)
            whole_days.append(np.full(len(holes), day.source not in ("", self._source) and holes.any()))
        # A day that another server left holes in is asked for whole, with the bucket after it: that takes
        # fewer queries than each hole would, and the buckets beside a hole may be incomplete.
        again = np.concatenate(whole_days)
        wanted = np.concatenate(unsettled) | again
        wanted[1:] |= again[:-1]
        wanted[-1] = True  # its value depends on the window's end
        # One bucket of overlap shows whether the server has forgotten, or is another cluster's.
        wanted[:-1] |= wanted[1:]
        edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)) + window.first_bucket - 1
        return [
            Window(max(start * BUCKET_SECONDS, window.start), min(stop * BUCKET_SECONDS, window.end))
            for start, stop in edges.reshape(-1, 2).tolist()
        ]

    def update(self, number: int, change: Callable[[Day], Day]) -> None:
        """Applies the change to the file as it is by now, which another run may have added to."""
        with self._folder.locked(self._path):
            stored = self._read(number, locked=True)
            self.days[number] = change(stored)
            if self.days[number] is not stored:
                self._folder.write(day_path(self._path, number), encode(self._namespace, self.days[number]))

    def history(self, pods: Container[str] | None = None, fresh: StoredRecords | None = None) -> History:
        """Joins the days. `fresh` records are this run's, and count even for a pod with no usage."""
        days, window = list(self.days.values()), self._window
        tracks = join_days(days, window, pods)
        running = {track.pod for track in tracks}
        stored = {key: record for key, record in self.records().items() if key[0] in running}
        records = merge_records([stored, fresh or {}])
        findings: dict[str, None] = {}
        partial = any(not self.days[number].keys for number in self._damage)
        for day in days:
            inside = day.inside(window)
            partial |= bool(day.in_state(PARTIAL, PARTIAL_FOR_GOOD)[inside].any())
            findings |= {finding: None for finding, buckets in day.findings.items() if buckets[inside].any()}
        return History(
            tracks=tracks,
            records=tuple(PodRecord.model_validate_json(records[key].text) for key in sorted(records)),
            findings=(*map(Finding.model_validate_json, findings), *self._damage.values()),
            queries=tuple(sorted({query for day in days for query in day.queries})),
            complete=not partial,
        )

    def records(self) -> StoredRecords:
        return merge_records(day.records for day in self.days.values())

    def _read(self, number: int, *, locked: bool = False) -> Day:
        """The stored day; an empty one if its file is missing or damaged. A writer quarantines the latter."""
        path = day_path(self._path, number)
        try:
            _, day = read_day(self._path, number, self._keys) or (None, Day(number))
        except DamagedFile as damage:
            if self._source and not locked:  # another run may be replacing it
                with self._folder.locked(self._path):
                    return self._read(number, locked=True)
            outcome = "It was skipped. A run that reaches Prometheus replaces it."
            if locked:
                place = self._folder.quarantine(path)
                outcome = (
                    f"It was moved to {place}, and that day is fetched again if Prometheus still has it."
                )
            message = f"{path} is damaged: {damage}. {outcome}"
            log.warning("%s", message)
            self._damage[number] = Finding(code=FindingCode.STORE_DAMAGED, message=message)
            return Day(number)
        return day if self._source in (None, day.source) else day.reopened()
