"""`recommend apply`: a diff and a server-side dry run; with --yes, the change."""

import contextlib
import logging
from collections.abc import Sequence
from datetime import timedelta
from itertools import chain
from pathlib import Path

from collectors.documents import read_document
from models.actions.plans.progress import progress_lines
from models.actions.plans.stages import Stages, applying_plan, require_same_cluster, tidy_tasks
from models.actions.resize import Resize
from models.actions.scale_to_zero import in_waves
from models.devices.catalog import load_catalog
from models.errors import RightsizerError, UsageError
from models.kube.kinds import load_kinds
from models.plan import DRAIN_HOURS, Plan
from models.report import Report
from models.resize import advice
from models.resize.advice import WorkloadResize, choose
from models.resize.sharing import SHARE
from recommender.applying.trust import Stale, require_trusted, require_whole
from recommender.cli import acting
from recommender.cli.acting import ActingFlags, Run, engine_run, override
from recommender.cli.flags import Count, Seconds, accepted_changes, flag, positional
from recommender.formats.render import solver_silenced
from recommender.settings import Settings

GROUPS = ("scope", "model", "accept", "kubernetes")
OUTPUTS = acting.OUTPUTS
USAGE = "%(prog)s (--report R | --plan P [--report R]) [NAME ...] [--yes] [options]"

_LOG = logging.getLogger(__name__)
_MAX_CHANGES = 10


class Flags(ActingFlags):
    names: tuple[str, ...] = positional(
        '[NAMESPACE/][KIND/]NAME (default: those annotated gpu-rightsizer/apply: "true")', metavar="NAME"
    )
    report: Path | None = flag("a report saved with -o json", metavar="R")
    plan: Path | None = flag("a plan saved with -o json: repartition nodes", metavar="P")
    in_place: bool = flag("resize running pods' CPU and memory instead", False)
    max_changes: Count | None = flag(f"workloads in one run (default: {_MAX_CHANGES}; with --plan, all)")
    max_nodes: Count | None = flag("nodes in one run (default: all)")
    drain_deadline: Seconds | None = flag(
        "how long a node may stay cordoned for its batch work to end (default: 12h; 0: skip it)"
    )
    patch_quotas: bool = flag(
        "add the new slices to the ResourceQuotas, ClusterQueues and Cohorts that limit GPUs", False
    )
    max_age: Seconds = flag("the oldest data to accept (default: 24h)", 86400.0)
    settle: Seconds = flag("how long new pods are watched after they are ready (default: 10s)", 10.0)
    operator_namespace: str | None = flag("with --plan: the GPU operator's, if it is not found", metavar="NS")
    allow_low_confidence: bool = override("apply advice that rests on little history")
    allow_gitops: bool = override("change objects that Argo CD, Flux or Helm would revert")
    allow_no_room: bool = override("roll out although no node has room now, as with a cluster autoscaler")
    allow_retry: bool = override("try a change that failed again, before its back-off has ended")
    allow_trimmed: bool = override(
        "apply a report or plan that has lost its `generated_at` or `target` fields"
    )
    allow_open_quotas: bool = override(
        "repartition although the new slices escape a ResourceQuota or strand a Kueue queue"
    )
    allow_other_address: bool = override("apply a plan that was made through another address of this cluster")


def run(flags: Flags, settings: Settings) -> int:
    accept = accepted_changes(flags, settings)
    _check_usage(flags, accept)
    report = read_document(flags.report, Report) if flags.report else None
    plan = read_document(flags.plan, Plan) if flags.plan else None
    _require_sound(flags, settings, report, plan)
    requests = advice.from_report(report, settings.model, accept) if report and not plan else []
    if plan:
        _check_plan(plan, report, settings, accept)
        requests = advice.from_plan(plan, report)
    chosen = choose(requests, flags.names, settings.namespaces, load_kinds(settings.kinds))
    if report and report.nodes and not plan and SHARE in accept:
        chosen = advice.as_in_plan(chosen, _plan_of_fractions(report, settings))
    resizes = [Resize(request, flags.in_place, show_unasked=not flags.yes) for request in chosen]
    max_changes = flags.max_changes or (None if plan else _MAX_CHANGES)
    namespaces = settings.namespaces or [request.workload.namespace for request in requests]
    with engine_run(
        flags, settings, {"change": max_changes, "node": flags.max_nodes}, report.nodes if report else None
    ) as run:
        run.find_changes_under_way(namespaces)
        if plan:
            named = {request.workload: request for request in chosen}
            _apply_plan(run, flags, plan, resizes, [named.get(each.workload, each) for each in requests])
        else:
            first, *later = waves = in_waves(resizes)
            left_open = run.left_open("resize", () if flags.names else namespaces, list(chain(*waves)))
            run.settle(Stages([[*left_open, *first], *later]))
    return 0


def _plan_of_fractions(report: Report, settings: Settings) -> Plan:
    from models.planning.planner import make_plan  # which loads scipy

    catalog, kinds = load_catalog(settings.gpus), load_kinds(settings.kinds)
    with solver_silenced():
        return make_plan(report, settings.model, catalog, leave=["*"], accept=settings.accept, kinds=kinds)


def _apply_plan(
    run: Run, flags: Flags, plan: Plan, moves: Sequence[Resize], every: Sequence[WorkloadResize]
) -> None:
    """Applies the plan's nodes and the chosen `moves`, and says how far `every` one of its moves has got."""
    require_same_cluster(run.view, plan, moves, run.client.server)
    deadline = DRAIN_HOURS * 3600 if flags.drain_deadline is None else flags.drain_deadline
    try:
        stages = applying_plan(
            run.view,
            plan,
            moves,
            patch_quotas=flags.patch_quotas,
            drain_deadline=timedelta(seconds=deadline),
            operator_namespace=flags.operator_namespace,
        )
    except RightsizerError:
        run.engine.settle(tidy_tasks(run.view))  # no cordon outlives its deadline because a plan is unusable
        raise
    run.settle(stages)
    proposed = (
        None if flags.yes else [step.subject for step in run.engine.results.values() if not step.reason]
    )
    run.last_lines += progress_lines(run.view.at(acting.CLOCK.now()), plan, every, proposed)


def _require_sound(flags: Flags, settings: Settings, *documents: Report | Plan | None) -> None:
    for document in filter(None, documents):
        try:
            require_trusted(document, acting.CLOCK.now(), flags.max_age)
        except Stale:
            if flags.plan and flags.yes:  # a node must not stay cordoned because its plan has aged
                # With no connection, the plan's age is still what to report.
                with contextlib.suppress(RightsizerError), engine_run(flags, settings) as run:
                    run.engine.settle(tidy_tasks(run.view))
            raise
        require_whole(document, dry_run=not flags.yes, allowed=flags.allow_trimmed)


def _check_plan(plan: Plan, report: Report | None, settings: Settings, accept: Sequence[str]) -> None:
    if report and len({plan.generated_at, report.generated_at} - {None}) > 1:
        raise RightsizerError(
            "The plan was not made from this report.", "Give its own, or leave out --report."
        )
    if "model" in settings.model_fields_set & plan.model_fields_set and settings.model != plan.model:
        again = f"recommend plan --model {settings.model}"
        _LOG.warning("The plan was made for the %s model, whose sizes are used. See `%s`.", plan.model, again)
    if missing := ",".join(name for name in accept if name not in plan.accepted):
        raise UsageError(f"The plan was made without --accept {missing}.", "Give that to `recommend plan`.")


def _check_usage(flags: Flags, accept: Sequence[str]) -> None:
    if not (flags.report or flags.plan):
        raise UsageError("apply needs --report or --plan.", "Save one with `recommend -n NS -o json > R`.")
    if flags.in_place and flags.plan:
        raise UsageError("--in-place does not go with --plan: a GPU cannot change in place.", "Leave it out.")
    if flags.in_place and accept:
        raise UsageError(
            "--accept does not go with --in-place: an alternative restarts pods.", "Leave one out."
        )
    for name in ("max_nodes", "operator_namespace", "patch_quotas", "drain_deadline"):
        if flags.given(name) and not flags.plan:
            raise UsageError(f"--{name.replace('_', '-')} is for --plan.", "Add that, or leave this out.")
