"""A report in, a plan out: list which pods run when, pack them onto cards, and describe the result."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

from models.devices.catalog import Catalog
from models.devices.nvidia import CONFIG_LABEL
from models.findings import Finding
from models.plan import WHOLE, Card, NodePlan, Plan
from models.planning import findings
from models.planning.assignment import assign_pods
from models.planning.demand import ClusterDemand
from models.planning.example_nodes import as_example, with_example_nodes
from models.planning.fitting import FittedPlan, Spare, fit
from models.planning.hosts import GpuNode, Strategy, read_gpu_nodes
from models.planning.inventory import take_inventory
from models.planning.kueue import kueue_objects
from models.planning.layouts import WHOLE_CARD, Layout
from models.planning.mig_parted import config_file, describe_cards
from models.planning.moves import list_moves
from models.planning.packing import pack
from models.planning.pod_demands import SPARE
from models.planning.problem import Packing, PackingProblem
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
    inventory = take_inventory(report, read_gpu_nodes(report, catalog, leave, strategy))
    demand, hosts = ClusterDemand(inventory, model, catalog, constrained=real), inventory.hosts
    present = demand.pods(held_back=range(len(inventory.pod_sets)))
    before = (
        assign_pods(PackingProblem(dict(enumerate(hosts)), present), frozen=True)
        if real
        else pack(hosts, present)
    )
    after = fit(demand, spares, catalog)
    needed = _slices_needed(after)
    nodes = [
        _node_plan(host, number, before, after.packing, needed[number]) for number, host in enumerate(hosts)
    ]
    moves = list_moves(demand, after, nodes)
    order = sorted(after.packing.repartitioned, key=lambda number: (hosts[number].drain_cost, number))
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


def _findings(plan: Plan, demand: ClusterDemand, after: FittedPlan, real: bool) -> tuple[Finding, ...]:
    hosts = demand.inventory.hosts
    return (
        *findings.on_fit(demand, after),
        *findings.on_single(demand, after),
        *(findings.on_draining(hosts, plan) if real else ()),
        *(findings.on_nodes(hosts, plan) if real else ()),
        *findings.on_limits(demand, after, plan),
    )


def _slices_needed(after: FittedPlan) -> defaultdict[int | None, Counter[str]]:
    needed: defaultdict[int | None, Counter[str]] = defaultdict(Counter)
    for pod, host in after.assigned:
        if pod.priority != SPARE:
            needed[host].update({profile: count for profile, count in pod.needs if profile != WHOLE})
    return needed


def _node_plan(host: GpuNode, number: int, before: Packing, after: Packing, needed: Counter[str]) -> NodePlan:
    cards, changed = _cards_of(host, number, after), number in after.repartitioned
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


def _cards_of(host: GpuNode, number: int, packing: Packing) -> tuple[Card, ...]:
    used, layouts = list(host.cards[: host.shared_cards]) or packing.used.get(number, []), host.cards
    if number in packing.repartitioned:
        planned = used + [packing.repartitioned[number]] * (len(layouts) - len(used))
        layouts = tuple(sorted(planned, key=lambda layout: (layout == WHOLE_CARD, layout)))
    return _cards(layouts, tuple(used))


@lru_cache(maxsize=256)
def _cards(layouts: tuple[Layout, ...], used: tuple[Layout, ...]) -> tuple[Card, ...]:
    left, cards = Counter(used), []
    for index, layout in enumerate(layouts):
        profiles = {} if layout == WHOLE_CARD else dict(layout)
        cards.append(Card(index=index, profiles=profiles, in_use=left[layout] > 0))
        left[layout] -= 1
    return tuple(cards)
