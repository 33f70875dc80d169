"""What `apply`, `reclaim` and `undo` share: their common flags, and one run of the engine."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

from collectors.kube.groups import LiveReader
from models.actions.budget import Budget
from models.actions.effects import SeeThrough, open_work
from models.actions.plans.stages import Stages
from models.actions.steps import Start, Task
from models.actions.view import OVERRIDES, Options, View, require_names
from models.actions.workloads import survey
from models.automation import MAX_PODS
from models.devices.catalog import load_catalog
from models.errors import RightsizerError
from models.kube.kinds import load_kinds
from models.kube.nodes import Node
from models.outcomes import Action
from recommender.applying.clock import Clock
from recommender.applying.engine import Engine
from recommender.applying.executor import Executor, LiveExecutor
from recommender.applying.lease import Lease, LeaseLost
from recommender.applying.outcomes import Printer
from recommender.applying.writer import Writer
from recommender.cli.flags import CommandFlags, Count, Seconds, flag
from recommender.settings import Settings
from recommender.sources.connections import require_kube

OUTPUTS = ("table", "json")
CLOCK = Clock()

_LOG = logging.getLogger(__name__)


def override(about: str) -> bool:
    """Declares an `--allow-` flag."""
    declared: bool = flag(about, False, group="overrides")
    return declared


class ActingFlags(CommandFlags):
    yes: bool = flag("make the changes; without it, a diff and a dry run", False)
    no_wait: bool = flag("do not stay to see the last changes take effect", False)
    wait_timeout: Seconds = flag("how long a change may go without progress (default: 10m)", 600.0)
    max_pods: Count = flag(f"pods disrupted at once, in the whole cluster (default: {MAX_PODS})", MAX_PODS)
    lease_namespace: str = flag(
        "of the Lease that keeps runs apart (default: kube-system)", "kube-system", metavar="NS"
    )
    allow_unchecked: bool = override("stop pods although this account cannot check that it is safe")

    def options(self) -> Options:
        given = {code for code, name in OVERRIDES.items() if getattr(self, name[2:].replace("-", "_"), False)}
        settle = timedelta(seconds=getattr(self, "settle", 0))
        return Options(frozenset(given), not self.no_wait, timedelta(seconds=self.wait_timeout), settle)


@dataclass
class Run:
    engine: Engine
    client: Writer
    last_lines: list[str] = field(default_factory=list)

    @property
    def view(self) -> View:
        return self.engine.view

    def find_changes_under_way(self, namespaces: Iterable[str]) -> None:
        """Makes the budget count what earlier runs began. An account that cannot look further sees these."""
        require_names(*(namespaces := sorted(set(namespaces))))
        self.engine.view = self.view.at(CLOCK.now(), tracked=survey(self.view, namespaces))

    def left_open(self, action: Action, namespaces: Iterable[str], but: Sequence[Task]) -> list[Task]:
        """Makes a task for each such change that an earlier run left open and no task of `but` takes up."""
        taken, scope = {task.subject for task in but}, set(namespaces)
        found = (workload for workload, work in open_work(self.view) if work.action == action)
        tasks = (
            SeeThrough(workload.subject(action), workload)
            for workload in found
            if workload.namespace in scope
        )
        return [task for task in tasks if task.subject not in taken]

    def settle(self, stages: Stages) -> None:
        for warning in stages.warnings:
            _LOG.warning("%s", warning)
        for tasks in stages.tasks:
            self.engine.settle(tasks)


@contextmanager
def engine_run(
    flags: ActingFlags,
    settings: Settings,
    per_run: dict[Start, int | None] | None = None,
    reported_nodes: Sequence[Node] | None = None,
    outage_seconds: float | None = None,
) -> Iterator[Run]:
    """Connects, takes the Lease and, once the caller has settled its tasks, says what became of them."""
    require_names(flags.lease_namespace)
    options, client = flags.options(), Writer(require_kube(settings), dry_run=not flags.yes)
    client.get("/version")  # a wrong address or token is said once, not for each workload
    checker, lease = Writer(client, dry_run=True), Lease(client, flags.lease_namespace, CLOCK)
    executor = LiveExecutor(checker, client, lease, CLOCK) if flags.yes else Executor(checker)
    printer = Printer(dry_run=not flags.yes, as_json=settings.output == "json")
    try:
        if flags.yes:  # a change that was begun must be watched to its end
            for each in (client, checker):
                each.wait_out_outages(outage_seconds or flags.wait_timeout)
            lease.acquire(options.patience)
        kinds, catalog = load_kinds(settings.kinds), load_catalog(settings.gpus)
        view = View(LiveReader(client), kinds, catalog, CLOCK.now(), options, reported_nodes)
        engine = Engine(view, executor, CLOCK, Budget(flags.max_pods, per_run=per_run or {}), printer.on_step)
        yield (run := Run(engine, client))
    except KeyboardInterrupt:
        raise RightsizerError(
            "Interrupted.", "Run the same command again to finish, or `recommend undo`."
        ) from None
    except LeaseLost:
        raise RightsizerError(
            "Another run has taken over the Lease.", "Run the command again to finish."
        ) from None
    finally:
        lease.release()
    printer.finish(list(engine.results.values()), engine.required, run.last_lines)
