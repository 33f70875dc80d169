"""Plain data as YAML or JSON text, for the parts of a manifest that have to be written anew."""

import json
import re
from typing import Any

from recommender.patching.trees import Plain

_SAFE_PLAIN = re.compile(r"-?[\w./+][\w./+-]*", re.ASCII)
_SAFE_TEXT = re.compile(r"[A-Za-z/][\w./+~-]*", re.ASCII)
_NOT_TEXT = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"}
_JSON_LITERAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false")


def scalar(value: str | None, quote: str = "", as_json: bool = False) -> str:
    """Text stays text: it is quoted wherever a reader of YAML 1.1 could take it for something else."""
    if value is None:
        return "null"
    if as_json:
        bare = isinstance(value, Plain) and bool(_JSON_LITERAL.fullmatch(value))
    elif isinstance(value, Plain):
        bare = bool(_SAFE_PLAIN.fullmatch(value))
    else:
        bare = bool(_SAFE_TEXT.fullmatch(value)) and value.lower() not in _NOT_TEXT
    if bare and not quote:
        return value
    if quote == "'" and value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    return '"' + "".join(_escaped(character) for character in value) + '"'


def _escaped(character: str) -> str:
    if ord(character) > 0xFFFF:  # YAML has no surrogate pairs
        return character
    return json.dumps(character, ensure_ascii=not character.isprintable())[1:-1]


def flow(value: Any, as_json: bool = False, step: str | None = None, indent: str = "") -> str:
    """On one line or, given the `step` of indentation, on several."""
    if not isinstance(value, dict | list):
        return scalar(value, as_json=as_json)
    inner = indent + (step or "")
    if isinstance(value, dict):
        brackets, items = "{}", [flow_entry(key, each, as_json, step, inner) for key, each in value.items()]
    else:
        brackets, items = "[]", [flow(each, as_json, step, inner) for each in value]
    if step is None or not items:
        return brackets[0] + ", ".join(items) + brackets[1]
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{brackets[1]}"


def flow_entry(key: Any, value: Any, as_json: bool, step: str | None, indent: str) -> str:
    name = scalar(key, '"' if as_json else "")
    return f"{name}: {flow(value, as_json, step, indent)}"


def is_block(value: Any) -> bool:
    return isinstance(value, dict | list) and bool(value)


def block(value: Any, step: str = "  ") -> list[str]:
    """The lines of a value in block style, not yet indented."""
    if not is_block(value):
        return [flow(value)]
    lines = []
    if isinstance(value, list):
        for item in value:
            first, *rest = block(item, step)
            lines += [f"- {first}", *(f"  {line}" for line in rest)]
        return lines
    for key, each in value.items():
        if is_block(each):
            lines += [f"{scalar(key)}:", *(step + line for line in block(each, step))]
        else:
            lines.append(f"{scalar(key)}: {flow(each)}")
    return lines
