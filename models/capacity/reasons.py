"""Why a workload waits for a GPU, and what would let it run.

The reason is worked out from the nodes and their pods. The scheduler's own message is only ever quoted.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from models.capacity.cards import NodeCards, cards_of
from models.devices.catalog import Catalog, slice_share
from models.devices.nvidia import WHOLE_GPU, is_gpu_resource, profile_of
from models.kube.nodes import BoundPod, Node
from models.kube.shared_cards import SharedCards
from models.kube.waits import PodInTheWay, Waiting, WaitReason
from models.quantities import describe_bytes

_PLAN = "`recommend plan --accept stop-idle`"
_PACK = (
    "To keep free cards together, have kube-scheduler pack: give NodeResourcesFit the scoringStrategy "
    f"MostAllocated, with {WHOLE_GPU} among its resources. For slices and shares, also set the device "
    "plugin's sharedDevicesAllocationPolicy to packed."
)
# By what holds it, and whether it is beyond that quota altogether.
_OF_QUOTA = {
    ("Kueue", False): (
        "Free cards that its ClusterQueue holds, or raise that quota; a card freed elsewhere admits nobody."
    ),
    ("Kueue", True): "Its queue or its request must change; freeing cards will not help.",
    ("ResourceQuota", False): "Release some in its namespace, or raise that quota.",
    ("ResourceQuota", True): "Raise that quota; releasing others will not help.",
}
_DESCRIBE = "`kubectl describe` on its pod has the scheduler's events."


class _Cause(NamedTuple):
    reason: WaitReason
    message: str
    remedy: str
    in_the_way: tuple[PodInTheWay, ...] = ()


class _Room(NamedTuple):
    """What one node has left for a pod."""

    node: Node
    free: int
    lacks_cores: float
    lacks_bytes: float


class WaitExplainer:
    """Explains the waits of one report. `nodes` is None where they cannot be read."""

    def __init__(self, nodes: Sequence[Node] | None, catalog: Catalog) -> None:
        self._nodes, self._catalog = nodes, catalog
        self._known: dict[str, dict[str, object]] = {}  # a queue holds many jobs of one shape

    @cached_property
    def _cards(self) -> list[NodeCards]:
        return [cards_of(node, self._catalog) for node in self._nodes or () if node.gpus]

    def explained(self, wait: Waiting) -> Waiting:
        """Adds the reason, its remedy, and the cards that could serve it."""
        asks = wait.resource, wait.count, wait.devices_per_pod, wait.cpu_cores, wait.memory_bytes
        shape = repr((asks, [each.model_copy(update={"labels": {}}) for each in wait.placements]))
        if shape not in self._known:
            self._known[shape] = self._cause(wait)._asdict() | self._demand(wait)
        found = self._known[shape]
        if wait.held_by != "scheduler":  # the quota comes first, and the nodes say whether more would help
            queue = (
                f"Kueue has not admitted it from {wait.placement.queue}." if wait.held_by == "Kueue" else ""
            )
            then, remedy = "", _OF_QUOTA[wait.held_by, wait.beyond_quota]
            if found["reason"] != "other":
                then = f"The nodes have no room for it either. {found['message']}"
                remedy = f"{remedy} For the nodes: {found['remedy']}"
            message = " ".join(filter(None, (queue, wait.message, then)))
            found = found | _Cause("quota", message, remedy)._asdict()
        elif found["reason"] == "other":
            found = found | {"message": f"{found['message']} {wait.message}".strip()}
        return wait.model_copy(update=found)

    def _demand(self, wait: Waiting) -> dict[str, object]:
        able = [cards for cards in self._cards if _could_serve(cards, wait)]
        profiles = {cards.node.profile_given(wait.resource) for cards in able} or {profile_of(wait.resource)}
        profile = profiles.pop() if len(profiles) == 1 else None
        share = cards_for_device(wait.resource, self._catalog, profile)
        replicas = min((cards.replicas for cards in able), default=1)
        return {
            "profile": profile,
            "cards": share and round(share * wait.count / replicas, 4),
            "gpu_models": tuple(sorted({cards.model_name for cards in able})),
        }

    def _cause(self, wait: Waiting) -> _Cause:
        if self._nodes is None or any(node.occupants is None for node in self._nodes):
            return _Cause(
                "other",
                "This account cannot see the nodes and all their pods.",
                "An admin's report says why it waits.",
            )
        if not is_gpu_resource(wait.resource):
            return _Cause("other", "Room for a fraction or a claim is not worked out here.", _DESCRIBE)
        size, what = wait.devices_per_pod, f"{wait.devices_per_pod} x {wait.resource}"
        tolerant = [
            each.model_copy(update={"tolerations": ({"operator": "Exists"},)}) for each in wait.placements
        ]
        selected = [
            node for node in self._nodes if node.gpus.get(wait.resource) and any(map(node.admits, tolerant))
        ]
        if not any(node.gpus[wait.resource] >= size for node in selected):
            remedy = "Correct its request or its node selector, or add such a node."
            if any(_could_serve(cards, wait) for cards in self._cards):
                remedy = f"Another MIG layout could offer that: see {_PLAN}."
            return _Cause("no-such-device", f"No node that it selects offers {what}.", remedy)
        rooms = [
            _room(node, wait)
            for node in selected
            if not node.unschedulable and any(map(node.admits, wait.placements))
        ]
        large = [room for room in rooms if room.node.gpus[wait.resource] >= size]
        if not large:
            message = f"Every node that offers {what} is cordoned, or has a taint that it does not tolerate."
            return _Cause("other", message, "Bring such a node back, or add the toleration.")
        if fitting := [room for room in large if room.free >= size]:
            return _beside_free_devices(wait, fitting)
        if (free := sum(room.free for room in rooms)) >= size:
            held = (
                _fewest(room.node, size - room.free, lambda pod: pod.gpus.get(wait.resource, 0))
                for room in large
            )
            return _Cause(
                "fragmented",
                f"{free} x {wait.resource} are free, but no node has the {size} that one pod needs.",
                f"Move the pods in the way, or let them end. {_PACK}",
                min(held, key=len),
            )
        return _Cause(
            "no-free-device",
            f"One pod needs {what}, and the nodes that it may use have {free or 'none'} free.",
            f"{_PLAN} frees what it can, and makes empty partitioned cards whole. Otherwise add cards.",
        )


def cards_for_device(resource: str, catalog: Catalog, profile: str | None = None) -> float | None:
    """Returns the share of a card that one such device is, by the first model that has its slice."""
    if not is_gpu_resource(resource):
        return None
    profile = profile or profile_of(resource)
    return slice_share(profile, next((model for model in catalog.models if model.profile(profile)), None))


def _could_serve(cards: NodeCards, wait: Waiting) -> bool:
    """Tells whether the node, were it empty, would take one of the pods, now or with another layout."""
    node, model, profile = cards.node, cards.model, profile_of(wait.resource)
    if not any(map(node.admits, wait.placements)) or _outgrows(wait, node):
        return False
    most = node.gpus.get(wait.resource, 0)
    if wait.resource == WHOLE_GPU:
        most = max(most, 0 if cards.is_time_shared else len(cards.layouts))
    elif model and node.mig_capable and (known := model.profile(profile)):
        most = max(most, len(cards.layouts) * len(known.starts))
    return most >= wait.devices_per_pod


def _outgrows(wait: Waiting, node: Node) -> bool:
    """Tells whether one pod asks for more CPU or memory than the whole node has."""
    return wait.cpu_cores > (node.cpu_cores or math.inf) or wait.memory_bytes > (
        node.memory_bytes or math.inf
    )


def _room(node: Node, wait: Waiting) -> _Room:
    pods = node.occupants or ()
    cores = sum(pod.cpu_cores for pod in pods) + wait.cpu_cores
    size = sum(pod.memory_bytes for pod in pods) + wait.memory_bytes
    free = node.gpus[wait.resource] - sum(pod.gpus.get(wait.resource, 0) for pod in pods)
    return _Room(
        node,
        SharedCards(node, pods).free if node.runs_hami else max(free, 0),
        max(round(cores - (node.cpu_cores or cores), 3), 0) if wait.cpu_cores else 0,
        max(size - (node.memory_bytes or size), 0) if wait.memory_bytes else 0,
    )


def _beside_free_devices(wait: Waiting, rooms: Sequence[_Room]) -> _Cause:
    """Explains a wait for which some nodes have the devices free."""
    if any(not (room.lacks_cores or room.lacks_bytes) for room in rooms):
        return _Cause("other", "A node has the GPUs, CPU and memory that it needs.", _DESCRIBE)
    room = min(
        rooms,
        key=lambda room: (
            room.lacks_cores / (wait.cpu_cores or 1) + room.lacks_bytes / (wait.memory_bytes or 1)
        ),
    )
    node, amounts = room.node, (room.lacks_cores, room.lacks_bytes)
    spelt = f"{room.lacks_cores:g} cores", f"{describe_bytes(room.lacks_bytes)} of memory"
    lacks = " and ".join(text for text, amount in zip(spelt, amounts, strict=True) if amount)
    message = f"Of the nodes with enough free GPUs, the roomiest lacks {lacks}."
    if _outgrows(wait, node):
        return _Cause(
            "cpu-or-memory", message, "It asks for more than that whole node has. Lower its requests."
        )
    pods = _fewest(node, room.lacks_cores, lambda pod: pod.cpu_cores)
    pods += _fewest(node, room.lacks_bytes, lambda pod: pod.memory_bytes)
    remedy = "Lower its requests, or those of the pods in the way; the report has their advised sizes."
    return _Cause("cpu-or-memory", message, remedy, tuple(dict.fromkeys(pods)))


def _fewest(node: Node, amount: float, holds: Callable[[BoundPod], float]) -> tuple[PodInTheWay, ...]:
    """Finds the fewest of the node's pods that together hold that much."""
    chosen = []
    for pod in sorted(node.occupants or (), key=holds, reverse=True):
        if amount > 0:
            chosen.append(PodInTheWay(node=node.name, namespace=pod.namespace, pod=pod.pod))
            amount -= holds(pod)
    return tuple(chosen)
