"""One file as typed columns, with impossible values dropped and counted."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from collectors.files.cells import Cells, distinct
from collectors.files.formats import PLAIN, Column, FileFormat, Measure
from collectors.files.numbers import Decimal, NumberReader, looks_cut
from collectors.files.tables import Table, read_table
from collectors.files.text import TextFile
from collectors.files.times import DateOrder, read_times
from models.errors import RightsizerError
from models.findings import Finding, FindingCode
from models.samples.series import Signal
from models.usage.buckets import Array
from models.wording import listed

MAX_SERIES = 100_000
MAX_NAME_CHARACTERS = 253  # as in Kubernetes


@dataclass(frozen=True)
class Hints:
    """What a user can say about files that do not say it themselves."""

    columns: str | None = None
    gpu_model: str | None = None
    date_order: DateOrder | None = None
    decimal: Decimal | None = None


@dataclass
class Rows:
    file: str
    format: FileFormat
    lines: NDArray[np.int32]
    times: Array  # NaN where impossible
    values: dict[Signal, Array]
    labels: list[dict[str, str]]  # each different set of names
    series: NDArray[np.int64]  # each row's place in `labels`
    unread: tuple[str, ...] = ()  # the names of columns that may tell rows apart
    findings: list[Finding] = field(default_factory=list)


def read_rows(source: TextFile, hints: Hints) -> Rows:
    table = read_table(source, hints.columns)
    _drop_cut_row(table)
    file_format, time = table.header.format, table.header.time
    labels, series = _read_labels(table)
    measured = [column for column in table.columns if column.name in file_format.measures]
    numbers = NumberReader([table.columns[column] for column in measured], table.delimiter, hints.decimal)
    lines = table.columns[time].lines
    times = read_times(table.columns.pop(time), numbers, hints.date_order)
    values: dict[Signal, Array] = {}
    for column in measured:
        # Each column's text is let go as soon as it is read.
        _add_measure(values, file_format.measures[column.name], column, table.columns.pop(column), numbers)
        pa.default_memory_pool().release_unused()
    rows = Rows(table.file, file_format, lines, times, values, labels, series, table.header.unread)
    if rows.unread and not hints.columns:
        what = f"{table.file}: columns not read: {listed([repr(name[:60]) for name in rows.unread], 10)}."
        known = ", ".join((*PLAIN.measures, "pod", "gpu"))
        fix = f"If one holds usage or tells rows apart, rename it to one of {known}."
        rows.findings.append(Finding(code=FindingCode.NOT_CHECKED, message=f"{what} {fix}"))
    if table.damaged:
        what = f"{_at(table.file, table.damaged)}: cut off or run together, and left out."
        rows.findings.append(Finding(code=FindingCode.PARTIAL_DATA, message=what))
    if (impossible := np.isnan(times)).any():
        what = (
            f"{_at(rows.file, lines[impossible].tolist())}: the time is not between 1980 and 2200. Left out."
        )
        rows.findings.append(Finding(code=FindingCode.BAD_SAMPLES, message=what))
    return rows


def _at(file: str, lines: list[int]) -> str:
    return f"{file}, line {lines[0]}" + (f" and {len(lines) - 1:,} more" if len(lines) > 1 else "")


def _add_measure(
    values: dict[Signal, Array], measure: Measure, column: Column, cells: Cells, numbers: NumberReader
) -> None:
    units = measure.quantity.units
    if column.unit and column.unit not in units:
        cause = f"{cells.file}: the header gives {column.name} in {column.unit!r}."
        raise RightsizerError(cause, f"Use one of {', '.join(units)}, or none.")
    row = numbers.read(cells, units, column.unit or measure.unit) + 0.0  # a copy, without negative zeros
    if (impossible := (row < 0) | (row > measure.quantity.most)).any():
        row[impossible] = np.nan
        values[Signal.DROPPED] = values.get(Signal.DROPPED, 0.0) + impossible.astype(np.float64)
    if measure.quantity.full:
        np.minimum(row, measure.quantity.full, out=row)
    if not np.isnan(row).all():
        values[measure.signal] = np.fmax(row, values.get(measure.signal, np.nan))


def _drop_cut_row(table: Table) -> None:
    """Drops a last line with no newline if its last cell shows that the writer was interrupted."""
    last = next((column for column in table.columns if column.position == table.header.width - 1), None)
    if not table.unfinished or last is None or len(table.columns[last].lines) < 2:
        return
    cells = table.columns[last]
    cell, above = cells.text[-1].as_py(), cells.text[-2].as_py()
    if last.name in table.header.format.measures:
        cut = looks_cut(cell, above) if cell else table.header.format.name == "nvidia-smi"
    elif last == table.header.time:
        cut = len(cell) < len(above) and re.sub(r"\d", "0", above).startswith(re.sub(r"\d", "0", cell))
    else:
        others = cells.text[:-1].cast(pa.string()).unique().to_pylist()
        cut = bool(cell) and cell not in others and any(other.startswith(cell) for other in others)
    if cut:
        table.damaged.append(int(cells.lines[-1]))
        for column, old in table.columns.items():
            table.columns[column] = replace(old, text=old.text[:-1].cast(pa.string()), lines=old.lines[:-1])


def _read_labels(table: Table) -> tuple[list[dict[str, str]], NDArray[np.int64]]:
    file_format = table.header.format
    labels: list[dict[str, str]] = [{}]
    series = np.zeros(len(table.columns[table.header.time].lines), dtype=np.int64)
    for column in [column for column in table.columns if column.name in file_format.labels]:
        cells = table.columns.pop(column)
        values, places = distinct(cells.text)
        check_series(len(values), table.file)
        names = values.to_pylist()
        lengths = np.array(list(map(len, names)))
        why = f"is over the limit of {MAX_NAME_CHARACTERS} characters"
        cells.refuse((lengths > MAX_NAME_CHARACTERS)[places], why, "Shorten it.")
        if column.name in file_format.required:
            cells.refuse((lengths == 0)[places], "every row needs one", "Fill it in.")
        if len(names) == 1:
            pairs = np.arange(len(labels))
        else:
            pairs, series = np.unique(series * len(names) + places, return_inverse=True)
        check_series(len(pairs), table.file)
        key = file_format.labels[column.name]
        labels = [labels[pair // len(names)] | {key: names[pair % len(names)]} for pair in pairs.tolist()]
    return labels, series


def check_series(count: int, file: str) -> None:
    if count > MAX_SERIES:
        raise RightsizerError(
            f"{file} goes over the limit of {MAX_SERIES:,} different pods, containers and GPUs.",
            "Check that each column holds what its name says, or split the file by namespace.",
        )
