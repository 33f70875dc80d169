"""Whether the pods of a change could start: the slice exists, and a rollout has room and quota."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from collectors.kube.client import KubeClient
from models.devices.nvidia import (
    SLICE_LABELS,
    WHOLE_GPU,
    is_gpu_resource,
    single_profile,
)
from models.kube.kinds import Kind
from models.kube.objects import has_ended, node_of
from models.kube.obstacles import describe
from models.kube.placement import placement_of
from models.kube.pod_resources import gpus_of, pod_requests, pod_resources, spell
from models.kube.quotas import PodsResized, exceeded_by_rollout, hard_limits
from models.kube.scheduling import ClusterState
from models.resize.edits import Edit, find_container, make
from models.resize.guards import Refusal
from models.resize.selectors import not_offered
from models.sizes import Gpu
from models.values import Json, dig
from recommender.applying.admission import RULE_KINDS
from recommender.applying.changes import WorkloadChange
from recommender.applying.cluster import Cluster, await_departures
from recommender.applying.objects import Owner
from recommender.applying.session import Session

_UNREAD = "Nodes, or the pods on them, cannot be read with this account"


class Replacement(NamedTuple):
    old: Json
    new: Json


@dataclass(frozen=True)
class Rollout:
    """The pods that some edits would replace, each with its successor."""

    owner: Owner
    replacements: tuple[Replacement, ...]

    @classmethod
    def of(cls, session: Session, owner: Owner, edits: Sequence[Edit], pods: Sequence[Json]) -> "Rollout":
        replacements = (Replacement(pod, edited_pod(session.kinds["Pod"], owner, pod, edits)) for pod in pods)
        changing = [
            replacement
            for replacement in replacements
            if replacement.old != replacement.new and not has_ended(replacement.old)
        ]
        return cls(owner, tuple(changing) if owner.rolls else ())

    @property
    def surges(self) -> bool:
        """Whether each old pod stays until its successor is ready."""
        return self.owner.kind.rollout.surges(self.owner.document, len(self.replacements))

    @property
    def grows(self) -> bool:
        """Whether a new pod needs anything that its predecessor does not give up."""
        return any(
            dig(new, "spec", "nodeSelector") != dig(old, "spec", "nodeSelector")
            or any(amount > pod_requests(old).get(name, 0) for name, amount in pod_requests(new).items())
            for old, new in self.replacements
        )

    def shortage(self, session: Session, cluster: Cluster) -> str | None:
        """Why the nodes could not take it, as far as this account can see."""
        if not self.replacements:
            return None
        # Pods without a GPU that surge harm nothing by waiting, and a cluster autoscaler often serves them.
        matters = any(gpus_of(new) for _, new in self.replacements) or (self.grows and not self.surges)
        state = cluster.snapshot() if matters else None
        lack = state and self._lacks_room(state.copy())
        if state and lack and await_departures(session, state):
            cluster.forget()
            lack = self._lacks_room(cluster.snapshot() or state)
        return lack or None

    def _lacks_room(self, state: ClusterState) -> str | None:
        pinned = {node_of(container.pod) for container in self.owner.kind.containers(self.owner.document)} - {
            ""
        }
        for done, (old, new) in enumerate(self.replacements):
            if not self.surges or not node_of(old):
                state.remove(old)
            if not state.place(new, _profile(state, old, new), pinned or None):
                what = ", ".join(f"{count} {name}" for name, count in gpus_of(new).items()) or "room"
                if self.surges and not done:
                    return (
                        f"Its rollout starts a new pod before it stops an old one, and no node has a spare "
                        f"GPU ({what}) to surge onto, with the CPU and memory to go with it."
                    )
                wanted = len(self.replacements)
                return f"The nodes have room for only {done} of its {wanted} new pods ({what} each)."
            state.remove(old)
        return None

    def over_quota(self, client: KubeClient) -> str | None:
        listed = client.try_list(f"/api/v1/namespaces/{self.owner.namespace}/resourcequotas")
        pods = [
            PodsResized(placement_of(new), pod_resources(old), pod_resources(new))
            for old, new in self.replacements
        ]
        all_at_once = self.owner.spec("strategy", "type") == "Recreate"
        limit = exceeded_by_rollout(
            hard_limits(listed or ()), pods, surges=self.surges, all_at_once=all_at_once
        )
        if limit is None:
            return None
        hard = spell(limit.resource, limit.hard)
        return f"ResourceQuota {limit.quota} has no room for its new pods ({limit.key}: {hard})."

    def refuse_over_quota(self, client: KubeClient) -> None:
        if cause := self.over_quota(client):
            way = "Let it stop a pod first (maxUnavailable: 1). " if self.surges else ""
            raise Refusal(cause, f"{way}Free some of the quota, or ask an admin to raise it.")


def edited_pod(pod_kind: Kind, owner: Owner, pod: Json, edits: Sequence[Edit]) -> Json:
    """A live pod as it would be with the edits, so that what admission adds to it is counted too."""
    new = copy.deepcopy(pod)
    for edit in edits_of(owner, pod, edits):
        make(pod_kind, new, [edit])
        # Where the template has only a limit, the pod's request is a copy of it.
        if edit.area == "limits" and edit.resource == "gpu":
            make(pod_kind, new, [edit.model_copy(update={"area": "requests"})])
    return new


def edits_of(owner: Owner, pod: Json, edits: Sequence[Edit]) -> list[Edit]:
    role = owner.role_of(pod)
    return [edit for edit in edits if role is None or edit.role in (None, role)]


def _profile(state: ClusterState, old: Json, new: Json) -> str | None:
    """What `nvidia.com/gpu` has to mean for the new pod."""
    before, after = (dig(pod, "spec", "nodeSelector") or {} for pod in (old, new))
    if any(before.get(key) != after.get(key) for key in SLICE_LABELS):
        return single_profile(after)
    return state.profile_held(old) if WHOLE_GPU in gpus_of(old) else None


def refuse_without_room(
    session: Session, cluster: Cluster, change: WorkloadChange, pods: Sequence[Json]
) -> list[str]:
    """Notes on what could not be checked."""
    rollout = Rollout.of(session, change.owner, change.edits, pods)
    new_gpus = list(_new_gpus(change))
    for gpu, pod in new_gpus:
        admitted = (node for node in cluster.nodes or () if node.admits(placement_of(pod)))
        if cluster.nodes is not None and not any(node.offers(gpu) >= gpu.count for node in admitted):
            raise not_offered(gpu)
    shortage = rollout.shortage(session, cluster)  # first, since it waits for pods that still hold quota
    rollout.refuse_over_quota(session.client)
    if shortage:
        way = "Let it stop a pod first (maxUnavailable: 1), or make room." if rollout.surges else "Make room."
        session.refuse_unless("no-room", shortage, way)
    if blocked := [obstacle for obstacle in change.obstacles if obstacle.source not in RULE_KINDS]:
        cause = f"The report found that it could not run: {describe(blocked)}."
        session.refuse_unless("no-room", cause, "Make room.")
    if not (new_gpus or rollout.grows or any(gpus_of(new) for _, new in rollout.replacements)):
        return []
    if cluster.snapshot() is not None or not (rollout.replacements or cluster.nodes is None):
        return []
    # Unchecked, a change is still safe if the old pods keep running and a failure is rolled back.
    if (new_gpus or rollout.grows) and not (
        rollout.replacements and rollout.surges and (session.wait or not new_gpus)
    ):
        cause = f"{_UNREAD}, so its new pods might have nowhere to run, with no old ones to fall back on."
        session.refuse_unless("unchecked", cause, "Ask an admin, or for the permission to list both.")
    return [f"{_UNREAD}, so room for its new pods was not checked."]


def _new_gpus(change: WorkloadChange) -> Iterator[tuple[Gpu, Json]]:
    """Each GPU that a container newly asks for, with its pod template after the change."""
    owner, after = change.owner, copy.deepcopy(change.owner.document)
    make(owner.kind, after, change.edits)
    edited = {edit.group for edit in change.edits}
    for advice in change.containers:
        gpu, container = advice.wanted.gpu, find_container(owner.kind, after, advice.role, advice.container)
        if (
            gpu
            and container
            and is_gpu_resource(gpu.resource)
            and (advice.role, advice.container, "gpu") in edited
        ):
            yield gpu, container.pod
