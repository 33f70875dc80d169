"""A namespace's objects as the API server showed them, with their containers and what those run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta

from collectors.attribution.claims import with_claims
from collectors.kube.inventory import Inventory
from collectors.prometheus.kube_state import label_name
from models.findings import Finding, FindingCode
from models.kube.disruption import ChangedThrough, Situation
from models.kube.hubs import HubServer, HubServers, ServerStop
from models.kube.kinds import ContainerRef, Kind, Ref
from models.kube.kueue import with_default_queue
from models.kube.kueue_flavors import before_admission
from models.kube.objects import is_finished, labels_of
from models.kube.placement import Placement
from models.kube.users import ways_to_call
from models.quantities import parse_bytes
from models.refusals import Code
from models.usage.workloads import ContainerCommand
from models.values import Json, dig


def command_of(container: ContainerRef) -> ContainerCommand:
    """Returns the image, arguments and variables. A KServe model's runtime and format count as arguments."""
    spec = container.spec
    runtime = (spec.get("runtime"), dig(spec, "modelFormat", "name"))  # KServe
    words = (*(spec.get("command") or ()), *(spec.get("args") or ()), *filter(None, runtime))
    listed = (item for item in spec.get("env") or () if isinstance(item, dict))
    # A variable that is read from the container's own resources follows a resize, and so pins nothing.
    variables = [item for item in listed if not dig(item, "valueFrom", "resourceFieldRef")]
    return ContainerCommand(
        image=str(spec.get("image") or ""),
        arguments=tuple(map(str, words)),
        environment={str(item.get("name")): str(item.get("value", "")) for item in variables},
        shared_memory_bytes=_shared_memory(container),
        referenced_variables=frozenset(str(item.get("name")) for item in variables if item.get("valueFrom")),
    )


def owner_fields(document: Json | None, container: ContainerRef | None) -> dict[str, str]:
    """Returns the plain values beside and above a container's template, such as `rayStartParams.num-cpus`."""
    if document is None or container is None:
        return {}
    path = container.resources_path if container.pod_spec_path is None else container.pod_spec_path[:-1]
    fields: dict[str, object] = {}
    for depth in range(1, len(path)):  # outermost first, so that the nearest value stands
        block = dig(document, *path[:depth])
        for key, value in block.items() if isinstance(block, dict) else ():
            inner = value.items() if isinstance(value, dict) and key != path[depth] else ()
            fields |= {key: value} | {f"{key}.{name}": nested for name, nested in inner}
    return {name: str(value) for name, value in fields.items() if isinstance(value, str | int | float)}


def _shared_memory(container: ContainerRef) -> int | None:
    mounted = {dig(mount, "name") for mount in container.spec.get("volumeMounts") or ()}
    limits = [
        dig(volume, "emptyDir", "sizeLimit")
        for volume in dig(container.pod, "spec", "volumes") or ()
        if dig(volume, "name") in mounted and dig(volume, "emptyDir", "medium") == "Memory"
    ]
    if not limits:
        return None
    return sum(map(parse_bytes, limits)) if all(limits) else 0


def metric_labels(document: Json) -> dict[str, str]:
    """Returns an object's labels, with keys as kube-state-metrics spells them."""
    return {label_name(key): value for key, value in labels_of(document).items()}


@dataclass(frozen=True)
class StopFacts:
    """What bears on the stops in a namespace, and is not among its objects."""

    today: date | None = None
    max_snooze: timedelta | None = None
    hub: HubServers | None = None
    server_stops: Mapping[str, ServerStop] = field(default_factory=dict)  # by pod


@dataclass
class ClusterView:
    """Answers questions on a namespace's live objects. With no API server, every answer is "unknown"."""

    kinds: Mapping[str, Kind]
    inventory: Inventory = field(default_factory=Inventory)
    owner_keys: Sequence[str] = ()  # the annotations and labels that name a person; empty for the usual ones
    stop_facts: StopFacts = field(default_factory=StopFacts)
    findings: dict[Ref, Finding] = field(default_factory=dict)
    _containers: dict[Ref, list[ContainerRef]] = field(default_factory=dict)

    def containers(self, ref: Ref) -> list[ContainerRef]:
        if ref not in self._containers:
            self._containers[ref] = list(self._readable_containers(ref))
        return self._containers[ref]

    def container(self, ref: Ref, name: str, role: str | None = None) -> ContainerRef | None:
        """Returns the container of that name and role, or else of the role that its kind falls back on."""
        by_role = {found.role: found for found in reversed(self.containers(ref)) if found.name == name}
        if role in by_role or not by_role:
            return by_role.get(role)
        return by_role.get(self.kinds[ref[0]].role_fallbacks.get(role or "", ""))

    def labels(self, ref: Ref) -> dict[str, str]:
        return metric_labels(self.inventory.objects.get(ref, {}))

    def is_active(self, ref: Ref) -> bool:
        """Says whether the object exists and has not finished."""
        return ref in self.inventory.objects and not is_finished(self.inventory.objects[ref])

    def kueue_workloads(self, ref: Ref) -> Sequence[Json]:
        return self.inventory.kueue_workloads_of.get(
            dig(self.inventory.objects.get(ref), "metadata", "uid"), ()
        )

    def hub_server(self, ref: Ref) -> HubServer | None:
        """Returns the server that a hub runs in this bare pod."""
        hub = self.stop_facts.hub
        return hub.server_in(ref[1]) if hub and ref[0] == "Pod" else None

    def server_stop(self, ref: Ref) -> ServerStop | None:
        """Returns our stop of the hub's server that ran in this pod, if the pod is known to be gone."""
        gone = ref[0] == "Pod" and "Pod" in self.inventory.listed_kinds and ref not in self.inventory.objects
        return self.stop_facts.server_stops.get(ref[1]) if gone else None

    def before_kueue(self, placement: Placement, source: Ref, role: str | None) -> Placement:
        """Returns the placement that was read from `source` as Kueue will be given it the next time."""
        kind, document = self.kinds[source[0]], self.inventory.objects[source]
        if kind.runs_as:  # Kueue sees only the Jobs of a CronJob, and never writes to its template
            return with_default_queue(placement, self.inventory.constraints.local_queues)
        if placement.queue is None or kind.queued_by_pod or kind.is_stopped(document):
            return placement
        return before_admission(placement, self.kueue_workloads(source), role)

    def protections(self, owner: Ref, pods: Sequence[Ref]) -> tuple[dict[str, str], ChangedThrough | None]:
        """Asks the rule on disruptions what would keep the engine from evicting, stopping and resizing it."""
        inventory, kind = self.inventory, self.kinds.get(owner[0])
        if kind is None or owner not in inventory.objects:
            return {}, "owner"
        blind = not {"horizontalpodautoscalers", "scaledobjects"}.isdisjoint(inventory.unreadable)
        situation = Situation(
            kind,
            inventory.objects[owner],
            [inventory.objects[pod] for pod in pods],
            namespace={"metadata": {"annotations": inventory.annotations}},
            autoscalers=None if blind else inventory.autoscalers,
            budgets=inventory.disruption_budgets,
            kueue_workloads=self.kueue_workloads(owner),
            today=self.stop_facts.today,
            max_snooze=self.stop_facts.max_snooze,
            hub=self.stop_facts.hub,
        )
        unchecked = {"stop": Code.UNCHECKED.value} if inventory.services is None else {}
        try:
            return unchecked | situation.lasting_objections(), situation.changed_through()
        except (TypeError, AttributeError, ValueError):  # a custom resource's schema may let anything through
            return {}, "owner"

    def called_through(self, owner: Ref, pods: Sequence[Json]) -> str | None:
        """Names one way in which others can call the pods of the owner, if there is any."""
        inventory, kind = self.inventory, self.kinds.get(owner[0])
        if kind is None or owner not in inventory.objects:
            return None
        return next(ways_to_call(kind, inventory.objects[owner], pods, inventory.services or ()), None)

    def _readable_containers(self, ref: Ref) -> Iterator[ContainerRef]:
        """Yields the containers, and a finding for each that is malformed, as in a schemaless kind."""
        kind, document = self.kinds.get(ref[0]), self.inventory.objects.get(ref)
        for container in kind.containers(document) if kind and document else ():
            try:
                container.size(), command_of(container)
                resolved = with_claims(container, self.inventory.constraints.dra)
            except (ValueError, TypeError, AttributeError) as error:
                what = str(error).splitlines()[0] if type(error) is ValueError else "a value is out of range"
                self.findings[ref] = Finding(
                    code=FindingCode.NOT_CHECKED,
                    message=f"{ref[0]} {ref[1]}: the spec of container {container.name} cannot be read "
                    f"({what}). Correct the object.",
                )
            else:
                yield resolved
