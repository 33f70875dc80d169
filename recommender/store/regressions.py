"""The changes of size that regressed, kept after the window has moved past them. A stored format."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from collectors.documents import load_document
from collectors.text_files import DamagedFile, decode_text
from models.kube.owners import WorkloadKey
from models.report import Recommendation, Report
from models.size_changes import UNSCHEDULABLE, SizeChange
from models.values import Value
from recommender.store import layout
from recommender.store.folders import Folder, ReadOnlyStore, read_file

Remembered = Mapping[WorkloadKey, Sequence[SizeChange]]

_LOG = logging.getLogger(__name__)
_KEPT_FOR = timedelta(days=90)
_LIMIT_MIB = 16


class _Regression(Value):
    workload: tuple[str, str, str, str | None, str]
    """A WorkloadKey."""
    change: SizeChange


class _File(Value):
    schema_version: Literal[1] = 1
    regressions: tuple[_Regression, ...] = ()


def recall(store: Path, namespace: str, end: float) -> Remembered:
    """Returns the namespace's regressions of the 90 days before `end`, which is in epoch seconds."""
    found: dict[WorkloadKey, list[SizeChange]] = defaultdict(list)
    for kept in _read(_path(store, namespace)):
        if 0 <= end - kept.change.at.timestamp() <= _KEPT_FOR.total_seconds():
            found[WorkloadKey(*kept.workload)].append(kept.change)
    return found


def remember(store: Path, report: Report, now: datetime) -> None:
    """Replaces the stored regressions of the report's workloads, except those later than its window."""
    entries: dict[str, list[Recommendation]] = defaultdict(list)
    for entry in report.recommendations:
        entries[entry.namespace].append(entry)
    folder, end = Folder(store), report.window.end if report.window else now
    for namespace, own in entries.items():
        path, keys = _path(store, namespace), {entry.key for entry in own}
        found = [
            _Regression(workload=entry.key, change=change)
            for entry in own
            for change in entry.changes
            # A size that found no node may do well once there is room for it.
            if change.verdict == "regressed"
            and UNSCHEDULABLE not in (signal.name for signal in change.signals)
        ]
        if not (found or path.exists()):
            continue
        try:
            with folder.locked(path.parent):
                others = (
                    kept
                    for kept in _read(path)
                    if (kept.workload not in keys or kept.change.at > end)
                    and now - kept.change.at <= _KEPT_FOR
                )
                folder.write(path, _File(regressions=(*others, *found)).model_dump_json().encode())
        except ReadOnlyStore:
            _LOG.warning("The store is read-only, so what regressed in %s is not remembered.", namespace)


def _path(store: Path, namespace: str) -> Path:
    return store / "regressions" / f"{layout.namespace_folder(store, namespace).name}.json"


def _read(path: Path) -> tuple[_Regression, ...]:
    try:
        data = read_file(path, _LIMIT_MIB)
        return load_document(decode_text(data), _File, path).regressions if data else ()
    except DamagedFile:
        _LOG.warning("%s is damaged, so only regressions inside the window are known. Remove it.", path)
        return ()
