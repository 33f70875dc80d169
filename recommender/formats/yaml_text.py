"""Writes JSON-like data as YAML that YAML 1.1 and 1.2 readers both read back unchanged.

PyYAML leaves `1e3` and `0o7` bare, which a 1.2 reader takes for numbers, and is slow on a large report.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

_PLAIN = re.compile(r"[A-Za-z][A-Za-z0-9_./+-]*(?:,? [A-Za-z0-9_./+%()-]+)*")
_WORDS = {"y", "n", "yes", "no", "on", "off", "true", "false", "null", "nan", "inf"}
_NOT_ASCII = re.compile(r"[^ -~]")
_LONGEST_SIMPLE_KEY = 1000  # readers stop looking for the colon after 1,024 characters


def to_yaml(data: Any) -> str:
    return "\n".join(_lines(data, "") if _nested(data) else [_scalar(data)]) + "\n"


def _nested(value: Any) -> bool:
    return isinstance(value, dict | list) and bool(value)


def _lines(data: Any, indent: str) -> Iterator[str]:
    if isinstance(data, list):
        for item in data:
            lines = _lines(item, indent + "  ") if _nested(item) else iter([_scalar(item)])
            yield f"{indent}- {next(lines).lstrip()}"
            yield from lines
        return
    for key, value in data.items():
        name = _scalar(key)
        if len(name) > _LONGEST_SIMPLE_KEY:
            name = f"? {name}\n{indent}"
        if _nested(value):
            yield f"{indent}{name}:"
            yield from _lines(value, indent if isinstance(value, list) else indent + "  ")
        else:
            yield f"{indent}{name}: {_scalar(value)}"


def _scalar(value: Any) -> str:
    if isinstance(value, str):
        if _PLAIN.fullmatch(value) and value.lower() not in _WORDS:
            return value
        return _NOT_ASCII.sub(_escape, json.dumps(value, ensure_ascii=False))
    if isinstance(value, float):
        spelt = repr(value)
        return spelt if "." in spelt else spelt.replace("e", ".0e")  # YAML 1.1 needs the point
    return "null" if value is None else str(value).lower()


def _escape(found: re.Match[str]) -> str:
    point = ord(found[0])
    return f"\\u{point:04x}" if point <= 0xFFFF else f"\\U{point:08x}"
