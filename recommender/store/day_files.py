"""Reads and changes the day files of a namespace. Each is a Day as Parquet, with a row for each series.

Arrays are built from buffers and read through DLPack, because pyarrow's usual conversions import
pandas, which takes longer than all the rest of a run's work on the store.
"""

import base64
import logging
import zlib
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from collectors.arrow import strings
from collectors.text_files import DamagedFile
from models.findings import Finding, FindingCode
from models.usage.buckets import BUCKET_SECONDS, Window
from models.usage.history import History, PodRecord
from models.versions import upgraded
from recommender.store.day_split import join_days
from recommender.store.days import (
    BUCKETS_PER_DAY,
    PARTIAL,
    PARTIAL_FOR_GOOD,
    Day,
    SeriesKey,
    StoredRecord,
    StoredRecords,
    days_of,
    merge_records,
)
from recommender.store.folders import Folder, read_file
from recommender.store.layout import day_path, digest, namespace_folder
from recommender.store.manifest import FORMAT_VERSION

MAX_DAY_MIB = 2048

_KEY_COLUMNS = ("pod", "container", "image", "device", "metric")
_HEADER, _RECORDS, _CHECKSUM = b"gpu-rightsizer", b"gpu-rightsizer.records", b"gpu-rightsizer.checksum"
# Parquet's own checksums leave out the footer, which says what was fetched. This one covers every byte.
_MARK, _UNSET = b"crc32=", b"00000000"
_WRITING = {
    "compression": "lz4",  # with split bytes, a tenth larger than zstd and read in half the time
    "use_byte_stream_split": ["values.list.element"],
    "use_dictionary": list(_KEY_COLUMNS),
    "write_statistics": False,
    "store_schema": False,
}

KnownKeys = dict[str, Sequence[SeriesKey]]
"""By digest. Most days have the series of the day before, whose names then need no reading and no room."""

log = logging.getLogger(__name__)


def encode(namespace: str, day: Day) -> bytes:
    columns = {name: strings([key[part] for key in day.keys]) for part, name in enumerate(_KEY_COLUMNS)}
    offsets = np.arange(len(day.keys) + 1, dtype=np.int32) * BUCKETS_PER_DAY
    values = pa.Array.from_buffers(pa.float64(), day.values.size, [None, pa.py_buffer(day.values.ravel())])
    columns["values"] = pa.Array.from_buffers(
        pa.list_(pa.field("element", pa.float64(), nullable=False)),
        len(day.keys),
        [None, pa.py_buffer(offsets)],
        children=[values],
    )
    header = {
        "format": FORMAT_VERSION,
        "namespace": namespace,
        "day": day.number,
        "states": "".join(day.states),
        "seconds": day.seconds.tolist(),
        "source": day.source,
        "series": digest(orjson.dumps(day.keys), 32),
        "queries": day.queries,
        "findings": [
            {"finding": finding, "slots": np.flatnonzero(buckets).tolist()}
            for finding, buckets in day.findings.items()
        ],
    }
    records = orjson.dumps([[*key, *record] for key, record in sorted(day.records.items())])
    schema = pa.schema([pa.field(name, column.type, nullable=False) for name, column in columns.items()])
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, schema, **_WRITING) as writer:
        writer.write_table(pa.Table.from_arrays(list(columns.values()), schema=schema))
        packed = base64.b64encode(zlib.compress(records, 1))
        writer.add_key_value_metadata({_HEADER: orjson.dumps(header), _RECORDS: packed})
        writer.add_key_value_metadata({_CHECKSUM: _MARK + _UNSET})
    data = bytearray(sink.getvalue())
    place = _checksum_place(data)
    data[place] = b"%08x" % zlib.crc32(data)
    return bytes(data)


def read_day(folder: Path, number: int, known: KnownKeys | None = None) -> tuple[str, Day] | None:
    """Reads a file's namespace and day; None if there is no such file. Raises DamagedFile."""
    path = day_path(folder, number)
    data = read_file(path, MAX_DAY_MIB)
    if data is None:
        return None
    if not is_intact(data):
        raise DamagedFile("its checksum is wrong")
    try:
        file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False)
        metadata = file.metadata.metadata
        header = orjson.loads(metadata[_HEADER])
        header = upgraded(header, header["format"], str(path))
        if header["day"] != number or namespace_folder(folder, header["namespace"]).name != folder.name:
            raise DamagedFile("it belongs to another day or namespace")
        return header["namespace"], _day(file, header, metadata[_RECORDS], {} if known is None else known)
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, zlib.error) as error:
        raise DamagedFile("it is not a day of history") from error


def is_intact(data: bytes) -> bool:
    place, view = _checksum_place(data), memoryview(data)
    checksum = zlib.crc32(view[place.stop :], zlib.crc32(_UNSET, zlib.crc32(view[: place.start])))
    return data[place] == b"%08x" % checksum


def _checksum_place(data: bytes | bytearray) -> slice:
    start = data.rfind(_MARK) + len(_MARK)
    return slice(start, start + len(_UNSET))


def _day(file: Any, header: dict[str, Any], packed_records: bytes, known: KnownKeys) -> Day:
    if header["series"] not in known:
        columns = file.read(_KEY_COLUMNS, use_threads=False).columns
        known[header["series"]] = list(zip(*(column.to_pylist() for column in columns), strict=True))
    keys, table = known[header["series"]], file.read(["values"], use_threads=False)
    rows: list[Any] = [np.from_dlpack(chunk.values) for chunk in table["values"].chunks if len(chunk)]
    values = rows[0] if len(rows) == 1 else np.concatenate([np.empty(0), *rows])
    records = orjson.loads(zlib.decompress(base64.b64decode(packed_records)))
    return Day(
        header["day"],
        states=np.array(list(header["states"])).reshape(BUCKETS_PER_DAY),
        seconds=np.array(header["seconds"], dtype=float).reshape(BUCKETS_PER_DAY),
        keys=keys,
        values=values.reshape(len(keys), BUCKETS_PER_DAY),
        records={(row[0], row[1]): StoredRecord(row[2], row[3], row[4]) for row in records},
        findings={
            item["finding"]: np.isin(range(BUCKETS_PER_DAY), item["slots"]) for item in header["findings"]
        },
        queries=tuple(header["queries"]),
        source=header["source"],
    )


class NamespaceHistory:
    """Holds the window's days in memory. A run that fetches gives its `source`, the digest of its server."""

    def __init__(self, folder: Folder, namespace: str, window: Window, source: str | None = None) -> None:
        self._folder, self._namespace, self._window, self._source = folder, namespace, window, source
        self._path = namespace_folder(folder.root, namespace)
        self._damage: dict[int, Finding] = {}
        self._keys: KnownKeys = {}
        self.days = {number: self._read(number) for number in days_of(window)}

    def ranges_to_fetch(self) -> list[Window]:
        """Returns the parts of the window that are not settled, oldest first. The last ends the window."""
        window, unsettled, whole_days = self._window, [], []
        for day in self.days.values():
            holes = ~day.settled[day.inside(window)]
            unsettled.append(holes)
            whole_days.append(np.full(len(holes), day.source not in ("", self._source) and holes.any()))
        # A day that another server left holes in is asked for whole, with the bucket after it: that takes
        # fewer queries than each hole would, and the buckets beside a hole may be incomplete.
        again = np.concatenate(whole_days)
        wanted = np.concatenate(unsettled) | again
        wanted[1:] |= again[:-1]
        wanted[-1] = True  # its value depends on the window's end
        # One bucket of overlap shows whether the server has forgotten, or is another cluster's.
        wanted[:-1] |= wanted[1:]
        edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)) + window.first_bucket - 1
        return [
            Window(max(start * BUCKET_SECONDS, window.start), min(stop * BUCKET_SECONDS, window.end))
            for start, stop in edges.reshape(-1, 2).tolist()
        ]

    def update(self, number: int, change: Callable[[Day], Day]) -> None:
        """Applies the change to the file as it is by now, which another run may have added to."""
        with self._folder.locked(self._path):
            stored = self._read(number, locked=True)
            self.days[number] = change(stored)
            if self.days[number] is not stored:
                self._folder.write(day_path(self._path, number), encode(self._namespace, self.days[number]))

    def history(self, pods: Container[str] | None = None, fresh: StoredRecords | None = None) -> History:
        """Joins the days. `fresh` records are this run's, and count even for a pod with no usage."""
        days, window = list(self.days.values()), self._window
        tracks = join_days(days, window, pods)
        running = {track.pod for track in tracks}
        stored = {key: record for key, record in self.records().items() if key[0] in running}
        records = merge_records([stored, fresh or {}])
        findings: dict[str, None] = {}
        partial = any(not self.days[number].keys for number in self._damage)
        for day in days:
            inside = day.inside(window)
            partial |= bool(day.in_state(PARTIAL, PARTIAL_FOR_GOOD)[inside].any())
            findings |= {finding: None for finding, buckets in day.findings.items() if buckets[inside].any()}
        return History(
            tracks=tracks,
            records=tuple(PodRecord.model_validate_json(records[key].text) for key in sorted(records)),
            findings=(*map(Finding.model_validate_json, findings), *self._damage.values()),
            queries=tuple(sorted({query for day in days for query in day.queries})),
            complete=not partial,
        )

    def records(self) -> StoredRecords:
        return merge_records(day.records for day in self.days.values())

    def _read(self, number: int, *, locked: bool = False) -> Day:
        """Reads a day, which is empty if its file is missing or damaged. A writer quarantines the latter."""
        path = day_path(self._path, number)
        try:
            _, day = read_day(self._path, number, self._keys) or (None, Day(number))
        except DamagedFile as damage:
            if self._source and not locked:  # another run may be replacing it
                with self._folder.locked(self._path):
                    return self._read(number, locked=True)
            outcome = "It was skipped. A run that reaches Prometheus replaces it."
            if locked:
                place = self._folder.quarantine(path)
                outcome = (
                    f"It was moved to {place}, and that day is fetched again if Prometheus still has it."
                )
            message = f"{path} is damaged: {damage}. {outcome}"
            log.warning("%s", message)
            self._damage[number] = Finding(code=FindingCode.STORE_DAMAGED, message=message)
            return Day(number)
        return day if self._source in (None, day.source) else day.reopened()
