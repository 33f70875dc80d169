"""A status in words. Every format and the dashboard use them, so that they agree."""

from models.followup.amounts import differing
from models.followup.commands import restore_note
from models.followup.status import ChangeStatus, RealSaving, Status
from models.size_changes import SizeChange
from models.sizes import Resource, Size
from models.wording import moment
from recommender.formats import words
from recommender.formats.blocks import Table

TITLE = "What came of each change of size"
NO_CHANGES = "The report shows no change of size in this window."
SYNTHETIC = "Synthetic data: this is the built-in demo cluster, and nothing here was measured."
METHOD = (
    "Savings are against each workload's first size in the window, net of what grew, of added replicas, "
    "of longer runs and of reruns. A slice counts as its share of a card in GPU-hours; cards are physical."
)
TONES = {"regressed": "bad", "regressed, restored": "warn", "too-early": "plain", "ok": "good"}
_BY = {"apply": "by apply", "webhook": "by the webhook", "other": "by Git or a person"}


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


def cards(saving: RealSaving) -> str:
    return f"{saving.cards_before} before, {saving.cards_after} now"


def _hours_and_money(hours: float | None, money: float | None, status: Status) -> str:
    text = f"{words.hours(hours)} GPU-hours"
    return text if money is None else f"{text} and {words.money(money, status.prices)}"


def stops(status: Status) -> list[str]:
    stopped = status.stopped_idle
    count, freed = words.counted(stopped.workloads, "idle workload"), words.counted(stopped.cards, "card")
    saving = _hours_and_money(stopped.gpu_hours, stopped.money, status)
    line = f"Stopped by reclaim, and counted apart: {count}, which freed {freed}, {saving}."
    return [line] if stopped.workloads else []


def headline(status: Status) -> list[str]:
    saving, lines = status.saving, []
    if status.changes:
        if saving.cards_before or saving.cards_after:
            lines.append(f"Cards in use by the resized workloads: {cards(saving)}.")
        lines.append(f"Saved so far: {_hours_and_money(saving.gpu_hours, saving.money, status)}.")
    return [*lines, tally(status), *stops(status)]


def caveats(status: Status) -> list[str]:
    """Lists what a reader must know before quoting the saving."""
    saving, lines = status.saving, []
    if saving.gpu_hours_regressed > 0:
        lines.append(
            f"{words.hours(saving.gpu_hours_regressed)} of the GPU-hours came from changes that regressed."
        )
    if saving.cards_after_restoring > saving.cards_after:
        lines.append(f"Once what regressed is restored, {saving.cards_after_restoring} cards will be in use.")
    if saving.unmeasured_hours >= 0.5:
        lines.append(f"{words.hours(saving.unmeasured_hours)} pod-hours have no telemetry, and save nothing.")
    if saving.uncounted_changes:
        lines.append(
            f"Not counted, for lack of figures: {words.counted(saving.uncounted_changes, 'change')}."
        )
    return [*lines, *(finding.message for finding in status.findings)]


def scope(status: Status) -> list[str]:
    lines = [SYNTHETIC] if status.source == "demo" else []
    return [*lines, words.period(status.window)] if status.window else lines


def price_note(status: Status) -> str:
    prices = status.prices
    return f"Prices: {prices.source}, {prices.date}." if prices and status.saving.money is not None else ""


def namespace_table(status: Status) -> Table:
    """Gives the saving in each namespace. The table has no rows unless there are several."""
    rows = [
        (name, cards(saving), words.hours(saving.gpu_hours), words.money(saving.money, status.prices))
        for name, saving in status.namespaces.items()
    ]
    return Table(("Namespace", "Cards", "GPU-hours saved", "Money saved"), rows if len(rows) > 1 else [])
