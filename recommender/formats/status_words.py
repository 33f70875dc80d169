"""A status in words. Every format and the dashboard use them, so that they agree."""

from models.followup.amounts import differing
from models.followup.commands import restore_note
from models.followup.status import ChangeStatus, Status
from models.size_changes import SizeChange
from models.sizes import Resource, Size
from models.wording import listed, moment
from recommender.formats import words
from recommender.formats.blocks import Table

TITLE = "What was freed, and what came of each change of size"
NO_CHANGES = "The report shows no change of size in this window."
CANNOT_SHOW_CHANGES = "This report does not record changes of size. Make a new one."
NO_LEDGER = "This report has no ledger. Make a new one of the cluster, with --store."
SYNTHETIC = "Synthetic data: this is the built-in demo cluster, and nothing here was measured."
METHOD = (
    "Savings are against each workload's first size in the window, net of what grew, of added replicas, "
    "of longer runs and of reruns. A slice counts as its share of a card in GPU-hours."
)
TONES = {"regressed": "bad", "regressed, restored": "warn", "too-early": "plain", "ok": "good"}
_BY = {
    "apply": "by apply",
    "webhook": "by the webhook",
    "other": "by Git, a person, or an apply and its undo",
}


def verdict(change: ChangeStatus) -> str:
    return "regressed, restored" if change.restored else change.verdict


def when(change: ChangeStatus) -> str:
    return f"{moment(change.at)} UTC, {_BY[change.by]}"


def moves(change: SizeChange) -> list[tuple[str, str]]:
    """Gives the amount before and after, for each resource that changed."""
    return [
        (_amount(change.before, name), _amount(change.after, name))
        for name in differing(change.before, change.after)
    ]


def _amount(size: Size, resource: Resource) -> str:
    if resource == "gpu":
        return words.gpu(size.gpu) if size.gpu else "no GPU"
    return f"CPU {words.cpu_of(size)}" if resource == "cpu" else f"memory {words.memory_of(size)}"


def why(change: SizeChange) -> str:
    """Gives the reason for its verdict and, while it needs restoring, what no command does for that."""
    return f"{change.reason} {restore_note(change)}".rstrip() if change.needs_restoring else change.reason


def saved(change: ChangeStatus, status: Status) -> str:
    saving = change.saving
    if saving is None or (saving.gpu_hours is None and saving.money is None):
        return "not counted"
    hours = f"{words.hours(saving.gpu_hours)} GPU-hours" if saving.gpu_hours else ""
    money = words.money(saving.money, status.prices) if saving.money else ""
    return ", ".join(filter(None, (hours, money))) or "nothing"


def tally(status: Status) -> str:
    """Counts the verdicts: `4 changes: 3 regressed, 1 ok.`"""
    verdicts = [verdict(change) for change in status.changes]
    counts = (f"{verdicts.count(name)} {name.replace(',', ' and')}" for name in TONES if name in verdicts)
    return f"{words.counted(len(verdicts), 'change')}: {', '.join(counts)}." if verdicts else NO_CHANGES


def _hours_and_money(hours: float | None, money: float | None, status: Status) -> str:
    text = f"{words.hours(hours)} GPU-hours"
    return text if money is None else f"{text} and {words.money(money, status.prices)}"


def ledger_line(status: Status) -> str:
    """Says what our own changes have freed since the store began."""
    ledger = status.ledger
    if ledger.since is None:
        return NO_LEDGER
    in_use = "" if status.cards_in_use is None else f" Cards in use: {status.cards_in_use:,}."
    saved = _hours_and_money(ledger.gpu_hours, ledger.cost, status)
    return (
        f"Cards freed: {ledger.cards_freed:,}.{in_use} Saved so far: {saved}, since "
        f"{moment(ledger.since)} UTC."
    )


def ledger_table(status: Status) -> Table:
    rows = [
        (
            group.name,
            str(group.cards_freed),
            words.hours(group.gpu_hours),
            words.money(group.cost, status.prices),
        )
        for group in status.ledger.groups
    ]
    return Table((status.ledger.by or "Namespace", "Cards freed", "GPU-hours", "Money"), rows, numeric=True)


def ledger_note(status: Status) -> str:
    """Says what the ledger counts, and what it had to leave out."""
    hours, unpriced = status.ledger.unmeasured_hours, ""
    if status.ledger.unpriced_gpu_hours:
        unpriced = (
            f" The money leaves out {words.hours(status.ledger.unpriced_gpu_hours)} GPU-hours with no price."
        )
    unseen = f" Nothing is counted for {words.hours(hours)} hours without telemetry." if hours >= 0.5 else ""
    return f"The ledger counts the stops, resizes and layouts that this program made.{unseen}{unpriced}"


def in_the_window(status: Status) -> list[str]:
    """Sums up the changes of size that the report's window shows, whoever made them."""
    if not status.shows_changes:
        return [CANNOT_SHOW_CHANGES]
    saved = _hours_and_money(status.saving.gpu_hours, status.saving.money, status)
    return [
        tally(status),
        *([f"In this window they saved {saved}, whoever made them."] if status.changes else []),
    ]


def caveats(status: Status) -> list[str]:
    """Lists what a reader must know before quoting the saving."""
    saving, lines = status.saving, []
    if saving.gpu_hours_regressed > 0:
        lines.append(
            f"{words.hours(saving.gpu_hours_regressed)} of the GPU-hours came from changes that regressed."
        )
    if (cards := saving.cards_after_restoring - saving.cards_after) > 0:
        lines.append(f"Restoring what regressed will take {words.counted(cards, 'card')}.")
    if saving.unmeasured_hours >= 0.5:
        lines.append(f"{words.hours(saving.unmeasured_hours)} pod-hours have no telemetry, and save nothing.")
    if saving.uncounted_changes:
        lines.append(
            f"Not counted, for lack of figures: {words.counted(saving.uncounted_changes, 'change')}."
        )
    return [*lines, *(finding.message for finding in status.findings)]


def scope(status: Status) -> list[str]:
    """Says which namespaces and which time the changes are for."""
    where = "All namespaces" if status.scope is None else f"Only {listed(status.scope)}"
    period = f", {words.period(status.window)}" if status.window else ""
    return [*([SYNTHETIC] if status.source == "demo" else []), f"{where}{period}."]


def price_note(status: Status) -> str:
    prices, priced = status.prices, status.saving.money is not None or status.ledger.cost
    return f"Prices: {prices.source}, {prices.date}." if prices and priced else ""
