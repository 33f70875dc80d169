"""How the shards of one run agree on the window's end, and collect their parts of the report.

Each run has a folder named after that end, and after a `key` that stands for the run's settings.
"""

import logging
from datetime import datetime
from pathlib import Path

from collectors.text_files import DamagedFile
from models.report import Report
from models.usage.buckets import DAY_SECONDS
from recommender.store import layout
from recommender.store.documents import pack, unpack
from recommender.store.folders import Folder, names_in
from recommender.store.manifest import read_manifest, update_manifest

# How long after the first shard another may start and still belong to its run.
UNNAMED_SECONDS = 1800  # a guess, which is all there is to go by
NAMED_SECONDS = DAY_SECONDS  # only so that a name used twice by mistake cannot stop the clock

log = logging.getLogger(__name__)


class ShardRuns:
    def __init__(self, path: Path) -> None:
        self._folder, self._parent = Folder(path), path / layout.SHARDS_FOLDER

    def join(self, key: str, shard: tuple[int, int], now: datetime, *, named: bool) -> datetime:
        """Returns the window's end for the run that this shard belongs to, or `now` if it starts one."""
        update_manifest(self._folder, lambda manifest: manifest)
        with self._folder.locked(self._parent):
            for folder, end in reversed(self._runs()):
                age = abs((now - end).total_seconds())
                if folder.name.endswith(key) and age <= (NAMED_SECONDS if named else UNNAMED_SECONDS):
                    if (layout.MERGED_NAME if named else _part_name(*shard)) not in names_in(folder):
                        return end
                    break
            self._folder.make(self._path(key, now))
        return now

    def save_part(self, key: str, end: datetime, shard: tuple[int, int], part: Report) -> list[Report]:
        """Stores a part. Returns every part of the run if none is missing, and otherwise none."""
        update_manifest(self._folder, lambda manifest: manifest)
        folder, count, data = self._path(key, end), shard[1], pack(part)
        with self._folder.locked(self._parent):
            self._folder.write(folder / _part_name(*shard), data)
            if {_part_name(index, count) for index in range(count)} - set(names_in(folder)):
                return []
        return _parts(folder)

    def mark_merged(self, key: str, end: datetime) -> None:
        """Notes that the merged report is stored."""
        self._folder.write(self._path(key, end) / layout.MERGED_NAME, b"")

    def newest_parts(self) -> list[Report]:
        """Returns the parts of the run with the latest end, among the runs that have any."""
        read_manifest(self._folder.root)  # refuses a newer format
        return next(filter(None, (_parts(folder) for folder, _ in reversed(self._runs()))), [])

    def _runs(self) -> list[tuple[Path, datetime]]:
        ends = ((name, layout.stamped(layout.SHARD_RUN_NAME, name)) for name in names_in(self._parent))
        return [(self._parent / name, end) for name, end in ends if end]

    def _path(self, key: str, end: datetime) -> Path:
        return self._parent / f"{layout.stamp(end)}-{key}"


def _parts(folder: Path) -> list[Report]:
    parts = []
    for name in filter(layout.PART_NAME.fullmatch, names_in(folder)):
        try:
            parts.append(unpack(folder / name, Report))
        except DamagedFile as damage:
            log.warning("%s is damaged: %s.", folder / name, damage)
    return [part for part in parts if part is not None]


def _part_name(index: int, count: int) -> str:
    return f"{index}-of-{count}.json.gz"
