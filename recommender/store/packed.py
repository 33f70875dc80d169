"""A versioned document as gzipped JSON: what `-o json` prints, with gzip's checksum."""

import gzip
import io
import zlib
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from collectors.documents import MAX_DOCUMENT_MIB, first_problem
from models.quantities import MIB
from recommender.store.folders import Damaged, newer_format, read_file

Document = TypeVar("Document", bound=BaseModel)


def pack(document: BaseModel) -> bytes:
    return gzip.compress(document.model_dump_json().encode(), compresslevel=3, mtime=0)


def unzip(path: Path) -> bytes | None:
    """None if there is no such file. Raises Damaged."""
    data = read_file(path, MAX_DOCUMENT_MIB)
    if data is None:
        return None
    chunks = []
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while chunk := file.read(MIB):
                chunks.append(chunk)
                if len(chunks) > MAX_DOCUMENT_MIB:
                    raise Damaged(f"it unpacks to more than {MAX_DOCUMENT_MIB} MiB")
    except (OSError, EOFError, zlib.error) as error:
        raise Damaged("it is not a whole gzip file") from error
    if not chunks:
        raise Damaged("it is empty")
    return b"".join(chunks)


def unpack(path: Path, shape: type[Document]) -> Document | None:
    """None if there is no such file. Raises Damaged."""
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
        raise Damaged(first_problem(error)) from error
