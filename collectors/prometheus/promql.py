"""Spells values for PromQL, so that no name or label can change what a query means."""

import json
import re
from collections.abc import Iterable

_SPECIAL = re.compile(r"([\\.+*?()|\[\]{}^$])")


def matcher(label: str, operator: str, value: str) -> str:
    return f"{label}{operator}{json.dumps(value, ensure_ascii=False)}"


def one_of(values: Iterable[str]) -> str:
    """Returns a pattern of literals, which servers answer from their index."""
    return "|".join(_SPECIAL.sub(r"\\\1", value) for value in sorted(values))


def duration(seconds: float) -> str:
    whole = max(round(seconds), 1)
    return f"{whole // 60}m" if whole % 60 == 0 else f"{whole}s"


def half_open(seconds: float) -> str:
    """Returns a range without its left end. Prometheus 2 would count a sample there in two buckets."""
    minutes, rest = divmod(max(round(seconds), 1) - 1, 60)
    return f"{minutes}m{rest}s999ms"
