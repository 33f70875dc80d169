"""Splits a file's lines into cells, and sets aside the lines that are not samples.

Blocks go through pyarrow. One with remarks, ragged rows or cells that span lines goes through the csv module
instead, which is slower but knows the line and the length of each row.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from collectors.arrow import strings
from collectors.files.cells import Cells, Strings, matches, trimmed, where
from collectors.files.formats import Column, Header, header_of
from collectors.files.headers import TableStart, find_start
from collectors.files.text import MAX_LINE_CHARACTERS, TextFile, bad_line, too_long
from models.errors import RightsizerError

_SUMMARY = re.compile(r"(?i)(grand |sub)?(total|sum|average|mean|max|min|count)\w*( ?\(.*\))?:?")
_MOST_DAMAGED_SHARE = 0.05

Block = tuple[list[Strings], NDArray[np.int32]]


@dataclass
class Table:
    file: str
    header: Header
    delimiter: str
    columns: dict[Column, Cells] = field(default_factory=dict)
    damaged: list[int] = field(default_factory=list)  # the lines that were cut off or run together
    unfinished: bool = False  # the last row has no newline, so its last cell may have been cut short


def read_table(source: TextFile, columns: str | None) -> Table:
    blocks = source.blocks()
    first = next(blocks, "")
    start = find_start(source.name, first, columns)
    splitter = _Splitter(source, start)
    body = "".join(first.split("\n", start.skipped)[start.skipped :])
    parts = [part for part in splitter.split(itertools.chain([body], blocks)) if len(part[1])]
    table = splitter.table
    if not parts:
        raise RightsizerError(f"{source.name} has a header but no samples.", "Check that the logging ran.")
    lines = np.concatenate([part[1] for part in parts])
    if len(table.damaged) > max(3, _MOST_DAMAGED_SHARE * len(lines)):
        cause = f"this and {len(table.damaged) - 1:,} more lines do not have the header's number of fields."
        raise bad_line(source.name, table.damaged[0], cause, "Keep each set of fields in a file of its own.")
    for place, column in enumerate(start.header.columns):
        text = pa.chunked_array([part[0][place] for part in parts])
        table.columns[column] = Cells(source.name, column.name, text, lines)
    return table


class _Splitter:
    def __init__(self, source: TextFile, start: TableStart) -> None:
        self.table, self._source = Table(source.name, start.header, start.delimiter), source
        self._name, self._header, self._delimiter = source.name, start.header, start.delimiter
        self._positions = [column.position for column in start.header.columns]
        self._time = start.header.time.position
        self._line = start.skipped  # the last one read

    def split(self, blocks: Iterator[str]) -> Iterator[Block]:
        for block in blocks:
            if block.count('"') % 2:  # it may end inside a quoted cell
                block += next(blocks, "")
            if block:
                count = block.count("\n") + (not block.endswith("\n"))
                columns, lines = self._split_with_pyarrow(block, count) or self._split_with_csv(block, count)
                yield list(map(self._encoded, self._header.columns, columns)), lines
                self._line += count

    def _encoded(self, column: Column, text: Strings) -> Strings:
        """Keeps each name once in a block, since names are long and repeat on every row."""
        return text.dictionary_encode() if column.name in self._header.format.labels else text

    def _split_with_pyarrow(self, block: str, count: int) -> Block | None:
        """Returns None unless each line of the block is blank, or a sample with every field."""
        if not block.endswith("\n") or ('"' in block and f'{self._delimiter} "' in block):
            return None
        names, data = [str(position) for position in range(self._header.width)], block.encode()
        wanted = [names[position] for position in self._positions]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())
                ),
            )
        except pa.ArrowInvalid:
            return None
        timed = matches(table[names[self._time]], r"^[^#\d]*\d")
        if len(table) != count or not (timed.all() or (~timed).sum() == block.split("\n").count("") - 1):
            return None
        columns = [trimmed(where(column.combine_chunks(), timed)) for column in table.columns]
        return columns, np.flatnonzero(timed).astype(np.int32) + np.int32(self._line + 1)

    def _split_with_csv(self, block: str, count: int) -> Block:
        reader = csv.reader(io.StringIO(block), delimiter=self._delimiter, skipinitialspace=True)
        unfinished = 0 if block.endswith("\n") else self._line + count
        rows, lines, line = [], [], self._line + 1
        width, time = self._header.width, self._time
        try:
            for row in reader:
                following = self._line + reader.line_num + 1
                if following - line > 1:
                    self._check_quoted_lines(row, line)
                regular = len(row) == width and row[time][:1].isdigit()
                if regular or self._is_sample(row, line, line == unfinished):
                    rows.append(row)
                    lines.append(line)
                line = following
        except csv.Error:
            raise too_long(self._name, line) from None
        self.table.unfinished = bool(lines) and lines[-1] == unfinished
        columns = [trimmed(strings([row[position] for row in rows])) for position in self._positions]
        return columns, np.array(lines, dtype=np.int32)

    def _check_quoted_lines(self, row: Sequence[str], line: int) -> None:
        """Refuses a stray quote, which would otherwise swallow the rows below it."""
        for cell in row:
            if "\n" in cell and cell.count(self._delimiter) >= self._header.width - 1:
                raise bad_line(
                    self._name, line, "a quote opens here and is not closed.", "Close or remove it."
                )

    def _is_sample(self, row: list[str], line: int, unfinished: bool) -> bool:
        """Says whether the row is a sample. It notes a cut-off row, and refuses a ragged one."""
        filled = [cell for cell in map(str.strip, row) if cell]
        if not filled or self._is_comment(row):
            return False
        if sum(map(len, row)) > MAX_LINE_CHARACTERS:
            raise too_long(self._name, line)
        width = self._header.width
        timed = len(row) > self._time and re.search(r"\d", row[self._time])
        if not timed and self._is_remark(row, filled, line):
            return False
        if len(filled) == 1 and not filled[0][0].isdigit():
            return False
        if len(row) >= width and not any(map(str.strip, row[width:])):
            return True
        if unfinished or self._header.format.name == "nvidia-smi":
            self.table.damaged.append(line)
            return False
        if max(self._positions) < len(row) < width:
            return True
        if len(row) < width and line >= self._source.lines:
            self.table.damaged.append(line)
            return False
        fix = "Correct or remove the line."
        if len(row) > width:
            fix += f" Quote any cell that holds {self._delimiter!r}, as a decimal comma or a name may."
        raise bad_line(self._name, line, f"it has {len(row)} fields, and the header has {width}.", fix)

    def _is_comment(self, row: Sequence[str]) -> bool:
        """Tells a comment from a name that begins with #, and from a spreadsheet's error such as #N/A."""
        named = self._time > 0 and len(row) == self._header.width and re.search(r"\d", row[self._time])
        return row[0].startswith("#") and not named and not re.fullmatch(r"#[A-Z][A-Z/0]+[!?]?", row[0])

    def _is_remark(self, row: Sequence[str], filled: Sequence[str], line: int) -> bool:
        """Says whether the row is a repeated header, a spreadsheet's totals, or only words."""
        if again := header_of(row):
            if again.columns == self._header.columns or (again.missing and len(again.columns) == 1):
                return True
            fix = "Keep each set of fields in a file of its own, and give each with --from."
            raise bad_line(self._name, line, "the header changes here.", fix)
        self._check_units(row, line)
        return bool(_SUMMARY.fullmatch(filled[0])) or not any(cell[0].isdigit() for cell in filled)

    def _check_units(self, row: Sequence[str], line: int) -> None:
        """Refuses a row of units that contradicts the header, since such a row is skipped."""
        for column in self._header.columns:
            measure = self._header.format.measures.get(column.name)
            if measure and column.position < len(row):
                units, named = measure.quantity.units, row[column.position].strip("[]() ")
                if named.lower() in units and units[named.lower()] != units.get(column.unit or measure.unit):
                    fix = f"Remove this row, and name the column {column.name} [{named}]."
                    raise bad_line(self._name, line, f"it gives {column.name} in {named}.", fix)
