"""The report for a terminal: 100 columns, no colour, and nothing but ASCII of our own."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from itertools import groupby, zip_longest

from models.findings import FindingCode
from models.report import Recommendation, Report
from models.reporting.ordering import recoverable_gpu_hours
from recommender.formats import summaries, words
from recommender.formats.entry_rows import facts, needs_reading, resource_rows, saving_lines
from recommender.formats.layout import WIDTH, Page
from recommender.formats.opening import explain_command, opening_of

_HEADER = ("", "PEAK USE", "LATEST", "NOW", "COST", "PERFORMANCE", "SAVES")
_LATEST = _HEADER.index("LATEST")
_INDENT = 2
_COMMON_FROM = 4  # entries
_LEGEND = "Sizes are request/limit; two savings are cost / performance."


def render_table(report: Report, encoding: str = "utf-8") -> str:
    page = Page(encoding)
    sections = (
        *_opening(report, page),
        list(_entries(report, page)),
        list(_findings(report, page)),
        list(_suggestions(report, page)),
        list(_totals(report, page)),
        list(_footer(report, page)),
    )
    return _joined(sections)


def render_summary(report: Report, encoding: str = "utf-8") -> str:
    """The opening block, with the findings on the whole report: those say what it leaves out."""
    page = Page(encoding)
    return _joined([*_opening(report, page), list(_findings(report, page))])


def _joined(sections: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _opening(report: Report, page: Page) -> Iterator[list[str]]:
    opening = opening_of(report)
    for texts in ([summaries.title(report), *summaries.heading_lines(report)], opening.cards):
        yield [line for text in texts for line in page.wrap(text)]
    for title, actions in opening.sections:
        lines = [title]
        for action in actions:
            lines += [*page.wrap(action.text, "  - "), *page.command(action.command, "    ")]
        yield lines
    yield [line for text in opening.closing for line in page.wrap(text)]


def _has_readings(report: Report) -> bool:
    return any(entry.observed.reading for entry in report.recommendations)


def _entries(report: Report, page: Page) -> Iterator[str]:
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
        yield from [""] * bool(index)
        yield f"-- {title} ".ljust(WIDTH, "-")
        yield from page.row(blocks[0][0], widths, _INDENT)
        for entry, block in members:
            name = f"{entry.namespace} " * several + words.workload(entry)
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
    return ": no advice" if any(finding.keeps for finding in entry.findings) else ": no change"


def _cells(entry: Recommendation, report: Report) -> list[list[str]]:
    """The GPU always; CPU and memory where they change or have a reading to show."""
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
    """Said once, at the end: under every other entry, they would hide the notes that are rare."""
    counts = Counter(code for entry in report.recommendations for code in _minor_codes(entry))
    least = max(_COMMON_FROM, len(report.recommendations) / 3)
    return {code: count for code, count in counts.most_common() if count >= least}


def _notes(entry: Recommendation, common: Container[str], page: Page) -> Iterator[str]:
    for finding in entry.findings:
        if needs_reading(entry, finding):
            yield from page.wrap(f"{finding.code}: {finding.message}", "  ! ")
    parts = (
        ("notes", [code for code in _minor_codes(entry) if code not in common]),
        ("alternatives", dict.fromkeys(option.gpu_model or option.type for option in entry.alternatives)),
    )
    if text := "; ".join(f"{label}: {', '.join(names)}" for label, names in parts if names):
        yield from page.wrap(text, "  ", "    ")


def _findings(report: Report, page: Page) -> Iterator[str]:
    for finding, where in summaries.report_findings(report):
        yield from page.wrap(f"{finding.code}{where}: {finding.message}", "! ")


def _suggestions(report: Report, page: Page) -> Iterator[str]:
    """For one namespace only; for more, they would outweigh the advice."""
    rows = summaries.suggestions(report.namespaces[0]) if len(report.namespaces) == 1 else []
    if rows and report.source != "files":
        yield "Defaults to suit the performance sizes, once those are applied:"
        yield from page.grid(rows, _INDENT)


def _totals(report: Report, page: Page) -> Iterator[str]:
    if spend := summaries.spend_line(report):
        yield from page.wrap(spend)
    if rows := summaries.totals_rows(report):
        rows = [("Over the hours that they ran", "COST", "PERFORMANCE"), *rows]
        cost, performance = (max(len(row[column]) for row in rows) for column in (1, 2))
        yield from page.grid(
            [(label, one.rjust(cost), two.rjust(performance)) for label, one, two in rows], _INDENT
        )


def _footer(report: Report, page: Page) -> Iterator[str]:
    if not report.recommendations:
        return
    yield from page.wrap(_LEGEND + " LATEST is from metrics.k8s.io." * _has_readings(report))
    first = report.recommendations[0]
    yield from page.wrap(f"For the steps, notes and alternatives: `{explain_command(first, report)}`")
    if report.source == "demo":
        yield summaries.SYNTHETIC
