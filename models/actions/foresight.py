"""Tells a dry run, which sees no effects, whether a step that has to wait for others would get its turn."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from models.actions.steps import Step, Subject, Task
from models.actions.view import View
from models.errors import RightsizerError
from models.outcomes import Phase
from models.refusals import Code

# The action that a plan takes first, to lift each of these.
_LIFTED_BY = {Code.OPEN_QUOTAS: "quota", Code.CANNOT_REPARTITION: "layouts"}


@dataclass
class Foresight:
    tasks: Sequence[Task]
    view: View
    earlier: Mapping[Subject, Step]

    def proposed(self, step: Step) -> Step:
        """Returns the step with a note of what it would wait for, or a refusal if that would never come."""
        if (why := step.held_by) is None:
            return step
        lifting = [each for each in self.earlier.values() if each.subject.action == _LIFTED_BY.get(why.code)]
        if lifting and not any(each.phase == Phase.REFUSED for each in lifting):
            return step.updated(held_by=None)
        if not (lifting or why.clears_soon or self._room_may_be_made):
            return step.held(why)
        note = f"It would wait for other steps. As things are now: {why.cause}"
        return step.updated(notes=(*step.notes, note), held_by=None)

    @cached_property
    def _room_may_be_made(self) -> bool:
        for task in self.tasks:
            with suppress(RightsizerError):
                if _makes_room(task.decide(self.view)):
                    return True
        return any(map(_makes_room, self.earlier.values()))


def _makes_room(step: Step) -> bool:
    """Tells whether the step moves a pod or changes a node, and needs no room itself."""
    is_free = step.held_by is None or step.held_by.code in _LIFTED_BY
    moves = step.subject.action not in _LIFTED_BY.values() and step.phase != Phase.WAITING
    return is_free and moves and step.changes_something
