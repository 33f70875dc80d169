"""What it takes to free a node's GPUs or, where a new layout may reboot it, the whole node.

No pod is evicted that would lose work, or have nowhere to run.
"""

import copy
from collections.abc import Container, Sequence
from dataclasses import dataclass

from models.actions.admission import why_pod_is_forbidden
from models.actions.effects import under_way
from models.actions.outages import outage_by_drain, restart_elsewhere
from models.actions.plans.managers import may_reboot
from models.actions.room import cluster_to_try, room_may_come, volumes_of
from models.actions.steps import Evict, Patch, Write
from models.actions.view import View
from models.actions.workloads import WorkloadObject, owners_of
from models.capacity.cards import cards_of
from models.devices.nvidia import (
    OPERATOR_APP_PREFIX,
    PRODUCT_LABEL,
    REBOOT_VARIABLE,
    VISIBLE_DEVICES_VARIABLE,
    WHOLE_GPU,
)
from models.errors import RightsizerError
from models.kube.disruption import is_notebook, kind_behind
from models.kube.objects import (
    controller_of,
    is_alive,
    is_ready,
    labels_of,
    node_of,
    pod_name,
    uid_of,
)
from models.kube.pod_resources import gpus_of, pod_requests
from models.kube.scheduling import ClusterState
from models.refusals import Code, Refusal
from models.resize.edits import find_container
from models.resize.journal import Eviction, NodeLayout
from models.values import Json, dig, put

LATER = "Run the command again once that has changed."
REBOOT = f"The MIG manager may reboot the node ({REBOOT_VARIABLE})."


@dataclass(frozen=True)
class Drain:
    to_evict: Sequence[Json]  # largest first
    leaving: Sequence[Json]  # they must go too, and are being deleted
    batch: Sequence[Json]  # they must not be evicted, and end by themselves
    held_by: Refusal | None  # what keeps the evictions from starting now, and may pass
    may_reboot: bool


def require_cluster(view: View) -> ClusterState:
    if view.cluster is None:
        raise RightsizerError(
            "MIG layouts are changed only by an account that may list nodes and all pods (403).",
            "Ask an admin; docs/reference.md lists the permissions.",
        )
    return view.cluster


def drain_of(view: View, node: str, goal: NodeLayout, without: Container[str] = ()) -> Drain:
    """Sorts the node's pods, `without` these uids, by what must happen. Raises a Refusal if one must stay."""
    cluster = require_cluster(view)
    pods = [pod for pod in cluster.pods_on(node) if uid_of(pod) not in without]
    reboots = node in cluster.nodes and may_reboot(view, cluster.nodes[node], goal)
    affected = [pod for pod in pods if _holds_gpu(view, pod) or (reboots and not _is_of_node(pod))]
    batch = [pod for pod in filter(is_alive, pods) if _is_batch_work(view, pod, pod in affected)]
    going = [pod for pod in affected if pod not in batch]
    going.sort(key=lambda pod: (-sum(gpus_of(pod).values()), -pod_requests(pod).get("cpu", 0), pod_name(pod)))
    to_evict = list(filter(is_alive, going))
    obstacles = [why for pod in to_evict for why in _obstacles(view, pod)]
    if reboots:
        staying = (pod for pod in filter(is_alive, pods) if pod not in affected)
        obstacles += (why for pod in staying for why in _obstacles_to_reboot(view, pod))
    if lasting := next((why for why in obstacles if not why.clears_soon), None):
        raise lasting
    held_by = next(iter(obstacles), None) or _lack_of_room(view, node, to_evict) or _outage(view, to_evict)
    return Drain(to_evict, [pod for pod in going if pod not in to_evict], batch, held_by, reboots)


def _is_of_node(pod: Json) -> bool:
    """Tells whether it is a DaemonSet's or a static pod, which no drain moves and a reboot starts again."""
    return dig(controller_of(pod), "kind") in ("DaemonSet", "Node")


def _is_batch_work(view: View, pod: Json, must_go: bool) -> bool:
    """Tells whether the pod will end by itself, and raises a Refusal for lasting work that would be lost.

    A notebook or a training run counts even where it need not go.
    """
    holds_gpu = _holds_gpu(view, pod)
    kind = kind_behind(view.kinds, pod, must_go)
    if is_notebook(pod) or (kind and kind.lifecycle == "interactive"):
        code, what = Code.NOTEBOOK, "a notebook"
    elif kind and kind.lifecycle == "batch":
        if dig(pod, "spec", "restartPolicy") in ("Never", "OnFailure"):
            return True
        code, what = Code.BATCH_WORK, "a training job"
    elif kind:
        code, what = Code.DISTRIBUTED, "distributed work"
    elif not holds_gpu and _names_gpus(pod) and dig(controller_of(pod), "kind") != "DaemonSet":
        code, what = Code.UNREQUESTED_GPU, "a pod that is given GPUs without asking for any"
    else:
        return False
    raise Refusal(code, f"It runs {what} (pod {pod_name(pod)}), so it is skipped.", LATER)


def _names_gpus(pod: Json) -> bool:
    variables = (
        each for container in dig(pod, "spec", "containers") or () for each in container.get("env") or ()
    )
    named = (each.get("value") for each in variables if each["name"] == VISIBLE_DEVICES_VARIABLE)
    return any(value not in (None, "", "none", "void") for value in named)


def _holds_gpu(view: View, pod: Json) -> bool:
    """Tells whether the pod asks for a GPU. The MIG manager stops the operator's own pods itself."""
    of_operator = labels_of(pod).get("app", "").startswith(OPERATOR_APP_PREFIX)
    if of_operator and dig(controller_of(pod), "kind") == "DaemonSet":
        return False
    try:
        return any(container.size().gpu for container in view.kinds["Pod"].containers(pod))
    except ValueError:  # a fraction that is not a number; the server does not check annotations
        return True


def _obstacles(view: View, pod: Json) -> list[Refusal]:
    """Lists what speaks against evicting this pod, room aside."""
    owners, holds_gpu = _owners(view, pod), _holds_gpu(view, pod)
    found = _objections(owners, pod)
    if holds_gpu and not gpus_of(pod):
        found.append(
            Refusal(Code.UNCHECKED, "It has a fraction or a claim, for which room cannot be checked.")
        )
    if volumes_of(view, pod).unread:
        found.append(Refusal(Code.UNCHECKED, "Its volumes cannot be read, and may tie it to this node."))
    successor = view.kinds["Pod"].containers(_successor(view, pod))
    if why := next(why_pod_is_forbidden(view, pod["metadata"]["namespace"], successor), None):
        found.append(Refusal(Code.NOT_ADMITTED, f"Its successor would be forbidden: {why}."))
    for owner in owners:
        if owner.is_rolling:  # that may be taking this very pod off the node
            cause = f"The rollout of {owner.kind.kind} {owner.name} has not finished."
            found.append(Refusal(Code.UNDER_WAY, cause, LATER, clears_soon=True))
    cause = f"Pod {pod_name(pod)} holds a GPU and" if holds_gpu else f"{REBOOT} Pod {pod_name(pod)}"
    return [
        why
        if why.code == Code.UNDER_WAY
        else Refusal(why.code, f"{cause} cannot be evicted. {why.cause}", LATER, why.clears_soon)
        for why in found
    ]


def _obstacles_to_reboot(view: View, pod: Json) -> list[Refusal]:
    """Lists what protects a pod that stays on the node from being down while that reboots."""
    cause = f"{REBOOT} That would stop pod {pod_name(pod)}."
    return [
        Refusal(why.code, f"{cause} {why.cause}", LATER, why.clears_soon)
        for why in _objections(_owners(view, pod), pod)
        if why.code in (Code.DO_NOT_DISRUPT, Code.DISRUPTION_BUDGET)
    ]


def what_protects(view: View, pod: Json) -> Refusal | None:
    """Finds what forbids evicting the pod as it is now, such as a disruption budget."""
    return next(iter(_objections(_owners(view, pod), pod)), None)


def _owners(view: View, pod: Json) -> list[WorkloadObject]:
    return list(owners_of(view, pod)) or [WorkloadObject(view, view.kinds["Pod"], pod)]


def _objections(owners: Sequence[WorkloadObject], pod: Json) -> list[Refusal]:
    return [why for owner in (owners[-1], *owners[:-1]) for why in owner.situation([pod]).objections("evict")]


def _successor(view: View, pod: Json) -> Json:
    """Copies the pod as its controller would make it: with its template's sizes, not those set in place."""
    successor, controller = copy.deepcopy(pod), next(owners_of(view, pod), None)
    for container in view.kinds["Pod"].containers(pod):
        if controller and (
            template := find_container(controller.kind, controller.document, None, container.name)
        ):
            put(successor, container.resources_path, template.resources or container.resources)
    return successor


def _lack_of_room(view: View, node: str, pods: Sequence[Json]) -> Refusal | None:
    if not pods or (trial := cluster_to_try(view, closed=[node])) is None:
        return None
    for pod in pods:
        profile, successor = trial.profile_held(pod), _successor(view, pod)
        trial.remove(pod)
        # The scheduler takes any `nvidia.com/gpu` for any other, even a slice for a whole card.
        others = trial.candidates(successor) if WHOLE_GPU in gpus_of(pod) else ()
        if wrong := next(
            (name for name in others if trial.nodes[name].single_profile not in (None, profile)), None
        ):
            cause = f"Pod {pod_name(pod)} could land on a MIG slice of {wrong}, which is not what it has."
            fix = "Give its workload a node selector for the GPU that it needs, or opt it in."
        elif other := _other_model(view, trial, node, successor):
            cause = f"Pod {pod_name(pod)} could land on {other}, a card for which it was not sized."
            fix = f"Give its workload a node selector on {PRODUCT_LABEL}."
        elif not trial.place(successor, profile, volumes_of(view, pod).nodes):
            cause = f"Pod {pod_name(pod)} would have nowhere to run."
            fix = "Make room on another node, or have its workload moved first."
        else:
            continue
        return Refusal(Code.NO_ROOM, cause, fix, clears_soon=room_may_come(view))
    return None


def _other_model(view: View, trial: ClusterState, node: str, pod: Json) -> str | None:
    """Names another model of card that has room for the pod, where nobody is there to weigh that."""
    if not (view.options.policy.actions and gpus_of(pod)):
        return None
    own = cards_of(trial.nodes[node], view.catalog).model_name
    models = (cards_of(trial.nodes[name], view.catalog).model_name for name in trial.candidates(pod))
    return next((model for model in models if model != own), None)


def _outage(view: View, pods: Sequence[Json]) -> Refusal | None:
    """Finds a pod whose service would be down, where nobody is there to weigh that."""
    found = (outage_by_drain(_owners(view, pod)[-1], pod) for pod in pods)
    return next(filter(None, found), None) if view.options.policy.actions else None


def next_to_go(view: View, pods: Sequence[Json]) -> list[Json]:
    """Picks one pod or, where the next step may be hours away, one of each workload up to the budget.

    Pods of one device each fit in any order, and larger ones may not.
    """
    policy = view.options.policy
    if not policy.actions or any(sum(gpus_of(pod).values()) > 1 for pod in pods):
        return list(pods[:1])
    of_each = {_owners(view, pod)[-1].path: pod for pod in pods}
    return list(of_each.values())[: max(policy.max_pods - sum(work.pods for _, work in under_way(view)), 1)]


def moving_off(view: View, pod: Json) -> Write:
    """Makes the write that takes the pod off its cordoned node.

    With nobody watching, a Deployment's only pod is replaced by a rollout if that can start its successor
    first. The service then stays up, even if the new pod never becomes ready.
    """
    owner = _owners(view, pod)[-1]
    restart = restart_elsewhere(owner, pod) if view.options.policy.actions else None
    if restart is None or any(restart.shortages()):
        return Evict(pod)
    return Patch(owner.path, owner.document, owner.edited(restart.edits), owner.kind)


def eviction_of(view: View, pod: Json) -> Eviction:
    """Notes what must be true again before the next pod is evicted."""
    controller = next(owners_of(view, pod))
    eviction = Eviction(
        pod=uid_of(pod),
        controller=uid_of(controller.document),
        ready=is_ready(pod),
        siblings=0,
        owner_path=controller.path,
    )
    return eviction.model_copy(update={"siblings": len(_siblings(view, eviction))})


def is_replaced(view: View, eviction: Eviction) -> bool:
    """Tells whether the evicted pod's successor is as far along as it was: ready, or else placed."""
    wanted = dig(view.find(eviction.owner_path), "spec", "replicas") or 0  # it may be scaled down meanwhile
    others = [pod for pod in _siblings(view, eviction) if uid_of(pod) != eviction.pod]
    return len(others) >= min(eviction.siblings, wanted)


def _siblings(view: View, eviction: Eviction) -> list[Json]:
    namespace = dig(view.find(eviction.owner_path), "metadata", "namespace")
    return [
        pod
        for pod in (view.core("pods", namespace) if namespace else None) or ()
        if dig(controller_of(pod), "uid") == eviction.controller
        if node_of(pod) and is_alive(pod) and (is_ready(pod) or not eviction.ready)
    ]
