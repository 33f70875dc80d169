"""The workloads that a report gives `reclaim` to look at, and what the cluster says of each now."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from collectors.kube.client import ApiError
from models.findings import FindingCode
from models.kube.kinds import find_kind
from models.kube.opt_outs import STOP_IDLE_AFTER_ANNOTATION, annotation_text
from models.report import Recommendation, Report
from models.resize.guards import Refusal
from models.values import Json
from recommender.applying.objects import Owner, find_named
from recommender.applying.reclaim.marks import Mark, read_mark
from recommender.applying.session import Session
from recommender.settings import parse_duration


@dataclass(frozen=True)
class Candidate:
    """One object, with the report's entries for its containers. Each run of a pool is one candidate."""

    namespace: str
    kind: str
    api_group: str | None
    name: str
    entries: tuple[Recommendation, ...]

    @property
    def title(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"

    @property
    def is_model_server(self) -> bool:
        return any(entry.model_server for entry in self.entries)

    @property
    def idle(self) -> timedelta:
        """For how long all of its GPUs have been idle; zero unless all are."""
        holders = (entry for entry in self.entries if entry.current.gpu and not entry.init)
        return timedelta(hours=min((entry.observed.gpu_idle_hours or 0 for entry in holders), default=0))


@dataclass(frozen=True)
class LiveWorkload:
    candidate: Candidate
    owner: Owner
    namespace: Json
    idle_limit: timedelta | None  # its `stop-idle-after`; None where it has not opted in

    @property
    def mark(self) -> Mark | None:
        return read_mark(self.owner.document)


def candidates_of(report: Report, namespaces: Sequence[str]) -> list[Candidate]:
    """Those that have an idle GPU or a warning, the longest idle first."""
    grouped: dict[tuple[str, str, str | None, str], list[Recommendation]] = defaultdict(list)
    for entry in report.recommendations:
        if not namespaces or entry.namespace in namespaces:
            for name in entry.pool.members if entry.pool else (entry.name,):
                grouped[entry.namespace, entry.kind, entry.api_group, name].append(entry)
    found = [
        Candidate(*key, tuple(entries))
        for key, entries in grouped.items()
        if any(entry.has(FindingCode.GPU_IDLE) or entry.stop_at for entry in entries)
    ]
    return sorted(found, key=lambda candidate: (-candidate.idle, candidate.title))


def read_live(session: Session, candidate: Candidate) -> LiveWorkload | None:
    """None where the object is gone."""
    kind = find_kind(session.kinds, candidate.kind, candidate.api_group)
    if kind is None:
        fix = "Describe it under [[kinds]] in the settings."
        raise Refusal(f"{candidate.kind} is not a kind that is known.", fix)
    if (owner := find_named(session.client, kind, candidate.namespace, candidate.name)) is None:
        return None
    document = owner.document
    reported = {entry.target.uid for entry in candidate.entries if entry.target and entry.target.uid}
    if reported - {document["metadata"]["uid"]}:
        raise Refusal("It is not the object that the report measured.", "Make a new report of this cluster.")
    try:
        namespace = session.client.get(f"/api/v1/namespaces/{candidate.namespace}")
    except ApiError as error:
        if error.status != 403:
            raise
        fix = "Ask an admin for the right to get that namespace."
        raise Refusal("Its namespace cannot be read, so a snooze there would be missed.", fix) from error
    return LiveWorkload(candidate, owner, namespace, _idle_limit(document, namespace))


def _idle_limit(document: Json, namespace: Json) -> timedelta | None:
    """The workload's own, or else its namespace's."""
    for whose, holder in (("Its", document), ("Its namespace's", namespace)):
        if text := annotation_text(holder, STOP_IDLE_AFTER_ANNOTATION):
            try:
                return timedelta(seconds=parse_duration(text))
            except ValueError as error:
                cause = f'{whose} annotation {STOP_IDLE_AFTER_ANNOTATION}: "{text[:40]}" is a mistake.'
                raise Refusal(cause, f"Remove it, or {error}.") from error
    return None
