"""The day files of one namespace, as one run reads and changes them."""

import logging
from collections.abc import Callable, Container

from models.findings import Finding, FindingCode
from models.usage.buckets import Window
from models.usage.history import History, PodRecord
from recommender.store.cutting import join
from recommender.store.day_files import KnownKeys, encode, read_day
from recommender.store.days import LOSSY, PARTIAL, Day, days_of
from recommender.store.folders import Damaged, Folder
from recommender.store.layout import day_path, days_in, namespace_folder
from recommender.store.records import Accounts, reconcile

log = logging.getLogger(__name__)


class Shelf:
    """Holds the window's days in memory. With a `source` it is a writer's, and sets damaged files aside."""

    def __init__(self, folder: Folder, namespace: str, window: Window, source: str | None = None) -> None:
        self._folder, self._namespace, self._window, self._source = folder, namespace, window, source
        self._path = namespace_folder(folder.root, namespace)
        self._damage: dict[int, Finding] = {}
        self._keys: KnownKeys = {}
        self.days = {number: Day(number) for number in days_of(window)}
        for number in days_in(self._path):
            if number in self.days:
                self.days[number] = self._open(number)

    def change(self, number: int, change: Callable[[Day], Day]) -> None:
        """Applies the change to the file as it is by now, which another run may have added to."""
        with self._folder.locked(self._path):
            stored = self._read_locked(number)
            self.days[number] = change(stored)
            if self.days[number] is not stored:
                self._folder.write(day_path(self._path, number), encode(self._namespace, self.days[number]))

    def history(self, pods: Container[str] | None = None, fresh: Accounts | None = None) -> History:
        """`fresh` accounts are this run's: they count even for a pod that has no usage in the window."""
        days, window = list(self.days.values()), self._window
        tracks = join(days, window, pods)
        running = {track.pod for track in tracks}
        stored = {key: account for key, account in self.accounts().items() if key[0] in running}
        accounts = reconcile([stored, fresh or {}])
        remarks: dict[str, None] = {}
        partial = any(not self.days[number].keys for number in self._damage)
        for day in days:
            inside = day.inside(window)
            partial |= bool((inside & ((day.states == PARTIAL) | (day.states == LOSSY))).any())
            remarks |= {finding: None for finding, slots in day.remarks if inside[list(slots)].any()}
        return History(
            tracks=tracks,
            records=tuple(PodRecord.model_validate_json(accounts[key].text) for key in sorted(accounts)),
            findings=(*map(Finding.model_validate_json, remarks), *self._damage.values()),
            queries=tuple(sorted({query for day in days for query in day.queries})),
            complete=not partial,
        )

    def accounts(self) -> Accounts:
        return reconcile(day.accounts for day in self.days.values())

    def _open(self, number: int) -> Day:
        try:
            return self._read(number)
        except Damaged as damage:
            if self._source is None:
                self._note(number, damage, "It was skipped. A run that reaches Prometheus replaces it.")
                return Day(number)
        with self._folder.locked(self._path):
            return self._read_locked(number)

    def _read_locked(self, number: int) -> Day:
        try:
            return self._read(number)
        except Damaged as damage:
            place = self._folder.set_aside(day_path(self._path, number))
            outcome = f"It was moved to {place}, and that day is fetched again if Prometheus still has it."
            self._note(number, damage, outcome)
            return Day(number)

    def _read(self, number: int) -> Day:
        found = read_day(self._path, number, self._keys)
        if found is None:
            return Day(number)
        day = found[1]
        return day if self._source in (None, day.source) else day.reopened()

    def _note(self, number: int, damage: Damaged, outcome: str) -> None:
        message = f"{day_path(self._path, number)} is damaged: {damage}. {outcome}"
        log.warning("%s", message)
        self._damage[number] = Finding(code=FindingCode.STORE_DAMAGED, message=message)
