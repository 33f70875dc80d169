"""Tells whether the pods of a change of size run as they were meant to."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from models.actions import in_place
from models.actions.pace import paces
from models.actions.workloads import WorkloadObject
from models.kube.harm import harm_to_pod
from models.kube.lifecycle import has_seen_spec
from models.kube.objects import condition, has_ended, is_ready, is_terminating, labels_of, pod_name, time_at
from models.outcomes import Action
from models.refusals import Code, Refusal
from models.resize.edits import Edit, applies, is_applied
from models.resize.journal import Rollout, Work
from models.values import Json, dig

LINGER = timedelta(seconds=15)
"""How long a command waits for an effect of which there is no sign, before it says so and ends."""


def begin_rollout(
    workload: WorkloadObject, action: Action, edits: Sequence[Edit], *, in_place: bool, by_plan: bool
) -> Work:
    """Notes what the new pods will be compared with."""
    view, pods = workload.view, _concerned(workload, edits, in_place=in_place)
    sources = (*workload.containers, *(c for pod in pods for c in view.kinds["Pod"].containers(pod)))
    edited = {edit.container for edit in edits} if pods and not in_place else set()
    rollout = Rollout(
        edits=tuple(edits),
        in_place=in_place,
        by_plan=by_plan,
        replaces=len(pods) if any(edit.area != "field" for edit in edits) else 0,  # it may scale to zero
        revisions=tuple(sorted(set(filter(None, map(_revision, pods))))),
        newest_pod=max(map(_created, workload.all_pods), default=""),
        images={
            name: tuple(sorted({c.spec["image"] for c in sources if c.name == name and "image" in c.spec}))
            for name in sorted(edited)
        },
    )
    running = [pod for pod in pods if dig(pod, "status", "phase") == "Running"]
    at_once = 1 if in_place else max(sum(pace.down_at_once for pace in paces(workload, running)), 1)
    return Work(
        action=action,
        phase="verifying",
        since=view.now,
        deadline=view.now + view.options.patience,
        pods=min(at_once, len(running)),
        rollout=rollout,
    )


def _concerned(workload: WorkloadObject, edits: Sequence[Edit], *, in_place: bool) -> list[Json]:
    """Picks the live pods that are to get the edits."""
    pods = (pod for pod in workload.pods if workload.edits_of(pod, edits))
    return [pod for pod in pods if in_place or not workload.kind.rollout.spares(workload.document, pod)]


@dataclass(frozen=True)
class RolloutState:
    """What a workload's pods show of a change that is under way."""

    workload: WorkloadObject
    work: Work
    rollout: Rollout

    @property
    def goes_back(self) -> bool:
        """Whether it is a rollback or an undo, which are never rolled back in their turn."""
        return self.work.phase == "reverting" or self.work.action == "undo"

    @cached_property
    def pods(self) -> list[Json]:
        """The live pods that the edits concern. In place, a later pod has the template's sizes instead."""
        pods = _concerned(self.workload, self.rollout.edits, in_place=self.rollout.in_place)
        skips_later = self.rollout.in_place and not self.goes_back
        return [pod for pod in pods if not (skips_later and self._started_since(pod))]

    @cached_property
    def new_pods(self) -> list[Json]:
        return [pod for pod in self.pods if self._is_new(pod)]

    @cached_property
    def last_progress(self) -> datetime:
        """When a new pod last turned ready or unready. A slow rollout so gets new time with each pod."""
        times = (time_at(condition(pod, "Ready"), "lastTransitionTime") for pod in self.new_pods)
        return max([self.work.since, *filter(None, times)])

    @property
    def deadline(self) -> datetime:
        return self.work.deadline + (self.last_progress - self.work.since)

    def _started_since(self, pod: Json) -> bool:
        return _created(pod) > self.rollout.newest_pod

    def _has_edits(self, pod: Json, *, exactly: bool) -> bool:
        """Admission adds tolerations and fills in CPU and memory that were removed, so those prove little."""
        kind = self.workload.view.kinds["Pod"]
        return all(
            not is_applied(kind, pod, edit.reversed()) if edit.after is None else is_applied(kind, pod, edit)
            for edit in self.workload.edits_of(pod, self.rollout.edits)
            if applies(kind, pod, edit) and edit.area != "tolerations"
            if exactly or edit.after is not None or edit.resource == "gpu"
        )

    def _is_new(self, pod: Json) -> bool:
        """A webhook may rewrite the sizes, so a pod of a revision that was not there counts too."""
        known = () if self.rollout.in_place else self.rollout.revisions
        return self._has_edits(pod, exactly=True) or (bool(known) and _revision(pod) not in known)

    def _has_new_code(self) -> bool:
        """Tells whether its owner has put another image in the template since the change."""
        edited = {(edit.role, edit.container) for edit in self.rollout.edits}
        return any(
            container.spec["image"] not in self.rollout.images[container.name]
            for container in self.workload.containers
            if (container.role, container.name) in edited
            if container.name in self.rollout.images and "image" in container.spec
        )

    def is_complete(self) -> bool:
        workload, rules = self.workload, self.workload.kind.rollout
        if self.rollout.in_place:
            return not self.left_to_resize() and all(map(self.runs_resized, self.pods))
        if rules.updated:
            return rules.is_complete(workload.document)
        if self.pods:
            return all(self._is_new(pod) and is_ready(pod) for pod in self.pods)
        # A server that calls itself ready with no pod, for all that time, has gone to sleep.
        asleep = is_ready(workload.document) and workload.view.now >= self.deadline
        return asleep or not (self.rollout.replaces and workload.kind.is_running(workload.document))

    def problem(self) -> Refusal | None:
        """Finds a sign that the new pods will not do: harm, another size or another image."""
        workload, edits = self.workload, self.rollout.edits
        if self.rollout.in_place and self.goes_back:
            # A container that the new size killed still shows that until its back-off ends.
            return next(filter(None, map(in_place.infeasible, self.new_pods)), None)
        for pod in workload.all_pods:
            if workload.edits_of(pod, edits) and self._is_new(pod) and not is_terminating(pod):
                since = None if self._started_since(pod) else self.work.since
                if harm := harm_to_pod(pod, since) or (self.rollout.in_place and in_place.infeasible(pod)):
                    return harm
        if self.rollout.in_place:
            return None
        rules = workload.kind.rollout
        all_replaced = rules.updated and self.is_complete()
        for pod in self.pods if all_replaced else self.new_pods:
            if not self._has_edits(pod, exactly=False):
                cause = f"Pod {pod_name(pod)} does not have the sizes that were set: something rewrites them."
                return Refusal(Code.WRONG_SIZE, cause, "Look for an operator or a webhook that sets them.")
            if not (self.goes_back or self._has_new_code()) and (other := self._other_image(pod)):
                cause = f"Pod {pod_name(pod)} came back with another image, {other}."
                return Refusal(
                    Code.WRONG_IMAGE,
                    cause,
                    "State its image in its manifest or, for KServe, its tag as runtimeVersion.",
                )
        if not self.goes_back and self._is_locked_out():
            return Refusal(Code.NOT_ADMITTED, f"It was left with no pod, waiting for {self.awaited()}.")
        progress = condition(workload.document, "Progressing")
        given_up = progress.get("reason") == "ProgressDeadlineExceeded" and has_seen_spec(workload.document)
        if given_up and (time_at(progress, "lastUpdateTime") or self.work.since) > self.work.since:
            return Refusal(Code.TIMED_OUT, f"It timed out at its own deadline, waiting for {self.awaited()}.")
        return None

    def _is_locked_out(self) -> bool:
        """Tells whether its old pods are gone, and something such as a policy keeps refusing the new ones.

        Such a policy cannot be checked in advance. Only a Deployment reports the denial; any other workload
        is rolled back at its deadline.
        """
        workload, denial = self.workload, condition(self.workload.document, "ReplicaFailure")
        since = time_at(denial, "lastTransitionTime")
        if denial.get("status") != "True" or since is None or workload.view.now < since + LINGER:
            return False
        if not all(map(has_ended, workload.all_pods)):
            return False
        # A quota refuses a pod that is made while its predecessor terminates, and then relents.
        recreates = workload.spec("strategy", "type") == "Recreate"
        return recreates or workload.view.core("resourcequotas", workload.namespace) == ()

    def _other_image(self, pod: Json) -> str | None:
        for container in self.workload.view.kinds["Pod"].containers(pod):
            meant, image = self.rollout.images.get(container.name), container.spec.get("image")
            if meant and image not in meant:
                return str(image)
        return None

    def awaited(self) -> str:
        if self.rollout.in_place:
            return awaited_of(self.workload, self.new_pods) or "the kubelet to resize its pods"
        if stuck := self.stuck_pods():
            name = stuck[0]["metadata"]["name"]
            return f"its stuck pod to be replaced (kubectl delete pod -n {self.workload.namespace} {name})"
        return awaited_of(self.workload, self.new_pods) or "its old pods to be replaced"

    def left_to_resize(self) -> list[tuple[Json, list[Edit]]]:
        kind = self.workload.view.kinds["Pod"]
        return in_place.left_to_resize(kind, self.pods, self.rollout.edits, only_ours=self.goes_back)

    def runs_resized(self, pod: Json) -> bool:
        must_be_ready = self.goes_back or in_place.restarts(pod, self.rollout.edits)
        return in_place.is_granted(pod, self.rollout.edits) and (is_ready(pod) or not must_be_ready)

    def stuck_pods(self) -> list[Json]:
        """Finds a StatefulSet's pods that never became ready with what its template no longer has.

        Its controller waits for such a pod for ever, even after the template is put back.
        """
        document, rules = self.workload.document, self.workload.kind.rollout
        if not (self.goes_back and rules.waits_for_broken_pods and has_seen_spec(document)):
            return []
        return [
            pod
            for pod in self.pods
            if not is_ready(pod) and _revision(pod) not in (None, dig(document, "status", "updateRevision"))
        ]


def awaited_of(workload: WorkloadObject, pods: Sequence[Json]) -> str | None:
    """Says what keeps the first of these pods from being ready, in the cluster's own words if it has any."""
    if refused := condition(workload.document, "ReplicaFailure").get("message"):
        return f"its pods to be admitted ({refused.rstrip('.')})"
    for pod in (pod for pod in pods if not is_ready(pod)):
        if is_unschedulable(pod):
            why = str(condition(pod, "PodScheduled").get("message")).partition(" preemption:")[0].rstrip(".")
            return f"room for pod {pod_name(pod)} ({why})"
        return f"pod {pod_name(pod)} to be ready"
    return None


def is_unschedulable(pod: Json) -> bool:
    return condition(pod, "PodScheduled").get("status") == "False"


def _created(pod: Json) -> str:
    return str(pod["metadata"].get("creationTimestamp") or "")


def _revision(pod: Json) -> str | None:
    return labels_of(pod).get("pod-template-hash") or labels_of(pod).get("controller-revision-hash")
