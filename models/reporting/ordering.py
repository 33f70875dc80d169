"""The order of a report's entries: an idle H100 must not be buried under 20-millicore suggestions."""

from collections.abc import Iterable

from models.findings import FindingCode
from models.report import Recommendation
from models.reporting.cards import accepted_hours


def recoverable_gpu_hours(entry: Recommendation) -> float:
    """Returns what stopping it if idle, or the better of the two models, would have freed in the window."""
    saved = (outcome.gpu_hours_saved or 0 for outcome in entry.outcomes.values())
    return max([entry.spend.gpu_hours_idle or 0, *saved])


def biggest_saving_first(entries: Iterable[Recommendation]) -> tuple[Recommendation, ...]:
    """Sorts the entries: those that regressed come first, and then the biggest savings."""

    def rank(entry: Recommendation) -> tuple[object, ...]:
        money = entry.outcome("cost").money_saved or 0
        name = (entry.namespace, entry.name, entry.kind, entry.role or "", entry.container)
        saving = -recoverable_gpu_hours(entry), -accepted_hours(entry), entry.current.gpu is None, -money
        return not entry.has(FindingCode.REGRESSED), saving, name

    return tuple(sorted(entries, key=rank))
