"""`recommend status`: each change of size, what came of it, and the saving that was really made."""

import logging
import sys
from pathlib import Path

from models.errors import RightsizerError
from models.followup.status import status_of
from recommender.cli.flags import CommandFlags, flag
from recommender.cli.saved_reports import load_report, require_default_policy
from recommender.formats.status import render_status
from recommender.settings import Settings
from recommender.sources.live_changes import with_live_changes

GROUPS = ("scope", "kubernetes", "store")
OUTPUTS = ("table", "json", "yaml", "markdown", "html")
USAGE = "%(prog)s (--report R | --store DIR) [-n NS] [options]"

_AGAIN = "Make one with `recommend -n NS -o json`."
_LOG = logging.getLogger(__name__)


class Flags(CommandFlags):
    report: Path | None = flag("saved with -o json (default: the store's latest)", metavar="R")


def run(flags: Flags, settings: Settings) -> int:
    report = load_report(flags.report, settings.store)
    require_default_policy(report)
    if missing := report.not_covering(settings.namespaces):
        raise RightsizerError(f"The report does not cover {', '.join(missing)}.", _AGAIN)
    if any("changes" not in entry.model_fields_set for entry in report.recommendations):
        _LOG.warning("This report does not record changes of size, so it cannot show any. %s", _AGAIN)
    # Only a server that was named: the default context may be another cluster's.
    if report.source == "cluster" and (settings.kubeconfig or settings.context or settings.kube_server):
        report = with_live_changes(report, settings)
    sys.stdout.write(
        render_status(status_of(report, settings.namespaces), settings.output, sys.stdout.encoding)
    )
    return 0
