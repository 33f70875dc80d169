"""A versioned document as gzipped JSON: what `-o json` prints, with gzip's checksum."""

import gzip
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from collectors.documents import MAX_DOCUMENT_MIB, first_problem
from collectors.text_files import gunzip
from recommender.store.folders import DamagedFile, newer_format, read_file

Document = TypeVar("Document", bound=BaseModel)


def pack(document: BaseModel) -> bytes:
    return gzip.compress(document.model_dump_json().encode(), compresslevel=3, mtime=0)


def unzip(path: Path) -> bytes | None:
    """The file's JSON; None if there is no such file. Raises DamagedFile."""
    data = read_file(path, MAX_DOCUMENT_MIB)
    try:
        return None if data is None else gunzip(data, MAX_DOCUMENT_MIB)
    except ValueError as error:
        raise DamagedFile(str(error)) from error


def unpack(path: Path, shape: type[Document]) -> Document | None:
    """The file's document; None if there is no such file. Raises DamagedFile."""
    text = unzip(path)
    if text is None:
        return None
    try:
        return shape.model_validate_json(text)
    except ValidationError as error:
        for problem in error.errors():
            version = problem["input"] if problem["loc"] == ("schema_version",) else None
            if isinstance(version, int) and version > shape.model_fields["schema_version"].default:
                raise newer_format(path, version) from None
        raise DamagedFile(first_problem(error)) from error
