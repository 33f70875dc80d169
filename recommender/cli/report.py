"""`recommend`: the report."""

import sys
from datetime import UTC, datetime

from recommender.cli.flags import CommandFlags
from recommender.settings import Settings

GROUPS = ("scope", "window", "source", "prometheus", "kubernetes", "sizing", "store", "history")
OUTPUTS = ("table", "json", "yaml", "csv", "markdown", "html", "summary")


def run(_: CommandFlags, settings: Settings) -> int:
    from models.devices.catalog import load_catalog
    from models.findings import FindingCode
    from recommender import pipeline
    from recommender.formats.render import render

    report = pipeline.run(settings, datetime.now(UTC))
    sys.stdout.write(render(report, settings.output, sys.stdout.encoding, load_catalog(settings.gpus)))
    if settings.output == "table" and (settings.target_gpu or settings.min_history):
        from recommender.formats.entry_rows import titled_blocks

        sized = (entry for entry in report.recommendations if not entry.has(FindingCode.TOO_LITTLE_DATA))
        print(*titled_blocks(sized), sep="\n")
    return pipeline.exit_status(report.findings, settings)
