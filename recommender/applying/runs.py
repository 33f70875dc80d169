"""Takes the chosen workloads in turn, within the limit on changes, and says what became of each."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from models.errors import RightsizerError
from models.kube.opt_outs import APPLY_ANNOTATION
from models.resize.advice import WorkloadRef, WorkloadResize
from models.resize.edits import diff_lines
from models.resize.guards import Refusal
from recommender.applying import workloads
from recommender.applying.capacity import Rollout, refuse_without_room
from recommender.applying.changes import WorkloadChange
from recommender.applying.cluster import Cluster
from recommender.applying.objects import Owner
from recommender.applying.rollouts import Reverted
from recommender.applying.scaled_objects import scaler_change
from recommender.applying.session import Session, StopRun, say
from recommender.applying.workloads import Applied

_LOG = logging.getLogger(__name__)
_CHANGED, WOULD, _WAITING = "changed", "would change", "left for the next run"
_UNASKED = "neither named nor opted in"


@dataclass
class RunSummary:
    """What became of each workload and node, and whether the command did what was asked."""

    counts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)  # the title of each
    hints_at_opt_in: bool = True

    def attempt(self, title: str, action: Callable[[], None], *, required: bool) -> None:
        """A refusal fails the command only if the thing was `required`. Only StopRun ends the run."""
        try:
            action()
        except StopRun as error:
            raise StopRun(f"{title}: {error.cause}", error.fix) from error
        except RightsizerError as error:
            self.note(title, error, required=required)

    def note(self, title: str, error: RightsizerError, *, required: bool) -> None:
        refused = isinstance(error, Refusal)
        self.counts["refused" if refused else "failed"] += 1
        if required or not refused:
            say("Refused." if refused else "Failed.")
            self.fail(title, str(error))
            return
        say(f"Refused: {error.cause}")
        if error.fix.strip():
            say(error.fix.strip())

    def fail(self, title: str, why: str) -> None:
        """Says once, on stderr, a reason for which the command will fail."""
        _LOG.error("%s: %s", title, why)
        self.problems.append(title)

    def close(self, dry_run: bool) -> None:
        """Prints the totals, and raises what went wrong."""
        totals = ", ".join(f"{count} {what}" for what, count in (+self.counts).items()) or "no change"
        say(f"{'Dry run; nothing was changed' if dry_run else 'Result'}: {totals}.", 0)
        if self.counts[_UNASKED] and self.hints_at_opt_in:
            say(f'To include a workload, name it or annotate it {APPLY_ANNOTATION}: "true".', 0)
        if dry_run and any(what.startswith("would") for what in +self.counts):
            say("Add --yes to go ahead.", 0)
        if self.problems:
            more = f" and {len(self.problems) - 3} more" if len(self.problems) > 3 else ""
            raise RightsizerError(f"Not done: {', '.join(self.problems[:3])}{more}.", "See above for why.")


@dataclass
class ApplyRun:
    session: Session
    cluster: Cluster
    max_changes: int | None
    summary: RunSummary = field(default_factory=RunSummary)
    would_change: set[WorkloadRef] = field(default_factory=set)

    @property
    def full(self) -> bool:
        made = self.summary.counts[_CHANGED] + self.summary.counts[WOULD]
        return self.max_changes is not None and made >= self.max_changes

    def apply_all(self, requests: Iterable[WorkloadResize]) -> None:
        waiting = iter(requests)
        try:
            for request in waiting:
                self.apply(request)
        except StopRun:
            if untried := sum(1 for _ in waiting):
                say(f"The run stops here, with {untried} more not tried.", 0)
            raise

    def apply(
        self, request: WorkloadResize, *, check_room: bool = True, settle: bool = True
    ) -> Applied | None:
        """The change, if one was made or taken up, and watched."""
        watched: list[Applied] = []

        def action() -> None:
            try:
                owner = workloads.read_owner(self.session, request)
            except RightsizerError:
                say(str(request.workload), 0)
                raise
            wanted = workloads.is_wanted(request, owner)
            if not wanted:
                self.summary.counts[_UNASKED] += 1
            if wanted or self.session.client.dry_run:
                say(str(request.workload), 0)
                full = self.full
                if applied := self._change(request, owner, wanted, check_room):
                    workloads.wait_for_rollout(
                        self.session, applied, self.session.settle_seconds if settle else 0
                    )
                    say("Its new pods are ready.")
                    watched.append(applied)
                if owner and wanted:
                    self._change_scaler(request, owner, full)
                elif advice := request.scaled_by_keda:
                    say(f"Note: Named or opted in, {advice.container} would also scale to zero by KEDA.")

        self.summary.attempt(str(request.workload), action, required=request.named)
        return next(iter(watched), None)

    def _change(
        self, request: WorkloadResize, owner: Owner | None, wanted: bool, check_room: bool
    ) -> Applied | None:
        """Says and does all but the watching, and returns what is to be watched."""
        session = self.session
        try:
            change, pods = workloads.prepare(session, self.cluster, request, owner)
            for line in (*diff_lines(change.edits), *(f"Note: {note}" for note in change.notes)):
                say(line)
            if not change.edits:
                return self._unchanged(change, workloads.interrupted(change, pods), wanted)
            if check_room and not session.in_place:
                for note in refuse_without_room(session, self.cluster, change, pods):
                    say(f"Note: {note}")
            elif not session.in_place:
                Rollout.of(session, change.owner, change.edits, pods).refuse_over_quota(session.client)
            workloads.write(session, session.client.server_dry_run, change, pods)
        except RightsizerError as error:
            if wanted:
                raise
            say(f"Would be refused: {error}")
            return None
        if not wanted:
            say(f"The server-side dry run passed. It is {_UNASKED}, so --yes would leave it.")
        elif self.full:
            self._leave_for_next_run(str(request.workload), request)
        elif session.client.dry_run:
            say("The server-side dry run passed.")
            self.summary.counts[WOULD] += 1
            self.would_change.add(request.workload)
        else:
            return self._made(workloads.write(session, session.client, change, pods))
        return None

    def _change_scaler(self, request: WorkloadResize, owner: Owner, full: bool) -> None:
        """After the workload's own rollout, which could not be watched with no pods."""
        client = self.session.client
        if (change := scaler_change(self.session, request, owner)) is None:
            return
        say(change.scaler.title, 0)
        for line in diff_lines(change.edits):
            say(line)
        if not change.edits:
            say("No change: it can scale to zero already.")
            return
        change.write(client.server_dry_run)
        if full:
            self._leave_for_next_run(change.scaler.title, request)
        elif client.dry_run:
            say("The server-side dry run passed.")
            self.summary.counts[WOULD] += 1
        else:
            change.write(client)
            self.summary.counts[_CHANGED] += 1
            say(f"Changed. To undo: {owner.undo_command}")

    def _leave_for_next_run(self, title: str, request: WorkloadResize) -> None:
        say(f"Left for the next run: --max-changes is {self.max_changes}.")
        self.summary.counts[_WAITING] += 1
        if request.named:
            self.summary.fail(title, "over the limit. Raise --max-changes.")

    def _made(self, applied: Applied) -> Applied | None:
        self.cluster.forget()
        self.summary.counts[_CHANGED] += 1
        later = (
            ""
            if applied.owner.rolls or applied.step.in_place
            else " Only pods that start later are affected."
        )
        say(f"Changed.{later} To undo: {applied.owner.undo_command}")
        workloads.announce(self.session, applied)
        return applied if applied.step.watched else None

    def _unchanged(self, change: WorkloadChange, earlier: Applied | None, wanted: bool) -> Applied | None:
        advised = any(advice.advised for advice in change.request.containers)
        say("No change: " + ("there is nothing left to set." if advised else "the report keeps its sizes."))
        if not wanted:
            return None
        self.summary.counts["with no change"] += 1
        if earlier is None or self.session.client.dry_run:
            return None
        workloads.announce(self.session, earlier)
        try:
            unfinished = earlier.step.watched and not workloads.watch_of(self.session, earlier).settled()
        except Reverted:
            return None
        if unfinished and self.session.wait:
            say("The rollout of an earlier run has not finished. Watching it.")
            return earlier
        return None
