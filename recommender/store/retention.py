"""Removes what has outlived the retention, and nothing that the store did not write itself."""

import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from collectors.text_files import DamagedFile
from models.usage.buckets import DAY_SECONDS, HOUR_SECONDS
from recommender.store import layout
from recommender.store.folders import TEMPORARY_NAME, Folder, names_in, read_file
from recommender.store.manifest import read_manifest, update_manifest

DEFAULT_RETENTION_SECONDS = 400.0 * DAY_SECONDS  # a year, and time to compare with the one before
SHARD_PARTS_SECONDS = 2 * DAY_SECONDS  # time to look into a failed run, and to rerun a shard
_ABANDONED_SECONDS = HOUR_SECONDS  # no write takes this long

log = logging.getLogger(__name__)


def oldest_day(now: float, retention_seconds: float) -> int:
    """Returns the oldest day to keep. A day goes when the whole of it is older than the retention."""
    return int((now - retention_seconds) // DAY_SECONDS)


def apply_retention(folder: Folder, asked_seconds: float | None, now: float, *, history: bool) -> float:
    """Removes old documents, with `history` old days too, and returns the retention in force.

    Only a run that adds history removes any, so reading an archived store does not wear it away.

    The store remembers what was last asked for, so that a run by hand with no --retention cannot cut a
    longer one down to the default. Removal comes first, since the disk may be full.
    """
    remembered = read_manifest(folder.root).retention_seconds
    seconds = asked_seconds or remembered or DEFAULT_RETENTION_SECONDS
    old = _old_days(folder.root, now, seconds) if history else ()
    removed: Counter[str] = Counter()
    for path in itertools.chain(old, _old_documents(folder.root, now, seconds)):
        with contextlib.suppress(OSError):  # another run was first, or the next write will say why not
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink()
                removed[path.relative_to(folder.root).parts[0]] += not TEMPORARY_NAME.fullmatch(path.name)
    del removed[layout.SHARDS_FOLDER]  # parts go after two days, whatever the retention
    if counts := ", ".join(f"{count:,} in {name}/" for name, count in removed.items() if count):
        shortened = seconds < (remembered or DEFAULT_RETENTION_SECONDS)
        level = logging.WARNING if shortened else logging.INFO
        message = "A retention of %gd removed older files from %s: %s."
        log.log(level, message, seconds / DAY_SECONDS, folder.root, counts)
    if asked_seconds:
        update_manifest(folder, lambda known: known.model_copy(update={"retention_seconds": asked_seconds}))
    return seconds


def remove_old_results(folder: Folder, source: str, asked_seconds: float | None, now: float) -> None:
    """Removes old documents of the demo, or of files, alone, and leaves the store's retention as it is."""
    seconds = asked_seconds or read_manifest(folder.root).retention_seconds or DEFAULT_RETENTION_SECONDS
    for path in _old_documents(folder.root, now, seconds):
        if (name := layout.DOCUMENT_NAME.fullmatch(path.name)) and name[2] == source:
            with contextlib.suppress(OSError):  # another run was first
                path.unlink()


def _old_days(root: Path, now: float, seconds: float) -> Iterator[Path]:
    for folder in filter(lambda folder: _inside(root, folder), layout.namespace_folders(root)):
        yield from _abandoned(folder)
        old = [number for number in layout.days_in(folder) if number < oldest_day(now, seconds)]
        yield from filter(_is_our_day, (layout.day_path(folder, number) for number in old))


def _old_documents(root: Path, now: float, seconds: float) -> Iterator[Path]:
    yield from _abandoned(root)
    for folder in (root / name for name in layout.DOCUMENT_FOLDERS.values() if _inside(root, root / name)):
        yield from _abandoned(folder)
        for name in names_in(folder):
            if (made := layout.stamped(layout.DOCUMENT_NAME, name)) and made.timestamp() < now - seconds:
                yield folder / name
    for name in names_in(root / layout.SHARDS_FOLDER):
        folder = root / layout.SHARDS_FOLDER / name
        if (
            layout.SHARD_RUN_NAME.fullmatch(name)
            and _inside(root, folder)
            and _idle(folder, SHARD_PARTS_SECONDS)
        ):
            yield from _abandoned(folder)
            yield from (folder / part for part in names_in(folder) if layout.PART_NAME.fullmatch(part))
            yield from (folder / layout.MERGED_NAME, folder)


def _inside(root: Path, folder: Path) -> bool:
    """Says whether the folder is in the store, with no link on the way to it."""
    return folder.is_dir() and folder.resolve() == root.resolve() / folder.relative_to(root)


def _abandoned(folder: Path) -> list[Path]:
    """Returns the temporary files that killed runs left behind."""
    paths = (folder / name for name in names_in(folder) if TEMPORARY_NAME.fullmatch(name))
    return [path for path in paths if _idle(path, _ABANDONED_SECONDS)]


def _idle(path: Path, seconds: float) -> bool:
    try:
        return path.lstat().st_mtime < time.time() - seconds
    except OSError:
        return False


def _is_our_day(path: Path) -> bool:
    """Says whether the file has our checksum, since other programs name Parquet files by date too."""
    from recommender.store.day_files import MAX_DAY_MIB, is_intact

    try:
        return is_intact(read_file(path, MAX_DAY_MIB) or b"")
    except DamagedFile:
        return False
