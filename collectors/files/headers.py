"""Finds where a file's table begins, its delimiter and its format."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from collectors.files.formats import PLAIN, Header, header_of, normalized
from collectors.files.text import bad_line
from models.errors import RightsizerError, UsageError

MAX_PREAMBLE_LINES = 1000

_DELIMITERS = (",", ";", "\t", "|")
_SMI_FIELDS = "timestamp,index,name,utilization.gpu,memory.used"
_RENAME_FIX = (
    f"A usage file needs timestamp, workload and any of {', '.join(PLAIN.measures)}. "
    "Rename its columns, or name them all in order with --columns."
)
_SMI_ROW = re.compile(r"\s*\d{4}/\d\d/\d\d \d\d:\d\d:\d\d|.*\d (%|MiB)(,|$)")


@dataclass(frozen=True)
class TableStart:
    header: Header
    delimiter: str
    skipped: int  # the lines before the first row


def find_start(name: str, first_block: str, columns: str | None) -> TableStart:
    """`columns` stands in for a header that is absent or names no known format."""
    lines = first_block.split("\n", MAX_PREAMBLE_LINES)[:MAX_PREAMBLE_LINES]
    lacking: tuple[int, Header] | None = None
    for number, delimiter, cells in _splits(lines):
        header = header_of(cells)
        if header and not header.missing:
            _check_distinct(name, number, header)
            return TableStart(header, delimiter, number)
        if header and (lacking is None or len(header.columns) > len(lacking[1].columns)):
            lacking = number, header
    if columns:
        return _named_start(name, lines, columns)
    if lacking:
        number, header = lacking
        fixes = {"nvidia-smi": f"Log with --query-gpu={_SMI_FIELDS}.", "plain": _RENAME_FIX}
        fix = fixes.get(header.format.name, "Give the operator's report of containers, with all its columns.")
        raise bad_line(name, number, f"the header has no {' or '.join(header.missing)} column.", fix)
    raise _unrecognised(name, lines)


def cells_of(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _splits(lines: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in enumerate(lines, start=1):
        # A pasted command names the same fields as the header below it.
        if "--query-gpu" not in line:
            yield from ((number, mark, cells_of(line, mark)) for mark in _DELIMITERS if mark in line)


def _check_distinct(name: str, number: int, header: Header) -> None:
    """nvidia-smi repeats a field that was asked for twice, with the same value."""
    column, count = Counter(column.name for column in header.columns).most_common(1)[0]
    if count > 1 and header.format.name != "nvidia-smi":
        fix = "Remove or rename all but one."
        raise bad_line(name, number, f"the header has {column} {count} times.", fix)


def _named_start(name: str, lines: Sequence[str], columns: str) -> TableStart:
    header = header_of(columns.removeprefix("--query-gpu=").split(","))
    if header is None or header.missing:
        lacks = " or ".join(header.missing) if header else "field of usage"
        raise UsageError(f"--columns has no {lacks}.", f"Name every field in order, as in {_SMI_FIELDS}.")
    _check_distinct("--columns", 1, header)
    for number, delimiter, cells in _splits(lines):
        fits = len(cells) >= header.width and not any(cells[header.width :])
        if fits and re.search(r"\d.*\d.*\d", cells[header.time.position]):
            return TableStart(header, delimiter, number - 1)
    widths = [(len(cells), number) for number, _, cells in _splits(lines)]
    if not widths:
        raise _unrecognised(name, lines)
    width = Counter(width for width, _ in widths).most_common(1)[0][0]
    cause = f"it has {width} fields, and --columns names {header.width}."
    if width == header.width:
        cause = f"field {header.time.position + 1} is not a time, as --columns says it is."
    number = next(number for count, number in widths if count == width)
    raise bad_line(name, number, cause, "Name every field, in the order given to --query-gpu.")


def _unrecognised(name: str, lines: Sequence[str]) -> RightsizerError:
    filled = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    if not filled:
        return RightsizerError(f"{name} is empty.", "Check the path, and that the logging ran.")
    for number, line in filled:
        if "," in line and _SMI_ROW.match(line[:1000]):
            fix = f"Name its fields in order, as in --columns {_SMI_FIELDS}, and its card with --gpu-model."
            return bad_line(name, number, "this looks like an nvidia-smi log with no header.", fix)
    for number, _, cells in _splits(lines):
        if "timestamp" in map(normalized, cells):
            return bad_line(name, number, "the header has no known column of usage.", _RENAME_FIX)
    cause = f"{name} is not a usage CSV, an nvidia-smi log or a cost operator CSV"
    return RightsizerError(
        f"{cause}: no header of one is in its first {MAX_PREAMBLE_LINES:,} lines.", _RENAME_FIX
    )
