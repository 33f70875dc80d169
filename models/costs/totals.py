"""Sums of spend and savings. A sum is unknown only if every part of it is."""

from collections.abc import Iterable

from models.report import Savings, Spend, Totals
from models.sizes import MODEL_NAMES


def add_totals(totals: Iterable[Totals]) -> Totals:
    parts = list(totals)
    return Totals(
        spend=add_spend([part.spend for part in parts]),
        savings={
            model: _add_savings([part.savings[model] for part in parts if model in part.savings])
            for model in MODEL_NAMES
        },
    )


def add_spend(parts: list[Spend]) -> Spend:
    return Spend(**{name: add_known(getattr(part, name) for part in parts) for name in Spend.model_fields})


def _add_savings(parts: list[Savings]) -> Savings:
    sums = {name: add_known(getattr(part, name) for part in parts) for name in Savings.model_fields}
    return Savings(**{name: value for name, value in sums.items() if value is not None})


def add_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return rounded(sum(known)) if known else None


def rounded(value: float) -> float:
    """Four places keep a 30-second pod visible, and drop float noise and negative zero."""
    return round(value, 4) + 0.0
