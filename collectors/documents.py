"""Opens the documents that users hand us: saved reports and plans in JSON, settings and prices in TOML."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from collectors.text_files import read_text
from models.errors import RightsizerError

MAX_DOCUMENT_MIB = 512

Document = TypeVar("Document", bound=BaseModel)


def read_document(path: Path, shape: type[Document]) -> Document:
    """A Report, Plan or other versioned JSON document."""
    what = shape.__name__.lower()
    fix = f"Pass a {what} saved with `-o json`."
    try:
        content = orjson.loads(read_text(path, MAX_DOCUMENT_MIB))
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
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise RightsizerError(f"{path} is not valid TOML: {error}.", "Correct that line.") from error
    except RecursionError as error:
        raise RightsizerError(f"{path} is nested too deeply.", "Check that it is the right file.") from error


def first_problem(error: ValidationError) -> str:
    """Where and what, without the value, which may be a secret."""
    problem = error.errors()[0]
    where = ".".join(str(part) for part in problem["loc"])
    what = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{where}: {what.removeprefix('Value error, ')}".lstrip(": ")
