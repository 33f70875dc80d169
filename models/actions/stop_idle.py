"""Decides whether an idle workload is left alone, warned or stopped.

The warning is two annotations on the workload, never on a pod template, so it restarts nothing. Kubeflow's
controller copies a Notebook's annotations only into a StatefulSet that it creates. KServe would start a new
revision, but a model server is never warned.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from models.actions.effects import advance, stop_announcement
from models.actions.steps import Announce, Step, Subject, Write
from models.actions.view import View
from models.actions.workloads import WorkloadObject, find_workload
from models.durations import parse_duration
from models.kube.kinds import find_kind
from models.kube.objects import node_of, time_at, timestamp, uid_of
from models.kube.opt_outs import (
    IGNORE_UNTIL_ANNOTATION,
    STOP_AT_ANNOTATION,
    STOP_IDLE_AFTER_ANNOTATION,
    annotation_text,
    annotation_time,
)
from models.kube.users import last_activity, ways_to_call
from models.outcomes import Phase
from models.refusals import Code, Refusal
from models.report import IdleObject, Recommendation, Report, SignOfUse
from models.resize.journal import StopRecord, Work
from models.values import Json, dig, put
from models.wording import length, moment

WARNED_AT_ANNOTATION = "gpu-rightsizer/warned-at"

_SIGNS: dict[SignOfUse, str] = {
    "cpu": "Its GPU is idle, but its CPU is at work. Restart it without the GPU.",
    "activity": "Its GPU is idle, but it has been used lately. Restart it without the GPU, if it needs none.",
    "callers": "Others can call it, and nothing would start it again for them. Let it sleep or share a card.",
    "comes-back": "It has worked again after a pause about this long. Let it sleep or share a card.",
}
_OLDEST_WARNING = timedelta(days=90)


@dataclass(frozen=True)
class Candidate:
    """One object, with the report's entries for its containers. Each run of a pool is one candidate."""

    namespace: str
    kind: str
    api_group: str | None
    name: str
    entries: tuple[Recommendation, ...]
    reported_at: datetime | None = None

    @cached_property
    def _seen(self) -> list[IdleObject]:
        """What each of its containers with a GPU showed."""
        holders = (entry for entry in self.entries if entry.current.gpu and not entry.init)
        busy = IdleObject(name=self.name)
        return [
            next((each for each in entry.idle_objects if each.name == self.name), busy) for entry in holders
        ]

    @property
    def idle(self) -> timedelta:
        """For how long nothing has shown use; zero unless all of its GPUs are idle."""
        return timedelta(hours=min((each.unused_hours for each in self._seen), default=0))

    @property
    def in_use(self) -> Refusal | None:
        """Says what shows that it is in use though its GPU is idle."""
        sign = next(filter(None, (each.sign_of_use for each in self._seen)), None)
        return Refusal(Code.IN_USE, _SIGNS[sign]) if sign else None


def candidates_of(report: Report, namespaces: Sequence[str]) -> list[Candidate]:
    """Lists those that have an idle GPU or a warning, the longest idle first."""
    grouped: dict[tuple[str, str, str | None, str], list[Recommendation]] = defaultdict(list)
    idle = set()
    for entry in report.recommendations:
        if not namespaces or entry.namespace in namespaces:
            idle |= {(entry.namespace, entry.kind, entry.api_group, each.name) for each in entry.idle_objects}
            for name in entry.pool.members if entry.pool else (entry.name,):
                grouped[entry.namespace, entry.kind, entry.api_group, name].append(entry)
    found = [
        Candidate(*key, tuple(entries), report.generated_at)
        for key, entries in grouped.items()
        if key in idle
    ]
    return sorted(found, key=lambda each: (-each.idle, each.kind, each.namespace, each.name))


@dataclass(frozen=True)
class StopIdle:
    """The only way to a stop: opted in, idle, able to start again, warned, overdue and checked afresh."""

    candidate: Candidate
    grace: timedelta
    check_afresh: Callable[[Candidate, timedelta, datetime], Refusal | None]
    """Asks Prometheus why it must not be stopped, given its idle limit and the time of its warning."""
    delivered_at: Callable[[Candidate, datetime], datetime | None] | None
    """Tells when the warning of a stop at that time reached its owner. None where the Event is enough."""
    required: bool = False

    @property
    def subject(self) -> Subject:
        return Subject("stop-idle", self.candidate.namespace, self.candidate.kind, self.candidate.name)

    def decide(self, view: View) -> Step:
        workload = self._read(view)
        if (work := workload.journal.work) and work.action == "stop-idle":
            return advance(workload, work)
        stop_at = annotation_time(workload.document, STOP_AT_ANNOTATION)
        idle_limit = _idle_limit(workload)
        if why := self._reason_to_leave(workload, idle_limit):
            return self._spare(workload, why, tell=False)
        if why := self._reason_only_to_warn(workload):
            if why.clears_soon and stop_at:
                return Step(self.subject, Phase.WAITING, waits_for="its disruption budget to recover")
            return self._spare(workload, why, tell=True)
        if stop_at is None or idle_limit is None:  # also where `stop-at` is no time
            return self._warn(workload)
        if waits_for := self._awaited(view, stop_at):
            said = self._warning(workload, stop_at)  # an Event expires, or a killed run never sent it
            return Step(self.subject, Phase.WAITING, writes=[said], waits_for=waits_for)
        if why := self._reason_to_cancel(workload, stop_at, idle_limit):
            return self._spare(workload, why, tell=False)
        return self._stop(workload)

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
        for what, at in _live_signs(workload, self.candidate.reported_at):
            if workload.view.now - at < idle_limit:
                return Refusal(Code.IN_USE, f"{what} at {moment(at)} UTC.")
        if idle < idle_limit:
            seen, needed = (length(span.total_seconds()) for span in (idle, idle_limit))
            return Refusal(
                Code.IN_USE,
                f"It is known to be unused for {seen}, and {STOP_IDLE_AFTER_ANNOTATION} is {needed}.",
            )
        return None

    def _reason_only_to_warn(self, workload: WorkloadObject) -> Refusal | None:
        if self.candidate.in_use:
            return self.candidate.in_use
        view, failure = workload.view, workload.journal.failures.get("stop-idle")
        objections = (
            *workload.situation().objections("stop"),
            *_callers(workload),
            *(failure.back_off(view.now) if failure else ()),
        )
        for why in view.standing(objections):
            cause = f"Its GPU has been idle for {self._idle_length}; please release it. {why.cause}"
            return Refusal(why.code, cause, why.fix, why.clears_soon, why.retry_at)
        return None

    def _awaited(self, view: View, stop_at: datetime) -> str | None:
        """Says what a stop still waits for. The grace period runs from when the owner heard of it."""
        if view.now < stop_at:
            return f"its grace period, which ends at {moment(stop_at)} UTC"
        if self.delivered_at is None:
            return None
        if (heard := self.delivered_at(self.candidate, stop_at)) is None:
            return (
                "its warning, which has not been delivered (make a new report, and run `recommend notify` "
                "with the same --store; or add --warn-by-event)"
            )
        if view.now < heard + self.grace:
            return f"{moment(heard + self.grace)} UTC, since its warning was delivered late"
        return None

    def _reason_to_cancel(
        self, workload: WorkloadObject, stop_at: datetime, idle_limit: timedelta
    ) -> Refusal | None:
        """Finds what calls off a stop that is due. Prometheus comes last, so that its answer is freshest."""
        warned_at = annotation_time(workload.document, WARNED_AT_ANNOTATION)  # none if another set `stop-at`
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
        message = (
            f"Its GPU has been idle for {self._idle_length}. It will be stopped after "
            f"{moment(stop_at)} UTC, and unsaved state lost. To keep it, use the GPU or annotate it "
            f"{IGNORE_UNTIL_ANNOTATION}: YYYY-MM-DD."
        )
        return Announce(workload.document, "StopScheduled", message, stop_at)

    def _warn(self, workload: WorkloadObject) -> Step:
        now = workload.view.now
        stop_at = (now + self.grace + timedelta(microseconds=999_999)).replace(microsecond=0)  # never sooner
        said = self._warning(workload, stop_at)
        writes = [*workload.save(workload.journal, _marked(workload.document, stop_at, now)), said]
        return Step(self.subject, Phase.ANNOUNCED, f"Warned: {said.message}", writes, starts="warning")

    def _spare(self, workload: WorkloadObject, why: Refusal, *, tell: bool) -> Step:
        """Takes back the warning if there is one, and otherwise at most tells the owner by an Event."""
        document, stop = workload.document, workload.journal.stop
        if stop_at := annotation_time(document, STOP_AT_ANNOTATION):
            said = Announce(document, "StopCancelled", f"It will not be stopped. {why.cause}", stop_at)
            writes: list[Write] = [said, *workload.save(workload.journal, _marked(document, None, None))]
            return Step(self.subject, Phase.CANCELLED, writes=writes, reason=why)
        today = workload.view.now.replace(hour=0, minute=0, second=0, microsecond=0)
        writes = [Announce(document, "GpuIdle", why.cause, today)] if tell else []
        if stop and stop.is_in_force(document):  # a killed run may not have said so
            writes = [stop_announcement(workload, stop.at)]
        return Step(self.subject, Phase.REFUSED, writes=writes, reason=why)

    def _stop(self, workload: WorkloadObject) -> Step:
        view, how, after = workload.view, workload.kind.stop, _marked(workload.document, None, None)
        assert how is not None  # the rule on disruptions refuses a kind that has no stop
        running, value = sum(bool(node_of(pod)) for pod in workload.pods), how.value_at(view.now)
        stop = StopRecord(
            at=view.now,
            path=how.path,
            before=dig(after, *how.path),
            after=value,
            pods=running,
            gpu_model=next(filter(None, (entry.gpu_model for entry in self.candidate.entries)), None),
        )
        put(after, how.path, value)
        deadline = view.now + view.options.patience
        work = Work(action="stop-idle", phase="verifying", since=view.now, deadline=deadline, pods=running)
        said = stop_announcement(workload, view.now)
        return Step(
            self.subject,
            Phase.VERIFYING if running else Phase.DONE,
            "" if running else f"Stopped: {said.message}",
            [
                *workload.save(workload.journal.updated(stop=stop, work=work if running else None), after),
                said,
            ],
            starts="change",
            pods=running,
            waits_for="its pods to go" if running else None,
            poll_until=deadline if running else None,
        )


def _live_signs(workload: WorkloadObject, reported_at: datetime | None) -> Iterator[tuple[str, datetime]]:
    """Yields the signs of use that the live objects show before any metric does, each with its time."""
    if typed_at := last_activity(workload.document):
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
    """Reads the workload's `stop-idle-after`, or else its namespace's. It is None where neither opts in."""
    if (namespace := workload.namespace_object) is None:
        cause = "Its namespace cannot be read, so a snooze there would be missed."
        raise Refusal(Code.UNCHECKED, cause, "Ask an admin for the right to get that namespace.")
    for whose, holder in (("Its", workload.document), ("Its namespace's", namespace)):
        if text := annotation_text(holder, STOP_IDLE_AFTER_ANNOTATION):
            try:
                return timedelta(seconds=parse_duration(text))
            except ValueError as error:
                cause = f'{whose} annotation {STOP_IDLE_AFTER_ANNOTATION}: "{text[:40]}" is a mistake.'
                raise Refusal(Code.BAD_ANNOTATION, cause, f"Remove it, or {error}.") from error
    return None


def _marked(document: Json, stop_at: datetime | None, warned_at: datetime | None) -> Json:
    """Copies the object with this warning on it, or with none."""
    after = copy.deepcopy(document)
    for name, time in ((STOP_AT_ANNOTATION, stop_at), (WARNED_AT_ANNOTATION, warned_at)):
        put(after, ("metadata", "annotations", name), timestamp(time) if time else None)
    return after
