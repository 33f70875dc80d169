"""What a run leaves in --store, and how shards that share a store become one report.

Each run has a folder named after that end, and after a `key` that stands for the run's settings.
"""

import logging
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel

from collectors.text_files import DamagedFile
from models.devices.catalog import load_catalog
from models.errors import UsageError
from models.report import TERM_DAYS, Report
from models.reporting.merging import merge_reports
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS
from recommender.settings import Settings
from recommender.store import layout
from recommender.store.documents import DocumentStore, pack, unpack
from recommender.store.folders import Folder, ReadOnlyStore, names_in
from recommender.store.layout import digest
from recommender.store.manifest import read_manifest, register_cluster, update_manifest
from recommender.store.retention import apply_retention, remove_old_results

# How long after the first shard another may start and still belong to its run.
UNNAMED_SECONDS = 1800  # a guess, which is all there is to go by
NAMED_SECONDS = DAY_SECONDS  # only so that a name used twice by mistake cannot stop the clock

log = logging.getLogger(__name__)
# Shards that differ in any of these would not give a single run's report, so they never meet.
_SHARED_SETTINGS = {
    *("namespaces", "all_namespaces", "term", "window", "prometheus_only", "cluster_label", "shard_run"),
    *("policy", "max_slowdown", "group_by_label", "sharing", "mig_strategy", "cost", "performance"),
    *("gpus", "kinds", "runtimes"),
}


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


def window_length(settings: Settings) -> float:
    """Returns the window's seconds: --window, or else --term, or else the long term."""
    return settings.window or TERM_DAYS[settings.term or "long"] * DAY_SECONDS


def save_result(document: BaseModel, settings: Settings, now: datetime, made: datetime | None = None) -> None:
    """Stores a report, plan, back-test or diagnosis, as of `made` or now. Does nothing without --store."""
    if not settings.store:
        return
    root, store = settings.store, DocumentStore(settings.store)
    # Only a report on the cluster may set a store's retention, or remove the cluster's files.
    period = (
        document.window if isinstance(document, Report) and document.source not in ("demo", "files") else None
    )
    window = period and (period.end - period.start).total_seconds()
    retention = asked_retention(settings, window) if window else None
    asked = "retention" in settings.model_fields_set
    if settings.files and asked:
        log.warning("--retention was ignored: a run with --from keeps to the store's own.")
    try:
        if cluster := getattr(document, "cluster", None):
            identity = {"api_server": cluster}
            update_manifest(
                Folder(root), lambda known: register_cluster(known, root, identity, settings.same_cluster)
            )
        if window:
            apply_retention(Folder(root), retention, now.timestamp(), history=False)
        elif isinstance(document, Report) and document.source != "cluster":
            shorter = settings.retention if asked and document.source == "demo" else None
            remove_old_results(Folder(root), document.source, shorter, now.timestamp())
        store.save(document, min(made or now, now))
    except ReadOnlyStore as error:
        if settings.prometheus_url:  # a scheduled run that keeps nothing must not look healthy
            raise
        log.warning("The %s was not stored. %s", type(document).__name__.lower(), error.cause)


def save_report(report: Report, settings: Settings, now: datetime) -> None:
    """Stores a report. A shard's part is kept apart, until the last shard stores the merged one."""
    if not settings.store:
        return
    if not (report.shard and report.window):
        save_result(report, settings, now)
        return
    runs, key, end = ShardRuns(settings.store), _shard_run_key(settings), report.window.end
    if parts := runs.save_part(key, end, report.shard, report):
        merged = merge_reports(parts, load_catalog(settings.gpus))
        save_result(merged, settings, max(now, merged.generated_at or now), merged.generated_at)
        runs.mark_merged(key, end)
        log.info("This was the last of %d shards: their merged report is in %s.", len(parts), settings.store)


def shard_end(settings: Settings, now: datetime) -> datetime:
    """Returns the end of the window, the same for every shard of a run.

    With a store it is the first shard's start. Without one it is the last quarter of an hour, which
    shards that start on both sides of one disagree on; `merge` then says so.
    """
    if settings.store and not (settings.demo or settings.files):
        asked_retention(settings)  # a bad one is refused before the run is joined
    if settings.end or not settings.shard:
        return settings.end or now
    if not settings.store:
        return datetime.fromtimestamp(now.timestamp() // BUCKET_SECONDS * BUCKET_SECONDS, UTC)
    start, named = now.replace(microsecond=0), settings.shard_run is not None
    return ShardRuns(settings.store).join(_shard_run_key(settings), settings.shard, start, named=named)


def settings_digest(settings: Settings) -> str:
    """Digests the settings for each part, so that files from shards with other settings are not merged."""
    return digest(settings.model_dump_json(include=_SHARED_SETTINGS - {"shard_run"}).encode())


def _shard_run_key(settings: Settings) -> str:
    count = settings.shard[1] if settings.shard else 1
    return digest(f"{count} {settings.model_dump_json(include=_SHARED_SETTINGS)}".encode())


def asked_retention(settings: Settings, window_seconds: float | None = None) -> float | None:
    """Returns the retention asked for, if any. Refuses one that would remove what the run itself needs."""
    if "retention" not in settings.model_fields_set:
        return None
    if settings.retention < DAY_SECONDS:
        raise UsageError(
            f"--retention is {settings.retention / 60:g} minutes, which would remove nearly all history.",
            "Give at least 1d. The unit m is minutes: for six months, give 180d.",
        )
    window = window_seconds or window_length(settings)
    if round(settings.retention) < round(window):
        kept, read = (f"{seconds / DAY_SECONDS:g}d" for seconds in (settings.retention, window))
        raise UsageError(
            f"--retention {kept} is shorter than the window of {read}, so it would remove history in use.",
            f"Give --retention {read} or more. To keep less, as on a full disk, add --window {kept}.",
        )
    return settings.retention
