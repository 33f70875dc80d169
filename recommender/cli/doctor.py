"""`recommend doctor`: what a first run depends on, and the fix for whatever is missing."""

import sys
from collections import Counter
from datetime import UTC, datetime
from itertools import groupby

from models.errors import UsageError
from models.reporting.diagnosis import Diagnosis
from recommender.checking.doctor import diagnose
from recommender.cli.flags import CommandFlags
from recommender.formats.layout import Page
from recommender.formats.render import render_value
from recommender.pipeline import window_of
from recommender.settings import Settings
from recommender.store.persistence import save_result

GROUPS = ("scope", "window", "prometheus", "kubernetes", "store")
OUTPUTS = ("table", "json", "yaml")


def run(_: CommandFlags, settings: Settings) -> int:
    if settings.demo or settings.files:
        raise UsageError("doctor checks a cluster, not the demo or files.", "Unset `demo` and `from`.")
    now = datetime.now(UTC)
    diagnosis = diagnose(settings, window_of(settings, now), now)
    sys.stdout.write(
        _table(diagnosis) if settings.output == "table" else render_value(diagnosis, settings.output)
    )
    if settings.store:
        save_result(diagnosis, settings, now)
    return int(any(check.status == "failed" for check in diagnosis.checks))


def _table(diagnosis: Diagnosis) -> str:
    page, lines = Page(sys.stdout.encoding), []
    for namespace, checks in groupby(diagnosis.checks, lambda check: check.namespace):
        lines.append(page.safe(f"Namespace {namespace}" if namespace else "Cluster"))
        for check in checks:
            head = f"  {check.status.replace('failed', 'FAILED'):<9}{check.name:<21}"
            lines += page.wrap(check.detail, head)
            if check.fix and check.status != "ok":
                lines += page.wrap(f"Fix: {check.fix}", " " * len(head))
        lines.append("")
    counts = Counter(check.status for check in diagnosis.checks)
    lines.append(f"{counts['ok']} passed, {counts['warning']} with a warning, {counts['failed']} failed.")
    return "\n".join(lines) + "\n"
