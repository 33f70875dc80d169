"""Sums of spend and savings. A sum is unknown only if every part of it is."""

from collections import Counter
from collections.abc import Iterable, Sequence

from models.kube.node_index import NodeIndex
from models.report import Recommendation, Savings, Spend, Totals
from models.resize.availability import moves
from models.sizes import MODEL_NAMES, ModelName


def totals_of(entries: Sequence[Recommendation], node_index: NodeIndex | None = None) -> Totals:
    return Totals(
        spend=_add_spend([entry.spend for entry in entries]),
        savings={model: _savings(entries, model, node_index) for model in MODEL_NAMES},
    )


def _savings(entries: Sequence[Recommendation], model: ModelName, node_index: NodeIndex | None) -> Savings:
    """Sums a model's savings. Free slices go to the biggest savings; the rest await a new layout."""
    hours = dict.fromkeys(("now", "repartition", "blocked", "unknown"), 0.0)
    promised: Counter[tuple[object, ...]] = Counter()
    outcomes = [(entry.outcome(model), entry) for entry in entries]
    for outcome, entry in sorted(outcomes, key=lambda pair: -(pair[0].gpu_hours_saved or 0)):
        availability, gpu = outcome.availability, entry.size(model).gpu
        if availability == "now" and node_index and gpu and gpu.profile and moves(entry.current.gpu, gpu):
            kind = gpu.resource, gpu.profile, entry.gpu_model
            wanted = (entry.placement.replicas or 1) * gpu.count
            if promised[kind] + wanted <= node_index.offers(gpu, entry.gpu_model)[1].sum():
                promised[kind] += wanted
            else:
                availability = "repartition"
        hours[availability] += outcome.gpu_hours_saved or 0
    return Savings(
        gpu_hours=rounded(sum(hours.values())),
        gpu_hours_now=rounded(hours["now"]),
        gpu_hours_after_repartitioning=rounded(hours["repartition"]),
        gpu_hours_unchecked=rounded(hours["unknown"]),
        gpu_hours_by_alternatives=rounded(sum(_hours_by_alternatives(entry, model) for entry in entries)),
        money=add_known(outcome.money_saved for outcome, _ in outcomes),
    )


def add_totals(totals: Iterable[Totals]) -> Totals:
    parts = list(totals)
    return Totals(
        spend=_add_spend([part.spend for part in parts]),
        gpu_hours_waiting=add_known(part.gpu_hours_waiting for part in parts),
        savings={
            model: _add_savings([part.savings[model] for part in parts if model in part.savings])
            for model in MODEL_NAMES
        },
    )


def _add_spend(parts: list[Spend]) -> Spend:
    return Spend(**{name: add_known(getattr(part, name) for part in parts) for name in Spend.model_fields})


def _add_savings(parts: list[Savings]) -> Savings:
    sums = {name: add_known(getattr(part, name) for part in parts) for name in Savings.model_fields}
    return Savings(**{name: value for name, value in sums.items() if value is not None})


def add_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return rounded(sum(known)) if known else None


def rounded(value: float) -> float:
    """Rounds to four places, which keep a 30-second pod visible, and drops negative zero."""
    return round(value, 4) + 0.0


def _hours_by_alternatives(entry: Recommendation, model: ModelName) -> float:
    """Returns the GPU-hours that its best alternative frees beyond those of idleness and resizing."""
    counted = (entry.spend.gpu_hours_idle or 0) + max(entry.outcome(model).gpu_hours_saved or 0, 0)
    return max(accepted_hours(entry) - counted, 0)


def accepted_hours(entry: Recommendation) -> float:
    """Returns the GPU-hours that its best alternative would have freed in the window."""
    return max((option.gpu_hours_saved or 0 for option in entry.alternatives), default=0)
