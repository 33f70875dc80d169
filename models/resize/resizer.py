"""Advice and an object in; edits, warnings and refusals out. Every command that changes a size asks here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from models.devices.catalog import Catalog
from models.devices.nvidia import WHOLE_GPU, single_profile
from models.devices.requests import annotation_changes
from models.kube.kinds import ContainerRef
from models.kube.nodes import Node
from models.kube.placement import Placement, placement_of
from models.resize import guards
from models.resize.advice import ContainerResize
from models.resize.claims import ClaimChange, claim_change
from models.resize.edits import Edit, edits_for
from models.resize.guards import Refusal
from models.resize.selectors import selector_changes
from models.sizes import Size
from models.values import Json

_REQUESTS_AND_LIMITS = (
    ("cpu_request_cores", "cpu_limit_cores"),
    ("memory_request_bytes", "memory_limit_bytes"),
)


@dataclass(frozen=True, kw_only=True)
class ResizeOptions:
    """The only ways in which the commands are meant to differ. The defaults are for unattended changes."""

    lower_memory_without_start: bool = False
    """Lower memory, with a warning, though no start was observed. For a workload that a person named."""
    allow_unavailable: bool = False
    """Write a size that cannot run today, with a warning. A manifest may be meant for after the plan."""
    switch_models: bool = False
    """Take back values that the other model put there, so that patching again switches models."""
    new_claim_templates: bool = False
    """Resize a claimed GPU. The caller must then write `Resize.claim`, with its ResourceClaimTemplate."""


FOR_MANIFESTS = ResizeOptions(
    lower_memory_without_start=True, allow_unavailable=True, switch_models=True, new_claim_templates=True
)


@dataclass(frozen=True)
class Resize:
    edits: tuple[Edit, ...] = ()
    warnings: tuple[str, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    """Parts of the advice that are not in `edits`. `apply` then changes nothing; `patch` writes the rest."""
    claim: ClaimChange | None = None


@dataclass(frozen=True)
class Resizer:
    catalog: Catalog
    nodes: Sequence[Node] | None
    options: ResizeOptions

    def resize(
        self, document: Json, container: ContainerRef, advice: ContainerResize, held: Size | None = None
    ) -> Resize:
        """What one container still needs. Raises ValueError on a bad quantity in the object.

        `held` is the size that the advice starts from, where an earlier run has made some of the edits.
        """
        held = held or container.size()
        if any(size.gpu and size.gpu.is_claim for size in (held, advice.current)):
            return self._resize_with_claim(document, container, advice, held)
        try:
            guards.refuse_more_gpus(held, advice)
        except Refusal as refusal:
            return Resize(refusals=(refusal,))
        if self.options.switch_models:
            advice = _from_other_model(held, placement_of(container.pod), advice)
        wanted, warnings = size_to_set(held, advice, self.options)
        selector: dict[str, str | None] = {}
        refusals = []
        if advice.wanted.gpu != advice.current.gpu:
            try:
                selector = self._selector(container, held, advice)
                wanted = wanted.model_copy(update={"gpu": advice.wanted.gpu})
                warnings += guards.missing_scheduler(container, wanted)
            except Refusal as refusal:
                refusals.append(Refusal(f"The GPU is left as it is. {refusal.cause}", refusal.fix))
        edits = edits_for(document, container, wanted, selector)
        if wanted.gpu is held.gpu:
            edits = [edit for edit in edits if edit.resource != "gpu"]
        warnings += guards.raised_since(held, wanted, advice)
        if edits and self.options.allow_unavailable:
            warnings += guards.unavailable(advice, wanted)
        return Resize(tuple(edits), tuple(warnings), tuple(refusals))

    def _resize_with_claim(
        self, document: Json, container: ContainerRef, advice: ContainerResize, held: Size
    ) -> Resize:
        """CPU and memory as usual, and the GPU by its template. Only the report knows what a claim is for."""
        try:
            change = claim_change(document, container, advice, self.catalog.find(advice.gpu_model))
        except Refusal as refusal:
            return Resize(refusals=(refusal,))
        held, current, wanted, other = (
            size.model_copy(update={"gpu": None})
            for size in (held, advice.current, advice.wanted, advice.other_model or advice.wanted)
        )
        rest = self.resize(
            document, container, replace(advice, current=current, wanted=wanted, other_model=other), held
        )
        if change and self.options.new_claim_templates:
            unavailable = () if rest.edits else guards.unavailable(advice, advice.wanted)
            return replace(rest, claim=change, warnings=(*rest.warnings, *unavailable))
        if change and change.template:
            cause = "The GPU is left as it is. Another size takes a new ResourceClaimTemplate."
            return replace(
                rest, refusals=(Refusal(cause, "`recommend patch` writes one into the manifest."),)
            )
        return rest

    def _selector(
        self, container: ContainerRef, held: Size, advice: ContainerResize
    ) -> dict[str, str | None]:
        """The node selector for the new GPU. Raises Refusal if the container cannot be given that GPU."""
        guards.refuse_inherited_gpu(held, advice)
        if container.annotations_path is None and annotation_changes(
            container.name, container.pod, advice.wanted
        ):
            raise Refusal(
                "A fraction is asked for in the pod's annotations, and this kind has no place for them."
            )
        selector = selector_changes(
            placement_of(container.pod),
            advice,
            self.nodes,
            self.catalog,
            allow_unavailable=self.options.allow_unavailable,
        )
        if selector and not container.pod:
            raise Refusal("Its slice is chosen by a node selector, and this kind has no place for one.")
        return selector


def size_to_set(held: Size, advice: ContainerResize, options: ResizeOptions) -> tuple[Size, list[str]]:
    """`held` with the advised CPU and memory, and any warning.

    A request and its limit are set together. What the report keeps, or never saw, stays as the object has
    it, since the object may be newer than the report.
    """
    update: dict[str, Any] = {}
    for names in _REQUESTS_AND_LIMITS:
        new, current = _values(advice.wanted, names), _values(advice.current, names)
        if new != current:
            stated = zip(names, new, current, strict=True)
            update |= {name: value for name, value, old in stated if (value, old) != (None, None)}
    warnings = []
    lowered = [] if advice.start_seen else guards.memory_lowered(held, Size(**update), advice)
    why = "its start was not observed, and a start can need more than running does"
    if lowered and options.lower_memory_without_start:
        warnings.append(f"Memory of {advice.container} is lowered though {why}.")
    elif lowered:
        warnings.append(f"Memory of {advice.container} is not lowered: {why}. Name the workload to lower it.")
        update = {name: value for name, value in update.items() if name not in lowered}
    for request, limit in _REQUESTS_AND_LIMITS:
        if update.get(request) and update.get(limit, getattr(held, limit)):
            update[limit] = max(update[request], update.get(limit) or getattr(held, limit))
    return held.model_copy(update=update), warnings


def _from_other_model(held: Size, placement: Placement, advice: ContainerResize) -> ContainerResize:
    """The advice as a change from the other model's values, wherever the object holds those."""
    if held.gpu and held.gpu.resource == WHOLE_GPU:
        gpu = held.gpu.model_copy(update={"profile": single_profile(placement.node_selector)})
        held = held.model_copy(update={"gpu": gpu})
    update: dict[str, Any] = {}
    for names in (*_REQUESTS_AND_LIMITS, ("gpu",)) if advice.other_model else ():
        kept = _values(advice.wanted, names) == _values(advice.current, names)
        if kept and (own := _values(held, names)) == _values(advice.other_model or held, names):
            update |= dict(zip(names, own, strict=True))
    return replace(advice, current=advice.current.model_copy(update=update))


def _values(size: Size, names: Sequence[str]) -> list[Any]:
    return [getattr(size, name) for name in names]
