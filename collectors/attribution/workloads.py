"""Makes one Workload from the pods that a top owner's container ran in, and from the owner's spec."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from collectors.attribution.changes import changes_of
from collectors.attribution.cluster_view import ClusterView
from collectors.attribution.gaps import milli_bytes, missing_samples
from collectors.attribution.pods import really_held
from collectors.attribution.specs import is_finished, program_of
from models.devices.nvidia import WHOLE_GPU, mig_resource
from models.kube.kinds import ContainerRef, Ref
from models.kube.nodes import Node
from models.kube.opt_outs import is_opted_out
from models.kube.owners import Pool, Target, WorkloadKey, spec_digest
from models.kube.placement import Placement, placement_of
from models.kube.pod_resources import read_amounts
from models.sizes import Gpu, Size
from models.usage.buckets import Window
from models.usage.history import PodRecord, Track
from models.usage.readings import Reading
from models.usage.workloads import Change, ContainerCommand, PodUsage, Workload
from models.values import Json, dig


@dataclass(frozen=True)
class Member:
    record: PodRecord
    pod: PodUsage
    tracks: Sequence[Track]


@dataclass
class Group:
    """All that belongs to one entry of the report."""

    key: WorkloadKey
    pool: Pool | None
    owners: dict[Ref, None] = field(default_factory=dict)  # several in a pool
    members: list[Member] = field(default_factory=list)


def workload_of(group: Group, view: ClusterView, nodes: Mapping[str, Node], window: Window) -> Workload:
    key, objects = group.key, view.inventory.objects
    members = sorted(group.members, key=lambda each: _age(each, view))
    live = [ref for each in members if (ref := ("Pod", each.record.pod)) in objects]
    owner = _newest_owner(group, members, view)
    document = objects.get(owner)
    template = view.slot(owner, key.container, key.role)
    running = view.slot(live[-1], key.container) if live else None
    # Where a kind has no pod template, its operator adds the rest, so the pod says more.
    whole = template if template and (template.pod_spec_path is not None or not running) else running
    placement = placement_of(whole.pod if whole else {}, document, _replicas(group, template, live, view))
    current = _current(template, members, placement, nodes)
    kind = view.kinds.get(key.kind)
    batch = any(each.record.run for each in members) or group.pool is not None
    readings = [
        each for one in members if (each := view.inventory.readings.get((one.record.pod, key.container)))
    ]
    pods = tuple(each.pod if current.gpu else replace(each.pod, devices=()) for each in members)
    init = whole.init if whole else any(each.record.init for each in members)
    return Workload(
        key=key,
        current=current,
        pods=pods,
        lifecycle=kind.lifecycle if kind and not group.pool else "batch" if batch else "service",
        program=_program(template, running, members),
        target=_target(document, template is not None) if document and not group.pool else None,
        pool=group.pool,
        placement=placement,
        whole_cores=bool(kind and kind.whole_cores),
        init=init,
        start_order=next((each.start_order for each in (running, template) if each), None),
        pod_overhead=read_amounts(dig(running.pod, "spec", "overhead")) if running else {},
        ignored=_is_ignored([*group.owners, *live], whole, view),
        changes=() if group.pool else _changes(members),  # a pool's runs differ, and any may come again
        reading=_busiest(readings),
        findings=(*missing_samples(key.kind, () if init else pods, view, window), *milli_bytes(whole)),
    )


def _age(member: Member, view: ClusterView) -> tuple[object, ...]:
    """Oldest first. A pod that exists and has no usage yet is the newest of all."""
    document = view.inventory.objects.get(("Pod", member.record.pod))
    usage, created = member.pod.usage, dig(document, "metadata", "creationTimestamp") or ""
    active = document is not None and not is_finished(document)
    return active, created if active else "", usage.last_bucket, usage.first_bucket, member.record.pod


def _newest_owner(group: Group, members: list[Member], view: ClusterView) -> Ref:
    objects = view.inventory.objects
    if waiting := [ref for ref in group.owners if ref in objects and not is_finished(objects[ref])]:
        return max(waiting, key=lambda ref: (objects[ref]["metadata"].get("creationTimestamp", ""), ref))
    return (members[-1].record.kind, members[-1].record.name) if members else max(group.owners)


def _current(
    template: ContainerRef | None, members: list[Member], placement: Placement, nodes: Mapping[str, Node]
) -> Size:
    sizes = [each.record.size for each in members if each.record.size]
    stated = template is not None and (
        template.pod_spec_path is not None or bool(template.resources) or not sizes
    )
    size = template.size() if template and stated else sizes[-1] if sizes else Size()
    holder = next((each for each in reversed(members) if each.pod.devices), None)
    if size.gpu is None:
        # Metrics do not show a claim or a fraction, so only the API server can say that there is no GPU.
        certain = stated or (members and members[-1].record.confirmed)
        return size if certain or holder is None else size.model_copy(update={"gpu": _gpu_seen(holder.pod)})
    allowed = [node for node in nodes.values() if node.gpus and node.admits(placement)]
    for member in reversed(members):
        asked = member.record.size.gpu if member.record.size else None
        node = nodes.get(member.pod.node or "")
        same = asked is None or asked.resource == size.gpu.resource
        if same and (node or member.pod.devices) and (node is None or node in allowed or not allowed):
            return really_held(size, node, member.pod.devices)
    meanings = {node.resolve(size.gpu) for node in allowed if node.gpus.get(size.gpu.resource)}
    return size.model_copy(update={"gpu": meanings.pop()}) if len(meanings) == 1 else size


def _gpu_seen(pod: PodUsage) -> Gpu:
    last = max(each.usage.last_bucket for each in pod.devices)
    held = [each.device for each in pod.devices if each.usage.last_bucket == last]
    profile = held[0].profile
    return Gpu(resource=mig_resource(profile) if profile else WHOLE_GPU, count=len(held), profile=profile)


def _replicas(group: Group, template: ContainerRef | None, live: list[Ref], view: ClusterView) -> int | None:
    objects = view.inventory.objects
    active = sum(not is_finished(objects[ref]) for ref in live)
    if group.key.kind not in view.inventory.listed_kinds:
        return active if "Pod" in view.inventory.listed_kinds else None
    kind = view.kinds.get(group.key.kind)
    wanting = [
        ref
        for ref in group.owners
        if ref in objects and not is_finished(objects[ref]) and not (kind and kind.is_stopped(objects[ref]))
    ]
    if not wanting:
        return 0
    if template is None or template.replicas is None:
        return active or len(wanting)
    return template.replicas * len(wanting)


def _program(
    template: ContainerRef | None, running: ContainerRef | None, members: list[Member]
) -> ContainerCommand:
    if template and running and template.pod_spec_path is None:
        actual = program_of(running)
        return replace(actual, arguments=(*actual.arguments, *program_of(template).arguments))
    if slot := template or running:
        return program_of(slot)
    images = (each.record.image or _newest_image(each.tracks) for each in reversed(members))
    return ContainerCommand(image=next(filter(None, images), ""))


def _newest_image(tracks: Sequence[Track]) -> str:
    return max(((track.usage.last_bucket, track.image) for track in tracks if track.image), default=(0, ""))[
        1
    ]


def _target(document: Json, in_template: bool) -> Target:
    metadata = document["metadata"]
    return Target(
        api_version=document["apiVersion"],
        uid=metadata.get("uid"),
        resource_version=metadata.get("resourceVersion"),
        generation=metadata.get("generation"),
        spec_digest=spec_digest(document),
        replicas=replicas if isinstance(replicas := dig(document, "spec", "replicas"), int) else None,
        in_template=in_template,
    )


def _is_ignored(refs: list[Ref], slot: ContainerRef | None, view: ClusterView) -> bool:
    documents = [*map(view.inventory.objects.get, refs), slot.pod if slot else None]
    return is_opted_out([*documents, {"metadata": {"annotations": view.inventory.annotations}}])


def _changes(members: list[Member]) -> tuple[Change, ...]:
    # cAdvisor and the API server spell one image differently, so the two are never compared.
    images = [(track.image, track.usage) for each in members for track in each.tracks if track.image]
    return changes_of(
        images or [(each.record.image, each.pod.usage) for each in members],
        [(each.record.arguments_digest, each.pod.usage) for each in members],
        [(held.device.model_name, held.usage) for each in members for held in each.pod.devices],
    )


def _busiest(readings: list[Reading]) -> Reading | None:
    if not readings:
        return None
    return Reading(
        cpu_cores=max(each.cpu_cores for each in readings),
        memory_bytes=max(each.memory_bytes for each in readings),
    )
