"""The sums and labels that the HTML report and the dashboard both draw. They come from the report alone."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter
from typing import Literal, NamedTuple

from models.costs.totals import add_known, totals_of
from models.findings import Finding, FindingCode
from models.report import Recommendation, Report, Totals
from models.reporting.coverage import ENDED_AFTER, was_just_stopped
from models.sizes import ModelName
from recommender.formats import words

Tone = Literal["good", "warn", "bad", "info", "plain"]


# The gravest first.
_RISKS: dict[str, str] = {
    FindingCode.REGRESSED: "Regressed",
    FindingCode.OOM_KILLED: "Ran out of memory",
    FindingCode.CRASH_LOOPING: "Crash-looping",
    FindingCode.CPU_STARVED: "Starved of CPU",
}


@dataclass(frozen=True)
class GpuHours:
    """Where some workloads' GPU-hours went. None is unknown."""

    held: float | None
    used: float | None
    idle: float
    resizing: float
    money: float | None
    money_recoverable: float | None
    unmeasured: float = 0  # held without credible telemetry
    alternatives: float = 0  # what --accept would free besides; not part of `recoverable`

    @classmethod
    def of(cls, totals: Totals, model: ModelName, unmeasured: float = 0) -> "GpuHours":
        spend, savings = totals.spend, totals.savings.get(model)
        return cls(
            held=spend.gpu_hours_held,
            used=spend.gpu_hours_used,
            idle=spend.gpu_hours_idle or 0,
            resizing=savings.gpu_hours if savings else 0,
            money=spend.money,
            money_recoverable=add_known([spend.money_idle, savings.money if savings else None]),
            unmeasured=unmeasured,
            alternatives=savings.gpu_hours_by_alternatives if savings else 0,
        )

    @property
    def recoverable(self) -> float | None:
        """Unknown, and not zero, where no GPU was measured."""
        total = self.idle + self.resizing
        return total if total or self.used is not None else None

    @property
    def used_share(self) -> float | None:
        measured = (self.held or 0) - self.unmeasured
        return self.used / measured if self.used is not None and measured > 0 else None

    @property
    def parts(self) -> dict[str, float]:
        """A bar's segments, which add up to what was held."""
        left, parts = self.held or 0, {}
        for name, hours in (("unmeasured", self.unmeasured), ("used", self.used), ("free", self.recoverable)):
            parts[name] = min(max(hours or 0, 0), left)
            left -= parts[name]
        return {"used": parts["used"], "kept": left, "free": parts["free"], "unmeasured": parts["unmeasured"]}


class AdviceLabel(NamedTuple):
    action: Literal["stop", "gpu", "fix", "resize", "keep", "none", "ended"]
    label: str
    tone: Tone


def hours_of(entries: Sequence[Recommendation], model: ModelName) -> GpuHours:
    unmeasured = sum(
        entry.spend.gpu_hours_held or 0 for entry in entries if entry.spend.gpu_hours_used is None
    )
    return GpuHours.of(totals_of(entries), model, unmeasured)


def by_namespace(report: Report, model: ModelName, most: int) -> list[tuple[str | None, GpuHours]]:
    return _grouped(report.recommendations, lambda entry: entry.namespace, model, most)


def by_gpu_type(report: Report, model: ModelName, most: int) -> list[tuple[str | None, GpuHours]]:
    holders = (entry for entry in report.recommendations if entry.current.gpu or entry.spend.gpu_hours_held)
    return _grouped(holders, gpu_type, model, most)


def gpu_type(entry: Recommendation) -> str:
    return entry.gpu_model or (words.UNKNOWN if entry.current.gpu else "none")


def _grouped(
    entries: Iterable[Recommendation], name_of: Callable[[Recommendation], str], model: ModelName, most: int
) -> list[tuple[str | None, GpuHours]]:
    """The groups that held GPUs, largest first. Past `most`, the last, named None, holds the rest."""
    groups: dict[str | None, list[Recommendation]] = defaultdict(list)
    for entry in entries:
        groups[name_of(entry)].append(entry)
    held = {name: sum(entry.spend.gpu_hours_held or 0 for entry in group) for name, group in groups.items()}
    names = sorted(filter(held.__getitem__, groups), key=lambda name: (-held[name], name))
    if len(names) > most:
        groups[None] = [entry for name in names[most - 1 :] for entry in groups[name]]
        names = [*names[: most - 1], None]
    return [(name, hours_of(groups[name], model)) for name in names]


def recoverable(entry: Recommendation, model: ModelName) -> float | None:
    outcome = entry.outcomes.get(model)
    return add_known([entry.spend.gpu_hours_idle, outcome.gpu_hours_saved if outcome else None])


def money_recoverable(entry: Recommendation, model: ModelName) -> float | None:
    outcome = entry.outcomes.get(model)
    return add_known([entry.spend.money_idle, outcome.money_saved if outcome else None])


def most_recoverable_first(entries: Iterable[Recommendation], model: ModelName) -> list[Recommendation]:
    """Ties keep the report's order."""
    return sorted(entries, key=lambda entry: -max(recoverable(entry, model) or 0, 0))


def last_ran(entry: Recommendation, report: Report) -> datetime | None:
    """None if it still ran at the end of the window, or has no history."""
    end = max((run.end for run in entry.runs), default=None)
    return end if end and report.window and end < report.window.end - ENDED_AFTER else None


def has_ended(entry: Recommendation, report: Report) -> bool:
    """Nothing is left to resize. Batch work, and what is scaled to zero, may run again."""
    gone = entry.target is None and not entry.placement.replicas and entry.lifecycle != "batch"
    return was_just_stopped(entry) or (gone and last_ran(entry, report) is not None)


def advice_label(entry: Recommendation, report: Report, model: ModelName) -> AdviceLabel:
    """The one thing to do about an entry."""
    if has_ended(entry, report):
        return AdviceLabel("ended", "Stopped" if was_just_stopped(entry) else "Ended", "plain")
    if entry.has(FindingCode.GPU_IDLE) and not entry.has(FindingCode.REGRESSED):
        return AdviceLabel("stop" if entry.should_stop else "gpu", f"{idle_label(entry)}: idle", "warn")
    if risk := risk_of(entry):
        return AdviceLabel("fix", risk, "bad")
    advised = entry.size(model)
    if advised.gpu != entry.current.gpu:
        return AdviceLabel("gpu", "Change GPU", "info")
    if advised != entry.current:
        return AdviceLabel("resize", "Resize", "good")
    if withholding(entry):
        return AdviceLabel("none", "No advice", "plain")
    return AdviceLabel("keep", "Keep", "plain")


def withholding(entry: Recommendation) -> list[Finding]:
    """The findings because of which some resource gets no advice."""
    return [finding for finding in entry.findings if finding.keeps]


def idle_label(entry: Recommendation) -> str:
    remedy = words.idle_remedy(entry)
    return remedy[0].upper() + remedy[1:]


def first_steps(report: Report, model: ModelName, most: int) -> list[Recommendation]:
    """What frees the most GPU-hours or, after those, the most money."""

    def gain(entry: Recommendation) -> tuple[float, float]:
        return recoverable(entry, model) or 0, money_recoverable(entry, model) or 0

    useful = (
        entry for entry in report.recommendations if gain(entry) > (0, 0) and not has_ended(entry, report)
    )
    return heapq.nlargest(most, useful, key=gain)


def growth(report: Report, model: ModelName) -> tuple[int, float]:
    """How many containers are advised more GPU, and the GPU-hours that this takes off the total."""
    added = [-hours for entry in report.recommendations if (hours := recoverable(entry, model) or 0) < 0]
    return len(added), sum(added)


def risk_of(entry: Recommendation) -> str:
    return next((label for code, label in _RISKS.items() if entry.has(code)), "")


def at_risk(report: Report) -> list[Recommendation]:
    """What regressed first, and otherwise in the report's order."""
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
    """What `reclaim` has warned that it will stop, soonest first."""
    warned = (entry for entry in idle_entries(report) if entry.stop_at and entry.should_stop)
    return sorted(warned, key=attrgetter("stop_at"))


def card_count(cards: float) -> str:
    """`26`, `25.9`."""
    return f"{cards:,.1f}".removesuffix(".0")


def gpus(amount: float) -> str:
    """`1 GPU`, `2.5 GPUs`."""
    number = words.hours(amount)
    return f"{number} {'GPU' if number == '1' else 'GPUs'}"
