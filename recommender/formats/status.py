"""A status for the terminal, as Markdown, and as one HTML file."""

from collections.abc import Iterator

from models.followup.status import ChangeStatus, Status
from recommender.formats import status_words
from recommender.formats.layout import Page
from recommender.formats.render import render_value
from recommender.formats.terminal import printable


def render_status(status: Status, output: str, encoding: str | None = None) -> str:
    if output == "table":
        return "\n".join(_terminal(status, Page(encoding or "utf-8"))) + "\n"
    if output == "markdown":
        return "\n\n".join("\n".join(lines) for lines in _markdown(status) if lines) + "\n"
    if output == "html":
        from recommender.formats.html_markup import environment, stylesheet

        template = environment(svg=True, links=None).get_template("status.jinja")
        text = template.render(status=status, stylesheet=stylesheet())
        return text.encode("ascii", "xmlcharrefreplace").decode() + "\n"
    return render_value(status, output)


def _name(change: ChangeStatus) -> str:
    return f"{change.namespace} {status_words.workload(change)}"


def _terminal(status: Status, page: Page) -> Iterator[str]:
    for line in (*status_words.scope(status), *status_words.headline(status), *status_words.caveats(status)):
        yield from page.wrap(line)
    if rows := status_words.namespace_rows(status):
        yield ""
        yield from page.grid(rows)
    for change in status.changes:
        yield ""
        yield from page.wrap(f"{status_words.verdict(change)}: {_name(change)}", rest="  ")
        yield from page.wrap(status_words.moved(change), "  ")
        yield from page.wrap(
            f"{status_words.when(change)}. Saved: {status_words.saved(change, status)}.", "  "
        )
        yield from page.wrap(status_words.why(change), "  ")
        if change.needs_restoring and change.restore_command:
            yield from page.command(change.restore_command, "   ")
    if status.changes:
        yield ""
        yield from page.wrap(f"{status_words.METHOD} {status_words.price_note(status)}")


def _markdown(status: Status) -> Iterator[list[str]]:
    from recommender.formats.markdown import escape, markdown_table

    yield ["# What came of each change of size"]
    yield from ([escape(line)] for line in status_words.scope(status))
    yield from ([f"**{escape(line)}**"] for line in status_words.headline(status))
    yield [f"- {escape(line)}" for line in status_words.caveats(status)]
    if rows := status_words.namespace_rows(status):
        yield markdown_table(rows[0], rows[1:])
    if harmed := [change for change in status.changes if change.needs_restoring]:
        yield ["## To restore"]
        for change in harmed:
            # A command is one line that begins with a program's name, so it cannot close its fence.
            command = ["  ```sh", f"  {printable(change.restore_command or '')}", "  ```"]
            text = f"{_name(change)}: {status_words.why(change)}"
            yield [f"- {escape(text)}", *command * bool(change.restore_command)]
    if status.changes:
        yield ["## Changes"]
        yield markdown_table(
            ("Workload", "Verdict", "Change", "When", "Saved", "Why"),
            (
                (
                    _name(change),
                    status_words.verdict(change),
                    status_words.moved(change),
                    status_words.when(change),
                    status_words.saved(change, status),
                    change.reason,
                )
                for change in status.changes
            ),
        )
        yield [escape(f"{status_words.METHOD} {status_words.price_note(status)}")]
