"""Kubernetes quantity strings, parsed strictly and written as a person would type them.

The client library's parser accepts `NaN`, `-1` and `1K`, and takes a quarter of a second to import.
"""

import math
import re
from decimal import Decimal

MIB = 1024**2
GIB = 1024**3

_QUANTITY = re.compile(
    r"\+?([0-9]{1,24}\.?[0-9]{0,24}|\.[0-9]{1,24})([eE][+-]?[0-9]{1,2}|[KMGTPE]i|[numkMGTPE])?"
)
_POWERS_OF_TEN = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}


def parse_quantity(text: object) -> Decimal:
    """Returns the exact value of a quantity such as `300m`, `1.5Gi` or `129e6`. Raises ValueError."""
    match = _QUANTITY.fullmatch(str(text).strip())
    if not match:
        raise ValueError(f"{str(text)[:40]!r} is not a Kubernetes quantity such as 500m or 2Gi")
    number, suffix = Decimal(match[1]), match[2] or ""
    if suffix.endswith("i"):
        return number * (1 << 10 * ("KMGTPE".index(suffix[0]) + 1))
    return number.scaleb(_POWERS_OF_TEN[suffix] if suffix in _POWERS_OF_TEN else int(suffix[1:]))


def parse_cores(text: object) -> float:
    return float(parse_quantity(text))


def parse_bytes(text: object) -> int:
    """Reads a quantity as whole bytes, rounded up as the kubelet does."""
    return math.ceil(parse_quantity(text))


def format_cores(cores: float) -> str:
    """Writes cores as `2` or `1500m`, rounded up to a millicore."""
    millicores = math.ceil(round(cores * 1000, 6))
    return str(millicores // 1000) if millicores % 1000 == 0 else f"{millicores}m"


def format_bytes(size_bytes: int) -> str:
    """Writes the exact quantity, in the largest binary unit that divides it."""
    for suffix, unit in (("Ti", 1024 * GIB), ("Gi", GIB), ("Mi", MIB), ("Ki", 1024)):
        if size_bytes and size_bytes % unit == 0:
            return f"{size_bytes // unit}{suffix}"
    return str(size_bytes)


def describe_bytes(size_bytes: float) -> str:
    """Writes a short, rounded form for people, such as `780Mi` or `3.5Gi`."""
    if size_bytes >= GIB:
        return f"{round(size_bytes / GIB, 2 if size_bytes < 10 * GIB else 1):g}Gi"
    return f"{round(size_bytes / MIB, 0 if size_bytes >= 10 * MIB else 1):g}Mi"
