"""Reads numbers with or without units, digit groups and decimal commas.

Most cells show by themselves which mark is the decimal one: `0,5`, `1.234,5`, `1,234,567`. Those that do not,
such as `1,234`, follow the others in their file, or `--decimal`; with neither, the file is refused.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collectors.files.cells import Cells, Mask, Strings, by_distinct, distinct, matches, to_numpy, where
from models.usage.buckets import Array

Decimal = Literal["point", "comma"]

_FIRST_ROWS = 1000
_UNIT = r"\s*(%|\pL+)$"
_SPACED_GROUP = r"(\d)[ '\x{2019}](\d{3})"
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_MARKS: tuple[tuple[Decimal, str, str], ...] = (("point", r"\.", ","), ("comma", ",", r"\."))
_SHAPES: dict[Decimal, str] = {
    decimal: rf"^[+-]?((\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})"
    rf"({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?$"
    for decimal, mark, group in _MARKS
}
_INFINITE = r"(?i)^[+-]?(inf|infinity|\x{221e})$"
# `[N/A]`, `[Not Supported]` and their kin are nvidia-smi's; `#N/A` and `#DIV/0!` a spreadsheet's.
_MISSING = (
    r"(?i)^(|n\.?/?a\.?|[+-]?nan|null|none|nil|<na>|<none>|\\n"
    r"|-+|\x{2013}|\x{2014}|\?|err!|not supported|\[.*\]|#[a-z].*)$"
)


class NumberReader:
    """One for each file. `columns` are all its columns of numbers, which are searched only if need be."""

    def __init__(self, columns: Sequence[Cells], delimiter: str, decimal: Decimal | None) -> None:
        texts = [cells.text for cells in columns]
        # Where commas part the cells, `1.234` has a decimal point unless other cells show a decimal comma.
        self._point_is_usual = delimiter != ";"
        self._marks: set[Decimal] = {decimal} if decimal else set()
        held = {mark for mark in ".," if any(_may_hold(text, mark) for text in texts)}
        # With one kind of mark in the whole file, the first rows usually settle what it means.
        if not self._marks and len(held) < 2:
            self._marks = {mark for text in texts for mark in _marks_shown(text[:_FIRST_ROWS])}
            if not self._marks and "," not in held and self._point_is_usual:
                self._marks = {"point"}
        if not self._marks and held:
            self._marks = {mark for text in texts for mark in _marks_shown(text)}
        self._decimal = next(iter(self._marks)) if len(self._marks) == 1 else None

    def read(self, cells: Cells, units: Mapping[str, float], unit: str) -> Array:
        """Converts the cells by `units`, where a bare number is in `unit`. A missing value is NaN."""
        with contextlib.suppress(pa.ArrowInvalid):
            if self._decimal == "point":
                return _floats(cells.text) * units[unit]
            if not _may_hold(cells.text, ".") and (self._decimal or not _may_hold(cells.text, ",")):
                return _floats(pc.replace_substring(cells.text, ",", ".")) * units[unit]
        return self._read_each(cells, units, unit)

    def _read_each(self, cells: Cells, units: Mapping[str, float], unit: str) -> Array:
        values, places = distinct(cells.text)
        missing, infinite = matches(values, _MISSING), matches(values, _INFINITE)
        digits = _digits(values)
        fits = {mark: matches(digits, shape) for mark, shape in _SHAPES.items()}
        scale = by_distinct(_units(values), lambda name: units.get(name or unit, np.nan))

        def check(bad: Mask, why: str, fix: str) -> None:
            cells.refuse((bad & ~missing & ~infinite)[places], why, fix)

        check(~fits["point"] & ~fits["comma"], "is not a number", "Correct it, or leave the cell empty.")
        check(np.isnan(scale), "has a unit that does not fit", f"Use one of {', '.join(units)}, or none.")
        comma, unsure = self._uses_comma(digits, fits)
        fix = "Give --decimal point or --decimal comma."
        check(unsure, "may have a decimal mark or a thousands mark", fix)
        numbers = np.where(infinite, np.inf, np.nan)
        for chosen, group in ((fits["point"] & ~comma, ","), (comma, ".")):
            bare = pc.replace_substring(pc.replace_substring(where(digits, chosen), group, ""), ",", ".")
            numbers[chosen] = _floats(bare) * scale[chosen]
        return numbers[places]

    def _uses_comma(self, digits: Strings, fits: Mapping[Decimal, Mask]) -> tuple[Mask, Mask]:
        """Returns the values to read with a decimal comma, and those that cannot be decided."""
        comma, ambiguous = fits["comma"] & ~fits["point"], matches(digits, _AMBIGUOUS)
        if self._decimal:
            return comma | (ambiguous & (self._decimal == "comma")), np.zeros_like(ambiguous)
        if self._point_is_usual and not self._marks:
            ambiguous &= matches(digits, ",")
        return comma, ambiguous


def _may_hold(text: Strings, character: str) -> bool:
    """Searches the bytes behind a chunked array at once. Those of rows that were sliced off count too."""
    data = (chunk.buffers()[2] for chunk in text.chunks)
    return any(character.encode() in buffer.to_pybytes() for buffer in data if buffer is not None)


def _marks_shown(text: Strings) -> set[Decimal]:
    digits = _digits(distinct(text)[0])
    point, comma = (matches(digits, _SHAPES[mark]) for mark in ("point", "comma"))
    shown: dict[Decimal, Mask] = {"point": point & ~comma, "comma": comma & ~point}
    return {mark for mark, cells in shown.items() if cells.any()}


def _digits(values: Strings) -> Strings:
    """Strips the unit, spaces between groups, and the quotes that keep a spreadsheet from converting it."""
    bare = pc.utf8_trim(pc.replace_substring(values, "\u2212", "-"), "'\"=")
    bare = pc.replace_substring_regex(bare, _UNIT, "")
    if matches(bare, _SPACED_GROUP).any():
        for _ in range(2):  # a match takes the digit that the next one begins with
            bare = pc.replace_substring_regex(bare, _SPACED_GROUP, r"\1\2")
    return bare


def _units(values: Strings) -> Strings:
    return pc.utf8_lower(pc.replace_substring_regex(values, r"(?s)^.*[^\pL%]", "", max_replacements=1))


def _floats(text: Strings) -> Array:
    filled = to_numpy(pc.binary_length(text), np.int32) > 0
    text = text if filled.all() else where(text, filled)
    text[:1].cast(pa.float64())  # a cast that fails is slow, so try one cell first
    numbers = np.full(len(filled), np.nan)
    numbers[filled] = to_numpy(text.cast(pa.float64()), np.float64)
    return numbers


def looks_cut(cell: str, above: str) -> bool:
    """Says whether an unfinished line's last cell stops short of its closing bracket, exponent or unit."""
    if cell.startswith("["):
        return not cell.endswith("]")
    if re.search(r"^[+-]$|\d[eE][+-]?$", cell):
        return True
    unit, usual = (re.search(r"(?<=\d)[.,]? ?([A-Za-z%]*)$", text) for text in (cell, above))
    return bool(unit and usual and unit[1] != usual[1] and usual[1].startswith(unit[1]))
