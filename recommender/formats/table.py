"""The report as a table: for a terminal (100 columns, no colour), or in Markdown for a wiki or a team."""

from collections import Counter
from collections.abc import Container, Iterator
from itertools import groupby, zip_longest

from models.findings import FindingCode
from models.plan import Plan
from models.report import Recommendation, Report
from models.reporting.priorities import has_ended, recoverable_gpu_hours
from models.sizes import ModelName
from recommender.formats import summaries, words
from recommender.formats.blocks import Block, Code, Item, Section, Table, to_markdown, to_terminal
from recommender.formats.entry_rows import (
    KEPT,
    facts,
    needs_reading,
    resource_rows,
    saving_lines,
    slower_requests,
    titled_blocks,
)
from recommender.formats.opening import opening_of
from recommender.formats.remedies import explain_command
from recommender.formats.terminal import Page

_HEADER = ("", "PEAK USE", "LATEST", "NOW", "COST", "PERFORMANCE", "SAVES")
_MARKDOWN_HEADER = ("Namespace", "Workload", "Peak use", "Now", "Cost", "Performance", "Saves", "Findings")
_LATEST = _HEADER.index("LATEST")
_INDENT = 2
_COMMON_FROM = 4  # entries
_DEFAULTS = "Defaults to suit the performance sizes"
_LEGEND = "Sizes are request/limit; two savings are cost / performance."


def render_table(report: Report, plan: Plan | None, output: str, encoding: str) -> str:
    """Renders a `table`, `markdown`, or a `summary` of only the opening and the report's own findings."""
    title, heading, opening = (
        summaries.title(report),
        summaries.heading_lines(report),
        opening_of(report, plan),
    )
    findings = Section("", summaries.finding_items(summaries.data_findings(report), "! "))
    if output == "markdown":
        return to_markdown(
            f"Sizes for {title}", [Section("", heading), *opening, findings, *_details(report)]
        )
    page, top = Page(encoding), [Section("", [title, *heading]), *opening]
    if output == "summary":
        return to_terminal([*top, findings], page)
    # Defaults are for one namespace only; for more, they would outweigh the advice.
    has_defaults = len(report.namespaces) == 1 and report.source != "files"
    defaults = summaries.suggestions(report.namespaces[0]) if has_defaults else []
    spend, totals = summaries.spend_line(report), summaries.totals_table(report, "  ")
    document = [
        *top,
        Section("", [Code(list(_entries(report, page)))]),
        findings,
        Section(f"{_DEFAULTS}, once those are applied:", [Table((), defaults)]),
        Section(spend, [totals]) if totals.rows else Section("", [spend]),
        Section("", _footer(report) if report.recommendations else []),
    ]
    return to_terminal(document, page)


def _details(report: Report) -> list[Section]:
    """Gives what follows the opening in Markdown, which has room for every finding and size to paste."""
    entries = report.recommendations
    advice = Table(_MARKDOWN_HEADER, [_markdown_row(entry, report) for entry in entries])
    to_paste = titled_blocks(
        entry for entry in entries if entry.performance != entry.current and not has_ended(entry, report)
    )
    defaults = [(each.namespace, *row) for each in report.namespaces for row in summaries.suggestions(each)]
    return [
        Section("Totals", [summaries.spend_line(report), summaries.totals_table(report, "of which ")]),
        Section("Advice", [f"Biggest GPU saving first. {_LEGEND}", advice] if entries else []),
        Section("Findings and alternatives", [_all_findings(entry) for entry in entries]),
        Section("To paste", [Code(to_paste[1:], "yaml")]),
        Section(_DEFAULTS, [Table(("Namespace", "For", "Suggested"), defaults)]),
    ]


def _markdown_row(entry: Recommendation, report: Report) -> tuple[str, ...]:
    rows = resource_rows(entry)
    peaks = (f"{row.label} {row.peak}" + (f" (latest {row.reading})" if row.reading else "") for row in rows)
    return (
        entry.namespace,
        f"{words.workload(entry)} ({facts(entry)})",
        "; ".join(peaks),
        words.size(entry.current),
        _advised(entry, "cost"),
        _advised(entry, "performance"),
        "; ".join(filter(None, (*saving_lines(entry, report.prices), slower_requests(entry)))),
        ", ".join(summaries.listed_codes(entry)),
    )


def _advised(entry: Recommendation, model: ModelName) -> str:
    if entry.size(model) != entry.current:
        return words.size(entry.size(model))
    return KEPT if summaries.withholding(entry) else words.NO_CHANGE


def _all_findings(entry: Recommendation) -> Section:
    items = [Item(finding.message, finding.code) for finding in summaries.listed_findings(entry)]
    items += (Item(option.message, f"Alternative, {option.type}") for option in entry.alternatives)
    return Section(f"In {entry.namespace}, {words.workload(entry)}", items)


def _has_readings(report: Report) -> bool:
    return any(entry.observed.reading for entry in report.recommendations)


def _entries(report: Report, page: Page) -> Iterator[str]:
    """Lays out the entries for a terminal. Their rows share one set of columns, with notes in between."""
    if not report.recommendations:
        return
    blocks = [[list(_HEADER)], *(_cells(entry, report) for entry in report.recommendations)]
    if not _has_readings(report):
        blocks = [[row[:_LATEST] + row[_LATEST + 1 :] for row in block] for block in blocks]
    widths = page.widths([row for block in blocks for row in block], _INDENT)
    several = len({entry.namespace for entry in report.recommendations}) > 1 or len(report.namespaces) != 1
    common = _common_notes(report)
    pairs = zip(report.recommendations, blocks[1:], strict=True)
    for index, (title, members) in enumerate(groupby(pairs, key=lambda pair: _section(pair[0]))):
        if index:
            yield ""
        yield f"-- {title} ".ljust(page.width, "-")
        yield from page.row(blocks[0][0], widths, _INDENT)
        for entry, block in members:
            name = words.full_name(entry) if several else words.workload(entry)
            yield from page.wrap(f"{name} ({facts(entry)}){'' if block else _verdict(entry)}", "", " " * 4)
            for row in block:
                yield from page.row(row, widths, _INDENT)
            yield from _notes(entry, common, page)
    if common:
        counts = ", ".join(f"{code} ({count})" for code, count in common.items())
        yield from ["", *page.wrap(f"Notes that many containers have: {counts}")]


def _section(entry: Recommendation) -> str:
    if recoverable_gpu_hours(entry) > 0:
        return "GPU time to free, biggest saving first"
    return "Other containers with a GPU" if entry.current.gpu else "Containers without a GPU"


def _verdict(entry: Recommendation) -> str:
    return ": no advice" if summaries.withholding(entry) else ": no change"


def _cells(entry: Recommendation, report: Report) -> list[list[str]]:
    """Gives a row for the GPU, and for CPU and memory where they change or have a reading to show."""
    rows = [row for row in resource_rows(entry) if row.label == "GPU" or row.changes or row.reading]
    savings = saving_lines(entry, report.prices)
    blank = [""] * (len(_HEADER) - 1)
    return [[*(row or blank), saving or ""] for row, saving in zip_longest(rows, savings)]


def _minor_codes(entry: Recommendation) -> list[str]:
    # The last column already says "needs repartitioning".
    minor = (finding for finding in summaries.listed_findings(entry) if not needs_reading(entry, finding))
    return list(
        dict.fromkeys(finding.code for finding in minor if finding.code != FindingCode.NOT_SCHEDULABLE)
    )


def _common_notes(report: Report) -> dict[str, int]:
    """Counts the notes that many entries have. They are said once, or they would hide the rare ones."""
    counts = Counter(code for entry in report.recommendations for code in _minor_codes(entry))
    least = max(_COMMON_FROM, len(report.recommendations) / 3)
    return {code: count for code, count in counts.most_common() if count >= least}


def _notes(entry: Recommendation, common: Container[str], page: Page) -> Iterator[str]:
    if slower := slower_requests(entry):
        yield from page.wrap(slower, "  ", "    ")
    for finding in entry.findings:
        if needs_reading(entry, finding):
            yield from page.wrap(f"{finding.code}: {finding.message}", "  ! ")
    parts = (
        ("notes", [code for code in _minor_codes(entry) if code not in common]),
        ("alternatives", dict.fromkeys(option.gpu_model or option.type for option in entry.alternatives)),
    )
    if text := "; ".join(f"{label}: {', '.join(names)}" for label, names in parts if names):
        yield from page.wrap(text, "  ", "    ")


def _footer(report: Report) -> list[Block]:
    command = explain_command(report.recommendations[0], report)
    return [
        f"{_LEGEND} LATEST is from metrics.k8s.io." if _has_readings(report) else _LEGEND,
        f"For the steps, notes and alternatives: `{command}`",
        summaries.SYNTHETIC if report.source == "demo" else "",
    ]
