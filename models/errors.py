"""Failures that a user can act on. Library errors are translated into these at each boundary."""


class RightsizerError(Exception):
    """Could not do it. Printed as the cause and the fix, never as a traceback."""

    exit_status = 1

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause} {fix}".strip())
        self.cause = cause
        self.fix = fix


class UsageError(RightsizerError):
    """The flags or settings are wrong."""

    exit_status = 2


def caused_by(error: BaseException | None, *types: type[Exception]) -> bool:
    """Tells whether the error, or one that a library wrapped in it, is of one of the types."""
    while error and not isinstance(error, (*types, RightsizerError)):
        error = error.__cause__ or error.__context__
    return isinstance(error, types)
