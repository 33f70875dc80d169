"""Resolves conflicting pod records: several days, and this run, may each describe the same container."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from models.usage.history import PodRecord

_OWNER_FIELDS = ("kind", "name", "role", "run")
_DETAIL_FIELDS = ("labels", "node", "image", "size", "fingerprint")


class StoredRecord(NamedTuple):
    """A PodRecord as JSON, so that only the one that is chosen needs parsing."""

    confirmed: bool
    as_of: float  # epoch seconds
    text: str


StoredRecords = Mapping[tuple[str, str], StoredRecord]  # by pod and container


def stored_records(records: Iterable[PodRecord], end: float, now: float) -> StoredRecords:
    """Dates each record. Metrics describe a pod as of the query's `end`, and the API server as of now."""
    return {
        (record.pod, record.container): StoredRecord(
            record.confirmed, now if record.confirmed else min(end, now), record.model_dump_json()
        )
        for record in records
    }


def merge_records(groups: Iterable[StoredRecords]) -> dict[tuple[str, str], StoredRecord]:
    """Picks one record for each container: a confirmed one, else the later one, else the one given later."""
    chosen: dict[tuple[str, str], StoredRecord] = {}
    for group in groups:
        for key, record in group.items():
            known = chosen.get(key, record)
            known_wins = (known.confirmed, known.as_of) > (record.confirmed, record.as_of)
            older, newer = (record, known) if known_wins else (known, record)
            chosen[key] = newer if newer.confirmed or newer.text == older.text else _fill_blanks(newer, older)
    return chosen


def _fill_blanks(newer: StoredRecord, older: StoredRecord) -> StoredRecord:
    """Completes a record from an older one, so that a kube-state-metrics outage loses no owner or size."""
    new, old = PodRecord.model_validate_json(newer.text), PodRecord.model_validate_json(older.text)
    blanks = [name for name in _DETAIL_FIELDS if not getattr(new, name)]
    if new.kind == "Pod" or (new.size is None and old.size is not None):
        blanks += _OWNER_FIELDS
    filled = new.model_copy(update={name: getattr(old, name) for name in blanks})
    return newer if filled == new else newer._replace(text=filled.model_dump_json())
