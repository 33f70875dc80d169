"""The cards that a report's workloads hold at its end, and how many of them its advice would free."""

from dataclasses import dataclass

from models.costs.totals import accepted_hours
from models.devices.catalog import Catalog, cards_held
from models.report import Recommendation, Report
from models.reporting.coverage import was_just_stopped
from models.sizes import ModelName


@dataclass
class Cards:
    """A slice counts as its share of a card. Only a plan says how many whole cards those shares come to."""

    held: float = 0
    idle: float = 0
    resizing: float = 0
    """Net of what grows."""
    alternatives: float = 0
    """Beyond the other two, with `--accept`."""
    uncounted: int = 0
    """Containers whose share of a card is unknown."""

    @property
    def can_be_freed(self) -> float:
        return max(self.idle + self.resizing + self.alternatives, 0)


def count_cards(report: Report, model: ModelName, catalog: Catalog) -> Cards:
    cards = Cards()
    for entry in report.recommendations:
        if entry.init or entry.current.gpu is None or not (pods := _pods_at_end(entry, report)):
            continue
        card, advised = catalog.find(entry.gpu_model), entry.size(model).gpu
        if (share := cards_held(entry.current.gpu, card)) is None:
            cards.uncounted += 1
            continue
        cards.held += pods * share
        if entry.should_stop:
            cards.idle += pods * share
            continue
        after = (
            cards_held(advised, card) if advised and entry.outcome(model).availability != "blocked" else None
        )
        resizing = 0 if after is None else pods * (share - after)
        cards.resizing += resizing
        if (hours := accepted_hours(entry)) and entry.spend.gpu_hours_held:
            cards.alternatives += max(
                pods * share * min(hours / entry.spend.gpu_hours_held, 1) - max(resizing, 0), 0
            )
    return cards


def _pods_at_end(entry: Recommendation, report: Report) -> int:
    """Counts the pods that hold a card at the end: those waiting to restart, but none just replaced."""
    if report.window is None or was_just_stopped(entry):
        return entry.placement.replicas or 0
    running = len({run.pod for run in entry.runs if run.lasts_until(report.window.end)})
    if entry.observed.waiting_hours and entry.placement.replicas:
        return entry.placement.replicas
    return min(running, entry.placement.replicas or running)
