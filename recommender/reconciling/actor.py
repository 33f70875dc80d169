"""Runs the engine for one action after another, each under what the policy says of it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial

from collectors.kube.groups import LiveReader
from models.actions.budget import Budget
from models.actions.steps import Start, Step, Subject, Task
from models.actions.view import Options, View
from models.automation import Automated, Disruptive
from models.devices.catalog import load_catalog
from models.errors import RightsizerError
from models.kube.kinds import load_kinds
from models.outcomes import Outcome, Phase
from models.refusals import Code, Refusal
from recommender.applying.clock import Clock
from recommender.applying.engine import Engine
from recommender.applying.executor import Executor, LiveExecutor
from recommender.applying.lease import Lease, LeaseLost
from recommender.applying.outcomes import outcome_of
from recommender.applying.writer import Writer
from recommender.settings import Settings
from recommender.sources.connections import require_kube

# These pass by themselves, so what a person at a command would be told to do does not apply.
_FOR_A_LATER_PASS = (
    Code.OVER_BUDGET,
    Code.OVER_LIMIT,
    Code.UNDER_WAY,
    Code.CHANGED_SINCE_REPORT,
    Code.CONFLICT,
)


class Actor:
    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        lease_namespace: str,
        closed: Mapping[Disruptive, Refusal],
        *,
        yes: bool,
    ) -> None:
        self.policy = policy = settings.automation
        self.client = client = Writer(require_kube(settings), dry_run=not yes)
        client.get("/version")  # a wrong address or token is said once, not for each workload
        self.clock, self.closed, self.yes = clock, closed, yes
        self._lease, checker = Lease(client, lease_namespace, clock), Writer(client, dry_run=True)
        self._executors = {False: Executor(checker), True: LiveExecutor(checker, client, self._lease, clock)}
        options = Options(patience=policy.wait_timeout, policy=policy)
        kinds, catalog = load_kinds(settings.kinds), load_catalog(settings.gpus)
        self.view = View(LiveReader(client), kinds, catalog, clock.now(), options)
        self.steps: dict[Subject, Step] = {}
        self.went_on: set[Subject] = set()  # those under way that took a step, or are in good time
        self._only_shown: set[Subject] = set()

    def acts_on(self, action: Automated) -> bool:
        return self.yes and action in self.policy.actions and action not in self.policy.dry_run

    @contextmanager
    def holding_the_lease(self) -> Iterator[None]:
        if any(map(self.acts_on, self.policy.actions)):
            self._lease.acquire(timedelta())
        try:
            self.look_again()
            yield
        except LeaseLost:
            raise RightsizerError("Another run has taken over the Lease.", "The next pass goes on.") from None
        finally:
            self._lease.release()

    def look_again(self, **known: object) -> None:
        self.view = self.view.at(self.clock.now(), **known)

    def advance(
        self, action: Automated | None, tasks: Iterable[Task], *, at_once: bool = False, nodes: int = 0
    ) -> None:
        """Takes the tasks as far as they go now. No window or limit of a pass holds those due `at_once`.

        With no action, they only give back what earlier passes took, which needs nothing but --yes.
        """
        policy, is_live, options = (
            self.policy,
            self.acts_on(action) if action else self.yes,
            self.view.options,
        )
        limits: dict[Start, int | None] = {
            "change": policy.max_changes,
            "warning": policy.max_changes,
            "node": nodes,
        }
        closed = None if at_once or action is None or action == "publish" else self.closed.get(action)
        budget = Budget(
            policy.max_pods, policy.max_nodes, {} if at_once else limits, closed, is_of_policy=True
        )
        allowed = frozenset([Code.GITOPS] if action == "stop-idle" and policy.stop_gitops else [])
        engine = Engine(
            replace(self.view, options=replace(options, allowed=allowed)),
            self._executors[is_live],
            self.clock,
            budget,
            partial(self._note, is_live=is_live),
            self.steps,
        )
        if tasks := list(tasks):
            engine.advance(tasks)
            self.view = replace(engine.view, options=options)

    def _note(self, step: Step, is_live: bool) -> None:
        (self._only_shown.discard if is_live else self._only_shown.add)(step.subject)
        is_in_time = step.poll_until is not None and self.clock.now() < step.poll_until
        if step.may_need_a_person:
            self.went_on.discard(step.subject)
        elif is_live and step.is_under_way and (step.changes_something or is_in_time):
            self.went_on.add(step.subject)

    def decline(self, steps: Iterable[Step]) -> None:
        """Notes why these were not begun, unless the pass has more to say of them."""
        for step in steps:
            self.steps.setdefault(step.subject, step)

    @property
    def steps_taken(self) -> list[Step]:
        return [step for subject, step in self.steps.items() if subject not in self._only_shown]

    @property
    def outcomes(self) -> list[Outcome]:
        found = (outcome_of(step, subject in self._only_shown) for subject, step in self.steps.items())
        return [each.model_copy(update={"fix": _fix_for(each)}) for each in found]


def _fix_for(outcome: Outcome) -> str:
    if outcome.code == Code.TIMED_OUT and outcome.phase in (Phase.REVERTING, Phase.REVERTED):
        return outcome.fix or "If it only needs longer, raise the policy's wait_timeout."
    return "A later pass goes on." if outcome.code in _FOR_A_LATER_PASS else outcome.fix
