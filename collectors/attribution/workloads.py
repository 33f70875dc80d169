"""Makes one Workload from the pods that a top owner's container ran in, and from the owner's spec."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from collectors.attribution.claims import claim_as_seen, claim_of, claimed_by
from collectors.attribution.cluster_view import ClusterView, command_of, owner_fields
from collectors.attribution.gaps import gpu_in_runtime_too, milli_bytes, missing_samples, restricted_changes
from collectors.attribution.pods import resolve_gpu
from collectors.attribution.pooling import started_by
from collectors.attribution.recorded_changes import began_after, changes_of, recorded_changes, recorded_stop
from models.devices.catalog import plain_name
from models.devices.claims import Claimed
from models.devices.nvidia import WHOLE_GPU, mig_resource
from models.kube.disruption import is_notebook
from models.kube.fingerprints import Fingerprint, canonical_image
from models.kube.kinds import ContainerRef, Kind, Ref, split_kind_id
from models.kube.nodes import Node
from models.kube.objects import annotations_of, is_finished
from models.kube.opt_outs import STOP_AT_ANNOTATION, annotation_text, annotation_time, opt_out_of, owner_of
from models.kube.owners import Lifecycle, Pool, Target, WorkloadKey, spec_digest
from models.kube.placement import Placement, placement_of
from models.kube.pod_resources import pod_budget, read_amounts
from models.kube.program_changes import program_of
from models.kube.programs import Program
from models.kube.users import last_activity
from models.kube.waking import knative_waker
from models.resize.journal import ANNOTATION
from models.runtimes.parsing import stated_weights
from models.sizes import FIELDS, Gpu, Size
from models.usage.buckets import Reading, Window
from models.usage.history import PodRecord, Track
from models.usage.latency import MAX_LATENCY_ANNOTATION
from models.usage.workloads import Change, ContainerCommand, Member, PodUsage, RecordedStop, Workload
from models.values import Json, dig


@dataclass(frozen=True)
class ContainerHistory:
    """All that is known of one container in one pod."""

    record: PodRecord
    pod: PodUsage
    tracks: Sequence[Track]


@dataclass
class WorkloadParts:
    """All that belongs to one entry of the report."""

    key: WorkloadKey
    ref: Ref  # the top owner, or the kind and name of the pool
    pool: Pool | None
    owners: dict[Ref, None] = field(default_factory=dict)  # several in a pool
    histories: list[ContainerHistory] = field(default_factory=list)


def workload_of(
    group: WorkloadParts, view: ClusterView, nodes: Mapping[str, Node], window: Window
) -> Workload:
    key, objects = group.key, view.inventory.objects
    histories = sorted(group.histories, key=lambda history: _age(history, view))
    live = [ref for history in histories if (ref := ("Pod", history.record.pod)) in objects]
    owner = _newest_owner(group, histories, view)
    document = objects.get(owner)
    template = view.container(owner, key.container, key.role)
    running = view.container(live[-1], key.container) if live else None
    # Where a kind has no pod template, its operator adds the rest, so the pod says more.
    described = template if template and (template.pod_spec_path is not None or not running) else running
    placement = placement_of(
        described.pod if described else {},
        document,
        _replicas(group, template, live, view),
        running.pod if running else None,
    )
    if described:
        placement = view.before_kueue(placement, owner if described is template else live[-1], key.role)
    if placement.queue and template and template.replicas:
        placement = placement.model_copy(update={"pods_per_job": template.replicas})
    claimed = claimed_by(template, running)
    kind, lifecycle = view.kinds.get(owner[0]), _lifecycle(group, view)
    current = _current(template, claimed, histories, placement, nodes, bool(kind and kind.inherits_resources))
    readings = (view.inventory.readings.get((history.record.pod, key.container)) for history in histories)
    pods = tuple(history.pod if current.gpu else replace(history.pod, devices=()) for history in histories)
    if group.pool or (kind and kind.is_one_run):
        pods = tuple(_as_run(pod, history, view) for pod, history in zip(pods, histories, strict=True))
    elif kind and kind.lifecycle == "interactive":
        pods = tuple(
            replace(pod, fingerprint=history.record.fingerprint)
            for pod, history in zip(pods, histories, strict=True)
        )
    interactive = lifecycle == "interactive"
    init = described.init if described else any(history.record.init for history in histories)
    metadata = [  # the nearest first
        *map(objects.get, (owner, *group.owners)),
        described.pod if described else None,
        *map(objects.get, reversed(live)),
        {"metadata": {"annotations": view.inventory.annotations}},
    ]
    facts, server, server_stop = view.stop_facts, view.hub_server(owner), view.server_stop(owner)
    opt_out = opt_out_of(metadata, facts.today)
    members = {
        ref[1]: Member(
            owner_of(
                [objects[ref], *(each.pod for each in view.containers(ref)), metadata[-1]], view.owner_keys
            ),
            annotation_time(objects[ref], STOP_AT_ANNOTATION),
            would_stop=not (kind and kind.unmet(objects[ref], "stop")),
        )
        for ref in group.owners
        if view.is_active(ref)
    }
    live_pods = [objects[ref] for ref in live]
    callable_pods = [*live_pods, *([described.pod] if described else [])]
    protected_from, changed_by = view.protections(owner, live) if current.gpu else ({}, None)
    program = None
    if template and kind and not kind.is_one_run:  # a run has its fingerprint
        program = program_of(template, document if kind.runs_as else None)
    return Workload(
        key=key,
        current=current,
        pods=pods,
        lifecycle=lifecycle,
        api_group=split_kind_id(owner[0])[1],
        program=replace(
            _command(template, running, histories), owner_fields=owner_fields(document, template)
        ),
        target=_target(kind, document, template is not None, program)
        if document and not group.pool
        else None,
        pool=group.pool,
        placement=placement,
        whole_cores=bool(kind and kind.counts_whole_cores(document or {})),
        init=init,
        start_order=next((spec.start_order for spec in (running, template) if spec), None),
        pod_budget=pod_budget(described.pod if described else {}),
        pod_overhead=read_amounts(dig(running.pod, "spec", "overhead")) if running else {},
        claim=claim_of(claimed, current.gpu, nodes.get(pods[-1].node or "") if pods else None),
        ignored=opt_out is not None,
        ignored_by=opt_out or "",
        max_snooze=facts.max_snooze,
        snoozed_too_long=opt_out is not None and not opt_out_of(metadata, facts.today, facts.max_snooze),
        owner=server_stop.owner if server_stop else owner_of(metadata, view.owner_keys),
        stops=_stops(group, pods, view),
        stop_at=min(filter(None, (member.stop_at for member in members.values())), default=None),
        members=members,
        runs_notebook=interactive or any(map(is_notebook, live_pods)),
        last_activity=server.last_activity if server else last_activity(document),
        called_through=view.called_through(owner, callable_pods) if current.gpu else None,
        protected_from=protected_from,
        changed_by=changed_by if "Pod" in view.inventory.listed_kinds else None,
        waker=knative_waker(document or {}, key.role, live_pods),
        stated_weights=stated_weights([document, described.pod if described else None]),
        stated_latency=next(
            filter(None, (annotation_text(each, MAX_LATENCY_ANNOTATION) for each in metadata)), None
        ),
        changes=() if group.pool else _changes(histories),  # a pool's runs differ, and any may come again
        recorded_changes=recorded_changes(kind, document, template),
        reading=_busiest(list(filter(None, readings))),
        findings=(
            *missing_samples(interactive, () if init else pods, view, window),
            *milli_bytes(described),
            *gpu_in_runtime_too(owner, template, view),
            *restricted_changes(template, current.gpu is not None),
        ),
    )


def _stops(group: WorkloadParts, pods: Sequence[PodUsage], view: ClusterView) -> dict[str, RecordedStop]:
    """Finds our stops of the entry's objects, by name. Each run of a pool is stopped by itself."""
    stops = {}
    for ref in group.owners:
        if (by_hub := view.server_stop(ref)) and not any(began_after(pod, by_hub.at) for pod in pods):
            stops[ref[1]] = RecordedStop(by_hub.at, 1, gpu_model=by_hub.gpu_model)
        elif ANNOTATION in annotations_of(document := view.inventory.objects.get(ref, {})):
            own = [pod for pod in pods if not group.pool or pod.run == ref[1]]
            container = view.container(ref, group.key.container, group.key.role)
            if container and (stop := recorded_stop(document, container, own, view.kueue_workloads(ref))):
                stops[ref[1]] = stop
    return stops


def _as_run(pod: PodUsage, history: ContainerHistory, view: ClusterView) -> PodUsage:
    """Adds whether its run has ended, and what it ran. Of one that is gone, metrics name the image."""
    record, objects = history.record, view.inventory.objects
    document, owner = objects.get(("Pod", pod.pod)), objects.get(record.owner)
    ended = True if is_finished(owner or document or {}) else None
    if not ended and document and view.is_active(("Pod", pod.pod)):
        ended = False
    # An image that metrics name by its digest cannot be compared with a manifest's tag.
    image = record.image or _newest_image(history.tracks)
    named = Fingerprint(image=canonical_image(image)) if image and "sha256:" not in image else None
    return replace(pod, ended=ended, fingerprint=record.fingerprint or named)


def _lifecycle(group: WorkloadParts, view: ClusterView) -> Lifecycle:
    if view.hub_server(group.ref) or view.server_stop(group.ref):
        return "interactive"
    labels = {key: value for history in group.histories for key, value in history.record.labels.items()}
    tool = started_by(min(group.owners), labels, view)
    if tool and tool.lifecycle == "interactive":
        return tool.lifecycle
    if (kind := view.kinds.get(group.ref[0])) and not group.pool:
        return kind.lifecycle
    return "batch" if group.pool or any(history.record.run for history in group.histories) else "service"


def _age(history: ContainerHistory, view: ClusterView) -> tuple[object, ...]:
    """Sorts pods oldest first. A pod that exists and has no usage yet is the newest of all."""
    document = view.inventory.objects.get(("Pod", history.record.pod))
    usage, created = history.pod.usage, dig(document, "metadata", "creationTimestamp") or ""
    active = document is not None and not is_finished(document)
    return active, created if active else "", usage.last_bucket, usage.first_bucket, history.record.pod


def _newest_owner(group: WorkloadParts, histories: list[ContainerHistory], view: ClusterView) -> Ref:
    objects = view.inventory.objects
    if waiting := [ref for ref in group.owners if view.is_active(ref)]:
        return max(waiting, key=lambda ref: (objects[ref]["metadata"].get("creationTimestamp", ""), ref))
    return histories[-1].record.owner if histories else max(group.owners)


def _current(
    template: ContainerRef | None,
    claimed: Claimed | None,
    histories: list[ContainerHistory],
    placement: Placement,
    nodes: Mapping[str, Node],
    inherits: bool,
) -> Size:
    """Returns what the next pod will ask for: by the owner's template, or else as its newest pod did."""
    sizes = [history.record.size for history in histories if history.record.size]
    stated = template is not None and (
        template.pod_spec_path is not None or bool(template.resources) or not sizes
    )
    size = template.size() if template and stated else sizes[-1] if sizes else Size()
    if inherits and sizes:
        size = _merged_size(size, sizes[-1])
    holder = next((history for history in reversed(histories) if history.pod.devices), None)
    if size.gpu and size.gpu.is_claim:
        gpu = claimed.gpu if claimed else size.gpu
        return size.model_copy(
            update={"gpu": gpu and claim_as_seen(gpu, holder.pod.devices if holder else ())}
        )
    if size.gpu is None:
        # Metrics do not show a claim or a fraction, so only the API server can say that there is no GPU.
        certain = (stated and not inherits) or (histories and histories[-1].record.confirmed)
        return size if certain or holder is None else size.model_copy(update={"gpu": _gpu_seen(holder.pod)})
    allowed = [node for node in nodes.values() if node.gpus and node.admits(placement)]
    for history in reversed(histories):
        asked = history.record.size.gpu if history.record.size else None
        node = nodes.get(history.pod.node or "")
        same = asked is None or asked.resource == size.gpu.resource
        if same and (node or history.pod.devices) and (node is None or node in allowed or not allowed):
            return resolve_gpu(size, node, history.pod.devices)
    meanings = {node.resolve(size.gpu) for node in allowed if node.gpus.get(size.gpu.resource)}
    return size.model_copy(update={"gpu": meanings.pop()}) if len(meanings) == 1 else size


def _merged_size(own: Size, pod: Size) -> Size:
    """Returns the owner's values, and its newest pod's for those that it leaves to a runtime."""
    inherited = {name: value for name, value in pod if getattr(own, name) is None}
    for request, limit in (FIELDS["cpu"], FIELDS["memory"]):
        if getattr(own, limit) is not None and getattr(pod, request) == getattr(pod, limit):
            inherited.pop(request, None)  # the API server copied it from the limit
    return own.model_copy(update=inherited)


def _gpu_seen(pod: PodUsage) -> Gpu:
    last = max(used.usage.last_bucket for used in pod.devices)
    held = [used.device for used in pod.devices if used.usage.last_bucket == last]
    profile = held[0].profile
    return Gpu(resource=mig_resource(profile) if profile else WHOLE_GPU, count=len(held), profile=profile)


def _replicas(
    group: WorkloadParts, template: ContainerRef | None, live: list[Ref], view: ClusterView
) -> int | None:
    """Returns how many pods are wanted now, or None if that cannot be told."""
    objects = view.inventory.objects
    active = sum(map(view.is_active, live))
    if group.ref[0] not in view.inventory.listed_kinds:
        return active if "Pod" in view.inventory.listed_kinds else None
    kind = view.kinds.get(group.ref[0])
    wanting = [
        ref for ref in group.owners if view.is_active(ref) and (kind is None or kind.is_running(objects[ref]))
    ]
    if not wanting:
        return 0
    if template is None or template.replicas is None:
        return active or len(wanting)
    return template.replicas * len(wanting)


def _command(
    template: ContainerRef | None, running: ContainerRef | None, histories: list[ContainerHistory]
) -> ContainerCommand:
    if template and running and template.pod_spec_path is None:
        actual = command_of(running)
        return replace(actual, arguments=(*actual.arguments, *command_of(template).arguments))
    if container := template or running:
        return command_of(container)
    images = (history.record.image or _newest_image(history.tracks) for history in reversed(histories))
    return ContainerCommand(image=next(filter(None, images), ""))


def _newest_image(tracks: Sequence[Track]) -> str:
    seen = [(track.usage.last_bucket, track.image) for track in tracks if track.image]
    return max(seen)[1] if seen else ""


def _target(kind: Kind | None, document: Json, in_template: bool, program: Program | None) -> Target:
    metadata, unscaled = document["metadata"], kind.without_autoscaled(document) if kind else None
    return Target(
        api_version=document["apiVersion"],
        uid=metadata.get("uid"),
        resource_version=metadata.get("resourceVersion"),
        generation=metadata.get("generation"),
        spec_digest=spec_digest(document),
        unscaled_digest=spec_digest(unscaled) if unscaled else None,
        replicas=replicas if isinstance(replicas := dig(document, "spec", "replicas"), int) else None,
        in_template=in_template,
        program=program,
    )


def _changes(histories: list[ContainerHistory]) -> tuple[Change, ...]:
    # cAdvisor and the API server spell one image differently, so the two are never compared.
    images = [(track.image, track.usage) for history in histories for track in history.tracks if track.image]
    # Nor are the first release's digests compared with fingerprints.
    stored_digests = not any(history.record.fingerprint for history in histories)
    prints = (history.record.fingerprint for history in histories)
    hidden = {
        name for found in prints if found for name, value in (found.arguments or {}).items() if not value
    }
    cards = [(held.device.model_name, held.usage) for history in histories for held in history.pod.devices]
    spelt = {plain_name(name): name for name, _ in reversed(cards)}  # a node's label has another spelling
    return changes_of(
        images or [(history.record.image, history.pod.usage) for history in histories],
        [(_arguments(history.record, stored_digests, hidden), history.pod.usage) for history in histories],
        [(spelt[plain_name(name)], usage) for name, usage in cards],
    )


def _arguments(record: PodRecord, stored_digests: bool, hidden: set[str]) -> str:
    """Spells a record's arguments, but for those that any record hides as a secret."""
    if stored_digests or record.fingerprint is None:
        return record.arguments_digest if stored_digests else ""
    return str(
        {
            name: "" if name in hidden else value
            for name, value in (record.fingerprint.arguments or {}).items()
        }
    )


def _busiest(readings: list[Reading]) -> Reading | None:
    if not readings:
        return None
    return Reading(
        cpu_cores=max(reading.cpu_cores for reading in readings),
        memory_bytes=max(reading.memory_bytes for reading in readings),
    )
