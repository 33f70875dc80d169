"""Reads the store and the saved documents, once for all viewers, and again when they change."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta

from collectors.documents import read_document
from collectors.text_files import file_version
from dashboards.access import AccessReviewer, identify
from dashboards.contents import Contents, namespaces_of, trend_of
from dashboards.passes import recent_passes
from models.backtest.results import Backtest
from models.devices.catalog import load_catalog
from models.errors import RightsizerError
from models.followup.status import status_of
from models.kube.kinds import load_kinds
from models.outcomes import Pass
from models.plan import Plan
from models.report import Report
from models.reporting.coverage import ENDED_AFTER, covered
from models.reporting.diagnosis import Diagnosis
from models.reporting.merging import failed_namespaces
from recommender.configuration import load_settings
from recommender.dashboard_process.launch import Launch
from recommender.settings import Settings
from recommender.sources.connections import require_kube
from recommender.store.documents import DocumentStore
from recommender.store.latest import Omissions, Result, choose_report, choose_result, names_of
from recommender.store.layout import LEDGER_FOLDER
from recommender.store.ledger import with_stored_ledger

_LOG = logging.getLogger(__name__)
_TREND_POINTS = 90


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
                stamp += (store.saved(shape)[-1:] for shape in (Report, Plan, Backtest, Diagnosis, Pass))
                stamp.append(file_version(launch.store / LEDGER_FOLDER))
        except RightsizerError as error:
            stamp.append(str(error))
        return stamp

    def _read(self) -> Contents:
        """Reads every document. One that cannot be read is shown as a problem, beside the rest."""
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
        if report and store and launch.store:
            with _collecting(errors):
                report = with_stored_ledger(report, launch.store)
                own = report.model_copy(
                    update={"recommendations": (), "findings": (), "nodes": None, "waiting": (), "ledger": ()}
                )
                # A namespace that could not be read leaves the whole trend, or it would show as a fall.
                read = namespaces_of(report) - failed_namespaces(report.findings)
                past = trend_of((*_earlier_totals(store, report), own), read)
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
        passes: tuple[Pass, ...] = ()
        with _collecting(errors):
            passes = recent_passes(store) if store else ()
        damaged = store.damaged.values() if store else ()
        return Contents(
            report=report,
            omissions=omissions,
            past=past,
            status=status_of(report) if report else None,
            passes=passes,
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


def _earlier_totals(store: DocumentStore, report: Report) -> list[Report]:
    """Finds the earlier reports that the trend compares with this one: oldest first, one for each end.

    Each has the same policy, and covers every namespace that holds GPUs now, unless that began later.
    """
    past = store.totals(report.source, _TREND_POINTS)
    holders = {summary.namespace for summary in report.namespaces if summary.totals.spend.gpu_hours_held}
    began = _beginnings((*past, report))
    by_end = {
        other.window.end: other
        for other in past
        if other.window and report.window and other.window.end < report.window.end
        if other.policy == report.policy
        if all(name in began and began[name] >= other.window.end for name in holders - names_of(other))
    }
    return [by_end[end] for end in sorted(by_end)]


def _beginnings(reports: Iterable[Report]) -> dict[str, datetime]:
    """Finds when each namespace first ran, if some report's metrics reach back to before that."""
    first: dict[str, tuple[datetime, bool]] = {}
    for report in reports:
        span = covered(report)
        for summary in report.namespaces:
            if span and summary.covered:
                seen = summary.covered.start, summary.covered.start <= span.start + ENDED_AFTER
                first[summary.namespace] = min(seen, first.get(summary.namespace, seen))
    return {name: start for name, (start, cut_off) in first.items() if not cut_off}


class DashboardApp:
    """One running dashboard. `contents_for` is the only way by which a viewer gets any of what it reads."""

    def __init__(self, launch: Launch, settings: Settings) -> None:
        self.launch = launch
        self.catalog, self.kinds = load_catalog(settings.gpus), load_kinds(settings.kinds)
        self.reader = ContentsReader(launch)
        self._reviewer = AccessReviewer(require_kube(settings)) if launch.login else None

    def contents_for(self, header: Callable[[str], Iterable[str]]) -> Contents:
        """Returns what the viewer with these headers may see. Raises if that cannot be told."""
        viewer = identify(self.launch.login, header) if self.launch.login else None
        contents = self.reader.contents()
        names = frozenset(self.launch.namespaces) or None
        if viewer:
            assert self._reviewer
            visible = self._reviewer.visible(viewer, sorted(names or contents.namespaces))
            names = names if visible is None else visible
        return contents if names is None else contents.within(names)


@functools.cache
def open_app(launch_json: str) -> DashboardApp:
    """Opens the app once. Streamlit runs its script anew for every page, and all those runs share it."""
    launch = Launch.model_validate_json(launch_json)
    return DashboardApp(launch, load_settings(launch.flags, os.environ, launch.config))
