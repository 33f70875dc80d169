"""The one rule for whether a workload's pods may be disrupted.

The engine asks it of the live objects. A report asks it too and keeps the answers, which the planner goes
by, so that a plan promises only what the engine would do.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Literal

from models.kube.gitops import managed_by
from models.kube.harm import harm_in_state
from models.kube.hubs import HubServers
from models.kube.kinds import Kind, kind_id_of
from models.kube.kueue import holds_quota
from models.kube.kueue_stops import is_active, is_suspendable, marked_among
from models.kube.lifecycle import has_seen_spec
from models.kube.nodes import Node
from models.kube.objects import (
    annotations_of,
    controller_of,
    is_alive,
    is_finished,
    is_ready,
    labels_of,
    node_of,
    scale_target,
)
from models.kube.opt_outs import opt_out_of
from models.kube.placement import QUEUE_LABEL, Placement, placement_of, selects
from models.refusals import Code, Refusal
from models.values import Json, dig

Disruption = Literal["edit", "restart", "in-place", "evict", "stop"]
"""`edit` reaches only later pods; `restart` replaces those that run, and `in-place` resizes them."""

ChangedThrough = Literal["owner", "git"]

USE_PATCH = "Change its manifest instead: recommend patch --report REPORT -f MANIFEST."

_ANY_PODS: tuple[Disruption, ...] = ("restart", "in-place", "evict", "stop")
_RESIZES: tuple[Disruption, ...] = ("edit", "restart", "in-place")
_BUT_A_STOP: tuple[Disruption, ...] = (*_RESIZES, "evict")
_NOTEBOOK_LABELS = ("notebook-name", "hub.jupyter.org/username")
_CORDONED = Node(name="", taints=({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"},))
# The marks that keep Karpenter, the cluster autoscaler and the descheduler off a pod, each with the value
# that lifts it. Karpenter also takes a duration, which is read here as "never".
_MARKS = {
    "karpenter.sh/do-not-disrupt": "false",
    "karpenter.sh/do-not-evict": "false",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "true",
    "descheduler.alpha.kubernetes.io/prefer-no-eviction": None,
}

_Protection = tuple[Sequence[Disruption], Refusal]


@dataclass(frozen=True)
class Situation:
    """A top owner, the pods in question and what bears on them. None is what could not be read."""

    kind: Kind
    document: Json
    pods: Sequence[Json]
    namespace: Json | None = None
    autoscalers: Sequence[Json] | None = ()
    budgets: Sequence[Json] | None = ()
    kueue_workloads: Sequence[Json] | None = ()
    """Its own."""
    today: date | None = None
    max_snooze: timedelta | None = None
    hub: HubServers | None = None
    """Of the JupyterHub that the settings name for its namespace."""

    @property
    def to_deactivate(self) -> Json | None:
        """The one Workload through which Kueue would stop it."""
        admitted = [each for each in self.kueue_workloads or () if holds_quota(each)]
        return (
            admitted[0]
            if is_suspendable(self.kind) and len(admitted) == 1 and is_active(admitted[0])
            else None
        )

    @property
    def running(self) -> list[Json]:
        return [pod for pod in self.pods if is_alive(pod)]

    @property
    def templates(self) -> list[Json]:
        return [container.pod for container in self.kind.containers(self.document)]

    def objections(self, disruption: Disruption, at_once: int | None = None) -> Iterator[Refusal]:
        """Yields each reason against the disruption, the weightiest first.

        `at_once` is how many of the pods would be down together: by default one for an eviction, else all.
        """
        for unmet in self.kind.unmet(self.document, "stop") if disruption == "stop" else ():
            yield Refusal(Code.CANNOT_STOP, unmet.cause, unmet.fix)
        for forbidden, refusal in (*self._work(), *self._wishes(), *self._comebacks(), *self._stops()):
            if disruption in forbidden:
                yield refusal
        if disruption != "edit":
            usual = 1 if disruption == "evict" else len(self.pods)
            yield from self._budgets(disruption, usual if at_once is None else at_once)

    def lasting_objections(self) -> dict[str, str]:
        """Returns the codes that rule out an eviction and a stop, for a report to keep."""
        disruptions: tuple[Disruption, ...] = ("evict", "stop")
        found = {
            disruption: next((why for why in self.objections(disruption) if not why.clears_soon), None)
            for disruption in disruptions
        }
        return {disruption: why.code.value for disruption, why in found.items() if why}

    def changed_through(self) -> ChangedThrough | None:
        """Tells what a new GPU takes where the engine would not give it one: a commit, or its owner."""
        if managed_by(self.document):
            return "git"
        kind, pods = self.kind, len(self.running)
        disruption: Disruption = "restart" if pods and not kind.runs_as else "edit"
        objections = self.objections(disruption, kind.rollout.down_at_once(self.document, pods))
        return (
            "owner" if kind.live_patch == "never" or any(not why.clears_soon for why in objections) else None
        )

    def _work(self) -> Iterator[_Protection]:
        """Yields the work that a restart would lose. A CronJob's change reaches only later runs."""
        kind, running = self.kind, self.running
        active = bool(running) or not (kind.runs_as or kind.is_stopped(self.document))
        if running and any(QUEUE_LABEL in labels_of(each) for each in (self.document, *running)):
            queued = True  # Kueue lets pods run only once it has admitted them
        else:
            queued = not self.pods and any(map(holds_quota, self.kueue_workloads or ()))
        if (kind.lifecycle == "interactive" and active) or any(map(is_notebook, running)):
            cause = "It is a running notebook; a restart would lose its kernels."
            yield _BUT_A_STOP, Refusal(Code.NOTEBOOK, cause, "Stop it first.")
        elif kind.lifecycle == "batch" and active:
            cause = "The job has ended." if is_finished(self.document) else "It is a running training job."
            yield _BUT_A_STOP, Refusal(Code.BATCH_WORK, cause, USE_PATCH)
        if queued:
            cause = "Kueue has admitted it, and might not admit it again."
            # Where each pod is queued by itself, a rollout is judged by what the queue would admit.
            guarded: Sequence[Disruption] = ("in-place", "evict") if kind.queued_by_pod else _BUT_A_STOP
            yield guarded, Refusal(Code.QUEUED, cause, USE_PATCH)
        elif marked_among(self.kueue_workloads or ()):
            cause = "It was stopped through its Workload, which Kueue may make anew after a change."
            yield _RESIZES, Refusal(Code.QUEUED, cause, USE_PATCH)
        if running and dig(self.document, "spec", "upgradeStrategy", "type") == "Recreate":
            cause = "Its upgrade strategy would stop all its pods, and the jobs that run on them."
            yield _RESIZES, Refusal(Code.LOSES_WORK, cause, USE_PATCH)
        if kind.distributed:
            yield ("evict",), Refusal(Code.DISTRIBUTED, "Its pods work together, so the work would be lost.")

    def _wishes(self) -> Iterator[_Protection]:
        """Yields the annotations by which its owner asks for it to be left alone."""
        running = self.running
        documents = [self.document, *self.templates, *running, self.namespace]
        caps: dict[Sequence[Disruption], timedelta | None] = {_BUT_A_STOP: None, ("stop",): self.max_snooze}
        for forbidden, cap in caps.items():
            if opt_out := opt_out_of(documents, self.today, cap):
                cause = f"It is under the annotation {opt_out}."
                yield forbidden, Refusal(Code.IGNORED, cause, "Remove the annotation first.")
        for annotations in map(annotations_of, (self.document, *self.templates, *running) if running else ()):
            for mark, lifted in _MARKS.items():
                if mark in annotations and str(annotations[mark]).lower() != lifted:
                    cause = f"Its owner asks for its pods to be left alone, with the annotation {mark}."
                    # Where every container has crashed, a new size interrupts nothing.
                    guarded: Sequence[Disruption] = (
                        ("evict", "stop") if all(map(_has_crashed, running)) else _ANY_PODS
                    )
                    yield guarded, Refusal(Code.DO_NOT_DISRUPT, cause, "Remove the annotation first.")
                    return

    def _comebacks(self) -> Iterator[_Protection]:
        """Yields what would put it back as it was, or keep an evicted pod from starting elsewhere."""
        if parent := controller_of(self.document):
            cause = f"It belongs to {parent['kind']} {parent['name']}, which would put it back as it is."
            fix = "Change that owner. If its kind is not known, describe it under [[kinds]] in the settings."
            yield (*_RESIZES, "stop"), Refusal(Code.CHILD, cause, fix)
        if self.kind.kind == "Pod":
            yield ("evict",), Refusal(Code.NO_CONTROLLER, "It has no known controller to start it again.")
        tolerant = (Placement(tolerations=placement_of(pod).tolerations) for pod in self.running)
        pinned = self.kind.kind == "DaemonSet" or any(map(node_of, self.templates))
        if pinned or any(map(_CORDONED.admits, tolerant)):
            yield ("evict",), Refusal(Code.PINNED, "It would come back to this node in spite of the cordon.")

    def _stops(self) -> Iterator[_Protection]:
        """Yields what would make a stop final, lose data, or not last."""
        stop, document = self.kind.stop, self.document

        def no_stop(code: Code, cause: str) -> _Protection:
            return ("stop",), Refusal(code, cause)

        if self.hub and self.kind.kind == "Pod":
            if why := self.hub.objection(document["metadata"]["name"]):
                yield ("stop",), why
            return
        if stop is None or stop.final:
            cause = (
                f"Its kind, {self.kind.kind}, cannot be stopped and started again, and nothing is deleted."
            )
            yield no_stop(Code.CANNOT_STOP, cause)
            return
        queued = is_suspendable(self.kind) and (QUEUE_LABEL in labels_of(document) or self.kueue_workloads)
        if queued and not self.to_deactivate:
            seen = (
                "this account cannot list Workloads"
                if self.kueue_workloads is None
                else "it has no one admitted Workload"
            )
            yield no_stop(Code.QUEUED, f"Kueue manages it and would resume it, and {seen} to deactivate.")
        if dig(document, "spec", "persistentVolumeClaimRetentionPolicy", "whenScaled") == "Delete":
            yield no_stop(Code.LOSES_WORK, "Scaling it down would delete its volumes.")
        if stop.path[-1] == "replicas" and self.autoscalers is None:
            yield no_stop(
                Code.UNCHECKED, "This account cannot list autoscalers, and one may set its replicas."
            )
        elif stop.path[-1] == "replicas" and sets_replicas(self.autoscalers or (), document):
            yield no_stop(Code.AUTOSCALED, "An autoscaler sets its replicas.")
        # These tools put back what a manifest states, and leave an added annotation alone.
        if stop.path[0] == "spec" and (tool := managed_by(document)):
            yield no_stop(Code.GITOPS, f"{tool} manages it, and would start it again.")

    def _budgets(self, disruption: Disruption, at_once: int) -> Iterator[Refusal]:
        """Yields the PodDisruptionBudgets in the way. Kubernetes itself holds only evictions to them."""
        ready = [pod for pod in self.running if is_ready(pod)]
        if self.budgets is None and ready and at_once and disruption != "evict":
            cause = "This account cannot list PodDisruptionBudgets, and one may protect its pods."
            yield Refusal(Code.UNCHECKED, cause, "Ask an admin for that permission.")
        for budget in self.budgets or ():
            selector, spec = dig(budget, "spec", "selector"), budget.get("spec") or {}
            covered = sum(selects(selector, labels_of(pod)) for pod in ready) if selector is not None else 0
            allowed, healthy, expected = (
                dig(budget, "status", count) or 0
                for count in ("disruptionsAllowed", "currentHealthy", "expectedPods")
            )
            # These two spellings ask for no disruption at all, even where a successor is ready first.
            never = spec.get("maxUnavailable") in (0, "0%") or spec.get("minAvailable") == "100%"
            if covered and (never or min(at_once, covered) > allowed):
                name, down = budget["metadata"]["name"], max(min(at_once, covered), 1)
                yield Refusal(
                    Code.DISRUPTION_BUDGET,
                    f"The disruption budget {name} lets {allowed} of its pods go, and this takes {down}.",
                    "Ask its owner to add a replica, or to loosen that PodDisruptionBudget.",
                    clears_soon=not never and (healthy < expected or not has_seen_spec(budget)),
                )


def _has_crashed(pod: Json) -> bool:
    statuses = dig(pod, "status", "containerStatuses")
    return bool(statuses) and all(harm_in_state(status.get("state")) for status in statuses)


def is_notebook(pod: Json) -> bool:
    images = (container.get("image", "") for container in dig(pod, "spec", "containers") or ())
    return any(label in labels_of(pod) for label in _NOTEBOOK_LABELS) or any("jupyter" in i for i in images)


def sets_replicas(autoscalers: Sequence[Json], document: Json) -> bool:
    """Tells whether an HPA or a ScaledObject among the autoscalers scales the object."""
    horizontal = (scaler for scaler in autoscalers if dig(scaler, "spec", "scaleTargetRef"))
    return (str(document.get("kind")), document["metadata"]["name"]) in map(scale_target, horizontal)


def kind_behind(kinds: Mapping[str, Kind], pod: Json, holds_gpu: bool) -> Kind | None:
    """Tells, by its labels and its controller's kind alone, which kind of lasting work a pod is a part of.

    That finds notebooks and training runs even where their owners cannot be read. A plain Job, or a
    distributed service, counts only with a GPU.
    """
    labels, controller = labels_of(pod), kind_id_of(kinds, controller_of(pod) or {})
    for identifier, kind in kinds.items():
        by_label = kind.owner_label in labels or (kind.distributed and kind.role_label in labels)
        if by_label or identifier == controller:
            always = kind.lifecycle != "service" and kind.group != "batch"
            if always or (holds_gpu and (kind.lifecycle == "batch" or kind.distributed)):
                return kind
    return None
