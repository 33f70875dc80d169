"""Packs the advised sizes. A workload whose new size has no place keeps its old one, and a place for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from models.devices.catalog import Catalog
from models.errors import UsageError
from models.kube.placement import Placement
from models.planning.constraints import Admission
from models.planning.demand import Demand
from models.planning.layouts import WHOLE
from models.planning.packing import pack
from models.planning.problem import Arrangement
from models.planning.seats import SPARE, Seat

# Holding one workload back can push out another. After this many tries, all that share its nodes go too.
_PATIENT_ROUNDS = 6


@dataclass(frozen=True)
class Spare:
    """Slices to keep empty, or whole cards for the profile `whole`; on one model of card, or on any."""

    profile: str
    count: int
    gpu_model: str | None = None


@dataclass(frozen=True)
class Fit:
    arrangement: Arrangement
    seated: list[tuple[Seat, int | None]]  # each seat with its host
    held_back: dict[int, Seat]  # the pod sets that keep their size, each with a seat that found no place


def fit(demand: Demand, spares: Sequence[Spare], catalog: Catalog) -> Fit:
    spare = [seat for each in spares for seat in _spare_seats(demand, each, catalog)]
    wanted = {
        owner: want.seat
        for owner, shape in enumerate(demand.advised)
        if shape != demand.present[owner] and (want := demand.want(owner, shape)[0])
    }
    held_back = {owner: seat for owner, seat in wanted.items() if not seat.hosts}
    rounds = 0
    while True:
        rounds += 1
        seats = demand.seats(held_back) + spare
        arrangement = pack(demand.census.hosts, seats)
        seated = list(zip(seats, arrangement.where, strict=True))
        left = [seat for seat, host in seated if host is None and seat.rank != SPARE]
        candidates = {owner: seat for owner, seat in wanted.items() if owner not in held_back}
        failed = _to_hold_back(candidates, left, impatient=rounds > _PATIENT_ROUNDS)
        if not failed:
            return Fit(arrangement, seated, held_back)
        held_back |= failed


def _to_hold_back(candidates: dict[int, Seat], left: list[Seat], impatient: bool) -> dict[int, Seat]:
    if impatient:
        reach = frozenset[int]().union(*{seat.hosts for seat in left})
        return {owner: seat for owner, seat in candidates.items() if not reach.isdisjoint(seat.hosts)}
    if owners := [seat.owner for seat in left if seat.owner in candidates]:
        return {owner: candidates[owner] for owner in owners if owner is not None}
    # A seat that pods take turns in can be missed by one that is being resized, and not only by its owner.
    missed = {seat.turn_key for seat in left}
    return {owner: seat for owner, seat in candidates.items() if seat.turn_key in missed}


def _spare_seats(demand: Demand, spare: Spare, catalog: Catalog) -> list[Seat]:
    card = catalog.find(spare.gpu_model)
    if spare.gpu_model and card is None:
        raise UsageError(f"--spare names the unknown card {spare.gpu_model}.", "Use an id such as A100-40GB.")
    models = [card] if card else [host.model for host in demand.census.hosts if host.model]
    known = dict.fromkeys([WHOLE, *(profile.name for each in models for profile in each.profiles)])
    if spare.profile not in known:
        raise UsageError(
            f"--spare names {spare.profile}, which no card here has.", f"Use {', '.join(known)}."
        )
    anyone = Placement(tolerations=({"operator": "Exists"},))
    hosts = demand.able(card.id if card else None, [spare.profile])
    hosts &= Admission(demand.census.hosts).admitting(anyone, None, moving=False)
    return [Seat(((spare.profile, 1),), hosts, SPARE)] * spare.count
