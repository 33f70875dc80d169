"""`recommend merge`: the shards' reports as one."""

import argparse
import sys
from datetime import UTC, datetime
from pathlib import Path

from models.errors import RightsizerError, UsageError
from recommender.settings import Settings

USAGE = "%(prog)s [REPORT ...] [options]"
GROUPS = ("store",)
OUTPUTS = ("table", "json", "yaml", "csv", "markdown", "html", "summary")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a shard's report, saved with -o json (default: the parts of the latest sharded run in --store)"
    parser.add_argument("reports", nargs="*", type=Path, metavar="REPORT", help=about)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from collectors.documents import read_document
    from models.report import Report
    from models.reporting.merging import merge_reports
    from recommender.formats.render import render
    from recommender.store.persistence import save_result
    from recommender.store.shard_runs import ShardRuns

    if arguments.reports:
        parts = [read_document(path, Report) for path in arguments.reports]
    elif not settings.store:
        raise UsageError("There is nothing to merge.", "Name the shards' reports, or their --store.")
    elif not (parts := ShardRuns(settings.store).newest_parts()):
        raise RightsizerError(
            f"{settings.store} holds no shard's part; parts are kept for two days.",
            "Run each shard with --shard I/N and this --store.",
        )
    report = merge_reports(parts)
    save_result(report, settings, datetime.now(UTC), report.generated_at)
    sys.stdout.write(render(report, settings.output))
    return 0
