"""Carries out the decision for each idle workload, within the limit on changes, and says what it did."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from models.errors import RightsizerError
from models.kube.objects import annotations_of, labels_of
from models.kube.opt_outs import IGNORE_UNTIL_ANNOTATION, STOP_IDLE_AFTER_ANNOTATION
from models.resize.guards import Refusal
from models.resize.records import read_stop, stop_in_force
from models.values import Json
from recommender.applying.events import record_event
from recommender.applying.objects import Owner
from recommender.applying.reclaim.candidates import Candidate, LiveWorkload, read_live
from recommender.applying.reclaim.decisions import Action, Decision, Judge, is_running
from recommender.applying.reclaim.marks import Mark, write_mark
from recommender.applying.runs import RunSummary
from recommender.applying.session import Session, say
from recommender.applying.stops import stop_and_record
from recommender.formats import words

_NOT_OPTED_IN = "not opted in"


@dataclass
class ReclaimRun:
    session: Session
    judge: Judge
    max_changes: int  # of warnings, and again of stops
    summary: RunSummary = field(default_factory=RunSummary)

    def reclaim_all(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            self.summary.attempt(candidate.title, partial(self._reclaim, candidate), required=False)
        if self.summary.counts[_NOT_OPTED_IN]:
            say(f"To opt in, annotate a workload or its namespace {STOP_IDLE_AFTER_ANNOTATION}: 24h.", 0)
        self.summary.close(self.session.client.dry_run)

    def _reclaim(self, candidate: Candidate) -> None:
        if candidate.is_model_server:
            say(candidate.title, 0)
            self._note("left alone", "Left alone: a model server should sleep or share a card, not stop.")
            return
        try:
            workload = read_live(self.session, candidate)
        except RightsizerError:
            say(candidate.title, 0)
            raise
        if workload is None or (not workload.mark and not self._is_of_interest(workload)):
            return
        say(candidate.title, 0)
        decision = self.judge.decide(workload)
        if decision.action == Action.WARN:
            self._warn(workload)
        elif decision.action == Action.STOP:
            self._stop(workload)
        elif decision.action == Action.WAIT and workload.mark:
            self._announce_warning(workload, workload.mark)  # it expires, or a killed run never sent it
            due = words.moment(workload.mark.stop_at)
            due = f"It may be stopped after {due} UTC."
            self._note("waiting", f"Waiting. {decision.why or due}")
        else:
            self._spare(workload, decision)

    def _is_of_interest(self, workload: LiveWorkload) -> bool:
        """One that is not running, or has not opted in, gets no line of its own."""
        owner = workload.owner
        if not is_running(owner):
            if stop_in_force(owner.document):  # a killed run may not have said so
                self._announce_stop(owner)
            return False
        self.summary.counts[_NOT_OPTED_IN] += workload.idle_limit is None
        return workload.idle_limit is not None

    def _warn(self, workload: LiveWorkload) -> None:
        count = "would be warned" if self.session.client.dry_run else "warned"
        if not self._is_full(count):
            mark = Mark.starting(datetime.now(UTC), self.judge.grace)
            self._update(workload.owner, partial(write_mark, mark=mark))
            self._note(count, f"{count.capitalize()}: {self._announce_warning(workload, mark)}")

    def _stop(self, workload: LiveWorkload) -> None:
        count = "would be stopped" if self.session.client.dry_run else "stopped"
        if self._is_full(count):
            return

        def stop(live: Json) -> None:
            write_mark(live, None)
            stop_and_record(workload.owner.kind, live, datetime.now(UTC))

        stopped = self._update(workload.owner, stop)
        self._note(count, f"{count.capitalize()}: {self._announce_stop(stopped)}")

    def _spare(self, workload: LiveWorkload, decision: Decision) -> None:
        """Takes back the warning, if there is one; otherwise tells the owner, or does nothing."""
        owner, dry_run = workload.owner, self.session.client.dry_run
        if mark := workload.mark:
            self._update(owner, partial(write_mark, mark=None))
            message = f"It will not be stopped. {decision.why}"
            record_event(self.session.client, owner.document, "StopCancelled", message, mark.stop_at)
            count = "would be cancelled" if dry_run else "cancelled"
        elif decision.action == Action.TELL:
            today = self.session.now.replace(hour=0, minute=0, second=0, microsecond=0)
            record_event(self.session.client, owner.document, "GpuIdle", decision.why, today)
            count = "would only be warned" if dry_run else "only warned"
        else:
            count = "left alone"
        self._note(count, f"{count.capitalize()}: {decision.why}")

    def _announce_warning(self, workload: LiveWorkload, mark: Mark) -> str:
        message = (
            f"Its GPU has been idle for {words.length(workload.candidate.idle.total_seconds())}. It will be "
            f"stopped after {words.moment(mark.stop_at)} UTC, and unsaved state lost. To keep it, use the "
            f"GPU or annotate it {IGNORE_UNTIL_ANNOTATION}: YYYY-MM-DD."
        )
        record_event(self.session.client, workload.owner.document, "StopScheduled", message, mark.stop_at)
        return message

    def _announce_stop(self, owner: Owner) -> str:
        message = f"Its GPU stayed idle after the warning. To start it again: {owner.undo_command}"
        if record := read_stop(owner.document):
            record_event(self.session.client, owner.document, "StoppedIdle", message, record.at)
        return message

    def _update(self, owner: Owner, edit: Callable[[Json], None]) -> Owner:
        """One request, and only to the object as it was judged."""

        def edit_if_unchanged(live: Json) -> None:
            if _judged(live) != _judged(owner.document):
                raise Refusal("It changed while it was being checked.", "The next run looks again.")
            edit(live)

        return Owner(owner.kind, self.session.client.update(owner.path, edit_if_unchanged))

    def _is_full(self, count: str) -> bool:
        full = self.summary.counts[count] >= self.max_changes
        if full:
            self._note(
                "left for the next run", f"Left for the next run: --max-changes is {self.max_changes}."
            )
        return full

    def _note(self, count: str, text: str) -> None:
        self.summary.counts[count] += 1
        say(text)


def _judged(document: Json) -> tuple[object, ...]:
    """All that a decision rests on. Status, and what controllers annotate, may change freely."""
    metadata = document["metadata"]
    ours = {
        name: text for name, text in annotations_of(document).items() if name.startswith("gpu-rightsizer/")
    }
    return metadata["uid"], metadata.get("ownerReferences"), labels_of(document), ours, document.get("spec")
