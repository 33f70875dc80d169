"""A status for the terminal, as Markdown, and as one HTML file."""

from models.followup.status import ChangeStatus, LedgerGroup, Status
from models.kube.objects import timestamp
from recommender.formats import status_words, words
from recommender.formats.blocks import Block, Item, Section, Strong, Table, to_markdown, to_terminal
from recommender.formats.csv_rows import write_csv
from recommender.formats.render import render_value
from recommender.formats.terminal import Page


def render_status(status: Status, output: str, encoding: str | None = None) -> str:
    if output in ("json", "yaml"):
        return render_value(status, output)
    if output == "html":
        from recommender.formats.html_pages import render_file

        return render_file("status.jinja", status=status)
    if output == "csv":
        prices, since = status.prices, status.ledger.since
        about = {
            "currency": prices.currency if prices else None,
            "since": timestamp(since) if since else None,
        }
        return write_csv(
            [*LedgerGroup.model_fields, *about], (dict(group) | about for group in status.ledger.groups)
        )
    caveats = (Item(line, marker="") for line in status_words.caveats(status))
    ledger: list[Block] = [status_words.ledger_table(status), status_words.ledger_note(status)]
    top = [
        Section("", [*status_words.scope(status), Strong(status_words.ledger_line(status))]),
        Section("", ledger if status.ledger.groups else []),
        Section("", [*map(Strong, status_words.in_the_window(status)), *caveats]),
    ]
    method = Section(
        "", [f"{status_words.METHOD} {status_words.price_note(status)}"] if status.changes else []
    )
    if output == "markdown":
        return to_markdown(status_words.TITLE, [*top, *_as_table(status), method])
    changes = (_as_paragraph(change, status) for change in status.changes)
    return to_terminal([*top, *changes, method], Page(encoding or "utf-8"))


def _as_paragraph(change: ChangeStatus, status: Status) -> Section:
    """Describes a change for a terminal, which has no room for the table's six columns."""
    name, verdict, moved, when, saved = _cells(change, status)
    command = change.restore_command if change.needs_restoring else None
    why = Item(status_words.why(change), command=command, marker="")
    return Section(f"{verdict}: {name}", [moved, f"{when}. Saved: {saved}.", why])


def _as_table(status: Status) -> list[Section]:
    harmed = [
        Item(f"{words.full_name(change)}: {status_words.why(change)}", command=change.restore_command)
        for change in status.changes
        if change.needs_restoring
    ]
    rows = [(*_cells(change, status), change.reason) for change in status.changes]
    table = Table(("Workload", "Verdict", "Change", "When", "Saved", "Why"), rows)
    return [Section("To restore", harmed), Section("Changes", [table])]


def _cells(change: ChangeStatus, status: Status) -> tuple[str, ...]:
    moved = ", ".join(f"{before} -> {after}" for before, after in status_words.moves(change))
    when, saved = status_words.when(change), status_words.saved(change, status)
    return words.full_name(change), status_words.verdict(change), moved, when, saved
