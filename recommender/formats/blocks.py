"""The blocks that a document for people is built from, and how a terminal and Markdown show them.

Every block holds plain text. Only a renderer escapes it, so a document cannot forget to.
For HTML, see the macro `blocks` in html_templates/parts.jinja.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from recommender.formats.terminal import Page, printable

# Markup, then what would become a link, an emoji or a list: `https:`, `www.`, `:smile:`, a leading `-`.
_ACTIVE = re.compile(r"[\\`*_\[\]|~$#@{}]|:(?=\S)(?![0-9]{2})|(?<=www)\.|^[-+=]", re.IGNORECASE)
_NUMBERED = re.compile(r"^([0-9]+)(?=[.)]( |$))")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class Strong(str):
    """A paragraph that stands out where the format allows it. Any other `str` is a plain paragraph."""


class Prose(str):
    """A paragraph of our own words alone. It is not escaped, so its `commands` are set as code."""


@dataclass(frozen=True)
class Item:
    """One item of a list. A terminal prints `marker` before it, and `command` under it, ready to paste."""

    text: str
    label: str = ""
    command: str | None = None
    marker: str = "- "


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: bool = False  # a terminal aligns all columns but the first to the right
    capitals: bool = False  # a terminal prints the titles of those columns in capitals


@dataclass(frozen=True)
class Code:
    """Lines that are shown as they are, and never wrapped."""

    lines: Sequence[str]
    language: str = ""


@dataclass(frozen=True)
class Section:
    """Blocks that belong together. The title may be empty, and is not shown without blocks under it."""

    title: str
    blocks: Sequence["Block"]


Block = str | Item | Table | Code | Section


def to_terminal(document: Iterable[Section], page: Page) -> str:
    sections = ("\n".join(_terminal_lines(section, page, "")) for section in document)
    return "\n\n".join(filter(None, sections)) + "\n"


def _terminal_lines(block: Block, page: Page, indent: str) -> Iterator[str]:
    match block:
        case str() if block:
            yield from page.wrap(block, indent)
        case Item(text, label, command, marker):
            hanging = indent + " " * max(len(marker), 2)
            yield from page.wrap(f"{label}: {text}" if label else text, indent + marker, hanging)
            if command:
                yield from page.command(command, indent + "  ")
        case Table(header, rows, numeric, capitals) if rows:
            titles = [header[0], *map(str.upper, header[1:])] if capitals else header
            yield from page.grid([titles, *rows] if titles else rows, len(indent), numeric)
        case Code(lines):
            yield from (indent + page.safe(line) for line in lines)
        case Section(title, blocks):
            inner = indent + "  " if title else indent
            lines = [line for each in blocks for line in _terminal_lines(each, page, inner)]
            if title and lines:
                yield from page.wrap(title, indent, inner)
            yield from lines


def to_markdown(title: str, document: Iterable[Section]) -> str:
    """Writes GitHub-flavoured Markdown. A section inside another becomes a nested list."""
    text = f"# {escape(title)}\n" if title else ""
    for section in document:
        body, in_list = "", False
        for block in section.blocks:
            if lines := _markdown_lines(block):
                is_item = isinstance(block, Item | Section)
                body += ("" if is_item and in_list else "\n") + "\n".join(lines) + "\n"
                in_list = is_item
        text += f"\n## {escape(section.title)}\n{body}" if section.title and body else body
    return text.removeprefix("\n")


def _markdown_lines(block: Block) -> list[str]:
    match block:
        case Prose():
            return [block]
        case str() if block:
            return [f"**{escape(block)}**" if isinstance(block, Strong) else escape(block)]
        case Item(text, label, command):
            first = f"- **{escape(label)}**: {escape(text)}" if label else f"- {escape(text)}"
            return [first, *_nested([Code([command], "sh")] if command else [])]
        case Table(header, rows) if rows:
            top, *rest = ("| " + " | ".join(map(escape, cells)) + " |" for cells in (header, *rows))
            return [top, "|" + "---|" * len(header), *rest]
        case Code(lines, language) if lines:
            fence = "```"
            while any(line.lstrip().startswith(fence) for line in lines):
                fence += "`"
            return [fence + language, *map(printable, lines), fence]
        case Section(title, blocks) if blocks:
            return [f"- {escape(title)}", *_nested(blocks)]
    return []


def _nested(blocks: Iterable[Block]) -> list[str]:
    return [f"  {line}" for block in blocks for line in _markdown_lines(block)]


def escape(text: str) -> str:
    """Returns one line of Markdown that renders as exactly this text, in a paragraph, a list or a cell."""
    escaped = _ACTIVE.sub(r"\\\g<0>", printable(text).strip()).translate(_ENTITIES)
    return _NUMBERED.sub(r"\1\\", escaped)
