"""Edits a text so that it parses to the wanted data, touching only the values that differ.

An anchor is edited where it stands. An alias stays if it then still means what is wanted in its own
place; if not, it is written out, so that one container's new size never reaches another.
"""

import difflib
import re
from collections.abc import Sequence
from typing import Any

from models.devices.nvidia import is_gpu_key
from models.values import Json
from recommender.formats import yaml_text
from recommender.formats.yaml_text import Plain
from recommender.patching.trees import Number, Tree, inherited, is_merge, list_key, parse

Pair = tuple[Tree, Tree]

_GONE = object()
_GAP = re.compile(r"(?:\s+|#[^\r\n]*)*")
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_WORD = re.compile(r"[\w.-]+|\S", re.ASCII)
_NEEDS_NO_ESCAPE = re.compile(r"[\w.= -]+", re.ASCII)
_MOST_WORDS = 2000  # the comparison takes quadratic time
_NEW_OBJECT_INDENT = "  "


def rewrite(text: str, trees: Sequence[Tree], wanted: Sequence[Any]) -> str | None:
    """Edits the text to parse to `wanted`, the data of each document. Returns None if it cannot."""
    splicer = _Splicer(text)
    for tree, data in zip(trees, wanted, strict=True):
        if tree.value != data:
            splicer.document(tree, data)
    result = splicer.result()
    return result if result == text or [tree.value for tree in parse(result)] == list(wanted) else None


class _Splicer:
    def __init__(self, text: str) -> None:
        self._text = text
        self._edits: list[tuple[int, int, str]] = []
        self._anchored: dict[Tree, Any] = {}  # what each edited anchor now stands for
        self._json = False
        self._step = "  "

    def document(self, tree: Tree, data: Any) -> None:
        quoted = tree.kind == "list" or tree.children[0].style == '"'
        self._json = tree.flow and quoted and not any(node.anchor for node in tree.walk())
        nested = (pair for node in tree.walk() if node.kind == "map" and not node.flow for pair in node.pairs)
        steps = (
            self._column(value.children[0].start) - self._column(key.start)
            for key, value in nested
            if value.kind == "map" and not value.flow
        )
        self._step = " " * max(next(steps, 2), 1)
        self._visit(tree, data, None, tree.flow)

    def result(self) -> str:
        pieces, position = [], 0
        for start, end, new in sorted(self._edits, key=lambda edit: edit[:2]):
            pieces += [
                self._text[position:start],
                new.replace("\n", self._newline(start)) if "\n" in new else new,
            ]
            position = max(position, end)
        return "".join([*pieces, self._text[position:]])

    def _visit(self, tree: Tree, data: Any, key: Tree | None, flow: bool) -> None:
        """Edits one tree to mean `data`. It is the value of `key`, and stands inside brackets if `flow`."""
        if tree.anchor:
            self._anchored[tree] = data
        if tree.kind == "map" and isinstance(data, dict) and tree.children:
            self._map(tree, data)
        elif tree.kind == "list" and isinstance(data, list) and len(data) == len(tree.children):
            for child, item in zip(tree.children, data, strict=True):
                self._visit(child, item, None, tree.flow)
        elif tree.kind == "list" and _has_one_more_word(tree, data):
            self._append(tree, data)
        elif self._now(tree) != data:
            self._replace(tree, data, key, flow)

    def _append(self, tree: Tree, data: list[Any]) -> None:
        """Adds the last item, and so keeps the comments and quotes of a list of arguments."""
        for child, item in zip(tree.children, data, strict=False):
            self._visit(child, item, None, tree.flow)
        last = tree.children[-1]
        new = yaml_text.scalar(data[-1], last.style if last.style in ("'", '"') else "")
        if tree.flow:
            indent = self._indent(last.start)
            self._edits.append((last.end, last.end, (", " if indent is None else f",\n{indent}") + new))
        else:
            line = self._text[self._line_start(last.start) : last.start]
            self._add_lines(last.end, [f"- {new}"], " " * (len(line) - len(line.lstrip())))

    def _now(self, tree: Tree) -> Any:
        return self._anchored.get(tree.target, tree.value) if tree.target else tree.value

    def _forget(self, *trees: Tree) -> None:
        self._anchored.update((node, _GONE) for tree in trees for node in tree.walk() if node.anchor)

    def _replace(self, tree: Tree, data: Any, key: Tree | None, flow: bool) -> None:
        self._forget(*tree.children)
        anchor = f"&{tree.anchor} " if tree.anchor else ""
        start, end = tree.start, self._end(tree)
        if tree.kind == "scalar" and (kept := _edited_in_place(self._text[start:end], tree.value, data)):
            self._edits += ((start + first, start + last, new) for first, last, new in kept)
        elif flow or not yaml_text.is_block(data):
            if tree.kind == "scalar" and isinstance(data, str):
                quote = tree.style if tree.style in ("'", '"') else ""
                number = isinstance(tree.value, Plain) and data.isdecimal()
                quote, number = ("", True) if isinstance(data, Number) else (quote, number)
                new = yaml_text.scalar(data, quote or ('"' if self._json and not number else ""))
            else:
                indent = self._indent(key.start) if key else None
                step = self._step if self._json and indent is not None else None
                new = yaml_text.flow(self._typed(data), self._json, step, indent or "")
            self._edits.append((start, end, (" " if start == end else "") + anchor + new))
        elif key is None:
            lines = ([anchor.strip()] if anchor else []) + yaml_text.block(data, self._step)
            self._edits.append((start, end, ("\n" + " " * self._column(start)).join(lines)))
        else:
            while not anchor and self._text[start - 1] in " \t":
                start -= 1
            self._edits.append((start, end, anchor.strip()))
            self._add_lines(
                end, yaml_text.block(data, self._step), " " * self._column(key.start) + self._step
            )

    def _map(self, tree: Tree, data: dict[Any, Any]) -> None:
        last = {key.value: key for key, _ in tree.pairs}
        kept: list[Pair] = []
        dropped: list[Pair] = []
        base: dict[Any, Any] = {}
        added = [name for name in data if name not in tree.value]
        own = set()
        for key, value in tree.pairs:
            name = key.value
            if is_merge(key):
                merged = self._merged(value)
                stays = merged is not None and merged.keys() <= data.keys()
                if stays and merged is not None:
                    base |= merged
                    self._keep(value, tree.flow)
            else:
                if name not in data and last[name] is key and (heir := _heir(name, added)):
                    added.remove(name := heir)
                    self._forget(key)
                    self._edits.append((key.start, key.end, yaml_text.scalar(heir, key.style)))
                elif name in data and self._now(key) != name:
                    self._edits.append((key.start, key.end, yaml_text.scalar(name) + " "))
                if stays := name in data:
                    own.add(name)
                    # Of a key that is there twice, readers take the last.
                    self._visit(value, data[name] if last[key.value] is key else value.value, key, tree.flow)
            (kept if stays else dropped).append((key, value))
            if not stays:
                self._forget(key, value)
        new = {name: item for name, item in data.items() if name not in own and base.get(name, _GONE) != item}
        if new or dropped:
            (self._edit_flow if tree.flow else self._edit_block)(tree, kept, dropped, new)

    def _merged(self, value: Tree) -> dict[Any, Any] | None:
        sources = [self._now(merged) for merged in (value.children if value.kind == "list" else [value])]
        return None if any(source is _GONE for source in sources) else inherited(sources)

    def _keep(self, source: Tree, flow: bool) -> None:
        """Keeps the meaning of a map written in place after `<<`, whatever becomes of the anchors in it."""
        for merged in source.children if source.kind == "list" else [source]:
            if merged.kind == "map":
                self._visit(merged, merged.value, None, flow)

    def _edit_block(self, tree: Tree, kept: list[Pair], dropped: list[Pair], new: dict[Any, Any]) -> None:
        first = tree.children[0]
        indent = " " * self._column(first.start)
        lines = yaml_text.block(new, self._step) if new or not kept else []
        for key, value in dropped:
            end = self._end(value)
            commented = self._text[end : self._line_end(end)].strip()
            if lines and (not commented or not kept or self._indent(key.start) is None):
                self._edits.append((key.start, end, f"\n{indent}".join(lines)))
                lines = []
            elif commented or self._indent(key.start) is None:  # the comment, or a list's dash, stays
                self._edits.append((key.start, self._line_end(end) - len(commented), ""))
            else:
                start = self._line_start(key.start)
                self._edits.append((max(start - len(self._newline(start - 2)), 0), self._line_end(end), ""))
        # A line after a block scalar could become a part of it.
        after = next((value for _, value in reversed(kept) if not _ends_in_block_scalar(value)), None)
        if lines and after:
            self._add_lines(after.end, lines, indent)
        elif lines:
            start = kept[0][0].start
            self._edits.append((start, start, "".join(f"{line}\n{indent}" for line in lines)))

    def _edit_flow(self, tree: Tree, kept: list[Pair], dropped: list[Pair], new: dict[Any, Any]) -> None:
        pairs = tree.pairs
        indent = self._indent(pairs[-1][0].start)
        step = None
        if indent is not None and self._json:
            outer = self._indent(tree.end - 1) or ""
            step = indent.removeprefix(outer) or self._step
        comma = ", " if indent is None else f",\n{indent}"
        entries = [
            yaml_text.flow_entry(name, item, self._json, step, indent or "")
            for name, item in self._typed(new).items()
        ]
        stay = pairs.index(kept[-1]) if kept else 0
        if kept:
            self._edits.append(
                (kept[-1][1].end, kept[-1][1].end, "".join(comma + entry for entry in entries))
            )
        for key, value in dropped:
            index = pairs.index((key, value))
            if index == stay:
                self._edits.append((key.start, value.end, comma.join(entries)))
                continue
            # Up to the last entry that stays, one goes with the comma after it; from there on, before it.
            if index < stay:
                gap = (value.end, pairs[index + 1][0].start)
            else:
                gap = (pairs[index - 1][1].end, key.start)
            self._edits.append((key.start, value.end, ""))
            if "#" in self._text[gap[0] : gap[1]]:
                at = _match_end(_GAP, self._text, gap[0])
                gap = (at, at + 1)
            self._edits.append((*gap, ""))

    def _typed(self, data: Any) -> Any:
        """Turns quantities into text for JSON, as the API server writes them."""
        if self._json and isinstance(data, dict):
            return {key: self._typed(item) for key, item in data.items()}
        return str(data) if self._json and type(data) is Plain else data

    def _add_lines(self, after: int, lines: list[str], indent: str) -> None:
        end = self._line_end(after)
        self._edits.append((end, end, "".join(f"\n{indent}{line}" for line in lines)))

    def _end(self, tree: Tree) -> int:
        """Returns where the tree ends, without the line breaks that a block scalar takes in."""
        if _ends_in_block_scalar(tree):
            return tree.start + len(self._text[tree.start : tree.end].rstrip())
        return tree.end

    def _line_start(self, position: int) -> int:
        start = self._text.rfind("\n", 0, position) + 1
        return max(start, self._text.rfind("\r", start, position) + 1)

    def _line_end(self, position: int) -> int:
        return _match_end(_REST_OF_LINE, self._text, position)

    def _column(self, position: int) -> int:
        return position - self._line_start(position)

    def _indent(self, position: int) -> str | None:
        """Returns the blanks before the position on its line, or None if anything else stands there."""
        before = self._text[self._line_start(position) : position]
        return None if before.strip() else before

    def _newline(self, position: int) -> str:
        """Returns the line's own ending or, on a last line that has none, the one before."""
        end = self._line_end(max(position, 0))
        if end == len(self._text):
            end = max(self._line_start(end) - 1, 0)
        if "\r\n" in self._text[max(end - 1, 0) : end + 2] and self._text[end : end + 2] != "\n\r":
            return "\r\n"
        return "\r" if self._text[end : end + 1] == "\r" else "\n"


def _has_one_more_word(tree: Tree, data: Any) -> bool:
    longer = isinstance(data, list) and len(data) == len(tree.children) + 1 > 1
    return longer and isinstance(data[-1], str) and not _ends_in_block_scalar(tree)


def _match_end(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _heir(name: Any, added: list[Any]) -> str | None:
    """Returns the new GPU key that takes the place, and the comment, of the old one."""
    gpu_keys = (key for key in (name, *added) if is_gpu_key(str(key)))
    return next(gpu_keys, None) if next(gpu_keys, None) is name else None


def _ends_in_block_scalar(tree: Tree) -> bool:
    while tree.children and not tree.flow:
        tree = tree.children[-1]
    return tree.style in ("|", ">")


def _edited_in_place(spelt: str, old: Any, new: Any) -> list[tuple[int, int, str]]:
    """Returns the spans of `spelt` to replace, with their text, so that it means `new` in place of `old`.

    Empty where the change is not one of a few plain words in a command line. The string is then written anew.
    """
    if not (isinstance(old, str) and isinstance(new, str) and "--" in new):
        return []
    before, after = list(_WORD.finditer(old)), list(_WORD.finditer(new))
    if len(after) > _MOST_WORDS:
        return []
    words = difflib.SequenceMatcher(None, [word[0] for word in before], [word[0] for word in after], False)
    spans = []
    for change, first, last, new_first, new_last in words.get_opcodes():
        if change == "equal":
            continue
        if change == "delete" or (change == "insert" and not (first and new_first)):
            return []
        # An insertion goes after the word before it, and brings its own space.
        inserted = change == "insert"
        start = before[first - 1].start() if inserted else before[first].start()
        text = new[
            after[new_first - 1].end() if inserted else after[new_first].start() : after[new_last - 1].end()
        ]
        found = _find_again(spelt, old, start, before[last - 1].end())
        if found is None or not _NEEDS_NO_ESCAPE.fullmatch(text):
            return []
        spans.append((found[1] if inserted else found[0], found[1], text))
    return spans


def _find_again(spelt: str, meant: str, start: int, end: int) -> tuple[int, int] | None:
    """Finds `meant[start:end]` in `spelt`, provided that the two have that text equally often."""
    pattern = re.compile(re.escape(meant[start:end]))
    places = [match.start() for match in pattern.finditer(meant)]
    spans = [match.span() for match in pattern.finditer(spelt)]
    return spans[places.index(start)] if start in places and len(spans) == len(places) else None


def with_objects(text: str, objects: Sequence[Json]) -> str:
    """Adds objects to a manifest as further documents or list items. One JSON object becomes a List."""
    trees = parse(text)
    newline = "\r\n" if "\r\n" in text else "\n"
    root = trees[0]
    as_json = root.flow and (root.kind == "list" or any(key.style == '"' for key in root.children[:1]))
    if len(trees) == 1 and (items := _items(root)):
        start = items.children[0].start if items.flow else text.index("-", items.start)
        indent = " " * (start - text.rfind("\n", 0, start) - 1)
        if items.flow:
            new = "".join(
                f"{yaml_text.flow(value, as_json, _NEW_OBJECT_INDENT, indent)},\n{indent}"
                for value in objects
            )
        else:
            new = "".join(f"{line}\n{indent}" for line in yaml_text.block(list(objects)))
        return text[:start] + new.replace("\n", newline) + text[start:]
    if len(trees) == 1 and as_json:
        new = "".join(f"{yaml_text.flow(value, True, _NEW_OBJECT_INDENT)},\n" for value in objects)
        head = '{"apiVersion": "v1", "kind": "List", "items": [\n' + new
        own = text[root.start : root.end]
        return text[: root.start] + head.replace("\n", newline) + own + newline + "]}" + text[root.end :]
    new = "".join("\n".join(["---", *yaml_text.block(value), ""]) for value in objects)
    return text + (new if text.endswith(("\n", "\r")) else f"\n{new}").replace("\n", newline)


def _items(root: Tree) -> Tree | None:
    if root.kind == "map":
        name = list_key(root.value.get("kind"))
        root = next((value for key, value in root.pairs if name and key.value == name), root)
    return root if root.kind == "list" and root.children else None
