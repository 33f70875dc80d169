"""What a report or a plan asks of each workload, and which workloads a command line names."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from models.errors import RightsizerError
from models.findings import FindingCode
from models.kube.kinds import Kind
from models.kube.owners import Target
from models.plan import Plan
from models.report import Confidence, Recommendation, Report
from models.sizes import ModelName, Size
from recommender.applying.objects import spells


class Name(NamedTuple):
    namespace: str
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"


@dataclass(frozen=True)
class Wish:
    """For one container. Only the fields in which `wanted` differs from `current` are advice."""

    role: str | None
    container: str
    current: Size
    wanted: Size
    confidence: Confidence
    target: Target | None
    start_seen: bool = False
    gpu_model: str | None = None
    obstacles: tuple[str, ...] = ()  # what the report says stands in the way of this size
    replicas: int | None = None
    trimmed: bool = False  # `target` was cut from the file, which is not the same as null
    selector: Mapping[str, str] = field(default_factory=dict)  # from a plan

    @property
    def advised(self) -> bool:
        return self.wanted != self.current


@dataclass(frozen=True)
class Request:
    workload: Name
    wishes: tuple[Wish, ...]
    made_at: datetime | None
    named: bool = False
    by_plan: bool = False


def from_report(report: Report, model: ModelName) -> list[Request]:
    """In the report's order, which has the biggest saving first."""
    wishes = [(Name(*entry.key[:3]), _wish(entry, model)) for entry in report.recommendations]
    return _grouped(wishes, report.generated_at)


def from_plan(plan: Plan, report: Report | None) -> list[Request]:
    """The plan's moves. With its report, the other containers of those workloads change too."""
    wishes = {
        (Name(move.namespace, move.kind, move.name), move.role, move.container): Wish(
            move.role,
            move.container,
            Size(gpu=move.current),
            move.size or Size(gpu=move.planned),
            move.confidence,
            move.target,
            move.start_seen,
            trimmed="target" not in move.model_fields_set,
            selector=move.node_selector,
        )
        for move in plan.moves
    }
    moved = {workload for workload, _, _ in wishes}
    for entry in report.recommendations if report else ():
        if (workload := Name(*entry.key[:3])) in moved:
            move, whole = wishes.get((workload, entry.role, entry.container)), _wish(entry, plan.model)
            wanted = whole.wanted.model_copy(update={"gpu": move.wanted.gpu if move else whole.current.gpu})
            selector = move.selector if move else {}
            wishes[workload, entry.role, entry.container] = replace(
                whole, wanted=wanted, obstacles=(), selector=selector
            )
    requests = _grouped([(key[0], wish) for key, wish in wishes.items()], plan.generated_at)
    return [replace(request, by_plan=True) for request in requests]


def _wish(entry: Recommendation, model: ModelName) -> Wish:
    return Wish(
        entry.role,
        entry.container,
        entry.current,
        entry.size(model),
        entry.confidence,
        entry.target,
        entry.observed.start_seen,
        entry.gpu_model,
        _obstacles(entry, model) if entry.outcome(model).availability == "blocked" else (),
        entry.placement.replicas,
        "target" not in entry.model_fields_set,
    )


def _obstacles(entry: Recommendation, model: ModelName) -> tuple[str, ...]:
    """The finding has a sentence for each model, or one for both. If worded otherwise, it all counts."""
    message = " ".join(
        finding.message for finding in entry.findings if finding.code == FindingCode.NOT_SCHEDULABLE
    )
    ours = re.search(rf"The (?:advice|{model} size) cannot run today: (.*?)\.(?: [A-Z`]|$)", message)
    return tuple(filter(None, re.split(r"; (?!set a limit)", ours[1] if ours else message.removesuffix("."))))


def _grouped(wishes: Iterable[tuple[Name, Wish]], made_at: datetime | None) -> list[Request]:
    groups: dict[Name, list[Wish]] = {}
    for workload, wish in wishes:
        groups.setdefault(workload, []).append(wish)
    return [Request(workload, tuple(group), made_at) for workload, group in groups.items()]


def choose(
    requests: Sequence[Request], names: Sequence[str], namespaces: Sequence[str], kinds: Mapping[str, Kind]
) -> list[Request]:
    """The named ones or, with no names, all that have advice. Whether they opted in is read live."""
    scoped = [each for each in requests if not namespaces or each.workload.namespace in namespaces]
    if not names:
        return [each for each in scoped if any(wish.advised for wish in each.wishes)]
    chosen = {}
    for text in names:
        found = [each for each in scoped if _called(each.workload, text, kinds.get(each.workload.kind))]
        if len(found) > 1:
            options = ", ".join("/".join(each.workload) for each in found[:8])
            raise RightsizerError(f"{text} could be more than one workload.", f"Name one of: {options}.")
        if not found:
            near = difflib.get_close_matches(text.rpartition("/")[2], {each.workload.name for each in scoped})
            fix = f"Did you mean {' or '.join(near)}?" if near else "Check the name, and -n."
            raise RightsizerError(f"There is no advice for a workload called {text}.", fix)
        chosen[found[0].workload] = replace(found[0], named=True)
    return list(chosen.values())


def _called(workload: Name, text: str, kind: Kind | None) -> bool:
    """`web`, `deploy/web`, `ml0/web` or `ml0/Deployment/web`."""
    *scope, name = text.lower().split("/")
    if name != workload.name.lower() or scope[:-1] not in ([], [workload.namespace]):
        return False
    if scope in ([], [workload.namespace]):
        return True
    return spells(scope[-1], kind) if kind else scope[-1] == workload.kind.lower()
