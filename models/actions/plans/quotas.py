"""Checks the cluster's ResourceQuotas and queues against a plan, changes them, and puts them back.

All of it is read from the live objects: a quota may be newer than the plan, outside its report, or changed
by an earlier run and not yet enforced.
"""

import copy
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from models.actions.plans.draining import require_cluster
from models.actions.steps import Announce, Patch, Step, Subject, journalled
from models.actions.undo import OnConflict, keeps_theirs
from models.actions.view import View
from models.devices.nvidia import profile_of
from models.kube.gitops import managed_by
from models.kube.gpu_quotas import GpuQuotas, limits_gpus
from models.kube.kueue import COHORT_VERSIONS, KUEUE, KUEUE_VERSIONS
from models.kube.kueue_quotas import cohort_of
from models.kube.nodes import Node, bound_pod_of, read_node
from models.kube.pod_resources import read_amounts
from models.outcomes import Phase
from models.plan import Plan, QuotaChange
from models.planning.offers import offered, offers_of_plan
from models.planning.queue_changes import Stranded
from models.planning.quota_changes import (
    amount_before,
    amount_in,
    changes_by_object,
    is_raise,
    quota_changes,
    set_amount,
)
from models.refusals import Code, Refusal
from models.resize.journal import Journal, QuotaRecord, Work, journal_if_sound, read_journal
from models.values import Json, dig
from models.wording import some

_ENFORCEMENT = "the quota controller to enforce its new limits"


def quota_objects(view: View) -> dict[str, tuple[Json, ...] | None]:
    """Lists the objects that hold quota across the cluster, by plural. None is what may not be listed."""
    queues = view.items(KUEUE, KUEUE_VERSIONS, "clusterqueues")
    cohorts = view.items(KUEUE, COHORT_VERSIONS, "cohorts")
    return {
        "resourcequotas": view.core("resourcequotas"),
        "clusterqueues": queues,
        "cohorts": cohorts if any(map(cohort_of, queues or ())) else cohorts or (),
    }


def has_our_layouts(view: View) -> bool:
    """Tells whether a plan has left any node with other devices than it had, or is changing one."""
    journals = map(journal_if_sound, view.core("nodes") or ())
    return any(
        each.work or (each.layout and each.layout.current.offers != each.layout.original.offers)
        for each in journals
    )


def _workloads(view: View) -> tuple[Json, ...] | None:
    return view.items(KUEUE, KUEUE_VERSIONS, "workloads")


class _Needed(NamedTuple):
    changes: dict[Subject, tuple[Json, list[QuotaChange]]]
    stranded: list[Stranded]


@dataclass(frozen=True)
class PlanQuotas:
    plan: Plan
    patch: bool  # --patch-quotas

    def tasks(self, view: View, standstill: Callable[[View], Refusal | None]) -> list["ChangeQuota"]:
        """Makes a task for each object that needs a change, cannot get one, or has one not yet enforced."""
        changes, stranded = self.needed(view)
        concerned = {
            *changes,
            *(Subject("quota", None, *queue) for each in stranded for queue in each.queues),
        }
        listed = (document for documents in self._read(view)[0].values() for document in documents or ())
        first = next(iter(self.patches(view)), None)
        return [
            ChangeQuota(self, each, first, standstill)
            for each in listed
            if Subject.of("quota", each) in concerned or _is_open(each)
        ]

    def needed(self, view: View) -> _Needed:
        """Pairs each object with its changes. A limit that is too low holds up a move, but no node."""

        def work_out() -> _Needed:
            lists, nodes = self._read(view)
            quotas = GpuQuotas.model_construct(
                resource_quotas=tuple(filter(limits_gpus, lists.get("resourcequotas") or ())),
                cluster_queues=lists.get("clusterqueues"),
                local_queues=lists.get("localqueues"),
                resource_flavors=lists.get("resourceflavors"),
                cohorts=lists.get("cohorts"),
            )
            documents = (
                *(quotas.resource_quotas or ()),
                *(quotas.cluster_queues or ()),
                *(quotas.cohorts or ()),
            )
            workloads = _workloads(view) if quotas.cluster_queues else None
            changes, stranded = quota_changes(
                quotas,
                self.plan,
                nodes,
                workloads or (),
                self._made_earlier(view),
                bool(view.options.policy.actions),
            )
            wanted = (each for each in changes if self.patch or not is_raise(each))
            pairs = changes_by_object(documents, wanted)
            return _Needed({Subject.of("quota", pair[0]): pair for pair in pairs}, stranded)

        return view.once((PlanQuotas, "needed"), work_out)

    def patches(self, view: View) -> dict[Subject, tuple[Json, list[QuotaChange]]]:
        """Keeps the changes that are ours to make."""

        def work_out() -> dict[Subject, tuple[Json, list[QuotaChange]]]:
            needed = self.needed(view).changes.items()
            return {subject: (pair[0], ours) for subject, pair in needed if (ours := _ours(*pair))}

        return view.once((PlanQuotas, "patches"), work_out)

    def patch_for(self, view: View, document: Json, changes: Sequence[QuotaChange]) -> Patch:
        """Makes the write that changes one object, together with the record that undoes it."""
        after, journal = copy.deepcopy(document), read_journal(document)
        for change in changes:
            set_amount(after, change, str(change.after))
        before = view.once(
            (PlanQuotas, "offered"), lambda: offered(offers_of_plan(self.plan, view.nodes or ()).before)
        )
        offers = {change.resource: before[change.resource] for change in changes if change.before is None}
        record = journal.quota or QuotaRecord()
        record = QuotaRecord(changes=(*record.changes, *changes), offered=offers | record.offered)
        work = Work(
            action="quota", phase="verifying", since=view.now, deadline=view.now + view.options.patience
        )
        watched = document["kind"] == "ResourceQuota"
        return journalled(
            _path(document), document, journal.updated(quota=record, work=work if watched else None), after
        )

    def stranded(self, view: View) -> Iterator[Refusal]:
        return (Refusal(Code.OPEN_QUOTAS, each.cause, each.fix) for each in self.needed(view).stranded)

    def open_quotas(self, view: View) -> Refusal | None:
        """Holds back every node and move while the new slices would escape a quota or strand a queue."""
        return next(view.standing(self._holes(view)), None)

    def _holes(self, view: View) -> Iterator[Refusal]:
        lists, _ = self._read(view)
        if unread := [plural for plural, listed in lists.items() if listed is None]:
            cause = f"This account may not list {', '.join(unread)} across the cluster (403)."
            yield Refusal(Code.OPEN_QUOTAS, cause, "Ask an admin; docs/reference.md lists the permissions.")
        yield from self.stranded(view)
        needed = self.needed(view).changes.values()
        if holes := [changes[0].title for _, changes in needed if not all(map(is_raise, changes))]:
            yield _hole(some(holes), self.patch)
        for quota in lists.get("resourcequotas") or ():
            if limits_gpus(quota) and not _is_enforced(quota):
                cause = f"The limits of {Subject.of('quota', quota).title} are not enforced yet."
                yield Refusal(
                    Code.OPEN_QUOTAS, cause, "See why the quota controller is behind.", clears_soon=True
                )

    def _made_earlier(self, view: View) -> set[str]:
        """Names the slices that earlier plans have added to the nodes, where quotas are ours to change."""
        records = ((node, journal_if_sound(node).layout) for node in view.core("nodes") or () if self.patch)
        return {
            resource
            for node, record in records
            if record
            for resource, count in read_node(node).gpus.items()
            if count and (profile := profile_of(resource)) and profile not in record.original.offers
        }

    def _read(self, view: View) -> tuple[dict[str, tuple[Json, ...] | None], Sequence[Node]]:
        """Reads the quotas and queues, unless the plan bears on none, and the nodes with their pods."""

        def read() -> tuple[dict[str, tuple[Json, ...] | None], Sequence[Node]]:
            nodes = _with_pods(view)
            offers = offers_of_plan(self.plan, nodes)
            if offers.before == offers.after and not (
                self.patch and (self.plan.moves or has_our_layouts(view))
            ):
                return {}, nodes
            others = {
                plural: view.items(KUEUE, KUEUE_VERSIONS, plural)
                for plural in ("localqueues", "resourceflavors")
            }
            return quota_objects(view) | others, nodes

        return view.once((PlanQuotas, "read"), read)


def _ours(document: Json, changes: Sequence[QuotaChange]) -> list[QuotaChange]:
    """Leaves out the raising of a limit that no plan set, which may be meant to hold a tenant back."""
    record = journal_if_sound(document).quota or QuotaRecord()
    set_by_us = {(earlier.flavor, earlier.resource): earlier.after for earlier in record.changes}
    return [
        each
        for each in changes
        if not is_raise(each) or set_by_us.get((each.flavor, each.resource)) == amount_before(each)
    ]


def _hole(names: str, patch: bool) -> Refusal:
    fix = "" if patch else "Add --patch-quotas to make the changes, or take them from `plan --only quotas`."
    return Refusal(Code.OPEN_QUOTAS, f"The new slices would escape a quota or strand a queue: {names}.", fix)


@dataclass(frozen=True)
class ChangeQuota:
    """The task of changing one ResourceQuota, ClusterQueue or Cohort for a plan."""

    quotas: PlanQuotas
    document: Json
    first: Subject | None
    """The one that is changed before the others, once the server has checked the changes of all."""
    standstill: Callable[[View], Refusal | None]
    """Says why no node of the plan can go on, if that is so."""
    required: bool = True

    @property
    def subject(self) -> Subject:
        return Subject.of("quota", self.document)

    def decide(self, view: View) -> Step:
        view.refuse(*self.quotas.stranded(view))
        patches = self.quotas.patches(view)
        document, needed = self.quotas.needed(view).changes.get(self.subject, (self.document, []))
        changes = patches[self.subject][1] if self.subject in patches else []
        notes = [
            f"The moves need {each.describe()}. Someone else set that limit, so it stays."
            for each in needed
            if each not in changes
        ]
        if not changes:
            return self._verify(view).updated(notes=notes)
        diff = [f"+   {change.describe()}" for change in changes]
        if not self.quotas.patch:
            hole = next(view.standing([_hole(self.subject.title, patch=False)]), None)
            return Step.refusing(
                self.subject, hole or Refusal(Code.NOTHING_TO_DO, "It is left open."), diff=diff
            )
        if why := self.standstill(view):
            raise why
        for subject, (other, own) in patches.items():  # none is changed unless all can be
            if any(each.after < (amount_before(each) or 0) for each in own) and _workloads(view) is None:
                cause = (
                    "This account may not list Kueue's Workloads across the cluster (403), and one may need "
                    f"the quota that {subject.title} would lose."
                )
                view.refuse(Refusal(Code.UNCHECKED, cause, "Ask an admin for that permission."))
            if tool := managed_by(other):
                cause = f"{tool} manages {subject.title}, and would revert the change."
                view.refuse(Refusal(Code.GITOPS, cause, "Commit what `plan --only quotas` prints."))
        others = [pair for subject, pair in patches.items() if self.first == self.subject != subject]
        watched, said = document["kind"] == "ResourceQuota", "; ".join(each.describe() for each in changes)
        return Step(
            self.subject,
            Phase.VERIFYING if watched else Phase.DONE,
            "Changed.",
            [
                self.quotas.patch_for(view, document, changes),
                Announce(document, "QuotaChanged", said, view.now),
            ],
            diff=diff,
            notes=notes,
            checks=[self.quotas.patch_for(view, *pair) for pair in others],
            held_by=self._waiting_for_first(patches),
            waits_for=_ENFORCEMENT if watched else None,
            poll_until=view.now + view.options.patience if watched else None,
            more_writes=watched,
        )

    def _waiting_for_first(self, unchanged: Container[Subject]) -> Refusal | None:
        if self.first is None or self.first == self.subject or self.first not in unchanged:
            return None
        cause = f"No quota is changed unless all can be, and {self.first.title} was not."
        return Refusal(Code.OPEN_QUOTAS, cause)

    def _verify(self, view: View) -> Step:
        document = view.find(_path(self.document))
        if document is None or (work := (journal := read_journal(document)).work) is None:
            return Step.unchanged(self.subject, "It needs no change.")
        if _is_enforced(document):
            closing = journalled(_path(document), document, journal.updated(work=None))
            return Step(self.subject, Phase.DONE, "Its new limits are enforced.", [closing])
        if view.now < work.deadline:
            return Step(
                self.subject,
                Phase.VERIFYING,
                waits_for=_ENFORCEMENT,
                poll_until=work.deadline,
                more_writes=True,
            )
        why = Refusal(
            Code.TIMED_OUT, "Its new limits are not enforced yet.", "No node is touched until they are."
        )
        return Step(self.subject, Phase.FAILED, reason=why)


@dataclass(frozen=True)
class RestoreQuota:
    """The task of taking back every change to one quota, once that opens no hole."""

    document: Json
    on_conflict: OnConflict
    required: bool = True

    @property
    def subject(self) -> Subject:
        return Subject.of("undo", self.document)

    def decide(self, view: View) -> Step:
        document = view.find(_path(self.document))
        if document is None or (record := read_journal(document).quota) is None:
            return Step.unchanged(self.subject, "Nothing to undo.")
        latest = {(change.flavor, change.resource): change for change in record.changes}.values()
        edited = {
            each.resource
            for each in latest
            if amount_in(document, each) not in (each.after, amount_before(each))
        }
        kept = (
            edited
            if edited and keeps_theirs(self.on_conflict, f"changed its quota of {some(sorted(edited))}")
            else set()
        )
        after = copy.deepcopy(document)
        changes = [each for each in reversed(record.changes) if each.resource not in kept]
        for change in changes:
            set_amount(after, change, change.before)
        return Step(
            self.subject,
            Phase.DONE,
            "Restored.",
            [journalled(_path(document), document, Journal(), after)],
            diff=[f"-   {change.describe(undone=True)}" for change in changes],
            held_by=next(view.standing(self._still_needed(view, record)), None),
        )

    def _still_needed(self, view: View, record: QuotaRecord) -> Iterator[Refusal]:
        offers = sum((Counter(node.gpus) for node in view.nodes or ()), Counter[str]())
        new = (each.resource for each in record.changes if each.before is None)
        if left := [resource for resource in new if offers[resource] > record.offered.get(resource, 0)]:
            yield Refusal(Code.OPEN_QUOTAS, f"It stays as it is while nodes still offer {some(left)}.")


def _is_enforced(quota: Json) -> bool:
    """Tells whether a controller has copied the quota's spec to its status, which admission goes by."""
    wanted, enforced = (read_amounts(dig(quota, part, "hard")) for part in ("spec", "status"))
    return wanted.items() <= enforced.items()


def _is_open(document: Json) -> bool:
    return (
        document["kind"] == "ResourceQuota"
        and limits_gpus(document)
        and read_journal(document).work is not None
    )


def _with_pods(view: View) -> list[Node]:
    cluster = require_cluster(view)
    return [
        node.model_copy(
            update={
                "occupants": tuple(
                    bound_pod_of(pod, [pod["metadata"]["namespace"]]) for pod in cluster.pods_on(name)
                )
            }
        )
        for name, node in cluster.nodes.items()
    ]


def _path(document: Json) -> str:
    name, namespace = document["metadata"]["name"], document["metadata"].get("namespace")
    if namespace:
        return f"/api/v1/namespaces/{namespace}/resourcequotas/{name}"
    return f"/apis/{document['apiVersion']}/{document['kind'].lower()}s/{name}"
