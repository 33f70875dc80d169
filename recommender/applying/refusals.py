"""Reasons to leave a workload alone that lie in what it is, who manages it and what it is doing."""

from collections.abc import Iterable, Sequence

from collectors.kube.client import ApiError, KubeClient
from collectors.kube.inventory import KUEUE, KUEUE_VERSIONS
from models.kube.gitops import managed_by
from models.kube.kinds import Kind
from models.kube.objects import condition, controller_of, has_ended, is_terminating, labels_of
from models.kube.opt_outs import opt_out_of
from models.kube.placement import QUEUE_LABEL
from models.resize.edits import Edit, holds
from models.resize.guards import Refusal
from models.resize.records import UndoStep, read_steps, template_edits
from models.values import Json, dig
from recommender.applying.changes import WorkloadChange
from recommender.applying.objects import Owner
from recommender.applying.session import Session

USE_PATCH = "Change its manifest instead: recommend patch --report REPORT -f MANIFEST."

_NOTEBOOK_LABELS = ("notebook-name", "hub.jupyter.org/username")


def is_notebook(pod: Json) -> bool:
    images = (container.get("image", "") for container in dig(pod, "spec", "containers") or ())
    return any(label in labels_of(pod) for label in _NOTEBOOK_LABELS) or any("jupyter" in i for i in images)


def ignored(client: KubeClient, document: Json) -> str | None:
    """What opts out and how, if anything does. A namespace that cannot be read does not."""
    if opt_out := opt_out_of([document]):
        return f"It is annotated {opt_out}"
    try:
        namespace = client.get(f"/api/v1/namespaces/{document['metadata']['namespace']}")
    except ApiError as error:
        if error.status != 403:
            raise
        return None
    return f"Its namespace is annotated {opt_out}" if (opt_out := opt_out_of([namespace])) else None


def refuse_ignored(client: KubeClient, owner: Owner) -> None:
    templates = (container.pod for container in owner.kind.containers(owner.document))
    in_template = f"Its pod template is annotated {opt_out}" if (opt_out := opt_out_of(templates)) else None
    if what := ignored(client, owner.document) or in_template:
        raise Refusal(f"{what}.", "Remove the annotation first.")


def refuse_kind(kind: Kind | None, name: str, in_place: bool) -> Kind:
    if kind is None:
        raise Refusal(f"{name} is not a kind that is known.", "Describe it under [[kinds]] in the settings.")
    if in_place and kind.group not in ("", "apps"):
        raise Refusal(
            f"The pods of a {name} are not resized in place: only those of plain services are.",
            "Leave out --in-place.",
        )
    if not in_place and kind.live_patch == "never":
        hint = " CPU and memory can also change with --in-place." if name == "Pod" else ""
        raise Refusal(
            f"A {name}'s sizes are immutable, and it is never deleted and recreated.", USE_PATCH + hint
        )
    return kind


def refuse_reverted(owner: Owner) -> None:
    """The record outlives a revert by GitOps, which only resets what its repository names."""
    last: Sequence[UndoStep] = [step for step in read_steps(owner.document) if not step.in_place][-1:]
    if reverted(owner, template_edits(last)):
        forget = owner.undo_command
        raise Refusal(
            f"An earlier change was reverted by {managed_by(owner.document) or 'something else'}, "
            "and each try would restart it twice.",
            f"{USE_PATCH} To forget the earlier change: {forget}",
        )


def reverted(owner: Owner, edits: Iterable[Edit]) -> bool:
    """Whether any value that the edits replaced is back."""
    replaced = [edit.reversed() for edit in edits if not edit.means(edit.before, edit.after)]
    back = [edit for edit in replaced if holds(owner.kind, owner.document, edit)]
    return any(edit.after is not None for edit in back) or (bool(back) and back == replaced)


def refuse_change(session: Session, change: WorkloadChange, pods: Sequence[Json]) -> None:
    owner = change.owner
    if is_terminating(owner.document):
        raise Refusal("It is being deleted.")
    if parent := controller_of(owner.document):
        raise Refusal(
            f"It belongs to {parent['kind']} {parent['name']}, which would put the sizes back.",
            "Change that owner. If its kind is not known, describe it under [[kinds]] in the settings.",
        )
    refuse_interruption(session.client, owner, pods)


def refuse_unless_allowed(session: Session, change: WorkloadChange) -> None:
    """These come last, so that no one is told of a flag that will not do."""
    owner = change.owner
    if low := [advice.container for advice in change.containers if advice.confidence == "low"]:
        cause = f"The advice for {', '.join(low)} has low confidence."
        session.refuse_unless("low-confidence", cause, "Wait for more history.")
    if not session.in_place and (tool := managed_by(owner.document)):
        session.refuse_unless("gitops", f"{tool} manages it, and would revert the change.", USE_PATCH)


def refuse_interruption(client: KubeClient, owner: Owner, pods: Sequence[Json]) -> None:
    """Work that a restart would lose. A CronJob's change reaches only later runs."""
    running = [pod for pod in pods if not has_ended(pod)]
    if owner.kind.runs_as:
        return
    if _admitted(client, owner, running):
        raise Refusal("Kueue has admitted it, and stops a workload whose sizes change.", USE_PATCH)
    if owner.kind.lifecycle == "interactive" or any(map(is_notebook, running)):
        if running or not owner.kind.is_stopped(owner.document):
            raise Refusal("It is a running notebook; a restart would lose its kernels.", "Stop it first.")
    elif owner.kind.lifecycle == "batch" and (running or not owner.kind.is_stopped(owner.document)):
        over = any(
            condition(owner.document, name).get("status") == "True" for name in ("Succeeded", "Failed")
        )
        raise Refusal("The job has ended." if over else "It is a running training job.", USE_PATCH)
    elif running and owner.spec("upgradeStrategy", "type") == "Recreate":
        raise Refusal(
            "Its upgrade strategy would stop all its pods, and the jobs that run on them.", USE_PATCH
        )


def _admitted(client: KubeClient, owner: Owner, running: Sequence[Json]) -> bool:
    # Kueue lets pods run only once it has admitted them, so its own objects are a second opinion.
    if any(QUEUE_LABEL in labels_of(document) for document in (owner.document, *running)) and running:
        return True
    uids = {document["metadata"]["uid"] for document in (owner.document, *running)}
    for version in KUEUE_VERSIONS:
        path = f"/apis/{KUEUE}/{version}/namespaces/{owner.namespace}/workloads"
        if workloads := client.try_list(path):
            return any(
                dig(workload, "status", "admission") is not None
                and condition(workload, "Finished").get("status") != "True"
                and any(
                    reference["uid"] in uids
                    for reference in dig(workload, "metadata", "ownerReferences") or ()
                )
                for workload in workloads
            )
    return False
