"""Opens every versioned JSON document: reports, plans and a store's records."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from collectors.text_files import DamagedFile, read_text
from models.errors import RightsizerError
from models.quantities import MIB
from models.report import Report
from models.reporting.migrations import with_model_servers
from models.values import dig, first_problem
from models.versions import upgraded

MAX_DOCUMENT_MIB = 512

# Parsed, an object or array takes up to 250 bytes. Reports have one for each 40 bytes of text or more.
_LEAST_BYTES_PER_OBJECT = 10

Document = TypeVar("Document", bound=BaseModel)


class NoVersion(DamagedFile):
    """The file is JSON with no format version, so another program may have written it."""


def read_document(path: Path, shape: type[Document], parse: Callable[[str], Any] = orjson.loads) -> Document:
    """Reads a Report, Plan or other versioned JSON document that a user has named."""
    try:
        return load_document(read_text(path, MAX_DOCUMENT_MIB), shape, path, parse=parse)
    except DamagedFile as damage:
        what = shape.__name__.lower()
        fix = f"Pass a {what} saved with `-o json`."
        raise RightsizerError(f"{path} is not a {what}: {damage}.", fix) from damage


def load_document(
    text: str,
    shape: type[Document],
    path: Path,
    *,
    version_field: str = "schema_version",
    parse: Callable[[str], Any] = orjson.loads,
) -> Document:
    """Parses, migrates and validates any versioned JSON. Raises DamagedFile or NewerFormat."""
    if (objects := text.count("{") + text.count("[")) > max(len(text), MIB) // _LEAST_BYTES_PER_OBJECT:
        raise DamagedFile(f"it has {objects:,} objects with next to nothing in them")
    try:
        content = parse(text)
    except (ValueError, RecursionError) as error:
        where = f" at line {error.lineno} ({error.msg})" if isinstance(error, json.JSONDecodeError) else ""
        raise DamagedFile(f"it is not JSON{where}") from error
    if (version := dig(content, version_field)) is None:
        raise NoVersion(f"it has no {version_field}")
    if not isinstance(version, int):
        raise DamagedFile(f"its {version_field} is not a whole number")
    content = upgraded(content, version, str(path))
    try:
        return shape.model_validate(with_model_servers(content) if shape is Report else content)
    except ValidationError as error:
        raise DamagedFile(first_problem(error)) from error
