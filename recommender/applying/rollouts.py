"""Watches the pods of a change until they are ready, or until it is clear that they will not be."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from collectors.kube.client import ApiError
from models.kube.lifecycle import has_seen_spec
from models.kube.objects import (
    condition,
    container_statuses,
    has_ended,
    is_ready,
    labels_of,
    node_of,
    pod_name,
)
from models.resize.edits import Edit, applies, holds
from models.values import Json, dig
from recommender.applying.capacity import edits_of
from recommender.applying.in_place import granted, infeasible
from recommender.applying.objects import Owner
from recommender.applying.refusals import reverted
from recommender.applying.session import Session, StopRun, polls

_LOG = logging.getLogger(__name__)


class Reverted(StopRun):
    """Something put the old values back. Rolling back would only add a restart."""


@dataclass(frozen=True)
class RolloutWatch:
    """`owner` and `earlier` are the object and its pods before the change."""

    session: Session
    owner: Owner
    edits: Sequence[Edit]
    earlier: Sequence[Json]
    in_place: bool = False

    def failure(self, settle_seconds: float) -> str | None:
        """None once the new pods are ready and have stayed so. The timeout starts anew with each one."""
        most_ready, since, waiting = 0, None, ""
        while True:
            for _ in polls(self.session.timeout_seconds + settle_seconds):
                owner, pods = self._look()
                new = [pod for pod in pods if self._is_new(pod)]
                if harm := next(filter(None, map(self._harm, new)), None) or self._given_up(owner):
                    return harm
                if self._complete(owner, pods):
                    since = since or time.monotonic()
                    if time.monotonic() - since >= (settle_seconds if pods else 0):
                        return None
                else:
                    since, waiting = None, _why_waiting(owner, new)
                if (count := sum(map(is_ready, new))) > most_ready:
                    most_ready = count
                    _LOG.info("%s: %d of its new pods ready.", owner.title, count)
                    break
            else:
                timeout = f"it timed out after {self.session.timeout_seconds:g} s without progress{waiting}"
                return None if since else timeout

    def settled(self) -> bool:
        return self._complete(*self._look())

    def _look(self) -> tuple[Owner, list[Json]]:
        owner = self.owner.reread(self.session.client)
        if not self.in_place and reverted(owner, self.edits):
            raise Reverted("Something reverted the change while it rolled out.")
        pods = owner.pods(self.session.client)
        return owner, [pod for pod in pods if edits_of(owner, pod, self.edits)]

    def _has_edits(self, pod: Json) -> bool:
        """Admission may fill in a value that was removed, so there it is enough that the old one is gone."""
        kind = self.session.kinds["Pod"]
        return all(
            not holds(kind, pod, edit.reversed()) if edit.after is None else holds(kind, pod, edit)
            for edit in edits_of(self.owner, pod, self.edits)
            if applies(kind, pod, edit)
        )

    @cached_property
    def _earlier_by_uid(self) -> dict[str, Json]:
        return {old["metadata"]["uid"]: old for old in self.earlier}

    @cached_property
    def _earlier_revisions(self) -> set[str | None]:
        return {_revision(old) for old in self.earlier}

    def _before(self, pod: Json) -> Json | None:
        return self._earlier_by_uid.get(pod["metadata"]["uid"])

    def _is_new(self, pod: Json) -> bool:
        """A webhook may rewrite the sizes, so a pod of a revision that was not there counts too."""
        if (before := self._before(pod)) and has_ended(before):
            return False
        known = self._earlier_revisions
        return self._has_edits(pod) or (not self.in_place and bool(known) and _revision(pod) not in known)

    def _harm(self, pod: Json) -> str | None:
        if dig(pod, "status", "phase") == "Failed":
            return f"pod {pod_name(pod)} failed ({dig(pod, 'status', 'reason') or 'it exited with an error'})"
        before = self._before(pod) or {}
        restarts = {status["name"]: status.get("restartCount") for status in container_statuses(before)}
        for status in container_statuses(pod):
            if status.get("ready") and status.get("restartCount") == restarts.get(status["name"]):
                continue  # its last exit was before the change
            where = f"container {status['name']} of pod {pod_name(pod)}"
            if any(
                dig(status, state, "terminated", "reason") == "OOMKilled" for state in ("state", "lastState")
            ):
                return f"{where} was OOM-killed"
            if dig(status, "state", "waiting", "reason") == "CrashLoopBackOff":
                return f"{where} is in a crash loop"
        return infeasible(pod) if self.in_place else None

    def _given_up(self, owner: Owner) -> str | None:
        progress = condition(owner.document, "Progressing")
        fresh = progress != condition(self.owner.document, "Progressing")
        if fresh and progress.get("reason") == "ProgressDeadlineExceeded" and not self.in_place:
            return "it timed out at its own progress deadline"
        return None

    def _complete(self, owner: Owner, pods: Sequence[Json]) -> bool:
        running = [pod for pod in pods if not has_ended(pod)]
        if self.in_place:
            return all(granted(pod, self.edits) for pod in running if self._before(pod))
        if owner.kind.rollout.updated:
            return owner.kind.rollout.is_complete(owner.document)
        resizing = [edit for edit in self.edits if edit.area != "field"]  # a scale to zero may leave no pod
        had_pods = any(not has_ended(pod) and edits_of(owner, pod, resizing) for pod in self.earlier)
        return all(self._is_new(pod) and is_ready(pod) for pod in running) and (bool(running) or not had_pods)


def await_rollout(session: Session, owner: Owner) -> Owner:
    """The owner once its rollout has finished, has been given up, or has outlasted the timeout."""
    _LOG.info("Waiting for the rollout of %s.", owner.title)
    for _ in polls(session.timeout_seconds):
        owner = owner.reread(session.client)
        given_up = condition(owner.document, "Progressing").get("status") == "False"
        if given_up or not owner.rolling:
            break
    return owner


def _revision(pod: Json) -> str | None:
    return labels_of(pod).get("pod-template-hash") or labels_of(pod).get("controller-revision-hash")


def _why_waiting(owner: Owner, new: Sequence[Json]) -> str:
    problems = [condition(owner.document, "ReplicaFailure").get("message")]
    for pod in (pod for pod in new if not is_ready(pod)):
        problems.append(
            f"pod {pod_name(pod)}: {condition(pod, 'PodScheduled').get('message') or 'not ready'}"
        )
    return next((f" ({problem.rstrip('.')})" for problem in problems if problem), "")


def release_stuck_pods(
    session: Session, owner: Owner, taken_back: Sequence[Edit] = (), *, only_failing: bool = False
) -> list[str]:
    """Evicts a StatefulSet's pods that never became ready with sizes or flags that its template lacks now.

    Its controller waits for such a pod for ever, even after the template is put back. `only_failing` is
    for when no record shows that the sizes were ours: then a pod that may just be slow to start is left.
    """
    if not owner.kind.rollout.waits_for_broken_pods or not owner.rolls:
        return []
    for _ in polls(min(session.timeout_seconds, 30)):
        owner = owner.reread(session.client)
        if has_seen_spec(owner.document):
            break
    sizes = {container.name: container.size() for container in owner.kind.containers(owner.document)}
    notes, flags_put_back = [], [edit.reversed() for edit in taken_back if edit.area == "flag"]
    for pod in owner.pods(session.client):
        resized = not all(holds(session.kinds["Pod"], pod, edit) for edit in flags_put_back) or any(
            sizes.get(container.name) != container.size()
            for container in session.kinds["Pod"].containers(pod)
        )
        if is_ready(pod) or not resized or _revision(pod) in (None, owner.status("updateRevision")):
            continue
        held_back = owner.kind.rollout.partition(owner.document)
        ordinal = pod["metadata"]["name"].rpartition("-")[2]
        crashed = any(status.get("restartCount") for status in container_statuses(pod))
        if (ordinal.isdecimal() and int(ordinal) < held_back) or (
            only_failing and node_of(pod) and not crashed
        ):
            continue
        try:
            evicted = session.client.evict(pod)
        except ApiError:
            evicted = False
        by_hand = f"kubectl delete pod -n {owner.namespace} {pod['metadata']['name']}"
        notes.append(
            f"Pod {pod_name(pod)} was stuck" + (", and is replaced." if evicted else f". Run: {by_hand}")
        )
    return notes
