"""The base of every value that is written to a versioned JSON document."""

from typing import Any

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError

Json = dict[str, Any]
"""A Kubernetes object, or a part of one, as the API server sends it."""


class Value(BaseModel):
    """Immutable. Unknown fields are ignored, so that a document with later additions still opens."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema


def _stop_at_first_error(schema: Any) -> None:
    """Makes collections fail fast. Otherwise a million bad entries cost gigabytes of error messages."""
    if isinstance(schema, dict):
        if schema.get("type") in ("tuple", "list", "dict"):
            schema["fail_fast"] = True
        inner = [schema.get(key) for key in ("schema", "items_schema", "values_schema")]
        fields = schema["fields"].values() if schema.get("type") == "model-fields" else ()
        for part in (*inner, *fields):
            _stop_at_first_error(part)


def as_list(value: object) -> list[Any]:
    """Returns a list as it is, and anything else as an empty one, since a manifest may hold any shape."""
    return value if isinstance(value, list) else []


def dig(document: Any, *path: str | int) -> Any:
    """Returns the value at a path of keys and indexes, or None where any part of the path is missing."""
    for part in path:
        if isinstance(document, dict):
            document = document.get(part)
        elif isinstance(document, list) and isinstance(part, int) and part < len(document):
            document = document[part]
        else:
            return None
    return document


def put(document: Json, path: tuple[str | int, ...], value: Any) -> None:
    """Sets a value, making the blocks around it. None removes it."""
    if value is None:
        if isinstance(block := dig(document, *path[:-1]), dict):
            block.pop(path[-1], None)
        return
    node: Any = document
    for part in path[:-1]:
        if dig(node, part) is None:
            node[part] = {}
        node = node[part]
    node[path[-1]] = value


def first_problem(error: ValidationError) -> str:
    """Says where the first problem is and what it is, without the value, which may be a secret."""
    problem = error.errors()[0]
    where = ".".join(str(part) for part in problem["loc"])
    what = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{where}: {what.removeprefix('Value error, ')}".lstrip(": ")
