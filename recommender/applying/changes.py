"""Turns what a report wishes into edits of the live object, and notices if that is no longer the same."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from models.devices.catalog import Catalog
from models.errors import RightsizerError
from models.kube.kinds import ContainerRef
from models.kube.nodes import GKE_PARTITION_LABEL, PRODUCT_LABEL, Node
from models.kube.owners import Target, spec_digest
from models.planning.selectors import node_selector
from models.sizes import WHOLE_GPU, Gpu, Size
from models.values import Json, dig
from recommender.applying.edits import Edit, edits_for, find_container
from recommender.applying.objects import Owner
from recommender.applying.records import read_steps, without
from recommender.applying.room import placement_of
from recommender.applying.session import Refusal
from recommender.applying.wishes import Request, Wish
from recommender.formats import words

_MEMORY_FIELDS = ("memory_request_bytes", "memory_limit_bytes")
_USUAL_REPLICAS = range(129)  # tried against the digest, since a plan does not hold the count


class Changed(RightsizerError):
    """The advice was for something else than what is there now."""

    def __init__(self, how: str) -> None:
        super().__init__(f"It changed since the report: {how}.", "Make a new report.")


@dataclass(frozen=True)
class Change:
    owner: Owner
    request: Request
    edits: tuple[Edit, ...]
    notes: tuple[str, ...] = ()

    @property
    def wishes(self) -> list[Wish]:
        """Those that cause an edit."""
        edited = {(edit.role, edit.container) for edit in self.edits}
        return [wish for wish in self.request.wishes if (wish.role, wish.container) in edited]


def target_of(request: Request) -> Target | None:
    return next((wish.target for wish in request.wishes if wish.target), None)


def template_change(owner: Owner, request: Request, nodes: Sequence[Node] | None, catalog: Catalog) -> Change:
    """The edits that the template still needs; none if it has the advised sizes."""
    basis = reported_version(owner, request)
    edits: dict[tuple[object, ...], Edit] = {}
    notes = []
    for wish in request.wishes:
        if not wish.advised:
            continue
        slot = find_container(owner.kind, owner.document, wish.role, wish.container)
        if slot is None:
            notes.append(f"Container {wish.container} is not in the template, so it stays as it is.")
            continue
        reported = find_container(owner.kind, basis or owner.document, wish.role, wish.container) or slot
        wanted, note = size_to_set(reported.size(), wish, request.named)
        notes += note
        if wish.wanted.gpu != wish.current.gpu and wish.current.gpu and reported.size().gpu is None:
            raise Refusal(
                f"The GPU of {wish.container} is not in its template, so a patch could not take it away.",
                "Change it where it comes from, such as its serving runtime.",
            )
        for edit in edits_for(owner.document, slot, wanted, _selector(slot, wish, nodes, catalog)):
            # A pod has one node selector, however many of its containers ask for it.
            edits.setdefault(
                (edit.role, edit.area != "nodeSelector" and edit.container, edit.area, edit.key), edit
            )
    return Change(owner, request, tuple(edits.values()), tuple(notes))


def size_to_set(now: Size, wish: Wish, named: bool) -> tuple[Size, list[str]]:
    """`now` with the advised fields changed, and a note if memory is held back."""
    advice = {name: value for name, value in wish.wanted if value != getattr(wish.current, name)}
    if named or wish.start_seen:
        return now.model_copy(update=advice), []
    # Without a limit a container may take any amount, so setting one lowers it.
    limit = now.memory_limit_bytes or wish.current.memory_limit_bytes or math.inf
    amounts = (now.reserved_bytes or wish.current.reserved_bytes or 0, limit)
    lowered = [
        name
        for name, amount in zip(_MEMORY_FIELDS, amounts, strict=True)
        if advice.get(name) is not None and advice[name] < amount
    ]
    note = (
        f"Memory of {wish.container} is not lowered: its start was not observed, and a start can need more "
        "than running does. Name the workload to lower it."
    )
    kept = {name: value for name, value in advice.items() if name not in lowered}
    return now.model_copy(update=kept), [note] if lowered else []


def _selector(
    slot: ContainerRef, wish: Wish, nodes: Sequence[Node] | None, catalog: Catalog
) -> dict[str, str | None]:
    """Under the `single` strategy and on GKE, only the node says which slice `nvidia.com/gpu` is."""
    old, new = wish.current.gpu, wish.wanted.gpu
    if wish.selector or new is None or old is None or old.profile == new.profile:
        return dict(wish.selector)
    held = dig(slot.pod, "spec", "nodeSelector") or {}
    stale: dict[str, str | None] = {
        key: None
        for key, value in held.items()
        if key == GKE_PARTITION_LABEL or (key == PRODUCT_LABEL and "-MIG-" in value)
    }
    if new.resource != WHOLE_GPU or (new.profile is None and old.resource != WHOLE_GPU):
        return stale
    if nodes is None:
        raise Refusal(
            f"Only a node selector can ask for {words.gpu(new)} here, and the nodes cannot be read.",
            "Use a report that an admin made, or ask for the permission to list nodes.",
        )
    others = {key: value for key, value in held.items() if key not in (PRODUCT_LABEL, GKE_PARTITION_LABEL)}
    placement = placement_of(slot.pod).model_copy(update={"node_selector": others})
    # The advice holds for one model of card: the same profile is another size on another.
    model = catalog.find(wish.gpu_model)
    alike = [node for node in nodes if model is None or node.model(catalog) is model]
    selectors = [
        node_selector(n, new.profile) for n in alike if n.offers(new.profile) and n.admits(placement)
    ]
    if not selectors:
        raise not_offered(new)
    # One that the template already has comes first, so that a rerun changes nothing.
    return stale | max(selectors, key=lambda selector: selector.items() <= held.items())


def not_offered(gpu: Gpu) -> Refusal:
    return Refusal(
        f"No node that it may run on offers {words.gpu(gpu)} ({gpu.resource}).",
        "An admin can make the slices with `recommend plan` and `recommend apply --plan`.",
    )


def reported_version(owner: Owner, request: Request) -> Json | None:
    """The object as the report saw it, if only scaling and this report's own advice have changed it since."""
    target = target_of(request)
    if target is None:
        return None
    if target.generation is None and target.spec_digest is None:
        return owner.document
    if target.generation == owner.document["metadata"].get("generation"):
        return owner.document
    # The generation also rises with an annotation, a rollback or an undo, which leave the spec as it was.
    versions = list(_versions(owner, request))
    candidates = itertools.chain(versions, _rescaled(versions, request))
    return next((each for each in candidates if spec_digest(each) == target.spec_digest), None)


def _rescaled(versions: Sequence[Json], request: Request) -> Iterator[Json]:
    reported = {wish.replicas for wish in request.wishes if wish.replicas is not None}
    for count in (*reported, *_USUAL_REPLICAS):
        for each in versions:
            if dig(each, "spec", "replicas") is not None:
                yield {**each, "spec": {**each["spec"], "replicas": count}}


def _versions(owner: Owner, request: Request) -> Iterator[Json]:
    document = owner.document
    yield document
    for step in reversed(read_steps(document)):
        if step.report != request.made_at:
            return
        yield (document := without(owner.kind, document, step))


def require_same_object(owner: Owner, request: Request) -> None:
    target = target_of(request)
    if target and target.uid and target.uid != owner.document["metadata"]["uid"]:
        raise Changed("it was made anew, or the report is of another cluster")


def require_unchanged(change: Change, *, autoscaled: bool) -> None:
    """`autoscaled` is whether an autoscaler sets its replicas, which are then no one's edit."""
    owner, request = change.owner, change.request
    basis = reported_version(owner, request)
    for wish in change.wishes if basis else request.wishes:
        slot = find_container(owner.kind, basis or owner.document, wish.role, wish.container)
        if slot and _differ(slot.size(), wish.current):
            raise _resized(slot, wish)
    if basis is None:
        raise Changed(f"its spec was edited (now generation {owner.document['metadata'].get('generation')})")
    before, now = dig(basis, "spec", "replicas"), owner.spec("replicas")
    if before != now and not autoscaled:
        raise Changed(f"its replicas went from {before} to {now}, and no autoscaler was found that sets them")


def require_same_sizes(change: Change, running: Sequence[ContainerRef]) -> None:
    """All that a report without `target` can show. What a template leaves to defaults must be on a pod."""
    owner = change.owner
    for wish in change.request.wishes:
        slot = find_container(owner.kind, owner.document, wish.role, wish.container)
        if slot is None:
            continue
        reported = _in_effect(wish.current)
        stated = zip(_in_effect(slot.size()), reported, strict=True)
        same = (_in_effect(each.size()) == reported for each in (slot, *running) if each.name == slot.name)
        if any(ours not in (None, theirs) for ours, theirs in stated) or not any(same):
            raise _resized(slot, wish)


def _resized(slot: ContainerRef, wish: Wish) -> Changed:
    return Changed(f"{slot.name} asks for {words.size(slot.size())}, not {words.size(wish.current)}")


def _in_effect(size: Size) -> list[Any]:
    requests = {"cpu_request_cores": size.reserved_cores, "memory_request_bytes": size.reserved_bytes}
    return _stated(size.model_copy(update=requests))


def _differ(live: Size, reported: Size) -> bool:
    """A report fills in defaults and what a GPU name means on its node, so only stated values count."""
    pairs: Iterable[tuple[Any, Any]] = zip(_stated(live), _stated(reported), strict=True)
    return any(ours != theirs and None not in (ours, theirs) for ours, theirs in pairs)


def _stated(size: Size) -> list[Any]:
    return [value for name, value in size if name != "gpu"] + [
        size.gpu and (size.gpu.resource, size.gpu.count)
    ]
