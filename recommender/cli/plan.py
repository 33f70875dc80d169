"""`recommend plan`: MIG layouts for the nodes, and the whole cards that they free."""

import gc
import logging
import re
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from models.devices.catalog import load_catalog
from models.errors import UsageError
from models.findings import FindingCode
from models.kube.kinds import load_kinds
from models.planning.accepted import AcceptedChanges
from models.planning.fitting import Spare
from models.planning.planner import make_plan
from models.resize.advice import ACCEPTABLE
from recommender.cli.flags import CommandFlags, flag
from recommender.cli.saved_reports import load_report
from recommender.formats import plan_text
from recommender.formats.render import render_value, solver_silenced
from recommender.settings import Settings
from recommender.store.lean_reports import read_lean_report
from recommender.store.persistence import save_result

GROUPS = ("model", "accept", "store")
OUTPUTS = ("table", "json", "yaml")
USAGE = "%(prog)s --report FILE [options]"

_log = logging.getLogger(__name__)


class Flags(CommandFlags):
    report: Path = flag("saved with -o json; - is stdin", ...)
    spare: tuple[str, ...] = flag(
        "keep empty, such as 1g.5gb=4 or whole=2; repeat for more", (), metavar="[CARD:]PROFILE=N"
    )
    leave: tuple[str, ...] = flag(
        "keep its layout; a name or a pattern such as 'prod-*'; repeat for more", (), metavar="NODE"
    )
    mig_strategy: Literal["single", "mixed"] | None = flag("for nodes that do not state one (default: mixed)")
    only: Literal["mig-parted", "quotas", "kueue", "hardware-profiles"] | None = flag("print just this file")


def run(flags: Flags, settings: Settings) -> int:
    # A large report is millions of objects and no cycles: searching them for garbage doubles the run.
    gc.disable()
    try:
        return _plan(flags, settings)
    finally:
        gc.enable()


def _plan(flags: Flags, settings: Settings) -> int:
    spares = [_spare(text) for text in flags.spare]
    needs_alternatives = any(name in ACCEPTABLE for name in settings.accept)
    report = load_report(flags.report) if needs_alternatives else read_lean_report(flags.report)
    for note in AcceptedChanges(report, settings.accept).notes:
        _log.warning("%s", note)
    catalog = load_catalog(settings.gpus)
    with solver_silenced():
        plan = make_plan(
            report,
            settings.model,
            catalog,
            spares=spares,
            leave=[name.strip() for names in flags.leave for name in names.split(",")],
            strategy=settings.mig_strategy,
            accept=settings.accept,
            kinds=load_kinds(settings.kinds),
        )
    if settings.output == "table" and not flags.only:
        sys.stdout.write(plan_text.render_plan(plan, catalog))
    else:
        text = plan_text.plan_file(plan, flags.only) if flags.only else render_value(plan, settings.output)
        sys.stdout.write(text)
        if not text:
            _log.info("The plan has nothing for --only %s.", flags.only)
        _log.info("%s", plan_text.headline(plan))
        if unfit := sum(finding.code == FindingCode.DOES_NOT_FIT for finding in plan.findings):
            _log.warning("Not everything fits: see the plan's does-not-fit findings (%d).", unfit)
    save_result(plan, settings, datetime.now(UTC))
    return 0


def _spare(text: str) -> Spare:
    match = re.fullmatch(r"(?:([^:=]+):)?([^:=]+)=([0-9]{1,4})", text.strip())
    if not match:
        raise UsageError(
            f"Cannot read --spare {text}.",
            "Give a profile and a count below 10000, such as 1g.5gb=4, whole=2 or A100-40GB:2g.10gb=1.",
        )
    return Spare(profile=match[2].lower(), count=int(match[3]), gpu_model=match[1])
