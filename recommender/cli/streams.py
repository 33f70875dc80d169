"""Standard output and error that write all they are given, and never interrupt a command.

Python's own lose the rest of a short write when unbuffered, and raise in the middle of whatever is going
on, such as a rollout that is being watched. These note the failure, for `main` to report at the end.
"""

import contextlib
import io
import os
import select
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from models.errors import RightsizerError


class _Descriptor(io.RawIOBase):
    def __init__(self, number: int) -> None:
        self._number = number
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        while rest:
            try:
                rest = rest[os.write(self._number, rest) :]
            except BlockingIOError:  # the parent process made the pipe non-blocking
                select.select([], [self._number], [])
            except OSError as error:
                self.error = self.error or error
                break
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._number

    def isatty(self) -> bool:
        return os.isatty(self._number)


@contextlib.contextmanager
def whole_writes() -> Iterator[None]:
    """Replaces the process's own streams for the while. One that a caller has redirected is left alone."""
    with (
        contextlib.redirect_stdout(_guarded(sys.stdout, 1) if sys.stdout is sys.__stdout__ else sys.stdout),
        contextlib.redirect_stderr(_guarded(sys.stderr, 2) if sys.stderr is sys.__stderr__ else sys.stderr),
    ):
        yield


def require_written() -> None:
    """Raises if any output was lost. A reader that closed the pipe, as `head` does, wanted no more."""
    sys.stdout.flush()
    descriptor = getattr(sys.stdout, "buffer", None)
    error = descriptor.error if isinstance(descriptor, _Descriptor) else None
    if error and not isinstance(error, BrokenPipeError):
        raise RightsizerError(
            f"Cannot write to standard output: {error.strerror}. The output is incomplete.",
            "Free some space or send it elsewhere, and rerun. The command itself ran to its end.",
        )


def _guarded(stream: TextIO | None, number: int) -> TextIO:
    if stream:
        stream.flush()
    # A stream that was closed from the start gets no number: a file that we open may have taken its own.
    descriptor: Any = _Descriptor(number if stream else -1)
    # A name must not fail on a terminal that is not UTF-8.
    return io.TextIOWrapper(
        descriptor, stream.encoding if stream else None, "backslashreplace", write_through=True
    )
