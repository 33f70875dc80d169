"""YAML or JSON as a tree that remembers where each value stands in the text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import yaml

from models.resize.edits import Edit
from recommender.formats.yaml_text import Plain

MAX_MIB = 8
MAX_DEPTH = 100
MAX_VALUES = 2_000_000
"""In one file, with each alias counted as all that it stands for."""

MERGE_KEY = "<<"
_NULLS = ("", "~", "null", "Null", "NULL")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# JSON allows these and libyaml does not. They are masked with as many characters, so positions hold.
_SURROGATE = re.compile(r"(?<=\\u)[dD][89a-fA-F](?=[0-9a-fA-F]{2})")
# YAML 1.1 takes the first three for line breaks, and the parser refuses the rest.
_ODD = re.compile("[\x85\u2028\u2029\x7f-\x9f]")


class Number(Plain):
    """A plain value that has no quotes in JSON either, where a quantity has them."""


class UnreadableError(Exception):
    """Its arguments say what is wrong and where, to follow the file's name, and how to fix it."""


@dataclass(eq=False, slots=True)
class Tree:
    kind: Literal["scalar", "map", "list", "alias"]
    start: int  # of its anchor or tag, if it has one
    end: int
    value: Any = None  # as plain data; an alias shares its target's
    style: str = ""  # of a scalar: a quote, | or >
    flow: bool = False
    anchor: str | None = None
    target: "Tree | None" = None
    children: list["Tree"] = field(default_factory=list)  # of a map: key, value, key, value
    size: int = 1
    depth: int = 0

    @property
    def pairs(self) -> list[tuple["Tree", "Tree"]]:
        return list(zip(self.children[::2], self.children[1::2], strict=True))

    def walk(self) -> Iterator["Tree"]:
        yield self
        for child in self.children:
            yield from child.walk()


def is_merge(key: Tree) -> bool:
    return key.value == MERGE_KEY and isinstance(key.value, Plain)


def inherited(sources: Any) -> dict[Any, Any]:
    """Returns what a merge key brings in. Of several maps, the first wins."""
    merged: dict[Any, Any] = {}
    for source in sources if isinstance(sources, list) else [sources]:
        if isinstance(source, dict):
            merged |= {key: value for key, value in source.items() if key not in merged}
    return merged


def parse(text: str) -> list[Tree]:
    """Parses one tree for each document. The text must not start with a byte-order mark."""
    masked = _ODD.sub("\ufffd", _SURROGATE.sub("ff", text))
    try:
        return _Builder(masked).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        templated = "{{" in text
        fix = "For a Helm chart, change its values, or patch what `helm template` prints."
        raise UnreadableError(
            f"line {line}, is not YAML or JSON: {error.problem}", fix if templated else "Correct that line."
        ) from error
    except yaml.YAMLError as error:
        raise UnreadableError(
            "has control characters, so it is not YAML or JSON", "Check the path."
        ) from error


class _Builder:
    """Builds trees from the parser's events, so that it can stop at a limit before the work is done."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._open: list[Tree] = []
        self._anchors: dict[str, Tree] = {}
        self._roots: list[Tree] = []
        self._values = 0

    def documents(self) -> list[Tree]:
        for event in yaml.parse(self._text, Loader=_LOADER):
            assert event.start_mark is not None and event.end_mark is not None
            start, end = event.start_mark.index, event.end_mark.index
            if isinstance(event, yaml.ScalarEvent):
                style = event.style or ""
                untyped = not style and event.tag != "tag:yaml.org,2002:str"
                value: str | None = event.value
                if untyped:
                    value = None if value in _NULLS else Plain(value)
                self._add(Tree("scalar", start, end, value, style, anchor=event.anchor))
            elif isinstance(event, yaml.AliasEvent):
                self._add(self._alias(event.anchor or "", start, end))
            elif isinstance(event, yaml.CollectionStartEvent):
                kind: Literal["map", "list"] = "map" if isinstance(event, yaml.MappingStartEvent) else "list"
                self._open.append(Tree(kind, start, end, flow=bool(event.flow_style), anchor=event.anchor))
                self._anchors.pop(event.anchor or "", None)
                self._check(start, len(self._open))
            elif isinstance(event, yaml.CollectionEndEvent):
                self._add(self._close(self._open.pop(), end))
        return self._roots

    def _alias(self, name: str, start: int, end: int) -> Tree:
        target = self._anchors.get(name)
        if target is None:
            raise self._error(
                start, f"has the alias *{name} before the end of its anchor", "Define it first."
            )
        self._values += target.size
        self._check(start, len(self._open) + target.depth)
        return Tree("alias", start, end, target.value, target=target, size=target.size, depth=target.depth)

    def _close(self, tree: Tree, end: int) -> Tree:
        children = tree.children
        tree.end = end if tree.flow else children[-1].end
        tree.size += sum(child.size for child in children)
        tree.depth = 1 + max((child.depth for child in children), default=0)
        if tree.kind == "list":
            tree.value = [child.value for child in children]
            return tree
        tree.value = {}
        for key, value in tree.pairs:
            if isinstance(key.value, dict | list):
                fix = "If it is a template, fill it in first."
                raise self._error(key.start, "has a key that is not text", fix)
            if is_merge(key):
                tree.value = inherited(value.value) | tree.value
            else:
                tree.value[key.value] = value.value
        return tree

    def _add(self, tree: Tree) -> None:
        self._values += 1
        self._check(tree.start, 0)
        if tree.anchor:
            self._anchors[tree.anchor] = tree
        if self._open:
            self._open[-1].children.append(tree)
        else:
            self._roots.append(tree)
            self._anchors.clear()

    def _check(self, position: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(position, f"is nested more than {MAX_DEPTH} deep", "Check the file.")
        if self._values > MAX_VALUES:
            problem = f"passes the limit of {MAX_VALUES:,} values, with its aliases expanded"
            raise self._error(position, problem, "Check its aliases, or split it.")

    def _error(self, position: int, problem: str, fix: str) -> UnreadableError:
        line = self._text.count("\n", 0, position) + 1
        return UnreadableError(f"line {line}, {problem}", fix)


def unshared(value: Any) -> Any:
    """Returns a copy in which no two places are the same object, as they are after an alias."""
    if isinstance(value, dict):
        return {key: unshared(item) for key, item in value.items()}
    return [unshared(item) for item in value] if isinstance(value, list) else value


def manifest_value(edit: Edit) -> str | None:
    """Returns an edit's value to write: a quantity without quotes, an annotation or label as text."""
    if edit.after is None:
        return None
    if edit.area == "field" and isinstance(edit.after, int):
        return Number(edit.after)
    return Plain(edit.after) if edit.area in ("requests", "limits") else str(edit.after)


def list_key(kind: object) -> str | None:
    """Returns the key under which a List, or an OpenShift Template, holds its objects."""
    return "items" if str(kind).endswith("List") else "objects" if kind == "Template" else None
