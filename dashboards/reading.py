"""Reads the store and the saved documents, once for all viewers, and again when they change."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from datetime import timedelta

from collectors.documents import read_document
from dashboards.contents import Contents, namespaces_of, trend_of
from dashboards.trend import earlier_totals
from models.backtest.results import Backtest
from models.errors import RightsizerError
from models.followup.status import status_of
from models.plan import Plan
from models.report import Report
from models.reporting.diagnosis import Diagnosis
from models.reporting.merging import failed_namespaces
from recommender.dashboard_process.launch import Launch
from recommender.serving.file_versions import file_version
from recommender.store.documents import DocumentStore
from recommender.store.latest import Omissions, Result, choose_report, choose_result

_LOG = logging.getLogger(__name__)


class ContentsReader:
    """Reads again when a file or the store has changed. Never writes."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._lock = threading.Lock()
        self._stamp: object = None
        self._contents: Contents | None = None

    def contents(self) -> Contents:
        # While another thread reads a new report, pages go on with the one before.
        if self._lock.acquire(blocking=self._contents is None):
            try:
                if (stamp := self._fingerprint()) != self._stamp or self._contents is None:
                    self._contents, self._stamp = self._read(), stamp
            finally:
                self._lock.release()
        assert self._contents
        return self._contents

    def _fingerprint(self) -> object:
        launch = self._launch
        stamp: list[object] = [file_version(path) for path in (launch.report, launch.plan) if path]
        try:
            if launch.store:
                store = DocumentStore(launch.store)
                stamp += (store.saved(shape)[-1:] for shape in (Report, Plan, Backtest, Diagnosis))
        except RightsizerError as error:
            stamp.append(str(error))
        return stamp

    def _read(self) -> Contents:
        """What cannot be read becomes a problem to show, and the rest is still shown."""
        launch, errors = self._launch, dict[str, RightsizerError]()
        store = DocumentStore(launch.store) if launch.store else None
        fresh_for = timedelta(seconds=launch.stale_after_seconds)
        report, omissions = None, Omissions()
        with _collecting(errors):
            if launch.report:
                report = read_document(launch.report, Report)
            elif store:
                report, omissions = choose_report(store, launch.namespaces, fresh_for)
        # A file that is being rewritten is empty for a while: the last good report stays, with the problem.
        if report is None and (errors or (store and store.damaged)) and self._contents:
            report = self._contents.report
        past: tuple[Report, ...] = ()
        if report and store:
            with _collecting(errors):
                own = report.model_copy(update={"recommendations": (), "findings": (), "nodes": None})
                # A namespace that could not be read leaves the whole trend, or it would show as a fall.
                read = namespaces_of(report) - failed_namespaces(report.findings)
                past = trend_of((*earlier_totals(store, report), own), read)
        source = report.source if report else None
        wanted = frozenset(launch.namespaces) or namespaces_of(report)

        def chosen(shape: type[Result], source: str | None) -> tuple[Result | None, Omissions]:
            with _collecting(errors):
                if shape is Plan and launch.plan:
                    return read_document(launch.plan, shape), Omissions()
                if store:
                    return choose_result(store, shape, source, wanted, fresh_for)
            return None, Omissions()

        (plan, plan_omissions), (backtest, _) = chosen(Plan, source), chosen(Backtest, source)
        diagnosis, check_omissions = chosen(Diagnosis, None)
        damaged = store.damaged.values() if store else ()
        return Contents(
            report=report,
            omissions=omissions,
            past=past,
            status=status_of(report) if report else None,
            patch_nodes=report.nodes if report else None,
            plan=plan,
            plan_omissions=plan_omissions,
            moves=plan.moves if plan else None,
            trials=backtest.workloads if backtest else None,
            diagnosis=diagnosis,
            check_omissions=check_omissions,
            problems=(*errors.values(), *(RightsizerError(cause, "It was skipped.") for cause in damaged)),
        )


@contextlib.contextmanager
def _collecting(errors: dict[str, RightsizerError]) -> Iterator[None]:
    """Keeps and logs an error, once for each cause, and goes on after the block."""
    try:
        yield
    except RightsizerError as error:
        if errors.setdefault(error.cause, error) is error:
            _LOG.warning("%s", error)
