"""Undoes the changes that `apply` made and that a report found to have regressed."""

from collections.abc import Collection, Sequence
from datetime import datetime
from functools import partial

from models.kube.opt_outs import APPLY_ANNOTATION, is_opted_in
from models.report import Recommendation, Report
from models.resize.edits import holds
from models.resize.guards import Refusal
from models.resize.records import read_steps
from recommender.applying.cluster import Cluster
from recommender.applying.objects import Owner
from recommender.applying.refusals import refuse_ignored
from recommender.applying.runs import WOULD, RunSummary
from recommender.applying.session import Session, say
from recommender.applying.undoing import find_owner, undo


def undo_regressed(
    session: Session, summary: RunSummary, report: Report, namespaces: Collection[str]
) -> None:
    """Only in workloads that opted in to `apply`. A refusal leaves that one and fails nothing."""
    cluster = Cluster(session.client)
    workloads: dict[tuple[str, str], list[Recommendation]] = {}
    for entry in report.recommendations:
        ours = any(change.needs_restoring and change.by == "apply" for change in entry.changes)
        if ours and (not namespaces or entry.namespace in namespaces):
            workloads.setdefault((entry.namespace, f"{entry.kind}/{entry.name}"), []).append(entry)

    def undo_one(namespace: str, name: str, entries: Sequence[Recommendation]) -> None:
        owner = find_owner(session, namespace, name)
        if not is_opted_in(owner.document):
            raise Refusal(f"It is not annotated {APPLY_ANNOTATION}.", f"Run `{owner.undo_command}`.")
        refuse_ignored(session.client, owner)
        first = min(_harmful_step(owner, entry, report.generated_at) for entry in entries)
        if undo(session, cluster, owner, "stop", first):
            summary.counts[WOULD if session.client.dry_run else "undone"] += 1

    for (namespace, name), entries in workloads.items():
        say(title := f"{namespace}/{name}", 0)
        summary.attempt(title, partial(undo_one, namespace, name, entries), required=False)


def _harmful_step(owner: Owner, entry: Recommendation, judged_at: datetime | None) -> int:
    """The index of the last step that set what was blamed, if nothing has been changed since the report."""
    steps = read_steps(owner.document)
    blamed = {resource for change in entry.changes if change.needs_restoring for resource in change.blamed}
    same = entry.target is not None and entry.target.uid == owner.document["metadata"]["uid"]
    if same and judged_at and all(step.at.replace(microsecond=0) <= judged_at for step in steps):
        for index in reversed(range(len(steps))):
            edits = (
                edit
                for edit in steps[index].edits
                if (edit.role, edit.container) == (entry.role, entry.container) and edit.resource in blamed
            )
            if any(steps[index].in_place or holds(owner.kind, owner.document, edit) for edit in edits):
                return index
    raise Refusal("It has been undone or changed since the report.")
