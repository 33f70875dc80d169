"""The count of cards, who waits for one and what to buy, as blocks that every format shares."""

from collections.abc import Sequence
from datetime import datetime

from models.kube.waits import Waiting
from models.plan import Plan
from models.report import Capacity, Report
from models.wording import counted, duration, listed, some
from recommender.formats import words
from recommender.formats.blocks import Item, Section, Table

_CAPACITY_HEADER = ("Model", "Installed", "In use", "Needed now", "After the advice")
CAPACITY_METHOD = (
    "Needed now is what is in use, and enough more to run all that waits at once. After the advice, idle "
    "workloads are stopped and the performance sizes are packed. Both are for this moment, not for a peak."
)


def count_line(plan: Plan) -> str:
    """Says how many cards are in use, how many the engine would free, and what the others take."""
    if (gain := plan.gain) is None:
        freed = plan.gpus_before - plan.gpus_after
        now = "" if plan.gpus_held is None else f"Cards in use: {plan.gpus_held:,}. "
        return (
            f"{now}Cards in use at the peak: {plan.gpus_before:,}, and {plan.gpus_after:,} after a "
            f"plan ({_freed(freed)})."
        )
    promise = (
        f"This program {'can free' if gain.by_engine >= 0 else 'would take another'} {abs(gain.by_engine):,}."
    )
    return " ".join(
        [f"Cards in use: {plan.gpus_before:,} of {gain.installed:,}.", promise, *beyond_the_promise(plan)]
    )


def beyond_the_promise(plan: Plan) -> list[str]:
    """Lists the cards that are no part of what the engine would free."""
    if (gain := plan.gain) is None:
        return []
    figures = {
        "With a commit in Git": gain.by_git,
        "With a person's help": gain.by_owners,
    }
    apart = {
        "Going to what waits": gain.for_waiting,
        "Idle but kept": gain.idle_kept,
        "Opted out": gain.opted_out,
    }
    return [
        *(
            f"{label}: {abs(cards):,} {'more' if cards > 0 else 'fewer'}."
            for label, cards in figures.items()
            if cards
        ),
        *(f"{label}: {cards:,}." for label, cards in apart.items() if cards),
    ]


def _freed(cards: int) -> str:
    return f"{cards:,} freed" if cards >= 0 else f"{-cards:,} more"


def waiting_section(report: Report, most: int) -> Section:
    """Lists the longest waits. Those with the same reason and remedy share it."""
    waits, items, said = report.waiting, [], set[str]()
    for wait in waits[:most]:
        remedy = "" if wait.remedy in said else wait.remedy
        said.add(wait.remedy)
        text = " ".join(filter(None, (f"{asks(wait, report.generated_at)}.", why(wait), remedy)))
        items.append(Item(text, f"{wait.namespace} {wait.kind}/{wait.name}"))
    more = f" (the {most} longest of {len(waits):,})" if len(waits) > most else ""
    return Section(f"Waiting for a GPU{more}", items)


def asks(wait: Waiting, now: datetime | None) -> str:
    waited = f" for {duration(max((now - wait.since).total_seconds(), 0))}" if now else ""
    return f"{wait.count} x {wait.resource}{waited}, {wait.reason}"


def why(wait: Waiting) -> str:
    """Says what was seen, with the pods in the way as far as the reader may know them."""
    if not wait.in_the_way:
        return wait.message
    names = [f"{pod.namespace}/{pod.pod}" for pod in wait.in_the_way if pod.pod]
    if unnamed := len(wait.in_the_way) - len(names):
        names.append(f"{counted(unnamed, 'pod')} of other namespaces")
    where = f" on {node}" if (node := wait.in_the_way[0].node) else ""
    return f"{wait.message} In the way{where}: {listed(names)}."


def hours_line(report: Report) -> str:
    """Sets the GPU-hours that were waited for beside the idle ones."""
    if not (waiting := report.totals.gpu_hours_waiting):
        return ""
    idle = words.hours(report.totals.spend.gpu_hours_idle or 0)
    return f"In the window, {words.hours(waiting)} GPU-hours were waited for, and {idle} were held idle."


def capacity_table(models: Sequence[Capacity]) -> Table:
    counts = (
        (each.model, each.installed, each.in_use, each.needed_now, each.needed_after_advice)
        for each in models
    )
    rows = [[words.UNKNOWN if cell is None else str(cell) for cell in row] for row in counts]
    return Table(_CAPACITY_HEADER, rows, numeric=True, capitals=True)


def whether_to_buy(report: Report) -> str:
    """Says in one sentence whether to buy cards, and which. What no quota would admit buys nothing."""
    models = report.capacity or ()
    if not models or report.cards_in_use is None:
        return ""

    def short(need: int | None, model: Capacity) -> int:
        return max((need or 0) - model.beyond_quota - model.installed, 0)

    whose = "" if report.all_namespaces else " in these namespaces"
    if lacking := [
        f"{cards:,} x {each.model}" for each in models if (cards := short(each.needed_after_advice, each))
    ]:
        return f"To run all that waits{whose} at once, even after the advice, buy {listed(lacking)}."
    if tight := [each.model for each in models if short(each.needed_now, each)]:
        return (
            f"Do not buy: {listed(tight)} is short today, but the advice frees enough for all that "
            f"waits{whose}."
        )
    enough = f"Do not buy: there are cards enough for what runs and waits{whose}"
    held_up = [wait for wait in report.waiting if wait.reason != "other" and wait.needs_only_a_card]
    if unserved := some((wait.name for wait in held_up if not wait.gpu_models), 3):
        return f"{enough}, but no node could ever run {unserved}."
    if kept_off := some((wait.name for wait in held_up if wait.reason != "quota"), 3):
        return f"{enough}, but those that are free are out of the reach of {kept_off}."
    return f"{enough}."
