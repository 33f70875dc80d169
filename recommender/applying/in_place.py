"""Changes the CPU and memory of running pods without restarting them. The template stays as it is."""

from collections.abc import Sequence

from collectors.kube.client import ApiError
from models.kube.kinds import Kind
from models.kube.objects import condition, container_statuses, has_ended, pod_name
from models.resize.advice import WorkloadResize
from models.resize.edits import Edit, edits_for, find_container, holds, make
from models.resize.guards import Refusal
from models.resize.resizer import size_to_set
from models.values import Json, dig
from recommender.applying.changes import WorkloadChange, resize_options
from recommender.applying.objects import Owner
from recommender.applying.session import Session
from recommender.applying.writer import Writer


def in_place_change(
    session: Session, owner: Owner, request: WorkloadResize, pods: Sequence[Json]
) -> WorkloadChange:
    running = [pod for pod in pods if not has_ended(pod)]
    if not running:
        raise Refusal("It has no running pods to resize.", "Leave out --in-place.")
    edits: dict[tuple[str, ...], Edit] = {}
    notes = []
    for advice in request.containers:
        if (
            not advice.advised
            or find_container(owner.kind, owner.document, advice.role, advice.container) is None
        ):
            continue
        for pod in running:
            container = find_container(session.kinds["Pod"], pod, None, advice.container)
            if container is None or container.init:
                continue
            wanted, note = size_to_set(container.size(), advice, resize_options(request))
            notes += note
            for edit in edits_for(pod, container, wanted.model_copy(update={"gpu": None}), {}):
                if edit.area == "limits" and edit.before is None:
                    notes.append(
                        f"{container.name} gets no {edit.key} limit, which could not be undone in place."
                    )
                    continue
                edits.setdefault((edit.container, edit.area, edit.key), edit)
                restarts = {"resourceName": edit.key, "restartPolicy": "RestartContainer"}
                if restarts in (container.spec.get("resizePolicy") or ()):
                    notes.append(
                        f"The resizePolicy of {container.name} restarts it when its {edit.key} changes."
                    )
        if advice.wanted.gpu != advice.current.gpu:
            notes.append(f"The GPU of {advice.container} stays: it cannot change in place.")
    if odd := next((edit for edit in edits.values() if None in (edit.before, edit.after)), None):
        raise Refusal(
            f"It would add or remove {odd.area}.{odd.key}, which cannot be done and undone in place.",
            "Leave out --in-place.",
        )
    if edits and owner.kind.kind != "Pod":
        notes.append("The template stays, so pods that start later get the old sizes.")
    return WorkloadChange(owner, request, tuple(edits.values()), tuple(dict.fromkeys(notes)))


def resize(client: Writer, pod_kind: Kind, pods: Sequence[Json], edits: Sequence[Edit]) -> None:
    """Gives every running pod the values of the edits."""
    for pod in pods:
        if not has_ended(pod):
            _resize(client, pod_kind, pod, edits)


def resize_back(client: Writer, pod_kind: Kind, pods: Sequence[Json], edits: Sequence[Edit]) -> None:
    """Only the pods that still have our values: a later pod, or one resized by another, is left."""
    for pod in pods:
        theirs = {edit.group for edit in edits if not holds(pod_kind, pod, edit)}
        resize(client, pod_kind, [pod], [edit.reversed() for edit in edits if edit.group not in theirs])


def _resize(client: Writer, pod_kind: Kind, pod: Json, edits: Sequence[Edit]) -> None:
    path = pod_kind.path(pod["metadata"]["namespace"], pod["metadata"]["name"])

    def edit_pod(live: Json) -> None:
        make(pod_kind, live, [edit for edit in edits if not holds(pod_kind, live, edit)])

    try:
        client.update(path, edit_pod, "resize")
    except ApiError as error:
        if error.status != 404:
            raise
        if client.find(path) is not None:
            cause = "This cluster cannot resize pods in place, which came with Kubernetes 1.33."
            raise Refusal(cause, "Leave out --in-place.") from error


def granted(pod: Json, edits: Sequence[Edit]) -> bool:
    """Whether the kubelet runs the pod with what its spec now says of the edited values."""
    held = {status["name"]: status for status in container_statuses(pod)}
    specs = [*(dig(pod, "spec", "containers") or ()), *(dig(pod, "spec", "initContainers") or ())]
    return all(
        edit.means(
            dig(held, edit.container, "resources", edit.area, edit.key),
            dig(container, "resources", edit.area, edit.key),
        )
        for edit in edits
        for container in specs
        if container["name"] == edit.container
    )


def infeasible(pod: Json) -> str | None:
    pending = condition(pod, "PodResizePending")
    if pending.get("reason") != "Infeasible":
        return None
    return (
        f"the node of pod {pod_name(pod)} cannot give it that size ({pending.get('message', 'Infeasible')})"
    )
