"""`recommend explain NAME`: how each number for one workload came about."""

import difflib
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from models.costs.totals import totals_of
from models.errors import RightsizerError, UsageError
from models.report import NamespaceSummary, Recommendation, Report
from models.wording import listed
from recommender import pipeline
from recommender.cli.flags import CommandFlags, flag, positional
from recommender.cli.saved_reports import load_report
from recommender.formats.explanation import explain_all
from recommender.formats.render import render_value
from recommender.settings import Settings

GROUPS = ("scope", "window", "source", "prometheus", "kubernetes", "sizing", "store")
OUTPUTS = ("table", "json", "yaml")
USAGE = "%(prog)s NAME [options]"
_SIZING_FLAGS = {"demo", "files", "window", "term", "end", "prices", "policy", "max_slowdown"}


class Flags(CommandFlags):
    name: str = positional("a workload, KIND/NAME, or one of its pods or runs", ..., metavar="NAME")
    report: Path | None = flag("a report saved with -o json")
    container: str | None = flag("only this container", flags=["-c", "--container"], metavar="NAME")


def run(flags: Flags, settings: Settings) -> int:
    report = _report(flags, settings)
    entries = report.recommendations
    if flags.report and settings.namespaces and not settings.all_namespaces:
        entries = tuple(entry for entry in entries if entry.namespace in settings.namespaces)
    chosen = _in_container(_named(entries, flags.name), flags.container)
    if settings.output == "table":
        sys.stdout.write(explain_all(report, chosen, sys.stdout.encoding or "utf-8"))
    else:
        sys.stdout.write(render_value(_only(report, chosen), settings.output))
    return 0


def _report(flags: Flags, settings: Settings) -> Report:
    if flags.report is None:
        now = datetime.now(UTC)  # not `pipeline.run`: a look at one workload adds no report to the store
        return pipeline.build_report(pipeline.collect(settings, now), settings, now)
    # A setting from the environment or a file is a default; a flag that would do nothing is a mistake.
    if any(map(flags.given, _SIZING_FLAGS)):
        raise UsageError(
            "--report explains a saved report as it stands.",
            "Leave out --report, or the options for a source, a window and sizing.",
        )

    return load_report(flags.report)


def _named(entries: Sequence[Recommendation], name: str) -> list[Recommendation]:
    kind, _, bare = name.partition("/")
    kinds = (kind.lower(), kind.lower().removesuffix("s"))
    found = (
        [entry for entry in entries if entry.name == name]
        or [entry for entry in entries if entry.name == bare and entry.kind.lower() in kinds]
        or [entry for entry in entries if (entry.namespace, entry.name) == (kind, bare)]
        or [entry for entry in entries if _ran_as(entry, bare or name)]
    )
    if not found:
        raise RightsizerError(
            f"The report has no workload named {name[:300]!r}.", _hint(entries, bare or name)
        )
    return sorted(found, key=lambda entry: (entry.namespace, entry.kind, entry.name, entry.role or ""))


def _ran_as(entry: Recommendation, name: str) -> bool:
    members = entry.pool.members if entry.pool else ()
    return name != entry.name and (name in members or any(run.pod == name for run in entry.runs))


def _hint(entries: Sequence[Recommendation], name: str) -> str:
    spelt = {entry.name.lower(): f"{entry.kind}/{entry.name}" for entry in entries}
    wanted = name.lower()[:300]
    close = difflib.get_close_matches(wanted, spelt) + [key for key in spelt if wanted and wanted in key]
    if close:
        return f"Did you mean {listed([spelt[match] for match in dict.fromkeys(close)])}?"
    if not spelt:
        return "It has none in that namespace: check --namespace."
    return f"Check --namespace. It has {listed(list(spelt.values()))}."


def _in_container(entries: list[Recommendation], container: str | None) -> list[Recommendation]:
    chosen = [entry for entry in entries if container in (None, entry.container)]
    if not chosen:
        names = ", ".join(dict.fromkeys(entry.container for entry in entries))
        raise RightsizerError(f"{entries[0].name} has no container {container!r}.", f"It has {names}.")
    return chosen


def _only(report: Report, entries: list[Recommendation]) -> Report:
    """Returns a report of these entries alone, whose totals are theirs."""
    names = {entry.namespace for entry in entries}
    own = {name: totals_of([entry for entry in entries if entry.namespace == name]) for name in names}
    namespaces = tuple(
        NamespaceSummary(namespace=item.namespace, totals=own[item.namespace], queries=item.queries)
        for item in report.namespaces
        if item.namespace in own
    )
    findings = tuple(item for item in report.findings if item.namespace is None or item.namespace in own)
    update = {"recommendations": tuple(entries), "totals": totals_of(entries), "findings": findings}
    return report.model_copy(update={**update, "namespaces": namespaces})
