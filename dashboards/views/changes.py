"""Each change of size, what came of it, and the saving that was really made."""

from dashboards.page_context import PageContext

ROWS = 25


def show(context: PageContext) -> None:
    status = context.contents.status
    assert status
    context.show("changes", "list", status=status, results=context.paginate(status.changes, ROWS))
