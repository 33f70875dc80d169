"""A report in, a plan out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from models.errors import UsageError
from models.findings import Finding
from models.gpus import Catalog
from models.plan import Card, NodePlan, Plan
from models.planning import remarks
from models.planning.census import take_census
from models.planning.constraints import Admission, label_keys
from models.planning.demand import Demand
from models.planning.examples import with_example_nodes
from models.planning.hosts import CONFIG_LABEL, Host, Strategy, read_host
from models.planning.kueue import kueue_objects
from models.planning.layouts import WHOLE, WHOLE_CARD, Layout
from models.planning.mig_parted import config_file, describe_cards
from models.planning.moves import list_moves
from models.planning.packing import pack
from models.planning.problem import Arrangement, Problem
from models.planning.seating import seat_all
from models.planning.seats import SPARE, Seat
from models.planning.steps import list_steps
from models.report import Report
from models.sizes import ModelName
from models.workloads import Placement

# Holding one workload back can push out another. After this many tries, all that share its cards go too.
_PATIENT_ROUNDS = 4

_NO_NODES = Finding(
    code="no-nodes",
    message="The report has no nodes, so these are example nodes that hold only its workloads, and the "
    "plan cannot be applied. For one that can, make the report with an account that can list nodes.",
)


@dataclass(frozen=True)
class Spare:
    """Slices to keep empty, or whole cards for the profile `whole`; on one model of card, or on any."""

    profile: str
    count: int
    gpu_model: str | None = None


def make_plan(
    report: Report,
    model: ModelName,
    catalog: Catalog,
    *,
    spares: Sequence[Spare] = (),
    leave: Sequence[str] = (),
    strategy: Strategy | None = None,
) -> Plan:
    """`leave` holds names or patterns of nodes to keep as they are. `strategy` is for nodes that state none."""
    real = bool(report.nodes)
    hosts = _hosts(
        report if real else (report := with_example_nodes(report, model, catalog)), catalog, leave, strategy
    )
    demand = Demand(take_census(report, hosts), model, catalog, constrained=real)
    hosts = list(demand.census.hosts)
    present = demand.seats(range(len(demand.present)))
    if real:
        before = seat_all(Problem(dict(enumerate(hosts)), present), frozen=True)
    else:
        before = pack(hosts, present)
    seats, after, held_back = _fit(demand, _spare_seats(demand, spares, catalog))
    seated = list(zip(seats, after.where, strict=True))
    nodes = [_node_plan(host, number, before, after) for number, host in enumerate(hosts)]
    moves = list_moves(demand, held_back, seated, nodes)
    cards_before = sum(card.in_use for node in nodes for card in node.gpus_before)
    cards_after = sum(card.in_use for node in nodes for card in node.gpus)
    moved = {owner for owner in range(len(demand.present)) if demand.moves(owner)} - held_back.keys()
    findings = [
        *remarks.on_fit(demand, held_back, (seat for seat, host in seated if host is None)),
        *remarks.on_single(demand, moved, after),
        *(remarks.on_nodes(hosts, after) if real else ()),
        *remarks.on_limits(demand, cards_before, cards_after, after),
    ]
    order = sorted(after.recut, key=lambda number: (hosts[number].disturbance, number))
    changed = [nodes[number] for number in order]
    plan = Plan(
        generated_at=report.generated_at,
        source=report.source,
        cluster=report.cluster,
        policy=report.policy,
        model=model,
        gpus_before=cards_before,
        gpus_after=cards_after,
        nodes=tuple(nodes),
        mig_parted_config=config_file(
            describe_cards(node.gpus, node.strategy == "single") for node in changed
        ),
        moves=tuple(moves),
        order=tuple(node.name for node in changed),
        steps=tuple(
            list_steps(hosts, changed, moves, _displaced(hosts, seated, after), bool(report.kueue_version))
        ),
        kueue=kueue_objects(hosts, nodes, report.kueue_version),
        findings=tuple(findings),
    )
    return plan if real else _as_example(plan)


def _hosts(report: Report, catalog: Catalog, leave: Sequence[str], strategy: Strategy | None) -> list[Host]:
    nodes = sorted({node.name: node for node in report.nodes or ()}.values(), key=lambda node: node.name)
    for pattern in leave:
        if not any(fnmatchcase(node.name, pattern) for node in nodes):
            known = remarks.some(node.name for node in nodes)
            raise UsageError(f"--leave {pattern} matches no node of the report.", f"It has {known}.")
    assumed = strategy or ("single" if {node.strategy for node in nodes} - {None} == {"single"} else "mixed")
    hosts = [
        read_host(node, catalog, assumed, any(fnmatchcase(node.name, pattern) for pattern in leave))
        for node in nodes
    ]
    for entry in report.recommendations:
        if CONFIG_LABEL in label_keys(entry.placement):
            reason = f"is selected by a workload through its label {CONFIG_LABEL}"
            hosts = [
                replace(host, fixed=reason) if not host.fixed and host.node.admits(entry.placement) else host
                for host in hosts
            ]
    return hosts


def _spare_seats(demand: Demand, spares: Sequence[Spare], catalog: Catalog) -> list[Seat]:
    seats = []
    for spare in spares:
        card = catalog.find(spare.gpu_model)
        if spare.gpu_model and card is None:
            raise UsageError(
                f"--spare names the unknown card {spare.gpu_model}.", "Use an id such as A100-40GB."
            )
        models = [card] if card else catalog.models
        known = dict.fromkeys(profile.name for each in models for profile in each.profiles)
        if spare.profile not in (WHOLE, *known):
            raise UsageError(
                f"--spare names the unknown profile {spare.profile}.", f"Use {remarks.some([WHOLE, *known])}."
            )
        anyone = Placement(tolerations=({"operator": "Exists"},))
        hosts = demand.able(card.id if card else None, [spare.profile])
        hosts &= Admission(demand.census.hosts).admitting(anyone, None, moving=False)
        seats += [Seat(((spare.profile, 1),), hosts, SPARE)] * spare.count
    return seats


def _fit(demand: Demand, spare: list[Seat]) -> tuple[list[Seat], Arrangement, dict[int, Seat]]:
    """Packs the advised sizes. A workload whose new size has no place keeps its old one, and a place for it."""
    resized = {owner for owner, shape in enumerate(demand.advised) if shape != demand.present[owner]}
    wants = ((owner, demand.want(owner, demand.advised[owner])[0]) for owner in sorted(resized))
    held_back = {owner: want.seat for owner, want in wants if want and not want.seat.hosts}
    rounds = 0
    while True:
        seats = demand.seats(held_back) + spare
        after = pack(demand.census.hosts, seats)
        left = [seat for seat, host in zip(seats, after.where, strict=True) if host is None]
        # A seat that pods take turns in is missed by all of them, so its owner may be at its old size already.
        keys = {seat.turn_key for seat in left if seat.owner not in resized or seat.owner in held_back}
        keys -= {seat.turn_key for seat in left if seat.owner in resized and seat.owner not in held_back}
        failed = {seat.owner: seat for seat in left if seat.owner is not None}
        rounds += 1
        reach = frozenset[int]().union(*{seat.hosts for seat in left if seat.rank != SPARE})
        for seat in seats:
            if seat.owner is not None and (
                seat.turn_key in keys or (rounds > _PATIENT_ROUNDS and not reach.isdisjoint(seat.hosts))
            ):
                failed.setdefault(seat.owner, seat)
        failed = {
            owner: seat for owner, seat in failed.items() if owner in resized and owner not in held_back
        }
        if not failed:
            return seats, after, held_back
        held_back |= failed


def _node_plan(host: Host, number: int, before: Arrangement, after: Arrangement) -> NodePlan:
    cards = _cards(host, after.used.get(number, []), after.recut.get(number))
    changed = number in after.recut
    return NodePlan(
        name=host.node.name,
        gpu_model=host.model_name,
        strategy=host.strategy if changed else host.node.strategy,
        gpus=cards,
        gpus_before=_cards(host, before.used.get(number, []), before.recut.get(number)),
        changed=changed,
        labels={CONFIG_LABEL: describe_cards(cards, host.strategy == "single")[0]} if changed else {},
    )


def _cards(host: Host, used: list[Layout], idle: Layout | None) -> tuple[Card, ...]:
    """`idle` is the layout of the unused cards of a node that changes."""
    layouts = list(host.cards)
    if idle is not None:
        layouts = sorted(
            used + [idle] * (len(host.cards) - len(used)), key=lambda each: (each == WHOLE_CARD, each)
        )
    left = Counter(host.cards[: host.shared_cards] or used)
    cards = []
    for index, layout in enumerate(layouts):
        profiles = {} if layout == WHOLE_CARD else dict(layout)
        cards.append(Card(index=index, profiles=profiles, in_use=left[layout] > 0))
        left[layout] -= 1
    return tuple(cards)


def _displaced(
    hosts: Sequence[Host], seated: Sequence[tuple[Seat, int | None]], after: Arrangement
) -> Counter[str]:
    """By unchanged node, the pods on slices that have a place elsewhere and none of their sort there."""
    balance: Counter[tuple[int, Layout]] = Counter()
    for seat, host in seated:
        if host is not None and seat.needs[0][0] != WHOLE:
            balance[host, seat.needs] -= 1
            if seat.home is not None and seat.home not in after.recut:
                balance[seat.home, seat.needs] += 1
    displaced: Counter[str] = Counter()
    for (host, _), count in sorted((+balance).items()):
        displaced[hosts[host].node.name] += count
    return displaced


def _as_example(plan: Plan) -> Plan:
    """Only the example nodes that hold something, and nothing that could be taken for an instruction."""
    nodes = tuple(node for node in plan.nodes if any(card.in_use for card in (*node.gpus, *node.gpus_before)))
    moves = tuple(move.model_copy(update={"nodes": (), "node_selector": {}}) for move in plan.moves)
    findings = (_NO_NODES, *plan.findings)
    return plan.model_copy(
        update={"nodes": nodes, "moves": moves, "order": (), "steps": (), "kueue": (), "findings": findings}
    )
