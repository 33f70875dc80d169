"""Log lines on stderr, and on a terminal a progress bar for a run that takes long.

A record with `extra={"progress": (done, total)}` moves the bar, and `done == total` removes it. Where
stderr is not a terminal, such a record is a line like any other.
"""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from recommender.formats.terminal import printable

if TYPE_CHECKING:
    from rich.progress import Progress

BAR_AFTER_SECONDS = 1.5  # a shorter run shows nothing, and does not pay for importing rich


class _PlainLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return printable(prefix + record.getMessage())


class _TerminalHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._timer: threading.Timer | None = None
        self._bar: Progress | None = None
        self._state = ("", 0, 0)  # the text, done and total

    def emit(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", None)
        if progress is None and self._bar:
            self._bar.console.out(self.format(record), highlight=False)  # above the bar
        elif progress is None:
            print(self.format(record), file=sys.stderr)
        elif progress[0] == progress[1]:
            self.close()
        else:
            self._state = self.format(record), progress[0], progress[1]
            if self._bar:
                self._draw()
            elif self._timer is None:
                self._timer = threading.Timer(BAR_AFTER_SECONDS, self._draw)
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        with self.lock or contextlib.nullcontext():
            if self._timer:
                self._timer.cancel()
            if self._bar:
                self._bar.stop()
            self._timer = self._bar = None

    def _draw(self) -> None:
        with self.lock or contextlib.nullcontext():
            if self._timer is None:  # the run ended just now
                return
            text, done, total = self._state
            self._bar = self._bar or _new_bar(total)
            self._bar.update(self._bar.task_ids[0], description=text, completed=done)
            self._bar.start()


def _new_bar(total: int) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    console = Console(file=sys.stderr)
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=total if total > 1 else None)  # with one step, it only shows that we are alive
    return bar


@contextlib.contextmanager
def logging_to_stderr(quiet: bool) -> Iterator[None]:
    """Sends only our own loggers to stderr, since a library's could repeat a URL or a header."""
    on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    handler = _TerminalHandler() if on_terminal else logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PlainLines())
    if not on_terminal:
        handler.addFilter(lambda record: bool(record.msg))  # the end of a progress bar has no text
    logging.getLogger().handlers = [logging.NullHandler()]
    for package in ("recommender", "collectors"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        yield
    finally:
        handler.close()
