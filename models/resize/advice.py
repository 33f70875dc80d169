"""What a report or a plan wants for each workload, and which workloads a person names on a command line."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from models.devices.claims import GpuClaim
from models.errors import RightsizerError
from models.findings import FindingCode
from models.kube.kinds import Kind, find_kind
from models.kube.obstacles import Obstacle
from models.kube.owners import Target, WorkloadKey
from models.plan import Plan
from models.refusals import Code, Refusal
from models.report import Alternative, Confidence, FlagValue, Outcome, Recommendation, Report, ScaleToZero
from models.resize.sharing import ACROSS_NAMESPACES, SHARE, begins_to_share, why_not_shared
from models.runtimes.parsing import WEIGHTS_ANNOTATION
from models.sizes import MODEL_NAMES, ModelName, Size

ACCEPTABLE = ("lower-reservation", "fewer-gpus", "scale-to-zero", SHARE)

# The findings that keep a GPU for the very reason that the alternative deals with, or that do not bear on it.
_ANSWERED = {
    "lower-reservation": {FindingCode.GPU_MEMORY_PREALLOCATED, FindingCode.GPU_IDLE},
    "fewer-gpus": {FindingCode.DISTRIBUTED, FindingCode.GPU_MEMORY_PREALLOCATED, FindingCode.UNKNOWN_GPU},
    "fraction": {FindingCode.NO_MIG, FindingCode.SLICES_UNKNOWN},
}


class Accepted(NamedTuple):
    entry: Recommendation  # with the accepted GPU in both models' sizes
    flag: FlagValue | None = None
    scale_to_zero: ScaleToZero | None = None
    notes: tuple[str, ...] = ()  # why an alternative of an accepted type is not taken
    not_shared: Refusal | None = None


def take_alternatives(entry: Recommendation, types: Collection[str]) -> Accepted:
    """Makes the entry's alternatives of these types a part of its advice, for every command alike."""
    taken = Accepted(entry)
    for option in entry.alternatives:
        if option.type not in types or option.type not in ACCEPTABLE:  # a fraction goes by another word
            continue
        if reason := why_not_taken(entry, option):
            note = f"{option.type} is not taken for {entry.container}: {reason}."
            taken = taken._replace(notes=(*taken.notes, note))
        elif option.type == "scale-to-zero":
            taken = taken._replace(scale_to_zero=option.scale_to_zero)
        else:
            gpu = {"gpu": option.gpu or entry.current.gpu}
            sizes: dict[str, Size] = {
                model: entry.size(model).model_copy(update=gpu) for model in MODEL_NAMES
            }
            slower = {"request_slowdown": option.request_slowdown}
            outcomes = {model: entry.outcome(model).model_copy(update=slower) for model in MODEL_NAMES}
            changed = entry.model_copy(update={**sizes, "outcomes": outcomes})
            taken = taken._replace(entry=changed, flag=option.flag)
    return _with_fraction(taken, types) if SHARE in types and entry.current.gpu else taken


def _with_fraction(taken: Accepted, types: Collection[str]) -> Accepted:
    """Takes the fraction that is its alternative or, with `--sharing`, its size. A refusal keeps the card."""
    entry = taken.entry
    gpus = {model: entry.size(model).gpu for model in MODEL_NAMES}
    outcomes, held = entry.outcomes, entry.current.gpu
    option = next((each for each in entry.alternatives if each.type == "fraction"), None)
    if not (option or any(begins_to_share(held, gpu) for gpu in gpus.values())):
        return taken
    if why := why_not_shared(entry, types):
        gpus = {model: held if begins_to_share(held, gpu) else gpu for model, gpu in gpus.items()}
        taken = taken._replace(not_shared=why)
    elif option and not _keeping(entry, option):
        gpus = {"cost": option.cost_gpu or option.gpu, "performance": option.gpu}
        outcomes = {
            model: Outcome(gpu_need=outcome.gpu_need, request_slowdown=option.request_slowdown)
            for model, outcome in outcomes.items()
        }
    sizes = {model: entry.size(model).model_copy(update={"gpu": gpu}) for model, gpu in gpus.items()}
    return taken._replace(entry=entry.model_copy(update={"outcomes": outcomes} | sizes))


def _keeping(entry: Recommendation, option: Alternative) -> str | None:
    """Names a finding that keeps its GPU in spite of the alternative."""
    codes = (finding.code for finding in entry.findings if "gpu" in finding.keeps)
    return next((code for code in codes if code not in _ANSWERED[option.type]), None)


def why_not_taken(entry: Recommendation, option: Alternative) -> str | None:
    """Says why `--accept` cannot make the alternative a change, or returns None if it can."""
    if option.accepted_as not in ACCEPTABLE:
        return "only a person can make this change"
    if entry.has(FindingCode.IGNORED):
        return "it is ignored"
    if option.type == "scale-to-zero":
        return None if option.scale_to_zero else "the report does not say what to set"
    if code := _keeping(entry, option):
        return f"its GPU is kept because of {code}"
    if option.type == "fraction":
        return why.cause if (why := why_not_shared(entry)) else None
    if option.type == "fewer-gpus":
        return None if option.gpu else "the report does not say how many"
    if option.flag is None:
        return (
            "the report has no value to set; state what its finding gpu-memory-preallocated asks for, "
            f"such as --max-model-len or {WEIGHTS_ANNOTATION}, and make a new report"
        )
    return None


class WorkloadRef(NamedTuple):
    namespace: str
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"


@dataclass(frozen=True, kw_only=True)
class ContainerResize:
    """The advice for one container, which covers only the resources where `wanted` is not `current`."""

    role: str | None
    container: str
    current: Size
    wanted: Size
    other_model: Size | None = None  # what the model that was not chosen advises
    confidence: Confidence = "low"
    target: Target | None = None
    start_seen: bool = False
    gpu_model: str | None = None
    claim: GpuClaim | None = None
    gpu_taint_tolerated: bool = False
    needs_repartition: bool = False
    obstacles: tuple[Obstacle, ...] = ()  # what the report says stands in the way of this size
    trimmed: bool = False  # `target` was cut from the file, which is not the same as null
    selector: Mapping[str, str] = field(default_factory=dict)  # from a plan
    flag: FlagValue | None = None  # from an accepted alternative; it is set with the GPU, or not at all
    scale_to_zero: ScaleToZero | None = None
    request_slowdown: float | None = None  # of a service, on the wanted GPU
    by_alternative: bool = False  # the GPU comes from one, so the report has not checked that it is on offer
    notes: tuple[str, ...] = ()  # on alternatives that were accepted and cannot be taken
    packs: bool = False  # it is given a fraction to free a card, so its scheduler is told to pack
    shares_within: str | None = None  # the namespace to which the pods on its card must then belong
    not_shared: Refusal | None = None

    def as_packed(self, namespace: str, accepted: Collection[str]) -> "ContainerResize":
        """Returns the advice with the terms on which a whole card is given up for a fraction."""
        if not begins_to_share(self.current.gpu, self.wanted.gpu):
            return self
        return replace(self, packs=True, shares_within=None if ACROSS_NAMESPACES in accepted else namespace)

    def without_fraction(self, why: Refusal) -> "ContainerResize":
        """Returns the advice with the GPU as it is, and with the reason."""
        wanted, note = self.wanted.with_part("gpu", self.current), f"{self.container} gets no fraction. {why}"
        if not begins_to_share(self.current.gpu, self.wanted.gpu):
            wanted = self.wanted
        return replace(self, wanted=wanted, notes=(*self.notes, note), not_shared=why, packs=False)

    @property
    def own_scaling(self) -> ScaleToZero | None:
        """Returns the scale to zero if it is set on the workload itself, and not on a ScaledObject."""
        return self.scale_to_zero if self.scale_to_zero and self.scale_to_zero.by != "keda" else None

    @property
    def advised(self) -> bool:
        """Whether it asks for any change to the workload itself."""
        return self.wanted != self.current or bool(self.flag or self.own_scaling)


@dataclass(frozen=True)
class WorkloadResize:
    workload: WorkloadRef
    containers: tuple[ContainerResize, ...]
    made_at: datetime | None
    named: bool = False
    by_plan: bool = False
    wave: int = 0  # as in a plan's move

    @property
    def target(self) -> Target | None:
        return next((container.target for container in self.containers if container.target), None)

    @property
    def has_advice(self) -> bool:
        """Whether there is a change to make, to it or its ScaledObject, or a reason to give against one."""
        return any(advice.advised or advice.scale_to_zero or advice.notes for advice in self.containers)

    @property
    def scaled_by_keda(self) -> ContainerResize | None:
        """The container whose advice changes a ScaledObject."""
        scaled = (advice for advice in self.containers if advice.scale_to_zero and not advice.own_scaling)
        return next(scaled, None)

    def kind_in(self, kinds: Mapping[str, Kind]) -> Kind | None:
        """Finds its kind by name and its target's group, or else by name alone, in whichever group."""
        group = self.target.api_version.rpartition("/")[0] if self.target else None
        return find_kind(kinds, self.workload.kind, group) or kinds.get(self.workload.kind)


def from_report(report: Report, model: ModelName, accept: Collection[str] = ()) -> list[WorkloadResize]:
    """Groups a report's advice by workload, in the report's order, which has the biggest saving first."""
    containers = [
        (WorkloadRef(*entry.key[:3]), from_entry(entry, model, accept)) for entry in report.recommendations
    ]
    return _grouped(containers, report.generated_at)


def from_plan(plan: Plan, report: Report | None) -> list[WorkloadResize]:
    """Groups a plan's moves by workload. With its report, their other containers change too."""
    containers = {
        (WorkloadRef(move.namespace, move.kind, move.name), move.role, move.container): ContainerResize(
            role=move.role,
            container=move.container,
            current=Size(gpu=move.current),
            wanted=move.size or Size(gpu=move.planned),
            confidence=move.confidence,
            target=move.target,
            start_seen=move.start_seen,
            trimmed="target" not in move.model_fields_set,
            selector=move.node_selector,
            request_slowdown=move.request_slowdown,
            flag=move.flag,
            scale_to_zero=move.scale_to_zero,
        ).as_packed(move.namespace, plan.accepted)
        for move in (*plan.moves, *plan.other_changes)
    }
    moved = {workload for workload, _, _ in containers}
    for entry in report.recommendations if report else ():
        if (workload := WorkloadRef(*entry.key[:3])) in moved:
            move = containers.get((workload, entry.role, entry.container))
            whole = from_entry(entry, plan.model)
            wanted = whole.wanted.model_copy(update={"gpu": move.wanted.gpu if move else whole.current.gpu})
            if move:
                whole = replace(
                    whole,
                    selector=move.selector,
                    flag=move.flag,
                    scale_to_zero=move.scale_to_zero,
                    request_slowdown=move.request_slowdown,
                    packs=move.packs,
                    shares_within=move.shares_within,
                )
            containers[workload, entry.role, entry.container] = replace(whole, wanted=wanted, obstacles=())
    requests = _grouped([(key[0], advice) for key, advice in containers.items()], plan.generated_at)
    waves = {move.key[:3]: move.wave for move in plan.moves}
    return [replace(request, by_plan=True, wave=waves.get(request.workload, 0)) for request in requests]


def as_in_plan(requests: Sequence[WorkloadResize], plan: Plan) -> list[WorkloadResize]:
    """Gives the moves to fractions the plan's order and waves, and drops those that it rules out.

    Room and other tenants are left for the engine to check live. A workload that is named need free no card.
    """
    kept = {each.key: each for each in plan.not_shared}
    rank = {move.key[:3]: number for number, move in enumerate(plan.moves) if move.planned.scheduler}
    waves = {move.key[:3]: move.wave for move in plan.moves}
    selectors = {move.key: move.node_selector for move in plan.moves}

    def checked(request: WorkloadResize, advice: ContainerResize) -> ContainerResize:
        if not advice.packs:
            return advice
        why = kept.get(key := WorkloadKey(*request.workload, advice.role, advice.container))
        if why and (why.code == Code.TOO_BUSY or (why.code == Code.NO_GAIN and not request.named)):
            return advice.without_fraction(Refusal(why.code, why.cause, why.fix))
        return replace(advice, selector=selectors.get(key, {}))

    return [
        replace(
            request,
            wave=waves.get(request.workload, 0),
            containers=tuple(checked(request, advice) for advice in request.containers),
        )
        for request in sorted(requests, key=lambda request: rank.get(request.workload, len(plan.moves)))
    ]


def from_entry(entry: Recommendation, model: ModelName, accept: Collection[str] = ()) -> ContainerResize:
    """Returns one entry's advice, with the types of alternative in `accept` taken as changes."""
    reported, taken = entry.size(model), take_alternatives(entry, accept)
    entry, outcome = taken.entry, entry.outcome(model)
    advice = ContainerResize(
        role=entry.role,
        container=entry.container,
        current=entry.current,
        wanted=entry.size(model),
        other_model=entry.size("cost" if model == "performance" else "performance"),
        confidence=entry.confidence,
        target=entry.target,
        start_seen=entry.observed.start_seen,
        gpu_model=entry.gpu_model,
        claim=entry.claim,
        gpu_taint_tolerated=entry.placement.gpu_taint_tolerated,
        needs_repartition=outcome.availability == "repartition",
        obstacles=outcome.obstacles if outcome.availability == "blocked" else (),
        trimmed="target" not in entry.model_fields_set,
        flag=taken.flag,
        scale_to_zero=taken.scale_to_zero,
        request_slowdown=outcome.request_slowdown,
        by_alternative=entry.size(model).gpu != reported.gpu,
        notes=taken.notes,
    )
    if taken.not_shared:
        return advice.without_fraction(taken.not_shared)
    return advice.as_packed(entry.namespace, accept) if SHARE in accept else advice


def _grouped(
    containers: Iterable[tuple[WorkloadRef, ContainerResize]], made_at: datetime | None
) -> list[WorkloadResize]:
    groups: dict[WorkloadRef, list[ContainerResize]] = {}
    for workload, advice in containers:
        groups.setdefault(workload, []).append(advice)
    return [WorkloadResize(workload, tuple(group), made_at) for workload, group in groups.items()]


def choose(
    requests: Sequence[WorkloadResize],
    names: Sequence[str],
    namespaces: Sequence[str],
    kinds: Mapping[str, Kind],
) -> list[WorkloadResize]:
    """Picks the named ones or, with no names, all that have advice. Whether they opted in is read live."""
    scoped = [request for request in requests if not namespaces or request.workload.namespace in namespaces]
    if not names:
        return [request for request in scoped if request.has_advice]
    by_ref = {request.workload: request for request in scoped}
    chosen = dict.fromkeys(find_named(text, by_ref, kinds) for text in names)
    return [replace(by_ref[workload], named=True) for workload in chosen]


def find_named(text: str, workloads: Collection[WorkloadRef], kinds: Mapping[str, Kind]) -> WorkloadRef:
    found = [workload for workload in workloads if _called(workload, text, kinds.get(workload.kind))]
    if len(found) > 1:
        options = ", ".join("/".join(workload[:3]) for workload in found[:8])
        raise RightsizerError(f"{text} could be more than one workload.", f"Name one of: {options}.")
    if not found:
        near = difflib.get_close_matches(text.rpartition("/")[2], {workload.name for workload in workloads})
        fix = f"Did you mean {' or '.join(near)}?" if near else "Check the name, and -n."
        raise RightsizerError(f"There is no advice for a workload called {text}.", fix)
    return found[0]


def _called(workload: WorkloadRef, text: str, kind: Kind | None) -> bool:
    """Tells whether the text names the workload: `web`, `deploy/web`, `ml0/web` or `ml0/Deployment/web`."""
    *scope, name = text.lower().split("/")
    if name != workload.name.lower() or scope[:-1] not in ([], [workload.namespace]):
        return False
    if scope in ([], [workload.namespace]):
        return True
    return kind.is_called(scope[-1]) if kind else scope[-1] == workload.kind.lower()
