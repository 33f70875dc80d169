"""Searching, filtering and sorting a report's entries."""

from collections.abc import Callable
from dataclasses import dataclass

from models.report import Recommendation, Report
from models.sizes import ModelName
from recommender.formats import words
from recommender.formats.html_figures import gpu_type, money_recoverable, recoverable, verdict

ADVICE = {
    "stop": "Stop",
    "gpu": "Change GPU",
    "resize": "Resize",
    "fix": "At risk",
    "keep": "Keep",
    "ended": "Ended",
}


def _falling(value: float | None) -> tuple[bool, float]:
    """Unknown goes last: it is neither the most nor the least."""
    return value is None, -(value or 0)


def _rising(value: float | None) -> tuple[bool, float]:
    return value is None, value or 0


# Sorting is stable, so ties keep the report's order.
ORDERS: dict[str, Callable[[Recommendation, ModelName], tuple[bool | float | str, ...]]] = {
    "Most recoverable": lambda entry, model: (-max(recoverable(entry, model) or 0, 0),),
    "Most money": lambda entry, model: _falling(money_recoverable(entry, model)),
    "Most held": lambda entry, _: _falling(entry.spend.gpu_hours_held),
    "Least GPU use": lambda entry, _: _rising(entry.observed.gpu_mean_share),
    "Name": lambda entry, _: (entry.name.casefold(), entry.namespace),
    "Namespace": lambda entry, _: (entry.namespace, entry.name.casefold()),
}


@dataclass(frozen=True)
class Selection:
    search: str = ""
    namespace: str | None = None
    gpu: str | None = None
    advice: str | None = None
    finding: str | None = None
    order: str = next(iter(ORDERS))

    def of(self, report: Report, model: ModelName) -> list[Recommendation]:
        terms = self.search.casefold().split()
        chosen = (
            entry
            for entry in report.recommendations
            if self.namespace in (None, entry.namespace)
            and (self.gpu is None or self.gpu == gpu_type(entry))
            and (self.finding is None or entry.has(self.finding))
            and (self.advice is None or self.advice == ADVICE[verdict(entry, report, model).action])
            and (not terms or all(term in _text(entry) for term in terms))
        )
        return sorted(chosen, key=lambda entry: ORDERS[self.order](entry, model))


def _text(entry: Recommendation) -> str:
    codes = " ".join(finding.code for finding in entry.findings)
    return (
        f"{entry.namespace}/{entry.name} {words.workload(entry)} {entry.gpu_model or ''} {codes}".casefold()
    )
