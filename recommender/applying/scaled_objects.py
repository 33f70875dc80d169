"""Lets a workload scale to zero through its KEDA ScaledObject, which carries its own undo record."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from models.kube.kinds import Kind
from models.kube.objects import scale_target
from models.kube.waking import keda_waker
from models.resize.accepted_edits import scaling_edits
from models.resize.advice import WorkloadResize
from models.resize.edits import Edit, make
from models.resize.guards import Refusal
from models.resize.records import UndoStep, read_steps, still_ours, write_steps
from models.values import Json
from recommender.applying import refusals
from recommender.applying.changes import Changed, WorkloadChange
from recommender.applying.events import record_event
from recommender.applying.objects import Owner, require_names
from recommender.applying.session import Session
from recommender.applying.writer import Writer

SCALED_OBJECT = Kind(kind="ScaledObject", group="keda.sh", versions=("v1alpha1",), live_patch="new-pods")


@dataclass(frozen=True)
class ScalerChange:
    scaler: Owner
    request: WorkloadResize
    edits: Sequence[Edit]

    def write(self, client: Writer) -> None:
        """The values and their undo record go in one request."""
        seen, request, now = self.scaler.document, self.request, datetime.now(UTC)
        step = UndoStep(at=now, report=request.made_at, edits=tuple(self.edits), by_plan=request.by_plan)

        def edit(live: Json) -> None:
            if live["spec"] != seen["spec"]:
                raise Changed("its ScaledObject was edited a moment ago")
            write_steps(live, [*still_ours(SCALED_OBJECT, live, read_steps(live)), step])
            make(SCALED_OBJECT, live, self.edits)

        client.update(self.scaler.path, edit)
        if not client.dry_run:
            record_event(client, seen, "Rightsized", f"{request.workload} may now scale to zero.", now)


def scaler_change(session: Session, request: WorkloadResize, owner: Owner) -> ScalerChange | None:
    """None unless the request scales to zero through KEDA. Raises if that is no longer safe."""
    advice = request.scaled_by_keda
    if advice is None or advice.scale_to_zero is None:
        return None
    name = advice.scale_to_zero.name
    require_names(name)
    document = session.client.find(SCALED_OBJECT.path(owner.namespace, name))
    if document is None or not _targets(document, owner):
        raise Changed(f"ScaledObject {name} no longer scales it")
    scaler = Owner(SCALED_OBJECT, document)
    edits = scaling_edits(document, advice.scale_to_zero, advice.role, advice.container)
    if edits:
        if keda_waker([document]) is None:
            raise Refusal(f"ScaledObject {name} is paused, or has no trigger left that a request would fire.")
        refusals.refuse_ignored(session.client, scaler)
        refusals.refuse_reverted(scaler)
        refusals.refuse_unless_allowed(session, WorkloadChange(scaler, request, tuple(edits)))
    return ScalerChange(scaler, request, edits)


def changed_scalers(session: Session, owner: Owner) -> list[Owner]:
    """The workload's ScaledObjects that have something to undo."""
    listed = session.client.try_list(SCALED_OBJECT.path(owner.namespace)) or ()
    documents = (
        {"apiVersion": SCALED_OBJECT.api_version(), "kind": "ScaledObject", **item} for item in listed
    )
    return [Owner(SCALED_OBJECT, item) for item in documents if _targets(item, owner) and read_steps(item)]


def _targets(scaler: Json, owner: Owner) -> bool:
    return scale_target(scaler) == (owner.kind.kind, owner.name)
