"""What a run leaves in --store, and how shards that share a store become one report."""

import logging
from datetime import UTC, datetime

from pydantic import BaseModel

from models.errors import UsageError
from models.report import Report
from models.reporting.merging import merge_reports
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS
from recommender.settings import Settings
from recommender.store.documents import DocumentStore
from recommender.store.folders import Folder, ReadOnlyStore
from recommender.store.layout import digest
from recommender.store.manifest import register_cluster, update_manifest
from recommender.store.retention import apply_retention, remove_old_results
from recommender.store.shard_runs import ShardRuns
from recommender.store.windows import window_length

# Shards that differ in any of these would not give a single run's report, so they never meet.
_SHARED_SETTINGS = {
    *("namespaces", "all_namespaces", "term", "window", "prometheus_only", "cluster_label", "shard_run"),
    *("policy", "max_slowdown", "group_by_label", "sharing", "mig_strategy", "cost", "performance"),
    *("gpus", "kinds", "runtimes"),
}

log = logging.getLogger(__name__)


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
        merged = merge_reports(parts)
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
