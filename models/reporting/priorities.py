"""Decides which of a report's entries call for action, and which of them come first."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from operator import attrgetter
from typing import Literal, NamedTuple

from models.costs.totals import accepted_hours, add_known
from models.findings import FindingCode
from models.report import Alternative, Recommendation, Report
from models.reporting.coverage import ENDED_AFTER, was_just_stopped
from models.sizes import ModelName

_MOST_STEPS = 5
# The gravest first.
_RISKS: dict[str, str] = {
    FindingCode.REGRESSED: "Regressed",
    FindingCode.OOM_KILLED: "Ran out of memory",
    FindingCode.CRASH_LOOPING: "Crash-looping",
    FindingCode.CPU_STARVED: "Starved of CPU",
}


def recoverable(entry: Recommendation, model: ModelName) -> float | None:
    outcome = entry.outcomes.get(model)
    return add_known([entry.spend.gpu_hours_idle, outcome.gpu_hours_saved if outcome else None])


def money_recoverable(entry: Recommendation, model: ModelName) -> float | None:
    outcome = entry.outcomes.get(model)
    return add_known([entry.spend.money_idle, outcome.money_saved if outcome else None])


def most_recoverable_first(entries: Iterable[Recommendation], model: ModelName) -> list[Recommendation]:
    """Sorts by recoverable GPU-hours. Ties keep the report's order."""
    return sorted(entries, key=lambda entry: -max(recoverable(entry, model) or 0, 0))


def last_ran(entry: Recommendation, report: Report) -> datetime | None:
    """Returns when its last pod ended, or None if it ran to the end of the window or has no history."""
    end = max((run.end for run in entry.runs), default=None)
    return end if end and report.window and end < report.window.end - ENDED_AFTER else None


def has_ended(entry: Recommendation, report: Report) -> bool:
    """Tells whether nothing is left to resize. Batch work, and what is scaled to zero, may run again."""
    gone = entry.target is None and not entry.placement.replicas and entry.lifecycle != "batch"
    return was_just_stopped(entry) or (gone and last_ran(entry, report) is not None)


def is_demand(entry: Recommendation, report: Report) -> bool:
    """Tells whether it will want a GPU again. A deleted service will not, nor what was given up idle."""
    deleted = entry.placement.replicas == 0 and entry.target is None and entry.lifecycle != "batch"
    return not (entry.was_given_up or (deleted and last_ran(entry, report)))


def gain_of(entry: Recommendation, model: ModelName = "performance") -> tuple[float, float]:
    """Returns the GPU-hours and the money that acting on an entry would free.

    Nobody is told to stop what waits for work, so only its alternatives count.
    """
    if entry.has(FindingCode.GPU_IDLE) and entry.waits_for_work:
        return max(accepted_hours(entry), 0), 0
    hours = max(recoverable(entry, model) or 0, accepted_hours(entry))
    return hours, money_recoverable(entry, model) or 0


def better_alternative(entry: Recommendation, model: ModelName) -> Alternative | None:
    """Returns the alternative that its gain comes from, if it comes from one."""
    if entry.should_stop or not 0 < accepted_hours(entry) == gain_of(entry, model)[0]:
        return None
    return max(entry.alternatives, key=lambda option: option.gpu_hours_saved or 0)


class FirstStep(NamedTuple):
    """One thing to do: a run of `reclaim` or `plan` for all that it serves, or a change to one entry."""

    shared: Literal["reclaim", "plan"] | None
    entries: list[Recommendation]  # the largest gain first


def first_steps(report: Report, model: ModelName) -> list[FirstStep]:
    """Ranks what to do. `reclaim` is the least work and comes first; then GPU-hours decide, then money."""
    gains = [(gain_of(entry, model), entry) for entry in report.recommendations]
    steps: dict[object, FirstStep] = {}
    totals: dict[object, tuple[float, float]] = defaultdict(lambda: (0, 0))
    for (hours, money), entry in sorted(gains, key=lambda pair: pair[0], reverse=True):
        if (hours, money) > (0, 0) and not has_ended(entry, report):
            shared, option = _shared_command(entry, report, model), better_alternative(entry, model)
            key = (shared, option and option.type) if shared else entry.key
            steps.setdefault(key, FirstStep(shared, [])).entries.append(entry)
            totals[key] = totals[key][0] + hours, totals[key][1] + money
    ranked = sorted(steps, key=lambda key: (steps[key].shared == "reclaim", totals[key]), reverse=True)
    return [steps[key] for key in ranked[:_MOST_STEPS]]


def _shared_command(
    entry: Recommendation, report: Report, model: ModelName
) -> Literal["reclaim", "plan"] | None:
    if entry.should_stop:
        return None if report.source == "files" or "stop" in entry.protected_from else "reclaim"
    if option := better_alternative(entry, model):
        gpu, nodes = option.gpu, report.nodes
        is_new = gpu and gpu.profile and nodes and not any(node.gpus.get(gpu.resource) for node in nodes)
        return "plan" if is_new else None
    waits = entry.outcome(model).availability == "repartition" and not entry.has(FindingCode.GPU_IDLE)
    return "plan" if waits else None


def growth(report: Report, model: ModelName) -> tuple[int, float]:
    """Counts the containers that are advised more GPU, and the GPU-hours that this takes off the total."""
    added = [-hours for entry in report.recommendations if (hours := recoverable(entry, model) or 0) < 0]
    return len(added), sum(added)


def risk_of(entry: Recommendation) -> str:
    return next((label for code, label in _RISKS.items() if entry.has(code)), "")


def at_risk(report: Report) -> list[Recommendation]:
    """Lists the entries that are failing or starved. Those that regressed come first."""
    risky = (entry for entry in report.recommendations if risk_of(entry) and not has_ended(entry, report))
    return sorted(risky, key=lambda entry: not entry.has(FindingCode.REGRESSED))


def idle_entries(report: Report) -> list[Recommendation]:
    idle = (
        entry
        for entry in report.recommendations
        if entry.has(FindingCode.GPU_IDLE) and not was_just_stopped(entry)
    )
    return sorted(idle, key=lambda entry: -(entry.spend.gpu_hours_idle or 0))


def coming_stops(report: Report) -> list[Recommendation]:
    """Lists what `reclaim` has warned that it will stop, soonest first."""
    warned = (entry for entry in idle_entries(report) if entry.stop_at and entry.should_stop)
    return sorted(warned, key=attrgetter("stop_at"))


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
