"""Which stored results are the current ones, so that an ad-hoc run does not replace the shared view."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar

from models.backtest.results import Backtest
from models.plan import Plan
from models.report import NamespaceSummary, Period, Report
from models.reporting.coverage import ENDED_AFTER
from models.reporting.diagnosis import Diagnosis
from models.reporting.merging import failed_namespaces, restrict
from recommender.settings import Settings
from recommender.store.documents import DocumentStore, Saved

_SOURCES = ("cluster", "files", "demo")  # in order of preference
_NEWEST, _OLDER = 200, 30  # how many reports are weighed: the newest, and a sample of the others
_MISSED_FOR = timedelta(days=30)
_MOST_RESULTS = 30  # plans, back-tests or diagnoses; each is read whole

Result = TypeVar("Result", Plan, Backtest, Diagnosis)


class _Candidate(NamedTuple):
    saved: Saved
    totals: Report
    window: Period


@dataclass(frozen=True)
class Omissions:
    """What the store holds beyond the report, or other result, that was chosen."""

    missing: frozenset[str] = frozenset()  # namespaces that were running when another report last saw them
    passed_over: frozenset[str] = frozenset()  # the namespaces of later runs
    failed: frozenset[str] = frozenset()  # those that a later run could not read, and none has read since

    def within(self, names: frozenset[str]) -> "Omissions":
        return Omissions(self.missing & names, self.passed_over & names, self.failed & names)


def choose_report(
    store: DocumentStore, namespaces: Sequence[str], fresh_for: timedelta
) -> tuple[Report | None, Omissions]:
    """Returns the best report for a reader of `namespaces` (empty: all), whichever run made it."""
    for source in _SOURCES:
        candidates = list(_candidates(store, source))
        default = [candidate for candidate in candidates if candidate.totals.policy == "default"]
        if candidates:
            report, omissions = _best(store, default or candidates, namespaces, fresh_for)
        else:
            report, omissions = store.latest(Report, source), Omissions()  # it has no window
        if report:
            return report, omissions
    return None, Omissions()


def choose_result(
    store: DocumentStore,
    shape: type[Result],
    source: str | None,
    namespaces: frozenset[str],
    fresh_for: timedelta,
) -> tuple[Result | None, Omissions]:
    """Picks the latest result with the most of `namespaces` (empty: all), within `fresh_for` of the newest.

    A plan by Kruize's rules is taken only where there is no other.
    """
    fresh: list[tuple[Saved, Result, frozenset[str]]] = []
    for_comparison = None
    for saved in reversed(store.saved(shape, source)[-_MOST_RESULTS:]):
        if fresh and saved.saved_at < fresh[0][0].saved_at - fresh_for:
            break
        result = store.load(saved, shape)
        if isinstance(result, Plan) and result.policy != "default":
            for_comparison = for_comparison or result
        elif result:
            # One that names no namespace, as when doctor can list none, is about the whole cluster.
            scope = _scope_of(result) or namespaces
            fresh.append((saved, result, scope & (namespaces or scope)))
            if namespaces and scope >= namespaces:
                break
    if not fresh:
        return for_comparison, Omissions()
    chosen, result, scope = max(fresh, key=lambda candidate: len(candidate[2]))
    later = (names for saved, _, names in fresh if saved.saved_at > chosen.saved_at)
    return result, Omissions(missing=namespaces - scope, passed_over=frozenset[str]().union(*later))


def _scope_of(result: Plan | Backtest | Diagnosis) -> frozenset[str]:
    if isinstance(result, Plan):
        return frozenset(result.namespaces or ())
    parts = result.checks if isinstance(result, Diagnosis) else result.workloads
    return frozenset(part.namespace for part in parts if part.namespace)


def report_like_a_run(store: DocumentStore, settings: Settings, namespaces: Sequence[str]) -> Report | None:
    """Finds the latest report with a run's source and policy, and with all of its namespaces."""
    source = "demo" if settings.demo else "files" if settings.files else "cluster"
    candidates = [
        candidate
        for candidate in _candidates(store, source)
        if candidate.totals.policy == settings.policy
        and (
            names_of(candidate.totals).issuperset(namespaces)
            if namespaces
            else candidate.totals.all_namespaces
        )
    ]
    report, _ = _best(store, candidates, namespaces, timedelta(0)) if candidates else (None, None)
    return restrict(report, namespaces) if report and namespaces else report


def names_of(report: Report) -> frozenset[str]:
    """Returns the namespaces that a report has totals for."""
    return frozenset(summary.namespace for summary in report.namespaces)


def _best(
    store: DocumentStore, candidates: Sequence[_Candidate], namespaces: Sequence[str], fresh_for: timedelta
) -> tuple[Report | None, Omissions]:
    """Picks the report with the most of what is running, within `fresh_for` of the newest data.

    Ties go to the longer window, and then to the later one. A damaged report gives way to the next.
    """
    newest = max(candidate.window.end for candidate in candidates)
    running = _running(candidate for candidate in candidates if candidate.window.end >= newest - _MISSED_FOR)
    running = running.intersection(namespaces or running)
    ranked = sorted(candidates, key=lambda candidate: _rank(candidate, running, newest - fresh_for))
    for chosen in reversed(ranked):
        if report := store.load(chosen.saved, Report):
            later = [other for other in candidates if other.window.end > chosen.window.end]
            passed_over, failed = frozenset[str](), frozenset[str]()
            for other in sorted(later, key=lambda candidate: candidate.window.end):
                passed_over |= names_of(other.totals)
                failed = (failed - names_of(other.totals)) | failed_namespaces(other.totals.findings)
            missing = running - names_of(report) - failed_namespaces(report.findings)
            return report, Omissions(missing, passed_over, failed)
    return None, Omissions()


def _candidates(store: DocumentStore, source: str) -> Iterator[_Candidate]:
    every = store.saved(Report, source)
    older = every[:-_NEWEST]
    for saved in (*older[:: len(older) // _OLDER + 1], *every[-_NEWEST:]):
        if (totals := store.load_totals(saved)) and totals.window:
            yield _Candidate(saved, totals, totals.window)


def _rank(
    candidate: _Candidate, running: frozenset[str], fresh_since: datetime
) -> tuple[bool, int, int, datetime]:
    window = candidate.window
    if window.end < fresh_since:
        return False, 0, 0, window.end
    hours = round((window.end - window.start) / timedelta(hours=1))
    return True, len(running & names_of(candidate.totals)), hours, window.end


def _running(candidates: Iterable[_Candidate]) -> frozenset[str]:
    """Finds the namespaces that were running in their own last report. One that has ended is not missed."""
    last = {
        summary.namespace: _runs_at(summary, candidate.window.end)
        for candidate in sorted(candidates, key=lambda candidate: candidate.window.end)
        for summary in candidate.totals.namespaces
    }
    return frozenset(name for name, running in last.items() if running)


def _runs_at(summary: NamespaceSummary, end: datetime) -> bool:
    if summary.covered:
        return summary.covered.end >= end - ENDED_AFTER
    return bool(summary.totals.spend.gpu_hours_held or summary.totals.spend.money)
