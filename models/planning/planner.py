"""A report in, a plan out: count who runs when, pack them onto cards, and describe the result."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

from models.devices.catalog import Catalog
from models.devices.nvidia import CONFIG_LABEL
from models.findings import Finding
from models.plan import Card, NodePlan, Plan
from models.planning import remarks
from models.planning.census import take_census
from models.planning.demand import Demand
from models.planning.examples import as_example, with_example_nodes
from models.planning.fitting import Fit, Spare, fit
from models.planning.hosts import Host, Strategy, read_hosts
from models.planning.kueue import kueue_objects
from models.planning.layouts import WHOLE, WHOLE_CARD, Layout
from models.planning.mig_parted import config_file, describe_cards
from models.planning.moves import list_moves
from models.planning.packing import pack
from models.planning.problem import Arrangement, Problem
from models.planning.seating import seat_all
from models.planning.seats import SPARE
from models.planning.steps import list_steps
from models.report import Report
from models.sizes import ModelName


def make_plan(
    report: Report,
    model: ModelName,
    catalog: Catalog,
    *,
    spares: Sequence[Spare] = (),
    leave: Sequence[str] = (),
    strategy: Strategy | None = None,
) -> Plan:
    """`leave` has names or patterns of nodes to keep as they are; `strategy` is for nodes that state none."""
    real = bool(report.nodes)
    if not real:
        report = with_example_nodes(report, model, catalog, sum(spare.count for spare in spares))
    census = take_census(report, read_hosts(report, catalog, leave, strategy))
    demand, hosts = Demand(census, model, catalog, constrained=real), census.hosts
    present = demand.seats(held_back=range(len(census.pod_sets)))
    before = seat_all(Problem(dict(enumerate(hosts)), present), frozen=True) if real else pack(hosts, present)
    after = fit(demand, spares, catalog)
    needed = _slices_needed(after)
    nodes = [
        _node_plan(host, number, before, after.arrangement, needed[number])
        for number, host in enumerate(hosts)
    ]
    moves = list_moves(demand, after, nodes)
    order = sorted(after.arrangement.recut, key=lambda number: (hosts[number].disturbance, number))
    changed = [nodes[number] for number in order]
    plan = Plan(
        generated_at=report.generated_at,
        source=report.source,
        cluster=report.cluster,
        window=report.window,
        policy=report.policy,
        model=model,
        gpus_before=sum(card.in_use for node in nodes for card in node.gpus_before),
        gpus_after=sum(card.in_use for node in nodes for card in node.gpus),
        nodes=tuple(nodes),
        mig_parted_config=config_file(describe_cards(node.gpus, node.strategy) for node in changed),
        moves=tuple(moves),
        order=tuple(node.name for node in changed),
        steps=tuple(list_steps(hosts, changed, moves, after, kueue=report.kueue_version is not None)),
        kueue=kueue_objects(hosts, nodes, report.kueue_version),
    )
    plan = plan.model_copy(update={"findings": _findings(plan, demand, after, real)})
    return plan if real else as_example(plan)


def _findings(plan: Plan, demand: Demand, after: Fit, real: bool) -> tuple[Finding, ...]:
    hosts = demand.census.hosts
    return (
        *remarks.on_fit(demand, after),
        *remarks.on_single(demand, after),
        *(remarks.on_draining(hosts, plan) if real else ()),
        *(remarks.on_nodes(hosts, plan) if real else ()),
        *remarks.on_limits(demand, after, plan),
    )


def _slices_needed(after: Fit) -> defaultdict[int | None, Counter[str]]:
    needed: defaultdict[int | None, Counter[str]] = defaultdict(Counter)
    for seat, host in after.seated:
        if seat.rank != SPARE:
            needed[host].update({profile: count for profile, count in seat.needs if profile != WHOLE})
    return needed


def _node_plan(
    host: Host, number: int, before: Arrangement, after: Arrangement, needed: Counter[str]
) -> NodePlan:
    cards, changed = _cards_of(host, number, after), number in after.recut
    return NodePlan(
        name=host.node.name,
        gpu_model=host.model_name,
        strategy=host.strategy if changed else host.node.strategy,
        gpus=cards,
        gpus_before=_cards_of(host, number, before),
        slices_needed=dict(sorted(needed.items())),
        changed=changed,
        labels={CONFIG_LABEL: describe_cards(cards, host.strategy)[0]} if changed else {},
    )


def _cards_of(host: Host, number: int, arrangement: Arrangement) -> tuple[Card, ...]:
    used, layouts = list(host.cards[: host.shared_cards]) or arrangement.used.get(number, []), host.cards
    if number in arrangement.recut:
        cut = used + [arrangement.recut[number]] * (len(layouts) - len(used))
        layouts = tuple(sorted(cut, key=lambda layout: (layout == WHOLE_CARD, layout)))
    return _cards(layouts, tuple(used))


@lru_cache(maxsize=256)
def _cards(layouts: tuple[Layout, ...], used: tuple[Layout, ...]) -> tuple[Card, ...]:
    left, cards = Counter(used), []
    for index, layout in enumerate(layouts):
        profiles = {} if layout == WHOLE_CARD else dict(layout)
        cards.append(Card(index=index, profiles=profiles, in_use=left[layout] > 0))
        left[layout] -= 1
    return tuple(cards)
