"""Decides whether an idle workload is left alone, warned or stopped.

The warning is two annotations on the workload, never on a pod template, so it restarts nothing. Kubeflow's
controller copies a Notebook's annotations only into a StatefulSet that it creates. KServe would start a new
revision, but a model server is never warned.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from models.actions.effects import advance
from models.actions.hub_stops import Hubs, SeeServerStopped, begin_server_stop
from models.actions.idle_candidates import Candidate
from models.actions.steps import Announce, Step, Subject
from models.actions.stopping import WARNED_AT_ANNOTATION, WARNED_EVENT, announcement, begin_stop, with_warning
from models.actions.view import View
from models.actions.workloads import WorkloadObject, find_workload
from models.durations import parse_duration
from models.kube.hubs import HubServers
from models.kube.kinds import find_kind
from models.kube.objects import time_at, uid_of
from models.kube.opt_outs import (
    STOP_AT_ANNOTATION,
    STOP_IDLE_AFTER_ANNOTATION,
    annotation_text,
    annotation_time,
    snooze_words,
)
from models.kube.users import last_activity, ways_to_call
from models.outcomes import Phase
from models.refusals import Code, Refusal
from models.wording import length, moment

_OLDEST_WARNING = timedelta(days=90)
_UNDELIVERED = (
    "its warning, which has not been delivered (`reconcile` sends it, as does `notify` from a new report "
    "with the same --store)"
)
_DELIVER = "Set a route to its owner; or do without, by --warn-by-event or the policy's warn_by_event."


@dataclass(frozen=True)
class StopIdle:
    """The only way to a stop: opted in, idle, able to start again, warned, overdue and checked afresh."""

    candidate: Candidate
    grace: timedelta
    check_afresh: Callable[[Candidate, timedelta, datetime], Refusal | None]
    """Asks Prometheus why it must not be stopped, given its idle limit and the time of its warning."""
    delivered_at: Callable[[Candidate, datetime], datetime | None] | None
    """Tells when the warning of a stop at that time reached its owner. None where the Event is enough."""
    hubs: Hubs
    required: bool = False

    @property
    def subject(self) -> Subject:
        return Subject("stop-idle", self.candidate.namespace, self.candidate.kind, self.candidate.name)

    def decide(self, view: View) -> Step:
        stopping = SeeServerStopped(self.hubs, self.candidate.namespace, self.candidate.name)
        if self.candidate.kind == "Pod" and stopping.is_open:
            return stopping.decide(view)
        workload = self._read(view)
        if (work := workload.journal.work) and work.action == "stop-idle":
            return advance(workload, work)
        stop_at = annotation_time(workload.document, STOP_AT_ANNOTATION)
        idle_limit = _idle_limit(workload)
        if why := self._reason_to_leave(workload, idle_limit):
            return self._spare(workload, why, tell=False)
        if (hub := self._hub()) and hub.unavailable:  # as with Prometheus down, any warning stays
            return Step(self.subject, Phase.FAILED, reason=hub.unavailable)
        if why := self._reason_only_to_warn(workload):
            if why.clears_soon and stop_at:
                return Step(self.subject, Phase.WAITING, waits_for="its disruption budget to recover")
            return self._spare(workload, why, tell=True)
        if stop_at is None or idle_limit is None or self._is_put_off_too_far(workload, stop_at):
            return self._warn(workload)  # also where `stop-at` is no time
        if waiting := self._waiting(workload, stop_at):
            return waiting
        warned_at = annotation_time(workload.document, WARNED_AT_ANNOTATION)  # none if another set `stop-at`
        if why := self._reason_to_cancel(workload, stop_at, warned_at, idle_limit):
            return self._spare(workload, why, tell=False)
        if hub := self._hub(afresh=True):
            return self._stop_server(workload, hub, warned_at or stop_at - self.grace)
        return begin_stop(workload, self.candidate.gpu_model)

    def _hub(self, *, afresh: bool = False) -> HubServers | None:
        """Returns the servers of the hub that may run it, if it is a bare pod."""
        is_pod = self.candidate.kind == "Pod"
        return self.hubs.servers(self.candidate.namespace, afresh=afresh) if is_pod else None

    def _stop_server(self, pod: WorkloadObject, hub: HubServers, warned_at: datetime) -> Step:
        if (server := hub.server_in(pod.name)) is None:
            return Step(self.subject, Phase.FAILED, reason=hub.objection(pod.name))
        if server.last_activity and server.last_activity > warned_at:
            why = Refusal(Code.IN_USE, f"It was last used at {moment(server.last_activity)} UTC.")
            return self._spare(pod, why, tell=False)
        candidate = self.candidate
        return begin_server_stop(self.hubs, pod, server, candidate.entries[0].owner, candidate.gpu_model)

    def _read(self, view: View) -> WorkloadObject:
        candidate = self.candidate
        if any(entry.model_server for entry in candidate.entries):
            raise Refusal(Code.MODEL_SERVER, "A model server should sleep or share a card, not stop.")
        if (kind := find_kind(view.kinds, candidate.kind, candidate.api_group)) is None:
            fix = "Describe it under [[kinds]] in the settings."
            raise Refusal(Code.CANNOT_STOP, f"{candidate.kind} is not a kind that is known.", fix)
        if (workload := find_workload(view, kind, candidate.namespace, candidate.name)) is None:
            raise Refusal(Code.GONE, "It no longer exists.")
        reported = {entry.target.uid for entry in candidate.entries if entry.target and entry.target.uid}
        if reported - {uid_of(workload.document)}:
            cause = "It is not the object that the report measured."
            raise Refusal(Code.CHANGED_SINCE_REPORT, cause, "Make a new report of this cluster.")
        return workload

    def _reason_to_leave(self, workload: WorkloadObject, idle_limit: timedelta | None) -> Refusal | None:
        idle = self.candidate.idle
        if not workload.kind.is_running(workload.document):
            return Refusal(Code.NOT_RUNNING, "It is not running.")
        if idle_limit is None:
            fix = f"To opt in, annotate a workload or its namespace {STOP_IDLE_AFTER_ANNOTATION}: 24h."
            return Refusal(Code.NOT_OPTED_IN, f"It has no annotation {STOP_IDLE_AFTER_ANNOTATION}.", fix)
        for why in workload.situation().objections("stop"):
            if why.code == Code.IGNORED:
                return Refusal(why.code, why.cause)
        if self.candidate.in_use:
            return None  # its owner is told
        if not idle:
            return Refusal(Code.IN_USE, "The report does not show all of its GPUs as idle.")
        for what, at in _live_signs(workload, self._hub(), self.candidate.reported_at):
            if workload.view.now - at < idle_limit:
                return Refusal(Code.IN_USE, f"{what} at {moment(at)} UTC.")
        if idle < idle_limit:
            seen, needed = (length(span.total_seconds()) for span in (idle, idle_limit))
            return Refusal(
                Code.IN_USE,
                f"It is known to be unused for {seen}, and its limit is {needed}.",
            )
        return None

    def _reason_only_to_warn(self, workload: WorkloadObject) -> Refusal | None:
        if self.candidate.in_use:
            return self.candidate.in_use
        view, failure = workload.view, workload.journal.failures.get("stop-idle")
        objections = (
            *workload.situation(hub=self._hub()).objections("stop"),
            *_callers(workload),
            *(failure.back_off(view.now) if failure else ()),
        )
        for why in view.standing(objections):
            cause = f"Its GPU has been idle for {self._idle_length}; please release it. {why.cause}"
            return Refusal(why.code, cause, why.fix, why.clears_soon, why.retry_at)
        return None

    def _is_put_off_too_far(self, workload: WorkloadObject, stop_at: datetime) -> bool:
        """Tells whether a later `stop-at` would get round the cap on snoozes."""
        cap = workload.max_snooze
        return cap is not None and stop_at > self._earliest_stop(workload.view.now) + cap

    def _earliest_stop(self, now: datetime) -> datetime:
        return (now + self.grace + timedelta(microseconds=999_999)).replace(microsecond=0)  # never sooner

    def _waiting(self, workload: WorkloadObject, stop_at: datetime) -> Step | None:
        """Says what a stop still waits for. The grace period runs from when the owner heard of it."""
        now, why = workload.view.now, None
        if now < stop_at:
            waits_for = f"its grace period, which ends at {moment(stop_at)} UTC"
        elif self.delivered_at is None:
            return None
        elif (heard := self.delivered_at(self.candidate, stop_at)) is None:
            why = Refusal(
                Code.UNDELIVERED, "Its stop is due, but no message has reached its owner.", _DELIVER
            )
            waits_for = _UNDELIVERED
        elif now < heard + self.grace:
            waits_for = f"{moment(heard + self.grace)} UTC, since its warning was delivered late"
        else:
            return None
        said = self._warning(workload, stop_at)  # an Event expires, or a killed run never sent it
        return Step(self.subject, Phase.WAITING, writes=[said], reason=why, waits_for=waits_for)

    def _reason_to_cancel(
        self, workload: WorkloadObject, stop_at: datetime, warned_at: datetime | None, idle_limit: timedelta
    ) -> Refusal | None:
        """Finds what calls off a stop that is due. Prometheus comes last, so that its answer is freshest."""
        if (warned_at or stop_at) < workload.view.now - _OLDEST_WARNING:
            return Refusal(Code.OLD_WARNING, f"Its warning is more than {_OLDEST_WARNING.days} days old.")
        # A pod that is this new may have no telemetry yet. A copy of a warned workload has such pods too.
        if warned_at and any(start > warned_at for start in _pod_starts(workload)):
            return Refusal(Code.IN_USE, "It has started a pod since the warning.")
        return self.check_afresh(self.candidate, idle_limit, warned_at or stop_at - self.grace)

    @property
    def _idle_length(self) -> str:
        return length(self.candidate.idle.total_seconds())

    def _warning(self, workload: WorkloadObject, stop_at: datetime) -> Announce:
        keep = "use it" if self._hub() else f"use the GPU or annotate it {snooze_words(workload.max_snooze)}"
        message = (
            f"Its GPU has been idle for {self._idle_length}. It will be stopped after "
            f"{moment(stop_at)} UTC, and unsaved state lost. To keep it, {keep}."
        )
        return Announce(workload.document, WARNED_EVENT, message, stop_at)

    def _warn(self, workload: WorkloadObject) -> Step:
        now = workload.view.now
        stop_at = self._earliest_stop(now)
        said = self._warning(workload, stop_at)
        writes = [*workload.save(workload.journal, with_warning(workload.document, stop_at, now)), said]
        return Step(self.subject, Phase.ANNOUNCED, f"Warned: {said.message}", writes, starts="warning")

    def _spare(self, workload: WorkloadObject, why: Refusal, *, tell: bool) -> Step:
        """Takes back the warning if there is one, and otherwise at most tells the owner by an Event."""
        document, stop = workload.document, workload.stop_in_force
        if stop_at := annotation_time(document, STOP_AT_ANNOTATION):
            unwarn = workload.save(workload.journal, with_warning(document, None, None))
            if stop:  # Kueue has stopped it, and no run came in time to see that
                return Step(self.subject, Phase.DONE, "Stopped.", [announcement(workload, stop), *unwarn])
            said = Announce(document, "StopCancelled", f"It will not be stopped. {why.cause}", stop_at)
            return Step(self.subject, Phase.CANCELLED, writes=[said, *unwarn], reason=why)
        today = workload.view.now.replace(hour=0, minute=0, second=0, microsecond=0)
        writes = [Announce(document, "GpuIdle", why.cause, today)] if tell else []
        if stop:  # a killed run may not have said so
            writes = [announcement(workload, stop)]
        return Step(self.subject, Phase.REFUSED, writes=writes, reason=why)


def _live_signs(
    workload: WorkloadObject, hub: HubServers | None, reported_at: datetime | None
) -> Iterator[tuple[str, datetime]]:
    """Yields the signs of use that the live objects show before any metric does, each with its time."""
    if typed_at := (hub and hub.last_activity(workload.name)) or last_activity(workload.document):
        yield "It was last used", typed_at
    if stop := workload.journal.stop:  # it runs, so somebody has started it since
        yield "It was started again", max((stop.at, *_pod_starts(workload)))
    yield from (("It started a pod", at) for at in _pod_starts(workload) if reported_at and at > reported_at)


def _pod_starts(workload: WorkloadObject) -> Iterator[datetime]:
    return filter(None, (time_at(pod, "metadata", "creationTimestamp") for pod in workload.pods))


def _callers(workload: WorkloadObject) -> Iterator[Refusal]:
    """Yields the ways in which others can call it now, since a Service may be newer than the report."""
    if (services := workload.view.core("services", workload.namespace)) is None:
        cause = "This account cannot list Services, and others may call it through one."
        yield Refusal(Code.UNCHECKED, cause, "Ask an admin for that permission.")
    pods = [*workload.pods, *(container.pod for container in workload.containers)]
    for way in ways_to_call(workload.kind, workload.document, pods, services or ()):
        yield Refusal(Code.IN_USE, f"Others can call it through {way}, and nothing would start it again.")


def _idle_limit(workload: WorkloadObject) -> timedelta | None:
    """Reads the workload's `stop-idle-after`, or else its namespace's. It is None where nothing opts in.

    Where the policy opts in, an annotation can only shorten its limit, and a miswritten one is passed over.
    """
    if (namespace := workload.namespace_object) is None:
        cause = "Its namespace cannot be read, so a snooze there would be missed."
        raise Refusal(Code.UNCHECKED, cause, "Ask an admin for the right to get that namespace.")
    policy = workload.view.options.policy
    longest = policy.stop_idle_after if policy.covers(workload.namespace) else None
    for whose, holder in (("Its", workload.document), ("Its namespace's", namespace)):
        if text := annotation_text(holder, STOP_IDLE_AFTER_ANNOTATION):
            try:
                return min(timedelta(seconds=parse_duration(text)), longest or timedelta.max)
            except ValueError as error:
                if longest is None:
                    cause = f'{whose} annotation {STOP_IDLE_AFTER_ANNOTATION}: "{text[:40]}" is a mistake.'
                    raise Refusal(Code.BAD_ANNOTATION, cause, f"Remove it, or {error}.") from error
    return longest
