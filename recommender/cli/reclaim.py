"""`recommend reclaim`: warns the owners of idle GPUs, and on a later run stops the workloads."""

import logging
from datetime import timedelta
from pathlib import Path

from collectors.documents import read_document
from models.actions.steps import Start
from models.automation import Automation
from models.errors import UsageError
from models.report import Report
from recommender.applying.trust import require_trusted
from recommender.cli import acting
from recommender.cli.acting import ActingFlags, engine_run, override
from recommender.cli.flags import Count, Seconds, flag
from recommender.reconciling.stops import stop_tasks
from recommender.settings import Settings

GROUPS = ("scope", "prometheus", "kubernetes", "store")
OUTPUTS = acting.OUTPUTS
USAGE = "%(prog)s --report R [--grace DURATION] [--yes] [options]"

_LOG = logging.getLogger(__name__)
_OUTAGE_SECONDS = 15.0  # any longer, and the check before a stop would no longer be fresh


class Flags(ActingFlags):
    report: Path = flag("a report saved with -o json", ..., metavar="R")
    grace: Seconds = flag("from a warning to the earliest stop (default: 12h)", 43200.0)
    max_changes: Count = flag("new warnings in one run, and as many stops (default: 10)", 10)
    max_age: Seconds = flag("the oldest data to accept (default: 24h)", 86400.0)
    warn_by_event: bool = flag("stop although no message from `notify` has reached the owner", False)
    require_delivery: bool = flag("fail at once if there is no --store to show what was delivered", False)
    allow_gitops: bool = override("stop objects that Argo CD, Flux or Helm would start again")
    allow_retry: bool = override("try a stop that failed again, before its back-off has ended")


def run(flags: Flags, settings: Settings) -> int:
    report = read_document(flags.report, Report)
    require_trusted(report, acting.CLOCK.now(), flags.max_age)
    _check_delivery(settings, flags)
    policy = Automation(grace=timedelta(seconds=flags.grace), warn_by_event=flags.warn_by_event)
    namespaces = settings.namespaces or [entry.namespace for entry in report.recommendations]
    limits: dict[Start, int | None] = {"change": flags.max_changes, "warning": flags.max_changes}
    with engine_run(flags, settings, limits, outage_seconds=_OUTAGE_SECONDS) as run:
        run.find_changes_under_way(namespaces)
        tasks = stop_tasks(
            report, settings.model_copy(update={"automation": policy}), run.client, acting.CLOCK
        )
        run.engine.settle([*run.left_open("stop-idle", namespaces, tasks), *tasks])
    return 0


def _check_delivery(settings: Settings, flags: Flags) -> None:
    """Says at once if no delivery of a warning could ever be seen."""
    if flags.warn_by_event and flags.require_delivery:
        raise UsageError("--warn-by-event and --require-delivery contradict each other.", "Leave one out.")
    if settings.store is None and not flags.warn_by_event:
        cause, fix = (
            "Only the store knows which warnings were delivered.",
            "Add the --store that `notify` uses.",
        )
        if flags.require_delivery or settings.notify_url or settings.notify_routes:
            raise UsageError(cause, fix)
        _LOG.warning(
            "Nothing will be stopped. %s %s To stop without a message, add --warn-by-event.", cause, fix
        )
