"""Checks the cluster's ResourceQuotas and ClusterQueues against a plan, changes them, and puts them back.

The changes are worked out from the live objects: a quota may be newer than the plan, or outside its report.
"""

import logging
from collections.abc import Sequence
from functools import partial

from collectors.kube.groups import Groups
from collectors.kube.inventory import KUEUE, KUEUE_VERSIONS
from collectors.kube.quotas import read_gpu_quotas
from models.errors import RightsizerError
from models.kube.gitops import managed_by
from models.kube.nodes import BoundPod, Node, bound_pod_of
from models.kube.pod_resources import read_amount
from models.kube.scheduling import ClusterState
from models.plan import Plan, QuotaChange
from models.planning.findings import some
from models.planning.offers import offers_of_plan
from models.planning.quota_changes import amount_in, changes_by_object, is_raise, quota_changes, set_amount
from models.resize.guards import Refusal
from models.resize.records import read_record, write_record
from models.values import Json, dig
from recommender.applying.events import record_event
from recommender.applying.mig.states import QuotaRecord
from recommender.applying.runs import RunSummary
from recommender.applying.session import Session, StopRun, polls, say
from recommender.applying.undoing import OnConflict

_LOG = logging.getLogger(__name__)
_OVERRIDE = "open-quotas"

_ObjectChanges = list[tuple[Json, list[QuotaChange]]]


def secure_quotas(
    session: Session, summary: RunSummary, plan: Plan, state: ClusterState, patch: bool
) -> None:
    """Raises Refusal while the plan would open a quota or strand a queue, unless `patch` mends that."""
    try:
        needed = _needed_changes(session, plan, _with_pods(state), patch)
        for _, changes in needed:
            say(changes[0].title, 0)
            for change in changes:
                say(f"+   {change.describe()}")
        if needed and patch:
            _patch(session, summary, needed)
        elif needed:
            names = some(changes[0].title for _, changes in needed)
            cause = f"The new slices would escape a quota or strand a queue: {names}."
            fix = "Add --patch-quotas to make the changes above, or take them from `plan --only quotas`."
            session.refuse_unless(_OVERRIDE, cause, fix)
    except Refusal as error:
        if not session.client.dry_run:
            raise Refusal(f"Refused. {error.cause}", error.fix) from None
        summary.note("Quotas", error, required=False)  # a dry run goes on to show the rest


def _with_pods(state: ClusterState) -> list[Node]:
    def pods_on(name: str) -> tuple[BoundPod, ...]:
        return tuple(bound_pod_of(pod, [pod["metadata"]["namespace"]]) for pod in state.pods_on(name))

    return [node.model_copy(update={"occupants": pods_on(name)}) for name, node in state.nodes.items()]


def _needed_changes(session: Session, plan: Plan, nodes: Sequence[Node], patch: bool) -> _ObjectChanges:
    """Limits are raised only with `patch`. One that is too low holds up a move, but no node."""
    if not offers_of_plan(plan, nodes).new_resources and not (patch and plan.moves):
        return []
    quotas = read_gpu_quotas(Groups(session.client))
    unread = [name.replace("_", "") for name, listed in quotas if listed is None]
    if unread:
        cause = (
            f"This account may not list {', '.join(unread)} across the cluster (403), so they are unchecked."
        )
        session.refuse_unless(_OVERRIDE, cause, "Ask an admin; docs/repartitioning.md lists the permissions.")
    documents = (*(quotas.resource_quotas or ()), *(quotas.cluster_queues or ()))
    changes = quota_changes(quotas, plan, nodes)
    return changes_by_object(
        documents,
        (change for change in changes if not is_raise(change) or (patch and _may_raise(session, change))),
    )


def _may_raise(session: Session, change: QuotaChange) -> bool:
    """Only a limit that an earlier plan set. Anyone else's may be meant to hold the tenant back."""
    live = session.client.get(f"/api/v1/namespaces/{change.namespace}/resourcequotas/{change.name}")
    record = read_record(live, QuotaRecord) or QuotaRecord()
    set_by_us = {earlier.resource: earlier.after for earlier in record.changes}
    if set_by_us.get(change.resource) == _amount_before(change):
        return True
    _LOG.warning(
        "%s needs %s for the moves. Someone else set that limit, so it stays.",
        change.title,
        change.describe(),
    )
    return False


def _patch(session: Session, summary: RunSummary, needed: _ObjectChanges) -> None:
    """None is changed until the server has passed them all."""
    for document, changes in needed:
        if tool := managed_by(session.client.get(_path(document))):
            cause = f"{tool} manages {changes[0].title}, and would revert the change."
            session.refuse_unless("gitops", cause, "Commit what `plan --only quotas` prints.")
        session.client.server_dry_run.update(_path(document), partial(_make, changes))
    if session.client.dry_run:
        summary.counts["would have its quota changed"] += len(needed)
        return
    for document, changes in needed:
        live = session.client.update(_path(document), partial(_make, changes))
        message = "; ".join(change.describe() for change in changes)
        record_event(session.client, live, "QuotaChanged", message, session.now)
        summary.counts["with quota changed"] += 1
    for document, changes in needed:
        if document["kind"] == "ResourceQuota":
            _await_enforcement(session, _path(document), changes[0].title)


def _make(changes: Sequence[QuotaChange], live: Json) -> None:
    for change in changes:
        if amount_in(live, change) != _amount_before(change):
            raise RightsizerError(f"{change.title} was edited a moment ago.", "Run the command again.")
        set_amount(live, change, str(change.after))
    earlier = read_record(live, QuotaRecord) or QuotaRecord()
    write_record(live, QuotaRecord(changes=(*earlier.changes, *changes)))


def _amount_before(change: QuotaChange) -> int | None:
    return read_amount(change.resource, str(change.before))


def _await_enforcement(session: Session, path: str, title: str) -> None:
    """Admission goes by a quota's status, which a controller copies from its spec."""
    for _ in polls(session.timeout_seconds):
        live = session.client.get(path)
        if dig(live, "spec", "hard").keys() <= (dig(live, "status", "hard") or {}).keys():
            return
    raise StopRun(f"The new limits of {title} are not enforced yet.", "No node was touched. Try again.")


def _path(document: Json) -> str:
    name, namespace = document["metadata"]["name"], document["metadata"].get("namespace")
    if namespace:
        return f"/api/v1/namespaces/{namespace}/resourcequotas/{name}"
    return f"/apis/{document['apiVersion']}/clusterqueues/{name}"


def restore_quotas(session: Session, summary: RunSummary, on_conflict: OnConflict) -> None:
    """Takes back every recorded change. Only for when the slices are gone, or it would open the holes."""
    groups = Groups(session.client)
    for group, versions, plural in (
        ("", ("v1",), "resourcequotas"),
        (KUEUE, KUEUE_VERSIONS, "clusterqueues"),
    ):
        if (documents := groups.items(group, versions, plural)) is None:
            _LOG.warning("Any %s that were changed stay so: this account may not list them.", plural)
        for document in documents or ():
            title = f"{document['kind']} {document['metadata']['name']}"
            summary.attempt(title, partial(_restore, session, summary, document, on_conflict), required=True)


def _restore(session: Session, summary: RunSummary, document: Json, on_conflict: OnConflict) -> None:
    if not (record := read_record(document, QuotaRecord)) or not record.changes:
        return
    say(record.changes[0].title, 0)
    for change in reversed(record.changes):
        say(f"-   {change.describe(undone=True)}")
    session.client.update(_path(document), partial(_revert, on_conflict))
    summary.counts["would have its quota restored" if session.client.dry_run else "with quota restored"] += 1


def _revert(on_conflict: OnConflict, live: Json) -> None:
    changes = (read_record(live, QuotaRecord) or QuotaRecord()).changes
    latest = {(change.flavor, change.resource): change for change in changes}
    edited = {c.resource for c in latest.values() if amount_in(live, c) not in (c.after, _amount_before(c))}
    if edited and on_conflict == "stop":
        raise Refusal(
            f"Someone has since changed its quota of {some(sorted(edited))}.",
            "Add --on-conflict keep to leave that so, or --on-conflict overwrite.",
        )
    for change in reversed(changes):
        if change.resource not in edited or on_conflict == "overwrite":
            set_amount(live, change, change.before)
    write_record(live, None)
