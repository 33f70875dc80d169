"""`recommend notify`: one message for each namespace and owner."""

import logging
import os
from datetime import UTC, datetime
from pathlib import Path

from models.errors import RightsizerError, UsageError
from recommender.applying.trust import require_fresh
from recommender.cli.flags import CommandFlags, Seconds, flag
from recommender.cli.saved_reports import NoReportYet, load_report, require_default_policy
from recommender.notifying.delivery import deliver
from recommender.notifying.routes import Routes
from recommender.settings import Settings

GROUPS = ("scope", "store", "notify")
OUTPUTS = ()
USAGE = "%(prog)s --report R --store DIR [--yes] [options]"

_log = logging.getLogger(__name__)


class Flags(CommandFlags):
    report: Path | None = flag("saved with -o json (default: the store's latest)", metavar="R")
    max_age: Seconds = flag("the oldest data to accept (default: 24h)", 86400.0)
    yes: bool = flag("send; without it, the messages are only shown", False)


def run(flags: Flags, settings: Settings) -> int:
    routes = Routes(settings, os.environ)
    if flags.yes and not routes:
        raise UsageError(
            "There is nowhere to send to.", "Set GPU_RIGHTSIZER_NOTIFY_URL, or [[notify_routes]] in --config."
        )
    if flags.yes and not settings.store:
        raise UsageError("Without a store, every run would send everything again.", "Add --store DIR.")
    try:
        report = load_report(flags.report, settings.store, "cluster")
    except NoReportYet:
        _log.warning("The store has no report yet, so there is nothing to send.")
        return 0
    require_default_policy(report)
    now = datetime.now(UTC)
    try:
        require_fresh(report, now, flags.max_age)
    except RightsizerError as refusal:
        if flags.yes:
            raise
        _log.warning("With --yes, this would not be sent. %s", refusal)
    due = deliver(report, routes, settings, now, send=flags.yes)
    if not (due and flags.yes):
        print("Nothing was sent. Add --yes to send." if due else "Nobody has anything new to hear.")
    return 0
