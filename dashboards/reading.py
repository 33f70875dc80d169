"""Reads the store and the saved documents, once for all viewers, and again when they change."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from collectors.documents import read_document
from dashboards.choosing import Omissions, choose_report, comparable
from dashboards.contents import Contents, namespaces_of, trend_of
from dashboards.progress import freed_since
from models.backtest.results import Backtest
from models.devices.catalog import Catalog
from models.errors import RightsizerError
from models.plan import Plan
from models.report import Report
from models.reporting.diagnosis import Diagnosis
from recommender.dashboard_process.launch import Launch
from recommender.store.documents import DocumentStore
from recommender.store.packed import Document

_LOG = logging.getLogger(__name__)

TREND_POINTS = 90
FREED_WITHIN = timedelta(days=30)


class Reader:
    """Reads again when a file or the store has changed. Never writes."""

    def __init__(self, launch: Launch, catalog: Catalog) -> None:
        self._launch, self._catalog = launch, catalog
        self._lock = threading.Lock()
        self._stamp: object = None
        self._contents: Contents | None = None

    def contents(self) -> Contents:
        # While another thread reads a new report, pages go on with the one before.
        if self._lock.acquire(blocking=self._contents is None):
            try:
                if (stamp := self._look()) != self._stamp or self._contents is None:
                    self._contents, self._stamp = self._read(), stamp
            finally:
                self._lock.release()
        assert self._contents
        return self._contents

    def _look(self) -> object:
        launch = self._launch
        stamp: list[object] = [_file_stamp(path) for path in (launch.report, launch.plan) if path]
        try:
            if launch.store:
                store = DocumentStore(launch.store)
                stamp += (store.saved(shape)[-1:] for shape in (Report, Plan, Backtest, Diagnosis))
        except RightsizerError as error:
            stamp.append(str(error))
        return stamp

    def _read(self) -> Contents:
        launch, reading = self._launch, _Reading(self._launch.store)
        report, omissions = reading.report(launch)
        # A file that is being rewritten is empty for a while: the last good report stays, with the problem.
        if report is None and reading.problems and self._contents:
            report = self._contents.report
        source = report.source if report else None
        plan, backtest = reading.latest(Plan, launch.plan, source), reading.latest(Backtest, None, source)
        past = reading.past(report) if report else ()
        baseline = reading.baseline(report, past[:-1]) if report and len(past) > 1 else None
        return Contents(
            report=report,
            omissions=omissions,
            past=past,
            freed=freed_since(baseline, report, self._catalog) if baseline and report else None,
            plan=plan,
            moves=plan.moves if plan else None,
            trials=backtest.workloads if backtest else None,
            diagnosis=reading.latest(Diagnosis),
            problems=reading.problems,
        )


class _Reading:
    """One pass over the files. What cannot be read becomes a problem to show, and the rest is still shown."""

    def __init__(self, store: Path | None) -> None:
        self._store = DocumentStore(store) if store else None
        self._errors: dict[str, RightsizerError] = {}

    @property
    def problems(self) -> tuple[RightsizerError, ...]:
        damaged = self._store.damaged.values() if self._store else ()
        return (*self._errors.values(), *(RightsizerError(cause, "It was skipped.") for cause in damaged))

    def report(self, launch: Launch) -> tuple[Report | None, Omissions]:
        if self._store and not launch.report:
            fresh_for = timedelta(seconds=launch.stale_after_seconds)
            with self._noting():
                return choose_report(self._store, launch.namespaces, fresh_for)
        return self.latest(Report, launch.report), Omissions()

    def latest(
        self, shape: type[Document], path: Path | None = None, source: str | None = None
    ) -> Document | None:
        with self._noting():
            if path:
                return read_document(path, shape)
            if self._store:
                return self._store.latest(shape, source)
        return None

    def past(self, report: Report) -> tuple[Report, ...]:
        """The trend up to the report, with one point for each end of a window."""
        by_end = {}
        with self._noting():
            totals = self._store.totals(report.source, TREND_POINTS) if self._store else []
            for each in comparable(totals, report):
                if each.window and _precedes(each, report):
                    by_end[each.window.end] = each
        own = report.model_copy(update={"recommendations": (), "findings": (), "nodes": None})
        return trend_of((*(by_end[end] for end in sorted(by_end)), own), namespaces_of(report))

    def baseline(self, report: Report, past: tuple[Report, ...]) -> Report | None:
        """The oldest recent report of the trend. Whole reports are large, so only a few are tried."""
        if self._store and report.generated_at:
            with self._noting():
                saved = self._store.saved(Report, report.source)
                recent = [each for each in saved if each.saved_at >= report.generated_at - FREED_WITHIN]
                points = {(each.generated_at, each.window) for each in past}
                alike = (
                    each
                    for each in recent
                    if (totals := self._store.load_totals(each))
                    and (totals.generated_at, totals.window) in points
                )
                loaded = (self._store.load(each, Report) for each in itertools.islice(alike, 3))
                return next((each for each in loaded if each and _precedes(each, report)), None)
        return None

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except RightsizerError as error:
            if self._errors.setdefault(error.cause, error) is error:
                _LOG.warning("%s", error)


def _precedes(other: Report, report: Report) -> bool:
    """Whether it is an earlier report that can be compared with this one."""
    earlier = other.window and report.window and other.window.end < report.window.end
    return bool(earlier) and other.policy == report.policy


def _file_stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
