"""Reads a duration as people write it in flags, settings and annotations."""

import re

MAX_WINDOW_DAYS = 1100
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,6})?"
_DURATION_PART = f"({_NUMBER})([smhdw])"


def parse_duration(text: object) -> float:
    """Returns the seconds in `90d`, `36h` or `1h30m`, or raises ValueError."""
    spelt = str(text).strip().lower()
    if not re.fullmatch(f"(?:{_DURATION_PART})+", spelt):
        raise ValueError("give a duration with its unit, such as 30m, 36h or 90d")
    seconds = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_DURATION_PART, spelt))
    if not 0 < seconds <= MAX_WINDOW_DAYS * 86400:
        raise ValueError(f"give a duration above zero and up to {MAX_WINDOW_DAYS}d")
    return seconds


def parse_latency(text: object) -> float:
    """Returns the seconds in `500ms` or `2.5s`, or raises ValueError. `500m` is more likely a slip."""
    found = re.fullmatch(rf"({_NUMBER}) ?(m?)s", str(text).strip().lower())
    if not (found and float(found[1])):
        raise ValueError("give a time above zero in ms or s, such as 500ms or 2.5s")
    return float(found[1]) / (1000 if found[2] else 1)
