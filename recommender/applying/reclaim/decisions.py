"""What `reclaim` does with one workload. Nothing here writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum

from models.kube.gitops import managed_by
from models.kube.objects import controller_of, has_ended, is_finished, is_terminating, labels_of
from models.kube.opt_outs import STOP_IDLE_AFTER_ANNOTATION, opt_out_of
from models.kube.placement import QUEUE_LABEL
from recommender.applying.objects import Owner
from recommender.applying.reclaim.candidates import LiveWorkload
from recommender.applying.reclaim.fresh_check import WITHOUT_GPU, FreshCheck
from recommender.applying.reclaim.marks import Mark
from recommender.applying.scalers import Scalers
from recommender.applying.session import Session
from recommender.formats import words
from recommender.store.sent_notices import stop_key

_OLDEST_WARNING = timedelta(days=90)


class Action(StrEnum):
    LEAVE = "leave"  # and take back any warning
    TELL = "tell"  # an Event only: it will not be stopped
    WARN = "warn"
    WAIT = "wait"
    STOP = "stop"


@dataclass(frozen=True)
class Decision:
    action: Action
    why: str = ""


@dataclass(frozen=True)
class Judge:
    session: Session
    grace: timedelta
    fresh_check: FreshCheck
    delivered: Mapping[str, datetime] | None = None  # what `notify` has sent; None where it is not set up

    def decide(self, workload: LiveWorkload) -> Decision:
        """The only way to a stop: opted in, idle, able to start again, warned, overdue and checked afresh."""
        if workload.idle_limit is None:
            return Decision(Action.LEAVE, f"It has no annotation {STOP_IDLE_AFTER_ANNOTATION}.")
        if why := _reason_to_leave(workload, workload.idle_limit):
            return Decision(Action.LEAVE, why)
        if any(entry.observed.works_on_cpu for entry in workload.candidate.entries):
            return Decision(Action.TELL, WITHOUT_GPU)
        if why := self._reason_only_to_warn(workload.owner):
            idle = words.length(workload.candidate.idle.total_seconds())
            return Decision(Action.TELL, f"Its GPU has been idle for {idle}; please release it. {why}")
        if (mark := workload.mark) is None:
            return Decision(Action.WARN)
        if datetime.now(UTC) < mark.stop_at:
            return Decision(Action.WAIT)
        if why := self._not_told(workload.owner, mark):
            return Decision(Action.WAIT, why)
        if why := self._reason_to_cancel(workload, mark, workload.idle_limit):
            return Decision(Action.LEAVE, why)
        return Decision(Action.STOP)

    def _not_told(self, owner: Owner, mark: Mark) -> str | None:
        """The grace period runs from when the owner heard, which may be long after the warning."""
        if self.delivered is None:
            return None
        if (
            at := self.delivered.get(stop_key(owner.namespace, owner.kind.kind, owner.name, mark.stop_at))
        ) is None:
            return "Its warning has not been delivered. Make a new report, and run `recommend notify`."
        if datetime.now(UTC) < at + self.grace:
            return f"Its warning was delivered late, so it has until {words.moment(at + self.grace)}."
        return None

    def _reason_to_cancel(self, workload: LiveWorkload, mark: Mark, idle_limit: timedelta) -> str | None:
        """Everything that calls off a stop that is due. Prometheus comes last, so its answer is freshest."""
        if (mark.warned_at or mark.stop_at) < datetime.now(UTC) - _OLDEST_WARNING:
            return f"Its warning is more than {_OLDEST_WARNING.days} days old."
        if mark.warned_at and _started_since(self.session, workload.owner, mark.warned_at):
            return "It has started a pod since the warning."
        warned_at = mark.warned_at or mark.stop_at - self.grace
        return self.fresh_check.objection(workload.candidate, idle_limit, warned_at)

    def _reason_only_to_warn(self, owner: Owner) -> str | None:
        """A stop that could not be undone, would lose data, or would not last."""
        stop, document = owner.kind.stop, owner.document
        if stop is None or stop.final:
            return f"A {owner.kind.kind} cannot be stopped and started again, and nothing is deleted."
        if parent := controller_of(document):
            return f"It belongs to {parent['kind']} {parent['name']}, which would start it again."
        if QUEUE_LABEL in labels_of(document) and stop.path[-1] == "suspend":
            return "Kueue manages it, and would resume it."
        if owner.spec("persistentVolumeClaimRetentionPolicy", "whenScaled") == "Delete":
            return "Scaling it down would delete its volumes."
        if stop.path[-1] == "replicas" and Scalers(self.session, owner, ()).set_replicas:
            return "An autoscaler sets its replicas."
        # These tools put back what a manifest states, and leave an added annotation alone.
        tool = managed_by(document) if stop.path[0] == "spec" else None
        if tool and "gitops" not in self.session.allowed:
            return f"{tool} manages it, and would start it again. To stop it even so, add --allow-gitops."
        return None


def is_running(owner: Owner) -> bool:
    document = owner.document
    return not (owner.kind.is_stopped(document) or is_finished(document) or is_terminating(document))


def _reason_to_leave(workload: LiveWorkload, idle_limit: timedelta) -> str | None:
    owner, idle = workload.owner, workload.candidate.idle
    templates = (container.pod for container in owner.kind.containers(owner.document))
    if opt_out := opt_out_of([owner.document, *templates, workload.namespace]):
        return f"It is under the annotation {opt_out}."
    if not is_running(owner):
        return "It is not running."
    if not idle:
        return "The report does not show all of its GPUs as idle."
    if idle < idle_limit:
        seen, needed = (words.length(span.total_seconds()) for span in (idle, idle_limit))
        return f"It has been idle for {seen}, and {STOP_IDLE_AFTER_ANNOTATION} is {needed}."
    return None


def _started_since(session: Session, owner: Owner, warned_at: datetime) -> bool:
    """A pod that is this new may have no telemetry yet. A copy of a warned workload has such pods too."""
    pods = (pod for pod in owner.pods(session.client) if not has_ended(pod))
    return any(datetime.fromisoformat(pod["metadata"]["creationTimestamp"]) > warned_at for pod in pods)
