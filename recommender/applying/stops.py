"""Stops a workload the way its kind is stopped, with the record by which `undo` starts it again."""

from datetime import datetime

from models.kube.kinds import Kind
from models.resize.edits import prune
from models.resize.guards import Refusal
from models.resize.records import StopRecord, read_stop, stop_in_force, write_stop
from models.values import Json, dig, put


def stop_and_record(kind: Kind, document: Json, now: datetime) -> None:
    if kind.stop is None or kind.stop.holds(document):
        raise Refusal("Something else has stopped it.")
    path, value = kind.stop.path, kind.stop.value_at(now)
    write_stop(document, StopRecord(at=now, path=path, before=dig(document, *path), after=value))
    put(document, path, value)


def take_back_stop(kind: Kind, document: Json) -> None:
    """Removes the record, and puts the old value back unless someone has set another since."""
    record = read_stop(document)
    if record and stop_in_force(document):
        if kind.stop is None or record.path != kind.stop.path:
            raise Refusal(f"Its record names a field that does not stop a {kind.kind}.", "Start it by hand.")
        put(document, record.path, record.before)
        prune(document, record.path[:-1], len(record.path) - 2)
    write_stop(document, None)
