"""Whether the pods of a change could start: the slice exists, and a rollout has room and quota."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from collectors.kube.client import KubeClient
from collectors.kube.nodes import read_node
from models.kube.kinds import Kind
from models.kube.nodes import GKE_PARTITION_LABEL, PRODUCT_LABEL, Node
from models.quantities import parse_quantity
from models.sizes import WHOLE_GPU, Gpu, is_gpu_resource
from models.values import Json, dig
from recommender.applying.admission import RULE_KINDS, in_scope
from recommender.applying.changes import Change, not_offered
from recommender.applying.edits import Edit, find_container, make
from recommender.applying.objects import Owner, finished
from recommender.applying.room import (
    Room,
    await_departures,
    demand,
    gpus_of,
    node_of,
    placement_of,
    read_room,
)
from recommender.applying.session import Refusal, Session

_UNREAD = "Nodes, or the pods on them, cannot be read with this account"


class Cluster:
    """What is known of the nodes, read when first needed. Call `forget` after a change."""

    def __init__(self, client: KubeClient, reported: Sequence[Node] | None = None) -> None:
        self._client, self._reported = client, reported
        self._nodes: list[Sequence[Node] | None] = []
        self._room: list[Room | None] = []
        self.closed: set[str] = set()  # nodes that are about to be repartitioned

    def forget(self) -> None:
        self._nodes, self._room = [], []

    @property
    def nodes(self) -> Sequence[Node] | None:
        """Live, or else as the report saw them."""
        if not self._nodes:
            listed = self._client.try_list("/api/v1/nodes")
            self._nodes.append(self._reported if listed is None else [read_node(raw) for raw in listed])
        return self._nodes[0]

    def sketch(self) -> Room | None:
        if not self._room:
            self._room.append(read_room(self._client))
        return self._room[0] and self._room[0].copy(self.closed)


class Swap(NamedTuple):
    old: Json
    new: Json


@dataclass(frozen=True)
class Rollout:
    """The pods that some edits would replace, each with its successor."""

    owner: Owner
    swaps: tuple[Swap, ...]

    @classmethod
    def of(cls, session: Session, owner: Owner, edits: Sequence[Edit], pods: Sequence[Json]) -> "Rollout":
        swaps = (Swap(pod, edited_pod(session.kinds["Pod"], owner, pod, edits)) for pod in pods)
        changing = [swap for swap in swaps if swap.old != swap.new and not finished(swap.old)]
        return cls(owner, tuple(changing) if owner.rolls else ())

    @property
    def surges(self) -> bool:
        """Whether each old pod stays until its successor is ready."""
        owner = self.owner
        if owner.kind.kind == "InferenceService":
            return True
        if owner.kind.kind == "Deployment":
            rules, replicas = owner.spec("strategy", "rollingUpdate"), owner.spec("replicas") or 0
        else:
            rules = owner.spec("updateStrategy", "rollingUpdate") or owner.spec(
                "rolloutStrategy", "rollingUpdateConfiguration"
            )
            replicas = len(self.swaps)
        surge, unavailable = (_count(dig(rules, key), replicas) for key in ("maxSurge", "maxUnavailable"))
        return surge > 0 and math.floor(unavailable) == 0

    @property
    def grows(self) -> bool:
        """Whether a new pod needs anything that its predecessor does not give up."""
        return any(
            dig(new, "spec", "nodeSelector") != dig(old, "spec", "nodeSelector")
            or any(amount > demand(old)[name] for name, amount in demand(new).items())
            for old, new in self.swaps
        )

    def shortage(self, session: Session, cluster: Cluster) -> str | None:
        """Why the nodes could not take it, as far as this account can see."""
        if not self.swaps:
            return None
        # Pods without a GPU that surge harm nothing by waiting, and a cluster autoscaler often serves them.
        matters = any(gpus_of(new) for _, new in self.swaps) or (self.grows and not self.surges)
        room = cluster.sketch() if matters else None
        lack = room and self._lacks_room(room.copy())
        if room and lack and await_departures(session, room):
            cluster.forget()
            lack = self._lacks_room(cluster.sketch() or room)
        return lack or None

    def _lacks_room(self, room: Room) -> str | None:
        pinned = {node_of(slot.pod) for slot in self.owner.kind.containers(self.owner.document)} - {""}
        for done, (old, new) in enumerate(self.swaps):
            if not self.surges or not node_of(old):
                room.remove(old)
            if not room.place(new, _profile(room, old, new), pinned or None):
                what = ", ".join(f"{count} {name}" for name, count in gpus_of(new).items()) or "room"
                if self.surges and not done:
                    return (
                        f"Its rollout starts a new pod before it stops an old one, and no node has a spare "
                        f"GPU ({what}) to surge onto, with the CPU and memory to go with it."
                    )
                return f"The nodes have room for only {done} of its {len(self.swaps)} new pods ({what} each)."
            room.remove(old)
        return None

    def over_quota(self, client: KubeClient) -> str | None:
        at_once = self.owner.spec("strategy", "type") == "Recreate"
        for quota in client.try_list(f"/api/v1/namespaces/{self.owner.namespace}/resourcequotas") or ():
            swaps = [swap for swap in self.swaps if in_scope(quota, swap.new)]
            for key, hard in (dig(quota, "spec", "hard") or {}).items():
                used = parse_quantity(dig(quota, "status", "used", key) or 0)
                used -= sum(_charged(old, key) for old, _ in swaps if at_once)
                for old, new in swaps:
                    asked, freed = _charged(new, key), 0 if at_once else _charged(old, key)
                    if asked and used + asked - (0 if self.surges else freed) > parse_quantity(hard):
                        name = quota["metadata"]["name"]
                        return f"ResourceQuota {name} has no room for its new pods ({key}: {hard})."
                    used += asked - freed
        return None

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


def _count(amount: object, replicas: int) -> float:
    text = str(amount or 0)
    return float(text[:-1]) * replicas / 100 if text.endswith("%") else float(text)


def _charged(pod: Json, key: str) -> Decimal:
    if key in ("pods", "count/pods"):
        return Decimal(1)
    if key.startswith("limits."):
        return demand(pod, "limits")[key.removeprefix("limits.")]
    return demand(pod)[key.removeprefix("requests.")]


def _profile(room: Room, old: Json, new: Json) -> str | None:
    """What `nvidia.com/gpu` has to mean for the new pod."""
    before, after = (dig(pod, "spec", "nodeSelector") or {} for pod in (old, new))
    if any(before.get(key) != after.get(key) for key in (PRODUCT_LABEL, GKE_PARTITION_LABEL)):
        return Node(name="", labels=after).single_profile
    return room.profile_held(old) if WHOLE_GPU in gpus_of(old) else None


def refuse_without_room(
    session: Session, cluster: Cluster, change: Change, pods: Sequence[Json]
) -> list[str]:
    """Notes on what could not be checked."""
    rollout = Rollout.of(session, change.owner, change.edits, pods)
    new_gpus = list(_new_gpus(change))
    for gpu, pod in new_gpus:
        admitted = (node for node in cluster.nodes or () if node.admits(placement_of(pod)))
        if cluster.nodes is not None and not any(_offers(node, gpu) for node in admitted):
            raise not_offered(gpu)
    shortage = rollout.shortage(session, cluster)  # first, since it waits for pods that still hold quota
    rollout.refuse_over_quota(session.client)
    if shortage:
        way = "Let it stop a pod first (maxUnavailable: 1), or make room." if rollout.surges else "Make room."
        session.refuse_unless("no-room", shortage, way)
    reported = (why for wish in change.wishes for why in wish.obstacles)
    if blocked := dict.fromkeys(why for why in reported if not any(kind in why for kind in RULE_KINDS)):
        cause = f"The report found that it could not run: {'; '.join(blocked)}."
        session.refuse_unless("no-room", cause, "Make room.")
    if not (new_gpus or rollout.grows or any(gpus_of(new) for _, new in rollout.swaps)):
        return []
    if cluster.sketch() is not None or not (rollout.swaps or cluster.nodes is None):
        return []
    # Unchecked, a change is still safe if the old pods keep running and a failure is rolled back.
    if (new_gpus or rollout.grows) and not (
        rollout.swaps and rollout.surges and (session.wait or not new_gpus)
    ):
        cause = f"{_UNREAD}, so its new pods might have nowhere to run, with no old ones to fall back on."
        session.refuse_unless("unchecked", cause, "Ask an admin, or for the permission to list both.")
    return [f"{_UNREAD}, so room for its new pods was not checked."]


def _new_gpus(change: Change) -> Iterator[tuple[Gpu, Json]]:
    """Each GPU that a container newly asks for, with its pod template after the change."""
    owner, after = change.owner, copy.deepcopy(change.owner.document)
    make(owner.kind, after, change.edits)
    edited = {edit.group for edit in change.edits}
    for wish in change.wishes:
        gpu, slot = wish.wanted.gpu, find_container(owner.kind, after, wish.role, wish.container)
        if gpu and slot and is_gpu_resource(gpu.resource) and (wish.role, wish.container, "gpu") in edited:
            yield gpu, slot.pod


def _offers(node: Node, gpu: Gpu) -> bool:
    means_it = gpu.resource != WHOLE_GPU or node.single_profile == gpu.profile
    return means_it and node.gpus.get(gpu.resource, 0) >= gpu.count
