"""The schedulers that hand out fractions of a card: how each shows itself, and how it is told to pack."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import orjson

from models.devices.nvidia import COUNT_LABEL, HAMI_MEMORY, WHOLE_GPU
from models.quantities import parse_bytes
from models.sizes import Scheduler
from models.values import Json, Value, dig

TITLES: dict[Scheduler, str] = {"hami": "HAMi", "kai": "KAI", "runai": "Run:ai"}
SCHEDULER_NAMES: dict[str, Scheduler] = {f"{name}-scheduler": name for name in TITLES}

HAMI_PACKING = {"hami.io/gpu-scheduler-policy": "binpack", "hami.io/node-scheduler-policy": "binpack"}
"""The annotations with which a pod gets the fullest card of the fullest node. HAMi's default is to spread."""

HAMI_OFF_SWITCH = "CUDA_DISABLE_CONTROL"
KAI_GROUP = "kai.scheduler"
KAI_ISOLATOR_PREFIX = "kai-resource-isolator-libsync-"
RESERVATION_NAMESPACES = ("kai-resource-reservation", "runai-reservation")
"""A pod in one of these holds a card on behalf of the fractions on it, and is no workload."""

HOW_TO_PACK: dict[Scheduler, str] = {
    "hami": f"Each pod gets the annotations {' and '.join(HAMI_PACKING)}, set to binpack.",
    "kai": "Its SchedulingShards must have spec.placementStrategy.gpu: binpack, which is the default.",
    "runai": "The GPU placement strategy of its node pools must be bin-pack, which is not checked.",
}

_HAMI_CARDS, _HAMI_GIVEN = "hami.io/node-nvidia-register", "hami.io/vgpu-devices-allocated"
_KAI_GIVEN = "runai-gpu-group"


class CardSharing(Value):
    """A scheduler that hands out fractions of a card, and how it is set."""

    by: Scheduler
    enforces_memory: bool = True
    """False also where that could not be seen."""
    obstacle: Literal["turned-off", "spreads"] | None = None
    cards: int | None = None
    """Of a node under HAMi, which offers each card as `nvidia.com/gpu` once for every pod that it takes."""
    memory_mib: int | None = None
    """What HAMi hands out of each card."""


def hami_on(node: Json) -> CardSharing | None:
    """Tells whether HAMi shares the node's cards, by its list of them or by how often each is offered."""
    if (listed := dig(node, "metadata", "annotations", _HAMI_CARDS)) is not None:
        cards = _hami_cards(listed)
        if cards and all(mode == "hami-core" for _, mode in cards):  # in its other modes it cuts MIG slices
            return CardSharing(by="hami", cards=len(cards), memory_mib=min(cards)[0] or None)
        if cards:
            return None
    labels, offered = node["metadata"].get("labels") or {}, dig(node, "status", "allocatable") or {}
    count = int(text) if (text := labels.get(COUNT_LABEL, "")).isdecimal() and len(text) < 5 else 0
    is_marked = listed is not None or labels.get("gpu") == "on" or HAMI_MEMORY in offered
    is_multiplied = 0 < 2 * count <= parse_bytes(offered.get(WHOLE_GPU, 0))
    return CardSharing(by="hami", cards=count) if is_marked and is_multiplied else None


def _hami_cards(listed: str) -> list[tuple[int, str]]:
    """Reads each card's memory and mode, from JSON or from the older `UUID,pods,MiB,cores,...:` form."""
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        if listed.startswith("["):
            return [(int(card["devmem"]), card.get("mode") or "hami-core") for card in orjson.loads(listed)]
        cards = (card.split(",") for card in listed.split(":") if card)
        return [(int(card[2]), card[8] if len(card) > 8 else "hami-core") for card in cards]
    return []


def kai_as_set(config: Json, shards: Sequence[Json], is_isolated: bool) -> CardSharing:
    """Reads KAI's Config. Its hamicore plugin only states a limit, which the isolator must enforce."""
    shares = dig(config, "spec", "admission", "gpuSharing")
    spreads = any(dig(shard, "spec", "placementStrategy", "gpu") == "spread" for shard in shards)
    return CardSharing(
        by="kai",
        enforces_memory=is_isolated
        and dig(config, "spec", "binder", "plugins", "hamicore", "enabled") is True,
        obstacle="turned-off" if not shares else "spreads" if spreads else None,
    )


def cards_given(pod: Json) -> tuple[str, ...]:
    """Names the cards on which the scheduler has put a pod. KAI's names are its own, and not UUIDs."""
    if group := dig(pod, "metadata", "labels", _KAI_GIVEN):
        return (group,)
    given = str(dig(pod, "metadata", "annotations", _HAMI_GIVEN) or "").replace(";", ":")
    return tuple(card.partition(",")[0] for card in given.split(":") if card)
