"""Stand-in nodes for a report that has none, so that a tenant or a file still gets a count of cards."""

import re
from collections import Counter

from models.devices.catalog import Catalog
from models.devices.nvidia import PRODUCT_LABEL, WHOLE_GPU
from models.findings import Finding, FindingCode
from models.kube.nodes import Node
from models.plan import Plan
from models.planning.demand import ClusterDemand
from models.planning.inventory import take_inventory
from models.report import Recommendation, Report
from models.sizes import ModelName

CARDS = 8
UNKNOWN = "unknown"

_NO_NODES = Finding(
    code=FindingCode.NO_NODES,
    message="The report has no nodes, so these are example nodes that hold only its workloads, and the "
    "plan cannot be applied. For one that can, make the report with an account that can list nodes.",
)


def with_example_nodes(report: Report, model: ModelName, catalog: Catalog, spares: int) -> Report:
    """Gives the report enough empty nodes of each model for every pod to have a card of its own."""
    entries = tuple(
        entry.model_copy(update={"gpu_model": _card_by_profile(entry, catalog)})
        if entry.gpu_model is None
        else entry
        for entry in report.recommendations
    )
    report = report.model_copy(update={"recommendations": entries})
    demand = ClusterDemand(take_inventory(report, (), {}), model, catalog, constrained=False)
    cards: Counter[str] = Counter()
    size = CARDS
    for pod in (*demand.pods(()), *demand.pods(range(len(demand.present)))):
        assert pod.owner is not None
        cards[demand.card_of(pod.owner) or UNKNOWN] += pod.size
        size = max(size, pod.size)
    nodes = []
    for name, count in sorted(cards.items()):
        known = catalog.find(name)
        product = known.names[0].replace(" ", "-") if known and known.names else name
        stem = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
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
    return next(fitting, UNKNOWN)


def as_example(plan: Plan) -> Plan:
    """Removes the empty example nodes, and whatever could be taken for an instruction."""
    nodes = tuple(node for node in plan.nodes if any(card.in_use for card in (*node.gpus, *node.gpus_before)))
    moves = tuple(move.model_copy(update={"nodes": (), "node_selector": {}}) for move in plan.moves)
    findings = (_NO_NODES, *plan.findings)
    instructions = dict.fromkeys(("order", "steps", "hardware_profiles"), ())
    return plan.model_copy(update={"nodes": nodes, "moves": moves, "findings": findings, **instructions})
