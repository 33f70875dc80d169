"""Finds where a file's table begins, its delimiter and its format."""

import csv
import re
import shlex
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
    "Rename or add columns, or name them all in order with --columns; a log of GPUs alone takes "
    f"nvidia-smi's names, {_SMI_FIELDS}."
)
_LOG_FIX = (
    f"Log with `nvidia-smi --query-gpu={_SMI_FIELDS} --format=csv -l 30 > gpus.csv` for an hour or more, "
    "and give that file."
)
# nvidia-smi's tables, its -q, dmon and pmon; then gpustat, and dcgmi dmon.
_GPU_DISPLAY = re.compile(
    r"\| NVIDIA-SMI |=+NVSMI LOG|#.*\bgpu +(pwr|pid|sm|fb)\b|\[\d+\] .*\|.* MB|# ?Entity "
)
# What scripts call nvidia-smi's fields, normalized. The first that fits stands.
_OWN_NAMES = {
    "timestamp": r"(unix|epoch|date)?(time(stamp)?|ts|date|epoch)(s|ms|utc)?",
    "index": r"(gpu|device|card)?(index|idx|id)|gpu|device",
    "uuid": r"(gpu)?uuid",
    "name": r"(gpu|device)?name|gpumodel",
    "hostname": r"host(name)?|node",
    "utilization.gpu": r"(gpu|sm)?(util\w*?|load|usage)(gpu)?(percent|pct)?|gpupercent",
    # Bare `memory` may be the card's total, or the host's.
    "memory.used": r"(?=.*(used|usage|gpu|vram))(gpu)?(used)?(memory|mem|vram|fb)(used|usage)?"
    r"(?P<unit>[kmg]i?b|b|bytes)?",
}
_SMI_ROW = re.compile(r"\s*\d{4}/\d\d/\d\d \d\d:\d\d:\d\d|.*\d (%|MiB)(,|$)")


@dataclass(frozen=True)
class TableStart:
    header: Header
    delimiter: str
    skipped: int  # the lines before the first row


def find_start(name: str, first_block: str, columns: str | None) -> TableStart:
    """Finds the header. `columns` stands in for one that is absent or names no known format."""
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
    for number, line in enumerate(lines, start=1):
        if _GPU_DISPLAY.match(line[:1000]):
            raise bad_line(name, number, "this is a GPU tool's display, not CSV.", _LOG_FIX)
    if error := _own_gpu_header(name, lines):
        raise error
    if lacking:
        number, header = lacking
        fixes = {"nvidia-smi": _LOG_FIX, "plain": _RENAME_FIX}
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
    """Refuses a repeated column, except from nvidia-smi, which repeats a field that is asked for twice."""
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


def _own_gpu_header(name: str, lines: Sequence[str]) -> RightsizerError | None:
    """Spells out the --columns for a GPU log with a script's own names. The user confirms the guess."""
    for number, _, cells in _splits(lines):
        fields: list[str] = []
        for cell in map(normalized, cells):
            known = {field.partition("[")[0] for field in fields}
            found = ((field, re.fullmatch(pattern, cell)) for field, pattern in _OWN_NAMES.items())
            field, match = next((pair for pair in found if pair[1] and pair[0] not in known), ("other", None))
            # Scripts write MB for what the driver counts in MiB, and the larger reading is the safe one.
            unit = (match.groupdict().get("unit") if match else None) or ""
            fields.append(field + {"k": "[KiB]", "g": "[GiB]", "b": "[B]"}.get(unit[:1], ""))
        if "utilization.gpu" in fields and "workload" not in map(normalized, cells):
            fix = _LOG_FIX
            if "timestamp" in fields:
                card = "" if "name" in fields else " --gpu-model A100-40GB"
                fix = f"If that is what they hold, add `--columns {shlex.quote(','.join(fields))}{card}`"
                fix += ", with your own card's name." if card else "."
            return bad_line(name, number, "this looks like a GPU log with names of its own.", fix)
    return None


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
