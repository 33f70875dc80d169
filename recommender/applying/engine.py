"""Observe, decide, act, verify: the one loop behind every command that changes a cluster.

A pass asks each task for its next step and hands that to the executor. It never sleeps, and everything that
it must know next time is in the objects' journals. A command repeats passes until nothing more can happen.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from collectors.kube.client import ApiError
from models.actions.budget import Budget
from models.actions.foresight import Foresight
from models.actions.plans.nodes import STAYS_CORDONED
from models.actions.steps import Remember, Start, Step, Subject, Task
from models.actions.view import View
from models.errors import RightsizerError
from models.outcomes import Phase
from models.refusals import Code, Refusal
from recommender.applying.clock import Clock
from recommender.applying.executor import Executor
from recommender.applying.writer import ATTEMPTS, Conflict, Denied

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 3.0
_MOST_STEPS_AT_ONCE = 8  # more than any action has, so that one which keeps writing cannot hold up the rest


@dataclass
class _Progress:
    """How far one task has got in this run."""

    task: Task
    step: Step | None = None
    decided_at: datetime | None = None
    errors: int = 0  # in a row
    has_begun: bool = False  # the object is in the middle of a change

    @property
    def is_open(self) -> bool:
        step = self.step
        return step is None or step.is_under_way or step.clears_the_way or step.held_by is not None


@dataclass
class Engine:
    view: View
    executor: Executor
    clock: Clock
    budget: Budget = field(default_factory=Budget)
    on_step: Callable[[Step], None] = lambda _: None
    results: dict[Subject, Step] = field(default_factory=dict)
    """The last step of each action, with the diff and notes of its first."""
    required: set[Subject] = field(default_factory=set)
    _foresight: Foresight = field(init=False)
    _begun: Counter[Start] = field(default_factory=Counter)

    def settle(self, tasks: Iterable[Task]) -> None:
        """Repeats passes over the tasks until each has ended, or waits for something beyond this run."""
        tasks = [task for task in tasks if not self._has_dealt_with(task.subject)]
        self._foresight = Foresight(tasks, self.view, self.results)
        waiting = due = list(map(_Progress, tasks))
        pause, moved_at = _FIRST_PAUSE_SECONDS, self.clock.now()
        while due:
            moved = self._one_pass(due)
            waiting = [each for each in waiting if each.is_open]
            if self.executor.dry_run or not (
                self.view.options.wait or any(map(_must_be_seen_through, waiting))
            ):
                return
            if moved:
                pause, moved_at = _FIRST_PAUSE_SECONDS, self.clock.now()
            # A held task can go on only after another's step, or when its obstacle passes by itself.
            due = [each for each in waiting if moved or self._is_worth_a_look(each, moved_at)]
            if due and not moved:
                self.clock.sleep(pause)
                pause = min(pause * 1.3, _LONGEST_PAUSE_SECONDS)

    def advance(self, tasks: Iterable[Task]) -> None:
        """Takes each task as far as it can go at once, and waits for nothing."""
        tasks = [task for task in tasks if not self._has_dealt_with(task.subject)]
        self._foresight = Foresight(tasks, self.view, self.results)
        due = list(map(_Progress, tasks))
        for _ in range(_MOST_STEPS_AT_ONCE):
            if not (due and self._one_pass(due)):
                return
            due = [each for each in due if each.is_open]

    def _one_pass(self, due: Sequence[_Progress]) -> bool:
        """Takes at most one step of each task, those under way first, and tells if anything changed."""
        self._observe()
        ordered = sorted(due, key=lambda each: not (each.step and each.step.is_under_way))
        return sum(self._advance(each) for each in ordered if not self._is_still_over_budget(each)) > 0

    def _advance(self, progress: _Progress) -> bool:
        """Decides and acts once. After a conflict it decides again, on the object as it is now."""
        task, earlier, step, moved = progress.task, progress.step, None, False
        for attempt in range(1, ATTEMPTS + 1):
            try:
                step = self._admitted(self._decided(task))
                progress.has_begun |= not (step.starts or step.was_declined) and step.subject.kind == "Node"
                moved = self._act(step)
                progress.has_begun, progress.errors = step.is_under_way, 0
                break
            except RightsizerError as error:
                self._observe()
                if not isinstance(error, Conflict) or attempt == ATTEMPTS:
                    progress.errors += 1
                    may_pass = progress.errors < ATTEMPTS
                    step = _failed(task.subject, error, half_done=progress.has_begun, may_pass=may_pass)
                    break
        assert step is not None
        progress.step, progress.decided_at = step, self.view.now
        self._record(task, step)
        return moved or bool(earlier and earlier.is_under_way and not step.is_under_way)

    def _decided(self, task: Task) -> Step:
        try:
            return task.decide(self.view)
        except Refusal as refusal:
            if refusal.code == Code.FORBIDDEN:
                raise
            return Step.refusing(task.subject, refusal)

    def _admitted(self, step: Step) -> Step:
        """Returns the step if it may be taken now, and otherwise the refusal that stands for it."""
        if step.reason and not step.writes:
            return step
        if (over := self.budget.over_limit(step, self._begun)) and (
            self.executor.dry_run or not step.held_by
        ):
            return Step.refusing(step.subject, over, diff=step.diff if self.executor.dry_run else ())
        if self.executor.dry_run:
            return self._foresight.proposed(step)
        if held_by := step.held_by or self.budget.over_budget(step, self.view):
            return step.held(held_by)
        return step

    def _act(self, step: Step) -> bool:
        moved = self.executor.take(step)
        if step.starts and not step.reason:
            self._begun[step.starts] += 1
        remembered = {write.path: write for write in step.writes if isinstance(write, Remember)}
        if moved or (remembered and not self.executor.dry_run):
            tracked = {path: kind for path, kind in self.view.tracked.items() if path not in remembered}
            self._observe(
                tracked=tracked | {path: write.kind for path, write in remembered.items() if write.work},
                remembered={
                    **self.view.remembered,
                    **{path: write.work for path, write in remembered.items()},
                },
            )
            return True
        return False

    def _observe(self, **known: object) -> None:
        self.view = self.view.at(self.clock.now(), **known)

    def _record(self, task: Task, step: Step) -> None:
        earlier = self.results.get(step.subject)
        if earlier and not earlier.was_declined and step.phase == Phase.UNCHANGED:
            return  # it is so because of what this run did
        self.on_step(step)
        if earlier and not earlier.was_declined:
            step = step.updated(diff=step.diff or earlier.diff, notes=step.notes or earlier.notes)
        if earlier and step.phase == earlier.phase == Phase.REVERTING:
            step = step.updated(reason=step.reason or earlier.reason)
        self.results[step.subject] = step
        if task.required:
            self.required.add(task.subject)

    def _has_dealt_with(self, subject: Subject) -> bool:
        """Tells whether an earlier stage has taken this action, or found that nobody asked for it."""
        step = self.results.get(subject)
        if step is None or (step.clears_the_way and step.phase != Phase.FAILED):
            return False
        return not step.was_declined or step.code == Code.NOT_OPTED_IN

    def _is_worth_a_look(self, progress: _Progress, moved_at: datetime) -> bool:
        step, decided_at = progress.step, progress.decided_at
        if step is None or decided_at is None:
            return True
        if step.held_by:
            return step.held_by.clears_soon and decided_at <= moved_at + self.view.options.patience
        return step.poll_until is not None and decided_at <= step.poll_until

    def _is_still_over_budget(self, progress: _Progress) -> bool:
        """Spares a long queue from being judged afresh on every pass."""
        step = progress.step
        if step and step.would_take and step.code == Code.OVER_BUDGET:
            progress.decided_at = self.view.now
            return self.budget.over_budget(step.would_take, self.view) is not None
        return False


def _must_be_seen_through(progress: _Progress) -> bool:
    """Tells whether even --no-wait stays for the task: it has writes to come, or has not had its turn."""
    step = progress.step
    return step is None or step.more_writes or step.clears_the_way or step.held_by is not None


def _failed(subject: Subject, error: RightsizerError, *, half_done: bool, may_pass: bool) -> Step:
    """Turns an error into a step, which says if a change is left half done. A busy server is tried again."""
    status = error.status if isinstance(error, ApiError) else 0
    refused = Code.NOT_ADMITTED if isinstance(error, Denied) else Code.FORBIDDEN
    code = error.code if isinstance(error, Refusal) else refused if status == 403 else Code.ERROR
    left = "It has been changed, and the effect was not seen. Run the command again, or `recommend undo`."
    fix = f"{error.fix} {STAYS_CORDONED if subject.kind == 'Node' else left}" if half_done else error.fix
    why = Refusal(code, error.cause, fix.strip(), clears_soon=may_pass and (status == 429 or status >= 500))
    return Step(subject, Phase.FAILED, reason=why, held_by=why if why.clears_soon else None)
