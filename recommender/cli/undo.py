"""`recommend undo`: puts back what `apply` or `reclaim` changed, from the records on the objects."""

import argparse
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from models.errors import RightsizerError, UsageError
from recommender.applying import flags
from recommender.settings import Settings

if TYPE_CHECKING:
    from recommender.applying.runs import RunSummary
    from recommender.applying.session import Session

GROUPS = ("scope", "kubernetes")
OUTPUTS = ()
USAGE = "%(prog)s (-n NS NAME ... | --plan [P] | --regressed R) [--yes] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="[KIND/]NAME")
    parser.add_argument(
        "--plan",
        nargs="?",
        const="",
        metavar="P",
        help="undo `apply --plan`: moves, nodes, quotas and the ClusterPolicy; with a file, only that plan's",
    )
    parser.add_argument(
        "--regressed",
        type=Path,
        metavar="R",
        help="undo what `apply` changed and this report calls regressed, in workloads that opted in to apply",
    )
    parser.add_argument(
        "--on-conflict",
        choices=("stop", "keep", "overwrite"),
        default="stop",
        help="where someone has since changed the same value (default: stop)",
    )
    flags.add_shared(parser, {"no-room": "stop pods although no node or quota has room for the old sizes"})


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from collectors.documents import read_document
    from models.plan import Plan
    from models.report import Report
    from models.usage.buckets import DAY_SECONDS
    from recommender.applying.runs import RunSummary
    from recommender.applying.trust import require_trusted

    if bool(arguments.names) + (arguments.plan is not None) + bool(arguments.regressed) != 1:
        raise UsageError(
            "undo needs either the names of workloads or --plan, or else --regressed.",
            "Try: recommend undo -n NS NAME",
        )
    if arguments.names and (settings.all_namespaces or len(settings.namespaces) > 1):
        raise UsageError("undo works in one namespace at a time.", "Give one with -n.")
    plan = read_document(Path(arguments.plan), Plan) if arguments.plan else None
    report = read_document(arguments.regressed, Report) if arguments.regressed else None
    if report:
        require_trusted(report, datetime.now(UTC), DAY_SECONDS)
    session, summary = flags.open_session(arguments, settings), RunSummary()
    try:
        if arguments.names:
            _undo_named(session, summary, arguments, settings)
        elif report:
            from recommender.applying.regressions import undo_regressed

            undo_regressed(session, summary, report, settings.namespaces)
        else:
            from recommender.applying.mig.undo_plan import undo_plan

            undo_plan(session, summary, plan, arguments.operator_namespace, arguments.on_conflict)
    except KeyboardInterrupt:
        raise RightsizerError("Interrupted.", "Run the same command again to finish.") from None
    summary.close(session.client.dry_run)
    return 0


def _undo_named(
    session: "Session", summary: "RunSummary", arguments: argparse.Namespace, settings: Settings
) -> None:
    from recommender.applying.cluster import Cluster
    from recommender.applying.objects import Owner
    from recommender.applying.runs import WOULD
    from recommender.applying.scaled_objects import changed_scalers
    from recommender.applying.session import say
    from recommender.applying.undoing import find_owner, start_or_undo

    namespace = next(iter(settings.namespaces), session.client.namespace)
    if not namespace:
        raise UsageError("No namespace is given, and the credentials name none.", "Add -n NS.")
    cluster = Cluster(session.client)

    def undo_one(owner: Owner) -> None:
        if start_or_undo(session, cluster, owner.reread(session.client), arguments.on_conflict):
            summary.counts[WOULD if session.client.dry_run else "undone"] += 1

    for workload in [find_owner(session, namespace, name) for name in arguments.names]:
        for owner in (workload, *changed_scalers(session, workload)):
            say(owner.title, 0)
            summary.attempt(owner.title, partial(undo_one, owner), required=True)
