"""`recommend reconcile`: one pass of every action that the policy enables."""

import sys

from models.actions.view import require_names
from models.errors import RightsizerError, UsageError
from models.outcomes import Phase
from models.wording import some
from recommender.cli import acting
from recommender.cli import report as report_command
from recommender.cli.flags import CommandFlags, accepted_changes, flag
from recommender.formats.pass_text import render_pass
from recommender.settings import Settings

GROUPS = (*report_command.GROUPS, "model", "notify")
OUTPUTS = acting.OUTPUTS
USAGE = "%(prog)s -A --store DIR --config FILE [--yes] [options]"


class Flags(CommandFlags):
    yes: bool = flag("act and send; without it, show what a pass would do", False)
    lease_namespace: str = flag(
        "of the Lease that keeps runs apart (default: kube-system)", "kube-system", metavar="NS"
    )


def run(flags: Flags, settings: Settings) -> int:
    from recommender.reconciling.one_pass import run_pass

    check_usage(flags, settings)
    policy = settings.automation
    if policy.restart_annotated and not (policy.accept or policy.namespaces):  # it then stands in for `apply`
        policy = policy.model_copy(update={"accept": accepted_changes(flags, settings)})
        settings = settings.model_copy(update={"automation": policy})
    record = run_pass(settings, acting.CLOCK, flags.lease_namespace, yes=flags.yes)
    sys.stdout.write(
        record.model_dump_json(indent=2) + "\n" if settings.output == "json" else render_pass(record)
    )
    failed = (each for each in record.outcomes if each.phase == Phase.FAILED)
    wrong = dict.fromkeys(each.key for each in (*record.stuck, *failed))
    names = some([" ".join(filter(None, key)) for key in wrong])
    if problems := [*record.errors, *([f"Failed or stuck: {names}."] if wrong else [])]:
        raise RightsizerError("\n".join(problems), "The rest of the pass went on.")
    return 0


def check_usage(flags: Flags, settings: Settings) -> None:
    require_names(flags.lease_namespace)
    if (
        settings.demo
        or settings.files
        or settings.shard
        or settings.prometheus_only
        or settings.policy != "default"
    ):
        raise UsageError(
            "reconcile acts on one whole, live cluster, by its own rules.",
            "Leave out --demo, --from, --shard, --prometheus-only and --policy.",
        )
    if "repartition" in settings.automation.actions and not settings.all_namespaces:
        raise UsageError(
            "A node's layout concerns every namespace.", "Give -A, or take repartition out of the actions."
        )
    tells = settings.notify_url or settings.notify_routes
    if flags.yes and not settings.store and (tells or set(settings.automation.actions) - {"publish"}):
        raise UsageError(
            "A pass must know what earlier ones changed, and whom they told.", "Add --store DIR."
        )
