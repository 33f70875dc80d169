"""The base of every value that is written to a versioned JSON document."""

from typing import Any

from pydantic import BaseModel, ConfigDict

Json = dict[str, Any]
"""A Kubernetes object, or a part of one, as the API server sends it."""


class Value(BaseModel):
    """Immutable. Unknown fields are ignored, so that a document with later additions still opens."""

    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, defer_build=True, allow_inf_nan=False
    )


def dig(document: Any, *path: str | int) -> Any:
    """The value at a path of keys and indexes, or None where any part of the path is missing."""
    for part in path:
        if isinstance(document, dict):
            document = document.get(part)
        elif isinstance(document, list) and isinstance(part, int) and part < len(document):
            document = document[part]
        else:
            return None
    return document
