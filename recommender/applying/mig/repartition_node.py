"""Gives one node another layout: cordon, drain, label, wait, uncordon.

Each write to the node carries the record of how far this has got, so any run can finish it or take it back.
"""

import logging
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from models.devices.nvidia import CONFIG_LABEL, STATE_LABEL
from models.errors import RightsizerError
from models.kube.nodes import read_node
from models.kube.objects import labels_of
from models.plan import WAITING_LABEL
from models.resize.guards import Refusal
from models.resize.records import read_record, write_record
from models.values import Json, put
from recommender.applying.events import record_event
from recommender.applying.mig.draining import drain
from recommender.applying.mig.states import NodeLayout, NodeRecord, Repartition, layout_of
from recommender.applying.objects import require_names
from recommender.applying.session import Session, StopRun, polls
from recommender.applying.writer import Writer

_LOG = logging.getLogger(__name__)
_CORDON = ("spec", "unschedulable")
_WAITING = ("metadata", "labels", WAITING_LABEL)


def node_path(name: str) -> str:
    require_names(name)
    return f"/api/v1/nodes/{name}"


def repartition_in_progress(node: Json) -> Repartition | None:
    record = read_record(node, NodeRecord)
    return record.work if record else None


def repartition(session: Session, name: str, goal: NodeLayout) -> None:
    """On any failure the node gets its old layout back. Raises Refusal if no label had been set."""
    client = session.client
    work = repartition_in_progress(client.get(node_path(name)))
    if work and (work.goal != goal or work.phase == "restoring"):
        abandon(session, name)
    node = cordon(client, name, goal)
    try:
        if (work := repartition_in_progress(node)) and work.phase == "draining":
            drain(session, name)
            _advance(client, name, _label)
        _LOG.info("Waiting for the MIG manager on %s to make %s.", name, goal.name)
        if failure := _await_layout(session, name, goal):
            raise RightsizerError(failure)
    except RightsizerError as error:
        try:
            outcome = restore(session, name, error.cause)
        except RightsizerError as second:
            outcome = (
                f"The node could not be restored, and stays cordoned. {second} Then run the command again."
            )
            raise StopRun(error.cause, outcome) from second
        raise (
            error if isinstance(error, Refusal) else StopRun(error.cause, f"{outcome} {error.fix}")
        ) from None
    _advance(client, name, lambda live, record, work: _finish(live, record, work, work.goal))
    record_event(client, node, "LayoutChanged", f"MIG layout {goal.name}: {goal.describe()}.", session.now)


def cordon(client: Writer, name: str, goal: NodeLayout, deadline: datetime | None = None) -> Json:
    """Begins a change, unless one has begun. With a `deadline`, the cordon is meant to outlast this run."""

    def edit(live: Json) -> None:
        node, record = read_node(live), read_record(live, NodeRecord)
        if record is None or record.work is None:
            origin = layout_of(node, goal.labels)
            work = Repartition(
                origin=origin,
                goal=goal,
                phase="draining",
                was_cordoned=node.unschedulable,
                old_state=node.labels.get(STATE_LABEL),
                deadline=deadline,
            )
            if deadline and not node.unschedulable:
                put(live, _WAITING, "true")
            # A layout that someone else has set since our last change is the one to return to.
            original = origin
            if record and record.current.labels_match(node):
                original = record.original.model_copy(
                    update={"labels": origin.labels | record.original.labels}
                )
            write_record(live, NodeRecord(at=datetime.now(UTC), original=original, current=origin, work=work))
        put(live, _CORDON, True)

    return client.update(node_path(name), edit)


def abandon(session: Session, name: str) -> None:
    """Takes back a change that an earlier run began."""
    work = repartition_in_progress(session.client.get(node_path(name)))
    if work and work.phase == "labelled":  # its answer to that label must not be taken for the next one's
        _await_layout(session, name, work.goal)
    if work:
        _LOG.info("%s: %s", name, restore(session, name, "An interrupted change was taken back."))


def restore(session: Session, name: str, why: str) -> str:
    """Puts back the labels and the cordon as they were, and says how that went."""
    client = session.client
    node = _advance(client, name, _unlabel)
    work, doubt = repartition_in_progress(node), ""
    if work and work.phase == "restoring" and (failure := _await_layout(session, name, work.origin)):
        if not work.origin.offered_by(read_node(client.get(node_path(name)))):
            raise RightsizerError(f"With its old layout too: {failure}", "See the MIG manager's log.")
        doubt = " It offers its old GPUs, but the MIG manager has not confirmed the old layout: see its log."
    _advance(client, name, lambda live, record, work: _finish(live, record, work, work.origin))
    record_event(client, node, "LayoutRestored", why, session.now)
    return f"The node was restored.{doubt}"


def give_back(client: Writer, name: str, outlasted_by: Sequence[str]) -> Json:
    """Ends a wait for batch work, and notes the pods that it was for."""

    def step(live: Json, record: NodeRecord, work: Repartition) -> None:
        if work.is_waiting:
            _finish(live, record, work, work.origin)
            if outlasted_by:
                write_record(
                    live, record.model_copy(update={"work": None, "outlasted_by": tuple(outlasted_by)})
                )

    return _advance(client, name, step)


def _advance(client: Writer, name: str, step: Callable[[Json, NodeRecord, Repartition], None]) -> Json:
    def edit(live: Json) -> None:
        record = read_record(live, NodeRecord)
        if record is None or record.work is None:
            raise RightsizerError(
                "Something else finished or removed the change.", "Run one apply at a time."
            )
        step(live, record, record.work)

    return client.update(node_path(name), edit)


def _label(live: Json, record: NodeRecord, work: Repartition) -> None:
    if not read_node(live).unschedulable:
        raise RightsizerError("Someone uncordoned the node while it was being drained.")
    _relabel(live, work.goal, state=None)
    write_record(live, record.model_copy(update={"work": work.model_copy(update={"phase": "labelled"})}))


def _unlabel(live: Json, record: NodeRecord, work: Repartition) -> None:
    if work.phase == "labelled":
        # A manager that never answered has changed nothing, and will not answer this either.
        _relabel(live, work.origin, state=None if STATE_LABEL in labels_of(live) else work.old_state)
        write_record(live, record.model_copy(update={"work": work.model_copy(update={"phase": "restoring"})}))


def _relabel(live: Json, layout: NodeLayout, state: str | None) -> None:
    """The last `success` lingers after a new label. Removed in the same write, any later one is fresh."""
    for key, value in {**layout.labels, CONFIG_LABEL: layout.name, STATE_LABEL: state}.items():
        put(live, ("metadata", "labels", key), value)


def _finish(live: Json, record: NodeRecord, work: Repartition, layout: NodeLayout) -> None:
    for key, value in layout.labels.items() if work.phase != "draining" else ():
        put(live, ("metadata", "labels", key), value)
    put(live, _WAITING, None)
    if not work.was_cordoned:
        put(live, _CORDON, None)
    at_origin = layout.labels.items() <= record.original.labels.items()
    write_record(live, None if at_origin else record.model_copy(update={"current": layout, "work": None}))


def _await_layout(session: Session, name: str, layout: NodeLayout) -> str | None:
    """None once the manager reports success and the node offers the devices; else what went wrong."""
    for _ in polls(session.timeout_seconds):
        node = read_node(session.client.get(node_path(name)))
        state = node.labels.get(STATE_LABEL)
        if node.labels.get(CONFIG_LABEL) != layout.name:
            return f"Something changed the label {CONFIG_LABEL} meanwhile."
        if state == "failed":
            return f"The MIG manager failed to make the layout {layout.name}."
        if state == "success" and layout.offered_by(node):
            return None
    seen = f"reports {state}" if state else "has not answered"
    if state == "success":
        seen = f"reports success, but the node offers {layout_of(node, ()).describe()}"
    return f"Timed out after {session.timeout_seconds:g} s: the MIG manager {seen}."
