"""Decides what to do with an object that is being created, and what to tell its submitter, from memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, NamedTuple

from models.devices.catalog import Catalog
from models.findings import FindingCode
from models.kube.admission import Constraints
from models.kube.gitops import managed_by
from models.kube.job_identity import ENOUGH_RUNS
from models.kube.json_patch import json_patch
from models.kube.kinds import ContainerRef, Kind
from models.kube.objects import owner_reference
from models.kube.opt_outs import annotation_text, opt_out_of
from models.report import Recommendation
from models.resize.advice import from_entry
from models.resize.edits import Edit
from models.resize.matching import AnotherJobError, UnmatchedError, entry_for, kind_of
from models.resize.resizer import raised_since
from models.resize.submissions import (
    RESIZED_ANNOTATION,
    ResizeRecord,
    is_sized_at_submission,
    record_of,
    sizes_digest,
    write_record,
)
from models.sizes import ModelName
from models.values import Json
from recommender.formats import words
from recommender.webhook.cluster import ClusterCache
from recommender.webhook.reports import IndexedReport, Reports
from recommender.webhook.resizing import (
    Advised,
    Resized,
    Submission,
    advises_slice,
    from_owners_size,
    obstacle_to,
    resize,
)
from recommender.webhook.runs import RunLog, job_key

MODE_ANNOTATION = "gpu-rightsizer/admission"
MOST_CONTAINERS = 64
_MODES = ("warn", "cpu-memory", "all", "off")
_PAUSED = "a resized run of it failed, and none has succeeded at your own size since"

Result = Literal[
    "resized", "warned", "unchanged", "skipped", "unknown", "another-job", "paused", "no-report", "error"
]


class Decision(NamedTuple):
    result: Result
    warnings: Sequence[str] = ()
    patch: Sequence[Json] = ()


@dataclass(frozen=True)
class Decider:
    kinds: Mapping[str, Kind]
    catalog: Catalog
    model: ModelName
    reports: Reports
    cluster: ClusterCache | None  # these two are None without an API server
    runs: RunLog | None

    def decide(self, document: Json, namespace: str, now: datetime) -> Decision:
        kind = kind_of(document, self.kinds)
        if kind is None or not is_sized_at_submission(kind) or owner_reference(document):
            return Decision("skipped")
        containers, tool = kind.containers(document), managed_by(document)
        home = self.cluster.namespace(namespace) if self.cluster else None
        mode = (annotation_text(document, MODE_ANNOTATION) or annotation_text(home, MODE_ANNOTATION)).lower()
        opted_out = opt_out_of([document, home, *(container.pod for container in containers)])
        if mode == "off" or opted_out or tool not in (None, "Helm") or len(containers) > MOST_CONTAINERS:
            return Decision("skipped")
        if record := record_of(kind, document):  # a second call for one object, or a copy of an earlier run
            if self.runs and self.runs.is_paused(job_key(namespace, record.kind, record.job)):
                own = f"yours are in its annotation {RESIZED_ANNOTATION}"
                return Decision(
                    "paused", [f"it has the sizes of a resized run, and such a run failed; {own}"]
                )
            return Decision("unchanged")
        if (report := self.reports.usable(now)) is None:
            return Decision("no-report")
        placed = document | {"metadata": document["metadata"] | {"namespace": namespace}}
        try:
            entries = report.matcher.entries(placed, kind, containers)
        except AnotherJobError as reason:
            return Decision("another-job", [f"left as it is, since {reason}"])
        except UnmatchedError:  # its reason may name other namespaces
            return Decision("unknown")
        submission = Submission(kind, document, containers, self._advised(kind, containers, entries))
        if not submission.advised or any(entry.has(FindingCode.IGNORED) for entry in entries):
            return Decision("skipped")
        job = job_key(namespace, entries[0].kind, entries[0].name)
        if self.runs and self.runs.is_paused(job):
            return Decision("paused", [f"left as it is, since {_PAUSED}"])
        if any(entry.has(FindingCode.REGRESSED) for entry in entries):
            return Decision("paused", ["left as it is, since it did worse after its last change of size"])
        if self.runs and self.runs.submitted_sizes(job) == sizes_digest(containers):
            submission = replace(submission, advised=[*map(from_owners_size, submission.advised)])
        return self._by_mode(submission, namespace, mode or "warn", report)

    def _advised(
        self, kind: Kind, containers: Sequence[ContainerRef], entries: Sequence[Recommendation]
    ) -> list[Advised]:
        advised = []
        for container in containers:
            with suppress(UnmatchedError):
                if entry := entry_for(container, containers, entries, kind):
                    advised.append(Advised(container, entry, from_entry(entry, self.model)))
        return advised

    def _by_mode(self, submission: Submission, namespace: str, mode: str, report: IndexedReport) -> Decision:
        notes = []
        if any(advised.entry.arguments_unseen for advised in submission.advised):
            notes.append(
                "its earlier runs' arguments were never seen, so it may be another job; its GPU is kept"
            )
        if mode not in _MODES:
            notes.append(f"{MODE_ANNOTATION} must be one of {', '.join(_MODES)}; it was taken as warn")
        if mode in ("cpu-memory", "all"):
            constraints = self.cluster.constraints(namespace) if self.cluster else None
            if reason := self._reason_to_only_warn(submission, constraints):
                notes.append(f"not resized, since {reason}")
            elif constraints and (resized := self._admitted(submission, constraints, mode, notes)):
                return _resized(submission, resized, report, notes)
        resized = resize(submission, self.catalog, None, with_gpu=False)
        if suggested := list(suggestions(submission, resized)):
            return Decision("warned", [*suggested, *notes])
        return Decision("unchanged")

    def _reason_to_only_warn(self, submission: Submission, constraints: Constraints | None) -> str | None:
        if managed_by(submission.document):
            return "Helm manages it; change its values"
        for container, entry, advice in submission.advised:
            if not advice.advised:
                continue
            finished = entry.observed.finished_runs or 0
            if submission.kind.lifecycle == "batch" and finished < ENOUGH_RUNS:
                return f"that takes {ENOUGH_RUNS} finished runs, and the report counts {finished}"
            if submission.kind.lifecycle == "interactive" and entry.confidence != "high":
                return f"a notebook takes high confidence, and the advice has {entry.confidence}"
            if any(raised_since(container.size(), advice.wanted, advice)):
                return "it asks for more than its earlier runs did, and may need it"
        if constraints is None or self.runs is None or not self.runs.can_follow(submission.kind):
            return "the webhook cannot check its namespace or follow its run; an admin can see why in its log"
        return None

    def _admitted(
        self, submission: Submission, constraints: Constraints, mode: str, notes: list[str]
    ) -> Resized | None:
        """Resizes as far as the mode and the cluster allow. Adds to `notes` what was left, and why."""
        nodes = self.cluster.nodes if self.cluster else None
        for with_gpu in (True, False) if mode == "all" else (False,):
            resized = resize(submission, self.catalog, nodes, with_gpu=with_gpu)
            notes += resized.refusals
            if not resized.edits:
                return None
            if (obstacle := obstacle_to(submission, resized, constraints, nodes, self.kinds)) is None:
                return resized
            if any(edit.resource == "gpu" for edit in resized.edits):
                notes.append(f"its GPU is kept, and not made a slice, since {obstacle}")
            else:
                notes.append(f"not resized, since {obstacle}")
                return None
        return None


def _resized(
    submission: Submission, resized: Resized, report: IndexedReport, notes: Sequence[str]
) -> Decision:
    entry = submission.advised[0].entry
    record = ResizeRecord(
        kind=entry.kind,
        job=entry.name,
        report=report.report.generated_at,
        submitted=sizes_digest(submission.containers),
        edits=tuple(resized.edits),
    )
    write_record(submission.kind, resized.document, record)
    patch = list(json_patch(submission.document, resized.document))
    return Decision("resized", [*changes(submission, resized), *notes], patch)


def suggestions(submission: Submission, resized: Resized) -> Iterator[str]:
    """Says, for each container that should change, what earlier runs used and what to ask for."""
    for advised in submission.advised:
        asks = [
            f"{edit.area}.{edit.key}={edit.after or 'unset'}" for edit in _edits_of(advised, resized.edits)
        ]
        if advises_slice(submission, advised):
            offered = not advised.advice.needs_repartition and not advised.advice.obstacles
            profile = words.gpu(advised.advice.wanted.gpu)
            asks.append(f"a {profile} slice {'if' if offered else 'once'} a node offers it")
        if asks:
            yield f"{_where(submission, advised)}{_use(advised.entry)}; ask for {', '.join(asks)}"


def changes(submission: Submission, resized: Resized) -> Iterator[str]:
    """Says, for each container that was changed, what earlier runs used and each size before and after."""
    for advised in submission.advised:
        if edits := _edits_of(advised, resized.edits):
            steps = (
                f"{edit.area}.{edit.key} {edit.before or 'unset'} -> {edit.after or 'unset'}"
                for edit in edits
            )
            yield f"{_where(submission, advised)}{_use(advised.entry)}"
            yield f"{_where(submission, advised)}resized: {', '.join(steps)}"


def _edits_of(advised: Advised, edits: Sequence[Edit]) -> list[Edit]:
    own = (advised.container.role, advised.container.name)
    return [edit for edit in edits if (edit.role, edit.container) == own and edit.area != "tolerations"]


def _where(submission: Submission, advised: Advised) -> str:
    name = " ".join(filter(None, (advised.container.role, advised.container.name)))
    return f"{name}: " if submission.containers[1:] else ""


def _use(entry: Recommendation) -> str:
    observed = entry.observed
    peaks = [
        observed.cpu_peak_cores and f"CPU {words.cores(observed.cpu_peak_cores)}",
        observed.memory_peak_bytes and f"memory {words.memory(observed.memory_peak_bytes)}",
        observed.gpu_memory_peak_mib and f"GPU memory {observed.gpu_memory_peak_mib:,.0f} MiB",
    ]
    runs = words.counted(observed.runs, "earlier run") if observed.runs else "earlier runs"
    used = ", ".join(str(peak) for peak in peaks if peak)
    return f"{runs} of {entry.name[:63]} used at most {used}" if used else f"from {runs} of {entry.name[:63]}"
