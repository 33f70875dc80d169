"""The one rule for whether a container's state shows harm.

The engine asks it of new pods, the webhook of resized runs, and `status` and sizing of what metrics
recorded of the same states.
"""

from datetime import datetime

from models.kube.objects import container_statuses, node_of, pod_name, time_at
from models.refusals import Code, Refusal
from models.values import Json, dig
from models.wording import duration

OOM_REASON = "OOMKilled"
UNSCHEDULABLE_SECONDS = 3600  # a new pod with no node for this long is not about to get one
LOOP_REASONS = ("CrashLoopBackOff", "RunContainerError")


def harm_in_state(*states: Json | None) -> Code | None:
    """Tells what has gone wrong with a container, from its present state and any earlier ones."""
    if any(dig(state, "terminated", "reason") == OOM_REASON for state in states):
        return Code.OOM_KILLED
    looping = any(dig(state, "waiting", "reason") in LOOP_REASONS for state in states)
    return Code.CRASH_LOOPING if looping else None


def harm_to_pod(pod: Json, since: datetime | None = None) -> Refusal | None:
    """Tells what has gone wrong with a pod. With `since`, an exit before that time does not count."""
    statuses = container_statuses(pod)
    if dig(pod, "status", "phase") == "Failed" and since and not any(_exited(s, since) for s in statuses):
        return None
    for status in statuses:
        if since and status.get("ready") and not _exited(status, since):
            continue
        if code := harm_in_state(status.get("state"), status.get("lastState")):
            what = "was OOM-killed" if code == Code.OOM_KILLED else "is in a crash loop"
            return Refusal(code, f"Container {status['name']} of pod {pod_name(pod)} {what}.")
    if dig(pod, "status", "phase") == "Failed":
        reason = dig(pod, "status", "reason") or "it exited with an error"
        return Refusal(Code.POD_FAILED, f"Pod {pod_name(pod)} failed ({reason}).")
    return None


def never_scheduled(pod: Json, now: datetime) -> Refusal | None:
    """Tells of a pod that has found no node for too long."""
    created = time_at(pod, "metadata", "creationTimestamp") or now
    if node_of(pod) or (seconds := (now - created).total_seconds()) < UNSCHEDULABLE_SECONDS:
        return None
    return Refusal(Code.NO_ROOM, f"Pod {pod_name(pod)} has waited {duration(seconds)} for a node.")


def _exited(status: Json, since: datetime) -> bool:
    exits = (time_at(status, state, "terminated", "finishedAt") for state in ("state", "lastState"))
    return any(at >= since.replace(microsecond=0) for at in exits if at)
