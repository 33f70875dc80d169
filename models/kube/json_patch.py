"""The difference between two documents, as a JSON Patch."""

from collections.abc import Iterator
from typing import Any

from models.values import Json


def json_patch(before: Any, after: Any, pointer: str = "") -> Iterator[Json]:
    """Yields the operations that turn one document into the other, touching only what differs."""
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            path = f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"
            if key not in after:
                yield {"op": "remove", "path": path}
            elif key not in before:
                yield {"op": "add", "path": path, "value": after[key]}
            else:
                yield from json_patch(before[key], after[key], path)
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, (old, new) in enumerate(zip(before, after, strict=True)):
            yield from json_patch(old, new, f"{pointer}/{index}")
    else:
        yield {"op": "replace", "path": pointer, "value": after}
