"""How a report opens: the cards in use and to be freed, who waits, what is at risk, and what to do first."""

from models.plan import Plan
from models.report import Recommendation, Report
from models.reporting.priorities import FirstStep, at_risk, first_steps, gain_of, risk_of
from models.sizes import ModelName
from recommender.formats import cards, status_words, words
from recommender.formats.blocks import Item, Prose, Section, Strong
from recommender.formats.remedies import RECLAIM_NOTE, REPORT_FILE, command_for, explain_command, what_to_do

_MODEL: ModelName = "performance"
_MOST_RISKS, _MOST_WAITS = 3, 8


def opening_of(report: Report, plan: Plan | None) -> list[Section]:
    """Builds the opening. `plan` is the report's outlook, from which its count of cards comes."""
    risky = at_risk(report)
    risks = [_risk(entry, report) for entry in risky[:_MOST_RISKS]]
    steps = [_step(step, report) for step in first_steps(report, _MODEL)]
    more = f" (the first {_MOST_RISKS} of {len(risky)})" if len(risky) > _MOST_RISKS else ""
    capacity = cards.capacity_table(report.capacity or ())
    uses_file = any(REPORT_FILE in (item.command or "") for item in steps)
    how = f"To make {REPORT_FILE}, add `-o json > {REPORT_FILE}`. `apply` and `reclaim` need --yes to act."
    return [
        Section("", [Strong(cards.count_line(plan)), cards.hours_line(report)] if plan else []),
        Section("", [capacity, cards.whether_to_buy(report)]),
        cards.waiting_section(report, _MOST_WAITS),
        Section(f"At risk{more}", risks),
        Section("Do this first", steps),
        Section("", [Prose(how)] if uses_file else []),
    ]


def _risk(entry: Recommendation, report: Report) -> Item:
    if harm := next((change for change in reversed(entry.changes) if change.needs_restoring), None):
        text = (
            f"{words.full_name(entry)}: regressed; it had {words.size(harm.before)}. {status_words.why(harm)}"
        )
        return Item(text, command=harm.restore_command or explain_command(entry, report))
    return Item(f"{words.full_name(entry)}: {risk_of(entry)}.", command=explain_command(entry, report))


def _step(step: FirstStep, report: Report) -> Item:
    entry, *others = step.entries
    hours, money = gain_of(entry, _MODEL)
    gain = f"{words.hours(hours)} GPU-hours" if hours else words.money(money, report.prices)
    text = f"{words.full_name(entry)} ({gain}): {what_to_do(entry, _MODEL, report.generated_at)}."
    if others:
        more = words.hours(sum(gain_of(other, _MODEL)[0] for other in others))
        text += f" The same command serves {len(others):,} more ({more} GPU-hours)."
    text += f" {RECLAIM_NOTE}" if step.shared == "reclaim" else ""
    return Item(text, command=command_for(step, report, _MODEL))
