"""What the dashboard has to show, read once for all viewers, and the part of it that one viewer may see."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path

from collectors.documents import read_document
from collectors.store.documents import DocumentStore
from collectors.store.packed import Document
from dashboards.progress import Freed, freed_since
from models.backtest.results import Backtest, Trial
from models.checks import Diagnosis
from models.errors import RightsizerError
from models.gpus import Catalog
from models.merging import restrict
from models.plan import Move, Plan
from models.report import Report
from recommender.hosting.launch import Launch

_LOG = logging.getLogger(__name__)

TREND_POINTS = 90
FREED_WITHIN = timedelta(days=30)


@dataclass(frozen=True, eq=False)
class Contents:
    report: Report | None = None
    past: tuple[Report, ...] = ()  # totals only, oldest first, the report's own last
    freed: Freed | None = None
    plan: Plan | None = None  # its cards and totals tell of every namespace
    moves: tuple[Move, ...] | None = None  # the plan's
    trials: tuple[Trial, ...] | None = None  # the back-test's
    diagnosis: Diagnosis | None = None
    problems: tuple[RightsizerError, ...] = ()
    only: frozenset[str] | None = None  # set on a part

    @cached_property
    def namespaces(self) -> frozenset[str]:
        """Every one that a page could name."""
        checks = self.diagnosis.checks if self.diagnosis else ()
        names = {each.namespace for each in checks} | {each.namespace for each in self.moves or ()}
        return frozenset(filter(None, names)) | namespaces_of(self.report)

    def within(self, names: frozenset[str]) -> "Contents":
        """Built field by field, so that a new one stays out until someone has thought about it."""
        diagnosis = self.diagnosis and Diagnosis(
            generated_at=self.diagnosis.generated_at,
            checks=tuple(each for each in self.diagnosis.checks if each.namespace in names),
        )
        return Contents(
            report=self.report and restrict(self.report, names),
            past=_trend(self.past, names),
            freed=self.freed and self.freed.within(names),
            moves=self.moves and tuple(each for each in self.moves if each.namespace in names),
            trials=self.trials and tuple(each for each in self.trials if each.namespace in names),
            diagnosis=diagnosis,
            problems=self.problems,
            only=names,
        )


def namespaces_of(report: Report | None) -> frozenset[str]:
    if report is None:
        return frozenset()
    listed = {each.namespace for each in report.namespaces} | {each.namespace for each in report.findings}
    return frozenset(filter(None, listed)) | {each.namespace for each in report.recommendations}


def _trend(past: tuple[Report, ...], names: frozenset[str]) -> tuple[Report, ...]:
    """A report that covered none of the namespaces says nothing of them, which is not a zero."""
    return tuple(part for part in (restrict(each, names) for each in past) if part.namespaces)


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
        launch, problems = self._launch, dict[str, RightsizerError]()
        store = DocumentStore(launch.store) if launch.store else None

        def attempt(read: Callable[[], Document | None]) -> Document | None:
            try:
                return read()
            except RightsizerError as error:
                _LOG.warning("%s", error)
                problems[error.cause] = error
                return None

        def latest(
            shape: type[Document], path: Path | None = None, source: str | None = None
        ) -> Document | None:
            return attempt(
                lambda: read_document(path, shape) if path else store and store.latest(shape, source)
            )

        # A file that is being rewritten is empty for a while: the last good report stays, with the problem.
        report = latest(Report, launch.report) or (
            self._contents.report if problems and self._contents else None
        )
        source = report.source if report else None
        plan, backtest = latest(Plan, launch.plan, source), latest(Backtest, source=source)
        diagnosis = latest(Diagnosis)
        past: tuple[Report, ...] = ()
        freed = None
        if store and report:
            try:
                past, freed = self._history_of(report, store)
            except RightsizerError as error:
                problems[error.cause] = error
        for cause in store.damaged.values() if store else ():
            problems[cause] = RightsizerError(cause, "It was skipped; the next run sets it aside.")
        return Contents(
            report=report,
            past=past,
            freed=freed,
            plan=plan,
            moves=plan.moves if plan else None,
            trials=backtest.workloads if backtest else None,
            diagnosis=diagnosis,
            problems=tuple(problems.values()),
        )

    def _history_of(self, report: Report, store: DocumentStore) -> tuple[tuple[Report, ...], Freed | None]:
        """The trend up to the report, and what was freed since the oldest report of the last 30 days."""
        if not (window := report.window):
            return (), None

        def earlier(other: Report | None) -> bool:
            return bool(
                other and other.window and other.policy == report.policy and other.window.end < window.end
            )

        by_end = {each.window.end: each for each in store.totals(report.source, TREND_POINTS) if each.window}
        before = (by_end[end] for end in sorted(by_end) if earlier(by_end[end]))
        own = report.model_copy(update={"recommendations": (), "findings": (), "nodes": None})
        past = _trend((*before, own), namespaces_of(report))
        since = (report.generated_at or window.end) - FREED_WITHIN
        recent = [saved for saved in store.saved(Report, report.source) if saved.saved_at >= since]
        loaded = (store.load(saved, Report) for saved in recent[:3]) if len(past) > 1 else ()
        baseline = next(filter(earlier, loaded), None)
        return past, baseline and freed_since(baseline, report, self._catalog)


def _file_stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
