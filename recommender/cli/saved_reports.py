"""Opens the saved report that a command works from."""

from pathlib import Path
from typing import Literal

from collectors.documents import read_document
from models.errors import RightsizerError, UsageError
from models.report import Report
from recommender.store.documents import DocumentStore


class NoReportYet(RightsizerError):
    """The store holds no report, as before the first scheduled run."""


def load_report(
    path: Path | None, store: Path | None = None, source: Literal["cluster"] | None = None
) -> Report:
    """Reads the report at `path`, or else the store's latest, which must be of `source` if one is named."""
    if path:
        return read_document(path, Report)
    if not store:
        raise UsageError("This command needs a report.", "Give --report R, or --store DIR.")
    if (report := DocumentStore(store).latest(Report, source)) is None:
        raise NoReportYet(f"{store} holds no report yet.", "Run `recommend` with this --store.")
    return report


def require_default_policy(report: Report) -> None:
    if report.policy != "default":
        raise RightsizerError(
            "That report was made with --policy kruize, which is for comparison only.", "Make one without."
        )
