"""Puts GPU-hours, money and availability on one namespace's advice."""

from collections.abc import Sequence

from models.costs.prices import PriceList
from models.options import Options
from models.report import NamespaceSummary, Recommendation
from models.snapshot import Snapshot


def appraise(
    snapshot: Snapshot, recommendations: Sequence[Recommendation], options: Options, prices: PriceList
) -> tuple[list[Recommendation], NamespaceSummary]:
    return list(recommendations), NamespaceSummary(namespace=snapshot.namespace, queries=snapshot.queries)
