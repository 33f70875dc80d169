"""A live workload: its pods, its journal, and what bears on disrupting it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any

from models.actions.steps import Remember, Subject, Write, journalled
from models.actions.view import View, require_names
from models.errors import RightsizerError
from models.kube.autoscalers import AUTOSCALERS
from models.kube.disruption import Situation
from models.kube.hubs import HubServers
from models.kube.kinds import ContainerRef, Kind, kind_id_of
from models.kube.kueue import KUEUE, KUEUE_VERSIONS, workloads_of
from models.kube.kueue_stops import is_suspendable, marked_among
from models.kube.objects import controller_of, is_alive, labels_of, uid_of
from models.kube.opt_outs import max_snooze_in
from models.kube.owners import undo_command
from models.kube.placement import selects
from models.outcomes import Action
from models.refusals import Code
from models.resize.edits import Edit, apply_edits
from models.resize.journal import Journal, StopRecord, Work, read_journal
from models.values import Json, dig

SCALED_OBJECT = Kind(kind="ScaledObject", group="keda.sh", versions=("v1alpha1",), live_patch="new-pods")

# Trouble this long after a change's deadline is for `status` to judge, and is no longer rolled back.
_FORGOTTEN_AFTER = timedelta(days=1)
_MAX_OWNERS = 6
_SHARED_PREFIX = 20  # operators name what they make after its owner, and may cut a long name short


@dataclass(frozen=True)
class WorkloadObject:
    view: View
    kind: Kind
    document: Json

    @property
    def name(self) -> str:
        return str(self.document["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.document["metadata"]["namespace"])

    @property
    def namespace_object(self) -> Json | None:
        """Its Namespace, or None if this account may not read that."""
        return self.view.find_if_allowed(f"/api/v1/namespaces/{self.namespace}")

    @property
    def path(self) -> str:
        return self.kind.path(self.namespace, self.name, self.document["apiVersion"])

    @property
    def undo_command(self) -> str:
        return undo_command(self.namespace, self.kind.kind, self.name)

    def subject(self, action: Action) -> Subject:
        return Subject(action, self.namespace, self.kind.kind, self.name)

    def spec(self, *path: str) -> Any:
        return dig(self.document, "spec", *path)

    @cached_property
    def containers(self) -> list[ContainerRef]:
        return self.kind.containers(self.document)

    @property
    def rolls(self) -> bool:
        """Whether a change to its template replaces the pods that run now."""
        manual = self.spec("paused") or self.spec("updateStrategy", "type") == "OnDelete"
        return self.kind.live_patch in ("rolls", "restarts") and not manual

    @property
    def is_rolling(self) -> bool:
        """Whether it is still replacing its pods, whoever began that."""
        rules = self.kind.rollout
        return bool(rules.updated) and self.rolls and rules.is_replacing_pods(self.document)

    def seen_in(self, view: View) -> "WorkloadObject | None":
        document = view.find(self.path)
        return WorkloadObject(view, self.kind, document) if document else None

    def edited(self, edits: Sequence[Edit]) -> Json:
        after = copy.deepcopy(self.document)
        apply_edits(self.kind, after, edits)
        return after

    @cached_property
    def journal(self) -> Journal:
        journal = read_journal(self.document)
        work = self.view.remembered.get(self.path, journal.work)
        return journal.updated(
            work=work if work and self.view.now < work.deadline + _FORGOTTEN_AFTER else None
        )

    def save(
        self, journal: Journal, after: Json | None = None, *, store_work: bool = True, insist: bool = False
    ) -> list[Write]:
        """Returns the writes that give the object this journal, and make it `after` in the same request.

        Where each write restarts the pods, the journal is written only along with a change, and holds only
        the start of a resize. This run remembers the phases after that, and a later one works them out.
        """
        work = journal.work
        if self.kind.copies_annotations:
            if after is None:
                return [Remember(self.path, self.kind, work)]
            store_work = work is not None and (work.action, work.phase) == ("resize", "verifying")
        stored = journal if store_work else journal.updated(work=None)
        patch = replace(journalled(self.path, self.document, stored, after), kind=self.kind, insist=insist)
        return [patch, Remember(self.path, self.kind, work)]

    @cached_property
    def all_pods(self) -> list[Json]:
        """Its pods, with those that have ended or are being deleted. A CronJob's belong to its runs."""
        if self.kind.kind == "Pod":
            return [self.document]
        if self.kind.runs_as or not self.kind.templates:
            return []
        labels = self.spec("selector", "matchLabels") if self.kind.group == "apps" else None
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        pods = self.view.try_list(f"/api/v1/namespaces/{self.namespace}/pods", labelSelector=selector)
        if pods is None:
            fix = "Ask an admin for that permission."
            raise RightsizerError(f"This account may not list the pods in {self.namespace} (403).", fix)
        return [pod for pod in pods if self._owns(pod)]

    @property
    def pods(self) -> list[Json]:
        """Its pods that run, or are about to."""
        return [pod for pod in self.all_pods if is_alive(pod)]

    def _owns(self, pod: Json) -> bool:
        labels, controller = labels_of(pod), controller_of(pod) or {}
        if controller.get("uid") == uid_of(self.document):
            return True
        if self.kind.kind == "Deployment":
            ours = str(controller.get("name")).rpartition("-")[0] == self.name
            return ours and selects(self.spec("selector") or {}, labels)
        if self.kind.owner_label is not None:
            return labels.get(self.kind.owner_label) == self.name
        if self.kind.group in ("apps", "batch") or self.name[:_SHARED_PREFIX] not in controller.get(
            "name", ""
        ):
            return False
        return any(uid_of(owner.document) == uid_of(self.document) for owner in owners_of(self.view, pod))

    def edits_of(self, pod: Json, edits: Sequence[Edit]) -> list[Edit]:
        """Picks the edits that concern the role which this pod plays."""
        role = self.role_of(pod)
        return [edit for edit in edits if role is None or edit.role in (None, role)]

    def role_of(self, pod: Json) -> str | None:
        if (value := labels_of(pod).get(self.kind.role_label or "")) is None:
            return None
        role = self.kind.role_values.get(value) or self.kind.role_values.get("*") or value
        return self.kind.sized_role(self.document, role)

    @cached_property
    def autoscalers(self) -> tuple[list[Json], list[str]]:
        """The autoscalers in its namespace, and the plurals of those that this account may not list."""
        lists = {resource[2]: self.view.items(*resource, self.namespace) for resource in AUTOSCALERS}
        found = [scaler for scalers in lists.values() for scaler in scalers or ()]
        return found, [plural for plural, scalers in lists.items() if scalers is None]

    def require_not_ignored(self) -> None:
        """Raises a Refusal if its owner has opted it out of every change."""
        self.view.refuse(*(why for why in self.situation().objections("edit") if why.code == Code.IGNORED))

    @cached_property
    def kueue_workloads(self) -> list[Json] | None:
        """Its own, or None if this account may not list them."""
        listed = self.view.items(KUEUE, KUEUE_VERSIONS, "workloads", self.namespace)
        return None if listed is None else workloads_of(listed, uid_of(self.document))

    @property
    def marked_workload(self) -> Json | None:
        """The Workload of Kueue that we deactivated, for as long as it has our label."""
        return marked_among(self.kueue_workloads or ()) if is_suspendable(self.kind) else None

    @property
    def stop_in_force(self) -> StopRecord | None:
        """Our stop of it, unless it has been started since."""
        stop = self.journal.stop
        queued = self.kueue_workloads if stop and stop.by_kueue else None
        return stop if stop and stop.is_in_force(self.document, queued or ()) else None

    @property
    def max_snooze(self) -> timedelta | None:
        return max_snooze_in(self.view.options.policy, self.namespace)

    def situation(self, pods: Sequence[Json] | None = None, hub: HubServers | None = None) -> Situation:
        """Gathers what the rule on disruptions needs to know of these pods, or of all that it has."""
        view, (autoscalers, unread) = self.view, self.autoscalers
        pods = self.pods if pods is None else pods
        return Situation(
            self.kind,
            self.document,
            pods,
            namespace=self.namespace_object,
            autoscalers=None if set(unread) - {"verticalpodautoscalers"} else autoscalers,
            budgets=view.items("policy", ("v1",), "poddisruptionbudgets", self.namespace),
            kueue_workloads=self.kueue_workloads if is_suspendable(self.kind) or not pods else (),
            today=view.now.date(),
            max_snooze=self.max_snooze,
            hub=hub,
        )


def find_workload(view: View, kind: Kind, namespace: str, name: str) -> WorkloadObject | None:
    """Finds the object in the first of its kind's API versions that has it."""
    require_names(namespace, name)
    paths = (kind.path(namespace, name, kind.api_version(version)) for version in kind.versions)
    document = next(filter(None, map(view.find, paths)), None)
    return WorkloadObject(view, kind, document) if document else None


def owners_of(view: View, pod: Json) -> Iterator[WorkloadObject]:
    """Yields a pod's owners from its controller upwards, as far as their kinds are known and they exist."""
    document: Json | None = pod
    for _ in range(_MAX_OWNERS):
        reference = document and controller_of(document)
        if not reference or (kind := view.kinds.get(kind_id_of(view.kinds, reference))) is None:
            return
        path = kind.path(pod["metadata"]["namespace"], reference["name"], reference["apiVersion"])
        if document := view.find(path):
            yield WorkloadObject(view, kind, document)


def list_workloads(view: View, kind: Kind, namespace: str | None = None) -> list[WorkloadObject] | None:
    documents = view.items(kind.group, kind.versions, kind.resource, namespace)
    return None if documents is None else [WorkloadObject(view, kind, document) for document in documents]


def survey(view: View, namespaces: Sequence[str]) -> dict[str, Kind]:
    """Finds the workloads with a change under way: in the whole cluster, or else in these namespaces."""
    found: dict[str, Kind] = {}
    for kind in view.kinds.values():
        if kind.live_patch in ("rolls", "restarts") or (kind.stop and not kind.stop.final):
            listed = list_workloads(view, kind)
            if listed is None:
                listed = [each for name in namespaces for each in list_workloads(view, kind, name) or ()]
            found |= {workload.path: kind for workload in listed if work_of(workload)}
    return found


def work_of(workload: WorkloadObject) -> Work | None:
    """Reads another's change under way. One tenant's damaged annotation must not hold up anyone else."""
    with suppress(RightsizerError):
        return workload.journal.work
    return None
