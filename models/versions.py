"""Brings anything that was stored with a format version up to today's format."""

from collections.abc import Callable, Sequence

from models.errors import RightsizerError
from models.values import Json

Migration = Callable[[Json], Json]


class NewerFormat(RightsizerError):
    """A later release wrote it, so this one must neither read nor overwrite it."""


def upgraded(content: Json, version: int, what: str, migrations: Sequence[Migration] = ()) -> Json:
    """Returns the content in today's format. `migrations[0]` leads from version 1 to 2, and so on."""
    if version > len(migrations) + 1:
        raise NewerFormat(
            f"{what} is in format {version}, which is newer than this release. It was left as it is.",
            "Upgrade gpu-rightsizer to open it.",
        )
    for migrate in migrations[max(version - 1, 0) :]:
        content = migrate(content)
    return content
