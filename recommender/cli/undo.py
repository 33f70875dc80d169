"""`recommend undo`: puts back what `apply` or `reclaim` changed, from the journals on the objects."""

from pathlib import Path

from collectors.documents import read_document
from models.actions.plans.stages import undoing_plan
from models.actions.regressions import restore_tasks
from models.actions.scale_to_zero import changed_scalers
from models.actions.undo import OnConflict, Undo, find_changed
from models.errors import UsageError
from models.plan import Plan
from models.report import Report
from models.usage.buckets import DAY_SECONDS
from recommender.applying.trust import require_trusted
from recommender.cli import acting
from recommender.cli.acting import ActingFlags, Run, engine_run, override
from recommender.cli.flags import flag, positional
from recommender.settings import Settings

GROUPS = ("scope", "kubernetes")
OUTPUTS = acting.OUTPUTS
USAGE = "%(prog)s (-n NS NAME ... | --plan [P] | --regressed R) [--yes] [options]"


class Flags(ActingFlags):
    names: tuple[str, ...] = positional("[KIND/]NAME", metavar="NAME")
    plan: str | None = flag(
        "undo `apply --plan`: moves, nodes, quotas and the ClusterPolicy; with a file, only that plan's",
        nargs="?",
        const="",
        metavar="P",
    )
    regressed: Path | None = flag(
        "undo what `apply` changed and this report calls regressed, in workloads that opted in to apply",
        metavar="R",
    )
    on_conflict: OnConflict = flag("where someone has since changed the same value (default: stop)", "stop")
    operator_namespace: str | None = flag("with --plan: the GPU operator's, if it is not found", metavar="NS")
    allow_no_room: bool = override("stop pods although no node has room for the old sizes")
    allow_open_quotas: bool = override("remove a limit on slices although nodes still offer them")


def run(flags: Flags, settings: Settings) -> int:
    if bool(flags.names) + (flags.plan is not None) + bool(flags.regressed) != 1:
        cause = "undo needs either the names of workloads or --plan, or else --regressed."
        raise UsageError(cause, "Try: recommend undo -n NS NAME")
    if flags.names and (settings.all_namespaces or len(settings.namespaces) > 1):
        raise UsageError("undo works in one namespace at a time.", "Give one with -n.")
    plan = read_document(Path(flags.plan), Plan) if flags.plan else None
    report = read_document(flags.regressed, Report) if flags.regressed else None
    if report:
        require_trusted(report, acting.CLOCK.now(), DAY_SECONDS)
    with engine_run(flags, settings, reported_nodes=report.nodes if report else None) as run:
        if flags.names:
            _undo_named(run, flags, settings)
        elif report:
            tasks = restore_tasks(report, settings.namespaces)
            run.find_changes_under_way(task.entries[0].namespace for task in tasks)
            run.engine.settle(tasks)
        else:
            run.find_changes_under_way(())
            run.settle(undoing_plan(run.view, plan, flags.operator_namespace, flags.on_conflict))
    return 0


def _undo_named(run: Run, flags: Flags, settings: Settings) -> None:
    if not (namespace := next(iter(settings.namespaces), run.client.namespace)):
        raise UsageError("No namespace is given, and the credentials name none.", "Add -n NS.")
    run.find_changes_under_way([namespace])
    workloads = [find_changed(run.view, namespace, name) for name in flags.names]
    changed = (each for workload in workloads for each in (workload, *changed_scalers(workload)))
    run.engine.settle(Undo(each, flags.on_conflict) for each in changed)
