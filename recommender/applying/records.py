"""The undo record lives in `models.resize.records`."""

from models.resize.records import (
    UndoStep,
    net_edits,
    read_record,
    read_steps,
    read_stop,
    template_edits,
    write_record,
    write_steps,
)

__all__ = [
    "UndoStep",
    "net_edits",
    "read_record",
    "read_steps",
    "read_stop",
    "template_edits",
    "write_record",
    "write_steps",
]
