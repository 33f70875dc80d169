"""A namespace's objects as the API server showed them, with their containers found by kind."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from collectors.attribution.specs import program_of
from collectors.kube.inventory import Inventory
from collectors.prometheus.kube_state import label_name
from models.findings import Finding, FindingCode
from models.kube.kinds import ContainerRef, Kind, Ref
from models.values import dig


@dataclass
class ClusterView:
    """With no API server the inventory is empty, and every answer here is "unknown"."""

    kinds: Mapping[str, Kind]
    inventory: Inventory = field(default_factory=Inventory)
    findings: dict[Ref, Finding] = field(default_factory=dict)
    _slots: dict[Ref, list[ContainerRef]] = field(default_factory=dict)

    def containers(self, ref: Ref) -> list[ContainerRef]:
        if ref not in self._slots:
            self._slots[ref] = list(self._readable_slots(ref))
        return self._slots[ref]

    def slot(self, ref: Ref, container: str, role: str | None = None) -> ContainerRef | None:
        named = [slot for slot in self.containers(ref) if slot.name == container]
        if exact := next((slot for slot in named if slot.role == role), None):
            return exact
        # A LeaderWorkerSet without a leader's template makes its leaders from the workers'.
        fallback = self.kinds[ref[0]].role_fallbacks.get(role or "") if named else None
        return next((slot for slot in named if fallback and slot.role == fallback), None)

    def labels(self, ref: Ref) -> dict[str, str]:
        """With keys as kube-state-metrics spells them."""
        labels = dig(self.inventory.objects.get(ref), "metadata", "labels") or {}
        return {label_name(key): value for key, value in labels.items()}

    def _readable_slots(self, ref: Ref) -> Iterator[ContainerRef]:
        """A custom resource's schema may let anything through. One bad object must not fail the report."""
        kind, document = self.kinds.get(ref[0]), self.inventory.objects.get(ref)
        for slot in kind.containers(document) if kind and document else ():
            try:
                slot.size(), program_of(slot)
            except (ValueError, TypeError, AttributeError) as error:
                what = str(error).splitlines()[0] if type(error) is ValueError else "a value is out of range"
                self.findings[ref] = Finding(
                    code=FindingCode.NOT_CHECKED,
                    message=f"{ref[0]} {ref[1]}: the spec of container {slot.name} cannot be read ({what}). "
                    "Correct the object.",
                )
            else:
                yield slot
