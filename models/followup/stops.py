"""What `reclaim` has freed. It rests on the stop's record on the live object, never on metrics that end."""

from collections.abc import Collection, Iterable
from datetime import timedelta

from models.report import Period, Recommendation, Report, Run
from models.usage.buckets import BUCKET_SECONDS
from models.values import Value

_BUCKET = timedelta(seconds=BUCKET_SECONDS)
_HOUR = timedelta(hours=1)


class StoppedIdle(Value):
    """Those still stopped. The hours assume that they would have gone on holding their GPUs."""

    workloads: int = 0
    cards: int = 0
    """The physical cards that they left, without those that a neighbour was on and still is."""
    gpu_hours: float = 0
    money: float | None = None


def stopped_idle(report: Report, namespaces: Collection[str]) -> StoppedIdle:
    if (window := report.window) is None:
        return StoppedIdle()
    running = [run for entry in report.recommendations for run in entry.runs if run.lasts_until(window.end)]
    owners, cards, gpu_hours, money = set(), set(), 0.0, []
    for entry in report.recommendations:
        if (namespaces and entry.namespace not in namespaces) or not (last := _last_runs(entry, window)):
            continue
        since = max(entry.reclaimed_at or window.start, last[0].end)
        # At the rate of the hours that it ran.
        share = len(last) * max((window.end - since) / _HOUR, 0) / entry.observed.running_hours
        gpu_hours += (entry.spend.gpu_hours_held or 0) * share
        money += [] if entry.spend.money is None else [entry.spend.money * share]
        owners.add(entry.key[:3])
        neighbours = (run for run in running if run.start < since - _BUCKET)
        cards |= _cards(last) - _cards(neighbours)
    total = round(sum(money), 4) if money else None
    return StoppedIdle(workloads=len(owners), cards=len(cards), gpu_hours=round(gpu_hours, 4), money=total)


def _last_runs(entry: Recommendation, window: Period) -> list[Run]:
    """The pods that the stop ended, the last first. Empty until the metrics show them gone too."""
    runs = sorted(entry.runs, key=lambda run: run.end, reverse=True)
    if not (entry.reclaimed_at and runs and entry.observed.running_hours) or runs[0].lasts_until(window.end):
        return []
    return [run for run in runs if run.end >= runs[0].end - _BUCKET]


def _cards(runs: Iterable[Run]) -> set[tuple[str | None, str]]:
    return {(run.node, index) for run in runs for index in run.gpus}
