"""Shows what became of each action: as it happens in a terminal, or at the end as JSON."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from models.actions.steps import Step, Subject
from models.errors import RightsizerError
from models.outcomes import Action, Outcome, Outcomes, Phase
from models.refusals import Code
from recommender.formats.terminal import printable

_LOG = logging.getLogger(__name__)
_NEEDS_ROOM = (Code.NO_ROOM, Code.NOT_OFFERED, Code.OVER_LIMIT)
# How the totals count an action that was taken, and one that a dry run would take.
_TAKEN: dict[Action, tuple[str, str]] = {
    "resize": ("changed", "would change"),
    "stop-idle": ("stopped", "would be stopped"),
    "repartition": ("repartitioned", "would be repartitioned"),
    "quota": ("with quota changed", "would have quota changed"),
    "layouts": ("with layouts added", "would have layouts added"),
    "publish": ("published", "would be published"),
    "undo": ("undone", "would be undone"),
}
_OTHERWISE: dict[Phase, tuple[str, str]] = {
    Phase.ANNOUNCED: ("warned", "would be warned"),
    Phase.CANCELLED: ("cancelled", "would be cancelled"),
    Phase.REVERTING: ("being rolled back", "would be rolled back"),
    Phase.REVERTED: ("rolled back", "would be rolled back"),
    Phase.FAILED: ("failed", "failed"),
    Phase.UNCHANGED: ("with no change", "with no change"),
}


def outcome_of(step: Step, dry_run: bool) -> Outcome:
    why, proposed = step.reason, dry_run and _is_proposal(step)
    said = f"{word_for(step, True).capitalize()}." if proposed else step.message
    return Outcome(
        **step.subject._asdict(),
        phase=Phase.PROPOSED if proposed else step.phase,
        code=step.code,
        message=" ".join(filter(None, (why.cause if why else "", said))),
        fix=why.fix if why else "",
        waits_for=step.waits_for,
        retry_at=why.retry_at if why else None,
        diff=tuple(line.strip() for line in step.diff),
        notes=tuple(step.notes),
        patch=tuple(step.patch),
    )


class Printer:
    """Prints each step as it is taken, in case of a kill. Refusals come last, since one may yet pass."""

    def __init__(self, *, dry_run: bool, as_json: bool) -> None:
        self._dry_run, self._as_json = dry_run, as_json
        self._title = ""
        self._said: set[tuple[Subject, tuple[str, ...]]] = set()

    def on_step(self, step: Step) -> None:
        if step.was_declined or step.phase == Phase.FAILED:
            return
        if self._dry_run and _is_proposal(step):
            why = [step.reason.cause] if step.reason else []
            self._show(step, *why, f"{self._word(step).capitalize()}. The server-side dry run passed.")
        else:
            why = [f"Cancelled: {step.reason.cause}"] if step.reason and step.phase == Phase.CANCELLED else []
            self._show(step, *why, step.message)

    def finish(self, steps: Sequence[Step], required: Collection[Subject], last_lines: Sequence[str]) -> None:
        """Prints what was not done and the totals, and raises an error if the command has failed."""
        failed = [step for step in steps if self._fails(step, steps, required)]
        for step in steps:
            self._conclude(step, step in failed, step.subject in required)
        for line in last_lines:
            self._say(line)
        counted = (step for step in steps if _is_unasked(step) or not _is_routine(step))
        totals = ", ".join(f"{count} {word}" for word, count in Counter(map(self._word, counted)).items())
        heading = "Dry run; nothing was changed" if self._dry_run and totals else "Result"
        self._say(f"{heading}: {totals or 'no change'}.")
        hints = (step.reason.fix for step in steps if step.reason and _is_unasked(step))
        if not last_lines and (hint := next(hints, None)):
            self._say(hint)
        if self._dry_run and any(map(_is_proposal, steps)):
            self._say("Add --yes to go ahead.")
        if self._as_json:
            outcomes = tuple(outcome_of(step, self._dry_run) for step in steps)
            print(
                Outcomes(dry_run=self._dry_run, outcomes=outcomes, summary=tuple(last_lines)).model_dump_json(
                    indent=2
                )
            )
        if failed:
            more = f" and {len(failed) - 3} more" if len(failed) > 3 else ""
            titles = ", ".join(step.subject.title for step in failed[:3])
            raise RightsizerError(f"Not done: {titles}{more}.", "See above for why.")

    def _fails(self, step: Step, steps: Sequence[Step], required: Collection[Subject]) -> bool:
        """Tells whether the step makes the exit status 1."""
        why, subject = step.reason, step.subject
        if why is None or why.code == Code.NOTHING_TO_DO:
            return False
        if step.clears_the_way and step.phase != Phase.FAILED:
            return False
        if step.phase in (Phase.FAILED, Phase.REVERTING, Phase.REVERTED):
            return True
        if subject.action == "resize" and why.code == Code.CHANGED_SINCE_REPORT:
            return True
        of_plan = subject.kind == "Node" or subject.action == "quota"
        if (self._dry_run and of_plan) or (subject.action, why.code) == ("undo", Code.OPEN_QUOTAS):
            return False
        # What needs the room of a node that is left for a later run is left for that run too.
        excused = why.code in _NEEDS_ROOM and (subject.kind == "Node" or why.code != Code.OVER_LIMIT)
        return subject in required and not (excused and any(map(_is_node_for_later, steps)))

    def _conclude(self, step: Step, fails: bool, required: bool) -> None:
        why, word = step.reason, self._word(step).capitalize()
        if fails and why:
            self._show(step, f"{word}." if step.was_declined or step.phase == Phase.FAILED else "")
            message = step.message if step.phase != Phase.CANCELLED else ""
            _LOG.error("%s: %s", step.subject.title, " ".join(filter(None, (why.cause, message, why.fix))))
        elif why and step.was_declined and (required or step.diff or step.notes or not _is_routine(step)):
            word = "No change" if step.phase == Phase.UNCHANGED else word
            self._show(step, *([why.cause] if _is_unasked(step) else [f"{word}: {why.cause}", why.fix]))
        elif step.waits_for and not (self._dry_run and step.is_under_way and _is_proposal(step)):
            later = "The plan is not finished: run this again once that has ended."
            self._show(step, f"It waits for {step.waits_for}.", later if step.subject.kind == "Node" else "")

    def _word(self, step: Step) -> str:
        return word_for(step, self._dry_run)

    def _show(self, step: Step, *lines: str) -> None:
        """Prints the step's diff, its notes and these lines under its title, less what was said before."""
        texts = (*(f"Note: {note}" for note in step.notes), *filter(None, lines))
        for block in (tuple(step.diff), *((text,) for text in texts)):
            if block and (step.subject, block) not in self._said:
                self._said.add((step.subject, block))
                if step.subject.title != self._title:
                    self._title = step.subject.title
                    self._say(self._title)
                for line in block:
                    self._say(f"  {line}")

    def _say(self, line: str) -> None:
        if self._as_json:
            _LOG.info("%s", line)
        else:
            print(printable(line), flush=True)


def word_for(step: Step, would: bool) -> str:
    """Names what became of the action, as the totals count it."""
    action, code = step.subject.action, step.code
    if step.phase in _OTHERWISE:
        return _OTHERWISE[step.phase][would]
    if step.phase == Phase.WAITING:
        node = "would wait behind a cordon" if would and _is_proposal(step) else "waiting for batch work"
        return node if action == "repartition" else "waiting"
    if step.phase != Phase.REFUSED:
        taken, proposed = _TAKEN[action]
        if would and _is_proposal(step):
            return proposed
        return f"{taken} (effect not yet seen)" if step.is_under_way else taken
    if code == Code.NOT_OPTED_IN:
        return "not opted in" if action != "resize" else "neither named nor opted in"
    if code == Code.OVER_LIMIT:
        return "left for the next run"
    if action == "stop-idle":
        return ("would only be warned" if would else "only warned") if step.writes else "left alone"
    return "refused"


def _is_proposal(step: Step) -> bool:
    """Tells whether a dry run has left out a write, Events aside, that --yes would make."""
    return not step.was_declined and step.changes_something


def _is_routine(step: Step) -> bool:
    """Tells whether a refusal is so common that it gets no line of its own unless it was asked for."""
    action, code = step.subject.action, step.code
    if step.phase == Phase.UNCHANGED:
        return action in ("layouts", "quota")
    if action == "layouts" and step.held_by:  # no node can begin, and each says why
        return True
    needs_no_stop = action == "stop-idle" and code in (Code.GONE, Code.NOT_RUNNING)
    return step.phase == Phase.REFUSED and (needs_no_stop or _is_unasked(step))


def _is_unasked(step: Step) -> bool:
    return step.code == Code.NOT_OPTED_IN


def _is_node_for_later(step: Step) -> bool:
    return step.subject.kind == "Node" and (step.code == Code.OVER_LIMIT or step.phase == Phase.WAITING)
