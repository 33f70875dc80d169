"""`recommend apply`: a diff and a server-side dry run; with --yes, the change."""

import argparse
import contextlib
import logging
from datetime import UTC, datetime
from pathlib import Path

from models.errors import RightsizerError, UsageError
from recommender.applying import flags
from recommender.cli.accepting import accepted_changes
from recommender.settings import Settings

GROUPS = ("scope", "model", "accept", "kubernetes")
OUTPUTS = ()
USAGE = "%(prog)s (--report R | --plan P [--report R]) [NAME ...] [--yes] [options]"

_LOG = logging.getLogger(__name__)
_MAX_CHANGES = 10
_DRAIN_DEADLINE_SECONDS = 12 * 3600.0  # half of --max-age, so that the plan is still good when it is up
_OVERRIDES = {
    "low-confidence": "apply advice that rests on little history",
    "gitops": "change objects that Argo CD, Flux or Helm would revert",
    "no-room": "roll out although no node has room now, as with a cluster autoscaler",
    "unchecked": "stop pods although this account cannot check that new ones have room",
    "trimmed": "apply a report or plan that has lost its `generated_at` or `target` fields",
    "open-quotas": "repartition although the new slices escape a ResourceQuota or strand a Kueue queue",
    "other-address": "apply a plan that was made through another address of this cluster",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help='[NAMESPACE/][KIND/]NAME (default: those annotated gpu-rightsizer/apply: "true")',
    )
    parser.add_argument("--report", type=Path, metavar="R", help="a report saved with -o json")
    parser.add_argument("--plan", type=Path, metavar="P", help="a plan saved with -o json: repartition nodes")
    parser.add_argument("--in-place", action="store_true", help="resize running pods' CPU and memory instead")
    parser.add_argument(
        "--max-changes",
        type=flags.count,
        metavar="N",
        help=f"workloads in one run (default: {_MAX_CHANGES}; with --plan, all)",
    )
    parser.add_argument("--max-nodes", type=flags.count, metavar="N", help="nodes in one run (default: all)")
    parser.add_argument(
        "--drain-deadline",
        type=flags.length,
        metavar="LENGTH",
        help="how long a node may stay cordoned for its batch work to end (default: 12h; 0: skip it)",
    )
    parser.add_argument(
        "--patch-quotas",
        action="store_true",
        help="add the new slices to the ResourceQuotas and ClusterQueues that limit GPUs",
    )
    parser.add_argument(
        "--max-age", type=flags.length, default=86400.0, metavar="LENGTH", help="of the data (default: 24h)"
    )
    parser.add_argument(
        "--settle",
        type=flags.length,
        default=10.0,
        metavar="LENGTH",
        help="how long new pods are watched after they are ready (default: 10s)",
    )
    flags.add_shared(parser, _OVERRIDES)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from collectors.documents import read_document
    from models.kube.kinds import load_kinds
    from models.plan import Plan
    from models.report import Report
    from models.resize import advice
    from recommender.applying.cluster import Cluster
    from recommender.applying.runs import ApplyRun
    from recommender.applying.selection import choose
    from recommender.applying.trust import Stale, require_trusted, require_whole

    _check_usage(arguments)
    accept = accepted_changes(arguments, settings)
    if arguments.in_place and accept:
        raise UsageError(
            "--accept does not go with --in-place: an alternative restarts pods.", "Leave one out."
        )
    report = read_document(arguments.report, Report) if arguments.report else None
    plan = read_document(arguments.plan, Plan) if arguments.plan else None
    for document in (report, plan):
        if document:
            try:
                require_trusted(document, datetime.now(UTC), arguments.max_age)
            except Stale:
                if plan and arguments.yes:  # a node must not stay cordoned because its plan has aged
                    _end_overdue_waits(arguments, settings)
                raise
            require_whole(document, dry_run=not arguments.yes, allowed="trimmed" in (arguments.allowed or ()))
    if plan and report and len({plan.generated_at, report.generated_at} - {None}) > 1:
        raise RightsizerError(
            "The plan was not made from this report.", "Give its own, or leave out --report."
        )
    if plan and "model" in settings.model_fields_set & plan.model_fields_set and settings.model != plan.model:
        again = f"recommend plan --model {settings.model}"
        _LOG.warning("The plan was made for the %s model, whose sizes are used. See `%s`.", plan.model, again)
    if plan and (missing := ",".join(name for name in accept if name not in plan.accepted)):
        raise UsageError(f"The plan was made without --accept {missing}.", "Give that to `recommend plan`.")
    requests = advice.from_report(report, settings.model, accept) if report and not plan else []
    requests = advice.from_plan(plan, report) if plan else requests
    chosen = choose(requests, arguments.names, settings.namespaces, load_kinds(settings.kinds))

    session = flags.open_session(arguments, settings)
    cluster = Cluster(session.client, report.nodes if report else None)
    this_run = ApplyRun(session, cluster, arguments.max_changes or (None if plan else _MAX_CHANGES))
    try:
        if plan:
            from recommender.applying.mig.apply_plan import PlanOptions, apply_plan
            from recommender.applying.mig.progress import say_progress

            deadline = (
                _DRAIN_DEADLINE_SECONDS if arguments.drain_deadline is None else arguments.drain_deadline
            )
            options = PlanOptions(
                arguments.operator_namespace, arguments.max_nodes, deadline, arguments.patch_quotas
            )
            apply_plan(this_run, plan, chosen, options)
            named = {request.workload: request for request in chosen}
            say_progress(this_run, plan, [named.get(request.workload, request) for request in requests])
        else:
            this_run.apply_all(chosen)
    except KeyboardInterrupt:
        raise RightsizerError(
            "Interrupted.", "Run the same command again to finish, or `recommend undo`."
        ) from None
    this_run.summary.close(session.client.dry_run)
    return 0


def _end_overdue_waits(arguments: argparse.Namespace, settings: Settings) -> None:
    from recommender.applying.mig.waiting import give_back_overdue

    with contextlib.suppress(RightsizerError):  # with no connection, the plan's age is still what to report
        give_back_overdue(flags.open_session(arguments, settings))


def _check_usage(arguments: argparse.Namespace) -> None:
    if not (arguments.report or arguments.plan):
        raise UsageError("apply needs --report or --plan.", "Save one with `recommend -n NS -o json > R`.")
    if arguments.plan and arguments.in_place:
        raise UsageError("--in-place does not go with --plan: a GPU cannot change in place.", "Leave it out.")
    if not arguments.plan and (arguments.max_nodes or arguments.operator_namespace):
        raise UsageError("--max-nodes and --operator-namespace are for --plan.", "Add it, or leave them out.")
    if not arguments.plan and (arguments.patch_quotas or arguments.drain_deadline is not None):
        raise UsageError("--patch-quotas and --drain-deadline are for --plan.", "Add it, or leave them out.")
