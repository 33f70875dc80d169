"""The stored report that may stand in for a run's own, until one succeeds."""

import logging
from collections.abc import Sequence

from models.errors import RightsizerError
from models.report import Report
from models.reporting.merging import restrict
from recommender.settings import Settings
from recommender.store.documents import DocumentStore

_LOG = logging.getLogger(__name__)
_MOST_TRIED = 200


def stored_report(settings: Settings, namespaces: Sequence[str]) -> Report | None:
    """The newest with the same source and policy that covers `namespaces` (empty: all), cut down to them."""
    if not settings.store:
        return None
    source = "demo" if settings.demo else "files" if settings.files else "cluster"
    store = DocumentStore(settings.store)
    try:
        for saved in reversed(store.saved(Report, source)[-_MOST_TRIED:]):
            totals = store.load_totals(saved)
            fits = totals and totals.policy == settings.policy and _covers(totals, namespaces)
            if fits and (report := store.load(saved, Report)):
                return restrict(report, namespaces) if namespaces else report
    except RightsizerError as error:
        _LOG.warning("Starting without a stored report. %s", error)
    return None


def _covers(report: Report, namespaces: Sequence[str]) -> bool:
    if not namespaces:
        return report.all_namespaces
    return {each.namespace for each in report.namespaces}.issuperset(namespaces)
