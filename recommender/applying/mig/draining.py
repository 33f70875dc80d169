"""Frees a node's GPUs. No pod is evicted that would lose work, not come back, or have nowhere to run."""

import copy
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from models.devices.nvidia import OPERATOR_APP_PREFIX, WHOLE_GPU
from models.errors import RightsizerError
from models.kube.kinds import kind_id_of
from models.kube.nodes import Node
from models.kube.objects import (
    controller_of,
    has_ended,
    is_ready,
    is_terminating,
    labels_of,
    node_of,
    pod_name,
)
from models.kube.opt_outs import IGNORE_ANNOTATION, is_opted_out
from models.kube.placement import QUEUE_LABEL, REQUIRED, Placement, placement_of
from models.kube.pod_resources import gpus_of, pod_requests
from models.kube.scheduling import ClusterState
from models.resize.edits import find_container
from models.resize.guards import Refusal
from models.values import Json, dig, put
from recommender.applying.admission import NamespaceRules
from recommender.applying.cluster import await_departures, read_cluster_state
from recommender.applying.objects import Owner
from recommender.applying.refusals import ignored, is_notebook
from recommender.applying.rollouts import await_rollout
from recommender.applying.session import Session, polls

_LOG = logging.getLogger(__name__)
_CORDONED = Node(name="", taints=({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"},))
_LATER = "Run the command again once that has changed."
_MAX_OWNERS = 6
_BATCH = "a training job"


class NoRoom(Refusal):
    """Moves, or another node's new layout, may yet make room."""


class BatchWorkRunning(Refusal):
    """Nothing keeps the node from being drained but pods that end by themselves."""

    def __init__(self, pods: list[Json]) -> None:
        super().__init__(f"It runs {_BATCH} (pod {pod_name(pods[0])}), which is never evicted.", _LATER)
        self.pods = pods


@dataclass(frozen=True)
class PodToEvict:
    pod: Json
    owners: list[Owner]  # from its controller upwards
    successor: Json  # as its controller would make it
    volume_nodes: frozenset[str] | None  # where its volumes can be reached; None is anywhere


def require_cluster_state(session: Session) -> ClusterState:
    state = read_cluster_state(session.client)
    if state is None:
        raise RightsizerError(
            "MIG layouts are changed only by an account that may list nodes and all pods (403).",
            "Ask an admin; docs/repartitioning.md lists the permissions.",
        )
    return state


def pods_to_evict(session: Session, node: str) -> list[PodToEvict]:
    """The node's pods that hold a GPU, largest first. Raises Refusal unless all can move now."""
    state = require_cluster_state(session)
    found = _gpu_pods(session, state, node)
    if not session.client.dry_run and _await_rollouts(session, found):
        found = _gpu_pods(session, state := require_cluster_state(session), node)
    try:
        _require_room_elsewhere(state, node, found)
    except NoRoom:
        if not await_departures(session, state):
            raise
        found = _gpu_pods(session, state := require_cluster_state(session), node)
        _require_room_elsewhere(state, node, found)
    if batch := batch_pods(session, state.pods_on(node)):
        raise BatchWorkRunning(batch)
    return found


def batch_pods(session: Session, pods: Iterable[Json]) -> list[Json]:
    """Those that must not be evicted and will end: a pod that always restarts never does."""
    return [
        pod
        for pod in pods
        if dig(pod, "spec", "restartPolicy") != "Always"
        and not is_terminating(pod)
        and _irreplaceable_work(session, pod) == _BATCH
    ]


def _gpu_pods(session: Session, state: ClusterState, node: str) -> list[PodToEvict]:
    batch = batch_pods(session, pods := state.pods_on(node))
    pods = [pod for pod in pods if not is_terminating(pod) and pod not in batch]
    for pod in pods:
        if what := _irreplaceable_work(session, pod):
            raise Refusal(f"It runs {what} (pod {pod_name(pod)}), so it is skipped.", _LATER)
    holders = [pod for pod in pods if _holds_gpu(session, pod)]
    holders.sort(
        key=lambda pod: (-sum(gpus_of(pod).values()), -pod_requests(pod).get("cpu", 0), pod_name(pod))
    )
    return [_pod_to_evict(session, state, pod) for pod in holders]


def _await_rollouts(session: Session, found: list[PodToEvict]) -> bool:
    """True if there were any. A move that was not watched may be taking these very pods off the node."""
    rolling = {owner.path: owner for leaving in found for owner in leaving.owners if owner.rolling}
    for owner in rolling.values():
        if await_rollout(session, owner).rolling:
            raise Refusal(f"The rollout of {owner.title} has not finished, so the node is skipped.", _LATER)
    return bool(rolling)


def _require_room_elsewhere(state: ClusterState, node: str, found: list[PodToEvict]) -> None:
    trial = state.copy(closed=[node])
    for leaving in found:
        profile = state.profile_held(leaving.pod)
        trial.remove(leaving.pod)
        # The scheduler takes any `nvidia.com/gpu` for any other, even a slice for a whole card.
        others = trial.candidates(leaving.successor) if WHOLE_GPU in gpus_of(leaving.pod) else ()
        if wrong := next((n for n in others if state.nodes[n].single_profile not in (None, profile)), None):
            raise NoRoom(
                f"Pod {pod_name(leaving.pod)} could land on a MIG slice of {wrong}, "
                "which is not what it has.",
                "Give its workload a node selector for the GPU that it needs, or opt it in.",
            )
        if not trial.place(leaving.successor, profile, leaving.volume_nodes):
            raise NoRoom(
                f"Pod {pod_name(leaving.pod)} would have nowhere to run.",
                "Make room on another node, or opt its workload in so that it moves to a slice first.",
            )


def _holds_gpu(session: Session, pod: Json) -> bool:
    """The operator's own pods do not count: the MIG manager stops those itself."""
    operators = (
        labels_of(pod).get("app", "").startswith(OPERATOR_APP_PREFIX) and _controller_kind(pod) == "DaemonSet"
    )
    try:
        return not operators and any(
            container.size().gpu for container in session.kinds["Pod"].containers(pod)
        )
    except ValueError:  # a fraction that is not a number; the server does not check annotations
        return True


def _controller_kind(pod: Json) -> str | None:
    return (controller_of(pod) or {}).get("kind")


def _irreplaceable_work(session: Session, pod: Json) -> str | None:
    """Also without a GPU, since a change of layout can reboot the node."""
    if is_notebook(pod):
        return "a notebook"
    for kind in session.kinds.values():
        labelled = kind.owner_label in labels_of(pod) or (
            kind.distributed and kind.role_label in labels_of(pod)
        )
        if not labelled and kind.kind != _controller_kind(pod):
            continue
        if kind.lifecycle == "interactive":
            return "a notebook"
        if (kind.lifecycle == "batch" and kind.group != "batch") or (
            (kind.lifecycle == "batch" or kind.distributed) and _holds_gpu(session, pod)
        ):
            return _BATCH if kind.lifecycle == "batch" else "distributed work"
    return None


def _owners(session: Session, pod: Json) -> Iterator[Owner]:
    """From its controller upwards, as far as the kinds are known and the objects exist."""
    document: Json | None = pod
    for _ in range(_MAX_OWNERS):
        reference = document and controller_of(document)
        if not reference or (kind := session.kinds.get(kind_id_of(session.kinds, reference))) is None:
            return
        path = kind.path(pod["metadata"]["namespace"], reference["name"], reference["apiVersion"])
        if document := session.client.find(path):
            yield Owner(kind, document)


def _pod_to_evict(session: Session, state: ClusterState, pod: Json) -> PodToEvict:
    owners = list(_owners(session, pod))
    if why := _immovable(session, pod, owners):
        raise Refusal(f"Pod {pod_name(pod)} holds a GPU and {why}, so the node is skipped.", _LATER)
    successor = copy.deepcopy(pod)
    for container in session.kinds["Pod"].containers(pod):
        # A pod that was resized in place comes back with the sizes of its template.
        if template := find_container(owners[0].kind, owners[0].document, None, container.name):
            put(successor, container.resources_path, template.resources or container.resources)
    rules = NamespaceRules(session.client, pod["metadata"]["namespace"])
    if why := next(rules.against(session.kinds["Pod"].containers(successor)), None):
        cause = f"The successor of pod {pod_name(pod)} would be forbidden, so the node is skipped: {why}."
        raise Refusal(cause, _LATER)
    return PodToEvict(pod, owners, successor, _volume_nodes(session, state, pod))


def _immovable(session: Session, pod: Json, owners: list[Owner]) -> str | None:
    if not owners:
        return "has no known controller to start it again"
    if interactive := next((owner for owner in owners if owner.kind.lifecycle != "service"), None):
        return f"belongs to a {interactive.kind.kind}, whose work would be lost"
    if is_opted_out([pod]) or ignored(session.client, owners[-1].document):
        return f"its workload or namespace is annotated {IGNORE_ANNOTATION}"
    if QUEUE_LABEL in labels_of(pod):
        return "Kueue might not admit it again"
    if not gpus_of(pod):
        return "has it through a fraction or a claim, for which room cannot be checked"
    pinned = any(node_of(container.pod) for container in owners[0].kind.containers(owners[0].document))
    tolerant = _CORDONED.admits(Placement(tolerations=placement_of(pod).tolerations))
    if pinned or tolerant or owners[0].kind.kind == "DaemonSet":
        return "would come back to this node in spite of the cordon"
    return None


def _volume_nodes(session: Session, state: ClusterState, pod: Json) -> frozenset[str] | None:
    reachable = None
    claims = (
        dig(volume, "persistentVolumeClaim", "claimName") for volume in dig(pod, "spec", "volumes") or ()
    )
    for claim in filter(None, claims):
        path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/persistentvolumeclaims/{claim}"
        name = dig(session.client.find(path), "spec", "volumeName")
        volume = name and session.client.find(f"/api/v1/persistentvolumes/{name}")
        if required := dig(volume, "spec", "nodeAffinity", "required"):
            rule = {"nodeAffinity": {REQUIRED: required}}
            placement = Placement(affinity=rule, tolerations=({"operator": "Exists"},))
            nodes = frozenset(node.name for node in state.nodes.values() if node.admits(placement))
            reachable = nodes if reachable is None else reachable & nodes
    return reachable


def drain(session: Session, node: str) -> None:
    """One pod at a time, with room checked anew for each: the scheduler may not choose as we did."""
    while pending := pods_to_evict(session, node):
        _evict(session, node, pending[0])
    for _ in polls(session.timeout_seconds):
        pods = session.client.list("/api/v1/pods", fieldSelector=f"spec.nodeName={node}")
        if not (left := [pod for pod in pods if not has_ended(pod) and _holds_gpu(session, pod)]):
            return
    raise RightsizerError(f"Timed out waiting for pod {pod_name(left[0])} to stop.")


def _evict(session: Session, node: str, leaving: PodToEvict) -> None:
    pod = leaving.pod
    _LOG.info("Evicting pod %s.", pod_name(pod))
    before = _ready_replicas(session, pod)
    for attempt, _ in enumerate(polls(session.timeout_seconds)):
        # Waiting for a budget takes time, in which the room can go, or the pod.
        if attempt and pod["metadata"]["uid"] not in _still_there(session, node):
            return
        if session.client.evict(pod):
            break
    else:
        raise RightsizerError(f"Timed out: a disruption budget does not let pod {pod_name(pod)} be evicted.")
    for _ in polls(session.timeout_seconds):
        wanted = dig(session.client.find(leaving.owners[0].path), "spec", "replicas") or 0
        if _ready_replicas(session, pod, without=True) >= min(
            before, wanted
        ):  # it may be scaled down meanwhile
            return
    raise RightsizerError(f"Timed out waiting for the successor of pod {pod_name(pod)} to be ready.")


def _still_there(session: Session, node: str) -> set[str]:
    return {leaving.pod["metadata"]["uid"] for leaving in pods_to_evict(session, node)}


def _ready_replicas(session: Session, pod: Json, without: bool = False) -> int:
    """How many pods of the same controller are as far along as this one was: ready, or else placed."""
    pods = session.client.list(f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods")
    return sum(
        bool(node_of(other))
        and not is_terminating(other)
        and not has_ended(other)
        and (is_ready(other) or not is_ready(pod))
        for other in pods
        if dig(controller_of(other), "uid") == dig(controller_of(pod), "uid")
        and not (without and other["metadata"]["uid"] == pod["metadata"]["uid"])
    )
