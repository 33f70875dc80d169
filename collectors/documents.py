"""Opens the documents that users hand us: saved reports and plans in JSON, settings and prices in TOML."""

import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from collectors.text_files import read_text
from models.errors import RightsizerError
from models.quantities import MIB

MAX_DOCUMENT_MIB = 512
MAX_TOML_DEPTH = 32

# Parsed, an object or array takes up to 250 bytes. Reports have one for each 40 bytes of text or more.
_LEAST_BYTES_PER_OBJECT = 10
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_DOTTED_KEY = re.compile(rf"\.(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{MAX_TOML_DEPTH}}}")

Document = TypeVar("Document", bound=BaseModel)


def read_document(path: Path, shape: type[Document]) -> Document:
    """A Report, Plan or other versioned JSON document."""
    what = shape.__name__.lower()
    fix = f"Pass a {what} saved with `-o json`."
    text = read_text(path, MAX_DOCUMENT_MIB)
    if (objects := text.count("{") + text.count("[")) > max(len(text), MIB) // _LEAST_BYTES_PER_OBJECT:
        raise RightsizerError(
            f"{path} is not a {what}: it has {objects:,} objects with next to nothing in them.", fix
        )
    try:
        content = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise RightsizerError(f"{path}, line {error.lineno}, is not JSON: {error.msg}.", fix) from error
    version = content.get("schema_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise RightsizerError(f"{path} is not a {what}: it has no schema_version.", fix)
    if version > shape.model_fields["schema_version"].default:
        raise RightsizerError(
            f"{path} has schema_version {version}, which is newer than this release.",
            "Upgrade gpu-rightsizer to open it.",
        )
    try:
        return shape.model_validate(content)
    except ValidationError as error:
        raise RightsizerError(f"{path} is not a {what}: {first_problem(error)}.", fix) from error


def read_toml(path: Path) -> dict[str, Any]:
    """Refuses nesting past MAX_TOML_DEPTH, and integers past TOML's own 64 bits."""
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
    """Where and what, without the value, which may be a secret."""
    problem = error.errors()[0]
    where = ".".join(str(part) for part in problem["loc"])
    what = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{where}: {what.removeprefix('Value error, ')}".lstrip(": ")
