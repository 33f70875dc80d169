"""The autoscalers that target a workload now, which its report may not have seen."""

from collections.abc import Sequence

from collectors.attribution.autoscalers import Autoscalers
from collectors.attribution.owners import Owners
from collectors.kube.inventory import AUTOSCALERS, Inventory
from models.kube.kinds import Ref
from models.kube.objects import controller_of, scale_target
from models.resize.guards import Refusal
from models.sizes import Resource, Size
from models.values import Json, dig
from recommender.applying.changes import WorkloadChange
from recommender.applying.objects import Owner
from recommender.applying.session import Session

_KINDS = {
    "horizontalpodautoscalers": "HorizontalPodAutoscaler",
    "verticalpodautoscalers": "VerticalPodAutoscaler",
    "scaledobjects": "ScaledObject",
}


class Scalers:
    def __init__(self, session: Session, owner: Owner, pods: Sequence[Json]) -> None:
        self._ref: Ref = (owner.kind.kind, owner.name)
        self._documents: list[Json] = []
        self._unread: list[str] = []
        for group, versions, plural in AUTOSCALERS:
            path = f"/apis/{group}/{versions[0]}/namespaces/{owner.namespace}/{plural}"
            found = session.client.try_list(path)
            self._documents += [{**scaler, "kind": _KINDS[plural]} for scaler in found or ()]
            self._unread += [f"{_KINDS[plural]}s"] if found is None else []
        # An operator's autoscaler targets what the operator made, such as a KServe predictor's Deployment.
        parents: dict[Ref, Ref | None] = dict.fromkeys(_controllers(pods), self._ref)
        owners = Owners(session.kinds, Inventory(), {**parents, self._ref: None})
        self._steering = Autoscalers(self._documents, owners)

    @property
    def set_replicas(self) -> bool:
        horizontal = (scaler for scaler in self._documents if dig(scaler, "spec", "scaleTargetRef"))
        return self._ref in map(scale_target, horizontal)

    @property
    def notes(self) -> list[str]:
        unread = ", ".join(self._unread)
        return [f"{unread} cannot be listed with this account, so they were not checked."] if unread else []

    def refuse_steered(self, change: WorkloadChange) -> None:
        """A report keeps such a request too, and raises only the limit after an OOM kill or throttling."""
        edited = {edit.group for edit in change.edits}
        for advice in change.containers:
            for resource, scaler in self._steering.of(self._ref, advice.container).items():
                moves = _request(advice.wanted, resource) != _request(advice.current, resource)
                if moves and (advice.role, advice.container, resource) in edited:
                    effect = (
                        f"sets the {resource} of {advice.container}, and would override the new size"
                        if scaler.startswith("Vertical")
                        else f"scales it on {resource}, so a new size would change the number of pods"
                    )
                    raise Refusal(f"{scaler} {effect}.", "Make a new report, which keeps that resource.")


def _controllers(pods: Sequence[Json]) -> list[Ref]:
    refs = [(owner["kind"], owner["name"]) for owner in filter(None, map(controller_of, pods))]
    return refs + [("Deployment", name.rpartition("-")[0]) for kind, name in refs if kind == "ReplicaSet"]


def _request(size: Size, resource: Resource) -> object:
    return {"cpu": size.reserved_cores, "memory": size.reserved_bytes, "gpu": size.gpu}[resource]
