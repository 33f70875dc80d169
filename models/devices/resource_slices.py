"""The cards that NVIDIA's DRA driver publishes in ResourceSlices, and which of their devices are free."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import Field

from models.devices import dra_driver
from models.quantities import MIB, parse_bytes
from models.values import Json, Value, dig

WHOLE_CARD = "whole"

DeviceId = tuple[str, str]
"""A pool's name and a device's."""
_Counters = Counter[tuple[str, str]]


class DraGpu(Value):
    """One card of a node. The counts are by MIG profile, with `whole` for the card itself."""

    product: str = ""
    slices: dict[str, int] = Field(default_factory=dict)
    """How it is partitioned now; empty for a whole card."""
    offers: dict[str, int] = Field(default_factory=dict)
    """How many of each it could hand out. With dynamic MIG these exclude each other."""
    free: dict[str, int] = Field(default_factory=dict)
    in_use: bool | None = None
    """Null where claims could not be listed across the cluster; `free` then repeats `offers`."""
    usable_mib: dict[str, int] = Field(default_factory=dict)


@dataclass(frozen=True)
class PublishedGpus:
    """The GPU devices in the newest generation of each pool."""

    devices: Mapping[DeviceId, Json] = field(default_factory=dict)  # each with its `nodeName`
    counters: Mapping[str, _Counters] = field(default_factory=dict)  # by pool: what its devices draw on


def published_gpus(resource_slices: Iterable[Json]) -> PublishedGpus:
    specs = [item["spec"] for item in resource_slices if item["spec"].get("driver") == dra_driver.DRIVER]
    newest: dict[str, int] = defaultdict(int)
    for pool in (spec["pool"] for spec in specs):
        newest[pool["name"]] = max(newest[pool["name"]], pool.get("generation", 0))
    devices: dict[DeviceId, Json] = {}
    counters: dict[str, _Counters] = defaultdict(Counter)
    for spec in specs:
        pool = spec["pool"]["name"]
        if spec["pool"].get("generation", 0) == newest[pool]:
            counters[pool].update(_counters(spec.get("sharedCounters"), "name"))
            for device in spec.get("devices") or ():
                flat = device | (device.get("basic") or {})  # v1beta1 nests the fields
                devices[pool, device["name"]] = {"nodeName": spec.get("nodeName")} | flat
    return PublishedGpus(devices, counters)


def allocation_results(claim: Json | None) -> list[Json]:
    """Returns the devices that a claim holds. Admin access is left out, as it leaves a device free."""
    results = dig(claim, "status", "allocation", "devices", "results") or ()
    return [result for result in results if not result.get("adminAccess")]


def gpus_by_node(published: PublishedGpus, claims: Iterable[Json] | None) -> dict[str, tuple[DraGpu, ...]]:
    """Lists each node's cards. `claims` are those of every namespace, or None if they are unreadable."""
    results = (result for claim in claims or () for result in allocation_results(claim))
    held = {(result["pool"], result["device"]) for result in results if result["driver"] == dra_driver.DRIVER}
    cards: dict[tuple[str, str, str], list[Json]] = defaultdict(list)
    for (pool, _), device in sorted(published.devices.items()):
        if device["nodeName"]:
            cards[device["nodeName"], pool, dra_driver.card_key(device)].append(device)
    nodes: dict[str, tuple[DraGpu, ...]] = defaultdict(tuple)
    for (node, pool, _), devices in cards.items():
        taken = [device for device in devices if (pool, device["name"]) in held]
        nodes[node] += (_card(devices, None if claims is None else taken, published.counters[pool]),)
    return dict(nodes)


def memory_mib(quantity: object) -> int | None:
    return parse_bytes(quantity) // MIB or None if quantity else None


def _card(devices: Sequence[Json], taken: Sequence[Json] | None, counters: _Counters) -> DraGpu:
    by_profile: dict[str, list[Json]] = defaultdict(list)
    for device in devices:
        by_profile[_profile(device)].append(device)
    left = counters - sum(map(_drawn, taken or ()), _Counters())
    unavailable = [*(taken or ()), *filter(_is_tainted, devices)]
    dynamic = any(map(_drawn, devices))
    layout = Counter(map(_profile, (taken or ()) if dynamic else devices))
    sizes = {
        name: memory_mib(dig(same[0], "capacity", "memory", "value")) for name, same in by_profile.items()
    }
    return DraGpu(
        product=dra_driver.attribute(devices[0], "productName") or "",
        slices={profile: count for profile, count in layout.items() if profile != WHOLE_CARD},
        offers={profile: _fitting(same, counters) for profile, same in by_profile.items()},
        free={
            profile: _fitting([device for device in same if device not in unavailable], left)
            for profile, same in by_profile.items()
        },
        in_use=None if taken is None else bool(taken),
        usable_mib={profile: mib for profile, mib in sizes.items() if mib},
    )


def _profile(device: Json) -> str:
    values = dra_driver.values_of_device(device["name"], device)
    return values.get("profile") or ("unknown" if values.get("type") == "mig" else WHOLE_CARD)


def _is_tainted(device: Json) -> bool:
    return any(taint.get("effect") in ("NoSchedule", "NoExecute") for taint in device.get("taints") or ())


def _fitting(devices: Iterable[Json], counters: _Counters) -> int:
    """Counts how many of the devices can be allocated together."""
    count = 0
    for drawn in map(_drawn, devices):
        if drawn <= counters:
            counters, count = counters - drawn, count + 1
    return count


def _drawn(device: Json) -> _Counters:
    return _counters(device.get("consumesCounters"), "counterSet")


def _counters(sets: Iterable[Json] | None, name_field: str) -> _Counters:
    return Counter(
        {
            (counter_set[name_field], name): parse_bytes(counter["value"])
            for counter_set in sets or ()
            for name, counter in (counter_set.get("counters") or {}).items()
        }
    )
