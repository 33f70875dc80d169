"""The annotations by which an owner opts a workload out of advice, or in to automatic changes."""

from collections.abc import Iterable

from models.values import Json, dig

IGNORE_ANNOTATION = "gpu-rightsizer/ignore"
APPLY_ANNOTATION = "gpu-rightsizer/apply"


def is_opted_out(documents: Iterable[Json | None]) -> bool:
    """Whether any of them says so: a workload, its pod templates and pods, or its namespace."""
    return any(_is_true(document, IGNORE_ANNOTATION) for document in documents)


def is_opted_in(document: Json) -> bool:
    return _is_true(document, APPLY_ANNOTATION)


def _is_true(document: Json | None, annotation: str) -> bool:
    # A manifest may hold YAML's own `true`, and a person may leave a space.
    return str(dig(document, "metadata", "annotations", annotation)).strip().lower() == "true"
