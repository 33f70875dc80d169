"""Which pods share which of a node's cards, and which card a packing scheduler gives to the next one.

The count of cards, the planner and the engine's check for room all ask here.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from models.devices.catalog import GpuModel
from models.devices.nvidia import WHOLE_GPU
from models.kube.nodes import BoundPod, Node

_PODS_PER_CARD = 10  # HAMi's default, and a cautious count where a scheduler has no limit
_FULL = 1 + 1e-9


class Portion(NamedTuple):
    """What the scheduler sets aside, in shares of one card."""

    memory: float
    compute: float


class SharedCard(NamedTuple):
    pods: tuple[BoundPod, ...] = ()
    taken: Portion = Portion(0, 0)


class SharedCards:
    """The unpartitioned cards of one node. With their `model`, the driver's memory is left free too."""

    def __init__(self, node: Node, pods: Iterable[BoundPod], model: GpuModel | None = None) -> None:
        offered, counted = node.gpus.get(WHOLE_GPU, 0), node.sharing.cards if node.sharing else None
        self._most_pods = max(offered // counted, 1) if counted else _PODS_PER_CARD
        self._installed = min(counted, offered) if counted else 0 if node.single_profile else offered
        self._memory_mib = min(
            filter(None, (node.card_mib, model.shareable_mib if model else None)), default=1
        )
        self._whole = self._reserved = 0
        self.cards: dict[str, SharedCard] = {}
        for pod in sorted(pods, key=lambda pod: not pod.cards):
            self.add(pod)

    def copy(self) -> "SharedCards":
        other = copy.copy(self)
        other.cards = dict(self.cards)
        return other

    @property
    def pods_by_card(self) -> list[int]:
        """Counts the pods on each shared card. One that is reserved for pods unseen counts as having one."""
        return [*(len(card.pods) for card in self.cards.values()), *[1] * (self._reserved - len(self.cards))]

    @property
    def free(self) -> int:
        return max(self._installed - self._whole - max(len(self.cards), self._reserved), 0)

    @property
    def fullness(self) -> float:
        """Scores the node as HAMi does, by the pods, the compute and the memory that it has handed out."""
        used = self._whole * (2 + 1 / self._most_pods) + sum(map(self._fullness, self.cards))
        return used / max(self._installed, 1)

    def portion(self, pod: BoundPod) -> Portion:
        """Returns what a pod takes of a card. An amount of a card of unknown size takes all of it."""
        memory = pod.fraction or pod.gpu_memory_mib / self._memory_mib
        return Portion(min(memory, 1), min(pod.gpu_compute_percent / 100, 1))

    def card_for(self, pod: BoundPod) -> str | None:
        """Names the fullest shared card that has room for the fraction, if any has."""
        memory, compute = self.portion(pod)
        fitting = (
            name
            for name, (pods, taken) in self.cards.items()
            if taken.memory + memory <= _FULL and taken.compute + compute <= _FULL
            if len(pods) < self._most_pods and not any(other is pod for other in pods)
        )
        return max(fitting, key=self._fullness, default=None)

    def has_room_for(self, pod: BoundPod) -> bool:
        lacking = pod.gpus.get(WHOLE_GPU, int(pod.shares_a_card)) - self.free
        return lacking <= 0 or (lacking == 1 and pod.shares_a_card and self.card_for(pod) is not None)

    def strangers(self, namespace: str | None) -> Iterator[BoundPod]:
        """Yields the fractions of other namespaces that leave room for a neighbour."""
        pods = (pod for card in self.cards.values() for pod in card.pods)
        return (pod for pod in pods if pod.namespace != namespace and self.portion(pod).memory < 1)

    def add(self, pod: BoundPod) -> None:
        """Puts a pod on the cards that it was given, or else on those that it would get."""
        if not pod.shares_a_card:
            self._hold(pod, 1)
            return
        for given in dict.fromkeys(pod.cards) or [None] * min(
            pod.gpus.get(WHOLE_GPU, 1), self._installed or 1
        ):
            unused = (name for n in itertools.count() if (name := f"#{n}") not in self.cards)
            name = given or self.card_for(pod) or next(unused)
            self._put(name, (*self.cards.get(name, SharedCard()).pods, pod))

    def remove(self, pod: BoundPod) -> None:
        if not pod.shares_a_card:
            self._hold(pod, -1)
            return
        for name, card in list(self.cards.items()):
            self._put(name, tuple(each for each in card.pods if each is not pod))

    def _put(self, name: str, pods: tuple[BoundPod, ...]) -> None:
        if pods:
            self.cards[name] = SharedCard(
                pods, Portion(*map(sum, zip(*map(self.portion, pods), strict=True)))
            )
        else:  # and its reservation goes with its last pod
            del self.cards[name]
            self._reserved = max(self._reserved - 1, 0)

    def _hold(self, pod: BoundPod, sign: int) -> None:
        if pod.reserves:
            self._reserved += sign * pod.gpus.get(WHOLE_GPU, 0)
        else:
            self._whole += sign * pod.gpus.get(WHOLE_GPU, 0)

    def _fullness(self, name: str) -> float:
        pods, taken = self.cards[name]
        return taken.memory + taken.compute + len(pods) / self._most_pods
