"""`recommend`: the report."""

import argparse
import sys
from datetime import UTC, datetime

from recommender.settings import Settings

GROUPS = ("scope", "window", "source", "prometheus", "kubernetes", "sizing", "store", "history")
OUTPUTS = ("table", "json", "yaml", "csv", "markdown", "html")


def run(_: argparse.Namespace, settings: Settings) -> int:
    from recommender import pipeline
    from recommender.formats.render import render

    report = pipeline.run(settings, datetime.now(UTC))
    sys.stdout.write(render(report, settings.output, sys.stdout.encoding))
    return pipeline.exit_status(report.findings, settings)
