"""Turns a report's advice into edits of the live object, and notices if that is no longer the same."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from models.devices.catalog import Catalog
from models.errors import RightsizerError
from models.kube.kinds import ContainerRef
from models.kube.nodes import Node
from models.kube.obstacles import Obstacle
from models.kube.owners import spec_digest
from models.resize.advice import ContainerResize, WorkloadResize
from models.resize.edits import Edit, find_container
from models.resize.records import read_steps, without
from models.resize.resizer import ResizeOptions, Resizer
from models.sizes import Size
from models.values import Json, dig
from recommender.applying.objects import Owner
from recommender.formats import words

_USUAL_REPLICAS = range(129)


class Changed(RightsizerError):
    """The advice was for something else than what is there now."""

    def __init__(self, how: str) -> None:
        super().__init__(f"It changed since the report: {how}.", "Make a new report.")


@dataclass(frozen=True)
class WorkloadChange:
    owner: Owner
    request: WorkloadResize
    edits: tuple[Edit, ...]
    notes: tuple[str, ...] = ()

    @property
    def containers(self) -> list[ContainerResize]:
        """Those that cause an edit."""
        edited = {(edit.role, edit.container) for edit in self.edits}
        return [advice for advice in self.request.containers if (advice.role, advice.container) in edited]

    @property
    def obstacles(self) -> list[Obstacle]:
        """What the report found in the way of these edits. A claimed GPU is never one of them."""
        return [
            obstacle
            for advice in self.containers
            for obstacle in advice.obstacles
            if not (obstacle.resource == "gpu" and advice.wanted.gpu and advice.wanted.gpu.is_claim)
        ]


def resize_options(request: WorkloadResize) -> ResizeOptions:
    return ResizeOptions(lower_memory_without_start=request.named)


def template_change(
    owner: Owner, request: WorkloadResize, nodes: Sequence[Node] | None, catalog: Catalog
) -> WorkloadChange:
    """The edits that the template still needs; none if it has the advised sizes."""
    resizer = Resizer(catalog, nodes, resize_options(request))
    basis = reported_version(owner, request) or owner.document
    edits: dict[tuple[object, ...], Edit] = {}
    notes = [note for advice in request.containers for note in advice.notes]
    for advice in (advice for advice in request.containers if advice.advised):
        container = find_container(owner.kind, owner.document, advice.role, advice.container)
        if container is None:
            notes.append(f"Container {advice.container} is not in the template, so it stays as it is.")
            continue
        reported = find_container(owner.kind, basis, advice.role, advice.container) or container
        resize = resizer.resize(owner.document, container, advice, reported.size(), request.containers)
        if resize.refusals:
            raise resize.refusals[0]
        notes += resize.warnings if resize.edits or not request.named else ()
        notes += resize.notes
        for edit in resize.edits:
            edits.setdefault(edit.target, edit)
    return WorkloadChange(owner, request, tuple(edits.values()), tuple(notes))


def reported_version(owner: Owner, request: WorkloadResize) -> Json | None:
    """The object as the report saw it, if only scaling and this report's own advice have changed it since."""
    target = request.target
    if target is None:
        return None
    if target.generation is None and target.spec_digest is None:
        return owner.document
    if target.generation == owner.document["metadata"].get("generation"):
        return owner.document
    # The generation also rises with an annotation, a rollback or an undo, which leave the spec as it was.
    versions = list(_versions(owner, request))
    candidates = itertools.chain(versions, _rescaled(versions, request))
    return next((candidate for candidate in candidates if spec_digest(candidate) == target.spec_digest), None)


def _rescaled(versions: Sequence[Json], request: WorkloadResize) -> Iterator[Json]:
    """The versions with the replicas that the report saw. A file from an earlier release does not say."""
    target = request.target
    guesses = (
        *(advice.replicas for advice in request.containers if advice.replicas is not None),
        *_USUAL_REPLICAS,
    )
    for count in [target.replicas] if target and target.replicas is not None else guesses:
        for version in versions:
            if dig(version, "spec", "replicas") is not None:
                yield {**version, "spec": {**version["spec"], "replicas": count}}


def _versions(owner: Owner, request: WorkloadResize) -> Iterator[Json]:
    document = owner.document
    yield document
    for step in reversed(read_steps(document)):
        if step.report != request.made_at:
            return
        yield (document := without(owner.kind, document, step))


def require_same_object(owner: Owner, request: WorkloadResize) -> None:
    target = request.target
    if target and target.uid and target.uid != owner.document["metadata"]["uid"]:
        raise Changed("it was made anew, or the report is of another cluster")


def require_unchanged(change: WorkloadChange, *, autoscaled: bool) -> None:
    """`autoscaled` is whether an autoscaler sets its replicas, which are then no one's edit."""
    owner, request = change.owner, change.request
    basis = reported_version(owner, request)
    for advice in change.containers if basis else request.containers:
        container = find_container(owner.kind, basis or owner.document, advice.role, advice.container)
        if container and _differ(container.size(), advice.current):
            raise _resized(container, advice)
    if basis is None:
        raise Changed(f"its spec was edited (now generation {owner.document['metadata'].get('generation')})")
    before, now = dig(basis, "spec", "replicas"), owner.spec("replicas")
    if before != now and not autoscaled:
        raise Changed(f"its replicas went from {before} to {now}, and no autoscaler was found that sets them")


def require_same_sizes(change: WorkloadChange, running: Sequence[ContainerRef]) -> None:
    """All that a report without `target` can show. What a template leaves to defaults must be on a pod."""
    owner = change.owner
    for advice in change.request.containers:
        container = find_container(owner.kind, owner.document, advice.role, advice.container)
        if container is None:
            continue
        reported = _in_effect(advice.current)
        stated = zip(_in_effect(container.size()), reported, strict=True)
        same = (
            _in_effect(source.size()) == reported
            for source in (container, *running)
            if source.name == container.name
        )
        if any(ours not in (None, theirs) for ours, theirs in stated) or not any(same):
            raise _resized(container, advice)


def _resized(container: ContainerRef, advice: ContainerResize) -> Changed:
    return Changed(
        f"{container.name} asks for {words.size(container.size())}, not {words.size(advice.current)}"
    )


def _in_effect(size: Size) -> list[Any]:
    requests = {"cpu_request_cores": size.reserved_cores, "memory_request_bytes": size.reserved_bytes}
    return _stated(size.model_copy(update=requests))


def _differ(live: Size, reported: Size) -> bool:
    """A report fills in defaults and what a GPU name means on its node, so only stated values count."""
    pairs: Iterable[tuple[Any, Any]] = zip(_stated(live), _stated(reported), strict=True)
    return any(ours != theirs and None not in (ours, theirs) for ours, theirs in pairs)


def _stated(size: Size) -> list[Any]:
    return [value for name, value in size if name != "gpu"] + [
        # An object does not show what its claims are for, nor how many GPUs they give.
        (size.gpu.resource, size.gpu.count) if size.gpu and not size.gpu.is_claim else None
    ]
