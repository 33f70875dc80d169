"""History that outlives Prometheus: a run fetches what the store lacks, and gets the whole window."""

import functools
import logging
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models.errors import RightsizerError
from models.usage.buckets import BUCKET_SECONDS, Window
from models.usage.history import History, PodRecord
from recommender.store.cutting import cut
from recommender.store.day_files import read_day
from recommender.store.days import Day, absorb, contradicts, day_of, days_of
from recommender.store.folders import Damaged, Folder
from recommender.store.layout import days_in, digest, namespace_folders
from recommender.store.manifest import Manifest, admit, read_manifest, source_of, update_manifest
from recommender.store.records import Accounts, accounts_of, reconcile
from recommender.store.retention import apply_retention, oldest_day
from recommender.store.shelves import Shelf

log = logging.getLogger(__name__)


class _Answer(NamedTuple):
    window: Window
    history: History
    days: Mapping[int, Day]
    forgotten_through: int  # the last bucket that the server seems to have lost some of; 0 if none


def read_history(path: Path, namespace: str, window: Window, pods: Container[str] | None = None) -> History:
    """What is stored of the window, for those pods or all. Writes nothing."""
    read_manifest(path)
    return Shelf(Folder(path), namespace, window).history(pods)


class HistoryStore:
    """`identity` may hold prometheus, cluster_label, tenant and api_server.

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
        self._folder, self._identity, self._same_cluster = Folder(path), identity, same_cluster
        self._retention_seconds = retention_seconds
        self._source = digest(str(source_of(identity)).encode())
        self._oldest_day: int | None = None
        self._admit(read_manifest(path))

    def namespaces(self, window: Window) -> list[str]:
        """Those with stored usage in the window, sorted."""
        found = (_namespace_in(folder, window) for folder in namespace_folders(self._folder.root))
        return sorted(name for name in found if name is not None)

    def history(
        self, namespace: str, window: Window, now: datetime, fetch: Callable[[Window], History] | None
    ) -> History:
        """The window's history, with what was missing fetched and stored. Without `fetch`, only reads."""
        if fetch is None:
            return Shelf(self._folder, namespace, window).history()
        shelf, clock = Shelf(self._folder, namespace, window, self._source), now.timestamp()
        answers = [self._ask(shelf, gap, clock, fetch) for gap in _gaps(shelf, window, self._source)]
        accounts = reconcile(accounts_of(each.history.records, each.window.end, clock) for each in answers)
        # A server that shows nothing at all may be the wrong one, or still starting: ask again next time.
        if any(day.keys for answer in answers for day in answer.days.values()):
            self._keep(shelf, answers, accounts, clock)
        _rewind(shelf, answers[-1])
        # What this run saw at the window's end describes that end better than anything stored later.
        latest = accounts_of(answers[-1].history.records, math.inf, math.inf)
        stored = shelf.history(fresh=reconcile([accounts, latest]))
        fetched = [answer.history for answer in answers]
        findings = [each for history in fetched for each in history.findings]
        return replace(
            stored,
            records=_waiting_as_of(stored.records, fetched[-1]),
            findings=tuple(dict.fromkeys([*findings, *stored.findings])),
            queries=tuple(sorted(set(stored.queries).union(*(history.queries for history in fetched)))),
            complete=stored.complete and all(history.complete for history in fetched),
        )

    def _admit(self, manifest: Manifest) -> Manifest:
        return admit(manifest, self._folder.root, self._identity, self._same_cluster)

    def _ask(self, shelf: Shelf, gap: Window, now: float, fetch: Callable[[Window], History]) -> _Answer:
        history = fetch(gap)
        days = cut(history, gap, now, self._source)
        if any(contradicts(shelf.days[number], day) for number, day in days.items()):
            raise RightsizerError(
                f"{self._folder.root} holds other pods or GPUs, for the same minutes, than Prometheus "
                "shows: this looks like another cluster.",
                "Check where the URL leads, as after a port-forward, or pass another --store.",
            )
        shown = [int(day.buckets[day.filled][0]) for day in days.values() if day.keys]
        first = min(shown, default=gap.last_bucket + 1)
        # Not the last bucket: what is stored of it may all lie after the window's end.
        before = Window(gap.start, (min(first, gap.last_bucket) - 1) * BUCKET_SECONDS)
        lost = any((shelf.days[each].filled & shelf.days[each].inside(before)).any() for each in days)
        return _Answer(gap, replace(history, tracks=()), days, first if lost else 0)

    def _keep(self, shelf: Shelf, answers: Sequence[_Answer], accounts: Accounts, now: float) -> None:
        oldest = self._prepare(now)
        if any(day.keys for number, day in answers[0].days.items() if number < oldest):
            log.warning("Part of the window is older than --retention, so that part is not stored.")
        for answer in answers:
            for number, fresh in answer.days.items():
                change = functools.partial(absorb, fresh=fresh, forgotten_through=answer.forgotten_through)
                if number < oldest or not (fresh.keys or fresh.seconds.any()):
                    shelf.days[number] = change(shelf.days[number])
                else:
                    shelf.change(number, change)
        # News of a pod whose usage was all stored before, such as its exit code, goes to its last day.
        stored = shelf.accounts()
        standing = reconcile([stored, accounts])
        news = {
            key: each for key, each in standing.items() if key not in stored or each.text != stored[key].text
        }
        for number, day in reversed(shelf.days.items()):
            pods = {key[0] for key in day.keys} if news and number >= oldest else set()
            if own := {key: news.pop(key) for key in list(news) if key[0] in pods}:
                shelf.change(number, functools.partial(Day.with_accounts, accounts=own))

    def _prepare(self, now: float) -> int:
        """Before the first write: claims the store and makes room. Returns the oldest day to keep."""
        if self._oldest_day is None:
            retention_seconds = apply_retention(self._folder, self._retention_seconds, now, history=True)
            update_manifest(self._folder, self._admit)
            self._oldest_day = oldest_day(now, retention_seconds)
        return self._oldest_day


def _gaps(shelf: Shelf, window: Window, source: str) -> list[Window]:
    """The ranges to fetch, oldest first; the last one ends the window.

    Each starts one bucket early. That overlap shows whether the server has forgotten, or is another
    cluster's. The window's last bucket is always asked for, since its value depends on the window's end.

    A day that another server left holes in is asked for whole, with the bucket after it: that takes
    fewer queries than each hole would, and the buckets beside a hole may be incomplete.
    """
    days = [(day.source not in ("", source), ~day.settled[day.inside(window)]) for day in shelf.days.values()]
    again = np.concatenate([np.full(len(holes), other and holes.any()) for other, holes in days])
    wanted = np.concatenate([holes for _, holes in days]) | again
    wanted[1:] |= again[:-1]
    wanted[-1] = True
    wanted[:-1] |= wanted[1:]
    edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)) + window.first_bucket - 1
    return [
        Window(max(start * BUCKET_SECONDS, window.start), min(stop * BUCKET_SECONDS, window.end))
        for start, stop in edges.reshape(-1, 2).tolist()
    ]


def _rewind(shelf: Shelf, answer: _Answer) -> None:
    """Where the store knows more of the last bucket than the window takes in, uses the answer's, unstored."""
    bucket = answer.window.last_bucket
    stored, fresh = shelf.days[day_of(bucket)], answer.days[day_of(bucket)]
    later = (stored.buckets == bucket) & (stored.seconds > fresh.seconds)
    if later.any() and answer.history.complete and answer.forgotten_through < bucket:
        shelf.days[stored.number] = absorb(stored.without(later), fresh, answer.forgotten_through)


def _waiting_as_of(records: Sequence[PodRecord], latest: History) -> tuple[PodRecord, ...]:
    """Why a container waits is true of one moment: a deleted pod does not stay in CrashLoopBackOff."""
    reasons = {(each.pod, each.container): each.waiting_reason for each in latest.records}
    pairs = ((each, reasons.get((each.pod, each.container))) for each in records)
    return tuple(
        each if each.waiting_reason == reason else each.model_copy(update={"waiting_reason": reason})
        for each, reason in pairs
    )


def _namespace_in(folder: Path, window: Window) -> str | None:
    for number in reversed(days_in(folder)):
        try:
            found = read_day(folder, number) if number in days_of(window) else None
        except Damaged:
            if folder.name.startswith("_"):
                continue
            return folder.name  # so that the run comes to it, and names the damage
        if found and (found[1].filled & found[1].inside(window)).any():
            return found[0]
    return None
