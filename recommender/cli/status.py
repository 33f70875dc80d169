"""`recommend status`: the ledger of what was freed, and what came of each change of size."""

import logging
import sys
from datetime import timedelta
from pathlib import Path

from models.errors import RightsizerError
from models.followup.status import status_of
from recommender.cli.flags import CommandFlags, flag
from recommender.cli.saved_reports import load_report, require_default_policy
from recommender.dashboard_process.launch import STALE_AFTER_SECONDS
from recommender.formats.status import render_status
from recommender.settings import Settings
from recommender.sources.live_changes import with_live_changes
from recommender.store.documents import DocumentStore
from recommender.store.latest import choose_report
from recommender.store.ledger import with_stored_ledger

GROUPS = ("scope", "kubernetes", "store")
OUTPUTS = ("table", "json", "yaml", "csv", "markdown", "html")
USAGE = "%(prog)s (--report R | --store DIR) [-n NS] [options]"

_AGAIN = "Make one with `recommend -n NS -o json`."
_LOG = logging.getLogger(__name__)


class Flags(CommandFlags):
    report: Path | None = flag("saved with -o json (default: the one that the dashboard shows)", metavar="R")
    by: str | None = flag("group the ledger by this label of the namespaces, such as team", metavar="LABEL")


def run(flags: Flags, settings: Settings) -> int:
    report = None
    if settings.store and not flags.report:
        fresh_for = timedelta(seconds=STALE_AFTER_SECONDS)
        report, _ = choose_report(DocumentStore(settings.store), settings.namespaces, fresh_for)
    report = report or load_report(flags.report, settings.store)
    if settings.store:
        report = with_stored_ledger(report, settings.store)
    require_default_policy(report)
    in_ledger = {account.namespace for account in report.ledger}
    if missing := report.not_covering(set(settings.namespaces) - in_ledger):
        raise RightsizerError(f"The report does not cover {', '.join(missing)}.", _AGAIN)
    if any("changes" not in entry.model_fields_set for entry in report.recommendations):
        _LOG.warning("This report does not record changes of size, so it cannot show any. %s", _AGAIN)
    # Only a server that was named: the default context may be another cluster's.
    if report.source == "cluster" and (settings.kubeconfig or settings.context or settings.kube_server):
        report = with_live_changes(report, settings)
    sys.stdout.write(
        render_status(status_of(report, settings.namespaces, flags.by), settings.output, sys.stdout.encoding)
    )
    return 0
