"""`recommend reconcile`: one pass of every action that the policy enables."""

from recommender.cli import acting
from recommender.cli import report as report_command
from recommender.cli.flags import CommandFlags, flag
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

    print(run_pass(settings, acting.CLOCK, flags.lease_namespace, yes=flags.yes).model_dump_json(indent=2))
    return 0
