"""The stored report that may stand in for a run's own, until one succeeds."""

import logging
from collections.abc import Sequence

from collectors.store.documents import DocumentStore
from models.errors import RightsizerError
from models.merging import restrict
from models.report import Report
from recommender.settings import Settings

_LOG = logging.getLogger(__name__)
_MOST_TRIED = 200


def stored_report(settings: Settings, namespaces: Sequence[str]) -> Report | None:
    """The newest with the same source and policy that covers `namespaces` (empty: all), cut down to them."""
    if not settings.store:
        return None
    source = "demo" if settings.demo else "files" if settings.files else "cluster"
    store = DocumentStore(settings.store)
    try:
        totals = {each: store._load_totals(each) for each in store.saved(Report, source)[-_MOST_TRIED:]}
        known = [each for each in totals.values() if each]
        for saved, brief in reversed(totals.items()):
            fits = brief and brief.policy == settings.policy and _covers(brief, namespaces, known)
            if fits and (report := store.load(saved, Report)):
                return restrict(report, namespaces) if namespaces else report
    except RightsizerError as error:
        _LOG.warning("Starting without a stored report. %s", error)
    return None


def _covers(report: Report, namespaces: Sequence[str], known: Sequence[Report]) -> bool:
    """A report does not say whether it was asked for all, so all is what any report saw run in its window."""
    wanted = namespaces or [
        each.namespace
        for other in known
        for each in other.namespaces
        if each.covered and report.window and each.covered.end > report.window.start
    ]
    return {each.namespace for each in report.namespaces}.issuperset(wanted)
