"""`recommend reclaim`: warns the owners of idle GPUs, and on a later run stops the workloads."""

import argparse
from datetime import UTC, datetime, timedelta
from pathlib import Path

from models.errors import RightsizerError, UsageError
from recommender.applying import flags
from recommender.settings import Settings

GROUPS = ("scope", "prometheus", "kubernetes", "store")
OUTPUTS = ()
USAGE = "%(prog)s --report R [--grace LENGTH] [--yes] [options]"

_OUTAGE_SECONDS = 15.0  # any longer, and the check before a stop would no longer be fresh


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", type=Path, required=True, metavar="R", help="a report saved with -o json")
    parser.add_argument("--yes", action="store_true", help="warn and stop; without it, a dry run")
    parser.add_argument(
        "--grace",
        type=flags.length,
        default=12 * 3600.0,
        metavar="LENGTH",
        help="from a warning to the earliest stop (default: 12h)",
    )
    parser.add_argument(
        "--max-changes",
        type=flags.count,
        default=10,
        metavar="N",
        help="new warnings in one run, and as many stops (default: 10)",
    )
    parser.add_argument(
        "--max-age", type=flags.length, default=86400.0, metavar="LENGTH", help="of the data (default: 24h)"
    )
    parser.add_argument(
        "--allow-gitops",
        dest="allowed",
        action="append_const",
        const="gitops",
        help="stop objects that Argo CD, Flux or Helm would start again",
    )
    parser.add_argument(
        "--require-delivery",
        action="store_true",
        help="stop nothing whose warning `notify` has not delivered; implied where that is set up",
    )
    parser.set_defaults(no_wait=True, wait_timeout=_OUTAGE_SECONDS)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from collectors.documents import read_document
    from models.report import Report
    from recommender.applying.reclaim.candidates import candidates_of
    from recommender.applying.reclaim.decisions import Judge
    from recommender.applying.reclaim.fresh_check import FreshCheck
    from recommender.applying.reclaim.runs import ReclaimRun
    from recommender.applying.trust import require_trusted

    report = read_document(arguments.report, Report)
    require_trusted(report, datetime.now(UTC), arguments.max_age)
    delivered = _delivered(settings, arguments.require_delivery)
    session = flags.open_session(arguments, settings)
    judge = Judge(
        session,
        timedelta(seconds=arguments.grace),
        FreshCheck(session, settings.model_copy(update={"store": None})),
        delivered,
    )
    try:
        ReclaimRun(session, judge, arguments.max_changes).reclaim_all(
            candidates_of(report, settings.namespaces)
        )
    except KeyboardInterrupt:
        raise RightsizerError("Interrupted.", "Run the same command again to finish.") from None
    return 0


def _delivered(settings: Settings, required: bool) -> dict[str, datetime] | None:
    """What `notify` has sent; None where it is not set up."""
    from recommender.store.sent_notices import SentNotices

    required = required or bool(settings.notify_url or settings.notify_routes)
    if settings.store is None:
        if required:
            raise UsageError(
                "Only the store knows which warnings were delivered.", "Add the --store that `notify` uses."
            )
        return None
    sent = SentNotices(settings.store)
    return sent.delivered() if required or sent.in_use else None
