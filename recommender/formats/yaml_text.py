"""Writes JSON-like data as YAML that YAML 1.1 and 1.2 readers both read back unchanged.

It writes whole reports, and the parts of a manifest (YAML or JSON) that a patch has to write anew.
PyYAML leaves `1e3` and `0o7` bare, which a 1.2 reader takes for numbers, and is slow on a large report.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

_BARE_TEXT = re.compile(r"[A-Za-z/][\w./+~-]*(?: [\w./+%()-]+)*", re.ASCII)
_NOT_TEXT = {"y", "n", "yes", "no", "on", "off", "true", "false", "null", "nan", "inf"}
_BARE_IN_YAML = re.compile(r"-?[\w./+][\w./+-]*", re.ASCII)
_BARE_IN_JSON = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false")
_NOT_ASCII = re.compile(r"[^\n -~]")
_NOT_ASCII_IN_16_BITS = re.compile("[\x7f-\uffff]")  # JSON and YAML share no escape for the rest
_LONGEST_SIMPLE_KEY = 1000  # readers stop looking for the colon after 1,024 characters


class Plain(str):
    """A scalar without quotes, which may be a number or a boolean. Any other `str` is text."""


def to_yaml(data: Any) -> str:
    """Writes a whole document, in ASCII."""
    return _ascii("\n".join(_lines(data, "", "  ", ""))) + "\n"


def block(value: Any, step: str = "  ") -> list[str]:
    """Writes the lines of a value in block style, with each level indented by `step`."""
    return list(_lines(value, "", step, step))


def is_block(value: Any) -> bool:
    return isinstance(value, dict | list) and bool(value)


def _lines(value: Any, indent: str, step: str, list_step: str) -> Iterator[str]:
    if not is_block(value):
        yield indent + flow(value)
    elif isinstance(value, list):
        for item in value:
            lines = _lines(item, indent + "  ", step, list_step)
            yield f"{indent}- {next(lines).lstrip()}"
            yield from lines
    else:
        for key, item in value.items():
            name = scalar(key)
            if len(_ascii(name)) > _LONGEST_SIMPLE_KEY:
                yield f"{indent}? {name}"
                name = ""
            if is_block(item):
                yield f"{indent}{name}:"
                yield from _lines(
                    item, indent + (list_step if isinstance(item, list) else step), step, list_step
                )
            else:
                yield f"{indent}{name}: {flow(item)}"


def flow(value: Any, as_json: bool = False, step: str | None = None, indent: str = "") -> str:
    """Writes a value in flow style: on one line or, given the `step` of indentation, on several."""
    if not isinstance(value, dict | list):
        return scalar(value, as_json=as_json)
    inner = indent + (step or "")
    if isinstance(value, dict):
        brackets, items = "{}", [flow_entry(key, item, as_json, step, inner) for key, item in value.items()]
    else:
        brackets, items = "[]", [flow(item, as_json, step, inner) for item in value]
    if step is None or not items:
        return brackets[0] + ", ".join(items) + brackets[1]
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{brackets[1]}"


def flow_entry(key: Any, value: Any, as_json: bool, step: str | None, indent: str) -> str:
    name = scalar(key, '"' if as_json else "")
    return f"{name}: {flow(value, as_json, step, indent)}"


def scalar(value: str | float | None, quote: str = "", as_json: bool = False) -> str:
    """Writes one value. Text is quoted wherever a reader could take it for something else."""
    if not isinstance(value, str):
        literal = "null" if value is None else str(value).lower()
        needs_point = isinstance(value, float) and "." not in literal  # YAML 1.1 reads 1e-07 as text
        return literal.replace("e", ".0e") if needs_point else literal
    if isinstance(value, Plain):
        bare = bool((_BARE_IN_JSON if as_json else _BARE_IN_YAML).fullmatch(value))
    else:
        bare = not as_json and bool(_BARE_TEXT.fullmatch(value)) and value.lower() not in _NOT_TEXT
    if bare and not quote:
        return value
    if quote == "'" and value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    quoted = json.dumps(value, ensure_ascii=False)
    return _NOT_ASCII_IN_16_BITS.sub(
        lambda found: found[0] if found[0].isprintable() else _escape(found), quoted
    )


def _ascii(text: str) -> str:
    """Escapes what is not ASCII. That is safe, since `scalar` writes it only between double quotes."""
    return text if text.isascii() else _NOT_ASCII.sub(_escape, text)


def _escape(found: re.Match[str]) -> str:
    point = ord(found[0])
    return f"\\u{point:04x}" if point <= 0xFFFF else f"\\U{point:08x}"
