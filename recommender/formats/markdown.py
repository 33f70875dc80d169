"""The report as GitHub-flavoured Markdown, for a pull request, a wiki or a message to a team."""

import re
from collections.abc import Iterable, Iterator, Sequence

from models.report import Recommendation, Report
from models.sizes import ModelName
from recommender.formats import summaries, words
from recommender.formats.entry_rows import KEPT, facts, resource_rows, saving_lines
from recommender.formats.opening import opening_of
from recommender.formats.resources_block import titled_blocks
from recommender.formats.terminal import printable

# Markup, then what would become a link, an emoji or a list: `https:`, `www.`, `:smile:`, a leading `-`.
_ACTIVE = re.compile(r"[\\`*_\[\]|~$#@{}]|:(?=\S)(?![0-9]{2})|(?<=www)\.|^[-+=]", re.IGNORECASE)
_NUMBERED = re.compile(r"^([0-9]+)(?=[.)]( |$))")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def escape(text: str) -> str:
    """One line that renders as exactly this text, in a paragraph, a list or a table's cell."""
    escaped = _ACTIVE.sub(r"\\\g<0>", printable(text).strip()).translate(_ENTITIES)
    return _NUMBERED.sub(r"\1\\", escaped)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """The cells are plain text."""
    lines = ["| " + " | ".join(map(escape, cells)) + " |" for cells in (header, *rows)]
    return [lines[0], "|" + "---|" * len(header), *lines[1:]]


def render_markdown(report: Report) -> str:
    blocks = [
        [f"# Sizes for {escape(summaries.title(report))}"],
        *([escape(line)] for line in summaries.heading_lines(report)),
        *_opening(report),
        [
            f"- {_coded(finding.code + where, finding.message)}"
            for finding, where in summaries.report_findings(report)
        ],
        *_section("Totals", _totals(report)),
        *_section("Advice", _advice(report)),
        *_section("Findings and alternatives", [list(_findings(report))]),
        *_section("To paste", [_to_paste(report)]),
        *_section("Defaults to suit the performance sizes", [_suggestions(report)]),
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"


def _opening(report: Report) -> Iterator[list[str]]:
    opening = opening_of(report)
    yield [f"**{escape(line)}**" for line in opening.cards]
    for title, actions in opening.sections:
        yield [f"## {title}"]
        # A command is one line that begins with a program's name, so it cannot close its fence.
        yield [
            line
            for action in actions
            for line in (f"- {escape(action.text)}", "  ```sh", f"  {printable(action.command)}", "  ```")
        ]
    yield opening.closing


def _section(title: str, blocks: list[list[str]]) -> list[list[str]]:
    return [[f"## {title}"], *blocks] if any(blocks) else []


def _coded(code: str, message: str) -> str:
    return f"**{escape(code)}**: {escape(message)}"


def _totals(report: Report) -> list[list[str]]:
    spend = summaries.spend_line(report)
    rows = [(label.replace("  ", "of which ", 1), *cells) for label, *cells in summaries.totals_rows(report)]
    header = ("Over the hours that they ran", "Cost", "Performance")
    return [[escape(spend)] if spend else [], markdown_table(header, rows) if rows else []]


def _advice(report: Report) -> list[list[str]]:
    if not report.recommendations:
        return []
    header = ("Namespace", "Workload", "Peak use", "Now", "Cost", "Performance", "Saves", "Findings")
    return [
        ["Biggest GPU saving first. Sizes are request/limit; two savings are cost / performance."],
        markdown_table(header, (_cells(entry, report) for entry in report.recommendations)),
    ]


def _cells(entry: Recommendation, report: Report) -> tuple[str, ...]:
    rows = resource_rows(entry)
    peaks = (f"{row.label} {row.peak}" + (f" (latest {row.reading})" if row.reading else "") for row in rows)
    return (
        entry.namespace,
        f"{words.workload(entry)} ({facts(entry)})",
        "; ".join(peaks),
        words.size(entry.current),
        _advised(entry, "cost"),
        _advised(entry, "performance"),
        "; ".join(saving_lines(entry, report.prices)),
        ", ".join(summaries.listed_codes(entry)),
    )


def _advised(entry: Recommendation, model: ModelName) -> str:
    if entry.size(model) != entry.current:
        return words.size(entry.size(model))
    return KEPT if any(finding.keeps for finding in entry.findings) else words.NO_CHANGE


def _findings(report: Report) -> Iterator[str]:
    for entry in report.recommendations:
        findings = summaries.listed_findings(entry)
        if findings or entry.alternatives:
            yield f"- In {escape(f'{entry.namespace}, {words.workload(entry)}')}"
            yield from (f"  - {_coded(finding.code, finding.message)}" for finding in findings)
            yield from (
                f"  - Alternative, {_coded(option.type, option.message)}" for option in entry.alternatives
            )


def _to_paste(report: Report) -> list[str]:
    """Each line is a comment or a quoted value, so none can close the fence."""
    lines = titled_blocks(entry for entry in report.recommendations if entry.performance != entry.current)
    return ["```yaml", *lines[1:], "```"] if lines else []


def _suggestions(report: Report) -> list[str]:
    rows = [
        (summary.namespace, *row) for summary in report.namespaces for row in summaries.suggestions(summary)
    ]
    return markdown_table(("Namespace", "For", "Suggested"), rows) if rows else []
