"""`recommend status`: each change of size, what came of it, and the saving that was really made."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from models.errors import RightsizerError, UsageError
from recommender.settings import Settings

if TYPE_CHECKING:
    from models.report import Report

GROUPS = ("scope", "kubernetes", "store")
OUTPUTS = ("table", "json", "yaml", "markdown", "html")
USAGE = "%(prog)s (--report R | --store DIR) [-n NS] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "saved with -o json (default: the store's latest)"
    parser.add_argument("--report", type=Path, metavar="R", help=about)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from models.followup.status import status_of
    from recommender.formats.status import render_status

    report = _report(arguments.report, settings)
    # Only a server that was named: the default context may be another cluster's.
    if report.source == "cluster" and (settings.kubeconfig or settings.context or settings.kube_server):
        from recommender.sources.live_changes import with_live_changes

        report = with_live_changes(report, settings)
    sys.stdout.write(
        render_status(status_of(report, settings.namespaces), settings.output, sys.stdout.encoding)
    )
    return 0


def _report(path: Path | None, settings: Settings) -> "Report":
    from collectors.documents import read_document
    from models.report import Report
    from recommender.store.documents import DocumentStore

    again = "Make one with `recommend -n NS -o json`."
    if not (path or settings.store):
        raise UsageError("status needs a report.", "Give --report R, or --store DIR.")
    report = (
        read_document(path, Report)
        if path
        else settings.store and DocumentStore(settings.store).latest(Report)
    )
    if not isinstance(report, Report):
        raise RightsizerError(f"{settings.store} holds no report yet.", "Run `recommend` with this --store.")
    if report.policy != "default":
        raise RightsizerError("A report made with --policy kruize does not follow changes.", again)
    if any("changes" not in entry.model_fields_set for entry in report.recommendations):
        raise RightsizerError("The report has no `changes`: an earlier release made it.", again)
    if missing := report.not_covering(settings.namespaces):
        raise RightsizerError(f"The report does not cover {', '.join(missing)}.", again)
    return report
