"""Everything that can speak against a change of size, and the step that begins one."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from models.actions import in_place
from models.actions.admission import RULE_KINDS, unread_rules, why_edits_are_forbidden
from models.actions.new_pods import begin_rollout
from models.actions.rollouts import announcement, was_reverted
from models.actions.room import Succession
from models.actions.sharing import other_tenants
from models.actions.staleness import require_unchanged
from models.actions.steps import Step
from models.actions.workloads import WorkloadObject
from models.devices.nvidia import is_fraction_key, is_gpu_resource
from models.kube.autoscalers import scaled_on
from models.kube.disruption import USE_PATCH, Disruption
from models.kube.gitops import managed_by
from models.kube.objects import (
    FIELD_MANAGER,
    annotations_of,
    controller_of,
    is_terminating,
    scale_target,
    uid_of,
)
from models.kube.obstacles import Obstacle, describe
from models.kube.placement import placement_of
from models.outcomes import Phase
from models.quantities import parse_quantity
from models.refusals import Code, Refusal
from models.resize.advice import ContainerResize, WorkloadResize
from models.resize.edits import Edit, diff_lines, find_container, is_applied
from models.resize.journal import Failure, UndoStep, journal_if_sound, still_ours, template_edits
from models.resize.selectors import not_offered
from models.sizes import Resource, Size
from models.values import Json, dig
from models.wording import counted

_UNREAD = "Nodes, or the pods on them, cannot be read with this account"


@dataclass(frozen=True)
class Change:
    """Some edits of one workload, and everything that can speak against them."""

    workload: WorkloadObject
    request: WorkloadResize
    edits: Sequence[Edit]
    in_place: bool = False
    closed_nodes: Collection[str] = ()

    @cached_property
    def containers(self) -> list[ContainerResize]:
        """The advice that causes an edit."""
        edited = {(edit.role, edit.container) for edit in self.edits}
        return [advice for advice in self.request.containers if (advice.role, advice.container) in edited]

    @cached_property
    def succession(self) -> Succession:
        return Succession(self.workload, () if self.in_place else self.edits, self.closed_nodes)

    def objections(self) -> Iterator[Refusal]:
        """Yields what rules the change out, whatever room there is."""
        workload = self.workload
        yield from earlier_revert(workload)
        yield from () if self.request.named else _rollout_undone(workload)
        require_unchanged(workload, self.request, self.containers)
        if is_terminating(workload.document):
            yield Refusal(Code.NOT_RUNNING, "It is being deleted.")
        unmet = () if self.in_place else workload.kind.unmet(workload.document, "update")
        yield from (each.refusal() for each in unmet if not each.only_warn)
        yield from disruption_objections(workload, self.succession, self.edits if self.in_place else ())
        yield from self._autoscaled()
        if self.in_place:  # a write to the pod, so the server's own dry run applies the namespace's rules
            return
        yield from other_tenants(workload, self.containers, self.edits)
        if why := why_edits_are_forbidden(workload, self.edits):
            cause = f"Its new pods would be forbidden: {why}."
            yield Refusal(Code.NOT_ADMITTED, cause, "Ask an admin to change that rule.")
        if reported := self._reported(unread_rules(workload.view, workload.namespace)):
            cause = f"The report found that its new pods would be forbidden: {describe(reported)}."
            yield Refusal(
                Code.NOT_ADMITTED, cause, "Ask an admin to change that rule, and make a new report."
            )

    def shortages(self) -> Iterator[Refusal]:
        """Yields what the nodes or the quota lack for its new pods."""
        if self.in_place:
            return
        workload, nodes = self.workload, self.workload.view.nodes
        after, edited = workload.edited(self.edits), {edit.group for edit in self.edits}
        for advice in self.containers:
            gpu = advice.wanted.gpu
            container = find_container(workload.kind, after, advice.role, advice.container)
            if (
                gpu
                and container
                and is_gpu_resource(gpu.resource)
                and (advice.role, advice.container, "gpu") in edited
            ):
                allowed = (node for node in nodes or () if node.admits(placement_of(container.pod)))
                offers = (node.offers(gpu) for node in allowed if node.name not in self.closed_nodes)
                if nodes is not None and not any(count >= gpu.count for count in offers):
                    yield not_offered(gpu)
        yield from self.succession.shortages()
        if blocked := self._reported(("Node", "Kueue")):
            yield Refusal(
                Code.NO_ROOM, f"The report found that it could not run: {describe(blocked)}.", "Make room."
            )

    def doubts(self) -> Iterator[Refusal]:
        """Yields what a flag can override. It comes last, so that no flag is suggested in vain."""
        workload, view, succession = self.workload, self.workload.view, self.succession
        yield from overridable(workload, self.containers, in_place=self.in_place)
        yield from self.back_off()
        unread = ", ".join(workload.autoscalers[1])
        if unread and not self.request.named:
            cause = f"This account cannot list {unread}, and one may steer its size."
            yield Refusal(Code.UNCHECKED, cause, "Name the workload, or ask an admin for that permission.")
        if workload.namespace_object is None and not self.request.named:
            cause = "This account cannot get its Namespace, which may opt it out of every change."
            yield Refusal(Code.UNCHECKED, cause, "Name the workload, or ask an admin for that permission.")
        # Unchecked, a change is still safe if the old pods keep running and a failure is rolled back.
        safe = succession.surges and (view.options.wait or not self._has_new_gpu)
        if self._room_is_unread and (self._has_new_gpu or succession.grows) and not safe:
            cause = f"{_UNREAD}, so its new pods might have nowhere to run, with no old ones to fall back on."
            yield Refusal(Code.UNCHECKED, cause, "Ask an admin, or for the permission to list both.")
        if succession.down_at_once and (rules := unread_rules(view, workload.namespace)):
            cause = f"This account cannot list {rules[0]}s, which might forbid its new pods."
            yield Refusal(Code.UNCHECKED, cause, "Ask an admin for that permission.")

    def back_off(self) -> Iterator[Refusal]:
        if (failure := self.workload.journal.failures.get("resize")) and _repeats(failure, self.edits):
            yield from failure.back_off(self.workload.view.now)

    def begin(self) -> Step:
        """Makes the step that writes the change with its journal. In place, the journal goes first."""
        workload, journal, view = self.workload, self.workload.journal, self.workload.view
        step = UndoStep(
            at=view.now,
            report=self.request.made_at,
            edits=tuple(self.edits),
            in_place=self.in_place,
            by_plan=self.request.by_plan,
        )
        work = begin_rollout(workload, "resize", self.edits, in_place=self.in_place, by_plan=step.by_plan)
        watched = self.in_place or (workload.rolls and workload.kind.is_running(workload.document))
        steps = (*still_ours(workload.kind, workload.document, journal.steps), step)
        after = None if self.in_place else workload.edited(self.edits)
        later = "" if watched else " Only pods that start later are affected."
        resizes = in_place.left_to_resize(view.kinds["Pod"], workload.pods, self.edits, only_ours=False)
        return Step(
            workload.subject("resize"),
            Phase.VERIFYING if watched else Phase.DONE,
            f"Changed.{later} To undo: {workload.undo_command}",
            [
                *workload.save(journal.updated(steps=steps, work=work if watched else None), after),
                *announcement(workload, steps),
            ],
            diff=diff_lines(self.edits),
            notes=list(self._notes()),
            checks=[in_place.resize(view.kinds["Pod"], *each) for each in resizes if self.in_place],
            starts="change",
            pods=work.pods if watched else 0,
            waits_for="its new pods to be ready" if watched else None,
            poll_until=work.deadline if watched else None,
            more_writes=self.in_place,
        )

    @property
    def _has_new_gpu(self) -> bool:
        return any(
            edit.area == "limits" and edit.after and is_gpu_resource(edit.key) for edit in self.edits
        ) or any(edit.area == "nodeSelector" or is_fraction_key(edit.key) for edit in self.edits)

    @property
    def _room_is_unread(self) -> bool:
        view, succession = self.workload.view, self.succession
        if succession.replacements:
            return (succession.needs_room or succession.grows) and view.cluster is None
        return self._has_new_gpu and view.nodes is None

    def _notes(self) -> Iterator[str]:
        """Yields which pods the change leaves out, and what could not be checked."""
        workload = self.workload
        if not self.in_place and (kept := workload.kind.rollout.partition(workload.document)):
            pods = kept * workload.kind.pods_per_replica(workload.document)
            yield f"Its partition keeps {counted(pods, 'pod')} at the old sizes, until that is lowered."
        rules = (
            []
            if self.in_place
            else [RULE_KINDS[kind] for kind in unread_rules(workload.view, workload.namespace)]
        )
        budgets = ["poddisruptionbudgets"] if workload.pods and workload.situation().budgets is None else []
        if unread := ", ".join([*workload.autoscalers[1], *rules, *budgets]):
            yield f"This account cannot list {unread}, so they were not checked."
        if self._room_is_unread:
            yield f"{_UNREAD}, so room for its new pods was not checked."

    def _reported(self, sources: Collection[str]) -> list[Obstacle]:
        """Picks what the report found in the way of these edits. A claimed GPU is never one of them."""
        return [
            obstacle
            for advice in self.containers
            for obstacle in advice.obstacles
            if obstacle.source in sources
            if not (obstacle.resource == "gpu" and advice.wanted.gpu and advice.wanted.gpu.is_claim)
        ]

    def _autoscaled(self) -> Iterator[Refusal]:
        """Yields each autoscaler that steers a request which would move. A limit alone may change."""
        workload, edited = self.workload, {edit.group for edit in self.edits}
        # An operator's autoscaler targets what the operator made, such as a KServe predictor's Deployment.
        made = [(owner["kind"], owner["name"]) for owner in filter(None, map(controller_of, workload.pods))]
        made += [("Deployment", name.rpartition("-")[0]) for kind, name in made if kind == "ReplicaSet"]
        for scaler in workload.autoscalers[0]:
            if scale_target(scaler) not in ((workload.kind.kind, workload.name), *made):
                continue
            for advice in self.containers:
                for resource in scaled_on(scaler, advice.container):
                    moves = _request(advice.wanted, resource) != _request(advice.current, resource)
                    if moves and (advice.role, advice.container, resource) in edited:
                        effect = (
                            f"sets the {resource} of {advice.container}, and would override the new size"
                            if scaler["kind"] == "VerticalPodAutoscaler"
                            else f"scales it on {resource}, so a new size would change the number of pods"
                        )
                        cause = f"{scaler['kind']} {scaler['metadata']['name']} {effect}."
                        yield Refusal(Code.AUTOSCALED, cause, "Make a new report, which keeps that resource.")


def disruption_objections(
    workload: WorkloadObject, succession: Succession, in_place_edits: Sequence[Edit]
) -> Iterator[Refusal]:
    """Asks the rule on disruptions about a change of size, in the template or else in place."""
    restarting = any(in_place.restarts(pod, in_place_edits) for pod in workload.pods)
    disruption: Disruption = "restart" if workload.rolls and workload.pods else "edit"
    return workload.situation().objections(
        "in-place" if in_place_edits else disruption, max(succession.down_at_once, restarting)
    )


def earlier_revert(workload: WorkloadObject) -> Iterator[Refusal]:
    """Refuses a second try after a revert. The journal outlives GitOps, which resets only what Git names."""
    if was_reverted(
        workload, template_edits([step for step in workload.journal.steps if not step.in_place][-1:])
    ):
        tool = managed_by(workload.document) or "something else"
        cause = f"An earlier change was reverted by {tool}, and each try would restart it twice."
        fix = f"{USE_PATCH} To forget the earlier change: {workload.undo_command}"
        yield Refusal(Code.REVERTED_BY_OTHERS, cause, fix)


def _rollout_undone(workload: WorkloadObject) -> Iterator[Refusal]:
    """Refuses a second try after `kubectl rollout undo`, which takes a Deployment's journal back too.

    The ReplicaSet that it left still has a copy. After our own undo, we own the values in the template.
    """
    document, view = workload.document, workload.view
    entries = dig(document, "metadata", "managedFields") or ()
    if any(entry.get("manager") == FIELD_MANAGER and dig(entry, "fieldsV1", "f:spec") for entry in entries):
        return
    is_deployment = workload.kind.kind == "Deployment"
    sets = view.items("apps", ("v1",), "replicasets", workload.namespace) if is_deployment else ()
    own = (each for each in sets or () if dig(controller_of(each), "uid") == uid_of(document))
    for left in sorted(own, key=_revision)[-2:-1]:
        copied = {"kind": "Deployment", "metadata": left["metadata"] | {"name": workload.name}}
        edits = template_edits(journal_if_sound(copied).steps[-1:])
        had_them = all(is_applied(view.kinds["ReplicaSet"], left, edit) for edit in edits)
        if had_them and was_reverted(workload, edits):
            cause = "Someone has rolled its last change back."
            yield Refusal(Code.REVERTED_BY_OTHERS, cause, "To change it again, name it.")


def _revision(replica_set: Json) -> int:
    text = annotations_of(replica_set).get("deployment.kubernetes.io/revision", "")
    return int(text) if text.isdecimal() else 0


def overridable(
    workload: WorkloadObject, advice: Sequence[ContainerResize], *, in_place: bool
) -> Iterator[Refusal]:
    if low := [each.container for each in advice if each.confidence == "low"]:
        yield Refusal(
            Code.LOW_CONFIDENCE,
            f"The advice for {', '.join(low)} has low confidence.",
            "Wait for more history.",
        )
    if not in_place and (tool := managed_by(workload.document)):
        yield Refusal(Code.GITOPS, f"{tool} manages it, and would revert the change.", USE_PATCH)


def _repeats(failure: Failure, edits: Sequence[Edit]) -> bool:
    """Tells whether the edits move any value the same way as those that failed. A way back never waits."""
    tried = {(edit.target, _lowers(edit)) for edit in failure.edits}
    return any((edit.target, _lowers(edit)) in tried for edit in edits)


def _lowers(edit: Edit) -> bool:
    with suppress(ValueError):
        if edit.before is not None and edit.after is not None:
            return parse_quantity(edit.after) < parse_quantity(edit.before)
    return edit.after is None


def _request(size: Size, resource: Resource) -> object:
    return {"cpu": size.reserved_cores, "memory": size.reserved_bytes, "gpu": size.gpu}[resource]
