"""The passes of `reconcile` in a store.

A pass may come every few minutes for years. So one in which nothing happened makes way for the next, and
of the reports that passes make, the last of each day stays.
"""

import contextlib
from pathlib import Path

from models.outcomes import Pass
from models.report import Report
from recommender.store.documents import DocumentStore


def last_pass(store: Path) -> Pass | None:
    return DocumentStore(store).latest(Pass)


def save_pass(store: Path, record: Pass) -> None:
    documents = DocumentStore(store)
    last = next(reversed(documents.saved(Pass)), None)
    earlier = documents.load(last, Pass) if last else None
    saved = documents.save(record, record.started_at)
    if not (last and earlier) or last == saved:
        return
    with contextlib.suppress(OSError):  # a file that stays does no harm, and retention takes it in the end
        if not earlier.events:
            documents.remove(last)
        if (
            record.report not in (None, earlier.report)
            and earlier.started_at.date() == record.started_at.date()
        ):
            for report in documents.saved(Report):
                if report.path.name == earlier.report:
                    documents.remove(report)


def report_of(store: Path, report: Report) -> str | None:
    """Names the file in which a run has just stored this report."""
    saved = reversed(DocumentStore(store).saved(Report, "cluster"))
    made_at = report.generated_at
    return next((each.path.name for each in saved if each.saved_at.replace(microsecond=0) == made_at), None)
