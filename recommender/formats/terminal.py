"""Writes plain text that fits a terminal and cannot steer it. What is too long continues on the next line."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

# Control characters, line separators and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_GAP = "  "
_COMMAND = re.compile(r"`([^`]*)`[.,]?")
_ARGUMENT = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_WORD = re.compile(r"`[^`]*`\S*|\S+")  # a command in backticks stays in one piece if it can


def printable(text: str, *, lines: bool = False) -> str:
    """Spells out control characters as escapes. `lines` lets newlines through."""
    return _UNSAFE.sub(lambda found: "\n" if lines and found[0] == "\n" else ascii(found[0])[1:-1], text)


def columns_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


@dataclass(frozen=True)
class Page:
    """Lays text out for one terminal. Characters that its encoding lacks are spelt out as escapes."""

    encoding: str = "utf-8"
    width: int = 100

    def safe(self, text: str) -> str:
        if text.isascii() and text.isprintable():
            return text
        return printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)

    def wrap(self, text: str, first: str = "", rest: str | None = None) -> list[str]:
        """Wraps a paragraph. `first` goes before its first line, and `rest` before the others."""
        rest = " " * len(first) if rest is None else rest
        text, room = self.safe(text), self.width - len(rest)
        lines: list[str] = []
        done = 0
        for command in _COMMAND.finditer(text):
            if len(command[0]) > room:
                before = text[done : command.start()].strip()
                lines += _fold(before, room if lines else self.width - len(first), room) if before else []
                lines += _continued(command[1], room)
                done = command.end()
        if not done or text[done:].strip():
            lines += _fold(text[done:].strip(), room if lines else self.width - len(first), room)
        return [((rest if index else first) + line).rstrip() for index, line in enumerate(lines)]

    def command(self, text: str, indent: str) -> list[str]:
        """Puts a command on lines of its own, so that it can be pasted."""
        return [indent + line for line in _continued(self.safe(text), self.width - len(indent))]

    def widths(self, rows: Sequence[Sequence[str]], indent: int = 0) -> list[int]:
        """Makes each column as wide as its cells, then narrows the widest until a row fits."""
        widths = [
            max(columns_of(self.safe(cell)) for cell in set(cells)) for cells in zip(*rows, strict=True)
        ]
        widths = [min(width, self.width) for width in widths]
        while indent + sum(widths) + len(_GAP) * (len(widths) - 1) > self.width:
            widths[widths.index(max(widths))] -= 1
        return widths

    def row(
        self, cells: Sequence[str], widths: Sequence[int], indent: int, numeric: bool = False
    ) -> list[str]:
        """Lays out one row of a table. `numeric` aligns all cells but the first to the right."""
        folded = [_fold(self.safe(cell), width, width) for cell, width in zip(cells, widths, strict=True)]
        lines = []
        for parts in zip_longest(*folded, fillvalue=""):
            line = " " * indent
            for column, part in enumerate(parts):
                padding = " " * (widths[column] - columns_of(part))
                line += (padding + part if numeric and column else part + padding) + _GAP
            lines.append(line.rstrip())
        return lines

    def grid(self, rows: Sequence[Sequence[str]], indent: int, numeric: bool) -> list[str]:
        widths = self.widths(rows, indent)
        return [line for cells in rows for line in self.row(cells, widths, indent, numeric)]


def _continued(command: str, width: int) -> list[str]:
    """Breaks a command between its arguments, with backslashes, so that a shell still reads it as one."""
    lines = [" "]
    for argument in _ARGUMENT.findall(command):
        if lines[-1].strip() and columns_of(f"{lines[-1]} {argument} \\") > width:
            lines[-1] += " \\"
            lines.append("   ")
        lines[-1] += f" {argument}"
    return [piece for line in lines for piece in _fold(line, width, width)]


def _fold(text: str, first: int, rest: int) -> list[str]:
    if columns_of(text) <= first:
        return [text]
    lines, room = [""], first
    for word in _words(text, rest):
        width = columns_of(word)
        if lines[-1] and width < room:
            lines[-1] += " "
            room -= 1
        elif lines[-1]:
            lines.append("")
            room = rest
        for piece in [word] if width <= room else word:
            width = columns_of(piece)
            if width > room and lines[-1]:
                lines.append("")
                room = rest
            lines[-1] += piece
            room -= width
    return lines


def _words(text: str, width: int) -> Iterator[str]:
    for word in _WORD.findall(text):
        yield from [word] if columns_of(word) <= width else word.split()
