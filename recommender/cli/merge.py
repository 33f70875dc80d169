"""`recommend merge`: the shards' reports as one."""

import sys
from datetime import UTC, datetime
from pathlib import Path

from models.devices.catalog import load_catalog
from models.errors import RightsizerError, UsageError
from models.reporting.merging import merge_reports
from recommender.cli.flags import CommandFlags, positional
from recommender.cli.saved_reports import load_report
from recommender.formats.render import render
from recommender.settings import Settings
from recommender.store.persistence import ShardRuns, save_result

USAGE = "%(prog)s [REPORT ...] [options]"
GROUPS = ("store",)
OUTPUTS = ("table", "json", "yaml", "csv", "markdown", "html", "summary")


class Flags(CommandFlags):
    reports: tuple[Path, ...] = positional(
        "a shard's report, saved with -o json (default: the parts of the latest sharded run in --store)",
        metavar="REPORT",
    )


def run(flags: Flags, settings: Settings) -> int:
    if flags.reports:
        parts = [load_report(path) for path in flags.reports]
    elif not settings.store:
        raise UsageError("There is nothing to merge.", "Name the shards' reports, or their --store.")
    elif not (parts := ShardRuns(settings.store).newest_parts()):
        raise RightsizerError(
            f"{settings.store} holds no shard's part; parts are kept for two days.",
            "Run each shard with --shard I/N and this --store.",
        )
    report = merge_reports(parts, load_catalog(settings.gpus))
    save_result(report, settings, datetime.now(UTC), report.generated_at)
    sys.stdout.write(render(report, settings.output, catalog=load_catalog(settings.gpus)))
    return 0
