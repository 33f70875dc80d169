"""The changes of size that regressed, kept after the window has moved past them. A stored format."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

import orjson
from pydantic import ValidationError

from models.kube.owners import WorkloadKey
from models.report import Report
from models.size_changes import SizeChange
from models.values import Value, dig
from recommender.store import layout
from recommender.store.folders import DamagedFile, Folder, ReadOnlyStore, newer_format, read_file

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
    """Those of the 90 days up to an epoch second."""
    found: dict[WorkloadKey, list[SizeChange]] = defaultdict(list)
    for kept in _read(_path(store, namespace)):
        if 0 <= end - kept.change.at.timestamp() <= _KEPT_FOR.total_seconds():
            found[WorkloadKey(*kept.workload)].append(kept.change)
    return found


def remember(store: Path, report: Report, now: datetime) -> None:
    """Adds the report's to those of other reports, which may cover other workloads or other days."""
    found: dict[str, list[_Regression]] = defaultdict(list)
    for entry in report.recommendations:
        for change in entry.changes:
            if change.verdict == "regressed":
                found[entry.namespace].append(_Regression(workload=entry.key, change=change))
    folder = Folder(store)
    for namespace, regressions in found.items():
        path = _path(store, namespace)
        try:
            with folder.locked(path.parent):
                recent = (kept for kept in _read(path) if now - kept.change.at <= _KEPT_FOR)
                newest = {
                    (kept.workload, kept.change.before, kept.change.after): kept
                    for kept in (*recent, *regressions)
                }
                folder.write(path, _File(regressions=tuple(newest.values())).model_dump_json().encode())
        except ReadOnlyStore:
            _LOG.warning("The store is read-only, so what regressed in %s is not remembered.", namespace)


def _path(store: Path, namespace: str) -> Path:
    return store / "regressions" / f"{layout.namespace_folder(store, namespace).name}.json"


def _read(path: Path) -> tuple[_Regression, ...]:
    try:
        content = orjson.loads(read_file(path, _LIMIT_MIB) or b"{}")
        if isinstance(version := dig(content, "schema_version"), int) and version > 1:
            raise newer_format(path, version)
        return _File.model_validate(content).regressions
    except (DamagedFile, orjson.JSONDecodeError, ValidationError):
        _LOG.warning("%s is damaged, so only regressions inside the window are known. Remove it.", path)
        return ()
