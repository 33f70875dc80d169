"""Opens documents: reports, plans and a store's records in JSON, and settings and prices in TOML."""

import json
import re
import tomllib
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
from models.values import dig
from models.versions import upgraded

MAX_DOCUMENT_MIB = 512
MAX_TOML_DEPTH = 32

# Parsed, an object or array takes up to 250 bytes. Reports have one for each 40 bytes of text or more.
_LEAST_BYTES_PER_OBJECT = 10
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_DOTTED_KEY = re.compile(rf"\.(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{MAX_TOML_DEPTH}}}")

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


def read_toml(path: Path) -> dict[str, Any]:
    """Reads a TOML file. It refuses nesting past MAX_TOML_DEPTH, and integers past TOML's own 64 bits."""
    text, fix = read_text(path), "Check that it is the right file."
    try:
        if _LONG_DOTTED_KEY.search(text):  # tomllib's memory grows with the square of such a key's length
            raise RecursionError
        content = tomllib.loads(text)
        _check_toml_limits(content, MAX_TOML_DEPTH)
    except tomllib.TOMLDecodeError as error:
        raise RightsizerError(f"{path} is not valid TOML: {error}.", "Correct that line.") from error
    except RecursionError as error:
        raise RightsizerError(f"{path} is nested too deeply: over {MAX_TOML_DEPTH} levels.", fix) from error
    except ValueError as error:  # int() raises it too, past 4,300 digits
        raise RightsizerError(f"{path} has an integer that is too large: over 64 bits.", fix) from error
    return content


def _check_toml_limits(value: object, levels_left: int) -> None:
    if levels_left < 0:
        raise RecursionError
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_toml_limits(inner, levels_left - 1)


def first_problem(error: ValidationError) -> str:
    """Says where the first problem is and what it is, without the value, which may be a secret."""
    problem = error.errors()[0]
    where = ".".join(str(part) for part in problem["loc"])
    what = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{where}: {what.removeprefix('Value error, ')}".lstrip(": ")
