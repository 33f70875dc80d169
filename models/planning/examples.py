"""Stand-in nodes for a report that has none, so that a tenant or a file still gets a count of cards."""

import re
from collections import Counter

from models.gpus import Catalog
from models.nodes import PRODUCT_LABEL, Node
from models.planning.census import take_census
from models.planning.demand import Demand
from models.report import Report
from models.sizes import WHOLE_GPU, ModelName

CARDS = 8
UNKNOWN = "unknown"


def with_example_nodes(report: Report, model: ModelName, catalog: Catalog) -> Report:
    """Enough empty nodes of each model for every seat to have a card of its own."""
    entries = tuple(
        entry.model_copy(update={"gpu_model": UNKNOWN}) if entry.gpu_model is None else entry
        for entry in report.recommendations
    )
    report = report.model_copy(update={"recommendations": entries})
    demand = Demand(take_census(report, ()), model, catalog, constrained=False)
    cards: Counter[str] = Counter()
    size = CARDS
    for seat in (*demand.seats(()), *demand.seats(range(len(demand.present)))):
        assert seat.owner is not None
        cards[demand.card_of(seat.owner) or UNKNOWN] += seat.count
        size = max(size, seat.count)
    nodes = []
    for name, count in sorted(cards.items()):
        known = catalog.find(name)
        product = known.names[0].replace(" ", "-") if known and known.names else name
        stem = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
        nodes += [
            Node(name=f"example-{stem}-{number}", labels={PRODUCT_LABEL: product}, gpus={WHOLE_GPU: size})
            for number in range(count // size + 2)
        ]
    return report.model_copy(update={"nodes": tuple(nodes)})
