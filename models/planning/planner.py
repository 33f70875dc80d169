"""A report in, a plan out: list which pods run when, pack them onto cards, and describe the result.

A report without nodes is planned on example nodes, so that a tenant or a file still gets a count of cards.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from models.capacity.cards import cards_in_use
from models.capacity.layouts import WHOLE_CARD, Layout, is_shared_out, total
from models.devices.catalog import Catalog
from models.devices.nvidia import CONFIG_LABEL, PRODUCT_LABEL, WHOLE_GPU, profile_of
from models.findings import Finding, FindingCode
from models.kube.gpu_quotas import GpuQuotas
from models.kube.kinds import Kind, load_kinds
from models.kube.nodes import Node
from models.plan import FRACTION, WHOLE, Card, IdleWorkload, KeptWhole, NodePlan, Plan, QuotaChange
from models.planning import findings
from models.planning.accepted import AcceptedChanges
from models.planning.assignment import assign_pods
from models.planning.counting import count_cards
from models.planning.demand import ClusterDemand
from models.planning.draining import undrainable
from models.planning.fitting import FittedPlan, Spare, fit, pack
from models.planning.fractions import share_out
from models.planning.hosts import LONG_BATCH_WORK, GpuNode, Strategy, read_gpu_nodes
from models.planning.inventory import OwnerKey, PodInventory, idle_owners, take_inventory
from models.planning.manifests import (
    config_file,
    describe_cards,
    hardware_profile,
    new_flavors,
    new_slices,
    object_name,
)
from models.planning.moves import list_moves, list_steps
from models.planning.problem import SPARE, Packing, PackingProblem, most_running
from models.planning.queue_flavors import QueueFlavors
from models.planning.queue_needs import queue_needs
from models.planning.quota_changes import changed_manifests, quota_changes
from models.planning.waiting import marked_as_waited_for
from models.report import Recommendation, Report
from models.resize.sharing import ACROSS_NAMESPACES
from models.sizes import ModelName

_EXAMPLE_NODE_CARDS = 8
_UNKNOWN_CARD = "unknown"

_NO_NODES = Finding(
    code=FindingCode.NO_NODES,
    message="The report has no nodes, so these are example nodes that hold only its workloads, and the "
    "plan cannot be applied. For one that can, make the report with an account that can list nodes.",
)


def make_plan(
    report: Report,
    model: ModelName,
    catalog: Catalog,
    *,
    spares: Sequence[Spare] = (),
    leave: Sequence[str] = (),
    strategy: Strategy | None = None,
    accept: Sequence[str] = (),
    kinds: Mapping[str, Kind] | None = None,
) -> Plan:
    """Packs the report's pods at their advised sizes onto the fewest cards.

    `leave` has names or patterns of nodes to keep as they are; `strategy` is for nodes that state none.
    """
    real, kinds = bool(report.nodes), kinds or load_kinds()
    accepted = AcceptedChanges(report, accept)
    report, asleep = accepted.with_sizes(report), accepted.asleep(report)
    if not real:
        report = _with_example_nodes(report, model, catalog, sum(spare.count for spare in spares))
    gpu_nodes = read_gpu_nodes(report, catalog, leave, strategy)
    quotas = report.gpu_quotas or GpuQuotas()
    flavors = QueueFlavors(quotas)
    today = demand = ClusterDemand(take_inventory(report, gpu_nodes, kinds), model, catalog, flavors, real)
    idle = idle_owners(report, kinds) if "stop-idle" in accept else {}
    stopped = frozenset(owner for owner, refusal in idle.items() if refusal is None)
    waits = [wait for wait in report.waiting if real and wait.owner not in stopped]
    if gone := stopped | asleep:
        gpu_nodes = marked_as_waited_for(gpu_nodes, today, stopped, waits)
        demand = ClusterDemand(take_inventory(report, gpu_nodes, kinds, gone), model, catalog, flavors, real)
    after, hosts = (
        fit(demand, waits, spares, catalog, ACROSS_NAMESPACES not in accept),
        demand.inventory.hosts,
    )
    shared = after.shared.layouts["owner"]
    layouts = [shared.get(n) or _layouts(host, n, after.packing) for n, host in enumerate(hosts)]
    declined = {
        demand.inventory.pod_sets[owner].lead.key: why for owner, why in after.shared.declined.items()
    }
    order = [
        hosts[n].node.name
        for n in sorted(after.packing.repartitioned, key=lambda n: (hosts[n].drain_order, n))
    ]
    moves = list_moves(demand, after, layouts)
    stranded_on = undrainable(demand, order, moves, after.waiting) if real else []
    without_room = {host.model_name for host, _ in stranded_on}
    stuck = {
        n
        for n in after.packing.repartitioned
        if hosts[n].wait >= LONG_BATCH_WORK or hosts[n].model_name in without_room
    }
    count = count_cards(today, gone, layouts, moves, after, stuck)
    cards_before = [_cards(host.cards, in_use) for host, in_use in zip(hosts, count.before, strict=True)]
    cards_after, at_peak = (
        list(map(_cards, layouts, count.after)),
        _at_peak(after.shared.hosts, after.packing),
    )
    # Where no pod holds a GPU or waits for one, there is only the window's peak to count.
    is_live = real and (bool(report.waiting) or any(host.held for host in hosts))
    if not is_live:
        peak_before = _present_peak(today, real)
        if not (is_live := real and _in_use(peak_before) == sum(count.before)):
            cards_before, cards_after = peak_before, at_peak
    needed = _slices_needed(after)
    nodes = [
        _node_plan(host, cards_before[n], cards_after[n], n in after.packing.repartitioned, needed[n])
        for n, host in enumerate(hosts)
    ]
    changed = [node for node in nodes if node.changed]
    plan = Plan(
        generated_at=report.generated_at,
        source=report.source,
        cluster=report.cluster,
        window=report.window,
        policy=report.policy,
        model=model,
        namespaces=tuple(summary.namespace for summary in report.namespaces),
        gpus_before=_in_use(cards_before),
        gpus_after=_in_use(cards_after),
        gpus_held=sum(count.before) if real else None,
        gpus_at_peak=max(_in_use(at_peak), _in_use(cards_after)),
        gain=count.gain if is_live else None,
        nodes=tuple(nodes),
        mig_parted_config=config_file(describe_cards(node.gpus, node.strategy) for node in changed),
        moves=tuple(moves),
        not_shared=tuple(
            KeptWhole(**key._asdict(), code=why.code, cause=why.cause, fix=why.fix)
            for key, why in (accepted.not_shared | declined).items()
        ),
        order=tuple(order),
        accepted=tuple(accept),
        slices_today=_slices_today(today),
        idle=_idle_workloads(today.inventory, stopped),
        queue_needs=tuple(queue_needs(demand, after, moves, kinds)),
        queue_namespaces=_queue_namespaces(report, flavors),
    )
    changes, stranded = quota_changes(quotas, plan, [host.node for host in hosts])
    titles = sorted({" ".join(queue) for each in stranded for queue in each.queues})
    plan = _with_manifests(plan, hosts, quotas, changes).model_copy(update={"stranded_queues": tuple(titles)})
    steps = tuple(list_steps(plan, hosts))
    found = (
        *findings.on_stranded(stranded),
        *findings.on_draining(hosts, plan, stranded_on),
        *_findings(plan, report, demand, after, real),
        *findings.on_waiting(count.still_waiting, demand, after, plan),
        *findings.on_idle(idle),
    )
    plan = accepted.added_to(plan.model_copy(update={"steps": steps, "findings": found}), asleep)
    return plan if real else _as_example(plan)


def _present_peak(demand: ClusterDemand, real: bool) -> list[tuple[Card, ...]]:
    """Packs the peak at today's sizes: onto today's layouts, or the best ones for example nodes."""
    hosts, pods = share_out(demand, moving=False, apart=False).hosts, demand.pods(range(len(demand.present)))
    problem = PackingProblem(dict(enumerate(hosts)), pods)
    return _at_peak(hosts, assign_pods(problem, frozen=True) if real else pack(hosts, pods))


def _slices_today(demand: ClusterDemand) -> dict[str, dict[str, int]]:
    """Counts each namespace's slices, with each workload at its own peak, even if it is between runs."""
    slices: dict[str, Counter[str]] = defaultdict(Counter)
    for owner, pod_set in enumerate(demand.inventory.pod_sets):
        gpus = [gpu for entry in pod_set.entries if (gpu := entry.current.gpu) and profile_of(gpu.resource)]
        if gpus and (own := demand.pod_set_demand(owner, demand.present[owner])[0]):
            pods = most_running(own, demand.inventory.now)
            for gpu in gpus:
                slices[pod_set.lead.namespace][gpu.resource] += gpu.count * pods
    return {namespace: dict(counts) for namespace, counts in slices.items()}


def _idle_workloads(inventory: PodInventory, stopped: Iterable[OwnerKey]) -> tuple[IdleWorkload, ...]:
    nodes: dict[OwnerKey, set[str]] = {owner: set() for owner in sorted(stopped)}
    for pod_set in inventory.pod_sets:
        if (owner := pod_set.lead.key[:3]) in nodes:
            nodes[owner].update(inventory.hosts[n].node.name for n in pod_set.hosts_now)
    return tuple(
        IdleWorkload(namespace=namespace, kind=kind, name=name, nodes=tuple(sorted(names)))
        for (namespace, kind, name), names in nodes.items()
    )


def _queue_namespaces(report: Report, flavors: QueueFlavors) -> tuple[str, ...]:
    """Lists the namespaces with a queue for GPUs whose workloads the report has."""
    failed = {
        finding.namespace for finding in report.findings if finding.code == FindingCode.NAMESPACE_FAILED
    }
    return tuple(sorted({namespace for namespace, _ in flavors.queues if namespace not in failed}))


def outlook(report: Report, model: ModelName, catalog: Catalog) -> Plan | None:
    """Makes the plan whose count opens a report: that of `plan --accept stop-idle`. None without any GPU."""
    has_gpus = report.nodes or any(entry.current.gpu for entry in report.recommendations)
    return make_plan(report, model, catalog, accept=["stop-idle"]) if has_gpus else None


def _with_manifests(
    plan: Plan, hosts: Sequence[GpuNode], quotas: GpuQuotas, changes: Sequence[QuotaChange]
) -> Plan:
    """Returns the plan with what its new slices need in quotas, queues and Open Data Hub."""
    slices, queues = new_slices(hosts, plan.nodes), (*(quotas.cluster_queues or ()), *(quotas.cohorts or ()))
    manifests = {
        "quota_changes": tuple(changes),
        "resource_quotas": changed_manifests(quotas.resource_quotas, changes),
        "kueue": (*new_flavors(quotas, slices), *changed_manifests(queues, changes)),
        "hardware_profiles": tuple(hardware_profile(host, profile) for host, profile in slices),
    }
    return plan.model_copy(update=manifests)


def _findings(
    plan: Plan, report: Report, demand: ClusterDemand, after: FittedPlan, real: bool
) -> Iterator[Finding]:
    yield from findings.on_fit(demand, after)
    yield from findings.on_single(demand, after)
    yield from findings.on_fractions(demand, after, plan, report)
    if real:
        yield from findings.on_restarts(demand, after)
        yield from findings.on_quotas(plan, report)
        yield from findings.on_nodes(demand.inventory.hosts, plan)
    yield from findings.on_limits(demand, after, plan)


def _slices_needed(after: FittedPlan) -> defaultdict[int | None, Counter[str]]:
    needed: defaultdict[int | None, Counter[str]] = defaultdict(Counter)
    for pod, host in after.assigned:
        if pod.priority != SPARE:
            needed[host].update({profile: count for profile, count in pod.needs if profile != WHOLE})
    return needed


def _node_plan(
    host: GpuNode, before: tuple[Card, ...], after: tuple[Card, ...], changed: bool, needed: Counter[str]
) -> NodePlan:
    return NodePlan(
        name=host.node.name,
        gpu_model=host.model_name,
        strategy=host.strategy if changed else host.node.strategy,
        gpus=after,
        gpus_before=before,
        slices_needed=dict(sorted(needed.items())),
        changed=changed,
        waits_for=(*host.lasting_work, *host.batch_work) if changed else (),
        wait_hours=math.ceil(host.batch_hours) if changed else 0,
        labels={CONFIG_LABEL: describe_cards(after, host.strategy)[0]} if changed else {},
    )


def _layouts(host: GpuNode, number: int, packing: Packing) -> tuple[Layout, ...]:
    if number not in packing.repartitioned:
        return host.cards
    used = packing.used.get(number, [])
    planned = used + [packing.repartitioned[number]] * (len(host.cards) - len(used))
    return tuple(sorted(planned, key=lambda layout: (layout == WHOLE_CARD, layout)))


def _at_peak(hosts: Sequence[GpuNode], packing: Packing) -> list[tuple[Card, ...]]:
    """Gives each node's cards while all the pods of a packing run."""
    found = []
    for n, host in enumerate(hosts):
        cards = host.physical._replace(layouts=_layouts(host, n, packing))
        held = host.held if host.shared else total(packing.used.get(n, ()))
        found.append(_cards(cards.layouts, cards_in_use(cards, held)))
    return found


@lru_cache(maxsize=256)
def _cards(layouts: tuple[Layout, ...], in_use: int) -> tuple[Card, ...]:
    """Marks that many cards as in use: the divided ones, and then the first whole ones."""
    taken = sorted(range(len(layouts)), key=lambda index: layouts[index] == WHOLE_CARD)[:in_use]
    return tuple(
        Card(
            index=index,
            profiles={} if layout == WHOLE_CARD or is_shared_out(layout) else dict(layout),
            fractions=dict(layout).get(FRACTION, 0),
            in_use=index in taken,
        )
        for index, layout in enumerate(layouts)
    )


def _in_use(nodes: Iterable[Sequence[Card]]) -> int:
    return sum(card.in_use for cards in nodes for card in cards)


def _with_example_nodes(report: Report, model: ModelName, catalog: Catalog, spares: int) -> Report:
    """Gives the report enough empty nodes of each model for every pod to have a card of its own."""
    entries = tuple(
        entry.model_copy(update={"gpu_model": _card_by_profile(entry, catalog)})
        if entry.gpu_model is None
        else entry
        for entry in report.recommendations
    )
    report = report.model_copy(update={"recommendations": entries})
    demand = ClusterDemand(
        take_inventory(report, (), {}), model, catalog, QueueFlavors(GpuQuotas()), constrained=False
    )
    cards: Counter[str] = Counter()
    size = _EXAMPLE_NODE_CARDS
    for pod in (*demand.pods(()), *demand.pods(range(len(demand.present)))):
        assert pod.owner is not None
        cards[demand.card_of(pod.owner) or _UNKNOWN_CARD] += pod.size
        size = max(size, pod.size)
    for owner, pod_set in enumerate(demand.inventory.pod_sets):
        if demand.present[owner].fraction or demand.advised[owner].fraction:
            cards[demand.card_of(owner) or _UNKNOWN_CARD] += len(pod_set.spans)
    nodes = []
    for name, count in sorted(cards.items()):
        known = catalog.find(name)
        product = known.names[0].replace(" ", "-") if known and known.names else name
        stem = object_name(name)
        nodes += [
            Node(name=f"example-{stem}-{number}", labels={PRODUCT_LABEL: product}, gpus={WHOLE_GPU: size})
            for number in range((count + spares) // size + 2)
        ]
    return report.model_copy(update={"nodes": tuple(nodes)})


def _card_by_profile(entry: Recommendation, catalog: Catalog) -> str:
    """Guesses the card of an entry that names none: the first model that has all of its slices."""
    sizes = (entry.current, entry.cost, entry.performance)
    profiles = {size.gpu.profile for size in sizes if size.gpu and size.gpu.profile}
    fitting = (card.id for card in catalog.models if profiles and all(map(card.profile, profiles)))
    return next(fitting, _UNKNOWN_CARD)


def _as_example(plan: Plan) -> Plan:
    """Removes the empty example nodes, and whatever could be taken for an instruction."""
    nodes = tuple(node for node in plan.nodes if any(card.in_use for card in (*node.gpus, *node.gpus_before)))
    moves = tuple(move.model_copy(update={"nodes": (), "node_selector": {}}) for move in plan.moves)
    findings = (_NO_NODES, *plan.findings)
    instructions = dict.fromkeys(("order", "steps", "hardware_profiles"), ())
    return plan.model_copy(update={"nodes": nodes, "moves": moves, "findings": findings, **instructions})
